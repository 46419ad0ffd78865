package gateway

import (
	"errors"
	"sync/atomic"

	"github.com/cordon/cordon/internal/child/gateway/quota"
	"github.com/cordon/cordon/internal/child/gateway/sock"
	"github.com/cordon/cordon/internal/child/gateway/syn"
	"github.com/cordon/cordon/internal/child/gateway/tunnel"
	"github.com/cordon/cordon/internal/child/gateway/wire"
	"github.com/cordon/cordon/internal/model/gatewaymsg"
	"github.com/cordon/cordon/internal/model/policy"
	"github.com/cordon/cordon/internal/process/ipc"
)

// serveStreams hands each connection to the attempt that awaits it, or else to serve.
func (g *gateway) serveStreams(listener *sock.Socket, open *atomic.Int32, serve func(client *sock.Socket, ends syn.Ends)) {
	for client, from := listener.Accept(); client != nil; client, from = listener.Accept() {
		client.PrepareStream()
		ends := syn.Ends{From: from, To: client.LocalAddr()}
		if !g.attempts.Claim(client, ends) && !g.runCounted(open, func() { serve(client, ends) }) {
			client.Close()
		}
	}
}

// runCounted starts serving a connection, and reports true, if fewer than MaxConnections are open.
func (g *gateway) runCounted(open *atomic.Int32, serve func()) bool {
	if open.Add(1) > gatewaymsg.MaxConnections {
		// Record blocks, which leaves the rest of a flood in the kernel's queue.
		g.reports.Record(gatewaymsg.Occurrence{Kind: gatewaymsg.RefusedConnections})
		open.Add(-1)
		return false
	}
	g.workers.run(func() {
		defer open.Add(-1)
		serve()
	})
	return true
}

func loopbackTarget(port uint16) policy.Target {
	return policy.Target{Name: policy.Localhost, Protocol: policy.TCP, Port: port}
}

func (g *gateway) relayDiverted(client *sock.Socket, ends syn.Ends) {
	if !ends.To.IsValid() {
		client.Close()
		return
	}
	g.relayTo(client, ends, g.target(ends.To, policy.TCP))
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

// relayTo serves a connection that was accepted before anything was dialled for it.
func (g *gateway) relayTo(client *sock.Socket, ends syn.Ends, t policy.Target) {
	f := g.newFlow(t)
	f.own(client)
	f.clientPort = ends.From.Port()
	end, admitted := f.admitOrAsk()
	if !admitted {
		return
	}
	defer end()
	if account, ok := g.accountFor(t); ok {
		f.serve(client, account, nil)
	}
}

// serve relays or inspects an admitted connection. err is that of its dial, if it has had one.
func (f *flow) serve(client *sock.Socket, account quota.Account, err error) {
	if inspect, secure := f.inspects(client); inspect {
		f.inspect(client, account, secure)
		return
	}
	server := f.dialled
	if server == nil && err == nil {
		server, err = f.dial()
	}
	if tunnel.IsForbidden(err) {
		f.forward(client, account, err)
		return
	}
	if err != nil {
		f.report(err)
		return
	}
	watcher := wire.New(f.checkClaim)
	if f.target.Name == policy.Localhost {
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
