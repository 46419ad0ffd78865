// Package recorder writes the guard's part of a sandbox's journal. It runs in init, as the workload's user.
//
// The guard makes each call that changes a name, and reports it here. It does not see writes to open
// files. But each such file is on the guard's own mount of the workspace, through which nobody else
// writes, so fanotify reports just the workload's writes.
package recorder

import (
	"errors"
	"os"
	"sync"
	"time"
	"unsafe"

	"golang.org/x/sys/unix"

	"github.com/cordon/cordon/internal/child/guard/fanevents"
	"github.com/cordon/cordon/internal/child/guard/fileops"
	"github.com/cordon/cordon/internal/model/guardmsg"
	"github.com/cordon/cordon/internal/model/journal"
	"github.com/cordon/cordon/internal/process/ipc"
)

// pause is the time between two looks at a busy workload's writes. The kernel merges each file's events meanwhile.
const pause = 10 * time.Millisecond

// Recorder is one sandbox's. A nil Recorder records nothing. The caller of each method holds the guard's lock.
type Recorder struct {
	workspace string
	file      int
	// writes is the fanotify group, and writesFD its descriptor.
	writes   *os.File
	writesFD int
	// room is how many more bytes may be written.
	room int
	// call has the changes of the call that is under way.
	call []journal.Change
	line []byte
}

// Start begins a journal, if config has one. It must be called as root, in the guard's mount namespace. lock is the guard's.
func Start(config *guardmsg.Config, files ipc.Files, lock sync.Locker) (r *Recorder, err error) {
	for _, t := range config.Trees {
		if t.Workspace && t.Guarded && config.Journal != 0 && config.Writes != 0 {
			r = &Recorder{workspace: t.Target, room: journal.MaxBytes}
		}
	}
	if r == nil {
		return nil, nil //nolint:nilnil // A nil Recorder is valid.
	}
	if r.file, err = unix.FcntlInt(files.Get(config.Journal).Fd(), unix.F_DUPFD_CLOEXEC, 0); err != nil {
		return nil, err
	}
	if r.writes, err = fanevents.TakeGroup(files.Get(config.Writes)); err != nil {
		return nil, err
	}
	// Writes through mmap raise no event before the file is closed.
	if err := fanevents.Mark(r.writes, unix.FAN_MARK_ADD|unix.FAN_MARK_MOUNT, unix.FAN_MODIFY|unix.FAN_CLOSE_WRITE, r.workspace); err != nil {
		return nil, err
	}
	raw, err := r.writes.SyscallConn()
	if err == nil {
		err = raw.Control(func(fd uintptr) { r.writesFD = int(fd) })
	}
	if err != nil {
		return nil, err
	}
	r.write(journal.Record{Kind: journal.Guarded}.Append(nil))
	go raw.Read(func(uintptr) bool { //nolint:errcheck // It lasts as long as init.
		lock.Lock()
		r.CatchUp()
		lock.Unlock()
		time.Sleep(pause)
		return false
	})
	return r, nil
}

// CatchUp records the writes so far. It must come between a call's look at a file and its change to it. Any
// sooner, it could miss a write that the call has seen. Any later, the call's own O_TRUNC would be recorded first.
func (r *Recorder) CatchUp() {
	if r == nil {
		return
	}
	var events [32]unix.FanotifyEventMetadata
	const size = int(unsafe.Sizeof(events[0]))
	// The bound keeps a workload that never stops writing from holding the lock.
	for range 64 {
		n, err := unix.Read(r.writesFD, unsafe.Slice((*byte)(unsafe.Pointer(&events[0])), len(events)*size))
		if errors.Is(err, unix.EAGAIN) {
			return
		}
		r.line = r.line[:0]
		for _, e := range events[:max(n, 0)/size] {
			if stat, err := fileops.Stat(int(e.Fd), ""); err == nil && stat.Nlink > 0 {
				kind := journal.Write
				if e.Mask&unix.FAN_CLOSE_WRITE != 0 {
					kind = journal.Close
				}
				r.line = journal.Record{Kind: kind, Changes: []journal.Change{{After: versionOf(&stat)}}}.Append(r.line)
			}
			_ = unix.Close(int(e.Fd))
		}
		if r.write(r.line); err == nil && n < len(events)*size {
			return
		}
	}
}

// Note adds a name to the record of the present call, once that has been made. path is the name's path
// inside, dir its open directory, and before what the call found there.
func (r *Recorder) Note(path string, dir int, before *unix.Statx_t) {
	if r == nil || !fileops.Within(r.workspace, path) {
		return
	}
	_, name := fileops.Split(path)
	if after, err := fileops.Stat(dir, name); err == nil {
		r.call = append(r.call, journal.Change{Path: "." + path[len(r.workspace):], Before: versionOf(before), After: versionOf(&after)})
	}
}

// EndCall records the present call, if it has changed something or has opened a file for writing.
func (r *Recorder) EndCall(opened bool) {
	if r == nil {
		return
	}
	for _, change := range r.call {
		if opened || change.Before != change.After {
			r.line = journal.Record{Kind: journal.Call, Changes: r.call}.Append(r.line[:0])
			r.write(r.line)
			break
		}
	}
	r.call = r.call[:0]
}

// write appends to the journal. A journal with a gap would mislead, so after a failure it is emptied.
func (r *Recorder) write(lines []byte) {
	if r.room < 0 || len(lines) == 0 {
		return
	}
	if r.room -= len(lines); r.room < 0 {
		lines = journal.Record{Kind: journal.Full}.Append(nil)
	}
	if n, _ := unix.Write(r.file, lines); n != len(lines) {
		r.room = -1
		_ = unix.Ftruncate(r.file, 0)
	}
}

func versionOf(stat *unix.Statx_t) journal.Version {
	return journal.NewVersion(stat.Ino, uint32(stat.Mode), int64(stat.Size), stat.Mtime.Sec*1e9+int64(stat.Mtime.Nsec)) //nolint:gosec // It is an off_t.
}
