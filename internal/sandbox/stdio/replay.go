package stdio

import (
	"context"
	"fmt"
	"io"
	"os"
	"sync"

	"golang.org/x/sys/unix"
)

const (
	// A reader starts with a small buffer, as most commands write little.
	smallChunk = 4 << 10
	largeChunk = 256 << 10
	// runAhead is how far a command's output may get ahead of its slowest reader.
	runAhead = 512 << 10
	// Lookback is how many bytes are kept after a reader has had them. What a supervisor had sent
	// when it died may not have reached the client, and Lookback is more than can be in flight.
	Lookback = 2<<20 + largeChunk
	// ringBytes is the size of an output's ring buffer. The extra chunk is for the bytes that are
	// being overwritten.
	ringBytes = Lookback + runAhead + largeChunk
	// scantBytes replaces runAhead and Lookback while the Meter says crowded. It
	// divides ringBytes, and is a multiple of any page size.
	scantBytes = 64 << 10
	// Everything is the reach of a reader that wants all that is kept.
	Everything = 1 << 62
)

// Replay keeps the end of a stream for readers that come later. With no reader
// it overwrites its oldest bytes; with one, the command waits instead. A Replay
// that is headOnly keeps the start of the stream and discards the rest.
type Replay struct {
	area     area
	headOnly bool
	// release is called once, when the area is no longer needed.
	release func()
	meter   Meter

	mu      sync.Mutex
	changed sync.Cond
	// The area holds the bytes from start to end, byte n at n % its size.
	start, end uint64
	readers    map[*Reader]struct{}
	closed     bool
	dropped    bool
	cut        bool
	// lost, if not nil, says why the stream's end is missing.
	lost error
	// floor points into the spool's table, at the stream offset before which memory has been freed.
	floor *uint64
	// held is the byte count last reported to the meter, and crowded is the meter's last answer.
	held    int
	crowded bool
}

// Chunk is a piece of a stream. Data is valid only during the call it is passed to.
type Chunk struct {
	Data   []byte
	Offset uint64
	// Dropped counts the bytes before Offset that were wanted but are gone.
	Dropped uint64
}

func (r *Replay) init(a area, headOnly bool, release func()) {
	r.area, r.headOnly, r.release, r.changed.L = a, headOnly, release, &r.mu
	r.advance()
}

// initGone makes r a stream of which only the length is known.
func (r *Replay) initGone(length uint64) {
	r.start, r.end, r.closed, r.dropped, r.changed.L = length, length, true, true, &r.mu
}

// room waits until more can be stored with no loss to a reader, and says how
// much. It is 0 only for a head that is complete, or cut.
func (r *Replay) room() int {
	r.mu.Lock()
	defer r.mu.Unlock()
	if r.cut {
		return 0
	}
	if r.headOnly {
		return min(largeChunk, int(uint64(r.area.size)-r.end))
	}
	for {
		window := runAhead
		if r.crowded {
			window = scantBytes
		}
		if ahead := int(r.end - r.slowest()); ahead < window {
			return min(largeChunk, window-ahead)
		}
		r.changed.Wait()
	}
}

func (r *Replay) slowest() uint64 {
	slowest := r.end
	for reader := range r.readers {
		slowest = min(slowest, reader.offset)
	}
	return slowest
}

// store moves at most limit bytes from a pipe, and does not wait for any.
func (r *Replay) store(pipe, limit int) (int, error) {
	at, room := r.area.next()
	n, err := unix.Splice(pipe, nil, r.area.fd, at, min(limit, room), unix.SPLICE_F_NONBLOCK)
	if err != nil || n == 0 {
		return 0, err
	}
	r.mu.Lock()
	defer r.mu.Unlock()
	if r.advance(); r.crowded && !r.headOnly {
		r.shed()
	}
	return int(n), nil
}

// advance updates start and end from the area's cursor, tells the meter, and wakes the readers.
func (r *Replay) advance() {
	if r.end = r.area.count(); !r.headOnly {
		r.start = max(*r.floor, r.end-min(r.end, ringBytes-largeChunk))
	}
	r.setHeld(int(r.end - r.oldest()))
	r.changed.Broadcast()
}

// oldest returns the first byte that takes memory, which can be before start.
func (r *Replay) oldest() uint64 { return max(*r.floor, r.end-min(r.end, uint64(r.area.size))) }

// setHeld tells the meter that the stream now takes n bytes of memory.
func (r *Replay) setHeld(n int) { r.held, r.crowded = n, r.meter(n-r.held) }

// shed frees the stream's memory, except for the last scantBytes and what a reader has yet to get.
func (r *Replay) shed() {
	// Rounded up, since the oldest bytes share their block with the newest.
	from := (r.oldest() + scantBytes - 1) &^ (scantBytes - 1)
	until := min(r.slowest(), r.end-min(r.end, scantBytes)) &^ (scantBytes - 1)
	if until <= from {
		return
	}
	// Raise the floor before punching, or the next supervisor might mistake the holes for output.
	*r.floor = until
	for ; from < until; from += scantBytes {
		punch(r.area.fd, r.area.base+int64(from%ringBytes), scantBytes)
	}
	r.advance()
}

