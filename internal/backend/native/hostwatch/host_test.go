package hostwatch

import (
	"errors"
	"os"
	"sync"
	"testing"

	"github.com/cordon/cordon/test/testenv"
)

func TestSourcesAreSteadyUntilTheHostIsClosed(t *testing.T) {
	host, err := Open()
	must(t, err)
	first, err := host.Sources()
	if errors.Is(err, errNoBase) {
		testenv.Unavailable(t, "%v", err)
	}
	for range 3 {
		if again, err := host.Sources(); again != first || err != nil {
			t.Errorf("%s\nhas become\n%s: %v", first, again, err)
		}
	}
	following, done := make(chan struct{}), make(chan struct{})
	go func() {
		defer close(done)
		host.Follow(sync.OnceFunc(func() { close(following) }))
	}()
	<-following
	must(t, host.Close())
	<-done
	if _, err := host.Sources(); !errors.Is(err, os.ErrClosed) {
		t.Errorf("after Close: %v", err)
	}
}

// Every launch from a spare calls Sources.
func BenchmarkSources(b *testing.B) {
	host, err := Open()
	if err != nil {
		b.Fatal(err)
	}
	defer host.Close()
	for b.Loop() {
		if _, err := host.Sources(); err != nil {
			testenv.Unavailable(b, "%v", err)
		}
	}
}
