package gateway

import (
	"net/netip"
	"sync"

	"github.com/cordon/cordon/internal/model/policy"
)

// A nameTable is the gateway's copy of the stand-in addresses that the supervisor has
// given to names. It is safe for concurrent use.
type nameTable struct {
	mu    sync.Mutex
	addrs map[string]netip.Addr
	names map[netip.Addr]string
}

// add records names, which have the consecutive stand-ins that begin at addr.
func (t *nameTable) add(addr netip.Addr, names []string) {
	t.mu.Lock()
	defer t.mu.Unlock()
	for _, name := range names {
		t.addrs[name], t.names[addr] = addr, name
		addr = addr.Next()
	}
}

// standIn returns a name's stand-in, or the zero address.
func (t *nameTable) standIn(name string) netip.Addr {
	t.mu.Lock()
	defer t.mu.Unlock()
	return t.addrs[name]
}

// target converts an address that the workload dialled to a target. A stand-in becomes its name.
func (t *nameTable) target(to netip.AddrPort, protocol policy.Protocol) policy.Target {
	t.mu.Lock()
	defer t.mu.Unlock()
	if name, ok := t.names[to.Addr()]; ok {
		return policy.Target{Name: name, Protocol: protocol, Port: to.Port()}
	}
	return policy.Target{Addr: to.Addr(), Protocol: protocol, Port: to.Port()}
}
