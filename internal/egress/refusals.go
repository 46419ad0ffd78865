package egress

import (
	"context"
	"errors"
	"sync"

	"github.com/cordon/cordon/internal/egress/explain"
	"github.com/cordon/cordon/internal/model/events"
	"github.com/cordon/cordon/internal/model/policy"
	"github.com/cordon/cordon/internal/nft"
	"github.com/cordon/cordon/internal/process/keeper"
)

// progress is the stored form of how far a refuser's refusals have been recorded.
type progress struct {
	Recorded uint64       `json:"recorded"`
	Table    nft.Progress `json:"firewall"`
}

func firewallRecord() keeper.Record[progress] {
	return keeper.Record[progress]{Name: "refusals", Version: 1}
}
func sinkRecord() keeper.Record[progress] {
	return keeper.Record[progress]{Name: "unrouted", Version: 1}
}

// A refuser is a table in the kernel whose refusals become events.
type refuser struct {
	table    nft.Refuser
	notifier *nft.Notifier
	record   keeper.Record[progress]

	// These are guarded by drainMu.
	total    uint64 // the kernel's count of packets at the last look
	recorded uint64 // the packets that events stand for
}

// addRefuser starts listening for a table's refusals. It takes the table over, even if
// it fails.
func (p *resources) addRefuser(table nft.Refuser, record keeper.Record[progress], from progress) error {
	notifier, err := table.Notifier()
	if err != nil {
		return errors.Join(err, table.Close())
	}
	p.refusers = append(p.refusers, &refuser{table: table, notifier: notifier, record: record, total: from.Recorded, recorded: from.Recorded})
	return nil
}

// addSink installs the table that refuses and records what the sandbox sends where it
// has no route: anywhere if it has no link, and otherwise over IPv6 until a rule needs
// that.
func (p *resources) addSink(b *Builder, linked bool, from progress) error {
	sink, err := b.sinks[linked].Install(p.sandbox, from.Table)
	if err != nil {
		return err
	}
	if err := p.addRefuser(sink, sinkRecord(), from); err != nil {
		return err
	}
	return p.sandbox.RouteToSink(linked)
}

// Sync returns once every refusal so far has been passed to Record. The gateway
// has its refusals recorded before the workload sees them, so only the kernel's
// need fetching. Lookups and connections that the gateway is still batching are
// fetched too, if it answers promptly.
func (n *Network) Sync(ctx context.Context) {
	n.drainRefusals()

	n.mu.Lock()
	running := n.gateway
	n.mu.Unlock()
	if running != nil {
		running.FetchReports(ctx)
	}
}

// watchRefusals records a table's refusals as they happen, until the network closes.
func (n *Network) watchRefusals(r *refuser) {
	for {
		err := r.notifier.Wait(n.ctx)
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
	full := sync.OnceValue(n.firewall.Full)
	for _, r := range refusals {
		e := n.refusedByKernel(r.Destination, full)
		e.Count = r.Packets
		n.cfg.Record(e)
		from.recorded += r.Packets
	}
	if total.Packets > from.recorded {
		e := explain.Refusal(policy.Target{}, events.NotAllowed, "packets were refused with no record of where they were going: pings, or a flood")
		e.Count, from.recorded = total.Packets-from.recorded, total.Packets
		n.cfg.Record(e)
	}
	n.store.Check(from.record.Save(n.store.Bucket(), progress{from.recorded, from.table.Progress()}))
}

// refusedByKernel returns the event for a packet that the kernel refused. full says
// whether the firewall has run out of room to count hosts. The caller holds n.mu.
func (n *Network) refusedByKernel(d nft.Destination, full func() bool) events.Event {
	t := n.firewall.Target(d)
	if d.Protocol != policy.TCP && d.Protocol != policy.UDP {
		t.Port = 0
		return explain.Refusal(t, events.NotAllowed, "IP protocol %d to %s is not allowed: only TCP and UDP are relayed", d.Protocol, t.Host())
	}
	switch {
	case !n.rules.Policy().Decide(t).Allowed || n.cfg.StandIns.Contains(t.Addr):
	case n.firewall.CrowdedOut(n.rules, t.Name):
		return explain.TooManyPorts(t)
	case full():
		return explain.TooManyHosts(t)
	}
	return n.explainer().RefusedByRules(t)
}
