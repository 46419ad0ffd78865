package gateway

import (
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
	"github.com/cordon/cordon/internal/child/gateway/resolve"
	"github.com/cordon/cordon/internal/model/policy"
	"github.com/cordon/cordon/internal/process/ipc"
	"github.com/cordon/cordon/internal/process/reexec"
)

func init() { reexec.Main(Role, run) }

// A gateway is the state of the process. Its goroutines end with the process.
type gateway struct {
	config     Start
	supervisor *supervisor
	reports    *reporter
	resolver   *resolve.Resolver
	own        *ownAddresses
	ledger     ledger
	buffers    bufferPool
	pipes      pipePool
	workers    workerPool
	trimmer    trimmer
	closer     closer
	broker     atomic.Pointer[broker.Broker] // nil without routes

	connections, brokerConnections atomic.Int32
	waitingLookups                 atomic.Int32
	listeners                      map[uint64]listener // by the socket's cookie; only obey uses it

	// enforcing orders changes of policy, and is taken before mu.
	enforcing sync.Mutex
	ends      Ends
	lapse     *time.Timer

	// mu makes the admission of a flow and a change of policy exclude each other,
	// so that no flow is missed by a revocation.
	mu        sync.Mutex
	upstreams Upstreams
	policy    *policy.Policy
	approved  map[policy.Target]*policy.Policy // policy, with a rule for the target
	flows     map[*flow]struct{}
	standIns  map[string]netip.Addr
	names     map[netip.Addr]string
	slots     map[string]int
}

// A listener is a socket that is being served.
type listener struct {
	Listener
	*socket
}

// run serves one supervisor after another, until nobody holds the control socket.
func run(control *ipc.Conn) error {
	var g *gateway
	for {
		s, err := acceptSession(control)
		if err != nil {
			return err
		}
		for {
			var order Order
			files, err := s.conn.Recv(&order)
			if errors.Is(err, io.EOF) {
				break
			}
			if err == nil && g == nil {
				g, err = newGateway(order, files)
			}
			if err == nil {
				err = g.obey(s, order, files)
			}
			if err != nil {
				return err
			}
		}
		if g == nil {
			s.end()
		} else {
			g.supervisor.end(s)
		}
	}
}

// newGateway sets the process up from its first order, and confines it.
func newGateway(first Order, files []*os.File) (g *gateway, err error) {
	if first.Start == nil || len(files) == 0 {
		return nil, errors.New("the first order is not a start")
	}
	config := *first.Start
	config.Names, config.Policy = nil, policy.Snapshot{} // obey takes these
	g = &gateway{
		config:     config,
		upstreams:  Upstreams{Proxy: config.Proxy},
		supervisor: newSupervisor(config.Patience),
		ledger:     ledger{maxTotal: config.MaxSendBytes, maxPerHost: config.MaxSendBytesPerHost},
		workers:    workerPool{jobs: make(chan func())},
		listeners:  map[uint64]listener{},
		approved:   map[policy.Target]*policy.Policy{},
		flows:      map[*flow]struct{}{},
		standIns:   map[string]netip.Addr{},
		names:      map[netip.Addr]string{},
		slots:      map[string]int{},
	}
	g.reports = g.supervisor.reports
	g.resolver = resolve.New(g.supervisor.resolverFiles)
	if g.own, err = watchOwnAddresses(); err != nil {
		return nil, err
	}
	if err := g.ledger.open(files[0]); err != nil {
		return nil, err
	}
	// net/http logs there, and any text on stderr ends the gateway.
	slog.SetDefault(slog.New(slog.DiscardHandler))
	if err := confine(config.User, config.Filter); err != nil {
		return nil, err
	}
	go g.reports.run()
	return g, nil
}

