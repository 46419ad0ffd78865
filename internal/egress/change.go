package egress

import (
	"context"
	"errors"
	"fmt"
	"net/netip"
	"slices"
	"time"

	"github.com/cordon/cordon/internal/child/gateway"
	"github.com/cordon/cordon/internal/model/errdefs"
	"github.com/cordon/cordon/internal/model/events"
	"github.com/cordon/cordon/internal/model/policy"
)

const (
	// A gateway that has not applied a policy in this time is killed.
	ackTimeout        = time.Second
	ackTimeoutPerRule = 200 * time.Microsecond

	// maxListed bounds the notices and events of each sort that one change makes.
	maxListed = 16
	// retryDelay is the wait before another attempt to remove an expired grant.
	retryDelay = time.Second
)

// A Change edits a sandbox's own rules. Revocations come first, so a rule can be
// replaced.
type Change struct {
	Allow, Revoke, Deny []policy.Rule
	AllowPrivate        []netip.Prefix
	// For is how long the rules in Allow last. Zero is the sandbox's life.
	For time.Duration
}

// Update applies all of a change or none of it. When it returns, connections
// that are no longer allowed have been cut.
func (n *Network) Update(ctx context.Context, c Change) (notices []string, err error) {
	n.changeMu.Lock()
	defer n.changeMu.Unlock()
	if err := ctx.Err(); err != nil {
		return nil, err
	}
	return n.update(c)
}

// update needs n.changeMu held.
func (n *Network) update(c Change) (notices []string, err error) {
	next := n.draft()
	if err := n.checkChange(next, c); err != nil {
		return nil, requestError("", err)
	}
	if err := next.revoke(c.Revoke); err != nil {
		return nil, err
	}
	var expires time.Time
	lasting := ""
	if c.For > 0 {
		expires, lasting = time.Now().Add(c.For), " for "+c.For.String()
	}
	for _, r := range first(next.grant(c.Allow, expires)) {
		notices = append(notices, fmt.Sprintf("%q was already allowed for longer, and still is", r))
	}
	next.deny, next.private = union(next.deny, c.Deny), union(next.private, c.AllowPrivate)
	if err := next.compile(); err != nil {
		if e, ok := errors.AsType[*policy.Error](err); ok {
			e.Index = -1 // it counts in the sandbox's list, not in the request's
		}
		return nil, requestError("", err)
	}
	news := slices.Concat(
		changed(events.Revoked, c.Revoke, "revoked %s"),
		changed(events.Granted, c.Allow, "allowed %s"+lasting),
		changed(events.Denied, c.Deny, "denied %s"),
		changed(events.Granted, c.AllowPrivate, "lifted the address guard for %s"),
	)
	if err := n.commit(next, c.Allow, news); err != nil {
		return nil, requestError("", err)
	}
	return append(notices, next.surprises(c)...), nil
}

// draft returns a copy of the rules to edit.
func (n *Network) draft() *ruleset {
	n.mu.Lock()
	defer n.mu.Unlock()
	return n.rules.clone()
}

// checkChange holds what a change adds to the operator's present policy.
func (n *Network) checkChange(s *ruleset, c Change) error {
	switch {
	case s.mode == policy.None:
		return errdefs.New(errdefs.InvalidArgument, "sandbox", "the network mode is none, which lasts for the sandbox's life; launch one with --network allowlist")
	case c.For < 0:
		return errdefs.New(errdefs.InvalidArgument, "duration", "%s is negative", c.For)
	case c.For > 0 && len(c.Allow) == 0:
		return errdefs.New(errdefs.InvalidArgument, "duration", "only allow rules can be temporary, and there are none")
	}
	op := s.operator
	if len(c.Allow)+len(c.AllowPrivate) == 0 {
		op.Ceiling = policy.Ceiling{} // closing is permitted even in a mode that no longer is
	}
	added, err := policy.New(op, policy.Request{Mode: max(s.inForce.mode, policy.Allowlist), Allow: c.Allow, Deny: c.Deny, AllowPrivate: c.AllowPrivate})
	if err != nil || len(c.Allow) == 0 {
		return err
	}
	return n.checkFits(added)
}

