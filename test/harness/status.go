package harness

import (
	"fmt"
	"strings"
	"testing"

	"google.golang.org/genproto/googleapis/rpc/errdetails"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"
)

// Refusal describes the error that a test expects from a call on the generated client.
type Refusal struct {
	Code codes.Code
	// Reason is the reason in the error's ErrorInfo, such as "PATH_NOT_FOUND".
	Reason string
	// Field is the request field at fault, if any. The error's message must name it
	// too.
	Field string
	// Says is text that the error's message must contain.
	Says string
}

// Check fails the test unless err is this refusal.
func (want Refusal) Check(t testing.TB, err error) {
	t.Helper()
	st := status.Convert(err)
	got := Refusal{Code: st.Code(), Says: st.Message()}
	for _, detail := range st.Details() {
		if info, ok := detail.(*errdetails.ErrorInfo); ok && info.GetDomain() == "cordon" {
			got.Reason, got.Field = info.GetReason(), info.GetMetadata()["field"]
		}
	}
	if got.Code != want.Code || got.Reason != want.Reason || got.Field != want.Field ||
		!strings.Contains(got.Says, want.Says) || !strings.Contains(got.Says, want.Field) {
		t.Errorf("got %+v\nwant %+v", got, want)
	}
}

// ProcStatus returns the fields of /proc/PID/status, with single spaces in each.
func ProcStatus(t testing.TB, pid int) map[string]string {
	t.Helper()
	fields := map[string]string{}
	for line := range strings.Lines(ReadFile(t, fmt.Sprintf("/proc/%d/status", pid))) {
		name, value, _ := strings.Cut(line, ":")
		fields[name] = strings.Join(strings.Fields(value), " ")
	}
	return fields
}
