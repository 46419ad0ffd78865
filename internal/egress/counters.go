package egress

import (
	"cmp"
	"slices"
	"strings"

	"github.com/cordon/cordon/internal/model/policy"
	"github.com/cordon/cordon/internal/nft"
)

// Counters is a sandbox's traffic since launch.
type Counters struct {
	// Hosts is sorted by host.
	Hosts []HostCounters
	// What the firewall rejected. A name refused at lookup sends no packet.
	RefusedPackets, RefusedBytes uint64
	// QuotaUsedBytes is 0 unless Config.MaxSendBytes is set.
	QuotaUsedBytes uint64
	Routes         []RouteUsage
}

// HostCounters is the traffic with one name or literal address, as the firewall
// counted it, headers included. Tx is from the sandbox.
//
// Traffic to the host's loopback meets no firewall. It is listed under
// "localhost:PORT", with the payload bytes that the gateway relayed and no packets.
type HostCounters struct {
	Host                 string
	TxBytes, RxBytes     uint64
	TxPackets, RxPackets uint64
	// QuotaUsedBytes is 0 unless Config.MaxSendBytesPerHost is set.
	QuotaUsedBytes uint64
}

// Counters reads the counters. It must come before Close.
func (n *Network) Counters() (Counters, error) {
	c, err := n.hostCounters()
	if err == nil {
		n.mu.Lock()
		defer n.mu.Unlock()
		c.Routes, err = n.routeUsage()
		if err == nil && n.firewall == nil { // routes and the broker are charged even so
			err = n.addMetered(&c)
		}
	}
	return c, err
}

func (n *Network) hostCounters() (c Counters, err error) {
	for _, r := range n.refusers {
		refused, err := r.table.Refused()
		if err != nil {
			return Counters{}, err
		}
		c.RefusedPackets += refused.Packets
		c.RefusedBytes += refused.Bytes
	}
	if n.firewall == nil {
		return c, nil
	}
	passed, err := n.firewall.Counters()
	if err != nil {
		return Counters{}, err
	}
	held, err := n.firewall.Held()
	if err != nil {
		return Counters{}, err
	}

	n.mu.Lock()
	defer n.mu.Unlock()
	if n.closed {
		return Counters{}, n.usable()
	}
	for _, p := range passed {
		h := HostCounters{Host: n.names.target(p.Addr, 0, 0).Host()}
		h.add(p)
		// What a connection sent while it was held was relayed once it was approved.
		if i, ok := slices.BinarySearchFunc(held, p, func(a, b nft.Counter) int { return a.Addr.Compare(b.Addr) }); ok {
			h.add(held[i])
		}
		c.Hosts = append(c.Hosts, h)
	}
	if err := n.addMetered(&c); err != nil {
		return Counters{}, err
	}
	slices.SortFunc(c.Hosts, func(a, b HostCounters) int { return cmp.Compare(a.Host, b.Host) })
	return c, nil
}

func (h *HostCounters) add(c nft.Counter) {
	h.TxBytes += c.Tx.Bytes
	h.TxPackets += c.Tx.Packets
	h.RxBytes += c.Rx.Bytes
	h.RxPackets += c.Rx.Packets
}

// addMetered adds what the gateway counts. The caller holds n.mu.
func (n *Network) addMetered(c *Counters) error {
	if len(n.slots) == 0 {
		return nil
	}
	usage, err := n.meter.Read(1 + len(n.slots))
	if err != nil {
		return err
	}
	for host, slot := range n.slots {
		if strings.HasPrefix(host, policy.Localhost+":") {
			c.Hosts = append(c.Hosts, HostCounters{Host: host, TxBytes: usage[slot].Sent, RxBytes: usage[slot].Received})
		}
	}
	if n.cfg.MaxSendBytes > 0 {
		c.QuotaUsedBytes = usage[0].Sent
	}
	for i := range c.Hosts {
		if slot := n.slots[c.Hosts[i].Host]; slot > 0 && n.cfg.MaxSendBytesPerHost > 0 {
			c.Hosts[i].QuotaUsedBytes = usage[slot].Sent
		}
	}
	return nil
}
