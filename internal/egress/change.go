package egress

import (
	"cmp"
	"context"
	"errors"
	"slices"
	"time"

	"github.com/cordon/cordon/internal/egress/gatewayproc"
	"github.com/cordon/cordon/internal/egress/listeners"
	"github.com/cordon/cordon/internal/egress/ruleset"
	"github.com/cordon/cordon/internal/model/events"
	"github.com/cordon/cordon/internal/model/policy"
	"github.com/cordon/cordon/internal/process/keeper"
)

const (
	// ackTimeoutPerRule is added, for each rule, to a gateway's time to apply a policy.
	ackTimeoutPerRule = 200 * time.Microsecond
	// retryDelay is the wait before another attempt to remove an expired rule.
	retryDelay = time.Second
)

func rulesRecord() keeper.Record[ruleset.Record] {
	return keeper.Record[ruleset.Record]{Name: "rules", Version: 1}
}

func (n *Network) saveRules(s *ruleset.Set) error {
	return rulesRecord().Save(n.store.Bucket(), s.Record())
}

func ackTimeout(s *ruleset.Set) time.Duration {
	return gatewayproc.AckTimeout + time.Duration(s.Len())*ackTimeoutPerRule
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

// update is Update for a caller that holds n.changeMu.
func (n *Network) update(c Change) ([]string, error) {
	next, changes, notices, err := n.currentRules().Apply(c, n.checkFits)
	if err == nil {
		err = n.commit(next, c.Allow, changes)
	}
	if err != nil {
		return nil, requestError("", err)
	}
	return notices, nil
}

// expire removes the temporary rules that have expired by now.
func (n *Network) expire(now time.Time) {
	n.changeMu.Lock()
	defer n.changeMu.Unlock()
	next, changes, err := n.currentRules().WithoutExpired(now)
	if err == nil && len(changes) > 0 {
		err = n.commit(next, nil, changes)
	}
	n.mu.Lock()
	defer n.mu.Unlock()
	if err != nil && !n.closed {
		n.cfg.Log.Error("cannot remove an expired grant", "error", err)
		n.expiry = n.after(retryDelay, n.expireNow)
	} else if !n.closed {
		n.scheduleExpiry() // an adopted expiry follows the wall clock, so its timer may fire early
	}
}

func (n *Network) expireNow() { n.expire(time.Now()) }

// scheduleExpiry sets the timer for the next grant to end. The caller holds n.mu.
func (n *Network) scheduleExpiry() {
	if n.expiry != nil {
		n.expiry.Stop()
	}
	if at := n.rules.NextExpiry(); !at.IsZero() {
		n.expiry = n.after(time.Until(at), n.expireNow)
	}
}

// commit puts a ruleset in force, and records changes as its events. It fails if one of
// the requested rules cannot work here, which no other rule can make it do. The caller
// holds n.changeMu.
//
// Traffic needs the consent of both the firewall and the gateway, and each goes
// from the old rules to the new in one step. So whatever passes meanwhile is
// allowed by one or the other, even if the supervisor dies in between. The keeper
// has the new rules first, so the next supervisor finishes the change.
func (n *Network) commit(next *ruleset.Set, requested []policy.Rule, changes []events.Event) error {
	if err := n.certify(next, n.cfg.Routes); err != nil {
		return err
	}
	old := n.currentRules()
	err := n.relayPorts(next, requested)
	if err == nil {
		err = n.saveRules(next)
	}
	n.store.Sync()
	// Earlier refusals are to be explained by the rules that made them.
	n.drainRefusals()

	n.mu.Lock()
	var opened []listeners.Listener
	if err == nil {
		opened, err = n.install(next, requested)
	}
	if err != nil {
		err = errors.Join(err, n.saveRules(n.rules), n.countPorts(len(n.rules.Policy().LoopbackPorts()), false))
		n.mu.Unlock()
		n.store.Sync()
		return errors.Join(err, n.relayPorts(old, nil))
	}
	removed := n.removeLoopback()
	if err := n.logLoopbackSYNs(); err != nil {
		n.cfg.Log.Error("a closed loopback port may now seem open", "error", err)
	}
	for _, e := range changes {
		n.cfg.Record(e)
	}
	running := n.gateway
	var acked <-chan struct{}
	if running != nil {
		n.requireInspection(running)
		n.sendListeners(running, opened)
		acked = running.SendForAck(next.Order())
	}
	n.settleAsks()
	n.mu.Unlock()

	if running != nil {
		running.AwaitAck(acked, ackTimeout(next))
	}
	listeners.ClosePorts(removed, n.store.Bucket()) // only now, as one may have been queued for the gateway
	return nil
}

// install does the part of a commit that can fail, and returns the listeners
// that it opened. The caller holds n.mu.
func (n *Network) install(next *ruleset.Set, requested []policy.Rule) ([]listeners.Listener, error) {
	if n.closed {
		return nil, n.usable()
	}
	opened, err := n.openLoopback(next, requested)
	if err != nil {
		return nil, err
	}
	if err := n.firewall.Update(next, n.asks.admittedTargets(), requested); err != nil {
		n.listeners.Remove(opened)
		listeners.ClosePorts(opened, n.store.Bucket())
		return nil, err
	}
	n.rules = next
	n.scheduleExpiry()
	return opened, nil
}

// openLoopback opens and returns the listeners that are missing for the loopback ports
// of rules. A port that the workload has taken is an error if it is among the requested
// rules, and is otherwise left to the workload. The caller holds n.mu.
func (n *Network) openLoopback(rules *ruleset.Set, requested []policy.Rule) ([]listeners.Listener, error) {
	if n.listeners == nil {
		return nil, nil
	}
	ports := rules.Policy().LoopbackPorts()
	if err := n.countPorts(len(ports), len(requested) > 0); err != nil {
		return nil, err
	}
	return n.listeners.OpenPorts(n.sandbox, ports, n.store.Bucket(), func(port uint16) error { return n.portInUse(port, requested) })
}

// countPorts sets the number of loopback ports that count against the owner's descriptors. The caller holds n.mu.
func (n *Network) countPorts(ports int, mustFit bool) error {
	if n.cfg.CountDescriptors == nil {
		return nil
	}
	// Each has a listener in both families, and the first brings the log of their SYNs.
	descriptors := func(ports int) int { return ports*len(listeners.LoopbackAddrs()) + min(ports, 1) }
	err := n.cfg.CountDescriptors(descriptors(ports)-descriptors(n.countedPorts), mustFit)
	if err == nil {
		n.countedPorts = ports
	}
	return err
}

func (n *Network) portInUse(port uint16, requested []policy.Rule) error {
	if slices.ContainsFunc(requested, func(r policy.Rule) bool { return r.Kind() == policy.KindLoopback && r.Ports().Contains(port) }) {
		return invalidAllow("port %d of localhost is in use inside the sandbox; stop what listens there, or use another port", port)
	}
	n.cfg.Log.Warn("a loopback port is in use inside the sandbox, so it does not lead to the host", "port", port)
	return nil
}

// relayPorts is openLoopback for a loopback that is the sandbox's own. The caller holds n.changeMu.
func (n *Network) relayPorts(next *ruleset.Set, requested []policy.Rule) error {
	ports := next.Policy().LoopbackPorts()
	if n.cfg.RelayPorts == nil || len(ports) == 0 && !n.mayRelay {
		return nil
	}
	n.mayRelay = true
	taken, err := n.cfg.RelayPorts(ports)
	for _, port := range taken {
		err = cmp.Or(err, n.portInUse(port, requested))
	}
	return err
}

// removeLoopback removes and returns the listeners of ports that the rules in force do
// not allow. The caller holds n.mu.
func (n *Network) removeLoopback() []listeners.Listener {
	if n.listeners == nil {
		return nil
	}
	return n.listeners.RemovePortsExcept(n.rules.Policy().LoopbackPorts())
}

// Mode returns the mode in force.
func (n *Network) Mode() policy.Mode { return n.currentRules().Policy().Mode() }
