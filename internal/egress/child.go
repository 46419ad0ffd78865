package egress

import (
	"context"
	"errors"
	"fmt"
	"io"
	"os"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"golang.org/x/sys/unix"

	"github.com/cordon/cordon/internal/child/gateway"
	"github.com/cordon/cordon/internal/model/events"
	"github.com/cordon/cordon/internal/process/ipc"
	"github.com/cordon/cordon/internal/process/reexec"
)

const (
	// The pause before a restart doubles with each death, until a gateway has
	// lasted for steadyAfter.
	minBackoff  = 10 * time.Millisecond
	maxBackoff  = 5 * time.Second
	steadyAfter = 10 * time.Second

	// maxQueued is above all the orders that can be due at once: a listener for
	// each loopback port and family, and a reply to each call and ask.
	maxQueued = 2048
	// maxQueuedFiles bounds the descriptors that unread replies hold.
	maxQueuedFiles = 2 * gateway.MaxCalls
	// reapTimeout bounds the wait for a killed gateway on a caller's behalf.
	reapTimeout = 5 * time.Second
)

var errUnresponsive = errors.New("it did not apply a policy change in time")

// A child is one run of the gateway. Nothing that is called on it waits for the
// gateway without a bound.
type child struct {
	process *reexec.Process
	// session carries all but the greeting, and ends with this supervisor.
	session *ipc.Conn
	stop    func()          // takes the process off the bucket and kills it, once
	ctx     context.Context // its cause is why the gateway was killed
	cancel  context.CancelCauseFunc
	helpers sync.WaitGroup
	reaped  chan struct{}
	// fixed is set for a gateway whose upstreams cannot be changed.
	fixed *gateway.Upstreams

	// reported is set when the gateway has passed on reports since the last
	// Sync, and so may be folding more.
	reported atomic.Bool
	// hurried is set while a policy awaits its acknowledgement, which must not
	// be late merely for being queued behind a flood.
	hurried  atomic.Bool
	dialling atomic.Int32 // connections to the broker in progress

	mu          sync.Mutex
	queue       []envelope
	queuedFiles int
	wake        chan struct{}
	acks        map[uint64]chan struct{}
	lastAck     uint64
}

type envelope struct {
	order gateway.Order
	files []*os.File
	owned bool // the files are closed once sent
}

// supervise runs one gateway after another, each when there is traffic for it.
// The first may be running already.
func (n *Network) supervise(running *child) {
	for backoff := minBackoff; ; backoff, running = min(2*backoff, maxBackoff), nil {
		var err error
		if running == nil {
			running, err = n.startOnTraffic()
		}
		if err == nil {
			began := time.Now()
			if err = n.attend(running); time.Since(began) > steadyAfter {
				backoff = minBackoff
			}
		}
		if n.ctx.Err() != nil {
			return
		}
		n.cfg.Log.Warn("the gateway ended", "error", err)
		message := "the gateway ended, and its connections with it: " + err.Error()
		if errors.Is(err, ipc.ErrProtocol) {
			// What it wrote may be a dump of its memory, the proxy's password included.
			message = "the gateway crashed or misbehaved, and its connections ended with it; the supervisor's log has details"
		}
		n.cfg.Record(events.Event{Type: events.GatewayDied, Message: message})
		if !pause(n.ctx, backoff) {
			return
		}
	}
}

func (n *Network) awaitTraffic() (err error) {
	n.mu.Lock()
	defer n.mu.Unlock()
	if err := n.usable(); err != nil {
		return err
	}
	wire, err := newTripwire(n.listeners)
	if err != nil {
		return err
	}
	n.tripwire = wire
	n.mu.Unlock()
	err = wire.wait()
	n.mu.Lock()
	n.tripwire = nil
	wire.close()
	return err
}

func (n *Network) startOnTraffic() (*child, error) {
	if err := n.awaitTraffic(); err != nil {
		return nil, err
	}
	process, err := n.spawn()
	if err == nil {
		var c *child
		if c, _, err = n.enlist(process, nil); err == nil {
			return c, nil
		}
	}
	return nil, fmt.Errorf("it could not start: %w", err)
}

