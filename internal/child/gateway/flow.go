package gateway

import (
	"context"
	"errors"
	"net/netip"
	"slices"
	"sync"
	"time"

	"github.com/cordon/cordon/internal/child/gateway/wire"
	"github.com/cordon/cordon/internal/model/policy"
)

// maxClaims bounds the other names that are remembered of one connection. One
// that has used more is cut by any change of policy.
const maxClaims = 64

// An incident is an error that the supervisor is to hear of.
type incident Occurrence

func (i *incident) Error() string { return string(i.Kind) + ": " + i.Detail }

// A flow is a TCP connection or a UDP conversation, with everything about it
// that a later policy could object to.
type flow struct {
	g        *gateway
	target   policy.Target
	broker   bool
	route    *routeFlow      // set if it is to a route's upstream
	answered bool            // it was held, and then admitted
	ctx      context.Context // ends when the flow is cut
	cancel   context.CancelFunc

	// These are guarded by g.mu.
	approved bool            // by an answer, and by no rule
	direct   bool            // it was dialled without the proxy
	addrs    []netip.Addr    // that passed the guard
	claims   []policy.Target // other hosts that were named on the wire

	mu      sync.Mutex
	sockets []*socket
}

func (g *gateway) newFlow(t policy.Target) *flow {
	f := &flow{g: g, target: t}
	f.ctx, f.cancel = context.WithCancel(context.Background())
	return f
}

// admit reports whether the policy allows the flow, and if so makes it subject to
// every later one.
func (f *flow) admit(approved bool) bool {
	f.g.mu.Lock()
	defer f.g.mu.Unlock()
	if f.approved = approved; !f.stillAllowed() {
		return false
	}
	f.g.flows[f] = struct{}{}
	return true
}

// own makes a socket close with the flow, at once if that has been cut.
func (f *flow) own(s *socket) {
	f.mu.Lock()
	defer f.mu.Unlock()
	f.sockets = append(f.sockets, s)
	if f.ctx.Err() != nil {
		s.close()
	}
}

// cut closes the flow's sockets. Unless the relay has seen both directions end,
// TCP peers get a reset.
func (f *flow) cut() {
	f.mu.Lock()
	defer f.mu.Unlock()
	f.cancel()
	for _, s := range f.sockets {
		s.close()
	}
}

// retire is cut for a connection that both peers have seen the end of, and whose
// sockets are therefore in no hurry.
func (f *flow) retire() {
	f.mu.Lock()
	defer f.mu.Unlock()
	f.cancel()
	for _, s := range f.sockets {
		_ = s.SetReadDeadline(time.Unix(1, 0)) // ends awaitFailure, as closing would
	}
	f.g.closer.later(f.sockets)
	f.sockets = nil
}

func (f *flow) end() {
	f.g.trimmer.stir()
	f.cut()
	f.g.mu.Lock()
	defer f.g.mu.Unlock()
	delete(f.g.flows, f)
}

// policy returns what the flow is judged by. It needs g.mu held, as do the next two.
func (f *flow) policy() *policy.Policy {
	g := f.g
	if f.route != nil {
		return f.route.policy(g.policy)
	}
	// Once a rule speaks of the target, the approval has had its day: a later
	// revocation of that rule ends this flow too.
	if f.approved = f.approved && g.policy.Decide(f.target).Source == policy.SourceNoMatch; !f.approved {
		return g.policy
	}
	if g.approved[f.target] == nil {
		snapshot := g.policy.Snapshot()
		snapshot.Allow = append(snapshot.Allow, policy.Suggest([]policy.Target{f.target})...)
		p, err := policy.Restore(snapshot)
		if err != nil {
			return g.policy // which has no room for another rule, and so refuses
		}
		if len(g.approved) == maxClaims {
			clear(g.approved)
		}
		g.approved[f.target] = p
	}
	return g.approved[f.target]
}

func (f *flow) stillAllowed() bool {
	p := f.policy()
	if !f.broker && !p.Decide(f.target).Allowed || len(f.claims) > maxClaims || !f.fitsUpstreams() {
		return false
	}
	if slices.ContainsFunc(f.claims, func(t policy.Target) bool { return !f.mayName(p, t) }) {
		return false
	}
	return !slices.ContainsFunc(f.addrs, func(addr netip.Addr) bool { return f.guard(p, addr) != nil })
}

// mayName says whether another host may be named on the wire. Whoever allowed a
// literal address allowed all that it serves, so there only deny rules count.
func (f *flow) mayName(p *policy.Policy, t policy.Target) bool {
	d := p.Decide(t)
	return d.Allowed || f.target.Name == "" && !d.Denied()
}

