package files

import (
	"errors"
	"fmt"

	"golang.org/x/sys/unix"

	"github.com/cordon/cordon/internal/model/errdefs"
)

// refusal is a cause of failure that no errno states clearly.
type refusal uint8

const (
	errSpecial refusal = iota + 1
	errKernel
	errMountPoint
	errShrank
)

func (r refusal) Error() string {
	switch r {
	case errSpecial:
		return "it is a FIFO, a socket or a device"
	case errKernel:
		return "it lies in /proc or /sys, which only a command can use"
	case errMountPoint:
		return "it is a mount point, which cannot be replaced or removed"
	case errShrank:
		return "it shrank while it was being read"
	}
	return "an unknown cause"
}

// failure is why a call failed. It crosses to the supervisor as numbers, which
// chooses the words.
type failure struct {
	Errno   unix.Errno
	Refusal refusal
	// Path is set if the failure was beneath the path of the request.
	Path []byte
	// Others counts further paths that failed.
	Others uint64
}

func (f *failure) Error() string { return f.cause().Error() }

func (f *failure) cause() error {
	if f.Refusal != 0 {
		return f.Refusal
	}
	return f.Errno
}

// failureAt returns err as a failure at path, unless it is nil or has its place already.
func failureAt(path string, err error) *failure {
	f, ok := errors.AsType[*failure](err)
	if ok || err == nil {
		return f
	}
	f = &failure{Errno: unix.EIO, Path: []byte(path[:min(len(path), MaxPath)])}
	if !errors.As(err, &f.Refusal) {
		errors.As(err, &f.Errno)
	}
	return f
}

// explain returns the error that the caller of req is to see.
func (f *failure) explain(req request) error {
	reason, detail := errdefs.FileFailed, ""
	switch f.Errno {
	case unix.ENOENT:
		reason = errdefs.PathNotFound
	case unix.EACCES, unix.EPERM, unix.EROFS:
		reason = errdefs.PermissionDenied
	case unix.ENOSPC, unix.EDQUOT, unix.ENOMEM:
		reason = errdefs.QuotaExceeded
	}
	if f.Others > 0 {
		detail = fmt.Sprintf(" (and %d more could not be listed)", f.Others)
	}
	path := req.Path
	if len(f.Path) > 0 {
		path = f.Path
	}
	return errdefs.New(reason, "", "cannot %s %q: %w%s", req.Op.verb(), path, f.cause(), detail)
}
