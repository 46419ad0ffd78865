package sandbox

import (
	"bytes"
	"context"
	"fmt"
	"time"

	"github.com/cordon/cordon/internal/cgroup"
	"github.com/cordon/cordon/internal/child/pid1"
	"github.com/cordon/cordon/internal/egress"
	"github.com/cordon/cordon/internal/model/errdefs"
	"github.com/cordon/cordon/internal/model/spec"
	"github.com/cordon/cordon/internal/sandbox/stdio"
)

const defaultPath = spec.DefaultPath

// StartOptions say how a command is to be started, or found again.
type StartOptions struct {
	// Detached makes it the sandbox's alone. Any other is killed with its caller's context.
	Detached   bool
	EmptyStdin bool
	// Head, if not zero, keeps that much of the start of each output, and never
	// holds the command back.
	Head int

	// RequestID makes a start repeatable; Fingerprint tells its requests apart.
	RequestID   string
	Fingerprint []byte
	// CommandID and Offsets say what an earlier try was told, and has received.
	CommandID string
	Offsets   [2]uint64
}

// Exec starts a command that is killed if ctx ends first. The caller must call
// Collect. A program that cannot be run is a Result, not an error.
func (s *Sandbox) Exec(ctx context.Context, command spec.Command) (*Attachment, error) {
	return s.Start(ctx, command, StartOptions{})
}

// Start starts a command, or joins the one that its request id has started. It
// returns once that runs or has failed to. The caller must close the attachment.
func (s *Sandbox) Start(ctx context.Context, command spec.Command, opts StartOptions) (*Attachment, error) {
	a, err := s.startOnce(ctx, command, opts)
	if err != nil {
		return nil, err
	}
	if !opts.Detached {
		a.unbind = context.AfterFunc(ctx, func() { a.kill(errAbandoned) })
	}
	select {
	case <-a.started:
	case <-ctx.Done():
	}
	return a, nil
}

func (s *Sandbox) startOnce(ctx context.Context, command spec.Command, opts StartOptions) (*Attachment, error) {
	if err := s.WaitStarted(ctx); err != nil {
		return nil, err
	}
	if opts.RequestID != "" {
		unlock, err := s.lockRequest(ctx, opts.RequestID)
		if err != nil {
			return nil, err
		}
		defer unlock()
		if a, err := s.rejoin(opts); a != nil || err != nil {
			return a, err
		}
	}
	if err := s.checkGrowth(); err != nil {
		return nil, err
	}
	release, err := s.admitCommand(ctx)
	if err != nil {
		return nil, err
	}
	releaseQuota, err := s.manager.commands.Take(s.owner.UID, s.manager.Config().PerCaller.Commands, "commands")
	if err != nil {
		release()
		return nil, err
	}
	w, err := s.spawn(command, opts)
	if err != nil {
		releaseQuota()
		release()
		if s.life.Err() != nil {
			return nil, s.hasEnded()
		}
		return nil, fmt.Errorf("start the command: %w", err)
	}
	w.releaseQuota = releaseQuota
	s.mu.Lock()
	s.commands.add(w.Command)
	// Before any output is copied, and so at offsets that cannot be refused.
	a, _ := w.attach([2]uint64{}, stdio.Everything)
	s.mu.Unlock()
	w.follow(release)
	return a, nil
}

// lockRequest makes a repeat wait until the first try has a command to join.
func (s *Sandbox) lockRequest(ctx context.Context, id string) (unlock func(), err error) {
	mine := make(chan struct{})
	for {
		other, taken := s.commands.starting.LoadOrStore(id, mine)
		if !taken {
			return func() {
				s.commands.starting.Delete(id)
				close(mine)
			}, nil
		}
		select {
		case <-other.(chan struct{}):
		case <-ctx.Done():
			return nil, ctx.Err()
		}
	}
}

// rejoin returns nil if the request has yet to start its command.
func (s *Sandbox) rejoin(opts StartOptions) (*Attachment, error) {
	s.mu.Lock()
	defer s.mu.Unlock()
	c := s.commands.byRequest[opts.RequestID]
	switch {
	case opts.CommandID != "" && (c == nil || c.id() != opts.CommandID):
		return nil, s.noCommand(opts.CommandID)
	case c == nil:
		return nil, nil
	case !bytes.Equal(c.Fingerprint, opts.Fingerprint):
		return nil, errdefs.New(errdefs.AlreadyExists, "request_id", "it has been used for another command, %s", c.id())
	}
	a, err := c.attach(opts.Offsets, stdio.Everything)
	if err == nil && !c.Detached {
		c.callerReturned()
	}
	return a, err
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

func (s *Sandbox) spawn(command spec.Command, opts StartOptions) (_ *watcher, err error) {
	origin := commandOrigin{
		Argv: clipArgv(command.Argv), Detached: opts.Detached, Terminal: command.Terminal != nil,
		RequestID: opts.RequestID, Fingerprint: opts.Fingerprint,
		Started: time.Now(), Began: pid1.Now(), Timeout: command.Timeout, RefusedBefore: s.events.Mark(),
	}
	if origin.HitsBefore, err = s.cgroup.PidLimitHits(); err != nil {
		return nil, err
	}
	w := &watcher{}
	var placement cgroup.Placement
	if w.leaf, placement, err = s.commands.leaves.take(s.cgroup); err != nil {
		return nil, err
	}
	defer placement.Close()
	defer func() {
		if err != nil {
			w.leaf.Release()
		}
	}()
	place := pid1.Place{Dir: placement.Dir, Tasks: placement.Tasks}
	if command.Timeout > 0 {
		if place.KillSwitch, err = w.leaf.KillSwitch(); err != nil {
			return nil, err
		}
		defer place.KillSwitch.Close()
	}
	streams, err := s.openStreams(command, opts)
	if err != nil {
		return nil, err
	}
	defer streams.CloseChild()

	origin.Number, origin.Leaf = s.commands.lastID.Add(1), w.leaf.ID()
	w.Command = s.newCommand(origin)
	w.streams, w.init = streams, s.init
	if opts.EmptyStdin {
		w.StdinEnd = new(uint64)
	}
	// Before init hears of it, so that no command can run without a record.
	if err = w.put(); err == nil {
		s.bucket.Sync()
		w.process, err = s.init.Spawn(w.Number, pid1.Program{
			Argv:     command.Argv,
			Env:      spec.Environment(s.baseEnvironment(command), s.root.Env, s.spec.Env, command.Env),
			Dir:      s.spec.Inside(command.Cwd),
			Terminal: w.Terminal,
			Deadline: w.deadline(),
		}, streams.Child, place)
	}
	if err != nil {
		w.erase()
		streams.Close()
		return nil, err
	}
	return w, nil
}

func (s *Sandbox) openStreams(command spec.Command, opts StartOptions) (*stdio.Streams, error) {
	spool, err := s.spool()
	if err != nil {
		return nil, err
	}
	return stdio.Open(spool, stdio.Options{
		Owner:    stdio.Owner{UID: s.root.Account.UID, GID: s.root.Account.Groups[0].GID},
		Terminal: command.Terminal, Ptmx: s.init.Proc("root/dev/pts/ptmx"),
		EmptyStdin: opts.EmptyStdin, MergeStderr: command.MergeStderr, Head: opts.Head,
	})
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