// guard returns nil if the flow may go to addr.
func (f *flow) guard(p *policy.Policy, addr netip.Addr) *incident {
	if f.broker || f.route.chosenByOperator() {
		if err := p.GuardBroker(f.target, addr).Err(); err != nil {
			return &incident{Kind: UpstreamFailed, Detail: err.Error()}
		}
		return nil
	}
	own, err := f.g.own.list()
	if err != nil {
		return &incident{Kind: UpstreamFailed, Target: f.target, Detail: "cannot list the host's own addresses: " + err.Error()}
	}
	v := p.Guard(f.target, addr, policy.GuardEnv{StandIns: f.g.config.StandIns, HostAddrs: own})
	if v.Allowed {
		return nil
	}
	refused := &incident{Kind: RefusedByGuard, Target: f.target, Address: addr}
	if v.Class == policy.ClassHost {
		refused.Own = v.Addr
	}
	return refused
}

// screen returns those of addrs that pass the guard, and why the first of the
// others did not.
func (f *flow) screen(addrs []netip.Addr) (passed []netip.Addr, refused *incident) {
	f.g.mu.Lock()
	defer f.g.mu.Unlock()
	p := f.policy()
	for _, addr := range addrs {
		if why := f.guard(p, addr); why == nil {
			passed = append(passed, addr)
		} else if refused == nil {
			refused = why
		}
	}
	f.addrs = passed
	return passed, refused
}

// settle notes which of the screened addresses was reached.
func (f *flow) settle(addr netip.Addr) {
	f.g.mu.Lock()
	defer f.g.mu.Unlock()
	f.addrs = []netip.Addr{addr}
}

// checkClaim judges a name on the wire.
func (f *flow) checkClaim(c wire.Claim) error {
	port := f.target.Port
	if c.Port != 0 {
		port = c.Port
	}
	t, ok := policy.TargetOf(c.Host, policy.TCP, port)
	if !ok {
		return wire.UnreadableError("its " + c.Place + " is not a host name: " + c.Host)
	}
	if t == f.target {
		return nil
	}
	f.g.mu.Lock()
	defer f.g.mu.Unlock()
	if port == f.target.Port && t.Name == "" && (slices.Contains(f.addrs, t.Addr) || t.Addr == f.g.standIns[f.target.Name]) {
		return nil // the server's own address, real or as the client knows it
	}
	// On the wire, "localhost" is the server's own, which no rule is about.
	local := t.Name == policy.Localhost || t.Addr.IsLoopback()
	if local && f.target.Name != "" {
		return wire.UnreadableError("its " + c.Place + " is " + t.Host() + ", which is not the host that was dialled")
	}
	if !f.mayName(f.policy(), t) {
		return &incident{Kind: RefusedName, Target: t, Via: f.target, Detail: c.Place}
	}
	if len(f.claims) <= maxClaims && !slices.Contains(f.claims, t) {
		f.claims = append(f.claims, t)
	}
	return nil
}

// binds reports whether an error about a name on the wire ends the connection.
func (f *flow) binds(err error) bool {
	_, unreadable := errors.AsType[wire.UnreadableError](err)
	return err != nil && (!unreadable || f.mustBeReadable())
}

// mustBeReadable reports whether a name that cannot be read could be a forbidden one.
func (f *flow) mustBeReadable() bool {
	if f.target.Name != "" {
		return true
	}
	_, deny := f.g.currentPolicy().Rules()
	return slices.ContainsFunc(deny, func(e policy.Entry) bool {
		return e.Rule.Kind() == policy.KindName || e.Rule.Kind() == policy.KindWildcard
	})
}

// occurrence says what an error of the flow is to the supervisor.
func (f *flow) occurrence(err error) Occurrence {
	o := Occurrence{Kind: UpstreamFailed, Target: f.target, Detail: err.Error()}
	if i, ok := errors.AsType[*incident](err); ok {
		o = Occurrence(*i)
	} else if _, ok := errors.AsType[wire.UnreadableError](err); ok {
		o.Kind = RefusedUnreadable
	}
	if f.broker && (o.Kind == RefusedHostQuota || o.Kind == RefusedTotalQuota) {
		o.Target = BrokerAccount(f.g.config.Broker)
	} else if f.broker {
		o = Occurrence{Kind: BrokerFailed, Address: o.Address, Detail: o.Detail}
	}
	return o
}

// report has an error recorded, unless it only follows from the flow being cut.
func (f *flow) report(err error) {
	if f.ctx.Err() == nil {
		f.g.reports.record(f.occurrence(err))
	}
}

// noteConnected reports success. An address of the host's own is marked, since
// only a grant can have let it through.
func (f *flow) noteConnected(addr netip.Addr, detail string) {
	o := Occurrence{Kind: Connected, Target: f.target, Address: addr, Detail: detail, Route: f.route.name()}
	if own, _ := f.g.own.list(); slices.Contains(own, addr) {
		o.Own = addr
	}
	f.g.reports.note(o)
}
