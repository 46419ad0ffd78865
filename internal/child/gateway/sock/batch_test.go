package sock

import (
	"bytes"
	"crypto/rand"
	"io"
	"net"
	"os"
	"slices"
	"testing"
	"time"

	"golang.org/x/sys/unix"
)

func TestABatchedConnectionLosesNoByteAtItsClose(t *testing.T) {
	fds, err := unix.Socketpair(unix.AF_UNIX, unix.SOCK_STREAM|unix.SOCK_CLOEXEC, 0)
	if err != nil {
		t.Fatal(err)
	}
	var batcher Batcher
	var ends [2]net.Conn
	for i, fd := range fds {
		file := os.NewFile(uintptr(fd), "pair")
		if ends[i], err = net.FileConn(file); err == nil {
			ends[i], err = batcher.Wrap(ends[i], true)
		}
		if _ = file.Close(); err != nil {
			t.Fatal(err)
		}
		defer ends[i].Close()
	}
	want := make([]byte, 8*batchBytes+17)
	rand.Read(want)
	sizes := []int{1, bulkBytes + 1, batchBytes + 5}
	go func() {
		defer ends[0].Close()
		for _, size := range sizes {
			for piece := range slices.Chunk(want[:min(len(want), size*500)], size) {
				_, _ = ends[0].Write(piece) // a failure shows in the read
			}
		}
		_ = ends[0].SetWriteDeadline(time.Now())
	}()
	got, err := io.ReadAll(ends[1])
	if want := slices.Concat(want[:500], want[:sizes[1]*500], want); err != nil || !bytes.Equal(got, want) {
		t.Errorf("read %d bytes of %d: %v", len(got), len(want), err)
	}
}
