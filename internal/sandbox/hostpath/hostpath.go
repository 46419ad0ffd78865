// Package hostpath classifies the failure to open a path that a caller has named on
// the host. It runs in the supervisor, and needs no privilege.
package hostpath

import (
	"errors"
	"io/fs"

	"golang.org/x/sys/unix"

	"github.com/cordon/cordon/internal/model/errdefs"
	"github.com/cordon/cordon/internal/process/caller"
)

// Error returns err with the reason that a caller is to see, as a problem with field.
func Error(field string, err error) error {
	reason := errdefs.InvalidArgument
	switch {
	case errors.Is(err, fs.ErrNotExist):
		reason = errdefs.PathNotFound
	case errors.Is(err, fs.ErrPermission), errors.Is(err, caller.ErrForbidden):
		reason = errdefs.PermissionDenied
	case errors.Is(err, unix.EMFILE), errors.Is(err, unix.ENFILE), errors.Is(err, unix.ENOMEM):
		reason = errdefs.LaunchFailed
	}
	return errdefs.New(reason, field, "%w", err)
}
