package guard

import "golang.org/x/sys/unix"

// Listens reports whether Start takes the one seccomp listener that a sandbox can have. g may be nil.
func (g *Guard) Listens() bool { return g != nil && g.guardsWrites() }

// refuse fails a call that the sandbox forbids, and reports whether n was one.
func (g *Guard) refuse(n *notification) bool {
	if !g.Forbids(int(n.tid), int(n.number), n.args) {
		return false
	}
	// It fails only if the caller has been killed.
	_, _ = ioctl(g.listener, unix.SECCOMP_IOCTL_NOTIF_SEND, &response{id: n.id, errno: -int32(unix.EPERM)})
	return true
}
