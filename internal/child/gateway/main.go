package gateway

import (
	"crypto/x509"
	"errors"
	"fmt"
	"io"
	"log/slog"
	"net/netip"
	"os"
	"sync"
	"sync/atomic"
	"time"

	"golang.org/x/sys/unix"

	"github.com/cordon/cordon/internal/child/broker"
	"github.com/cordon/cordon/internal/child/gateway/control"
	"github.com/cordon/cordon/internal/child/gateway/hostaddrs"
	"github.com/cordon/cordon/internal/child/gateway/issuer"
	"github.com/cordon/cordon/internal/child/gateway/nameserver"
	"github.com/cordon/cordon/internal/child/gateway/quota"
	"github.com/cordon/cordon/internal/child/gateway/resolve"
	"github.com/cordon/cordon/internal/child/gateway/sock"
	"github.com/cordon/cordon/internal/child/gateway/syn"
	"github.com/cordon/cordon/internal/model/gatewaymsg"
	"github.com/cordon/cordon/internal/model/policy"
	"github.com/cordon/cordon/internal/model/route"
	"github.com/cordon/cordon/internal/process/ipc"
	"github.com/cordon/cordon/internal/process/reexec"
)

func init() { reexec.Main(gatewaymsg.Role, run) }

// A gateway is the state of the process. Its goroutines end with the process.
type gateway struct {
	config     gatewaymsg.Setup
	supervisor *control.Client
	reports    *control.Reporter
	resolver   *resolve.Resolver
	own        *hostaddrs.Cache
	names      nameTable
	attempts   syn.Table
	meter      *quota.Meter
	accounts   sync.Map // of quota.Account, by gatewaymsg.Account
	pump       sock.Pump
	batcher    sock.Batcher
	workers    workerPool
	trimmer    trimmer
	gate       sock.Gate // on every listener
	closer     sock.Closer
	broker     func() *broker.Broker // makes it at the first call
	roots      func() (*x509.CertPool, error)
	hasRoutes  atomic.Bool
	issuer     atomic.Pointer[issuer.Issuer] // nil unless the gateway ends TLS

	connections, brokerConnections   atomic.Int32
	lookups, waitingLookups, telling atomic.Int32
	listeners                        map[uint64]listener // by the socket's cookie; only apply uses it

	// enforcing serializes changes of policy. Lock it before mu.
	enforcing   sync.Mutex
	expiries    gatewaymsg.Expiries
	expiryTimer *time.Timer

	// mu makes the admission of a flow and a change of policy exclude each other,
	// so that no flow is missed by a revocation.
	mu        sync.Mutex
	upstreams gatewaymsg.Upstreams
	policy    *policy.Policy
	approved  map[policy.Target]*policy.Policy // a cache: policy plus a rule that allows the target
	flows     map[*flow]struct{}
	// secretRules are those of every secret. lastRequest has the time of the latest request to some inspected hosts.
	secretRules []policy.Rule
	routes      []route.Route
	lastRequest map[policy.Target]time.Time
}

// A listener is a socket that is being served.
type listener struct {
	gatewaymsg.Listener
	*sock.Socket
}

// run serves one supervisor after another, until nobody holds the control socket.
func run(conn *ipc.Conn) error {
	g, err := setUp(conn)
	for err == nil {
		var session *control.Session
		if session, err = control.Accept(conn); err == nil {
			err = g.serve(session)
		}
	}
	return err
}

// serve applies one supervisor's orders, and returns nil when that supervisor is gone.
func (g *gateway) serve(session *control.Session) error {
	for {
		var order gatewaymsg.Order
		files, err := session.Recv(&order)
		if errors.Is(err, io.EOF) {
			g.supervisor.End(session)
			return nil
		}
		if err == nil {
			err = g.apply(session, order, files)
		}
		if err != nil {
			return err
		}
	}
}

