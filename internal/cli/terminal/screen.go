package terminal

import (
	"bytes"
	"cmp"
	"context"
	"fmt"
	"io"
	"os"
	"os/signal"
	"strings"

	"golang.org/x/sys/unix"
)

const (
	// The alternate screen, with no cursor.
	enterScreen, leaveScreen = "\x1b[?1049h\x1b[?25l", "\x1b[?25h\x1b[?1049l"
	// q, Ctrl-C and Ctrl-D.
	quitKeys = "qQ\x03\x04"
)

// Screen is the terminal's alternate screen, for a view that redraws itself.
type Screen struct {
	stdout  io.Writer
	console *Console
	resized chan os.Signal
}

// OpenScreen switches to the alternate screen until Close. It calls quit when the user
// presses q, Ctrl-C or Ctrl-D.
func OpenScreen(ctx context.Context, stdin *os.File, stdout io.Writer, quit func()) (*Screen, error) {
	s := &Screen{stdout: stdout, console: NewConsole(stdin), resized: make(chan os.Signal, 1)}
	if err := s.console.MakeRaw(); err != nil {
		return nil, err
	}
	signal.Notify(s.resized, unix.SIGWINCH)
	if s.console.IsRaw() {
		// A read cannot be cancelled, so this ends with supctl.
		go func() {
			defer quit()
			for keys := make([]byte, 64); ctx.Err() == nil; {
				if n, err := stdin.Read(keys); err != nil || bytes.ContainsAny(keys[:n], quitKeys) {
					return
				}
			}
		}()
	}
	_, _ = io.WriteString(stdout, enterScreen) // Draw reports a failure.
	return s, nil
}

// Draw shows what view gives for the screen's height. It overwrites rather than
// clears, which would flicker.
func (s *Screen) Draw(view func(height int) string) error {
	size := Size(s.stdout)
	width, height := int(cmp.Or(size.GetColumns(), 80)), int(cmp.Or(size.GetRows(), 24))
	lines := strings.Split(strings.TrimSuffix(view(height), "\n"), "\n")
	lines = lines[:min(len(lines), height)]
	for i, line := range lines {
		// In the last column, erasing would take the last character too.
		lines[i] = fmt.Sprintf("%.*s\x1b[K", width-1, line)
	}
	_, err := io.WriteString(s.stdout, "\x1b[H"+strings.Join(lines, "\r\n")+"\x1b[J")
	return err
}

// Resized receives when the size of the terminal changes.
func (s *Screen) Resized() <-chan os.Signal { return s.resized }

// Close returns the terminal to its normal screen and mode.
func (s *Screen) Close() {
	signal.Stop(s.resized)
	_, _ = io.WriteString(s.stdout, leaveScreen) // This fails only if the terminal has gone.
	s.console.Restore()
}

// FatalSignals returns the signals that people send on purpose and that end a process by
// default. SIGHUP is left out under nohup.
func FatalSignals() []os.Signal {
	signals := []os.Signal{unix.SIGINT, unix.SIGTERM, unix.SIGQUIT, unix.SIGUSR1, unix.SIGUSR2, unix.SIGALRM, unix.SIGABRT}
	if !signal.Ignored(unix.SIGHUP) {
		signals = append(signals, unix.SIGHUP)
	}
	return signals
}
