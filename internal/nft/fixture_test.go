package nft_test

import (
	"errors"
	"fmt"
	"io"
	"net"
	"net/netip"
	"os"
	"sync"
	"testing"
	"time"

	"golang.org/x/sys/unix"

	"github.com/cordon/cordon/internal/model/policy"
	"github.com/cordon/cordon/internal/netns"
	"github.com/cordon/cordon/internal/nft"
	"github.com/cordon/cordon/test/testenv"
)

// tb is what testing.T and rapid.T have in common.
type tb interface {
	Helper()
	Cleanup(func())
	Errorf(format string, args ...any)
	Fatalf(format string, args ...any)
}

// A fixture is a sandbox's network, with the test in the gateway's place. Its outer
// namespace has no uplink, so every address in it is a fixture.
type fixture struct {
	*nft.Table
	t              tb
	sandbox, outer *netns.Namespace
	link           *netns.Link
	listener       *net.TCPListener
	catchAll       *net.UDPConn
}

// ok(t, err) and get(f())(t) end the test on an error.
func ok(t tb, err error) {
	t.Helper()
	if err != nil {
		t.Fatalf("%v", err)
	}
}

func get[T any](v T, err error) func(tb) T {
	return func(t tb) T {
		t.Helper()
		ok(t, err)
		return v
	}
}

func closeLater[T io.Closer](t tb, c T) T {
	t.Cleanup(func() { _ = c.Close() })
	return c
}

func newFixture(t *testing.T, config nft.Config, allow ...policy.Span) *fixture {
	t.Helper()
	testenv.RequireRoot(t)
	return buildFixture(t, config, allow)
}

func buildFixture(t tb, config nft.Config, allow []policy.Span) *fixture {
	t.Helper()
	config.Port, config.StandIns = netns.ProxyPort, policy.DefaultStandIns()
	b := &fixture{t: t}
	b.sandbox = closeLater(t, get(netns.New())(t))
	b.outer = closeLater(t, get(netns.NewOuter())(t))
	b.Table = closeLater(t, get(create(b.outer, config, nft.Permanent(allow...)))(t))
	b.link = get(netns.Connect(b.sandbox, b.outer, config.StandIns))(t)
	ok(t, b.link.EnableIPv6())

	files := get(b.outer.Open(netns.ProxyTCP(), netns.ProxyUDP()))(t)
	b.listener = closeLater(t, get(net.FileListener(files[0]))(t)).(*net.TCPListener)
	b.catchAll = closeLater(t, get(net.FilePacketConn(files[1]))(t)).(*net.UDPConn)
	ok(t, errors.Join(files[0].Close(), files[1].Close()))
	return b
}

func deadline() time.Time { return time.Now().Add(testenv.Patience) }

func span(protocol policy.Protocol, addrPort string) policy.Span {
	ap := netip.MustParseAddrPort(addrPort)
	return policy.Span{First: ap.Addr(), Last: ap.Addr(), Protocol: protocol, Ports: policy.PortRange{First: ap.Port(), Last: ap.Port()}}
}

func tcp(addrPort string) policy.Span { return span(policy.TCP, addrPort) }
func udp(addrPort string) policy.Span { return span(policy.UDP, addrPort) }

func through(s policy.Span, lastAddr string, lastPort uint16) policy.Span {
	s.Last, s.Ports.Last = netip.MustParseAddr(lastAddr), lastPort
	return s
}

// eachFamily runs a test with two addresses of IPv4, then two of IPv6. Each is
// ready to be followed by a port.
func eachFamily(t *testing.T, test func(t *testing.T, one, two string)) {
	t.Run("IPv4", func(t *testing.T) { test(t, "192.0.2.1:", "192.0.2.2:") })
	t.Run("IPv6", func(t *testing.T) { test(t, "[2001:db8::1]:", "[2001:db8::2]:") })
}

func addrOf(host string) netip.Addr { return netip.MustParseAddrPort(host + "1").Addr() }

func (b *fixture) dial(network, address string) (conn net.Conn, err error) {
	err = b.sandbox.Do(func() error {
		conn, err = net.DialTimeout(network, address, testenv.Patience)
		return err
	})
	if err != nil {
		return nil, err
	}
	return conn, conn.SetDeadline(deadline())
}

// connect returns both ends of a TCP connection that must be diverted.
func (b *fixture) connect(address string) (client, gateway *net.TCPConn) {
	b.t.Helper()
	client = closeLater(b.t, get(b.dial("tcp", address))(b.t)).(*net.TCPConn)
	return client, closeLater(b.t, b.accept(address))
}

func (b *fixture) accept(address string) *net.TCPConn {
	b.t.Helper()
	ok(b.t, b.listener.SetDeadline(deadline()))
	conn := get(b.listener.AcceptTCP())(b.t)
	if got := conn.LocalAddr().String(); got != address {
		b.t.Fatalf("the gateway accepted a connection to %s, want %s", got, address)
	}
	ok(b.t, conn.SetDeadline(deadline()))
	return conn
}

