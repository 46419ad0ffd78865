// Package teller writes the reason for a network refusal to the stderr of the process that
// was refused, so that it shows in the output of whatever tool made the attempt. It runs
// in a sandbox's init, as the workload's user, on a thread that may trace the sandbox's
// processes.
package teller

import (
	"os"
	"time"

	"golang.org/x/sys/unix"

	"github.com/cordon/cordon/internal/model/initmsg"
	"github.com/cordon/cordon/internal/process/ipc"
)

const (
	// maxQueued bounds the refusals that wait to be told. Further ones are dropped.
	maxQueued = 32
	// maxWrites bounds the writes that are blocked on a stderr which nobody reads.
	maxWrites = 8
	// repeatAfter is how long a process is not told the same text again.
	repeatAfter = 10 * time.Second
	// maxRemembered bounds the texts that are remembered for that.
	maxRemembered = 256
	// writeWait is how long the next refusal waits for a write.
	writeWait = 100 * time.Millisecond
)

// A Teller tells refusals, one at a time.
type Teller struct {
	queue  chan job
	writes chan struct{}
	told   map[telling]time.Time
}

type job struct {
	refusal initmsg.Refusal
	done    []*os.File
}

type telling struct {
	pid  int
	text string
}

// New returns a Teller, which does nothing until Serve is called.
func New() *Teller {
	return &Teller{queue: make(chan job, maxQueued), writes: make(chan struct{}, maxWrites), told: map[telling]time.Time{}}
}

// Tell queues a refusal, and never waits. The files are closed once the refusal has been told
// or dropped. A nil Teller drops it.
func (t *Teller) Tell(r initmsg.Refusal, done []*os.File) {
	if t != nil {
		select {
		case t.queue <- job{r, done}:
			return
		default:
		}
	}
	ipc.CloseAll(done)
}

// Serve tells the queued refusals, for the life of the process.
func (t *Teller) Serve() {
	for j := range t.queue {
		if pid := ownerOf(socketsOf(j.refusal.Socket)); pid != 0 {
			t.tell(telling{pid, Text(j.refusal)})
		}
		ipc.CloseAll(j.done)
	}
}

func (t *Teller) tell(what telling) {
	if time.Since(t.told[what]) < repeatAfter || len(t.writes) == maxWrites {
		return
	}
	if len(t.told) == maxRemembered {
		clear(t.told)
	}
	t.told[what] = time.Now()
	stderr, err := stderrOf(what.pid)
	if err != nil {
		return
	}
	// The descriptor shares its flags with the process, so it cannot be made non-blocking.
	written := make(chan struct{})
	t.writes <- struct{}{}
	go func() {
		if takesMessages(stderr) {
			_, _ = unix.Write(stderr, []byte(what.text)) // The process's own message would be lost too.
		}
		_ = unix.Close(stderr)
		<-t.writes
		close(written)
	}()
	select {
	case <-written:
	case <-time.After(writeWait):
	}
}

// stderrOf returns a copy of a process's descriptor 2. Opening it through /proc would fail for
// a socket, and would not share a file's offset.
func stderrOf(pid int) (int, error) {
	process, err := unix.PidfdOpen(pid, 0)
	if err != nil {
		return -1, err
	}
	defer unix.Close(process)
	return unix.PidfdGetfd(process, unix.Stderr, 0)
}

// takesMessages reports whether a line of text belongs on fd. It does not on a terminal in raw
// mode, where a program draws the screen, nor on a network socket or a file of the kernel's,
// which a process that has closed its stderr may have there.
func takesMessages(fd int) bool {
	var file unix.Stat_t
	var filesystem unix.Statfs_t
	if unix.Fstat(fd, &file) != nil || unix.Fstatfs(fd, &filesystem) != nil {
		return false
	}
	switch file.Mode & unix.S_IFMT {
	case unix.S_IFIFO:
		return true
	case unix.S_IFREG:
		return filesystem.Type != unix.PROC_SUPER_MAGIC
	case unix.S_IFSOCK:
		domain, err := unix.GetsockoptInt(fd, unix.SOL_SOCKET, unix.SO_DOMAIN)
		return err == nil && domain == unix.AF_UNIX
	case unix.S_IFCHR:
		modes, err := unix.IoctlGetTermios(fd, unix.TCGETS)
		return err == nil && modes.Lflag&unix.ICANON != 0
	}
	return false
}
