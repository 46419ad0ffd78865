package gateway

import (
	"errors"
	"io"
	"sync/atomic"
	"time"

	"golang.org/x/sys/unix"

	"github.com/cordon/cordon/internal/child/gateway/wire"
)

// lastWords bounds how long a reset waits for the bytes that came before it.
const lastWords = 2 * time.Second

// errWrite marks the failure of a direction's receiver, not of its sender.
var errWrite = errors.New("the receiver is gone")

// A stream is the relay of one TCP connection.
type stream struct {
	*flow
	client, server *socket
	watcher        *wire.Watcher
	account        account

	ended  atomic.Int32 // directions
	broken atomic.Bool  // one of them ended with errWrite
}

// relay copies both ways until the connection is over. Each peer sees what the
// other did: a half-close as a half-close, and a reset as a reset.
func relay(f *flow, client, server *socket, watcher *wire.Watcher, account account) {
	s := &stream{flow: f, client: client, server: server, watcher: watcher, account: account}
	done := make(chan struct{})
	f.g.workers.run(func() {
		defer close(done)
		err := s.pump(server, watcher.ServerUnseen, s.download)
		watcher.ServerEnded()
		s.finish(client, err)
	})
	err := s.pump(client, watcher.ClientUnseen, s.upload)
	if errors.Is(err, io.EOF) {
		if refused := watcher.ClientEnded(); s.binds(refused) {
			s.report(refused)
			err = refused
		}
	}
	if s.finish(server, err) && errors.Is(err, io.EOF) {
		client.awaitFailure()
		f.cut()
	}
	<-done
}

// finish passes the end of one direction on to its receiver, and reports whether
// the other direction goes on.
func (s *stream) finish(to *socket, err error) bool {
	switch {
	case errors.Is(err, io.EOF):
		to.closeWrite()
	case errors.Is(err, errWrite):
		// What the receiver said before it went, often the reason, is still to be
		// relayed, if the sender will take it.
		s.broken.Store(true)
		deadline := time.Now().Add(lastWords)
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
		s.server.resetOnClose(false)
		s.letFinish(s.client)
	}
	return false
}

// letFinish ends a flow without a reset, so that the client gets all that was sent to it.
func (f *flow) letFinish(client *socket) {
	// The firewall closes behind an answered connection, so what is still
	// queued for the client cannot be left for the kernel to deliver.
	for pause := 100 * time.Microsecond; f.answered && !client.finished(); pause = min(2*pause, time.Second) {
		time.Sleep(pause)
	}
	client.resetOnClose(false)
	f.retire()
}

// reset ends the connection, once what is queued has left: a reset discards it.
func (s *stream) reset() {
	deadline := time.Now().Add(lastWords)
	for pause := 100 * time.Microsecond; (s.client.unsent() || s.server.unsent()) && time.Now().Before(deadline); pause *= 2 {
		time.Sleep(min(pause, time.Until(deadline)))
	}
	s.cut()
}

// A chunk is what one read returned: bytes in a buffer, or unseen in a pipe.
type chunk struct {
	data []byte
	pipe *pipe
	size int
}

// pump hands what from sends to deliver, and returns io.EOF after a clean end.
// It takes a buffer or a pipe only while there are bytes for it.
func (s *stream) pump(from *socket, unseen func() int64, deliver func(chunk) error) error {
	buffers, pipes := &s.g.buffers, &s.g.pipes
	for bulk := false; ; {
		var c chunk
		var buffer *buffer
		size, err := from.read(func(fd int) (n int, err error) {
			if limit := unseen(); bulk && limit >= bufferSize {
				// Anything but bytes or a failure is left to read, which unlike
				// splice gets past urgent data.
				if c.pipe, n, err = pipes.fill(fd, limit); n > 0 || err != nil && !errors.Is(err, unix.EAGAIN) {
					return n, err
				}
			}
			buffer = buffers.get()
			if n, err = sysRead(fd, buffer[:]); n <= 0 {
				buffers.put(buffer)
			}
			return n, err
		})
		switch {
		case err != nil:
			return err
		case size == 0 && from.endedCleanly():
			return io.EOF
		case size == 0:
			return unix.ECONNRESET
		}
		c.size, bulk = size, size >= bufferSize
		if c.pipe != nil {
			err = deliver(c)
			pipes.put(c.pipe, err == nil)
		} else {
			c.data = buffer[:size]
			err = deliver(c)
			buffers.put(buffer)
		}
		if err != nil {
			return err
		}
	}
}

func (s *stream) download(c chunk) error {
	if c.pipe != nil {
		s.watcher.SkipServer(c.size)
	} else {
		s.watcher.Server(c.data)
	}
	s.account.receive(c.size)
	return c.writeTo(s.client)
}

func (s *stream) upload(c chunk) error {
	if c.pipe != nil {
		s.watcher.SkipClient(c.size)
		return s.send(c)
	}
	for rest := c.data; len(rest) > 0; {
		n, wait, refused := s.watcher.Client(rest)
		if refused != nil && !s.binds(refused) {
			s.watcher.Ignore()
			continue
		}
		if refused != nil {
			// First, or the server's answer to what precedes it could overtake the event.
			s.report(refused)
		}
		if err := s.send(chunk{data: rest, size: n}); err != nil || refused != nil {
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
func (s *stream) send(c chunk) error {
	var exceeded Kind
	if c.size, exceeded = s.account.send(c.size, false); exceeded == "" {
		return c.writeTo(s.server)
	}
	refused := &incident{Kind: exceeded, Target: s.target}
	s.report(refused)
	_ = c.writeTo(s.server) // the connection ends either way
	return refused
}

func (c chunk) writeTo(to *socket) error {
	err := to.write(c.size, func(fd, done int) (int, error) {
		if c.pipe != nil {
			return c.pipe.drain(fd, c.size-done)
		}
		return sysWrite(fd, c.data[done:c.size])
	})
	if err != nil {
		return errWrite
	}
	return nil
}
