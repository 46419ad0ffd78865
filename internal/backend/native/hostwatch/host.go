// Package hostwatch follows the host's mounts and files that a spare's root is made from,
// so that a spare which no longer matches them is not used. It runs in the supervisor, as root.
package hostwatch

import (
	"errors"
	"fmt"
	"os"
	"slices"
	"strings"
	"sync"
	"time"

	"golang.org/x/sys/unix"

	"github.com/cordon/cordon/internal/model/cacerts"
	"github.com/cordon/cordon/internal/model/passwd"
	"github.com/cordon/cordon/internal/model/rootplan"
	"github.com/cordon/cordon/internal/process/hostsettings"
	"github.com/cordon/cordon/internal/process/mounts"
)

// errNoBase is for a host on which no root can be built before its account is known, since the
// account decides which mounts beneath /opt are shown.
var errNoBase = errors.New("something is mounted beneath " + rootplan.OptDir)

// Host watches the parts of the host that a base is made from. A base is the root that a spare
// init has built. Host is safe for concurrent use.
type Host struct {
	// Both are the mount table. The kernel reports a change once to each open file, so Follow
	// waits on one and relevantMounts polls the other.
	waited *os.File
	polled int
	files  fileWatch

	mu     sync.Mutex
	closed bool
	// mounts has the lines of the mount table that concern a base. It is empty until the table has
	// been read.
	mounts     string
	mountInOpt bool
	// changes counts the changes of the whole table.
	changes uint64
}

// Open returns a Host, which the caller closes.
func Open() (*Host, error) {
	waited, err := os.Open(mounts.Table)
	if err != nil {
		return nil, err
	}
	polled, err := unix.Open(mounts.Table, unix.O_RDONLY|unix.O_CLOEXEC, 0)
	if err != nil {
		return nil, errors.Join(&os.PathError{Op: "open", Path: mounts.Table, Err: err}, waited.Close())
	}
	return &Host{waited: waited, polled: polled, files: fileWatch{list: copiedFiles}}, nil
}

// Close ends Follow, and makes Sources fail.
func (h *Host) Close() error {
	h.mu.Lock()
	h.closed = true
	err := unix.Close(h.polled)
	h.mu.Unlock()
	return errors.Join(err, h.waited.Close())
}

// Changes returns a number that stays the same for as long as no mount comes or goes.
func (h *Host) Changes() uint64 {
	_, _ = h.relevantMounts() // Only its count is wanted.
	h.mu.Lock()
	defer h.mu.Unlock()
	return h.changes
}

// Follow calls changed at once, and then whenever the host's mounts change, until Close.
func (h *Host) Follow(changed func()) {
	if raw, err := h.waited.SyscallConn(); err == nil {
		_ = raw.Read(func(uintptr) bool { changed(); return false }) // It fails when it is closed.
	}
}

// mountedPaths returns the host's paths that are mounted in a base.
func mountedPaths() []string {
	return slices.Concat(rootplan.SystemDirs(), rootplan.Devices(), []string{rootplan.CPUDir, "/etc", rootplan.OptDir})
}

// Sources describes the mounts and files that a base would now be made from, or says why there can
// be none. A base is stale once the description has changed.
func (h *Host) Sources() (string, error) {
	table, err := h.relevantMounts()
	if err != nil {
		return "", err
	}
	text := []byte(table)
	for _, name := range mountedPaths() {
		var stat unix.Stat_t
		_ = unix.Lstat(name, &stat) // What is missing is all zeros.
		if name != rootplan.OptDir && stat.Mode&unix.S_IFMT != unix.S_IFLNK {
			// A bind mount shows later changes, so they do not make a base stale.
			stat.Ctim = unix.Timespec{}
		}
		text = fmt.Appendln(text, stat.Ino, stat.Mode, stat.Ctim.Nano())
	}
	return string(text) + h.files.describe(time.Now()), nil
}

// relevantMounts returns h.mounts, and first reads the table again if it has changed.
func (h *Host) relevantMounts() (string, error) {
	h.mu.Lock()
	defer h.mu.Unlock()
	if h.closed {
		return "", os.ErrClosed
	}
	changes, err := unix.Poll([]unix.PollFd{{Fd: int32(h.polled), Events: unix.POLLPRI}}, 0) //nolint:gosec // A descriptor is a C int.
	if changes != 0 || err != nil || h.mounts == "" {
		h.mounts, h.mountInOpt, h.changes = "", false, h.changes+1
		table, err := os.ReadFile(mounts.Table)
		if err != nil {
			return "", err
		}
		names := mountedPaths()
		for line := range strings.Lines(string(table)) {
			at := mounts.Point(line)
			if at == "/" || slices.ContainsFunc(names, func(name string) bool { return rootplan.IsAtOrBeneath(at, name) || rootplan.IsAtOrBeneath(name, at) }) {
				h.mounts += line
				h.mountInOpt = h.mountInOpt || strings.HasPrefix(at, rootplan.OptDir+"/")
			}
		}
	}
	if h.mountInOpt {
		return "", errNoBase
	}
	return h.mounts, nil
}

// copiedFiles lists the accounts, certificates and settings files that a base may hold copies of,
// and the directories whose entries decide that list.
func copiedFiles() (files, dirs []string) {
	files = append(cacerts.Places(), passwd.UsersFile, passwd.GroupsFile, passwd.SettingsFile)
	for _, file := range hostsettings.Files() {
		files = append(files, file.Name)
	}
	return files, hostsettings.Dirs()
}
