package sandbox

import (
	"context"
	"strconv"
	"sync"
	"time"

	"golang.org/x/sys/unix"

	"github.com/cordon/cordon/internal/child/pid1"
	"github.com/cordon/cordon/internal/model/events"
	"github.com/cordon/cordon/internal/process/keeper"
	"github.com/cordon/cordon/internal/sandbox/stdio"
)

// Command is a command that runs, or ran, in a sandbox.
type Command struct {
	sandbox *Sandbox
	bucket  *keeper.Bucket
	streams *stdio.Streams
	// init and process are nil for a command that had ended before its adoption.
	init    *pid1.Init
	process *pid1.Command

	// running is cancelled to kill the command's tree.
	running context.Context
	kill    context.CancelCauseFunc
	// started, ended and done are closed in that order: when the start has
	// succeeded or failed, when the result is known, and when the output is over.
	started, ended, done chan struct{}
	releaseQuota         func()

	// commandOrigin is set before the command is listed, and never changes.
	commandOrigin
	// mu guards commandProgress, and is held while that is saved. It is taken
	// after Sandbox.mu.
	mu sync.Mutex
	commandProgress

	// Sandbox.mu guards the rest. claims counts the attachments, which keep the
	// record and the output from being dropped.
	claims int
	// A retired command is over. Newer ones push out first its output, which is
	// then unwanted, and later its record, which is then evicted.
	retired, unwanted, evicted bool
	// awaited stands in for the callers of an earlier supervisor until they return.
	awaited *Attachment
	absent  int
}

// CommandInfo is a command's record.
type CommandInfo struct {
	ID       string
	Argv     [][]byte
	PID      int
	Detached bool
	Terminal bool
	Started  time.Time
	// StdinOffset counts the input so far, and StdinEnded says that its end came next.
	StdinOffset uint64
	StdinEnded  bool
	// Result is nil while the command runs.
	Result *Result
}

func (s *Sandbox) newCommand(origin commandOrigin) *Command {
	c := &Command{
		sandbox: s, bucket: s.commandBucket(), commandOrigin: origin,
		started: make(chan struct{}), ended: make(chan struct{}), done: make(chan struct{}),
	}
	c.running, c.kill = context.WithCancelCause(context.Background())
	return c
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
func (c *Command) Info() CommandInfo {
	c.mu.Lock()
	defer c.mu.Unlock()
	offset := c.streams.StdinOffset()
	return CommandInfo{
		ID: c.id(), Argv: c.Argv, PID: c.PID, Detached: c.Detached, Terminal: c.Terminal, Started: c.Started,
		StdinOffset: offset, StdinEnded: c.StdinEnd != nil && (!c.Terminal || *c.StdinEnd == offset), Result: c.Result,
	}
}

// Streams gives access to the command's terminal, and to stdin but for its end.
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
	news := !c.Drained && (c.StdinEnd == nil || c.Terminal)
	if news {
		c.StdinEnd = new(c.streams.StdinOffset())
		c.save()
	}
	c.mu.Unlock()
	// Only now that the keeper has been told to drop its copy.
	if news && !c.Terminal {
		c.streams.CloseStdin(ctx)
	}
}

// Signal signals the command's process group. SIGKILL reaches its whole tree,
// and does not depend on init.
func (c *Command) Signal(sig unix.Signal) {
	if sig == unix.SIGKILL {
		c.kill(errKilled)
	} else if !isClosed(c.ended) && c.process != nil {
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
	c.sandbox.events.Record(events.Event{Type: kind, CommandID: c.id(), Message: message})
}
