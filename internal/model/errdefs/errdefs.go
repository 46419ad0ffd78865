// Package errdefs defines the few classes of error that callers can tell
// apart. The server maps them to gRPC codes in one place. It is pure.
package errdefs

import (
	"errors"
	"fmt"
	"strings"
)

// Reason is a class of error, spelt as in the API's ErrorReason.
type Reason string

// The API's ErrorReason says what each one means.
const (
	InvalidArgument   Reason = "INVALID_ARGUMENT"
	UnknownField      Reason = "UNKNOWN_FIELD"
	PathNotFound      Reason = "PATH_NOT_FOUND"
	PermissionDenied  Reason = "PERMISSION_DENIED"
	PolicyConflict    Reason = "POLICY_CONFLICT"
	SandboxNotFound   Reason = "SANDBOX_NOT_FOUND"
	CommandNotFound   Reason = "COMMAND_NOT_FOUND"
	AskNotFound       Reason = "ASK_NOT_FOUND"
	AlreadyExists     Reason = "ALREADY_EXISTS"
	QuotaExceeded     Reason = "QUOTA_EXCEEDED"
	SandboxNotRunning Reason = "SANDBOX_NOT_RUNNING"
	PortUnreachable   Reason = "PORT_UNREACHABLE"
	HostUnsupported   Reason = "HOST_UNSUPPORTED"
	LaunchFailed      Reason = "LAUNCH_FAILED"
	ShuttingDown      Reason = "SHUTTING_DOWN"
	FileFailed        Reason = "FILE_FAILED"
	Conflict          Reason = "CONFLICT"
	ExportFailed      Reason = "EXPORT_FAILED"
	ImageUnavailable  Reason = "IMAGE_UNAVAILABLE"
	ScheduleNotFound  Reason = "SCHEDULE_NOT_FOUND"
	ScheduleRunning   Reason = "SCHEDULE_RUNNING"
	VolumeNotFound    Reason = "VOLUME_NOT_FOUND"
	SnapshotNotFound  Reason = "SNAPSHOT_NOT_FOUND"
	MemoryUnusable    Reason = "MEMORY_UNUSABLE"
	VolumeInUse       Reason = "VOLUME_IN_USE"

	TeardownIncomplete Reason = "TEARDOWN_INCOMPLETE"
)

// Error is a failure of one class, about one field of a request or none.
type Error struct {
	Reason Reason
	// Field is a path in the request, such as "spec.mounts[1].source".
	Field string
	Err   error
}

// New returns an error of a class. The format may use %w.
func New(reason Reason, field, format string, args ...any) error {
	return &Error{Reason: reason, Field: field, Err: fmt.Errorf(format, args...)}
}

func (e *Error) Error() string {
	if e.Field == "" {
		return e.Err.Error()
	}
	return e.Field + ": " + e.Err.Error()
}

func (e *Error) Unwrap() error { return e.Err }

// ReasonOf returns the class of err, or "" if it has none.
func ReasonOf(err error) Reason {
	if e, ok := errors.AsType[*Error](err); ok {
		return e.Reason
	}
	return ""
}

// maxProblems keeps a status small enough for the headers that carry it.
const maxProblems = 8

// Problems collects what is wrong with a request, so that it is reported at once.
type Problems []*Error

// Addf records an invalid argument.
func (p *Problems) Addf(field, format string, args ...any) {
	p.add(InvalidArgument, field, format, args...)
}

// TooManyf records a list that is past its limit.
func (p *Problems) TooManyf(field, format string, args ...any) {
	p.add(QuotaExceeded, field, format, args...)
}

func (p *Problems) add(reason Reason, field, format string, args ...any) {
	if len(*p) < maxProblems {
		*p = append(*p, &Error{Reason: reason, Field: field, Err: fmt.Errorf(format, args...)})
	}
}

// Err returns the problems as one error, or nil if there are none.
func (p Problems) Err() error {
	if len(p) == 0 {
		return nil
	}
	return p
}

func (p Problems) Error() string {
	lines := make([]string, len(p))
	for i, e := range p {
		lines[i] = e.Error()
	}
	return strings.Join(lines, "; ")
}

// Unwrap lets errors.As find the first problem.
func (p Problems) Unwrap() error { return p[0] }
