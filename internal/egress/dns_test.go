package egress

import (
	"fmt"
	"net/netip"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"

	"golang.org/x/net/dns/dnsmessage"
	"golang.org/x/sys/unix"

	"github.com/cordon/cordon/internal/model/events"
	"github.com/cordon/cordon/test/testenv"
	"github.com/cordon/cordon/test/world"
)

func TestLookupsAreAnsweredWithoutLeavingTheMachine(t *testing.T) {
	b := newFixture(t, allowing("a.test", "*.wild.test"))
	b.world.ResetLogs()
	standIn := b.lookUp("a.test")
	if !b.cfg.StandIns.Contains(standIn) || standIn == b.lookUp("x.y.wild.test") {
		t.Fatalf("a.test is %s, want a stand-in of its own", standIn)
	}
	for _, network := range []string{"udp", "tcp"} {
		if got := addressIn(b.query(network, "A.TeSt", dnsmessage.TypeA)); got != standIn {
			t.Errorf("%s: A.TeSt is %s, want %s", network, got, standIn)
		}
		for _, kind := range []dnsmessage.Type{dnsmessage.TypeAAAA, dnsmessage.TypeHTTPS, dnsmessage.TypeNS} {
			if r := b.query(network, "a.test", kind); r.RCode != dnsmessage.RCodeSuccess || len(r.Answers) > 0 {
				t.Errorf("%s: %v of a.test: %v, want an empty success", network, kind, r)
			}
		}
		for _, name := range []string{"b.test", "wild.test"} {
			if r := b.query(network, name, dnsmessage.TypeA); r.RCode != dnsmessage.RCodeNameError || len(r.Authorities) > 0 {
				t.Errorf("%s: %s: %v, want NXDOMAIN with nothing to cache it by", network, name, r)
			}
			b.refused(name, events.NotAllowed, name)
		}
	}
	if e := b.event(events.Lookup, "x.y.wild.test"); e.Rule != "*.wild.test" {
		t.Errorf("got %+v, want the rule that allowed it", e)
	}
	if queries := b.world.Queries(); len(queries) > 0 {
		t.Errorf("the resolver was asked %v", queries)
	}
}

func TestOnlyAnAllowedNameOrItsKnownServiceIsAskedOfTheResolver(t *testing.T) {
	cfg := asking("db.test", "_own._tcp.c.test", "*.wild.test")
	cfg.Request.Deny = rules("bad.wild.test", "_ldap._tcp.db.test")
	for _, cfg.Ask = range []bool{false, true} {
		b := newFixture(t, cfg)
		srv := &dnsmessage.SRVResource{Port: 27017, Target: dnsmessage.MustNewName("c.test.")}
		for _, name := range []string{"_mongodb._tcp.db.test", "_own._tcp.c.test", "*.wild.test"} {
			defer b.world.SetRecords(name, srv)()
		}
		b.world.ResetLogs()
		for name, suggested := range map[string]string{
			"b.test":                          "b.test",
			"_mongodb._tcp.b.test":            "b.test",
			"_data._tcp.db.test":              "_data._tcp.db.test",
			"data._mongodb._tcp.db.test":      "data._mongodb._tcp.db.test",
			"_mongodb._tcp.data.db.test":      "data.db.test",
			"_sip._tcp._mongodb._tcp.db.test": "_mongodb._tcp.db.test",
			"_mongodb._tcp.bad.wild.test":     "",
			"_ldap._tcp.db.test":              "",
		} {
			for _, kind := range []dnsmessage.Type{dnsmessage.TypeSRV, dnsmessage.TypeTXT, dnsmessage.TypeMX} {
				before := len(b.eventsOf(events.Refused))
				r := b.query("udp", name, kind)
				if refusals := b.eventsOf(events.Refused)[before:]; len(r.Answers) > 0 || len(refusals) != 1 || refusals[0].SuggestedRule != suggested {
					t.Errorf("ask=%t: %v of %s gave %v and %+v, want the suggestion %q", cfg.Ask, kind, name, r.Answers, refusals, suggested)
				}
			}
		}
		// apt asks this before each download.
		before := len(b.eventsOf(events.Refused))
		for _, name := range []string{"_http._tcp.db.test", "_https._tcp.x.wild.test"} {
			if r := b.query("udp", name, dnsmessage.TypeSRV); len(r.Answers) > 0 || len(b.eventsOf(events.Refused)) > before {
				t.Errorf("%s gave %v, or an event", name, r.Answers)
			}
		}
		if queries := b.world.Queries(); len(queries) > 0 {
			t.Errorf("ask=%t: the resolver was asked %v", cfg.Ask, queries)
		}

		for _, name := range []string{"_MongoDB._tcp.db.test", "_own._tcp.c.test", "_mongodb._tcp.x.wild.test"} {
			if r := b.query("udp", name, dnsmessage.TypeSRV); len(r.Answers) != 1 || r.Answers[0].Body.GoString() != srv.GoString() {
				t.Errorf("%s gave %v", name, r.Answers)
			}
		}
		b.update(Change{Revoke: rules("db.test")})
		if r := b.query("udp", "_mongodb._tcp.db.test", dnsmessage.TypeSRV); len(r.Answers) > 0 || len(b.world.Queries()) != 3 {
			t.Errorf("after the revocation it gave %v, and the resolver had %v", r.Answers, b.world.Queries())
		}
	}
}

