package gateway

import (
	"errors"
	"io"
	"sync/atomic"
	"time"

	"github.com/jpillora/backoff"

	"github.com/cordon/cordon/internal/child/gateway/quota"
	"github.com/cordon/cordon/internal/child/gateway/sock"
	"github.com/cordon/cordon/internal/child/gateway/wire"
	"github.com/cordon/cordon/internal/model/gatewaymsg"
)

// drainTimeout bounds how long a reset waits for the bytes before it to be delivered.
const drainTimeout = 2 * time.Second

// A stream is the relay of one TCP connection.
type stream struct {
	*flow
	client, server *sock.Socket
	watcher        *wire.Watcher
	account        quota.Account

	ended  atomic.Int32 // how many directions have ended
	broken atomic.Bool  // a direction ended with sock.ErrWrite
}

// relay copies both ways until the connection is over. Each peer sees what the
// other did: a half-close as a half-close, and a reset as a reset.
func relay(f *flow, client, server *sock.Socket, watcher *wire.Watcher, account quota.Account) {
	s := &stream{flow: f, client: client, server: server, watcher: watcher, account: account}
	done := make(chan struct{})
	f.g.workers.run(func() {
		defer close(done)
		err := s.g.pump.Run(server, watcher.ServerUnseen, s.download)
		watcher.ServerEnded()
		s.finish(client, err)
	})
	err := s.g.pump.Run(client, watcher.ClientUnseen, s.upload)
	if errors.Is(err, io.EOF) {
		if refused := watcher.ClientEnded(); s.isFatal(refused) {
			s.report(refused)
			err = refused
		}
	}
	if s.finish(server, err) && errors.Is(err, io.EOF) {
		client.AwaitFailure()
		f.cut()
	}
	<-done
}

// finish passes the end of one direction on to its receiver, and reports whether
// the other direction goes on.
func (s *stream) finish(to *sock.Socket, err error) bool {
	switch {
	case errors.Is(err, io.EOF):
		to.CloseWrite()
	case errors.Is(err, sock.ErrWrite):
		// The receiver is gone, but what it sent earlier often says why. Let the other direction
		// relay that, for up to drainTimeout.
		s.broken.Store(true)
		deadline := time.Now().Add(drainTimeout)
		_, _ = s.client.SetDeadline(deadline), s.server.SetDeadline(deadline) // they fail only once closed
	default:
		s.reset()
		return false
	}
	switch {
	case s.ended.Add(1) < 2:
		return true
	case s.broken.Load():
		s.reset()
	default:
		s.server.ResetOnClose(false)
		s.closeGracefully(s.client)
	}
	return false
}

// closeGracefully ends a flow without a reset, so that the client gets all that was
// sent to it.
func (f *flow) closeGracefully(client *sock.Socket) {
	// Wait until the client has acknowledged everything. The firewall stops allowing an
	// answered connection once it is released, so the kernel could not deliver the rest later.
	pause := backoff.Backoff{Min: 100 * time.Microsecond, Max: time.Second}
	for f.answered && !client.Finished() {
		time.Sleep(pause.Duration())
	}
	client.ResetOnClose(false)
	f.closeLater()
}

// reset resets the connection. It first waits up to drainTimeout for unsent bytes, which a
// reset would discard.
func (s *stream) reset() {
	deadline := time.Now().Add(drainTimeout)
	pause := backoff.Backoff{Min: 100 * time.Microsecond, Max: drainTimeout}
	for (s.client.HasUnsent() || s.server.HasUnsent()) && time.Now().Before(deadline) {
		time.Sleep(min(pause.Duration(), time.Until(deadline)))
	}
	s.cut()
}

func (s *stream) download(c sock.Chunk) error {
	if c.Spliced() {
		s.watcher.SkipServer(c.Size)
	} else {
		s.watcher.Server(c.Data)
	}
	s.account.Receive(c.Size)
	return c.Send(s.client)
}

func (s *stream) upload(c sock.Chunk) error {
	if c.Spliced() {
		s.watcher.SkipClient(c.Size)
		return s.send(c)
	}
	for rest := c.Data; len(rest) > 0; {
		n, wait, refused := s.watcher.Client(rest)
		if refused != nil && !s.isFatal(refused) {
			s.watcher.Ignore()
			continue
		}
		if refused != nil {
			// Report before sending, or the server's response to the earlier bytes could overtake the
			// event.
			s.report(refused)
		}
		if err := s.send(sock.Chunk{Data: rest, Size: n}); err != nil || refused != nil {
			return errors.Join(refused, err)
		}
		if rest = rest[n:]; wait != nil {
			select {
			case <-wait:
			case <-s.ctx.Done():
				return s.ctx.Err()
			}
		}
	}
	return nil
}

// send writes as much of a chunk to the server as the quotas leave.
func (s *stream) send(c sock.Chunk) error {
	var exceeded gatewaymsg.Kind
	if c.Size, exceeded = s.account.Send(c.Size, false); exceeded == "" {
		return c.Send(s.server)
	}
	refused := &flowError{Kind: exceeded, Target: s.target}
	s.report(refused)
	_ = c.Send(s.server) // the connection ends either way
	return refused
}
