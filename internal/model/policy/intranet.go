package policy

import "net/netip"

// IsIntranet reports whether addr is an ordinary address of a private network or
// a VPN, and so one that may be granted without the user naming it. A cloud
// metadata address in such a range is not.
func IsIntranet(addr netip.Addr) bool {
	addr = addr.Unmap().WithZone("")
	b := blockOf(netip.PrefixFrom(addr, addr.BitLen()))
	return b.access == anyGrant && (b.class == ClassPrivate || b.class == ClassCarrierNAT)
}
