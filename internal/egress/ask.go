package egress

import (
	"cmp"
	"context"
	"errors"
	"iter"
	"maps"
	"slices"
	"time"

	"github.com/cordon/cordon/internal/egress/explain"
	"github.com/cordon/cordon/internal/egress/gatewayproc"
	"github.com/cordon/cordon/internal/egress/store"
	"github.com/cordon/cordon/internal/model/errdefs"
	"github.com/cordon/cordon/internal/model/events"
	"github.com/cordon/cordon/internal/model/gatewaymsg"
	"github.com/cordon/cordon/internal/model/policy"
	"github.com/cordon/cordon/internal/nft"
	"github.com/cordon/cordon/internal/process/keeper"
)

// maxRejections bounds the rejections that are remembered for a sandbox's life.
const maxRejections = 4096

// An Ask is a destination whose connections are held for an answer.
type Ask struct {
	Host string
	Port uint16
	// Expires is when they are refused for lack of one.
	Expires time.Time
}

type ask struct {
	target  policy.Target
	expires time.Time
	timer   *time.Timer
	calls   []uint64 // one for each held connection of the running gateway
}

// An askTable has a sandbox's open asks and the answers that are still in effect.
// Network.mu guards it, since it changes together with the rules.
type askTable struct {
	open []*ask // oldest first
	held int
	// admitted counts the live connections that were approved for now. The
	// firewall lets their destination through for as long as there are any, and
	// it is the gateway that holds new connections to it.
	admitted map[policy.Target]int
	// inherited has the destinations that an earlier supervisor admitted. Each has
	// a count of one in admitted until the gateway has said what is left of them.
	inherited map[policy.Target]bool
	rejected  map[policy.Target]bool
}

func admittedRecords() keeper.Record[store.Target] {
	return keeper.Record[store.Target]{Name: "admitted/", Version: 1}
}

func rejectedRecords() keeper.Record[store.Target] {
	return keeper.Record[store.Target]{Name: "rejected/", Version: 1}
}

func newAskTable() askTable {
	return askTable{admitted: map[policy.Target]int{}, inherited: map[policy.Target]bool{}, rejected: map[policy.Target]bool{}}
}

// load reads the answers that an earlier supervisor saved.
func (t *askTable) load(s *store.Store) error {
	return errors.Join(
		store.Each(s, admittedRecords(), func(k store.Target) { t.admitted[k.Target()], t.inherited[k.Target()] = 1, true }),
		store.Each(s, rejectedRecords(), func(k store.Target) { t.rejected[k.Target()] = true }))
}

func (t *askTable) admittedTargets() iter.Seq[policy.Target] { return maps.Keys(t.admitted) }

// abandon drops the open asks without answering them.
func (t *askTable) abandon() {
	for _, a := range t.open {
		a.timer.Stop()
	}
	t.open, t.held = nil, 0
}

// Asks returns what awaits an answer, oldest first.
func (n *Network) Asks() []Ask {
	n.mu.Lock()
	defer n.mu.Unlock()
	var asks []Ask
	for _, a := range n.asks.open {
		asks = append(asks, Ask{Host: a.target.Host(), Port: a.target.Port, Expires: a.expires})
	}
	return asks
}

// Answer settles the ask for a host and port, or with port 0 all those for the
// host. The answer holds for the held connections, or with always for the
// sandbox's life.
func (n *Network) Answer(ctx context.Context, host string, port uint16, approve, always bool) error {
	defer n.store.Sync() // so that the answer outlasts the supervisor
	n.changeMu.Lock()
	defer n.changeMu.Unlock()
	if err := ctx.Err(); err != nil {
		return err
	}
	wanted, _ := policy.ParseHost(host, port)
	n.mu.Lock()
	matches := slices.DeleteFunc(slices.Clone(n.asks.open), func(a *ask) bool {
		return a.target.Name != wanted.Name || a.target.Addr != wanted.Addr || port != 0 && a.target.Port != port
	})
	if len(matches) == 0 {
		n.mu.Unlock()
		return errdefs.New(errdefs.AskNotFound, "host", "no connection to %.300q is waiting for an answer", explain.Describe(wanted))
	}
	if !approve || !always {
		defer n.mu.Unlock()
		return n.answer(matches, approve, always)
	}
	n.mu.Unlock()

	// The change settles every ask that it covers.
	var change Change
	for _, a := range matches {
		change.Allow = append(change.Allow, policy.Suggest([]policy.Target{a.target})...)
	}
	_, err := n.update(change)
	return err
}

