package egress

import (
	"fmt"
	"io"
	"net"
	"slices"
	"testing"
	"time"

	"github.com/cordon/cordon/internal/model/errdefs"
	"github.com/cordon/cordon/internal/model/events"
	"github.com/cordon/cordon/internal/model/policy"
	"github.com/cordon/cordon/test/testenv"
	"github.com/cordon/cordon/test/world"
)

func asking(entries ...string) Config {
	cfg := allowing(entries...)
	cfg.Ask = true
	return cfg
}

func (b *fixture) awaitHeld(n int) {
	b.t.Helper()
	testenv.Eventually(b.t, fmt.Sprint(n, " held connections"), func() bool {
		b.mu.Lock()
		defer b.mu.Unlock()
		return b.asks.held == n
	})
}

func TestApprovalForNowAdmitsOnlyTheHeldConnections(t *testing.T) {
	b := newFixture(t, asking())
	port := serveA(t, echo)
	for _, host := range []string{"a.test", world.ServerA} {
		b.world.ResetLogs()
		one, two := b.connect(host+":"+port), b.connect(host+":"+port)
		b.awaitHeld(2)
		b.event(events.Asked, host)
		if asks := b.Asks(); len(asks) != 1 || asks[0].Host != host || fmt.Sprint(asks[0].Port) != port {
			t.Fatalf("got %+v", asks)
		}
		if b.world.Connections() > 0 || len(b.world.Queries()) > 0 {
			t.Fatal("something left before the answer")
		}
		check(t, b.Answer(t.Context(), host, 0, true, false))
		expectEcho(t, one, "\x00one")

		later := b.connect(host + ":" + port)
		b.awaitHeld(1)
		check(t, b.Answer(t.Context(), host, 0, false, false))
		expectReset(t, later)
		b.refused(host, events.Rejected, host+":"+port)

		b.update(Change{Allow: rules("c.test")})
		expectEcho(t, two, "\x00two")
		b.expectIntact()
		_, _ = one.Close(), two.Close()
		testenv.Eventually(t, "the approval to leave the firewall", func() bool { return len(must(b.Inspect())(t).Firewall.Allowed) == 0 })
		if b.counter(host).RxBytes == 0 {
			t.Errorf("%s was not counted", host)
		}
	}
}

func TestAnApprovedConnectionDeliversItsLastBytesToASlowReader(t *testing.T) {
	const size = 512 << 10
	b := newFixture(t, asking())
	sent := make(chan struct{})
	conn := b.connect("a.test:" + serveA(t, func(c net.Conn) {
		defer close(sent)
		_, _ = c.Write(make([]byte, size))
	}))
	check(t, conn.CloseWrite())
	b.awaitHeld(1)
	check(t, b.Answer(t.Context(), "a.test", 0, true, false))
	<-sent
	// Other traffic gives the gateway time to read it all, and to let go too early.
	for range 20 {
		b.lookUp("a.test")
	}
	if got := must(io.ReadAll(conn))(t); len(got) != size {
		t.Errorf("got %d bytes", len(got))
	}
	testenv.Eventually(t, "the approval to leave the firewall", func() bool { return len(must(b.Inspect())(t).Firewall.Allowed) == 0 })
	if b.Sync(t.Context()); len(b.eventsOf(events.Refused)) > 0 {
		t.Errorf("got %+v", b.eventsOf(events.Refused))
	}
}

func TestAnApprovedConnectionEndsWithADenyRule(t *testing.T) {
	b := newFixture(t, asking())
	conn := b.connect(world.ServerPrivate + ":80")
	b.awaitHeld(1)
	check(t, b.Answer(t.Context(), world.ServerPrivate, 80, true, false))
	must(roundTrip(conn, "GET / HTTP/1.1\r\nHost: x\r\n\r\n"))(t)
	b.update(Change{Deny: rules(world.ServerPrivate)})
	expectReset(t, conn)
}

func TestAnAnswerForAlwaysIsNotAskedForAgain(t *testing.T) {
	b := newFixture(t, asking())
	approved, rejected := b.connect("a.test:80"), b.connect("c.test:80")
	b.awaitHeld(2)
	expectError(t, b.Answer(t.Context(), "a.test", 81, true, true), errdefs.AskNotFound, "host")
	check(t, b.Answer(t.Context(), "A.Test.", 80, true, true))
	check(t, b.Answer(t.Context(), "c.test", 80, false, true))
	must(roundTrip(approved, "GET / HTTP/1.1\r\nHost: a.test\r\n\r\n"))(t)
	expectReset(t, rejected)

	b.reaches("a.test:80", world.ServerA)
	b.cannotReach("c.test:80")
	if asked := b.eventsOf(events.Asked); len(asked) != 2 || !slices.Equal(b.Rules().Allow, []RuleInForce{{Rule: "a.test:80"}}) {
		t.Errorf("got %+v and the rules %+v", asked, b.Rules())
	}
	b.update(Change{Revoke: rules("a.test:80")})
	expectReset(t, approved)
}

func TestNoAnswerInTimeIsARefusal(t *testing.T) {
	cfg := asking()
	cfg.AskTimeout = 50 * time.Millisecond
	b := newFixture(t, cfg)
	b.expectResetAt("a.test:80")
	b.refused("a.test", events.NoAnswer, "a.test:80")
	if e := b.event(events.Answered, "a.test"); e.Reason != events.NoAnswer || len(b.Asks()) > 0 {
		t.Errorf("got %+v and %+v", e, b.Asks())
	}
}

func TestWhatNoAnswerCouldAllowIsNotAsked(t *testing.T) {
	cfg := asking()
	cfg.Request.Deny = rules("b.test")
	cfg.Operator.Ceiling.Rules = policy.Only(rules("a.test:80", "b.test", "mirror.test")...)
	b := newFixture(t, cfg)
	for address, reason := range map[string]events.Reason{"b.test": events.DenyRule, "c.test": events.OperatorDenied, "a.test": events.OperatorDenied, world.ServerA: events.OperatorDenied} {
		b.cannotReach(address + ":443")
		b.refused(address, reason, "")
	}
	if asked := b.eventsOf(events.Asked); len(asked) > 0 {
		t.Fatalf("got %+v", asked)
	}

	conn := b.connect("mirror.test:80")
	b.awaitHeld(1)
	check(t, b.Answer(t.Context(), "mirror.test", 0, true, false))
	expectReset(t, conn)
	b.refused("mirror.test", events.AddressGuard, "")
}

func TestAsksAreLimitedAndEndWithTheGateway(t *testing.T) {
	b := newFixture(t, asking())
	for i := range MaxAsks {
		b.connect(fmt.Sprint("a.test:", 1000+i))
	}
	b.awaitHeld(MaxAsks)
	b.expectResetAt("a.test:80")
	b.refused("a.test", events.LimitReached, "a.test:80")

	b.killGateway()
	if asks := b.Asks(); len(asks) > 0 {
		t.Fatalf("got %+v", asks)
	}
	conn := b.connect("a.test:80")
	b.awaitHeld(1)
	b.update(Change{Allow: rules("a.test")})
	must(roundTrip(conn, "GET / HTTP/1.1\r\nHost: a.test\r\n\r\n"))(t)
}
