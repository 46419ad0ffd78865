// Package egress runs the network of one sandbox. It builds the namespaces and
// the firewall, keeps the firewall in step with the policy, and starts, feeds
// and watches the gateway.
//
// It runs in the supervisor, as root, and never sees a packet. It owns all the
// state that matters (rules, names, asks, quotas), so a gateway can be killed at
// any time, and it treats the gateway as hostile: requests.go lists what one may
// ask for, and anything else ends it.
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

	"golang.org/x/sys/unix"

	"github.com/cordon/cordon/internal/errdefs"
	"github.com/cordon/cordon/internal/gateway"
	"github.com/cordon/cordon/internal/netns"
	"github.com/cordon/cordon/internal/nft"
	"github.com/cordon/cordon/internal/policy"
)

// specField is where a launch request has its network.
const specField = "spec.network."

// A Network is the network of one sandbox. Its methods are safe for concurrent use.
type Network struct {
	cfg      Config
	broker   *policy.Target
	outer    *netns.Namespace // nil in mode none, like firewall and doorbell
	firewall *nft.Table
	doorbell *nft.Doorbell

	ctx       context.Context // ends with Close
	cancel    context.CancelFunc
	workers   sync.WaitGroup
	closeOnce func() error

	// changeMu orders policy changes, each from its checks until the gateway has
	// acknowledged it. drainMu orders reads of the kernel's refusals. They are
	// taken in that order, and before mu.
	changeMu sync.Mutex
	drainMu  sync.Mutex
	drained  drainState

	// mu is never held while waiting for the gateway.
	mu         sync.Mutex
	closed     bool
	serving    bool
	sandbox    *netns.Namespace // nil until Attach
	link       *netns.Link
	cookie     uint64
	listeners  []listener
	tripwire   *tripwire // set while no gateway runs
	gateway    *child    // set while one does
	rules      *ruleset
	expiry     *time.Timer
	installed  map[policy.Span]bool // what the firewall allows
	nameLoad   load                 // what names take of it
	layout     nft.Layout           // the firewall as it was installed
	ipv6       bool                 // whether the firewall has its IPv6 half
	editFailed bool                 // whether its last update failed
	names      nameTable
	meter      *gateway.Meter // nil until the first gateway
	slots      map[string]int // in the meter, by account
	asks       askTable
	history    history
}

// New builds what needs no sandbox yet. It leaves nothing if it fails.
func New(cfg Config) (*Network, error) {
	cfg.StandIns = cmp.Or(cfg.StandIns, netns.DefaultStandIns())
	cfg.AskTimeout = cmp.Or(cfg.AskTimeout, DefaultAskTimeout)
	cfg.Ask = cfg.Ask && cfg.Request.Mode != policy.None
	if cfg.Log == nil {
		cfg.Log = slog.New(slog.DiscardHandler)
	}
	n := &Network{cfg: cfg, installed: map[policy.Span]bool{}, slots: map[string]int{}}
	n.ctx, n.cancel = context.WithCancel(context.Background())
	n.closeOnce = sync.OnceValue(n.close)
	if err := n.build(); err != nil {
		return nil, errors.Join(err, n.Close())
	}
	return n, nil
}

func (n *Network) build() (err error) {
	if b := n.cfg.Broker; b != nil {
		if err := n.adopt([]listener{{Listener: gateway.Listener{Service: gateway.ServeBroker}}}, []*os.File{b.Listener}); err != nil {
			return err
		}
	}
	if n.broker, err = n.cfg.Broker.target(); err != nil {
		return errdefs.New(errdefs.InvalidArgument, "spec.broker.upstream", "%w", err)
	}
	addrs, err := netns.Divide(n.cfg.StandIns)
	if err != nil {
		return err
	}
	n.names = nameTable{pool: n.cfg.StandIns, first: addrs.FirstStandIn, addrs: map[string]netip.Addr{}}
	if n.rules, err = firstRuleset(n.cfg.Operator, n.cfg.Request); err != nil {
		return requestError(specField, err)
	}
	if err := n.checkFits(n.rules.policy); err != nil {
		return requestError(specField, err)
	}
	if n.rules.mode == policy.None {
		return nil
	}
	if n.outer, err = netns.NewOuter(); err != nil {
		return err
	}
	return n.createFirewall()
}

// Attach connects the sandbox's network namespace and opens the listeners in
// it. It takes the file over, even if it fails; the Network must then be closed.
func (n *Network) Attach(ns *os.File) error {
	sandbox, err := netns.FromFile(ns)
	if err != nil {
		return errors.Join(err, ns.Close())
	}
	n.mu.Lock()
	defer n.mu.Unlock()
	if n.closed || n.sandbox != nil {
		return errors.Join(errors.New("the network is closed or already attached"), sandbox.Close())
	}
	n.sandbox = sandbox
	if n.outer == nil {
		err = sandbox.SetUpLoopback()
	} else {
		n.link, err = netns.Connect(sandbox, n.outer, n.cfg.StandIns)
	}
	if err != nil {
		return err
	}
	requested := n.rules.allowRules()
	if err := n.routeIPv6(requested); err != nil {
		return requestError(specField, err)
	}
	if err := n.openListeners(); err != nil {
		return err
	}
	// The cookie of any socket is that of its namespace, which saves a visit.
	err = control(n.listeners[len(n.listeners)-1].file, func(fd int) (err error) {
		n.cookie, err = unix.GetsockoptUint64(fd, unix.SOL_SOCKET, unix.SO_NETNS_COOKIE)
		return os.NewSyscallError("getsockopt SO_NETNS_COOKIE", err)
	})
	if err != nil {
		return err
	}
	_, err = n.openLoopback(n.rules.policy, requested)
	return requestError(specField, err)
}

// Serve returns at once. From then on, traffic on any listener starts the gateway.
func (n *Network) Serve() {
	n.mu.Lock()
	defer n.mu.Unlock()
	if n.closed || n.serving {
		return
	}
	n.serving = true
	n.workers.Go(n.supervise)
	if n.doorbell != nil {
		n.workers.Go(n.answerDoorbell)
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
	closeListeners(n.listeners)
	n.listeners = nil
	var errs []error
	if n.meter != nil {
		errs = append(errs, n.meter.Close())
	}
	if n.doorbell != nil {
		errs = append(errs, n.doorbell.Close())
	}
	if n.firewall != nil {
		errs = append(errs, n.firewall.Close())
	}
	for _, ns := range []*netns.Namespace{n.outer, n.sandbox} {
		if ns != nil {
			errs = append(errs, ns.Close())
		}
	}
	// A closed Network is kept for Rules and Suggest, which need none of this.
	n.cfg = Config{StandIns: n.cfg.StandIns}
	n.installed, n.slots, n.names, n.asks = nil, nil, nameTable{}, askTable{}
	n.broker, n.link, n.meter, n.layout, n.expiry, n.history.bare = nil, nil, nil, nil, nil, nil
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
