package ruleset

import (
	"errors"
	"fmt"
	"net/netip"
	"reflect"
	"slices"

	"github.com/cordon/cordon/internal/model/events"
	"github.com/cordon/cordon/internal/model/policy"
	"github.com/cordon/cordon/internal/model/route"
)

// This file holds a running sandbox to the operator's present policy. What the
// sandbox was given stays on record, so it applies again if the ceiling is raised.

// WithOperator returns the set under another policy of the operator's.
func (s *Set) WithOperator(op policy.Operator) (*Set, error) {
	next := s.clone()
	next.setOperator(op)
	return next, next.compile()
}

// HasOperator reports whether op is the operator's policy in this set.
func (s *Set) HasOperator(op policy.Operator) bool { return reflect.DeepEqual(s.operator, op) }

// Reloaded returns the event for a new policy of the operator's.
func Reloaded() events.Event {
	return events.Event{Type: events.PolicyChanged, Reason: events.Reloaded, Message: "the operator's policy was reloaded"}
}

// permitted is the part of a ruleset that the operator's ceiling leaves in force.
type permitted struct {
	mode    policy.Mode
	allow   []grant
	private []netip.Prefix
	// exceeding names what was narrowed or left out.
	exceeding []string
}

func (s *Set) withinCeiling() permitted {
	ceiling := s.grantor()
	p := permitted{mode: ceiling.NarrowMode(s.mode)}
	if p.mode != s.mode {
		p.exceeding = append(p.exceeding, "the mode "+s.mode.String())
	}
	if p.mode == policy.None {
		return p
	}
	at := make(map[policy.Rule]int, len(s.allow))
	add := func(g grant) {
		if i, ok := at[g.rule]; !ok {
			at[g.rule], p.allow = len(p.allow), append(p.allow, g)
		} else if ends := p.allow[i].expires; g.expires.IsZero() || !ends.IsZero() && g.expires.After(ends) {
			p.allow[i] = g
		}
	}
	for _, g := range s.allow {
		parts := ceiling.NarrowRule(g.rule)
		if !slices.Contains(parts, g.rule) {
			p.exceeding = append(p.exceeding, "the rule "+g.rule.String())
		}
		for _, part := range parts {
			add(grant{part, g.expires})
		}
	}
	if p.mode != s.mode {
		for _, part := range ceiling.NarrowPublic() {
			add(grant{rule: part})
		}
	}
	for _, prefix := range s.private {
		parts := ceiling.NarrowPrivate(prefix)
		if !slices.Contains(parts, prefix) {
			p.exceeding = append(p.exceeding, "the private range "+prefixText(prefix))
		}
		p.private = append(p.private, parts...)
	}
	p.private = union(nil, p.private)
	return p
}

func isForbidden(err error) bool {
	e, ok := errors.AsType[*policy.Error](err)
	return ok && e.Forbidden
}

// ForbidsBroker reports whether the operator no longer permits the sandbox's broker.
func (s *Set) ForbidsBroker(upstream string) bool {
	return upstream != "" && isForbidden(s.operator.CheckBroker(upstream))
}

// ForbidsRoute reports whether a caller's route is beyond the ceiling. The deny
// list is left to the gateway, which names the rule when it refuses.
func (s *Set) ForbidsRoute(r *route.Route) bool {
	op := policy.Operator{Floor: s.operator.Floor, Ceiling: s.operator.Ceiling}
	forbiddenIn := func(mode policy.Mode) bool {
		return isForbidden(op.CheckRoute(policy.Request{Mode: mode, AllowPrivate: r.Private}, r.Target()))
	}
	return !r.Operator && !r.AtRealAddress() && forbiddenIn(policy.Allowlist) && forbiddenIn(policy.Public)
}

// exceeding names the rules, broker and routes that the sandbox was given and the
// operator does not permit in full.
func (s *Set) exceeding(broker string, routes []route.Route) []string {
	names := slices.Clone(s.inForce.exceeding)
	if s.ForbidsBroker(broker) {
		names = append(names, "the broker "+broker)
	}
	for i := range routes {
		if r := &routes[i]; s.ForbidsRoute(r) {
			names = append(names, "the route "+r.Name)
		}
	}
	return names
}

// Withdrawals returns an event for each thing that the operator forbids in s and did
// not in old. At an adoption old is nil.
func (s *Set) Withdrawals(old *Set, broker string, routes []route.Route) (changes []events.Event) {
	var known []string
	if old != nil {
		known = old.exceeding(broker, routes)
	}
	names := union(known, s.exceeding(broker, routes))[len(known):]
	if rest := len(names) - MaxListed; rest > 0 {
		names = append(First(names), fmt.Sprintf("each of %d more", rest))
	}
	for _, name := range names {
		changes = append(changes, events.Event{Type: events.PolicyChanged, Reason: events.Revoked,
			Message: name + " exceeds what the operator permits; the excess is closed"})
	}
	return changes
}

// Approvable reports whether the ceiling permits a rule for t.
func (s *Set) Approvable(t policy.Target) bool {
	_, ok := s.grantor().Rule(t)
	return ok
}
