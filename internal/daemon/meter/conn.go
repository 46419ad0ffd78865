// Package meter counts the bytes that a caller's gRPC calls make the supervisor hold,
// against per_caller.buffers. It runs as root, and reads only the fixed nine-byte
// header of each HTTP/2 frame.
//
// gRPC bounds the bytes of one call only. It takes in a request before any handler asks
// for it, and queues an unread response after the handler has returned, and reports
// neither. So the count follows the frames on the wire, and a call counts until its
// stream ends there.
//
// gRPC does not tell which stream a call has. A Conn therefore lets one new stream
// through at a time, and holds the next one back until the server has admitted or
// answered the first. The call being admitted is then that stream's, however far ahead
// gRPC reads, and on whichever goroutine.
package meter

import (
	"bufio"
	"log/slog"
	"net"
	"sync"

	"github.com/dustin/go-humanize"
	"golang.org/x/net/http2"

	"github.com/cordon/cordon/internal/model/errdefs"
	"github.com/cordon/cordon/internal/sandbox/quota"
)

// callOverhead stands for a call's headers, stacks and copying buffers.
const callOverhead = 32 << 10

// Budget is one caller's allowance, which all its connections share.
type Budget struct {
	UID  uint32
	Held *quota.Counter
	// Limit returns the present limit in bytes, which a reload may change.
	Limit func() int
	Log   *slog.Logger
}

func (b Budget) hasRoom(n int) bool { return b.Held.Add(b.UID, 0)+n <= b.Limit() }

// Conn is the server's side of an HTTP/2 connection.
type Conn struct {
	net.Conn
	budget  Budget
	onClose func()

	// reading guards reader, and unread, which is the rest of the frame being read.
	reading sync.Mutex
	reader  *bufio.Reader
	unread  int
	// inHeaders is set between the frames of one header block.
	inHeaders bool
	writing   sync.Mutex
	written   frameScanner

	mu      sync.Mutex
	streams map[uint32]*Call // nil once closed
	// pending is the stream that the server has yet to admit or answer, or nil.
	pending *Call
	// newest is the highest stream id that the client has used.
	newest uint32
	// goingAway is set once the server has sent GOAWAY, after which it may ignore new streams.
	goingAway bool
	changed   sync.Cond
}

// NewConn meters conn, which it reads through reader. Close also calls onClose.
func NewConn(conn net.Conn, reader *bufio.Reader, budget Budget, onClose func()) *Conn {
	c := &Conn{Conn: conn, budget: budget, onClose: onClose, reader: reader, unread: len(http2.ClientPreface), streams: map[uint32]*Call{}}
	c.changed.L = &c.mu
	return c
}

// Read returns a part of at most one frame.
func (c *Conn) Read(data []byte) (int, error) {
	c.reading.Lock()
	defer c.reading.Unlock()
	if c.unread == 0 {
		header, err := c.reader.Peek(frameHeaderLen)
		if err != nil {
			return 0, err
		}
		frame := parseFrameHeader(header)
		if err := c.checkOrder(frame); err != nil {
			return 0, err
		}
		c.unread = frameHeaderLen + int(frame.Length)
		switch frame.Type {
		case http2.FrameHeaders:
			c.beginStream(frame.StreamID)
		case http2.FrameData:
			c.add(frame.StreamID, int(frame.Length))
		case http2.FrameRSTStream:
			c.endStream(frame.StreamID, false)
		default:
		}
	}
	n, err := c.reader.Read(data[:min(len(data), c.unread)])
	c.unread -= n
	return n, err
}

// checkOrder refuses two breaches of HTTP/2 before they can mislead the count. A frame inside
// a header block would wait for a stream that gRPC cannot admit yet. A frame for a stream that
// has not begun can make gRPC queue a reset, which would later end the count of a live call.
func (c *Conn) checkOrder(frame http2.FrameHeader) error {
	c.mu.Lock()
	unopened := frame.StreamID > c.newest
	c.mu.Unlock()
	if c.inHeaders && frame.Type != http2.FrameContinuation || unopened && (frame.Type == http2.FrameData || frame.Type == http2.FrameWindowUpdate) {
		return http2.ConnectionError(http2.ErrCodeProtocol)
	}
	c.inHeaders = (frame.Type == http2.FrameHeaders || frame.Type == http2.FrameContinuation) && !frame.Flags.Has(http2.FlagHeadersEndHeaders)
	return nil
}

