package native

import (
	"context"
	"errors"
	"fmt"
	"maps"
	"os"
	"slices"
	"time"

	"github.com/dustin/go-humanize"
	"golang.org/x/sys/unix"

	"github.com/cordon/cordon/internal/backend"
	"github.com/cordon/cordon/internal/backend/native/initproc"
	"github.com/cordon/cordon/internal/cgroup"
	"github.com/cordon/cordon/internal/model/advice"
	"github.com/cordon/cordon/internal/model/errdefs"
	"github.com/cordon/cordon/internal/model/initmsg"
)

const (
	// initPatience is how long init may take to answer for a command that is to be killed.
	initPatience = 30 * time.Second
	killTimeout  = 30 * time.Second
)

// process is a command that init starts, in a cgroup of its own. Killing it goes
// through that cgroup, and does not depend on init.
type process struct {
	instance *instance
	id       uint64
	backend.Timing
	leaf       *cgroup.Leaf
	hitsBefore uint64
	// placement is open from NewProcess until Start, which sets command.
	placement cgroup.Placement
	command   *initproc.Command
}

func (i *instance) Ptmx() string { return i.init.Proc("root/dev/pts/ptmx") }

func (i *instance) Discard(outputs []*os.File) {
	_ = i.init.Discard(outputs) // It fails only if the sandbox is gone, and the writers with it.
}

func (i *instance) NewProcess(id uint64, timing backend.Timing) (_ backend.Process, err error) {
	p := &process{instance: i, id: id, Timing: timing}
	if p.hitsBefore, err = i.cgroup.PidLimitHits(); err != nil {
		return nil, err
	}
	if p.leaf, p.placement, err = i.leaves.take(i.cgroup); err != nil {
		return nil, err
	}
	return p, nil
}

func (i *instance) Recall(ctx context.Context, unfinished map[uint64]backend.Recalled) (map[uint64]backend.Process, error) {
	commands, err := i.init.Recall(ctx, slices.Sorted(maps.Keys(unfinished)))
	if err != nil {
		return nil, err
	}
	found := map[uint64]backend.Process{}
	for id, r := range unfinished {
		p := &process{instance: i, id: id, Timing: r.Timing, leaf: i.cgroup.AdoptLeaf(r.Group), hitsBefore: r.PidLimitHits, command: commands[id]}
		if p.command != nil {
			found[id] = p
			continue
		}
		// Init says that it never started this one. If that is a lie, it must not outlast its timeout.
		p.killTree()
		p.leaf.Release()
	}
	i.cgroup.SweepLeaves()
	return found, nil
}

func (p *process) Handle() backend.Handle {
	return backend.Handle{Group: p.leaf.ID(), PidLimitHits: p.hitsBefore}
}

func (p *process) Start(program initmsg.Program, stdio [3]*os.File) (err error) {
	if program.User != "" && !p.instance.HasUsers {
		return errdefs.New(errdefs.InvalidArgument, "command.user", "this sandbox has one user; for more, launch one with %w and %w", advice.Field("image", ""), advice.Field("image.root", ""))
	}
	place := initproc.Place{Dir: p.placement.Dir, Tasks: p.placement.Tasks}
	if program.Deadline = p.Deadline; p.Deadline != 0 {
		if place.KillSwitch, err = p.leaf.KillSwitch(); err != nil {
			return err
		}
		defer place.KillSwitch.Close()
	}
	command, err := p.instance.init.Spawn(p.id, program, stdio, place)
	if err == nil {
		p.placement.Close()
		p.command = command
	}
	return err
}

func (p *process) Signal(sig unix.Signal) {
	_ = p.command.Signal(sig) // If init cannot be told, it is killed, and Wait says so.
}

func (p *process) Release() {
	if p.command == nil {
		p.placement.Close()
		p.leaf.Release()
		return
	}
	p.command.Forget()
	p.instance.leaves.giveBack(p.leaf)
}

