package sandbox

import (
	"bytes"
	"slices"
	"strconv"

	"github.com/cordon/cordon/internal/errdefs"
)

const (
	// MaxEndedCommands is how many ended commands stay on record, of the
	// detached ones and of the others: thousands of short Execs must not push
	// out a background job's result.
	MaxEndedCommands = 64
	// ReplayBytes is how much is kept of each stream of a detached command.
	ReplayBytes = 1 << 20
	// maxEndedReplayBytes bounds that for a sandbox's ended commands together.
	maxEndedReplayBytes = 16 << 20
	maxRecordedArgv     = 4 << 10
)

// commandTable is a sandbox's commands. Sandbox.mu guards it.
type commandTable struct {
	lastID uint64
	// all is in order of start, and retired in order of end.
	all, retired []*Command
}

func (s *Sandbox) addCommand(c *Command) {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.commands.lastID++
	c.info.ID = strconv.FormatUint(s.commands.lastID, 10)
	s.commands.all = append(s.commands.all, c)
}

// retireCommand notes that c is over, and forgets what is then too old.
func (s *Sandbox) retireCommand(c *Command) {
	s.mu.Lock()
	defer s.mu.Unlock()
	t := &s.commands
	t.retired = append(t.retired, c)
	alike, replayBytes := 0, 0
	for i, old := range slices.Backward(t.retired) {
		if old.info.Detached != c.info.Detached {
			continue
		}
		if alike++; alike > MaxEndedCommands {
			t.retired = slices.Delete(t.retired, i, i+1)
			t.all = slices.DeleteFunc(t.all, func(other *Command) bool { return other == old })
			return
		}
		if old.info.Detached {
			if replayBytes += old.replay[0].Len() + old.replay[1].Len(); replayBytes > maxEndedReplayBytes || s.state >= Ended {
				old.dropOutput()
			}
		}
	}
}

func (t *commandTable) dropOutput() {
	for _, c := range t.retired {
		c.dropOutput()
	}
}

func (c *Command) dropOutput() {
	if c.info.Detached {
		c.replay[0].Drop()
		c.replay[1].Drop()
	}
}

// Commands returns the commands on record, oldest first.
func (s *Sandbox) Commands() []*Command {
	s.mu.Lock()
	defer s.mu.Unlock()
	return slices.Clone(s.commands.all)
}

// Command returns the command with an id.
func (s *Sandbox) Command(id string) (*Command, error) {
	s.mu.Lock()
	defer s.mu.Unlock()
	if i := slices.IndexFunc(s.commands.all, func(c *Command) bool { return c.info.ID == id }); i >= 0 {
		return s.commands.all[i], nil
	}
	return nil, errdefs.New(errdefs.CommandNotFound, "command_id", "sandbox %s has no command %.40q on record", s.id, id)
}

// clipArgv copies the start of argv, so that a record does not pin a whole request.
func clipArgv(argv [][]byte) [][]byte {
	var clipped [][]byte
	room := maxRecordedArgv
	for _, arg := range argv {
		if room <= 0 {
			break
		}
		clipped = append(clipped, bytes.Clone(arg[:min(len(arg), room)]))
		room -= len(arg) + 1
	}
	return clipped
}
