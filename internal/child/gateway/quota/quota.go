// Package quota counts a sandbox's payload bytes in the meter, and holds them to its
// quotas. It runs in the gateway, without privilege.
package quota

import (
	"fmt"
	"os"
	"sync"
	"sync/atomic"
	"unsafe"

	"golang.org/x/sys/unix"

	"github.com/cordon/cordon/internal/model/gatewaymsg"
)

// A Meter is the gateway's view of the memory that it shares with the supervisor.
// It is safe for concurrent use.
type Meter struct {
	maxTotal, maxPerHost uint64
	// Routes holds the broker's counters for each route.
	Routes *gatewaymsg.RouteUsage

	mu    sync.Mutex // makes a check and its charge one step
	slots []slot
}

// A slot has the layout of a gatewaymsg.Usage.
type slot struct{ sent, received atomic.Uint64 }

// Open maps a meter's file for the life of the process. A quota of zero is no limit.
func Open(file *os.File, maxTotal, maxPerHost uint64) (*Meter, error) {
	memory, err := unix.Mmap(int(file.Fd()), 0, gatewaymsg.MeterBytes, unix.PROT_READ|unix.PROT_WRITE, unix.MAP_SHARED)
	if err != nil {
		return nil, fmt.Errorf("map the meter: %w", err)
	}
	return &Meter{
		maxTotal: maxTotal, maxPerHost: maxPerHost,
		slots:  unsafe.Slice((*slot)(unsafe.Pointer(&memory[0])), gatewaymsg.MeterSlots),
		Routes: (*gatewaymsg.RouteUsage)(unsafe.Pointer(&memory[gatewaymsg.RoutesOffset])),
	}, nil
}

// Limited reports whether the sandbox has a quota.
func (m *Meter) Limited() bool { return m.maxTotal > 0 || m.maxPerHost > 0 }

// Account returns the account in a slot that the supervisor has assigned.
func (m *Meter) Account(slot int) Account { return Account{m, slot} }

// An Account is one host's part of a meter. The zero value counts nothing.
type Account struct {
	meter *Meter
	slot  int
}

// Send charges for as many of n bytes as the quotas allow, or for all or none if whole is
// set. If it grants fewer than n, exceeded says which quota ran out.
func (a Account) Send(n int, whole bool) (granted int, exceeded gatewaymsg.Kind) {
	m := a.meter
	if m == nil {
		return n, ""
	}
	m.mu.Lock()
	defer m.mu.Unlock()
	host, total := &m.slots[a.slot].sent, &m.slots[0].sent
	grant := uint64(n)
	if left := m.maxPerHost - host.Load(); m.maxPerHost > 0 && left < grant {
		grant, exceeded = left, gatewaymsg.RefusedHostQuota
	}
	if left := m.maxTotal - total.Load(); m.maxTotal > 0 && left < grant {
		grant, exceeded = left, gatewaymsg.RefusedTotalQuota
	}
	if whole && exceeded != "" {
		return 0, exceeded
	}
	total.Add(grant)
	host.Add(grant)
	return int(grant), exceeded
}

// Refund undoes the charge for n bytes that were never sent.
func (a Account) Refund(n int) {
	m := a.meter
	m.mu.Lock()
	defer m.mu.Unlock()
	m.slots[0].sent.Add(-uint64(n))
	m.slots[a.slot].sent.Add(-uint64(n))
}

// Receive counts n bytes from the host.
func (a Account) Receive(n int) {
	if a.meter != nil {
		a.meter.slots[a.slot].received.Add(uint64(n))
	}
}
