package harness

import (
	"encoding/json"
	"fmt"
	"strings"
	"testing"

	"google.golang.org/protobuf/encoding/protojson"
	"google.golang.org/protobuf/proto"

	cordonv1 "github.com/cordon/cordon/gen/cordon/v1"
)

// Result is the output and exit code of a program. Each Want method ends the test if
// its check fails, and returns the Result so that checks can be chained.
type Result struct {
	Stdout, Stderr string
	// Code is 128+N after signal N.
	Code int

	t       testing.TB
	command string
}

// String describes the run, for a failure message.
func (r Result) String() string {
	return fmt.Sprintf("%s exited with %d%s", r.command, r.Code, showStreams(r.Stdout, r.Stderr))
}

func showStreams(stdout, stderr string) string {
	return fmt.Sprintf("\nstdout: %.4000s\nstderr: %.4000s", stdout, stderr)
}

func (r Result) want(holds bool, format string, args ...any) Result {
	r.t.Helper()
	if !holds {
		skipIfHostIsUnwritable(r.t, r.Stderr)
		r.t.Fatalf("want %s, but %s", fmt.Sprintf(format, args...), r)
	}
	return r
}

// OK checks that the exit code is 0, and returns stdout without surrounding space.
func (r Result) OK() string {
	r.t.Helper()
	return strings.TrimSpace(r.WantCode(0).Stdout)
}

// WantCode checks the exit code.
func (r Result) WantCode(code int) Result {
	r.t.Helper()
	return r.want(r.Code == code, "exit code %d", code)
}

// WantFailure checks that the command ran and failed. Codes 124 to 127 do not count:
// they mean that it timed out or never started, which proves no refusal.
func (r Result) WantFailure() Result {
	r.t.Helper()
	return r.want(r.Code != 0 && (r.Code < 124 || r.Code > 127), "the command to run and fail")
}

// WantOut checks that the exit code is 0 and that stdout is exactly this.
func (r Result) WantOut(stdout string) Result {
	r.t.Helper()
	return r.want(r.Code == 0 && r.Stdout == stdout, "exit code 0 and stdout %.4000q", stdout)
}

// WantOutHas checks that stdout contains each text.
func (r Result) WantOutHas(texts ...string) Result {
	r.t.Helper()
	for _, text := range texts {
		r.want(strings.Contains(r.Stdout, text), "%q in stdout", text)
	}
	return r
}

// WantErr checks that stderr contains each text.
func (r Result) WantErr(texts ...string) Result {
	r.t.Helper()
	for _, text := range texts {
		r.want(strings.Contains(r.Stderr, text), "%q in stderr", text)
	}
	return r
}

// WantNowhere checks that neither stdout nor stderr contains text.
func (r Result) WantNowhere(text string) Result {
	r.t.Helper()
	return r.want(!strings.Contains(r.Stdout, text) && !strings.Contains(r.Stderr, text), "no %q in the output", text)
}

// JSON checks that the exit code is 0, and decodes stdout as a protobuf message:
//
//	usage := harness.JSON[cordonv1.Usage](s.Supctl("stats", id, "-o", "json"))
func JSON[T any, P message[T]](r Result) P {
	r.t.Helper()
	return Decode[T, P](r.t, r.OK())
}

type message[T any] interface {
	*T
	proto.Message
}

// Decode parses a protobuf message from JSON. It returns nil for null.
func Decode[T any, P message[T]](t testing.TB, text string) P {
	t.Helper()
	if text == "null" {
		return nil
	}
	m := P(new(T))
	if err := protojson.Unmarshal([]byte(text), m); err != nil {
		t.Fatalf("decode %T: %v\n%s", m, err, text)
	}
	return m
}

// JSONMember returns the JSON text of one key's value in an object.
func JSONMember(t testing.TB, object, key string) string {
	t.Helper()
	var members map[string]json.RawMessage
	if err := json.Unmarshal([]byte(object), &members); err != nil || members[key] == nil {
		t.Fatalf("want an object with the key %q (%v):\n%s", key, err, object)
	}
	return string(members[key])
}

// Report is the file that --report writes.
type Report struct {
	SandboxID string `json:"sandboxId"`
	ExitCode  int    `json:"exitCode"`
	Error     string `json:"error"`

	Result   *cordonv1.Result   `json:"-"`
	Counters *cordonv1.Counters `json:"-"`
}

// ReadReport reads the file that --report wrote.
func ReadReport(t testing.TB, path string) Report {
	t.Helper()
	text := ReadFile(t, path)
	var report Report
	Check(t, json.Unmarshal([]byte(text), &report))
	report.Result = Decode[cordonv1.Result](t, JSONMember(t, text, "result"))
	report.Counters = Decode[cordonv1.Counters](t, JSONMember(t, text, "counters"))
	return report
}
