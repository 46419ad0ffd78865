package e2e

import (
	"fmt"
	"path/filepath"
	"strconv"
	"strings"
	"testing"

	"github.com/cordon/cordon/test/harness"
	"github.com/cordon/cordon/test/world"
)

func TestEgressRuleMeansWhatTheTableSays(t *testing.T) {
	s := harness.Start(t)
	type refusal struct{ host, url string }
	for _, c := range []struct {
		rule, shown string
		reached     []string
		refused     []refusal
	}{
		{"A.Test.", "a.test", []string{"http://a.test/", "https://A.TEST/", "http://a.test./", "https://a.test./"},
			[]refusal{{"b.test", "http://b.test/"}, {"x.a.test", "http://x.a.test/"}, {world.ServerA, "http://" + world.ServerA}}},
		{"https://a.test", "a.test:443", []string{"https://a.test/"}, []refusal{{"a.test", "http://a.test/"}, {"xa.test", "https://xa.test/"}}},
		{"http://a.test", "a.test:80", []string{"http://a.test/"}, []refusal{{"a.test", "https://a.test/"}}},
		{"*.wild.test", "*.wild.test", []string{"http://x.wild.test/", "https://x.y.z.wild.test/"},
			[]refusal{{"wild.test", "http://wild.test/"}, {"xwild.test", "http://xwild.test/"}}},
		{"a.test:443", "a.test:443", []string{"https://a.test/"}, []refusal{{"a.test", "http://a.test/"}}},
		{"a.test:80-442", "a.test:80-442", []string{"http://a.test/"}, []refusal{{"a.test", "https://a.test/"}, {"a.test", "http://a.test:79/"}}},
		{"https://a.test:443/", "a.test:443", []string{"https://a.test/y"}, []refusal{{"a.test", "http://a.test/x"}}},
		{world.ServerA, world.ServerA, []string{"http://" + world.ServerA, "https://" + world.ServerA},
			[]refusal{{world.ServerC, "http://" + world.ServerC}, {"a.test", "http://a.test/"}}},
		{"192.0.2.10/31", "192.0.2.10/31", []string{"http://" + world.ServerA, "http://" + world.ServerC},
			[]refusal{{world.Spare, "http://" + world.Spare}}},
		{world.ServerPrivate, world.ServerPrivate, []string{"http://" + world.ServerPrivate}, []refusal{{"mirror.test", "http://mirror.test/"}}},
		{"[2001:DB8:0::10]:443", "[2001:db8::10]:443", []string{"https://[2001:db8::10]/"}, []refusal{{world.ServerV6, "http://[2001:db8::10]/"}}},
		{"v6.test", "v6.test", []string{"http://v6.test/", "https://v6.test/"}, []refusal{{"a.test", "http://a.test/"}}},
	} {
		t.Run(c.rule, func(t *testing.T) {
			box := egressLaunch(t, s.Caller, "--allow", c.rule)
			egressEqualList(t, "the rule, shown back", box.allowed(), c.shown)
			box.reaches(c.reached...)
			for _, r := range c.refused {
				box.refuses(r.host, egressNotAllowed, r.url)
			}
		})
	}
}

func TestEgressBadRuleIsQuotedWithAFix(t *testing.T) {
	s := harness.Start(t)
	box := egressLaunch(t, s.Caller, "--allow", "a.test")
	for rule, fix := range map[string]string{
		"a.test:99999":  "from 1 to 65535",
		"a*.test":       "write *.",
		".a.test":       "write *.a.test",
		"*":             "mode public",
		"localhost":     "write localhost:5432",
		"a.test,b.test": "an entry of its own",
		"192.0.2.7/24":  "write 192.0.2.0/24",
	} {
		s.Sh("echo ran", "--allow", rule).WantCode(125).WantErr(strconv.Quote(rule), fix).WantNowhere("ran\n")
		box.Supctl("allow", "c.test", rule).WantCode(125).WantErr(strconv.Quote(rule), fix)
	}
	s.Sh("echo ran", "--allow", "").WantCode(125).WantErr("--allow", "empty")
	egressEqualList(t, "the rules after refused changes", box.allowed(), "a.test")
	egressEqual(t, "sandboxes", len(s.List()), 1)
}

