package egress

import (
	"errors"
	"fmt"
	"net/netip"
	"os"
	"slices"
	"time"

	"github.com/cordon/cordon/internal/child/gateway"
	"github.com/cordon/cordon/internal/model/events"
	"github.com/cordon/cordon/internal/model/policy"
	"github.com/cordon/cordon/internal/netns"
	"github.com/cordon/cordon/internal/nft"
	"github.com/cordon/cordon/internal/process/ipc"
	"github.com/cordon/cordon/internal/process/keeper"
	"github.com/cordon/cordon/internal/process/reexec"
)

// adoptTimeout is longer than ackTimeout, since every gateway is asked at once
// and has its backlog to send first.
const adoptTimeout = 10 * time.Second

// Adopt takes over the network that an earlier supervisor kept on cfg.Bucket,
// wherever that one stopped. The config is the launch's, but for the operator's
// policy and proxy, and has no broker's listener.
//
// When it returns, the network is serving, what the operator now forbids is cut,
// and what happened meanwhile has been passed to Record. If it fails, the network
// is lost.
func Adopt(cfg Config) (*Network, error) {
	n := newNetwork(cfg)
	n.useBucket()
	err := n.restore()
	if err == nil {
		err = n.resume()
	}
	if err != nil {
		return nil, errors.Join(fmt.Errorf("adopt the network: %w", err), n.Close())
	}
	return n, nil
}

func (n *Network) restore() error {
	n.mu.Lock()
	defer n.mu.Unlock()
	// The entries' own descriptors stay open until keepAll has replaced them.
	var kept []*os.File
	defer func() { ipc.CloseAll(kept) }()
	var news []events.Event
	for _, step := range []func() error{
		n.configure,
		func() error { return n.restoreListeners(&kept) },
		n.restoreTables,
		n.restoreHistory,
		func() (err error) { news, err = n.restoreRules(); return err },
		n.restoreSink,
		n.restoreFirewall,
		n.keepAll,
		func() error { _, err := n.openLoopback(n.rules.policy, nil); return err },
	} {
		if err := step(); err != nil {
			n.bucket.Clear()
			return err
		}
	}
	n.closePorts(n.retireLoopback(n.rules.policy))
	for _, e := range news {
		n.cfg.Record(e)
	}
	return nil
}

func (n *Network) restoreListeners(kept *[]*os.File) (err error) {
	var base keptBase
	if *kept, err = n.bucket.Get(keptNetwork, &base); err != nil {
		return err
	}
	if base.Version != keptFormat || len(*kept) != len(base.Services) {
		return fmt.Errorf("it was kept in format %d with %d descriptors; this release reads format %d", base.Version, len(*kept), keptFormat)
	}
	if err := n.copyIn(serving(base.Services...), *kept); err != nil {
		return err
	}
	for _, name := range n.bucket.Names(keptPorts) {
		l := listener{Listener: gateway.Listener{Service: gateway.ServeLoopback}}
		files, err := n.bucket.Get(name, &l.Port)
		if *kept = append(*kept, files...); err == nil {
			err = n.copyIn(slices.Repeat([]listener{l}, len(files)), files)
		}
		if err != nil {
			return err
		}
	}
	if n.sandbox, err = netns.Of(n.socket(gateway.ServeDNSUDP)); err != nil {
		return fmt.Errorf("find the sandbox's namespace: %w", err)
	}
	return n.readCookie()
}

// each decodes the items of a table, in order.
func each[T any](s bucket, table string, use func(T)) error {
	for _, name := range s.Names(table) {
		var item T
		if _, err := s.Get(name, &item); err != nil {
			return err
		}
		use(item)
	}
	return nil
}

// optional decodes an entry, if there is one.
func optional(s bucket, name string, value any) ([]*os.File, error) {
	files, err := s.Get(name, value)
	if errors.Is(err, keeper.ErrNotFound) {
		err = nil
	}
	return files, err
}

