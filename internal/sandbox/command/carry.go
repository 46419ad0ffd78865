package command

import (
	"context"
	"errors"
	"fmt"
	"time"

	"github.com/cordon/cordon/internal/backend"
	"github.com/cordon/cordon/internal/model/initmsg"
	"github.com/cordon/cordon/internal/model/spec"
	"github.com/cordon/cordon/internal/sandbox/stdio"
)

// Carried is a sandbox's commands as they are at a checkpoint. It is a stored format.
type Carried struct {
	LastID   uint64    `json:"last_id"`
	Commands []carried `json:"commands,omitempty"`
}

type carried struct {
	Number   uint64    `json:"number"`
	Argv     [][]byte  `json:"argv"`
	Terminal bool      `json:"terminal,omitempty"`
	PID      int       `json:"pid,omitempty"`
	Started  time.Time `json:"started"`
	// Age is how long it had run. The time until it goes on does not count against its Timeout.
	Age     time.Duration `json:"age"`
	Timeout time.Duration `json:"timeout,omitempty"`
	// StdinEnded says that the input was ended after StdinOffset bytes.
	StdinOffset uint64        `json:"stdin_offset,omitempty"`
	StdinEnded  bool          `json:"stdin_ended,omitempty"`
	Output      [2]stdio.Tail `json:"output"`
	Sent        [2]uint64     `json:"sent,omitzero"`
	// Result is nil if the command has not ended.
	Result *Result `json:"result,omitempty"`
}

// Carry returns the commands that run, and the detached ones that have ended. The instance must be stopped at a checkpoint.
func (t *Table) Carry() (all Carried, err error) {
	for _, c := range t.List() {
		// Before the output, so that a result comes with all of it.
		info := c.Info()
		if info.Result != nil && !c.Detached {
			continue
		}
		one := carried{
			Number: c.Number, Argv: c.Argv, Terminal: c.Terminal, PID: info.PID, Started: c.Started, Age: initmsg.Now().Sub(c.Began),
			Timeout: c.Timeout, StdinOffset: info.StdinOffset, StdinEnded: info.StdinEnded, Sent: info.Sent, Result: info.Result,
		}
		if one.Result != nil {
			select {
			case <-c.done:
			case <-time.After(drainPatience):
			}
		}
		for i := range one.Output {
			if one.Output[i], err = c.streams.Output[i].Tail(ReplayBytes); err != nil {
				return all, err
			}
		}
		all.Commands = append(all.Commands, one)
	}
	all.LastID = t.lastID.Load()
	return all, nil
}

// drainPatience is how long a checkpoint waits for a slow reader, who holds up the last output of a command that has ended.
const drainPatience = time.Second

// A Resumable instance was launched from a checkpoint.
type Resumable interface {
	backend.Runner
	backend.Checkpointer
}

// GoOn lists carried commands in a new table, and connects them to their processes. All become
// detached, since their callers are elsewhere. lease is called for each.
func (t *Table) GoOn(ctx context.Context, all Carried, instance Resumable, owner stdio.Owner, lease func() Lease) error {
	t.lastID.Store(max(t.lastID.Load(), all.LastID))
	var running []uint64
	for _, one := range all.Commands {
		if one.Result == nil {
			running = append(running, one.Number)
		}
	}
	input, err := instance.Claim(ctx, running)
	if err != nil {
		return err
	}
	for _, one := range all.Commands {
		if taken, ok := input[one.Number]; ok {
			// A caller sees from the offset what had not reached the sandbox, and can send it again.
			one.StdinOffset, one.StdinEnded = min(taken, one.StdinOffset), one.StdinEnded && taken >= one.StdinOffset
		} else if one.Result == nil {
			continue // It was asked for after the checkpoint's instant.
		}
		c, err := t.goOn(one, instance, owner)
		if err != nil {
			return fmt.Errorf("command %d: %w", one.Number, err)
		}
		t.mu.Lock()
		t.add(c)
		t.mu.Unlock()
		(&watcher{Command: c, lease: lease()}).follow()
	}
	return nil
}

func (t *Table) goOn(one carried, runner backend.Runner, owner stdio.Owner) (_ *Command, err error) {
	spool, err := t.openSpool()
	if err != nil {
		return nil, err
	}
	c := t.newCommand(origin{
		Number: one.Number, Argv: one.Argv, Detached: true, Terminal: one.Terminal, Started: one.Started,
		Began: initmsg.Now() - initmsg.Instant(one.Age), Timeout: one.Timeout, RefusedBefore: t.Events.Mark(),
	})
	c.PID, c.Result, c.Sent = one.PID, one.Result, one.Sent
	options := stdio.Options{Owner: owner, Ptmx: runner.Ptmx(), EmptyStdin: one.StdinEnded}
	if one.Terminal {
		options.Terminal = &spec.TerminalSize{}
	}
	if one.StdinEnded {
		c.StdinEnd = &one.StdinOffset
	}
	if c.streams, err = stdio.Open(spool, options); err != nil {
		return nil, err
	}
	defer func() {
		if c.streams.CloseChild(); err != nil {
			c.erase()
			c.streams.Close()
		}
	}()
	if err := errors.Join(c.streams.GoOnFrom(one.Output, one.StdinOffset), c.save()); err != nil || one.Result != nil {
		return c, err
	}
	process, err := runner.NewProcess(c.Number, c.timing())
	if err != nil {
		return nil, err
	}
	resumer, ok := process.(backend.Resumer)
	if !ok {
		return nil, errors.ErrUnsupported
	}
	c.setProcess(process)
	return c, resumer.Resume(c.streams.Child, [2]uint64{one.Output[0].End(), one.Output[1].End()})
}
