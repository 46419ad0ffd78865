package egress

import (
	"context"
	"io"
	"net"
	"os"
	"path/filepath"
	"strconv"
	"strings"
	"testing"

	"golang.org/x/sys/unix"

	"github.com/cordon/cordon/internal/model/errdefs"
	"github.com/cordon/cordon/internal/model/events"
	"github.com/cordon/cordon/internal/model/httpproxy"
	"github.com/cordon/cordon/test/world"
)

func (b *fixture) listenInside(address string) (l net.Listener, err error) {
	err = b.ns.Do(func() error {
		l, err = new(net.ListenConfig).Listen(context.Background(), "tcp", address)
		return err
	})
	return l, err
}

func TestALoopbackRuleLeadsToThatPortOfTheHostWhileItLasts(t *testing.T) {
	first, second := serveHost(t, "127.0.0.1", echo), serveHost(t, "::1", echo)
	b := newFixture(t, allowing("localhost:"+first))
	b.cannotReach("127.0.0.1:" + second)
	// Before there is a gateway, so that the new listener has to start one.
	b.update(Change{Allow: rules("localhost:" + second)})
	conn := b.connect("127.0.0.1:" + second)
	expectEcho(t, conn, "GET / HTTP/1.1\r\nHost: any.test\r\n\r\n")
	expectEcho(t, b.connect("[::1]:"+first), "12345")
	if c := b.counter("localhost:" + first); c.TxBytes != 5 || c.RxBytes != 5 {
		t.Errorf("got %+v", c)
	}

	b.update(Change{Revoke: rules("localhost:" + second)})
	expectReset(t, conn)
	taken := must(b.listenInside("127.0.0.1:" + second))(t)
	_, err := b.Update(t.Context(), Change{Allow: rules("a.test", "localhost:"+second)})
	expectError(t, err, errdefs.InvalidArgument, "allow")
	b.cannotReach("a.test:80")
	check(t, taken.Close())
	b.update(Change{Allow: rules("localhost:" + second)})
	expectEcho(t, b.connect("127.0.0.1:"+second), "again")
}

func TestDialLoopbackReachesEitherFamilyInsideTheSandbox(t *testing.T) {
	b := newFixture(t, Config{})
	number := func(port string) uint16 { return uint16(must(strconv.Atoi(port))(t)) }
	_, err := b.DialLoopback(t.Context(), number(serveHost(t, "127.0.0.1", echo)))
	expectError(t, err, errdefs.PortUnreachable, "port")
	for _, address := range []string{"127.0.0.1:0", "[::1]:0"} {
		conn := must(b.DialLoopback(t.Context(), number(serveOn(t, must(b.listenInside(address))(t), echo))))(t)
		expectEcho(t, conn, address)
		check(t, conn.Close())
	}
}

// brokerSocket returns a listener as the root filesystem would hold it.
func brokerSocket(t *testing.T) (*os.File, string) {
	world.Get(t)
	path := filepath.Join(t.TempDir(), "in.sock")
	fd := must(unix.Socket(unix.AF_UNIX, unix.SOCK_STREAM|unix.SOCK_NONBLOCK|unix.SOCK_CLOEXEC, 0))(t)
	check(t, unix.Bind(fd, &unix.SockaddrUnix{Name: path}))
	check(t, unix.Listen(fd, 16))
	return os.NewFile(uintptr(fd), path), path
}

func dialUnix(path string) func(context.Context) (*os.File, error) {
	return func(context.Context) (*os.File, error) {
		fd, err := unix.Socket(unix.AF_UNIX, unix.SOCK_STREAM|unix.SOCK_CLOEXEC, 0)
		if err != nil {
			return nil, err
		}
		if err := unix.Connect(fd, &unix.SockaddrUnix{Name: path}); err != nil {
			_ = unix.Close(fd)
			return nil, err
		}
		return os.NewFile(uintptr(fd), path), nil
	}
}

func TestTheBrokerIsRelayedWithNoNetworkAndMayRestart(t *testing.T) {
	listener, inside := brokerSocket(t)
	outside := filepath.Join(t.TempDir(), "out.sock")
	b := newFixture(t, Config{Broker: &Broker{Listener: listener, Upstream: "unix:out.sock", DialUnix: dialUnix(outside)}})
	for range 2 {
		b.expectResetAt("127.0.0.1:8787")
		if e := b.event(events.BrokerFailed, ""); !strings.Contains(e.Message, "unix:out.sock") {
			t.Errorf("got %q", e.Message)
		}
		upstream := must(new(net.ListenConfig).Listen(t.Context(), "unix", outside))(t)
		serveOn(t, upstream, echo)
		for network, address := range map[string]string{"tcp": "127.0.0.1:8787", "unix": inside} {
			conn := must(b.dialAddr(network, address))(t)
			text := strings.Repeat("GET / HTTP/1.1\r\nHost: b.test\r\n\r\n", 1<<16)
			go func() {
				_, _ = io.WriteString(conn, text)
				_ = conn.(interface{ CloseWrite() error }).CloseWrite()
			}()
			if got := must(io.ReadAll(conn))(t); string(got) != text {
				t.Errorf("%s: %d of %d bytes came back", network, len(got), len(text))
			}
		}
		check(t, upstream.Close())
	}
}

func TestABrokerOnAPortNeedsNoRuleGrantOrProxy(t *testing.T) {
	port := serveHost(t, "127.0.0.1", echo)
	for upstream, send := range map[string]string{"localhost:" + port: "x", "mirror.test:2222": world.Greeting} {
		listener, _ := brokerSocket(t)
		b := newFixture(t, Config{Broker: &Broker{Listener: listener, Upstream: upstream}, Proxy: must(httpproxy.Parse("http://"+world.Spare, nil))(t)})
		expectEcho(t, b.connect("127.0.0.1:8787"), send)
	}

	listener, _ := brokerSocket(t)
	cfg := Config{Broker: &Broker{Listener: listener, Upstream: "mirror.test:2222"}}
	cfg.Operator.Deny = rules(world.ServerPrivate)
	b := newFixture(t, cfg)
	b.expectResetAt("127.0.0.1:8787")
	b.event(events.BrokerFailed, "")
}
