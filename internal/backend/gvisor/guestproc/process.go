package guestproc

import (
	"context"
	"errors"
	"fmt"
	"maps"
	"math"
	"os"
	"path"
	"slices"
	"sync"
	"time"

	"github.com/dustin/go-humanize"
	"golang.org/x/sys/unix"

	"github.com/cordon/cordon/internal/backend"
	"github.com/cordon/cordon/internal/model/advice"
	"github.com/cordon/cordon/internal/model/errdefs"
	"github.com/cordon/cordon/internal/model/guestmsg"
	"github.com/cordon/cordon/internal/model/initmsg"
	"github.com/cordon/cordon/internal/model/rootplan"
	"github.com/cordon/cordon/internal/model/spec"
	"github.com/cordon/cordon/internal/process/ipc"
)

const (
	// killPatience is how long a guest that is not frozen may take to kill a command.
	killPatience = 30 * time.Second
	// resizePatience is how long input waits for the terminal's new size to be set.
	resizePatience = time.Second
	// countPatience is how long a reading of the usage waits for the count of pids.
	countPatience = 500 * time.Millisecond
)

// process is a command that the guest starts. The bridge enforces its deadline.
type process struct {
	guest *Guest
	id    uint64
	backend.Timing
	usage guestmsg.Usage

	// mu guards what Resize uses. reports is nil until Start.
	mu      sync.Mutex
	reports *ipc.Conn
	size    unix.Winsize
}

// Ptmx implements backend.Runner. The guest makes the terminals.
func (*Guest) Ptmx() string { return "" }

// Discard implements backend.Runner. The guest reads the output of background jobs unasked.
func (*Guest) Discard([]*os.File) {}

// NewProcess implements backend.Runner.
func (g *Guest) NewProcess(id uint64, timing backend.Timing) (backend.Process, error) {
	return &process{guest: g, id: id, Timing: timing}, nil
}

// Recall implements backend.Runner.
func (g *Guest) Recall(ctx context.Context, unfinished map[uint64]backend.Recalled) (map[uint64]backend.Process, error) {
	found := map[uint64]backend.Process{}
	for id, recalled := range unfinished {
		reports, err := g.ask(guestmsg.Request{Op: guestmsg.Recall, ID: id})
		if err != nil {
			return nil, err
		}
		r, err := g.receive(ctx, reports)
		if err == nil && r.Kind != guestmsg.Unknown {
			found[id] = &process{guest: g, id: id, Timing: recalled.Timing, reports: reports}
		} else if _ = reports.Close(); err != nil {
			return nil, err
		}
	}
	return found, g.send(guestmsg.Request{Op: guestmsg.Retain, IDs: slices.Collect(maps.Keys(found))})
}

func (*process) Handle() backend.Handle { return backend.Handle{} }

func (p *process) Start(program initmsg.Program, stdio [3]*os.File) error {
	if program.User != "" && p.guest.config.Setup.User.UID != 0 {
		return errdefs.New(errdefs.InvalidArgument, "command.user", "this sandbox has one user; for more, launch one with %w and %w", advice.Field("image", ""), advice.Field("image.root", ""))
	}
	return p.connect(guestmsg.Request{Op: guestmsg.Start, Program: program}, stdio)
}

// Resume implements backend.Resumer.
func (p *process) Resume(stdio [3]*os.File, offsets [2]uint64) error {
	return p.connect(guestmsg.Request{Op: guestmsg.Resume, Offsets: offsets}, stdio)
}

// connect sends a Start or a Resume.
func (p *process) connect(req guestmsg.Request, stdio [3]*os.File) (err error) {
	if stdio[2] == stdio[1] {
		stdio[2] = nil
	}
	for _, file := range stdio {
		// Only the bridge uses these ends. A nil file has no descriptor.
		if raw, err := file.SyscallConn(); err == nil {
			_ = raw.Control(func(fd uintptr) { _ = unix.SetNonblock(int(fd), true) })
		}
	}
	p.mu.Lock()
	defer p.mu.Unlock()
	req.ID, req.Size, req.Program.Deadline = p.id, p.size, p.Deadline
	p.reports, err = p.guest.ask(req, stdio[:]...)
	return err
}

// Resize implements backend.Terminal.
func (p *process) Resize(size unix.Winsize) {
	p.mu.Lock()
	p.size = size
	started := p.reports != nil
	p.mu.Unlock()
	if started {
		ctx, cancel := context.WithTimeout(context.Background(), resizePatience)
		defer cancel()
		_, _ = p.guest.call(ctx, guestmsg.Request{Op: guestmsg.Resize, ID: p.id, Size: size}) // A guest that is frozen does it later.
	}
}

// tell sends a request that has no answer. If the bridge cannot be told, it is killed, and Wait says so.
func (p *process) tell(op guestmsg.Op, sig unix.Signal) {
	_ = p.guest.send(guestmsg.Request{Op: op, ID: p.id, Signal: sig})
}

func (p *process) Signal(sig unix.Signal) { p.tell(guestmsg.Signal, sig) }

func (p *process) Release() {
	if p.reports != nil {
		p.tell(guestmsg.Forget, 0)
		_ = p.reports.Close()
	}
}

