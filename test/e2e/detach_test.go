package e2e

import (
	"fmt"
	"path/filepath"
	"regexp"
	"strings"
	"testing"

	"github.com/cordon/cordon/test/harness"
	"github.com/cordon/cordon/test/testenv"
)

// A window is a tmux window of 120 by 30, in which the user has a shell.
type window struct {
	t      *testing.T
	user   harness.Caller
	socket string
}

func openWindow(t *testing.T, user harness.Caller) window {
	t.Helper()
	testenv.RequireTool(t, "tmux")
	w := window{t, user.Env("PS1=outer> ", "SHELL=/bin/sh", "LANG=C.UTF-8"), filepath.Join(user.TempDir(), "tmux")}
	// Without HISTFILE, bash does not write to a home that is being removed.
	w.tmux("-f", "/dev/null", "new-session", "-d", "-x", "120", "-y", "30", "env", "PS1=outer> ", "HISTFILE=", "bash", "--norc")
	t.Cleanup(func() {
		if t.Failed() {
			t.Logf("the window:\n%s", w.user.Host("tmux", "-S", w.socket, "capture-pane", "-pS-").Stdout)
		}
		w.close()
	})
	w.expect("outer>")
	return w
}

func (w window) tmux(args ...string) string {
	w.t.Helper()
	return w.user.Host("tmux", append([]string{"-S", w.socket}, args...)...).OK()
}

func (w window) close()               { w.user.Host("tmux", "-S", w.socket, "kill-server") }
func (w window) press(keys ...string) { w.tmux(append([]string{"send-keys"}, keys...)...) }
func (w window) screen() string       { return w.tmux("capture-pane", "-pJ") }

func (w window) expect(text string) {
	w.t.Helper()
	testenv.Eventually(w.t, text+" in the window", func() bool { return strings.Contains(w.screen(), text) })
}

// look returns the screen with its colours, and the cursor and the modes, as tmux has them.
func (w window) look() string {
	return w.tmux("capture-pane", "-pe") + w.tmux("display-message", "-p", " at #{cursor_x},#{cursor_y} ") + w.modes()
}

func (w window) modes() string {
	return w.tmux("display-message", "-p",
		"alternate=#{alternate_on} mouse=#{mouse_any_flag}#{mouse_sgr_flag} cursor=#{cursor_flag} keys=#{keypad_cursor_flag} rows=#{scroll_region_upper}-#{scroll_region_lower}")
}

func (w window) expectLook(want string) {
	w.t.Helper()
	testenv.Eventually(w.t, "the window to look as before:\n"+want, func() bool { return w.look() == want })
}

// fullScreenAgent draws once, never repaints, and shows the bytes of each read on its third row.
const fullScreenAgent = `
import os, tty
tty.setraw(0)
os.write(1, b"\x1b[?1049h\x1b[?1002h\x1b[?1006h\x1b[?2004h\x1b[?1h\x1b[?25l\x1b[2;20r\x1b[H\x1b[31mred\x1b[m title\x1b[10;5Hdrawn once")
while b"Q" not in (keys := os.read(0, 100)):
    os.write(1, b"\x1b[3H\x1b[Kgot " + repr(keys).encode())
os._exit(7)
`

