package gateway

import (
	"errors"
	"sync/atomic"

	"github.com/cordon/cordon/internal/child/gateway/wire"
	"github.com/cordon/cordon/internal/model/policy"
)

// serveStreams hands each connection to serve, while fewer than MaxConnections
// are open.
func (g *gateway) serveStreams(listener *socket, open *atomic.Int32, serve func(client *socket)) {
	for client := listener.accept(); client != nil; client = listener.accept() {
		client.prepareStream()
		if open.Add(1) > MaxConnections {
			// Waiting here leaves the rest of a flood in the kernel's queue.
			g.reports.record(Occurrence{Kind: RefusedConnections})
			client.close()
			open.Add(-1)
			continue
		}
		g.workers.run(func() {
			defer open.Add(-1)
			serve(client)
		})
	}
}

func (g *gateway) relayDiverted(client *socket) {
	to := client.localAddr()
	if !to.IsValid() {
		client.close()
		return
	}
	g.relayTo(client, g.targetAt(to, policy.TCP))
}

func (g *gateway) relayTo(client *socket, t policy.Target) {
	f := g.newFlow(t)
	f.own(client)
	admitted := f.admit(false)
	if !admitted && g.config.Ask && t.Name != policy.Localhost {
		reply := g.supervisor.ask(t, g.config.AskTimeout)
		if !reply.OK {
			f.end()
			return
		}
		defer g.supervisor.release(t)
		f.answered, admitted = true, f.admit(reply.Approved)
	}
	defer f.end()
	if !admitted {
		g.reports.record(Occurrence{Kind: RefusedByRules, Target: t})
		return
	}
	account, ok := g.accountFor(t)
	if !ok {
		return
	}
	server, err := f.dial()
	if status, ok := errors.AsType[statusError](err); ok && status.forbidsTunnel() {
		f.forward(client, account, err)
		return
	}
	if err != nil {
		f.report(err)
		return
	}
	watcher := wire.New(f.checkClaim)
	if t.Name == policy.Localhost {
		watcher.Ignore() // the port is the service, whatever it is called
	}
	relay(f, client, server, watcher, account)
}

func (g *gateway) relayToBroker(client *socket) {
	f := g.newFlow(policy.Target{})
	f.broker = true
	f.own(client)
	defer f.end()

	account, ok := g.brokerAccount()
	if !ok {
		return
	}
	if server := f.dialBroker(); server != nil {
		watcher := wire.New(nil)
		watcher.Ignore()
		relay(f, client, server, watcher, account)
	}
}

// dialBroker returns nil if it fails, and an event says why.
func (f *flow) dialBroker() *socket {
	if f.g.config.Broker != nil {
		f.target = *f.g.config.Broker
	}
	// No rule is needed, but the operator may withdraw the broker or deny its address.
	if !f.admit(false) {
		f.report(errors.New(BrokerWithdrawn))
		return nil
	}
	if f.g.config.Broker == nil {
		server := f.g.supervisor.socket(OpBroker, policy.Target{})
		if server != nil {
			f.own(server)
		}
		return server
	}
	server, err := f.dial()
	if err != nil {
		f.report(err)
	}
	return server
}
