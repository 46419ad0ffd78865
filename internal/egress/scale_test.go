package egress

import (
	"fmt"
	"net"
	"net/netip"
	"runtime"
	"slices"
	"testing"
	"time"
	"weak"

	"golang.org/x/net/dns/dnsmessage"

	"github.com/cordon/cordon/internal/egress/firewall"
	"github.com/cordon/cordon/internal/model/events"
	"github.com/cordon/cordon/internal/model/gatewaymsg"
	"github.com/cordon/cordon/internal/model/httpproxy"
	"github.com/cordon/cordon/internal/model/policy"
	"github.com/cordon/cordon/internal/netns"
	"github.com/cordon/cordon/test/testenv"
	"github.com/cordon/cordon/test/world"
)

// scattered returns n rules for ports of a host, none next to another.
func scattered(host string, n int) (entries []string) {
	for i := range n {
		entries = append(entries, fmt.Sprintf("%s:%d", host, 80+2*i))
	}
	return entries
}

func wildName(i int) string { return fmt.Sprintf("n%d.wild.test", i) }

func TestPortsTimesNamesCannotFillTheKernel(t *testing.T) {
	const ports = policy.MaxHostRanges - 1
	const room = firewall.MaxNameEntries / ports
	b := newFixture(t, allowing(scattered("*.wild.test", ports)...))
	resolver := must(b.dialAddr("udp", ResolverAddr+":53"))(t)
	for i := range room + 1 {
		check(t, resolver.SetDeadline(time.Now().Add(testenv.Patience)))
		if got := addressIn(ask53(t, resolver, wildName(i), dnsmessage.TypeA)).IsValid(); got != (i < room) {
			t.Fatalf("name %d resolves: %t", i, got)
		}
	}
	b.refused(wildName(room), events.LimitReached, "")
	b.reaches(wildName(room-1)+":80", world.ServerA)

	// One more port for each name leaves no room for the newest.
	b.update(Change{Allow: rules("*.wild.test:7")})
	b.reaches(wildName(0)+":80", world.ServerA)
	b.cannotReach(wildName(room-1) + ":80")
	b.refused(wildName(room-1), events.LimitReached, "")

	b.update(Change{Allow: rules("*.wild.test")})
	b.reaches(wildName(room-1)+":80", world.ServerA)
	b.reaches(wildName(room)+":80", world.ServerA)
	b.expectIntact()
}

func TestAFullFirewallIsExplainedWithoutBeingReadAgain(t *testing.T) {
	// No gateway serves this fixture, so its datagrams end in the outer namespace.
	b := &fixture{t: t, world: world.Get(t), ns: must(netns.New())(t)}
	b.Network = must(New(b.complete(allowing("[2001:db8::/64]:9/udp"))))(t)
	t.Cleanup(b.stop)
	check(t, b.Attach(b.namespaceFile()))
	addr := netip.MustParseAddr("2001:db8::")
	b.inside(func() error {
		conn, err := net.ListenUDP("udp6", nil)
		if err != nil {
			return err
		}
		defer conn.Close()
		for i := 0; i < firewall.MaxHosts+2 && err == nil; i++ {
			addr = addr.Next()
			_, err = conn.WriteToUDPAddrPort(nil, netip.AddrPortFrom(addr, 9))
		}
		return err
	})
	testenv.Eventually(t, "the refusal", func() bool {
		// Again, since the flood may have left the kernel no memory to record it with.
		_, _ = must(b.dialAddr("udp", netip.AddrPortFrom(addr, 9).String()))(t).Write(nil)
		b.Sync(t.Context())
		return len(b.events(func(e events.Event) bool { return e.Host == addr.String() })) > 0
	})
	b.refused(addr.String(), events.LimitReached, "")
	check(t, b.table.Close()) // so that it cannot be read
	if !b.firewall.Full() {
		t.Error("the next refusal would read the counters again")
	}
}

func TestAGrantEndsEvenIfTheRulesAreTooManyWithoutIt(t *testing.T) {
	b := newFixture(t, allowing())
	b.update(Change{Allow: rules("a.test"), For: time.Hour})
	b.update(Change{Allow: rules(scattered("a.test", policy.MaxHostRanges)...)})
	b.update(Change{Allow: rules("a.test:7")})
	b.expire(time.Now().Add(time.Hour))
	b.cannotReach("a.test:443")
	if slices.ContainsFunc(b.Rules().Allow, func(r RuleInForce) bool { return r.Rule == "a.test" }) {
		t.Error("the grant is still in force")
	}
}

func TestAGatewayCannotHaveMoreConnectionsAdmittedThanItCanOpen(t *testing.T) {
	cfg := allowing(world.ServerA)
	cfg.Ask = true
	b := newFixture(t, cfg)
	target := policy.Target{Addr: netip.MustParseAddr(world.ServerA), Protocol: policy.TCP}
	g := newFakeGateway(t, b.Network)
	for target.Port = 1; target.Port <= gatewaymsg.MaxConnections+1; target.Port++ {
		_, _, err := g.request(gatewaymsg.Request{Op: gatewaymsg.OpAsk, Target: target})
		if (err == nil) != (target.Port <= gatewaymsg.MaxConnections) {
			t.Fatalf("connection %d: %v", target.Port, err)
		}
	}
}

func TestAClosedNetworkKeepsOnlyItsRulesAndHistory(t *testing.T) {
	cfg := allowing("a.test")
	cfg.Proxy = &httpproxy.Proxy{DirectAll: true, Authorization: "secret"}
	proxy := weak.Make(cfg.Proxy)
	b := newFixture(t, cfg)
	b.reaches("a.test:80", world.ServerA)
	b.update(Change{Deny: rules("b.test")})
	if e := b.event(events.PolicyChanged, ""); e.Reason != events.Denied {
		t.Errorf("a new deny rule made the event %+v", e)
	}
	check(t, b.Close())
	testenv.Eventually(t, "the config to be freed", func() bool {
		runtime.GC()
		return proxy.Value() == nil
	})
	if allow, _, _ := b.Suggest(); !slices.Equal(allow, []string{"a.test:80"}) || len(b.Rules().Deny) != 1 {
		t.Errorf("suggested %q, with the rules %+v", allow, b.Rules())
	}
	b.Sync(t.Context())
	_, counting := b.Counters()
	_, updating := b.Update(t.Context(), Change{Allow: rules("c.test")})
	if counting == nil || updating == nil {
		t.Errorf("Counters gave %v, and Update %v", counting, updating)
	}
}
