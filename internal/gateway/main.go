package gateway

import (
	"errors"
	"fmt"
	"net/netip"
	"os"
	"sync"
	"sync/atomic"

	"github.com/cordon/cordon/internal/broker"
	"github.com/cordon/cordon/internal/gateway/resolve"
	"github.com/cordon/cordon/internal/ipc"
	"github.com/cordon/cordon/internal/policy"
	"github.com/cordon/cordon/internal/reexec"
)

func init() { reexec.Main(Role, run) }

// A gateway is the state of the process. Its goroutines end with the process,
// which ends when the supervisor hangs up.
type gateway struct {
	config     Start
	supervisor *supervisor
	reports    *reporter
	resolver   *resolve.Resolver
	own        *ownAddresses
	ledger     ledger
	buffers    bufferPool
	pipes      pipePool
	broker     atomic.Pointer[broker.Broker] // nil without routes

	connections, brokerConnections atomic.Int32
	loopback                       map[*socket]uint16 // listeners, by port; only obey uses it

	// mu makes the admission of a flow and a change of policy exclude each other,
	// so that no flow is missed by a revocation.
	mu       sync.Mutex
	policy   *policy.Policy
	approved map[policy.Target]*policy.Policy // policy, with a rule for the target
	flows    map[*flow]struct{}
	standIns map[string]netip.Addr
	names    map[netip.Addr]string
	slots    map[string]int
}

func run(conn *ipc.Conn) error {
	var first Order
	files, err := conn.Recv(&first)
	if err != nil {
		return err
	}
	if first.Start == nil || len(files) != 1 {
		return errors.New("the first order is not a start")
	}
	g, err := newGateway(conn, *first.Start, files[0])
	if err != nil {
		return err
	}
	if err := confine(g.config.User, g.config.Filter); err != nil {
		return err
	}
	go g.reports.run()
	for {
		var order Order
		files, err := conn.Recv(&order)
		if err != nil {
			return err
		}
		if err := g.obey(order, files); err != nil {
			return err
		}
	}
}

func newGateway(conn *ipc.Conn, config Start, meter *os.File) (g *gateway, err error) {
	defer meter.Close()
	g = &gateway{
		config:     config,
		supervisor: newSupervisor(conn),
		ledger:     ledger{maxTotal: config.MaxSendBytes, maxPerHost: config.MaxSendBytesPerHost},
		loopback:   map[*socket]uint16{},
		approved:   map[policy.Target]*policy.Policy{},
		flows:      map[*flow]struct{}{},
		standIns:   map[string]netip.Addr{},
		names:      map[netip.Addr]string{},
		slots:      map[string]int{},
	}
	g.reports = newReporter(g.supervisor)
	g.resolver = resolve.New(g.supervisor.resolverFiles)
	addr := config.FirstStandIn
	for _, name := range config.Names {
		g.standIns[name], g.names[addr] = addr, name
		addr = addr.Next()
	}
	if g.policy, err = policy.Restore(config.Policy); err != nil {
		return nil, err
	}
	if g.own, err = watchOwnAddresses(); err != nil {
		return nil, err
	}
	g.config.Names, g.config.Policy = nil, policy.Snapshot{}
	return g, g.ledger.open(meter)
}

// obey never waits for the supervisor to read or answer, since it is also how
// answers arrive.
func (g *gateway) obey(order Order, files []*os.File) error {
	switch {
	case order.Reply != nil:
		g.supervisor.deliver(*order.Reply, files)
	case order.Listen != nil && len(files) == 1:
		return g.listen(*order.Listen, files[0])
	case order.Routes != nil:
		if g.setRoutes(*order.Routes); order.Ack != 0 {
			go g.supervisor.tell(Request{Op: OpAck, ID: order.Ack})
		}
	case order.Policy != nil:
		p, err := policy.Restore(*order.Policy)
		if err != nil {
			return err
		}
		g.enforce(p)
		go g.supervisor.tell(Request{Op: OpAck, ID: order.Ack})
	default:
		go func() {
			g.reports.flush()
			g.supervisor.tell(Request{Op: OpAck, ID: order.Ack})
		}()
	}
	return nil
}

func (g *gateway) listen(l Listener, file *os.File) error {
	s, err := newSocket(file)
	if err != nil {
		return err
	}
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
		g.loopback[s] = l.Port
		go g.serveStreams(s, &g.connections, func(client *socket) {
			g.relayTo(client, policy.Target{Name: Localhost, Protocol: policy.TCP, Port: l.Port})
		})
	case ServeBroker:
		go g.serveStreams(s, &g.brokerConnections, g.serveBroker)
	default:
		return fmt.Errorf("unknown service %q", l.Service)
	}
	return nil
}

// enforce puts a policy in force, and returns once all that it forbids is cut.
func (g *gateway) enforce(p *policy.Policy) {
	g.mu.Lock()
	g.policy = p
	clear(g.approved)
	var doomed []*flow
	for f := range g.flows {
		if !f.stillAllowed() {
			doomed = append(doomed, f)
		}
	}
	g.mu.Unlock()

	for _, f := range doomed {
		f.cut()
	}
	for listener, port := range g.loopback {
		if !p.Decide(policy.Target{Name: Localhost, Protocol: policy.TCP, Port: port}).Allowed {
			listener.close()
			delete(g.loopback, listener)
		}
	}
}

func (g *gateway) currentPolicy() *policy.Policy {
	g.mu.Lock()
	defer g.mu.Unlock()
	return g.policy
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
// the supervisor has recorded why.
func (g *gateway) accountFor(t policy.Target) (account, bool) {
	if !g.ledger.limited() && t.Name != Localhost {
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
