package stdio

import (
	"context"
	"fmt"
	"sync"
)

// Replay keeps the end of a stream for readers that come later. With no reader
// it overwrites its oldest bytes; with one, the writer waits instead.
type Replay struct {
	capacity int

	mu      sync.Mutex
	changed sync.Cond
	// ring holds the bytes from start to end, byte n at n % capacity. It grows
	// as it is first filled.
	ring       []byte
	start, end uint64
	readers    map[*Reader]struct{}
	closed     bool
	dropped    bool
}

// Chunk is a piece of a stream. Data is valid only during the call it is passed to.
type Chunk struct {
	Data   []byte
	Offset uint64
	// Dropped counts the bytes before Offset that were wanted but are gone.
	Dropped uint64
}

// NewReplay returns a Replay that keeps capacity bytes.
func NewReplay(capacity int) *Replay {
	r := &Replay{capacity: capacity, readers: map[*Reader]struct{}{}}
	r.changed.L = &r.mu
	return r
}

// Write appends to the stream. It never fails.
func (r *Replay) Write(data []byte) (int, error) {
	r.mu.Lock()
	defer r.mu.Unlock()
	for rest := data; len(rest) > 0; {
		at := int(r.end % uint64(r.capacity))
		n := min(len(rest), r.capacity-at, r.room())
		if n == 0 {
			r.changed.Wait()
			continue
		}
		if len(r.ring) < r.capacity {
			r.ring = append(r.ring, rest[:n]...)
		} else {
			copy(r.ring[at:], rest[:n])
		}
		rest, r.end = rest[n:], r.end+uint64(n)
		r.start = r.end - uint64(len(r.ring))
		r.changed.Broadcast()
	}
	return len(data), nil
}

// room is how much can be written before a reader would lose something.
func (r *Replay) room() int {
	slowest := r.end
	for reader := range r.readers {
		slowest = min(slowest, reader.offset)
	}
	return r.capacity - int(r.end-slowest)
}

// Close ends the stream.
func (r *Replay) Close() {
	r.mu.Lock()
	defer r.mu.Unlock()
	r.closed = true
	r.changed.Broadcast()
}

// Len returns how many bytes are kept.
func (r *Replay) Len() int {
	r.mu.Lock()
	defer r.mu.Unlock()
	return len(r.ring)
}

// Drop frees the bytes of a closed stream, as soon as it has no reader.
func (r *Replay) Drop() {
	r.mu.Lock()
	defer r.mu.Unlock()
	r.dropped = true
	r.freeIfDropped()
}

func (r *Replay) freeIfDropped() {
	if r.dropped && len(r.readers) == 0 {
		r.ring, r.start = nil, r.end
	}
}

// Reader is a position in a Replay. Until it is closed, nothing after that
// position is overwritten.
type Reader struct {
	replay  *Replay
	offset  uint64
	dropped uint64
}

// Open returns a reader at offset, or at the oldest byte if that one is gone.
func (r *Replay) Open(offset uint64) (*Reader, error) {
	r.mu.Lock()
	defer r.mu.Unlock()
	if offset > r.end {
		return nil, fmt.Errorf("%d is past the %d bytes written so far", offset, r.end)
	}
	reader := &Reader{replay: r, offset: max(offset, r.start)}
	reader.dropped = reader.offset - offset
	r.readers[reader] = struct{}{}
	return reader, nil
}

// Close lets the writer pass the reader.
func (reader *Reader) Close() {
	r := reader.replay
	r.mu.Lock()
	defer r.mu.Unlock()
	delete(r.readers, reader)
	r.freeIfDropped()
	r.changed.Broadcast()
}

// Each passes the rest of the stream to deliver.
func (reader *Reader) Each(ctx context.Context, deliver func(Chunk) error) error {
	r := reader.replay
	defer context.AfterFunc(ctx, func() {
		r.mu.Lock()
		defer r.mu.Unlock()
		r.changed.Broadcast()
	})()
	for delivered := 0; ; {
		chunk := reader.next(ctx, delivered)
		if err := ctx.Err(); err != nil || len(chunk.Data) == 0 && chunk.Dropped == 0 {
			return err
		}
		if err := deliver(chunk); err != nil {
			return err
		}
		delivered = len(chunk.Data)
	}
}

// next gives up the bytes delivered last and waits for more. The chunk points
// into the ring, which is safe because the writer does not pass this reader.
func (reader *Reader) next(ctx context.Context, delivered int) Chunk {
	r := reader.replay
	r.mu.Lock()
	defer r.mu.Unlock()
	reader.offset += uint64(delivered)
	r.changed.Broadcast()
	for reader.offset == r.end && reader.dropped == 0 && !r.closed && ctx.Err() == nil {
		r.changed.Wait()
	}
	chunk := Chunk{Offset: reader.offset, Dropped: reader.dropped}
	reader.dropped = 0
	if reader.offset < r.end {
		at := int(reader.offset % uint64(r.capacity))
		chunk.Data = r.ring[at : at+min(int(r.end-reader.offset), r.capacity-at, largeBuffer)]
	}
	return chunk
}
