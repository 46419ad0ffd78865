package nft

import (
	"context"
	"errors"
	"fmt"
	"os"
	"sync/atomic"
	"time"

	"github.com/mdlayher/netlink"
	"golang.org/x/sys/unix"
)

const (
	notifyGroup = 1
	// notifyInterval is the least time between two notifications.
	notifyInterval = 50 * time.Millisecond
)

// A Notifier tells its owner when to call DrainRefusals. It is an nflog group to which
// the kernel copies no packet, and whose messages are discarded unread. It holds one
// descriptor, and costs nothing while nothing is refused.
type Notifier struct {
	socket *netlink.Conn
	// recheck is set when there may have been refusals with no notification.
	recheck bool
	// fired is set before the first notification is taken from the socket.
	fired atomic.Bool
}

// Notifier opens the table's notifier, of which only one can be open. The
// caller closes it.
func (t *Table) Notifier() (*Notifier, error) {
	socket, err := openLog(t.ns, notifyGroup, 0)
	if err != nil {
		return nil, fmt.Errorf("open notifier: %w", err)
	}
	// Refusals before now sent no notification.
	total, err := t.Refused()
	if err != nil {
		return nil, errors.Join(err, socket.Close())
	}
	n := &Notifier{socket: socket, recheck: total.Packets > 0}
	n.fired.Store(n.recheck)
	return n, nil
}

// hasFired reports whether the table may ever have refused anything.
func (n *Notifier) hasFired() bool {
	waiting := true
	if raw, err := n.socket.SyscallConn(); err == nil {
		_ = raw.Control(func(fd uintptr) { waiting = hasMessage(fd) }) // it fails only once closed
	}
	// Check the socket before fired, since Wait may take the notification in between.
	return waiting || n.fired.Load()
}

func hasMessage(socket uintptr) bool {
	_, _, err := unix.Recvfrom(int(socket), make([]byte, 1), unix.MSG_PEEK|unix.MSG_DONTWAIT)
	return !errors.Is(err, unix.EAGAIN)
}

// Wait returns nil when something may have been refused since the previous Wait. It
// returns at once for the first refusal after a quiet time, and ten times a second during
// a flood. Only one goroutine may wait. Close makes it return an error.
func (n *Notifier) Wait(ctx context.Context) error {
	block := !n.recheck
	if n.recheck {
		// The kernel sends nothing for one interval after a notification. Waiting that
		// long, with a margin, covers the refusals in the interval.
		select {
		case <-time.After(2 * notifyInterval):
		case <-ctx.Done():
			return ctx.Err()
		}
	}
	received, err := n.discardMessages(ctx, block)
	if err != nil {
		return fmt.Errorf("wait for refusals: %w", err)
	}
	n.recheck = received
	return nil
}

// discardMessages empties the socket, and reports whether anything was in it.
func (n *Notifier) discardMessages(ctx context.Context, block bool) (received bool, err error) {
	raw, err := n.socket.SyscallConn()
	if err != nil {
		return false, err
	}
	if err := n.socket.SetReadDeadline(time.Time{}); err != nil {
		return false, err
	}
	interrupted := make(chan struct{})
	stop := context.AfterFunc(ctx, func() {
		defer close(interrupted)
		_ = n.socket.SetReadDeadline(time.Unix(1, 0)) // fails only once closed, which also ends the read
	})
	defer func() {
		if !stop() {
			<-interrupted // or it could interrupt the next Wait
		}
	}()

	var readErr error
	err = raw.Read(func(fd uintptr) bool {
		var scrap [1]byte // the rest of a datagram is dropped
		for hasMessage(fd) {
			n.fired.Store(true)
			if _, readErr = unix.Read(int(fd), scrap[:]); readErr != nil {
				return true
			}
			received = true
		}
		return received || !block
	})
	switch {
	case err != nil && ctx.Err() != nil:
		return false, ctx.Err()
	case err != nil:
		return false, err
	case readErr != nil:
		return false, os.NewSyscallError("read", readErr)
	}
	return received, nil
}

// Close releases the notifier's descriptor.
func (n *Notifier) Close() error { return n.socket.Close() }
