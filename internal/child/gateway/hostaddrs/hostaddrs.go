// Package hostaddrs lists the host's own addresses, for the address guard. It runs in the gateway,
// without privilege.
package hostaddrs

import (
	"errors"
	"net"
	"net/netip"
	"os"
	"sync"

	"golang.org/x/sys/unix"

	"github.com/cordon/cordon/internal/child/gateway/sock"
)

// A Cache has the host's addresses. The kernel queues a
// netlink notice before a new address can be used, so the cache is current if no notice is
// pending.
type Cache struct {
	notices int // a netlink socket, open for the life of the process

	mu    sync.Mutex
	addrs []netip.Addr
	fresh bool
}

// Watch returns a Cache. It is safe for concurrent use.
func Watch() (*Cache, error) {
	fd, err := unix.Socket(unix.AF_NETLINK, unix.SOCK_RAW|unix.SOCK_NONBLOCK|unix.SOCK_CLOEXEC, unix.NETLINK_ROUTE)
	if err != nil {
		return nil, os.NewSyscallError("socket", err)
	}
	if err := unix.Bind(fd, &unix.SockaddrNetlink{Groups: unix.RTMGRP_IPV4_IFADDR | unix.RTMGRP_IPV6_IFADDR}); err != nil {
		return nil, errors.Join(os.NewSyscallError("bind", err), unix.Close(fd))
	}
	return &Cache{notices: fd}, nil
}

// List returns the present addresses.
func (o *Cache) List() ([]netip.Addr, error) {
	o.mu.Lock()
	defer o.mu.Unlock()
	for {
		var scrap [1]byte // the rest of a notice is dropped
		_, err := sock.RawRead(o.notices, scrap[:])
		if errors.Is(err, unix.EAGAIN) {
			break
		}
		o.fresh = false
		if err != nil && !errors.Is(err, unix.ENOBUFS) {
			return nil, err
		}
	}
	if o.fresh {
		return o.addrs, nil
	}
	found, err := net.InterfaceAddrs()
	if err != nil {
		return nil, err
	}
	o.addrs, o.fresh = nil, true
	for _, a := range found {
		if prefix, ok := a.(*net.IPNet); ok {
			addr, _ := netip.AddrFromSlice(prefix.IP)
			o.addrs = append(o.addrs, addr.Unmap())
		}
	}
	return o.addrs, nil
}
