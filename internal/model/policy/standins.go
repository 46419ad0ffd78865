package policy

import (
	"fmt"
	"net/netip"
)

// maxStandInBits leaves room for the link and 252 names.
const maxStandInBits = 24

// DefaultStandIns returns the range reserved for benchmarks by RFC 2544, which
// no real host uses.
func DefaultStandIns() netip.Prefix { return netip.MustParsePrefix("198.18.0.0/15") }

// Addresses is how a stand-in prefix is divided between the link and names.
type Addresses struct {
	Gateway      netip.Addr // the outer end of the link, and the sandbox's default router
	Sandbox      netip.Addr // eth0
	FirstStandIn netip.Addr // names may have this and the rest of the prefix
}

// Divide gives the link the first four addresses of a stand-in prefix.
func Divide(standIns netip.Prefix) (Addresses, error) {
	switch {
	case !standIns.IsValid() || !standIns.Addr().Is4():
		return Addresses{}, fmt.Errorf("stand-in range %s is not an IPv4 prefix", standIns)
	case standIns != standIns.Masked():
		return Addresses{}, fmt.Errorf("stand-in range %s has host bits set; write %s", standIns, standIns.Masked())
	case standIns.Bits() > maxStandInBits:
		return Addresses{}, fmt.Errorf("stand-in range %s is too small; use a /%d or larger", standIns, maxStandInBits)
	}
	for _, special := range []string{"0.0.0.0/8", "127.0.0.0/8", "224.0.0.0/4", "255.255.255.255/32"} {
		if standIns.Overlaps(netip.MustParsePrefix(special)) {
			return Addresses{}, fmt.Errorf("stand-in range %s overlaps %s, which cannot be routed to", standIns, special)
		}
	}
	gateway := standIns.Addr().Next()
	sandbox := gateway.Next()
	broadcast := sandbox.Next()
	return Addresses{Gateway: gateway, Sandbox: sandbox, FirstStandIn: broadcast.Next()}, nil
}
