package nft

import (
	"encoding/binary"
	"errors"

	"github.com/mdlayher/netlink"
	"golang.org/x/sys/unix"
)

// From linux/netfilter/nfnetlink_log.h.
const (
	nflogMsgConfig  = 1
	nflogAttrCmd    = 1
	nflogAttrMode   = 2
	nflogCmdBind    = 1
	nflogCopyMeta   = 1
	nflogCopyPacket = 2
)

// openLog binds a socket in ns to an nflog group, which copies so many bytes of each packet. What
// does not fit the socket's buffer is lost.
func openLog(ns Namespace, group uint16, bytes uint32) (socket *netlink.Conn, err error) {
	err = inNamespace(ns, func() (err error) {
		socket, err = netlink.Dial(unix.NETLINK_NETFILTER, nil)
		return err
	})
	if err != nil {
		return nil, err
	}
	if err := bindLogGroup(socket, group, bytes); err != nil {
		return nil, errors.Join(err, socket.Close())
	}
	return socket, nil
}

func bindLogGroup(socket *netlink.Conn, group uint16, bytes uint32) error {
	mode := byte(nflogCopyMeta)
	if bytes > 0 {
		mode = nflogCopyPacket
	}
	attrs, err := netlink.MarshalAttributes([]netlink.Attribute{
		{Type: nflogAttrCmd, Data: []byte{nflogCmdBind}},
		{Type: nflogAttrMode, Data: append(binary.BigEndian.AppendUint32(nil, bytes), mode, 0)},
	})
	if err != nil {
		return err
	}
	header := binary.BigEndian.AppendUint16([]byte{unix.AF_UNSPEC, unix.NFNETLINK_V0}, group)
	_, err = socket.Send(netlink.Message{
		Header: netlink.Header{Type: unix.NFNL_SUBSYS_ULOG<<8 | nflogMsgConfig, Flags: netlink.Request | netlink.Acknowledge},
		Data:   append(header, attrs...),
	})
	if err != nil {
		return err
	}
	// The answer is already queued. A notification may be ahead of it, which shows
	// success just as well.
	if _, err := socket.Receive(); err != nil {
		return err
	}
	return socket.SetOption(netlink.NoENOBUFS, true)
}
