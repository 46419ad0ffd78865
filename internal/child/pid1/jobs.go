package pid1

import (
	"os"
	"strings"
	"sync"
	"time"

	"golang.org/x/sys/unix"

	"github.com/cordon/cordon/internal/model/refusal"
	"github.com/cordon/cordon/internal/process/ipc"
)

// jobs are the commands as init knows them. Nothing here waits for the
// supervisor, which may be away for any time.
type jobs struct {
	// bell is an eventfd, which says that there is more to reap or to report.
	bell int
	// beforeExit runs before a command is reported to have ended.
	beforeExit func()
	// listener gets the calls in forbidden. It is -1 if the guard gets them, or nobody does.
	listener  int
	forbidden refusal.List
	// These belong to the main thread. starting have yet to reach their exec.
	starting  []*job
	polled    []unix.PollFd
	hasReaper bool
	reaperDue Instant

	// mu is held from a fork until its child is listed, and while reaping and
	// signalling, so that a pid always stands for the right command.
	mu sync.Mutex
	// byID has a command until the supervisor says that its result is safe, and
	// byPID until it is reaped.
	byID   map[uint64]*job
	byPID  map[int]*job
	outbox []report
}

type job struct {
	id  uint64
	pid int
	// child is nil once its start is known.
	child *child
	// start and exit are the two reports, each with a Kind once it is known.
	start, exit report
	// refused names the forbidden calls that it has made, each once.
	refused []string
	// disarm drops the deadline, if there is one.
	disarm func()
}

func newJobs(beforeExit func()) (*jobs, error) {
	bell, err := unix.Eventfd(0, unix.EFD_CLOEXEC|unix.EFD_NONBLOCK)
	return &jobs{
		bell: bell, beforeExit: beforeExit, listener: -1, forbidden: refusal.Calls(), byID: map[uint64]*job{}, byPID: map[int]*job{},
	}, os.NewSyscallError("eventfd", err)
}

func (js *jobs) post(r report) { js.outbox = append(js.outbox, r) }

// tell posts all that is known of j.
func (js *jobs) tell(j *job) {
	if j.start.Kind == 0 || js.byID[j.id] != j {
		return
	}
	js.post(j.start)
	if j.start.Kind == saidStarted && j.exit.Kind != 0 {
		js.post(j.exit)
	}
}

// start must run on the thread whose capability sets were emptied.
func (js *jobs) start(s spawner, id uint64, program *Program, files []*os.File) {
	var killSwitch *os.File
	if last := len(files) - 1; program.Deadline != 0 && last >= 0 {
		files, killSwitch = files[:last], files[last]
	}
	defer ipc.CloseAll(files)

	js.mu.Lock()
	defer js.mu.Unlock()
	j := &job{id: id}
	js.byID[id] = j
	child, failure := s.spawn(program, files)
	if failure != nil {
		_ = killSwitch.Close()
		js.started(j, failure)
		return
	}
	j.pid, js.byPID[child.pid] = child.pid, j
	if killSwitch != nil {
		j.disarm = arm(killSwitch, program.Deadline)
	}
	// The child may be stopped before its exec, so nothing here waits for it.
	j.child, js.starting = child, append(js.starting, j)
	if !js.hasReaper {
		js.reaperDue = Now().Add(reaperAfter)
	}
}

// arm keeps a timeout while there is no supervisor to do so.
func arm(killSwitch *os.File, deadline Instant) (disarm func()) {
	timer := time.AfterFunc(deadline.Sub(Now()), func() { _, _ = killSwitch.WriteString("1") })
	return func() {
		timer.Stop()
		_ = killSwitch.Close()
	}
}

func (js *jobs) started(j *job, failure *StartError) {
	j.start = report{Kind: saidStarted, ID: j.id, Number: uint64(j.pid)}
	if failure != nil {
		j.start = report{Kind: saidFailed, ID: j.id, Number: uint64(failure.Code), Text: failure.Message}
	}
	js.tell(j)
}

// reapBatch keeps a storm of orphans from starving the supervisor's requests.
const reapBatch = 256

// reap reports whether it has left the main thread anything to do.
func (js *jobs) reap() (more bool) {
	js.mu.Lock()
	defer js.mu.Unlock()
	for range reapBatch {
		var status unix.WaitStatus
		pid, err := unix.Wait4(-1, &status, unix.WNOHANG|unix.WALL, nil)
		if err != nil || pid == 0 {
			return more
		}
		j := js.byPID[pid]
		// A child that asked to be traced by its parent reports stops too.
		if j == nil || !status.Exited() && !status.Signaled() {
			continue
		}
		delete(js.byPID, pid)
		if j.disarm != nil {
			j.disarm()
		}
		j.exit = report{Kind: saidExited, ID: j.id, Number: uint64(status), At: Now(), Text: strings.Join(j.refused, " ")}
		if j.start.Kind == saidStarted && js.byID[j.id] == j {
			js.post(j.exit)
			more = true
		}
	}
	return true
}

func (js *jobs) signal(id uint64, sig unix.Signal) {
	js.mu.Lock()
	defer js.mu.Unlock()
	if j := js.byID[id]; j != nil && js.byPID[j.pid] == j {
		// It fails only if the group is already gone.
		_ = unix.Kill(-j.pid, sig)
	}
}

func (js *jobs) forget(ids []uint64) {
	js.mu.Lock()
	defer js.mu.Unlock()
	for _, id := range ids {
		delete(js.byID, id)
	}
}

func (js *jobs) recall(nonce uint64, ids []uint64) {
	js.mu.Lock()
	defer js.mu.Unlock()
	known := js.byID
	js.byID, js.outbox = map[uint64]*job{}, nil
	js.post(report{Kind: saidRecalling, ID: nonce})
	for _, id := range ids {
		if j := known[id]; j != nil {
			js.byID[id] = j
			js.tell(j)
		} else {
			js.post(report{Kind: saidUnknown, ID: id})
		}
	}
	js.post(report{Kind: saidRecalled, ID: nonce})
}
