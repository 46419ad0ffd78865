package gateway

import (
	"context"
	"errors"
	"net/netip"
	"slices"
	"sync"
	"time"

	"github.com/cordon/cordon/internal/child/gateway/sock"
	"github.com/cordon/cordon/internal/child/gateway/wire"
	"github.com/cordon/cordon/internal/model/gatewaymsg"
	"github.com/cordon/cordon/internal/model/policy"
)

// maxClaims bounds the other host names remembered for one connection. A connection that
// has named more is cut by any change of policy.
const maxClaims = 64

// A flowError is an error that is to be reported to the supervisor.
type flowError gatewaymsg.Occurrence

func (i *flowError) Error() string { return string(i.Kind) + ": " + i.Detail }

// A flow is a TCP connection or a UDP conversation, with all that is needed to check it
// against a later policy.
type flow struct {
	g          *gateway
	target     policy.Target
	broker     bool
	route      *routeFlow      // set if it is to a route's upstream
	clientPort uint16          // the workload's port, by which it is told of refusals
	answered   bool            // it was held for an ask, and the supervisor let it through
	ctx        context.Context // ends when the flow is cut
	cancel     context.CancelFunc
	// unreachable is the system's error, if dial found no server.
	unreachable error

	// These are guarded by g.mu.
	approved bool            // an answer to an ask allows it, and no rule does
	direct   bool            // it was dialled without the proxy
	addrs    []netip.Addr    // the addresses that passed the guard
	claims   []policy.Target // other hosts that were named on the wire
	relayed  bool            // its bytes pass with no look at its requests
	requests []*request      // those in progress, if it is inspected

	mu      sync.Mutex
	sockets []*sock.Socket
	// dialled is the server, if it was reached before the client was accepted and nothing uses it yet.
	dialled *sock.Socket
}

func (g *gateway) newFlow(t policy.Target) *flow {
	f := &flow{g: g, target: t}
	f.ctx, f.cancel = context.WithCancel(context.Background())
	return f
}

// admit reports whether the policy allows the flow, and if so registers the flow, so
// that later policies are applied to it.
func (f *flow) admit(approved bool) bool {
	f.g.mu.Lock()
	defer f.g.mu.Unlock()
	if f.approved = approved; !f.stillAllowed() {
		return false
	}
	f.g.flows[f] = struct{}{}
	return true
}

// own adds a socket to those that close with the flow. If the flow has been cut, the
// socket closes at once.
func (f *flow) own(s *sock.Socket) {
	f.mu.Lock()
	defer f.mu.Unlock()
	f.sockets = append(f.sockets, s)
	if f.ctx.Err() != nil {
		s.Close()
	}
}

// cut closes the flow's sockets. Unless the relay has seen both directions end,
// TCP peers get a reset.
func (f *flow) cut() {
	f.mu.Lock()
	defer f.mu.Unlock()
	f.cancel()
	for _, s := range f.sockets {
		s.Close()
	}
}

// closeLater ends a flow whose two peers have both seen the end of the stream. Its
// sockets are closed in the next batch.
func (f *flow) closeLater() {
	f.mu.Lock()
	defer f.mu.Unlock()
	f.cancel()
	for _, s := range f.sockets {
		_ = s.SetReadDeadline(time.Unix(1, 0)) // ends awaitFailure, as closing would
	}
	f.g.closer.Later(f.sockets)
	f.sockets = nil
}

// end cuts the flow and unregisters it.
func (f *flow) end() {
	f.g.trimmer.touch()
	f.cut()
	f.g.mu.Lock()
	defer f.g.mu.Unlock()
	delete(f.g.flows, f)
}

// policy returns the policy that applies to the flow: the sandbox's, with a rule added
// for a route or an approved target. The caller holds g.mu.
func (f *flow) policy() *policy.Policy {
	g := f.g
	if f.route != nil {
		return f.route.policy(g.policy)
	}
	// An approval lasts only until a rule matches the target, so revoking that rule
	// later ends this flow too.
	if f.approved = f.approved && g.policy.Decide(f.target).Source == policy.SourceNoMatch; !f.approved {
		return g.policy
	}
	if g.approved[f.target] == nil {
		snapshot := g.policy.Snapshot()
		snapshot.Allow = append(snapshot.Allow, policy.Suggest([]policy.Target{f.target})...)
		p, err := policy.Restore(snapshot)
		if err != nil {
			return g.policy // the policy has no room for another rule, so the flow is refused
		}
		if len(g.approved) == maxClaims {
			clear(g.approved)
		}
		g.approved[f.target] = p
	}
	return g.approved[f.target]
}

// stillAllowed checks all that is known of the flow against the present policy. The
// caller holds g.mu.
func (f *flow) stillAllowed() bool {
	p := f.policy()
	if !f.broker && !p.Decide(f.target).Allowed || len(f.claims) > maxClaims || !f.fitsUpstreams() {
		return false
	}
	if f.relayed && p.Inspects(f.target) || slices.ContainsFunc(f.requests, func(r *request) bool { return !p.DecideRequest(f.target, r.method, r.path).Allowed }) {
		return false
	}
	if slices.ContainsFunc(f.claims, func(t policy.Target) bool { return !f.allowsClaim(p, t) }) {
		return false
	}
	return !slices.ContainsFunc(f.addrs, func(addr netip.Addr) bool { return f.guard(p, addr) != nil })
}

