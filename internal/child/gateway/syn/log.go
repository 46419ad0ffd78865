package syn

import (
	"errors"
	"net/netip"
	"syscall"

	"github.com/mdlayher/netlink"
	"golang.org/x/sys/unix"

	"github.com/cordon/cordon/internal/child/gateway/sock"
)

// From linux/netfilter/nfnetlink_log.h.
const (
	nflogMsgPacket   = unix.NFNL_SUBSYS_ULOG << 8
	nflogHeaderSize  = 4
	nflogAttrHeader  = 1 // a protocol of two bytes, and then the hook
	nflogAttrPayload = 9

	// maxDatagram is the most that the kernel sends at once.
	maxDatagram = 8192
)

// A Log is where the SYNs of one network namespace are read and answered.
type Log struct {
	// Messages is the nflog socket.
	Messages *sock.Socket
	// IPv4 and IPv6 are raw sockets. IPv6 is nil on a host without it.
	IPv4, IPv6 *sock.Socket
}

// each passes every SYN to handle, until the log is closed. refused is set for one that the firewall
// logged before it was routed, and so did not allow.
func (l *Log) each(handle func(s segment, refused bool)) {
	datagram := make([]byte, maxDatagram)
	for {
		n, err := l.Messages.ReadWith(func(fd int) (int, error) { return sock.RawRead(fd, datagram) })
		if _, passing := errors.AsType[unix.Errno](err); err != nil && !passing {
			return
		}
		messages, _ := syscall.ParseNetlinkMessage(datagram[:n]) // a SYN that is lost is sent again
		for _, m := range messages {
			if m.Header.Type != nflogMsgPacket || len(m.Data) < nflogHeaderSize {
				continue
			}
			packet, refused := decode(m.Data[nflogHeaderSize:])
			if s, ok := parse(packet); ok {
				handle(s, refused)
			}
		}
	}
}

func decode(attributes []byte) (packet []byte, refused bool) {
	attrs, _ := netlink.UnmarshalAttributes(attributes)
	for _, a := range attrs {
		switch {
		case a.Type == nflogAttrPayload:
			packet = a.Data
		case a.Type == nflogAttrHeader && len(a.Data) > 2:
			refused = a.Data[2] == unix.NF_INET_PRE_ROUTING
		}
	}
	return packet, refused
}

// send sends an IP packet. A failure looks to the client like a lost packet.
func (l *Log) send(packet []byte, to netip.Addr) {
	if to.Is4() {
		l.IPv4.SendTo(packet, to)
	} else if l.IPv6 != nil {
		l.IPv6.SendTo(packet, to)
	}
}
