package policy

import (
	"encoding/json"
	"errors"
	"net/netip"
	"slices"
	"strings"
	"testing"

	"pgregory.net/rapid"
)

// Rules are drawn from a world so small that its probes tell apart any two
// rules, or unions of rules, that differ at all.
const (
	worldNames = "a.test b.a.test c.b.a.test ba.test *.test *.a.test *.b.a.test"
	worldAddrs = "0.0.0.0/0 192.0.2.0/30 192.0.2.0/31 192.0.2.2/31 192.0.2.2 192.0.2.3 10.0.0.0/7 10.0.0.0/8 10.0.0.1 " +
		"169.254.0.0/16 169.254.169.254 198.0.0.0/8 ::/0 2001:db8::/127 2001:db8::1 fd00::/8"
	worldPorts  = "- /tcp /udp :1 :2 :1-2 :2-3 :3-65535 :65535 :2/udp :1-3/udp"
	worldGrants = "0.0.0.0/0 10.0.0.0/8 10.0.0.1 169.254.0.0/16 169.254.169.254 fd00::/8 127.0.0.1"

	probeHosts = "test a.test b.a.test c.b.a.test ba.test z.test z.a.test z.b.a.test other localhost " +
		"0.0.0.0 1.0.0.0 9.255.255.255 10.0.0.0 10.0.0.1 10.0.0.2 10.255.255.255 11.0.0.0 127.0.0.2 169.254.169.253 169.254.169.254 " +
		"192.0.1.255 192.0.2.0 192.0.2.1 192.0.2.2 192.0.2.3 192.0.2.4 198.17.255.255 198.18.0.0 198.19.255.255 198.20.0.0 " +
		"223.255.255.255 224.0.0.0 255.255.255.255 :: 2001:db8:: 2001:db8::1 2001:db8::2 fd00::1 ff02::1"
)

func probes(t failer) []Target {
	var out []Target
	for host := range strings.FieldsSeq(probeHosts) {
		to := target(t, host)
		for _, to.Protocol = range []Protocol{TCP, UDP} {
			for _, to.Port = range []uint16{0, 1, 2, 3, 4, 65535} {
				out = append(out, to)
			}
		}
	}
	return out
}

func oneOf(words string) *rapid.Generator[string] { return rapid.SampledFrom(strings.Fields(words)) }

func anyRule() *rapid.Generator[Rule] {
	return rapid.Custom(func(t *rapid.T) Rule {
		host := oneOf(worldNames+" localhost "+worldAddrs).Draw(t, "host")
		if host == localhost {
			return rule(t, host+oneOf(":1 :2 :1-2 :2-3").Draw(t, "ports"))
		}
		if strings.Contains(host, ":") {
			host = "[" + host + "]"
		}
		return rule(t, host+strings.TrimPrefix(oneOf(worldPorts).Draw(t, "ports"), "-"))
	})
}

func drawRules(t *rapid.T, label string, most int) []Rule {
	return rapid.SliceOfN(anyRule(), 0, most).Draw(t, label)
}

func drawGrants(t *rapid.T) []netip.Prefix {
	return prefixes(t, strings.Join(rapid.SliceOfN(oneOf(worldGrants), 0, 2).Draw(t, "grants"), " "))
}

// drawPolicy drops whichever entries New refuses, so that no draw is wasted.
func drawPolicy(t *rapid.T) (Operator, Request, *Policy) {
	op := Operator{Floor: drawRules(t, "floor", 3), Deny: drawRules(t, "operator deny", 3)}
	req := Request{
		Mode:  rapid.SampledFrom([]Mode{Allowlist, Public}).Draw(t, "mode"),
		Allow: drawRules(t, "allow", 10), Deny: drawRules(t, "deny", 5), AllowPrivate: drawGrants(t),
	}
	for {
		p, err := New(op, req)
		e, refused := errors.AsType[*Error](err)
		switch {
		case err == nil:
			return op, req, p
		case !refused || !e.Forbidden:
			t.Fatalf("New: %v", err)
		case e.Field == FieldAllow:
			req.Allow = slices.Delete(req.Allow, e.Index, e.Index+1)
		case e.Field == FieldDeny:
			req.Deny = slices.Delete(req.Deny, e.Index, e.Index+1)
		default:
			req.AllowPrivate = slices.Delete(req.AllowPrivate, e.Index, e.Index+1)
		}
	}
}

// naiveMatch is the rule table, read from the rule's text and exported parts.
func naiveMatch(r Rule, s sense, to Target) bool {
	anyProtocol := s == denying && r.String() == r.Host()
	if !r.Ports().Contains(to.Port) || r.Protocol() != to.Protocol && !anyProtocol {
		return false
	}
	if suffix, wild := strings.CutPrefix(r.Host(), "*"); wild {
		return strings.HasSuffix(to.Name, suffix)
	}
	if r.Kind() != KindAddress {
		return r.Host() == to.Name
	}
	return r.Prefix().Contains(to.Addr) || s == denying && to.Name == localhost && r.Prefix().Contains(localhost4())
}