// answer approves or rejects asks, for this time or as a lasting rejection. The caller
// holds n.mu.
func (n *Network) answer(asks []*ask, approve, always bool) error {
	if always && len(n.asks.rejected)+len(asks) > maxRejections {
		return errdefs.New(errdefs.QuotaExceeded, "always", "%d rejections are remembered already; add a deny rule instead", len(n.asks.rejected))
	}
	for _, a := range asks {
		t := a.target
		if approve {
			if err := n.admit(a); err != nil {
				return err
			}
			continue
		}
		if always {
			n.asks.rejected[t] = true
			n.store.Check(rejectedRecords().At(store.Key(t)).Save(n.store.Bucket(), store.TargetOf(t)))
		}
		n.refuseAsk(a, n.explainer().Unapproved(t, events.Rejected, "was rejected"))
	}
	return nil
}

// askable reports whether an answer could allow t, which may be a lookup. The caller
// holds n.mu.
func (n *Network) askable(t policy.Target) bool {
	if !n.cfg.Ask || n.cfg.Quiet.Has(t) || t.Name == policy.Localhost || n.cfg.StandIns.Contains(t.Addr) || n.rules.Decide(t).Source != policy.SourceNoMatch {
		return false
	}
	return n.rules.Approvable(t)
}

// hold handles OpAsk. It replies at once, or when the ask is settled.
func (n *Network) hold(session *gatewayproc.Session, r gatewaymsg.Request) error {
	t := r.Target
	n.mu.Lock()
	defer n.mu.Unlock()
	if known := n.firewall.StandIn(t.Name).IsValid(); !n.cfg.Ask || t.Protocol != policy.TCP || t.Port == 0 || !known && !t.Addr.IsValid() {
		return errors.New("nothing of the kind can be held")
	}
	if len(n.asks.admitted) >= gatewaymsg.MaxConnections {
		return errors.New("more admitted connections than can be open")
	}
	i := slices.IndexFunc(n.asks.open, func(a *ask) bool { return a.target == t })
	switch {
	case n.rules.Policy().Decide(t).Allowed:
		n.countAdmitted(t, 1)
		replyAfterKeeper(session, gatewaymsg.Reply{ID: r.ID, OK: true})
		return nil
	case n.closed || !n.askable(t):
		n.cfg.Record(n.explainer().RefusedByRules(t))
	case n.asks.rejected[t]:
		n.cfg.Record(n.explainer().Unapproved(t, events.Rejected, "was rejected for the sandbox's life"))
	case n.asks.held == nft.MaxHeld || i < 0 && len(n.asks.open) == MaxAsks:
		n.cfg.Record(n.explainer().Unapproved(t, events.LimitReached, "was refused, as too many connections await an answer"))
	default:
		// A connection that was held under an earlier supervisor has less time left.
		left := min(cmp.Or(r.Left, n.cfg.AskTimeout), n.cfg.AskTimeout)
		if i < 0 {
			i = len(n.asks.open)
			n.openAsk(t, left)
		} else if a := n.asks.open[i]; left < time.Until(a.expires) {
			a.expires = time.Now().Add(left)
			a.timer.Reset(left)
		}
		n.asks.open[i].calls = append(n.asks.open[i].calls, r.ID)
		n.asks.held++
		return nil
	}
	session.Reply(gatewaymsg.Reply{ID: r.ID})
	return nil
}

// openAsk adds an ask for t, which is refused after left. The caller holds n.mu.
func (n *Network) openAsk(t policy.Target, left time.Duration) {
	a := &ask{target: t, expires: time.Now().Add(left)}
	a.timer = n.after(left, func() {
		n.mu.Lock()
		defer n.mu.Unlock()
		if slices.Contains(n.asks.open, a) {
			n.refuseAsk(a, n.explainer().Unapproved(t, events.NoAnswer, "got no answer in "+n.cfg.AskTimeout.String()))
		}
	})
	n.asks.open = append(n.asks.open, a)
	e := explain.About(t, events.Asked, "a connection to %s is waiting for an answer", t)
	e.SuggestedRule = n.explainer().RefusedByRules(t).SuggestedRule
	n.cfg.Record(e)
}

