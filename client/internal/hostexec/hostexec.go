// Package hostexec runs a command on the host, unconfined and with the calling process's
// privilege. The command ends by the same rules, and gets the same kind of result, as one
// in a sandbox.
package hostexec

import (
	"context"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"os"
	"os/exec"
	"sync"
	"syscall"
	"time"

	"golang.org/x/sys/unix"
	"google.golang.org/protobuf/types/known/durationpb"

	cordonv1 "github.com/cordon/cordon/gen/cordon/v1"
)

// The exit codes of a result that are not the command's own.
const (
	exitTimedOut      = 124
	exitFailure       = 125
	exitNotExecutable = 126
	exitNotFound      = 127
	exitSignalBase    = 128
)

// Command says what to run. Its fields mean what those of client.Cmd do, except
// that Env is added to this process's environment.
type Command struct {
	Args, Env      []string
	Dir            string
	Timeout        time.Duration
	Stdin          io.Reader
	Stdout, Stderr io.Writer
	MergeStderr    bool
}

// StartError reports a program that is missing or cannot be executed.
type StartError struct{ Result *cordonv1.Result }

func (e *StartError) Error() string { return e.Result.GetMessage() }

// Process is a child of this process, in a process group of its own.
type Process struct {
	cmd     *exec.Cmd
	began   time.Time
	outputs []*os.File
	copiers sync.WaitGroup
	writeMu sync.Mutex
	// copyErrs has room for an error from each of the three streams.
	copyErrs chan error

	// mu keeps a signal from being sent after the child's id is free for reuse.
	mu     sync.Mutex
	exited bool

	done   chan struct{}
	result *cordonv1.Result
	err    error
}

// Start starts a command, which is killed if ctx ends. It returns a *StartError if the
// program cannot be run.
func Start(ctx context.Context, c Command) (*Process, error) {
	if err := ctx.Err(); err != nil {
		return nil, err
	}
	cmd := exec.Command(c.Args[0], c.Args[1:]...)
	cmd.Dir = c.Dir
	cmd.Env = append(cmd.Environ(), c.Env...)
	cmd.SysProcAttr = &syscall.SysProcAttr{Setpgid: true}
	p := &Process{cmd: cmd, began: time.Now(), copyErrs: make(chan error, 3), done: make(chan struct{})}

	for _, stream := range []struct {
		child *io.Writer
		to    io.Writer
	}{{&cmd.Stdout, c.Stdout}, {&cmd.Stderr, c.Stderr}} {
		r, w, err := os.Pipe()
		if err != nil {
			return nil, err
		}
		// If the child never starts, this ends the copier too.
		defer w.Close()
		*stream.child, p.outputs = w, append(p.outputs, r)
		p.copiers.Go(func() { p.copyOutput(stream.to, r) })
	}
	if c.MergeStderr {
		cmd.Stderr = cmd.Stdout
	}
	stdin, err := cmd.StdinPipe()
	if err != nil {
		return nil, err
	}
	if err := cmd.Start(); err != nil {
		return nil, &StartError{Result: startFailure(err)}
	}
	go p.copyInput(stdin, c.Stdin)
	go p.supervise(ctx, c.Timeout)
	return p, nil
}

func startFailure(err error) *cordonv1.Result {
	result := &cordonv1.Result{Outcome: cordonv1.Outcome_OUTCOME_START_FAILED, ExitCode: exitFailure, Message: err.Error()}
	switch {
	case errors.Is(err, exec.ErrNotFound), errors.Is(err, fs.ErrNotExist):
		result.ExitCode = exitNotFound
	case errors.Is(err, fs.ErrPermission), errors.Is(err, syscall.ENOEXEC):
		result.ExitCode = exitNotExecutable
	}
	return result
}

// copyInput copies stdin to the command. Nothing waits for it, since a Read cannot be
// interrupted.
func (p *Process) copyInput(pipe io.WriteCloser, stdin io.Reader) {
	if stdin != nil {
		if _, err := io.Copy(pipe, stdin); err != nil && !errors.Is(err, syscall.EPIPE) && !errors.Is(err, fs.ErrClosed) {
			p.copyErrs <- fmt.Errorf("read stdin: %w", err)
		}
	}
	_ = pipe.Close()
}

