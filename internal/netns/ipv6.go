package netns

import (
	"errors"
	"fmt"
	"net/netip"

	"github.com/vishvananda/netlink"
	"golang.org/x/sys/unix"
)

// ErrNoIPv6 reports a kernel on which IPv6 is missing or turned off.
var ErrNoIPv6 = errors.New("IPv6 is disabled on this host; allow the server by name or by IPv4 address instead")

// The link's IPv6 addresses are unique local ones (RFC 4193).
const (
	gateway6  = "fd63:6f72:646f::1"
	sandbox6  = "fd63:6f72:646f::2"
	linkBits6 = 126
)

// EnableIPv6 gives the sandbox an IPv6 address and default route, which only IPv6 literals
// need. It may be called at any time and repeated, even after a failure, and does not
// disturb IPv4.
func (l *Link) EnableIPv6() error {
	l.mu.Lock()
	defer l.mu.Unlock()
	if l.ipv6 {
		return nil
	}
	gateway, sandbox := netip.MustParseAddr(gateway6), netip.MustParseAddr(sandbox6)

	// The outer side goes first, so that the sandbox never has a route on
	// which its packets would vanish.
	err := l.outer.configure(func(h *netlink.Handle) error {
		if err := addressIPv6(h, end{outerLinkIndex, gateway, sandbox, sandboxMAC()}); err != nil {
			return err
		}
		if err := writeSysctl("ipv6/icmp/ratemask", ""); err != nil {
			return err
		}
		return makeAllLocal(h, gateway)
	})
	if err == nil {
		err = l.sandbox.configure(func(h *netlink.Handle) error {
			eth0, err := findEth0(h)
			if err != nil {
				return err
			}
			e := end{eth0, sandbox, gateway, outerMAC()}
			if err := addressIPv6(h, e); err != nil {
				return err
			}
			return e.routeAllToPeer(h)
		})
	}
	if err != nil {
		return fmt.Errorf("enable IPv6: %w", err)
	}
	l.ipv6 = true
	return nil
}

// AssumeIPv6 makes EnableIPv6 do nothing, for a link whose addresses another network stack has taken over.
// Given one back, the host's stack would answer that one's packets.
func (l *Link) AssumeIPv6() {
	l.mu.Lock()
	defer l.mu.Unlock()
	l.ipv6 = true
}

func addressIPv6(h *netlink.Handle, e end) error {
	err := e.address(h)
	// EOPNOTSUPP means ipv6.disable=1 or a kernel without IPv6. EACCES means the disable_ipv6
	// sysctl.
	if errors.Is(err, unix.EOPNOTSUPP) || errors.Is(err, unix.EACCES) {
		return ErrNoIPv6
	}
	if err != nil {
		return err
	}
	// Even with no duplicate detection, an address receives nothing until a
	// work queue has added its local route.
	return await("address "+e.self.String(), func() (bool, error) {
		routes, err := h.RouteGet(e.self.AsSlice())
		return len(routes) > 0 && routes[0].Type == unix.RTN_LOCAL, err
	})
}
