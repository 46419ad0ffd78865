package egress

import (
	"errors"
	"io"
	"net"
	"net/netip"
	"os"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/vishvananda/netlink"
	"golang.org/x/sys/unix"

	"github.com/cordon/cordon/internal/model/events"
	"github.com/cordon/cordon/test/testenv"
	"github.com/cordon/cordon/test/world"
)

func (b *fixture) expectRefusedAt(address string) {
	b.t.Helper()
	if _, err := b.dial("tcp", address); !errors.Is(err, unix.ECONNREFUSED) {
		b.t.Fatalf("connecting to %s gave %v, want a refusal", address, err)
	}
}

// beginConnect starts connecting to a literal address, and returns what waits for the connection.
func (b *fixture) beginConnect(address string) (await func() net.Conn) {
	var conn net.Conn
	done := make(chan error, 1)
	go func() {
		var err error
		conn, err = b.dialAddr("tcp", address)
		done <- err
	}()
	return func() net.Conn {
		b.t.Helper()
		check(b.t, <-done)
		return conn
	}
}

// closedPort returns a port of the host's loopback on which nothing listens.
func closedPort(t *testing.T) string {
	world.Get(t)
	l := must(new(net.ListenConfig).Listen(t.Context(), "tcp", "127.0.0.1:0"))(t)
	_, port, _ := net.SplitHostPort(l.Addr().String())
	check(t, l.Close())
	return port
}

// serveSilently adds an echo at world.Spare, to which every packet is lost until answer is called.
func serveSilently(t *testing.T) (port string, accepted *atomic.Int32, answer func()) {
	l := must(world.Get(t).Listen("tcp", world.Spare+":0"))(t)
	nobody := &netlink.Neigh{
		LinkIndex: must(net.InterfaceByName("eth0"))(t).Index, State: netlink.NUD_PERMANENT,
		IP: net.ParseIP(world.Spare), HardwareAddr: net.HardwareAddr{2, 0, 0, 0, 0, 1},
	}
	check(t, netlink.NeighSet(nobody))
	answer = sync.OnceFunc(func() { check(t, netlink.NeighDel(nobody)) })
	t.Cleanup(answer)
	accepted = new(atomic.Int32)
	return serveOn(t, l, func(c net.Conn) { accepted.Add(1); echo(c) }), accepted, answer
}

func TestConnectEndsAsItDoesOutside(t *testing.T) {
	open, closed := serveHost(t, "127.0.0.1", echo), closedPort(t)
	silent, _, _ := serveSilently(t)
	b := newFixture(t, allowing("a.test", "gone.test", "GET http://c.test/x", "GET http://c.test:9/x", world.Spare, "["+world.ServerV6+"]", "localhost:"+open, "localhost:"+closed))
	outcome := func(conn net.Conn, err error) string {
		if err == nil {
			check(t, conn.Close())
			return "open"
		}
		return err.Error()[strings.LastIndex(err.Error(), ": ")+2:]
	}
	compare := func(inside, outside, want string) {
		t.Helper()
		if there, here := outcome(new(net.Dialer).DialContext(t.Context(), "tcp", outside)), outcome(b.dial("tcp", inside)); here != there || here != want {
			t.Errorf("%s gave %q inside and %q outside, want %q", inside, here, there, want)
		}
	}
	v6 := "[" + world.ServerV6 + "]"
	for port, want := range map[string]string{":80": "open", ":9": "connection refused"} {
		compare("a.test"+port, world.ServerA+port, want)
		compare("c.test"+port, world.ServerC+port, want)
		compare(v6+port, v6+port, want)
	}
	for port, want := range map[string]string{open: "open", closed: "connection refused"} {
		compare("127.0.0.1:"+port, "127.0.0.1:"+port, want)
		compare("[::1]:"+port, "127.0.0.1:"+port, want)
	}
	if e := b.event(events.UpstreamFailed, "a.test"); e.Address != world.ServerA || !strings.HasSuffix(e.Message, "connection refused") {
		t.Errorf("got %+v", e)
	}

	for kind, want := range map[int]string{unix.RTN_UNREACHABLE: "no route to host", unix.RTN_THROW: "network is unreachable"} {
		for _, server := range []netip.Addr{netip.MustParseAddr(world.Spare), netip.MustParseAddr(world.ServerV6)} {
			route := &netlink.Route{Dst: netlink.NewIPNet(server.AsSlice()), Type: kind}
			check(t, netlink.RouteAdd(route))
			address := netip.AddrPortFrom(server, 80).String()
			compare(address, address, want)
			check(t, netlink.RouteDel(route))
		}
	}
	if got := outcome(b.dial("tcp", "gone.test:80")); got != "no route to host" {
		t.Errorf("a name with no address gave %q", got)
	}

	address := world.Spare + ":" + silent
	err := b.ns.Do(func() error {
		_, err := (&net.Dialer{Timeout: 200 * time.Millisecond}).DialContext(t.Context(), "tcp", address)
		return err
	})
	if !os.IsTimeout(err) {
		t.Errorf("a server that does not answer gave %v", err)
	}
	if c := must(b.Counters())(t); c.RefusedPackets > 0 || len(b.eventsOf(events.Refused)) > 0 {
		t.Errorf("a server's failure counts as a refusal: %+v", c)
	}
	b.expectIntact()
}

