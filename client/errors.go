package client

import (
	"context"
	"errors"
	"fmt"
	"io/fs"
	"syscall"

	"google.golang.org/genproto/googleapis/rpc/errdetails"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	cordonv1 "github.com/cordon/cordon/gen/cordon/v1"
)

// The supervisor's errors match one of these under [errors.Is]. There is one
// for each [cordonv1.ErrorReason], which says what it means.
var (
	ErrInvalidArgument   = sentinel(cordonv1.ErrorReason_ERROR_REASON_INVALID_ARGUMENT, "invalid argument")
	ErrUnknownField      = sentinel(cordonv1.ErrorReason_ERROR_REASON_UNKNOWN_FIELD, "the supervisor does not know a field")
	ErrPathNotFound      = sentinel(cordonv1.ErrorReason_ERROR_REASON_PATH_NOT_FOUND, "no such path")
	ErrPermissionDenied  = sentinel(cordonv1.ErrorReason_ERROR_REASON_PERMISSION_DENIED, "permission denied")
	ErrPolicyConflict    = sentinel(cordonv1.ErrorReason_ERROR_REASON_POLICY_CONFLICT, "the operator's policy forbids it")
	ErrSandboxNotFound   = sentinel(cordonv1.ErrorReason_ERROR_REASON_SANDBOX_NOT_FOUND, "no such sandbox")
	ErrCommandNotFound   = sentinel(cordonv1.ErrorReason_ERROR_REASON_COMMAND_NOT_FOUND, "no such command id")
	ErrAskNotFound       = sentinel(cordonv1.ErrorReason_ERROR_REASON_ASK_NOT_FOUND, "nothing waits for that answer")
	ErrAlreadyExists     = sentinel(cordonv1.ErrorReason_ERROR_REASON_ALREADY_EXISTS, "already exists")
	ErrQuotaExceeded     = sentinel(cordonv1.ErrorReason_ERROR_REASON_QUOTA_EXCEEDED, "quota exceeded")
	ErrSandboxNotRunning = sentinel(cordonv1.ErrorReason_ERROR_REASON_SANDBOX_NOT_RUNNING, "the sandbox is not running")
	ErrPortUnreachable   = sentinel(cordonv1.ErrorReason_ERROR_REASON_PORT_UNREACHABLE, "the port is unreachable")
	ErrHostUnsupported   = sentinel(cordonv1.ErrorReason_ERROR_REASON_HOST_UNSUPPORTED, "this host cannot do that")
	ErrLaunchFailed      = sentinel(cordonv1.ErrorReason_ERROR_REASON_LAUNCH_FAILED, "the launch failed")
	ErrShuttingDown      = sentinel(cordonv1.ErrorReason_ERROR_REASON_SHUTTING_DOWN, "the supervisor is shutting down")
	ErrInternal          = sentinel(cordonv1.ErrorReason_ERROR_REASON_INTERNAL, "internal error")
	ErrFileFailed        = sentinel(cordonv1.ErrorReason_ERROR_REASON_FILE_FAILED, "the file operation failed")
	ErrConflict          = sentinel(cordonv1.ErrorReason_ERROR_REASON_CONFLICT, "the host's files have changed")
	ErrExportFailed      = sentinel(cordonv1.ErrorReason_ERROR_REASON_EXPORT_FAILED, "the commits could not be handed back")
	ErrImageUnavailable  = sentinel(cordonv1.ErrorReason_ERROR_REASON_IMAGE_UNAVAILABLE, "the image is unavailable")

	ErrTeardownIncomplete = sentinel(cordonv1.ErrorReason_ERROR_REASON_TEARDOWN_INCOMPLETE, "the sandbox is not removed yet")
)

// ErrUnreachable means that no supervisor answered, or that the connection to
// it was lost. Where a dial failed, the error also matches the cause, such as
// [fs.ErrNotExist] or [fs.ErrPermission].
var ErrUnreachable = errors.New("cannot reach the supervisor")

func sentinel(reason cordonv1.ErrorReason, message string) error {
	return &Error{Reason: reason, Message: message}
}

// Error is a request's failure as the supervisor reported it.
type Error struct {
	// Reason is unspecified if gRPC itself refused the request, or if the
	// supervisor gave a reason that is newer than this package.
	Reason cordonv1.ErrorReason
	// Field is the path of the request's field at fault, if there is one.
	Field string
	// Message is for people.
	Message string
	// Advice is the advice in Message, as data.
	Advice []*cordonv1.Advice

	status *status.Status
}

func (e *Error) Error() string { return e.Message }

