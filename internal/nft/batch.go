package nft

import (
	"encoding/binary"
	"errors"
	"fmt"
	"math"
	"slices"

	"github.com/google/nftables"
	"github.com/mdlayher/netlink"
	"golang.org/x/sys/unix"
)

// A draft gathers a transaction. The library only encodes it: left to send it, it
// has the kernel confirm each message and echo each rule, which takes as long as
// installing them.
type draft struct {
	*nftables.Conn
	encoded batch
}

// A batch is an encoded transaction, from its first marker to its last. It is
// empty if there is nothing to do, and is never changed.
type batch []netlink.Message

func newDraft() *draft {
	d := &draft{}
	d.Conn = &nftables.Conn{TestDial: func(sent []netlink.Message) ([]netlink.Message, error) {
		d.encoded = append(d.encoded, sent...)
		return nil, nil
	}}
	return d
}

// finish returns what has been queued, and starts afresh.
func (d *draft) finish() (batch, error) {
	err := d.Flush()
	b := d.encoded
	if d.encoded = nil; err != nil || len(b) == 0 {
		return nil, err
	}
	for i := range b {
		m := &b[i]
		m.Header = netlink.Header{Type: m.Header.Type, Flags: m.Header.Flags &^ (netlink.Acknowledge | netlink.Echo)}
		if m.Header.Type == unix.NFNL_SUBSYS_NFTABLES<<8|unix.NFT_MSG_NEWSET {
			if m.Data, err = withoutSweeps(m.Data); err != nil {
				return nil, err
			}
		}
	}
	// Failures are reported unasked, and in order. So a first answer that is this
	// one's acknowledgement says that there were none.
	b[len(b)-2].Header.Flags |= netlink.Acknowledge
	return b, nil
}

// withoutSweeps spares a set that packets fill, and in which nothing expires, the
// kernel's sweep of every second. The library cannot say so, and the kernel lets
// only a set with the timeout flag.
func withoutSweeps(newSet []byte) ([]byte, error) {
	attrs, err := netlink.UnmarshalAttributes(newSet[headerSize:])
	if err != nil {
		return nil, err
	}
	i := slices.IndexFunc(attrs, func(a netlink.Attribute) bool { return a.Type == unix.NFTA_SET_FLAGS })
	if i < 0 {
		return newSet, nil
	}
	flags := binary.BigEndian.Uint32(attrs[i].Data)
	if flags&(unix.NFT_SET_EVAL|unix.NFT_SET_TIMEOUT) != unix.NFT_SET_EVAL {
		return newSet, nil
	}
	binary.BigEndian.PutUint32(attrs[i].Data, flags|unix.NFT_SET_TIMEOUT)
	milliseconds := binary.BigEndian.AppendUint32(nil, math.MaxInt32)
	data, err := netlink.MarshalAttributes(append(attrs, netlink.Attribute{Type: unix.NFTA_SET_GC_INTERVAL, Data: milliseconds}))
	return slices.Concat(newSet[:headerSize], data), err
}

// Flush commits what has been queued.
func (c *conn) Flush() error {
	b, err := c.finish()
	if err != nil {
		return err
	}
	return c.commit(b)
}

func (c *conn) commit(b batch) error {
	if len(b) == 0 {
		return nil
	}
	// The copy gets this socket's sequence numbers.
	if _, err := c.socket.SendMessages(slices.Clone(b)); err != nil {
		return fmt.Errorf("send a transaction: %w", err)
	}
	answer, err := c.socket.Receive()
	if err == nil && (len(answer) != 1 || answer[0].Header.Type != netlink.Error) {
		err = errors.New("the kernel did not acknowledge a transaction")
	}
	return err
}
