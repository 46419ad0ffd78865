package egress

import (
	"bytes"
	"crypto/rand"
	"errors"
	"fmt"
	"io"
	"net"
	"os"
	"strings"
	"testing"

	"golang.org/x/sys/unix"

	"github.com/cordon/cordon/internal/model/events"
	"github.com/cordon/cordon/internal/model/gatewaymsg"
	"github.com/cordon/cordon/test/testenv"
	"github.com/cordon/cordon/test/world"
)

func TestAnAllowedHostIsReachedAndCountedByName(t *testing.T) {
	b := newFixture(t, allowing("a.test", "b.test:80", "v6.test"))
	b.reaches("b.test:80", world.ServerA)
	b.reaches("v6.test:80", world.ServerV6)
	const size = 4 << 20
	if body := must(roundTrip(b.connect("a.test:80"), "GET /mb/4 HTTP/1.1\r\nHost: a.test\r\n\r\n"))(t); len(body) != size {
		t.Fatalf("got %d bytes", len(body))
	}
	a, other := b.counter("a.test"), b.counter("b.test")
	if a.RxBytes < size || a.RxBytes > size*11/10 || a.TxPackets == 0 || other.RxBytes == 0 || other.RxBytes > 4096 {
		t.Errorf("two names of one server were counted as %+v and %+v", a, other)
	}
	if e := b.event(events.Connected, "b.test"); e.Address != world.ServerA || e.Port != 80 || e.Protocol != "tcp" || e.Rule != "b.test:80" {
		t.Errorf("got %+v", e)
	}
	b.expectIntact()
}

func TestTheKernelRefusesOtherPortsAndAddressesAtOnce(t *testing.T) {
	b := newFixture(t, allowing("a.test:80", world.ServerC+":80", "["+world.ServerV6+"]:80"))
	b.reaches("a.test:80", world.ServerA)
	b.reaches(world.ServerC+":80", world.ServerC)
	b.reaches("["+world.ServerV6+"]:80", world.ServerV6)
	for _, address := range []string{"a.test:443", world.ServerA + ":80", "[" + world.ServerV6 + "]:443"} {
		if _, err := b.dial("tcp", address); !errors.Is(err, unix.ECONNREFUSED) {
			t.Fatalf("%s: %v", address, err)
		}
		host, _, _ := net.SplitHostPort(address)
		b.refused(host, events.NotAllowed, address)
	}
	if c := must(b.Counters())(t); c.RefusedPackets != 3 || c.RefusedBytes == 0 {
		t.Errorf("got %+v, want three refused packets", c)
	}
	unassigned := b.lookUp("a.test").Next().String()
	b.cannotReach(unassigned + ":80")
	b.refused(unassigned, events.NotAllowed, "")
}

func TestARefusalIsReportedWithoutASync(t *testing.T) {
	b := newFixture(t, allowing("a.test"))
	b.cannotReach(world.ServerC + ":80")
	b.awaitEvent(events.Refused, world.ServerC)
	if b.pid() != 0 {
		t.Error("a refusal by the kernel started the gateway")
	}
}

func TestAServerMaySpeakFirst(t *testing.T) {
	b := newFixture(t, allowing("a.test"))
	if got := must(io.ReadAll(b.connect("a.test:2222")))(t); string(got) != world.Greeting {
		t.Errorf("got %q", got)
	}
}

func TestAHalfCloseIsPassedOnInEitherDirection(t *testing.T) {
	b := newFixture(t, allowing("a.test"))
	conn := b.connect("a.test:7000")
	must(conn.Write(make([]byte, 8<<20)))(t)
	check(t, conn.CloseWrite())
	if got := must(io.ReadAll(conn))(t); string(got) != fmt.Sprintln(8<<20) {
		t.Errorf("got %q", got)
	}

	heard := make(chan string, 1)
	conn = b.connect("a.test:" + serveA(t, func(c net.Conn) {
		_ = c.(*net.TCPConn).CloseWrite()
		data, err := io.ReadAll(c)
		heard <- fmt.Sprint(string(data), err)
	}))
	must(io.ReadAll(conn))(t)
	must(io.WriteString(conn, "after the end"))(t)
	check(t, conn.Close())
	if got := <-heard; got != "after the end<nil>" {
		t.Errorf("the server heard %q", got)
	}
}

