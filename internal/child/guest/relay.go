package guest

import (
	"bytes"
	"cmp"
	"errors"
	"fmt"
	"os"
	"slices"
	"sync"
	"time"

	"golang.org/x/sys/unix"

	"github.com/cordon/cordon/internal/child/mux"
	"github.com/cordon/cordon/internal/model/guestmsg"
)

const (
	// maxPending bounds the connections and datagrams that wait for the bridge.
	maxPending  = 2048
	dialTimeout = 2 * time.Minute
)

// relays lead the gateway's addresses on the sandbox's loopback to the bridge.
type relays struct {
	// listeners belongs to the goroutine that serves requests.
	listeners map[guestmsg.Listener]*os.File

	mu   sync.Mutex
	last uint64
	// pending has what to do with each answer that the bridge owes. A channel or data that is nil is a refusal.
	pending map[uint64]func(*mux.Channel, []byte)
}

// listen opens the listeners that are new, and closes those that are no longer wanted. It returns the ports that are in use.
func (g *guest) listen(wanted []guestmsg.Listener) (taken []uint64, err error) {
	r := &g.relays
	if r.listeners == nil {
		r.listeners = map[guestmsg.Listener]*os.File{}
	}
	for l, socket := range r.listeners {
		if !slices.Contains(wanted, l) {
			_ = socket.Close()
			delete(r.listeners, l)
		}
	}
	for _, l := range wanted {
		if r.listeners[l] != nil {
			continue
		}
		socket, listenErr := g.openListener(l)
		switch {
		case listenErr == nil:
			r.listeners[l] = socket
			go g.serveListener(l, socket)
		case errors.Is(listenErr, unix.EADDRINUSE):
			taken = append(taken, uint64(l.Port))
		case !l.IPv6: // The sandbox may have no IPv6.
			err = cmp.Or(err, fmt.Errorf("listen on port %d of the sandbox's loopback: %w", l.Port, listenErr))
		}
	}
	return taken, err
}

func (g *guest) openListener(l guestmsg.Listener) (*os.File, error) {
	family, address := l.Sockaddr()
	if l.Path != "" {
		_ = unix.Unlink(l.Path) // A restored guest may have had this listener once.
		family, address = unix.AF_UNIX, &unix.SockaddrUnix{Name: l.Path}
	}
	kind := unix.SOCK_STREAM
	if l.UDP {
		kind = unix.SOCK_DGRAM
	}
	fd, err := unix.Socket(family, kind|unix.SOCK_NONBLOCK|unix.SOCK_CLOEXEC, 0)
	if err != nil {
		return nil, err
	}
	if !l.UDP && l.Path == "" {
		err = unix.SetsockoptInt(fd, unix.SOL_SOCKET, unix.SO_REUSEADDR, 1)
	}
	if err = cmp.Or(err, unix.Bind(fd, address)); err == nil && l.Path != "" {
		err = errors.Join(os.Chmod(l.Path, 0o600), os.Chown(l.Path, g.setup.User.UID, g.setup.User.GID))
	}
	if err == nil && !l.UDP {
		err = unix.Listen(fd, unix.SOMAXCONN)
	}
	if err != nil {
		return nil, errors.Join(err, unix.Close(fd))
	}
	return os.NewFile(uintptr(fd), "listener"), nil
}

// serveListener returns when the socket is closed.
func (g *guest) serveListener(l guestmsg.Listener, socket *os.File) {
	take := g.takeConnection
	if l.UDP {
		take = g.takeDatagram
	}
	raw, err := socket.SyscallConn()
	for err == nil {
		var takeErr error
		err = raw.Read(func(fd uintptr) bool {
			takeErr = take(l, socket, int(fd))
			return !errors.Is(takeErr, unix.EAGAIN)
		})
		if err == nil && takeErr != nil {
			time.Sleep(10 * time.Millisecond) // It may be out of descriptors.
		}
	}
}

func (g *guest) takeConnection(l guestmsg.Listener, _ *os.File, listener int) error {
	fd, from, err := unix.Accept4(listener, unix.SOCK_NONBLOCK|unix.SOCK_CLOEXEC)
	if err != nil {
		return err
	}
	mux.SendAtOnce(fd)
	conn := os.NewFile(uintptr(fd), "connection")
	g.ask(guestmsg.Report{Kind: guestmsg.Accepted, Listener: l, Number: uint64(guestmsg.PortOf(from))}, func(channel *mux.Channel, _ []byte) {
		mux.Hangup(conn, channel != nil && channel.Join(conn))
	})
	return nil
}

func (g *guest) takeDatagram(l guestmsg.Listener, socket *os.File, fd int) error {
	var buffer [guestmsg.MaxDatagram]byte
	n, from, err := unix.Recvfrom(fd, buffer[:], 0)
	if err != nil {
		return err
	}
	g.ask(guestmsg.Report{Kind: guestmsg.Datagram, Listener: l, Number: uint64(guestmsg.PortOf(from)), Data: bytes.Clone(buffer[:n])}, func(_ *mux.Channel, answer []byte) {
		if len(answer) > 0 {
			_ = mux.Control(socket, func(fd int) error { return unix.Sendto(fd, answer, 0, from) }) // Any datagram may be lost.
		}
	})
	return nil
}

// ask sends a report that the bridge answers.
func (g *guest) ask(report guestmsg.Report, answered func(*mux.Channel, []byte)) {
	r := &g.relays
	r.mu.Lock()
	defer r.mu.Unlock()
	if len(r.pending) >= maxPending {
		go answered(nil, nil)
		return
	}
	if r.pending == nil {
		r.pending = map[uint64]func(*mux.Channel, []byte){}
	}
	r.last++
	report.ID, r.pending[r.last] = r.last, answered
	g.report(report)
}

func (r *relays) answered(req *guestmsg.Request, channel *mux.Channel) {
	r.mu.Lock()
	defer r.mu.Unlock()
	if finish := r.pending[req.ID]; finish != nil {
		delete(r.pending, req.ID)
		go finish(channel, req.Data)
	} else {
		go channel.Close()
	}
}

// dropPending refuses what was asked of an earlier bridge.
func (r *relays) dropPending() {
	r.mu.Lock()
	defer r.mu.Unlock()
	for _, finish := range r.pending {
		go finish(nil, nil)
	}
	r.pending = nil
}

// dial joins a channel to a port of 127.0.0.1, or else of ::1.
func dial(port uint16, channel *mux.Channel, done func(error)) {
	var first error
	for _, l := range []guestmsg.Listener{{Host: 1, Port: port}, {IPv6: true, Port: port}} {
		family, address := l.Sockaddr()
		conn, err := mux.Connect(family, unix.SOCK_STREAM, address, dialTimeout)
		if err == nil {
			done(nil)
			mux.Hangup(conn, channel.Join(conn))
			return
		}
		first = cmp.Or(first, err)
	}
	done(first)
}
