package gateway

import (
	"encoding/binary"
	"errors"
	"fmt"
	"os"
	"sync"
	"sync/atomic"
	"unsafe"

	"golang.org/x/sys/unix"
)

// MeterSlots is the size of a meter. Slot 0 holds the total that was sent.
const MeterSlots = 1 << 16

// Usage is one slot of a meter: the payload bytes of one host.
type Usage struct{ Sent, Received uint64 }

const slotSize = int(unsafe.Sizeof(Usage{}))

// A Meter is memory in which gateways count payload bytes and the supervisor
// reads them. Bytes are counted before they are sent, and the memory outlives a
// gateway, so killing one wins no allowance back. A gateway that has been taken
// over could write anything here, but it could also send without counting.
type Meter struct{ file *os.File }

// NewMeter returns a meter of zeros. Only pages that are written take memory.
func NewMeter() (*Meter, error) {
	fd, err := unix.MemfdCreate("cordon-meter", unix.MFD_CLOEXEC|unix.MFD_ALLOW_SEALING)
	if err != nil {
		return nil, os.NewSyscallError("memfd_create", err)
	}
	file := os.NewFile(uintptr(fd), "meter")
	if err = file.Truncate(int64(meterBytes)); err == nil {
		_, err = unix.FcntlInt(uintptr(fd), unix.F_ADD_SEALS, unix.F_SEAL_GROW|unix.F_SEAL_SHRINK|unix.F_SEAL_SEAL)
	}
	if err != nil {
		return nil, errors.Join(fmt.Errorf("size the meter: %w", err), file.Close())
	}
	return &Meter{file}, nil
}

// MeterFrom takes over what another process got from File.
func MeterFrom(file *os.File) *Meter { return &Meter{file} }

// File returns the descriptor to pass to a gateway. It is valid until Close.
func (m *Meter) File() *os.File { return m.file }

// Close releases the meter.
func (m *Meter) Close() error { return m.file.Close() }

// Read returns the first n slots.
func (m *Meter) Read(n int) ([]Usage, error) {
	buf := make([]byte, n*slotSize)
	if _, err := m.file.ReadAt(buf, 0); err != nil {
		return nil, fmt.Errorf("read the meter: %w", err)
	}
	slots := make([]Usage, n)
	_, err := binary.Decode(buf, binary.NativeEndian, slots)
	return slots, err
}

// A ledger is the gateway's view of the meter, with the quotas.
type ledger struct {
	maxTotal, maxPerHost uint64

	mu    sync.Mutex // makes a check and its charge one step
	slots []struct{ sent, received atomic.Uint64 }

	routes *routeUsage
}

// open maps the meter for the life of the process.
func (l *ledger) open(meter *os.File) error {
	memory, err := unix.Mmap(int(meter.Fd()), 0, meterBytes, unix.PROT_READ|unix.PROT_WRITE, unix.MAP_SHARED)
	if err != nil {
		return fmt.Errorf("map the meter: %w", err)
	}
	l.slots = unsafe.Slice((*struct{ sent, received atomic.Uint64 })(unsafe.Pointer(&memory[0])), MeterSlots)
	l.routes = (*routeUsage)(unsafe.Pointer(&memory[routesOffset]))
	return nil
}

func (l *ledger) limited() bool { return l.maxTotal > 0 || l.maxPerHost > 0 }

// An account is one host's part of a ledger. The zero account counts nothing.
type account struct {
	ledger *ledger
	slot   int
}

// send charges for as many of n bytes as the quotas leave, or if whole is set
// for all or none. If that is fewer than n, it says which quota ran out.
func (a account) send(n int, whole bool) (granted int, exceeded Kind) {
	l := a.ledger
	if l == nil {
		return n, ""
	}
	l.mu.Lock()
	defer l.mu.Unlock()
	host, total := &l.slots[a.slot].sent, &l.slots[0].sent
	grant := uint64(n)
	if left := l.maxPerHost - host.Load(); l.maxPerHost > 0 && left < grant {
		grant, exceeded = left, RefusedHostQuota
	}
	if left := l.maxTotal - total.Load(); l.maxTotal > 0 && left < grant {
		grant, exceeded = left, RefusedTotalQuota
	}
	if whole && exceeded != "" {
		return 0, exceeded
	}
	total.Add(grant)
	host.Add(grant)
	return int(grant), exceeded
}

// refund undoes the charge for n bytes that were never sent.
func (a account) refund(n int) {
	l := a.ledger
	l.mu.Lock()
	defer l.mu.Unlock()
	l.slots[0].sent.Add(-uint64(n))
	l.slots[a.slot].sent.Add(-uint64(n))
}

func (a account) receive(n int) {
	if a.ledger != nil {
		a.ledger.slots[a.slot].received.Add(uint64(n))
	}
}
