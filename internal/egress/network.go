// Package egress runs the network of one sandbox. It builds the namespaces, keeps the
// firewall and the gateway in step with the rules, and answers the gateway's requests.
//
// It runs in the supervisor, as root, and never sees a packet. It owns all the
// state that matters (rules, names, asks, quotas), so a gateway can be killed at
// any time, and it treats the gateway as hostile: requests.go lists what one may
// ask for, and anything else ends it. That state is also saved in the keeper, from
// which the next supervisor adopts the network.
package egress

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"log/slog"
	"net"
	"net/netip"
	"os"
	"sync"
	"sync/atomic"
	"time"

	"github.com/cordon/cordon/internal/egress/authority"
	"github.com/cordon/cordon/internal/egress/explain"
	"github.com/cordon/cordon/internal/egress/firewall"
	"github.com/cordon/cordon/internal/egress/gatewayproc"
	"github.com/cordon/cordon/internal/egress/listeners"
	"github.com/cordon/cordon/internal/egress/ruleset"
	"github.com/cordon/cordon/internal/egress/store"
	"github.com/cordon/cordon/internal/model/errdefs"
	"github.com/cordon/cordon/internal/model/gatewaymsg"
	"github.com/cordon/cordon/internal/model/policy"
	"github.com/cordon/cordon/internal/netns"
)

// specField is where a launch request has its network.
const specField = "spec.network."

// A Network is the network of one sandbox. Its methods are safe for concurrent use.
type Network struct {
	cfg    Config
	broker *policy.Target // nil unless the gateway dials the broker itself
	// resources is empty until Attach.
	resources

	// Each of these has its own lock, which is taken after mu.
	store    *store.Store
	firewall *firewall.Firewall
	meter    *gatewayproc.Meter
	history  *explain.History

	ctx       context.Context // ends with Close
	cancel    context.CancelFunc
	workers   sync.WaitGroup
	closeOnce func() error
	// used says that a gateway has had something to do.
	used atomic.Bool

	// changeMu orders policy changes, each from its checks until the gateway has
	// acknowledged it. drainMu orders reads of the kernel's refusals. They are
	// taken in that order, and before mu.
	changeMu sync.Mutex
	drainMu  sync.Mutex
	// mayRelay says that Config.RelayPorts may have been given ports. changeMu guards it.
	mayRelay bool

	// mu guards these, and the proxy and routes in cfg. It is never held while waiting
	// for the gateway or the keeper.
	mu      sync.Mutex
	closed  bool
	serving bool
	gateway *gatewayproc.Gateway // set while one runs
	rules   *ruleset.Set
	expiry  *time.Timer
	asks    askTable
	// countedPorts is how many loopback ports Config.CountDescriptors has been told of.
	countedPorts int
	// loggedPorts has the loopback ports whose SYNs are logged, if they are known.
	loggedPorts *[]uint16
	// authority, like the routes, changes only under changeMu too.
	authority authority.Authority
}

// New checks the config and compiles its rules. It leaves nothing if it fails.
func New(cfg Config) (*Network, error) {
	n, err := newNetwork(cfg)
	if err == nil {
		if n.rules, err = ruleset.New(cfg.Operator, cfg.Request); err == nil {
			err = n.checkFits(n.rules.Policy())
		}
		err = requestError(specField, err)
	}
	if err != nil {
		return nil, errors.Join(err, n.Close())
	}
	return n, nil
}

// newNetwork sets what follows from the config alone, at launch and at adoption. Even
// with an error it returns a Network, to be closed.
func newNetwork(cfg Config) (n *Network, err error) {
	cfg.StandIns = cmp.Or(cfg.StandIns, policy.DefaultStandIns())
	cfg.AskTimeout = cmp.Or(cfg.AskTimeout, DefaultAskTimeout)
	cfg.SupervisorTimeout = cmp.Or(cfg.SupervisorTimeout, DefaultSupervisorTimeout)
	cfg.IdleTimeout = cmp.Or(cfg.IdleTimeout, DefaultIdleTimeout)
	if cfg.Builder == nil {
		cfg.Builder = NewBuilder()
	}
	cfg.Ask = cfg.Ask && cfg.Request.Mode != policy.None
	if cfg.Log == nil {
		cfg.Log = slog.New(slog.DiscardHandler)
	}
	s := store.New(cfg.Log)
	n = &Network{cfg: cfg, store: s, meter: gatewayproc.NewMeter(s), history: explain.NewHistory(s), asks: newAskTable()}
	n.ctx, n.cancel = context.WithCancel(context.Background())
	n.closeOnce = sync.OnceValue(n.close)

	var hold time.Duration
	if cfg.Ask {
		hold = cfg.AskTimeout
	}
	if n.firewall, err = firewall.New(cfg.StandIns, hold, cfg.Tell != nil, s); err != nil {
		return n, err
	}
	n.firewall.Remember(cfg.Remembered.Names, cfg.Remembered.Labels)
	if n.broker, err = cfg.Broker.target(); err != nil {
		return n, errdefs.New(errdefs.InvalidArgument, "spec.broker.upstream", "%w", err)
	}
	return n, nil
}