// Is reports whether target is an *Error with the same reason.
func (e *Error) Is(target error) bool {
	other, ok := target.(*Error)
	return ok && e.Reason == other.Reason && e.Reason != cordonv1.ErrorReason_ERROR_REASON_UNSPECIFIED
}

// GRPCStatus returns the status that the error arrived as, for package status.
func (e *Error) GRPCStatus() *status.Status { return e.status }

// translate maps what gRPC returns for a call made under ctx to this package's errors.
func (c *Client) translate(ctx context.Context, err error) error {
	st, ok := status.FromError(err)
	if err == nil || !ok {
		return err
	}
	e := &Error{Message: st.Message(), status: st}
	details := st.Details()
	for _, detail := range details {
		if advice, ok := detail.(*cordonv1.Advice); ok {
			e.Advice = append(e.Advice, advice)
		}
	}
	for _, detail := range details {
		if info, ok := detail.(*errdetails.ErrorInfo); ok && info.GetDomain() == "cordon" {
			e.Reason = cordonv1.ErrorReason(cordonv1.ErrorReason_value["ERROR_REASON_"+info.GetReason()])
			e.Field = info.GetMetadata()["field"]
			if c.rewriteError != nil {
				c.rewriteError(e)
			}
			return e
		}
	}
	switch {
	case ctx.Err() != nil:
		return ctx.Err()
	case st.Code() == codes.DeadlineExceeded:
		// The supervisor's copy of the deadline can pass before ours.
		return context.DeadlineExceeded
	case st.Code() == codes.Unavailable:
		return c.unreachable(st)
	case st.Code() == codes.Unimplemented:
		e.Message = "the supervisor is older than this client: " + e.Message
	}
	return e
}

// unreachable explains why there is no connection, and what to do about it.
func (c *Client) unreachable(st *status.Status) error {
	cause := c.lastDialError()
	if errno, ok := errors.AsType[syscall.Errno](cause); ok {
		cause = errno
	}
	start, service := "sudo supervisor --socket-group $(id -g)", " (if the package is installed, with `sudo systemctl start cordon` instead)"
	if c.socket != DefaultSocket {
		start, service = start+" --socket "+c.socket, ""
	}
	switch {
	case cause == nil:
		return fmt.Errorf("%w: the connection to %s was lost (%s)", ErrUnreachable, c.socket, st.Message())
	case errors.Is(cause, fs.ErrNotExist):
		return fmt.Errorf("%w: %s: %w; start one with `%s`%s, or set CORDON_SOCKET if it listens elsewhere",
			ErrUnreachable, c.socket, cause, start, service)
	case errors.Is(cause, syscall.ECONNREFUSED):
		return fmt.Errorf("%w: %s: %w, so nothing listens there any more; start it again as it was started before, "+
			"since it finds its sandboxes by its --state-dir", ErrUnreachable, c.socket, cause)
	case errors.Is(cause, fs.ErrPermission):
		return fmt.Errorf("%w: %s: %w; join the socket's group and log in again, or start the supervisor with a group of yours: `%s`",
			ErrUnreachable, c.socket, cause, start)
	case len(c.socket) >= len(syscall.RawSockaddrUnix{}.Path):
		return fmt.Errorf("%w: %s: %w: the path is too long for a Unix socket", ErrUnreachable, c.socket, cause)
	default:
		return fmt.Errorf("%w: %s: %w", ErrUnreachable, c.socket, cause)
	}
}

// ExitError reports a command that did not exit with 0, or could not start.
type ExitError struct {
	Result *cordonv1.Result
	// Stderr is the start of the command's standard error, if [Cmd.Output] collected it.
	Stderr []byte
}

// ExitCode returns the code that a shell would report, which is never 0.
func (e *ExitError) ExitCode() int {
	if code := e.Result.GetExitCode(); code != 0 {
		return int(code)
	}
	return exitFailure
}

func (e *ExitError) Error() string {
	switch {
	case e.Result.GetMessage() != "":
		return e.Result.GetMessage()
	case e.Result.GetSignal() != 0:
		return "signal: " + syscall.Signal(e.Result.GetSignal()).String()
	default:
		return fmt.Sprintf("exit status %d", e.ExitCode())
	}
}

// exitFailure is the exit code for a failure of Cordon's own.
const exitFailure = 125

// resultError is nil only for a command that positively exited with 0.
func resultError(result *cordonv1.Result) error {
	if result.GetOutcome() == cordonv1.Outcome_OUTCOME_EXITED && result.GetExitCode() == 0 {
		return nil
	}
	return &ExitError{Result: result}
}
