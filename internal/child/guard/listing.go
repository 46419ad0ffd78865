package guard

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

	"github.com/cordon/cordon/internal/model/guardmsg"
	"github.com/cordon/cordon/internal/process/ipc"
)

// No mount changes what a directory lists. So where a deletion is held, the guard stops
// each thread that reads the directory, as a debugger would, and edits the result.
//
// Trapping getdents64 in the filter would be simpler, but every sandbox would pay for it:
// git status took 1.5 times as long. Fanotify reports readers only while there is a need.

const maxListing = 64 << 10

// listings are the directories whose listings are wrong for the workload.
type listings struct {
	// dirs is a set of paths. It is read without the guard's lock.
	dirs sync.Map
	// groups has a fanotify group for each mount that one of them is on.
	groups  map[uint64]*os.File
	readers chan reader
	// tid is the thread that edits the results.
	tid int
}

// reader is a thread that is about to read one of those directories.
type reader struct {
	tid    int
	dir    string
	resume func()
}

// isMislisted reports whether the host's directory has the wrong name or type for an entry.
func (e *entry) isMislisted() bool { return e.fileType != e.hostType }

// relist sees to the listing of an entry's directory. Without fanotify it stays the host's.
func (g *Guard) relist(e *entry) {
	l, dir := &g.listings, parent(e.path)
	var stat unix.Statx_t
	if !e.isMislisted() || l.readers == nil || unix.Statx(g.view, "."+dir, 0, unix.STATX_MNT_ID, &stat) != nil {
		return
	}
	if l.dirs.Store(dir, nil); l.groups[stat.Mnt_id] != nil {
		return
	}
	_, files, err := g.supervisor.askForFiles(func(r *guardmsg.Request) ([]*os.File, error) {
		r.Op = guardmsg.WatchReads
		handle, err := openHandle(g.view, "."+dir)
		return []*os.File{handle}, err
	})
	defer ipc.CloseAll(files)
	if err != nil || len(files) != 1 {
		return
	}
	if group, err := takeGroup(files[0]); err == nil {
		l.groups[stat.Mnt_id] = group
		go readEvents(group, g.noteRead)
	}
}

// stopRelisting is for when no entry needs it.
func (l *listings) stopRelisting() {
	for _, group := range l.groups {
		go group.Close() // It takes the kernel some milliseconds.
	}
	clear(l.groups)
	l.dirs.Clear()
}

// noteRead lets every read go ahead, in the end. It must not wait for the guard's lock.
func (g *Guard) noteRead(e event) {
	l := &g.listings
	name, _ := readlink(unix.AT_FDCWD, ownLink(e.fd))
	if _, isWrong := l.dirs.Load(name); isWrong && e.tid > 0 && e.tid != l.tid {
		go func() { l.readers <- reader{e.tid, name, func() { e.answer(true) }} }()
		return
	}
	if stat, _ := statAt(e.fd, ""); typeOf(&stat) != unix.S_IFDIR && name != "" {
		ignoreFilesIn(e.group, parent(name), unix.FAN_ACCESS_PERM)
	}
	e.answer(true)
}

// serveReaders runs on a thread that may trace the sandbox's processes.
func (g *Guard) serveReaders() {
	c := &call{guard: g}
	for r := range g.listings.readers {
		c.tid = r.tid
		fd, address, size, err := c.pendingListing()
		// A thread that has a debugger already keeps the host's listing.
		if err == nil {
			err = unix.PtraceSeize(r.tid)
		}
		if err == nil {
			err = unix.PtraceInterrupt(r.tid)
		}
		if r.resume(); err != nil {
			continue
		}
		// Init's reaper may take the report of the stop, so this asks until there has been one.
		var registers unix.PtraceRegs
		for unix.PtraceGetRegs(r.tid, &registers) != nil && err == nil {
			time.Sleep(20 * time.Microsecond)
			err = unix.PtraceInterrupt(r.tid)
		}
		if result := resultOf(&registers); err == nil && *result > 0 && *result <= uint64(size) { //nolint:gosec // It is positive.
			g.mu.Lock()
			if n, err := c.editListing(r.dir, fd, address, size, int(*result)); err == nil { //nolint:gosec // It is at most size.
				*result = uint64(n) //nolint:gosec // It is a length.
				_ = unix.PtraceSetRegs(r.tid, &registers)
			}
			c.finish()
			g.mu.Unlock()
		}
		_ = unix.PtraceDetach(r.tid) // It fails only if the thread has been killed.
	}
}

// pendingListing returns the arguments of the getdents64 in which the thread is waiting.
func (c *call) pendingListing() (fd int, address uint64, size int, err error) {
	text := []byte("running")
	for try := 0; bytes.HasPrefix(text, []byte("running")) && err == nil && try < 1000; try++ {
		time.Sleep(time.Duration(try) * time.Microsecond)
		text, err = os.ReadFile("/proc/" + strconv.Itoa(c.tid) + "/syscall")
	}
	var number int
	var a [3]uint64
	if _, scanErr := fmt.Sscan(string(text), &number, &a[0], &a[1], &a[2]); err != nil || scanErr != nil || number != unix.SYS_GETDENTS64 || integer(a[2]) <= 0 {
		return 0, 0, 0, errors.Join(err, errPass)
	}
	return integer(a[0]), a[1], integer(a[2]), nil
}

// editListing corrects the first n bytes of the caller's buffer, and returns their new
// number. It reads on where the kernel has stopped, which for the sake of the stop is early.
func (c *call) editListing(dir string, fd int, address uint64, size, n int) (int, error) {
	buffer := make([]byte, max(n, min(size, maxListing)))
	if err := c.read(address, buffer[:n]); err != nil {
		return 0, err
	}
	// The two descriptors share their position.
	fd, err := c.duplicate(fd)
	if err != nil {
		return 0, err
	}
	kept := len(c.guard.correct(dir, buffer[:n]))
	for n > 0 {
		if n, _ = unix.Getdents(fd, buffer[kept:]); n > 0 {
			kept += len(c.guard.correct(dir, buffer[kept:kept+n]))
		}
	}
	if kept == 0 {
		return 0, nil
	}
	local := []unix.Iovec{{Base: &buffer[0], Len: uint64(kept)}} //nolint:gosec // It is a length.
	return unix.ProcessVMWritev(c.tid, local, []unix.RemoteIovec{{Base: uintptr(address), Len: kept}}, 0)
}

// correct rewrites records of getdents64 in place. Another thread may have scribbled on them.
func (g *Guard) correct(dir string, records []byte) []byte {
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
		if e := g.entries[dir+"/"+string(name)]; e != nil {
			if e.kind == kindDeleted {
				continue
			}
			record[typeAt] = byte(e.fileType >> typeShift) //nolint:gosec // A type has four bits.
		}
		kept = append(kept, record...)
	}
	return kept
}
