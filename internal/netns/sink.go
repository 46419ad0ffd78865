package netns

import (
	"errors"
	"fmt"
	"net"
	"net/netip"

	"github.com/vishvananda/netlink"
	"golang.org/x/sys/unix"
)

// sinkMetric gives the sink's IPv6 route a lower priority than any other.
const sinkMetric = 1 << 20

// LocalAddresses returns the destinations that stay inside a sandbox: its own
// addresses, multicast and broadcast. Those of IPv4 are left out for a sandbox with a
// link, where IPv4 always has a route.
func LocalAddresses(linked bool) []netip.Prefix {
	local := []netip.Prefix{netip.MustParsePrefix("::1/128"), netip.MustParsePrefix("ff00::/8")}
	if linked {
		return append(local, netip.MustParsePrefix(sandbox6+"/128"))
	}
	return append(local, netip.MustParsePrefix("127.0.0.0/8"), netip.MustParsePrefix("224.0.0.0/4"), netip.MustParsePrefix("255.255.255.255/32"))
}

// RouteToSink adds routes of last resort over the loopback, where a firewall table (the
// sink) must be ready to refuse the packets. Without a route, connect fails before there
// is a packet to record. It adds no address, so AI_ADDRCONFIG finds no new family. It may
// be repeated.
func (n *Namespace) RouteToSink(linked bool) error {
	return n.configure(func(h *netlink.Handle) error {
		// Use a local route: the kernel turns any other IPv6 route over a loopback into an
		// unreachable one.
		err := h.RouteReplace(&netlink.Route{
			LinkIndex: loopbackIndex, Dst: everywhere(netip.IPv6Unspecified()), Priority: sinkMetric,
			Type: unix.RTN_LOCAL, Table: unix.RT_TABLE_MAIN,
		})
		if errors.Is(err, unix.EOPNOTSUPP) || errors.Is(err, unix.EACCES) {
			err = nil // a host without IPv6
		}
		if err == nil && !linked {
			// Use the default table, so that programs which look for a default route in the main table
			// find none.
			err = h.RouteReplace(&netlink.Route{
				LinkIndex: loopbackIndex, Dst: everywhere(netip.IPv4Unspecified()), Src: net.IPv4(127, 0, 0, 1),
				Scope: netlink.SCOPE_LINK, Table: unix.RT_TABLE_DEFAULT,
			})
		}
		if err != nil {
			return fmt.Errorf("add the routes of last resort: %w", err)
		}
		return nil
	})
}