// allowsClaim reports whether the flow's traffic may name another host, as in a TLS
// server name or an HTTP Host. A rule for a literal address allows every name that the
// address serves, so there only deny rules count. A host whose requests are to be
// judged one by one can only be reached by its own name.
func (f *flow) allowsClaim(p *policy.Policy, t policy.Target) bool {
	d := p.Decide(t)
	return (d.Allowed || f.target.Name == "" && !d.Denied()) && !p.Inspects(t)
}

// guard applies the address guard, and returns nil if the flow may go to addr.
func (f *flow) guard(p *policy.Policy, addr netip.Addr) *flowError {
	if f.broker || f.route.chosenByOperator() {
		if err := p.GuardBroker(f.target, addr).Err(); err != nil {
			return &flowError{Kind: gatewaymsg.UpstreamFailed, Detail: err.Error()}
		}
		return nil
	}
	own, err := f.g.own.List()
	if err != nil {
		return &flowError{Kind: gatewaymsg.UpstreamFailed, Target: f.target, Detail: "cannot list the host's own addresses: " + err.Error()}
	}
	v := p.Guard(f.target, addr, policy.GuardEnv{StandIns: f.g.config.StandIns, HostAddrs: own})
	if v.Allowed {
		return nil
	}
	refused := &flowError{Kind: gatewaymsg.RefusedByGuard, Target: f.target, Address: addr}
	if v.Class == policy.ClassHost {
		refused.Own = v.Addr
	}
	return refused
}

// guardAll returns those of addrs that pass the guard, and why the first of the
// others did not.
func (f *flow) guardAll(addrs []netip.Addr) (passed []netip.Addr, refused *flowError) {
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

// setReached notes which of the guarded addresses was reached.
func (f *flow) setReached(addr netip.Addr) {
	f.g.mu.Lock()
	defer f.g.mu.Unlock()
	f.addrs = []netip.Addr{addr}
}

// checkClaim returns an error if the flow's traffic names a host that it may not.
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
	if port == f.target.Port && t.Name == "" && (slices.Contains(f.addrs, t.Addr) || f.target.Name != "" && f.g.names.name(t.Addr) == f.target.Name) {
		return nil // the server's own address, real or as the client knows it
	}
	// A claim of "localhost" means the server's loopback, to which no rule applies.
	local := t.Name == policy.Localhost || t.Addr.IsLoopback()
	if local && f.target.Name != "" {
		return wire.UnreadableError("its " + c.Place + " is " + t.Host() + ", which is not the host that was dialled")
	}
	if !f.allowsClaim(f.policy(), t) {
		return &flowError{Kind: gatewaymsg.RefusedName, Target: t, Via: f.target, Detail: c.Place}
	}
	if len(f.claims) <= maxClaims && !slices.Contains(f.claims, t) {
		f.claims = append(f.claims, t)
	}
	return nil
}

// isFatal reports whether an error about a name on the wire ends the connection.
func (f *flow) isFatal(err error) bool {
	_, unreadable := errors.AsType[wire.UnreadableError](err)
	return err != nil && (!unreadable || f.mustBeReadable())
}

// mustBeReadable reports whether traffic whose host name cannot be read must be
// refused, because the name could be a forbidden one.
func (f *flow) mustBeReadable() bool {
	if f.target.Name != "" {
		return true
	}
	_, deny := f.g.currentPolicy().Rules()
	return slices.ContainsFunc(deny, func(e policy.Entry) bool {
		return e.Rule.Kind() == policy.KindName || e.Rule.Kind() == policy.KindWildcard
	})
}

// occurrence converts an error of the flow to a report for the supervisor.
func (f *flow) occurrence(err error) gatewaymsg.Occurrence {
	o := gatewaymsg.Occurrence{Kind: gatewaymsg.UpstreamFailed, Target: f.target, Detail: err.Error()}
	if i, ok := errors.AsType[*flowError](err); ok {
		o = gatewaymsg.Occurrence(*i)
	} else if _, ok := errors.AsType[wire.UnreadableError](err); ok {
		o.Kind = gatewaymsg.RefusedUnreadable
	}
	if f.broker && (o.Kind == gatewaymsg.RefusedHostQuota || o.Kind == gatewaymsg.RefusedTotalQuota) {
		o.Target = gatewaymsg.BrokerAccount(f.g.config.Broker)
	} else if f.broker {
		o = gatewaymsg.Occurrence{Kind: gatewaymsg.BrokerFailed, Address: o.Address, Detail: o.Detail}
	}
	return o
}

// report has an error recorded, unless it only follows from the flow being cut.
func (f *flow) report(err error) {
	if f.ctx.Err() == nil {
		o := f.occurrence(err)
		if f.g.reports.Record(o); o.Kind != gatewaymsg.UpstreamFailed && o.Kind != gatewaymsg.HungUp {
			f.tell(o)
		}
	}
}

// reportConnected reports a successful connection. It marks an address that is the host's
// own, since only an explicit rule can have allowed that.
func (f *flow) reportConnected(addr netip.Addr, detail string) {
	o := gatewaymsg.Occurrence{Kind: gatewaymsg.Connected, Target: f.target, Address: addr, Detail: detail, Route: f.route.name()}
	if own, _ := f.g.own.List(); slices.Contains(own, addr) {
		o.Own = addr
	}
	f.g.reports.Queue(o)
}
