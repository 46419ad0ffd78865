package egress

import (
	"cmp"
	"errors"
	"net/netip"
	"os"

	"golang.org/x/sys/unix"

	"github.com/cordon/cordon/internal/child/gateway"
	"github.com/cordon/cordon/internal/model/policy"
	"github.com/cordon/cordon/internal/netns"
	"github.com/cordon/cordon/internal/nft"
)

// A Shape is all that a Spare depends on. It is comparable.
type Shape struct {
	// StandIns is the zero prefix for mode none, which has only a loopback.
	StandIns netip.Prefix
}

// ShapeOf returns the shape of a network in a mode. The stand-in range may be
// zero, for the default.
func ShapeOf(mode policy.Mode, standIns netip.Prefix) Shape {
	if mode == policy.None {
		return Shape{}
	}
	return Shape{cmp.Or(standIns, policy.DefaultStandIns())}
}

// A Spare is the slow part of a network, which depends on no spec and so can be
// built ahead: the namespaces and their link, a firewall that allows nothing, and
// the listeners. It has no goroutine. Network.Use empties it, so none serves twice.
type Spare struct {
	shape Shape
	plumbing
}

// plumbing is what a network has in the kernel.
type plumbing struct {
	sandbox *netns.Namespace
	cookie  uint64 // of sandbox
	// refusers has the sink, and the firewall if there is one.
	refusers []*refuser
	// These are nil in mode none.
	outer    *netns.Namespace
	link     *netns.Link
	firewall *nft.Table
	// The listeners keep the namespaces, which have no descriptors of their own.
	listeners []listener
}

// A Workshop builds spares, and keeps the work that is the same for all. It is
// safe for concurrent use. A nil Workshop works too, more slowly.
type Workshop struct {
	firewall *nft.Blueprint
	sinks    map[bool]*nft.SinkBlueprint // by whether the sandbox has a link
}

// NewWorkshop does no work until the first spare is built.
func NewWorkshop() *Workshop {
	return &Workshop{nft.NewBlueprint(baseFirewall()), map[bool]*nft.SinkBlueprint{
		false: nft.NewSinkBlueprint(netns.LocalAddresses(false)),
		true:  nft.NewSinkBlueprint(netns.LocalAddresses(true)),
	}}
}

// NewSpare builds a spare around the sandbox's network namespace, which must be
// unused, or with a nil ns around a new one. It takes ns over, even if it fails.
func (w *Workshop) NewSpare(shape Shape, ns *os.File) (*Spare, error) {
	if w == nil {
		w = NewWorkshop()
	}
	s := &Spare{shape: shape}
	if ns != nil {
		var err error
		if s.sandbox, err = netns.FromFile(ns); err != nil {
			return nil, errors.Join(err, ns.Close())
		}
	}
	if err := netns.WithVisit(func(v *netns.Visit) error { return s.build(v, w) }); err != nil {
		return nil, errors.Join(err, s.Close())
	}
	return s, nil
}

func (s *Spare) build(v *netns.Visit, w *Workshop) (err error) {
	if s.sandbox != nil {
		v.Include(s.sandbox)
	} else if s.sandbox, err = v.New(); err != nil {
		return err
	}
	if s.shape.StandIns.IsValid() {
		err = s.buildOuter(v, w)
	} else {
		err = s.sandbox.SetUpLoopback()
	}
	if err != nil {
		return err
	}
	if err := s.addSink(w, s.link != nil, keptDrain{}); err != nil {
		return err
	}
	resolver := netip.AddrPortFrom(netip.MustParseAddr(ResolverAddr), 53)
	err = s.open(s.sandbox, serving(gateway.ServeDNSUDP, gateway.ServeDNSTCP), netns.LoopbackUDP(resolver), netns.LoopbackTCP(resolver))
	if err != nil {
		return err
	}
	s.sandbox.Lean(s.socket(gateway.ServeDNSUDP))
	return s.readCookie()
}

func (s *Spare) buildOuter(v *netns.Visit, w *Workshop) (err error) {
	if s.outer, err = v.NewOuter(); err != nil {
		return err
	}
	if s.firewall, err = w.firewall.Create(s.outer); err != nil {
		return err
	}
	if err := s.watch(s.firewall, keptRefusals, keptDrain{}); err != nil {
		return err
	}
	if s.link, err = netns.Connect(s.sandbox, s.outer, s.shape.StandIns); err != nil {
		return err
	}
	if err := s.open(s.outer, serving(gateway.ServeTCP, gateway.ServeUDP), netns.ProxyTCP(), netns.ProxyUDP()); err != nil {
		return err
	}
	s.outer.Lean(s.socket(gateway.ServeUDP))
	return nil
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

func (s *Spare) take() (p plumbing) {
	p, s.plumbing = s.plumbing, plumbing{}
	return p
}

// readCookie asks a socket, whose cookie is that of its namespace.
func (p *plumbing) readCookie() error {
	return control(p.socket(gateway.ServeDNSUDP), func(fd int) (err error) {
		p.cookie, err = unix.GetsockoptUint64(fd, unix.SOL_SOCKET, unix.SO_NETNS_COOKIE)
		return os.NewSyscallError("getsockopt SO_NETNS_COOKIE", err)
	})
}

// release closes every descriptor. The kernel removes the namespaces afterwards,
// in its own time.
func (p *plumbing) release() error {
	var errs []error
	for _, r := range p.refusers {
		errs = append(errs, r.doorbell.Close(), r.table.Close())
	}
	for _, ns := range []*netns.Namespace{p.outer, p.sandbox} {
		if ns != nil {
			errs = append(errs, ns.Close())
		}
	}
	closeListeners(p.listeners)
	p.listeners = nil
	return errors.Join(errs...)
}
