package client

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"io"
	"strings"
	"syscall"
	"time"
	"unicode/utf8"

	"google.golang.org/protobuf/types/known/durationpb"

	"github.com/cordon/cordon/client/internal/writers"
	cordonv1 "github.com/cordon/cordon/gen/cordon/v1"
)

var (
	errNotStarted = errors.New("the command has not been started")
	errStarted    = errors.New("the command has already been started")
	errWaited     = errors.New("the command has already been waited for")
)

// Cmd is a command being prepared or run, like [os/exec.Cmd]. It comes from
// [Sandbox.Command] or [Executor.Command], and runs once. After Start has
// returned, ID, Signal and Resize may be called from any goroutine.
type Cmd struct {
	// Args is the program and its arguments. No shell is involved.
	Args []string
	// Env holds "KEY=value" entries on top of the sandbox's variables. Nothing
	// is inherited from this process. The last entry for a key wins.
	Env []string
	// Dir is the working directory: a path inside, a path relative to the
	// workspace, or a host path within a mount. Empty means the workspace.
	Dir string
	// User is USER or USER:GROUP in a sandbox whose commands are root, as a name
	// or a number. Empty means the sandbox's own user.
	User string
	// DirFromHome has User's home take the workspace's place in Dir.
	DirFromHome bool
	// Timeout, if not zero, is when the command and its descendants are killed.
	// Unlike the end of the context, it leaves a Result.
	Timeout time.Duration
	// Terminal, if not nil, runs the command on a pseudo-terminal of that
	// size, whose output goes to Stdout.
	Terminal *cordonv1.TerminalSize

	// Stdin is the command's input; nil means none. Wait does not wait for a
	// Read in progress, and what that Read returns is lost.
	Stdin io.Reader
	// Stdout and Stderr receive the output, one Write at a time; nil discards
	// it. A slow writer slows the command. When a Write fails the command gets
	// SIGPIPE, and is killed if it is still writing there a second later.
	Stdout, Stderr io.Writer
	// MergeStderr makes the command's stderr its stdout, as 2>&1 does, so that the
	// two keep their order. It is implied if Stdout and Stderr are the same writer.
	MergeStderr bool
	// OpenStdin keeps the input of a detached command open for an [Attachment].
	OpenStdin bool
	// Detach has Start start a detached command, and pass on its output from the first byte. The
	// end of the context then ends only that. A command on the host cannot be detached.
	Detach bool
	// Annotation is text that the command's record has while it runs.
	Annotation string

	// Info is the record of a command in a sandbox. Start sets it.
	Info *cordonv1.CommandInfo
	// Result says how the command ended. Wait sets it, or Start if the command
	// could not start. It stays nil if the end was never heard of.
	Result *cordonv1.Result

	ctx     context.Context
	place   place
	process process
	started bool
	waited  bool
}

// place is where commands run: a sandbox, the host, or an Executor's checkedPlace.
type place interface {
	start(context.Context, *Cmd, *cordonv1.Command) (process, error)
	detach(context.Context, *cordonv1.Command, bool) (*cordonv1.CommandInfo, error)
}

// process is a started command.
type process interface {
	id() string
	signal(syscall.Signal) error
	resize(*cordonv1.TerminalSize) error
	// wait returns a result, an error, or both if only the copying failed.
	wait() (*cordonv1.Result, error)
}

// Command prepares to run a program in the sandbox. If ctx ends before the
// command does, the command and its descendants are killed.
func (s *Sandbox) Command(ctx context.Context, name string, args ...string) *Cmd {
	return newCmd(ctx, s, name, args)
}

func newCmd(ctx context.Context, where place, name string, args []string) *Cmd {
	return &Cmd{Args: append([]string{name}, args...), ctx: ctx, place: where}
}

// Start starts the command, and returns once it runs. For a program that is
// missing or cannot be executed, it returns an [*ExitError]. After a successful
// Start, Wait must be called.
func (c *Cmd) Start() error {
	command, err := c.prepare()
	if err != nil {
		return err
	}
	c.process, err = c.place.start(c.ctx, c, command)
	if exit, ok := errors.AsType[*ExitError](err); ok {
		c.Result = exit.Result
	}
	return err
}

// StartDetached starts a command that outlives the context and the client, and
// returns its record. [Sandbox.Attach], [Sandbox.SignalCommand] and
// [Sandbox.WaitCommand] take its id. Stdin, Stdout and Stderr must be nil.
func (c *Cmd) StartDetached() (*cordonv1.CommandInfo, error) {
	if c.Stdin != nil || c.Stdout != nil || c.Stderr != nil {
		return nil, errors.New("a detached command takes no Stdin, Stdout or Stderr; attach to it instead")
	}
	command, err := c.prepare()
	if err != nil {
		return nil, err
	}
	info, err := c.place.detach(c.ctx, command, c.OpenStdin)
	if info.GetResult().GetOutcome() == cordonv1.Outcome_OUTCOME_START_FAILED {
		c.Result = info.GetResult()
		return nil, resultError(c.Result)
	}
	return info, err
}

