package memory

import (
	"errors"
	"testing"
	"time"

	"golang.org/x/sys/unix"

	"github.com/cordon/cordon/internal/model/rootplan"
	"github.com/cordon/cordon/test/testenv"
)

func TestACheckpointIsTakenOnlyOnceItsWriterHasClosedIt(t *testing.T) {
	testenv.RequireRoot(t)
	dir := t.TempDir() + "/memory"
	mount, err := newImageDir(dir, rootplan.Account{Groups: []rootplan.Group{{GID: 0}}})
	if err != nil {
		t.Fatal(err)
	}
	defer mount.Close()
	pages, err := unix.Openat(int(mount.Fd()), "pages.img", unix.O_WRONLY|unix.O_CREAT|unix.O_CLOEXEC, 0o600)
	if err != nil {
		t.Fatal(err)
	}
	if err := takeImageDir(dir, mount, time.Millisecond); !errors.Is(err, unix.EBUSY) {
		t.Errorf("with a file that stays open, got %v", err)
	}
	time.AfterFunc(50*time.Millisecond, func() { _ = unix.Close(pages) })
	if err := takeImageDir(dir, mount, time.Minute); err != nil {
		t.Errorf("with a file that is closed late, got %v", err)
	}
}
