package build

import (
	"bytes"
	"fmt"
	"strings"
	"sync"
	"time"

	"github.com/cordon/cordon/internal/remote/template/guest"
)

const (
	// maxLine is where a longer line of output is broken, and a step's title is cut.
	maxLine = 2 << 10
	// maxOutput bounds what one build's log holds of its commands' output. Each entry counts entryCost more than its text.
	maxOutput = 2 << 20
	entryCost = 100
	// maxPage is the most entries in one answer.
	maxPage = 1000
)

type logEntry struct {
	Time    time.Time `json:"timestamp"`
	Level   string    `json:"level"`
	Step    string    `json:"step"`
	Message string    `json:"message"`
}

// buildLog is a build's log. Its commands write to it.
type buildLog struct {
	mu      sync.Mutex
	entries []logEntry
	size    int
	// step and title say what is being done. partial is that step's unfinished line, and tail the end of its output.
	step, title string
	partial     []byte
	tail        guest.Tail
}

func (l *buildLog) add(level, message string) {
	l.entries = append(l.entries, logEntry{time.Now(), level, l.step, message})
}

// begin starts a step.
func (l *buildLog) begin(step, title string) {
	l.mu.Lock()
	defer l.mu.Unlock()
	l.endLine()
	l.step, l.title, l.tail = step, title[:min(len(title), maxLine)], guest.Tail{}
	l.add("info", l.title)
}

// fail ends the step, and returns a failure that names it.
func (l *buildLog) fail(err error) *failure {
	l.mu.Lock()
	defer l.mu.Unlock()
	l.endLine()
	l.add("error", err.Error())
	return &failure{Step: l.step, Message: fmt.Sprintf("%.200s: %v%s", l.title, err, l.tail.Suffix())}
}

func (l *buildLog) Write(p []byte) (int, error) {
	l.mu.Lock()
	defer l.mu.Unlock()
	_, _ = l.tail.Write(p) // It cannot fail.
	for rest := p; len(rest) > 0 && l.size <= maxOutput; {
		line, _, ended := bytes.Cut(rest[:min(len(rest), maxLine-len(l.partial))], []byte("\n"))
		l.partial, rest = append(l.partial, line...), rest[len(line):]
		if ended {
			rest = rest[1:]
		}
		if ended || len(l.partial) == maxLine {
			l.endLine()
		}
	}
	return len(p), nil
}

func (l *buildLog) endLine() {
	line := strings.TrimRight(string(l.partial), "\r")
	if l.partial = l.partial[:0]; line == "" {
		return
	}
	l.add("info", line)
	if l.size += len(line) + entryCost; l.size > maxOutput {
		l.add("warn", "the log is full, so further output is left out")
	}
}

// from returns entries that follow the first offset ones.
func (l *buildLog) from(offset int) []logEntry {
	l.mu.Lock()
	defer l.mu.Unlock()
	return append([]logEntry{}, l.entries[min(offset, len(l.entries)):min(offset+maxPage, len(l.entries))]...)
}