func TestNoRuleIsSuggestedForAQueryThatNoneWouldHelp(t *testing.T) {
	b := newFixture(t, allowing("a.test"))
	b.query("udp", "b.test", dnsmessage.TypeNS)
	b.refused("b.test", events.NotAllowed, "")
	b.query("udp", "\x1b[2J\xff.test", dnsmessage.TypeA)
	b.refused(`\x1b[2j\xff.test`, events.NotAllowed, "")
}

func TestLocalhostAndReverseLookupsMakeNoEvent(t *testing.T) {
	b := newFixture(t, allowing("a.test"))
	if got := b.lookUp("localhost"); got != netip.MustParseAddr("127.0.0.1") {
		t.Errorf("localhost is %s", got)
	}
	a := b.lookUp("a.test").As4()
	for question, want := range map[string]string{
		fmt.Sprintf("%d.%d.%d.%d.in-addr.arpa", a[3], a[2], a[1], a[0]): "a.test.",
		"1.0.0.127.in-addr.arpa":  "localhost.",
		"10.2.0.192.in-addr.arpa": "",
	} {
		got := ""
		for _, answer := range b.query("udp", question, dnsmessage.TypePTR).Answers {
			got = answer.Body.(*dnsmessage.PTRResource).PTR.String()
		}
		if got != want {
			t.Errorf("%s is %q, want %q", question, got, want)
		}
	}
	if refusals := b.eventsOf(events.Refused); len(refusals) > 0 {
		t.Errorf("got %+v", refusals)
	}
}

func TestModeNoneExplainsItsRefusalsAndHasOnlyLoopback(t *testing.T) {
	cfg := Config{}
	cfg.Operator.Floor = rules("a.test")
	b := newFixture(t, cfg)
	b.cannotReach("a.test:80")
	b.cannotReach(world.ServerA + ":80")
	if e := b.refused("a.test", events.NotAllowed, "a.test"); !strings.Contains(e.Message, "no network") {
		t.Errorf("got %q", e.Message)
	}
	if r := must(b.Inspect())(t); !slices.Equal(r.Interfaces, []string{"lo"}) || r.Firewall != nil || r.Mismatches != nil {
		t.Errorf("got %+v", r)
	}
}

func TestNamesAreLimitedForThatSandboxAlone(t *testing.T) {
	cfg := allowing("*.wild.test")
	cfg.StandIns = netip.MustParsePrefix("198.19.7.0/24")
	b, other := newFixture(t, cfg), newFixture(t, cfg)
	for i := range 252 {
		if !b.lookUp(fmt.Sprintf("n%d.wild.test", i)).IsValid() {
			t.Fatalf("name %d did not resolve", i)
		}
	}
	b.cannotReach("more.wild.test:80")
	b.refused("more.wild.test", events.LimitReached, "")
	b.reaches("n251.wild.test:80", world.ServerA)
	other.reaches("more.wild.test:80", world.ServerA)
}

func TestANameIsResolvedAtEachDial(t *testing.T) {
	b := newFixture(t, allowing("moves.test", "alias.test", "gone.test", "many.test"))
	defer b.world.SetAddresses("moves.test", world.ServerA)()
	defer b.world.SetCNAME("alias.test", "moves.test")()
	b.reaches("moves.test:80", world.ServerA)
	b.world.SetAddresses("moves.test", world.ServerC)
	b.reaches("moves.test:80", world.ServerC)
	b.reaches("alias.test:80", world.ServerC)

	// So many addresses need DNS over TCP.
	defer b.world.SetAddresses("many.test", slices.Repeat([]string{world.ServerC}, 60)...)()
	b.reaches("many.test:80", world.ServerC)

	b.cannotReach("gone.test:80")
	if e := b.event(events.UpstreamFailed, "gone.test"); !strings.Contains(e.Message, "does not resolve") {
		t.Errorf("got %q", e.Message)
	}
}

func TestNoSearchSuffixIsTried(t *testing.T) {
	b := newFixture(t, allowing("short", "short.wild.test"))
	world.Rewrite(t, b.world.ResolvConf, world.DefaultResolvConf+"search wild.test\noptions ndots:5\n")
	b.cannotReach("short:80")
	b.reaches("short.wild.test:80", world.ServerA)
}

func TestResolverFilesAreFollowedWhenTheyAreReplaced(t *testing.T) {
	b := newFixture(t, allowing("a.test", "vpn.test"))
	b.reaches("a.test:80", world.ServerA)
	b.cannotReach("vpn.test:80")

	// A mount over the path is to the gateway what a rename or a new link is:
	// the name now leads to another file.
	replace := func(path, content string) {
		file := filepath.Join(t.TempDir(), "new")
		check(t, os.WriteFile(file, []byte(content), 0o644))
		check(t, unix.Mount(file, path, "", unix.MS_BIND, ""))
		t.Cleanup(func() { check(t, unix.Unmount(path, unix.MNT_DETACH)) })
	}
	replace("/etc/hosts", world.ServerC+" other VPN.test # up\n")
	testenv.Eventually(t, "the new hosts file", func() bool { _, err := b.get("vpn.test:80"); return err == nil })

	replace("/etc/resolv.conf", "options timeout:1\nnameserver "+world.Spare+"\n")
	testenv.Eventually(t, "the new name server", func() bool { _, err := b.get("a.test:80"); return err != nil })
	replace("/etc/resolv.conf", "options timeout:1\nnameserver "+world.Spare+"\n"+world.DefaultResolvConf)
	testenv.Eventually(t, "the second name server", func() bool { _, err := b.get("a.test:80"); return err == nil })
}
