package image

import (
	"io"
	"log/slog"
	"os"
	"path/filepath"
	"strings"
	"testing"
	"time"

	"golang.org/x/sys/unix"
)

func TestOneOwnersSlowWriteHoldsUpNoOther(t *testing.T) {
	check := func(err error) {
		t.Helper()
		if err != nil {
			t.Fatal(err)
		}
	}
	const slow, other = 1, 2
	digest, name := "sha256:"+strings.Repeat("0", 64), Name{Name: "stored"}
	s, err := Open(t.TempDir(), slog.New(slog.DiscardHandler))
	check(err)
	for _, owner := range []uint32{slow, other} {
		_, err := s.commit(t.TempDir(), &Image{Owner: owner, Record: Record{Digest: digest}}, name)
		check(err)
	}

	// A record that a pipe cannot hold stands for a disk that is busy.
	pipe := filepath.Join(s.path(&Image{Owner: slow, Record: Record{Digest: digest}}), recordFile+".new")
	check(unix.Mkfifo(pipe, 0o600))
	go s.byDigest(slow, digest, Name{Name: strings.Repeat("x", 4<<20)}) //nolint:errcheck // A pipe cannot be synced.
	disk, err := os.Open(pipe)
	check(err)
	defer disk.Close()
	defer io.Copy(io.Discard, disk) //nolint:errcheck // It only lets the writer end.

	served := make(chan bool, 1)
	go func() {
		served <- s.byName(other, name) != nil && len(s.List(func(owner uint32) bool { return owner == other })) == 1
	}()
	select {
	case found := <-served:
		if !found {
			t.Error("the other owner's image was not found")
		}
	case <-time.After(10 * time.Second):
		t.Error("the other owner is kept waiting")
	}
}
