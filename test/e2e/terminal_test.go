package e2e

import (
	"io"
	"os"
	"path/filepath"
	"strings"
	"sync"
	"syscall"
	"testing"

	"github.com/creack/pty"
	"golang.org/x/sys/unix"

	cordonv1 "github.com/cordon/cordon/gen/cordon/v1"
	"github.com/cordon/cordon/test/harness"
	"github.com/cordon/cordon/test/testenv"
)

// userTerminal is a user's terminal of 100 by 30, with a program running on it.
type userTerminal struct {
	*harness.Process
	t           *testing.T
	master, tty *os.File
	original    unix.Termios

	mu     sync.Mutex
	screen []byte
	// seen is how much of the screen expect has passed over.
	seen int
}

func openUserTerminal(t *testing.T, user harness.Caller, program string, args ...string) *userTerminal {
	t.Helper()
	master, tty, err := pty.Open()
	harness.Check(t, err)
	u := &userTerminal{t: t, master: master, tty: tty}
	u.original = u.modes()
	u.resize(100, 30)

	var reader sync.WaitGroup
	reader.Go(func() { _, _ = io.Copy(u, master) })
	t.Cleanup(func() {
		// The end of the session hangs up whatever else has the terminal open.
		_, _ = tty.Close(), master.Close()
		reader.Wait()
		if t.Failed() {
			t.Logf("the screen:\n%q", u.screen)
		}
	})
	cmd := user.Env("TERM=vt100", "PS1=outer> ").Command(program, args...)
	cmd.Stdin, cmd.Stdout, cmd.Stderr = tty, tty, tty
	cmd.SysProcAttr.Setctty = true
	u.Process = user.Spawn(cmd)
	return u
}

func supctlOnTerminal(t *testing.T, user harness.Caller, args ...string) *userTerminal {
	t.Helper()
	return openUserTerminal(t, user, harness.Binary(t, "supctl"), args...)
}

func (u *userTerminal) Write(p []byte) (int, error) {
	u.mu.Lock()
	defer u.mu.Unlock()
	u.screen = append(u.screen, p...)
	return len(p), nil
}

// expect waits for text to appear after whatever was expected last.
func (u *userTerminal) expect(text string) {
	u.t.Helper()
	testenv.Eventually(u.t, text+" on the screen", func() bool {
		u.mu.Lock()
		defer u.mu.Unlock()
		i := strings.Index(string(u.screen[u.seen:]), text)
		if i >= 0 {
			u.seen += i + len(text)
		}
		return i >= 0
	})
}

func (u *userTerminal) press(keys string) {
	u.t.Helper()
	_, err := u.master.WriteString(keys)
	harness.Check(u.t, err)
}

func (u *userTerminal) resize(columns, rows uint16) {
	u.t.Helper()
	harness.Check(u.t, pty.Setsize(u.master, &pty.Winsize{Cols: columns, Rows: rows}))
}

// modes asks the master, which still answers once the session has ended.
func (u *userTerminal) modes() unix.Termios {
	u.t.Helper()
	modes, err := unix.IoctlGetTermios(int(u.master.Fd()), unix.TCGETS)
	harness.Check(u.t, err)
	return *modes
}

func (u *userTerminal) isRaw() bool { return u.modes().Lflag&(unix.ICANON|unix.ECHO|unix.ISIG) == 0 }

// wantEnd wants the exit code, and the terminal as it was found.
func (u *userTerminal) wantEnd(code int) {
	u.t.Helper()
	u.Wait().WantCode(code)
	if got := u.modes(); got != u.original {
		u.t.Errorf("the terminal was left as %+v, not %+v", got, u.original)
	}
}

func TestTerminalHasItsSizeFromTheFirstByteAndFollowsAResize(t *testing.T) {
	u := supctlOnTerminal(t, harness.Start(t).Caller, "run", "-t", "--", "sh", "-c",
		`trap 'stty size; exit 3' WINCH; echo "$(stty size) $TERM" >/dev/tty; sleep 600 & wait`)
	u.expect("30 100 vt100\r\n")
	u.resize(132, 43)
	u.expect("43 132\r\n")
	u.wantEnd(3)
}

