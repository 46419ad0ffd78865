package netns

import (
	"errors"
	"net"
	"net/netip"
	"testing"
	"time"

	"golang.org/x/sys/unix"

	"github.com/cordon/cordon/internal/process/osthread"
	"github.com/cordon/cordon/test/testenv"
)

func TestLoopbackSocketsServeTheirOwnNamespaceAlone(t *testing.T) {
	sandbox, other := newPair(t)
	ok(t, sandbox.SetUpLoopback())
	dns := netip.MustParseAddrPort("127.0.0.53:53")
	files := get(sandbox.Open(LoopbackTCP(dns), LoopbackUDP(dns), LoopbackTCP(netip.MustParseAddrPort("[::1]:5432"))))(t)
	cookie := get(sandbox.Cookie())(t)
	if cookie == get(other.Cookie())(t) {
		t.Error("two namespaces have one cookie")
	}
	for _, f := range files {
		fd := closeLater(t, f).Fd()
		if get(unix.FcntlInt(fd, unix.F_GETFL, 0))(t)&unix.O_NONBLOCK == 0 {
			t.Errorf("%s blocks", f.Name())
		}
		if get(unix.FcntlInt(fd, unix.F_GETFD, 0))(t)&unix.FD_CLOEXEC == 0 {
			t.Errorf("%s survives exec", f.Name())
		}
		if got := get(unix.GetsockoptUint64(int(fd), unix.SOL_SOCKET, unix.SO_NETNS_COOKIE))(t); got != cookie {
			t.Errorf("%s has cookie %d, want %d", f.Name(), got, cookie)
		}
	}

	for _, address := range []string{dns.String(), "[::1]:5432"} {
		closeLater(t, get(dial(sandbox, "tcp", address))(t))
		if _, err := dial(other, "tcp", address); !errors.Is(err, unix.ECONNREFUSED) {
			t.Errorf("dialling %s from another namespace gave %v", address, err)
		}
	}
	get(closeLater(t, get(dial(sandbox, "udp", dns.String()))(t)).Write([]byte("query")))(t)
	ok(t, files[1].SetReadDeadline(time.Now().Add(testenv.Patience)))
	if n := get(files[1].Read(make([]byte, 16)))(t); n != len("query") {
		t.Errorf("read %d bytes of the query", n)
	}
}

func TestOpenMakesAllOrNone(t *testing.T) {
	sandbox, _ := newPair(t)
	ok(t, sandbox.SetUpLoopback())
	addr := netip.MustParseAddrPort("127.0.0.1:8787")
	for _, s := range []Socket{LoopbackTCP(addr), LoopbackUDP(addr)} {
		if _, err := sandbox.Open(s, s); !errors.Is(err, unix.EADDRINUSE) {
			t.Errorf("opening %s twice gave %v, want EADDRINUSE", s, err)
		}
		if _, err := sandbox.Open(s, LoopbackTCP(netip.MustParseAddrPort("0.0.0.0:80"))); err == nil {
			t.Error("a wildcard address passed for loopback")
		}
		closeLater(t, get(sandbox.Open(s))(t)[0]) // so neither failure kept the port
	}
}

func TestAnUnprivilegedHolderCanReplyFromAnyAddress(t *testing.T) {
	l := newLink(t)
	ok(t, l.EnableIPv6())
	file := closeLater(t, get(l.outer.Open(ReplyUDP(123)))(t)[0])
	reply := closeLater(t, get(net.FilePacketConn(file))(t)).(*net.UDPConn)
	for _, address := range []string{"192.0.2.1:123", "198.18.0.4:123", "[2001:db8::1]:123"} {
		// Being connected, the client hears only that address.
		client := closeLater(t, get(dial(l.sandbox, "udp", address))(t))
		source := netip.MustParseAddrPort(address).Addr()
		pktinfo := unix.PktInfo6(&unix.Inet6Pktinfo{Addr: source.As16()})
		if source.Is4() {
			pktinfo = unix.PktInfo4(&unix.Inet4Pktinfo{Spec_dst: source.As4()})
		}
		ok(t, osthread.Do(func() error {
			const nobody = 65534
			if _, _, errno := unix.RawSyscall(unix.SYS_SETRESUID, nobody, nobody, nobody); errno != 0 {
				return errno
			}
			_, _, err := reply.WriteMsgUDP([]byte("answer"), pktinfo, client.LocalAddr().(*net.UDPAddr))
			return err
		}))
		if n := get(client.Read(make([]byte, 16)))(t); n != len("answer") {
			t.Errorf("read %d bytes of the answer from %s", n, address)
		}
	}
}
