package git

import (
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"testing"
)

func TestRootRemovesOnlyASmallViewAndFollowsNoLink(t *testing.T) {
	for files, wantLeft := range map[int]bool{20: false, 2 * maxViewEntries: true} {
		dir, outside := t.TempDir(), t.TempDir()
		refs, other := filepath.Join(dir, "dirs/0/refs"), filepath.Join(outside, "file")
		err := errors.Join(os.MkdirAll(refs, 0o755), os.WriteFile(other, nil, 0o644), os.Symlink(outside, dir+"/bases"), os.Symlink(outside, refs+"/link"))
		for n := range files {
			err = errors.Join(err, os.WriteFile(fmt.Sprint(refs, "/", n), nil, 0o644))
		}
		if err != nil {
			t.Fatal(err)
		}
		removeSmallView(dir)
		if _, err := os.Lstat(dir + "/dirs"); errors.Is(err, fs.ErrNotExist) == wantLeft {
			t.Errorf("with %d files: %v; want some left: %t", files, err, wantLeft)
		}
		if _, err := os.Lstat(other); err != nil {
			t.Errorf("a link was followed: %v", err)
		}
	}
}
