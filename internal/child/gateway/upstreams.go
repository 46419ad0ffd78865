package gateway

import "github.com/cordon/cordon/internal/model/policy"

// BrokerWithdrawn is why a broker cannot be reached under Upstreams.NoBroker.
const BrokerWithdrawn = "the operator no longer permits it"

// Upstreams is the part of the operator's policy that is not rules.
type Upstreams struct {
	Proxy *policy.Proxy `json:",omitempty"`
	// NoBroker is set while the operator does not permit the sandbox's broker.
	NoBroker bool `json:",omitempty"`
}

// setUpstreams returns once the connections that u forbids are cut: those to a
// withdrawn broker, and direct ones that now have to go through the proxy.
func (g *gateway) setUpstreams(u Upstreams) {
	g.enforcing.Lock()
	defer g.enforcing.Unlock()
	g.mu.Lock()
	g.upstreams = u
	g.mu.Unlock()
	g.enforce(g.currentPolicy())
}

// chooseProxy returns the proxy that the flow has to use, or notes that it goes
// directly and returns nil.
func (f *flow) chooseProxy() *policy.Proxy {
	f.g.mu.Lock()
	defer f.g.mu.Unlock()
	proxy := f.g.upstreams.Proxy
	if f.direct = f.broker || !proxy.Carries(f.target); f.direct {
		return nil
	}
	return proxy
}

// fitsUpstreams reports whether the flow may go on as it does. The caller holds g.mu.
func (f *flow) fitsUpstreams() bool {
	if f.broker {
		return !f.g.upstreams.NoBroker
	}
	return !f.direct || !f.g.upstreams.Proxy.Carries(f.target)
}
