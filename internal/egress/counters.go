package egress

import (
	"cmp"
	"maps"
	"slices"
	"strings"

	"github.com/cordon/cordon/internal/model/gatewaymsg"
	"github.com/cordon/cordon/internal/model/policy"
	"github.com/cordon/cordon/internal/model/route"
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
	c.RefusedPackets, c.RefusedBytes = n.cfg.Earlier.RefusedPackets, n.cfg.Earlier.RefusedBytes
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
	hosts := map[string]HostCounters{}
	for _, h := range n.cfg.Earlier.Hosts {
		if !isLoopback(h.Host) {
			hosts[h.Host] = h
		}
	}
	for host, p := range passed {
		h := hosts[host]
		hosts[host] = HostCounters{Host: host, TxBytes: h.TxBytes + p.Tx.Bytes, RxBytes: h.RxBytes + p.Rx.Bytes, TxPackets: h.TxPackets + p.Tx.Packets, RxPackets: h.RxPackets + p.Rx.Packets}
	}
	c.Hosts = slices.Collect(maps.Values(hosts))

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
		if isLoopback(host) {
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

func isLoopback(account string) bool { return strings.HasPrefix(account, policy.Localhost+":") }

// chargeEarlier puts Config.Earlier in the meter, before the first gateway. The caller holds n.mu.
func (n *Network) chargeEarlier() error {
	earlier := n.cfg.Earlier
	accounts, routes := map[string]gatewaymsg.Usage{}, make([]route.Usage, len(n.cfg.Routes))
	for _, h := range earlier.Hosts {
		if isLoopback(h.Host) {
			accounts[h.Host] = gatewaymsg.Usage{Sent: h.TxBytes, Received: h.RxBytes}
		} else if h.QuotaUsedBytes > 0 {
			accounts[h.Host] = gatewaymsg.Usage{Sent: h.QuotaUsedBytes}
		}
	}
	for _, u := range earlier.Routes {
		if i := slices.IndexFunc(n.cfg.Routes, func(r route.Route) bool { return r.Name == u.Name }); i >= 0 {
			routes[i], routes[i].PendingTokens = u.Usage, 0
		}
	}
	if earlier.QuotaUsedBytes == 0 && len(accounts)+len(earlier.Routes) == 0 {
		return nil
	}
	return n.meter.Charge(earlier.QuotaUsedBytes, accounts, routes)
}
