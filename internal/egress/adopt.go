package egress

import (
	"errors"
	"fmt"
	"time"

	"github.com/cordon/cordon/internal/egress/gatewayproc"
	"github.com/cordon/cordon/internal/egress/listeners"
	"github.com/cordon/cordon/internal/egress/ruleset"
	"github.com/cordon/cordon/internal/egress/store"
	"github.com/cordon/cordon/internal/model/events"
	"github.com/cordon/cordon/internal/model/gatewaymsg"
	"github.com/cordon/cordon/internal/model/policy"
	"github.com/cordon/cordon/internal/netns"
	"github.com/cordon/cordon/internal/process/keeper"
)

// adoptTimeout is a gateway's time to apply the state that an adoption sends. It is long,
// since every gateway is asked at once and has its backlog to send first.
const adoptTimeout = 10 * time.Second

// Keep saves the network on Config.Bucket, now and at every change, so that it outlasts
// the supervisor. It comes between Attach and Serve, and does not wait for the keeper.
func (n *Network) Keep() error {
	n.changeMu.Lock()
	defer n.changeMu.Unlock()
	n.mu.Lock()
	defer n.mu.Unlock()
	if err := n.usable(); err != nil {
		return err
	}
	n.store.Use(n.cfg.Bucket)
	n.firewall.SaveNames()
	return errors.Join(n.saveRules(n.rules), n.listeners.Save(n.cfg.Bucket), n.chargeEarlier())
}

// Adopt takes over the network that an earlier supervisor kept on cfg.Bucket,
// wherever that one stopped. The config is the launch's, but for the operator's
// policy and proxy, and has no broker's listener.
//
// When it returns, the network is serving, what the operator now forbids is cut,
// and what happened meanwhile has been passed to Record. If it fails, the network
// is lost.
func Adopt(cfg Config) (*Network, error) {
	n, err := newNetwork(cfg)
	if err == nil {
		err = n.restore()
	}
	if err == nil {
		err = n.resume()
	}
	if err != nil {
		return nil, errors.Join(fmt.Errorf("adopt the network: %w", err), n.Close())
	}
	return n, nil
}

// restore loads each component, and brings the kernel up to date with the rules.
// Nothing else uses the Network yet.
func (n *Network) restore() (err error) {
	b := n.cfg.Bucket
	n.store.Use(b)
	n.listeners = new(listeners.Set)
	if err := n.listeners.Load(b); err != nil {
		return err
	}
	stored, _, err := rulesRecord().Load(b)
	if err := errors.Join(err, n.firewall.LoadNames(), n.meter.Load(), n.history.Load(), n.asks.load(n.store)); err != nil {
		return err
	}
	if n.authority, _, err = authorityRecord().Load(b); store.Optional(err) != nil {
		return err
	}
	var changes []events.Event
	if n.rules, changes, err = ruleset.Restore(stored, n.cfg.Operator); err != nil {
		return err
	}
	if err := n.restoreSandbox(); err != nil {
		return err
	}
	if n.rules.Mode() != policy.None || n.cfg.OwnStack {
		if err := n.restoreOuter(); err != nil {
			return err
		}
	}
	if err := n.saveRules(n.rules); err != nil {
		return err
	}
	n.mayRelay = true
	if _, err := n.openLoopback(n.rules, nil); err != nil {
		return err
	}
	listeners.ClosePorts(n.removeLoopback(), b)
	if err := n.logLoopbackSYNs(); err != nil {
		return err
	}
	for _, e := range append(changes, n.rules.Withdrawals(nil, n.cfg.Broker.upstream(), n.cfg.Routes)...) {
		n.cfg.Record(e)
	}
	return nil
}

// restoreSandbox finds the sandbox's namespace through a listener, and takes over its sink.
func (n *Network) restoreSandbox() (err error) {
	if n.sandbox, err = netns.Of(n.listeners.Socket(gatewaymsg.ServeDNSUDP)); err != nil {
		return fmt.Errorf("find the sandbox's namespace: %w", err)
	}
	if n.cookie, err = n.listeners.Cookie(); err != nil || n.cfg.OwnStack {
		return err
	}
	from, _, err := sinkRecord().Load(n.cfg.Bucket)
	if store.Optional(err) != nil {
		return err
	}
	return n.addSink(n.cfg.Builder, n.rules.Mode() != policy.None, from)
}

// restoreOuter finds the outer namespace through a listener, and takes over its firewall.
func (n *Network) restoreOuter() (err error) {
	if n.outer, err = netns.Of(n.listeners.Socket(gatewaymsg.ServeUDP)); err != nil {
		return fmt.Errorf("find the outer namespace: %w", err)
	}
	if n.link = netns.Between(n.sandbox, n.outer); n.cfg.OwnStack {
		n.link.AssumeIPv6()
	}
	from, _, err := firewallRecord().Load(n.cfg.Bucket)
	if store.Optional(err) != nil {
		return err
	}
	if n.table, err = n.firewall.Adopt(n.outer, n.link, n.logsSYNs(), from.Table, n.rules, n.asks.admittedTargets()); err != nil {
		return err
	}
	return n.addRefuser(n.table, firewallRecord(), from)
}

// resume starts serving, with the gateway that is running if it can be used.
func (n *Network) resume() error {
	var started <-chan struct{}
	running, err := gatewayproc.Adopt(n.ctx, n.cfg.Proxy, n.cfg.Bucket)
	switch {
	case err == nil:
		started = n.connect(running)
	case errors.Is(err, gatewayproc.ErrOtherVersion):
		n.cfg.Record(events.Event{Type: events.GatewayDied, Message: err.Error()})
	case !errors.Is(err, keeper.ErrNotFound):
		return err
	}
	n.drainRefusals()
	n.serve(running)
	if running != nil {
		running.AwaitAck(started, adoptTimeout)
	}
	n.mu.Lock()
	defer n.mu.Unlock()
	n.forgetInherited()
	n.scheduleExpiry()
	return nil
}
