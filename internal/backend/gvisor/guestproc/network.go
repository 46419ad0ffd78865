package guestproc

import (
	"context"
	"errors"
	"io"
	"net"
	"os"
	"slices"
	"time"

	"golang.org/x/sys/unix"

	"github.com/cordon/cordon/internal/backend"
	"github.com/cordon/cordon/internal/model/errdefs"
	"github.com/cordon/cordon/internal/model/events"
	"github.com/cordon/cordon/internal/model/gatewaymsg"
	"github.com/cordon/cordon/internal/model/gitremote"
	"github.com/cordon/cordon/internal/model/guestmsg"
	"github.com/cordon/cordon/internal/model/initmsg"
	"github.com/cordon/cordon/internal/model/spec"
	"github.com/cordon/cordon/internal/process/ipc"
)

const (
	// tellTimeout bounds the wait of a refused connection for its explanation.
	tellTimeout = time.Second
	// relayPatience bounds the wait of a change of rules for the guest, which cannot be allowed to hold one up.
	relayPatience = 5 * time.Second
)

// printable returns a guest's text in a form that is safe to show.
func printable(text string) string { return events.Escape(initmsg.Shorten(text)) }

// Listeners returns the gateway's fixed addresses on the loopback of a sandbox.
func Listeners(sp *spec.Spec) []guestmsg.Listener {
	const resolver, dns = 53, 53
	listeners := []guestmsg.Listener{{Host: resolver, Port: dns, UDP: true}, {Host: resolver, Port: dns}, {Host: resolver, Port: gitremote.SSHPort}}
	if sp.HasBroker() {
		listeners = append(listeners, guestmsg.Listener{Host: 1, Port: gatewaymsg.BrokerPort}, guestmsg.Listener{Host: 1, Port: gatewaymsg.BrokerPort, Path: initmsg.BrokerSocket})
	}
	return listeners
}

// RelayPorts implements backend.PortRelay.
func (g *Guest) RelayPorts(ctx context.Context, ports []uint16) (taken []uint16, _ error) {
	req := guestmsg.Request{Op: guestmsg.Listen, Listen: slices.Clone(g.config.Setup.Listen)}
	for _, port := range ports {
		req.Listen = append(req.Listen, guestmsg.Listener{Host: 1, Port: port}, guestmsg.Listener{IPv6: true, Port: port})
	}
	if g.paused.Load() {
		return nil, g.post(req)
	}
	ctx, cancel := context.WithTimeout(ctx, relayPatience)
	defer cancel()
	r, err := g.call(ctx, req)
	if errors.Is(err, context.DeadlineExceeded) {
		return nil, nil // It does this on waking.
	}
	return slices.DeleteFunc(slices.Clone(ports), func(port uint16) bool { return !slices.Contains(r.Numbers, uint64(port)) }), err
}

// post makes a call, and does not wait for its answer.
func (g *Guest) post(req guestmsg.Request, streams ...*os.File) error {
	reports, err := g.ask(req, streams...)
	if err != nil {
		return err
	}
	return reports.Close()
}

// Tell implements backend.Running.
func (g *Guest) Tell(r initmsg.Refusal, done *os.File) {
	go func() {
		defer done.Close()
		ctx, cancel := context.WithTimeout(context.Background(), tellTimeout)
		defer cancel()
		_, _ = g.call(ctx, guestmsg.Request{Op: guestmsg.Tell, Refusal: r}) // The refusal is among the events too.
	}()
}

// Dial implements backend.Running.
func (g *Guest) Dial(ctx context.Context, port uint16) (backend.Conn, error) {
	ours, theirs, err := socketPair(unix.SOCK_STREAM)
	if err != nil {
		return nil, err
	}
	defer ours.Close()
	reports, err := g.ask(guestmsg.Request{Op: guestmsg.Dial, Port: port}, theirs)
	if _ = theirs.Close(); err != nil {
		return nil, err
	}
	_, err = g.awaitDone(ctx, reports)
	if _, refused := errors.AsType[refusal](err); refused {
		err = errdefs.New(errdefs.PortUnreachable, "port", "nothing accepts connections on port %d of the sandbox's loopback: %w", port, err)
	}
	var socket net.Conn
	if err == nil {
		socket, err = net.FileConn(ours)
	}
	if unixConn, ok := socket.(*net.UnixConn); ok {
		return &conn{unixConn, reports}, nil
	}
	return nil, errors.Join(err, reports.Close())
}

// conn is a connection to a port of the guest's.
type conn struct {
	backend.Conn
	reports *ipc.Conn
}

// Read tells a reset from an end, which a Unix socket cannot.
func (c *conn) Read(p []byte) (int, error) {
	n, err := c.Conn.Read(p)
	if !errors.Is(err, io.EOF) {
		return n, err
	}
	if raw, closed := c.reports.File().SyscallConn(); closed == nil {
		_ = raw.Control(func(fd uintptr) {
			// The only report that can follow Done is Broken.
			if size, _, _ := unix.Recvfrom(int(fd), make([]byte, 1), unix.MSG_PEEK); size > 0 {
				err = unix.ECONNRESET
			}
		})
	}
	return n, err
}

func (c *conn) Close() error { return errors.Join(c.Conn.Close(), c.reports.Close()) }
