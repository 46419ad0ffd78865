// Package ruleset holds one sandbox's network rules: what it was given, what the
// operator's ceiling leaves of that, and when each temporary rule expires. It runs in
// the supervisor, and makes no system call.
package ruleset

import (
	"net/netip"
	"slices"
	"sync"
	"time"

	"github.com/cordon/cordon/internal/model/gatewaymsg"
	"github.com/cordon/cordon/internal/model/policy"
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

// Rules lists the rules in force.
func (s *Set) Rules() Rules {
	expiries := s.Expiries()
	rules := Rules{Mode: s.inForce.mode}
	allow, deny := s.policy.Rules()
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
	for _, p := range s.inForce.private {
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

// A Set is a sandbox's rules at one time, with the policy compiled from them. It is
// immutable: a change returns a new Set.
type Set struct {
	operator    policy.Operator
	grantor     func() policy.Grantor // of the operator's ceiling, built on first use
	mode        policy.Mode
	allow       []grant
	deny        []policy.Rule
	private     []netip.Prefix
	inForce     permitted // of the mode, allow and private
	policy      *policy.Policy
	expiryIndex *expiryIndex // nil unless a grant is temporary
}

// New checks a launch's rules against the operator's policy, and compiles them.
func New(op policy.Operator, req policy.Request) (*Set, error) {
	p, err := policy.New(op, req)
	if err != nil {
		return nil, err
	}
	s := &Set{mode: req.Mode, deny: union(nil, req.Deny), private: union(nil, req.AllowPrivate), policy: p}
	s.setOperator(op)
	s.grant(req.Allow, time.Time{})
	s.inForce = permitted{mode: s.mode, allow: s.allow, private: s.private}
	return s, nil
}

// Policy returns the compiled policy.
func (s *Set) Policy() *policy.Policy { return s.policy }

// Mode returns the mode that the sandbox was given, whatever the ceiling.
func (s *Set) Mode() policy.Mode { return s.mode }

// Grantor returns what says which rules the operator's ceiling permits.
func (s *Set) Grantor() policy.Grantor { return s.grantor() }

// LiftsGuard reports whether the sandbox has been given any private range.
func (s *Set) LiftsGuard() bool { return len(s.private) > 0 }

// Len returns the number of allow and deny rules, the operator's included.
func (s *Set) Len() int {
	return len(s.inForce.allow) + len(s.deny) + len(s.operator.Floor) + len(s.operator.Deny)
}

// Undecided reports whether no rule allows or denies t.
func (s *Set) Undecided(t policy.Target) bool {
	return s.policy.Decide(t).Source == policy.SourceNoMatch
}

// Decide applies the policy to a connection, or to a lookup, which has no protocol.
func (s *Set) Decide(t policy.Target) policy.Decision {
	if t.Protocol == 0 {
		return s.policy.DecideName(t.Name)
	}
	return s.policy.Decide(t)
}

func (s *Set) clone() *Set {
	c := *s
	c.allow, c.deny, c.private = slices.Clone(s.allow), slices.Clone(s.deny), slices.Clone(s.private)
	return &c
}

func (s *Set) setOperator(op policy.Operator) {
	s.operator, s.grantor = op, sync.OnceValue(op.Ceiling.Grantor)
}

// grant adds allow rules. A rule that is there already keeps the later of its two
// expiries, and is returned if that is its old one.
func (s *Set) grant(rules []policy.Rule, expires time.Time) (outlasting []policy.Rule) {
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

// AllowRules returns the sandbox's own rules that are in force.
func (s *Set) AllowRules() []policy.Rule {
	rules := make([]policy.Rule, len(s.inForce.allow))
	for i, g := range s.inForce.allow {
		rules[i] = g.rule
	}
	return rules
}

// NextExpiry returns when the first temporary grant ends, or the zero time.
func (s *Set) NextExpiry() (first time.Time) {
	for _, g := range s.allow {
		if !g.expires.IsZero() && (first.IsZero() || g.expires.Before(first)) {
			first = g.expires
		}
	}
	return first
}

// compile builds the policy. Rules that the operator has since overruled are no
// error: the ceiling narrows them, and the operator's lists take precedence.
func (s *Set) compile() (err error) {
	s.inForce = s.withinCeiling()
	if s.policy, err = policy.Restore(s.snapshot()); err == nil {
		s.expiryIndex, err = newExpiryIndex(s)
	}
	return err
}

func (s *Set) snapshot() policy.Snapshot {
	return policy.Snapshot{
		Mode:           s.inForce.mode,
		OperatorDeny:   s.operator.Deny,
		Floor:          s.operator.Floor,
		Deny:           s.deny,
		Allow:          s.AllowRules(),
		AllowPrivate:   s.inForce.private,
		PrivateCeiling: s.operator.Ceiling.Private,
	}
}

// Expiries returns when each temporary rule expires.
func (s *Set) Expiries() gatewaymsg.Expiries {
	ends := gatewaymsg.Expiries{}
	for _, g := range s.inForce.allow {
		if !g.expires.IsZero() {
			ends[g.rule] = g.expires
		}
	}
	return ends
}

// HasExpired reports whether a decision rests on a rule that has expired but is still
// in the set. The gateway removes such a rule before the supervisor does.
func (s *Set) HasExpired(d policy.Decision) bool {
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

// Order returns the message that puts the set in force in a gateway.
func (s *Set) Order() gatewaymsg.Order {
	return gatewaymsg.Order{Policy: new(s.policy.Snapshot()), Expiries: s.Expiries()}
}
