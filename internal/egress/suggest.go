package egress

import (
	"cmp"
	"fmt"
	"maps"
	"net/netip"
	"slices"

	"github.com/cordon/cordon/internal/model/events"
	"github.com/cordon/cordon/internal/model/policy"
)

const (
	// maxHistory bounds the destinations that are kept for Suggest.
	maxHistory = 4096
	// maxPrivate bounds the private addresses, at what a spec can hold.
	maxPrivate = 256
)

// A history is the record of what a sandbox tried to reach.
type history struct {
	// targets holds, for a destination that no grant would open, the reason.
	targets    map[policy.Target]string
	private    map[netip.Addr]bool
	incomplete bool
	bare       *policy.Policy
	bucket     bucket
}

func (h *history) saw(t policy.Target) { h.bar(t, "") }

func (h *history) bar(t policy.Target, why string) {
	if !hasHost(t) {
		h.miss() // a flood was folded
		return
	}
	if h.targets == nil {
		h.targets = map[policy.Target]string{}
	}
	lookup := policy.Target{Name: t.Name}
	if _, known := h.targets[lookup]; known && t.Protocol != 0 {
		// A connection says more than the lookup before it.
		delete(h.targets, lookup)
		defer h.bucket.Delete(targetName(keptTried, lookup))
	}
	switch old, known := h.targets[t]; {
	case !known && len(h.targets) >= maxHistory:
		h.miss()
	case !known || old != why:
		h.targets[t] = why
		h.bucket.note(targetName(keptTried, t), keptAttempt{keptTargetOf(t), why})
	}
}

func (h *history) miss() {
	if !h.incomplete {
		h.incomplete = true
		h.bucket.note(keptIncomplete, true)
	}
}

func (h *history) needs(addr netip.Addr) {
	if h.private == nil {
		h.private = map[netip.Addr]bool{}
	}
	switch {
	case h.private[addr]:
	case len(h.private) == maxPrivate:
		h.miss()
	default:
		h.private[addr] = true
		h.bucket.note(keptPrivate+addr.String(), addr)
	}
}

// ungranted returns a policy with no rule and no grant.
func (h *history) ungranted() *policy.Policy {
	if h.bare == nil {
		h.bare, _ = policy.New(policy.Operator{}, policy.Request{}) // there is nothing in it to refuse
	}
	return h.bare
}

// Suggest returns the smallest allowlist, and the private addresses, that cover
// what the sandbox reached or was refused. Hosts of the operator's floor need no
// rule. What no grant would open is left out, with a notice. It works after Close.
func (n *Network) Suggest() (allow, allowPrivate, notices []string) {
	n.mu.Lock()
	defer n.mu.Unlock()
	h, grantor := &n.history, n.rules.grantor()

	var wanted []policy.Target
	var rules []policy.Rule
	var omitted []string
	connected := map[string]bool{}
	for t := range h.targets {
		connected[t.Name] = connected[t.Name] || t.Protocol != 0
	}
	for t, barred := range h.targets {
		d := n.rules.decide(t)
		if d.Source == policy.SourceFloor || t.Protocol == 0 && connected[t.Name] {
			continue
		}
		rule, permitted := grantor.Rule(t)
		switch e := n.whyNot(t); {
		case barred != "":
			omitted = append(omitted, barred)
		case e.Reason != events.NotAllowed || !d.Allowed && e.SuggestedRule == "":
			omitted = append(omitted, e.Message)
		case !permitted:
			omitted = append(omitted, fmt.Sprintf("the operator does not permit a rule for %s", t))
		case t.Protocol == 0:
			rules = append(rules, rule)
		default:
			wanted = append(wanted, t)
		}
	}
	for _, merged := range policy.Suggest(wanted) {
		if grantor.Permits(merged) {
			rules = append(rules, merged)
			continue
		}
		// Scattered ports became one range, with gaps that the ceiling lacks.
		for _, t := range wanted {
			if rule, _ := grantor.Rule(t); merged.Covers(rule) {
				rules = append(rules, rule)
			}
		}
	}
	slices.SortFunc(rules, func(a, b policy.Rule) int {
		return cmp.Or(cmp.Compare(a.Kind(), b.Kind()), cmp.Compare(a.Host(), b.Host()),
			cmp.Compare(a.Protocol(), b.Protocol()), cmp.Compare(a.Ports().First, b.Ports().First))
	})
	for _, r := range rules {
		allow = append(allow, r.String())
	}
	for _, addr := range slices.SortedFunc(maps.Keys(h.private), netip.Addr.Compare) {
		if grantor.PermitsPrivate(addr) {
			allowPrivate = append(allowPrivate, addr.String())
		} else {
			omitted = append(omitted, fmt.Sprintf("the operator does not permit the private address %s", addr))
		}
	}
	return allow, allowPrivate, h.notices(omitted)
}

func (h *history) notices(omitted []string) (notices []string) {
	slices.Sort(omitted)
	omitted = slices.Compact(omitted)
	for _, why := range first(omitted) {
		notices = append(notices, "left out: "+why)
	}
	if rest := len(omitted) - len(notices); rest > 0 {
		notices = append(notices, fmt.Sprintf("left out: %d more that no rule would allow", rest))
	}
	if h.incomplete {
		notices = append(notices, "the list is incomplete: the sandbox tried more destinations than are recorded")
	}
	return notices
}
