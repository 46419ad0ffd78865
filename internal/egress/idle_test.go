package egress

import (
	"testing"
	"time"

	"github.com/cordon/cordon/internal/model/events"
	"github.com/cordon/cordon/test/testenv"
	"github.com/cordon/cordon/test/world"
)

const shortIdle = 20 * time.Millisecond

func idling(entries ...string) Config {
	cfg := allowing(entries...)
	cfg.IdleTimeout = shortIdle
	return cfg
}

func (b *fixture) awaitNoGateway() {
	b.t.Helper()
	testenv.Eventually(b.t, "the idle gateway to end", func() bool { return b.pid() == 0 })
	if deaths := b.eventsOf(events.GatewayDied); len(deaths) > 0 {
		b.t.Fatalf("got %+v", deaths)
	}
}

func TestAnIdleGatewayEndsAndItsNamesCountersAndRulesRemain(t *testing.T) {
	cfg := idling("a.test", "b.test")
	cfg.MaxSendBytesPerHost = 1 << 20
	b, port := newFixture(t, cfg), serveA(t, echo)
	a, revoked := b.lookUp("a.test"), b.lookUp("b.test")
	exchange := func() {
		conn := b.connect(a.String() + ":" + port)
		expectEcho(t, conn, "\x00five")
		check(t, conn.Close())
		b.awaitNoGateway()
	}
	exchange()
	b.update(Change{Revoke: rules("b.test"), Allow: rules("c.test")})
	exchange()
	if used, connected := b.counter("a.test").QuotaUsedBytes, b.countOf(events.Connected, "a.test"); used != 10 || connected != 2 {
		t.Errorf("%d bytes and %d connections are counted, want 10 and 2", used, connected)
	}
	if again := b.lookUp("a.test"); again != a {
		t.Errorf("a.test was %v, and is now %v", a, again)
	}
	b.cannotReach(revoked.String() + ":80")
	b.reaches("c.test:80", world.ServerC)
}

func TestAGatewayStaysForASilentConnectionOrFlow(t *testing.T) {
	port := serveA(t, echo)
	for network, address := range map[string]string{"tcp": "a.test:" + port, "udp": "a.test:7"} {
		b := newFixture(t, idling("a.test", "a.test:7/udp"))
		conn := must(b.dial(network, address))(t)
		expectEcho(t, conn, "\x00")
		pid := b.pid()
		time.Sleep(10 * shortIdle)
		if expectEcho(t, conn, "\x00"); b.pid() != pid {
			t.Errorf("the gateway of a %s socket was replaced", network)
		}
	}
}

func TestAnIdleGatewayServesOnWhileThereIsNoSupervisor(t *testing.T) {
	b := newSavedFixture(t, idling("a.test"))
	address := b.lookUp("a.test").String() + ":" + serveA(t, echo)
	conn := b.connect(address)
	expectEcho(t, conn, "\x00")
	b.crash()
	check(t, conn.Close())
	time.Sleep(10 * shortIdle)
	conn = b.connect(address)
	expectEcho(t, conn, "\x00")
	b.adopt()
	check(t, conn.Close())
	b.awaitNoGateway()
}

// The pauses sweep across the moment at which the gateway leaves.
func TestNoLookupIsLostToAGatewayThatIsLeaving(t *testing.T) {
	b := newFixture(t, idling("a.test"))
	want := b.lookUp("a.test")
	const lookups = 60
	for i := range lookups {
		time.Sleep(shortIdle + time.Duration(i)*shortIdle/lookups/2)
		if got := b.lookUp("a.test"); got != want {
			t.Fatalf("got %v, want %v", got, want)
		}
	}
	b.awaitNoGateway()
	if got := b.countOf(events.Lookup, "a.test"); got != lookups+1 {
		t.Errorf("%d lookups were recorded, want %d", got, lookups+1)
	}
}
