package policy

import (
	"fmt"
	"net/netip"
	"slices"
)

// CheckRoute reports, with an [*Error], why a sandbox that asks for req may not
// have a route to t. A route works in every mode, and is judged as the allow rule
// that would reach as much.
func (op Operator) CheckRoute(req Request, t Target) error {
	rule, _, err := Parse(t.String())
	if err != nil {
		return invalid(FieldAllow, -1, "%v", err)
	}
	own := Request{Mode: Allowlist, Allow: []Rule{rule}, AllowPrivate: req.AllowPrivate}
	if req.Mode == Public {
		own.Mode = Public
	}
	if slices.ContainsFunc(op.Floor, func(r Rule) bool { return r.Covers(rule) }) {
		own.Allow = nil
	}
	if _, err := New(op, own); err != nil {
		return err
	}
	switch h, port := t.hosts(), t.run(); {
	case newList(denying, op.Deny).match(h, 0, port) >= 0:
		return forbidden(FieldAllow, -1, "%s is on the operator's deny list", t)
	case newList(denying, req.Deny).match(h, 0, port) >= 0:
		return invalid(FieldAllow, -1, "%s is denied by one of the sandbox's own rules", t)
	}
	return nil
}

// ForRoute returns the policy that judges the connections of a route to t. It has
// p's deny lists, allows only t, and adds private to p's grants.
func (p *Policy) ForRoute(t Target, private []netip.Prefix) (*Policy, error) {
	rule, _, err := Parse(t.String())
	if err != nil {
		return nil, fmt.Errorf("the route's upstream: %w", err)
	}
	s := p.Snapshot()
	s.Mode, s.Floor, s.Allow, s.AllowPrivate = Allowlist, nil, []Rule{rule}, append(s.AllowPrivate, private...)
	return Restore(s)
}