func TestAnAgentKeepsItsScreenThroughTheMenuASuspensionAndAnotherTerminal(t *testing.T) {
	testenv.RequireTool(t, "python3")
	s := harness.Start(t)
	user, home, _ := agentProject(s, harness.File{Name: "agent.py", Content: fullScreenAgent})
	harness.WriteFile(t, s.User, home+"/.config/cordon/profiles/fake.yaml", "description: a fake\nbinary: python3\n")
	first := openWindow(t, user)
	plain := first.modes()
	first.press("supctl agent fake --name box -- agent.py", "Enter")
	first.expect("drawn once")
	first.tmux("set-buffer", "a\x1db")
	first.tmux("paste-buffer", "-p")
	first.expect(`got b'\x1b[200~a\x1db\x1b[201~'`)
	before := first.look()

	first.press("C-]")
	first.expect("No host has been refused")
	first.press("Escape")
	first.expectLook(before)
	first.press("C-]", "C-]")
	first.expect(`got b'\x1d'`)
	before = first.look()

	stopped := func() bool { return s.Sandbox("box").Sh("grep -q '(python3) T' /proc/[0-9]*/stat").Code == 0 }
	first.press("C-z")
	first.expect("Stopped")
	testenv.Eventually(t, "the agent to stop", stopped)
	if got := first.modes(); got != plain {
		t.Errorf("the shell got the terminal with %s, not %s", got, plain)
	}
	first.press("fg", "Enter")
	first.expectLook(before)

	first.press("C-]", "d")
	first.expect("fake is still running")
	if got := first.modes(); got != plain {
		t.Errorf("the shell got the terminal with %s, not %s", got, plain)
	}
	second := openWindow(t, user)
	second.press("supctl agent fake", "Enter")
	second.expect("attach to ")
	second.press("Enter")
	second.expectLook(before)

	// Only the user, with the user's own view of the files, can take the terminal.
	id := s.Sandbox("box").Inspect().Sandbox.GetId()
	s.As(harness.Bob).Supctl("attach", id).WantCode(125).WantErr("no agent of yours")
	s.As(harness.Root).Host("unshare", "--mount", "--setuid", fmt.Sprint(s.User.UID), "--setgid", fmt.Sprint(s.User.GID), "supctl", "attach", id).
		WantCode(125).WantErr("no agent of yours")
	user.Supctl("attach", id).WantCode(125).WantErr("needs a terminal")
	first.press("supctl attach box; echo ended with $?", "Enter")
	first.expectLook(before)
	second.expect("another terminal has attached")

	// The agent leaves its modes set, and supctl undoes them.
	first.press("Q")
	first.expect("ended with 7")
	if got := first.modes(); got != plain {
		t.Errorf("the shell got the terminal with %s, not %s", got, plain)
	}
}

func TestARunGoesOnAndReportsAfterItsTerminalHasClosed(t *testing.T) {
	harness.NativeOnly(t, harness.WritesHost)
	testenv.RequireTool(t, "curl")
	testenv.RequireTool(t, "python3")
	s := harness.Start(t)
	user, home, dir := agentProject(s, harness.File{Name: "page", Content: "hello\n"})
	first := openWindow(t, user)
	first.press(`supctl shell --name box -p 0:3000 -- -c 'python3 -um http.server 3000 & until [ -e go ]; do sleep 0.1; done; `+
		`curl -s b.test; echo x >.envrc; git add go; git commit -qm detached; exit 3'`, "Enter")
	first.expect("Serving HTTP")
	address := regexp.MustCompile(`published at (\S+)`).FindStringSubmatch(first.tmux("capture-pane", "-pJS-"))[1]
	first.close()

	testenv.Eventually(t, "the run to be detached", func() bool {
		return strings.Contains(user.Supctl("shell", "--", "-c", "true").WantCode(0).Stderr, "and is detached")
	})
	s.Host("curl", "-s", "http://"+address+"/page").WantOut("hello\n")
	harness.WriteFile(t, s.User, dir+"/go", "")
	testenv.Eventually(t, "the run to end", func() bool {
		reports, _ := filepath.Glob(home + "/.local/state/cordon/ended/*.json")
		return len(reports) == 1
	})
	if live := s.List(); len(live) > 0 {
		t.Errorf("the sandbox is still there: %v", live)
	}
	user.Script("git log -1 --format=%s").WantOut("detached\n")
	user.Supctl("shell", "--", "-c", "true").WantCode(0).WantErr("while it was detached, with exit code 3", "refused b.test", ".envrc")
	user.Supctl("shell", "--", "-c", "true").WantCode(0).WantNowhere("detached")
}

