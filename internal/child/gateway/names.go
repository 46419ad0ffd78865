package gateway

import (
	"context"
	"net/netip"
	"sync"
	"time"

	"github.com/cordon/cordon/internal/model/gatewaymsg"
	"github.com/cordon/cordon/internal/model/policy"
)

// A nameTable is the gateway's copy of the stand-ins and labels that the supervisor has
// given to names. It is safe for concurrent use.
type nameTable struct {
	mu     sync.Mutex
	addrs  map[string]netip.Addr
	labels map[string]netip.Addr
	names  map[netip.Addr]string // by stand-in and by label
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

func (t *nameTable) addLabels(labels ...gatewaymsg.Label) {
	t.mu.Lock()
	defer t.mu.Unlock()
	for _, l := range labels {
		t.labels[l.Name], t.names[l.Addr] = l.Addr, l.Name
	}
}

// label returns a name's label, or the zero address.
func (t *nameTable) label(name string) netip.Addr {
	t.mu.Lock()
	defer t.mu.Unlock()
	return t.labels[name]
}

// standIn returns a name's stand-in, or the zero address.
func (t *nameTable) standIn(name string) netip.Addr {
	t.mu.Lock()
	defer t.mu.Unlock()
	return t.addrs[name]
}

// name returns the name whose stand-in or label addr is, or "".
func (t *nameTable) name(addr netip.Addr) string {
	t.mu.Lock()
	defer t.mu.Unlock()
	return t.names[addr]
}

// target converts an address that the workload dialled to a target. A stand-in becomes its name. So does
// a label, unless the rules allow that port of the address and say nothing of the name's.
func (g *gateway) target(to netip.AddrPort, protocol policy.Protocol) policy.Target {
	literal := policy.Target{Addr: to.Addr(), Protocol: protocol, Port: to.Port()}
	named := policy.Target{Name: g.names.name(to.Addr()), Protocol: protocol, Port: to.Port()}
	if named.Name == "" {
		return literal
	}
	if g.config.StandIns.Contains(to.Addr()) {
		return named
	}
	if p := g.currentPolicy(); p.Decide(named).Source == policy.SourceNoMatch && p.Decide(literal).Allowed {
		return literal
	}
	return named
}

// labelFor returns an allowed name's label, which it asks for if the name has a real address that it may
// reach and that no other name has. Otherwise it returns the zero address.
func (g *gateway) labelFor(t policy.Target) netip.Addr {
	if label := g.names.label(t.Name); label.IsValid() {
		return label
	}
	for _, addr := range g.resolver.QuickLookup(context.Background(), t.Name) {
		if !addr.Is4() || !addr.IsGlobalUnicast() || g.names.name(addr) != "" ||
			!g.currentPolicy().Guard(t, addr, policy.GuardEnv{StandIns: g.config.StandIns}).Allowed {
			continue
		}
		a, _ := g.supervisor.Try(gatewaymsg.Request{Op: gatewaymsg.OpLabel, Target: t, Addr: addr}, time.Time{})
		if a.Reply.OK {
			g.names.addLabels(gatewaymsg.Label{Name: t.Name, Addr: a.Reply.Addr})
		}
		return a.Reply.Addr
	}
	// A lookup of the same name beside this one may have taken the address.
	return g.names.label(t.Name)
}
