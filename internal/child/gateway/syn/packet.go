package syn

import (
	"encoding/binary"
	"net/netip"
	"slices"

	"golang.org/x/sys/unix"
)

const (
	ipv4HeaderSize = 20
	ipv6HeaderSize = 40
	tcpHeaderSize  = 20
	hopLimit       = 64

	// Offsets in the TCP header, and its flags.
	offsetSequence = 4
	offsetAck      = 8
	offsetSize     = 12
	offsetFlags    = 13
	offsetChecksum = 16

	flagSYN = 0x02
	flagRST = 0x04
	flagACK = 0x10
)

// Ends identifies a connection.
type Ends struct {
	// From is the workload's socket, and To is the address that it dialled.
	From, To netip.AddrPort
}

// A segment is a SYN without its data, which the client sends again after the handshake.
type segment struct {
	Ends
	header []byte // TCP's, with its options
}

// parse reads an IP packet, which may be cut off after the TCP header. It reports false
// for anything but a SYN, and for one behind IPv6 extension headers.
func parse(packet []byte) (s segment, ok bool) {
	var addrs, tcp []byte
	switch {
	case len(packet) >= ipv4HeaderSize && packet[0]>>4 == 4 && packet[9] == unix.IPPROTO_TCP:
		addrs, tcp = packet[12:20], packet[min(int(packet[0]&0xf)*4, len(packet)):]
	case len(packet) >= ipv6HeaderSize && packet[0]>>4 == 6 && packet[6] == unix.IPPROTO_TCP:
		addrs, tcp = packet[8:40], packet[ipv6HeaderSize:]
	}
	if len(tcp) < tcpHeaderSize || tcp[offsetFlags]&(flagSYN|flagRST|flagACK) != flagSYN {
		return s, false
	}
	size := int(tcp[offsetSize]>>4) * 4
	if size < tcpHeaderSize || size > len(tcp) {
		return s, false
	}
	from, _ := netip.AddrFromSlice(addrs[:len(addrs)/2])
	to, _ := netip.AddrFromSlice(addrs[len(addrs)/2:])
	s.From, s.To = netip.AddrPortFrom(from, binary.BigEndian.Uint16(tcp)), netip.AddrPortFrom(to, binary.BigEndian.Uint16(tcp[2:]))
	s.header = slices.Clone(tcp[:size])
	return s, true
}

func (s segment) sequence() uint32 { return binary.BigEndian.Uint32(s.header[offsetSequence:]) }

// packet returns the SYN as an IP packet. The logged one will not do: its checksum was left
// for a network card to finish.
func (s segment) packet() []byte {
	return ipPacket(s.From.Addr(), s.To.Addr(), unix.IPPROTO_TCP, s.header, offsetChecksum)
}

// reset returns the answer of a closed port.
func (s segment) reset() []byte {
	tcp := make([]byte, tcpHeaderSize)
	binary.BigEndian.PutUint16(tcp, s.To.Port())
	binary.BigEndian.PutUint16(tcp[2:], s.From.Port())
	binary.BigEndian.PutUint32(tcp[offsetAck:], s.sequence()+1)
	tcp[offsetSize], tcp[offsetFlags] = tcpHeaderSize/4<<4, flagRST|flagACK
	return ipPacket(s.To.Addr(), s.From.Addr(), unix.IPPROTO_TCP, tcp, offsetChecksum)
}

// unreachable returns the ICMP message with which connect fails for want of a route to the
// network, or else to the host.
func (s segment) unreachable(network bool) []byte {
	protocol, kind, hostCode := byte(unix.IPPROTO_ICMP), byte(3), byte(1) // RFC 792
	if s.To.Addr().Is6() {
		protocol, kind, hostCode = unix.IPPROTO_ICMPV6, 1, 3 // RFC 4443
	}
	message := append([]byte{kind, hostCode, 0, 0, 0, 0, 0, 0}, s.packet()...)
	if network {
		message[1] = 0
	}
	return ipPacket(s.To.Addr(), s.From.Addr(), protocol, message, 2)
}

// ipPacket puts a header before a copy of payload, and fills in the payload's checksum. The
// kernel fills in that of an IPv4 header.
func ipPacket(from, to netip.Addr, protocol byte, payload []byte, checksumAt int) []byte {
	packet := make([]byte, 0, ipv6HeaderSize+len(payload))
	if from.Is4() {
		packet = append(packet, 0x45, 0, 0, byte(ipv4HeaderSize+len(payload)), 0, 0, 0, 0, hopLimit, protocol, 0, 0)
	} else {
		packet = append(packet, 0x60, 0, 0, 0, 0, byte(len(payload)), protocol, hopLimit)
	}
	addrsAt := len(packet)
	packet = append(append(append(packet, from.AsSlice()...), to.AsSlice()...), payload...)
	payload = packet[len(packet)-len(payload):]
	clear(payload[checksumAt:][:2])

	// Every checksum but that of ICMP for IPv4 also covers the addresses, the protocol and the length.
	covered, sum := packet[addrsAt:], uint32(protocol)+uint32(len(payload)) //nolint:gosec // It is under 256 bytes.
	if protocol == unix.IPPROTO_ICMP {
		covered, sum = payload, 0
	}
	for word := range slices.Chunk(covered, 2) {
		sum += uint32(binary.BigEndian.Uint16(word))
	}
	for sum > 0xffff {
		sum = sum>>16 + sum&0xffff
	}
	binary.BigEndian.PutUint16(payload[checksumAt:], ^uint16(sum))
	return packet
}
