package filesmsg

import (
	"fmt"

	"golang.org/x/sys/unix"

	"github.com/cordon/cordon/internal/model/errdefs"
)

// Refusal is a cause of failure that no errno states clearly.
type Refusal uint8

// The refusals.
const (
	ErrSpecial Refusal = iota + 1
	ErrKernel
	ErrMountPoint
	ErrShrank
	ErrOtherMount
	ErrNoUser
	ErrNoOwner
	ErrEventsLost
	ErrTooManyWatched
)

func (r Refusal) Error() string {
	switch r {
	case ErrSpecial:
		return "it is a FIFO, a socket or a device"
	case ErrKernel:
		return "it lies in /proc or /sys, which only a command can use"
	case ErrMountPoint:
		return "it is a mount point, which cannot be replaced or removed"
	case ErrShrank:
		return "it shrank while it was being read"
	case ErrOtherMount:
		return "the new path lies on another mount; copy it instead"
	case ErrNoUser, ErrNoOwner:
		return "the sandbox has no such user or group"
	case ErrEventsLost:
		return "events came faster than they were read, and some are lost"
	case ErrTooManyWatched:
		return "it has too many directories to watch"
	}
	return "an unknown cause"
}

// Failure is why a call failed. It holds numbers and no text, so that the
// supervisor chooses the words.
type Failure struct {
	Errno   unix.Errno
	Refusal Refusal
	// Path is set if the failure was beneath the path of the request.
	Path []byte
	// Others counts further paths that failed.
	Others uint64
}

func (f *Failure) Error() string { return f.Cause().Error() }

// Cause returns the Refusal, or else the Errno.
func (f *Failure) Cause() error {
	if f.Refusal != 0 {
		return f.Refusal
	}
	return f.Errno
}

// Explain returns the error that the caller of req is to see.
func (f *Failure) Explain(req Request) error {
	reason, field, detail := errdefs.FileFailed, "", ""
	switch f.Errno {
	case unix.ENOENT:
		reason = errdefs.PathNotFound
	case unix.EACCES, unix.EPERM, unix.EROFS:
		reason = errdefs.PermissionDenied
	case unix.ENOSPC, unix.EDQUOT, unix.ENOMEM, unix.EMFILE:
		reason = errdefs.QuotaExceeded
	}
	switch f.Refusal {
	case ErrNoUser:
		return errdefs.New(errdefs.InvalidArgument, "user", "%q: %w", req.User, f.Refusal)
	case ErrNoOwner:
		return errdefs.New(errdefs.InvalidArgument, "owner", "%q: %w", req.Owner, f.Refusal)
	case ErrOtherMount:
		field = "new_path"
	case ErrEventsLost, ErrTooManyWatched:
		reason = errdefs.QuotaExceeded
	}
	if f.Others > 0 {
		detail = fmt.Sprintf(" (and %d more could not be listed)", f.Others)
	}
	path := req.Path
	if len(f.Path) > 0 {
		path = f.Path
	}
	verbs := map[Op]string{
		Stat: "stat", Read: "read", List: "list", Remove: "remove", Write: "write", Rename: "rename", Change: "change", Watch: "watch",
		ReadMany: "read", WriteMany: "write", LookUp: "find the user for", CopyACL: "set the ACL of",
	}
	return errdefs.New(reason, field, "cannot %s %q: %w%s", verbs[req.Op], path, f.Cause(), detail)
}
