package gateway

import (
	"cmp"
	"errors"
	"net"
	"slices"
	"sync/atomic"

	"github.com/cordon/cordon/internal/child/broker"
	"github.com/cordon/cordon/internal/child/gateway/gitssh"
	"github.com/cordon/cordon/internal/child/gateway/sock"
	"github.com/cordon/cordon/internal/child/gitpush"
	"github.com/cordon/cordon/internal/model/gatewaymsg"
	"github.com/cordon/cordon/internal/model/route"
)

// serveGitSSH serves a connection that git has made in place of one to an ssh remote.
func (g *gateway) serveGitSSH(client *sock.Socket) {
	client.ResetOnClose(false) // no reset is needed: ssh shows a truncated session
	if conn, err := client.AsConn(); err == nil {
		gitssh.Serve(conn, sshGateway{g})
	}
}

// An sshGateway implements gitssh.Gateway.
type sshGateway struct{ *gateway }

func (g sshGateway) Remote(name string) *route.Route {
	g.mu.Lock()
	defer g.mu.Unlock()
	i := slices.IndexFunc(g.routes, func(r route.Route) bool { return r.Name == name && r.Git != nil && r.Git.SSH != nil })
	if i < 0 {
		return nil
	}
	atomic.AddUint64(&g.meter.Routes[i].Requests, 1)
	return &g.routes[i]
}

func (g sshGateway) Dial(r *route.Route) (net.Conn, error) {
	f := g.newFlow(r.Git.Target())
	f.relayed = true
	release, ok := f.admitOrAsk()
	if !ok {
		return nil, errors.New("the sandbox's rules do not allow " + f.target.String())
	}
	account, ok := g.accountFor(f.target)
	var server *sock.Socket
	var conn net.Conn
	err := errNoAccount
	if ok {
		server, err = f.dial()
	}
	if err == nil {
		conn, err = f.conn(server, false)
	}
	if err != nil {
		f.report(err)
		release()
		return nil, dialError{err}
	}
	return &meteredConn{broker.OnClose(conn, release), g.gateway, account, f.target}, nil
}

func (g sshGateway) DialAgent(r *route.Route) (net.Conn, error) {
	reply, files := g.supervisor.Call(gatewaymsg.Request{Op: gatewaymsg.OpAgent, Secret: r.Name})
	if len(files) != 1 {
		return nil, errors.New(cmp.Or(reply.Problem, "no supervisor is running"))
	}
	defer files[0].Close()
	return net.FileConn(files[0])
}

func (g sshGateway) Report(r *route.Route, err error) {
	o := gatewaymsg.Occurrence{Kind: gatewaymsg.UpstreamFailed, Route: r.Name, Target: r.Git.Target(), Detail: err.Error()}
	g.reports.Record(asRefusedPush(o, err))
}

// asRefusedPush makes o the report of a refused push, if err is that.
func asRefusedPush(o gatewaymsg.Occurrence, err error) gatewaymsg.Occurrence {
	if refusal, ok := errors.AsType[*gitpush.Refusal](err); ok {
		return gatewaymsg.Occurrence{Kind: gatewaymsg.RefusedPush, Route: o.Route, Target: o.Target, Detail: refusal.Reason, Path: refusal.Grant}
	}
	return o
}
