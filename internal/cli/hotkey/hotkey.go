// Package hotkey stands between the user's terminal and a command that runs on it, and opens
// supctl's menu when the user presses one key. Nothing else opens the menu, so what is typed for
// the command is never taken for an answer. It runs with the user's rights.
package hotkey

import (
	"context"
	"fmt"
	"io"
	"os"
	"strings"
	"sync"
	"time"

	"github.com/cordon/cordon/client"
	cordonv1 "github.com/cordon/cordon/gen/cordon/v1"
	"github.com/cordon/cordon/internal/cli/output"
	"github.com/cordon/cordon/internal/cli/session"
	"github.com/cordon/cordon/internal/cli/terminal"
	"github.com/cordon/cordon/internal/cli/terminal/escape"
)

const ctrlC, ctrlZ, esc = 0x03, 0x1a, 0x1b

// A Key is a control key's ASCII code.
type Key byte

func (k Key) String() string { return fmt.Sprintf("Ctrl-%c", '@'+byte(k)) }

// FromEnvironment returns the key that $CORDON_HOTKEY names, or else Ctrl-].
func FromEnvironment() (Key, error) {
	text := os.Getenv("CORDON_HOTKEY")
	if text == "" {
		return ']' & 0x1f, nil
	}
	// The keys that are left out are Backspace, Tab and Enter, or mean something in the menu.
	name, ok := strings.CutPrefix(strings.ToLower(text), "ctrl-")
	if !ok || len(name) != 1 || !strings.Contains(`abdefgklnopqrstuvwxy]\`, name) {
		return 0, fmt.Errorf(`CORDON_HOTKEY=%s: want ctrl-], ctrl-\, or ctrl- and a letter other than c, h, i, j, m and z`, text)
	}
	return Key(name[0] & 0x1f), nil
}

// Config says what the menu works on, and what it offers.
type Config struct {
	*session.Session
	Console *terminal.Console
	Key     Key
	Sandbox *client.Sandbox
	Spec    *cordonv1.Spec
	// Repaint makes the command draw its screen again.
	Repaint func()
	// Remember saves a rule for the project. Detach leaves the command running without the
	// terminal. Suspend stops it until the user's shell continues it. Each may be nil.
	Remember        func(rule string) error
	Detach, Suspend func()
	// TakesCtrlZ says that Ctrl-Z calls Suspend, and does not reach the command.
	TakesCtrlZ bool
}

// A Filter is the command's stdin and stdout.
type Filter struct {
	Config
	ctx    context.Context
	cancel context.CancelFunc

	// screen is held during each write, and while the menu is open. It guards recorder.
	screen   sync.Mutex
	recorder escape.Recorder

	// Only Read uses these. queue is what has been read and not looked at, and passed is what
	// the command has yet to get.
	decoder escape.Decoder
	queue   []input
	passed  []byte
}

type input struct {
	escape.Input
	// alone says that no other key came in the same read, as it would in a paste or a reply.
	alone bool
}

// New returns a filter for a terminal in raw mode. The caller must call Close.
func New(ctx context.Context, config Config) *Filter {
	f := &Filter{Config: config}
	f.ctx, f.cancel = context.WithCancel(ctx)
	return f
}

// Close closes the menu if it is open, and undoes the modes that the command has left set.
func (f *Filter) Close() {
	f.cancel()
	done := make(chan struct{})
	go func() {
		defer close(done)
		f.screen.Lock()
		defer f.screen.Unlock()
		f.draw(f.recorder.Undo())
	}()
	// A terminal that takes no output must not keep supctl from ending.
	select {
	case <-done:
	case <-time.After(3 * time.Second):
	}
}

// Write passes the command's output on. It waits while the menu is open.
func (f *Filter) Write(p []byte) (int, error) {
	defer f.Console.RestoreOnPanic()
	f.screen.Lock()
	defer f.screen.Unlock()
	f.recorder.Record(p)
	return f.Stdout.Write(p)
}

// Notice shows a line amid the command's output, and rings the bell.
func (f *Filter) Notice(line string) {
	f.screen.Lock()
	defer f.screen.Unlock()
	f.draw(f.recorder.Notice("supctl: " + output.Escape(line) + "\a"))
}

// draw writes to the terminal. The command's next write reports a failure.
func (f *Filter) draw(text string) { _, _ = io.WriteString(f.Stdout, text) }

// Read returns what the user types for the command. The menu runs within it.
func (f *Filter) Read(p []byte) (int, error) {
	defer f.Console.RestoreOnPanic()
	for len(f.passed) == 0 {
		if len(f.queue) == 0 {
			if err := f.fill(); err != nil {
				return 0, err
			}
		}
		for len(f.queue) > 0 {
			// What came before such a key goes to the command first.
			if f.takes(f.queue[0]) && len(f.passed) > 0 {
				break
			}
			switch in := f.take(); {
			case !f.takes(in):
				f.passed = append(f.passed, in.Raw...)
			case in.Code == ctrlZ:
				f.Suspend()
			default:
				f.openMenu()()
			}
		}
	}
	n := copy(p, f.passed)
	f.passed = f.passed[n:]
	return n, nil
}

// takes reports whether an input is meant for supctl.
func (f *Filter) takes(in input) bool {
	return in.Kind == escape.Key && (Key(in.Code) == f.Key || in.Code == ctrlZ && f.TakesCtrlZ)
}

func (f *Filter) take() input {
	in := f.queue[0]
	f.queue = f.queue[1:]
	return in
}

// fill reads the terminal once, into the queue.
func (f *Filter) fill() error {
	data := make([]byte, 4096)
	n, err := f.Console.Input().Read(data)
	inputs, others := f.decoder.Decode(data[:n], time.Now()), -1
	for _, in := range inputs {
		if in.Kind != escape.Release {
			others++
		}
	}
	for _, in := range inputs {
		f.queue = append(f.queue, input{in, others == 0})
	}
	return err
}

// awaitInput returns the next key or paste, or false if there is none by the deadline. It keeps
// the terminal's replies for the command, which may be waiting for one.
func (f *Filter) awaitInput(deadline time.Time) (input, bool) {
	const checkContext = 100 * time.Millisecond
	for f.ctx.Err() == nil {
		switch left := time.Until(deadline); {
		case len(f.queue) > 0:
			switch in := f.take(); in.Kind {
			case escape.Key, escape.Paste:
				return in, true
			case escape.Reply:
				f.passed = append(f.passed, in.Raw...)
			default:
			}
		case left <= 0, f.Console.HasInput(min(left, checkContext)) && f.fill() != nil:
			return input{}, false
		}
	}
	return input{}, false
}
