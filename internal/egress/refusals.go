package egress

import (
	"context"
	"errors"
	"sync"
	"time"

	"github.com/cordon/cordon/internal/child/gateway"
	"github.com/cordon/cordon/internal/model/events"
	"github.com/cordon/cordon/internal/model/policy"
	"github.com/cordon/cordon/internal/nft"
)

// flushTimeout bounds what a stuck gateway adds to one Sync.
const flushTimeout = 100 * time.Millisecond

// A refuser is a table in the kernel whose refusals become events.
type refuser struct {
	table    nft.Refuser
	doorbell *nft.Doorbell
	entry    string // where the bucket has its keptDrain

	// These are guarded by drainMu.
	total    uint64 // the kernel's count of packets at the last look
	recorded uint64 // the packets that events stand for
}

// watch adds a table to the refusers. It takes the table over, even if it fails.
func (p *plumbing) watch(table nft.Refuser, entry string, from keptDrain) error {
	doorbell, err := table.Doorbell()
	if err != nil {
		return errors.Join(err, table.Close())
	}
	p.refusers = append(p.refusers, &refuser{table: table, doorbell: doorbell, entry: entry, total: from.Recorded, recorded: from.Recorded})
	return nil
}

// addSink makes a refusal of what the sandbox sends where it has no route: anywhere
// if it has no link, and otherwise over IPv6 until a rule needs that.
func (p *plumbing) addSink(w *Workshop, linked bool, from keptDrain) error {
	sink, err := w.sinks[linked].Install(p.sandbox, from.Firewall)
	if err != nil {
		return err
	}
	if err := p.watch(sink, keptUnrouted, from); err != nil {
		return err
	}
	return p.sandbox.RouteToSink(linked)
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

func (n *Network) answerDoorbell(r *refuser) {
	for {
		err := r.doorbell.Wait(n.ctx)
		if n.ctx.Err() != nil {
			return
		}
		if err != nil {
			n.cfg.Log.Error("the firewall's refusals are now reported only after each command", "error", err)
			return
		}
		n.drain(r)
	}
}

// drainRefusals records what the kernel has refused since it last did.
func (n *Network) drainRefusals() {
	for _, r := range n.refusers {
		n.drain(r)
	}
}

func (n *Network) drain(from *refuser) {
	n.drainMu.Lock()
	defer n.drainMu.Unlock()
	total, err := from.table.Refused()
	if err == nil && total.Packets == from.total {
		return
	}
	var refusals []nft.Refusal
	if err == nil {
		refusals, err = from.table.DrainRefusals()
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
	from.total = total.Packets
	full := sync.OnceValue(func() bool {
		// Reading a full ledger is slow, and a flood would have it read ten times a
		// second. Packets that race for one address each take a place, hence the margin.
		if !n.full && n.firewall != nil {
			counted, err := n.firewall.Counters()
			n.full = err == nil && len(counted) >= MaxHosts-MaxHosts/16
		}
		return n.full
	})
	for _, r := range refusals {
		e := n.refusedByKernel(r.Destination, full)
		e.Count = r.Packets
		n.cfg.Record(e)
		from.recorded += r.Packets
	}
	if total.Packets > from.recorded {
		e := refusal(policy.Target{}, events.NotAllowed, "packets were refused with no record of where they were going: pings, or a flood")
		e.Count, from.recorded = total.Packets-from.recorded, total.Packets
		n.cfg.Record(e)
	}
	n.bucket.note(from.entry, keptDrain{Recorded: from.recorded, Firewall: from.table.Progress()})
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
