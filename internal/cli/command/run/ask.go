package run

import (
	"context"
	"errors"
	"fmt"
	"io"
	"math/rand/v2"
	"os"
	"slices"
	"strings"
	"sync"
	"time"

	"github.com/cordon/cordon/client"
	cordonv1 "github.com/cordon/cordon/gen/cordon/v1"
	"github.com/cordon/cordon/internal/cli/hotkey"
	"github.com/cordon/cordon/internal/cli/output"
	"github.com/cordon/cordon/internal/cli/session"
	"github.com/cordon/cordon/internal/cli/terminal"
	"github.com/cordon/cordon/internal/cli/terminal/escape"
)

// asker asks the user about the connections that a sandbox holds under --ask.
type asker struct {
	*session.Session
	sandbox *client.Sandbox
	console *terminal.Console
	// menu is nil unless the command runs on the user's terminal.
	menu *hotkey.Filter
	// changed receives after an event that adds or removes an ask. Events can be merged,
	// so the open asks are read from the sandbox's record.
	changed chan struct{}
}

// answerAsks prompts for each held connection, until ctx or the sandbox ends. With a menu it
// only names the hot key, and without a terminal the command that approves the connection.
func answerAsks(ctx context.Context, sess *session.Session, sandbox *client.Sandbox, console *terminal.Console, menu *hotkey.Filter) {
	k := &asker{Session: sess, sandbox: sandbox, console: console, menu: menu, changed: make(chan struct{}, 1)}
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
		if again = menu == nil && len(open) > 0 && k.prompt(ctx, open[0]); again {
			continue
		}
		for _, ask := range open {
			if ctx.Err() == nil && !containsAsk(told, ask) {
				k.announce(ask)
			}
		}
		told = open
	}
}

func (k *asker) announce(ask *cordonv1.Ask) {
	where := output.Destination(ask.GetHost(), ask.GetPort(), "")
	if k.menu != nil {
		k.menu.Notice(fmt.Sprintf("%s is waiting; press %s to answer", where, k.menu.Key))
		return
	}
	k.Sayf("%s is waiting; to let it through, run: %s approve %s %s", where, k.Supctl(), k.sandbox.ID(), output.ShellQuote(ask.GetHost()))
}

// watch signals changed for each relevant event. It returns silently if the stream breaks,
// since the command's own stream reports that.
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

// openAsks returns the asks that await an answer. It returns none once no command runs, so
// that a prompt does not hold back the last output of a command that has stopped waiting.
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

func containsAsk(asks []*cordonv1.Ask, ask *cordonv1.Ask) bool {
	return slices.ContainsFunc(asks, func(a *cordonv1.Ask) bool { return a.GetHost() == ask.GetHost() && a.GetPort() == ask.GetPort() })
}

// prompt asks on the terminal until it has an answer or the ask has gone. It
// reports false if there is no terminal to ask on, or the user leaves the prompt with Ctrl-D.
func (k *asker) prompt(ctx context.Context, ask *cordonv1.Ask) bool {
	tty, err := os.OpenFile("/dev/tty", os.O_RDWR, 0)
	if err != nil {
		return false
	}
	defer tty.Close()
	defer k.console.Reserve()()
	if !terminal.Take(tty) {
		return false
	}

	// The read is interrupted when somebody else answers, or nobody does in time.
	waiting, stop := context.WithCancel(ctx)
	var watcher sync.WaitGroup
	defer watcher.Wait()
	defer stop()
	watcher.Go(func() {
		k.awaitWithdrawal(waiting, ask)
		_ = tty.SetReadDeadline(time.Now())
	})

	newline := k.console.Newline()
	say := func(text string) { _, _ = io.WriteString(tty, text) }
	if os.Getenv("TERM") != "dumb" {
		// The command's output must not be able to hide or garble the prompt.
		say(escape.Abort + escape.PlainText)
	}
	// An answer has to repeat a number that the command never sees. A line that was typed for the
	// command, or for an earlier prompt, lacks it.
	code := fmt.Sprint(100 + rand.N(900)) //nolint:gosec // Go seeds it from the kernel.
	for say(newline); ; {
		say(fmt.Sprintf("supctl: allow %s? y%[2]s (yes), a%[2]s (always), n%[2]s (no), v%[2]s (never): ",
			output.Escape(output.Destination(ask.GetHost(), ask.GetPort(), "")), code))
		line, err := terminal.ReadLine(tty, k.console.IsRaw())
		if errors.Is(err, os.ErrDeadlineExceeded) {
			say("(no longer waiting)" + newline)
			return true
		} else if err != nil {
			say(newline)
			return false
		}
		answer, ok := parseAnswer(line, code)
		if !ok {
			say("supctl: that is no answer, and the command did not get it; type a letter and the number, as in y" + code + newline)
			continue
		}
		answer.Host, answer.Port = ask.GetHost(), ask.GetPort()
		err = k.sandbox.AnswerAsk(ctx, answer)
		if err != nil {
			say("supctl: " + output.Escape(err.Error()) + newline)
		}
		return err == nil || errors.Is(err, client.ErrAskNotFound)
	}
}

// awaitWithdrawal returns when ask is no longer open, or ctx ends.
func (k *asker) awaitWithdrawal(ctx context.Context, ask *cordonv1.Ask) {
	for {
		select {
		case <-ctx.Done():
			return
		case <-k.changed:
			if !containsAsk(k.openAsks(ctx), ask) {
				return
			}
		}
	}
}

// parseAnswer reads a letter or a word that is followed by code.
func parseAnswer(line, code string) (*cordonv1.AnswerAskRequest, bool) {
	word, ok := strings.CutSuffix(strings.ToLower(strings.TrimSpace(line)), code)
	if !ok {
		return nil, false
	}
	switch strings.TrimSpace(word) {
	case "y", "yes":
		return &cordonv1.AnswerAskRequest{Approve: true}, true
	case "a", "always":
		return &cordonv1.AnswerAskRequest{Approve: true, Always: true}, true
	case "n", "no":
		return &cordonv1.AnswerAskRequest{}, true
	case "v", "never":
		return &cordonv1.AnswerAskRequest{Always: true}, true
	default:
		return nil, false
	}
}