func TestAWaitingConnectOutlastsTheGatewayAndTheSupervisor(t *testing.T) {
	port, accepted, answer := serveSilently(t)
	closed := closedPort(t)
	b := newSavedFixture(t, allowing(world.ServerA, world.Spare))
	b.update(Change{Allow: rules("localhost:" + closed)})
	refuses := func() {
		t.Helper()
		b.expectRefusedAt(world.ServerA + ":9")
		b.expectRefusedAt("127.0.0.1:" + closed)
	}
	refuses()
	await := b.beginConnect(world.Spare + ":" + port)
	testenv.Eventually(t, "the SYN", func() bool { return b.counter(world.Spare).TxPackets > 0 })

	b.killGateway()
	refuses()
	b.crash()
	refuses()
	b.adopt()
	refuses()
	b.killGateway()
	refuses()
	answer()
	expectEcho(t, await(), "\x00")
	if n := accepted.Load(); n != 1 {
		t.Errorf("the server got %d connections", n)
	}

	// A port that is no longer allowed is the workload's again, with no gateway in the way.
	b.update(Change{Revoke: rules("localhost:" + closed)})
	b.killGateway()
	b.crash()
	serveOn(t, must(b.listenInside("127.0.0.1:"+closed))(t), echo)
	expectEcho(t, b.connect("127.0.0.1:"+closed), "own")
	b.adopt()
}

func TestRevokingARuleRefusesAWaitingConnect(t *testing.T) {
	port, _, _ := serveSilently(t)
	b := newFixture(t, allowing(world.Spare))
	done := make(chan error, 1)
	go func() {
		_, err := b.dialAddr("tcp", world.Spare+":"+port)
		done <- err
	}()
	testenv.Eventually(t, "the SYN", func() bool { return b.counter(world.Spare).TxPackets > 0 })
	b.update(Change{Revoke: rules(world.Spare)})
	if err := <-done; !errors.Is(err, unix.ECONNREFUSED) {
		t.Errorf("got %v", err)
	}
}

func TestAServerGetsOneConnectionForEachConnect(t *testing.T) {
	var accepted atomic.Int32
	port := serveA(t, func(c net.Conn) {
		accepted.Add(1)
		_, _ = c.Read(make([]byte, 4096))
		_, _ = io.WriteString(c, "HTTP/1.1 204 No Content\r\nConnection: close\r\n\r\n")
	})
	for i, rule := range []string{"a.test", "GET http://a.test:" + port + "/**"} {
		must(newFixture(t, allowing(rule)).get("a.test:" + port))(t)
		if n := int(accepted.Load()); n != i+1 {
			t.Errorf("under %q the server has had %d connections, want %d", rule, n, i+1)
		}
	}
}
