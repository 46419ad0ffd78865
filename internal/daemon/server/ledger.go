package server

import (
	"bufio"
	"net"
	"sync"

	"github.com/dustin/go-humanize"
	"golang.org/x/net/http2"

	"github.com/cordon/cordon/internal/model/errdefs"
)

const (
	// callOverhead stands for a call's headers, stacks and copying buffers.
	callOverhead = 32 << 10
	// messagePrefix is what gRPC puts before each message.
	messagePrefix = 5
	readBuffer    = 32 << 10
)

// ledger is a connection that counts the bytes which its calls make the
// supervisor hold, against per_caller.buffers.
//
// gRPC bounds them for one call only. It takes in a request before any handler
// asks for it, and queues an unread response after the handler has returned,
// telling of neither. So the count follows the frames on the wire.
type ledger struct {
	net.Conn
	server *Server
	uid    uint32
	closed func()

	// These belong to gRPC's reading goroutine, which also admits calls. gRPC
	// has no read buffer of its own, so newest is the call being admitted.
	reader *bufio.Reader
	in     frameScanner
	newest uint32
	// out belongs to whoever writes, which gRPC does from one goroutine at a time.
	out frameScanner

	mu    sync.Mutex
	calls map[uint32]*account // nil once closed
}

// account is one call's part of a ledger, until its stream ends on the wire.
type account struct {
	ledger *ledger
	stream uint32
	held   int // guarded by ledger.mu
}

func (s *Server) newLedger(conn net.Conn, uid uint32, closed func()) *ledger {
	return &ledger{
		Conn: conn, server: s, uid: uid, closed: closed,
		reader: bufio.NewReaderSize(conn, readBuffer), in: frameScanner{skip: len(http2.ClientPreface)},
		calls: map[uint32]*account{},
	}
}

func (l *ledger) Read(data []byte) (int, error) {
	n, err := l.reader.Read(data)
	l.in.scan(data[:n], func(frame http2.FrameHeader) {
		switch frame.Type {
		case http2.FrameHeaders:
			l.newest = frame.StreamID
		case http2.FrameData:
			l.add(frame.StreamID, int(frame.Length))
		case http2.FrameRSTStream:
			l.settle(frame.StreamID)
		default:
		}
	})
	return n, err
}

// Write counts first, since the caller's next call may follow at once.
func (l *ledger) Write(data []byte) (int, error) {
	l.out.scan(data, func(frame http2.FrameHeader) {
		switch {
		case frame.Type == http2.FrameData:
			l.add(frame.StreamID, -int(frame.Length))
		case frame.Type == http2.FrameRSTStream, frame.Type == http2.FrameHeaders && frame.Flags.Has(http2.FlagHeadersEndStream):
			l.settle(frame.StreamID)
		}
	})
	return l.Conn.Write(data)
}

func (l *ledger) Close() error {
	l.mu.Lock()
	for _, call := range l.calls {
		l.server.buffers.Add(l.uid, -call.held)
	}
	l.calls = nil
	l.mu.Unlock()
	l.closed()
	return l.Conn.Close()
}

func (l *ledger) limit() int {
	return int(l.server.manager.Config().PerCaller.Buffers) //nolint:gosec // The config bounds it.
}

func (l *ledger) hasRoom(n int) bool { return l.server.buffers.Add(l.uid, 0)+n <= l.limit() }

// open starts the account of the call that is being admitted.
func (l *ledger) open() (*account, error) {
	if !l.hasRoom(callOverhead) {
		return nil, errdefs.New(errdefs.QuotaExceeded, "",
			"uid %d is at its limit of %s of requests and unread responses; read or cancel some calls, or ask the operator to raise per_caller.buffers",
			l.uid, humanize.IBytes(uint64(l.limit()))) //nolint:gosec // It is positive.
	}
	call := &account{ledger: l, stream: l.newest}
	l.mu.Lock()
	if l.calls != nil {
		l.calls[call.stream] = call
	}
	l.mu.Unlock()
	call.add(callOverhead)
	return call, nil
}

// add counts n more bytes for a stream, or fewer. Calls that were admitted may
// go on growing, so the connection that takes its caller past twice the limit is cut.
func (l *ledger) add(stream uint32, n int) {
	total := 0
	l.mu.Lock()
	if call := l.calls[stream]; call != nil {
		n = max(n, -call.held)
		call.held += n
		total = l.server.buffers.Add(l.uid, n)
	}
	l.mu.Unlock()
	if n > 0 && total/2 > l.limit() {
		l.server.log.Warn("closed a connection whose caller holds twice per_caller.buffers", "uid", l.uid)
		_ = l.Close()
	}
}

func (l *ledger) settle(stream uint32) {
	l.mu.Lock()
	defer l.mu.Unlock()
	if call := l.calls[stream]; call != nil {
		l.server.buffers.Add(l.uid, -call.held)
		delete(l.calls, stream)
	}
}

func (a *account) add(n int) { a.ledger.add(a.stream, n) }

// hold counts n more bytes if the caller has room for them.
func (a *account) hold(n int) bool {
	ok := a.ledger.hasRoom(n)
	if ok {
		a.add(n)
	}
	return ok
}
