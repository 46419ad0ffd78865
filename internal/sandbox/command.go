package sandbox

import (
	"context"
	"errors"
	"fmt"
	"io"
	"sync"
	"time"

	"golang.org/x/sys/unix"

	"github.com/cordon/cordon/internal/cgroup"
	"github.com/cordon/cordon/internal/egress"
	"github.com/cordon/cordon/internal/errdefs"
	"github.com/cordon/cordon/internal/events"
	"github.com/cordon/cordon/internal/pid1"
	"github.com/cordon/cordon/internal/spec"
	"github.com/cordon/cordon/internal/stdio"
)

const defaultPath = spec.DefaultPath

// Command is a command that runs, or ran, in a sandbox.
type Command struct {
	sandbox *Sandbox
	streams *stdio.Streams
	init    *pid1.Init
	process *pid1.Command
	// replay holds a detached command's stdout and stderr.
	replay [2]*stdio.Replay

	// running is cancelled to kill the command's tree.
	running context.Context
	kill    context.CancelCauseFunc
	// started, ended and done are closed in that order: when the start has
	// succeeded or failed, when the result is known, and when the output is over.
	started, ended, done chan struct{}
	releaseQuota         func()

	// info.PID is set before started closes, and result before ended does.
	info   CommandInfo
	result Result
}

// CommandInfo is a command's record.
type CommandInfo struct {
	ID       string
	Argv     [][]byte
	PID      int
	Detached bool
	Terminal bool
	Started  time.Time
	// Result is nil while the command runs.
	Result *Result
}

// Exec starts a command that is killed if ctx ends first. The caller must call
// Collect. A program that cannot be run is a Result, not an error.
func (s *Sandbox) Exec(ctx context.Context, command spec.Command) (*Command, error) {
	return s.start(ctx, ctx, command, false)
}

// Detach starts a command that belongs to the sandbox alone.
func (s *Sandbox) Detach(ctx context.Context, command spec.Command, openStdin bool) (*Command, error) {
	c, err := s.start(ctx, context.Background(), command, true)
	if err != nil {
		return nil, err
	}
	if !openStdin && command.Terminal == nil {
		c.streams.CloseStdin(ctx)
	}
	go c.Collect(c.replay[0], c.replay[1])
	if c.Info().PID == 0 {
		<-c.done
	}
	return c, nil
}

// start returns once the command runs or has failed to. It runs until owner ends.
func (s *Sandbox) start(ctx, owner context.Context, command spec.Command, detached bool) (_ *Command, err error) {
	release, err := s.admitCommand(ctx)
	if err != nil {
		return nil, err
	}
	c := &Command{
		sandbox: s, init: s.init,
		started: make(chan struct{}), ended: make(chan struct{}), done: make(chan struct{}),
		info: CommandInfo{Argv: clipArgv(command.Argv), Detached: detached, Terminal: command.Terminal != nil, Started: time.Now()},
	}
	if detached {
		c.replay = [2]*stdio.Replay{stdio.NewReplay(ReplayBytes), stdio.NewReplay(ReplayBytes)}
	}
	c.releaseQuota, err = s.manager.commands.Take(s.owner.UID, s.manager.Config().PerCaller.Commands, "commands")
	if err != nil {
		release()
		return nil, err
	}
	w, err := c.spawn(command)
	if err != nil {
		c.releaseQuota()
		release()
		if s.life.Err() != nil {
			return nil, s.hasEnded()
		}
		return nil, fmt.Errorf("start the command: %w", err)
	}
	c.running, c.kill = context.WithCancelCause(owner)
	s.addCommand(c)
	idle := s.markBusy()
	go func() {
		defer release()
		defer idle()
		w.watch(command.Timeout)
	}()
	<-c.started
	return c, nil
}

// admitCommand holds the sandbox if a command may run in it. It looks at the
// same record as the isolation report, so the two cannot disagree.
func (s *Sandbox) admitCommand(ctx context.Context) (release func(), err error) {
	if release, err = s.hold(ctx); err != nil {
		return nil, err
	}
	s.mu.Lock()
	paused, suspect := s.state == Paused, s.suspect
	s.mu.Unlock()
	if paused {
		err = s.notRunning("is paused; resume it first")
	} else if suspect || s.mountsChanged() {
		if report := s.readBack(); report.Reason != Confined {
			err = s.notRunning("may not be confined: " + report.Message)
		}
	}
	if err != nil {
		release()
		return nil, err
	}
	return release, nil
}