// attend returns why the gateway ended, once it has been reaped.
func (n *Network) attend(c *child) error {
	c.helpers.Go(c.deliver)
	c.kill(n.serveRequests(c))
	status, waitErr := c.process.Wait()
	close(c.reaped)
	lastWords := c.lastWords()

	n.mu.Lock()
	n.gateway = nil
	n.forgetAsks()
	n.mu.Unlock()
	c.helpers.Wait()
	for _, e := range c.take() {
		c.discard(e)
	}

	cause := context.Cause(c.ctx)
	switch gone := errors.Is(cause, io.EOF) || errors.Is(cause, unix.EPIPE) || errors.Is(cause, unix.ECONNRESET); {
	case !gone:
		return cause
	case lastWords != nil:
		return lastWords
	case waitErr != nil:
		return waitErr
	case status.Signaled():
		return fmt.Errorf("it got %s", unix.SignalName(status.Signal()))
	default:
		return fmt.Errorf("it exited with status %d", status.ExitStatus())
	}
}

// lastWords closes the control socket of a gateway that has ended, and returns
// what it wrote there as its stderr, if anything.
func (c *child) lastWords() error {
	defer c.process.Conn.Close()
	_ = c.process.Conn.SetReadDeadline(time.Now().Add(reapTimeout)) // it fails only once closed
	if _, err := c.process.Conn.Recv(new(gateway.Greeting)); errors.Is(err, ipc.ErrProtocol) {
		return err
	}
	return nil
}

func gatewayLimits() ipc.Limits { return ipc.Limits{Bytes: gateway.MaxRequestBytes} }

func (n *Network) spawn() (*reexec.Process, error) {
	placement, err := n.cfg.Cgroup()
	if err != nil {
		return nil, err
	}
	defer placement.Close()
	return reexec.Start(gateway.Role, reexec.Options{
		// Waking a second thread costs more than the work that it would take over.
		Env:         []string{"GOMAXPROCS=1"},
		Cloneflags:  unix.CLONE_NEWPID | unix.CLONE_NEWNS | unix.CLONE_NEWIPC | unix.CLONE_NEWUTS,
		CgroupDir:   placement.Dir,
		CgroupTasks: placement.Tasks,
		Limits:      gatewayLimits(),
	})
}

// enlist gives a gateway, new or adopted, the present state, and with it every
// later change. The channel closes when that is in force. It takes the process
// over, even if it fails; otherwise the caller must attend to the child.
func (n *Network) enlist(process *reexec.Process, fixed *gateway.Upstreams) (*child, <-chan struct{}, error) {
	n.mu.Lock()
	c, err := n.connect(process, fixed)
	if err != nil {
		n.mu.Unlock()
		n.bucket.Delete(keptGateway)
		return nil, nil, errors.Join(err, process.Stop())
	}
	defer n.mu.Unlock()
	n.gateway = c
	c.send(gateway.Order{Ends: n.rules.ends(), Start: &gateway.Start{
		User:                n.cfg.User,
		Filter:              n.cfg.Filter,
		Policy:              n.rules.policy.Snapshot(),
		StandIns:            n.cfg.StandIns,
		Names:               slices.Clone(n.names.names),
		FirstStandIn:        n.names.first,
		Patience:            n.cfg.Patience,
		Ask:                 n.cfg.Ask,
		AskTimeout:          n.cfg.AskTimeout,
		MaxSendBytes:        n.cfg.MaxSendBytes,
		MaxSendBytesPerHost: n.cfg.MaxSendBytesPerHost,
		Proxy:               n.cfg.Proxy,
		Broker:              n.broker,
	}}, n.meter.File())
	n.sendUpstreams(c)
	n.cutApprovals(c)
	n.sendRoutes(c)
	if files := n.resolverFiles(); files != nil {
		c.enqueue(envelope{order: gateway.Order{Resolver: true}, files: files, owned: true})
	}
	for _, l := range n.listeners {
		c.send(gateway.Order{Listen: &l.Listener}, l.file)
	}
	return c, c.sendForAck(gateway.Order{}), nil
}

