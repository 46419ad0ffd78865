package egress

import (
	"errors"
	"fmt"
	"net/netip"
	"os"
	"slices"

	"golang.org/x/sys/unix"

	"github.com/cordon/cordon/internal/child/gateway"
	"github.com/cordon/cordon/internal/model/policy"
	"github.com/cordon/cordon/internal/netns"
	"github.com/cordon/cordon/internal/process/ipc"
)

// A listener is a socket that the gateway serves. The supervisor keeps it open,
// so that while there is no gateway clients wait and the workload cannot take
// the port.
type listener struct {
	gateway.Listener
	file *os.File
}

func loopbackAddrs() [2]netip.Addr {
	return [...]netip.Addr{netip.AddrFrom4([4]byte{127, 0, 0, 1}), netip.IPv6Loopback()}
}

func closeListeners(listeners []listener) {
	for _, l := range listeners {
		_ = l.file.Close() // nothing is buffered
	}
}

func serving(services ...gateway.Service) (listeners []listener) {
	for _, s := range services {
		listeners = append(listeners, listener{Listener: gateway.Listener{Service: s}})
	}
	return listeners
}

// socket returns that of a service, or nil. Like the rest of this file, it needs
// n.mu held once the plumbing is a Network's.
func (p *plumbing) socket(s gateway.Service) *os.File {
	if i := slices.IndexFunc(p.listeners, func(l listener) bool { return l.Service == s }); i >= 0 {
		return p.listeners[i].file
	}
	return nil
}

func (p *plumbing) open(ns *netns.Namespace, listeners []listener, sockets ...netns.Socket) error {
	files, err := ns.Open(sockets...)
	if err != nil {
		return err
	}
	return p.takeOver(listeners, files)
}

// takeOver makes files the sockets of listeners.
func (p *plumbing) takeOver(listeners []listener, files []*os.File) error {
	defer ipc.CloseAll(files)
	return p.copyIn(listeners, files)
}

func (p *plumbing) copyIn(listeners []listener, files []*os.File) error {
	for i, l := range listeners {
		var err error
		if l.file, err = unpolled(files[i]); err != nil {
			return fmt.Errorf("take over the %s listener: %w", l.Service, err)
		}
		p.listeners = append(p.listeners, l)
	}
	return nil
}

// unpolled returns a copy of a non-blocking socket that the runtime does not
// poll. Otherwise every connection and query would wake the supervisor too.
func unpolled(socket *os.File) (*os.File, error) {
	// NewFile polls what is non-blocking at the time, and a gateway may be using
	// the socket. So the file begins as something else.
	place, err := unix.Eventfd(0, unix.EFD_CLOEXEC)
	if err != nil {
		return nil, os.NewSyscallError("eventfd", err)
	}
	clone := os.NewFile(uintptr(place), socket.Name())
	if err := control(socket, func(fd int) error { return unix.Dup3(fd, place, unix.O_CLOEXEC) }); err != nil {
		return nil, errors.Join(err, clone.Close())
	}
	return clone, nil
}

// control lends fn a file's descriptor.
func control(file *os.File, fn func(fd int) error) error {
	raw, err := file.SyscallConn()
	if err != nil {
		return err
	}
	var fnErr error
	err = raw.Control(func(fd uintptr) { fnErr = fn(int(fd)) })
	return errors.Join(err, fnErr)
}

