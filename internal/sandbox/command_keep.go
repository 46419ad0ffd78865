package sandbox

import (
	"os"
	"time"

	"github.com/cordon/cordon/internal/child/pid1"
	"github.com/cordon/cordon/internal/model/events"
	"github.com/cordon/cordon/internal/process/keeper"
	"github.com/cordon/cordon/internal/sandbox/stdio"
)

const (
	spoolEntry    = "spool"
	commandPrefix = "command/"
)

func (s *Sandbox) commandBucket() *keeper.Bucket { return s.bucket.Sub("commands") }

// keptCommand is a command's entry on the bucket, and a stored format. Its
// descriptors are those of its streams, until it is drained.
type keptCommand struct {
	commandOrigin
	commandProgress
	Streams stdio.Kept `json:"streams"`
	// LastID outlasts the record of the command that had it, so that none is reused.
	LastID uint64 `json:"last_id"`
}

// commandOrigin is what is known of a command before it starts.
type commandOrigin struct {
	Number      uint64   `json:"number"`
	Argv        [][]byte `json:"argv"`
	Detached    bool     `json:"detached,omitempty"`
	Terminal    bool     `json:"terminal,omitempty"`
	RequestID   string   `json:"request_id,omitempty"`
	Fingerprint []byte   `json:"fingerprint,omitempty"`
	// Started is for people. Began is the same moment on a clock that is never set.
	Started time.Time     `json:"started"`
	Began   pid1.Instant  `json:"began"`
	Timeout time.Duration `json:"timeout,omitempty"`
	Leaf    uint64        `json:"leaf"`
	// The result reports what has been added to these.
	HitsBefore    uint64      `json:"hits_before,omitempty"`
	RefusedBefore events.Mark `json:"refused_before,omitempty"`
}

// commandProgress is how far a command has got.
type commandProgress struct {
	// PID is saved with the next change, since init can repeat it.
	PID int `json:"pid,omitempty"`
	// StdinEnd is the offset at which the input was last ended.
	StdinEnd *uint64 `json:"stdin_end,omitempty"`
	// Followers counts the attachments to a detached command that will resume.
	Followers int     `json:"followers,omitempty"`
	Result    *Result `json:"result,omitempty"`
	// Drained says that all output is in the spool, and Dropped that it has left it.
	Drained bool `json:"drained,omitempty"`
	Dropped bool `json:"dropped,omitempty"`
	erased  bool
}

// deadline is zero for a command with no timeout.
func (o *commandOrigin) deadline() pid1.Instant {
	if o.Timeout == 0 {
		return 0
	}
	return o.Began.Add(o.Timeout)
}

// put needs mu, once the command is listed.
func (c *Command) put() error {
	if c.erased {
		return nil
	}
	var files []*os.File
	if !c.Drained {
		files = c.streams.Files(c.StdinEnd == nil)
	}
	return c.bucket.Put(commandPrefix+c.id(), &keptCommand{
		commandOrigin: c.commandOrigin, commandProgress: c.commandProgress,
		Streams: c.streams.Kept(c.Dropped), LastID: c.sandbox.commands.lastID.Load(),
	}, files...)
}

// save is put for a change that has happened whether or not it can be kept.
func (c *Command) save() {
	if err := c.put(); err != nil {
		c.sandbox.manager.log.Error("cannot keep a command's record", "sandbox", c.sandbox.id, "command", c.id(), "error", err)
	}
}

// dropOutput frees the output of a command that is drained.
func (c *Command) dropOutput() {
	c.mu.Lock()
	defer c.mu.Unlock()
	if !c.Dropped {
		// First, or two records might name one slot of the spool.
		c.Dropped = true
		c.save()
		c.streams.Drop()
	}
}

// erase removes all that is left of a command that is drained, or never ran.
func (c *Command) erase() {
	c.mu.Lock()
	defer c.mu.Unlock()
	c.erased, c.Dropped = true, true
	c.bucket.Delete(commandPrefix + c.id())
	c.streams.Drop()
}

// spool returns the sandbox's spool, which its first command makes. The sandbox must be held.
func (s *Sandbox) spool() (*stdio.Spool, error) {
	s.mu.Lock()
	defer s.mu.Unlock()
	if t := &s.commands; t.spool == nil {
		spool, err := stdio.NewSpool(s.meterOutput)
		if err != nil {
			return nil, err
		}
		t.bucket = s.commandBucket()
		if err := t.bucket.Put(spoolEntry, nil, spool.File()); err != nil {
			spool.Close(nil)
			return nil, err
		}
		t.spool = spool
	}
	return s.commands.spool, nil
}
