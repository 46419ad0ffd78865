// Package command runs the commands of one sandbox, keeps their records and their
// output, and takes them over after a restart. It runs in the supervisor, as root,
// and works the same on every back end.
package command

import (
	"context"
	"errors"
	"strconv"
	"sync"
	"time"

	"golang.org/x/sys/unix"

	"github.com/cordon/cordon/internal/backend"
	"github.com/cordon/cordon/internal/sandbox/stdio"
)

// Why a command is killed. Each is its result's message.
var (
	errKilled    = errors.New("it was killed on request")
	errAbandoned = errors.New("its caller has gone")
)

// Command is a command that runs, or ran, in a sandbox.
type Command struct {
	table   *Table
	streams *stdio.Streams
	// process is nil for a command that had ended before its adoption.
	process backend.Process

	// running is cancelled to kill the command's tree.
	running context.Context
	kill    context.CancelCauseFunc
	// started, ended and done are closed in that order: when the start has
	// succeeded or failed, when the result is known, and when the output is over.
	started, ended, done chan struct{}

	// origin is set before the command is listed, and never changes.
	origin
	// mu guards progress. It is taken after Table.mu.
	mu sync.Mutex
	progress

	// Table.mu guards the rest. attachments keep the record and the output from being dropped.
	attachments int
	// A retired command is over. Newer ones push out first its output, which is
	// then unwanted, and later its record, which is then evicted.
	retired, unwanted, evicted bool
	// placeholder keeps the output for the callers of an earlier supervisor, of whom
	// absent have yet to return.
	placeholder *Attachment
	absent      int
}

// Info is a command's record.
type Info struct {
	ID       string
	Argv     [][]byte
	PID      int
	Detached bool
	Terminal bool
	Started  time.Time
	// StdinOffset counts the input so far, and StdinEnded says that its end came next.
	StdinOffset uint64
	StdinEnded  bool
	Annotation  string
	// Sent is how much of stdout and stderr any reader has been sent.
	Sent [2]uint64
	// Result is nil while the command runs.
	Result *Result
}

func (t *Table) newCommand(o origin) *Command {
	c := &Command{table: t, origin: o, started: make(chan struct{}), ended: make(chan struct{}), done: make(chan struct{})}
	c.running, c.kill = context.WithCancelCause(context.Background())
	return c
}

// setProcess gives the command its process, before the command is listed.
func (c *Command) setProcess(process backend.Process) {
	if terminal, ok := process.(backend.Terminal); ok {
		c.streams.ResizeElsewhere = terminal.Resize
	}
	c.process = process
}

func (c *Command) id() string { return strconv.FormatUint(c.Number, 10) }

// Wait returns the command's result once it has ended.
func (c *Command) Wait(ctx context.Context) (Result, error) {
	select {
	case <-c.ended:
		return *c.Result, nil
	case <-ctx.Done():
		return Result{}, ctx.Err()
	}
}

// Info returns the command's record.
func (c *Command) Info() Info {
	c.mu.Lock()
	defer c.mu.Unlock()
	offset := c.streams.StdinOffset()
	return Info{
		ID: c.id(), Argv: c.Argv, PID: c.PID, Detached: c.Detached, Terminal: c.Terminal, Started: c.Started,
		StdinOffset: offset, StdinEnded: c.StdinEnd != nil && (!c.Terminal || *c.StdinEnd == offset), Result: c.Result,
		Annotation: c.Annotation, Sent: c.Sent,
	}
}

// Streams gives access to the command's terminal and stdin. Use CloseStdin to end the input.
func (c *Command) Streams() *stdio.Streams { return c.streams }

// CloseStdin ends the command's input.
func (c *Command) CloseStdin(ctx context.Context) {
	if c.Terminal {
		c.streams.CloseStdin(ctx)
	}
	if ctx.Err() != nil {
		return
	}
	c.mu.Lock()
	changed := !c.Drained && (c.StdinEnd == nil || c.Terminal)
	if changed {
		c.StdinEnd = new(c.streams.StdinOffset())
		c.saveOrLog()
	}
	c.mu.Unlock()
	// The keeper drops its copy of the pipe first, or the command would not see the end.
	if c.table.Bucket.Sync(); changed && !c.Terminal {
		c.streams.CloseStdin(ctx)
	}
}

// Signal signals the command's process group. SIGKILL reaches its whole tree.
func (c *Command) Signal(sig unix.Signal) {
	if sig == unix.SIGKILL {
		c.kill(errKilled)
	} else if !isClosed(c.ended) && c.process != nil {
		c.process.Signal(sig)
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
