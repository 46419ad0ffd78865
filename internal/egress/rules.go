package egress

import (
	"errors"
	"fmt"
	"net/netip"
	"slices"
	"sync"
	"time"

	"github.com/cordon/cordon/internal/child/gateway"
	"github.com/cordon/cordon/internal/model/errdefs"
	"github.com/cordon/cordon/internal/model/policy"
	"github.com/cordon/cordon/internal/netns"
)

// Rules are the rules in force, the operator's first.
type Rules struct {
	Mode         policy.Mode
	Allow, Deny  []RuleInForce
	AllowPrivate []string
}

// A RuleInForce is one rule, in canonical form.
type RuleInForce struct {
	Rule string
	// Operator is set for a rule that no caller can remove.
	Operator bool
	// Expires is zero unless the rule is a temporary grant.
	Expires time.Time
}

// Rules returns the rules in force, or after Close the last that were.
func (n *Network) Rules() Rules {
	n.mu.Lock()
	set := n.rules
	n.mu.Unlock()

	expiries := set.ends()
	rules := Rules{Mode: set.inForce.mode}
	allow, deny := set.policy.Rules()
	for _, e := range allow {
		r := RuleInForce{Rule: e.Rule.String(), Operator: e.Source == policy.SourceFloor}
		if !r.Operator {
			r.Expires = expiries[e.Rule]
		}
		rules.Allow = append(rules.Allow, r)
	}
	for _, e := range deny {
		rules.Deny = append(rules.Deny, RuleInForce{Rule: e.Rule.String(), Operator: e.Source == policy.SourceOperatorDeny})
	}
	for _, p := range set.inForce.private {
		rules.AllowPrivate = append(rules.AllowPrivate, prefixText(p))
	}
	return rules
}

func prefixText(p netip.Prefix) string {
	if p.IsSingleIP() {
		return p.Addr().String()
	}
	return p.String()
}

// A grant is one of the sandbox's own allow rules.
type grant struct {
	rule    policy.Rule
	expires time.Time // zero for the sandbox's life
}

// A ruleset is the policy at one time, with what it was made from. A change
// edits a clone and compiles it; from then on it is immutable.
type ruleset struct {
	operator  policy.Operator
	grantor   func() policy.Grantor // of the operator's ceiling, built on first use
	mode      policy.Mode
	allow     []grant
	deny      []policy.Rule
	private   []netip.Prefix
	inForce   permitted // of the mode, allow and private
	policy    *policy.Policy
	timetable *timetable // nil unless a grant is temporary
}

func firstRuleset(op policy.Operator, req policy.Request) (*ruleset, error) {
	p, err := policy.New(op, req)
	if err != nil {
		return nil, err
	}
	s := &ruleset{mode: req.Mode, deny: union(nil, req.Deny), private: union(nil, req.AllowPrivate), policy: p}
	s.setOperator(op)
	s.grant(req.Allow, time.Time{})
	s.inForce = permitted{mode: s.mode, allow: s.allow, private: s.private}
	return s, nil
}

func (s *ruleset) clone() *ruleset {
	c := *s
	c.allow, c.deny, c.private = slices.Clone(s.allow), slices.Clone(s.deny), slices.Clone(s.private)
	return &c
}

func (s *ruleset) setOperator(op policy.Operator) {
	s.operator, s.grantor = op, sync.OnceValue(op.Ceiling.Grantor)
}

// grant adds rules. One that is there already keeps the later of its two ends,
// and is returned if that is the one it had.
func (s *ruleset) grant(rules []policy.Rule, expires time.Time) (outlasting []policy.Rule) {
	at := make(map[policy.Rule]int, len(s.allow)+len(rules))
	for i, g := range s.allow {
		at[g.rule] = i
	}
	for _, r := range rules {
		i, ok := at[r]
		switch {
		case !ok:
			at[r] = len(s.allow)
			s.allow = append(s.allow, grant{r, expires})
		case s.allow[i].expires.Equal(expires):
		case s.allow[i].expires.IsZero(), !expires.IsZero() && s.allow[i].expires.After(expires):
			outlasting = append(outlasting, r)
		default:
			s.allow[i].expires = expires
		}
	}
	return outlasting
}

