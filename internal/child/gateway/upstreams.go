package gateway

import (
	"github.com/cordon/cordon/internal/model/gatewaymsg"
	"github.com/cordon/cordon/internal/model/httpproxy"
)

// setUpstreams applies u, and returns once the connections that it forbids are cut:
// those to a withdrawn broker, and direct ones that now have to go through the proxy.
func (g *gateway) setUpstreams(u gatewaymsg.Upstreams) {
	g.enforcing.Lock()
	defer g.enforcing.Unlock()
	g.mu.Lock()
	g.upstreams = u
	g.mu.Unlock()
	g.enforce(g.currentPolicy())
}

// chooseProxy returns the proxy that the flow has to use, or notes that it goes
// directly and returns nil.
func (f *flow) chooseProxy() *httpproxy.Proxy {
	f.g.mu.Lock()
	defer f.g.mu.Unlock()
	proxy := f.g.upstreams.Proxy
	if f.direct = f.broker || !proxy.Carries(f.target); f.direct {
		return nil
	}
	return proxy
}

// fitsUpstreams reports whether the current proxy and broker settings still permit the
// flow. The caller holds g.mu.
func (f *flow) fitsUpstreams() bool {
	if f.broker {
		return !f.g.upstreams.NoBroker
	}
	return !f.direct || !f.g.upstreams.Proxy.Carries(f.target)
}