// Write counts before it writes, since the caller's next call may follow at once.
func (c *Conn) Write(data []byte) (int, error) {
	c.writing.Lock()
	defer c.writing.Unlock()
	c.written.scan(data, func(frame http2.FrameHeader) {
		switch {
		case frame.Type == http2.FrameData:
			c.add(frame.StreamID, -int(frame.Length))
		case frame.Type == http2.FrameRSTStream, frame.Type == http2.FrameHeaders && frame.Flags.Has(http2.FlagHeadersEndStream):
			c.endStream(frame.StreamID, true)
		case frame.Type == http2.FrameGoAway:
			c.goAway()
		}
	})
	n, err := c.Conn.Write(data)
	if err != nil {
		// gRPC writes nothing more, so no pending stream would ever be answered, and it
		// relies on Read to find that the client has gone.
		c.goAway()
	}
	return n, err
}

// Close gives back all that the connection's calls hold.
func (c *Conn) Close() error {
	c.mu.Lock()
	for id := range c.streams {
		c.release(id)
	}
	c.streams = nil
	c.mu.Unlock()
	c.goAway()
	c.onClose()
	return c.Conn.Close()
}

// goAway refuses further calls, and so stops holding new streams back.
func (c *Conn) goAway() {
	c.mu.Lock()
	defer c.mu.Unlock()
	c.goingAway, c.pending = true, nil
	c.changed.Broadcast()
}

// beginStream waits until no stream is pending, and makes id the pending one if it is new.
func (c *Conn) beginStream(id uint32) {
	c.mu.Lock()
	defer c.mu.Unlock()
	if id <= c.newest {
		return
	}
	c.newest = id
	for c.pending != nil {
		c.changed.Wait()
	}
	if !c.goingAway {
		c.pending = &Call{conn: c, stream: id}
		c.streams[id] = c.pending
	}
}

// endStream gives back what a stream holds. A pending stream that the client resets
// stays pending, since the server has its headers and may still admit it.
func (c *Conn) endStream(id uint32, byServer bool) {
	c.mu.Lock()
	defer c.mu.Unlock()
	c.release(id)
	if byServer && c.pending != nil && c.pending.stream == id {
		c.pending = nil
		c.changed.Broadcast()
	}
}

// release stops counting a stream. The caller holds mu.
func (c *Conn) release(id uint32) {
	if call := c.streams[id]; call != nil {
		c.budget.Held.Add(c.budget.UID, -call.held)
		delete(c.streams, id)
	}
}

// Admit returns the Call of the pending stream, if the caller has room for one. The server
// calls it from its tap.ServerInHandle. A call that is refused there before Admit stays
// pending until the refusal has been written.
func (c *Conn) Admit() (*Call, error) {
	if !c.budget.hasRoom(callOverhead) {
		return nil, errdefs.New(errdefs.QuotaExceeded, "",
			"uid %d is at its limit of %s of requests and unread responses; read or cancel some calls, or ask the operator to raise per_caller.buffers",
			c.budget.UID, humanize.IBytes(uint64(c.budget.Limit()))) //nolint:gosec // It is positive.
	}
	c.mu.Lock()
	call := c.pending
	c.pending = nil
	c.changed.Broadcast()
	c.mu.Unlock()
	if call == nil {
		return nil, errdefs.New(errdefs.ShuttingDown, "", "the supervisor is shutting down")
	}
	call.Add(callOverhead)
	return call, nil
}

// add counts n more bytes for a stream, or fewer. Calls that were admitted may
// go on growing, so the connection that takes its caller past twice the limit is closed.
func (c *Conn) add(stream uint32, n int) {
	total := 0
	c.mu.Lock()
	if call := c.streams[stream]; call != nil {
		n = max(n, -call.held)
		call.held += n
		total = c.budget.Held.Add(c.budget.UID, n)
	}
	c.mu.Unlock()
	if n > 0 && total/2 > c.budget.Limit() {
		c.budget.Log.Warn("closed a connection whose caller holds twice per_caller.buffers", "uid", c.budget.UID)
		_ = c.Close()
	}
}

// Call counts the bytes of one call. Its request's frames are added as they arrive, and
// its response's frames are taken off as they leave.
type Call struct {
	conn   *Conn
	stream uint32
	held   int // guarded by conn.mu
}

// Add counts n more bytes, or fewer if n is negative.
func (c *Call) Add(n int) { c.conn.add(c.stream, n) }

// TryAdd counts n more bytes if the caller has room for them.
func (c *Call) TryAdd(n int) bool {
	ok := c.conn.budget.hasRoom(n)
	if ok {
		c.Add(n)
	}
	return ok
}
