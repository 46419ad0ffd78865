package policy

import (
	"errors"
	"fmt"
	"net/netip"
	"slices"
	"strings"
	"testing"
)

func build(t failer, op Operator, req Request) *Policy {
	t.Helper()
	p, err := New(op, req)
	if err != nil {
		t.Fatalf("New: %v", err)
	}
	return p
}

func allowlist(t failer, entries string) Request {
	t.Helper()
	return Request{Mode: Allowlist, Allow: rules(t, entries)}
}

// target reads HOST:PORT[/udp], keeping the host as it is spelt.
func target(t failer, s string) Target {
	t.Helper()
	out := Target{Protocol: TCP}
	if rest, ok := strings.CutSuffix(s, "/udp"); ok {
		s, out.Protocol = rest, UDP
	}
	host, port, hasPort, err := splitHostPorts(s)
	if err == nil && hasPort {
		_, err = fmt.Sscan(port, &out.Port)
	}
	if err != nil {
		t.Fatalf("target %q: %v", s, err)
	}
	if out.Addr, err = netip.ParseAddr(host); err != nil {
		out.Name = host
	}
	return out
}

// refusal checks that err is an *Error that starts with where and says what.
func refusal(t *testing.T, err error, where, what string, forbidden bool) {
	t.Helper()
	e, ok := errors.AsType[*Error](err)
	if !ok || !strings.HasPrefix(e.Error(), where+": ") || !strings.Contains(e.Message, what) || e.Forbidden != forbidden {
		t.Errorf("got %#v; want %s, %q, forbidden %t", err, where, what, forbidden)
	}
}

func numbered(t failer, format string, n, step int) []Rule {
	t.Helper()
	out := make([]Rule, n)
	for i := range out {
		out[i] = rule(t, fmt.Sprintf(format, 1+i*step))
	}
	return out
}

func TestListsDecideInOrder(t *testing.T) {
	op := Operator{Floor: rules(t, "*.floor.test"), Deny: rules(t, "bad.floor.test bad.a.test localhost:22")}
	req := Request{
		Mode:  Public,
		Allow: rules(t, "*.a.test x.a.test:443 *.a.test:53/udp localhost:20-23 10.0.0.0/8 0.0.0.0/0:53/udp"),
		Deny:  rules(t, "no.a.test tcp.a.test/tcp 10.9.0.0/16"),
	}
	p := build(t, op, req)
	for _, c := range []struct {
		target string
		source Source
		rule   string
	}{
		{"bad.floor.test:1", SourceOperatorDeny, "bad.floor.test"},
		{"ok.floor.test:1", SourceFloor, "*.floor.test"},
		{"no.a.test:443", SourceDeny, "no.a.test"},
		{"no.a.test:53/udp", SourceDeny, "no.a.test"},
		{"tcp.a.test:53/udp", SourceAllow, "*.a.test:53/udp"},
		{"X.A.Test.:443", SourceAllow, "x.a.test:443"},
		{"deep.x.a.test:443", SourceAllow, "*.a.test"},
		{"x.a.test:443/udp", SourceNoMatch, ""},
		{"a.test:443", SourcePublic, ""},
		{"xa.test:443", SourcePublic, ""},
		{"a.test:0", SourceNoMatch, ""},
		{"0x7f.1:80", SourceNoMatch, ""},
		{"192.0.2.7:80", SourcePublic, ""},
		{"192.0.2.7:53/udp", SourceAllow, "0.0.0.0/0:53/udp"},
		{"192.168.0.1:80", SourceNoMatch, ""},
		{"192.168.0.1:53/udp", SourceNoMatch, ""},
		{"10.1.0.1:80", SourceAllow, "10.0.0.0/8"},
		{"[::ffff:10.9.0.1]:80", SourceDeny, "10.9.0.0/16"},
		{"localhost:21", SourceAllow, "localhost:20-23"},
		{"[::1]:21", SourceAllow, "localhost:20-23"},
		{"127.0.0.1:22", SourceOperatorDeny, "localhost:22"},
		{"localhost:80", SourceNoMatch, ""},
		{"127.0.0.2:21", SourceNoMatch, ""},
	} {
		d := p.Decide(target(t, c.target))
		allowed := c.source == SourceFloor || c.source == SourceAllow || c.source == SourcePublic
		if d.Allowed != allowed || d.Source != c.source || d.Rule.String() != c.rule {
			t.Errorf("%s: got %v; want %v by %q", c.target, d, c.source, c.rule)
		}
	}
	if got := p.LoopbackPorts(); !slices.Equal(got, []uint16{20, 21, 23}) {
		t.Errorf("loopback ports: %v", got)
	}
}

