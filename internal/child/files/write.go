package files

import (
	"errors"
	"io"
	"io/fs"
	"strconv"

	"golang.org/x/sys/unix"

	"github.com/cordon/cordon/internal/model/fileacl"
	"github.com/cordon/cordon/internal/model/filesmsg"
	"github.com/cordon/cordon/internal/model/sparse"
)

const (
	defaultFileMode fs.FileMode = 0o644
	defaultDirMode  fs.FileMode = 0o755
	// privateMode is a file's while it is being written.
	privateMode = 0o600
	// newSuffix ends the temporary name of a file that replaces none, so that a watch can tell.
	newSuffix = "-new"
)

func (w *worker) write(req filesmsg.Request) ([]filesmsg.Info, error) {
	owner, err := w.resolveOwner(req.Owner)
	if err != nil {
		return nil, err
	}
	p, err := w.resolve(req.Path, lookup{follow: req.Type != filesmsg.Symlink, optional: true, parents: true, owner: owner})
	if err != nil {
		return nil, err
	}
	defer p.close()
	var written *node
	if req.Type == filesmsg.Directory {
		written, err = w.makeDirectory(p, req.Mode, owner)
	} else {
		written, err = w.replace(p, req, owner, w.receive)
	}
	if err != nil {
		return nil, err
	}
	defer written.close()
	info, err := w.describe(written, req.Path)
	return []filesmsg.Info{info}, err
}

// makeOwnedDir makes a directory and gives it to owner, unless that is nil or the name is taken.
func (w *worker) makeOwnedDir(parent int, name string, mode fs.FileMode, owner *filesmsg.Owner) error {
	err := w.mkdirAt(parent, name, mode)
	if errors.Is(err, unix.EEXIST) {
		return nil
	} else if err != nil || owner == nil {
		return err
	}
	dir, err := unix.Openat(parent, name, unix.O_PATH|unix.O_DIRECTORY|unix.O_NOFOLLOW|unix.O_CLOEXEC, 0)
	if err != nil {
		return err
	}
	defer unix.Close(dir)
	if err = w.chown(dir, owner); err != nil {
		_ = w.unlinkAt(parent, name, unix.AT_REMOVEDIR)
	}
	return err
}

