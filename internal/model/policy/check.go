package policy

import (
	"errors"
	"fmt"
	"net/netip"
)

// Bounds on what one request can cost the supervisor and the kernel.
const (
	// MaxRules bounds each list of a Request.
	MaxRules = 32768
	// MaxHostRanges bounds the separate port ranges that bear on one host. Those
	// of a wildcard are copied into the kernel for every name that is looked up.
	MaxHostRanges = 256
	// MaxBindingRules bounds the rules with a method or a path, which each request is tried against.
	MaxBindingRules = 1024
	// MaxLoopbackPorts bounds the loopback ports of one sandbox.
	MaxLoopbackPorts = 256
	// MaxSpans bounds the spans of the literal rules, before the stand-in range
	// is cut out of them.
	MaxSpans = 65536

	// maxSpanWork bounds the port ranges that are read to build the spans, which
	// can be many even when the spans are few.
	maxSpanWork = 4 * MaxSpans
)

// Field names a part of a spec.
type Field string

// The fields that an Error can name.
const (
	FieldMode         Field = "mode"
	FieldAllow        Field = "allow"
	FieldDeny         Field = "deny"
	FieldAllowPrivate Field = "allow_private"
	FieldBroker       Field = "broker"
)

// An Error says why a request was refused.
type Error struct {
	Field Field
	// Index is the position of the entry in Field, or -1 for the whole field.
	Index   int
	Message string
	// Forbidden is set when the request is well formed, but the operator's
	// policy does not permit it.
	Forbidden bool
	// TooMany is set when it is well formed, but past one of the bounds above.
	TooMany bool
}

func (e *Error) Error() string {
	if e.Index < 0 {
		return fmt.Sprintf("%s: %s", e.Field, e.Message)
	}
	return fmt.Sprintf("%s[%d]: %s", e.Field, e.Index, e.Message)
}

func invalid(field Field, index int, format string, args ...any) error {
	return &Error{Field: field, Index: index, Message: fmt.Sprintf(format, args...)}
}

func tooMany(field Field, index int, format string, args ...any) error {
	return &Error{Field: field, Index: index, Message: fmt.Sprintf(format, args...), TooMany: true}
}

func forbidden(field Field, index int, format string, args ...any) error {
	return &Error{Field: field, Index: index, Message: fmt.Sprintf(format, args...), Forbidden: true}
}

// Validate reports a fault in the operator's own policy, so that a bad file is
// refused when it is loaded and not at the next launch.
func (op Operator) Validate() error {
	for i, r := range op.Floor {
		if err := checkRule(r, allowing); err != nil {
			return fmt.Errorf("floor[%d]: %w", i, err)
		}
	}
	for i, r := range op.Deny {
		if err := checkRule(r, denying); err != nil {
			return fmt.Errorf("deny[%d]: %w", i, err)
		}
	}
	if err := op.Ceiling.validate(); err != nil {
		return fmt.Errorf("ceiling: %w", err)
	}
	return nil
}

func (req Request) validate() error {
	switch {
	case req.Mode > Public:
		return invalid(FieldMode, -1, "unknown network mode %d; use none, allowlist or public", req.Mode)
	case req.Mode == None && len(req.Allow) == 0 && len(req.AllowPrivate) > 0:
		return invalid(FieldMode, -1, "a private range allows no host by itself, and the mode none allows nothing; add an allow rule, or use allowlist or public")
	case req.Mode == None && len(req.Allow) > 0:
		return invalid(FieldMode, -1, "the mode none allows nothing; use allowlist, or remove the allow rules and private ranges")
	case len(req.Allow) > MaxRules:
		return tooMany(FieldAllow, -1, "%d rules are too many; use at most %d", len(req.Allow), MaxRules)
	case len(req.Deny) > MaxRules:
		return tooMany(FieldDeny, -1, "%d rules are too many; use at most %d", len(req.Deny), MaxRules)
	case len(req.AllowPrivate) > MaxRules:
		return tooMany(FieldAllowPrivate, -1, "%d ranges are too many; use at most %d", len(req.AllowPrivate), MaxRules)
	}
	for i, r := range req.Allow {
		if err := checkRule(r, allowing); err != nil {
			return invalid(FieldAllow, i, "%v", err)
		}
	}
	for i, r := range req.Deny {
		if err := checkRule(r, denying); err != nil {
			return invalid(FieldDeny, i, "%v", err)
		}
	}
	for i, p := range req.AllowPrivate {
		if err := checkPrefix(p); err != nil {
			return invalid(FieldAllowPrivate, i, "%q: %v", p, err)
		}
		if b := blockOf(p); b.access == noGrant {
			return invalid(FieldAllowPrivate, i, "%q is %s that cannot be granted; remove it", prefixString(p), b.class)
		}
	}
	return nil
}

