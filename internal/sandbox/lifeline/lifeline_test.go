package lifeline

import (
	"errors"
	"io"
	"os"
	"testing"
	"time"

	"golang.org/x/sys/unix"

	"github.com/cordon/cordon/internal/process/keeper"
)

func TestLifelineThatWasKeptButNeverAnsweredIsAnsweredByTheNextSupervisor(t *testing.T) {
	must := func(err error) {
		t.Helper()
		if err != nil {
			t.Fatal(err)
		}
	}
	fds, err := unix.Socketpair(unix.AF_UNIX, unix.SOCK_STREAM|unix.SOCK_NONBLOCK|unix.SOCK_CLOEXEC, 0)
	must(err)
	client, conn, dir := os.NewFile(uintptr(fds[0]), "client"), os.NewFile(uintptr(fds[1]), "conn"), t.TempDir()
	defer client.Close()
	first, err := keeper.Open(dir, keeper.Options{})
	must(err)
	must(records.At("x").Save(first.Bucket("a"), saved{Subject: ForSandbox}, conn))
	first.Leave()
	must(conn.Close())

	next, err := keeper.Open(dir, keeper.Options{})
	must(err)
	defer next.Close()
	must(NewSet(t.Context(), next.Bucket("a")).Adopt(func(uint32) func() { return func() {} }))
	answer := make([]byte, len(Accepted))
	err = client.SetReadDeadline(time.Now().Add(10 * time.Second))
	if _, readErr := io.ReadFull(client, answer); errors.Join(err, readErr) != nil || string(answer) != Accepted {
		t.Errorf("the client read %q: %v", answer, readErr)
	}
}
