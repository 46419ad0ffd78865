package gateway

import (
	"errors"
	"sync/atomic"

	"github.com/cordon/cordon/internal/child/gateway/sock"
	"github.com/cordon/cordon/internal/child/gateway/wire"
	"github.com/cordon/cordon/internal/model/gatewaymsg"
	"github.com/cordon/cordon/internal/model/policy"
	"github.com/cordon/cordon/internal/process/ipc"
)

// serveStreams hands each connection to serve, while fewer than MaxConnections
// are open.
func (g *gateway) serveStreams(listener *sock.Socket, open *atomic.Int32, serve func(client *sock.Socket)) {
	for client := listener.Accept(); client != nil; client = listener.Accept() {
		client.PrepareStream()
		if open.Add(1) > gatewaymsg.MaxConnections {
			// Record blocks, which leaves the rest of a flood in the kernel's accept queue.
			g.reports.Record(gatewaymsg.Occurrence{Kind: gatewaymsg.RefusedConnections})
			client.Close()
			open.Add(-1)
			continue
		}
		g.workers.run(func() {
			defer open.Add(-1)
			serve(client)
		})
	}
}

func (g *gateway) relayDiverted(client *sock.Socket) {
	to := client.LocalAddr()
	if !to.IsValid() {
		client.Close()
		return
	}
	g.relayTo(client, g.target(to, policy.TCP))
}

// admitOrAsk admits the flow if the rules or the user allow it, and returns what ends it. Otherwise
// it ends the flow, and an event says why.
func (f *flow) admitOrAsk() (end func(), admitted bool) {
	g, t, end := f.g, f.target, f.end
	if admitted = f.admit(false); !admitted && g.config.Ask && t.Name != policy.Localhost {
		reply := g.supervisor.Ask(t, g.config.AskTimeout)
		if !reply.OK {
			f.tell(gatewaymsg.Occurrence{Kind: gatewaymsg.RefusedByRules, Target: t})
			f.end()
			return nil, false
		}
		end = func() { f.end(); g.supervisor.Release(t) }
		f.answered, admitted = true, f.admit(reply.Approved)
	}
	if !admitted {
		g.reports.Record(gatewaymsg.Occurrence{Kind: gatewaymsg.RefusedByRules, Target: t})
		end()
	}
	return end, admitted
}

func (g *gateway) relayTo(client *sock.Socket, t policy.Target) {
	f := g.newFlow(t)
	f.own(client)
	if g.config.Explain {
		f.clientPort = client.RemotePort()
	}
	end, admitted := f.admitOrAsk()
	if !admitted {
		return
	}
	defer end()
	account, ok := g.accountFor(t)
	if !ok {
		return
	}
	if inspect, secure := f.inspects(client); inspect {
		f.inspect(client, account, secure)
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
		watcher.Ignore() // on localhost the port identifies the service, so host names do not matter
	}
	relay(f, client, server, watcher, account)
}

func (g *gateway) relayToBroker(client *sock.Socket) {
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

// dialBroker connects to the user's broker. If it returns nil, an event says why.
func (f *flow) dialBroker() *sock.Socket {
	if f.g.config.Broker != nil {
		f.target = *f.g.config.Broker
	}
	// No rule is needed, but the operator may withdraw the broker or deny its address.
	if !f.admit(false) {
		f.report(errors.New(gatewaymsg.BrokerWithdrawn))
		return nil
	}
	if f.g.config.Broker == nil {
		server := f.g.requestSocket(gatewaymsg.OpBroker, policy.Target{})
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

// requestSocket asks the supervisor for a socket. If it returns nil, an event says
// why.
func (g *gateway) requestSocket(op gatewaymsg.Op, t policy.Target) *sock.Socket {
	reply, files := g.supervisor.Call(gatewaymsg.Request{Op: op, Target: t})
	if !reply.OK || len(files) != 1 {
		ipc.CloseAll(files)
		return nil
	}
	conn, err := sock.FromReceived(files[0])
	if err != nil {
		return nil
	}
	return conn
}
