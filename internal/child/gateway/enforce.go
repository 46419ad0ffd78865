package gateway

import (
	"maps"
	"slices"
	"time"

	"github.com/cordon/cordon/internal/model/gatewaymsg"
	"github.com/cordon/cordon/internal/model/policy"
)

// setPolicy applies the supervisor's policy, and returns once the flows that it forbids are cut.
func (g *gateway) setPolicy(snapshot policy.Snapshot, expiries gatewaymsg.Expiries) error {
	p, err := policy.Restore(snapshot)
	if err != nil {
		return err
	}
	g.enforcing.Lock()
	defer g.enforcing.Unlock()
	g.expiries = expiries
	g.enforce(g.withoutExpired(p))
	// Close forbidden loopback listeners only here, and not when a rule expires: the
	// supervisor may have just renewed the rule, and would not send the listener again.
	maps.DeleteFunc(g.listeners, func(_ uint64, l listener) bool {
		gone := l.Service == gatewaymsg.ServeLoopback && !p.Decide(loopbackTarget(l.Port)).Allowed
		if gone {
			l.Close()
		}
		return gone
	})
	return nil
}

// withoutExpired returns p less the rules that have expired, and sets the timer for
// the next expiry. The caller holds g.enforcing.
func (g *gateway) withoutExpired(p *policy.Policy) *policy.Policy {
	if g.expiryTimer != nil {
		g.expiryTimer.Stop()
	}
	var next time.Time
	expired := map[policy.Rule]bool{}
	for rule, end := range g.expiries {
		if time.Until(end) <= 0 {
			expired[rule] = true
			delete(g.expiries, rule)
		} else if next.IsZero() || end.Before(next) {
			next = end
		}
	}
	if !next.IsZero() {
		g.expiryTimer = time.AfterFunc(time.Until(next), func() {
			g.enforcing.Lock()
			defer g.enforcing.Unlock()
			g.enforce(g.withoutExpired(g.currentPolicy()))
		})
	}
	if len(expired) == 0 {
		return p
	}
	snapshot := p.Snapshot()
	snapshot.Allow = slices.DeleteFunc(snapshot.Allow, func(r policy.Rule) bool { return expired[r] })
	// Once a broad rule has expired, the rules that it covered can exceed the policy's limits.
	// The supervisor then revokes every allow rule, so do the same. The last resort is the
	// empty policy.
	for _, narrower := range []policy.Snapshot{snapshot, withoutAllow(snapshot), {}} {
		if restored, err := policy.Restore(narrower); err == nil {
			return restored
		}
	}
	panic("the empty policy does not compile")
}

func withoutAllow(s policy.Snapshot) policy.Snapshot {
	s.Allow = nil
	return s
}

// enforce makes p the policy, and cuts the flows that it forbids. The caller holds
// g.enforcing.
func (g *gateway) enforce(p *policy.Policy) {
	g.mu.Lock()
	g.policy = p
	clear(g.approved)
	var forbidden []*flow
	for f := range g.flows {
		if !f.stillAllowed() {
			forbidden = append(forbidden, f)
		}
	}
	g.mu.Unlock()

	for _, f := range forbidden {
		f.cut()
	}
}

func (g *gateway) currentPolicy() *policy.Policy {
	g.mu.Lock()
	defer g.mu.Unlock()
	return g.policy
}
