package harness

import (
	"flag"
	"fmt"
	"io"
	"os"
	"os/exec"
	"regexp"
	"runtime"
	"slices"
	"strconv"
	"strings"
	"testing"
	"time"

	"github.com/cordon/cordon/test/world"
)

const (
	// worldsVariable sets how many tests run at once, each in its own world. With
	// 1, all the tests share one world.
	worldsVariable = "CORDON_TEST_WORLDS"
	// parentBinVariable marks a process that MainIsolated started for one test, and
	// names the directory that holds the parent's binaries.
	parentBinVariable = "CORDON_TEST_PARENT_BIN"
)

// MainIsolated is [Main] for tests that run in parallel. It runs the test binary
// once for each top-level test, so a test shares no resolver, server, port, mount
// or process id with another, and need not call t.Parallel.
//
// Tests still share the processors and the kernel. Those named in serial run
// first, one at a time.
//
// The tests share one world, as under Main, if CORDON_TEST_WORLDS is 1, if -run
// selects subtests, or if a flag such as -coverprofile needs a single process.
func MainIsolated(m *testing.M, serial ...string) {
	flag.Parse()
	if flagValue("list") != "" {
		os.Exit(m.Run())
	}
	var setups []world.Setup
	if os.Getenv(parentBinVariable) == "" && os.Getenv(worldsVariable) != "1" && flagsAllowIsolation() {
		// The parent takes a world too, whose end kills the children and removes the binaries.
		setups = append(setups, func(*world.World) (func(), error) {
			tests, err := prepareIsolated(serial)
			if err == nil {
				testing.Main(regexp.MatchString, tests, nil, nil) // It exits, so m never runs.
			}
			return nil, err
		})
	}
	Main(m, setups...)
}

func flagValue(name string) string { return flag.Lookup("test." + name).Value.String() }

// flagsAllowIsolation reports whether every flag given keeps its meaning when
// each test has a process of its own.
func flagsAllowIsolation() bool {
	known := []string{"count", "failfast", "fullpath", "paniconexit0", "parallel", "run", "short", "shuffle", "skip", "testlogfile", "timeout", "v"}
	allowed := !strings.Contains(flagValue("run"), "/")
	flag.Visit(func(f *flag.Flag) {
		allowed = allowed && slices.Contains(known, strings.TrimPrefix(f.Name, "test."))
	})
	return allowed
}

// prepareIsolated sets the testing package's flags, and returns for each test a
// stand-in that runs it in a child process.
func prepareIsolated(serial []string) ([]testing.InternalTest, error) {
	self, err := os.Executable()
	if err != nil {
		return nil, err
	}
	list, err := exec.Command(self, "-test.list=^(Test|Fuzz|Example)").Output()
	if err != nil {
		return nil, fmt.Errorf("list the tests: %w", err)
	}
	names := strings.Fields(string(list))
	for _, name := range serial {
		if !slices.Contains(names, name) {
			return nil, fmt.Errorf("TestMain lists %s as serial, but there is no such test", name)
		}
	}

	argv := []string{self, "-test.v", "-test.paniconexit0"}
	for _, name := range []string{"failfast", "fullpath", "parallel", "short", "skip"} {
		argv = append(argv, "-test."+name+"="+flagValue(name))
	}
	if err := flag.Set("test.parallel", worldsAtOnce()); err != nil {
		return nil, fmt.Errorf("%s: %w", worldsVariable, err)
	}
	// go test caches a result by the files that this log lists, and the log would
	// lack those that the children read. With no log, it caches nothing.
	if err := flag.Set("test.testlogfile", ""); err != nil {
		return nil, err
	}

	var tests []testing.InternalTest
	for _, name := range names {
		tests = append(tests, testing.InternalTest{Name: name, F: func(t *testing.T) {
			if !slices.Contains(serial, name) {
				t.Parallel()
			}
			runIsolated(t, name, argv)
		}})
	}
	return tests, nil
}

// worldsAtOnce returns how many tests run at once. A test waits for about half of
// its time, except under the race detector. The cap bounds memory and loop devices.
func worldsAtOnce() string {
	if n := os.Getenv(worldsVariable); n != "" {
		return n
	}
	n := runtime.GOMAXPROCS(0)
	if !Race() {
		n *= 2
	}
	return strconv.Itoa(min(n, 8))
}

// runIsolated runs one test in a child process, and gives t its output and verdict.
func runIsolated(t *testing.T, name string, argv []string) {
	args := slices.Concat(argv[1:], []string{"-test.run=^" + name + "$"})
	if deadline, ok := t.Deadline(); ok {
		// The child times out first, since its stacks are the ones that show a hang.
		left := time.Until(deadline) - 5*time.Second
		if left <= 0 {
			t.Fatal("not started: -timeout has run out")
		}
		args = append(args, "-test.timeout="+left.String())
	}
	cmd := exec.Command(argv[0], args...)
	// By default the race detector would linger for a second after each test.
	cmd.Env = append(os.Environ(), parentBinVariable+"="+binDir(World(t)), "GORACE=atexit_sleep_ms=0 "+os.Getenv("GORACE"))
	out, err := cmd.CombinedOutput()

	verdict := ""
	for line := range strings.Lines(string(out)) {
		words := strings.Fields(line)
		switch {
		case strings.HasPrefix(line, "--- ") && len(words) > 2 && words[2] == name:
			verdict = words[1]
		case strings.HasPrefix(line, "=== ") && !strings.Contains(line, "/"), line == "PASS\n", line == "FAIL\n":
			// The parent prints these lines itself.
		default:
			_, _ = io.WriteString(t.Output(), line)
		}
	}
	switch {
	case err == nil && verdict == "PASS:":
	case err == nil && verdict == "SKIP:":
		t.SkipNow()
	case verdict == "FAIL:":
		t.Fail()
	default:
		t.Errorf("the test's process ended with the verdict %q and the error %v", verdict, err)
	}
}
