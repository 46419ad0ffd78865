package detached

import (
	"errors"
	"fmt"
	"os"
	"strings"
	"testing"

	"golang.org/x/sys/unix"

	"github.com/cordon/cordon/internal/model/rootplan"
	"github.com/cordon/cordon/test/testenv"
)

func TestATreeIsInertAndWritableOnlyIfAsked(t *testing.T) {
	testenv.RequireRoot(t)
	for writable, want := range map[bool]int64{true: 0, false: unix.ST_RDONLY} {
		tree, err := TreeAt(t.TempDir(), writable)
		must(t, err)
		var stat unix.Statfs_t
		must(t, unix.Fstatfs(int(tree.Fd()), &stat), tree.Close())
		if got := stat.Flags & (unix.ST_RDONLY | unix.ST_NOSUID | unix.ST_NODEV); got != want|unix.ST_NOSUID|unix.ST_NODEV {
			t.Errorf("with writable %v, the flags are %#x", writable, got)
		}
	}
}

func TestScratchIsItsOwnersAndBoundedUntilItIsSealed(t *testing.T) {
	testenv.RequireRoot(t)
	tree, err := Scratch(1<<20, rootplan.Account{UID: 1234, Groups: []rootplan.Group{{GID: 5678}}})
	must(t, err)
	defer tree.Close()
	var stat unix.Stat_t
	if must(t, unix.Fstat(int(tree.Fd()), &stat)); stat.Uid != 1234 || stat.Gid != 5678 {
		t.Errorf("it belongs to %d:%d", stat.Uid, stat.Gid)
	}
	file := fmt.Sprint("/proc/self/fd/", tree.Fd(), "/file")
	if err := os.WriteFile(file, []byte(strings.Repeat("x", 2<<20)), 0o644); !errors.Is(err, unix.ENOSPC) {
		t.Errorf("a write over its size: %v", err)
	}
	must(t, Seal(tree))
	if err := os.WriteFile(file, []byte(""), 0o644); !errors.Is(err, unix.EROFS) {
		t.Errorf("a write after Seal: %v", err)
	}
}

func must(t *testing.T, errs ...error) {
	t.Helper()
	if err := errors.Join(errs...); err != nil {
		t.Fatal(err)
	}
}