func TestTerminalErasesWholeCharactersAndKnowsItsPixels(t *testing.T) {
	testenv.RequireTool(t, "python3")
	u := supctlOnTerminal(t, harness.Start(t).Caller, "run", "-t", "--", "python3", "-c", `
import fcntl, signal, struct, sys, termios
signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGWINCH])
print("ready")
print(sys.stdin.buffer.readline())
signal.sigwait([signal.SIGWINCH])
print(struct.unpack("4H", fcntl.ioctl(0, termios.TIOCGWINSZ, bytes(8))))`)
	u.expect("ready")
	u.press("aé\x7fb\r")
	u.expect(`b'ab\n'`)
	harness.Check(t, pty.Setsize(u.master, &pty.Winsize{Cols: 90, Rows: 20, X: 900, Y: 400}))
	u.expect("(20, 90, 900, 400)")
	u.wantEnd(0)
}

func TestTerminalIsRestoredOnEveryWayOut(t *testing.T) {
	for name, c := range map[string]struct {
		end  func(*harness.Supervisor, *userTerminal)
		code int
	}{
		"exit":     {func(_ *harness.Supervisor, u *userTerminal) { u.press("\r") }, 0},
		"Ctrl-C":   {func(_ *harness.Supervisor, u *userTerminal) { u.press("\x03") }, 130},
		"SIGTERM":  {func(_ *harness.Supervisor, u *userTerminal) { u.Signal(syscall.SIGTERM) }, 143},
		"SIGHUP":   {func(_ *harness.Supervisor, u *userTerminal) { u.Signal(syscall.SIGHUP) }, 129},
		"SIGQUIT":  {func(_ *harness.Supervisor, u *userTerminal) { u.Signal(syscall.SIGQUIT) }, 131},
		"teardown": {func(s *harness.Supervisor, _ *userTerminal) { s.Sandbox("box").Teardown() }, 137},
		"supervisor killed": {func(s *harness.Supervisor, u *userTerminal) {
			s.Kill()
			u.expect("cannot reach the supervisor")
			s.Restart()
		}, 125},
	} {
		t.Run(name, func(t *testing.T) {
			s := harness.Start(t)
			u := supctlOnTerminal(t, s.Env("CORDON_RECONNECT=100ms"), "run", "-t", "--name", "box", "--", "sh", "-c", "echo ready; read line")
			u.expect("ready")
			if !u.isRaw() {
				t.Error("the terminal is not raw while the command runs")
			}
			c.end(s, u)
			u.wantEnd(c.code)
		})
	}
	t.Run("no such program", func(t *testing.T) {
		u := supctlOnTerminal(t, harness.Start(t).Caller, "run", "-t", "no-such-program")
		u.expect("not found")
		u.wantEnd(127)
	})
}

// The quotes in what these tests type keep the echo of a line from passing for its output.
func TestTerminalGivesBashJobControl(t *testing.T) {
	testenv.RequireTool(t, "bash")
	u := supctlOnTerminal(t, harness.Start(t).Caller, "run", "-t", "--env", "PS1=inner> ", "--", "bash", "--norc")
	u.expect("inner> ")
	u.press(`sh -c 'echo st""arted; read word; echo "got $word"'` + "\r")
	u.expect("started")
	u.press("\x1a")
	u.expect("Stopped")
	u.press("fg\nback\n")
	u.expect("got back")
	u.expect("inner> ")
	u.press("exit 5\r")
	u.wantEnd(5)
}