// connect opens a session with a gateway. The caller holds n.mu.
func (n *Network) connect(process *reexec.Process, fixed *gateway.Upstreams) (*child, error) {
	if err := n.usable(); err != nil {
		return nil, err
	}
	if err := n.needMeter(); err != nil {
		return nil, err
	}
	bucket := n.bucket
	if err := process.Keep(bucket, keptGateway, keptChild{keptVersion{gateway.Version}, fixed == nil, fixed}); err != nil {
		return nil, err
	}
	session, peer, err := ipc.Pair(gatewayLimits())
	if err != nil {
		return nil, err
	}
	defer peer.Close()
	// If this fails the gateway is dead or stuck, and the session ends at once.
	_ = process.Conn.SetWriteDeadline(time.Now().Add(ackTimeout))
	_ = process.Conn.Send(gateway.Greeting{}, peer)

	c := &child{process: process, session: session, fixed: fixed, reaped: make(chan struct{}), wake: make(chan struct{}, 1), acks: map[uint64]chan struct{}{}}
	c.ctx, c.cancel = context.WithCancelCause(n.ctx)
	c.stop = sync.OnceFunc(func() {
		process.Kill()
		bucket.Delete(keptGateway)
		_ = session.Close() // nothing is buffered
	})
	return c, nil
}

func (n *Network) needMeter() error {
	if n.meter != nil {
		return nil
	}
	meter, err := gateway.NewMeter()
	if err != nil {
		return err
	}
	if err := n.bucket.Put(keptMeter, nil, meter.File()); err != nil {
		return errors.Join(err, meter.Close())
	}
	n.meter = meter
	return nil
}

// kill ends the gateway. The first cause is the one that is reported.
func (c *child) kill(cause error) {
	c.cancel(cause)
	c.stop()
}

// send queues an order. The files stay the caller's, and must stay open.
func (c *child) send(order gateway.Order, files ...*os.File) {
	c.enqueue(envelope{order: order, files: files})
}

// reply queues a reply, and takes its files over.
func (c *child) reply(r gateway.Reply, files ...*os.File) {
	c.enqueue(envelope{order: gateway.Order{Reply: &r}, files: files, owned: true})
}

func (c *child) enqueue(e envelope) {
	c.mu.Lock()
	defer c.mu.Unlock()
	c.queue = append(c.queue, e)
	if e.owned {
		c.queuedFiles += len(e.files)
	}
	if len(c.queue) > maxQueued || c.queuedFiles > maxQueuedFiles {
		c.kill(errors.New("it did not read its messages"))
	}
	select {
	case c.wake <- struct{}{}:
	default:
	}
}

func (c *child) take() []envelope {
	c.mu.Lock()
	defer c.mu.Unlock()
	queue := c.queue
	c.queue = nil
	return queue
}

func (c *child) discard(e envelope) {
	if e.owned {
		ipc.CloseAll(e.files)
	}
}

// deliver is the only writer to the gateway, and so the only goroutine that a
// stopped gateway can block.
func (c *child) deliver() {
	for {
		select {
		case <-c.wake:
		case <-c.ctx.Done():
			return
		}
		for _, e := range c.take() {
			if e.owned {
				// Before the reply leaves, since the gateway may ask again at once.
				c.mu.Lock()
				c.queuedFiles -= len(e.files)
				c.mu.Unlock()
			}
			err := c.session.Send(e.order, e.files...)
			c.discard(e)
			// A gateway that has exited is left to the reader, which gets its last words.
			if err != nil && !errors.Is(err, unix.EPIPE) {
				c.kill(err)
			}
		}
	}
}

// sendForAck queues an order, and returns a channel that closes when the gateway
// says that it has taken effect.
func (c *child) sendForAck(order gateway.Order) <-chan struct{} {
	acked := make(chan struct{})
	c.mu.Lock()
	c.lastAck++
	order.Ack = c.lastAck
	c.acks[order.Ack] = acked
	c.mu.Unlock()
	c.send(order)
	return acked
}

// acknowledge reports false if no such acknowledgement was due.
func (c *child) acknowledge(id uint64) bool {
	c.mu.Lock()
	defer c.mu.Unlock()
	acked, ok := c.acks[id]
	if ok {
		close(acked)
		delete(c.acks, id)
	}
	return ok
}

// insist returns when the gateway has acknowledged an order or is dead, which
// closes its connections just as well.
func (c *child) insist(acked <-chan struct{}, patience time.Duration) {
	c.hurried.Store(true)
	defer c.hurried.Store(false)
	select {
	case <-acked:
		return
	case <-c.reaped:
		return
	case <-time.After(patience):
	}
	c.kill(errUnresponsive)
	select {
	case <-c.reaped:
	case <-time.After(reapTimeout):
	}
}