func (p *process) Wait(ctx context.Context, started func(pid int)) (backend.Exit, error) {
	// killing ends when the command is to be killed, and waiting when the guest's answer is no longer expected.
	killing, kill := context.WithCancelCause(ctx)
	defer kill(nil)
	waiting, giveUp := context.WithCancel(context.WithoutCancel(ctx))
	defer giveUp()
	defer context.AfterFunc(killing, func() {
		defer giveUp()
		p.kill(waiting)
	})()
	for running := false; ; {
		r, err := p.guest.receive(waiting, p.reports)
		switch {
		case err != nil && killing.Err() != nil:
			return backend.Exit{}, context.Cause(killing)
		case err != nil:
			return backend.Exit{}, fmt.Errorf("the sandbox has ended: %s", err.Error())
		case r.Kind == guestmsg.Overdue:
			kill(backend.ErrTimedOut)
		case !running && r.Kind == guestmsg.Started && r.Number > 1 && r.Number <= math.MaxInt32:
			running = true
			started(int(r.Number))
		case !running && r.Kind == guestmsg.Failed && r.Number >= initmsg.CodeFailed && r.Number <= initmsg.CodeNotFound:
			return backend.Exit{}, &initmsg.StartError{Code: int(r.Number), Message: initmsg.Shorten(r.Text)}
		case running && r.Kind == guestmsg.Exited && r.Number <= math.MaxUint16:
			p.usage = r.Usage
			exit := backend.Exit{Status: unix.WaitStatus(r.Number), At: min(max(r.At, p.Began), initmsg.Now())}
			if exit.Status.Exited() {
				return exit, nil
			}
			return exit, context.Cause(killing)
		default:
			p.guest.Kill(fmt.Errorf("%w: the guest sent a report that answers no request", ipc.ErrProtocol))
		}
	}
}

// kill has the command's tree killed, and returns when reported ends or no report can be expected. A guest that
// is frozen kills it on waking. One that is not, and does not, is killed with the whole sandbox.
func (p *process) kill(reported context.Context) {
	const step = 100 * time.Millisecond
	p.tell(guestmsg.Kill, 0)
	for waited := time.Duration(0); !p.guest.paused.Load(); waited += step {
		if waited > killPatience {
			p.guest.Kill(errors.New("a command could not be killed: the guest stopped answering"))
			return
		}
		select {
		case <-reported.Done():
			return
		case <-time.After(step):
		}
	}
}

func (p *process) Usage() (u backend.ProcessUsage, _ error) {
	used := p.usage
	u.UserCPU, u.SystemCPU, u.PeakMemoryBytes = max(used.UserCPU, 0), max(used.SystemCPU, 0), used.PeakMemoryBytes
	u.Pids, u.OOMKills, u.PidLimitHits = used.Pids, used.OOMKills, used.PidLimitHits
	if used.OOMKills > 0 {
		u.OutOfMemory = "out of memory: the sandbox's limit is " + humanize.IBytes(p.guest.config.Setup.MemoryBytes)
	}
	return u, nil
}

// Terminate implements backend.Running.
func (g *Guest) Terminate(ctx context.Context) error {
	_, err := g.call(ctx, guestmsg.Request{Op: guestmsg.Terminate})
	return err
}

// Claim implements backend.Checkpointer.
func (g *Guest) Claim(ctx context.Context, ids []uint64) (map[uint64]uint64, error) {
	r, err := g.call(ctx, guestmsg.Request{Op: guestmsg.Claim, IDs: ids})
	input := map[uint64]uint64{}
	for pair := range slices.Chunk(r.Numbers, 2) {
		if len(pair) == 2 && slices.Contains(ids, pair[0]) {
			input[pair[0]] = pair[1]
		}
	}
	return input, err
}

// Pids returns how many processes and threads the guest says its commands have. For one
// that is paused, or does not answer soon, it returns the last count.
func (g *Guest) Pids() uint64 {
	if g.paused.Load() || !g.counting.TryLock() {
		return g.pids.Load()
	}
	answered := make(chan struct{})
	// The call is not given up, so that no more than one waits for a guest that is stuck.
	go func() {
		defer close(answered)
		defer g.counting.Unlock()
		if r, err := g.call(context.Background(), guestmsg.Request{Op: guestmsg.Count}); err == nil && len(r.Numbers) == 1 {
			g.pids.Store(min(r.Numbers[0], spec.MaxPids))
		}
	}()
	select {
	case <-answered:
	case <-time.After(countPatience):
	}
	return g.pids.Load()
}

// A Survey is what the guest says that a checkpoint would depend on. The keeper stores it.
type Survey struct {
	// Mapped are the files of the host's system that processes run.
	Mapped []guestmsg.File `json:"mapped,omitempty"`
	// OwnNetwork is guestmsg.OwnNetwork.
	OwnNetwork bool `json:"own_network,omitempty"`
}

// Survey asks the guest for that.
func (g *Guest) Survey(ctx context.Context) (Survey, error) {
	r, err := g.call(ctx, guestmsg.Request{Op: guestmsg.Survey})
	isElsewhere := func(f guestmsg.File) bool { return f.Path != path.Clean(f.Path) || !rootplan.IsSystemFile(f.Path) }
	return Survey{slices.DeleteFunc(r.Files, isElsewhere), slices.Contains(r.Numbers, guestmsg.OwnNetwork)}, err
}