// Topology returns the topology of the spare that Use needs.
func (n *Network) Topology() Topology {
	n.mu.Lock()
	defer n.mu.Unlock()
	if n.cfg.OwnStack {
		return Topology{StandIns: n.cfg.StandIns, OwnStack: true}
	}
	return TopologyOf(n.cfg.Request.Mode, n.cfg.StandIns)
}

// Attach is Use with a spare that it builds now, around the sandbox's network
// namespace. It takes the file over, even if it fails.
func (n *Network) Attach(ns *os.File) error {
	n.mu.Lock()
	builder := n.cfg.Builder
	n.mu.Unlock()
	spare, err := builder.NewSpare(n.Topology(), ns)
	if err != nil {
		return err
	}
	return n.Use(spare)
}

// Use makes a spare the sandbox's network. For rules of names alone that takes no
// system call, and for addresses one netlink batch; asks, IPv6, loopback ports
// and a broker add their own. It takes the spare over, even if it fails; the
// Network must then be closed.
func (n *Network) Use(spare *Spare) error {
	topology := n.Topology()
	n.mu.Lock()
	defer n.mu.Unlock()
	switch {
	case n.closed || n.sandbox != nil:
		return errors.Join(errors.New("the network is closed or already attached"), spare.Close())
	case spare.sandbox == nil || spare.topology != topology:
		return errors.Join(errors.New("the spare network is used, or of another topology"), spare.Close())
	}
	n.resources = spare.take()
	if err := n.openBroker(); err != nil {
		return err
	}
	if err := n.firewall.Use(n.table, n.link); err != nil {
		return err
	}
	requested := n.rules.AllowRules()
	err := n.firewall.Update(n.rules, n.asks.admittedTargets(), requested)
	if err == nil {
		_, err = n.openLoopback(n.rules, requested)
	}
	if err != nil {
		return requestError(specField, err)
	}
	return n.logLoopbackSYNs()
}

// openBroker adds the broker's two listeners: the caller's Unix socket, and a loopback
// port. The caller holds n.mu.
func (n *Network) openBroker() error {
	b := n.cfg.Broker
	if b == nil {
		return nil
	}
	defer b.Listener.Close()
	at := netip.AddrPortFrom(listeners.LoopbackAddrs()[0], BrokerPort)
	return errors.Join(n.listeners.Add(gatewaymsg.ServeBroker, b.Listener),
		n.listeners.Open(n.sandbox, gatewaymsg.ServeBroker, netns.LoopbackTCP(at)))
}

// Serve returns at once. From then on, traffic on any listener starts the gateway.
func (n *Network) Serve() { n.serve(nil) }

// serve starts the network's goroutines. running is an adopted gateway, or nil.
func (n *Network) serve(running *gatewayproc.Gateway) {
	n.mu.Lock()
	defer n.mu.Unlock()
	if n.usable() != nil || n.serving {
		return
	}
	n.serving = true
	n.workers.Go(func() { n.supervise(running) })
	for _, r := range n.refusers {
		n.workers.Go(func() { n.watchRefusals(r) })
	}
}

// Rules returns the rules in force, or after Close the last that were.
func (n *Network) Rules() Rules { return n.currentRules().Rules() }

func (n *Network) currentRules() *ruleset.Set {
	n.mu.Lock()
	defer n.mu.Unlock()
	return n.rules
}

