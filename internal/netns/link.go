package netns

import (
	"errors"
	"fmt"
	"net"
	"net/netip"
	"os"
	"sync"

	"github.com/vishvananda/netlink"
	"golang.org/x/sys/unix"

	"github.com/cordon/cordon/internal/model/policy"
)

const (
	sandboxLinkName = "eth0"
	outerLinkName   = "sandbox"

	loopbackIndex = 1
	// outerLinkIndex must differ from eth0's index. If a veth's ends share an index, the
	// kernel treats it as a physical device, and delays its carrier event, and so its first
	// packet, by up to a second.
	outerLinkIndex = 1000

	// No packet reaches a wire, so the link can have the largest aligned MTU.
	linkMTU = 65520

	// The link neither loses nor queues packets, so it needs no congestion control.
	// The host's default may be BBR, whose pacing costs a timer for each packet. Every
	// kernel has Reno.
	linkCongestion = "reno"

	addrGenModeNone = 1 // IN6_ADDR_GEN_MODE_NONE
)

// Every link is a network of its own, so all can share two hardware addresses.
func outerMAC() net.HardwareAddr   { return net.HardwareAddr{0x02, 0xc0, 0x4d, 0, 0, 1} }
func sandboxMAC() net.HardwareAddr { return net.HardwareAddr{0x02, 0xc0, 0x4d, 0, 0, 2} }

func device(index int) netlink.Link {
	attrs := netlink.NewLinkAttrs()
	attrs.Index = index
	return &netlink.Device{LinkAttrs: attrs}
}

// SetUpLoopback prepares the namespace of a sandbox that has no network.
func (n *Namespace) SetUpLoopback() error {
	return n.configure(func(h *netlink.Handle) error {
		if err := raiseLoopback(h); err != nil {
			return err
		}
		// Under AI_ADDRCONFIG, glibc resolves no IPv4 name, not even
		// localhost, unless it finds an address other than 127.0.0.1.
		addr := &netlink.Addr{
			IPNet:     ipNet(netip.AddrFrom4([4]byte{127, 0, 0, 2}), 8),
			Broadcast: net.IPv4zero,
			Scope:     unix.RT_SCOPE_HOST,
		}
		if err := h.AddrAdd(device(loopbackIndex), addr); err != nil {
			return fmt.Errorf("add %s to lo: %w", addr.IP, err)
		}
		return nil
	})
}

// NewOuter creates an outer namespace: one with no way out, in which every
// address is local. It depends on no sandbox, so it can be made ahead of time.
func NewOuter() (*Namespace, error) { return withOwnThread((*Thread).NewOuter) }

// NewOuter creates an outer namespace, and includes it in the thread.
func (t *Thread) NewOuter() (*Namespace, error) {
	n, err := t.New()
	if err != nil {
		return nil, err
	}
	err = n.configure(func(h *netlink.Handle) error {
		// Turn off ICMP rate limiting. A refused datagram is answered by ICMP, and a client whose
		// answer was dropped would wait for its own timeout.
		if err := writeSysctl("ipv4/icmp_ratemask", "0"); err != nil {
			return err
		}
		if err := raiseLoopback(h); err != nil {
			return err
		}
		return makeAllLocal(h, netip.IPv4Unspecified())
	})
	if err != nil {
		return nil, errors.Join(fmt.Errorf("create network namespace: %w", err), n.Close())
	}
	return n, nil
}

// A Link joins a sandbox's namespace to its outer one. It holds no descriptor
// of its own, and lasts as long as both namespaces do.
type Link struct {
	sandbox, outer *Namespace

	mu   sync.Mutex
	ipv6 bool
}

// Connect brings up the sandbox's lo, and gives it an eth0 whose default route leads to
// outer, which must come from NewOuter. The link carries packets when Connect returns.
// After an error, close both namespaces.
func Connect(sandbox, outer *Namespace, standIns netip.Prefix) (*Link, error) {
	addrs, err := policy.Divide(standIns)
	if err != nil {
		return nil, err
	}
	err = outer.configure(func(out *netlink.Handle) error {
		if err := sandbox.control(func(fd int) error { return addVeth(out, fd) }); err != nil {
			return err
		}
		if err := raise(out, outerLinkIndex); err != nil {
			return err
		}
		if err := sandbox.configure(func(in *netlink.Handle) error { return setUpSandbox(in, addrs) }); err != nil {
			return err
		}
		if err := (end{outerLinkIndex, addrs.Gateway, addrs.Sandbox, sandboxMAC()}).address(out); err != nil {
			return err
		}
		// Wait for the outer end's carrier. That end came up before its peer, and drops packets
		// until the kernel notices the carrier.
		return await("the link's carrier", func() (bool, error) {
			link, err := out.LinkByIndex(outerLinkIndex)
			return err == nil && link.Attrs().OperState == netlink.OperUp, err
		})
	})
	if err != nil {
		return nil, fmt.Errorf("connect network namespaces: %w", err)
	}
	return Between(sandbox, outer), nil
}

// Between returns the link of two namespaces that have been connected.
func Between(sandbox, outer *Namespace) *Link { return &Link{sandbox: sandbox, outer: outer} }

