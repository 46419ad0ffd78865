package userenv

import (
	"os"
	"slices"
	"testing"
)

func TestARelativeUntrustedDirectoryStartsAtTheWorkingDirectory(t *testing.T) {
	top := realPath(t.TempDir())
	t.Chdir(top)
	if err := os.Mkdir("sub", 0o700); err != nil {
		t.Fatal(err)
	}
	if got := New(nil, "sub").untrusted; !slices.Contains(got, top+"/sub") {
		t.Errorf("the untrusted directories are %q", got)
	}
}
