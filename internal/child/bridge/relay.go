package bridge

import (
	"os"
	"time"

	"golang.org/x/sys/unix"

	"github.com/cordon/cordon/internal/child/mux"
	"github.com/cordon/cordon/internal/model/guestmsg"
	"github.com/cordon/cordon/internal/model/initmsg"
)

const (
	// maxRelays bounds the connections and unanswered datagrams together.
	maxRelays = 1024
	// The gateway may hold a connection or a query while its owner is asked about it.
	connectTimeout = 2 * time.Minute
	answerTimeout  = 30 * time.Second
)

// relay serves an Accepted or a Datagram. It can reach only the sandbox's loopback, as a native workload can. The caller holds mu.
func (b *bridge) relay(r guestmsg.Report) {
	answer, serve := guestmsg.Request{Op: guestmsg.Relay, ID: r.ID}, b.relayConnection
	if r.Listener.UDP = r.Kind == guestmsg.Datagram; r.Listener.UDP {
		answer.Op, serve = guestmsg.Answer, b.relayDatagram
	}
	if b.relays >= maxRelays || len(r.Data) > guestmsg.MaxDatagram {
		b.guest.Send(answer)
		return
	}
	b.relays++
	go func() {
		socket, forget := b.connect(r)
		if socket == nil {
			b.guest.Send(answer)
		} else {
			serve(socket, r.Data, answer)
		}
		b.mu.Lock()
		defer b.mu.Unlock()
		b.relays--
		forget()
	}()
}

// connect returns a socket to the gateway, or nil, and notes whom it stands for until forget, which needs the lock.
func (b *bridge) connect(r guestmsg.Report) (_ *os.File, forget func()) {
	kind := unix.SOCK_STREAM
	if r.Listener.UDP {
		kind = unix.SOCK_DGRAM
	}
	family, address := r.Listener.Sockaddr()
	socket, err := mux.Connect(family, kind, address, connectTimeout)
	if err != nil {
		return nil, func() {}
	}
	ours := initmsg.Socket{UDP: r.Listener.UDP, RemotePort: r.Listener.Port}
	theirs := ours
	theirs.LocalPort = uint16(r.Number & 0xffff)
	_ = mux.Control(socket, func(fd int) error {
		local, err := unix.Getsockname(fd)
		ours.LocalPort = guestmsg.PortOf(local)
		return err
	})
	b.mu.Lock()
	defer b.mu.Unlock()
	b.origins[ours] = theirs
	return socket, func() { delete(b.origins, ours) }
}

func (b *bridge) relayConnection(socket *os.File, _ []byte, answer guestmsg.Request) {
	channel := b.session.Open()
	answer.Channels[0] = channel.ID
	b.guest.Send(answer)
	mux.Hangup(socket, channel.Join(socket))
}

func (b *bridge) relayDatagram(socket *os.File, query []byte, answer guestmsg.Request) {
	defer socket.Close()
	_ = socket.SetDeadline(time.Now().Add(answerTimeout))
	if _, err := socket.Write(query); err == nil {
		// After a failure there is no answer, as with any datagram that is lost.
		_ = mux.ReadOnce(socket, func(p []byte) error {
			answer.Data = append(answer.Data, p...)
			return nil
		})
	}
	b.guest.Send(answer)
}
