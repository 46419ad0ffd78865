package hotkey

import (
	"fmt"
	"strings"
	"time"

	"github.com/cordon/cordon/internal/cli/output"
	"github.com/cordon/cordon/internal/cli/terminal/escape"
)

const (
	// idleTimeout closes a menu that nobody uses, since the command's output waits for it.
	idleTimeout = time.Minute
	// readingTime is how long a question is shown before it takes an answer. A key that comes
	// sooner was on its way already.
	readingTime = 400 * time.Millisecond
)

// openMenu runs the menu, and returns what is to be done once the command has its screen back.
func (f *Filter) openMenu() (then func()) {
	f.screen.Lock()
	defer f.screen.Unlock()
	if f.ctx.Err() != nil {
		return func() {}
	}
	f.draw(f.recorder.Cover())
	then = f.runMenu()
	f.draw(f.recorder.Uncover())
	if f.recorder.OnAlternate() {
		f.Repaint()
	}
	return then
}

func (f *Filter) runMenu() (then func()) {
	// The list stays as it is while the menu is open, so a number never comes to mean another host.
	hosts, messages := f.listHosts()
	for redraw := true; ; {
		if redraw {
			f.show(f.listing(hosts, messages))
		}
		in, ok := f.awaitInput(time.Now().Add(idleTimeout))
		choice := int(in.Code) - '1'
		switch redraw = false; {
		case !ok, in.Code == esc, in.Code == ctrlC, in.Code == 'q':
			return func() {}
		case Key(in.Code) == f.Key:
			f.passed = append(f.passed, in.Raw...)
			return func() {}
		case in.Code == 'd' && f.Detach != nil:
			return f.Detach
		case (in.Code == 'z' || in.Code == ctrlZ) && f.Suspend != nil:
			return f.Suspend
		case choice >= 0 && choice < len(hosts) && hosts[choice].outcome == "":
			if messages, redraw = f.decide(&hosts[choice]), true; len(messages) == 0 && allDecided(hosts) {
				return func() {}
			}
		}
	}
}

func (f *Filter) listing(hosts []host, messages []string) []string {
	lines := []string{"No host has been refused."}
	if len(hosts) > 0 {
		lines = []string{"Press a host's number to decide on it:", ""}
	}
	for i, h := range hosts {
		lines = append(lines, fmt.Sprintf("  %d  %s: %s", i+1, h.title, output.Choose(h.outcome != "", h.outcome, h.status)))
	}
	lines = append(lines, "")
	if f.Detach != nil {
		lines = append(lines, "  d       detach, and leave it running")
	}
	if f.Suspend != nil {
		lines = append(lines, "  z       suspend it")
	}
	lines = append(lines, fmt.Sprintf("  %s  send this key to the program", f.Key), "  Esc     go back", "")
	return append(lines, messages...)
}

// decide asks about one host and carries the answer out. It returns what the user should read.
func (f *Filter) decide(h *host) (messages []string) {
	question := []string{"Allow " + h.title + "?", ""}
	f.show(question)
	if _, early := f.awaitInput(time.Now().Add(readingTime)); early {
		return []string{"That key came before the choices were shown. Nothing has changed."}
	}
	answers := f.answersFor(h)
	for _, a := range answers {
		question = append(question, fmt.Sprintf("  %c    %s", a.key, a.title))
	}
	f.show(append(question, "  Esc  go back"))
	in, _ := f.awaitInput(time.Now().Add(idleTimeout))
	for _, a := range answers {
		if in.Kind == escape.Key && in.Code == a.key && in.alone {
			return f.carryOut(h, a)
		}
	}
	return []string{"Nothing has changed."}
}

// show replaces what the menu's screen shows. Some of the text is the workload's, so all is escaped.
func (f *Filter) show(lines []string) {
	f.draw("\x1b[H\x1b[2J\x1b[1mCordon: sandbox " + f.Sandbox.ID() + "\x1b[m\r\n\r\n" + strings.Join(output.Map(lines, output.Escape), "\r\n"))
}
