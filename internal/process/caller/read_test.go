package caller

import (
	"os"
	"strings"
	"testing"

	"golang.org/x/sys/unix"
)

// The kernel would hold an open for 45 seconds, and with it a thread of the supervisor.
func TestALeaseOnAFileHoldsNoThread(t *testing.T) {
	path := openDir(t) + "/key"
	must(t, os.WriteFile(path, []byte("secret"), 0o644))
	read := func() (content []byte, err error) {
		err = Identity{UID: 1001, GID: 1001}.WithOpener(nil, func(o *Opener) (err error) {
			content, _, err = o.ReadFile(path, 100)
			return err
		})
		return content, err
	}
	holder, err := os.Open(path)
	must(t, err)
	defer holder.Close()
	_, err = unix.FcntlInt(holder.Fd(), unix.F_SETLEASE, unix.F_WRLCK)
	must(t, err)
	if _, err := read(); err == nil || !strings.Contains(err.Error(), "lease") {
		t.Errorf("under a lease: %v", err)
	}
	must(t, holder.Close())
	if content, err := read(); string(content) != "secret" {
		t.Errorf("without one, read %q: %v", content, err)
	}
}
