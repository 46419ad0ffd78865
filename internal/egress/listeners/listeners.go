// Package listeners holds the sockets that a sandbox's gateway serves. The supervisor
// keeps them open, so that while there is no gateway clients wait and the workload
// cannot take the ports. It runs in the supervisor, as root, and reads no traffic.
package listeners

import (
	"errors"
	"fmt"
	"os"
	"slices"
	"sync"
	"syscall"

	"golang.org/x/sys/unix"

	"github.com/cordon/cordon/internal/model/gatewaymsg"
	"github.com/cordon/cordon/internal/netns"
	"github.com/cordon/cordon/internal/process/ipc"
)

// A Listener is one socket, with what it is for.
type Listener struct {
	gatewaymsg.Listener
	File *os.File
}

// A Set is the listeners of one sandbox. The zero Set is empty, and is safe for
// concurrent use.
type Set struct {
	mu    sync.Mutex
	list  []Listener
	epoll *os.File // set during AwaitTraffic
}

// Open makes a socket in ns for a service.
func (s *Set) Open(ns *netns.Namespace, service gatewaymsg.Service, socket netns.Socket) error {
	files, err := ns.Open(socket)
	if err != nil {
		return err
	}
	defer ipc.CloseAll(files)
	return s.Add(service, files[0])
}

// Add adds a copy of a non-blocking socket.
func (s *Set) Add(service gatewaymsg.Service, socket syscall.Conn) error {
	s.mu.Lock()
	defer s.mu.Unlock()
	if err := s.add(gatewaymsg.Listener{Service: service}, socket); err != nil {
		return err
	}
	return s.watch(s.list[len(s.list)-1:])
}

// add is Add for a caller that holds s.mu.
func (s *Set) add(l gatewaymsg.Listener, socket syscall.Conn) error {
	file, err := unpolled(socket)
	if err != nil {
		return fmt.Errorf("take over the %s listener: %w", l.Service, err)
	}
	s.list = append(s.list, Listener{l, file})
	return nil
}

// All returns the listeners. The set still owns their files.
func (s *Set) All() []Listener {
	s.mu.Lock()
	defer s.mu.Unlock()
	return slices.Clone(s.list)
}

// Socket returns the first socket of a service, or nil.
func (s *Set) Socket(service gatewaymsg.Service) *os.File {
	for _, l := range s.All() {
		if l.Service == service {
			return l.File
		}
	}
	return nil
}

// Cookie returns the SO_NETNS_COOKIE of the sandbox's namespace, which the name
// server's socket is in.
func (s *Set) Cookie() (cookie uint64, err error) {
	err = control(s.Socket(gatewaymsg.ServeDNSUDP), func(fd int) (err error) {
		cookie, err = unix.GetsockoptUint64(fd, unix.SOL_SOCKET, unix.SO_NETNS_COOKIE)
		return os.NewSyscallError("getsockopt SO_NETNS_COOKIE", err)
	})
	return cookie, err
}

// Close closes every listener. A nil Set does nothing.
func (s *Set) Close() {
	if s == nil {
		return
	}
	s.mu.Lock()
	defer s.mu.Unlock()
	for _, l := range s.list {
		_ = l.File.Close() // nothing is buffered
	}
	s.list = nil
}

// unpolled returns a copy of a non-blocking socket that the runtime does not
// poll. Otherwise every connection and query would wake the supervisor too.
func unpolled(socket syscall.Conn) (*os.File, error) {
	// os.NewFile polls a descriptor that is non-blocking, and the socket's mode cannot change
	// while a gateway may be using it. So wrap a blocking eventfd, then dup the socket over
	// it.
	place, err := unix.Eventfd(0, unix.EFD_CLOEXEC)
	if err != nil {
		return nil, os.NewSyscallError("eventfd", err)
	}
	clone := os.NewFile(uintptr(place), "listener")
	if err := control(socket, func(fd int) error { return unix.Dup3(fd, place, unix.O_CLOEXEC) }); err != nil {
		return nil, errors.Join(err, clone.Close())
	}
	return clone, nil
}

// control calls fn with a file's descriptor, which stays open during the call.
func control(file syscall.Conn, fn func(fd int) error) error {
	raw, err := file.SyscallConn()
	if err != nil {
		return err
	}
	var fnErr error
	err = raw.Control(func(fd uintptr) { fnErr = fn(int(fd)) })
	return errors.Join(err, fnErr)
}
