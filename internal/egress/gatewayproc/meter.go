package gatewayproc

import (
	"encoding/binary"
	"errors"
	"fmt"
	"io"
	"os"
	"sync"

	"golang.org/x/sys/unix"

	"github.com/cordon/cordon/internal/egress/store"
	"github.com/cordon/cordon/internal/model/gatewaymsg"
	"github.com/cordon/cordon/internal/model/route"
	"github.com/cordon/cordon/internal/process/keeper"
)

// storedSlots has the accounts in the order of their slots.
const storedSlots store.List = "slot/"

// meterRecord returns the keeper's record that holds the meter's file. It has no fields.
func meterRecord() keeper.Record[struct{}] { return keeper.Record[struct{}]{Name: "meter", Version: 1} }

// A Meter is memory in which gateways count payload bytes and the supervisor
// reads them. Bytes are counted before they are sent, and the memory outlives a
// gateway, so killing one wins no allowance back. A gateway that has been taken
// over could write anything here, but it could also send without counting.
//
// It is safe for concurrent use.
type Meter struct {
	store *store.Store

	mu    sync.Mutex
	file  *os.File       // nil until the first gateway
	slots map[string]int // by account
}

// NewMeter returns a meter that has no memory until File is called.
func NewMeter(s *store.Store) *Meter { return &Meter{store: s, slots: map[string]int{}} }

// Load takes over the meter that an earlier supervisor saved, if there is one. Call it
// before any other method.
func (m *Meter) Load() error {
	_, files, fileErr := meterRecord().Load(m.store.Bucket())
	if len(files) > 0 {
		m.file = files[0]
	}
	accounts, err := storedSlots.Load(m.store)
	for i, account := range accounts {
		m.slots[account] = i + 1
	}
	return errors.Join(store.Optional(fileErr), err)
}

// File returns the descriptor to pass to a gateway. It is valid until Close. Only
// pages that are written take memory.
func (m *Meter) File() (*os.File, error) {
	m.mu.Lock()
	defer m.mu.Unlock()
	if m.file != nil {
		return m.file, nil
	}
	fd, err := unix.MemfdCreate("cordon-meter", unix.MFD_CLOEXEC|unix.MFD_ALLOW_SEALING)
	if err != nil {
		return nil, os.NewSyscallError("memfd_create", err)
	}
	file := os.NewFile(uintptr(fd), "meter")
	if err = file.Truncate(int64(gatewaymsg.MeterBytes)); err == nil {
		_, err = unix.FcntlInt(uintptr(fd), unix.F_ADD_SEALS, unix.F_SEAL_GROW|unix.F_SEAL_SHRINK|unix.F_SEAL_SEAL)
	}
	if err == nil {
		err = meterRecord().Save(m.store.Bucket(), struct{}{}, file)
	}
	if err != nil {
		return nil, errors.Join(fmt.Errorf("make the meter: %w", err), file.Close())
	}
	m.file = file
	return file, nil
}

// Slot returns an account's slot, or 0 if it has none.
func (m *Meter) Slot(account string) int {
	m.mu.Lock()
	defer m.mu.Unlock()
	return m.slots[account]
}

// Assign gives a new account the next slot. It returns 0 if none is left.
func (m *Meter) Assign(account string) int {
	m.mu.Lock()
	defer m.mu.Unlock()
	if len(m.slots)+1 == gatewaymsg.MeterSlots {
		return 0
	}
	storedSlots.Put(m.store, store.Index(len(m.slots)), account)
	m.slots[account] = len(m.slots) + 1
	return m.slots[account]
}

// Read returns the total that was sent, and the usage of each account.
func (m *Meter) Read() (sent uint64, accounts map[string]gatewaymsg.Usage, err error) {
	m.mu.Lock()
	defer m.mu.Unlock()
	slots, err := readAt[gatewaymsg.Usage](m.file, 0, 1+len(m.slots))
	accounts = make(map[string]gatewaymsg.Usage, len(m.slots))
	for account, slot := range m.slots {
		accounts[account] = slots[slot]
	}
	return slots[0].Sent, accounts, err
}

// ReadRoutes returns the usage of the first n routes.
func (m *Meter) ReadRoutes(n int) ([]route.Usage, error) {
	m.mu.Lock()
	defer m.mu.Unlock()
	return readAt[route.Usage](m.file, gatewaymsg.RoutesOffset, n)
}

// Charge sets what Read and ReadRoutes return, in a meter that nothing has used yet.
func (m *Meter) Charge(sent uint64, accounts map[string]gatewaymsg.Usage, routes []route.Usage) error {
	file, err := m.File()
	if err != nil {
		return err
	}
	slots := []gatewaymsg.Usage{{Sent: sent}}
	for account, usage := range accounts {
		if m.Assign(account) > 0 {
			slots = append(slots, usage)
		}
	}
	return errors.Join(binary.Write(io.NewOffsetWriter(file, 0), binary.NativeEndian, slots),
		binary.Write(io.NewOffsetWriter(file, int64(gatewaymsg.RoutesOffset)), binary.NativeEndian, routes))
}

// readAt returns n values from the meter's file, which are zero if there is no file.
func readAt[T any](file *os.File, offset, n int) ([]T, error) {
	values := make([]T, n)
	if file == nil || n == 0 {
		return values, nil
	}
	section := io.NewSectionReader(file, int64(offset), int64(gatewaymsg.MeterBytes-offset))
	if err := binary.Read(section, binary.NativeEndian, values); err != nil {
		return values, fmt.Errorf("read the meter: %w", err)
	}
	return values, nil
}

// Close releases the meter's memory.
func (m *Meter) Close() (err error) {
	m.mu.Lock()
	defer m.mu.Unlock()
	if m.file != nil {
		err = m.file.Close()
	}
	m.file, m.slots = nil, nil
	return err
}
