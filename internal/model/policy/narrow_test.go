package policy

import (
	"net/netip"
	"testing"

	"pgregory.net/rapid"
)

func narrowed(c Ceiling, req Request) Request {
	g := c.Grantor()
	out := Request{Mode: g.NarrowMode(req.Mode), Deny: req.Deny}
	if out.Mode == None {
		return out
	}
	if out.Mode != req.Mode {
		out.Allow = g.NarrowPublic()
	}
	for _, r := range req.Allow {
		out.Allow = append(out.Allow, g.NarrowRule(r)...)
	}
	for _, p := range req.AllowPrivate {
		out.AllowPrivate = append(out.AllowPrivate, g.NarrowPrivate(p)...)
	}
	return out
}

func TestNarrowingFitsTheCeilingOpensNothingAndKeepsPermittedNames(t *testing.T) {
	all := probes(t)
	env := GuardEnv{HostAddrs: []netip.Addr{netip.MustParseAddr("192.0.2.2")}}
	rapid.Check(t, func(t *rapid.T) {
		var c Ceiling
		if rapid.Bool().Draw(t, "bounded rules") {
			c.Rules = Only(drawRules(t, "ceiling", 8)...)
		}
		if rapid.Bool().Draw(t, "bounded private") {
			c.Private = Only(drawGrants(t)...)
		}
		_, req, _ := drawPolicy(t)
		less := narrowed(c, req)
		before, after := build(t, Operator{}, req), build(t, Operator{Ceiling: c}, less)
		for _, to := range all {
			if to.Name != "" && to.Port != 0 && before.Decide(to).Allowed && !after.Decide(to).Allowed {
				if _, permitted := c.Grantor().Rule(to); permitted {
					t.Fatalf("%v was closed, though both permit it", to)
				}
			}
			for _, via := range []Target{to, {Name: "a.test", Protocol: to.Protocol, Port: to.Port}} {
				reaches := func(p *Policy) bool {
					return p.Decide(via).Allowed && (!to.Addr.IsValid() || p.Guard(via, to.Addr, env).Allowed)
				}
				if reaches(after) && !reaches(before) {
					t.Fatalf("%v was opened to %v by %+v", via, to.Addr, less)
				}
			}
		}
	})
}
