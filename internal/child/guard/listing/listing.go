// Package listing edits what the workload reads from a directory. It runs in init, as the
// workload's user, on a thread that may trace the sandbox's processes.
//
// A mount cannot take a name out of a directory's listing. So where a deletion is held, the
// guard stops each thread that reads the directory, with ptrace, and edits the result.
//
// Trapping getdents64 in the filter would be simpler, but every sandbox would pay for it:
// git status took 1.5 times as long. Fanotify reports readers only while a listing needs editing.
package listing

import (
	"bytes"
	"encoding/binary"
	"errors"
	"fmt"
	"os"
	"strconv"
	"sync"
	"time"
	"unsafe"

	"golang.org/x/sys/unix"

	"github.com/cordon/cordon/internal/child/guard/fanevents"
	"github.com/cordon/cordon/internal/child/guard/fileops"
	"github.com/cordon/cordon/internal/child/guard/trapped"
	"github.com/cordon/cordon/internal/child/guard/view"
)

// Editor edits the listings of a set of directories.
type Editor struct {
	// TID is the thread that runs Serve, whose own reads are left alone. It must be set before Add.
	TID int

	// mu is the guard's lock, which protects proc, view, groups and what seenType reads.
	mu       sync.Locker
	proc     *trapped.Proc
	view     *view.View
	seenType func(name string) (fileType uint32, differs bool)
	// groups has a fanotify group for each mount that one of the directories is on.
	groups map[uint64]*os.File
	// dirs is the set of the directories' paths.
	dirs    sync.Map
	readers chan reader
}

// New returns an Editor with no directories. seenType returns the type of the file that the
// workload sees at a path, or 0 for none, and whether that file replaces the host's.
func New(mu sync.Locker, proc *trapped.Proc, v *view.View, seenType func(name string) (uint32, bool)) *Editor {
	return &Editor{mu: mu, proc: proc, view: v, seenType: seenType, groups: map[uint64]*os.File{}, readers: make(chan reader)}
}

// Add starts to edit the listings of dir. If that fails, the workload gets the host's
// listing. The caller holds mu.
func (l *Editor) Add(dir string) {
	var stat unix.Statx_t
	if unix.Statx(l.view.Root, "."+dir, 0, unix.STATX_MNT_ID, &stat) != nil {
		return
	}
	if l.dirs.Store(dir, nil); l.groups[stat.Mnt_id] != nil {
		return
	}
	if group, err := l.view.WatchReads(dir); err == nil {
		l.groups[stat.Mnt_id] = group
		go fanevents.Serve(group, l.handleRead)
	}
}

// maxListing bounds the bytes that one edited getdents64 adds to its buffer.
const maxListing = 64 << 10

// reader is a thread that is about to read an edited directory.
type reader struct {
	tid    int
	dir    string
	resume func()
}

// Stop ends all editing of listings. The caller holds mu.
func (l *Editor) Stop() {
	for _, group := range l.groups {
		go group.Close() // In the background, since closing a group takes milliseconds.
	}
	clear(l.groups)
	l.dirs.Clear()
}

// handleRead passes a read of an edited directory to Serve, and allows any other at once.
// It must not wait for mu.
func (l *Editor) handleRead(e fanevents.Event) {
	name, _ := fileops.Readlink(unix.AT_FDCWD, fileops.ProcLink(e.FD))
	if _, isEdited := l.dirs.Load(name); isEdited && e.TID > 0 && e.TID != l.TID {
		go func() { l.readers <- reader{e.TID, name, func() { e.Answer(true) }} }()
		return
	}
	if stat, _ := fileops.Stat(e.FD, ""); fileops.Type(&stat) != unix.S_IFDIR && name != "" {
		fanevents.IgnoreFilesIn(e.Group, fileops.Parent(name), unix.FAN_ACCESS_PERM)
	}
	e.Answer(true)
}

