// Package policy decides where a sandbox may connect. It parses egress rules,
// combines a sandbox's with the operator's, and answers for names and addresses.
//
// It is pure and needs no privilege. The supervisor, which fills the kernel's
// sets, and the gateway, which judges traffic, get their answers from the same
// immutable [Policy], so the two cannot disagree.
package policy

import (
	"fmt"
	"net/netip"
	"slices"
)

// Mode is how much of the network a sandbox has before its rules.
type Mode uint8

// The modes.
const (
	None      Mode = iota // nothing, not even the floor
	Allowlist             // the floor and the allow rules
	Public                // those, and TCP to any name and any public address
)

// ParseMode reads "none", "allowlist" or "public".
func ParseMode(s string) (Mode, error) {
	for m := None; m <= Public; m++ {
		if s == m.String() {
			return m, nil
		}
	}
	return None, fmt.Errorf("unknown network mode %s; use none, allowlist or public", quote(s))
}

func (m Mode) String() string {
	switch m {
	case None:
		return "none"
	case Allowlist:
		return "allowlist"
	case Public:
		return "public"
	}
	return fmt.Sprintf("Mode(%d)", uint8(m))
}

// MarshalText implements [encoding.TextMarshaler].
func (m Mode) MarshalText() ([]byte, error) { return []byte(m.String()), nil }

// UnmarshalText implements [encoding.TextUnmarshaler].
func (m *Mode) UnmarshalText(text []byte) (err error) {
	*m, err = ParseMode(string(text))
	return err
}

// Request is the egress that a sandbox's spec asks for.
type Request struct {
	Mode        Mode
	Allow, Deny []Rule
	// AllowPrivate lifts the address guard for these ranges. It allows nothing
	// by itself: a rule or the mode must still allow the destination.
	AllowPrivate []netip.Prefix
}

// Operator is the operator's policy, as it applies to one caller.
type Operator struct {
	// Floor is allowed to every sandbox that has a network, whatever the
	// ceiling. Deny is refused to all, and wins over the floor.
	Floor, Deny []Rule
	Ceiling     Ceiling
}

// A Policy is the egress of one sandbox. It is immutable, and so safe for
// concurrent use.
type Policy struct {
	mode                             Mode
	operatorDeny, floor, deny, allow *list
	allowPrivate                     []netip.Prefix
	grants                           prefixTree // of allowPrivate
	// privateCeiling is kept for the host's own addresses, which are not known
	// until a connection is made.
	privateCeiling Limit[netip.Prefix]
	spans          []Span
}

// New combines a sandbox's request with the operator's policy. A request that
// conflicts with that policy is refused, never trimmed, with an [*Error]. Any
// other error is a fault in op, which [Operator.Validate] would have found.
func New(op Operator, req Request) (*Policy, error) {
	if err := op.Validate(); err != nil {
		return nil, fmt.Errorf("operator policy: %w", err)
	}
	if err := req.validate(); err != nil {
		return nil, err
	}
	if err := op.Ceiling.check(req); err != nil {
		return nil, err
	}
	return compile(op, req, (*Policy).checkConflicts)
}

func compile(op Operator, req Request, checks ...func(*Policy) error) (*Policy, error) {
	if req.Mode == None {
		op.Floor = nil
	}
	p := &Policy{
		mode:           req.Mode,
		operatorDeny:   newList(denying, op.Deny),
		floor:          newList(allowing, op.Floor),
		deny:           newList(denying, req.Deny),
		allow:          newList(allowing, req.Allow),
		allowPrivate:   slices.Clone(req.AllowPrivate),
		grants:         newPrefixTree(slices.Clone(req.AllowPrivate)),
		privateCeiling: op.Ceiling.Private.clone(),
	}
	// The size is checked before the spans are built, because it bounds that work.
	for _, step := range append(checks, (*Policy).checkSize, (*Policy).buildSpans) {
		if err := step(p); err != nil {
			return nil, err
		}
	}
	return p, nil
}

// Mode returns the policy's mode.
func (p *Policy) Mode() Mode { return p.mode }

// AllowPrivate returns the ranges for which the guard is lifted.
func (p *Policy) AllowPrivate() []netip.Prefix { return slices.Clone(p.allowPrivate) }

// An Entry is a rule and the list that it came from.
type Entry struct {
	Rule   Rule
	Source Source
}

// Rules returns the effective lists in their written order, the operator's
// entries first. A rule that is given twice is listed where it first appears.
func (p *Policy) Rules() (allow, deny []Entry) {
	seen := map[sense]map[Rule]bool{allowing: {}, denying: {}}
	for _, layer := range p.layers() {
		out := &allow
		if layer.sense == denying {
			out = &deny
		}
		for _, r := range layer.rules {
			if !seen[layer.sense][r] {
				seen[layer.sense][r] = true
				*out = append(*out, Entry{r, layer.source})
			}
		}
	}
	return allow, deny
}

// A Snapshot is a Policy as plain data, for JSON. Of the ceiling it has only
// what the guard needs, so a gateway learns little of the operator's policy.
type Snapshot struct {
	Mode           Mode                `json:"mode"`
	OperatorDeny   []Rule              `json:"operatorDeny,omitempty"`
	Floor          []Rule              `json:"floor,omitempty"`
	Deny           []Rule              `json:"deny,omitempty"`
	Allow          []Rule              `json:"allow,omitempty"`
	AllowPrivate   []netip.Prefix      `json:"allowPrivate,omitempty"`
	PrivateCeiling Limit[netip.Prefix] `json:"privateCeiling,omitzero"`
}

// Snapshot returns data from which [Restore] builds an equivalent Policy.
func (p *Policy) Snapshot() Snapshot {
	return Snapshot{
		Mode:           p.mode,
		OperatorDeny:   slices.Clone(p.operatorDeny.rules),
		Floor:          slices.Clone(p.floor.rules),
		Deny:           slices.Clone(p.deny.rules),
		Allow:          slices.Clone(p.allow.rules),
		AllowPrivate:   p.AllowPrivate(),
		PrivateCeiling: p.privateCeiling.clone(),
	}
}

// Restore rebuilds a Policy. It checks that the snapshot is well formed but
// cannot check it against the ceiling, so it must come from the supervisor.
// Rules that the operator's lists have since come to override are no error: the
// order of precedence settles them.
func Restore(s Snapshot) (*Policy, error) {
	op := Operator{Floor: s.Floor, Deny: s.OperatorDeny, Ceiling: Ceiling{Private: s.PrivateCeiling}}
	req := Request{Mode: s.Mode, Allow: s.Allow, Deny: s.Deny, AllowPrivate: s.AllowPrivate}
	if err := op.Validate(); err != nil {
		return nil, fmt.Errorf("operator policy: %w", err)
	}
	if err := req.validate(); err != nil {
		return nil, err
	}
	return compile(op, req)
}
