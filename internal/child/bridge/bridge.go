// Package bridge is the host's end of the stream to a gVisor sandbox's guest. It moves bytes between that
// stream and the supervisor's pipes and sockets, and relays the guest's loopback to the gateway. As
// a native sandbox's init does, it outlives the supervisor, keeps commands' statuses and enforces their deadlines.
//
// It starts as root in the sandbox's network namespace, and becomes the workload's user in an
// empty root, under a seccomp filter, before it reads anything of the guest's.
package bridge

import (
	"errors"
	"fmt"
	"io"
	"os"
	"sync"

	"github.com/cordon/cordon/internal/child/mux"
	"github.com/cordon/cordon/internal/model/guestmsg"
	"github.com/cordon/cordon/internal/model/initmsg"
	"github.com/cordon/cordon/internal/process/harden"
	"github.com/cordon/cordon/internal/process/ipc"
	"github.com/cordon/cordon/internal/process/reexec"
)

func init() { reexec.Main(guestmsg.BridgeRole, run) }

type bridge struct {
	session *mux.Session
	guest   *mux.Messages

	mu       sync.Mutex
	commands map[uint64]*command
	// calls has, for each call that the guest has yet to answer, what to do with the answer.
	calls    map[uint64]func(guestmsg.Report)
	lastCall uint64
	// relays counts the connections and datagrams that are being relayed.
	relays int
	// origins has, for each of the bridge's sockets to the gateway, the guest's socket that it stands for.
	origins map[initmsg.Socket]initmsg.Socket
}

func run(supervisor *ipc.Conn) error {
	var setup guestmsg.BridgeSetup
	files, err := supervisor.Recv(&setup)
	if err != nil {
		return err
	}
	if err := harden.Confine(harden.Confinement{User: setup.User, Root: harden.EmptyRoot{}.Enter, Filter: setup.Filter}); err != nil {
		return err
	}
	return Serve(supervisor, files.Get(setup.Stream))
}

// Serve works for one supervisor after another, until the guest is gone or no supervisor can come.
func Serve(supervisor *ipc.Conn, stream *os.File) error {
	session, err := mux.Dial(stream)
	if err != nil {
		return nil //nolint:nilerr // The sandbox has died, and whoever started it knows why.
	}
	b := &bridge{
		session: session, guest: session.Messages(), commands: map[uint64]*command{},
		calls: map[uint64]func(guestmsg.Report){}, origins: map[initmsg.Socket]initmsg.Socket{},
	}
	ended := make(chan error, 3)
	go func() { ended <- session.Run() }()
	go func() { ended <- b.serveGuest() }()
	go func() { ended <- b.serveSupervisor(supervisor) }()
	err = <-ended
	if _, isSocket := errors.AsType[*os.PathError](err); isSocket || errors.Is(err, io.EOF) || errors.Is(err, mux.ErrClosed) {
		return nil
	}
	return err
}

func (b *bridge) serveSupervisor(supervisor *ipc.Conn) error {
	for {
		var req guestmsg.Request
		files, err := supervisor.Recv(&req)
		if err != nil {
			return err
		}
		var reply *ipc.Conn
		if file := files.Get(req.Reply); file != nil {
			if reply, err = ipc.FromFile(file, ipc.Limits{}); err != nil {
				return err
			}
		}
		var streams [3]stream
		for i, fd := range req.Streams {
			if file := files.Get(fd); file != nil {
				streams[i] = stream{file, b.session.Open()}
				req.Channels[i] = streams[i].channel.ID
			}
		}
		b.handle(req, reply, streams)
	}
}

// stream is one of the supervisor's descriptors, and the channel that stands for it. Both are nil if there is none.
type stream struct {
	file    *os.File
	channel *mux.Channel
}

func (s stream) close() {
	_ = s.file.Close() // Nothing is buffered.
	s.channel.Close()
}

func (b *bridge) handle(req guestmsg.Request, reply *ipc.Conn, streams [3]stream) {
	b.mu.Lock()
	defer b.mu.Unlock()
	switch req.Op {
	case guestmsg.Start, guestmsg.Resume:
		b.start(req, reply, streams)
	case guestmsg.Recall:
		b.recall(req.ID, reply)
		return
	case guestmsg.Kill:
		b.killed(req.ID)
	case guestmsg.Forget:
		b.forget(req.ID)
	case guestmsg.Retain:
		b.retain(req.IDs)
	case guestmsg.Signal:
	default:
		if origin, ok := b.origins[req.Refusal.Socket]; ok {
			req.Refusal.Socket = origin
		}
		b.lastCall++
		req.Call = b.lastCall
		b.calls[req.Call] = func(done guestmsg.Report) { finishCall(done, reply, streams) }
	}
	b.guest.Send(req)
}

// finishCall passes the guest's answer on, and then serves the call's sockets.
func finishCall(done guestmsg.Report, reply *ipc.Conn, streams [3]stream) {
	defer reply.Close()
	_ = reply.Send(guestmsg.Report{Kind: guestmsg.Done, Text: done.Text, Numbers: done.Numbers, Files: done.Files}) // The supervisor need not be listening.
	var joined sync.WaitGroup
	for _, s := range streams {
		joined.Go(func() {
			defer s.close()
			if done.Text == "" && s.file != nil && !s.channel.Join(s.file) {
				_ = reply.Send(guestmsg.Report{Kind: guestmsg.Broken}) // Likewise.
			}
		})
	}
	joined.Wait()
}

// maxBacklog bounds what a guest that asks for relays, and reads no answer, can make the bridge hold. It is
// well above the largest request.
const maxBacklog = 4 * ipc.MaxBytes

func (b *bridge) serveGuest() error {
	for {
		var r guestmsg.Report
		if err := b.guest.Receive(&r, guestmsg.MaxReportBytes); err != nil {
			return fmt.Errorf("the guest: %w", err)
		}
		if b.guest.Backlog() > maxBacklog {
			return errors.New("the guest does not read its requests")
		}
		r.Text = initmsg.Shorten(r.Text)
		b.admit(r)
	}
}

// admit acts on a report. One that answers nothing is dropped.
func (b *bridge) admit(r guestmsg.Report) {
	b.mu.Lock()
	defer b.mu.Unlock()
	switch r.Kind {
	case guestmsg.Done:
		if finish := b.calls[r.ID]; finish != nil {
			delete(b.calls, r.ID)
			go finish(r)
		}
	case guestmsg.Accepted, guestmsg.Datagram:
		b.relay(r)
	default:
		if c := b.commands[r.ID]; c != nil {
			b.progress(c, r)
		}
	}
}
