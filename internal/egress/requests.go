package egress

import (
	"context"
	"errors"
	"net/netip"
	"os"
	"slices"
	"time"

	"golang.org/x/sys/unix"

	"github.com/cordon/cordon/internal/egress/explain"
	"github.com/cordon/cordon/internal/egress/firewall"
	"github.com/cordon/cordon/internal/egress/gatewayproc"
	"github.com/cordon/cordon/internal/model/events"
	"github.com/cordon/cordon/internal/model/gatewaymsg"
	"github.com/cordon/cordon/internal/model/policy"
	"github.com/cordon/cordon/internal/netns"
	"github.com/cordon/cordon/internal/process/ipc"
)

const brokerDialTimeout = 10 * time.Second

// handle is the table of all that a gateway can make root do. An error ends the
// gateway. A request that the policy refuses is no error, since the gateway's copy of
// the policy may be a moment old.
func (n *Network) handle(session *gatewayproc.Session, r gatewaymsg.Request) error {
	if r.Op != gatewaymsg.OpIdle {
		n.used.Store(true)
	}
	switch r.Op {
	case gatewaymsg.OpReport:
		return n.takeReports(session, r)
	case gatewaymsg.OpLookup:
		return n.lookUp(session, r)
	case gatewaymsg.OpLabel:
		return n.label(session, r)
	case gatewaymsg.OpAsk:
		return n.hold(session, r)
	case gatewaymsg.OpRelease:
		return n.release(r.Target)
	case gatewaymsg.OpReadmit:
		return n.readmit(r.Target, r.Count)
	case gatewaymsg.OpSlot:
		return n.assignSlot(session, r)
	case gatewaymsg.OpReplySocket:
		return n.openReplySocket(session, r)
	case gatewaymsg.OpBroker:
		return n.dialBroker(session, r)
	case gatewaymsg.OpAgent:
		return n.dialAgent(session, r)
	case gatewaymsg.OpLogin:
		return n.serveLogin(session, r)
	case gatewaymsg.OpTell:
		return n.tell(session, r)
	case gatewaymsg.OpIdle:
		session.Kill(errIdle)
		return nil
	case gatewaymsg.OpResolverFiles:
		files := n.resolverFiles()
		session.Reply(gatewaymsg.Reply{ID: r.ID, OK: files != nil}, files...)
		return nil
	}
	return errors.New("an unknown operation")
}

func (n *Network) takeReports(session *gatewayproc.Session, r gatewaymsg.Request) error {
	n.mu.Lock()
	defer n.mu.Unlock()
	for _, report := range r.Reports {
		e, err := n.explainer().Explain(report.Occurrence)
		if err != nil {
			return err
		}
		e.Count = uint64(report.Count)
		if e.Type == events.RouteUsed && e.Route != "" {
			e.RouteTokens = n.routeTokens(e.Route)
		}
		n.cfg.Record(e)
	}
	session.Reply(gatewaymsg.Reply{ID: r.ID, OK: true})
	return nil
}

func (n *Network) tell(session *gatewayproc.Session, r gatewaymsg.Request) error {
	if n.cfg.Tell == nil || len(r.Reports) != 1 {
		return errors.New("nothing is to be told")
	}
	n.mu.Lock()
	e, err := n.explainer().Explain(r.Reports[0].Occurrence)
	n.mu.Unlock()
	if err != nil {
		return err
	}
	return session.ReplyLater(func(context.Context) (gatewaymsg.Reply, []*os.File) {
		wait, done, err := os.Pipe()
		if err != nil {
			return gatewaymsg.Reply{ID: r.ID}, nil
		}
		n.cfg.Tell(r.Socket, e, done)
		return gatewaymsg.Reply{ID: r.ID, OK: true}, []*os.File{wait}
	})
}

func (n *Network) lookUp(session *gatewayproc.Session, r gatewaymsg.Request) error {
	if r.Target.Name == "" {
		return errors.New("no name")
	}
	n.mu.Lock()
	defer n.mu.Unlock()
	addr := n.standIn(r.Target.Name)
	replyAfterKeeper(session, gatewaymsg.Reply{ID: r.ID, OK: addr.IsValid(), Addr: addr})
	return nil
}

// label handles OpLabel. Whatever address the gateway proposes, the firewall only hands
// it the packets for that address, so root need not know that it is the name's.
func (n *Network) label(session *gatewayproc.Session, r gatewaymsg.Request) error {
	n.mu.Lock()
	defer n.mu.Unlock()
	if !n.cfg.RealAddresses || !r.Addr.Is4() || !r.Addr.IsGlobalUnicast() || !n.closed && !n.firewall.StandIn(r.Target.Name).IsValid() {
		return errors.New("not an address for a known name")
	}
	var addr netip.Addr
	if !n.closed {
		var err error
		if addr, err = n.firewall.AddLabel(n.rules, r.Target.Name, r.Addr, slices.Collect(n.asks.admittedTargets())); err != nil {
			n.cfg.Log.Error("cannot add a name's address to the firewall", "error", err)
		}
	}
	replyAfterKeeper(session, gatewaymsg.Reply{ID: r.ID, OK: addr.IsValid(), Addr: addr})
	return nil
}

