package run

import (
	"encoding/json"
	"errors"
	"io"
	"os"
	"path/filepath"
	"strings"
	"syscall"
	"testing"
	"testing/iotest"

	"github.com/cordon/cordon/client"
	cordonv1 "github.com/cordon/cordon/gen/cordon/v1"
	"github.com/cordon/cordon/internal/cli/output"
	"github.com/cordon/cordon/internal/cli/session"
	"github.com/cordon/cordon/internal/cli/terminal"
)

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
		if err := errors.Join(meddle(path, other), file.write(newReport(jobResult{}, 125, errors.New("why")))); err != nil {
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

func TestAWorkloadsTextCannotDriveTheTerminal(t *testing.T) {
	const hostile = "é\x1b[2J\r\u009b\u202e\x7f"
	var out strings.Builder
	(&session.Session{Stderr: &out}).Sayf("%s", hostile+"\xff\n")
	if want := `supctl: é\x1b[2J\r\u009b\u202e\x7f\xff\n` + "\n"; out.String() != want {
		t.Errorf("got %q, want %q", out.String(), want)
	}
	if err := commandTable([]*cordonv1.CommandInfo{{Argv: client.Argv(hostile)}}).Print(&out); err != nil {
		t.Fatal(err)
	}
	var encoded strings.Builder
	if err := output.WriteJSON(&encoded, &cordonv1.Result{Message: hostile}); err != nil {
		t.Fatal(err)
	}
	if all := out.String() + encoded.String(); strings.ContainsAny(all, "\x1b\r\u009b\u202e\x7f") {
		t.Errorf("a control character got through: %q", all)
	}
	var back struct{ Message string }
	if err := json.Unmarshal([]byte(encoded.String()), &back); err != nil || back.Message != hostile {
		t.Errorf("the JSON reads back as %q, %v", back.Message, err)
	}
}

func TestOnlyTheWholeKeySequenceDetaches(t *testing.T) {
	for keys, want := range map[string]string{"a\x10b\x11\x10\x10c": "a\x10b\x11\x10\x10c", "a\x10\x11": "a<detached>"} {
		detached := ""
		got, err := io.ReadAll(&detachKeys{r: iotest.OneByteReader(strings.NewReader(keys)), detach: func() { detached = "<detached>" }})
		if err != nil || string(got)+detached != want {
			t.Errorf("%q: got %q%s, %v", keys, got, detached, err)
		}
	}
}

func TestOnlyAYesWithThePromptsNumberApproves(t *testing.T) {
	for keys, want := range map[string]bool{
		"y472\r": true, "YES 472\n": true, "n\x7fa472\r": true,
		"y\r": false, "yes\r": false, "y471\r": false, "472\r": false, "y1472\r": false,
		"\r": false, "y472\x03": false, "y472": false, "never472\r": false, "\x1by472\r": false, "yellow472\r": false,
	} {
		line, err := terminal.ReadLine(struct {
			io.Reader
			io.Writer
		}{strings.NewReader(keys), io.Discard}, true)
		if answer, _ := parseAnswer(line, "472"); err != nil && !errors.Is(err, io.EOF) || answer.GetApprove() != want {
			t.Errorf("%q: got %v, %v", keys, answer, err)
		}
	}
}
