package cli

import (
	"path/filepath"
	"strings"
	"testing"
)

// supctl runs with a socket that does not exist.
func supctl(t *testing.T, args ...string) (code int, stdout, stderr string) {
	t.Helper()
	t.Setenv("CORDON_SOCKET", filepath.Join(t.TempDir(), "s"))
	var out, errOut strings.Builder
	code = Main(args, nil, &out, &errOut)
	return code, out.String(), errOut.String()
}

func TestAUsageErrorIs125AndNamesTheMistake(t *testing.T) {
	for _, c := range []struct {
		args []string
		says string
	}{
		{[]string{"lanch"}, "did you mean launch"},
		{[]string{"run", "--workspce", ".", "true"}, "unknown flag: --workspce; did you mean --workspace?"},
		{[]string{"exec", "dev", "--detatch", "true"}, "did you mean --detach?"},
		{[]string{"ls", "--sockt", "s"}, "did you mean --socket?"},
		{[]string{"ls", "-Z"}, "in -Z\n"},
		{[]string{"cp", "f", "dev:~/f"}, "give the whole path, or write ./~"},
		{[]string{"cp", "-", "dev:~"}, "give the whole path"},
		{[]string{"cp", "dev:~/f", "f"}, "give the whole path"},
		{[]string{"run"}, "missing the program"},
		{[]string{"run", "--allow", "", "true"}, "empty"},
		{[]string{"run", "--memory", "0", "true"}, "more than 0"},
		{[]string{"run", "--memory", "-1G", "true"}, "negative"},
		{[]string{"run", "--memory", "512", "true"}, "as in 512MiB"},
		{[]string{"run", "--timeout", "5", "true"}, "with a unit"},
		{[]string{"run", "--pids", "0", "true"}, "above 0"},
		{[]string{"run", "--cpus", "NaN", "true"}, "above 0"},
		{[]string{"run", "--git", "open", "true"}, "readonly, hidden, shared"},
		{[]string{"run", "--mount", "a:b", "true"}, ":/path/inside"},
		{[]string{"launch", "--user", "me"}, "numeric"},
		{[]string{"run", "--env", "CORDON_TEST_UNSET", "true"}, "is not set here"},
		{[]string{"launch", "true"}, `unexpected argument "true"`},
		{[]string{"exec", "--", "true"}, "missing ID"},
		{[]string{"exec", "dev", "--bogus", "true"}, "--bogus"},
		{[]string{"exec", "dev", "-d", "--report", "r", "true"}, "--detach"},
		{[]string{"teardown"}, "missing ID"},
		{[]string{"events", ""}, "ID is empty"},
		{[]string{"allow", "dev"}, "missing RULE"},
		{[]string{"allow", "dev", "a.test", ""}, "RULE is empty"},
		{[]string{"kill", "dev", "1", "-s", "NOPE"}, "want a signal"},
		{[]string{"ls", "-o", "yaml"}, "text or json"},
	} {
		code, stdout, stderr := supctl(t, c.args...)
		if code != 125 || stdout != "" || !strings.Contains(stderr, c.says) || !strings.Contains(stderr, "--help") {
			t.Errorf("%q: exit %d, stdout %q, stderr %q; want 125 and %q", c.args, code, stdout, stderr, c.says)
		}
	}
}

func TestEveryCommandsHelpHasExamples(t *testing.T) {
	for _, cmd := range Commands().Commands() {
		code, stdout, _ := supctl(t, cmd.Name(), "--help")
		if _, examples, _ := strings.Cut(stdout, "Examples:"); code != 0 || !strings.Contains(examples, "supctl "+cmd.Name()) {
			t.Errorf("%s: exit %d, help:\n%s", cmd.Name(), code, stdout)
		}
	}
}

func TestWithNoSupervisorTheErrorSaysHowToStartOne(t *testing.T) {
	for _, args := range [][]string{{"ls"}, {"run", "true"}, {"exec", "dev", "ls", "-l"}, {"events"}, {"attach", "dev", "1"}} {
		if code, _, stderr := supctl(t, args...); code != 125 || !strings.Contains(stderr, "start one with `sudo supervisor") {
			t.Errorf("%q: exit %d, stderr %q", args, code, stderr)
		}
	}
}

func TestWithNoSupervisorVersionWorksDoctorFailsAndIsolationIsUnknown(t *testing.T) {
	for _, c := range []struct {
		args []string
		code int
		says string
	}{
		{[]string{"version"}, 0, "unreachable"},
		{[]string{"doctor"}, 1, "sudo supervisor"},
		{[]string{"inspect", "dev"}, 125, "UNKNOWN (unreachable)"},
	} {
		if code, stdout, _ := supctl(t, c.args...); code != c.code || !strings.Contains(stdout, c.says) {
			t.Errorf("%q: exit %d, stdout %q", c.args, code, stdout)
		}
	}
}

func TestABadReportPathFailsBeforeAnyCall(t *testing.T) {
	code, _, stderr := supctl(t, "run", "--report", filepath.Join(t.TempDir(), "no", "r.json"), "true")
	if code != 125 || !strings.Contains(stderr, "--report") || strings.Contains(stderr, "supervisor") {
		t.Errorf("exit %d, stderr %q", code, stderr)
	}
}

func TestHelpOfApplyAndDiscardCoversHeldFiles(t *testing.T) {
	for _, name := range []string{"apply", "discard"} {
		if _, stdout, _ := supctl(t, name, "--help"); !strings.Contains(stdout, "held files") || !strings.Contains(stdout, "--cow") {
			t.Errorf("%s: %s", name, stdout)
		}
	}
}
