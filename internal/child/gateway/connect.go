package gateway

import (
	"cmp"
	"errors"
	"os"
	"slices"

	"golang.org/x/sys/unix"

	"github.com/cordon/cordon/internal/child/gateway/sock"
	"github.com/cordon/cordon/internal/child/gateway/syn"
	"github.com/cordon/cordon/internal/child/gateway/tunnel"
	"github.com/cordon/cordon/internal/model/gatewaymsg"
	"github.com/cordon/cordon/internal/model/policy"
)

// serveSYNs starts answering the connects in a log. raw are the log's raw sockets.
func (g *gateway) serveSYNs(service gatewaymsg.Service, messages *sock.Socket, raw []*os.File) (err error) {
	log := &syn.Log{Messages: messages}
	if len(raw) == 0 {
		return errors.New("a log of SYNs came without a raw socket")
	}
	if log.IPv4, err = sock.New(raw[0]); err == nil && len(raw) > 1 {
		log.IPv6, err = sock.New(raw[1])
	}
	if err != nil {
		return err
	}
	go g.attempts.Serve(log, func(a *syn.Attempt) {
		t := loopbackTarget(a.To.Port())
		if service == gatewaymsg.ServeSYN {
			t = g.target(a.To, policy.TCP)
		}
		if !g.runCounted(&g.connections, func() { g.connect(a, t) }) {
			a.Fail(unix.ECONNREFUSED)
		}
	})
	return nil
}

// connect dials t, gives the workload's connect the same outcome, and serves the connection.
func (g *gateway) connect(a *syn.Attempt, t policy.Target) {
	f := g.newFlow(t)
	f.clientPort = a.From.Port()
	defer f.end()
	if a.Refused {
		f.tell(gatewaymsg.Occurrence{Kind: gatewaymsg.RefusedByRules, Target: t})
		a.Fail(unix.ECONNREFUSED)
		return
	}
	if !f.admit(false) {
		// relayTo asks the user. An answer can take longer than a client waits for its connect.
		a.Pass()
		return
	}
	account, ok := g.accountFor(t)
	if !ok {
		a.Fail(unix.ECONNREFUSED)
		return
	}
	server, err := f.dial()
	if err != nil && !f.mayServeDespite(err) {
		f.report(err)
		a.Fail(cmp.Or[error](f.unreachable, unix.ECONNREFUSED))
		return
	}
	if client := a.Accept(f.ctx); client != nil {
		f.own(client)
		f.dialled = server
		f.serve(client, account, err)
	} else if f.ctx.Err() != nil {
		a.Fail(unix.ECONNREFUSED)
	}
}

// mayServeDespite reports whether the flow's requests could reach the server although its dial has failed: one by
// one through a proxy that forbids tunnels, or with an operator's secret, to which the address guard does not apply.
func (f *flow) mayServeDespite(err error) bool {
	if refused, ok := errors.AsType[*flowError](err); ok && refused.Kind == gatewaymsg.RefusedByGuard {
		f.g.mu.Lock()
		defer f.g.mu.Unlock()
		return f.isInspected()
	}
	return tunnel.IsForbidden(err)
}

// takeDialled returns the connection that connect made, once. The flow no longer owns it.
func (f *flow) takeDialled() (server *sock.Socket) {
	f.mu.Lock()
	defer f.mu.Unlock()
	server, f.dialled = f.dialled, nil
	f.sockets = slices.DeleteFunc(f.sockets, func(s *sock.Socket) bool { return s == server })
	return server
}
