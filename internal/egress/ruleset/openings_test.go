package ruleset

import (
	"fmt"
	"net/netip"
	"slices"
	"testing"
	"time"

	"pgregory.net/rapid"

	"github.com/cordon/cordon/internal/model/policy"
)

func TestTheFirewallAllowsAtEachTimeWhatThePolicyThenWould(t *testing.T) {
	hosts := []string{"0.0.0.0/0", "10.0.0.0/8", "10.0.0.1", "192.0.2.0/30", "192.0.2.1", "192.0.2.2/31", "a.test", "*.test", "*.a.test", "x.a.test"}
	rule := rapid.Custom(func(t *rapid.T) policy.Rule {
		ports := rapid.SampledFrom([]string{"", ":2", ":1-3", ":3-5", ":2/udp"})
		return rules(rapid.SampledFrom(hosts).Draw(t, "host") + ports.Draw(t, "ports"))[0]
	})
	start, standIn := time.Now(), netip.MustParseAddr("198.18.0.4")
	hour := func(n int) time.Time { return start.Add(time.Duration(n) * time.Hour) }

	rapid.Check(t, func(t *rapid.T) {
		s := &Set{mode: rapid.SampledFrom([]policy.Mode{policy.Allowlist, policy.Public}).Draw(t, "mode"), deny: rapid.SliceOfN(rule, 0, 2).Draw(t, "deny")}
		s.setOperator(policy.Operator{Floor: rapid.SliceOfN(rule, 0, 1).Draw(t, "floor")})
		for _, ends := range []time.Time{{}, hour(1), hour(2), hour(3)} {
			s.grant(rapid.SliceOfN(rule, 0, 3).Draw(t, "allow"), ends)
		}
		if err := s.compile(); err != nil {
			t.Fatal(err)
		}
		for now := range 4 {
			then := s.clone()
			then.allow = slices.DeleteFunc(then.allow, func(g grant) bool { return !g.expires.IsZero() && !g.expires.After(hour(now)) })
			if err := then.compile(); err != nil {
				t.Fatal(err)
			}
			for _, host := range []string{"10.0.0.1", "10.0.0.2", "192.0.2.0", "192.0.2.1", "192.0.2.3", "192.0.2.4", "a.test", "x.a.test", "b.test"} {
				target, at, openings := policy.Target{Name: host}, standIn, s.NameOpenings(host, standIn)
				if addr, err := netip.ParseAddr(host); err == nil {
					target, at, openings = policy.Target{Addr: addr}, addr, s.AddressOpenings(policy.DefaultStandIns())
				}
				for i := range uint16(12) {
					target.Port, target.Protocol = 1+i/2, []policy.Protocol{policy.TCP, policy.UDP}[i%2]
					point, open := policy.Span{First: at, Last: at, Protocol: target.Protocol, Ports: policy.PortRange{First: target.Port, Last: target.Port}}, 0
					for _, o := range openings {
						if _, ok := intersect(o.Span, point); ok && (o.Expires.IsZero() || o.Expires.After(hour(now))) {
							open++
						}
					}
					if allowed := then.policy.Decide(target).Allowed; open > 1 || allowed != (open == 1) {
						t.Fatalf("after %d hours %s is allowed: %t, and in %d of %v", now, target, allowed, open, openings)
					}
				}
			}
		}
	})
}

func TestGrantsThatCrossEachOtherCannotOverfillTheFirewall(t *testing.T) {
	s := &Set{mode: policy.Allowlist}
	s.setOperator(policy.Operator{})
	s.grant(rules("198.51.0.0/16"), time.Now().Add(time.Minute))
	for i := range 400 {
		s.grant(rules(fmt.Sprintf("198.51.%d.%d", i/100, 2*(i%100))), time.Now().Add(time.Hour))
		s.grant(rules(fmt.Sprint("198.51.0.0/16:", 2*i+2)), time.Now().Add(time.Duration(i+2)*time.Minute))
	}
	if err := s.compile(); err != nil {
		t.Fatal(err)
	}
	if n := len(s.AddressOpenings(policy.DefaultStandIns())); n == 0 || n > maxPieces+1 {
		t.Errorf("there are %d openings", n)
	}
}

func rules(entries ...string) (parsed []policy.Rule) {
	for _, entry := range entries {
		r, _, err := policy.Parse(entry)
		if err != nil {
			panic(err)
		}
		parsed = append(parsed, r)
	}
	return parsed
}
