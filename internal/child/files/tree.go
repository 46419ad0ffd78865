package files

import (
	"errors"
	"strings"

	"golang.org/x/sys/unix"

	"github.com/cordon/cordon/internal/model/filesmsg"
)

// direntBytes is how much of a directory is held at a time, at each level.
const direntBytes = 4 << 10

// eachName visits the names in a directory, in the kernel's order. Sorting them
// would let the workload decide how much memory the helper uses.
func (w *worker) eachName(dir *node, visit func(name string) error) error {
	fd, err := w.reopen(dir, unix.O_RDONLY|unix.O_DIRECTORY)
	if err != nil {
		return err
	}
	defer unix.Close(fd)
	for {
		n, err := unix.Getdents(fd, w.buffer[:direntBytes])
		if n <= 0 {
			return err
		}
		_, _, names := unix.ParseDirent(w.buffer[:n], -1, nil)
		for _, name := range names {
			if err := visit(name); err != nil {
				return err
			}
		}
	}
}

func join(dir, name string) string { return strings.TrimSuffix(dir, "/") + "/" + name }

// lister is one listing in progress.
type lister struct {
	*worker
	filesmsg.ListOptions
	batch []filesmsg.Info
	size  int
	// missed is the first path that could not be listed.
	missed *filesmsg.Failure
	// lost is the error of a failed send to the supervisor.
	lost error
}

// list lists the files at or beneath req.Path. It sends each full batch, and returns the last batch.
func (w *worker) list(req filesmsg.Request) ([]filesmsg.Info, error) {
	p, err := w.resolve(req.Path, lookup{follow: true})
	if errors.Is(err, unix.ENOENT) {
		return nil, nil
	}
	if err != nil {
		return nil, err
	}
	defer p.close()
	l, path := &lister{worker: w, ListOptions: req.ListOptions}, string(req.Path)
	if p.file.kind() == filesmsg.Directory {
		l.note(path, l.listDir(p.file, path, 1))
	} else {
		l.note(path, l.add(p.file, path))
	}
	if l.missed != nil {
		return l.batch, l.missed
	}
	return l.batch, nil
}

// note records a failure. It ignores a file that has gone meanwhile.
func (l *lister) note(path string, err error) {
	switch {
	case err == nil, errors.Is(err, unix.ENOENT):
	case l.missed == nil:
		l.missed = failureAt(path, err)
	default:
		l.missed.Others++
	}
}

func (l *lister) listDir(dir *node, path string, level uint32) error {
	return l.eachName(dir, func(name string) error {
		child := join(path, name)
		l.note(child, l.visit(dir, name, child, level))
		return l.lost
	})
}

func (l *lister) visit(dir *node, name, path string, level uint32) error {
	if len(path) > filesmsg.MaxPath {
		return unix.ENAMETOOLONG
	}
	n, err := openNode(dir.fd, name)
	if err != nil {
		return err
	}
	defer n.close()
	if err := l.add(n, path); err != nil || level == l.Depth || n.kind() != filesmsg.Directory || n.isKernel() {
		return err
	}
	return l.listDir(n, path, level+1)
}

func (l *lister) add(n *node, path string) error {
	if !l.AllTypes && n.kind() != filesmsg.Regular {
		return nil
	}
	info, err := l.describe(n, []byte(path))
	if err != nil {
		return err
	}
	l.batch = append(l.batch, info)
	if l.size += replySize(&info); l.size >= filesmsg.BatchBytes {
		l.lost = l.conn.Send(filesmsg.Reply{Infos: l.batch})
		l.batch, l.size = l.batch[:0], 0
	}
	return l.lost
}

func (w *worker) remove(req filesmsg.Request) error {
	p, err := w.resolve(req.Path, lookup{})
	if err != nil {
		return err
	}
	defer p.close()
	if p.name == "." {
		return filesmsg.ErrMountPoint
	}
	if req.Op == filesmsg.Empty {
		return w.empty(p.dir().writable(), p.name, string(req.Path))
	}
	if f := w.unlink(p.dir().writable(), p.name, string(req.Path), req.Recursive); f != nil {
		return f
	}
	return nil
}

// unlink removes a name. It empties a directory only after rmdir has failed with
// ENOTEMPTY, so it never enters a mount, nor a directory that it may not remove.
func (w *worker) unlink(dir int, name, path string, recursive bool) *filesmsg.Failure {
	err := w.unlinkAt(dir, name, 0)
	if errors.Is(err, unix.EISDIR) {
		err = w.unlinkAt(dir, name, unix.AT_REMOVEDIR)
	}
	if recursive && errors.Is(err, unix.ENOTEMPTY) {
		if err = w.empty(dir, name, path); err == nil {
			err = w.unlinkAt(dir, name, unix.AT_REMOVEDIR)
		}
	}
	if errors.Is(err, unix.EBUSY) {
		err = filesmsg.ErrMountPoint
	}
	return failureAt(path, err)
}

func (w *worker) empty(parent int, name, path string) error {
	if len(path) > filesmsg.MaxPath {
		return unix.ENAMETOOLONG
	}
	dir, err := openNode(parent, name)
	if err != nil {
		return err
	}
	defer dir.close()
	return w.eachName(dir, func(name string) error {
		if f := w.unlink(dir.fd, name, join(path, name), true); f != nil && f.Errno != unix.ENOENT {
			return f
		}
		return nil
	})
}
