package files

import (
	"errors"
	"io/fs"
	"strconv"

	"golang.org/x/sys/unix"

	"github.com/cordon/cordon/internal/model/filesmsg"
)

func (w *worker) rename(req filesmsg.Request) ([]filesmsg.Info, error) {
	from, err := w.resolve(req.Path, lookup{})
	if err != nil {
		return nil, err
	}
	defer from.close()
	to, err := w.resolve(req.NewPath, lookup{optional: true})
	if err != nil {
		return nil, failureAt(string(req.NewPath), err)
	}
	defer to.close()
	switch err := w.renameAt(from.dir().writable(), from.name, to.dir().writable(), to.name); {
	case errors.Is(err, unix.EXDEV):
		return nil, filesmsg.ErrOtherMount
	case errors.Is(err, unix.EBUSY):
		return nil, filesmsg.ErrMountPoint
	case err != nil:
		return nil, err
	}
	info, err := w.describe(from.file, req.NewPath)
	return []filesmsg.Info{info}, err
}

func (w *worker) change(req filesmsg.Request) ([]filesmsg.Info, error) {
	owner, err := w.resolveOwner(req.Owner)
	if err != nil {
		return nil, err
	}
	p, err := w.resolve(req.Path, lookup{follow: true})
	if err != nil {
		return nil, err
	}
	defer p.close()
	if p.file.isKernel() {
		return nil, filesmsg.ErrKernel
	}
	if err = w.chown(p.file.fd, owner); err == nil && req.Mode != nil {
		err = w.chmod(p.file, *req.Mode)
	}
	if err != nil {
		return nil, err
	}
	// The guard may have changed a copy, which is now at the path.
	return w.stat(req)
}

// chown gives a file to owner, unless that is nil.
func (w *worker) chown(fd int, owner *filesmsg.Owner) error {
	if owner == nil {
		return nil
	}
	return w.orGuard(unix.Fchownat(fd, "", owner.UID, owner.GID, unix.AT_EMPTY_PATH), unix.SYS_FCHOWN, descriptor(fd), owner.UID, owner.GID)
}

// chmod sets the permission bits of n, and refreshes n.stat.
func (w *worker) chmod(n *node, mode fs.FileMode) error {
	err := unix.Fchmodat(w.self, strconv.Itoa(n.fd), uint32(mode), 0)
	if err = w.orGuard(err, unix.SYS_FCHMOD, descriptor(n.fd), int(mode)); err != nil {
		return err
	}
	return unix.Fstat(n.fd, &n.stat)
}
