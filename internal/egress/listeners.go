package egress

import (
	"errors"
	"fmt"
	"net/netip"
	"os"
	"slices"

	"golang.org/x/sys/unix"

	"github.com/cordon/cordon/internal/gateway"
	"github.com/cordon/cordon/internal/ipc"
	"github.com/cordon/cordon/internal/netns"
	"github.com/cordon/cordon/internal/policy"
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

// openListeners opens those that last for the sandbox's life, the ones in its
// own namespace last. Like the rest of this file, it needs n.mu held.
func (n *Network) openListeners() error {
	serve := func(s gateway.Service) listener { return listener{Listener: gateway.Listener{Service: s}} }
	if n.outer != nil {
		err := n.open(n.outer, []listener{serve(gateway.ServeTCP), serve(gateway.ServeUDP)}, netns.ProxyTCP(), netns.ProxyUDP())
		if err != nil {
			return err
		}
	}
	resolver := netip.AddrPortFrom(netip.MustParseAddr(ResolverAddr), 53)
	inside := []listener{serve(gateway.ServeDNSUDP), serve(gateway.ServeDNSTCP)}
	sockets := []netns.Socket{netns.LoopbackUDP(resolver), netns.LoopbackTCP(resolver)}
	if n.cfg.Broker != nil {
		inside = append(inside, serve(gateway.ServeBroker))
		sockets = append(sockets, netns.LoopbackTCP(netip.AddrPortFrom(loopbackAddrs()[0], BrokerPort)))
	}
	return n.open(n.sandbox, inside, sockets...)
}

func (n *Network) open(ns *netns.Namespace, listeners []listener, sockets ...netns.Socket) error {
	files, err := ns.Open(sockets...)
	if err != nil {
		return err
	}
	return n.adopt(listeners, files)
}

// adopt takes files over as the sockets of listeners.
func (n *Network) adopt(listeners []listener, files []*os.File) error {
	defer ipc.CloseAll(files)
	for i, l := range listeners {
		var err error
		if l.file, err = unpolled(files[i]); err != nil {
			return fmt.Errorf("take over the %s listener: %w", l.Service, err)
		}
		n.listeners = append(n.listeners, l)
	}
	return nil
}

// unpolled returns a copy of a non-blocking socket that the runtime does not
// poll. Otherwise every connection and query would wake the supervisor too.
func unpolled(socket *os.File) (clone *os.File, err error) {
	err = control(socket, func(fd int) error {
		if fd, err = unix.FcntlInt(uintptr(fd), unix.F_DUPFD_CLOEXEC, 0); err != nil {
			return err
		}
		// NewFile polls what is non-blocking at the time.
		err := unix.SetNonblock(fd, false)
		clone = os.NewFile(uintptr(fd), socket.Name())
		if err = errors.Join(err, unix.SetNonblock(fd, true)); err != nil {
			return errors.Join(err, clone.Close())
		}
		return nil
	})
	return clone, err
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
	closeListeners(n.listeners[i:])
	n.listeners = n.listeners[:i]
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
