package pid1

import (
	"math"
	"strings"
	"sync"

	"golang.org/x/sys/unix"
)

// Command is a command that init was asked to start.
type Command struct {
	// Started receives once: the command's pid inside, or why there is none.
	Started chan Started
	// Exited receives once, after a successful start.
	Exited chan Exit

	init *Init
	id   uint64
	// The ledger's lock guards these.
	running, over, safe bool
}

// Started is the outcome of starting a command.
type Started struct {
	PID int
	Err *StartError
}

// Exit is how and when a command ended, by init's word.
type Exit struct {
	Status unix.WaitStatus
	At     Instant
	// Refused names the forbidden calls that it made.
	Refused []string
}

// ledger is what init owes the supervisor. It admits each answer once, and nothing else.
type ledger struct {
	mu       sync.Mutex
	commands map[uint64]*Command
	// settled are the commands that init may forget. They go with the next
	// request, so that they cost no message.
	settled []uint64

	// recalled is not nil while a recall is under way, and is closed at its end.
	recalled chan struct{}
	nonce    uint64
	// stale is set until init gets to the recall: all before is for an earlier supervisor.
	stale   bool
	unknown []uint64
}

func (l *ledger) expect(i *Init, id uint64) *Command {
	c := &Command{Started: make(chan Started, 1), Exited: make(chan Exit, 1), init: i, id: id}
	l.mu.Lock()
	defer l.mu.Unlock()
	if l.commands == nil {
		l.commands = map[uint64]*Command{}
	}
	l.commands[id] = c
	return c
}

// admit reports whether r answers a request.
func (l *ledger) admit(r report) bool {
	l.mu.Lock()
	defer l.mu.Unlock()
	if l.stale {
		l.stale = r.Kind != saidRecalling || r.ID != l.nonce
		return true
	}
	if r.Kind == saidRecalled && l.recalled != nil && r.ID == l.nonce {
		close(l.recalled)
		l.recalled = nil
		return true
	}
	c := l.commands[r.ID]
	switch {
	case c == nil:
		return false
	case !c.running && r.Kind == saidStarted && r.Number > 1 && r.Number <= math.MaxInt32:
		c.running = true
		c.Started <- Started{PID: int(r.Number)}
		return true
	case !c.running && r.Kind == saidFailed && r.Number >= CodeFailed && r.Number <= CodeNotFound:
		c.Started <- Started{Err: &StartError{Code: int(r.Number), Message: r.Text}}
	case !c.running && r.Kind == saidUnknown && l.recalled != nil:
		l.unknown = append(l.unknown, r.ID)
	case c.running && r.Kind == saidExited && r.Number <= math.MaxUint16:
		c.Exited <- Exit{Status: unix.WaitStatus(r.Number), At: r.At, Refused: strings.Fields(r.Text)}
	default:
		return false
	}
	delete(l.commands, r.ID)
	c.over = true
	l.settle(c)
	return true
}

func (l *ledger) settle(c *Command) {
	if c.over && c.safe {
		l.settled = append(l.settled, c.id)
	}
}

func (l *ledger) takeSettled() (ids []uint64) {
	l.mu.Lock()
	defer l.mu.Unlock()
	ids, l.settled = l.settled, nil
	return ids
}

// Forget says that the command's result no longer depends on init's memory.
func (c *Command) Forget() {
	l := &c.init.ledger
	l.mu.Lock()
	defer l.mu.Unlock()
	c.safe = true
	l.settle(c)
}

// Signal signals the command's process group, unless the command has ended.
func (c *Command) Signal(sig unix.Signal) error {
	return c.init.ask(request{Kind: askSignal, ID: c.id, Number: uint64(sig)})
}
