package listeners

import (
	"cmp"
	"errors"
	"net/netip"
	"os"
	"slices"

	"golang.org/x/sys/unix"

	"github.com/cordon/cordon/internal/egress/store"
	"github.com/cordon/cordon/internal/model/gatewaymsg"
	"github.com/cordon/cordon/internal/netns"
	"github.com/cordon/cordon/internal/process/ipc"
	"github.com/cordon/cordon/internal/process/keeper"
)

// LoopbackAddrs returns 127.0.0.1 and ::1.
func LoopbackAddrs() [2]netip.Addr {
	return [...]netip.Addr{netip.AddrFrom4([4]byte{127, 0, 0, 1}), netip.IPv6Loopback()}
}

// OpenPorts opens listeners on the loopback of ns for those ports that lack them, saves
// them in b, and returns them. If it fails it opens none. For a port that the workload
// has taken it calls inUse, and goes on unless that returns an error.
func (s *Set) OpenPorts(ns *netns.Namespace, ports []uint16, b *keeper.Bucket, inUse func(port uint16) error) (_ []Listener, err error) {
	s.mu.Lock()
	defer s.mu.Unlock()
	before := len(s.list)
	defer func() {
		if err != nil {
			ClosePorts(s.list[before:], b)
			s.list = s.list[:before]
		}
	}()
	for _, port := range ports {
		if len(s.portFiles(port)) > 0 {
			continue
		}
		if err = s.openPort(ns, port); errors.Is(err, unix.EADDRINUSE) {
			err = inUse(port)
		}
		if err := cmp.Or(err, s.savePort(b, port)); err != nil {
			return nil, err
		}
	}
	opened := slices.Clone(s.list[before:])
	return opened, s.watch(opened)
}

// openPort listens on a port in both families. The caller holds s.mu.
func (s *Set) openPort(ns *netns.Namespace, port uint16) error {
	for _, addr := range LoopbackAddrs() {
		files, err := ns.Open(netns.LoopbackTCP(netip.AddrPortFrom(addr, port)))
		if addr.Is6() && (errors.Is(err, unix.EAFNOSUPPORT) || errors.Is(err, unix.EADDRNOTAVAIL)) {
			break // a host without IPv6
		}
		if err == nil {
			err = s.add(gatewaymsg.Listener{Service: gatewaymsg.ServeLoopback, Port: port}, files[0])
		}
		if ipc.CloseAll(files); err != nil {
			return err
		}
	}
	return nil
}

// Ports returns the loopback ports that have listeners, in order.
func (s *Set) Ports() (ports []uint16) {
	for _, l := range s.All() {
		if l.Service == gatewaymsg.ServeLoopback {
			ports = append(ports, l.Port)
		}
	}
	slices.Sort(ports)
	return slices.Compact(ports)
}

// portFiles returns the sockets of a loopback port. The caller holds s.mu.
func (s *Set) portFiles(port uint16) (files []*os.File) {
	for _, l := range s.list {
		if l.Service == gatewaymsg.ServeLoopback && l.Port == port {
			files = append(files, l.File)
		}
	}
	return files
}

// RemovePortsExcept removes and returns the loopback listeners of all other ports. The
// caller passes them to ClosePorts.
func (s *Set) RemovePortsExcept(ports []uint16) (removed []Listener) {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.list = slices.DeleteFunc(s.list, func(l Listener) bool {
		gone := l.Service == gatewaymsg.ServeLoopback && !slices.Contains(ports, l.Port)
		if gone {
			removed = append(removed, l)
		}
		return gone
	})
	return removed
}

// Remove removes listeners that OpenPorts returned. The caller passes them to ClosePorts.
func (s *Set) Remove(listeners []Listener) {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.list = slices.DeleteFunc(s.list, func(l Listener) bool { return slices.Contains(listeners, l) })
}

// ClosePorts closes loopback listeners and deletes them from b. Their ports are free at
// once, though the keeper's copies last a moment longer.
func ClosePorts(listeners []Listener, b *keeper.Bucket) {
	for _, l := range listeners {
		b.Delete(portEntries + store.Index(int(l.Port)))
		_ = control(l.File, func(fd int) error { return unix.Shutdown(fd, unix.SHUT_RD) }) // if this fails, the last close frees the port
		_ = l.File.Close()                                                                 // nothing is buffered
	}
}