func TestTerminalRunsVim(t *testing.T) {
	harness.NativeOnly(t, harness.WritesHost)
	testenv.RequireTool(t, "vim")
	s := harness.Start(t)
	dir := s.TempDir()
	u := supctlOnTerminal(t, s.Caller, "run", "-t", "--workspace", dir, "--", "vim", "-u", "NONE", "-N", "note")
	u.expect("[New")
	u.press("ihello \x12=&columns\r\x1b:wq\r")
	u.wantEnd(0)
	if got := harness.ReadFile(t, filepath.Join(dir, "note")); got != "hello 100\n" {
		t.Errorf("vim wrote %q", got)
	}
}

func TestTerminalRunsTmux(t *testing.T) {
	testenv.RequireTool(t, "tmux")
	u := supctlOnTerminal(t, harness.Start(t).Caller, "run", "-t", "--",
		"tmux", "new-session", `echo ready; read word; echo "$word:$(stty size | tr ' ' x)"; read word`)
	u.expect("ready")
	u.press("pane\r")
	// The status line takes a row.
	u.expect("pane:29x100")
	u.press("\r")
	u.wantEnd(0)
}

func TestTerminalCtrlZStopsTheCommandWithSupctl(t *testing.T) {
	testenv.RequireTool(t, "bash")
	s := harness.Start(t)
	box := s.Launch()
	stopped := func() bool { return box.Sh("grep -q '(cat) T' /proc/[0-9]*/stat").Code == 0 }
	u := openUserTerminal(t, s.Caller, "bash", "--norc")
	u.press("supctl exec " + box.ID + " -- sh -c 'echo st''arted; exec cat'\r")
	u.expect("started")
	u.press("\x1a")
	u.expect("Stopped")
	testenv.Eventually(t, "the command to stop", stopped)
	u.press("fg\r")
	testenv.Eventually(t, "the command to go on", func() bool { return !stopped() })
	u.press("\x04exit\r")
	u.Wait().WantCode(0)
}

func TestTerminalInputIsLeftToTheShellByABackgroundJob(t *testing.T) {
	testenv.RequireTool(t, "bash")
	s := harness.Start(t)
	box := s.Launch()
	u := openUserTerminal(t, s.Caller, "bash", "--norc")
	u.press("supctl exec " + box.ID + " -- sh -c 'echo st''arted; until [ -e go ]; do sleep 0.05; done; exit 4' &\r")
	u.expect("started")
	u.press("echo ty''ped; wait $!; exit\r")
	u.expect("typed")
	box.Exec("touch", "go").OK()
	u.Wait().WantCode(4)
}

func TestTerminalCanBeLeftAndAttachedAgain(t *testing.T) {
	s := harness.Start(t)
	box := s.Launch()
	id := box.Sh(`echo ready; read a; echo "got $a"; read b; echo "$a $b at $(stty size)"; exit 6`, "-t", "--detach").OK()
	u := supctlOnTerminal(t, s.Caller, "attach", box.ID, id, "--stdin")
	u.expect("ready")
	u.press("one\r")
	u.expect("got one")
	u.press("\x10\x11")
	u.wantEnd(0)

	u = supctlOnTerminal(t, s.Caller, "attach", box.ID, id, "--stdin")
	u.expect("got one")
	u.press("two\r")
	u.expect("one two at 30 100")
	u.wantEnd(6)
}

const threeHostsAndALine = `for host in a b c; do curl -s http://$host.test/ || echo "no $host"; done; read line; echo "read $line"`

// expectPrompt waits for the prompt about a host, and returns the number that an answer needs.
func (u *userTerminal) expectPrompt(host string) string {
	u.t.Helper()
	u.expect("allow " + host + "? y")
	start := u.seen
	u.expect(" (yes)")
	u.mu.Lock()
	defer u.mu.Unlock()
	return strings.TrimSuffix(string(u.screen[start:u.seen]), " (yes)")
}

