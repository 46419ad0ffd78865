package policy

import (
	"errors"
	"net/netip"
	"testing"
)

func TestCeilingRefusesWhatExceedsItInAnySpelling(t *testing.T) {
	allow := func(entries string) Request { return allowlist(t, entries) }
	grant := func(entries string) Request { return Request{Mode: Allowlist, AllowPrivate: prefixes(t, entries)} }
	only := func(entries string) Limit[Rule] { return Only(rules(t, entries)...) }
	private := Ceiling{Private: Only(prefixes(t, "10.0.0.0/17 10.0.128.0/17")...)}
	loopback := Ceiling{LoopbackPorts: Only(PortRange{80, 89}, PortRange{90, 99})}
	public := Request{Mode: Public}

	for name, c := range map[string]struct {
		ceiling        Ceiling
		within, beyond Request
		where          string
	}{
		"empty rules":          {Ceiling{Rules: Only[Rule]()}, allow(""), allow("a.test"), "allow[0]"},
		"wildcard's own name":  {Ceiling{Rules: only("*.a.test")}, allow("*.x.a.test y.a.test:1"), allow("y.a.test a.test"), "allow[1]"},
		"protocol":             {Ceiling{Rules: only("a.test")}, allow("a.test/tcp"), allow("a.test:53/udp"), "allow[0]"},
		"ports add up":         {Ceiling{Rules: only("a.test:1-9 *.test:10-20")}, allow("a.test:5-20"), allow("a.test:5-21"), "allow[0]"},
		"prefixes add up":      {Ceiling{Rules: only("192.0.2.0/25 192.0.2.128/25:80")}, allow("192.0.2.0/24:80"), allow("192.0.2.0/24"), "allow[0]"},
		"empty modes":          {Ceiling{Modes: Only[Mode]()}, Request{}, allow(""), "mode"},
		"public past rules":    {Ceiling{Rules: only("a.test")}, allow("a.test"), public, "mode"},
		"public when listed":   {Ceiling{Rules: only("a.test"), Modes: Only(Public)}, public, allow("a.test"), "mode"},
		"public as a prefix":   {Ceiling{Modes: Only(Allowlist)}, allow("192.0.2.0/24 fc00::/7"), allow("0.0.0.0/1"), "allow[0]"},
		"grant":                {private, grant("10.0.0.0/16"), grant("10.0.0.0/15"), "allow_private[0]"},
		"wide grant":           {private, grant("10.0.0.1"), grant("0.0.0.0/0"), "allow_private[0]"},
		"private as a literal": {private, allow("10.0.0.0/16 0.0.0.0/0"), allow("10.1.0.1"), "allow[0]"},
		"metadata":             {private, allow("168.63.129.17"), allow("168.63.129.16"), "allow[0]"},
		"loopback":             {loopback, allow("localhost:85-95"), allow("[::1]:99-100"), "allow[0]"},
		"loopback as a grant":  {loopback, grant("0.0.0.0/0"), grant("127.0.0.2"), "allow_private[0]"},
		"loopback past rules":  {Ceiling{Rules: only("0.0.0.0/0 localhost:80")}, allow("localhost:80"), allow("127.0.0.1:22"), "allow[0]"},
		"union of rules": {
			Ceiling{Rules: only("a.test:1-9")}.Union(Ceiling{Rules: only("a.test:10-20 b.test")}),
			allow("a.test:5-15 b.test"), allow("c.test"), "allow[0]",
		},
		"union gains no mode": {
			Ceiling{Rules: only("0.0.0.0/0")}.Union(Ceiling{Modes: Only(Allowlist)}),
			allow("b.test 0.0.0.0/0"), public, "mode",
		},
		"union gains no loopback": {Ceiling{Rules: only("a.test")}.Union(loopback), allow("localhost:80"), allow("localhost:22"), "allow[0]"},
	} {
		t.Run(name, func(t *testing.T) {
			build(t, Operator{Ceiling: c.ceiling}, c.within)
			_, err := New(Operator{Ceiling: c.ceiling}, c.beyond)
			refusal(t, err, c.where, "operator", true)
			build(t, Operator{}, c.beyond)
			build(t, Operator{Ceiling: c.ceiling.Union(Ceiling{})}, c.beyond)
		})
	}
}

