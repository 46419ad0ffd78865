package gateway

import (
	"errors"
	"net"

	"github.com/cordon/cordon/internal/child/broker"
	"github.com/cordon/cordon/internal/child/gateway/quota"
	"github.com/cordon/cordon/internal/model/gatewaymsg"
	"github.com/cordon/cordon/internal/model/policy"
)

var errNoAccount = errors.New("its bytes cannot be charged to the sandbox's quota; the sandbox's events say why")

// accountFor returns where a target's bytes are counted. Without a quota only
// loopback ports need an account, as the firewall counts the rest. If it reports
// false, an event says why.
func (g *gateway) accountFor(t policy.Target) (quota.Account, bool) {
	if !g.meter.Limited() && t.Name != policy.Localhost {
		return quota.Account{}, true
	}
	host := gatewaymsg.Account(t)
	if known, ok := g.accounts.Load(host); ok {
		return known.(quota.Account), true
	}
	reply, _ := g.supervisor.Call(gatewaymsg.Request{Op: gatewaymsg.OpSlot, Target: t})
	if !reply.OK {
		return quota.Account{}, false
	}
	g.accounts.Store(host, g.meter.Account(reply.Slot))
	return g.meter.Account(reply.Slot), true
}

// brokerAccount returns the account of the user's own broker, as accountFor does for a target.
func (g *gateway) brokerAccount() (quota.Account, bool) {
	if !g.meter.Limited() {
		return quota.Account{}, true
	}
	return g.accountFor(gatewaymsg.BrokerAccount(g.config.Broker))
}

// routeQuota returns the quota of requests to an upstream: the account of its host, which direct
// traffic to that host shares.
func (g *gateway) routeQuota(t policy.Target) (broker.Quota, error) {
	account, ok := g.accountFor(t)
	if !ok {
		return nil, errNoAccount
	}
	return routeQuota{account}, nil
}

type routeQuota struct{ account quota.Account }

func (q routeQuota) Take(n int64) error {
	if _, exceeded := q.account.Send(int(n), true); exceeded != "" {
		return quotaError{&flowError{Kind: exceeded}}
	}
	return nil
}

func (q routeQuota) Return(n int64) { q.account.Refund(int(n)) }

// A quotaError is a broker.ErrOverQuota with the flowError that says which quota it was.
type quotaError struct{ cause *flowError }

func (quotaError) Error() string     { return broker.ErrOverQuota.Error() }
func (e quotaError) Unwrap() []error { return []error{broker.ErrOverQuota, e.cause} }

// A meteredConn is a connection of the gateway's own to host. Its bytes are charged to account,
// as a relayed connection's are.
type meteredConn struct {
	net.Conn
	g       *gateway
	account quota.Account
	host    policy.Target
}

func (c *meteredConn) Read(p []byte) (int, error) {
	n, err := c.Conn.Read(p)
	c.account.Receive(n)
	return n, err
}

func (c *meteredConn) Write(p []byte) (int, error) {
	granted, exceeded := c.account.Send(len(p), false)
	if exceeded == "" {
		return c.Conn.Write(p)
	}
	refused := &flowError{Kind: exceeded, Target: c.host}
	c.g.reports.Record(gatewaymsg.Occurrence(*refused))
	n, _ := c.Conn.Write(p[:granted]) // the connection ends either way
	return n, quotaError{refused}
}