// setUp reads the gateway's configuration, and confines the process.
func setUp(conn *ipc.Conn) (*gateway, error) {
	var config gatewaymsg.Setup
	files, err := conn.Recv(&config)
	if err != nil {
		return nil, err
	}
	defer ipc.CloseAll(files)
	g := &gateway{
		config:      config,
		supervisor:  control.NewClient(config.SupervisorTimeout),
		names:       nameTable{addrs: map[string]netip.Addr{}, labels: map[string]netip.Addr{}, names: map[netip.Addr]string{}},
		workers:     workerPool{jobs: make(chan func())},
		listeners:   map[uint64]listener{},
		approved:    map[policy.Target]*policy.Policy{},
		flows:       map[*flow]struct{}{},
		lastRequest: map[policy.Target]time.Time{},
	}
	g.broker, g.roots = sync.OnceValue(g.newBroker), openRoots(config.RootsFile)
	g.reports = g.supervisor.Reports
	g.resolver = resolve.New(g.supervisor.ResolverFiles)
	if g.own, err = hostaddrs.Watch(); err != nil {
		return nil, err
	}
	if g.meter, err = quota.Open(files.Get(config.Meter), config.MaxSendBytes, config.MaxSendBytesPerHost); err != nil {
		return nil, err
	}
	// Discard the default log: net/http writes to it, and any text on stderr ends the gateway.
	slog.SetDefault(slog.New(slog.DiscardHandler))
	if err := confine(config.User, config.Filter); err != nil {
		return nil, err
	}
	go g.reports.Run()
	go g.leaveWhenIdle()
	return g, nil
}

// apply carries out one order. It never waits for the supervisor, because replies
// arrive as orders too.
func (g *gateway) apply(from *control.Session, order gatewaymsg.Order, files []*os.File) error {
	switch {
	case order.Reply != nil:
		g.supervisor.Deliver(from, *order.Reply, files)
		return nil
	case order.Listen != nil && len(files) > 0:
		return g.listen(*order.Listen, files[0], files[1:])
	case order.Routes != nil:
		g.setRoutes(*order.Routes)
	case order.Authority != nil:
		signer, err := issuer.New(*order.Authority)
		if err != nil {
			return err
		}
		g.issuer.Store(signer)
	case order.Upstreams != nil:
		g.setUpstreams(*order.Upstreams)
	case order.Resolver && len(files) == 2:
		g.resolver.Offer(files[0], files[1])
		return nil
	case order.Policy != nil:
		if err := g.setPolicy(*order.Policy, order.Expiries); err != nil {
			return err
		}
	case order.State != nil:
		g.names.add(order.State.FirstStandIn, order.State.Names)
		g.names.addLabels(order.State.Labels...)
		if err := g.setPolicy(order.State.Policy, order.Expiries); err != nil {
			return err
		}
		g.supervisor.Begin(from)
	}
	if order.Ack != 0 {
		go func() {
			// Flush reports first, unless that would delay the acknowledgement of a policy or of
			// routes.
			if order.Policy == nil && order.Routes == nil {
				g.reports.Flush()
			}
			from.Send(gatewaymsg.Request{Op: gatewaymsg.OpAck, ID: order.Ack})
		}()
	}
	return nil
}

// listen serves a socket, unless an earlier supervisor has sent the same one.
func (g *gateway) listen(l gatewaymsg.Listener, file *os.File, raw []*os.File) error {
	s, err := sock.New(file)
	if err != nil {
		return err
	}
	var cookie uint64
	s.Tune(func(fd int) error {
		cookie, err = unix.GetsockoptUint64(fd, unix.SOL_SOCKET, unix.SO_COOKIE)
		return err
	})
	if _, served := g.listeners[cookie]; served || err != nil {
		s.Close()
		ipc.CloseAll(raw)
		return os.NewSyscallError("getsockopt SO_COOKIE", err)
	}
	g.listeners[cookie], s.Gate = listener{l, s}, &g.gate
	switch l.Service {
	case gatewaymsg.ServeDNSUDP:
		go nameserver.ServeDatagrams(s, g.respond)
	case gatewaymsg.ServeDNSTCP:
		go nameserver.ServeStreams(s, g.respond)
	case gatewaymsg.ServeUDP:
		go newUDPRelay(g).serve(s)
	case gatewaymsg.ServeTCP:
		go g.serveStreams(s, &g.connections, g.relayDiverted)
	case gatewaymsg.ServeLoopback:
		go g.serveStreams(s, &g.connections, func(client *sock.Socket, ends syn.Ends) { g.relayTo(client, ends, loopbackTarget(l.Port)) })
	case gatewaymsg.ServeSYN, gatewaymsg.ServeLoopbackSYN:
		return g.serveSYNs(l.Service, s, raw)
	case gatewaymsg.ServeBroker:
		go g.serveStreams(s, &g.brokerConnections, func(client *sock.Socket, _ syn.Ends) { g.serveBroker(client) })
	case gatewaymsg.ServeGitSSH:
		go g.serveStreams(s, &g.connections, func(client *sock.Socket, _ syn.Ends) { g.serveGitSSH(client) })
	default:
		return fmt.Errorf("unknown service %q", l.Service)
	}
	return nil
}