func TestAResetArrivesAsAResetAfterTheBytesBeforeIt(t *testing.T) {
	b := newFixture(t, allowing("a.test"))
	port := serveA(t, func(c net.Conn) {
		_, _ = c.Read(make([]byte, 1))
		_, _ = io.WriteString(c, "too large")
		_ = c.(*net.TCPConn).SetLinger(0)
	})
	for range 50 {
		conn := b.connect("a.test:" + port)
		must(conn.Write([]byte{0}))(t)
		if got := expectReset(t, conn); got != "too large" {
			t.Fatalf("got %q before the reset", got)
		}
	}

	ended := make(chan error, 1)
	conn := b.connect("a.test:" + serveA(t, func(c net.Conn) {
		_, _ = c.Write([]byte{0})
		_, err := io.ReadAll(c)
		ended <- err
	}))
	must(conn.Read(make([]byte, 1)))(t)
	check(t, errors.Join(conn.SetLinger(0), conn.Close()))
	if err := <-ended; !errors.Is(err, unix.ECONNRESET) {
		t.Errorf("the server saw %v, want the client's reset", err)
	}
}

// expectResetAt allows for a reset so early that connect itself reports it.
func (b *fixture) expectResetAt(address string) {
	b.t.Helper()
	conn, err := b.dial("tcp", address)
	if err == nil {
		expectReset(b.t, conn)
	} else if !errors.Is(err, unix.ECONNRESET) {
		b.t.Fatal(err)
	}
}

func TestADeadAddressGivesWayToTheNext(t *testing.T) {
	b := newFixture(t, allowing("several.test"))
	// The first address is on the world's link but answers nothing, not even ARP.
	// The second refuses.
	defer b.world.SetAddresses("several.test", "192.0.2.99", world.Spare, world.ServerC)()
	b.reaches("several.test:80", world.ServerC)
}

func TestBulkDataArrivesIntactAndLeavesNoPipe(t *testing.T) {
	b := newFixture(t, allowing("a.test"))
	port := serveA(t, echo)
	sent := make([]byte, 16<<20)
	must(rand.Read(sent[1:]))(t)
	// More streams than there are pipes, so that some are copied.
	results := make(chan error, 6)
	for range cap(results) {
		conn := b.connect("a.test:" + port)
		go func() { _, _ = conn.Write(sent) }()
		go func() {
			got := make([]byte, len(sent))
			_, err := io.ReadFull(conn, got)
			if err == nil && !bytes.Equal(got, sent) {
				err = errors.New("the bytes differ")
			}
			results <- err
		}()
	}
	for range cap(results) {
		check(t, <-results)
	}
	testenv.Eventually(t, "the pipes of idle connections to close", func() bool { return countFiles(t, b.pid(), "pipe:") == 0 })
}

// countFiles counts a process's descriptors whose link begins with prefix.
func countFiles(t testing.TB, pid int, prefix string) (n int) {
	dir := fmt.Sprintf("/proc/%d/fd/", pid)
	for _, entry := range must(os.ReadDir(dir))(t) {
		if link, err := os.Readlink(dir + entry.Name()); err == nil && strings.HasPrefix(link, prefix) {
			n++
		}
	}
	return n
}

func TestOtherProtocolsPassUnchangedAByteAtATime(t *testing.T) {
	b := newFixture(t, allowing("a.test"))
	port := serveA(t, echo)
	for _, talk := range []string{
		"SSH-2.0-OpenSSH_9.2 Debian\r\n\x00\x00\x01",
		"EHLO b.test\r\nDATA\r\nHost: b.test\r\n",
		"GET key\r\nSET /key value\r\n",
		"GET /key\r\nPING\r\n",
		"\x00\x00\x00\x08\x04\xd2\x16\x2f",
		"\x16\x03\x00\x00\x07binary",
		"GE",
	} {
		conn := b.connect("a.test:" + port)
		for i := range len(talk) {
			expectEcho(t, conn, talk[i:i+1])
		}
	}
}

func TestConnectionsAreLimitedForThatSandboxAlone(t *testing.T) {
	b, other := newFixture(t, allowing("a.test")), newFixture(t, allowing("a.test"))
	address := b.lookUp("a.test").String() + ":" + serveA(t, func(c net.Conn) {
		_, _ = c.Write([]byte{0})
		_, _ = c.Read(make([]byte, 1))
	})
	conns := make([]net.Conn, gatewaymsg.MaxConnections)
	for i := range conns {
		conns[i] = must(b.dialAddr("tcp", address))(t)
		must(conns[i].Read(make([]byte, 1)))(t)
	}
	b.expectRefusedAt(address)
	b.refused("", events.LimitReached, "")
	other.reaches("a.test:80", world.ServerA)

	for _, conn := range conns {
		check(t, conn.Close())
	}
	testenv.Eventually(t, "the gateway to close its sockets", func() bool { return countFiles(t, b.pid(), "socket:") < 16 })
	b.reaches("a.test:80", world.ServerA)
}