func TestFaultInTheOperatorsPolicyIsNotBlamedOnTheSpec(t *testing.T) {
	unmarked := Ceiling{Rules: Limit[Rule]{Items: rules(t, "a.test")}}
	for i, op := range []Operator{
		{Floor: rules(t, "224.0.0.1")},
		{Deny: []Rule{{}}},
		{Ceiling: unmarked},
		{Ceiling: Ceiling{}.Union(unmarked)},
		{Ceiling: Ceiling{Modes: Only[Mode](7)}},
		{Ceiling: Ceiling{Private: Only(netip.MustParsePrefix("10.0.0.1/8"))}},
		{Ceiling: Ceiling{LoopbackPorts: Only(PortRange{9, 1})}},
		{Ceiling: Ceiling{Brokers: Only("a.test")}},
	} {
		_, err := New(op, Request{})
		if _, blamed := errors.AsType[*Error](err); err == nil || blamed || op.Validate() == nil || op.CheckBroker("unix:/b") == nil {
			t.Errorf("operator %d: %v", i, err)
		}
	}
}

func TestBrokerIsNoWayPastTheOperator(t *testing.T) {
	listed := Ceiling{Brokers: Only("unix:/run/b.sock", "localhost:8080", "b.test:443")}
	byRules := Ceiling{Rules: Only(rules(t, "a.test")...)}
	for name, c := range map[string]struct {
		op             Operator
		within, beyond []string
	}{
		"listed": {
			Operator{Ceiling: listed},
			[]string{"unix:/run//./b.sock", "127.0.0.1:8080", "[::1]:8080", "B.Test.:443"},
			[]string{"unix:/run/c.sock", "unix:/run/link/../b.sock", "unix:run/b.sock", "localhost:8081", "c.test:443"},
		},
		"empty":      {Operator{Ceiling: Ceiling{Brokers: Only[string]()}}, nil, []string{"unix:/run/b.sock"}},
		"denied":     {Operator{Deny: rules(t, "b.test 127.0.0.0/8"), Ceiling: listed}, []string{"unix:/run/b.sock"}, []string{"b.test:443", "[::1]:8080"}},
		"rules":      {Operator{Ceiling: byRules}, []string{"unix:/x", "a.test:1"}, []string{"b.test:1", "localhost:22"}},
		"no network": {Operator{Ceiling: Ceiling{Modes: Only(None)}}, []string{"unix:/x"}, []string{"a.test:1"}},
		"private":    {Operator{Ceiling: Ceiling{Private: Only[netip.Prefix]()}}, []string{"192.0.2.7:1"}, []string{"10.0.0.1:1", "[64:ff9b::a00:1]:1", "a.test:1"}},
		"loopback": {
			Operator{Ceiling: Ceiling{LoopbackPorts: Only(PortRange{80, 80})}},
			[]string{"localhost:80", "127.0.0.2:80"},
			[]string{"localhost:22", "127.0.0.2:22", "a.test:22"},
		},
		"union": {Operator{Ceiling: listed.Union(byRules)}, []string{"b.test:443", "a.test:1", "unix:/x"}, []string{"c.test:1"}},
	} {
		t.Run(name, func(t *testing.T) {
			for _, address := range c.within {
				if err := c.op.CheckBroker(address); err != nil {
					t.Error(err)
				}
			}
			for _, address := range c.beyond {
				refusal(t, c.op.CheckBroker(address), "broker", address, true)
				if err := (Operator{}).CheckBroker(address); err != nil {
					t.Error(err)
				}
			}
		})
	}
	for _, address := range []string{"", "unix:", "a.test", "*.a.test:1", "a.test:1-2", "a.test:1/udp", "http://a.test:1", "192.0.2.0/24:1", "0.0.0.0:22", "[::]:22"} {
		refusal(t, Operator{}.CheckBroker(address), "broker", quote(address), false)
	}
}

func TestBrokersAddressIsHeldToTheOperatorsDenyListAlone(t *testing.T) {
	p := build(t, Operator{Deny: rules(t, "10.0.0.1")}, Request{Deny: rules(t, "10.0.0.2")})
	for addr, want := range map[string]bool{"10.0.0.1": false, "64:ff9b::a00:1": false, "10.0.0.2": true, "127.0.0.1": true} {
		if v := p.GuardBroker(target(t, "b.test:80"), netip.MustParseAddr(addr)); v.Allowed != want {
			t.Errorf("%s: %v", addr, v.Err())
		}
	}
}
