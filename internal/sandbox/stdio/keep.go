package stdio

import (
	"errors"
	"fmt"
	"os"
	"slices"

	"github.com/cordon/cordon/internal/process/ipc"
)

// Kept is what the next supervisor needs of a command's streams, besides their
// descriptors and the spool. It is a stored format.
type Kept struct {
	// Slot is the command's slot in the spool, or nil once the output has been dropped.
	Slot     *int `json:"slot,omitempty"`
	Head     int  `json:"head,omitempty"`
	Terminal bool `json:"terminal,omitempty"`
	// Lengths are the byte counts of stdout, stderr and stdin. They are set only if Slot is nil.
	Lengths [3]uint64 `json:"lengths,omitzero"`
}

// Kept describes the streams as they are, or as they will be after Drop.
func (s *Streams) Kept(dropped bool) Kept {
	k := Kept{Slot: &s.slot, Head: s.head, Terminal: s.terminal}
	if dropped {
		k.Slot, k.Lengths[stdinArea] = nil, s.StdinOffset()
		for i := range s.Output {
			k.Lengths[i], _ = s.Output[i].Len()
		}
	}
	return k
}

// Files returns the descriptors for the keeper to hold until Close. The keeper's copy of a stdin
// pipe would stop the command from seeing EOF, so save them again without stdin before CloseStdin.
func (s *Streams) Files(withStdin bool) []*os.File {
	switch {
	case s.terminal:
		return slices.Concat(s.outputs, s.stage, s.Child[:1])
	case withStdin && s.stdin != nil:
		return append(slices.Clone(s.outputs), s.stdin)
	}
	return s.outputs
}

// AdoptStreams rebuilds the streams that an earlier supervisor kept. With no files, their state is
// that after Copy and Close. On an error it still returns streams, in the state after Drop.
func AdoptStreams(spool *Spool, k Kept, files []*os.File) (s *Streams, err error) {
	s = &Streams{terminal: k.Terminal, head: k.Head, writing: make(chan struct{}, 1), closed: len(files) == 0}
	switch n := len(files); {
	case k.Slot != nil && spool == nil:
		err = errors.New("the spool is gone")
	case n == 0:
	case k.Slot != nil && k.Terminal && n == 4:
		s.stdin, s.outputs, s.stage, s.Child[0] = files[0], files[:1], files[1:3], files[3]
	case k.Slot != nil && !k.Terminal && n == 2:
		s.outputs = files
	case k.Slot != nil && !k.Terminal && n == 3:
		s.outputs, s.stdin = files[:2], files[2]
	default:
		err = fmt.Errorf("%d descriptors are not a command's streams", n)
	}
	if k.Slot == nil || err != nil {
		ipc.CloseAll(files)
		s.closed = true
		s.Output[0].initGone(k.Lengths[0])
		s.Output[1].initGone(k.Lengths[1])
		s.stdinOffset.Store(k.Lengths[stdinArea])
		if err != nil {
			s.Output[0].lose(err)
		}
		return s, err
	}
	s.useSlot(spool, *k.Slot)
	// A supervisor that was killed during send may have left pages in the input area that the
	// command's pipe refers to.
	punch(s.input.fd, s.input.base, s.input.size)
	if s.closed {
		s.Output[0].close()
		s.Output[1].close()
		s.releaseSlot()
	}
	return s, nil
}

// useSlot sets up the three streams on a slot of the spool.
func (s *Streams) useSlot(spool *Spool, slot int) {
	s.spool, s.slot, s.input = spool, slot, spool.inputArea(slot, s.terminal)
	s.stdinOffset.Store(s.input.count())
	size := ringBytes
	if s.head > 0 {
		size = s.head
	}
	s.users.Store(int32(len(s.Output)) + 1)
	for i := range s.Output {
		r := &s.Output[i]
		r.floor, r.meter = &spool.cursors(slot).floors[i], spool.meter
		r.init(spool.area(slot, i, size), s.head > 0, s.releaseSlot)
	}
}

// releaseSlot drops one stream's reference to the slot, and frees the slot after the last.
func (s *Streams) releaseSlot() {
	if s.users.Add(-1) == 0 {
		s.spool.give(s.slot)
	}
}

// Drop frees the output as soon as it has no reader. Call it after Copy has returned.
func (s *Streams) Drop() {
	s.Output[0].drop()
	s.Output[1].drop()
}