// admit lets an ask's held connections through. The caller holds n.mu.
func (n *Network) admit(a *ask) error {
	t, d := a.target, n.rules.Policy().Decide(a.target)
	if !d.Allowed {
		if err := n.firewall.SetApproved(t, true); err != nil {
			return err
		}
	}
	n.countAdmitted(t, len(a.calls))
	e := explain.About(t, events.Answered, "the connection to %s was approved", t)
	e.Reason, e.Rule = events.Approved, d.Rule.String()
	n.cfg.Record(e)
	n.closeAsk(a, gatewaymsg.Reply{OK: true, Approved: !d.Allowed})
	return nil
}

// refuseAsk refuses an ask's held connections, and records why. The caller holds n.mu.
func (n *Network) refuseAsk(a *ask, refused events.Event) {
	answered := explain.About(a.target, events.Answered, "%s", refused.Message)
	answered.Reason = events.Rejected
	if refused.Reason == events.NoAnswer {
		answered.Reason = events.NoAnswer
	}
	refused.Count = uint64(len(a.calls))
	n.cfg.Record(answered)
	n.cfg.Record(refused)
	n.closeAsk(a, gatewaymsg.Reply{})
}

// closeAsk removes an ask, and sends reply for each of its connections. The caller
// holds n.mu.
func (n *Network) closeAsk(a *ask, reply gatewaymsg.Reply) {
	a.timer.Stop()
	n.asks.open = slices.DeleteFunc(n.asks.open, func(open *ask) bool { return open == a })
	n.asks.held -= len(a.calls)
	for _, reply.ID = range a.calls {
		replyAfterKeeper(n.gateway.Session, reply)
	}
}

// settleAsks answers the asks that a policy change has decided. The caller holds n.mu.
func (n *Network) settleAsks() {
	for _, a := range slices.Clone(n.asks.open) {
		if n.rules.Policy().Decide(a.target).Allowed {
			_ = n.admit(a) // it fails only on the firewall, which allows this already
		} else if !n.askable(a.target) {
			n.refuseAsk(a, n.explainer().RefusedByRules(a.target))
		}
	}
}

// countAdmitted changes the number of approved connections to t. When the last one
// ends, the firewall closes again. The caller holds n.mu.
func (n *Network) countAdmitted(t policy.Target, delta int) {
	if n.asks.admitted[t] == 0 {
		n.store.Check(admittedRecords().At(store.Key(t)).Save(n.store.Bucket(), store.TargetOf(t)))
	}
	if n.asks.admitted[t] += delta; n.asks.admitted[t] > 0 {
		return
	}
	delete(n.asks.admitted, t)
	delete(n.asks.inherited, t)
	admittedRecords().At(store.Key(t)).Delete(n.store.Bucket())
	if !n.closed && n.rules.Undecided(t) {
		// If it stays, the gateway still holds new connections, and the next
		// policy change removes it.
		if err := n.firewall.SetApproved(t, false); err != nil {
			n.cfg.Log.Error("cannot remove an approval from the firewall", "error", err)
		}
	}
}

// release handles OpRelease.
func (n *Network) release(t policy.Target) error {
	n.mu.Lock()
	defer n.mu.Unlock()
	if n.asks.admitted[t] == 0 {
		return errors.New("no such connection was admitted")
	}
	n.countAdmitted(t, -1)
	return nil
}

// readmit handles OpReadmit.
func (n *Network) readmit(t policy.Target, count int) error {
	n.mu.Lock()
	defer n.mu.Unlock()
	if !n.asks.inherited[t] || count < 1 || count > gatewaymsg.MaxConnections {
		return errors.New("no such connections were admitted")
	}
	delete(n.asks.inherited, t)
	n.countAdmitted(t, count-1)
	return nil
}

// forgetInherited drops the approvals whose connections ended while there was no
// supervisor. The caller holds n.mu.
func (n *Network) forgetInherited() {
	for t := range n.asks.inherited {
		delete(n.asks.inherited, t)
		n.countAdmitted(t, -1)
	}
}

// forgetAsks drops the held and admitted connections of a gateway that has ended. The
// caller holds n.mu.
func (n *Network) forgetAsks() {
	for _, a := range n.asks.open {
		e := explain.About(a.target, events.Answered, "the connection to %s ended with the gateway", a.target)
		e.Reason = events.NoAnswer
		n.cfg.Record(e)
	}
	n.asks.abandon()
	for t, count := range n.asks.admitted {
		n.countAdmitted(t, -count)
	}
}
