package sandbox

import (
	"bytes"
	"cmp"
	"slices"
	"strconv"
	"sync"
	"sync/atomic"

	"github.com/cordon/cordon/internal/model/clip"
	"github.com/cordon/cordon/internal/model/errdefs"
	"github.com/cordon/cordon/internal/process/keeper"
	"github.com/cordon/cordon/internal/sandbox/stdio"
)

const (
	// MaxEndedCommands is how many ended commands stay on record, of the
	// detached ones and of the others: thousands of short Execs must not push
	// out a background job's result.
	MaxEndedCommands = 64
	// ReplayBytes is how much is kept of each stream of a detached command.
	ReplayBytes = 1 << 20
	// maxEndedReplayBytes bounds that for a sandbox's ended commands together, and
	// crowdedReplayBytes does while its owner has too much output in memory.
	maxEndedReplayBytes = 16 << 20
	crowdedReplayBytes  = 256 << 10
	maxRecordedArgv     = 4 << 10
)

// commandTable is a sandbox's commands. Sandbox.mu guards all but the first three.
type commandTable struct {
	lastID atomic.Uint64
	// starting has a channel for each request id that is being acted on.
	starting sync.Map
	leaves   leafStock

	bucket *keeper.Bucket
	spool  *stdio.Spool
	// loaded are the commands of an earlier supervisor, during their adoption.
	loaded []*Command

	// listed is in order of id, and retired in order of end.
	listed, retired []*Command
	// byRequest also has commands that are no longer listed, but still claimed.
	byRequest map[string]*Command
	closed    bool
}

func (t *commandTable) find(number uint64) (int, bool) {
	return slices.BinarySearchFunc(t.listed, number, func(c *Command, n uint64) int { return cmp.Compare(c.Number, n) })
}

func (t *commandTable) add(c *Command) {
	i, _ := t.find(c.Number)
	t.listed = slices.Insert(t.listed, i, c)
	if c.RequestID != "" {
		if t.byRequest == nil {
			t.byRequest = map[string]*Command{}
		}
		t.byRequest[c.RequestID] = c
	}
}

// retire notes that c is over, and forgets what is then too old.
func (t *commandTable) retire(c *Command) {
	t.retired, c.retired = append(t.retired, c), true
	t.settle(c)
	alike, replayBytes, room := 0, 0, maxEndedReplayBytes
	if c.Detached && c.sandbox.meterOutput(0) {
		room = max(crowdedReplayBytes, c.replayBytes())
	}
	for i, old := range slices.Backward(t.retired) {
		if old.Detached != c.Detached {
			continue
		}
		if alike++; alike > MaxEndedCommands {
			at, _ := t.find(old.Number)
			t.listed, t.retired = slices.Delete(t.listed, at, at+1), slices.Delete(t.retired, i, i+1)
			old.evicted = true
			t.settle(old)
			return
		}
		if old.Detached {
			if replayBytes += old.replayBytes(); replayBytes > room {
				old.unwanted = true
				t.settle(old)
			}
		}
	}
}

// settle frees as much of c as nobody can ask for any more.
func (t *commandTable) settle(c *Command) {
	switch {
	case !c.retired || c.claims > 0:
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

// dropOutput follows the sandbox's end. Those who are reading may finish, even
// under the next supervisor.
func (t *commandTable) dropOutput() {
	t.closed = true
	for _, c := range t.retired {
		t.settle(c)
	}
	if t.spool != nil {
		t.spool.Close(func() { t.bucket.Delete(spoolEntry) })
	}
}

// Commands returns the commands on record, oldest first.
func (s *Sandbox) Commands() []*Command {
	s.mu.Lock()
	defer s.mu.Unlock()
	return slices.Clone(s.commands.listed)
}

// Command returns the command with an id.
func (s *Sandbox) Command(id string) (*Command, error) {
	number, _ := strconv.ParseUint(id, 10, 64)
	s.mu.Lock()
	defer s.mu.Unlock()
	if i, ok := s.commands.find(number); ok && s.commands.listed[i].id() == id {
		return s.commands.listed[i], nil
	}
	return nil, s.noCommand(id)
}

func (s *Sandbox) noCommand(id string) error {
	return errdefs.New(errdefs.CommandNotFound, "command_id", "sandbox %s has no command %.40q on record", s.id, id)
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
