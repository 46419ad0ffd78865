package rootfs

import (
	"errors"
	"fmt"
	"os"
	"slices"
	"strings"
	"sync"

	"golang.org/x/sys/unix"

	"github.com/cordon/cordon/internal/model/cacerts"
	"github.com/cordon/cordon/internal/model/rootplan"
	"github.com/cordon/cordon/internal/process/hostsettings"
	"github.com/cordon/cordon/internal/process/mounts"
)

// errNoBase is for a host on which only Build will do: who may see a mount beneath
// /opt depends on the account.
var errNoBase = errors.New("something is mounted beneath " + rootplan.OptDir)

// Host follows the parts of the host that a Base is made from. It runs in the
// supervisor, and is safe for concurrent use.
type Host struct {
	// The kernel reports a change once to each open file, so there is one to wait
	// on and one to ask.
	bell  *os.File
	asked int

	mu     sync.Mutex
	closed bool
	// mounts is empty until the table has been read.
	mounts string
	unfit  bool
	// changes counts those of the whole table.
	changes uint64
}

// WatchHost returns a Host, which the caller closes.
func WatchHost() (*Host, error) {
	bell, err := os.Open(mounts.Table)
	if err != nil {
		return nil, err
	}
	asked, err := unix.Open(mounts.Table, unix.O_RDONLY|unix.O_CLOEXEC, 0)
	if err != nil {
		return nil, errors.Join(&os.PathError{Op: "open", Path: mounts.Table, Err: err}, bell.Close())
	}
	return &Host{bell: bell, asked: asked}, nil
}

// Close ends Follow, and makes Sources fail.
func (h *Host) Close() error {
	h.mu.Lock()
	h.closed = true
	err := unix.Close(h.asked)
	h.mu.Unlock()
	return errors.Join(err, h.bell.Close())
}

// Changes is a number that stays the same for as long as no mount at all comes or goes.
func (h *Host) Changes() uint64 {
	_, _ = h.relevantMounts() // Only its count is wanted.
	h.mu.Lock()
	defer h.mu.Unlock()
	return h.changes
}

// Follow calls changed at once, and then whenever the host's mounts change, until Close.
func (h *Host) Follow(changed func()) {
	if raw, err := h.bell.SyscallConn(); err == nil {
		_ = raw.Read(func(uintptr) bool { changed(); return false }) // It fails when it is closed.
	}
}

func sources() []string {
	return slices.Concat(rootplan.SystemDirs(), rootplan.Devices(), []string{rootplan.CPUDir, "/etc", rootplan.OptDir})
}

// Sources describes the mounts and files that a Base would now be made from, or
// says why there can be none.
func (h *Host) Sources() (string, error) {
	table, err := h.relevantMounts()
	if err != nil {
		return "", err
	}
	text := []byte(table)
	for _, name := range sources() {
		var stat unix.Stat_t
		_ = unix.Lstat(name, &stat) // What is missing is all zeros.
		if name != rootplan.OptDir && stat.Mode&unix.S_IFMT != unix.S_IFLNK {
			// A bind shows later changes by itself.
			stat.Ctim = unix.Timespec{}
		}
		text = fmt.Appendln(text, stat.Ino, stat.Mode, stat.Ctim.Nano())
	}
	return string(describeSettings(describeCertificates(text))), nil
}

func (h *Host) relevantMounts() (string, error) {
	h.mu.Lock()
	defer h.mu.Unlock()
	if h.closed {
		return "", os.ErrClosed
	}
	changes, err := unix.Poll([]unix.PollFd{{Fd: int32(h.asked), Events: unix.POLLPRI}}, 0) //nolint:gosec // A descriptor is a C int.
	if changes != 0 || err != nil || h.mounts == "" {
		h.mounts, h.unfit, h.changes = "", false, h.changes+1
		table, err := os.ReadFile(mounts.Table)
		if err != nil {
			return "", err
		}
		names := sources()
		for line := range strings.Lines(string(table)) {
			at := mounts.Point(line)
			if at == "/" || slices.ContainsFunc(names, func(name string) bool { return rootplan.IsAtOrBeneath(at, name) || rootplan.IsAtOrBeneath(name, at) }) {
				h.mounts += line
				h.unfit = h.unfit || strings.HasPrefix(at, rootplan.OptDir+"/")
			}
		}
	}
	if h.unfit {
		return "", errNoBase
	}
	return h.mounts, nil
}

// describeCertificates appends what changes when the host's certificates do.
func describeCertificates(text []byte) []byte {
	for _, place := range cacerts.Places() {
		var stat unix.Stat_t
		if unix.Stat(place, &stat) == nil {
			text = fmt.Appendln(text, place, stat.Dev, stat.Ino, stat.Ctim.Nano())
		}
	}
	return text
}

// describeSettings appends what changes when one of the host's settings files does.
func describeSettings(text []byte) []byte {
	for _, file := range hostsettings.Files() {
		var stat unix.Stat_t
		if unix.Stat(file.Name, &stat) == nil {
			text = fmt.Appendln(text, file.Name, stat.Dev, stat.Ino, stat.Size, stat.Ctim.Nano())
		}
	}
	return text
}
