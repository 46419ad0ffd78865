package host

import (
	"errors"
	"os"

	"github.com/cordon/cordon/internal/cgroup"
	"github.com/cordon/cordon/internal/model/advice"
	"github.com/cordon/cordon/internal/model/errdefs"
	"golang.org/x/sys/unix"
)

// ClassifyLaunch classifies err as a full disk, an unsupported host, or a plain failure.
func ClassifyLaunch(err error) error {
	// ENOSPC has other uses than for a file that could not be written.
	_, aboutFile := errors.AsType[*os.PathError](err)
	_, aboutRename := errors.AsType[*os.LinkError](err)
	if (aboutFile || aboutRename) && (errors.Is(err, unix.ENOSPC) || errors.Is(err, unix.EDQUOT)) {
		return errdefs.New(errdefs.QuotaExceeded, "", "the disk of the supervisor's state directory is full: cannot %w", err)
	}
	for _, lacking := range []error{
		cgroup.ErrUnsupported, errors.ErrUnsupported, unix.EPERM, unix.ENODEV, unix.EPROTONOSUPPORT, unix.EAFNOSUPPORT,
	} {
		if errors.Is(err, lacking) {
			return errdefs.New(errdefs.HostUnsupported, "", "this host cannot %w; %w says what it needs", err, advice.Call("Diagnose", ""))
		}
	}
	return errdefs.New(errdefs.LaunchFailed, "", "cannot %w", err)
}
