package netns

import (
	"errors"
	"fmt"
	"net/netip"
	"os"

	"golang.org/x/sys/unix"
)

// ProxyPort is the port of ProxyTCP and ProxyUDP, to which the firewall diverts
// what it allows. A sandbox can still reach that port of an allowed host.
const ProxyPort = 15001

// A Socket describes a socket for Namespace.Open to make.
type Socket struct {
	kind        int // SOCK_STREAM or SOCK_DGRAM
	addr        netip.AddrPort
	transparent bool // serves every address, of both families
	catchAll    bool // receives the datagrams that the firewall diverts
}

// LoopbackTCP is a listener on a loopback address of the sandbox's namespace.
func LoopbackTCP(addr netip.AddrPort) Socket { return Socket{kind: unix.SOCK_STREAM, addr: addr} }

// LoopbackUDP is a socket on a loopback address of the sandbox's namespace.
func LoopbackUDP(addr netip.AddrPort) Socket { return Socket{kind: unix.SOCK_DGRAM, addr: addr} }

// ProxyTCP is the outer namespace's listener. The local address of a connection
// accepted from it is the one that the sandbox dialled.
//
// Like ProxyUDP and ReplyUDP, it is a dual-stack IPv6 socket, on which IPv4
// addresses appear mapped, unless the kernel has no IPv6.
func ProxyTCP() Socket { return transparent(unix.SOCK_STREAM, ProxyPort) }

// ProxyUDP receives every allowed datagram in the outer namespace, with its
// destination in an IP_ORIGDSTADDR or IPV6_ORIGDSTADDR control message.
func ProxyUDP() Socket {
	s := transparent(unix.SOCK_DGRAM, ProxyPort)
	s.catchAll = true
	return s
}

// ReplyUDP answers datagrams that were sent to port, in the outer namespace.
// Its holder needs no privilege to choose each answer's source address with
// IP_PKTINFO or IPV6_PKTINFO. While ProxyUDP is open it receives nothing.
func ReplyUDP(port uint16) Socket { return transparent(unix.SOCK_DGRAM, port) }

func transparent(kind int, port uint16) Socket {
	return Socket{kind: kind, addr: netip.AddrPortFrom(netip.IPv6Unspecified(), port), transparent: true}
}

func (s Socket) String() string {
	if s.kind == unix.SOCK_STREAM {
		return "tcp " + s.addr.String()
	}
	return "udp " + s.addr.String()
}

// Open makes all the sockets or none, and
// returns them in order: bound, listening, non-blocking and close-on-exec.
// Loopback sockets need lo to be up. A port that is taken gives EADDRINUSE.
func (n *Namespace) Open(sockets ...Socket) ([]*os.File, error) {
	files := make([]*os.File, 0, len(sockets))
	err := n.Do(func() error {
		for _, s := range sockets {
			f, err := s.open()
			if err != nil {
				return fmt.Errorf("open %s: %w", s, err)
			}
			files = append(files, f)
		}
		return nil
	})
	if err != nil {
		for _, f := range files {
			err = errors.Join(err, f.Close())
		}
		return nil, err
	}
	return files, nil
}

func (s Socket) open() (*os.File, error) {
	addr, port := s.addr.Addr().Unmap(), int(s.addr.Port())
	if !s.transparent && !addr.IsLoopback() {
		return nil, errors.New("not a loopback address")
	}
	const flags = unix.SOCK_NONBLOCK | unix.SOCK_CLOEXEC
	family := unix.AF_INET6
	if addr.Is4() {
		family = unix.AF_INET
	}
	fd, err := unix.Socket(family, s.kind|flags, 0)
	if s.transparent && errors.Is(err, unix.EAFNOSUPPORT) {
		family, addr = unix.AF_INET, netip.IPv4Unspecified()
		fd, err = unix.Socket(family, s.kind|flags, 0)
	}
	if err != nil {
		return nil, os.NewSyscallError("socket", err)
	}
	var local unix.Sockaddr = &unix.SockaddrInet6{Addr: addr.As16(), Port: port}
	if family == unix.AF_INET {
		local = &unix.SockaddrInet4{Addr: addr.As4(), Port: port}
	}
	if err := s.bind(fd, family, local); err != nil {
		return nil, errors.Join(err, unix.Close(fd))
	}
	return os.NewFile(uintptr(fd), s.String()), nil
}

func (s Socket) bind(fd, family int, local unix.Sockaddr) error {
	for _, o := range s.options(family) {
		if err := unix.SetsockoptInt(fd, o.level, o.name, o.value); err != nil {
			return fmt.Errorf("set option %d at level %d: %w", o.name, o.level, err)
		}
	}
	if err := unix.Bind(fd, local); err != nil {
		return os.NewSyscallError("bind", err)
	}
	if s.kind == unix.SOCK_STREAM {
		if err := unix.SetsockoptString(fd, unix.SOL_TCP, unix.TCP_CONGESTION, linkCongestion); err != nil {
			return os.NewSyscallError("setsockopt TCP_CONGESTION", err)
		}
		return os.NewSyscallError("listen", unix.Listen(fd, unix.SOMAXCONN))
	}
	return nil
}

type option struct{ level, name, value int }

func (s Socket) options(family int) []option {
	var opts []option
	// No SO_REUSEADDR on loopback UDP sockets, or the workload could share their port.
	if s.kind == unix.SOCK_STREAM || s.transparent {
		opts = append(opts, option{unix.SOL_SOCKET, unix.SO_REUSEADDR, 1})
	}
	if s.transparent {
		// One flag serves both families.
		opts = append(opts, option{unix.SOL_IP, unix.IP_TRANSPARENT, 1})
		if family == unix.AF_INET6 {
			opts = append(opts, option{unix.SOL_IPV6, unix.IPV6_V6ONLY, 0})
		}
	}
	if s.catchAll {
		// Being bound to the link makes this socket a better match than
		// ReplyUDP(ProxyPort), which would otherwise take its datagrams.
		opts = append(opts,
			option{unix.SOL_SOCKET, unix.SO_BINDTOIFINDEX, outerLinkIndex},
			option{unix.SOL_IP, unix.IP_RECVORIGDSTADDR, 1})
		if family == unix.AF_INET6 {
			opts = append(opts, option{unix.SOL_IPV6, unix.IPV6_RECVORIGDSTADDR, 1})
		}
	}
	return opts
}
