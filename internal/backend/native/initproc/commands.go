package initproc

import (
	"math"
	"strings"
	"sync"

	"golang.org/x/sys/unix"

	"github.com/cordon/cordon/internal/model/initmsg"
)

// Command is a command that init was asked to start.
type Command struct {
	// Started receives once: the command's pid inside, or why there is none.
	Started chan Started
	// Exited receives once, after a successful start.
	Exited chan Exit

	init *Init
	id   uint64
	// running is set when init reports the start, over at init's last report, and stored by Forget.
	// The tracker's lock guards them.
	running, over, stored bool
}

// Started is the outcome of starting a command.
type Started struct {
	PID int
	Err *initmsg.StartError
}

// Exit is how and when a command ended, as init reports it.
type Exit struct {
	Status unix.WaitStatus
	At     initmsg.Instant
	// Refused names the forbidden system calls that the command made.
	Refused []string
}

// tracker holds the commands on which init has yet to report. It accepts each expected report
// once, and no other.
type tracker struct {
	mu       sync.Mutex
	commands map[uint64]*Command
	// forgettable are the commands that init may forget. Their ids go with the next request, so
	// that they cost no message.
	forgettable []uint64

	// recalled is not nil while a recall is under way, and is closed at its end.
	recalled chan struct{}
	nonce    uint64
	// stale is set until init begins to answer the recall. Reports before that were meant for an
	// earlier supervisor, and are dropped.
	stale bool
	// unknown are the recalled commands that init has never heard of.
	unknown []uint64
}

// expect returns a Command that receives the reports on id.
func (t *tracker) expect(i *Init, id uint64) *Command {
	c := &Command{Started: make(chan Started, 1), Exited: make(chan Exit, 1), init: i, id: id}
	t.mu.Lock()
	defer t.mu.Unlock()
	if t.commands == nil {
		t.commands = map[uint64]*Command{}
	}
	t.commands[id] = c
	return c
}

// admit passes a report to its Command. It returns false if the report answers no open request.
func (t *tracker) admit(r initmsg.Report) bool {
	t.mu.Lock()
	defer t.mu.Unlock()
	if t.stale {
		t.stale = r.Kind != initmsg.ReportRecalling || r.ID != t.nonce
		return true
	}
	if r.Kind == initmsg.ReportRecalled && t.recalled != nil && r.ID == t.nonce {
		close(t.recalled)
		t.recalled = nil
		return true
	}
	c := t.commands[r.ID]
	switch {
	case c == nil:
		return false
	case !c.running && r.Kind == initmsg.ReportStarted && r.Number > 1 && r.Number <= math.MaxInt32:
		c.running = true
		c.Started <- Started{PID: int(r.Number)}
		return true
	case !c.running && r.Kind == initmsg.ReportFailed && r.Number >= initmsg.CodeFailed && r.Number <= initmsg.CodeNotFound:
		c.Started <- Started{Err: &initmsg.StartError{Code: int(r.Number), Message: r.Text}}
	case !c.running && r.Kind == initmsg.ReportUnknown && t.recalled != nil:
		t.unknown = append(t.unknown, r.ID)
	case c.running && r.Kind == initmsg.ReportExited && r.Number <= math.MaxUint16:
		c.Exited <- Exit{Status: unix.WaitStatus(r.Number), At: r.At, Refused: strings.Fields(r.Text)}
	default:
		return false
	}
	delete(t.commands, r.ID)
	c.over = true
	t.checkForgettable(c)
	return true
}

// checkForgettable lets init forget a command that has ended and whose result is stored. The
// caller holds mu.
func (t *tracker) checkForgettable(c *Command) {
	if c.over && c.stored {
		t.forgettable = append(t.forgettable, c.id)
	}
}

func (t *tracker) takeForgettable() (ids []uint64) {
	t.mu.Lock()
	defer t.mu.Unlock()
	ids, t.forgettable = t.forgettable, nil
	return ids
}

// Forget lets init drop its record of the command once the command has ended. Call it when the
// result has been stored elsewhere.
func (c *Command) Forget() {
	t := &c.init.tracker
	t.mu.Lock()
	defer t.mu.Unlock()
	c.stored = true
	t.checkForgettable(c)
}

// Signal signals the command's process group, unless the command has ended.
func (c *Command) Signal(sig unix.Signal) error {
	return c.init.request(initmsg.Request{Kind: initmsg.RequestSignal, ID: c.id, Number: uint64(sig)})
}
