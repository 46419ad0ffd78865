// Package egress runs the network of one sandbox. It builds the namespaces and
// the firewall, keeps the firewall in step with the policy, and starts, feeds
// and watches the gateway.
//
// It runs in the supervisor, as root, and never sees a packet. It owns all the
// state that matters (rules, names, asks, quotas), so a gateway can be killed at
// any time, and it treats the gateway as hostile: requests.go lists what one may
// ask for, and anything else ends it. That state is also written ahead to a bucket
// (kept.go), from which the next supervisor adopts the network.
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
	"time"

	"github.com/cordon/cordon/internal/child/gateway"
	"github.com/cordon/cordon/internal/model/errdefs"
	"github.com/cordon/cordon/internal/model/policy"
	"github.com/cordon/cordon/internal/netns"
)

// specField is where a launch request has its network.
const specField = "spec.network."

// A Network is the network of one sandbox. Its methods are safe for concurrent use.
type Network struct {
	cfg      Config
	workshop *Workshop
	broker   *policy.Target
	// plumbing is empty until Attach. From then on mu guards its listeners.
	plumbing
	bucket bucket // keeps nothing until Keep

	ctx       context.Context // ends with Close
	cancel    context.CancelFunc
	workers   sync.WaitGroup
	closeOnce func() error

	// changeMu orders policy changes, each from its checks until the gateway has
	// acknowledged it. drainMu orders reads of the kernel's refusals. They are
	// taken in that order, and before mu.
	changeMu sync.Mutex
	drainMu  sync.Mutex
	// full is set, under drainMu, once the firewall has no room to count more hosts.
	full bool

	// mu is never held while waiting for the gateway.
	mu        sync.Mutex
	closed    bool
	serving   bool
	tripwire  *tripwire // set while no gateway runs
	gateway   *child    // set while one does
	rules     *ruleset
	expiry    *time.Timer
	installed map[policy.Span]time.Time // what the firewall allows, and until when
	nameLoad  load                      // what names take of it
	names     nameTable
	meter     *gateway.Meter // nil until the first gateway
	slots     map[string]int // in the meter, by account
	asks      askTable
	history   history
}

// New checks the config and compiles its rules. It leaves nothing if it fails.
func New(cfg Config) (*Network, error) {
	n := newNetwork(cfg)
	if err := n.build(); err != nil {
		return nil, errors.Join(err, n.Close())
	}
	return n, nil
}

func newNetwork(cfg Config) *Network {
	cfg.StandIns = cmp.Or(cfg.StandIns, policy.DefaultStandIns())
	cfg.AskTimeout = cmp.Or(cfg.AskTimeout, DefaultAskTimeout)
	cfg.Patience = cmp.Or(cfg.Patience, DefaultPatience)
	if cfg.Workshop == nil {
		cfg.Workshop = NewWorkshop()
	}
	cfg.Ask = cfg.Ask && cfg.Request.Mode != policy.None
	if cfg.Log == nil {
		cfg.Log = slog.New(slog.DiscardHandler)
	}
	n := &Network{cfg: cfg, workshop: cfg.Workshop, installed: map[policy.Span]time.Time{}, slots: map[string]int{}}
	n.ctx, n.cancel = context.WithCancel(context.Background())
	n.closeOnce = sync.OnceValue(n.close)
	return n
}

func (n *Network) build() (err error) {
	if b := n.cfg.Broker; b != nil {
		if err := n.takeOver(serving(gateway.ServeBroker), []*os.File{b.Listener}); err != nil {
			return err
		}
	}
	if err := n.configure(); err != nil {
		return err
	}
	if n.rules, err = firstRuleset(n.cfg.Operator, n.cfg.Request); err != nil {
		return requestError(specField, err)
	}
	return requestError(specField, n.checkFits(n.rules.policy))
}

