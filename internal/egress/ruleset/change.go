package ruleset

import (
	"cmp"
	"errors"
	"fmt"
	"net/netip"
	"slices"
	"time"

	"github.com/cordon/cordon/internal/model/advice"
	"github.com/cordon/cordon/internal/model/errdefs"
	"github.com/cordon/cordon/internal/model/events"
	"github.com/cordon/cordon/internal/model/policy"
)

// MaxListed bounds the notices and events of each sort that one change makes.
const MaxListed = 16

// A Change edits a sandbox's own rules. Revocations come first, so a rule can be
// replaced.
type Change struct {
	Allow, Revoke, Deny []policy.Rule
	AllowPrivate        []netip.Prefix
	// For is how long the rules in Allow last. Zero is the sandbox's life.
	For time.Duration
	// Replace drops all the sandbox's other rules and ranges. Mode, unless it is None, then becomes its mode.
	Replace bool
	Mode    policy.Mode
}

// Apply returns the set with a change made, the events that describe the change, and
// notices for its author. fits checks a policy of the added rules alone.
func (s *Set) Apply(c Change, fits func(*policy.Policy) error) (next *Set, changes []events.Event, notices []string, err error) {
	if err := s.checkChange(c, fits); err != nil {
		return nil, nil, nil, err
	}
	if c.Replace {
		return s.replace(c)
	}
	next = s.clone()
	if err := next.revoke(c.Revoke); err != nil {
		return nil, nil, nil, err
	}
	var expires time.Time
	lasting := ""
	if c.For > 0 {
		expires, lasting = time.Now().Add(c.For), " for "+c.For.String()
	}
	for _, r := range First(next.grant(c.Allow, expires)) {
		notices = append(notices, fmt.Sprintf("%q was already allowed for longer, and still is", r))
	}
	next.deny, next.private = union(next.deny, c.Deny), union(next.private, c.AllowPrivate)
	if err := next.compile(); err != nil {
		if e, ok := errors.AsType[*policy.Error](err); ok {
			e.Index = -1 // it counts in the sandbox's list, not in the request's
		}
		return nil, nil, nil, err
	}
	changes = slices.Concat(
		changed(events.Revoked, c.Revoke, "revoked %s"),
		changed(events.Granted, c.Allow, "allowed %s"+lasting),
		changed(events.Denied, c.Deny, "denied %s"),
		changed(events.Granted, c.AllowPrivate, "lifted the address guard for %s"),
	)
	return next, changes, append(notices, next.notices(c)...), nil
}

// replace is Apply for a change that has passed checkChange.
func (s *Set) replace(c Change) (next *Set, changes []events.Event, notices []string, err error) {
	if next, err = New(s.operator, policy.Request{Mode: cmp.Or(c.Mode, s.mode), Allow: c.Allow, Deny: c.Deny, AllowPrivate: c.AllowPrivate}); err != nil {
		return nil, nil, nil, err
	}
	if next.mode != s.mode {
		reason := map[policy.Mode]events.Reason{policy.Allowlist: events.Revoked, policy.Public: events.Granted}[next.mode]
		changes = append(changes, events.Event{Type: events.PolicyChanged, Reason: reason, Message: "the mode is now " + next.mode.String()})
	}
	before, after := s.AllowRules(), next.AllowRules()
	return next, slices.Concat(changes,
		changed(events.Revoked, without(before, after), "revoked %s"),
		changed(events.Granted, without(after, before), "allowed %s"),
		changed(events.Denied, without(next.deny, s.deny), "denied %s"),
		changed(events.Granted, without(s.deny, next.deny), "no longer denied %s"),
		changed(events.Granted, without(next.private, s.private), "lifted the address guard for %s"),
		changed(events.Revoked, without(s.private, next.private), "restored the address guard for %s"),
	), next.notices(c), nil
}

// without returns those of list that others lacks.
func without[T comparable](list, others []T) []T {
	return union(slices.Clip(others), list)[len(others):]
}

// checkChange checks what a change adds against the operator's present policy.
func (s *Set) checkChange(c Change, fits func(*policy.Policy) error) error {
	switch {
	case s.mode == policy.None:
		return errdefs.New(errdefs.InvalidArgument, "sandbox", "the network mode is none, which lasts for the sandbox's life; launch one with %w", advice.Field("network.mode", "allowlist"))
	case c.For < 0:
		return errdefs.New(errdefs.InvalidArgument, "duration", "%s is negative", c.For)
	case c.For > 0 && len(c.Allow) == 0:
		return errdefs.New(errdefs.InvalidArgument, "duration", "only allow rules can be temporary, and there are none")
	}
	op := s.operator
	if len(c.Allow)+len(c.AllowPrivate) == 0 {
		op.Ceiling = policy.Ceiling{} // closing is permitted even in a mode that no longer is
	}
	added, err := policy.New(op, policy.Request{Mode: max(cmp.Or(c.Mode, s.inForce.mode), policy.Allowlist), Allow: c.Allow, Deny: c.Deny, AllowPrivate: c.AllowPrivate})
	if err != nil || len(c.Allow) == 0 {
		return err
	}
	return fits(added)
}