// checkRule refuses a rule that could never take effect in its list.
func checkRule(r Rule, s sense) error {
	if r == (Rule{}) {
		return errors.New("the rule is empty; write a host such as example.com")
	}
	if s == denying || r.Kind() != KindAddress {
		return nil
	}
	switch b := blockOf(r.Prefix()); {
	case b.class == ClassLoopback:
		return fmt.Errorf("%q is the sandbox's own loopback; write localhost:PORT for a port of the host's", r)
	case !b.takesLiterals():
		return fmt.Errorf("%q is %s that no sandbox can reach; remove it", r, b.class)
	}
	return nil
}

// checkConflicts refuses entries that the operator's lists would override. An
// allow rule that is only partly denied stands: that is what a deny list is for.
func (p *Policy) checkConflicts() error {
	const deniesFloor = "%q denies %q, which the operator gives to every sandbox with a network; narrow the rule, or use the mode none"
	// If two rules overlap, the hosts of one contain those of the other, so a
	// look-up in each direction finds every overlap.
	for i, r := range p.deny.rules {
		if j := p.floor.match(r.hosts, 0, r.portSet(denying)...); j >= 0 {
			return forbidden(FieldDeny, i, deniesFloor, r, p.floor.rules[j])
		}
	}
	for _, r := range p.floor.rules {
		if i := p.deny.match(r.hosts, 0, r.portSet(allowing)...); i >= 0 {
			return forbidden(FieldDeny, i, deniesFloor, p.deny.rules[i], r)
		}
	}
	for i, r := range p.allow.rules {
		if p.operatorDeny.covers(r.hosts, r.portSet(allowing)) {
			return forbidden(FieldAllow, i, "%q is on the operator's deny list; remove it", r)
		}
	}
	for i, prefix := range p.allowPrivate {
		if p.operatorDeny.covers(hosts{kind: KindAddress, prefix: prefix}, Rule{ports: allPorts()}.portSet(denying)) {
			return forbidden(FieldAllowPrivate, i, "%q is on the operator's deny list; remove it", prefixString(prefix))
		}
	}
	return nil
}

// checkSize holds the request to the bounds above. It counts only the request's own
// port ranges, so that the operator's lists cannot use up the allowance.
func (p *Policy) checkSize() error {
	if n := len(p.allow.binding) + len(p.deny.binding); n > MaxBindingRules {
		return tooMany(FieldAllow, -1, "%d rules with a method or a path are too many; use at most %d", n, MaxBindingRules)
	}
	seen := map[hosts]bool{}
	work := 0
	check := func(field Field, index int, h hosts) error {
		if seen[h] {
			return nil
		}
		seen[h] = true
		ranges := 0
		count := func(n *node) bool {
			ranges += len(n.ports)
			return true
		}
		p.allow.visit(h, 0, count)
		p.deny.visit(h, 0, count)
		if ranges > MaxHostRanges {
			return tooMany(field, index, "%d separate port ranges bear on %q; join them into at most %d", ranges, h, MaxHostRanges)
		}
		if h.kind == KindAddress {
			work += ranges
		}
		if work > maxSpanWork {
			return tooMany(field, -1, "too many addresses lie inside prefixes with many port ranges; use fewer of either")
		}
		return nil
	}
	for i, r := range p.allow.rules {
		if err := check(FieldAllow, i, r.hosts); err != nil {
			return err
		}
	}
	for i, r := range p.deny.rules {
		if err := check(FieldDeny, i, r.hosts); err != nil {
			return err
		}
	}
	for i, prefix := range p.allowPrivate {
		if err := check(FieldAllowPrivate, i, hosts{kind: KindAddress, prefix: prefix}); err != nil {
			return err
		}
	}
	if n := len(p.LoopbackPorts()); n > MaxLoopbackPorts {
		return tooMany(FieldAllow, -1, "%d loopback ports are too many; use at most %d", n, MaxLoopbackPorts)
	}
	return nil
}

// CheckStandIns refuses, with an [*Error], an allow rule that lies wholly in the
// stand-in range. AddressSpans leaves that range out, so the rule would do nothing.
func (p *Policy) CheckStandIns(standIns netip.Prefix) error {
	for i, r := range p.allow.rules {
		if r.Kind() == KindAddress && prefixContains(standIns, r.Prefix()) {
			return invalid(FieldAllow, i, "%q is in %s, whose addresses stand in for names; allow the host by name", r, standIns)
		}
	}
	return nil
}
