//go:build agents

package agents

import (
	"path/filepath"
	"strings"
	"testing"
	"time"

	"github.com/cordon/cordon/test/harness"
	"github.com/cordon/cordon/test/testenv"
)

// patience is how long an agent may take over one step. Some unpack themselves at their first start.
const patience = 3 * testenv.Patience / 2

// screen is a tmux window in which a user runs one command.
type screen struct {
	t      *testing.T
	user   harness.Caller
	socket string
}

func openScreen(t *testing.T, user harness.Caller, command string) *screen {
	t.Helper()
	testenv.RequireTool(t, "tmux")
	s := &screen{t: t, user: user.Env("LANG=C.UTF-8", "SHELL=/bin/sh"), socket: filepath.Join(user.TempDir(), "tmux")}
	s.tmux("new-session", "-d", "-x", "140", "-y", "50", command+"; echo exit code $?; exec sleep 600")
	t.Cleanup(func() { s.user.Host("tmux", "-S", s.socket, "kill-server") })
	return s
}

func (s *screen) tmux(args ...string) string {
	s.t.Helper()
	return s.user.Host("tmux", append([]string{"-S", s.socket}, args...)...).OK()
}

// shows waits for text to appear, and returns all that is on the screen and has scrolled off it.
func (s *screen) shows(text string, limit time.Duration) (shown string, ok bool) {
	s.t.Helper()
	for deadline := time.Now().Add(limit); ; time.Sleep(100 * time.Millisecond) {
		shown = s.tmux("capture-pane", "-p", "-J", "-S", "-")
		if ok = strings.Contains(shown, text); ok || strings.Contains(shown, "exit code") || time.Now().After(deadline) {
			return shown, ok
		}
	}
}

func (s *screen) await(text string) string {
	s.t.Helper()
	shown, ok := s.shows(text, patience)
	if !ok {
		s.t.Fatalf("the screen lacks %q:\n%s", text, shown)
	}
	return shown
}

// enter types a line, and waits for the answer to it. An agent takes an Enter that comes too soon for a part of
// pasted text, so the key is pressed until isTaken, and no longer: it would answer a question of the agent's.
func (s *screen) enter(line string, isTaken func() bool, answer string) string {
	s.t.Helper()
	s.tmux("send-keys", "-l", line)
	s.await(line)
	for deadline := time.Now().Add(patience); time.Now().Before(deadline) && !isTaken(); {
		s.tmux("send-keys", "Enter")
		if shown, ok := s.shows(answer, time.Second); ok || strings.Contains(shown, "exit code") {
			break
		}
	}
	return s.await(answer)
}

// allow opens a host that was refused, from the hot key's menu.
func (s *screen) allow(host string) {
	s.t.Helper()
	s.tmux("send-keys", "C-]")
	s.await("1  " + host)
	s.tmux("send-keys", "1")
	s.await("Allow " + host)
	s.await("in this project")
	s.tmux("send-keys", "y")
	testenv.Eventually(s.t, "the menu to close", func() bool { return !strings.Contains(s.tmux("capture-pane", "-p"), "Cordon: sandbox") })
}

// quit presses Ctrl-D, which some agents want twice in a row, until the command has ended well.
func (s *screen) quit() string {
	s.t.Helper()
	for deadline, ended := time.Now().Add(patience), false; time.Now().Before(deadline) && !ended; {
		s.tmux("send-keys", "C-d")
		_, ended = s.shows("exit code", 100*time.Millisecond)
	}
	return s.await("exit code 0")
}