func (p *process) Wait(ctx context.Context, started func(pid int)) (backend.Exit, error) {
	// After a restart init may have reported the end already, and that report stands.
	if p.Deadline != 0 && len(p.command.Exited) == 0 {
		var cancel context.CancelFunc
		ctx, cancel = context.WithTimeoutCause(ctx, p.Deadline.Sub(initmsg.Now()), backend.ErrTimedOut)
		defer cancel()
	}
	pid, err := p.awaitStart(ctx)
	if err == nil {
		started(pid)
	}
	if p.instance.leaves.tend(p.instance.cgroup); err != nil {
		return backend.Exit{}, err
	}
	select {
	case exit := <-p.command.Exited:
		if exit.Status.Exited() || ctx.Err() == nil {
			return p.believe(exit)
		}
	case <-p.instance.Lost():
		return backend.Exit{}, p.lost()
	case <-ctx.Done():
	}
	// What init says from here on no longer matters.
	p.killTree()
	return backend.Exit{}, context.Cause(ctx)
}

func (p *process) awaitStart(ctx context.Context) (pid int, err error) {
	stop, giveUp := ctx.Done(), (<-chan time.Time)(nil)
	for {
		select {
		case started := <-p.command.Started:
			if started.Err != nil {
				return 0, started.Err
			}
			return started.PID, nil
		case <-p.instance.Lost():
			if len(p.command.Started) == 0 {
				return 0, p.lost()
			}
		case <-stop:
			// This ends a child that is stuck before its exec. One that init has
			// yet to fork is killed once it is reported, or else with init.
			p.killTree()
			stop, giveUp = nil, time.After(initPatience)
		case <-giveUp:
			p.instance.init.Kill(errors.New("init stopped answering"))
		}
	}
}

// believe takes init's report of an exit, within what is possible.
func (p *process) believe(report initproc.Exit) (backend.Exit, error) {
	exit := backend.Exit{Status: report.Status, At: min(max(report.At, p.Began), initmsg.Now()), Refused: report.Refused}
	if p.Deadline != 0 && exit.At >= p.Deadline && !exit.Status.Exited() && unix.Signal(exit.Status&0x7f) == unix.SIGKILL {
		p.killTree()
		return exit, backend.ErrTimedOut
	}
	return exit, nil
}

func (p *process) lost() error {
	return fmt.Errorf("the sandbox has ended: %s", p.instance.Err().Error())
}

// killTree ends the command's cgroup. If it cannot, it ends the sandbox.
func (p *process) killTree() {
	i := p.instance
	ctx, cancel := context.WithTimeout(i.alive, killTimeout)
	defer cancel()
	if err := p.leaf.Kill(ctx); err != nil && i.alive.Err() == nil {
		i.sandbox.Log.Error("cannot kill a command", "command", p.id, "error", err)
		i.init.Kill(fmt.Errorf("a command could not be killed: %w", err))
	}
}

func (p *process) Usage() (backend.ProcessUsage, error) {
	i := p.instance
	used, usageErr := p.leaf.Usage()
	hits, hitsErr := i.cgroup.PidLimitHits()
	u := backend.ProcessUsage{Usage: backend.Usage{Usage: used, PidLimitHits: hits - min(hits, p.hitsBefore)}}
	if used.OOMKills > 0 {
		u.OutOfMemory = i.ExplainOOM()
	}
	// Some kernels count a refusal by a limit above the sandbox's as the sandbox's own.
	if u.PidLimitHits > 0 && !i.cgroup.ReachedPidLimit() {
		u.PidLimitHits = 0
		u.OutOfPids = fmt.Sprintf("cannot fork: its owner's sandboxes have reached per_caller.pids, %d, or the supervisor's own cgroup is at its limit",
			i.backend.Config().PerCaller.Pids)
	}
	return u, errors.Join(usageErr, hitsErr)
}

// ExplainOOM says which limit the kernel killed a command for.
func (i *instance) ExplainOOM() string {
	own := i.sandbox.Spec.Limits.MemoryBytes
	// The kernel charges in batches, so a peak can fall a little short of its limit.
	if usage, err := i.cgroup.Usage(); err == nil && usage.PeakMemoryBytes < own-own/8 {
		total := uint64(i.backend.Config().PerCaller.Memory)
		return "out of memory: either the host is, or its owner's sandboxes have reached per_caller.memory, " + humanize.IBytes(total)
	}
	return "out of memory: the sandbox's limit is " + humanize.IBytes(own)
}
