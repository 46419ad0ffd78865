package stdio

import (
	"os"

	"golang.org/x/sys/unix"
)

// Tail is the last bytes of a stream. It is part of a stored format.
type Tail struct {
	// Offset is that of Data in the stream.
	Offset uint64 `json:"offset,omitempty"`
	Data   []byte `json:"data,omitempty"`
}

// End returns the offset after the tail.
func (t Tail) End() uint64 { return t.Offset + uint64(len(t.Data)) }

// Tail returns up to most bytes from the end of what is kept.
func (r *Replay) Tail(most uint64) (Tail, error) {
	r.mu.Lock()
	defer r.mu.Unlock()
	size := min(r.end-r.start, most)
	t := Tail{Offset: r.end - size, Data: make([]byte, size)}
	if size == 0 {
		return t, nil
	}
	first := min(size, uint64(r.area.size)-t.Offset%uint64(r.area.size))
	if err := r.read(Chunk{Offset: t.Offset, Data: t.Data[:first]}); err != nil {
		return t, err
	}
	return t, r.read(Chunk{Offset: t.Offset + first, Data: t.Data[first:]})
}

// GoOnFrom makes new streams continue those of another sandbox, whose command has had so much input. It comes before any other call.
func (s *Streams) GoOnFrom(output [2]Tail, input uint64) error {
	s.input.seek(input)
	s.stdinOffset.Store(input)
	for i, tail := range output {
		r := &s.Output[i]
		r.area.seek(tail.Offset)
		*r.floor = tail.Offset
		for rest := tail.Data; len(rest) > 0; {
			at, room := r.area.next()
			n, err := unix.Pwrite(r.area.fd, rest[:min(room, len(rest))], *at)
			if err != nil {
				return os.NewSyscallError("write the spool", err)
			}
			*at, rest = *at+int64(n), rest[n:]
		}
		r.advance()
	}
	return nil
}

// seek sets the count of an area that is not in use yet.
func (a area) seek(count uint64) {
	a.laps = count / uint64(a.size)
	a.at[a.laps%2] = a.base + int64(count%uint64(a.size))
}
