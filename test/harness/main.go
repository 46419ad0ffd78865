// Package harness runs the real supervisor and supctl in the test world, for the
// end-to-end tests, the demo and the benchmarks.
//
//	s := harness.Start(t)                      // a supervisor of the test's own
//	s.Run("--", "echo", "hi").WantOut("hi\n")  // supctl run, as Alice
//	box := s.Launch("--allow", "a.test")
//	box.Sh("curl -sS http://b.test/").WantCode(6).WantErr("--allow b.test")
//	s.As(harness.Bob).Supctl("inspect", box.ID).WantCode(125)
//
// A function that fails ends the test, so call this package from the test's goroutine,
// and in a subtest through [Caller.T]. The package needs root.
package harness

import (
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"runtime/debug"
	"slices"
	"testing"

	"github.com/cordon/cordon/test/testenv"
	"github.com/cordon/cordon/test/world"
)

// prebuiltVariable names a directory that holds supervisor and supctl. Without
// it they are built from the module around the working directory.
const prebuiltVariable = "CORDON_TEST_BIN"

const module = "github.com/cordon/cordon"

// entered is the world that this process runs in. It is set before any test starts.
var entered *world.World

// Main is the body of a TestMain: it enters a world, puts the binaries there and
// runs the tests.
func Main(m *testing.M, setups ...world.Setup) {
	prepareCgroups()
	world.Main(m, append([]world.Setup{install}, setups...)...)
}

// World returns the world that the tests run in. Without root the test skips, or
// under CI=true fails.
func World(t testing.TB) *world.World {
	t.Helper()
	if entered == nil {
		return world.Get(t)
	}
	return entered
}

// Binary returns the path of "supervisor" or "supctl", which every user can run.
func Binary(t testing.TB, name string) string {
	t.Helper()
	return filepath.Join(binDir(World(t)), name)
}

// Race reports whether this program has the race detector. Binaries that the
// harness builds have it too.
func Race() bool {
	info, ok := debug.ReadBuildInfo()
	return ok && slices.Contains(info.Settings, debug.BuildSetting{Key: "-race", Value: "true"})
}

// prepareCgroups readies the test's cgroup for child groups. It must run before the
// world is entered, because the world's pid namespace hides the processes that have to
// be moved. testenv.NewCgroup repeats the step and reports any error.
func prepareCgroups() {
	if os.Geteuid() == 0 {
		_, _ = testenv.PrepareCgroups()
	}
}

func binDir(w *world.World) string { return filepath.Join(w.Dir, "bin") }

// install puts the programs in the world's directory. It copies even prebuilt
// binaries, because the test's users may be unable to search their directory.
func install(w *world.World) (cleanup func(), err error) {
	dir := binDir(w)
	if err := os.Mkdir(dir, 0o755); err != nil {
		return nil, err
	}
	if out, err := installCommand(dir).CombinedOutput(); err != nil {
		return nil, fmt.Errorf("get the binaries: %w\n%s", err, out)
	}
	for _, path := range append(programsIn(dir), dir) {
		if err := os.Chmod(path, 0o755); err != nil {
			return nil, err
		}
	}
	entered = w
	return nil, nil
}

// programsIn returns the paths that the product's programs have in dir.
func programsIn(dir string) (paths []string) {
	for _, name := range []string{"supervisor", "supctl", "supctl-mcp", "cordon-api"} {
		paths = append(paths, filepath.Join(dir, name))
	}
	return paths
}

// installCommand returns the command that puts the binaries in dir.
func installCommand(dir string) *exec.Cmd {
	if from := os.Getenv(parentBinVariable); from != "" {
		return exec.Command("ln", append([]string{"-t", dir, "--"}, programsIn(from)...)...)
	}
	if from := os.Getenv(prebuiltVariable); from != "" {
		return exec.Command("cp", append([]string{"-t", dir, "--"}, programsIn(from)...)...)
	}
	args, cgo := []string{"build", "-buildvcs=false", "-o", dir}, "0"
	if Race() {
		args, cgo = append(args, "-race"), "1"
	}
	cmd := exec.Command("go", append(args, programsIn(module+"/cmd")...)...)
	// The world has no uplink, so GOPROXY=off makes a missing module fail at once.
	cmd.Env = append(os.Environ(), "CGO_ENABLED="+cgo, "GOPROXY=off")
	return cmd
}
