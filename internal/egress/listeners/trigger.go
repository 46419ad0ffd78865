package listeners

import (
	"cmp"
	"context"
	"errors"
	"os"

	"golang.org/x/sys/unix"
)

// AwaitTraffic returns nil once a listener has a connection or a datagram, which it
// leaves unread. It waits on an epoll instance in the runtime's poller, and so takes
// no thread. Only one goroutine may wait.
func (s *Set) AwaitTraffic(ctx context.Context) error {
	fd, err := unix.EpollCreate1(unix.EPOLL_CLOEXEC)
	if err != nil {
		return os.NewSyscallError("epoll_create1", err)
	}
	if err := unix.SetNonblock(fd, true); err != nil {
		return errors.Join(err, unix.Close(fd))
	}
	epoll := os.NewFile(uintptr(fd), "epoll")
	defer epoll.Close()
	defer context.AfterFunc(ctx, func() { _ = epoll.Close() })()
	raw, err := epoll.SyscallConn()
	if err != nil {
		return err
	}

	s.mu.Lock()
	s.epoll = epoll
	err = s.watch(s.list)
	s.mu.Unlock()
	if err == nil {
		err = raw.Read(func(fd uintptr) bool {
			ready, _ := unix.EpollWait(int(fd), make([]unix.EpollEvent, 1), 0) // it does not sleep, so cannot fail
			return ready > 0
		})
	}
	s.mu.Lock()
	defer s.mu.Unlock()
	s.epoll = nil
	return cmp.Or(ctx.Err(), err)
}

// watch adds listeners to the wait in progress, if there is one. The caller holds s.mu.
func (s *Set) watch(listeners []Listener) error {
	if s.epoll == nil {
		return nil
	}
	return control(s.epoll, func(epoll int) error {
		for _, l := range listeners {
			err := control(l.File, func(fd int) error {
				return unix.EpollCtl(epoll, unix.EPOLL_CTL_ADD, fd, &unix.EpollEvent{Events: unix.EPOLLIN})
			})
			if err != nil {
				return os.NewSyscallError("epoll_ctl", err)
			}
		}
		return nil
	})
}
