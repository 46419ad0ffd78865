package egress

import (
	"cmp"
	"errors"
	"net/netip"
	"os"
	"sync"

	"github.com/cordon/cordon/internal/egress/firewall"
	"github.com/cordon/cordon/internal/egress/listeners"
	"github.com/cordon/cordon/internal/model/gatewaymsg"
	"github.com/cordon/cordon/internal/model/policy"
	"github.com/cordon/cordon/internal/netns"
	"github.com/cordon/cordon/internal/nft"
)

// A Topology is all that a Spare depends on: whether it has a link, and with which
// addresses. It is comparable.
type Topology struct {
	// StandIns is the zero prefix for mode none, which has only a loopback.
	StandIns netip.Prefix
	// OwnStack is Config.OwnStack.
	OwnStack bool
}

// TopologyOf returns the topology of a network in a mode. The stand-in range may be
// zero, for the default.
func TopologyOf(mode policy.Mode, standIns netip.Prefix) Topology {
	if mode == policy.None {
		return Topology{}
	}
	return Topology{StandIns: cmp.Or(standIns, policy.DefaultStandIns())}
}

// A Spare is the slow part of a network, which depends on no spec and so can be
// built ahead: the namespaces and their link, a firewall that allows nothing, and
// the listeners. It has no goroutine. Network.Use empties it, so none serves twice.
type Spare struct {
	topology Topology
	resources
}

// resources is what a network has in the kernel.
type resources struct {
	sandbox *netns.Namespace
	cookie  uint64 // identifies the sandbox's namespace
	// refusers has the sink, and the firewall if there is one.
	refusers []*refuser
	// These are nil in mode none.
	outer *netns.Namespace
	link  *netns.Link
	table *nft.Table
	// The listeners keep the namespaces, which have no descriptors of their own.
	listeners *listeners.Set
}

// A Builder builds spares, and caches the firewall transactions that are the same for
// all. It is safe for concurrent use. A nil Builder works too, more slowly.
type Builder struct {
	firewall *nft.Template
	sinks    map[bool]*nft.SinkTemplate // by whether the sandbox has a link
	// expected has a key for each uid whose next run is likely to need a gateway. See Config.OneRun.
	expected sync.Map
}

// NewBuilder does no work until the first spare is built.
func NewBuilder() *Builder {
	return &Builder{firewall: nft.NewTemplate(firewall.BaseConfig()), sinks: map[bool]*nft.SinkTemplate{
		false: nft.NewSinkTemplate(netns.LocalAddresses(false)),
		true:  nft.NewSinkTemplate(netns.LocalAddresses(true)),
	}}
}

// NewSpare builds a spare around the sandbox's network namespace, which must be
// unused, or with a nil ns around a new one. It takes ns over, even if it fails.
func (b *Builder) NewSpare(topology Topology, ns *os.File) (*Spare, error) {
	if b == nil {
		b = NewBuilder()
	}
	s := &Spare{topology, resources{listeners: new(listeners.Set)}}
	if ns != nil {
		var err error
		if s.sandbox, err = netns.FromFile(ns); err != nil {
			return nil, errors.Join(err, ns.Close())
		}
	}
	if err := netns.WithThread(func(thread *netns.Thread) error { return s.build(thread, b) }); err != nil {
		return nil, errors.Join(err, s.Close())
	}
	return s, nil
}

func (s *Spare) build(thread *netns.Thread, b *Builder) (err error) {
	if s.sandbox != nil {
		thread.Include(s.sandbox)
	} else if s.sandbox, err = thread.New(); err != nil {
		return err
	}
	if s.topology.StandIns.IsValid() {
		err = s.buildOuter(thread, b)
	} else {
		err = s.sandbox.SetUpLoopback()
	}
	if err != nil {
		return err
	}
	if !s.topology.OwnStack {
		err = s.addSink(b, s.link != nil, progress{})
	} else if err = errors.Join(s.table.EnableIPv6(), s.link.EnableIPv6()); errors.Is(err, netns.ErrNoIPv6) {
		err = nil
	}
	if err != nil {
		return err
	}
	resolver := netip.AddrPortFrom(netip.MustParseAddr(ResolverAddr), 53)
	err = errors.Join(
		s.listeners.Open(s.sandbox, gatewaymsg.ServeDNSUDP, netns.LoopbackUDP(resolver)),
		s.listeners.Open(s.sandbox, gatewaymsg.ServeDNSTCP, netns.LoopbackTCP(resolver)))
	if err != nil {
		return err
	}
	s.sandbox.HoldBySocket(s.listeners.Socket(gatewaymsg.ServeDNSUDP))
	s.cookie, err = s.listeners.Cookie()
	return err
}

func (s *Spare) buildOuter(thread *netns.Thread, b *Builder) (err error) {
	if s.outer, err = thread.NewOuter(); err != nil {
		return err
	}
	if s.table, err = b.firewall.Create(s.outer); err != nil {
		return err
	}
	if err := s.addRefuser(s.table, firewallRecord(), progress{}); err != nil {
		return err
	}
	if s.link, err = netns.Connect(s.sandbox, s.outer, s.topology.StandIns); err != nil {
		return err
	}
	err = errors.Join(
		s.listeners.Open(s.outer, gatewaymsg.ServeTCP, netns.ProxyTCP()),
		s.listeners.Open(s.outer, gatewaymsg.ServeUDP, netns.ProxyUDP()))
	if err != nil {
		return err
	}
	s.outer.HoldBySocket(s.listeners.Socket(gatewaymsg.ServeUDP))
	if !firewall.BaseConfig().LogSYNs {
		return nil
	}
	return s.openSYNLog(s.outer, gatewaymsg.ServeSYN)
}

// Namespace returns a descriptor of the sandbox's namespace, for starting init in
// it. The caller closes it.
func (s *Spare) Namespace() (*os.File, error) {
	if s.sandbox == nil {
		return nil, os.ErrClosed
	}
	return s.sandbox.Dup()
}

// Close releases a spare. After Network.Use it does nothing.
func (s *Spare) Close() error {
	p := s.take()
	return p.release()
}

func (s *Spare) take() (p resources) {
	p, s.resources = s.resources, resources{}
	return p
}

// release closes every descriptor. The kernel removes the namespaces afterwards,
// in its own time.
func (p *resources) release() error {
	var errs []error
	for _, r := range p.refusers {
		errs = append(errs, r.notifier.Close(), r.table.Close())
	}
	for _, ns := range []*netns.Namespace{p.outer, p.sandbox} {
		if ns != nil {
			errs = append(errs, ns.Close())
		}
	}
	p.listeners.Close()
	return errors.Join(errs...)
}
