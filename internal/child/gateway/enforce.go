package gateway

import (
	"maps"
	"slices"
	"time"

	"github.com/cordon/cordon/internal/model/policy"
)

// setPolicy puts the supervisor's policy in force, and returns once all that it
// forbids is cut.
func (g *gateway) setPolicy(snapshot policy.Snapshot, ends Ends) error {
	p, err := policy.Restore(snapshot)
	if err != nil {
		return err
	}
	g.enforcing.Lock()
	defer g.enforcing.Unlock()
	g.ends = ends
	g.enforce(g.withoutLapsed(p))
	// Not so when a grant lapses: the supervisor may just have renewed it, and
	// would not send the listener again. Its connections are refused all the same.
	maps.DeleteFunc(g.listeners, func(_ uint64, l listener) bool {
		gone := l.Service == ServeLoopback && !p.Decide(policy.Target{Name: policy.Localhost, Protocol: policy.TCP, Port: l.Port}).Allowed
		if gone {
			l.close()
		}
		return gone
	})
	return nil
}

// withoutLapsed takes the grants that are over out of p, and sets the timer for
// the next. Like enforce, it needs g.enforcing held.
func (g *gateway) withoutLapsed(p *policy.Policy) *policy.Policy {
	if g.lapse != nil {
		g.lapse.Stop()
	}
	var next time.Time
	lapsed := map[policy.Rule]bool{}
	for rule, end := range g.ends {
		if time.Until(end) <= 0 {
			lapsed[rule] = true
			delete(g.ends, rule)
		} else if next.IsZero() || end.Before(next) {
			next = end
		}
	}
	if !next.IsZero() {
		g.lapse = time.AfterFunc(time.Until(next), func() {
			g.enforcing.Lock()
			defer g.enforcing.Unlock()
			g.enforce(g.withoutLapsed(g.currentPolicy()))
		})
	}
	if len(lapsed) == 0 {
		return p
	}
	snapshot := p.Snapshot()
	snapshot.Allow = slices.DeleteFunc(snapshot.Allow, func(r policy.Rule) bool { return lapsed[r] })
	// Without a wide grant the other rules can be too many. The supervisor then
	// revokes them all, and the last resort is no network.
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

func (g *gateway) enforce(p *policy.Policy) {
	g.mu.Lock()
	g.policy = p
	clear(g.approved)
	var doomed []*flow
	for f := range g.flows {
		if !f.stillAllowed() {
			doomed = append(doomed, f)
		}
	}
	g.mu.Unlock()

	for _, f := range doomed {
		f.cut()
	}
}

func (g *gateway) currentPolicy() *policy.Policy {
	g.mu.Lock()
	defer g.mu.Unlock()
	return g.policy
}
