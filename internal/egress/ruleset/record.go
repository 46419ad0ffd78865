package ruleset

import (
	"net/netip"
	"slices"
	"time"

	"github.com/cordon/cordon/internal/model/events"
	"github.com/cordon/cordon/internal/model/policy"
)

// A Record is the stored form of a Set.
type Record struct {
	Mode    policy.Mode    `json:"mode"`
	Allow   []RecordedRule `json:"allow,omitempty"`
	Deny    []policy.Rule  `json:"deny,omitempty"`
	Private []netip.Prefix `json:"private,omitempty"`
	// The operator's lists are kept only to tell whether they have changed since.
	Floor        []policy.Rule `json:"floor,omitempty"`
	OperatorDeny []policy.Rule `json:"operatorDeny,omitempty"`
}

// A RecordedRule is an allow rule with its expiry, if it has one.
type RecordedRule struct {
	Rule    policy.Rule `json:"rule"`
	Expires time.Time   `json:"expires,omitzero"`
}

// Record returns the stored form of the set.
func (s *Set) Record() Record {
	r := Record{Mode: s.mode, Deny: s.deny, Private: s.private, Floor: s.operator.Floor, OperatorDeny: s.operator.Deny}
	for _, g := range s.allow {
		r.Allow = append(r.Allow, RecordedRule{g.rule, g.expires})
	}
	return r
}

// Restore rebuilds a set under the operator's present policy, less the rules that have
// expired. The events say how the result differs from what was stored.
func Restore(r Record, op policy.Operator) (*Set, []events.Event, error) {
	s := &Set{mode: r.Mode, deny: r.Deny, private: r.Private}
	s.setOperator(op)
	for _, g := range r.Allow {
		s.allow = append(s.allow, grant{g.Rule, g.Expires})
	}
	changes, err := s.compileWithout(s.dropExpired(time.Now()))
	if !slices.Equal(r.Floor, op.Floor) || !slices.Equal(r.OperatorDeny, op.Deny) {
		changes = append(changes, Reloaded())
	}
	return s, changes, err
}
