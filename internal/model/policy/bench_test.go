package policy

import (
	"fmt"
	"net/netip"
	"testing"
)

// mixed returns n rules, a third each of names, wildcards and addresses, and a
// target that only that rule allows.
func mixed(t failer, n int) (Request, []Target) {
	req := Request{Mode: Allowlist}
	var targets []Target
	for i := range n {
		host := fmt.Sprintf("h%d.a.test", i)
		entry := host
		switch i % 3 {
		case 1:
			host, entry = "x."+host, "*."+host
		case 2:
			host = fmt.Sprintf("10.%d.%d.1", i/256, i%256)
			entry = host
		}
		req.Allow = append(req.Allow, rule(t, entry+":443"))
		targets = append(targets, target(t, host+":443"))
	}
	return req, targets
}

func TestTenThousandRulesEachMatchTheirOwnTarget(t *testing.T) {
	req, targets := mixed(t, 10000)
	p := build(t, Operator{Ceiling: Ceiling{Rules: Only(req.Allow...)}}, req)
	for i, to := range targets {
		if d := p.Decide(to); !d.Allowed || d.Rule != req.Allow[i] {
			t.Fatalf("%v: got %v", to, d)
		}
		if to.Port++; p.Decide(to).Allowed {
			t.Fatalf("%v is allowed", to)
		}
	}
	if got := len(p.AddressSpans(netip.Prefix{})); got != len(targets)/3 {
		t.Errorf("got %d spans", got)
	}
}

func BenchmarkPolicy(b *testing.B) {
	for _, n := range []int{10, 10000} {
		req, targets := mixed(b, n)
		p := build(b, Operator{}, req)
		b.Run(fmt.Sprintf("New/rules=%d", n), func(b *testing.B) {
			for b.Loop() {
				build(b, Operator{}, req)
			}
		})
		for i, kind := range []string{"name", "wildcard", "address"} {
			b.Run(fmt.Sprintf("Decide/%s/rules=%d", kind, n), func(b *testing.B) {
				b.ReportAllocs()
				for b.Loop() {
					if !p.Decide(targets[i]).Allowed {
						b.Fatal("refused")
					}
				}
			})
		}
	}
}