// allowRules returns the sandbox's own rules that are in force.
func (s *ruleset) allowRules() []policy.Rule {
	rules := make([]policy.Rule, len(s.inForce.allow))
	for i, g := range s.inForce.allow {
		rules[i] = g.rule
	}
	return rules
}

// nextExpiry returns when the first temporary grant ends, or the zero time.
func (s *ruleset) nextExpiry() (first time.Time) {
	for _, g := range s.allow {
		if !g.expires.IsZero() && (first.IsZero() || g.expires.Before(first)) {
			first = g.expires
		}
	}
	return first
}

// compile builds the policy. Rules that the operator has since overruled are no
// error: the ceiling narrows them, and the operator's lists take precedence.
func (s *ruleset) compile() (err error) {
	s.inForce = s.withinCeiling()
	if s.policy, err = policy.Restore(s.snapshot()); err == nil {
		s.timetable, err = newTimetable(s)
	}
	return err
}

func (s *ruleset) snapshot() policy.Snapshot {
	return policy.Snapshot{
		Mode:           s.inForce.mode,
		OperatorDeny:   s.operator.Deny,
		Floor:          s.operator.Floor,
		Deny:           s.deny,
		Allow:          s.allowRules(),
		AllowPrivate:   s.inForce.private,
		PrivateCeiling: s.operator.Ceiling.Private,
	}
}

// ends returns when each temporary grant does.
func (s *ruleset) ends() gateway.Ends {
	ends := gateway.Ends{}
	for _, g := range s.inForce.allow {
		if !g.expires.IsZero() {
			ends[g.rule] = g.expires
		}
	}
	return ends
}

// hasLapsed reports whether a decision rests on a grant that the gateway has
// ended, and that the supervisor is about to.
func (s *ruleset) hasLapsed(d policy.Decision) bool {
	return d.Source == policy.SourceAllow && slices.ContainsFunc(s.inForce.allow, func(g grant) bool {
		return g.rule == d.Rule && !g.expires.IsZero() && time.Until(g.expires) <= 0
	})
}

// union appends to list those of more that it lacks.
func union[T comparable](list, more []T) []T {
	seen := make(map[T]bool, len(list)+len(more))
	for _, item := range list {
		seen[item] = true
	}
	for _, item := range more {
		if !seen[item] {
			seen[item] = true
			list = append(list, item)
		}
	}
	return list
}

// checkFits refuses allow rules that this sandbox's own addresses are in the way of.
func (n *Network) checkFits(p *policy.Policy) error {
	if n.cfg.Broker != nil && asksForLoopback(p, BrokerPort) {
		return invalidAllow("port %d of localhost is the broker's inside this sandbox; use another port", BrokerPort)
	}
	return p.CheckStandIns(n.cfg.StandIns)
}

// asksForLoopback reports whether a loopback port is open by the sandbox's own
// rule. One of the floor's is not the caller's to do without.
func asksForLoopback(p *policy.Policy, port uint16) bool {
	return p.Decide(policy.Target{Name: policy.Localhost, Protocol: policy.TCP, Port: port}).Source == policy.SourceAllow
}

func invalidAllow(format string, args ...any) error {
	return &policy.Error{Field: policy.FieldAllow, Index: -1, Message: fmt.Sprintf(format, args...)}
}

// requestError gives an error its class, and its field under prefix.
func requestError(prefix string, err error) error {
	if errors.Is(err, netns.ErrNoIPv6) {
		return errdefs.New(errdefs.HostUnsupported, prefix+string(policy.FieldAllow), "%w", netns.ErrNoIPv6)
	}
	e, ok := errors.AsType[*policy.Error](err)
	if !ok {
		return err
	}
	reason, field := errdefs.InvalidArgument, prefix+string(e.Field)
	if e.Forbidden {
		reason = errdefs.PolicyConflict
	} else if e.TooMany {
		reason = errdefs.QuotaExceeded
	}
	if e.Index >= 0 {
		field += fmt.Sprintf("[%d]", e.Index)
	}
	return errdefs.New(reason, field, "%s", e.Message)
}
