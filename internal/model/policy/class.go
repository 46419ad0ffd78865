package policy

import (
	"encoding/binary"
	"net/netip"
	"slices"
)

// Class is the reason that the guard refuses an address.
type Class uint8

// The classes of address. Documentation ranges are public.
const (
	ClassPublic Class = iota
	ClassLoopback
	ClassLinkLocal
	ClassPrivate
	ClassCarrierNAT
	ClassMulticast
	ClassReserved // unspecified, broadcast, or otherwise not routed
	ClassStandIn
	ClassHost   // one of the host's own addresses
	ClassDenied // matched by a deny rule
)

// String returns a noun phrase, such as "a private address".
func (c Class) String() string {
	switch c {
	case ClassPublic:
		return "a public address"
	case ClassLoopback:
		return "a loopback address"
	case ClassLinkLocal:
		return "a link-local address"
	case ClassPrivate:
		return "a private address"
	case ClassCarrierNAT:
		return "a carrier-grade NAT address"
	case ClassMulticast:
		return "a multicast address"
	case ClassReserved:
		return "a reserved address"
	case ClassStandIn:
		return "a stand-in address"
	case ClassHost:
		return "one of the host's own addresses"
	case ClassDenied:
		return "a denied address"
	}
	return "an address of unknown class"
}

// access says which grants in AllowPrivate open a block.
type access uint8

const (
	anyGrant    access = iota // any that contains the address
	insideGrant               // only one that lies inside the block, and so was meant
	noGrant
)

// A block is a range of addresses of one class.
type block struct {
	prefix netip.Prefix
	class  Class
	access access
}

// blocks lists the special ranges, each before any that contains it. It is
// never written to.
//
// Cloud metadata services hand out the host's credentials to whoever asks, so
// each has a block to itself: only a rule or grant of that very address opens it.
var blocks = [...]block{
	{netip.MustParsePrefix("169.254.169.254/32"), ClassLinkLocal, insideGrant},  // most clouds
	{netip.MustParsePrefix("169.254.170.2/32"), ClassLinkLocal, insideGrant},    // ECS tasks
	{netip.MustParsePrefix("169.254.170.23/32"), ClassLinkLocal, insideGrant},   // EKS pods
	{netip.MustParsePrefix("100.100.100.200/32"), ClassCarrierNAT, insideGrant}, // Alibaba
	{netip.MustParsePrefix("168.63.129.16/32"), ClassReserved, insideGrant},     // Azure
	{netip.MustParsePrefix("fd00:ec2::254/128"), ClassPrivate, insideGrant},     // EC2
	{netip.MustParsePrefix("fd00:ec2::23/128"), ClassPrivate, insideGrant},      // EKS pods
	{netip.MustParsePrefix("fd20:ce::254/128"), ClassPrivate, insideGrant},      // GCE

	{netip.MustParsePrefix("0.0.0.0/8"), ClassReserved, noGrant}, // Linux dials 0.0.0.0 as loopback
	{netip.MustParsePrefix("10.0.0.0/8"), ClassPrivate, anyGrant},
	{netip.MustParsePrefix("100.64.0.0/10"), ClassCarrierNAT, anyGrant},
	{netip.MustParsePrefix("127.0.0.0/8"), ClassLoopback, insideGrant},
	{netip.MustParsePrefix("169.254.0.0/16"), ClassLinkLocal, insideGrant},
	{netip.MustParsePrefix("172.16.0.0/12"), ClassPrivate, anyGrant},
	{netip.MustParsePrefix("192.0.0.0/24"), ClassReserved, insideGrant},
	{netip.MustParsePrefix("192.168.0.0/16"), ClassPrivate, anyGrant},
	{netip.MustParsePrefix("198.18.0.0/15"), ClassReserved, anyGrant},
	{netip.MustParsePrefix("224.0.0.0/4"), ClassMulticast, noGrant},
	{netip.MustParsePrefix("255.255.255.255/32"), ClassReserved, noGrant},
	{netip.MustParsePrefix("240.0.0.0/4"), ClassReserved, anyGrant},

	{netip.MustParsePrefix("::/128"), ClassReserved, noGrant},
	{netip.MustParsePrefix("::1/128"), ClassLoopback, insideGrant},
	{netip.MustParsePrefix("::ffff:0:0/96"), ClassReserved, noGrant}, // IPv4-mapped: never on the wire
	{netip.MustParsePrefix("64:ff9b::/96"), ClassPublic, anyGrant},   // NAT64: the address inside decides
	{netip.MustParsePrefix("64:ff9b:1::/48"), ClassPublic, anyGrant},
	{netip.MustParsePrefix("2001:2::/48"), ClassReserved, anyGrant},
	{netip.MustParsePrefix("fc00::/7"), ClassPrivate, anyGrant},
	{netip.MustParsePrefix("fe80::/10"), ClassLinkLocal, insideGrant},
	{netip.MustParsePrefix("fec0::/10"), ClassPrivate, anyGrant},
	{netip.MustParsePrefix("ff00::/8"), ClassMulticast, noGrant},
	{netip.MustParsePrefix("::/3"), ClassReserved, anyGrant}, // with the next two, all but 2000::/3
	{netip.MustParsePrefix("4000::/2"), ClassReserved, anyGrant},
	{netip.MustParsePrefix("8000::/1"), ClassReserved, anyGrant},
}

