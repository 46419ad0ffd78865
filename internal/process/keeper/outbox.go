package keeper

import (
	"errors"
	"os"
	"slices"
	"time"

	"golang.org/x/sys/unix"
)

// maxBacklog bounds the bytes that wait for a stalled keeper. Past it, the keeper is replaced.
const maxBacklog = 256 << 20

// message is one change on its way to the keeper.
type message struct {
	op   byte
	name string
	// entry goes with opPut.
	entry *entry
	// sent counts the bytes of the payload that have been sent.
	sent int
	// weight is what the message adds to the backlog.
	weight int
	// reached, if not nil, makes the message a marker: nothing is sent, and the channel is closed
	// when all earlier messages have been sent or abandoned.
	reached chan struct{}
}

// outbox sends messages in order, and never waits for the keeper: what its socket
// has no room for is queued. Keeper.mu guards it.
type outbox struct {
	wire    *wire
	queue   []message
	backlog int
	// flushing says that a goroutine is waiting for room in the socket.
	flushing bool
	broken   bool
}

// post sends m, or queues it. It does nothing while there is no keeper, since the
// next one is sent the whole table. The caller holds k.mu.
func (k *Keeper) post(m message) {
	o := k.outbox
	if o == nil || o.broken {
		m.releaseWaiter()
		return
	}
	o.queue, o.backlog = append(o.queue, m), o.backlog+m.weight
	switch {
	case o.backlog > maxBacklog:
		o.abandon()
	case !o.flushing && !o.drain():
		o.flushing = true
		go k.flush(o)
	}
}

// flush empties the queue as the keeper makes room.
func (k *Keeper) flush(o *outbox) {
	err := o.wire.file.SetWriteDeadline(time.Now().Add(stallTimeout))
	if err == nil {
		err = o.wire.raw.Write(func(uintptr) bool {
			k.mu.Lock()
			defer k.mu.Unlock()
			_ = o.wire.file.SetWriteDeadline(time.Now().Add(stallTimeout)) // If the socket is closed, Write says so.
			o.flushing = !o.drain()
			return !o.flushing
		})
	}
	if err != nil {
		k.mu.Lock()
		defer k.mu.Unlock()
		o.abandon()
	}
}

// drain sends what the socket has room for, and reports whether the queue is empty. Any error but a
// full socket abandons the keeper, which also empties the queue.
func (o *outbox) drain() bool {
	for len(o.queue) > 0 {
		m := &o.queue[0]
		if err := m.send(o.wire); errors.Is(err, unix.EAGAIN) {
			return false
		} else if err != nil {
			o.abandon()
			return true
		}
		m.releaseWaiter()
		o.backlog -= m.weight
		o.queue[0], o.queue = message{}, o.queue[1:]
	}
	return true
}

// abandon gives up on a keeper that has missed a change. Shutting the socket down
// wakes Keeper.watch, which starts another.
func (o *outbox) abandon() {
	for _, m := range o.queue {
		m.releaseWaiter()
	}
	o.queue, o.broken = nil, true
	_ = o.wire.raw.Control(func(fd uintptr) { _ = unix.Shutdown(int(fd), unix.SHUT_RDWR) })
}

// releaseWaiter wakes the Sync call that waits for m, if m is a marker.
func (m *message) releaseWaiter() {
	if m.reached != nil {
		close(m.reached)
	}
}

// send sends m, resuming where the last try stopped. It returns EAGAIN if the socket is full.
func (m *message) send(w *wire) error {
	if m.reached != nil {
		return nil
	}
	if m.entry == nil {
		return w.trySend(m.op, []byte(m.name), nil, &m.sent)
	}
	payload := slices.Concat([]byte(m.name), []byte{0}, m.entry.value)
	defer clear(payload)
	err := m.entry.pin(func(fds []int) error { return w.trySend(opPut, payload, fds, &m.sent) })
	if !errors.Is(err, os.ErrClosed) {
		return err
	}
	// The owner has closed the entry's files, so a later message replaces or deletes it. If some
	// packets have been sent already, end the message with opDelete: the keeper then takes the
	// partial payload for a name, which matches no entry.
	if m.sent == 0 {
		return nil
	}
	return w.trySend(opDelete, nil, nil, new(int))
}

// Sync waits until every change so far would survive the supervisor's death. It guarantees nothing
// if the keeper is abandoned meanwhile, or if there is no keeper, when it returns at once. Call it
// with no lock held, before an action that the next supervisor must know of. A nil Keeper does
// nothing.
func (k *Keeper) Sync() { <-k.synced() }

// synced returns a channel that is closed when a Sync made now would return.
func (k *Keeper) synced() <-chan struct{} {
	reached := make(chan struct{})
	if k == nil {
		close(reached)
		return reached
	}
	k.mu.Lock()
	defer k.mu.Unlock()
	k.post(message{reached: reached})
	return reached
}
