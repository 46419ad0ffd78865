package gatewayproc

import (
	"context"
	"errors"
	"fmt"
	"os"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"golang.org/x/sys/unix"

	"github.com/cordon/cordon/internal/model/gatewaymsg"
	"github.com/cordon/cordon/internal/process/ipc"
	"github.com/cordon/cordon/internal/process/keeper"
)

const (
	// RequestInterval is the pace at which a gateway's messages and reports are read,
	// after a burst. A flood in one sandbox therefore slows that sandbox, and nothing
	// else.
	RequestInterval = 500 * time.Microsecond
	// RequestBurst is the size of that burst.
	RequestBurst = 4000

	// maxQueued bounds the queue of orders. It exceeds the most that can be due at once: a
	// listener for each loopback port and family, and a reply to each call and ask.
	maxQueued = 2048
	// maxQueuedFiles bounds the descriptors that unread replies hold, and the raw sockets.
	maxQueuedFiles = 2*gatewaymsg.MaxCalls + 4
	// flushTimeout bounds what a stuck gateway adds to one FetchReports.
	flushTimeout = 100 * time.Millisecond
)

// A Handler carries out a well-formed request. An error ends the gateway.
type Handler func(*Session, gatewaymsg.Request) error

// A Session is this supervisor's connection to a gateway. Orders are queued, so
// sending one never waits. It is safe for concurrent use.
type Session struct {
	// OnKill ends the process at the other end. Kill calls it once.
	OnKill func()

	conn     *ipc.Conn
	bucket   *keeper.Bucket
	ctx      context.Context // its cause is why the gateway was killed
	cancel   context.CancelCauseFunc
	killOnce sync.Once
	workers  sync.WaitGroup

	// batching is set when the gateway has sent a batch of reports since the last
	// FetchReports, and so may be gathering another.
	batching atomic.Bool
	// unpaced turns off the rate limit during AwaitAck, so that an acknowledgement is not late
	// merely because it is queued behind a flood.
	unpaced atomic.Bool
	opening atomic.Int32 // calls of ReplyLater in progress

	mu          sync.Mutex
	queue       []envelope
	queuedFiles int
	wake        chan struct{}
	acks        map[uint64]chan struct{}
	lastAck     uint64
}

// An envelope is a queued order.
type envelope struct {
	order       gatewaymsg.Order
	files       []*os.File
	owned       []*os.File // follow files, and are closed once sent
	afterKeeper bool       // the order is sent only once the keeper has all earlier writes
}

func (e envelope) release() { ipc.CloseAll(e.owned) }

// Limits returns the bounds on a gateway's messages.
func Limits() ipc.Limits { return ipc.Limits{Bytes: gatewaymsg.MaxRequestBytes} }

// NewSession takes conn over. b is where the network's state is saved.
func NewSession(ctx context.Context, conn *ipc.Conn, b *keeper.Bucket) *Session {
	s := &Session{OnKill: func() {}, conn: conn, bucket: b, wake: make(chan struct{}, 1), acks: map[uint64]chan struct{}{}}
	s.ctx, s.cancel = context.WithCancelCause(ctx)
	return s
}

// Kill ends the gateway. The first cause is the one that is reported.
func (s *Session) Kill(cause error) {
	s.cancel(cause)
	s.killOnce.Do(func() {
		s.OnKill()
		_ = s.conn.Close() // nothing is buffered
	})
}

// Send queues an order. The files stay the caller's, and must stay open.
func (s *Session) Send(order gatewaymsg.Order, files ...*os.File) {
	s.enqueue(envelope{order: order, files: files})
}

// SendOwned is Send for files that the session takes over.
func (s *Session) SendOwned(order gatewaymsg.Order, files ...*os.File) {
	s.enqueue(envelope{order: order, owned: files})
}

// SendAfterKeeper queues an order that is sent only once the keeper has all earlier
// writes. Use it for an order that depends on state which the next supervisor must find.
func (s *Session) SendAfterKeeper(order gatewaymsg.Order, files ...*os.File) {
	s.enqueue(envelope{order: order, files: files, afterKeeper: true})
}

// SendListener is SendAfterKeeper for a listener, which stays the caller's. The session takes its raw sockets over.
func (s *Session) SendListener(l gatewaymsg.Listener, socket *os.File, raw ...*os.File) {
	s.enqueue(envelope{order: gatewaymsg.Order{Listen: &l}, files: []*os.File{socket}, owned: raw, afterKeeper: true})
}

// Reply queues a reply, and takes its files over.
func (s *Session) Reply(r gatewaymsg.Reply, files ...*os.File) {
	s.SendOwned(gatewaymsg.Order{Reply: &r}, files...)
}