func naiveAny(list []Rule, s sense, to Target) bool {
	return slices.ContainsFunc(list, func(r Rule) bool { return naiveMatch(r, s, to) })
}

func naiveDecide(op Operator, req Request, to Target) Source {
	open, meant := to.Name != localhost, func(Rule) bool { return true }
	if to.Addr.IsValid() {
		b := blockOf(netip.PrefixFrom(to.Addr, to.Addr.BitLen()))
		possible := b.access != noGrant && !to.Addr.IsLoopback()
		open = possible && (b.class == ClassPublic || slices.ContainsFunc(req.AllowPrivate, func(g netip.Prefix) bool {
			return g.Contains(to.Addr) && (b.access == anyGrant || g.Bits() >= b.prefix.Bits())
		}))
		meant = func(r Rule) bool { return open || possible && r.Prefix().Bits() >= b.prefix.Bits() }
	}
	allows := func(r Rule) bool { return naiveMatch(r, allowing, to) && meant(r) }
	switch {
	case naiveAny(op.Deny, denying, to):
		return SourceOperatorDeny
	case slices.ContainsFunc(op.Floor, allows):
		return SourceFloor
	case naiveAny(req.Deny, denying, to):
		return SourceDeny
	case slices.ContainsFunc(req.Allow, allows):
		return SourceAllow
	case req.Mode == Public && open && to.Protocol == TCP && to.Port != 0:
		return SourcePublic
	}
	return SourceNoMatch
}

// shipped returns the policy as the gateway would receive it.
func shipped(t failer, p *Policy) *Policy {
	t.Helper()
	data, err := json.Marshal(p.Snapshot())
	var s Snapshot
	if err == nil {
		err = json.Unmarshal(data, &s)
	}
	if err == nil {
		p, err = Restore(s)
	}
	if err != nil {
		t.Fatalf("shipping %s: %v", data, err)
	}
	return p
}

func TestSupervisorAndGatewayAgreeWithTheNaiveReference(t *testing.T) {
	all := probes(t)
	rapid.Check(t, func(t *rapid.T) {
		op, req, p := drawPolicy(t)
		gateway := shipped(t, p)
		for _, to := range all {
			got, want := p.Decide(to), naiveDecide(op, req, to)
			allowed := want == SourceFloor || want == SourceAllow || want == SourcePublic
			if got.Source != want || got.Allowed != allowed || gateway.Decide(to) != got {
				t.Fatalf("%v: got %v, the gateway %v; want %v", to, got, gateway.Decide(to), want)
			}
			if want != SourcePublic && want != SourceNoMatch && !naiveMatch(got.Rule, sense(!allowed), to) {
				t.Fatalf("%v: decided by %q, which does not match", to, got.Rule)
			}
		}
	})
}

func TestKernelSetsHoldExactlyWhatDecideAllows(t *testing.T) {
	all := probes(t)
	rapid.Check(t, func(t *rapid.T) {
		_, _, p := drawPolicy(t)
		standIns := netip.MustParsePrefix(oneOf("198.18.0.0/15 192.0.2.2/32 10.0.0.0/31").Draw(t, "stand-ins"))
		spans := p.AddressSpans(standIns)
		for _, to := range all {
			hits := 0
			hit := func(proto Protocol, ports PortRange) {
				if proto == to.Protocol && ports.Contains(to.Port) {
					hits++
				}
			}
			for _, s := range spans {
				if to.Addr.IsValid() && !to.Addr.Less(s.First) && !s.Last.Less(to.Addr) {
					hit(s.Protocol, s.Ports)
				}
			}
			ports := p.NamePorts(to.Name)
			for _, pp := range ports {
				hit(pp.Protocol, pp.Ports)
			}
			if to.Name == localhost {
				for _, port := range p.LoopbackPorts() {
					hit(TCP, PortRange{port, port})
				}
			}
			if want := p.Decide(to).Allowed && !standIns.Contains(to.Addr); hits > 1 || want != (hits == 1) {
				t.Fatalf("%v: in %d elements; allowed: %t", to, hits, want)
			}
			if d := p.DecideName(to.Name); d.Allowed != (len(ports) > 0) {
				t.Fatalf("%s: the lookup gets %v, but its ports are %v", to.Name, d, ports)
			}
		}
	})
}

func TestSpansAreDisjointAndAvoidWhatIsNeverRelayed(t *testing.T) {
	never := prefixes(t, "198.18.0.0/15 127.0.0.0/8 224.0.0.0/4 0.0.0.0 :: ::1 ff00::/8")
	rapid.Check(t, func(t *rapid.T) {
		_, _, p := drawPolicy(t)
		spans := p.AddressSpans(never[0])
		for i, a := range spans {
			if a.Last.Less(a.First) || a.First.Is4() != a.Last.Is4() || a.Ports.First == 0 || a.Ports.Last < a.Ports.First {
				t.Fatalf("%v is malformed", a)
			}
			meets := func(first, last netip.Addr) bool { return !a.Last.Less(first) && !last.Less(a.First) }
			for _, b := range spans[:i] {
				if meets(b.First, b.Last) && a.Protocol == b.Protocol && a.Ports.First <= b.Ports.Last && b.Ports.First <= a.Ports.Last {
					t.Fatalf("%v overlaps %v", a, b)
				}
			}
			for _, n := range never {
				if meets(n.Addr(), lastAddr(n)) {
					t.Fatalf("%v reaches into %v", a, n)
				}
			}
		}
	})
}