func TestTheUserAllowsARefusedHostForOneRunOrForTheProject(t *testing.T) {
	testenv.RequireTool(t, "curl")
	s := harness.Start(t)
	user, _, _ := agentProject(s)
	w := openWindow(t, user)
	w.press(`supctl shell --name box -- -c 'for h in a b c; do curl -s $h.test || { echo no $h; read; curl -s $h.test; }; done'; echo ended with $?`, "Enter")
	for _, step := range []struct{ host, key string }{{"a", "y"}, {"b", "p"}} {
		w.expect("no " + step.host)
		w.expect(step.host + ".test`, then try again. They can also press Ctrl-] in this terminal.")
		before := w.look()
		w.press("C-]")
		w.expect("1  " + step.host + ".test (on any port): refused")
		w.press("1")
		w.expect("in this project")
		w.press(step.key)
		w.expectLook(before)
		w.press("Enter")
		w.expect(step.host + ".test / via")
	}
	w.expect("no c")
	user.Supctl("allow", "box", "c.test", "--save").WantCode(0)
	w.press("Enter")
	w.expect("c.test / via")
	w.expect("ended with 0")
	if screen := w.screen(); strings.Contains(screen, "to allow, add") {
		t.Errorf("supctl advises what has been done:\n%s", screen)
	}
	user.Supctl("shell", "--", "-c", "for h in a b c; do curl -so /dev/null $h.test; echo $?; done").WantOut("6\n0\n0\n")
	user.Supctl("allow", s.Launch("--allow", "a.test").ID, "c.test", "--save").WantCode(125).WantErr("has no project")
}

func TestAnAgentInTheBackgroundGoesOnRunning(t *testing.T) {
	harness.NativeOnly(t, harness.WritesHost)
	s := harness.Start(t)
	user, home, dir := agentProject(s)
	w := openWindow(t, user)
	w.press(`supctl shell -- -c 'exit 4' & wait $!; echo ended with $?`, "Enter")
	w.expect("ended with 4")

	w.press(`supctl shell -- -c 'echo st""arted; until [ -e go ]; do sleep 0.1; done; touch done'`, "Enter")
	w.expect("started")
	w.press("C-]", "z")
	w.expect("Stopped")
	w.press("bg", "Enter")
	w.expect("shell is still running")
	harness.WriteFile(t, s.User, dir+"/go", "")
	testenv.Eventually(t, "the agent to finish", func() bool { return harness.Exists(dir+"/done") && len(s.List()) == 0 })
	testenv.Eventually(t, "its report", func() bool {
		reports, _ := filepath.Glob(home + "/.local/state/cordon/ended/*.json")
		return len(reports) > 0
	})
}

func TestADetachedAgentGetsRepliesAndRepaintsWhatIsNoLongerKept(t *testing.T) {
	harness.NativeOnly(t, harness.WritesHost)
	s := harness.Start(t)
	user, _, dir := agentProject(s)
	u := supctlOnTerminal(t, user, "shell", "--", "-c", `echo started; until [ -e go ]; do sleep 0.1; done; seq 200000; `+
		`stty -icanon -echo; printf '\e[6n'; read -d R reply; trap 'echo "repainted ${reply#?}"; exit 3' WINCH; touch ready; sleep 600 & wait`)
	u.expect("started")
	u.press("\x1dd")
	u.wantEnd(0)
	harness.WriteFile(t, s.User, dir+"/go", "")
	testenv.Eventually(t, "the agent to get its reply", func() bool { return harness.Exists(dir + "/ready") })
	u = supctlOnTerminal(t, user, "attach")
	u.expect("200000\r\n")
	u.expect("repainted [30;1")
	u.wantEnd(3)
}

func TestAnAgentLearnsWhatTheTerminalCanDo(t *testing.T) {
	testenv.RequireTool(t, "tic")
	s := harness.Start(t)
	user, _, _ := agentProject(s)
	user.Script(`printf 'own|only in the home,\n\tcolors#77, use=vt100,\n' | tic -o ~/.terminfo -`).OK()
	u := openUserTerminal(t, user, "env", "TERM=own", "COLORTERM=truecolor", "TERM_PROGRAM=own", "TMUX=/tmp/socket",
		"supctl", "shell", "--env", "TERM_PROGRAM=asked", "--", "-c",
		`trap 'stty size; exit 3' WINCH; echo "$(tput colors) $TERM $COLORTERM $TERM_PROGRAM [$TMUX] $(stty size)"; sleep 600 & wait`)
	u.expect("77 own truecolor asked [] 30 100\r\n")
	u.resize(132, 43)
	u.expect("43 132\r\n")
	u.wantEnd(3)
}
