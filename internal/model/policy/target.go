package policy

import (
	"net/netip"
	"strconv"
)

// Localhost is the name of a Target on the host's loopback.
const Localhost = "localhost"

// TargetOf returns the target for a host that may be a name or an address, in
// any spelling. It reports false if the host is neither.
func TargetOf(host string, protocol Protocol, port uint16) (Target, bool) {
	if addr, err := netip.ParseAddr(host); err == nil {
		return Target{Addr: addr.WithZone("").Unmap(), Protocol: protocol, Port: port}, true
	}
	name, err := CanonicalName(host)
	return Target{Name: name, Protocol: protocol, Port: port}, err == nil
}

// ParseServer is ParseHost for a port that is text too, and may not be zero.
func ParseServer(host, port string) (Target, bool) {
	number, err := strconv.ParseUint(port, 10, 16)
	t, ok := ParseHost(host, uint16(number))
	return t, ok && err == nil && number != 0
}

// ParseHost returns the TCP target for a name or an address that a person wrote.
func ParseHost(host string, port uint16) (Target, bool) {
	if name, err := ParseName(host); err == nil {
		host = name
	}
	return TargetOf(host, TCP, port)
}

// HasHost reports whether the target has a name or an address.
func (t Target) HasHost() bool { return t.Name != "" || t.Addr.IsValid() }