func TestLookupSaysWhichRuleDecided(t *testing.T) {
	req := allowlist(t, "a.test:443 b.test:443 localhost:80")
	req.Deny = rules(t, "a.test:80 b.test:400-500 c.test d.test:22")
	p := build(t, Operator{}, req)
	for name, want := range map[string]Decision{
		"A.test.":   {true, rule(t, "a.test:443"), SourceAllow},
		"b.test":    {false, rule(t, "b.test:400-500"), SourceDeny},
		"c.test":    {false, rule(t, "c.test"), SourceDeny},
		"d.test":    {},
		"localhost": {},
		"":          {},
	} {
		if got := p.DecideName(name); got != want {
			t.Errorf("%q: got %v, want %v", name, got, want)
		}
	}
}

func TestModeNoneHasNoFloor(t *testing.T) {
	op := Operator{Floor: rules(t, "a.test 192.0.2.7 localhost:80")}
	for _, mode := range []Mode{None, Allowlist} {
		p := build(t, op, Request{Mode: mode})
		allow, _ := p.Rules()
		for i, open := range []bool{p.DecideName("a.test").Allowed, len(p.AddressSpans(netip.Prefix{})) > 0, len(p.LoopbackPorts()) > 0, len(allow) > 0} {
			if open != (mode == Allowlist) {
				t.Errorf("%s: answer %d is %t", mode, i, open)
			}
		}
	}
	build(t, op, Request{Mode: None, Deny: op.Floor})
}

func TestSpecCannotDenyAnyPartOfTheFloor(t *testing.T) {
	op := Operator{Floor: rules(t, "api.a.test:443 *.b.test 192.0.2.0/25 localhost:80")}
	build(t, op, Request{Mode: Allowlist, Deny: rules(t, "a.test api.a.test:80 api.a.test/udp b.test 192.0.2.128/25 localhost:81")})
	for _, r := range rules(t, "API.a.test. *.test api.a.test:400-500 x.b.test:22 *.x.b.test 192.0.2.7 192.0.2.0/24 127.0.0.0/8 [::1]:80") {
		_, err := New(op, Request{Mode: Allowlist, Deny: []Rule{rule(t, "other.test"), r}})
		refusal(t, err, "deny[1]", r.String(), true)
	}
}

func TestSpecCannotAllowWhatTheOperatorWhollyDenies(t *testing.T) {
	op := Operator{Deny: rules(t, "*.a.test b.test:1-99 b.test:100-200 10.0.0.0/9 10.128.0.0/9 127.0.0.0/8")}
	build(t, op, allowlist(t, "a.test *.test b.test b.test:50/udp 10.0.0.0/7"))
	for _, entry := range []string{"x.a.test", "*.x.a.test:53/udp", "b.test:50-150", "10.0.0.0/8", "localhost:22"} {
		_, err := New(op, allowlist(t, "other.test "+entry))
		refusal(t, err, "allow[1]", entry, true)
	}
	_, err := New(op, Request{Mode: Public, AllowPrivate: prefixes(t, "192.168.0.1 10.0.0.1")})
	refusal(t, err, "allow_private[1]", "deny list", true)
}

func TestEntryThatCouldDoNothingIsRefused(t *testing.T) {
	build(t, Operator{}, Request{Mode: Allowlist, Deny: rules(t, "224.0.0.1 127.0.0.53:53 0.0.0.0")})
	for _, c := range []struct {
		req         Request
		where, what string
	}{
		{Request{Mode: 9}, "mode", "unknown"},
		{Request{Allow: rules(t, "a.test")}, "mode", "use allowlist"},
		{Request{Mode: Public, Allow: []Rule{{}}}, "allow[0]", "empty"},
		{Request{Mode: Public, Deny: []Rule{{}}}, "deny[0]", "empty"},
		{allowlist(t, "224.0.0.1"), "allow[0]", "multicast"},
		{allowlist(t, "0.0.0.0"), "allow[0]", "reserved"},
		{allowlist(t, "127.0.0.53:53"), "allow[0]", "localhost:PORT"},
		{Request{Mode: Public, AllowPrivate: []netip.Prefix{{}}}, "allow_private[0]", "empty"},
		{Request{Mode: Public, AllowPrivate: []netip.Prefix{netip.MustParsePrefix("10.0.0.1/8")}}, "allow_private[0]", "host bits"},
		{Request{Mode: Public, AllowPrivate: prefixes(t, "0.0.0.0")}, "allow_private[0]", "cannot be granted"},
	} {
		_, err := New(Operator{}, c.req)
		refusal(t, err, c.where, c.what, false)
	}
	p := build(t, Operator{}, allowlist(t, "198.0.0.0/8 198.18.0.5"))
	refusal(t, p.CheckStandIns(netip.MustParsePrefix("198.18.0.0/15")), "allow[1]", "by name", false)
	if err := p.CheckStandIns(netip.MustParsePrefix("100.64.0.0/16")); err != nil {
		t.Error(err)
	}
}

