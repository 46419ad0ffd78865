package egress

import (
	"errors"
	"io"
	"net"
	"strings"
	"testing"

	"golang.org/x/sys/unix"

	"github.com/cordon/cordon/internal/model/events"
	"github.com/cordon/cordon/internal/model/gatewaymsg"
	"github.com/cordon/cordon/test/testenv"
	"github.com/cordon/cordon/test/world"
)

func expectPortUnreachable(t *testing.T, conn net.Conn) {
	t.Helper()
	must(io.WriteString(conn, "x"))(t)
	if _, err := conn.Read(make([]byte, 1)); !errors.Is(err, unix.ECONNREFUSED) {
		t.Fatalf("got %v, want a refusal", err)
	}
}

func TestUDPNeedsARuleOfItsOwn(t *testing.T) {
	v6 := "[" + world.ServerV6 + "]:7"
	b := newFixture(t, allowing("a.test:7/udp", "v6.test:7/udp", world.ServerC+":7/udp", v6+"/udp", "b.test"))
	for _, address := range []string{"a.test:7", "v6.test:7", world.ServerC + ":7", v6} {
		conn := must(b.dial("udp", address))(t)
		expectEcho(t, conn, "to "+address)
		expectEcho(t, conn, strings.Repeat("x", 60000))
	}
	if c := b.counter("a.test"); c.TxPackets != 2 || c.RxPackets != 2 {
		t.Errorf("got %+v", c)
	}
	expectPortUnreachable(t, must(b.dial("udp", "b.test:7"))(t))
	b.refused("b.test", events.NotAllowed, "b.test:7/udp")
	b.cannotReach("a.test:7")
}

func TestUDPIsGuardedAndRevoked(t *testing.T) {
	b := newFixture(t, allowing("a.test/udp", "mirror.test/udp"))
	must(io.WriteString(must(b.dial("udp", "mirror.test:7"))(t), "x"))(t)
	if e := b.awaitEvent(events.Refused, "mirror.test"); e.Reason != events.AddressGuard || e.Protocol != "udp" {
		t.Errorf("got %+v", e)
	}
	b.update(Change{AllowPrivate: prefixes("10.77.0.10/32")})
	expectEcho(t, must(b.dial("udp", "mirror.test:7"))(t), "granted")

	conn := must(b.dial("udp", "a.test:7"))(t)
	expectEcho(t, conn, "before")
	open := countFiles(t, b.pid(), "socket:")
	b.update(Change{Revoke: rules("a.test/udp")})
	if now := countFiles(t, b.pid(), "socket:"); now != open-1 {
		t.Errorf("the gateway went from %d sockets to %d, want one fewer", open, now)
	}
	expectPortUnreachable(t, conn)
}

func TestUDPFlowsAreLimitedAndQuietOnesMakeWay(t *testing.T) {
	b := newFixture(t, allowing(world.ServerA+":7/udp"))
	conns := make([]net.Conn, gatewaymsg.MaxUDPFlows+1)
	for i := range conns {
		conns[i] = must(b.dial("udp", world.ServerA+":7"))(t)
	}
	for _, conn := range conns[1:] {
		expectEcho(t, conn, "x")
	}
	// On a slow machine the first flows are quiet by now, so more are tried.
	testenv.Eventually(t, "the limit", func() bool {
		for _, conn := range conns {
			must(io.WriteString(conn, "x"))(t)
		}
		return len(b.eventsOf(events.Refused)) > 0
	})
	b.refused("", events.LimitReached, "")

	late, answered := must(b.dial("udp", world.ServerA+":7"))(t), make(chan struct{})
	go func() {
		if _, err := late.Read(make([]byte, 1)); err == nil {
			close(answered)
		}
	}()
	testenv.Eventually(t, "a quiet flow to make way", func() bool {
		must(io.WriteString(late, "x"))(t)
		select {
		case <-answered:
			return true
		default:
			return false
		}
	})
}
