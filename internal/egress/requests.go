package egress

import (
	"context"
	"errors"
	"fmt"
	"net/netip"
	"os"
	"time"

	"golang.org/x/sys/unix"

	"github.com/cordon/cordon/internal/child/gateway"
	"github.com/cordon/cordon/internal/model/events"
	"github.com/cordon/cordon/internal/model/policy"
	"github.com/cordon/cordon/internal/netns"
	"github.com/cordon/cordon/internal/process/ipc"
)

const (
	// A gateway's messages and reports are read at this pace, after a burst. A
	// flood in one sandbox therefore slows that sandbox, and nothing else.
	requestInterval = 500 * time.Microsecond
	requestBurst    = 4000

	brokerDialTimeout = 10 * time.Second
)

// handle is the table of all that a gateway can make root do. An error ends the
// gateway. A request that the policy refuses is no error, since the gateway's
// copy of the policy may be a moment old.
func (n *Network) handle(c *child, r gateway.Request) error {
	if err := checkRequest(r); err != nil {
		return err
	}
	switch r.Op {
	case gateway.OpAck:
		if !c.acknowledge(r.ID) {
			return errors.New("an acknowledgement that was not due")
		}
		return nil
	case gateway.OpReport:
		return n.takeReports(c, r)
	case gateway.OpLookup:
		return n.lookUp(c, r)
	case gateway.OpAsk:
		return n.hold(c, r)
	case gateway.OpRelease:
		return n.release(r.Target)
	case gateway.OpReadmit:
		return n.readmit(r.Target, r.Count)
	case gateway.OpSlot:
		return n.assignSlot(c, r)
	case gateway.OpReplySocket:
		return n.openReplySocket(c, r)
	case gateway.OpBroker:
		return n.dialBroker(c, r)
	case gateway.OpResolverFiles:
		files := n.resolverFiles()
		c.reply(gateway.Reply{ID: r.ID, OK: files != nil}, files...)
		return nil
	}
	return errors.New("an unknown operation")
}

func (n *Network) serveRequests(c *child) error {
	var due time.Time // when the work done so far will have been paid for
	for {
		r, err := n.serveRequest(c)
		if err != nil {
			return err
		}
		if c.hurried.Load() {
			continue
		}
		if now := time.Now(); due.Before(now) {
			due = now
		}
		due = due.Add(time.Duration(max(1, len(r.Reports))) * requestInterval)
		if ahead := time.Until(due) - requestBurst*requestInterval; ahead > 0 && !pause(c.ctx, ahead) {
			return c.ctx.Err()
		}
	}
}

func (n *Network) serveRequest(c *child) (r gateway.Request, err error) {
	if _, err := c.session.Recv(&r); err != nil {
		return r, err
	}
	if err := n.handle(c, r); err != nil {
		return r, fmt.Errorf("%w: in %.32q: %w", ipc.ErrProtocol, r.Op, err)
	}
	return r, nil
}

func checkRequest(r gateway.Request) error {
	if len(r.Reports) > gateway.MaxReports || len(r.Reports) > 0 && r.Op != gateway.OpReport {
		return errors.New("too many reports")
	}
	errs := []error{checkTarget(r.Target)}
	for _, report := range r.Reports {
		if len(report.Detail) > gateway.MaxText || report.Count == 0 || !isPlain(report.Address) || !isPlain(report.Own) {
			return errors.New("a malformed report")
		}
		errs = append(errs, checkTarget(report.Target), checkTarget(report.Via))
	}
	return errors.Join(errs...)
}

// checkTarget admits only canonical targets, and the zero one.
func checkTarget(t policy.Target) error {
	if t.Name != "" {
		if name, err := policy.CanonicalName(t.Name); err != nil || name != t.Name || t.Addr.IsValid() {
			return errors.New("a name that is not canonical")
		}
	}
	if !isPlain(t.Addr) || t.Protocol != 0 && t.Protocol != policy.TCP && t.Protocol != policy.UDP {
		return errors.New("a malformed destination")
	}
	return nil
}

func isPlain(addr netip.Addr) bool { return addr.Zone() == "" && !addr.Is4In6() }

func hasHost(t policy.Target) bool { return t.Name != "" || t.Addr.IsValid() }

func (n *Network) takeReports(c *child, r gateway.Request) error {
	n.mu.Lock()
	defer n.mu.Unlock()
	for _, report := range r.Reports {
		e, err := n.explain(report.Occurrence)
		if err != nil {
			return err
		}
		e.Count = uint64(report.Count)
		n.cfg.Record(e)
	}
	if r.Folding {
		c.reported.Store(true)
	}
	c.reply(gateway.Reply{ID: r.ID, OK: true})
	return nil
}

