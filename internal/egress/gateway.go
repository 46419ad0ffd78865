package egress

import (
	"errors"
	"fmt"
	"os"
	"time"

	"github.com/jpillora/backoff"

	"github.com/cordon/cordon/internal/egress/gatewayproc"
	"github.com/cordon/cordon/internal/egress/listeners"
	"github.com/cordon/cordon/internal/model/events"
	"github.com/cordon/cordon/internal/model/gatewaymsg"
	"github.com/cordon/cordon/internal/model/policy"
	"github.com/cordon/cordon/internal/process/ipc"
)

// The pause before a gateway's restart doubles with each death, until a gateway has
// lasted for steadyAfter.
const (
	minBackoff  = 10 * time.Millisecond
	maxBackoff  = 5 * time.Second
	steadyAfter = 10 * time.Second
)

var errIdle = errors.New("the gateway was idle")

// supervise runs one gateway after another, each when there is traffic for it.
// The first may be running already.
func (n *Network) supervise(running *gatewayproc.Gateway) {
	if running == nil {
		running = n.startEarly()
	}
	pause := backoff.Backoff{Min: minBackoff, Max: maxBackoff}
	for ; ; running = nil {
		var err error
		if running == nil {
			running, err = n.startOnTraffic()
		}
		if err == nil {
			began := time.Now()
			if err = running.Run(n.handle, n.gatewayEnded); time.Since(began) > min(steadyAfter, n.cfg.IdleTimeout) {
				pause.Reset()
			}
		}
		if n.ctx.Err() != nil {
			return
		}
		if !errors.Is(err, errIdle) {
			n.reportDeath(err)
		}
		select {
		case <-time.After(pause.Duration()):
		case <-n.ctx.Done():
			return
		}
	}
}

func (n *Network) reportDeath(err error) {
	n.cfg.Log.Warn("the gateway ended", "error", err)
	message := "the gateway ended, and its connections with it: " + err.Error()
	if errors.Is(err, ipc.ErrProtocol) {
		// What it wrote may be a dump of its memory, the proxy's password included.
		message = "the gateway crashed or misbehaved, and its connections ended with it; the supervisor's log has details"
	}
	n.cfg.Record(events.Event{Type: events.GatewayDied, Message: message})
}

// startEarly starts a gateway if one is expected, and otherwise returns nil. Each run that has used
// its gateway leads to one early start at most, so a crowd of idle sandboxes gets none.
func (n *Network) startEarly() *gatewayproc.Gateway {
	if !n.cfg.OneRun || n.Mode() == policy.None {
		return nil
	}
	if _, expected := n.cfg.Builder.expected.LoadAndDelete(n.cfg.User.UID); !expected {
		return nil
	}
	g, err := n.startGateway()
	if err != nil {
		return nil // The start on traffic says why, if it fails too.
	}
	n.connect(g)
	return g
}

// startOnTraffic waits for the workload to use a listener, and then starts a gateway.
func (n *Network) startOnTraffic() (*gatewayproc.Gateway, error) {
	if err := n.listeners.AwaitTraffic(n.ctx); err != nil {
		return nil, err
	}
	g, err := n.startGateway()
	if err != nil {
		return nil, fmt.Errorf("it could not start: %w", err)
	}
	n.connect(g)
	return g, nil
}

func (n *Network) startGateway() (*gatewayproc.Gateway, error) {
	meter, err := n.meter.File()
	if err != nil {
		return nil, err
	}
	placement, err := n.cfg.Cgroup()
	if err != nil {
		return nil, err
	}
	defer placement.Close()
	return gatewayproc.Start(n.ctx, placement, gatewaymsg.Setup{
		User:                n.cfg.User,
		Filter:              n.cfg.Filter,
		RootsFile:           os.Getenv("SSL_CERT_FILE"),
		StandIns:            n.cfg.StandIns,
		RealAddresses:       n.cfg.RealAddresses,
		SupervisorTimeout:   n.cfg.SupervisorTimeout,
		IdleTimeout:         n.cfg.IdleTimeout,
		Ask:                 n.cfg.Ask,
		Explain:             n.cfg.Tell != nil,
		Quiet:               n.cfg.Quiet,
		AskTimeout:          n.cfg.AskTimeout,
		MaxSendBytes:        n.cfg.MaxSendBytes,
		MaxSendBytesPerHost: n.cfg.MaxSendBytesPerHost,
		Broker:              n.broker,
	}, meter, n.store.Bucket())
}

// connect sends a new or adopted gateway the present state, and makes it the one that
// gets every later change. The channel closes when that state is in force.
func (n *Network) connect(g *gatewayproc.Gateway) <-chan struct{} {
	n.mu.Lock()
	defer n.mu.Unlock()
	if n.closed {
		g.Kill(nil)
		return nil
	}
	n.gateway = g
	n.requireInspection(g)
	state := gatewaymsg.State{Policy: n.rules.Policy().Snapshot(), Labels: n.firewall.Labels()}
	state.Names, state.FirstStandIn = n.firewall.Names()
	g.SendAfterKeeper(gatewaymsg.Order{State: &state, Expiries: n.rules.Expiries()})
	// These go before the listeners, or a connection could bypass the proxy or its route.
	n.sendOperatorLimits(g)
	if n.authority.Key != nil {
		g.Send(gatewaymsg.Order{Authority: new(n.authority.Authority)})
	}
	if files := n.resolverFiles(); files != nil {
		g.SendOwned(gatewaymsg.Order{Resolver: true}, files...)
	}
	n.sendListeners(g, n.listeners.All())
	return g.SendForAck(gatewaymsg.Order{})
}

func (n *Network) sendListeners(g *gatewayproc.Gateway, list []listeners.Listener) {
	for _, l := range list {
		if l.Service == gatewaymsg.ServeSYN || l.Service == gatewaymsg.ServeLoopbackSYN {
			n.sendSYNLog(g, l)
		} else {
			g.SendListener(l.Listener, l.File)
		}
	}
}

func (n *Network) gatewayEnded() {
	n.mu.Lock()
	defer n.mu.Unlock()
	n.gateway = nil
	n.forgetAsks()
}
