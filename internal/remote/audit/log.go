// Package audit records the requests that cordon-api serves, in a log and as metrics. It needs no privilege.
package audit

import (
	"cmp"
	"context"
	"log/slog"
	"net/http"
	"os"
	"os/signal"
	"sync"
	"syscall"
	"time"

	"golang.org/x/time/rate"

	"github.com/cordon/cordon/internal/remote/web"
)

const (
	// logVersion is the version of a line's format.
	logVersion = 1
	// strangersPerSecond bounds the lines for requests without a key, so that they cannot fill the disk.
	strangersPerSecond = 20
	// maxText bounds what a line has of each thing that a client wrote.
	maxText = 512
)

// Log has a line for each request. It has no query, header or body, since those hold tokens and secrets.
type Log struct {
	path      string
	log       *slog.Logger
	lines     slog.Handler
	strangers *rate.Limiter
	complain  rate.Sometimes

	mu   sync.Mutex
	file *os.File
	// skipped counts the requests without a key that have had no line since the last that had.
	skipped int
}

// Open returns a log that appends JSON to the file at path, or if that is empty writes to log.
func Open(path string, log *slog.Logger) (*Log, error) {
	l := &Log{path: path, log: log, lines: log.Handler(), strangers: rate.NewLimiter(strangersPerSecond, 10*strangersPerSecond)}
	l.complain.Interval = time.Minute
	return l, l.reopen()
}

func (l *Log) reopen() error {
	if l.path == "" {
		return nil
	}
	file, err := os.OpenFile(l.path, os.O_WRONLY|os.O_CREATE|os.O_APPEND, 0o600)
	if err != nil {
		return err
	}
	l.Close()
	l.file, l.lines = file, slog.NewJSONHandler(file, nil).WithAttrs([]slog.Attr{slog.Int("version", logVersion)})
	return nil
}

// ReopenOnHangUp opens the file again at each SIGHUP, until ctx ends.
func (l *Log) ReopenOnHangUp(ctx context.Context) {
	hangUps := make(chan os.Signal, 1)
	signal.Notify(hangUps, syscall.SIGHUP)
	defer signal.Stop(hangUps)
	for {
		select {
		case <-ctx.Done():
			return
		case <-hangUps:
		}
		l.mu.Lock()
		if err := l.reopen(); err != nil {
			l.log.Error("the audit log stays in its earlier file", "error", err)
		}
		l.mu.Unlock()
	}
}

// Close closes the file.
func (l *Log) Close() {
	_ = l.file.Close() // It may be nil, and nothing is buffered.
}

// Record adds a request's line.
func (l *Log) Record(r *http.Request, note *web.Note, took time.Duration) {
	if note.Quiet {
		return
	}
	line := slog.NewRecord(time.Now(), slog.LevelInfo, "request", 0)
	for _, field := range [][2]string{
		{"key", note.Key}, {"client", r.RemoteAddr}, {"forwarded_for", r.Header.Get("X-Forwarded-For")}, {"method", r.Method},
		{"action", cmp.Or(note.Action, r.URL.Path)}, {"sandbox", note.Sandbox}, {"error", note.Error},
	} {
		if text := field[1]; text != "" {
			line.AddAttrs(slog.String(field[0], text[:min(len(text), maxText)]))
		}
	}
	line.AddAttrs(slog.Int("status", note.Status), slog.Int64("ms", took.Milliseconds()))
	l.mu.Lock()
	defer l.mu.Unlock()
	if note.Key == "" {
		if !l.strangers.Allow() {
			l.skipped++
			return
		}
		if l.skipped > 0 {
			line.AddAttrs(slog.Int("skipped", l.skipped))
			l.skipped = 0
		}
	}
	if err := l.lines.Handle(r.Context(), line); err != nil {
		l.complain.Do(func() { l.log.Error("cannot write the audit log", "error", err) })
	}
}
