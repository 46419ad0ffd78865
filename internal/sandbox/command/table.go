package command

import (
	"cmp"
	"context"
	"log/slog"
	"slices"
	"strconv"
	"sync"
	"sync/atomic"

	"github.com/cordon/cordon/internal/backend"
	"github.com/cordon/cordon/internal/model/advice"
	"github.com/cordon/cordon/internal/model/errdefs"
	"github.com/cordon/cordon/internal/model/events"
	"github.com/cordon/cordon/internal/model/initmsg"
	"github.com/cordon/cordon/internal/model/spec"
	"github.com/cordon/cordon/internal/process/keeper"
	"github.com/cordon/cordon/internal/sandbox/lifeline"
	"github.com/cordon/cordon/internal/sandbox/stdio"
)

const (
	// MaxEnded is how many ended commands stay on record, of the detached ones and
	// of the others: thousands of short Execs must not push out a background job's result.
	MaxEnded = 64
	// ReplayBytes is how much is kept of each stream of a detached command.
	ReplayBytes = 1 << 20
	// maxEndedReplayBytes bounds that for a sandbox's ended commands together, and
	// crowdedReplayBytes does while its owner has too much output in memory.
	maxEndedReplayBytes = 16 << 20
	crowdedReplayBytes  = 256 << 10
)

// Config is what a Table needs of its sandbox.
type Config struct {
	SandboxID string
	// Life ends when the sandbox is to end.
	Life      context.Context
	Bucket    *keeper.Bucket
	Events    *events.Log
	Log       *slog.Logger
	Lifelines *lifeline.Set
	// Meter counts the output in memory against the owner's limit.
	Meter stdio.Meter
	// Admit checks that a command may run now, and completes it.
	Admit func(context.Context, spec.Command) (Admission, error)
}

// Admission is the sandbox's leave to run one command.
type Admission struct {
	Lease
	Program initmsg.Program
	// Owner is who the command's ends of its streams belong to.
	Owner stdio.Owner
}

// A Lease is what one command holds of its sandbox.
type Lease struct {
	// Runner is nil if the sandbox has no processes any more.
	Runner backend.Runner
	// FlushEvents brings the refusals so far into the event log. It is called before Release.
	FlushEvents func()
	// SyncGit brings the command's work in git to the host, and returns what its caller should know of that.
	SyncGit func() advice.Message
	// Release lets the sandbox go idle, or be taken down. It never waits for a slow reader.
	Release func()
	// ReleaseQuota follows the last byte of output.
	ReleaseQuota func()
}

// Table is the commands of one sandbox. It outlasts the sandbox, for their results.
type Table struct {
	Config
	lastID atomic.Uint64
	// starting has a channel for each request id that is being acted on.
	starting sync.Map

	// mu guards the rest.
	mu    sync.Mutex
	spool *stdio.Spool
	// listed is in order of id, and retired in order of end.
	listed, retired []*Command
	// byRequest also has commands that are no longer listed, but still attached.
	byRequest map[string]*Command
	closed    bool
}

// NewTable returns a table with no commands. Its owner must call Close.
func NewTable(cfg Config) *Table { return &Table{Config: cfg, byRequest: map[string]*Command{}} }

// List returns the commands on record, oldest first.
func (t *Table) List() []*Command {
	t.mu.Lock()
	defer t.mu.Unlock()
	return slices.Clone(t.listed)
}

// Find returns the command with an id.
func (t *Table) Find(id string) (*Command, error) {
	number, _ := strconv.ParseUint(id, 10, 64)
	t.mu.Lock()
	defer t.mu.Unlock()
	if i, ok := t.index(number); ok && t.listed[i].id() == id {
		return t.listed[i], nil
	}
	return nil, t.notFound(id)
}

// Close frees the output once the sandbox has ended. Those who are reading may
// finish, even under the next supervisor.
func (t *Table) Close() {
	t.mu.Lock()
	defer t.mu.Unlock()
	t.closed = true
	for _, c := range t.retired {
		t.freeUnreachable(c)
	}
	if t.spool != nil {
		t.spool.Close(func() { t.Bucket.Delete(spoolEntry) })
	}
}

func (t *Table) notFound(id string) error {
	return errdefs.New(errdefs.CommandNotFound, "command_id", "sandbox %s has no command %.40q on record", t.SandboxID, id)
}

// The caller of each method below holds t.mu.

func (t *Table) index(number uint64) (int, bool) {
	return slices.BinarySearchFunc(t.listed, number, func(c *Command, n uint64) int { return cmp.Compare(c.Number, n) })
}

func (t *Table) add(c *Command) {
	i, _ := t.index(c.Number)
	t.listed = slices.Insert(t.listed, i, c)
	if c.RequestID != "" {
		t.byRequest[c.RequestID] = c
	}
}

// retire notes that c is over, and forgets what is then too old.
func (t *Table) retire(c *Command) {
	t.retired, c.retired = append(t.retired, c), true
	t.freeUnreachable(c)
	alike, replayBytes, room := 0, 0, maxEndedReplayBytes
	if c.Detached && t.Meter(0) {
		room = max(crowdedReplayBytes, c.replayBytes())
	}
	for i, old := range slices.Backward(t.retired) {
		if old.Detached != c.Detached {
			continue
		}
		if alike++; alike > MaxEnded {
			at, _ := t.index(old.Number)
			t.listed, t.retired = slices.Delete(t.listed, at, at+1), slices.Delete(t.retired, i, i+1)
			old.evicted = true
			t.freeUnreachable(old)
			return
		}
		if old.Detached {
			if replayBytes += old.replayBytes(); replayBytes > room {
				old.unwanted = true
				t.freeUnreachable(old)
			}
		}
	}
}

// freeUnreachable frees as much of c as nobody can ask for any more.
func (t *Table) freeUnreachable(c *Command) {
	switch {
	case !c.retired || c.attachments > 0:
	case c.evicted:
		if t.byRequest[c.RequestID] == c {
			delete(t.byRequest, c.RequestID)
		}
		c.erase()
	case !c.Detached || c.unwanted || t.closed:
		c.dropOutput()
	}
}

func (c *Command) replayBytes() (total int) {
	for i := range c.streams.Output {
		_, kept := c.streams.Output[i].Len()
		total += min(kept, ReplayBytes)
	}
	return total
}
