package files

// gVisor can neither read nor set the ACLs of the host's files. A helper inside that replaces
// such a file names it to the supervisor, which has a helper in the enclosure copy the ACL.

import (
	"strconv"

	"golang.org/x/sys/unix"

	"github.com/cordon/cordon/internal/model/fileacl"
	"github.com/cordon/cordon/internal/model/filesmsg"
)

// isOutside reports whether the helper is in gVisor, and n is on none of gVisor's own filesystems.
func (w *worker) isOutside(n *node) bool {
	var filesystem unix.Statfs_t
	return w.inGuest && unix.Fstatfs(n.fd, &filesystem) == nil && filesystem.Type == unix.V9FS_MAGIC
}

// awaitACL is fileacl.Copy for a file that is being written beside p's, under the name temp.
// That name is random, so no other file can be taken for it.
func (w *worker) awaitACL(p *place, temp string) (kept bool, _ error) {
	size, err := unix.Readlinkat(w.self, strconv.Itoa(p.dir().fd), w.buffer[:filesmsg.MaxPath])
	if err != nil || size+len("/")+max(len(temp), len(p.name)) > filesmsg.MaxPath {
		return false, err
	}
	dir := string(w.buffer[:size])
	if err := w.conn.Send(filesmsg.Reply{Replacing: &[2][]byte{[]byte(join(dir, temp)), []byte(join(dir, p.name))}}); err != nil {
		return false, err
	}
	var answer filesmsg.Piece
	_, err = w.conn.Recv(&answer)
	return answer.End, err
}

// copyACL is the enclosure's part of awaitACL.
func (w *worker) copyACL(req filesmsg.Request) error {
	old, err := w.resolve(req.NewPath, lookup{})
	if err != nil {
		return err
	}
	defer old.close()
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
	if !fileacl.Copy(fd, w.pathOf(old.file)) {
		return unix.EPERM
	}
	return nil
}
