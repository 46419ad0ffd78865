// Package quiet matches the hosts and requests whose refusal is not worth a question or a
// word, such as a program's telemetry. It is pure.
package quiet

import (
	"slices"

	"github.com/cordon/cordon/internal/model/policy"
)

// A List has the rules of a spec's network.quiet.
type List []policy.Rule

// Has reports whether a rule with no method or path names t's host, on whatever port.
func (l List) Has(t policy.Target) bool {
	return t.HasHost() && slices.ContainsFunc(l, func(r policy.Rule) bool {
		t.Protocol, t.Port = r.Protocol(), r.Ports().First
		return !r.Binds() && r.Reaches(t)
	})
}

// HasRequest reports whether a rule names a request to t.
func (l List) HasRequest(t policy.Target, method, path string) bool {
	p, err := policy.New(policy.Operator{}, policy.Request{Mode: policy.Allowlist, Allow: l})
	return err == nil && p.DecideRequest(t, method, path).Allowed
}
