package command

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"time"

	"github.com/cordon/cordon/internal/model/clip"
	"github.com/cordon/cordon/internal/model/errdefs"
	"github.com/cordon/cordon/internal/model/initmsg"
	"github.com/cordon/cordon/internal/model/spec"
	"github.com/cordon/cordon/internal/sandbox/stdio"
)

const maxRecordedArgv = 4 << 10

// ErrCannotStart marks a failure of the supervisor or the sandbox, and not of the program.
var ErrCannotStart = errors.New("start the command")

// StartOptions say how a command is to be started, or found again.
type StartOptions struct {
	// Detached lets the command outlive its caller. Any other is killed with its caller's context.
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

// Start starts a command, or joins the one that its request id has started. It
// returns once that runs or has failed to: a program that cannot be run is a
// Result, not an error. The caller must close the attachment.
func (t *Table) Start(ctx context.Context, command spec.Command, opts StartOptions) (*Attachment, error) {
	a, err := t.startOnce(ctx, command, opts)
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

func (t *Table) startOnce(ctx context.Context, command spec.Command, opts StartOptions) (*Attachment, error) {
	if opts.RequestID != "" {
		unlock, err := t.lockRequest(ctx, opts.RequestID)
		if err != nil {
			return nil, err
		}
		defer unlock()
		if a, err := t.rejoin(opts); a != nil || err != nil {
			return a, err
		}
	}
	admission, err := t.Admit(ctx, command)
	if err != nil {
		return nil, err
	}
	c, err := t.spawn(admission, command, opts)
	if err != nil {
		admission.ReleaseQuota()
		admission.Release()
		return nil, fmt.Errorf("%w: %w", ErrCannotStart, err)
	}
	t.mu.Lock()
	t.add(c)
	// No output has been copied yet, so these offsets cannot be refused.
	a, _ := c.attach([2]uint64{}, stdio.Everything)
	t.mu.Unlock()
	(&watcher{Command: c, lease: admission.Lease}).follow()
	return a, nil
}

// lockRequest makes a repeat wait until the first try has a command to join.
func (t *Table) lockRequest(ctx context.Context, id string) (unlock func(), err error) {
	mine := make(chan struct{})
	for {
		other, taken := t.starting.LoadOrStore(id, mine)
		if !taken {
			return func() {
				t.starting.Delete(id)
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

// rejoin attaches to the command that a request has started, or returns nil if there is none.
func (t *Table) rejoin(opts StartOptions) (*Attachment, error) {
	t.mu.Lock()
	defer t.mu.Unlock()
	c := t.byRequest[opts.RequestID]
	switch {
	case opts.CommandID != "" && (c == nil || c.id() != opts.CommandID):
		return nil, t.notFound(opts.CommandID)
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

// spawn saves a command's record, and then asks the back end to start it.
func (t *Table) spawn(admission Admission, command spec.Command, opts StartOptions) (_ *Command, err error) {
	spool, err := t.openSpool()
	if err != nil {
		return nil, err
	}
	c := t.newCommand(origin{
		Argv: clipArgv(command.Argv), Detached: opts.Detached, Terminal: command.Terminal != nil,
		RequestID: opts.RequestID, Fingerprint: opts.Fingerprint,
		Started: time.Now(), Began: initmsg.Now(), Timeout: command.Timeout, RefusedBefore: t.Events.Mark(),
	})
	c.Annotation = command.Annotation
	if opts.EmptyStdin {
		c.StdinEnd = new(uint64)
	}
	c.streams, err = stdio.Open(spool, stdio.Options{
		Owner: admission.Owner, Terminal: command.Terminal, Ptmx: admission.Runner.Ptmx(),
		EmptyStdin: opts.EmptyStdin, MergeStderr: command.MergeStderr, Head: opts.Head,
	})
	if err != nil {
		return nil, err
	}
	defer func() {
		if c.streams.CloseChild(); err != nil {
			c.erase()
			c.streams.Close()
		}
	}()
	c.Number = t.lastID.Add(1)
	process, err := admission.Runner.NewProcess(c.Number, c.timing())
	if err != nil {
		return nil, err
	}
	if c.setProcess(process); c.Terminal && c.streams.ResizeElsewhere != nil {
		_ = c.streams.Resize(*command.Terminal) // It cannot fail there.
	}
	c.Handle = c.process.Handle()
	if err = c.save(); err == nil {
		t.Bucket.Sync()
		err = c.process.Start(admission.Program, c.streams.Child)
	}
	if err != nil {
		c.process.Release()
		return nil, err
	}
	return c, nil
}

// clipArgv copies the start of argv, so that a record does not pin a whole request.
func clipArgv(argv [][]byte) [][]byte {
	var clipped [][]byte
	room := maxRecordedArgv
	for _, arg := range argv {
		if room <= 0 {
			break
		}
		clipped = append(clipped, bytes.Clone(clip.Head(arg, room)))
		room -= len(arg) + 1
	}
	return clipped
}
