package pid1

import (
	"os"
	"strings"
	"sync"
	"time"

	"golang.org/x/sys/unix"

	"github.com/cordon/cordon/internal/model/initmsg"
	"github.com/cordon/cordon/internal/process/ipc"
)

// jobs tracks the commands that init has started. No method waits for the
// supervisor, which may be down for any length of time.
type jobs struct {
	// wakeFD is an eventfd that wakes the main thread when there is more to reap or to report.
	wakeFD int
	// beforeExit runs before a command is reported to have ended.
	beforeExit func()
	// Only the main thread uses these. starting are the jobs that have yet to reach their exec.
	starting  []*job
	polled    []unix.PollFd
	hasReaper bool
	reaperDue initmsg.Instant

	// mu is held from a fork until its child is listed, and while reaping and
	// signalling, so that a pid always stands for the right command.
	mu sync.Mutex
	// byID holds a command until the supervisor has stored its result, and byPID until the command
	// is reaped.
	byID   map[uint64]*job
	byPID  map[int]*job
	outbox []initmsg.Report
}

type job struct {
	id  uint64
	pid int
	// child is nil once the command has reached its exec or failed to.
	child *child
	// start and exit are the two reports, each with a Kind once it is known.
	start, exit initmsg.Report
	// refused names the forbidden calls that the command has made, each once.
	refused []string
	// cancelDeadline drops the deadline, if there is one.
	cancelDeadline func()
}

func newJobs(beforeExit func()) (*jobs, error) {
	wakeFD, err := unix.Eventfd(0, unix.EFD_CLOEXEC|unix.EFD_NONBLOCK)
	return &jobs{
		wakeFD: wakeFD, beforeExit: beforeExit, byID: map[uint64]*job{}, byPID: map[int]*job{},
	}, os.NewSyscallError("eventfd", err)
}

// post queues a report. The caller holds mu.
func (js *jobs) post(r initmsg.Report) { js.outbox = append(js.outbox, r) }

// postAll queues every report that j has so far. The caller holds mu.
func (js *jobs) postAll(j *job) {
	if j.start.Kind == 0 || js.byID[j.id] != j {
		return
	}
	js.post(j.start)
	if j.start.Kind == initmsg.ReportStarted && j.exit.Kind != 0 {
		js.post(j.exit)
	}
}

// start forks a command. It must run on the main thread, whose capability sets were emptied.
func (js *jobs) start(s spawner, id uint64, program *initmsg.Program, files []*os.File) {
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
		j.cancelDeadline = killAt(killSwitch, program.Deadline)
	}
	// The child may be stopped before its exec, so nothing here waits for it.
	j.child, js.starting = child, append(js.starting, j)
	if !js.hasReaper {
		js.reaperDue = initmsg.Now().Add(reaperAfter)
	}
}

// killAt writes to a cgroup.kill file at the deadline, which enforces a timeout while no
// supervisor runs.
func killAt(killSwitch *os.File, deadline initmsg.Instant) (cancelDeadline func()) {
	timer := time.AfterFunc(deadline.Sub(initmsg.Now()), func() { _, _ = killSwitch.WriteString("1") })
	return func() {
		timer.Stop()
		_ = killSwitch.Close()
	}
}

// started records and reports the outcome of a start. The caller holds mu.
func (js *jobs) started(j *job, failure *initmsg.StartError) {
	j.start = initmsg.Report{Kind: initmsg.ReportStarted, ID: j.id, Number: uint64(j.pid)}
	if failure != nil {
		j.start = initmsg.Report{Kind: initmsg.ReportFailed, ID: j.id, Number: uint64(failure.Code), Text: failure.Message}
	}
	js.postAll(j)
}

// reapBatch keeps a storm of orphans from starving the supervisor's requests.
const reapBatch = 256

// reap collects children that have ended. It returns true if there are reports to send or more
// children to reap.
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
		if j.cancelDeadline != nil {
			j.cancelDeadline()
		}
		j.exit = initmsg.Report{Kind: initmsg.ReportExited, ID: j.id, Number: uint64(status), At: initmsg.Now(), Text: strings.Join(j.refused, " ")}
		if j.start.Kind == initmsg.ReportStarted && js.byID[j.id] == j {
			js.post(j.exit)
			more = true
		}
	}
	return true
}

// signal signals a command's process group. userns is nil unless commands are root.
func (js *jobs) signal(id uint64, sig unix.Signal, userns *userNamespace) {
	js.mu.Lock()
	defer js.mu.Unlock()
	if j := js.byID[id]; j != nil && js.byPID[j.pid] == j {
		// Init can signal only the processes that are root, and not those of the namespace's other users.
		if userns != nil {
			userns.signal(j.pid, sig)
			return
		}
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

// recall answers a new supervisor's RequestRecall. It forgets all commands but ids, and queues
// the reports on those again.
func (js *jobs) recall(nonce uint64, ids []uint64) {
	js.mu.Lock()
	defer js.mu.Unlock()
	known := js.byID
	js.byID, js.outbox = map[uint64]*job{}, nil
	js.post(initmsg.Report{Kind: initmsg.ReportRecalling, ID: nonce})
	for _, id := range ids {
		if j := known[id]; j != nil {
			js.byID[id] = j
			js.postAll(j)
		} else {
			js.post(initmsg.Report{Kind: initmsg.ReportUnknown, ID: id})
		}
	}
	js.post(initmsg.Report{Kind: initmsg.ReportRecalled, ID: nonce})
}