// Suggest returns the smallest allowlist, and the private addresses, that cover what the
// sandbox reached or was refused, with notices of what it left out. It works after Close.
func (n *Network) Suggest() (allow, allowPrivate, notices []string) {
	n.mu.Lock()
	x := n.explainer()
	n.mu.Unlock()
	return x.Suggest()
}

// explainer returns what words events under the present rules. The caller holds n.mu.
func (n *Network) explainer() explain.Explainer {
	return explain.Explainer{
		Rules: n.rules, History: n.history, StandIns: n.cfg.StandIns, AskTimeout: n.cfg.AskTimeout,
		MaxSendBytes: n.cfg.MaxSendBytes, MaxSendBytesPerHost: n.cfg.MaxSendBytesPerHost,
		Routes: n.cfg.Routes, Broker: n.cfg.Broker.upstream(), HasBroker: n.cfg.Broker != nil,
	}
}

// Cookie returns the SO_NETNS_COOKIE of the sandbox's namespace, or 0 before Attach.
func (n *Network) Cookie() uint64 {
	n.mu.Lock()
	defer n.mu.Unlock()
	return n.cookie
}

// DialLoopback connects, from inside the sandbox, to a port of its 127.0.0.1 or
// else of its ::1.
func (n *Network) DialLoopback(ctx context.Context, port uint16) (*net.TCPConn, error) {
	n.mu.Lock()
	sandbox, err := n.sandbox, n.usable()
	n.mu.Unlock()
	if err != nil {
		return nil, err
	}
	var conn *net.TCPConn
	// Given one literal address, net makes the socket on the calling thread.
	err = sandbox.Do(func() (first error) {
		for _, addr := range listeners.LoopbackAddrs() {
			var err error
			if conn, err = new(net.Dialer).DialTCP(ctx, "tcp", netip.AddrPort{}, netip.AddrPortFrom(addr, port)); err == nil {
				return nil
			}
			first = cmp.Or(first, err)
		}
		return first
	})
	switch {
	case err == nil:
		return conn, nil
	case ctx.Err() != nil:
		return nil, ctx.Err()
	default:
		return nil, errdefs.New(errdefs.PortUnreachable, "port", "nothing accepts connections on port %d of the sandbox's loopback: %w", port, err)
	}
}

// usable returns an error unless the network is attached and open. The caller holds
// n.mu.
func (n *Network) usable() error {
	if n.closed || n.sandbox == nil {
		return errdefs.New(errdefs.SandboxNotRunning, "", "the sandbox's network is not up")
	}
	return nil
}

// Close kills and reaps the gateway, and ends every goroutine and descriptor.
// The kernel removes the namespaces afterwards, in its own time. Close may be
// called at any stage, and again.
func (n *Network) Close() error { return n.closeOnce() }

func (n *Network) close() error {
	n.cancel()
	n.mu.Lock()
	n.closed = true
	if n.expiry != nil {
		n.expiry.Stop()
	}
	n.asks.abandon()
	if n.gateway != nil {
		n.gateway.Kill(nil)
	}
	n.mu.Unlock()
	n.workers.Wait()
	if n.cfg.OneRun && n.used.Load() {
		n.cfg.Builder.expected.Store(n.cfg.User.UID, nil)
	}

	n.changeMu.Lock()
	defer n.changeMu.Unlock()
	n.mu.Lock()
	defer n.mu.Unlock()
	n.cfg.Bucket.Clear()
	n.store.Use(nil)
	if b := n.cfg.Broker; b != nil && n.sandbox == nil {
		_ = b.Listener.Close() // nothing is buffered
	}
	err := errors.Join(n.resources.release(), n.meter.Close(), n.countPorts(0, false))
	// A closed Network is kept for Rules and Suggest, which need none of this.
	n.firewall.Forget()
	n.cfg, n.asks, n.authority = Config{StandIns: n.cfg.StandIns}, askTable{}, authority.Authority{}
	n.broker, n.link, n.expiry = nil, nil, nil
	if err != nil {
		return fmt.Errorf("close the network: %w", err)
	}
	return nil
}

// after runs fn as a worker when d has passed, unless the Network has closed.
func (n *Network) after(d time.Duration, fn func()) *time.Timer {
	return time.AfterFunc(d, func() {
		n.mu.Lock()
		defer n.mu.Unlock()
		if !n.closed {
			n.workers.Go(fn)
		}
	})
}
