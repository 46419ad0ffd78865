package detach

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"io"
	"os"
	"os/signal"
	"syscall"
	"time"

	"golang.org/x/sys/unix"

	"github.com/cordon/cordon/internal/cli/cmdline"
	"github.com/cordon/cordon/internal/cli/session"
	"github.com/cordon/cordon/internal/cli/terminal"
	"github.com/cordon/cordon/internal/cli/terminal/escape"
)

// stopTime is how long supctl waits to be stopped. With no shell above it, the kernel discards SIGTSTP.
const stopTime = 300 * time.Millisecond

// Start does this invocation of supctl again beneath a new holder, and attaches the terminal to
// it. Stdin and stdout must be a terminal.
func Start(sess *session.Session, project, name string) error {
	modes, err := unix.IoctlGetTermios(int(sess.Stdin.Fd()), unix.TCGETS)
	if err != nil {
		return fmt.Errorf("read the terminal's modes: %w", err)
	}
	cmd := again()
	cmd.Stdout, cmd.SysProcAttr = sess.Stderr, &syscall.SysProcAttr{Setsid: true}
	holder, err := start(cmd, holderRole)
	if err != nil {
		return fmt.Errorf("start supctl again, to hold the terminal: %w", err)
	}
	holder.send(message{Info: &Info{Project: project, Name: name, Started: time.Now()}, Modes: modes, Size: sizeOf(sess)})
	return show(sess, holder, false)
}

// Attach shows the run on the terminal, until it ends or the user detaches. A terminal that
// has the run now is detached.
func (r Run) Attach(ctx context.Context, sess *session.Session) error {
	if !terminal.Is(sess.Stdin) || !terminal.Is(sess.Stdout) {
		return errors.New("attaching to an agent needs a terminal as stdin and stdout")
	}
	holder, _, err := dial(ctx, r.socket)
	if err != nil {
		return fmt.Errorf("the run has just ended: %w", err)
	}
	return show(sess, holder, true)
}

func sizeOf(sess *session.Session) *unix.Winsize {
	size, err := unix.IoctlGetWinsize(int(sess.Stdin.Fd()), unix.TIOCGWINSZ)
	if err != nil {
		return &unix.Winsize{}
	}
	return size
}

// A viewer is the user's terminal while it shows a run.
type viewer struct {
	*session.Session
	holder  *link
	console *terminal.Console
	// recorder knows the modes that the run has set on this terminal.
	recorder  escape.Recorder
	continued chan os.Signal
}

// show connects the terminal to a holder, and returns supctl's exit. The goroutines that it
// starts end with the process.
func show(sess *session.Session, holder *link, redraw bool) error {
	defer holder.Close()
	v := &viewer{Session: sess, holder: holder, console: terminal.NewConsole(sess.Stdin), continued: make(chan os.Signal, 1)}
	signals := make(chan os.Signal, 16)
	signal.Notify(signals, append(terminal.FatalSignals(), unix.SIGWINCH)...)
	signal.Notify(v.continued, unix.SIGCONT)
	signal.Ignore(unix.SIGTTIN)
	if err := v.console.MakeRaw(); err != nil {
		return err
	}
	defer v.console.Restore()
	holder.send(message{Attach: redraw, Size: sizeOf(sess)})
	go v.sendKeys()
	go v.sendSignals(signals)

	for {
		m, err := holder.receive()
		v.recorder.Record(m.Data)
		_, _ = sess.Stdout.Write(m.Data) // If the terminal has gone, sendKeys finds that out.
		switch {
		case m.Exit != nil:
			v.leave("")
			return cmdline.ExitWith(*m.Exit)
		case errors.Is(err, os.ErrDeadlineExceeded):
			v.leave("\r\n")
			return cmdline.ExitWith(cmdline.ExitSignalBase + int(unix.SIGHUP))
		case err != nil:
			v.leave("\r\n")
			return errors.New("lost the run: another terminal has taken it over, or the supctl that held it was killed")
		case m.Detach != "" || m.Suspend:
			if v.leave("\r\n\x1b[J"); m.Suspend && v.suspend() {
				continue
			}
			sess.Sayf("%s; %s is still running; to go back, run: supctl attach %s", cmp.Or(m.Detach, "detached"), m.Info.Name, m.Info.Sandbox)
			return nil
		}
	}
}

// leave puts the terminal back as it was found, and writes last.
func (v *viewer) leave(last string) {
	_, _ = io.WriteString(v.Stdout, v.recorder.Undo()+last)
	v.recorder = escape.Recorder{}
	v.console.Suspend()
}

// suspend stops supctl's job, and draws the run again when the shell continues it. It
// reports false if the job continues in the background.
func (v *viewer) suspend() bool {
	select {
	case <-v.continued: // It is from an earlier stop.
	default:
	}
	_ = unix.Kill(0, unix.SIGTSTP)
	select {
	case <-v.continued:
	case <-time.After(stopTime):
	}
	if terminal.InBackground(v.Stdin) {
		// The shell's kill continues a job to deliver a signal, which sendSignals has yet to pass on.
		time.Sleep(stopTime)
		return false
	}
	v.console.Resume()
	v.holder.send(message{Attach: true, Size: sizeOf(v.Session)})
	return true
}

// hangUp makes show return, and leaves the run going.
func (v *viewer) hangUp() { _ = v.holder.SetDeadline(time.Now()) }

func (v *viewer) sendKeys() {
	defer v.hangUp()
	for keys := make([]byte, 4096); ; {
		n, err := v.console.Input().Read(keys)
		if err != nil {
			return
		}
		v.holder.send(message{Data: keys[:n]})
	}
}

func (v *viewer) sendSignals(signals <-chan os.Signal) {
	for s := range signals {
		switch s {
		case unix.SIGHUP:
			v.hangUp()
		case unix.SIGWINCH:
			v.holder.send(message{Size: sizeOf(v.Session)})
		default:
			v.holder.send(message{Signal: int(s.(syscall.Signal))})
		}
	}
}
