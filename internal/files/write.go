package files

import (
	"errors"
	"io"
	"io/fs"
	"os"
	"strconv"

	"golang.org/x/sys/unix"

	"github.com/cordon/cordon/internal/sparse"
)

const (
	defaultFileMode fs.FileMode = 0o644
	defaultDirMode  fs.FileMode = 0o755
)

func (w *worker) write(req request) ([]Info, error) {
	p, err := w.resolve(req.Path, lookup{follow: req.Type != Symlink, optional: true, parents: true})
	if err != nil {
		return nil, err
	}
	defer p.close()
	var written *node
	if req.Type == Directory {
		written, err = w.makeDirectory(p, req.Mode)
	} else {
		written, err = w.replace(p, req)
	}
	if err != nil {
		return nil, err
	}
	defer written.close()
	info, err := written.info(req.Path)
	return []Info{info}, err
}

func (w *worker) makeDirectory(p *place, mode *fs.FileMode) (*node, error) {
	dir := p.dir().writable()
	if p.file == nil {
		if err := unix.Mkdirat(dir, p.name, uint32(modeOr(mode, defaultDirMode))); err != nil && !errors.Is(err, unix.EEXIST) {
			return nil, err
		}
	}
	n, err := openNode(dir, p.name)
	if err != nil {
		return nil, err
	}
	if n.kind() != Directory {
		err = unix.ENOTDIR
	} else if mode != nil && *mode != n.mode() {
		// Only if it must, since this clears an inherited setgid bit.
		if err = unix.Fchmodat(w.self, strconv.Itoa(n.fd), uint32(*mode), 0); err == nil {
			err = unix.Fstat(n.fd, &n.stat)
		}
	}
	if err != nil {
		n.close()
		return nil, err
	}
	return n, nil
}

func modeOr(mode *fs.FileMode, otherwise fs.FileMode) fs.FileMode {
	if mode == nil {
		return otherwise
	}
	return *mode
}

// replace makes the whole file or link under its temporary name, and renames it.
func (w *worker) replace(p *place, req request) (written *node, err error) {
	if p.file != nil {
		if err := checkReplaceable(p.file); err != nil {
			return nil, err
		}
	}
	dir := p.dir().writable()
	defer func() {
		if err != nil {
			_ = unix.Unlinkat(dir, req.Temp, 0)
		}
	}()
	if req.Type == Symlink {
		err = unix.Symlinkat(string(req.Target), dir, req.Temp)
	} else {
		err = w.receiveFile(dir, p.file, req)
	}
	if err != nil {
		return nil, err
	}
	if written, err = openNode(dir, req.Temp); err != nil {
		return nil, err
	}
	if err = unix.Renameat(dir, req.Temp, dir, p.name); err != nil {
		written.close()
		return nil, err
	}
	return written, nil
}

// checkReplaceable says before the data is sent what the rename would say after.
func checkReplaceable(old *node) error {
	if err := wantFile(old); err != nil {
		return err
	}
	var stat unix.Statx_t
	if err := unix.Statx(old.fd, "", unix.AT_EMPTY_PATH, 0, &stat); err != nil || stat.Attributes&unix.STATX_ATTR_MOUNT_ROOT == 0 {
		return err
	}
	var filesystem unix.Statfs_t
	if unix.Fstatfs(old.fd, &filesystem) == nil && filesystem.Flags&unix.ST_RDONLY != 0 {
		return unix.EROFS
	}
	return errMountPoint
}

// receiveFile leaves the file at req.Temp. Where the filesystem allows, it has
// no name until it is whole, so that not even a kill leaves a part of it.
func (w *worker) receiveFile(dir int, old *node, req request) error {
	const flags, private = unix.O_WRONLY | unix.O_CLOEXEC, 0o600
	fd, err := unix.Openat(dir, ".", flags|unix.O_TMPFILE, private)
	named := errors.Is(err, unix.EOPNOTSUPP)
	if named {
		fd, err = unix.Openat(dir, req.Temp, flags|unix.O_CREAT|unix.O_EXCL, private)
	}
	if err != nil {
		return err
	}
	file := os.NewFile(uintptr(fd), "file")
	defer file.Close()
	if req.Sparse {
		out := sparse.NewWriter(file)
		if err = w.receive(out); err == nil {
			err = out.Finish()
		}
	} else {
		err = w.receive(file)
	}
	if err != nil {
		return err
	}
	mode := defaultFileMode
	if old != nil {
		mode = old.mode()
		// The mode speaks of the old group, which the user may not be free to give.
		_ = unix.Fchown(fd, -1, int(old.stat.Gid))
		// A crash of the host must not lose both the old content and the new.
		if err := file.Sync(); err != nil {
			return err
		}
	}
	if err := file.Chmod(modeOr(req.Mode, mode)); err != nil {
		return err
	}
	if !named {
		if err := unix.Linkat(w.self, strconv.Itoa(fd), dir, req.Temp, unix.AT_SYMLINK_FOLLOW); err != nil {
			return err
		}
	}
	// A network filesystem may report a failed write only now.
	return file.Close()
}

func (w *worker) receive(file io.Writer) error {
	for {
		var next piece
		if _, err := w.conn.Recv(&next); err != nil || next.End {
			return err
		}
		chunk := w.buffer[:next.Bytes]
		if _, err := io.ReadFull(w.data, chunk); err != nil {
			return err
		}
		if _, err := file.Write(chunk); err != nil {
			return err
		}
	}
}

func (w *worker) sweep(req request) error {
	p, err := w.resolve(req.Path, lookup{follow: req.Type != Symlink, optional: true})
	if err != nil {
		return err
	}
	defer p.close()
	return unix.Unlinkat(p.dir().writable(), req.Temp, 0)
}
