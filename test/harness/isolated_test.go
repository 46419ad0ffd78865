package harness

import (
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"syscall"
	"testing"

	"github.com/cordon/cordon/test/testenv"
)

// behaviourVariable makes the test binary use MainIsolated, and says what TestSubject does.
const behaviourVariable = "CORDON_TEST_BEHAVIOUR"

func TestMain(m *testing.M) {
	if os.Getenv(behaviourVariable) != "" {
		MainIsolated(m)
	}
	os.Exit(m.Run())
}

// TestSubject is the test whose verdict MainIsolated has to pass on.
func TestSubject(t *testing.T) {
	switch os.Getenv(behaviourVariable) {
	case "passes":
		// Under -count=2 this fails if the second run finds the first one's world.
		Check(t, os.Mkdir(filepath.Join(World(t).Dir, "taken"), 0o700))
	case "fails":
		t.Run("inner", func(t *testing.T) { t.Error("the reason") })
	case "skips":
		testenv.RunsElsewhere(t, "other", "the reason")
	case "exits":
		syscall.Exit(0)
	case "panics":
		panic("the reason")
	}
}

func TestAnIsolatedTestHasItsOwnWorldAndKeepsItsVerdict(t *testing.T) {
	testenv.RequireRoot(t)
	bin := t.TempDir()
	for _, path := range programsIn(bin) {
		Check(t, os.WriteFile(path, nil, 0o600))
	}
	for _, c := range []struct{ behaviour, verdict, says string }{
		{"passes", "PASS", ""},
		{"fails", "FAIL", "the reason"},
		{"skips", "SKIP", "the reason"},
		{"exits", "FAIL", "the test's process ended"},
		{"panics", "FAIL", "the reason"},
	} {
		cmd := exec.Command(os.Args[0], "-test.run=^TestSubject$", "-test.v", "-test.count=2")
		cmd.Env = append(os.Environ(), behaviourVariable+"="+c.behaviour, prebuiltVariable+"="+bin, worldsVariable+"=2")
		out, err := cmd.CombinedOutput()
		if (err != nil) != (c.verdict == "FAIL") || strings.Count(string(out), "\n--- "+c.verdict+": TestSubject ") != 2 || !strings.Contains(string(out), c.says) {
			t.Errorf("a test that %s: want %s twice and %q, got %v:\n%s", c.behaviour, c.verdict, c.says, err, out)
		}
	}
}
