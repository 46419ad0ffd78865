package egress

import (
	"context"
	"sync"
	"time"

	"github.com/cordon/cordon/internal/events"
	"github.com/cordon/cordon/internal/gateway"
	"github.com/cordon/cordon/internal/nft"
	"github.com/cordon/cordon/internal/policy"
)

// flushTimeout bounds what a stuck gateway adds to one Sync.
const flushTimeout = 100 * time.Millisecond

// drainState is how far the kernel's refusals have been turned into events.
type drainState struct {
	total    uint64 // the kernel's count of packets at the last look
	recorded uint64 // the packets that events stand for
	full     bool   // there is no room to count more hosts
}

// Sync returns once every refusal so far has been passed to Record. The gateway
// has its refusals recorded before the workload sees them, so only the kernel's
// need fetching. Lookups and connections that the gateway is still folding are
// fetched too, if it answers promptly.
func (n *Network) Sync(ctx context.Context) {
	n.drainRefusals()

	n.mu.Lock()
	running := n.gateway
	n.mu.Unlock()
	if running == nil || !running.reported.Swap(false) {
		return
	}
	select {
	case <-running.sendForAck(gateway.Order{}):
	case <-running.ctx.Done():
	case <-ctx.Done():
	case <-time.After(flushTimeout):
	}
}

func (n *Network) answerDoorbell() {
	for {
		err := n.doorbell.Wait(n.ctx)
		if n.ctx.Err() != nil {
			return
		}
		if err != nil {
			n.cfg.Log.Error("the firewall's refusals are now reported only after each command", "error", err)
			return
		}
		n.drainRefusals()
	}
}

// drainRefusals records what the firewall has refused since it last did.
func (n *Network) drainRefusals() {
	if n.firewall == nil {
		return
	}
	n.drainMu.Lock()
	defer n.drainMu.Unlock()
	total, err := n.firewall.Refused()
	if err == nil && total.Packets == n.drained.total {
		return
	}
	var refusals []nft.Refusal
	if err == nil {
		refusals, err = n.firewall.DrainRefusals()
	}
	n.mu.Lock()
	defer n.mu.Unlock()
	if n.closed {
		return
	}
	if err != nil {
		n.cfg.Log.Error("cannot read the firewall's refusals", "error", err)
		return
	}
	n.drained.total = total.Packets
	full := sync.OnceValue(func() bool {
		// Reading a full ledger is slow, and a flood would have it read ten times a
		// second. Packets that race for one address each take a place, hence the margin.
		if !n.drained.full {
			counted, err := n.firewall.Counters()
			n.drained.full = err == nil && len(counted) >= MaxHosts-MaxHosts/16
		}
		return n.drained.full
	})
	for _, r := range refusals {
		e := n.refusedByKernel(r.Destination, full)
		e.Count = r.Packets
		n.cfg.Record(e)
		n.drained.recorded += r.Packets
	}
	if total.Packets > n.drained.recorded {
		e := refusal(policy.Target{}, events.NotAllowed, "packets were refused with no record of where they were going: pings, or a flood")
		e.Count, n.drained.recorded = total.Packets-n.drained.recorded, total.Packets
		n.cfg.Record(e)
	}
	n.shelf.note(keptRefusals, keptDrain{Recorded: n.drained.recorded, Firewall: n.firewall.Progress()})
}

// refusedByKernel needs n.mu held. full says whether the firewall has run out of
// room to count hosts, which makes it refuse what is allowed.
func (n *Network) refusedByKernel(d nft.Destination, full func() bool) events.Event {
	t := n.names.target(d.Addr, d.Protocol, d.Port)
	if d.Protocol != policy.TCP && d.Protocol != policy.UDP {
		t.Port = 0
		return refusal(t, events.NotAllowed, "IP protocol %d to %s is not allowed: only TCP and UDP are relayed", d.Protocol, t.Host())
	}
	switch {
	case !n.rules.policy.Decide(t).Allowed || n.cfg.StandIns.Contains(t.Addr):
	case n.crowdedOut(t):
		return tooManyPorts(t)
	case full():
		return tooManyHosts(t)
	}
	return n.refusedByRules(t)
}