// replyAfterKeeper sends a reply that rests on something which was just saved.
func replyAfterKeeper(session *gatewayproc.Session, r gatewaymsg.Reply) {
	session.SendAfterKeeper(gatewaymsg.Order{Reply: &r})
}

// standIn returns a name's address once the firewall knows of it. If it returns the
// zero address, it has recorded why. The caller holds n.mu.
func (n *Network) standIn(name string) netip.Addr {
	t := policy.Target{Name: name}
	if !n.rules.Decide(t).Allowed && !n.askable(t) {
		n.cfg.Record(n.explainer().RefusedByRules(t))
		return netip.Addr{}
	}
	if addr := n.firewall.StandIn(name); addr.IsValid() {
		return addr
	}
	addr, err := n.firewall.AddName(n.rules, name)
	switch {
	case err == nil:
		n.history.Add(t)
	case errors.Is(err, firewall.ErrNoStandIn):
		names, _ := n.firewall.Names()
		n.cfg.Record(explain.Refusal(t, events.LimitReached, "%s was not resolved: the sandbox has used all %d of its names", name, len(names)))
	case errors.Is(err, firewall.ErrNoRoom):
		n.cfg.Record(explain.TooManyPorts(t))
	default:
		n.cfg.Log.Error("cannot add a name to the firewall", "error", err)
		n.cfg.Record(explain.About(t, events.UpstreamFailed, "%s could not be added to the firewall", name))
	}
	return addr
}

// entitled reports whether the gateway may be relaying to t. The caller holds n.mu.
func (n *Network) entitled(t policy.Target) bool {
	return n.rules.Policy().Decide(t).Allowed || n.asks.admitted[t] > 0
}

func (n *Network) assignSlot(session *gatewayproc.Session, r gatewaymsg.Request) error {
	if !r.Target.HasHost() {
		return errors.New("no host")
	}
	n.mu.Lock()
	defer n.mu.Unlock()
	account := gatewaymsg.Account(r.Target)
	slot := n.meter.Slot(account)
	switch {
	case slot > 0:
	case !n.entitled(r.Target) && !n.isUpstream(r.Target):
		n.cfg.Record(n.explainer().RefusedByRules(r.Target))
	default:
		if slot = n.meter.Assign(account); slot == 0 {
			n.cfg.Record(explain.TooManyHosts(r.Target))
		}
	}
	replyAfterKeeper(session, gatewaymsg.Reply{ID: r.ID, OK: slot > 0, Slot: slot})
	return nil
}

func (n *Network) openReplySocket(session *gatewayproc.Session, r gatewaymsg.Request) error {
	if r.Target.Protocol != policy.UDP || r.Target.Port == 0 || n.outer == nil {
		return errors.New("not a UDP destination")
	}
	n.mu.Lock()
	defer n.mu.Unlock()
	var files []*os.File
	var err error
	if !n.entitled(r.Target) {
		n.cfg.Record(n.explainer().RefusedByRules(r.Target))
	} else if files, err = n.outer.Open(netns.ReplyUDP(r.Target.Port)); err != nil {
		n.cfg.Record(explain.About(r.Target, events.UpstreamFailed, "cannot relay to %s: %v", r.Target, err))
	}
	session.Reply(gatewaymsg.Reply{ID: r.ID, OK: len(files) > 0}, files...)
	return nil
}

func (n *Network) dialBroker(session *gatewayproc.Session, r gatewaymsg.Request) error {
	broker := n.cfg.Broker
	if broker == nil || broker.DialUnix == nil {
		return errors.New("there is no broker socket")
	}
	n.mu.Lock()
	x := n.explainer()
	n.mu.Unlock()
	if x.Rules.ForbidsBroker(broker.Upstream) {
		n.cfg.Record(x.BrokerFailed(gatewaymsg.BrokerWithdrawn))
		session.Reply(gatewaymsg.Reply{ID: r.ID})
		return nil
	}
	return session.ReplyLater(func(session context.Context) (gatewaymsg.Reply, []*os.File) {
		ctx, cancel := context.WithTimeout(session, brokerDialTimeout)
		defer cancel()
		socket, err := broker.DialUnix(ctx)
		if err == nil {
			return gatewaymsg.Reply{ID: r.ID, OK: true}, []*os.File{socket}
		}
		if session.Err() == nil {
			n.cfg.Record(x.BrokerFailed(err.Error()))
		}
		return gatewaymsg.Reply{ID: r.ID}, nil
	})
}

// resolverFiles opens the host's hosts file and resolv.conf for the gateway, whose
// root has neither. They are opened by name each time, so replacements are followed.
// Root does not read them. A missing file arrives empty, and on failure the result is
// nil.
func (n *Network) resolverFiles() (files []*os.File) {
	for _, path := range []string{"/etc/hosts", "/etc/resolv.conf"} {
		fd, err := unix.Open(path, unix.O_RDONLY|unix.O_CLOEXEC|unix.O_NONBLOCK|unix.O_NOCTTY, 0)
		if errors.Is(err, unix.ENOENT) {
			fd, err = unix.Open(os.DevNull, unix.O_RDONLY|unix.O_CLOEXEC, 0)
		}
		if err != nil {
			n.cfg.Log.Warn("cannot open a resolver file", "path", path, "error", err)
			ipc.CloseAll(files)
			return nil
		}
		files = append(files, os.NewFile(uintptr(fd), path))
	}
	return files
}
