package stdio

import (
	"errors"
	"fmt"
	"os"
	"sync"
	"sync/atomic"
	"unsafe"

	"golang.org/x/sys/unix"
)

// A spool is a sparse file in memory, and a stored format: the next release
// reads it. It starts with a table of cursors, 128 bytes a slot. Slot n has an
// area of areaBytes for each of stdout, stderr and stdin, from (4n+4)*areaBytes.
// A terminal's stdin has a small area after the table instead, since sendfile to
// a terminal refuses offsets past 2 GiB.
const (
	maxSlots           = 1 << 16
	areaBytes          = 1 << 30
	terminalInputBytes = 16 << 10
	tableSize          = maxSlots * int(unsafe.Sizeof(cursors{}))

	stdinArea = 2
)

// cursors is one slot's entry in the spool's table.
type cursors struct {
	areas [3]cursor
	// floors are the offsets in stdout and stderr before which memory has been freed.
	floors [2]uint64
	_      [40]byte
}

// cursor counts the bytes that have passed through an area. The kernel itself
// advances at, in the splice or sendfile that moves them. A kill therefore
// cannot come between moving bytes and counting them, as it could after a read.
type cursor struct {
	laps uint64
	// at[laps%2] is the current offset in the file. There are two so that a single atomic write, to
	// laps, starts a new lap.
	at [2]int64
}

// area is a ring buffer in the spool, for one stream.
type area struct {
	*cursor
	fd         int
	base, size int64
}

func (a area) count() uint64 { return a.laps*uint64(a.size) + uint64(a.at[a.laps%2]-a.base) }

// next returns a pointer to the file offset for the kernel to advance, and the bytes left in this
// lap. It starts a new lap if the area's end has been reached.
func (a area) next() (at *int64, room int) {
	if a.at[a.laps%2] == a.base+a.size {
		a.at[(a.laps+1)%2] = a.base
		atomic.AddUint64(&a.laps, 1)
	}
	at = &a.at[a.laps%2]
	return at, int(a.base + a.size - *at)
}

// punch frees the memory of a range of the spool. It removes whole pages from the file without
// changing them, which matters since a pipe may still refer to them.
func punch(fd int, from, size int64) {
	_ = unix.Fallocate(fd, unix.FALLOC_FL_PUNCH_HOLE|unix.FALLOC_FL_KEEP_SIZE, from, size) // It cannot fail in memory.
}

// Meter counts the bytes of output that are in memory. It adds change, and reports
// whether they are then too many, so that streams are to keep as little as they can.
type Meter func(change int) (crowded bool)

// Spool holds the output and the positions of a sandbox's commands, in a file
// that can be kept for the next supervisor.
type Spool struct {
	file  *os.File
	fd    int
	table []byte
	meter Meter

	mu sync.Mutex
	// Slots from fresh on have never been used.
	fresh  int
	free   []int
	used   int
	closed bool
	// unused is the callback that was passed to Close.
	unused func()
}

// NewSpool returns an empty spool.
func NewSpool(meter Meter) (*Spool, error) {
	fd, err := unix.MemfdCreate("cordon-spool", unix.MFD_CLOEXEC)
	if err != nil {
		return nil, os.NewSyscallError("memfd_create", err)
	}
	file := os.NewFile(uintptr(fd), "spool")
	if err := file.Truncate(int64(tableSize)); err != nil {
		return nil, errors.Join(err, file.Close())
	}
	return AdoptSpool(file, nil, meter)
}

// AdoptSpool takes over the File of an earlier supervisor's spool. It empties all
// slots but those in use, each of which must then be given to AdoptStreams.
func AdoptSpool(file *os.File, inUse []int, meter Meter) (*Spool, error) {
	s := &Spool{file: file, fd: int(file.Fd()), meter: meter, used: len(inUse)}
	taken := map[int]bool{}
	for _, slot := range inUse {
		if slot < 0 || slot >= maxSlots || taken[slot] {
			return nil, errors.Join(fmt.Errorf("the spool has no slot %d to give", slot), file.Close())
		}
		taken[slot], s.fresh = true, max(s.fresh, slot+1)
	}
	var err error
	if s.table, err = unix.Mmap(s.fd, 0, tableSize, unix.PROT_READ|unix.PROT_WRITE, unix.MAP_SHARED); err != nil {
		return nil, errors.Join(os.NewSyscallError("mmap", err), file.Close())
	}
	for slot := range s.fresh {
		if !taken[slot] {
			s.empty(slot, slot+1)
			s.free = append(s.free, slot)
		}
	}
	s.empty(s.fresh, maxSlots)
	return s, nil
}

// File returns the spool's file, for the keeper to hold. The Spool still owns it.
func (s *Spool) File() *os.File { return s.file }

// Close frees the spool as soon as no command uses it. Just before, it calls
// unused, unless that is nil.
func (s *Spool) Close(unused func()) {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.closed, s.unused = true, unused
	s.freeIfUnused()
}

func (s *Spool) freeIfUnused() {
	if s.closed && s.used == 0 && s.table != nil {
		if s.unused != nil {
			s.unused()
		}
		_, _ = unix.Munmap(s.table), s.file.Close()
		s.table = nil
	}
}

func slotBase(slot int) int64 { return (4*int64(slot) + 4) * areaBytes }

func (s *Spool) empty(from, to int) { punch(s.fd, slotBase(from), slotBase(to)-slotBase(from)) }

func (s *Spool) cursors(slot int) *cursors {
	return &unsafe.Slice((*cursors)(unsafe.Pointer(&s.table[0])), maxSlots)[slot]
}

func (s *Spool) area(slot, which, size int) area {
	return area{cursor: &s.cursors(slot).areas[which], fd: s.fd, base: slotBase(slot) + int64(which)*areaBytes, size: int64(size)}
}

func (s *Spool) inputArea(slot int, terminal bool) area {
	a := s.area(slot, stdinArea, areaBytes)
	if terminal {
		a.base, a.size = int64(tableSize+slot*terminalInputBytes), terminalInputBytes
	}
	return a
}

func (s *Spool) take(terminal bool) (slot int, err error) {
	s.mu.Lock()
	defer s.mu.Unlock()
	switch last := len(s.free) - 1; {
	case s.closed:
		return 0, os.ErrClosed
	case last >= 0:
		slot, s.free = s.free[last], s.free[:last]
	case s.fresh < maxSlots:
		slot = s.fresh
		s.fresh++
	default:
		return 0, fmt.Errorf("the sandbox holds the output of %d commands already", maxSlots)
	}
	s.used++
	s.cursors(slot).floors = [2]uint64{}
	for _, a := range []area{s.area(slot, 0, 0), s.area(slot, 1, 0), s.inputArea(slot, terminal)} {
		*a.cursor = cursor{at: [2]int64{a.base}}
	}
	return slot, nil
}

func (s *Spool) give(slot int) {
	s.empty(slot, slot+1)
	s.mu.Lock()
	defer s.mu.Unlock()
	s.free = append(s.free, slot)
	s.used--
	s.freeIfUnused()
}
