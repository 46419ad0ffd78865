package egress

import (
	"fmt"
	"net"
	"slices"
	"strings"
	"sync"
	"testing"
	"time"

	"golang.org/x/sys/unix"

	"github.com/cordon/cordon/internal/model/errdefs"
	"github.com/cordon/cordon/internal/model/events"
	"github.com/cordon/cordon/internal/model/policy"
	"github.com/cordon/cordon/test/world"
)

func TestRevokeCutsBothSidesAndKeepsTheCountersAndTheStandIn(t *testing.T) {
	b := newFixture(t, allowing("b.test"))
	b.cannotReach("a.test:80")
	b.update(Change{Allow: rules("a.test")})
	standIn := b.lookUp("a.test")
	ended := make(chan struct{}, 2)
	port := serveA(t, func(c net.Conn) { echo(c); ended <- struct{}{} })
	doomed, spared := b.connect("a.test:"+port), b.connect("b.test:"+port)
	expectEcho(t, doomed, "\x00before")
	before := b.counter("a.test")

	b.update(Change{Revoke: rules("a.test")})
	expectReset(t, doomed)
	<-ended
	expectEcho(t, spared, "\x00after")
	b.cannotReach("a.test:80")
	b.cannotReach(standIn.String() + ":80")
	if after := b.counter("a.test"); after.RxBytes < before.RxBytes || after.RxBytes == 0 {
		t.Errorf("the counters went from %+v to %+v", before, after)
	}

	b.update(Change{Allow: rules("a.test:80")})
	b.reaches("a.test:80", world.ServerA)
	if got := b.lookUp("a.test"); got != standIn {
		t.Errorf("the stand-in went from %s to %s", standIn, got)
	}
	var reasons []events.Reason
	for _, e := range b.eventsOf(events.PolicyChanged) {
		reasons = append(reasons, e.Reason)
	}
	if !slices.Equal(reasons, []events.Reason{events.Granted, events.Revoked, events.Granted}) {
		t.Errorf("got changes %v", reasons)
	}
	b.expectIntact()
}

func TestDenyingAnAddressCutsTheNamesThatLedThere(t *testing.T) {
	b := newFixture(t, allowing("a.test", "c.test"))
	conn := b.connect("a.test:" + serveA(t, echo))
	expectEcho(t, conn, "\x00")
	b.update(Change{Deny: rules(world.ServerA)})
	expectReset(t, conn)
	b.reaches("c.test:80", world.ServerC)
}

func TestChangesNeverInterruptWhatStaysAllowed(t *testing.T) {
	b := newFixture(t, allowing("a.test:80"))
	var changes sync.WaitGroup
	defer changes.Wait()
	changes.Go(func() {
		for range 20 {
			for _, c := range []Change{{Allow: rules("a.test:1-1000", world.ServerV6)}, {Revoke: rules("a.test:1-1000", world.ServerV6)}} {
				if _, err := b.Update(t.Context(), c); err != nil {
					t.Error(err)
				}
			}
		}
	})
	for range 100 {
		b.reaches("a.test:80", world.ServerA)
		b.cannotReach("a.test:2222")
	}
	changes.Wait()
	b.expectIntact()
}

func TestATemporaryGrantExpires(t *testing.T) {
	b := newFixture(t, allowing("c.test"))
	b.update(Change{Allow: rules("a.test", "b.test"), For: time.Hour})
	conn := b.connect("a.test:" + serveA(t, echo))
	expectEcho(t, conn, "\x00")
	if r := b.Rules().Allow; !r[0].Expires.IsZero() || time.Until(r[1].Expires) < time.Minute {
		t.Fatalf("got %+v", r)
	}
	if notices := b.update(Change{Revoke: rules("a.test"), Allow: rules("a.test", "b.test", "c.test"), For: 50 * time.Millisecond}); len(notices) != 2 {
		t.Errorf("got %q, want a notice for each rule that lasts longer", notices)
	}
	expectReset(t, conn)
	b.cannotReach("a.test:80")
	b.reaches("b.test:80", world.ServerA)
	b.reaches("c.test:80", world.ServerC)
	if e := b.event(events.PolicyChanged, ""); e.Reason != events.Expired || e.Rule != "a.test" {
		t.Errorf("got %+v", e)
	}
}

