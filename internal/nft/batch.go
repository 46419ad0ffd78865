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

// This file sends transactions itself, and has the nftables library only encode them.
// The library's TestDial hook is the one way to get at its messages. The reasons:
//
//   - The library's Flush has the kernel acknowledge every message and echo every rule,
//     and encodes each table anew. Installing a sandbox's table that way takes 1.0 ms of
//     CPU, against 0.44 ms from a cached batch (BenchmarkCreate, AMD EPYC).
//   - The library cannot set a set's collection interval. See withoutSweeps.

// An encoder gathers the messages of a transaction, and sends nothing.
type encoder struct {
	*nftables.Conn
	encoded batch
}

// A batch is an encoded transaction, with its begin and end markers. It is empty if
// there is nothing to do, and is immutable.
type batch []netlink.Message

func newEncoder() *encoder {
	d := &encoder{}
	d.Conn = &nftables.Conn{TestDial: func(sent []netlink.Message) ([]netlink.Message, error) {
		d.encoded = append(d.encoded, sent...)
		return nil, nil
	}}
	return d
}

// finish returns what has been queued, and starts afresh.
func (d *encoder) finish() (batch, error) {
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
	// Only the last message before the end marker asks for an acknowledgement. The kernel
	// always reports failures, in order, so if its first answer is that acknowledgement, no
	// message failed.
	b[len(b)-2].Header.Flags |= netlink.Acknowledge
	return b, nil
}

// withoutSweeps edits the message that creates a dynamic set with no timeouts, so that
// the kernel does not scan the set for expired elements every second. The kernel
// accepts a collection interval only on a set with the timeout flag, so it sets both.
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

// commit sends a batch, and waits for the kernel's one acknowledgement.
func (c *conn) commit(b batch) error {
	if len(b) == 0 {
		return nil
	}
	// Send a copy, because SendMessages writes this socket's sequence numbers into it.
	if _, err := c.socket.SendMessages(slices.Clone(b)); err != nil {
		return fmt.Errorf("send a transaction: %w", err)
	}
	answer, err := c.socket.Receive()
	if err == nil && (len(answer) != 1 || answer[0].Header.Type != netlink.Error) {
		err = errors.New("the kernel did not acknowledge a transaction")
	}
	return err
}
