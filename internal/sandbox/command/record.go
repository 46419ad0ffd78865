package command

import (
	"os"
	"time"

	"github.com/cordon/cordon/internal/backend"
	"github.com/cordon/cordon/internal/model/events"
	"github.com/cordon/cordon/internal/model/initmsg"
	"github.com/cordon/cordon/internal/process/keeper"
	"github.com/cordon/cordon/internal/sandbox/stdio"
)

// spoolEntry has only a descriptor: the file that holds the commands' output.
const spoolEntry = "spool"

var records = keeper.Record[saved]{Name: "command/", Version: 1}

// saved is a command's record in the keeper. Its descriptors are those of the
// command's streams, until it is drained.
type saved struct {
	origin
	progress
	Streams stdio.Kept `json:"streams"`
	// LastID outlasts the record of the command that had it, so that none is reused.
	LastID uint64 `json:"last_id"`
}

// origin is what is known of a command before it starts.
type origin struct {
	Number      uint64   `json:"number"`
	Argv        [][]byte `json:"argv"`
	Detached    bool     `json:"detached,omitempty"`
	Terminal    bool     `json:"terminal,omitempty"`
	RequestID   string   `json:"request_id,omitempty"`
	Fingerprint []byte   `json:"fingerprint,omitempty"`
	// Started is for people. Began is the same moment on a clock that is never set.
	Started time.Time       `json:"started"`
	Began   initmsg.Instant `json:"began"`
	Timeout time.Duration   `json:"timeout,omitempty"`
	backend.Handle
	// RefusedBefore lets the result report only the refusals since.
	RefusedBefore events.Mark `json:"refused_before,omitempty"`
}

// progress is how far a command has got.
type progress struct {
	// PID is saved with the next change, since the back end can repeat it.
	PID int `json:"pid,omitempty"`
	// Annotation is dropped at the command's end.
	Annotation string `json:"annotation,omitempty"`
	// StdinEnd is the offset at which the input was last ended.
	StdinEnd *uint64 `json:"stdin_end,omitempty"`
	// Followers counts the attachments to a detached command that will resume.
	Followers int     `json:"followers,omitempty"`
	Result    *Result `json:"result,omitempty"`
	// Sent is the furthest that any reader has got in stdout and stderr. It is saved when a follower comes or goes.
	Sent [2]uint64 `json:"sent,omitzero"`
	// Drained says that all output is in the spool, and Dropped that it has left it.
	Drained bool `json:"drained,omitempty"`
	Dropped bool `json:"dropped,omitempty"`
	erased  bool
}

func (o *origin) timing() backend.Timing {
	if o.Timeout == 0 {
		return backend.Timing{Began: o.Began}
	}
	return backend.Timing{Began: o.Began, Deadline: o.Began.Add(o.Timeout)}
}

// save writes the command's record to the keeper. The caller holds mu, unless the
// command is not listed yet.
func (c *Command) save() error {
	if c.erased {
		return nil
	}
	var files []*os.File
	if !c.Drained {
		files = c.streams.Files(c.StdinEnd == nil)
	}
	return records.At(c.id()).Save(c.table.Bucket, saved{
		origin: c.origin, progress: c.progress, Streams: c.streams.Kept(c.Dropped), LastID: c.table.lastID.Load(),
	}, files...)
}

// saveOrLog is save for a change that has happened whether or not it can be kept.
func (c *Command) saveOrLog() {
	if err := c.save(); err != nil {
		c.table.Log.Error("cannot keep a command's record", "command", c.id(), "error", err)
	}
}

// dropOutput frees the output of a command that is drained.
func (c *Command) dropOutput() {
	c.mu.Lock()
	defer c.mu.Unlock()
	if !c.Dropped {
		// The keeper gets the record first, or a successor could find it naming a freed slot of the spool.
		c.Dropped = true
		c.saveOrLog()
		c.table.Bucket.AfterSync(c.streams.Drop)
	}
}

// erase removes all that is left of a command that is drained, or never ran.
func (c *Command) erase() {
	c.mu.Lock()
	defer c.mu.Unlock()
	c.erased, c.Dropped = true, true
	records.At(c.id()).Delete(c.table.Bucket)
	c.table.Bucket.AfterSync(c.streams.Drop)
}

// openSpool returns the sandbox's spool, which its first command makes.
func (t *Table) openSpool() (*stdio.Spool, error) {
	t.mu.Lock()
	defer t.mu.Unlock()
	if t.spool == nil {
		spool, err := stdio.NewSpool(t.Meter)
		if err != nil {
			return nil, err
		}
		if err := t.Bucket.Put(spoolEntry, nil, spool.File()); err != nil {
			spool.Close(nil)
			return nil, err
		}
		t.spool = spool
	}
	return t.spool, nil
}
