package policy

import (
	"net/netip"
	"testing"
)

func TestAGrantorOffersExactlyWhatALaunchWouldAccept(t *testing.T) {
	only := func(entries string) Limit[Rule] { return Only(rules(t, entries)...) }
	for name, c := range map[string]Ceiling{
		"none":       {},
		"no network": {Modes: Only(None)},
		"rules":      {Rules: only("a.test:80 localhost:80 10.0.0.0/8")},
		"private":    {Private: Only(prefixes(t, "10.0.0.0/24")...), LoopbackPorts: Only(PortRange{80, 80})},
		"union":      Ceiling{Rules: only("0.0.0.0/0")}.Union(Ceiling{Modes: Only(Allowlist)}),
	} {
		g := c.Grantor()
		for _, r := range rules(t, "a.test a.test:80 b.test:80 localhost:80 localhost:81 10.0.0.1 10.1.0.1 0.0.0.0/0 ::/0") {
			if _, err := New(Operator{Ceiling: c}, Request{Mode: Allowlist, Allow: []Rule{r}}); g.Permits(r) != (err == nil) {
				t.Errorf("%s: %s is offered: %t, and a launch gives %v", name, r, g.Permits(r), err)
			}
		}
		for _, p := range prefixes(t, "10.0.0.1 10.1.0.1 127.0.0.1") {
			_, err := New(Operator{Ceiling: c}, Request{Mode: Allowlist, AllowPrivate: []netip.Prefix{p}})
			if c.permitsMode(Allowlist) && g.PermitsPrivate(p.Addr()) != (err == nil) {
				t.Errorf("%s: %s is offered: %t, and a launch gives %v", name, p, g.PermitsPrivate(p.Addr()), err)
			}
		}
	}
}

func TestAGrantorNarrowsALookupToThePermittedPorts(t *testing.T) {
	g := Ceiling{Rules: Only(rules(t, "a.test b.test:443 c.test/udp")...)}.Grantor()
	for name, want := range map[string]string{"a.test": "a.test", "b.test": "b.test:443", "c.test": "", "d.test": ""} {
		if r, ok := g.Rule(Target{Name: name}); r.String() != want || ok != (want != "") {
			t.Errorf("%s: got %q, %t; want %q", name, r, ok, want)
		}
	}
}