// blockOf returns the narrowest block that contains all of p. Where there is
// none it returns the zero block, which is public.
func blockOf(p netip.Prefix) block {
	for i := range blocks {
		if prefixContains(blocks[i].prefix, p) {
			return blocks[i]
		}
	}
	return block{}
}

// takesLiterals reports whether an address rule can open the block. The sandbox has a
// loopback of its own, so the host's is reached only by loopback rules.
func (b block) takesLiterals() bool { return b.access != noGrant && b.class != ClassLoopback }

func localhost4() netip.Addr { return netip.AddrFrom4([4]byte{127, 0, 0, 1}) }

func isLocalhost(addr netip.Addr) bool { return addr == localhost4() || addr == netip.IPv6Loopback() }

// forms returns the IPv4 addresses to which a translator or a tunnel may
// deliver traffic for addr, and then addr itself.
func forms(addr netip.Addr) []netip.Addr {
	if !addr.Is6() {
		return []netip.Addr{addr}
	}
	b := addr.As16()
	at := func(i, j, k, l int) netip.Addr { return netip.AddrFrom4([4]byte{b[i], b[j], b[k], b[l]}) }
	tail := at(12, 13, 14, 15)
	high, middle := binary.BigEndian.Uint64(b[:]), binary.BigEndian.Uint32(b[8:])

	var out []netip.Addr
	switch {
	case addr.IsUnspecified() || addr.IsLoopback():
	case high == 0 && (middle == 0 || middle == 0xffff_0000), // compatible, SIIT
		high == 0x0064_ff9b<<32 && middle == 0: // NAT64
		out = append(out, tail)
	case high>>16 == 0x0064_ff9b_0001:
		// Local NAT64. The network chooses a /96, /64, /56 or /48 (RFC 6052),
		// so every reading counts, except those that are only the zero padding
		// of another.
		out = append(out, tail, at(9, 10, 11, 12), at(7, 9, 10, 11), at(6, 7, 9, 10))
		out = slices.DeleteFunc(out, func(a netip.Addr) bool { return a.As4()[0] == 0 })
		if len(out) == 0 {
			out = append(out, tail)
		}
	case high>>48 == 0x2002: // 6to4
		out = append(out, at(2, 3, 4, 5))
	case high>>32 == 0x2001_0000: // Teredo: the client, inverted, and its server
		out = append(out, netip.AddrFrom4([4]byte{^b[12], ^b[13], ^b[14], ^b[15]}), at(4, 5, 6, 7))
	}
	if middle&^0x0300_0000 == 0x5efe { // ISATAP, under any prefix
		out = append(out, tail)
	}
	return append(out, addr)
}
