package egress

import (
	"context"
	"errors"
	"reflect"

	"github.com/cordon/cordon/internal/egress/gatewayproc"
	"github.com/cordon/cordon/internal/egress/ruleset"
	"github.com/cordon/cordon/internal/model/events"
	"github.com/cordon/cordon/internal/model/gatewaymsg"
	"github.com/cordon/cordon/internal/model/httpproxy"
	"github.com/cordon/cordon/internal/model/policy"
)

// SetOperator replaces the operator's policy and proxy. When it returns, whatever
// they no longer permit has been cut.
func (n *Network) SetOperator(ctx context.Context, op policy.Operator, proxy *httpproxy.Proxy) error {
	n.changeMu.Lock()
	defer n.changeMu.Unlock()
	if err := errors.Join(ctx.Err(), op.Validate()); err != nil {
		return err
	}
	old := n.currentRules()
	if reflect.DeepEqual(n.cfg.Proxy, proxy) && old.HasOperator(op) {
		return nil
	}
	next, err := old.WithOperator(op)
	if err != nil {
		return err
	}
	withdrawals := next.Withdrawals(old, n.cfg.Broker.upstream(), n.cfg.Routes)
	if err := n.commit(next, nil, append([]events.Event{ruleset.Reloaded()}, withdrawals...)); err != nil {
		return err
	}

	n.mu.Lock()
	n.cfg.Proxy = proxy
	running := n.gateway
	if running == nil {
		n.mu.Unlock()
		return nil
	}
	n.sendOperatorLimits(running)
	acked := running.SendForAck(next.Order())
	n.mu.Unlock()
	running.AwaitAck(acked, ackTimeout(next))
	return nil
}

// sendOperatorLimits sends a gateway what the operator decides beside the rules: the
// proxy, and which of the broker, routes and approvals may go on. The caller holds n.mu.
func (n *Network) sendOperatorLimits(g *gatewayproc.Gateway) {
	g.SendUpstreams(gatewaymsg.Upstreams{Proxy: n.cfg.Proxy, NoBroker: n.rules.ForbidsBroker(n.cfg.Broker.upstream())})
	n.cutApprovals(g)
	if len(n.cfg.Routes) > 0 {
		g.Send(n.routesOrder())
	}
}

// cutApprovals has the gateway end the connections that an answer let through and
// the ceiling no longer permits. Only a rule ends such a connection, so the gateway
// gets a deny rule for a moment. The caller holds n.mu.
func (n *Network) cutApprovals(g *gatewayproc.Gateway) {
	var barred []policy.Target
	for t := range n.asks.admitted {
		if n.rules.Undecided(t) && !n.rules.Approvable(t) {
			barred = append(barred, t)
		}
	}
	if len(barred) == 0 {
		return
	}
	denying := n.rules.Order()
	for _, t := range barred {
		denying.Policy.Deny = append(denying.Policy.Deny, policy.Suggest([]policy.Target{t})...)
	}
	g.Send(denying)
	g.Send(n.rules.Order())
}
