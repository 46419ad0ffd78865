package cli

import (
	"encoding/json"
	"errors"
	"os"
	"path/filepath"
	"strings"
	"syscall"
	"testing"

	"github.com/cordon/cordon/client"
	cordonv1 "github.com/cordon/cordon/gen/cordon/v1"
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
		{[]string{"run", "--user", "me", "true"}, "numeric"},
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
	for _, cmd := range (&app{}).rootCommand().Commands() {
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

func TestAReportReplacesWhateverTheCommandLeftInItsPlace(t *testing.T) {
	for name, meddle := range map[string]func(path, other string) error{
		"filled":  func(path, _ string) error { return os.WriteFile(path, []byte(strings.Repeat("x", 9999)), 0o600) },
		"removed": func(path, _ string) error { return os.Remove(path) },
		"linked":  func(path, other string) error { return errors.Join(os.Remove(path), os.Symlink(other, path)) },
	} {
		path, other := filepath.Join(t.TempDir(), "report"), filepath.Join(t.TempDir(), "other")
		file, err := createReport(path)
		if err != nil {
			t.Fatal(err)
		}
		if err := errors.Join(meddle(path, other), file.write(newReport(ending{}, 125, errors.New("why")))); err != nil {
			t.Fatal(err)
		}
		var got map[string]any
		data, _ := os.ReadFile(path)
		if err := json.Unmarshal(data, &got); err != nil || got["error"] != "why" || len(got) != 5 {
			t.Errorf("%s: the report is %q", name, data)
		}
		if _, err := os.Stat(other); err == nil {
			t.Errorf("%s: the report went through the link", name)
		}
	}
}

func TestExitCodesAreThoseOfALocalCommand(t *testing.T) {
	exit := func(code int32, signal syscall.Signal) error {
		return &client.ExitError{Result: &cordonv1.Result{ExitCode: code, Signal: uint32(signal)}}
	}
	closed, full := streamError{syscall.EPIPE}, streamError{syscall.ENOSPC}
	for name, c := range map[string]struct {
		err  error
		code int
		own  bool
	}{
		"success":                           {nil, 0, false},
		"its own code":                      {exit(7, 0), 7, false},
		"a result with no outcome":          {exit(0, 0), 125, false},
		"a signal before the start":         {interrupted(syscall.SIGTERM), 143, false},
		"a lost supervisor":                 {client.ErrUnreachable, 125, true},
		"output lost to a closed pipe":      {closed, 141, false},
		"a closed pipe that it handled":     {errors.Join(closed, exit(3, 0)), 3, false},
		"a closed pipe that it ignored":     {errors.Join(closed, exit(137, syscall.SIGKILL)), 141, false},
		"output lost to a full file system": {errors.Join(full, exit(141, syscall.SIGPIPE)), 125, true},
	} {
		if code, own := exitCode(c.err); code != c.code || (own != nil) != c.own {
			t.Errorf("%s: got %d, %v", name, code, own)
		}
	}
}