// Serve edits the result of each reader's getdents64. It runs on a thread that may trace
// the sandbox's processes.
func (l *Editor) Serve() {
	c := &trapped.Caller{Proc: l.proc}
	for r := range l.readers {
		c.TID = r.tid
		fd, address, size, err := pendingListing(r.tid)
		// The seize fails for a thread that a debugger traces already, which then gets the host's listing.
		if err == nil {
			err = unix.PtraceSeize(r.tid)
		}
		if err == nil {
			err = unix.PtraceInterrupt(r.tid)
		}
		if r.resume(); err != nil {
			continue
		}
		// Init's reaper may take the report of the stop, so poll the registers instead of waiting.
		var registers unix.PtraceRegs
		for unix.PtraceGetRegs(r.tid, &registers) != nil && err == nil {
			time.Sleep(20 * time.Microsecond)
			err = unix.PtraceInterrupt(r.tid)
		}
		if result := resultOf(&registers); err == nil && *result > 0 && *result <= uint64(size) { //nolint:gosec // It is positive.
			l.mu.Lock()
			if n, err := l.editListing(c, r.dir, fd, address, size, int(*result)); err == nil { //nolint:gosec // It is at most size.
				*result = uint64(n) //nolint:gosec // It is a length.
				_ = unix.PtraceSetRegs(r.tid, &registers)
			}
			c.EndCall()
			l.mu.Unlock()
		}
		_ = unix.PtraceDetach(r.tid) // It fails only if the thread has been killed.
	}
}

// pendingListing returns the arguments of the getdents64 in which the thread is waiting.
func pendingListing(tid int) (fd int, address uint64, size int, err error) {
	text := []byte("running")
	for try := 0; bytes.HasPrefix(text, []byte("running")) && err == nil && try < 1000; try++ {
		time.Sleep(time.Duration(try) * time.Microsecond)
		text, err = os.ReadFile("/proc/" + strconv.Itoa(tid) + "/syscall")
	}
	var number int
	var a [3]uint64
	if _, scanErr := fmt.Sscan(string(text), &number, &a[0], &a[1], &a[2]); err != nil || scanErr != nil || number != unix.SYS_GETDENTS64 || toInt(a[2]) <= 0 {
		return 0, 0, 0, errors.Join(err, trapped.ErrPass)
	}
	return toInt(a[0]), a[1], toInt(a[2]), nil
}

// editListing edits the first n bytes of the caller's buffer, and returns the new length. The
// kernel cuts a listing short when a stop is pending, so editListing reads the rest itself.
func (l *Editor) editListing(c *trapped.Caller, dir string, fd int, address uint64, size, n int) (int, error) {
	buffer := make([]byte, max(n, min(size, maxListing)))
	if err := c.Read(address, buffer[:n]); err != nil {
		return 0, err
	}
	// The duplicate shares the caller's file offset, so reading from it advances the caller's too.
	fd, err := c.Duplicate(fd)
	if err != nil {
		return 0, err
	}
	kept := len(l.editRecords(dir, buffer[:n]))
	for n > 0 {
		if n, _ = unix.Getdents(fd, buffer[kept:]); n > 0 {
			kept += len(l.editRecords(dir, buffer[kept:kept+n]))
		}
	}
	if kept == 0 {
		return 0, nil
	}
	local := []unix.Iovec{{Base: &buffer[0], Len: uint64(kept)}} //nolint:gosec // It is a length.
	return unix.ProcessVMWritev(c.TID, local, []unix.RemoteIovec{{Base: uintptr(address), Len: kept}}, 0)
}

// editRecords edits records of getdents64, in place. It trusts no length in
// them, since another thread of the workload's may have changed them.
func (l *Editor) editRecords(dir string, records []byte) []byte {
	const (
		sizeAt, typeAt, nameAt = unsafe.Offsetof(unix.Dirent{}.Reclen), unsafe.Offsetof(unix.Dirent{}.Type), int(unsafe.Offsetof(unix.Dirent{}.Name))
		typeShift              = 12
	)
	kept := records[:0]
	for len(records) > nameAt {
		size := int(binary.NativeEndian.Uint16(records[sizeAt:]))
		if size <= nameAt || size > len(records) {
			break
		}
		record := records[:size]
		records = records[size:]
		name, _, _ := bytes.Cut(record[nameAt:], []byte{0})
		if fileType, differs := l.seenType(dir + "/" + string(name)); differs {
			if fileType == 0 {
				continue
			}
			record[typeAt] = byte(fileType >> typeShift) //nolint:gosec // A type has four bits.
		}
		kept = append(kept, record...)
	}
	return kept
}

func toInt(argument uint64) int { return int(int32(argument)) } //nolint:gosec // The kernel truncates it too.