func (s *ruleset) revoke(rules []policy.Rule) error {
	doomed := make(map[policy.Rule]bool, len(rules))
	for _, r := range rules {
		doomed[r] = false
	}
	s.allow = slices.DeleteFunc(s.allow, func(g grant) bool {
		_, ok := doomed[g.rule]
		if ok {
			doomed[g.rule] = true
		}
		return ok
	})
	for i, r := range rules {
		if doomed[r] {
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

// surprises says where a change has less effect than its author may think.
func (s *ruleset) surprises(c Change) (notices []string) {
	allow := slices.Concat(s.operator.Floor, s.allowRules())
	for _, r := range first(c.Revoke) {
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
	for _, r := range first(c.Allow) {
		if i := slices.IndexFunc(s.deny, func(d policy.Rule) bool { return d.Covers(r) }); i >= 0 {
			notices = append(notices, fmt.Sprintf("%q has no effect, because the deny rule %q wins", r, s.deny[i]))
		}
	}
	return notices
}

func first[T any](items []T) []T { return items[:min(len(items), maxListed)] }

// changed returns an event for each of the first few items, and one for the rest.
func changed[T fmt.Stringer](reason events.Reason, items []T, format string) (news []events.Event) {
	for _, item := range first(items) {
		news = append(news, events.Event{Type: events.PolicyChanged, Reason: reason, Rule: item.String(), Message: fmt.Sprintf(format, item)})
	}
	if rest := len(items) - len(news); rest > 0 {
		news = append(news, events.Event{Type: events.PolicyChanged, Reason: reason, Message: fmt.Sprintf(format, fmt.Sprint(rest, " more"))})
	}
	return news
}

// expire removes the temporary grants whose time is up.
func (n *Network) expire() {
	n.changeMu.Lock()
	defer n.changeMu.Unlock()
	next := n.draft()
	var err error
	if ended := next.dropLapsed(); len(ended) > 0 {
		var news []events.Event
		if news, err = next.compileWithout(ended); err == nil {
			err = n.commit(next, nil, news)
		}
	}
	n.mu.Lock()
	defer n.mu.Unlock()
	if err != nil && !n.closed {
		n.cfg.Log.Error("cannot remove an expired grant", "error", err)
		n.expiry = n.after(retryDelay, n.expire)
	} else if !n.closed {
		n.awaitExpiry() // for an end that was adopted follows the wall clock, which may step
	}
}

// awaitExpiry sets the timer for the next grant to end. The caller holds n.mu.
func (n *Network) awaitExpiry() {
	if n.expiry != nil {
		n.expiry.Stop()
	}
	if at := n.rules.nextExpiry(); !at.IsZero() {
		n.expiry = n.after(time.Until(at), n.expire)
	}
}

// dropLapsed removes and returns the grants whose time is up.
func (s *ruleset) dropLapsed() (ended []policy.Rule) {
	now := time.Now()
	s.allow = slices.DeleteFunc(s.allow, func(g grant) bool {
		over := !g.expires.IsZero() && !g.expires.After(now)
		if over {
			ended = append(ended, g.rule)
		}
		return over
	})
	return ended
}

// compileWithout compiles what dropLapsed has left, and says what has changed.
func (s *ruleset) compileWithout(ended []policy.Rule) ([]events.Event, error) {
	news := changed(events.Expired, ended, "the grant of %s expired")
	err := s.compile()
	if err != nil && len(ended) > 0 {
		// A wide grant can join more ranges than a policy may have apart. It has to
		// end all the same, and there is no telling which of them matter least.
		news = append(news, events.Event{Type: events.PolicyChanged, Reason: events.Revoked,
			Message: fmt.Sprintf("revoked every allow rule, as they are too many without the expired grant: %v", err)})
		s.allow = nil
		err = s.compile()
	}
	return news, err
}

// commit puts a ruleset in force. It fails if one of the requested rules cannot
// work here, which no other rule can make it do. The caller holds n.changeMu.
//
// Traffic needs the consent of both the firewall and the gateway, and each goes
// from the old rules to the new in one step. So whatever passes meanwhile is
// allowed by one or the other, even if the supervisor dies in between. The new
// rules are on the bucket before either has them, and the next one finishes the change.
func (n *Network) commit(next *ruleset, requested []policy.Rule, news []events.Event) error {
	// Earlier refusals are to be explained by the rules that made them.
	n.drainRefusals()

	n.mu.Lock()
	opened, err := n.install(next, requested)
	if err != nil {
		n.mu.Unlock()
		return err
	}
	retired := n.retireLoopback(next.policy)
	for _, e := range news {
		n.cfg.Record(e)
	}
	running := n.gateway
	var acked <-chan struct{}
	if running != nil {
		for _, l := range opened {
			running.send(gateway.Order{Listen: &l.Listener}, l.file)
		}
		acked = running.sendForAck(next.order())
	}
	n.settleAsks()
	n.mu.Unlock()

	if running != nil {
		running.insist(acked, next.ackTimeout())
	}
	n.closePorts(retired) // only now, as one may still have been on its way to the gateway
	return nil
}

// order returns the message that puts s in force in a gateway.
func (s *ruleset) order() gateway.Order {
	return gateway.Order{Policy: new(s.policy.Snapshot()), Ends: s.ends()}
}

// ackTimeout returns how long a gateway may take to obey that order.
func (s *ruleset) ackTimeout() time.Duration {
	rules := len(s.inForce.allow) + len(s.deny) + len(s.operator.Floor) + len(s.operator.Deny)
	return ackTimeout + time.Duration(rules)*ackTimeoutPerRule
}

// install does the part of a commit that can fail, and returns the listeners
// that it opened. The caller holds n.mu.
func (n *Network) install(next *ruleset, requested []policy.Rule) (opened []listener, err error) {
	if n.closed {
		return nil, n.usable()
	}
	before := len(n.listeners)
	if err = n.keepRules(next); err == nil && n.sandbox != nil {
		opened, err = n.openLoopback(next.policy, requested)
	}
	if err == nil && n.tripwire != nil {
		err = n.tripwire.watch(opened)
	}
	if err == nil {
		err = n.updateFirewall(next, requested)
	}
	if err != nil {
		n.dropListenersFrom(before)
		return nil, errors.Join(err, n.keepRules(n.rules))
	}
	n.rules = next
	n.awaitExpiry()
	return opened, nil
}