// ReplyLater calls answer in the background, and sends its reply and files. It fails if the
// gateway has too many such calls waiting.
func (s *Session) ReplyLater(answer func(context.Context) (gatewaymsg.Reply, []*os.File)) error {
	if s.opening.Add(1) > gatewaymsg.MaxCalls {
		return errors.New("too many calls at once")
	}
	s.workers.Go(func() {
		reply, files := answer(s.ctx)
		s.opening.Add(-1)
		s.Reply(reply, files...)
	})
	return nil
}

// SendForAck queues an order, and returns a channel that closes when the gateway
// says that it has taken effect.
func (s *Session) SendForAck(order gatewaymsg.Order) <-chan struct{} {
	acked := make(chan struct{})
	s.mu.Lock()
	s.lastAck++
	order.Ack = s.lastAck
	s.acks[order.Ack] = acked
	s.mu.Unlock()
	s.Send(order)
	return acked
}

func (s *Session) acknowledge(id uint64) error {
	s.mu.Lock()
	defer s.mu.Unlock()
	acked, ok := s.acks[id]
	if !ok {
		return errors.New("an acknowledgement that was not due")
	}
	close(acked)
	delete(s.acks, id)
	return nil
}

// FetchReports has the gateway send the reports that are waiting for their batch, and
// waits briefly for them to be handled.
func (s *Session) FetchReports(ctx context.Context) {
	if !s.batching.Swap(false) {
		return
	}
	select {
	case <-s.SendForAck(gatewaymsg.Order{}):
	case <-s.ctx.Done():
	case <-ctx.Done():
	case <-time.After(flushTimeout):
	}
}

func (s *Session) enqueue(e envelope) {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.queue = append(s.queue, e)
	s.queuedFiles += len(e.owned)
	if len(s.queue) > maxQueued || s.queuedFiles > maxQueuedFiles {
		s.Kill(errors.New("it did not read its messages"))
	}
	select {
	case s.wake <- struct{}{}:
	default:
	}
}

func (s *Session) take() []envelope {
	s.mu.Lock()
	defer s.mu.Unlock()
	queue := s.queue
	s.queue = nil
	return queue
}

// writeOrders is the only writer to the gateway, and so the only goroutine that a
// stopped gateway can block.
func (s *Session) writeOrders() {
	for {
		select {
		case <-s.wake:
			s.Flush()
		case <-s.ctx.Done():
			return
		}
	}
}

// Flush writes the queued orders. Gateway.Run calls it automatically.
func (s *Session) Flush() {
	for _, e := range s.take() {
		if e.afterKeeper {
			s.bucket.Sync()
		}
		if len(e.owned) > 0 {
			// Subtract before sending the reply, since the gateway may ask again at once.
			s.mu.Lock()
			s.queuedFiles -= len(e.owned)
			s.mu.Unlock()
		}
		err := s.conn.Send(e.order, slices.Concat(e.files, e.owned)...)
		e.release()
		// Ignore EPIPE: the gateway has exited, and the reader will learn why.
		if err != nil && !errors.Is(err, unix.EPIPE) {
			s.Kill(err)
		}
	}
}

// readRequests handles requests at a bounded pace, until one fails.
func (s *Session) readRequests(handle Handler) error {
	var due time.Time // when the requests so far would have been read at the steady pace
	for {
		r, err := s.ServeOne(handle)
		if err != nil {
			return err
		}
		if s.unpaced.Load() {
			continue
		}
		if now := time.Now(); due.Before(now) {
			due = now
		}
		due = due.Add(time.Duration(max(1, len(r.Reports))) * RequestInterval)
		if ahead := time.Until(due) - RequestBurst*RequestInterval; ahead > 0 {
			select {
			case <-time.After(ahead):
			case <-s.ctx.Done():
				return s.ctx.Err()
			}
		}
	}
}

// ServeOne reads, checks and handles one request. Gateway.Run calls it automatically.
func (s *Session) ServeOne(handle Handler) (r gatewaymsg.Request, err error) {
	if _, err := s.conn.Recv(&r); err != nil {
		return r, err
	}
	switch err = checkRequest(r); {
	case err != nil:
	case r.Op == gatewaymsg.OpAck:
		err = s.acknowledge(r.ID)
	default:
		if r.Batched {
			s.batching.Store(true)
		}
		err = handle(s, r)
	}
	if err != nil {
		return r, fmt.Errorf("%w: in %.32q: %w", ipc.ErrProtocol, r.Op, err)
	}
	return r, nil
}
