package nft_test

import (
	"fmt"
	"net/netip"
	"slices"
	"testing"

	"pgregory.net/rapid"

	"github.com/cordon/cordon/internal/model/policy"
	"github.com/cordon/cordon/internal/nft"
	"github.com/cordon/cordon/test/testenv"
)

// Rules and targets come from a small universe, so that they often meet.

func names() []string { return []string{"a.test", "x.a.test", "y.x.a.test", "b.test"} }

func drawPort(t *rapid.T) uint16 {
	return rapid.SampledFrom([]uint16{1, 79, 80, 81, 255, 256, 443, 65535}).Draw(t, "port")
}

func drawAddr(t *rapid.T) netip.Addr {
	format := rapid.SampledFrom([]string{"192.0.2.%d", "2001:db8::%x"}).Draw(t, "family")
	return netip.MustParseAddr(fmt.Sprintf(format, rapid.IntRange(0, 15).Draw(t, "host")))
}

func drawRule(t *rapid.T) policy.Rule {
	entry := rapid.SampledFrom(append(names(), "*.a.test", "*.x.a.test")).Draw(t, "name")
	if rapid.IntRange(0, 2).Draw(t, "kind") > 0 {
		addr := drawAddr(t)
		entry = netip.PrefixFrom(addr, addr.BitLen()-rapid.IntRange(0, 4).Draw(t, "width")).Masked().String()
		if addr.Is6() {
			entry = "[" + entry + "]"
		}
	}
	if rapid.Bool().Draw(t, "ports") {
		p, q := drawPort(t), drawPort(t)
		entry += fmt.Sprintf(":%d-%d", min(p, q), max(p, q))
	}
	if rapid.Bool().Draw(t, "udp") {
		entry += "/udp"
	}
	rule, _, err := policy.Parse(entry)
	ok(t, err)
	return rule
}

func drawPolicy(t *rapid.T) *policy.Policy {
	rules := func(label string, least, most int) []policy.Rule {
		return rapid.SliceOfN(rapid.Custom(drawRule), least, most).Draw(t, label)
	}
	p, err := policy.New(policy.Operator{}, policy.Request{
		Mode:  rapid.SampledFrom([]policy.Mode{policy.Allowlist, policy.Allowlist, policy.Public}).Draw(t, "mode"),
		Allow: rules("allow", 2, 12),
		Deny:  rules("deny", 0, 4),
	})
	ok(t, err)
	return p
}

// spansOf is what the supervisor installs once every name has been looked up.
func spansOf(p *policy.Policy) []policy.Span {
	spans := p.AddressSpans(policy.DefaultStandIns())
	for i, name := range names() {
		addr := netip.MustParseAddrPort(standIn(i, 1)).Addr()
		for _, pp := range p.NamePorts(name) {
			spans = append(spans, policy.Span{First: addr, Last: addr, Protocol: pp.Protocol, Ports: pp.Ports})
		}
	}
	return spans
}

func without(spans, others []policy.Span) []policy.Span {
	return slices.DeleteFunc(slices.Clone(spans), func(s policy.Span) bool { return slices.Contains(others, s) })
}

func TestThePolicyAndTheKernelAgree(t *testing.T) {
	testenv.RequireRoot(t)
	rapid.Check(t, func(t *rapid.T) {
		first, second := drawPolicy(t), drawPolicy(t)
		before, after := spansOf(first), spansOf(second)
		b := buildFixture(t, nft.Config{}, before)
		wantAgreement(t, b, first)
		ok(t, b.Update(without(before, after), nft.Permanent(without(after, before)...)))
		wantAgreement(t, b, second)

		var stored []policy.Span
		for _, e := range get(b.Elements())(t) {
			stored = append(stored, e.Span)
		}
		if len(stored) != len(after) || len(without(after, stored)) != 0 {
			t.Fatalf("the kernel has %v, want %v", stored, after)
		}
	})
}

func wantAgreement(t *rapid.T, b *fixture, p *policy.Policy) {
	for range 20 {
		target := policy.Target{
			Protocol: rapid.SampledFrom([]policy.Protocol{policy.TCP, policy.UDP}).Draw(t, "protocol"),
			Port:     drawPort(t),
		}
		var address string
		if i := rapid.IntRange(0, 2*len(names())).Draw(t, "target"); i < len(names()) {
			target.Name, address = names()[i], standIn(i, target.Port)
		} else {
			target.Addr = drawAddr(t)
			address = netip.AddrPortFrom(target.Addr, target.Port).String()
		}
		if kernel, decision := b.reaches(target.Protocol.String(), address), p.Decide(target); kernel != decision.Allowed {
			t.Fatalf("%s: the kernel says %t, the policy %+v", target, kernel, decision)
		}
	}
}
