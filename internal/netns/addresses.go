package netns

import (
	"net"
	"net/netip"
)

// LinkBits is the prefix length of the link's IPv4 subnet, which is the start of the
// stand-in range.
const LinkBits = 30

func ipNet(addr netip.Addr, bits int) *net.IPNet {
	return &net.IPNet{IP: addr.AsSlice(), Mask: net.CIDRMask(bits, addr.BitLen())}
}

// everywhere returns the default route's destination in the family of addr.
func everywhere(addr netip.Addr) *net.IPNet {
	if addr.Is4() {
		return ipNet(netip.IPv4Unspecified(), 0)
	}
	return ipNet(netip.IPv6Unspecified(), 0)
}
