package egress

import (
	"net"
	"testing"

	"github.com/vishvananda/netlink"

	"github.com/cordon/cordon/internal/model/events"
	"github.com/cordon/cordon/internal/model/policy"
	"github.com/cordon/cordon/test/world"
)

func TestANameMayLeadToAPrivateAddressOnlyByAGrant(t *testing.T) {
	b := newFixture(t, allowing("mirror.test"))
	b.world.ResetLogs()
	b.cannotReach("mirror.test:80")
	e := b.refused("mirror.test", events.AddressGuard, "")
	const want = "mirror.test resolves to 10.77.0.10, a private address; grant it with `network.allow_private: 10.77.0.10`"
	if e.Message != want || e.SuggestedPrivate != world.ServerPrivate || e.Address != world.ServerPrivate || b.world.Connections() > 0 {
		t.Errorf("got %+v and %d connections", e, b.world.Connections())
	}
	b.update(Change{AllowPrivate: prefixes(e.SuggestedPrivate + "/32")})
	b.reaches("mirror.test:80", world.ServerPrivate)
}

func TestAGrantBeyondTheCeilingIsNotSuggested(t *testing.T) {
	cfg := allowing("mirror.test")
	cfg.Operator.Ceiling = policy.Ceiling{Rules: policy.Only(rules("mirror.test", "a.test:443")...), Private: policy.Only(prefixes()...)}
	b := newFixture(t, cfg)
	b.cannotReach("mirror.test:80")
	if e := b.refused("mirror.test", events.AddressGuard, ""); e.SuggestedPrivate != "" {
		t.Errorf("got %+v", e)
	}
	b.cannotReach("c.test:80")
	b.refused("c.test", events.OperatorDenied, "")
	b.cannotReach("a.test:80")
	b.refused("a.test", events.NotAllowed, "a.test:443")
}

func TestEveryAddressOfANameIsGuarded(t *testing.T) {
	cfg := allowing("mixed.test", "b.test")
	cfg.Request.Deny = rules(world.ServerA)
	b := newFixture(t, cfg)
	defer b.world.SetAddresses("mixed.test", world.ServerPrivate, world.ServerA, world.ServerC)()
	b.reaches("mixed.test:80", world.ServerC)
	b.cannotReach("b.test:80")
	if e := b.refused("b.test", events.DenyRule, ""); e.Rule != world.ServerA {
		t.Errorf("got %+v", e)
	}
}

func TestTheHostsOwnAddressesAreGuardedAsTheyChange(t *testing.T) {
	b := newFixture(t, allowing("self.test", "a.test"))
	b.reaches("a.test:80", world.ServerA)

	const added = "192.0.2.77"
	link, addr := must(netlink.LinkByName("lo"))(t), &netlink.Addr{IPNet: &net.IPNet{IP: net.ParseIP(added), Mask: net.CIDRMask(32, 32)}}
	check(t, netlink.AddrAdd(link, addr))
	defer func() { check(t, netlink.AddrDel(link, addr)) }()

	for _, own := range []string{added, world.Host, "127.0.0.1"} {
		address := "self.test:" + serveHost(t, own, echo)
		undo := b.world.SetAddresses("self.test", own)
		b.expectRefusedAt(address)
		if e := b.refused("self.test", events.AddressGuard, ""); e.SuggestedPrivate != own {
			t.Errorf("got %+v", e)
		}
		b.update(Change{AllowPrivate: prefixes(own + "/32")})
		expectEcho(t, b.connect(address), "granted")
		undo()
	}
}

func TestModePublicOpensPublicAddressesOnly(t *testing.T) {
	b := newFixture(t, Config{Request: policy.Request{Mode: policy.Public, Deny: rules("b.test")}})
	b.reaches("c.test:80", world.ServerC)
	b.reaches(world.ServerA+":80", world.ServerA)
	b.reaches("["+world.ServerV6+"]:80", world.ServerV6)
	for _, address := range []string{"b.test:80", "mirror.test:80", world.ServerPrivate + ":80"} {
		b.cannotReach(address)
	}
	b.refused("b.test", events.DenyRule, "")
	b.expectRefusedAt(world.Host + ":" + serveHost(t, world.Host, echo))
	b.refused(world.Host, events.AddressGuard, "")
	if b.counter(world.ServerV6).RxBytes == 0 {
		t.Error("the literal was not counted")
	}
	b.expectIntact()
}