// copyOutput copies until the pipe's deadline says that the command has ended,
// and then only what the pipe holds, so that a background job cannot delay Wait.
func (p *Process) copyOutput(to io.Writer, pipe *os.File) {
	defer pipe.Close()
	if to == nil {
		to = io.Discard
	}
	w := writerFunc(func(data []byte) (int, error) {
		p.writeMu.Lock()
		defer p.writeMu.Unlock()
		return to.Write(data)
	})
	_, err := io.Copy(w, pipe)
	if errors.Is(err, os.ErrDeadlineExceeded) && pipe.SetReadDeadline(time.Time{}) == nil {
		var held int
		if held, err = unix.IoctlGetInt(int(pipe.Fd()), unix.TIOCINQ); err == nil {
			_, err = io.CopyN(w, pipe, int64(held))
		}
	}
	if err != nil {
		p.copyErrs <- err
	}
}

type writerFunc func([]byte) (int, error)

func (f writerFunc) Write(p []byte) (int, error) { return f(p) }

// supervise waits for the command, kills it at its timeout or the end of ctx, and records
// the result.
func (p *Process) supervise(ctx context.Context, timeout time.Duration) {
	defer close(p.done)
	limit := ctx
	if timeout > 0 {
		var cancel context.CancelFunc
		limit, cancel = context.WithTimeout(ctx, timeout)
		defer cancel()
	}
	stop := context.AfterFunc(limit, func() { _ = p.Signal(syscall.SIGKILL) })
	// WNOWAIT keeps the id taken until signals have been shut off.
	for errors.Is(unix.Waitid(unix.P_PID, p.cmd.Process.Pid, new(unix.Siginfo), unix.WEXITED|unix.WNOWAIT, nil), unix.EINTR) {
		continue
	}
	killed := !stop()
	p.mu.Lock()
	p.exited = true
	p.mu.Unlock()
	err := p.cmd.Wait()
	wall := time.Since(p.began)
	for _, pipe := range p.outputs {
		// This fails only for a pipe that has been copied to its end.
		_ = pipe.SetReadDeadline(time.Now())
	}
	p.copiers.Wait()

	switch {
	case killed && ctx.Err() != nil:
		p.err = ctx.Err()
	case p.cmd.ProcessState == nil:
		p.err = err
	default:
		p.result = resultOf(p.cmd.ProcessState, wall)
		if killed {
			p.result.Outcome, p.result.ExitCode = cordonv1.Outcome_OUTCOME_TIMED_OUT, exitTimedOut
			p.result.Message = fmt.Sprintf("timed out after %v", timeout)
		}
		for len(p.copyErrs) > 0 {
			p.err = errors.Join(p.err, <-p.copyErrs)
		}
	}
}

func resultOf(state *os.ProcessState, wall time.Duration) *cordonv1.Result {
	result := &cordonv1.Result{
		Outcome:  cordonv1.Outcome_OUTCOME_EXITED,
		ExitCode: int32(state.ExitCode()),
		WallTime: durationpb.New(wall),
		Usage:    &cordonv1.Usage{UserCpu: durationpb.New(state.UserTime()), SystemCpu: durationpb.New(state.SystemTime())},
	}
	if status, ok := state.Sys().(syscall.WaitStatus); ok && status.Signaled() {
		result.Outcome = cordonv1.Outcome_OUTCOME_SIGNALED
		result.Signal, result.ExitCode = uint32(status.Signal()), exitSignalBase+int32(status.Signal())
	}
	return result
}

// Signal signals the command's process group, unless the command has ended.
func (p *Process) Signal(signal syscall.Signal) error {
	p.mu.Lock()
	defer p.mu.Unlock()
	if p.exited {
		return nil
	}
	return os.NewSyscallError("kill", syscall.Kill(-p.cmd.Process.Pid, signal))
}

// Wait returns a result, an error, or both if only the copying failed.
func (p *Process) Wait() (*cordonv1.Result, error) {
	<-p.done
	return p.result, p.err
}
