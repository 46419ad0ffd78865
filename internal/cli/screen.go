package cli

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

// screen is the user's whole terminal, lent to a view that redraws itself.
type screen struct {
	*app
	console *console
	resized chan os.Signal
}

// openScreen calls quit when the user presses one of quitKeys.
func (a *app) openScreen(ctx context.Context, quit func()) (*screen, error) {
	s := &screen{app: a, console: newConsole(a.stdin), resized: make(chan os.Signal, 1)}
	if err := s.console.makeRaw(); err != nil {
		return nil, err
	}
	signal.Notify(s.resized, unix.SIGWINCH)
	if s.console.isRaw() {
		// A read cannot be cancelled, so this ends with supctl.
		go func() {
			defer quit()
			for keys := make([]byte, 64); ctx.Err() == nil; {
				if n, err := a.stdin.Read(keys); err != nil || bytes.ContainsAny(keys[:n], quitKeys) {
					return
				}
			}
		}()
	}
	_, _ = io.WriteString(a.stdout, enterScreen) // The first draw meets any failure again.
	return s, nil
}

// draw shows what view gives for the screen's height. It overwrites rather than
// clears, which would flicker.
func (s *screen) draw(view func(height int) string) error {
	size := s.terminalSize()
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

func (s *screen) close() {
	signal.Stop(s.resized)
	_, _ = io.WriteString(s.stdout, leaveScreen) // The terminal has gone.
	s.console.restore()
}