func (c *Command) spawn(command spec.Command) (*watcher, error) {
	s := c.sandbox
	w := &watcher{Command: c, refusedBefore: s.events.Mark()}
	var err error
	if w.hitsBefore, err = s.cgroup.PidLimitHits(); err != nil {
		return nil, err
	}
	var placement cgroup.Placement
	if w.leaf, placement, err = s.cgroup.NewLeaf(); err != nil {
		return nil, err
	}
	defer placement.Close()

	owner := stdio.Owner{UID: s.root.Account.UID, GID: s.root.Account.Groups[0].GID}
	if size := command.Terminal; size != nil {
		c.streams, err = stdio.OpenTerminal(s.init.Proc("root/dev/pts/ptmx"), owner, *size)
	} else {
		c.streams, err = stdio.OpenPipes(owner)
	}
	if err != nil {
		w.leaf.Release()
		return nil, err
	}
	defer c.streams.CloseChild()

	c.process, err = s.init.Spawn(pid1.Program{
		Argv:     command.Argv,
		Env:      spec.Environment(s.baseEnvironment(command), s.spec.Env, command.Env),
		Dir:      s.spec.Inside(command.Cwd),
		Terminal: command.Terminal != nil,
	}, c.streams.Child, placement.Dir, placement.Tasks)
	if err != nil {
		c.streams.Close()
		w.leaf.Release()
		return nil, err
	}
	return w, nil
}

func (s *Sandbox) baseEnvironment(command spec.Command) map[string]string {
	env := map[string]string{"PATH": defaultPath, "HOME": s.root.Account.Home, "USER": s.root.Account.Name, "LANG": "C.UTF-8"}
	if command.Terminal != nil {
		env["TERM"] = "xterm-256color"
	}
	if s.spec.HasBroker() {
		env["CORDON_BROKER_URL"] = fmt.Sprintf("http://127.0.0.1:%d", egress.BrokerPort)
	}
	return env
}

// Collect copies the command's output, at the writers' pace, until the command
// has ended and its last byte is written. After a writer fails, its stream is
// discarded.
func (c *Command) Collect(stdout, stderr io.Writer) Result {
	if open := c.streams.Copy(stdout, stderr); len(open) > 0 {
		// It fails only if the sandbox is gone, and the writers with it.
		_ = c.init.Discard(open)
	}
	<-c.ended
	c.streams.Close()
	for _, replay := range c.replay {
		if replay != nil {
			replay.Close()
		}
	}
	c.releaseQuota()
	c.sandbox.retireCommand(c)
	close(c.done)
	return c.result
}

// Attach copies a detached command's output from the given offsets, holding
// the command back if it must, and returns its result after the last byte.
// ready is called first, unless the request is refused.
func (c *Command) Attach(ctx context.Context, offsets [2]uint64, ready func() error, deliver [2]func(stdio.Chunk) error) (Result, error) {
	if !c.info.Detached {
		return Result{}, errdefs.New(errdefs.InvalidArgument, "start.command_id", "command %s is not detached: its output goes to the call that started it", c.info.ID)
	}
	var readers [2]*stdio.Reader
	for i, field := range []string{"start.stdout_offset", "start.stderr_offset"} {
		var err error
		if readers[i], err = c.replay[i].Open(offsets[i]); err != nil {
			return Result{}, errdefs.New(errdefs.InvalidArgument, field, "%w", err)
		}
		defer readers[i].Close()
	}
	if err := ready(); err != nil {
		return Result{}, err
	}
	var errs [2]error
	var copying sync.WaitGroup
	for i, reader := range readers {
		copying.Go(func() { errs[i] = reader.Each(ctx, deliver[i]) })
	}
	copying.Wait()
	if err := errors.Join(errs[:]...); err != nil {
		return Result{}, err
	}
	return c.Wait(ctx)
}

// Wait returns the command's result once it has ended.
func (c *Command) Wait(ctx context.Context) (Result, error) {
	select {
	case <-c.ended:
		return c.result, nil
	case <-ctx.Done():
		return Result{}, ctx.Err()
	}
}

// Info returns the command's record.
func (c *Command) Info() CommandInfo {
	info := CommandInfo{ID: c.info.ID, Argv: c.info.Argv, Detached: c.info.Detached, Terminal: c.info.Terminal, Started: c.info.Started}
	if isClosed(c.started) {
		info.PID = c.info.PID
	}
	if isClosed(c.ended) {
		info.Result = &c.result
	}
	return info
}

// Streams gives access to the command's stdin and terminal.
func (c *Command) Streams() *stdio.Streams { return c.streams }

// Signal signals the command's process group. SIGKILL reaches its whole tree,
// and does not depend on init.
func (c *Command) Signal(sig unix.Signal) {
	if sig == unix.SIGKILL {
		c.kill(errKilled)
	} else if !isClosed(c.ended) {
		// If init cannot be told, it is killed, and the result will say so.
		_ = c.process.Signal(sig)
	}
}

func isClosed(c <-chan struct{}) bool {
	select {
	case <-c:
		return true
	default:
		return false
	}
}

func (c *Command) record(kind events.Type, message string) {
	c.sandbox.events.Record(events.Event{Type: kind, CommandID: c.info.ID, Message: message})
}