// findEth0 returns eth0's index, which varies: tunnel modules put a device in every
// new namespace.
func findEth0(in *netlink.Handle) (int, error) {
	eth0, err := in.LinkByName(sandboxLinkName)
	if err != nil {
		return 0, fmt.Errorf("find %s: %w", sandboxLinkName, err)
	}
	return eth0.Attrs().Index, nil
}

// addVeth creates the link, with each end in the namespace where it will stay: moving
// a device between namespaces waits for an RCU grace period.
func addVeth(out *netlink.Handle, sandboxFD int) error {
	attrs := netlink.NewLinkAttrs()
	attrs.Name, attrs.Index, attrs.HardwareAddr = outerLinkName, outerLinkIndex, outerMAC()
	attrs.MTU = linkMTU
	// The default is a pair of queues for each CPU, each with files in sysfs.
	attrs.NumTxQueues, attrs.NumRxQueues = 1, 1
	veth := netlink.NewVeth(attrs)
	veth.PeerName, veth.PeerHardwareAddr = sandboxLinkName, sandboxMAC()
	veth.PeerNamespace = netlink.NsFd(sandboxFD)
	if err := out.LinkAdd(veth); err != nil {
		return fmt.Errorf("create veth pair: %w", err)
	}
	return nil
}

func setUpSandbox(in *netlink.Handle, addrs policy.Addresses) error {
	if err := raiseLoopback(in); err != nil {
		return err
	}
	eth0, err := findEth0(in)
	if err != nil {
		return err
	}
	if err := raise(in, eth0); err != nil {
		return err
	}
	e := end{eth0, addrs.Sandbox, addrs.Gateway, outerMAC()}
	if err := e.address(in); err != nil {
		return err
	}
	return e.routeAllToPeer(in)
}

func raiseLoopback(h *netlink.Handle) error {
	if err := h.LinkSetUp(device(loopbackIndex)); err != nil {
		return fmt.Errorf("raise lo: %w", err)
	}
	return nil
}

// raise brings up one end of the link without a link-local IPv6 address, which
// would set off duplicate detection and router solicitations.
func raise(h *netlink.Handle, index int) error {
	err := h.LinkSetIP6AddrGenMode(device(index), addrGenModeNone)
	if err != nil && !errors.Is(err, unix.EAFNOSUPPORT) {
		return fmt.Errorf("turn off IPv6 autoconfiguration: %w", err)
	}
	if err := h.LinkSetUp(device(index)); err != nil {
		return fmt.Errorf("raise link: %w", err)
	}
	return nil
}

// An end is one side of the link, in one address family. Its methods are idempotent.
type end struct {
	index      int
	self, peer netip.Addr
	peerMAC    net.HardwareAddr
}

// address assigns the end its address, and adds a permanent neighbour entry for its peer.
func (e end) address(h *netlink.Handle) error {
	addr := &netlink.Addr{IPNet: ipNet(e.self, LinkBits)}
	if e.self.Is6() {
		addr = &netlink.Addr{IPNet: ipNet(e.self, linkBits6), Flags: unix.IFA_F_NODAD}
	}
	if err := h.AddrReplace(device(e.index), addr); err != nil {
		return fmt.Errorf("add address %s: %w", e.self, err)
	}
	// All namespaces share one neighbour table, of 1,024 entries by default.
	// Permanent entries do not count towards that limit.
	err := h.NeighSet(&netlink.Neigh{
		LinkIndex:    e.index,
		State:        netlink.NUD_PERMANENT,
		IP:           e.peer.AsSlice(),
		HardwareAddr: e.peerMAC,
	})
	if err != nil {
		return fmt.Errorf("add neighbour %s: %w", e.peer, err)
	}
	return nil
}

func (e end) routeAllToPeer(h *netlink.Handle) error {
	err := h.RouteReplace(&netlink.Route{LinkIndex: e.index, Dst: everywhere(e.peer), Gw: e.peer.AsSlice(), Congctl: linkCongestion})
	if err != nil {
		return fmt.Errorf("add default route via %s: %w", e.peer, err)
	}
	return nil
}

// makeAllLocal delivers every address of a family to this namespace's sockets.
// The route is in the main table, where the link's subnet is more specific, so
// replies find the link and the sandbox's address passes any rp_filter setting
// inherited from the host. Nothing is left for inherited forwarding to forward.
func makeAllLocal(h *netlink.Handle, family netip.Addr) error {
	err := h.RouteReplace(&netlink.Route{
		LinkIndex: loopbackIndex,
		Dst:       everywhere(family),
		Type:      unix.RTN_LOCAL,
		Scope:     netlink.SCOPE_HOST,
		Table:     unix.RT_TABLE_MAIN,
	})
	if err != nil {
		return fmt.Errorf("add local default route: %w", err)
	}
	return nil
}

// writeSysctl sets a value in the calling thread's network namespace.
func writeSysctl(name, value string) error {
	f, err := os.OpenFile("/proc/sys/net/"+name, os.O_WRONLY, 0)
	if errors.Is(err, unix.EROFS) {
		return fmt.Errorf("%w; in a container, start the supervisor with --container", err)
	}
	if err != nil {
		return err
	}
	_, err = f.WriteString(value + "\n")
	return errors.Join(err, f.Close())
}