func (c *Cmd) prepare() (*cordonv1.Command, error) {
	switch {
	case c.place == nil:
		return nil, errors.New("a Cmd must come from a Command method")
	case c.started:
		return nil, errStarted
	case len(c.Args) == 0:
		return nil, invalid("command.argv", "a program is required")
	case c.Timeout < 0:
		return nil, invalid("command.timeout", "must not be negative")
	case !utf8.ValidString(c.Dir):
		return nil, invalid("command.cwd", "is not UTF-8")
	case !utf8.ValidString(c.User):
		return nil, invalid("command.user", "is not UTF-8")
	}
	c.started = true
	command := &cordonv1.Command{Argv: Argv(c.Args...), Env: map[string]string{}, Cwd: c.Dir, CwdFromHome: c.DirFromHome, User: c.User, Terminal: c.Terminal, Annotation: c.Annotation}
	command.MergeStderr = c.MergeStderr || writers.SameWriter(c.Stdout, c.Stderr)
	for i, entry := range c.Env {
		// The entry may be a secret, so the message gives only its place.
		key, value, ok := strings.Cut(entry, "=")
		if !ok || !utf8.ValidString(entry) {
			return nil, invalid("command.env", fmt.Sprintf("entry %d is not KEY=value in UTF-8", i))
		}
		command.Env[key] = value
	}
	if c.Timeout > 0 {
		command.Timeout = durationpb.New(c.Timeout)
	}
	return command, nil
}

func invalid(field, problem string) error {
	return &Error{Reason: cordonv1.ErrorReason_ERROR_REASON_INVALID_ARGUMENT, Field: field, Message: field + ": " + problem}
}

// Wait waits until the command has ended and its output has been written. It
// returns nil only if the command exited with 0 and no input or output was
// lost, and an [*ExitError] if it ended in any other way. Lost output adds a
// [*LostOutputError]. If the context ended first, it returns the context's error.
func (c *Cmd) Wait() error {
	switch {
	case c.process == nil:
		return errNotStarted
	case c.waited:
		return errWaited
	}
	c.waited = true
	var err error
	c.Result, err = c.process.wait()
	return waitError(c.Result, err)
}

func waitError(result *cordonv1.Result, err error) error {
	switch {
	case err == nil:
		return resultError(result)
	case result == nil:
		return err
	default:
		return errors.Join(err, resultError(result))
	}
}

// Run starts the command and waits for it.
func (c *Cmd) Run() error {
	if err := c.Start(); err != nil {
		return err
	}
	return c.Wait()
}

// Output runs the command and returns its standard output. If Stderr is nil,
// an [*ExitError] carries the first 64 KiB of the standard error.
func (c *Cmd) Output() ([]byte, error) {
	if c.Stdout != nil {
		return nil, errors.New("the command's Stdout is already set")
	}
	var stdout bytes.Buffer
	stderr := writers.Head{Limit: 64 << 10}
	c.Stdout = &stdout
	if c.Stderr == nil {
		c.Stderr = &stderr
	}
	err := c.Run()
	if exit, ok := errors.AsType[*ExitError](err); ok {
		exit.Stderr = stderr.Bytes()
	}
	return stdout.Bytes(), err
}

// CombinedOutput runs the command and returns its standard output and error together.
func (c *Cmd) CombinedOutput() ([]byte, error) {
	if c.Stdout != nil || c.Stderr != nil {
		return nil, errors.New("the command's Stdout or Stderr is already set")
	}
	var output bytes.Buffer
	c.Stdout, c.Stderr = &output, &output
	err := c.Run()
	return output.Bytes(), err
}

// ID returns the command's id in its sandbox. It is empty before Start, and on the host.
func (c *Cmd) ID() string {
	if c.process == nil {
		return ""
	}
	return c.process.id()
}

// Signal signals the command's process group. It does not wait behind unread
// input or output, and does nothing once the command has ended.
func (c *Cmd) Signal(signal syscall.Signal) error {
	if c.process == nil {
		return errNotStarted
	}
	return c.process.signal(signal)
}

// Resize changes the size of the command's terminal, after the input sent so far.
func (c *Cmd) Resize(size *cordonv1.TerminalSize) error {
	if c.process == nil {
		return errNotStarted
	}
	return c.process.resize(size)
}