func (n *Network) restoreTables() error {
	meter, err := optional(n.bucket, keptMeter, nil)
	if len(meter) > 0 {
		n.meter = gateway.MeterFrom(meter[0])
	}
	n.asks = askTable{admitted: map[policy.Target]int{}, inherited: map[policy.Target]bool{}, rejected: map[policy.Target]bool{}}
	return errors.Join(err,
		each(n.bucket, keptNames, func(name string) {
			addr, _ := n.names.next() // there was room
			n.names.add(name, addr)
		}),
		each(n.bucket, keptSlots, func(account string) { n.slots[account] = len(n.slots) + 1 }),
		each(n.bucket, keptAdmitted, func(k keptTarget) { n.asks.admitted[k.target()], n.asks.inherited[k.target()] = 1, true }),
		each(n.bucket, keptRejected, func(k keptTarget) { n.asks.rejected[k.target()] = true }),
	)
}

func (n *Network) restoreHistory() error {
	h := &n.history
	h.targets, h.private = map[policy.Target]string{}, map[netip.Addr]bool{}
	_, err := optional(n.bucket, keptIncomplete, &h.incomplete)
	return errors.Join(err,
		each(n.bucket, keptTried, func(k keptAttempt) { h.targets[k.target()] = k.Barred }),
		each(n.bucket, keptPrivate, func(addr netip.Addr) { h.private[addr] = true }),
	)
}

// restoreRules brings the rules up to date, and says how that has changed them.
func (n *Network) restoreRules() ([]events.Event, error) {
	var kept keptRuleset
	if _, err := n.bucket.Get(keptRules, &kept); err != nil {
		return nil, err
	}
	op := n.cfg.Operator
	s := &ruleset{mode: kept.Mode, deny: kept.Deny, private: kept.Private}
	s.setOperator(op)
	for _, g := range kept.Allow {
		s.allow = append(s.allow, grant{g.Rule, g.Expires})
	}
	news, err := s.compileWithout(s.dropLapsed())
	if !slices.Equal(kept.Floor, op.Floor) || !slices.Equal(kept.OperatorDeny, op.Deny) {
		news = append(news, reloaded())
	}
	n.rules = s
	return append(news, n.withdrawals(nil, s)...), err
}

func (n *Network) restoreSink() error {
	var drain keptDrain
	if _, err := optional(n.bucket, keptUnrouted, &drain); err != nil {
		return err
	}
	return n.addSink(n.workshop, n.rules.mode != policy.None, drain)
}

func (n *Network) restoreFirewall() (err error) {
	if n.rules.mode == policy.None {
		return nil
	}
	if n.outer, err = netns.Of(n.socket(gateway.ServeUDP)); err != nil {
		return fmt.Errorf("find the outer namespace: %w", err)
	}
	n.link = netns.Between(n.sandbox, n.outer)

	var drain keptDrain
	if _, err := optional(n.bucket, keptRefusals, &drain); err != nil {
		return err
	}
	var openings []opening
	openings, n.nameLoad = n.wanted(n.rules)
	if n.firewall, err = nft.Adopt(n.outer, n.firewallConfig(), elements(openings), drain.Firewall); err != nil {
		return err
	}
	for _, o := range openings {
		n.installed[o.Span] = o.ends
	}
	if err := n.watch(n.firewall, keptRefusals, drain); err != nil {
		return err
	}
	return n.routeIPv6(nil)
}

// resume starts serving, with the gateway that is running if it can be used.
func (n *Network) resume() error {
	var kept keptChild
	var running *child
	var started <-chan struct{}
	switch process, err := reexec.Adopt(n.bucket, keptGateway, &kept, gatewayLimits()); {
	case errors.Is(err, keeper.ErrNotFound):
	case err != nil:
		return err
	case kept.Version != gateway.Version:
		process.Kill()
		n.bucket.Delete(keptGateway)
		if err := process.Stop(); err != nil {
			return err
		}
		n.cfg.Record(events.Event{Type: events.GatewayDied, Message: "the gateway was of another release and was ended, and its connections with it"})
	default:
		if !kept.TakesUpstreams && kept.Fixed == nil {
			kept.Fixed = &gateway.Upstreams{Proxy: n.cfg.Proxy} // its supervisor did not say, so the config is the best guide
		}
		if running, started, err = n.enlist(process, kept.Fixed); err != nil {
			return err
		}
	}
	n.drainRefusals()
	n.serve(running)
	if running != nil {
		running.insist(started, adoptTimeout)
	}
	n.mu.Lock()
	defer n.mu.Unlock()
	n.forgetInherited()
	n.awaitExpiry()
	return nil
}