func TestTerminalPromptAnswersAnAskAndKeepsTheAnswerFromTheCommand(t *testing.T) {
	testenv.RequireTool(t, "curl")
	s := harness.Start(t)
	u := supctlOnTerminal(t, s.Caller, "run", "--ask", "--name", "box", "--", "sh", "-c", threeHostsAndALine)
	code := u.expectPrompt("a.test:80")
	// A line that was meant for the command, or for another prompt, answers nothing.
	for _, line := range []string{"y\r", "\r"} {
		u.press(line)
		u.expect("that is no answer")
	}
	if asks := s.Sandbox("box").Inspect().Sandbox.GetAsks(); len(asks) != 1 || asks[0].GetHost() != "a.test" {
		t.Errorf("the open asks are %v", asks)
	}
	u.press("y" + code + "\r")
	u.expect("a.test / via")
	u.press("n" + u.expectPrompt("b.test:80") + "\r")
	u.expect("no b")
	u.expect("allow c.test:80?")
	s.Sandbox("box").Supctl("approve", "c.test").OK()
	u.expect("no longer waiting")
	u.expect("c.test / via")
	u.press("mine\r")
	u.expect("read mine")
	u.wantEnd(0)
}

func TestTerminalAskIsAnsweredOnlyThroughTheHotKey(t *testing.T) {
	testenv.RequireTool(t, "curl")
	s := harness.Start(t)
	u := supctlOnTerminal(t, s.Caller, "run", "-t", "--ask", "--name", "box", "--", "sh", "-c", threeHostsAndALine)
	u.expect("a.test:80 is waiting; press Ctrl-] to answer")
	// Typing goes to the command.
	u.press("y\r")
	u.expect("y\r\n")

	// A paste that the terminal does not mark gets as far as the question.
	u.press("\x1d1y")
	u.expect("Nothing has changed")
	// Neither a paste nor a reply that ends in y answers the question.
	u.press("1")
	u.expect("y    yes")
	u.press("\x1b[200~y\x1b[201~")
	u.expect("Nothing has changed")
	u.press("1")
	u.expect("y    yes")
	u.press("\x1b[0;2$y\x1b[<0;1;1Mx")
	u.expect("Nothing has changed")
	if asks := s.Sandbox("box").Inspect().Sandbox.GetAsks(); len(asks) != 1 || asks[0].GetHost() != "a.test" {
		t.Errorf("the open asks are %v", asks)
	}
	u.press("1")
	u.expect("y    yes")
	u.press("y")
	u.expect("a.test / via")

	// These are Ctrl-], 1 and n in the kitty keyboard protocol, each with its release.
	u.expect("b.test:80 is waiting")
	u.press("\x1b[93;5u\x1b[93;5:3u\x1b[49u\x1b[49;1:3u")
	u.expect("Allow b.test:80?")
	u.expect("n    no")
	u.press("\x1b[110u\x1b[110;1:3u")
	u.expect("no b")
	u.expect("c.test:80 is waiting")
	s.Sandbox("box").Supctl("approve", "c.test").OK()
	u.expect("read y\r\n")
	u.wantEnd(0)
}

func TestTerminalPromptEndsWithTheCommand(t *testing.T) {
	testenv.RequireTool(t, "curl")
	u := supctlOnTerminal(t, harness.Start(t).Caller, "run", "--ask", "--ask-timeout", "1h", "--", "sh", "-c",
		`trap 'echo bye; exit 7' INT; curl -s http://a.test/ & wait`)
	u.expect("allow a.test:80?")
	u.press("\x03")
	u.expect("bye")
	u.wantEnd(7)
}

func TestTerminalIsNotNeededToHearOfAnAsk(t *testing.T) {
	testenv.RequireTool(t, "curl")
	s := harness.Start(t)
	run := s.Background("run", "--ask", "--name", "box", "--", "curl", "-s", "http://a.test/")
	box := s.Sandbox("box")
	run.AwaitErr("supctl approve ")
	run.AwaitErr(box.AwaitEvent(cordonv1.EventType_EVENT_TYPE_ASKED, "a.test").GetSandboxId() + " a.test\n")
	box.Supctl("approve", "a.test:80").OK()
	run.Wait().WantCode(0).WantOutHas("a.test / via")
}