func TestEgressIsClosedWithoutARule(t *testing.T) {
	s := harness.Start(t)
	empty := filepath.Join(s.TempDir(harness.File{Name: "spec.yaml", Content: "network: {allow: []}"}), "spec.yaml")
	egressLaunch(t, s.Caller, "--allow", "a.test").reaches("http://a.test/")
	s.World.ResetLogs()
	for _, flags := range [][]string{nil, {"-f", empty}, {"--network", "none"}, {"--network", "allowlist"}} {
		box := egressLaunch(t, s.Caller, flags...)
		box.refuses("a.test", egressNotAllowed, "http://a.test/")
		box.Exec(egressCurl("http://" + world.ServerA)...).WantCode(7)
	}
	egressEqual(t, "connections that got out", s.World.Connections(), 0)
	egressWantUnasked(t, "a.test")
	s.Run("--network", "none", "--allow", "a.test", "--", "true").WantCode(125).WantErr("contradicts")
}

func TestEgressDenyRuleWinsOverAllow(t *testing.T) {
	s := harness.Start(t)
	box := egressLaunch(t, s.Caller, "--allow", "*.wild.test", "--allow", "a.test", "--allow", "c.test",
		"--deny", "bad.wild.test", "--deny", "a.test:80", "--deny", world.ServerC)
	box.reaches("http://good.wild.test/", "https://a.test/")
	egressEqual(t, "rule", box.refuses("bad.wild.test", egressDenyRule, "http://bad.wild.test/").GetRule(), "bad.wild.test")
	egressEqual(t, "rule", box.refuses("a.test", egressDenyRule, "http://a.test/").GetRule(), "a.test:80")
	egressEqual(t, "rule", box.refuses("c.test", egressDenyRule, "http://c.test/").GetRule(), world.ServerC)
}

func TestEgressPublicModeIsStillCountedAndGuarded(t *testing.T) {
	s := harness.Start(t)
	box := egressLaunch(t, s.Caller, "--network", "public", "--deny", "b.test")
	box.reaches("http://a.test/", "https://v6.test/", "http://"+world.ServerC, "http://["+world.ServerV6+"]/")
	box.refuses("b.test", egressDenyRule, "http://b.test/")
	box.refuses("b.test", egressOnWire, "-H", "Host: b.test", "http://"+world.ServerA)
	box.refuses("mirror.test", egressGuard, "http://mirror.test/")
	box.refuses(world.ServerPrivate, egressNotAllowed, "http://"+world.ServerPrivate)
	box.refuses(world.Host, egressGuard, "http://"+world.Host+":"+egressServeOnHost(t, world.Host))
	counters := box.Counters()
	for _, host := range []string{"a.test", "v6.test", world.ServerC, world.ServerV6} {
		if c := harness.HostCounters(counters, host); c.GetTxBytes() == 0 || c.GetRxBytes() == 0 {
			t.Errorf("%s is not counted in %v", host, counters)
		}
	}
}

func TestEgressNameLeadsToAPrivateAddressOnlyByGrant(t *testing.T) {
	s := harness.Start(t)
	for name, address := range map[string]string{"lan": world.ServerPrivate, "own": world.Host} {
		t.Run(name, func(t *testing.T) {
			host := name + ".guard.test"
			t.Cleanup(s.World.SetAddresses(host, address))
			url := "http://" + host
			if address == world.Host {
				url += ":" + egressServeOnHost(t, address)
			}
			box := egressLaunch(t, s.Caller, "--allow", host)
			if message := box.refuses(host, egressGuard, url).GetMessage(); !strings.Contains(message, "--allow-private "+address) {
				t.Errorf("the refusal does not name the remedy: %s", message)
			}
			box.Supctl("allow", "--private", address).OK()
			box.reaches(url)
			egressLaunch(t, s.Caller, "--allow", host, "--allow-private", address).reaches(url)
		})
	}
}

