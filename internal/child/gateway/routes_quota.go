package gateway

import (
	"errors"
	"net"

	"github.com/cordon/cordon/internal/child/broker"
	"github.com/cordon/cordon/internal/model/policy"
	"github.com/cordon/cordon/internal/model/route"
)

// BrokerPort is where the workload reaches its routes and its broker, on its own loopback.
const BrokerPort = 8787

var errNoAccount = errors.New("its bytes cannot be charged to the sandbox's quota; the sandbox's events say why")

// BrokerAccount returns the host that a broker's bytes are charged to. upstream is nil
// for a broker on a Unix socket, which counts as the port that the workload dials.
func BrokerAccount(upstream *policy.Target) policy.Target {
	if upstream != nil {
		return *upstream
	}
	return policy.Target{Name: policy.Localhost, Protocol: policy.TCP, Port: BrokerPort}
}

// brokerAccount is accountFor the user's own broker.
func (g *gateway) brokerAccount() (account, bool) {
	if !g.ledger.limited() {
		return account{}, true
	}
	return g.accountFor(BrokerAccount(g.config.Broker))
}

// routeQuota charges a route to its upstream's host, together with any direct traffic.
func (g *gateway) routeQuota(r *route.Route) (broker.Quota, error) {
	account, ok := g.accountFor(r.Target())
	if !ok {
		return nil, errNoAccount
	}
	return routeQuota{account}, nil
}

type routeQuota struct{ account account }

func (q routeQuota) Take(n int64) error {
	if _, exceeded := q.account.send(int(n), true); exceeded != "" {
		return quotaError{&incident{Kind: exceeded}}
	}
	return nil
}

func (q routeQuota) Return(n int64) { q.account.refund(int(n)) }

// A quotaError is a broker.ErrOverQuota with the incident that says which quota it was.
type quotaError struct{ cause *incident }

func (quotaError) Error() string     { return broker.ErrOverQuota.Error() }
func (e quotaError) Unwrap() []error { return []error{broker.ErrOverQuota, e.cause} }

// A brokerConn leads to the user's own broker, and is charged as the relay charges one.
type brokerConn struct {
	net.Conn
	g       *gateway
	account account
}

func (c *brokerConn) Read(p []byte) (int, error) {
	n, err := c.Conn.Read(p)
	c.account.receive(n)
	return n, err
}

func (c *brokerConn) Write(p []byte) (int, error) {
	granted, exceeded := c.account.send(len(p), false)
	if exceeded == "" {
		return c.Conn.Write(p)
	}
	refused := &incident{Kind: exceeded, Target: BrokerAccount(c.g.config.Broker)}
	c.g.reports.record(Occurrence(*refused))
	n, _ := c.Conn.Write(p[:granted]) // the connection ends either way
	return n, quotaError{refused}
}
