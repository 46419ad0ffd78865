package guest

import (
	"errors"
	"maps"
	"slices"
	"sync"
	"time"

	"golang.org/x/sys/unix"

	"github.com/cordon/cordon/internal/child/mux"
	"github.com/cordon/cordon/internal/child/program"
	"github.com/cordon/cordon/internal/model/guestmsg"
	"github.com/cordon/cordon/internal/model/initmsg"
)

// job is a command, from its start until the supervisor has stored its result. Its methods accept nil,
// since a request may name one that is forgotten.
type job struct {
	id      uint64
	group   *group
	streams *streams
	// launched is closed when pid is known, or the start has failed.
	launched chan struct{}
	pid      int

	mu sync.Mutex
	// host gets the reports, which are kept for the bridge of a restored copy.
	host          *mux.Messages
	reports       []guestmsg.Report
	killed, ended bool
	// signals came before the start.
	signals []unix.Signal
	// oomKills is counted by watchMemory.
	oomKills uint64
}

func (g *guest) job(id uint64) *job {
	g.mu.Lock()
	defer g.mu.Unlock()
	return g.jobs[id]
}

func (g *guest) allJobs() []*job {
	g.mu.Lock()
	defer g.mu.Unlock()
	return slices.Collect(maps.Values(g.jobs))
}

func failure(id uint64, why *initmsg.StartError) guestmsg.Report {
	return guestmsg.Report{Kind: guestmsg.Failed, ID: id, Number: uint64(why.Code), Text: why.Message} //nolint:gosec // It is an exit code.
}

func (g *guest) start(host *mux.Messages, req *guestmsg.Request, channels [3]*mux.Channel) {
	j := &job{id: req.ID, host: host, launched: make(chan struct{})}
	var err error
	if j.group, err = g.groups.add(req.Program.Terminal); err == nil {
		j.streams, err = openStreams(req, g.setup.Root.HasDisk())
	}
	if err != nil {
		closeAll(channels)
		j.group.release()
		host.Send(failure(j.id, program.Failed("%v", err)))
		return
	}
	g.mu.Lock()
	g.jobs[j.id] = j
	g.mu.Unlock()
	j.streams.attach(channels, [2]uint64{})
	go func() {
		defer close(j.launched)
		pid, why := g.spawner.command(&req.Program, j.streams.child, j.group, j.exited)
		j.streams.started()
		j.mu.Lock()
		defer j.mu.Unlock()
		if why != nil {
			j.ended = true
			j.streams.finish()
			j.report(failure(j.id, why))
			return
		}
		j.pid = pid
		j.report(guestmsg.Report{Kind: guestmsg.Started, ID: j.id, Number: uint64(pid)}) //nolint:gosec // It is positive.
		for _, sig := range j.signals {
			_ = unix.Kill(-pid, sig) // It fails only if the group is gone.
		}
	}()
}

// resume gives a command of a restored guest to the new bridge.
func (g *guest) resume(host *mux.Messages, req *guestmsg.Request, channels [3]*mux.Channel) {
	j := g.job(req.ID)
	if j == nil {
		closeAll(channels)
		host.Send(failure(req.ID, program.Failed("it had not started when the sandbox's memory was saved")))
		return
	}
	j.streams.attach(channels, req.Offsets)
	j.mu.Lock()
	defer j.mu.Unlock()
	j.host = host
	for _, r := range j.reports {
		host.Send(r)
	}
}

// report sends a report. The caller holds mu.
func (j *job) report(r guestmsg.Report) {
	j.reports = append(j.reports, r)
	j.host.Send(r)
}

func (j *job) exited(status unix.WaitStatus, own *unix.Rusage) {
	<-j.launched
	j.mu.Lock()
	j.ended = true
	killed := j.killed
	j.mu.Unlock()
	if killed {
		j.group.kill()
	}
	j.streams.finish()
	g := j.group
	//nolint:gosec // None is negative.
	usage := guestmsg.Usage{
		UserCPU:         max(time.Duration(g.cpuacct.number(g.name+"/cpuacct.usage_user")), time.Duration(own.Utime.Nano())),
		SystemCPU:       max(time.Duration(g.cpuacct.number(g.name+"/cpuacct.usage_sys")), time.Duration(own.Stime.Nano())),
		PeakMemoryBytes: uint64(own.Maxrss) << 10,
		Pids:            uint64(len(g.job.numbers(g.name + "/tasks"))),
	}
	j.mu.Lock()
	defer j.mu.Unlock()
	if usage.OOMKills = j.oomKills; status != 0 && g.isAtPidLimit() {
		usage.PidLimitHits = 1
	}
	j.report(guestmsg.Report{Kind: guestmsg.Exited, ID: j.id, Number: uint64(status), Usage: usage})
}

// signal signals the command's process group, unless the command has ended.
func (j *job) signal(sig unix.Signal) {
	if j == nil {
		return
	}
	j.mu.Lock()
	defer j.mu.Unlock()
	switch {
	case j.ended:
	case j.pid == 0:
		j.signals = append(j.signals, sig)
	default:
		_ = unix.Kill(-j.pid, sig) // It fails only if the group is gone.
	}
}

// kill begins to kill the command's whole tree. The command's end is reported after that.
func (j *job) kill() {
	if j == nil {
		return
	}
	j.mu.Lock()
	defer j.mu.Unlock()
	j.killed = true
	go func() {
		j.group.kill() // This ends a child that is stuck before its exec.
		<-j.launched
		j.group.kill()
	}()
}

func (j *job) resize(size unix.Winsize) error {
	if j == nil {
		return nil
	}
	return j.streams.resize(size)
}

// forget drops the commands that match, and kills those of them that still run. The background jobs of the others go on.
func (g *guest) forget(matches func(id uint64) bool) {
	for _, j := range g.allJobs() {
		if !matches(j.id) {
			continue
		}
		g.mu.Lock()
		delete(g.jobs, j.id)
		g.mu.Unlock()
		j.mu.Lock()
		running := !j.ended
		j.mu.Unlock()
		if running {
			j.kill()
		}
		go func() {
			<-j.launched
			j.group.release()
		}()
	}
}

func (g *guest) retain(ids []uint64) {
	g.forget(func(id uint64) bool { return !slices.Contains(ids, id) })
}

// terminate asks every process to exit, as a shutdown does, and waits until none is left.
func (g *guest) terminate() error {
	g.groups.mu.Lock()
	groups := slices.Clone(g.groups.lingering)
	g.groups.mu.Unlock()
	for _, j := range g.allJobs() {
		groups = append(groups, j.group)
	}
	err := unix.Kill(-1, unix.SIGTERM)
	// A shell on a terminal ignores SIGTERM.
	for _, group := range slices.DeleteFunc(groups, func(g *group) bool { return !g.terminal }) {
		for _, pid := range group.processes() {
			_ = unix.Kill(pid, unix.SIGHUP) // It may be gone.
		}
	}
	for ; !errors.Is(err, unix.ESRCH); err = unix.Kill(-1, 0) {
		time.Sleep(5 * time.Millisecond)
	}
	return nil
}