func TestSubsumptionIsExact(t *testing.T) {
	all := probes(t)
	rapid.Check(t, func(t *rapid.T) {
		list, r := drawRules(t, "list", 30), anyRule().Draw(t, "rule")
		covered := func(by []Rule, s sense) bool {
			return !slices.ContainsFunc(all, func(to Target) bool { return naiveMatch(r, allowing, to) && !naiveAny(by, s, to) })
		}
		for _, one := range list {
			if got := one.Covers(r); got != covered([]Rule{one}, allowing) {
				t.Fatalf("%q covers %q: got %t", one, r, got)
			}
		}
		_, err := New(Operator{Ceiling: Ceiling{Rules: Only(list...)}}, Request{Mode: Allowlist, Allow: []Rule{r}})
		if (err == nil) != covered(list, allowing) {
			t.Fatalf("%q under the ceiling %v: got %v", r, list, err)
		}
		_, err = New(Operator{Deny: list}, Request{Mode: Allowlist, Allow: []Rule{r}})
		if (err != nil) != covered(list, denying) {
			t.Fatalf("%q against the deny list %v: got %v", r, list, err)
		}
	})
}

func TestDenyIsRefusedExactlyWhenItMeetsTheFloor(t *testing.T) {
	all := probes(t)
	rapid.Check(t, func(t *rapid.T) {
		floor, deny := drawRules(t, "floor", 4), drawRules(t, "deny", 4)
		meet := slices.ContainsFunc(all, func(to Target) bool { return naiveAny(floor, allowing, to) && naiveAny(deny, denying, to) })
		if _, err := New(Operator{Floor: floor}, Request{Mode: Allowlist, Deny: deny}); (err != nil) != meet {
			t.Fatalf("floor %v, deny %v: got %v", floor, deny, err)
		}
	})
}

func TestNoAcceptedRequestReachesPastThePrivateAndLoopbackCeiling(t *testing.T) {
	all := probes(t)
	host := netip.MustParseAddr("192.0.2.2")
	env := GuardEnv{HostAddrs: []netip.Addr{host}}
	rapid.Check(t, func(t *rapid.T) {
		op := Operator{Ceiling: Ceiling{Private: Only(drawGrants(t)...), LoopbackPorts: Only(PortRange{2, 2})}}
		req := Request{Mode: Public}
		for _, r := range drawRules(t, "allow", 10) {
			if _, err := New(op, Request{Mode: Public, Allow: []Rule{r}}); err == nil {
				req.Allow = append(req.Allow, r)
			}
		}
		for _, g := range drawGrants(t) {
			if _, err := New(op, Request{Mode: Public, AllowPrivate: []netip.Prefix{g}}); err == nil {
				req.AllowPrivate = append(req.AllowPrivate, g)
			}
		}
		p := build(t, op, req)
		for _, to := range all {
			addr := to.Addr
			if to.Name == localhost {
				addr = localhost4()
			}
			within := slices.ContainsFunc(op.Ceiling.Private.Items, func(c netip.Prefix) bool { return c.Contains(addr) })
			if addr.IsLoopback() {
				within = to.Port == 2
			}
			if within || !addr.IsPrivate() && !addr.IsLoopback() && !addr.IsLinkLocalUnicast() && addr != host {
				continue
			}
			for _, via := range []Target{to, {Name: "a.test", Protocol: to.Protocol, Port: to.Port}} {
				if p.Decide(via).Allowed && p.Guard(via, addr, env).Allowed {
					t.Fatalf("%v reached %v", via, addr)
				}
			}
		}
	})
}

func TestSuggestionAllowsWhatWasSeenAndNothingElse(t *testing.T) {
	all := probes(t)
	reachable := slices.DeleteFunc(slices.Clone(all), func(to Target) bool { return to.Port == 0 || len(Suggest([]Target{to})) == 0 })
	rapid.Check(t, func(t *rapid.T) {
		seen := rapid.SliceOfN(rapid.SampledFrom(reachable), 1, 40).Draw(t, "seen")
		suggested := Suggest(seen)
		for _, r := range suggested {
			if rule(t, r.String()) != r {
				t.Fatalf("%q does not survive a spec file", r)
			}
		}
		p := build(t, Operator{}, Request{Mode: Allowlist, Allow: suggested})
		for _, to := range all {
			if got := p.Decide(to).Allowed; got != slices.Contains(seen, to) {
				t.Fatalf("%v under %v: allowed is %t", to, suggested, got)
			}
		}
	})
}