func TestRequestSizeIsBounded(t *testing.T) {
	for _, c := range []struct {
		what    string
		most    int
		entries func(n int) []Rule
	}{
		{"rules are too many", MaxRules, func(n int) []Rule { return numbered(t, "h%d.test", n, 1) }},
		{"separate port ranges", MaxHostRanges, func(n int) []Rule {
			return append(numbered(t, "*.a.test:%d", n-1, 2), rule(t, "x.a.test:9999"))
		}},
		{"loopback ports", MaxLoopbackPorts, func(n int) []Rule { return numbered(t, "localhost:%d", n, 1) }},
		{"inside prefixes", maxSpanWork/MaxHostRanges - 1, func(n int) []Rule {
			return append(numbered(t, "[2001:db8::/32]:%d", MaxHostRanges-1, 2), numbered(t, "[2001:db8::%x]:1", n, 2)...)
		}},
		{"make more than", (MaxSpans - 200) / 400, func(n int) []Rule {
			// Each whole host swallows the prefix's 200 ranges, which resume after it.
			return append(numbered(t, "[2001:db8::/32]:%d", 200, 2), numbered(t, "2001:db8::%x", 2*n-1, 2)...)
		}},
	} {
		build(t, Operator{}, Request{Mode: Allowlist, Allow: c.entries(c.most)})
		_, err := New(Operator{}, Request{Mode: Allowlist, Allow: c.entries(c.most + 1)})
		if e, ok := errors.AsType[*Error](err); !ok || e.Field != FieldAllow || !strings.Contains(e.Message, c.what) {
			t.Errorf("%s: got %v", c.what, err)
		}
	}
}

func TestRulesListTheOperatorsFirstAndOnce(t *testing.T) {
	op := Operator{Floor: rules(t, "f.test"), Deny: rules(t, "d.test")}
	req := allowlist(t, "b.test F.test. a.test B.test.")
	req.Deny = rules(t, "a.test d.test")
	allow, deny := build(t, op, req).Rules()
	const want = "[{f.test floor} {b.test allow} {a.test allow}] [{d.test operator deny} {a.test deny}]"
	if got := fmt.Sprint(allow, deny); got != want {
		t.Errorf("got %s", got)
	}
}

func TestPolicySharesNoMemoryWithItsCaller(t *testing.T) {
	req := allowlist(t, "a.test 192.0.2.7")
	req.AllowPrivate = prefixes(t, "10.0.0.1")
	p := build(t, Operator{}, req)
	state := func() string { return fmt.Sprint(p.Snapshot(), p.AddressSpans(netip.Prefix{})) }
	before := state()
	clear(req.Allow)
	clear(req.AllowPrivate)
	clear(p.Snapshot().Allow)
	clear(p.AllowPrivate())
	clear(p.AddressSpans(netip.Prefix{}))
	if after := state(); after != before {
		t.Errorf("%s became %s", before, after)
	}
}

func TestSuggestOpensOnlyHostsThatWereSeen(t *testing.T) {
	for seen, want := range map[string]string{
		"":                                    "[]",
		"b.a.test C.a.test. b.a.test":         "[b.a.test c.a.test]",
		"a.test a.test:443 A.test:443":        "[a.test:443]",
		"a.test:81 a.test:80 a.test:82/udp":   "[a.test:80-81 a.test:82/udp]",
		"192.0.2.6:80 [::ffff:192.0.2.7]:80":  "[192.0.2.6:80 192.0.2.7:80]",
		"127.0.0.1:80 localhost:81 localhost": "[localhost:80-81]",
		"*.a.test 0x7f.1 x.localhost:80 224.0.0.1:53/udp 127.0.0.1:53/udp 192.0.2.7": "[]",
		"a:1 a:3 a:5 a:7 a:9 a:11 a:13 a:15 a:17":                                    "[a:1-17]",
	} {
		var targets []Target
		for s := range strings.FieldsSeq(seen) {
			targets = append(targets, target(t, s))
		}
		if got := fmt.Sprint(Suggest(targets)); got != want {
			t.Errorf("%s: got %s, want %s", seen, got, want)
		}
	}
}

func TestSuggestNeverWidensLoopback(t *testing.T) {
	var targets []Target
	var want []uint16
	for port := uint16(1); port < 140; port++ {
		if port < 100 || port%2 == 0 {
			targets, want = append(targets, Target{Name: "localhost", Protocol: TCP, Port: port}), append(want, port)
		}
	}
	written := strings.Trim(fmt.Sprint(Suggest(targets)), "[]")
	if got := build(t, Operator{}, allowlist(t, written)).LoopbackPorts(); !slices.Equal(got, want) {
		t.Errorf("%s opens %v", written, got)
	}
}