func (s *Set) revoke(rules []policy.Rule) error {
	found := make(map[policy.Rule]bool, len(rules))
	for _, r := range rules {
		found[r] = false
	}
	s.allow = slices.DeleteFunc(s.allow, func(g grant) bool {
		_, ok := found[g.rule]
		if ok {
			found[g.rule] = true
		}
		return ok
	})
	for i, r := range rules {
		if found[r] {
			continue
		}
		field := fmt.Sprintf("revoke[%d]", i)
		if slices.Contains(s.operator.Floor, r) {
			return errdefs.New(errdefs.PolicyConflict, field, "%q is in the operator's floor, which no caller can remove", r)
		}
		if j := slices.IndexFunc(s.allow, func(g grant) bool { return g.rule.Covers(r) || r.Covers(g.rule) }); j >= 0 {
			return errdefs.New(errdefs.InvalidArgument, field, "%q is not one of the sandbox's allow rules; revoke %q, or add a deny rule", r, s.allow[j].rule)
		}
		return errdefs.New(errdefs.InvalidArgument, field, "%q is not one of the sandbox's allow rules", r)
	}
	return nil
}

// notices says where a change has less effect than its author may think.
func (s *Set) notices(c Change) (notices []string) {
	allow := slices.Concat(s.operator.Floor, s.AllowRules())
	for _, r := range First(c.Revoke) {
		if slices.Contains(c.Allow, r) {
			continue
		}
		if i := slices.IndexFunc(allow, func(kept policy.Rule) bool { return kept.Covers(r) }); i >= 0 {
			notices = append(notices, fmt.Sprintf("%q is still allowed, by %q", r, allow[i]))
		} else if i := slices.IndexFunc(allow, r.Covers); i >= 0 {
			notices = append(notices, fmt.Sprintf("part of %q is still allowed, by %q", r, allow[i]))
		} else if s.inForce.mode == policy.Public && r.Protocol() == policy.TCP && r.Kind() != policy.KindLoopback {
			notices = append(notices, fmt.Sprintf("the mode public still allows what is public in %q; add a deny rule to close it", r))
		}
	}
	for _, r := range First(c.Allow) {
		if i := slices.IndexFunc(s.deny, func(d policy.Rule) bool { return d.Covers(r) }); i >= 0 {
			notices = append(notices, fmt.Sprintf("%q has no effect, because the deny rule %q wins", r, s.deny[i]))
		}
	}
	return append(notices, s.policy.IdleRules(First(c.Allow))...)
}

// First returns the first MaxListed items.
func First[T any](items []T) []T { return items[:min(len(items), MaxListed)] }

// changed returns an event for each of the first few items, and one for the rest.
func changed[T fmt.Stringer](reason events.Reason, items []T, format string) (changes []events.Event) {
	for _, item := range First(items) {
		changes = append(changes, events.Event{Type: events.PolicyChanged, Reason: reason, Rule: item.String(), Message: fmt.Sprintf(format, item)})
	}
	if rest := len(items) - len(changes); rest > 0 {
		changes = append(changes, events.Event{Type: events.PolicyChanged, Reason: reason, Message: fmt.Sprintf(format, fmt.Sprint(rest, " more"))})
	}
	return changes
}

// WithoutExpired returns the set less the rules that have expired by now, and events
// that say so. If there are none it returns s.
func (s *Set) WithoutExpired(now time.Time) (*Set, []events.Event, error) {
	next := s.clone()
	ended := next.dropExpired(now)
	if len(ended) == 0 {
		return s, nil, nil
	}
	changes, err := next.compileWithout(ended)
	return next, changes, err
}

// dropExpired removes and returns the grants whose time is up.
func (s *Set) dropExpired(now time.Time) (ended []policy.Rule) {
	s.allow = slices.DeleteFunc(s.allow, func(g grant) bool {
		over := !g.expires.IsZero() && !g.expires.After(now)
		if over {
			ended = append(ended, g.rule)
		}
		return over
	})
	return ended
}

// compileWithout compiles the set after dropExpired has removed ended, and returns
// events for the removals.
func (s *Set) compileWithout(ended []policy.Rule) ([]events.Event, error) {
	changes := changed(events.Expired, ended, "the grant of %s expired")
	err := s.compile()
	if err != nil && len(ended) > 0 {
		// A wide grant can join more ranges than a policy may have apart. It has to
		// end all the same, and there is no telling which of them matter least.
		changes = append(changes, events.Event{Type: events.PolicyChanged, Reason: events.Revoked,
			Message: fmt.Sprintf("revoked every allow rule, as they are too many without the expired grant: %v", err)})
		s.allow = nil
		err = s.compile()
	}
	return changes, err
}