func (w *worker) makeDirectory(p *place, mode *fs.FileMode, owner *filesmsg.Owner) (*node, error) {
	dir := p.dir().writable()
	if p.file == nil {
		if err := w.makeOwnedDir(dir, p.name, modeOr(mode, defaultDirMode), owner); err != nil {
			return nil, err
		}
	}
	n, err := openNode(dir, p.name)
	if err != nil {
		return nil, err
	}
	if n.kind() != filesmsg.Directory {
		err = unix.ENOTDIR
	} else if mode != nil && *mode != n.mode() {
		// Change the mode only if it differs, since a chmod clears an inherited setgid bit.
		err = w.chmod(n, *mode)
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

// replace makes the whole file or link under the name req.Temp, and renames it into place.
// fill writes a regular file's content.
func (w *worker) replace(p *place, req filesmsg.Request, owner *filesmsg.Owner, fill func(io.Writer) error) (written *node, err error) {
	if p.file != nil {
		if err := w.checkReplaceable(p); err != nil {
			return nil, err
		}
	} else {
		req.Temp += newSuffix
	}
	dir := p.dir().writable()
	defer func() {
		if err != nil {
			_ = w.unlinkAt(dir, req.Temp, 0)
		}
	}()
	if req.Type == filesmsg.Symlink {
		err = w.orGuard(unix.Symlinkat(string(req.Target), dir, req.Temp), unix.SYS_SYMLINKAT, string(req.Target), descriptor(dir), req.Temp)
	} else {
		err = w.writeTemp(p, req, owner, fill)
	}
	if err != nil {
		return nil, err
	}
	if written, err = openNode(dir, req.Temp); err != nil {
		return nil, err
	}
	if req.Type == filesmsg.Symlink && owner != nil {
		err = errors.Join(w.chown(written.fd, owner), unix.Fstat(written.fd, &written.stat))
	}
	if err == nil {
		err = w.renameAt(dir, req.Temp, dir, p.name)
	}
	if err != nil {
		written.close()
		return nil, err
	}
	return written, nil
}

// checkReplaceable returns the error that the final rename would give, so that no
// data is sent in vain.
func (w *worker) checkReplaceable(p *place) error {
	old := p.file
	if err := wantFile(old); err != nil {
		return err
	}
	var stat unix.Statx_t
	if err := unix.Statx(old.fd, "", unix.AT_EMPTY_PATH, 0, &stat); err != nil || stat.Attributes&unix.STATX_ATTR_MOUNT_ROOT == 0 {
		return err
	}
	var filesystem unix.Statfs_t
	if unix.Fstatfs(old.fd, &filesystem) == nil && filesystem.Flags&unix.ST_RDONLY != 0 {
		// A file that the guard holds is a read-only mount too, but can be replaced, so ask the guard.
		return w.orGuard(unix.EROFS, unix.SYS_FACCESSAT2, descriptor(p.dir().fd), p.name, unix.F_OK, unix.AT_SYMLINK_NOFOLLOW)
	}
	return filesmsg.ErrMountPoint
}

// writeTemp writes the content to req.Temp. Where the filesystem allows, the file
// has no name until it is whole, so that not even a kill leaves a part of it.
func (w *worker) writeTemp(p *place, req filesmsg.Request, owner *filesmsg.Owner, fill func(io.Writer) error) error {
	dir, old := p.dir().writable(), p.file
	const flags = unix.O_WRONLY | unix.O_CLOEXEC
	file, err := w.createAt(dir, ".", flags|unix.O_TMPFILE, privateMode)
	named := errors.Is(err, unix.EOPNOTSUPP)
	if named {
		file, err = w.createAt(dir, req.Temp, flags|unix.O_CREAT|unix.O_EXCL, privateMode)
	}
	if err != nil {
		return err
	}
	defer file.Close()
	fd := int(file.Fd())
	if req.Sparse {
		out := sparse.NewWriter(file)
		if err = fill(out); err == nil {
			err = out.Finish()
		}
	} else {
		err = fill(file)
	}
	if err != nil {
		return err
	}
	for _, a := range req.Attributes {
		if err := unix.Fsetxattr(fd, attributePrefix+string(a.Name), a.Value, 0); err != nil {
			return err
		}
	}
	mode := defaultFileMode
	if old != nil {
		mode = old.mode()
		w.keepAttributes(fd, old)
		// Keep the old group, which the old mode was meant for. It fails unless the user is a member.
		_ = unix.Fchown(fd, -1, int(old.stat.Gid))
		if w.isRoot && owner == nil {
			_ = unix.Fchown(fd, int(old.stat.Uid), -1)
		}
		var kept bool
		if named && w.isOutside(old) {
			if kept, err = w.awaitACL(p, req.Temp); err != nil {
				return err
			}
		} else {
			kept = fileacl.Copy(fd, w.pathOf(old))
		}
		if !kept {
			// Without the ACL, the other bits could let in users whom it kept out.
			mode &= unix.S_IRWXU
		}
		// Sync before the rename, so that a crash of the host cannot lose both the old content and the new.
		if err := file.Sync(); err != nil {
			return err
		}
	}
	if err := w.chown(fd, owner); err != nil {
		return err
	}
	if err := file.Chmod(modeOr(req.Mode, mode)); err != nil {
		return err
	}
	if !named {
		err := unix.Linkat(w.self, strconv.Itoa(fd), dir, req.Temp, unix.AT_SYMLINK_FOLLOW)
		if err = w.orGuard(err, unix.SYS_LINKAT, descriptor(fd), "", descriptor(dir), req.Temp, unix.AT_EMPTY_PATH); err != nil {
			return err
		}
	}
	// A network filesystem may report a failed write only now.
	return file.Close()
}

func (w *worker) receive(file io.Writer) error {
	for {
		var next filesmsg.Piece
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

func (w *worker) removeTemp(req filesmsg.Request) error {
	for i, entry := range req.Entries {
		_ = w.removeTemp(filesmsg.Request{Entry: entry, Temp: tempOf(req, i)})
	}
	p, err := w.resolve(req.Path, lookup{follow: req.Type != filesmsg.Symlink, optional: true})
	if err != nil {
		return err
	}
	defer p.close()
	_ = w.unlinkAt(p.dir().writable(), req.Temp+newSuffix, 0)
	return w.unlinkAt(p.dir().writable(), req.Temp, 0)
}
