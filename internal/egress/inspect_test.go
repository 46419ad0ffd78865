package egress

import (
	"net/netip"
	"slices"
	"strings"
	"testing"

	"github.com/google/nftables"
	"github.com/google/nftables/expr"
	"github.com/vishvananda/netlink"

	"github.com/cordon/cordon/internal/model/policy"
	"github.com/cordon/cordon/internal/netns"
	"github.com/cordon/cordon/internal/nft"
	"github.com/cordon/cordon/test/world"
)

func TestInspectReadsTheKernel(t *testing.T) {
	b := newFixture(t, allowing("a.test:80", "b.test", world.ServerC+":7/udp"))
	b.lookUp("a.test")
	r := must(b.Inspect())(t)
	if !slices.Equal(r.Firewall.Allowed, []string{world.ServerC + " udp 7", "a.test tcp 80"}) ||
		!slices.Contains(r.Firewall.Chains, "forward: policy drop, 0 rules") ||
		!slices.Equal(r.Interfaces, []string{"lo", "eth0"}) || r.Mismatches != nil {
		t.Errorf("got %+v with %+v", r, r.Firewall)
	}
}

func TestInspectNoticesEveryKindOfTampering(t *testing.T) {
	table := &nftables.Table{Family: nftables.TableFamilyINet, Name: "cordon"}
	input := &nftables.Chain{Table: table, Name: "input"}
	accept := []expr.Any{&expr.Verdict{Kind: expr.VerdictAccept}}
	edit := func(fn func(*nftables.Conn, *nftables.Rule)) func(*fixture) error {
		return func(b *fixture) error {
			return b.outer.Do(func() error {
				c := &nftables.Conn{}
				found, err := c.GetRules(table, input)
				if err != nil {
					return err
				}
				fn(c, found[0])
				return c.Flush()
			})
		}
	}
	addLink := func(ns *netns.Namespace) error {
		attrs := netlink.NewLinkAttrs()
		attrs.Name = "extra"
		return ns.Do(func() error { return netlink.LinkAdd(&netlink.Veth{LinkAttrs: attrs, PeerName: "peer"}) })
	}
	span := func(addr string) policy.Span {
		a := netip.MustParseAddr(addr)
		return policy.Span{First: a, Last: a, Protocol: policy.TCP, Ports: policy.PortRange{First: 80, Last: 80}}
	}
	for want, tamper := range map[string]func(*fixture) error{
		`has the policy "accept"`: edit(func(c *nftables.Conn, _ *nftables.Rule) {
			c.AddChain(&nftables.Chain{Table: table, Name: "forward", Policy: new(nftables.ChainPolicyAccept)})
		}),
		`"input" in table "cordon" was added`: edit(func(c *nftables.Conn, _ *nftables.Rule) {
			c.AddRule(&nftables.Rule{Table: table, Chain: input, Exprs: accept})
		}),
		`"input" in table "cordon" was altered`: edit(func(c *nftables.Conn, r *nftables.Rule) {
			c.ReplaceRule(&nftables.Rule{Table: table, Chain: input, Handle: r.Handle, Exprs: accept})
		}),
		`"input" in table "cordon" is missing`:  edit(func(c *nftables.Conn, _ *nftables.Rule) { c.FlushChain(input) }),
		`table "cordon" of family 1 is missing`: edit(func(c *nftables.Conn, _ *nftables.Rule) { c.FlushRuleset() }),
		`table "foreign" of family 2 was added`: edit(func(c *nftables.Conn, _ *nftables.Rule) {
			c.AddTable(&nftables.Table{Family: nftables.TableFamilyIPv4, Name: "foreign"})
		}),
		"allows 192.0.2.10 tcp 80, which no rule does": func(b *fixture) error { return b.table.Add(nft.Permanent(span(world.ServerA))...) },
		"no longer allows 192.0.2.11 tcp 80":           func(b *fixture) error { return b.table.Update([]policy.Span{span(world.ServerC)}, nil) },
		"the sandbox has an extra interface":           func(b *fixture) error { return addLink(b.ns) },
		"the outer namespace has an extra interface":   func(b *fixture) error { return addLink(b.outer) },
	} {
		b := newFixture(t, allowing(world.ServerC+":80"))
		b.expectIntact()
		check(t, tamper(b))
		if got := must(b.Inspect())(t).Mismatches; !strings.Contains(strings.Join(got, "\n"), want) {
			t.Errorf("got %q, want %q", got, want)
		}
	}
}

func TestAChangeDoesNotMakeTamperingExpected(t *testing.T) {
	b := newFixture(t, allowing(world.ServerC+":80"))
	check(t, b.outer.Do(func() error {
		c := &nftables.Conn{}
		c.AddTable(&nftables.Table{Family: nftables.TableFamilyINet, Name: "foreign"})
		return c.Flush()
	}))
	b.update(Change{Allow: rules(world.ServerC, world.ServerV6)})
	if got := must(b.Inspect())(t).Mismatches; len(got) != 1 || !strings.Contains(got[0], "foreign") {
		t.Errorf("got %q", got)
	}
}