func (r *Replay) close() {
	r.mu.Lock()
	defer r.mu.Unlock()
	r.closed = true
	r.changed.Broadcast()
}

// lose makes each reader fail when it has had the last byte that was stored.
func (r *Replay) lose(why error) {
	r.mu.Lock()
	defer r.mu.Unlock()
	r.lost = fmt.Errorf("some of the command's output is lost: %w", why)
}

// Cut discards whatever comes from now on.
func (r *Replay) Cut() {
	r.mu.Lock()
	defer r.mu.Unlock()
	r.cut = true
}

// Len returns how many bytes the stream has had, and how many of them are kept.
func (r *Replay) Len() (total uint64, kept int) {
	r.mu.Lock()
	defer r.mu.Unlock()
	return r.end, int(r.end - r.start)
}

func (r *Replay) drop() {
	r.mu.Lock()
	defer r.mu.Unlock()
	r.dropped = true
	r.freeIfDropped()
}

func (r *Replay) freeIfDropped() {
	if r.dropped && len(r.readers) == 0 && r.release != nil {
		r.setHeld(0)
		r.release()
		r.start, r.release = r.end, nil
	}
}

// Reader is a position in a Replay. Until it is closed, nothing after that
// position is overwritten.
type Reader struct {
	replay  *Replay
	offset  uint64
	dropped uint64
}

// Open returns a reader at offset, or at the oldest byte that is kept and is no
// more than reach bytes from the end.
func (r *Replay) Open(offset, reach uint64) (*Reader, error) {
	r.mu.Lock()
	defer r.mu.Unlock()
	if offset > r.end {
		return nil, fmt.Errorf("%d is past the %d bytes written so far", offset, r.end)
	}
	reader := &Reader{replay: r, offset: max(offset, r.start, r.end-min(r.end, reach))}
	reader.dropped = reader.offset - offset
	if r.readers == nil {
		r.readers = map[*Reader]struct{}{}
	}
	r.readers[reader] = struct{}{}
	return reader, nil
}

// Close removes the reader, so that the command's output no longer waits for it. It may be called
// more than once.
func (reader *Reader) Close() {
	r := reader.replay
	r.mu.Lock()
	defer r.mu.Unlock()
	delete(r.readers, reader)
	r.freeIfDropped()
	r.changed.Broadcast()
}

// Each passes the rest of the stream to deliver. Do not call Close until Each has returned.
func (reader *Reader) Each(ctx context.Context, deliver func(Chunk) error) error {
	r := reader.replay
	defer context.AfterFunc(ctx, func() {
		r.mu.Lock()
		defer r.mu.Unlock()
		r.changed.Broadcast()
	})()
	var buffer []byte
	for delivered := 0; ; {
		chunk, waiting := reader.next(ctx, delivered)
		if err := ctx.Err(); err != nil {
			return err
		}
		if waiting == 0 && chunk.Dropped == 0 {
			r.mu.Lock()
			defer r.mu.Unlock()
			return r.lost
		}
		if waiting > largeChunk/8 && len(buffer) < largeChunk {
			buffer = make([]byte, largeChunk)
		} else if waiting > len(buffer) {
			buffer = make([]byte, max(waiting, smallChunk))
		}
		chunk.Data = buffer[:waiting]
		if err := r.read(chunk); err != nil {
			return err
		}
		if err := deliver(chunk); err != nil {
			return err
		}
		delivered = waiting
	}
}

// read fills chunk.Data from the spool. It needs no lock, since the writer never overwrites what a
// reader has yet to get.
func (r *Replay) read(chunk Chunk) error {
	if len(chunk.Data) == 0 {
		return nil
	}
	n, err := unix.Pread(r.area.fd, chunk.Data, r.area.base+int64(chunk.Offset%uint64(r.area.size)))
	if err == nil && n < len(chunk.Data) {
		err = io.ErrUnexpectedEOF
	}
	return os.NewSyscallError("read the spool", err)
}

// next advances the reader past the bytes just delivered, and waits for more. It returns the next
// chunk, without Data, and that chunk's size.
func (reader *Reader) next(ctx context.Context, delivered int) (chunk Chunk, size int) {
	r := reader.replay
	r.mu.Lock()
	defer r.mu.Unlock()
	reader.offset += uint64(delivered)
	r.changed.Broadcast()
	for reader.offset == r.end && reader.dropped == 0 && !r.closed && ctx.Err() == nil {
		r.changed.Wait()
	}
	chunk = Chunk{Offset: reader.offset, Dropped: reader.dropped}
	reader.dropped = 0
	if reader.offset < r.end {
		lap := uint64(r.area.size)
		size = int(min(r.end-reader.offset, lap-reader.offset%lap, largeChunk))
	}
	return chunk, size
}
