package explain

import (
	"cmp"
	"errors"
	"fmt"
	"maps"
	"net/netip"
	"slices"
	"sync"

	"github.com/cordon/cordon/internal/egress/ruleset"
	"github.com/cordon/cordon/internal/egress/store"
	"github.com/cordon/cordon/internal/model/events"
	"github.com/cordon/cordon/internal/model/policy"
	"github.com/cordon/cordon/internal/process/keeper"
)

const (
	// MaxHistory bounds the destinations that are kept for Suggest.
	MaxHistory = 4096
	// maxPrivate bounds the private addresses, at what a spec can hold.
	maxPrivate = 256
)

// An attempt is the stored form of a destination in a History.
type attempt struct {
	store.Target
	Barred string `json:"barred,omitempty"`
}

func attemptRecords() keeper.Record[attempt] {
	return keeper.Record[attempt]{Name: "tried/", Version: 1}
}

const (
	storedPrivate store.List = "private/"
	// incompleteEntry holds true once the History has missed something.
	incompleteEntry = "incomplete"
)

// A History records what a sandbox tried to reach, for Suggest. It is safe for
// concurrent use.
type History struct {
	store *store.Store

	mu sync.Mutex
	// targets holds, for a destination that no grant would open, the reason.
	targets    map[policy.Target]string
	private    map[netip.Addr]bool // addresses that need network.allow_private
	incomplete bool
}

// NewHistory returns an empty history.
func NewHistory(s *store.Store) *History {
	return &History{store: s, targets: map[policy.Target]string{}, private: map[netip.Addr]bool{}}
}

// Load reads what an earlier supervisor saved. It comes before any other use.
func (h *History) Load() error {
	private, privateErr := storedPrivate.Load(h.store)
	for _, text := range private {
		addr, err := netip.ParseAddr(text)
		if err != nil {
			return err
		}
		h.private[addr] = true
	}
	_, err := h.store.Bucket().Get(incompleteEntry, &h.incomplete)
	return errors.Join(privateErr, store.Optional(err),
		store.Each(h.store, attemptRecords(), func(a attempt) { h.targets[a.Target.Target()] = a.Barred }))
}

// Add records a destination that was reached, or that a rule could open.
func (h *History) Add(t policy.Target) { h.add(t, "") }

// add records a destination. barred, if not empty, is why no grant would open it.
func (h *History) add(t policy.Target, barred string) {
	h.mu.Lock()
	defer h.mu.Unlock()
	if !t.HasHost() {
		h.setIncomplete() // reports about many hosts were merged
		return
	}
	b, lookup := h.store.Bucket(), policy.Target{Name: t.Name}
	if _, known := h.targets[lookup]; known && t.Protocol != 0 {
		// A connection says more than the lookup before it.
		delete(h.targets, lookup)
		defer attemptRecords().At(store.Key(lookup)).Delete(b)
	}
	switch old, known := h.targets[t]; {
	case !known && len(h.targets) >= MaxHistory:
		h.setIncomplete()
	case !known || old != barred:
		h.targets[t] = barred
		h.store.Check(attemptRecords().At(store.Key(t)).Save(b, attempt{store.TargetOf(t), barred}))
	}
}

// addPrivate records an address that the guard refuses without a grant.
func (h *History) addPrivate(addr netip.Addr) {
	h.mu.Lock()
	defer h.mu.Unlock()
	switch {
	case h.private[addr]:
	case len(h.private) == maxPrivate:
		h.setIncomplete()
	default:
		h.private[addr] = true
		storedPrivate.Put(h.store, addr.String(), addr.String())
	}
}

// setIncomplete notes that something went unrecorded. The caller holds h.mu.
func (h *History) setIncomplete() {
	if !h.incomplete {
		h.incomplete = true
		h.store.Check(h.store.Bucket().Put(incompleteEntry, true))
	}
}

// Suggest returns the smallest allowlist, and the private addresses, that cover
// what the sandbox reached or was refused. Hosts of the operator's floor need no
// rule. What no grant would open is left out, with a notice.
func (x Explainer) Suggest() (allow, allowPrivate, notices []string) {
	h, grantor := x.History, x.Rules.Grantor()
	h.mu.Lock()
	defer h.mu.Unlock()

	var wanted []policy.Target
	var rules []policy.Rule
	var omitted []string
	connected := map[string]bool{}
	for t := range h.targets {
		connected[t.Name] = connected[t.Name] || t.Protocol != 0
	}
	for t, barred := range h.targets {
		d := x.Rules.Decide(t)
		if d.Source == policy.SourceFloor || t.Protocol == 0 && connected[t.Name] {
			continue
		}
		rule, permitted := grantor.Rule(t)
		switch e := x.whyNot(t); {
		case barred != "":
			omitted = append(omitted, barred)
		case d.Rule.Binds() && x.Rules.Policy().Inspects(t):
			// The sandbox's own rules say which requests it needs, and the host's would allow all.
			rules = append(rules, slices.DeleteFunc(x.Rules.AllowRules(), func(r policy.Rule) bool { return !r.Reaches(t) || slices.Contains(rules, r) })...)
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

func (h *History) notices(omitted []string) (notices []string) {
	slices.Sort(omitted)
	omitted = slices.Compact(omitted)
	for _, why := range ruleset.First(omitted) {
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
