package nft

import (
	"context"
	"encoding/binary"
	"errors"
	"fmt"
	"os"
	"sync/atomic"
	"time"

	"github.com/mdlayher/netlink"
	"golang.org/x/sys/unix"
)

const (
	doorbellGroup = 1
	// ringInterval is the least time between two rings.
	ringInterval = 50 * time.Millisecond
)

// From linux/netfilter/nfnetlink_log.h.
const (
	nflogMsgConfig = 1
	nflogAttrCmd   = 1
	nflogAttrMode  = 2
	nflogCmdBind   = 1
	nflogCopyMeta  = 1
)

// A Doorbell tells its owner when to call DrainRefusals. It is a log group to
// which the kernel copies no packet, and whose messages are discarded unread.
// It holds one descriptor, and costs nothing while nothing is refused.
type Doorbell struct {
	socket *netlink.Conn
	// recheck is set when there may have been refusals that did not ring.
	recheck bool
	// rung is set before the first ring is taken from the socket.
	rung atomic.Bool
}

// Doorbell opens the table's doorbell, of which only one can be open. The
// caller closes it.
func (t *Table) Doorbell() (*Doorbell, error) {
	var socket *netlink.Conn
	err := inNamespace(t.ns, func() (err error) {
		socket, err = netlink.Dial(unix.NETLINK_NETFILTER, nil)
		return err
	})
	if err != nil {
		return nil, fmt.Errorf("open doorbell: %w", err)
	}
	if err := bindLogGroup(socket); err != nil {
		return nil, errors.Join(fmt.Errorf("open doorbell: %w", err), socket.Close())
	}
	// What was refused before now rang for nobody.
	total, err := t.Refused()
	if err != nil {
		return nil, errors.Join(err, socket.Close())
	}
	d := &Doorbell{socket: socket, recheck: total.Packets > 0}
	d.rung.Store(d.recheck)
	return d, nil
}

// hasRung reports whether the table may ever have refused anything.
func (d *Doorbell) hasRung() bool {
	waiting := true
	if raw, err := d.socket.SyscallConn(); err == nil {
		_ = raw.Control(func(fd uintptr) { waiting = hasRing(fd) }) // it fails only once closed
	}
	// In this order, since Wait may take the ring meanwhile.
	return waiting || d.rung.Load()
}

func hasRing(socket uintptr) bool {
	_, _, err := unix.Recvfrom(int(socket), make([]byte, 1), unix.MSG_PEEK|unix.MSG_DONTWAIT)
	return !errors.Is(err, unix.EAGAIN)
}

func bindLogGroup(socket *netlink.Conn) error {
	attrs, err := netlink.MarshalAttributes([]netlink.Attribute{
		{Type: nflogAttrCmd, Data: []byte{nflogCmdBind}},
		{Type: nflogAttrMode, Data: []byte{0, 0, 0, 0, nflogCopyMeta, 0}}, // length, mode, padding
	})
	if err != nil {
		return err
	}
	header := binary.BigEndian.AppendUint16([]byte{unix.AF_UNSPEC, unix.NFNETLINK_V0}, doorbellGroup)
	_, err = socket.Send(netlink.Message{
		Header: netlink.Header{Type: unix.NFNL_SUBSYS_ULOG<<8 | nflogMsgConfig, Flags: netlink.Request | netlink.Acknowledge},
		Data:   append(header, attrs...),
	})
	if err != nil {
		return err
	}
	// The answer is already queued. A ring may be ahead of it, which shows
	// success just as well.
	if _, err := socket.Receive(); err != nil {
		return err
	}
	return socket.SetOption(netlink.NoENOBUFS, true)
}

// Wait returns nil when something may have been refused since it last did. The
// first refusal after a quiet time ends it at once; a flood, ten times a second.
// Only one goroutine may wait. Close makes it return an error.
func (d *Doorbell) Wait(ctx context.Context) error {
	block := !d.recheck
	if d.recheck {
		// For one interval after a ring the kernel stays silent. Waiting it
		// out, with a margin, covers the refusals that fell in it.
		select {
		case <-time.After(2 * ringInterval):
		case <-ctx.Done():
			return ctx.Err()
		}
	}
	rang, err := d.discardRings(ctx, block)
	if err != nil {
		return fmt.Errorf("wait for refusals: %w", err)
	}
	d.recheck = rang
	return nil
}

// discardRings empties the socket, and reports whether anything was in it.
func (d *Doorbell) discardRings(ctx context.Context, block bool) (rang bool, err error) {
	raw, err := d.socket.SyscallConn()
	if err != nil {
		return false, err
	}
	if err := d.socket.SetReadDeadline(time.Time{}); err != nil {
		return false, err
	}
	interrupted := make(chan struct{})
	stop := context.AfterFunc(ctx, func() {
		defer close(interrupted)
		_ = d.socket.SetReadDeadline(time.Unix(1, 0)) // fails only once closed, which also ends the read
	})
	defer func() {
		if !stop() {
			<-interrupted // or it could interrupt the next Wait
		}
	}()

	var readErr error
	err = raw.Read(func(fd uintptr) bool {
		var scrap [1]byte // the rest of a datagram is dropped
		for hasRing(fd) {
			d.rung.Store(true)
			if _, readErr = unix.Read(int(fd), scrap[:]); readErr != nil {
				return true
			}
			rang = true
		}
		return rang || !block
	})
	switch {
	case err != nil && ctx.Err() != nil:
		return false, ctx.Err()
	case err != nil:
		return false, err
	case readErr != nil:
		return false, os.NewSyscallError("read", readErr)
	}
	return rang, nil
}

// Close releases the doorbell's descriptor.
func (d *Doorbell) Close() error { return d.socket.Close() }