func (n *Network) lookUp(c *child, r gateway.Request) error {
	if r.Target.Name == "" {
		return errors.New("no name")
	}
	n.mu.Lock()
	defer n.mu.Unlock()
	addr, refusal := n.standIn(r.Target.Name)
	if refusal != nil {
		n.cfg.Record(*refusal)
	}
	c.reply(gateway.Reply{ID: r.ID, OK: refusal == nil, Addr: addr})
	return nil
}

// standIn returns a name's address once the firewall knows of it, or else the
// event that says why there is none. The caller holds n.mu.
func (n *Network) standIn(name string) (netip.Addr, *events.Event) {
	t := policy.Target{Name: name}
	if !n.rules.policy.DecideName(name).Allowed && !n.askable(t) {
		return netip.Addr{}, new(n.refusedByRules(t))
	}
	if addr, ok := n.names.addrs[name]; ok {
		return addr, nil
	}
	addr, ok := n.names.next()
	if !ok {
		return netip.Addr{}, new(refusal(t, events.LimitReached, "%s was not resolved: the sandbox has used all %d of its names", name, len(n.names.names)))
	}
	openings := n.rules.nameOpenings(name, addr)
	used, fits := n.nameLoad.with(openings)
	if !fits {
		return netip.Addr{}, new(tooManyPorts(t))
	}
	if err := n.edit(nil, openings); err != nil {
		n.cfg.Log.Error("cannot add a name to the firewall", "error", err)
		return netip.Addr{}, new(about(t, events.UpstreamFailed, "%s could not be added to the firewall", name))
	}
	// The gateway has yet to learn of it, so an element that the bucket lacks is unused.
	n.bucket.note(numbered(keptNames, len(n.names.names)), name)
	n.names.add(name, addr)
	n.nameLoad = used
	n.history.saw(t)
	return addr, nil
}

// entitled reports whether the gateway may be relaying to t. The caller holds n.mu.
func (n *Network) entitled(t policy.Target) bool {
	return n.rules.policy.Decide(t).Allowed || n.asks.admitted[t] > 0
}

func (n *Network) assignSlot(c *child, r gateway.Request) error {
	if !hasHost(r.Target) {
		return errors.New("no host")
	}
	n.mu.Lock()
	defer n.mu.Unlock()
	account := gateway.Account(r.Target)
	switch {
	case n.slots[account] > 0:
	case !n.entitled(r.Target) && !n.isUpstream(r.Target):
		n.cfg.Record(n.refusedByRules(r.Target))
	case len(n.slots)+1 == gateway.MeterSlots:
		n.cfg.Record(tooManyHosts(r.Target))
	default:
		n.bucket.note(numbered(keptSlots, len(n.slots)), account)
		n.slots[account] = len(n.slots) + 1
	}
	c.reply(gateway.Reply{ID: r.ID, OK: n.slots[account] > 0, Slot: n.slots[account]})
	return nil
}

func (n *Network) openReplySocket(c *child, r gateway.Request) error {
	if r.Target.Protocol != policy.UDP || r.Target.Port == 0 || n.outer == nil {
		return errors.New("not a UDP destination")
	}
	n.mu.Lock()
	defer n.mu.Unlock()
	var files []*os.File
	var err error
	if !n.entitled(r.Target) {
		n.cfg.Record(n.refusedByRules(r.Target))
	} else if files, err = n.outer.Open(netns.ReplyUDP(r.Target.Port)); err != nil {
		n.cfg.Record(about(r.Target, events.UpstreamFailed, "cannot relay to %s: %v", r.Target, err))
	}
	c.reply(gateway.Reply{ID: r.ID, OK: len(files) > 0}, files...)
	return nil
}

func (n *Network) dialBroker(c *child, r gateway.Request) error {
	broker := n.cfg.Broker
	if broker == nil || broker.DialUnix == nil {
		return errors.New("there is no broker socket")
	}
	n.mu.Lock()
	forbidden := n.rules.forbidsBroker(broker)
	n.mu.Unlock()
	if forbidden {
		n.cfg.Record(n.brokerFailed(gateway.BrokerWithdrawn))
		c.reply(gateway.Reply{ID: r.ID})
		return nil
	}
	if c.dialling.Add(1) > gateway.MaxCalls {
		return errors.New("too many calls at once")
	}
	c.helpers.Go(func() {
		ctx, cancel := context.WithTimeout(c.ctx, brokerDialTimeout)
		defer cancel()
		socket, err := broker.DialUnix(ctx)
		c.dialling.Add(-1)
		if err == nil {
			c.reply(gateway.Reply{ID: r.ID, OK: true}, socket)
		} else if c.ctx.Err() == nil {
			n.cfg.Record(n.brokerFailed(err.Error()))
			c.reply(gateway.Reply{ID: r.ID})
		}
	})
	return nil
}

// resolverFiles opens the files by name each time, which is how the gateway
// follows renames and symbolic links from a root that has neither. Root does not
// read them. One that is missing arrives empty. On failure there are none.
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
