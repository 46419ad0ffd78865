package files

// gVisor can neither set nor list the extended attributes of the host's files. A helper inside
// names such a file to the supervisor, which has a helper in the enclosure do that.

import (
	"errors"
	"strconv"

	"golang.org/x/sys/unix"

	"github.com/cordon/cordon/internal/model/filesmsg"
)

func setAttributes(fd int, attributes []filesmsg.Attribute) error {
	for _, a := range attributes {
		if err := unix.Fsetxattr(fd, attributePrefix+string(a.Name), a.Value, 0); err != nil {
			return err
		}
	}
	return nil
}

// outsidePath returns a path to n that has no link, or nil if n is on a filesystem of gVisor's own.
func (w *worker) outsidePath(n *node) []byte {
	var filesystem unix.Statfs_t
	if unix.Fstatfs(n.fd, &filesystem) != nil || filesystem.Type != unix.V9FS_MAGIC {
		return nil
	}
	size, err := unix.Readlinkat(w.self, strconv.Itoa(n.fd), w.buffer[:filesmsg.MaxPath+1])
	if err != nil || size > filesmsg.MaxPath {
		return nil
	}
	return append([]byte(nil), w.buffer[:size]...)
}

// awaitAttributes has a file that is being written given its attributes from outside. Its
// name is still the random one, so no other file can be taken for it, and none sees it without them.
func (w *worker) awaitAttributes(dir *node, name string) error {
	outside := w.outsidePath(dir)
	if outside == nil {
		return unix.EOPNOTSUPP
	}
	if outside = []byte(join(string(outside), name)); len(outside) > filesmsg.MaxPath {
		return unix.ENAMETOOLONG
	}
	if err := w.conn.Send(filesmsg.Reply{Unfinished: outside}); err != nil {
		return err
	}
	_, err := w.conn.Recv(&filesmsg.Piece{})
	return err
}

func (w *worker) setAttributesAt(req filesmsg.Request) error {
	p, err := w.resolve(req.Path, lookup{})
	if err != nil {
		return err
	}
	defer p.close()
	n, err := openNode(p.dir().writable(), p.name)
	if err != nil {
		return err
	}
	defer n.close()
	if n.kind() != filesmsg.Regular {
		return filesmsg.ErrSpecial
	}
	fd, err := w.reopen(n, unix.O_RDONLY|unix.O_NONBLOCK)
	if err != nil {
		return err
	}
	defer unix.Close(fd)
	return setAttributes(fd, req.Attributes)
}

// findAttributes returns the paths that have attributes, and those that only another user can reach.
func (w *worker) findAttributes(paths [][]byte) (found []filesmsg.Info) {
	for _, path := range paths {
		var size int
		p, err := w.resolve(path, lookup{})
		if err == nil {
			size, err = unix.Listxattr(w.pathOf(p.file), nil)
			p.close()
		}
		if size > 0 || errors.Is(err, unix.EACCES) {
			found = append(found, filesmsg.Info{Path: path, Type: filesmsg.Regular})
		}
	}
	return found
}
