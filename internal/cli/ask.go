package cli

import (
	"context"
	"errors"
	"fmt"
	"io"
	"os"
	"slices"
	"strings"
	"sync"
	"time"

	"golang.org/x/sys/unix"

	"github.com/cordon/cordon/client"
	cordonv1 "github.com/cordon/cordon/gen/cordon/v1"
)

// asker puts a sandbox's held connections to the user.
type asker struct {
	*app
	sandbox *client.Sandbox
	console *console
	// changed is raised by events that add or remove an ask. The sandbox's
	// record says which are open, since events can be folded.
	changed chan struct{}
}

// answerAsks runs until ctx or the sandbox ends.
func (a *app) answerAsks(ctx context.Context, sandbox *client.Sandbox, console *console) {
	k := &asker{app: a, sandbox: sandbox, console: console, changed: make(chan struct{}, 1)}
	ctx, cancel := context.WithCancel(ctx)
	var watcher sync.WaitGroup
	defer watcher.Wait()
	defer cancel()
	watcher.Go(func() {
		defer cancel()
		k.watch(ctx)
	})

	var told []*cordonv1.Ask
	for again := false; ; {
		if !again {
			select {
			case <-ctx.Done():
				return
			case <-k.changed:
			}
		}
		open := k.openAsks(ctx)
		if again = len(open) > 0 && k.prompt(ctx, open[0]); again {
			continue
		}
		for _, ask := range open {
			if ctx.Err() == nil && !holds(told, ask) {
				k.sayf("%s is waiting; to let it through, run: %s approve %s %s", destination(ask.GetHost(), ask.GetPort(), ""),
					k.supctl(), sandbox.ID(), shellQuote(ask.GetHost()))
			}
		}
		told = open
	}
}

// watch stops at a broken stream, which the command's own stream reports too.
func (k *asker) watch(ctx context.Context) {
	for event, err := range k.sandbox.Events(ctx, client.EventOptions{Follow: true}) {
		if err != nil {
			return
		}
		switch event.GetType() {
		case cordonv1.EventType_EVENT_TYPE_ASKED, cordonv1.EventType_EVENT_TYPE_ANSWERED,
			cordonv1.EventType_EVENT_TYPE_COMMAND_ENDED, cordonv1.EventType_EVENT_TYPE_GAP:
			select {
			case k.changed <- struct{}{}:
			default:
			}
		default:
		}
	}
}

// openAsks returns none once nothing runs, so that a prompt does not hold back
// the last output of a command that has given up waiting.
func (k *asker) openAsks(ctx context.Context) []*cordonv1.Ask {
	record, err := k.sandbox.Get(ctx)
	if err != nil || len(record.GetAsks()) == 0 {
		return nil
	}
	commands, _ := k.sandbox.Commands(ctx)
	if !slices.ContainsFunc(commands, func(c *cordonv1.CommandInfo) bool { return c.GetResult() == nil }) {
		return nil
	}
	return record.GetAsks()
}

func holds(asks []*cordonv1.Ask, ask *cordonv1.Ask) bool {
	return slices.ContainsFunc(asks, func(a *cordonv1.Ask) bool { return a.GetHost() == ask.GetHost() && a.GetPort() == ask.GetPort() })
}

// prompt asks on the terminal until it has an answer or the ask has gone. It
// reports false if there is no terminal to ask on.
func (k *asker) prompt(ctx context.Context, ask *cordonv1.Ask) bool {
	tty, err := os.OpenFile("/dev/tty", os.O_RDWR, 0)
	if err != nil {
		return false
	}
	defer tty.Close()
	k.console.keyboard.Lock()
	defer k.console.keyboard.Unlock()
	k.console.screen.Lock()
	defer k.console.screen.Unlock()
	if !takeTerminal(tty) {
		return false
	}

	// The read is interrupted when somebody else answers, or nobody does in time.
	waiting, stop := context.WithCancel(ctx)
	var withdrawer sync.WaitGroup
	defer withdrawer.Wait()
	defer stop()
	withdrawer.Go(func() {
		k.awaitWithdrawal(waiting, ask)
		_ = tty.SetReadDeadline(time.Now())
	})

	newline := k.console.newline()
	say := func(text string) { _, _ = io.WriteString(tty, text) }
	for say(newline); ; {
		say(fmt.Sprintf("supctl: allow %s? [y]es, [a]lways, [N]o, ne[v]er: ", escape(destination(ask.GetHost(), ask.GetPort(), ""))))
		line, err := readLine(tty, k.console.isRaw())
		if err != nil {
			say("(no longer waiting)" + newline)
			return errors.Is(err, os.ErrDeadlineExceeded)
		}
		answer, ok := parseAnswer(line)
		if !ok {
			continue
		}
		answer.Host, answer.Port = ask.GetHost(), ask.GetPort()
		err = k.sandbox.AnswerAsk(ctx, answer)
		if err != nil {
			say("supctl: " + escape(err.Error()) + newline)
		}
		return err == nil || errors.Is(err, client.ErrAskNotFound)
	}
}

// takeTerminal reports whether supctl is in the foreground, and if so drops
// what was typed earlier, which was not typed as an answer.
func takeTerminal(tty *os.File) (ok bool) {
	// File.Fd would turn read deadlines off.
	raw, err := tty.SyscallConn()
	return err == nil && raw.Control(func(fd uintptr) {
		ok = !inBackground(int(fd)) && unix.IoctlSetInt(int(fd), unix.TCFLSH, unix.TCIFLUSH) == nil
	}) == nil && ok
}

func (k *asker) awaitWithdrawal(ctx context.Context, ask *cordonv1.Ask) {
	for {
		select {
		case <-ctx.Done():
			return
		case <-k.changed:
			if !holds(k.openAsks(ctx), ask) {
				return
			}
		}
	}
}

// readLine reads up to the end of a line. A raw terminal leaves echo and
// erasing to it. Ctrl-C and Ctrl-D give an empty line.
func readLine(tty io.ReadWriter, raw bool) (string, error) {
	const ctrlC, ctrlD, erase = 0x03, 0x04, 0x7f
	echo := func(text string) {
		if raw {
			_, _ = io.WriteString(tty, text)
		}
	}
	var line []byte
	for key := make([]byte, 1); ; {
		_, err := tty.Read(key)
		switch {
		case errors.Is(err, io.EOF), err == nil && (key[0] == ctrlC || key[0] == ctrlD):
			echo("\r\n")
			return "", nil
		case err != nil:
			return "", err
		case key[0] == '\r' || key[0] == '\n':
			echo("\r\n")
			return string(line), nil
		case key[0] == erase || key[0] == '\b':
			if len(line) > 0 {
				line = line[:len(line)-1]
				echo("\b \b")
			}
		default:
			// Control characters are kept, so that a terminal's reply to a
			// workload's query can never spell an answer.
			line = append(line, key[0])
			echo(choose(key[0] >= ' ' && key[0] < erase, string(key), "?"))
		}
	}
}

func parseAnswer(line string) (*cordonv1.AnswerAskRequest, bool) {
	switch strings.ToLower(strings.TrimSpace(line)) {
	case "y", "yes":
		return &cordonv1.AnswerAskRequest{Approve: true}, true
	case "a", "always":
		return &cordonv1.AnswerAskRequest{Approve: true, Always: true}, true
	case "", "n", "no":
		return &cordonv1.AnswerAskRequest{}, true
	case "v", "never":
		return &cordonv1.AnswerAskRequest{Always: true}, true
	default:
		return nil, false
	}
}