// configure sets what follows from the config alone, at launch and at adoption.
func (n *Network) configure() (err error) {
	if n.broker, err = n.cfg.Broker.target(); err != nil {
		return errdefs.New(errdefs.InvalidArgument, "spec.broker.upstream", "%w", err)
	}
	addrs, err := policy.Divide(n.cfg.StandIns)
	n.names = nameTable{pool: n.cfg.StandIns, first: addrs.FirstStandIn, addrs: map[string]netip.Addr{}}
	return err
}

// Shape returns that of the spare which Use needs.
func (n *Network) Shape() Shape {
	n.mu.Lock()
	defer n.mu.Unlock()
	return ShapeOf(n.cfg.Request.Mode, n.cfg.StandIns)
}

// Attach is Use with a spare that it builds now, around the sandbox's network
// namespace. It takes the file over, even if it fails.
func (n *Network) Attach(ns *os.File) error {
	spare, err := n.workshop.NewSpare(n.Shape(), ns)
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
	shape := n.Shape()
	n.mu.Lock()
	defer n.mu.Unlock()
	switch {
	case n.closed || n.sandbox != nil:
		return errors.Join(errors.New("the network is closed or already attached"), spare.Close())
	case spare.sandbox == nil || spare.shape != shape:
		return errors.Join(errors.New("the spare network is used, or of another shape"), spare.Close())
	}
	own := n.listeners
	n.plumbing = spare.take()
	n.listeners = append(n.listeners, own...)

	if n.cfg.Broker != nil {
		at := netip.AddrPortFrom(loopbackAddrs()[0], BrokerPort)
		if err := n.open(n.sandbox, serving(gateway.ServeBroker), netns.LoopbackTCP(at)); err != nil {
			return err
		}
	}
	if config := n.firewallConfig(); config.Hold > 0 {
		if err := n.firewall.EnableHold(config.Hold, config.StandIns); err != nil {
			return err
		}
	}
	requested := n.rules.allowRules()
	err := n.updateFirewall(n.rules, requested)
	if err == nil {
		_, err = n.openLoopback(n.rules.policy, requested)
	}
	return requestError(specField, err)
}

// Serve returns at once. From then on, traffic on any listener starts the gateway.
func (n *Network) Serve() { n.serve(nil) }

// serve begins with a gateway that is running already, if one is given.
func (n *Network) serve(running *child) {
	n.mu.Lock()
	defer n.mu.Unlock()
	if n.closed || n.serving {
		return
	}
	n.serving = true
	n.workers.Go(func() { n.supervise(running) })
	for _, r := range n.refusers {
		n.workers.Go(func() { n.answerDoorbell(r) })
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
		for _, addr := range loopbackAddrs() {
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

// usable says why the network cannot be used now, if so. The caller holds n.mu.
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
	if n.tripwire != nil {
		n.tripwire.close()
	}
	if n.gateway != nil {
		n.gateway.kill(nil)
	}
	n.mu.Unlock()
	n.workers.Wait()

	n.changeMu.Lock()
	defer n.changeMu.Unlock()
	n.mu.Lock()
	defer n.mu.Unlock()
	n.cfg.Bucket.Clear()
	errs := []error{n.plumbing.release()}
	if n.meter != nil {
		errs = append(errs, n.meter.Close())
	}
	// A closed Network is kept for Rules and Suggest, which need none of this.
	n.cfg = Config{StandIns: n.cfg.StandIns}
	n.installed, n.slots, n.names, n.asks = nil, nil, nameTable{}, askTable{}
	n.broker, n.link, n.meter, n.expiry, n.history.bare = nil, nil, nil, nil, nil
	n.bucket, n.history.bucket = bucket{}, bucket{}
	if err := errors.Join(errs...); err != nil {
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

// pause waits for d, and reports false if ctx ends first.
func pause(ctx context.Context, d time.Duration) bool {
	select {
	case <-time.After(d):
		return true
	case <-ctx.Done():
		return false
	}
}
