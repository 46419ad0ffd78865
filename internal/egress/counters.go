package egress

import (
	"cmp"
	"slices"
	"strings"

	"github.com/cordon/cordon/internal/model/policy"
)

// Counters is a sandbox's traffic since launch.
type Counters struct {
	// Hosts is sorted by host.
	Hosts []HostCounters `json:"hosts"`
	// What the firewall rejected. A name refused at lookup sends no packet.
	RefusedPackets uint64 `json:"refusedPackets"`
	RefusedBytes   uint64 `json:"refusedBytes"`
	// QuotaUsedBytes is 0 unless Config.MaxSendBytes is set.
	QuotaUsedBytes uint64       `json:"quotaUsedBytes"`
	Routes         []RouteUsage `json:"routes"`
}

// HostCounters is the traffic with one name or literal address, as the firewall
// counted it, headers included. Tx is from the sandbox.
//
// Traffic to the host's loopback meets no firewall. It is listed under
// "localhost:PORT", with the payload bytes that the gateway relayed and no packets.
type HostCounters struct {
	Host      string `json:"host"`
	TxBytes   uint64 `json:"txBytes"`
	RxBytes   uint64 `json:"rxBytes"`
	TxPackets uint64 `json:"txPackets"`
	RxPackets uint64 `json:"rxPackets"`
	// QuotaUsedBytes is 0 unless Config.MaxSendBytesPerHost is set.
	QuotaUsedBytes uint64 `json:"quotaUsedBytes"`
}

// Counters reads the counters. It must come before Close.
func (n *Network) Counters() (c Counters, err error) {
	for _, r := range n.refusers {
		refused, err := r.table.Refused()
		if err != nil {
			return Counters{}, err
		}
		c.RefusedPackets += refused.Packets
		c.RefusedBytes += refused.Bytes
	}
	passed, err := n.firewall.Counters()
	if err != nil {
		return Counters{}, err
	}
	for host, p := range passed {
		c.Hosts = append(c.Hosts, HostCounters{Host: host, TxBytes: p.Tx.Bytes, RxBytes: p.Rx.Bytes, TxPackets: p.Tx.Packets, RxPackets: p.Rx.Packets})
	}

	n.mu.Lock()
	defer n.mu.Unlock()
	if n.closed {
		return Counters{}, n.usable()
	}
	if c.Routes, err = n.routeUsage(); err == nil {
		err = n.addMetered(&c)
	}
	slices.SortFunc(c.Hosts, func(a, b HostCounters) int { return cmp.Compare(a.Host, b.Host) })
	return c, err
}

// addMetered adds what the gateway counts. The caller holds n.mu.
func (n *Network) addMetered(c *Counters) error {
	sent, accounts, err := n.meter.Read()
	if err != nil {
		return err
	}
	for host, usage := range accounts {
		if strings.HasPrefix(host, policy.Localhost+":") {
			c.Hosts = append(c.Hosts, HostCounters{Host: host, TxBytes: usage.Sent, RxBytes: usage.Received})
		}
	}
	if n.cfg.MaxSendBytes > 0 {
		c.QuotaUsedBytes = sent
	}
	if n.cfg.MaxSendBytesPerHost > 0 {
		for i := range c.Hosts {
			c.Hosts[i].QuotaUsedBytes = accounts[c.Hosts[i].Host].Sent
		}
	}
	return nil
}
