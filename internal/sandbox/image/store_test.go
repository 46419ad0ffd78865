package image

import (
	"log/slog"
	"os"
	"strings"
	"testing"
	"time"

	"github.com/cordon/cordon/internal/process/caller"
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

	writing, finish := make(chan struct{}), make(chan struct{})
	defer close(finish)
	s.writeFile = func(string, []byte) error {
		close(writing)
		<-finish
		return os.ErrClosed
	}
	go s.byDigest(slow, digest, Name{Name: "another"}) //nolint:errcheck // Its write is made to fail.
	<-writing

	served := make(chan bool, 1)
	go func() {
		served <- s.byName(other, name) != nil && len(s.List(caller.Identity{UID: other})) == 1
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
