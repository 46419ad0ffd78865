package harness

import (
	"bytes"
	"errors"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"regexp"
	"strings"
	"sync"
	"syscall"
	"testing"
	"time"

	"github.com/cordon/cordon/test/testenv"
)

// crash matches the Go runtime's report of a race or a panic, and the server's report
// of a panic that it recovered from.
var crash = regexp.MustCompile(`WARNING: DATA RACE|goroutine \d+ .*\[running`)

// Process is a program that has been started.
type Process struct {
	t              testing.TB
	cmd            *exec.Cmd
	stdout, stderr syncBuffer
	ended          chan struct{}
	waited         bool
}

func spawn(t testing.TB, cmd *exec.Cmd, start func(*exec.Cmd) error) *Process {
	t.Helper()
	p := &Process{t: t, cmd: cmd, ended: make(chan struct{})}
	if cmd.Stdout == nil {
		cmd.Stdout = &p.stdout
	}
	if cmd.Stderr == nil {
		cmd.Stderr = &p.stderr
	}
	// A descendant that holds the pipes must not hold up the test.
	cmd.WaitDelay = 5 * time.Second
	if err := start(cmd); err != nil {
		t.Fatalf("start %s: %v", p, err)
	}
	go func() {
		defer close(p.ended)
		_ = cmd.Wait() // ProcessState says how it ended
	}()
	return p
}

// String returns the command line.
func (p *Process) String() string {
	return fmt.Sprintf("%s %q", filepath.Base(p.cmd.Path), p.cmd.Args[1:])
}

// PID returns the process id.
func (p *Process) PID() int { return p.cmd.Process.Pid }

// Stdout returns the output so far.
func (p *Process) Stdout() string { return p.stdout.String() }

// Stderr returns the error output so far.
func (p *Process) Stderr() string { return p.stderr.String() }

// Ended reports whether the process has ended and its output has been read.
func (p *Process) Ended() bool {
	select {
	case <-p.ended:
		return true
	default:
		return false
	}
}

// Signal sends a signal, unless the process has ended.
func (p *Process) Signal(signal syscall.Signal) {
	p.t.Helper()
	if err := p.cmd.Process.Signal(signal); !errors.Is(err, os.ErrProcessDone) {
		Check(p.t, err)
	}
}

// AwaitOut waits until stdout contains text.
func (p *Process) AwaitOut(text string) {
	p.t.Helper()
	p.await(&p.stdout, text)
}

// AwaitErr waits until stderr contains text.
func (p *Process) AwaitErr(text string) {
	p.t.Helper()
	p.await(&p.stderr, text)
}

func (p *Process) await(stream *syncBuffer, text string) {
	p.t.Helper()
	what := func() string { return fmt.Sprintf("%q from %s%s", text, p, showStreams(p.Stdout(), p.Stderr())) }
	await(p.t, what, func() bool { return p.Ended() || strings.Contains(stream.String(), text) })
	if !strings.Contains(stream.String(), text) {
		skipIfHostIsUnwritable(p.t, p.Stderr())
		p.t.Fatalf("%v while waiting for %s", p.cmd.ProcessState, what())
	}
}

// Wait waits for the process to exit, for at most testenv.Patience. A Go panic or race
// report on stderr fails the test.
func (p *Process) Wait() Result {
	p.t.Helper()
	return p.WaitFor(testenv.Patience)
}

// WaitFor is Wait with another limit.
func (p *Process) WaitFor(limit time.Duration) Result {
	p.t.Helper()
	p.waited = true
	select {
	case <-p.ended:
	case <-time.After(limit):
		p.kill()
		p.t.Fatalf("%s did not end within %v%s", p, limit, showStreams(p.Stdout(), p.Stderr()))
	}
	r := Result{Stdout: p.Stdout(), Stderr: p.Stderr(), Code: p.cmd.ProcessState.ExitCode(), t: p.t, command: p.String()}
	if status, ok := p.cmd.ProcessState.Sys().(syscall.WaitStatus); ok && status.Signaled() {
		r.Code = 128 + int(status.Signal())
	}
	if crash.MatchString(r.Stderr) {
		p.t.Errorf("%s raced or panicked:\n%s", p, r.Stderr)
	}
	return r
}

// kill kills the process and waits a bounded time for its output.
func (p *Process) kill() {
	_ = p.cmd.Process.Kill() // fails only if it has ended
	// The wait is bounded, because a stdin reader that blocks keeps exec.Cmd.Wait from
	// returning.
	select {
	case <-p.ended:
	case <-time.After(2 * p.cmd.WaitDelay):
	}
}

// await is like testenv.Eventually, but calls what only when it gives up, so that the
// message can show the latest state.
func await(t testing.TB, what func() string, cond func() bool) {
	t.Helper()
	deadline := time.Now().Add(testenv.Patience)
	for pause := time.Millisecond; !cond(); pause = min(2*pause, 50*time.Millisecond) {
		if time.Now().After(deadline) {
			t.Fatalf("gave up after %v waiting for %s", testenv.Patience, what())
		}
		time.Sleep(pause)
	}
}

// syncBuffer is a buffer that can be read while it is written.
type syncBuffer struct {
	mu  sync.Mutex
	buf bytes.Buffer
}

func (b *syncBuffer) Write(p []byte) (int, error) {
	b.mu.Lock()
	defer b.mu.Unlock()
	return b.buf.Write(p)
}

func (b *syncBuffer) String() string {
	b.mu.Lock()
	defer b.mu.Unlock()
	return b.buf.String()
}
