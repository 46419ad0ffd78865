package client

import (
	"context"
	"errors"
	"io/fs"
	"net"
	"path/filepath"
	"strings"
	"syscall"
	"testing"

	"google.golang.org/genproto/googleapis/rpc/errdetails"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	cordonv1 "github.com/cordon/cordon/gen/cordon/v1"
)

func newClient(t *testing.T, socket string) *Client {
	t.Helper()
	c, err := New(socket)
	if err != nil {
		t.Fatal(err)
	}
	t.Cleanup(func() { _ = c.Close() })
	return c
}

func TestEachReasonMatchesOneSentinel(t *testing.T) {
	sentinels := []error{
		ErrInvalidArgument, ErrUnknownField, ErrPathNotFound, ErrPermissionDenied, ErrPolicyConflict, ErrSandboxNotFound,
		ErrCommandNotFound, ErrAskNotFound, ErrAlreadyExists, ErrQuotaExceeded, ErrSandboxNotRunning, ErrPortUnreachable,
		ErrHostUnsupported, ErrLaunchFailed, ErrShuttingDown, ErrInternal, ErrFileFailed, ErrConflict, ErrExportFailed,
		ErrImageUnavailable, ErrScheduleNotFound, ErrScheduleRunning, ErrTeardownIncomplete, ErrUnreachable,
		ErrVolumeNotFound, ErrVolumeInUse, ErrSnapshotNotFound, ErrMemoryUnusable,
	}
	for number, name := range cordonv1.ErrorReason_name {
		st, err := status.New(codes.Unavailable, "why").WithDetails(&errdetails.ErrorInfo{
			Domain: "cordon", Reason: strings.TrimPrefix(name, "ERROR_REASON_"), Metadata: map[string]string{"field": "spec.name"},
		})
		if err != nil {
			t.Fatal(err)
		}
		err = new(Client).translate(t.Context(), st.Err())
		matches := 0
		for _, sentinel := range sentinels {
			if errors.Is(err, sentinel) {
				matches++
			}
		}
		e, _ := errors.AsType[*Error](err)
		if matches != min(int(number), 1) || e == nil || e.Field != "spec.name" || e.Error() != "why" || status.Code(err) != codes.Unavailable {
			t.Errorf("%s: %#v matches %d sentinels", name, err, matches)
		}
	}
}

func TestAnUnreachableSupervisorIsExplainedByCause(t *testing.T) {
	dir := t.TempDir()
	listener, err := net.ListenUnix("unix", &net.UnixAddr{Name: filepath.Join(dir, "dead")})
	if err != nil {
		t.Fatal(err)
	}
	listener.SetUnlinkOnClose(false)
	if err := listener.Close(); err != nil {
		t.Fatal(err)
	}
	for name, want := range map[string]struct {
		cause error
		says  string
	}{
		"a #%?":                  {fs.ErrNotExist, "start one with `sudo supervisor"},
		"dead":                   {syscall.ECONNREFUSED, "start it again as it was started before"},
		strings.Repeat("x", 200): {syscall.EINVAL, "too long"},
	} {
		_, err := newClient(t, filepath.Join(dir, name)).Info(t.Context())
		if !errors.Is(err, ErrUnreachable) || !errors.Is(err, want.cause) || !strings.Contains(err.Error(), want.says) {
			t.Errorf("%s: got %v", name, err)
		}
	}
}

func TestTheSocketComesFromTheArgumentThenTheEnvironment(t *testing.T) {
	for _, c := range [][3]string{{"/a", "/b", "/a"}, {"", "/b", "/b"}, {"", "", DefaultSocket}} {
		t.Setenv("CORDON_SOCKET", c[1])
		if got := newClient(t, c[0]).Socket(); got != c[2] {
			t.Errorf("%q: got %s", c, got)
		}
	}
}

func TestACancelledCallReturnsTheContextsError(t *testing.T) {
	ctx, cancel := context.WithCancel(t.Context())
	cancel()
	err := newClient(t, filepath.Join(t.TempDir(), "s")).Sandbox("dev").Command(ctx, "true").Run()
	if !errors.Is(err, context.Canceled) {
		t.Errorf("got %v", err)
	}
}

func TestOnlyAnExitWithZeroIsSuccess(t *testing.T) {
	for _, result := range []*cordonv1.Result{nil, {}, {Outcome: cordonv1.Outcome_OUTCOME_TIMED_OUT}, {Outcome: 99}} {
		if exit, ok := errors.AsType[*ExitError](resultError(result)); !ok || exit.ExitCode() == 0 {
			t.Errorf("%v passes for success", result)
		}
	}
}
