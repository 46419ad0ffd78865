package gatewaymsg

import (
	"unsafe"

	"github.com/cordon/cordon/internal/model/policy"
	"github.com/cordon/cordon/internal/model/route"
)

// A meter is a memory file in which gateways count payload bytes and the supervisor
// reads them. It holds MeterSlots of Usage, and then a RouteUsage.
const (
	// MeterSlots is the number of slots. Slot 0 holds the total that was sent.
	MeterSlots = 1 << 16
	// SlotBytes is the size of one slot.
	SlotBytes = int(unsafe.Sizeof(Usage{}))
	// RoutesOffset is where the RouteUsage begins.
	RoutesOffset = MeterSlots * SlotBytes
	// MeterBytes is the size of the file.
	MeterBytes = RoutesOffset + int(unsafe.Sizeof(RouteUsage{}))
)

// Usage is one slot of a meter: the payload bytes of one host.
type Usage struct{ Sent, Received uint64 }

// RouteUsage is the usage of each route, in the order of Routes.Routes.
type RouteUsage = [route.MaxRoutes]route.Usage

// Account returns the host that a target's bytes are charged to. Each port of
// the host's loopback is a service of its own, and so counts as a host.
func Account(t policy.Target) string {
	if t.Name == policy.Localhost {
		return t.String()
	}
	return t.Host()
}

// BrokerAccount returns the host that a broker's bytes are charged to. upstream is nil
// for a broker on a Unix socket, which counts as the port that the workload dials.
func BrokerAccount(upstream *policy.Target) policy.Target {
	if upstream != nil {
		return *upstream
	}
	return policy.Target{Name: policy.Localhost, Protocol: policy.TCP, Port: BrokerPort}
}
