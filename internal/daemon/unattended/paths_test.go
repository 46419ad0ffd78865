package unattended

import (
	"errors"
	"io/fs"
	"os"
	"testing"

	"github.com/cordon/cordon/internal/process/caller"
)

func TestAKeyThatIsReplacedWhileItIsOpenIsStillInItsPlace(t *testing.T) {
	key, pinned := t.TempDir()+"/key", pins{}
	visit := func(do func(*os.File, fs.FileInfo) error, meanwhile func() error) error {
		file, err := os.Create(key)
		if err != nil {
			t.Fatal(err)
		}
		defer file.Close()
		info, err := file.Stat()
		if err := errors.Join(err, meanwhile()); err != nil {
			t.Fatal(err)
		}
		return do(file, info)
	}
	if err := errors.Join(visit(pinned.add, func() error { return nil }), visit(pinned.check, func() error { return os.Remove(key) })); err != nil {
		t.Error(err)
	}
	if err := visit(pinned.check, func() error { return os.Rename(key, key+" (deleted)") }); !errors.Is(err, caller.ErrForbidden) {
		t.Errorf("a file that is only named like a deleted one: %v", err)
	}
}
