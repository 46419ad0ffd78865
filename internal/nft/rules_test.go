package nft

import (
	"net/netip"
	"reflect"
	"testing"
	"time"

	"github.com/google/nftables"
	"github.com/google/nftables/expr"
)

func TestNoRuleAdmitsAPacketUncheckedUndivertedOrUncounted(t *testing.T) {
	config := Config{Port: 1, Hold: time.Minute, StandIns: netip.MustParsePrefix("198.18.0.0/15"), LogSYNs: true, LogRefusedSYNs: true}
	for _, v := range []ipVersion{ipv4(), ipv6()} {
		f := newFamily(&nftables.Table{}, v, config)
		admitting := 0
		for i, r := range append(f.rules(config), commonRules(config)...) {
			if r.chain != chainPrerouting && r.chain != chainRefuse && r.chain != chainForward {
				continue
			}
			if len(r.exprs) > 3 && reflect.DeepEqual(r.exprs[2:4], isLoopback(expr.MetaKeyIIF)) {
				continue // It is for the gateway's own packets.
			}
			var checked, diverted, counted bool
			for _, e := range r.exprs {
				switch e := e.(type) {
				case *expr.Lookup:
					checked = checked || !e.Invert && (e.SetName == f.allowed.ranges.Name || e.SetName == f.allowed.hosts.Name || e.SetName == f.waiting.Name)
				case *expr.TProxy:
					diverted = checked
				case *expr.Dynset:
					counted = diverted && (e.SetName == f.passed.tx.Name || e.SetName == f.held.tx.Name)
				case *expr.Verdict:
					if e.Kind != expr.VerdictAccept {
						continue
					}
					admitting++
					if !counted {
						t.Errorf("IPv%d rule %d accepts; checked %t, diverted %t, not counted", v.number, i, checked, diverted)
					}
				}
			}
		}
		if admitting != 4 {
			t.Errorf("%d IPv%d rules admit packets, want three for allowed and one for held", admitting, v.number)
		}
	}
}
