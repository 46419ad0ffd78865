package files

import (
	"errors"

	"golang.org/x/sys/unix"

	"github.com/cordon/cordon/internal/model/filesmsg"
)

// findOwner names the owner of the file or directory that would refuse req to other users, if
// there is one. It changes nothing, and leaves errors to the request itself.
func (w *worker) findOwner(req filesmsg.Request) error {
	if owner := w.ownerInTheWay(req); owner != nil {
		return w.conn.Send(filesmsg.Reply{Owner: owner})
	}
	return nil
}

func (w *worker) ownerInTheWay(req filesmsg.Request) *filesmsg.Owner {
	root, err := openNode(unix.AT_FDCWD, "/")
	if err != nil {
		return nil
	}
	p := &place{dirs: []*node{root}}
	defer p.close()
	unlinks := req.Op == filesmsg.Remove || req.Op == filesmsg.Rename
	changes := req.Op == filesmsg.Write || unlinks
	follow := !req.NoFollow && !unlinks && req.Type != filesmsg.Symlink
	err = w.walk(p, components(req.Path), lookup{follow: follow, optional: true})
	isClosed := func(n *node, needed uint32) bool {
		return n != nil && n.stat.Mode&needed != needed && int(n.stat.Uid) != w.uid
	}
	isDir := p.file != nil && p.file.kind() == filesmsg.Directory
	var closed *node
	switch {
	case errors.Is(err, unix.EACCES):
		closed = p.dir()
	case req.Op == filesmsg.Change, req.Op == filesmsg.CopyACL:
		closed = p.file
	case changes && isDir && req.Op == filesmsg.Write:
		// Only its owner can change its mode.
		if modeOr(req.Mode, p.file.mode()) != p.file.mode() {
			closed = p.file
		}
	case changes && isClosed(p.dir(), unix.S_IWOTH):
		closed = p.dir()
	case changes && (isDir || p.dir().stat.Mode&unix.S_ISVTX != 0),
		req.Op == filesmsg.Read && isClosed(p.file, unix.S_IROTH),
		(req.Op == filesmsg.List || req.Op == filesmsg.Watch) && isDir && isClosed(p.file, unix.S_IROTH|unix.S_IXOTH):
		closed = p.file
	}
	if closed == nil {
		return nil
	}
	return &filesmsg.Owner{UID: int(closed.stat.Uid), GID: int(closed.stat.Gid)}
}