func TestEgressLoopbackRuleOpensOnePortOfTheHost(t *testing.T) {
	s := harness.Start(t)
	open, closed := egressServeOnHost(t, "127.0.0.1"), egressServeOnHost(t, "127.0.0.1")
	t.Cleanup(s.World.SetAddresses("loop.test", "127.0.0.1"))
	for _, host := range []string{"localhost", "127.0.0.1"} {
		box := egressLaunch(t, s.Caller, "--allow", host+":"+open, "--allow", "loop.test")
		box.reaches("http://localhost:"+open, "http://127.0.0.1:"+open)
		box.Exec(egressCurl("http://localhost:" + closed)...).WantCode(7)
		box.refuses("loop.test", egressGuard, "http://loop.test:"+closed)

		box.Supctl("allow", host+":"+closed).OK()
		box.Supctl("revoke", host+":"+open).OK()
		box.reaches("http://localhost:" + closed)
		box.Exec(egressCurl("http://localhost:" + open)...).WantCode(7)
	}
}

func TestEgressUDPNeedsARuleOfItsOwn(t *testing.T) {
	const echo = `
for host in sys.argv[1:]:
    family, kind, _, _, address = socket.getaddrinfo(host, 7, type=socket.SOCK_DGRAM)[0]
    with socket.socket(family, kind) as s:
        try:
            s.connect(address)
            s.send(b'ping')
            say(s.recv(99).decode())
        except (ConnectionRefusedError, PermissionError):
            say('refused')
`
	s := harness.Start(t)
	box := egressLaunch(t, s.Caller, "--allow", "a.test:7/udp", "--allow", "v6.test:7/udp", "--allow", "b.test",
		"--allow", world.ServerC+":7/udp", "--allow", "["+world.ServerV6+"]:7/udp")
	box.python(echo, "a.test", "v6.test", world.ServerC, world.ServerV6).WantOut("ping\nping\nping\nping\n")
	box.python(echo, "b.test", world.ServerA).WantOut("refused\nrefused\n").WantErr("b.test:7/udp")
	box.refuses("a.test", egressNotAllowed, "http://a.test:7/")
	egressEqual(t, "datagrams from a.test", harness.HostCounters(box.Counters(), "a.test").GetRxPackets() > 0, true)

	box.Supctl("revoke", "a.test:7/udp").OK()
	box.Supctl("allow", "a.test").OK()
	box.python(echo, "a.test").WantOut("refused\n")
	egressLaunch(t, s.Caller, "--network", "public").python(echo, "a.test", world.ServerA).WantOut("refused\nrefused\n")
}

func TestEgressMatchesAmongTenThousandRules(t *testing.T) {
	const each = 2500
	// Every other address, so that no two rules can be joined. The world's server is one of them.
	address := func(i int) string { return fmt.Sprintf("[2001:db8::%x]:443", 2*i) }
	var spec strings.Builder
	spec.WriteString("network:\n  allow:\n")
	for i := range each {
		fmt.Fprintf(&spec, "    - n%d.wild.test\n    - '*.w%[1]d.wild.test'\n    - p%[1]d.wild.test:443\n    - '%s'\n", i, address(i))
	}
	s := harness.Start(t)
	dir := s.TempDir(harness.File{Name: "spec.yaml", Content: spec.String()})
	box := egressLaunch(t, s.In(dir), "-f", "spec.yaml")
	egressEqual(t, "rules in force", len(box.allowed()), 4*each)
	for _, i := range []int{0, each / 2, each - 1} {
		box.reaches(fmt.Sprintf("http://n%d.wild.test/", i), fmt.Sprintf("http://x.w%d.wild.test/", i), fmt.Sprintf("https://p%d.wild.test/", i))
		for _, host := range []string{fmt.Sprintf("x.n%d.wild.test", i), fmt.Sprintf("w%d.wild.test", i), fmt.Sprintf("p%d.wild.test", i)} {
			box.refuses(host, egressNotAllowed, "http://"+host)
		}
	}
	box.refuses(fmt.Sprintf("n%d.wild.test", each), egressNotAllowed, fmt.Sprintf("http://n%d.wild.test/", each))
	box.reaches("https://[" + world.ServerV6 + "]/")
	box.refuses(world.ServerV6, egressNotAllowed, "http://["+world.ServerV6+"]/")
	box.Supctl("revoke", "["+world.ServerV6+"]:443").OK()
	box.refuses(world.ServerV6, egressNotAllowed, "https://["+world.ServerV6+"]/")
}