// openLoopback opens listeners for the loopback ports of p that lack them, and
// returns those. A port that the workload has taken is an error if it is being
// asked for now, and is otherwise left to the workload.
func (n *Network) openLoopback(p *policy.Policy, requested []policy.Rule) ([]listener, error) {
	before := len(n.listeners)
	for _, port := range p.LoopbackPorts() {
		l := listener{Listener: gateway.Listener{Service: gateway.ServeLoopback, Port: port}}
		if slices.ContainsFunc(n.listeners, func(open listener) bool { return open.Listener == l.Listener }) {
			continue
		}
		v4, v6 := loopbackAddrs()[0], loopbackAddrs()[1]
		err := n.open(n.sandbox, []listener{l}, netns.LoopbackTCP(netip.AddrPortFrom(v4, port)))
		if err == nil {
			err = n.open(n.sandbox, []listener{l}, netns.LoopbackTCP(netip.AddrPortFrom(v6, port)))
			if errors.Is(err, unix.EAFNOSUPPORT) || errors.Is(err, unix.EADDRNOTAVAIL) {
				err = nil // a host without IPv6
			}
		}
		if err := n.keepPort(port); err != nil {
			n.dropListenersFrom(before)
			return nil, err
		}
		if errors.Is(err, unix.EADDRINUSE) {
			if !slices.ContainsFunc(requested, func(r policy.Rule) bool { return r.Kind() == policy.KindLoopback && r.Ports().Contains(port) }) {
				n.cfg.Log.Warn("a loopback port is in use inside the sandbox, so it does not lead to the host", "port", port)
				continue
			}
			err = invalidAllow("port %d of localhost is in use inside the sandbox; stop what listens there, or use another port", port)
		}
		if err != nil {
			n.dropListenersFrom(before)
			return nil, err
		}
	}
	return slices.Clone(n.listeners[before:]), nil
}

func (n *Network) dropListenersFrom(i int) {
	n.closePorts(n.listeners[i:])
	n.listeners = n.listeners[:i]
}

// closePorts closes loopback listeners, and frees their ports at once, though
// the keeper's copies last a moment longer.
func (n *Network) closePorts(listeners []listener) {
	for _, l := range listeners {
		n.bucket.Delete(numbered(keptPorts, int(l.Port)))
		_ = control(l.file, func(fd int) error { return unix.Shutdown(fd, unix.SHUT_RD) }) // closing it will do, if later
	}
	closeListeners(listeners)
}

// retireLoopback removes and returns the listeners of ports that p does not allow.
func (n *Network) retireLoopback(p *policy.Policy) (retired []listener) {
	ports := p.LoopbackPorts()
	n.listeners = slices.DeleteFunc(n.listeners, func(l listener) bool {
		gone := l.Service == gateway.ServeLoopback && !slices.Contains(ports, l.Port)
		if gone {
			retired = append(retired, l)
		}
		return gone
	})
	return retired
}

// A tripwire waits until a listener has traffic, without consuming any. It is
// an epoll instance in the runtime's poller, so the wait takes no thread.
type tripwire struct{ file *os.File }

func newTripwire(listeners []listener) (*tripwire, error) {
	fd, err := unix.EpollCreate1(unix.EPOLL_CLOEXEC)
	if err != nil {
		return nil, os.NewSyscallError("epoll_create1", err)
	}
	if err := unix.SetNonblock(fd, true); err != nil {
		return nil, errors.Join(err, unix.Close(fd))
	}
	t := &tripwire{os.NewFile(uintptr(fd), "tripwire")}
	if err := t.watch(listeners); err != nil {
		t.close()
		return nil, err
	}
	return t, nil
}

func (t *tripwire) watch(listeners []listener) error {
	return control(t.file, func(epoll int) error {
		for _, l := range listeners {
			err := control(l.file, func(fd int) error {
				return unix.EpollCtl(epoll, unix.EPOLL_CTL_ADD, fd, &unix.EpollEvent{Events: unix.EPOLLIN})
			})
			if err != nil {
				return os.NewSyscallError("epoll_ctl", err)
			}
		}
		return nil
	})
}

// wait returns nil on traffic, and an error once the tripwire is closed.
func (t *tripwire) wait() error {
	raw, err := t.file.SyscallConn()
	if err != nil {
		return err
	}
	return raw.Read(func(fd uintptr) bool {
		ready, _ := unix.EpollWait(int(fd), make([]unix.EpollEvent, 1), 0) // it does not sleep, so cannot fail
		return ready > 0
	})
}

func (t *tripwire) close() { _ = t.file.Close() }