func TestABadChangeIsRefusedWhole(t *testing.T) {
	cfg := allowing("*.wild.test")
	cfg.Operator = policy.Operator{
		Floor: rules("c.test"), Deny: rules("b.test"),
		Ceiling: policy.Ceiling{Rules: policy.Only(rules("a.test", "b.test", "*.wild.test", "198.18.0.0/15")...), Private: policy.Only(prefixes("198.18.0.0/15")...)},
	}
	b := newFixture(t, cfg)
	for _, c := range []struct {
		Change
		reason errdefs.Reason
		field  string
	}{
		{Change{Allow: rules("a.test", "v6.test")}, errdefs.PolicyConflict, "allow[1]"},
		{Change{Allow: rules("a.test", "b.test")}, errdefs.PolicyConflict, "allow[1]"},
		{Change{Allow: rules("a.test", "198.18.0.9")}, errdefs.InvalidArgument, "allow[1]"},
		{Change{Allow: rules("a.test"), Deny: rules("c.test")}, errdefs.PolicyConflict, "deny[0]"},
		{Change{Allow: rules("a.test"), AllowPrivate: prefixes("10.77.0.0/24")}, errdefs.PolicyConflict, "allow_private[0]"},
		{Change{Allow: rules("a.test"), Revoke: rules("c.test")}, errdefs.PolicyConflict, "revoke[0]"},
		{Change{Revoke: rules("*.wild.test", "x.wild.test")}, errdefs.InvalidArgument, "revoke[1]"},
		{Change{Allow: rules("a.test"), For: -1}, errdefs.InvalidArgument, "duration"},
	} {
		_, err := b.Update(t.Context(), c.Change)
		expectError(t, err, c.reason, c.field)
	}
	b.cannotReach("a.test:80")
	b.reaches("x.wild.test:80", world.ServerA)
	b.update(Change{Allow: rules("a.test", "x.wild.test")})
	b.reaches("a.test:80", world.ServerA)
	if notices := b.update(Change{Revoke: rules("x.wild.test")}); len(notices) != 1 || !strings.Contains(notices[0], `by "*.wild.test"`) {
		t.Errorf("got %q", notices)
	}

	_, err := newFixture(t, Config{}).Update(t.Context(), Change{Allow: rules("a.test")})
	expectError(t, err, errdefs.InvalidArgument, "sandbox")
}

func TestAReloadTakesEffectInARunningSandbox(t *testing.T) {
	cfg := allowing("a.test", "v6.test")
	cfg.Request.Deny = rules("c.test")
	b := newFixture(t, cfg)
	conn := b.connect("a.test:" + serveA(t, echo))
	expectEcho(t, conn, "\x00")

	// Each part would have refused the launch.
	op := policy.Operator{Deny: rules("a.test"), Floor: rules("c.test"), Ceiling: policy.Ceiling{Rules: policy.Only(rules("*.wild.test")...)}}
	check(t, b.SetOperator(t.Context(), op, nil))
	check(t, b.SetOperator(t.Context(), op, nil))
	expectReset(t, conn)
	b.killGateway()
	b.cannotReach("a.test:80")
	b.refused("a.test", events.OperatorDenied, "")
	b.reaches("c.test:80", world.ServerC)
	b.cannotReach("v6.test:80")
	// The reload, and the two rules that are beyond its ceiling.
	if changes := b.eventsOf(events.PolicyChanged); len(changes) != 3 || changes[0].Reason != events.Reloaded {
		t.Errorf("got %+v", changes)
	}

	_, err := b.Update(t.Context(), Change{Allow: rules("b.test")})
	expectError(t, err, errdefs.PolicyConflict, "allow[0]")
	b.update(Change{Allow: rules("x.wild.test"), Revoke: rules("v6.test")})
	check(t, b.Close())
	want := []RuleInForce{{Rule: "c.test", Operator: true}, {Rule: "x.wild.test"}}
	if got := b.Rules().Allow; !slices.Equal(got, want) {
		t.Errorf("got %+v, want %+v", got, want)
	}
}

func TestAStoppedGatewayNeitherBlocksNorSurvivesARevoke(t *testing.T) {
	b := newFixture(t, allowing("a.test", "b.test"))
	conn := b.connect("a.test:" + serveA(t, echo))
	expectEcho(t, conn, "\x00")
	pid := b.pid()
	check(t, unix.Kill(pid, unix.SIGSTOP))
	b.Sync(t.Context())
	must(b.Counters())(t)
	b.expectIntact()

	b.update(Change{Revoke: rules("a.test")})
	if unix.Kill(pid, 0) == nil {
		t.Error("the gateway is still there")
	}
	expectReset(t, conn)
	b.awaitEvent(events.GatewayDied, "")
	b.reaches("b.test:80", world.ServerA)
}

func manyRules(n int) Config {
	entries := make([]string, n)
	for i := range entries {
		entries[i] = fmt.Sprintf("n%d.wild.test:80", i)
	}
	return allowing(entries...)
}

func TestTenThousandRulesMatchCorrectly(t *testing.T) {
	b := newFixture(t, manyRules(10000))
	b.reaches("n0.wild.test:80", world.ServerA)
	b.reaches("n9999.wild.test:80", world.ServerA)
	b.cannotReach("n10000.wild.test:80")
	b.update(Change{Revoke: rules("n9999.wild.test:80")})
	b.cannotReach("n9999.wild.test:80")
	if deaths := b.eventsOf(events.GatewayDied); len(deaths) > 0 {
		t.Errorf("got %+v", deaths)
	}
}
