package egress

import (
	"slices"
	"strings"
	"testing"

	"github.com/cordon/cordon/internal/model/events"
	"github.com/cordon/cordon/internal/model/policy"
	"github.com/cordon/cordon/test/testenv"
	"github.com/cordon/cordon/test/world"
)

func labelling(entries ...string) Config {
	cfg := allowing(entries...)
	cfg.RealAddresses = true
	return cfg
}

func (b *fixture) wantAddress(name, want string) {
	b.t.Helper()
	got := b.lookUp(name)
	if want == "a stand-in" && !b.cfg.StandIns.Contains(got) || want != "a stand-in" && got.String() != want {
		b.t.Errorf("%s is %s, want %s", name, got, want)
	}
}

func (b *fixture) countedHosts() (hosts []string) {
	for _, h := range must(b.Counters())(b.t).Hosts {
		hosts = append(hosts, h.Host)
	}
	return hosts
}

func TestANameHasItsRealAddressUnlessThatMeansSomethingElse(t *testing.T) {
	b := newFixture(t, labelling("a.test", "b.test", "c.test", world.ServerC, "mirror.test", "v6.test", "gone.test", "two.test", "loop.test"))
	defer b.world.SetAddresses("two.test", world.ServerA, world.Spare)()
	defer b.world.SetAddresses("loop.test", "127.0.0.1")()
	newFixture(t, allowing("a.test")).wantAddress("a.test", "a stand-in")
	b.wantAddress("a.test", world.ServerA)
	b.wantAddress("two.test", world.Spare)
	for _, name := range []string{"b.test", "c.test", "mirror.test", "v6.test", "gone.test", "loop.test"} {
		b.wantAddress(name, "a stand-in")
	}
	b.reaches("b.test:80", world.ServerA)
	b.reaches(world.ServerC+":80", world.ServerC)
	if got := b.countedHosts(); !slices.Equal(got, []string{world.ServerC, "b.test"}) {
		t.Errorf("counted %v", got)
	}
}

func TestARealAddressOpensOnlyWhatItsNameDoes(t *testing.T) {
	b := newFixture(t, labelling("a.test:80", "a.test:7/udp"))
	b.cannotReach(world.ServerA + ":80")
	b.refused(world.ServerA, events.NotAllowed, world.ServerA+":80")

	b.reaches("a.test:80", world.ServerA)
	expectEcho(t, must(b.dial("udp", "a.test:7"))(t), "datagram")
	b.cannotReach(world.ServerA + ":443")
	b.refused("a.test", events.NotAllowed, "a.test:443")
	if body, err := roundTrip(b.connect(world.ServerA+":80"), "GET / HTTP/1.1\r\nHost: b.test\r\n\r\n"); err == nil {
		t.Errorf("a neighbour answered: %s", body)
	}

	// A rule for the address itself opens its own ports, beside the name's and over them.
	b.update(Change{Allow: rules(world.ServerA + ":70-2222")})
	b.reaches("a.test:80", world.ServerA)
	_ = b.connect(world.ServerA + ":2222").Close()
	b.awaitEvent(events.Connected, world.ServerA)
	b.update(Change{Revoke: rules(world.ServerA + ":70-2222")})
	b.reaches("a.test:80", world.ServerA)
	b.update(Change{Revoke: rules("a.test:80")})
	b.cannotReach(world.ServerA + ":80")
	if r := must(b.Inspect())(t); r.Mismatches != nil {
		t.Error(r.Mismatches)
	}
}

func TestADeniedNamesRealAddressIsClosedInPublicMode(t *testing.T) {
	b := newFixture(t, Config{RealAddresses: true, Request: policy.Request{Mode: policy.Public}})
	b.wantAddress("a.test", world.ServerA)
	b.reaches(world.ServerA+":80", world.ServerA)
	b.update(Change{Deny: rules("a.test")})
	b.cannotReach(world.ServerA + ":80")
	b.reaches("b.test:80", world.ServerA)
}

func TestANameIsCountedOnceUnderBothItsAddresses(t *testing.T) {
	b := newSavedFixture(t, labelling("late.test"))
	standIn := b.lookUp("late.test")
	defer b.world.SetAddresses("late.test", world.ServerC)()
	b.reaches(standIn.String()+":80", world.ServerC)
	first := must(b.Counters())(t).Hosts[0].RxBytes
	b.wantAddress("late.test", world.ServerC)

	b.crash()
	b.adopt()
	b.killGateway()
	b.world.SetAddresses("late.test", world.ServerA)
	b.wantAddress("late.test", world.ServerC)
	b.reaches("late.test:80", world.ServerA)
	if hosts := must(b.Counters())(t).Hosts; len(hosts) != 1 || hosts[0].Host != "late.test" || hosts[0].RxBytes < first*3/2 {
		t.Errorf("got %+v after two requests, of which the first had %d bytes", hosts, first)
	}
}

func TestOnlyAnAllowedNameIsLookedUpOutsideAndAnApprovalOpensItsRealAddress(t *testing.T) {
	cfg := labelling("a.test:2222")
	cfg.Ask, cfg.AskTimeout = true, testenv.Patience
	b := newFixture(t, cfg)
	b.world.ResetLogs()
	b.wantAddress("c.test", "a stand-in")
	if queries := b.world.Queries(); len(queries) > 0 {
		t.Errorf("the resolver was asked %v", queries)
	}
	b.update(Change{Allow: rules("c.test")})
	b.wantAddress("c.test", world.ServerC)

	b.wantAddress("a.test", world.ServerA)
	held := b.connect(world.ServerA + ":80")
	b.awaitEvent(events.Asked, "a.test")
	check(t, b.Answer(t.Context(), "a.test", 0, true, false))
	if body := must(roundTrip(held, "GET / HTTP/1.1\r\nHost: a.test\r\nConnection: close\r\n\r\n"))(t); !strings.Contains(body, "a.test /") {
		t.Errorf("got %q", body)
	}
	b.expectIntact()
}