// reaches reports whether the gateway gets what is sent to address. If not, the
// sender must be told so.
func (b *fixture) reaches(network, address string) bool {
	b.t.Helper()
	conn, err := b.dial(network, address)
	if errors.Is(err, unix.ECONNREFUSED) {
		return false
	}
	ok(b.t, err)
	defer func() { _ = conn.Close() }()
	if network == "tcp" {
		// A reset leaves no closing handshake to be counted later.
		ok(b.t, conn.(*net.TCPConn).SetLinger(0))
		closeLater(b.t, b.accept(address))
		return true
	}

	get(conn.Write([]byte("probe")))(b.t)
	ok(b.t, b.catchAll.SetReadDeadline(deadline()))
	var refusal error
	var wg sync.WaitGroup
	wg.Go(func() {
		if _, refusal = conn.Read(make([]byte, 1)); errors.Is(refusal, unix.ECONNREFUSED) {
			_ = b.catchAll.SetReadDeadline(time.Now())
		}
	})
	_, _, to, err := b.receive()
	ok(b.t, conn.SetReadDeadline(time.Now()))
	wg.Wait()
	if err != nil && errors.Is(refusal, unix.ECONNREFUSED) {
		return false
	}
	if err != nil || to.String() != address {
		b.t.Fatalf("a datagram to %s was neither refused (%v) nor delivered (to %s: %v)", address, refusal, to, err)
	}
	return true
}

func (b *fixture) wantOpen(network, address string) {
	b.t.Helper()
	if !b.reaches(network, address) {
		b.t.Errorf("%s %s is refused, want it allowed", network, address)
	}
}

func (b *fixture) wantRefused(network, address string) {
	b.t.Helper()
	if b.reaches(network, address) {
		b.t.Errorf("%s %s is allowed, want it refused", network, address)
	}
}

// receive reads a diverted datagram, and its original destination.
func (b *fixture) receive() (size int, from, to netip.AddrPort, err error) {
	oob := make([]byte, 256)
	size, oobn, _, from, err := b.catchAll.ReadMsgUDPAddrPort(make([]byte, 1<<16), oob)
	if err != nil {
		return 0, from, to, err
	}
	messages, err := unix.ParseSocketControlMessage(oob[:oobn])
	for _, m := range messages {
		switch sa, _ := unix.ParseOrigDstAddr(&m); sa := sa.(type) {
		case *unix.SockaddrInet4:
			return size, from, netip.AddrPortFrom(netip.AddrFrom4(sa.Addr), uint16(sa.Port)), nil
		case *unix.SockaddrInet6:
			return size, from, netip.AddrPortFrom(netip.AddrFrom16(sa.Addr), uint16(sa.Port)), nil
		}
	}
	return 0, from, to, errors.Join(errors.New("no original destination"), err)
}

// reply sends size bytes to the sandbox, as if from a server.
func (b *fixture) reply(server, client netip.AddrPort, size int) error {
	b.t.Helper()
	file := closeLater(b.t, get(b.outer.Open(netns.ReplyUDP(server.Port())))(b.t)[0])
	conn := closeLater(b.t, get(net.FilePacketConn(file))(b.t)).(*net.UDPConn)
	source := unix.PktInfo6(&unix.Inet6Pktinfo{Addr: server.Addr().As16()})
	_, _, err := conn.WriteMsgUDPAddrPort(make([]byte, size), source, client)
	return err
}

// exchange sends a datagram to address, and one back.
func (b *fixture) exchange(address string, sent, answered int) {
	b.t.Helper()
	conn := closeLater(b.t, get(b.dial("udp", address))(b.t))
	get(conn.Write(make([]byte, sent)))(b.t)
	ok(b.t, b.catchAll.SetReadDeadline(deadline()))
	size, from, to, err := b.receive()
	if err != nil || size != sent || to.String() != address {
		b.t.Fatalf("the gateway got %d bytes for %s (%v), want %d for %s", size, to, err, sent, address)
	}
	ok(b.t, b.reply(to, from, answered))
	if n := get(conn.Read(make([]byte, 1<<16)))(b.t); n != answered {
		b.t.Fatalf("the answer has %d bytes, want %d", n, answered)
	}
}

// transfer moves size bytes along a connection.
func transfer(t tb, from, to net.Conn, size int64) {
	t.Helper()
	written := make(chan error, 1)
	go func() {
		_, err := from.Write(make([]byte, size))
		written <- err
	}()
	get(io.CopyN(io.Discard, to, size))(t)
	ok(t, <-written)
}

// wantCut checks that sending on client gets it reset, and delivers nothing.
func wantCut(t tb, client, gateway net.Conn) {
	t.Helper()
	get(client.Write([]byte("late")))(t)
	if _, err := client.Read(make([]byte, 1)); !errors.Is(err, unix.ECONNRESET) {
		t.Errorf("the client read %v, want a reset", err)
	}
	ok(t, gateway.SetReadDeadline(time.Now().Add(10*time.Millisecond)))
	if n, err := gateway.Read(make([]byte, 4)); !errors.Is(err, os.ErrDeadlineExceeded) {
		t.Errorf("the gateway read %d bytes (%v), want nothing", n, err)
	}
}

// standIn returns the nth stand-in address, with a port.
func standIn(n int, port uint16) string {
	n += 4
	return fmt.Sprintf("198.%d.%d.%d:%d", 18+n>>16, n>>8&0xff, n&0xff, port)
}

// create returns a table that allows some elements.
func create(ns nft.Namespace, config nft.Config, allow []nft.Element) (*nft.Table, error) {
	table, err := nft.NewTemplate(config).Create(ns)
	if err != nil {
		return nil, err
	}
	if err := table.Add(allow...); err != nil {
		return nil, errors.Join(err, table.Close())
	}
	return table, nil
}
