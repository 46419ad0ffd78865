package cp

import (
	"cmp"
	"fmt"
	"io"
	"sync"
	"sync/atomic"
	"time"

	"github.com/cordon/cordon/internal/cli/output"
	"github.com/cordon/cordon/internal/cli/session"
	"github.com/cordon/cordon/internal/cli/specfile"
	"github.com/cordon/cordon/internal/cli/terminal"
)

const (
	progressInterval = 100 * time.Millisecond
	eraseLine        = "\r\x1b[K"
)

// progress counts what has been copied, and shows it on one line of a terminal.
type progress struct {
	// terminal is nil if nothing is to be shown.
	terminal     io.Writer
	files, bytes atomic.Uint64
	current      atomic.Pointer[string]
	// mu is held while writing to the user.
	mu sync.Mutex
}

func newProgress(sess *session.Session, quiet bool) *progress {
	if quiet || !terminal.Is(sess.Stderr) {
		return &progress{}
	}
	return &progress{terminal: sess.Stderr}
}

// Write counts content as it passes.
func (p *progress) Write(content []byte) (int, error) {
	p.bytes.Add(uint64(len(content)))
	return len(content), nil
}

// start draws the progress line until stop is called, which prints the final count.
func (p *progress) start(plan []entry) (stop func()) {
	if p.terminal == nil {
		return func() {}
	}
	var files, bytes uint64
	for _, e := range plan {
		if !e.mode.IsDir() {
			files, bytes = files+1, bytes+e.size
		}
	}
	count := func() string {
		return fmt.Sprintf("%d of %s, %s of %s", p.files.Load(), output.Plural(files, "file"), specfile.FormatSize(p.bytes.Load()), specfile.FormatSize(bytes))
	}
	done := make(chan struct{})
	var drawing sync.WaitGroup
	drawing.Go(func() {
		ticker := time.NewTicker(progressInterval)
		defer ticker.Stop()
		for {
			select {
			case <-ticker.C:
				p.draw(count())
			case <-done:
				return
			}
		}
	})
	return func() {
		close(done)
		drawing.Wait()
		p.interrupt(func() { _, _ = fmt.Fprintln(p.terminal, "copied", count()) })
	}
}

func (p *progress) draw(line string) {
	if name := p.current.Load(); name != nil && *name != "." {
		line += "  " + output.Escape(*name)
	}
	width := int(cmp.Or(terminal.Size(p.terminal).GetColumns(), 80))
	// A line that wrapped could not be erased. Beyond ASCII, assume two columns.
	for i, r := range line {
		if width--; r > '~' {
			width--
		}
		if width < 1 {
			line = line[:i]
			break
		}
	}
	p.interrupt(func() { _, _ = io.WriteString(p.terminal, line) })
}

// interrupt clears the line for what say writes.
func (p *progress) interrupt(say func()) {
	p.mu.Lock()
	defer p.mu.Unlock()
	if p.terminal != nil {
		_, _ = io.WriteString(p.terminal, eraseLine)
	}
	say()
}
