package world

import (
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"testing"

	"github.com/cordon/cordon/test/testenv"

	"golang.org/x/sys/unix"
)

// entered holds the result of the call to Enter in Main. It is set once, before any
// test starts.
var entered struct {
	world *World
	err   error
}

// Setup prepares something that all the tests of a package share. The cleanup,
// if not nil, runs after them.
type Setup func(*World) (cleanup func(), err error)

// Main is the body of a TestMain: it enters a world, calls the setups, runs the
// tests and exits. Without the privilege to make a world it calls no setup and
// runs the tests in place, where those that call Get skip.
//
// A test binary that runs itself in other roles must dispatch them before Main.
func Main(m *testing.M, setups ...Setup) {
	status, err := runTests(m, setups)
	if err != nil {
		fmt.Fprintln(os.Stderr, err)
		status = 1
	}
	os.Exit(status)
}

func runTests(m *testing.M, setups []Setup) (int, error) {
	entered.world, entered.err = Enter()
	if errors.Is(entered.err, os.ErrPermission) {
		return m.Run(), nil
	}
	if entered.err != nil {
		return 0, entered.err
	}
	for _, setup := range setups {
		cleanup, err := setup(entered.world)
		if err != nil {
			return 0, fmt.Errorf("set up the tests: %w", err)
		}
		if cleanup != nil {
			defer cleanup()
		}
	}
	return m.Run(), nil
}

// Get returns the world that Main entered. If there is none the test skips, or
// under CI=true fails, so call it before sending any traffic.
func Get(t testing.TB) *World {
	t.Helper()
	if entered.err != nil {
		testenv.RequireRoot(t)
		testenv.Unavailable(t, "%v", entered.err)
	}
	if entered.world == nil {
		t.Fatal("world.Get needs a TestMain that calls world.Main")
	}
	return entered.world
}

// Cover shows other content at a file of the machine's, in the world alone, until the test ends.
func Cover(t testing.TB, path, content string) {
	t.Helper()
	Get(t) // The mount must be in the world's namespace.
	source := filepath.Join(t.TempDir(), filepath.Base(path))
	if err := errors.Join(writePublic(source, []byte(content)), bindOver(source, path)); err != nil {
		t.Fatal(err)
	}
	t.Cleanup(func() {
		if err := unix.Unmount(path, unix.MNT_DETACH); err != nil {
			t.Error(err)
		}
	})
}

// Rewrite replaces the content of HostsFile or ResolvConf, which are the world's own, in
// place and until the test ends. Go's own resolver takes up to five seconds to
// notice, in a process that has already looked a name up.
func Rewrite(t testing.TB, path, content string) {
	t.Helper()
	if w := Get(t); path != w.HostsFile && path != w.ResolvConf {
		t.Fatalf("%s is the machine's; use Cover", path)
	}
	previous, err := os.ReadFile(path)
	if err != nil {
		t.Fatal(err)
	}
	t.Cleanup(func() {
		if err := os.WriteFile(path, previous, 0o644); err != nil {
			t.Error(err)
		}
	})
	if err := os.WriteFile(path, []byte(content), 0o644); err != nil {
		t.Fatal(err)
	}
}