// obey never waits for the supervisor to answer, since it is also how answers arrive.
func (g *gateway) obey(from *session, order Order, files []*os.File) error {
	switch {
	case order.Reply != nil:
		g.supervisor.deliver(from, *order.Reply, files)
		return nil
	case order.Listen != nil && len(files) == 1:
		return g.listen(*order.Listen, files[0])
	case order.Routes != nil:
		g.setRoutes(*order.Routes)
	case order.Upstreams != nil:
		g.setUpstreams(*order.Upstreams)
	case order.Resolver && len(files) == 2:
		g.resolver.Offer(files[0], files[1])
		return nil
	case order.Policy != nil:
		if err := g.setPolicy(*order.Policy, order.Ends); err != nil {
			return err
		}
	case order.Start != nil:
		ipc.CloseAll(files)
		g.learnNames(order.Start.FirstStandIn, order.Start.Names)
		if err := g.setPolicy(order.Start.Policy, order.Ends); err != nil {
			return err
		}
		g.supervisor.begin(from)
	}
	if order.Ack != 0 {
		go func() {
			// A change is not to wait behind reports.
			if order.Policy == nil && order.Routes == nil {
				g.reports.flush()
			}
			from.tell(Request{Op: OpAck, ID: order.Ack})
		}()
	}
	return nil
}

func (g *gateway) learnNames(addr netip.Addr, names []string) {
	g.mu.Lock()
	defer g.mu.Unlock()
	for _, name := range names {
		g.standIns[name], g.names[addr] = addr, name
		addr = addr.Next()
	}
}

// listen serves a socket, unless an earlier supervisor has sent the same one.
func (g *gateway) listen(l Listener, file *os.File) error {
	s, err := newSocket(file)
	if err != nil {
		return err
	}
	var cookie uint64
	s.tune(func(fd int) error {
		cookie, err = unix.GetsockoptUint64(fd, unix.SOL_SOCKET, unix.SO_COOKIE)
		return err
	})
	if _, served := g.listeners[cookie]; served || err != nil {
		s.close()
		return os.NewSyscallError("getsockopt SO_COOKIE", err)
	}
	g.listeners[cookie] = listener{l, s}
	switch l.Service {
	case ServeDNSUDP:
		go g.serveDNSDatagrams(s)
	case ServeDNSTCP:
		go g.serveDNSStreams(s)
	case ServeUDP:
		go newUDPRelay(g).serve(s)
	case ServeTCP:
		go g.serveStreams(s, &g.connections, g.relayDiverted)
	case ServeLoopback:
		go g.serveStreams(s, &g.connections, func(client *socket) {
			g.relayTo(client, policy.Target{Name: policy.Localhost, Protocol: policy.TCP, Port: l.Port})
		})
	case ServeBroker:
		go g.serveStreams(s, &g.brokerConnections, g.serveBroker)
	default:
		return fmt.Errorf("unknown service %q", l.Service)
	}
	return nil
}

// targetAt says what the workload means by an address that it dialled.
func (g *gateway) targetAt(to netip.AddrPort, protocol policy.Protocol) policy.Target {
	g.mu.Lock()
	defer g.mu.Unlock()
	if name, ok := g.names[to.Addr()]; ok {
		return policy.Target{Name: name, Protocol: protocol, Port: to.Port()}
	}
	return policy.Target{Addr: to.Addr(), Protocol: protocol, Port: to.Port()}
}

// accountFor returns where a target's bytes are counted. Without a quota only
// loopback ports need it, as the firewall counts the rest. If it reports false,
// an event says why.
func (g *gateway) accountFor(t policy.Target) (account, bool) {
	if !g.ledger.limited() && t.Name != policy.Localhost {
		return account{}, true
	}
	host := Account(t)
	g.mu.Lock()
	slot, ok := g.slots[host]
	g.mu.Unlock()
	if !ok {
		reply, _ := g.supervisor.call(Request{Op: OpSlot, Target: t})
		if !reply.OK {
			return account{}, false
		}
		slot = reply.Slot
		g.mu.Lock()
		g.slots[host] = slot
		g.mu.Unlock()
	}
	return account{&g.ledger, slot}, true
}
