package client

import (
	"context"
	"errors"
	"fmt"
	"syscall"

	"github.com/cordon/cordon/client/internal/hostexec"
	cordonv1 "github.com/cordon/cordon/gen/cordon/v1"
)

// host is the place that runs commands unconfined, for a run bound with Runs.BindHost.
type host struct{}

var errNeedsSandbox = fmt.Errorf("%w: terminals, users and detached commands need a sandbox", errors.ErrUnsupported)

func (host) detach(context.Context, *cordonv1.Command, bool) (*cordonv1.CommandInfo, error) {
	return nil, errNeedsSandbox
}

func (host) start(ctx context.Context, c *Cmd, command *cordonv1.Command) (process, error) {
	if c.Terminal != nil || c.User != "" || c.Detach {
		return nil, errNeedsSandbox
	}
	p, err := hostexec.Start(ctx, hostexec.Command{
		Args: c.Args, Env: c.Env, Dir: c.Dir, Timeout: c.Timeout,
		Stdin: c.Stdin, Stdout: c.Stdout, Stderr: c.Stderr, MergeStderr: command.GetMergeStderr(),
	})
	if failure, ok := errors.AsType[*hostexec.StartError](err); ok {
		return nil, &ExitError{Result: failure.Result}
	}
	if err != nil {
		return nil, err
	}
	return hostProcess{p}, nil
}

// hostProcess is a started command on the host, which has no id and no terminal.
type hostProcess struct{ *hostexec.Process }

func (hostProcess) id() string                           { return "" }
func (hostProcess) resize(*cordonv1.TerminalSize) error  { return errNeedsSandbox }
func (p hostProcess) signal(signal syscall.Signal) error { return p.Signal(signal) }
func (p hostProcess) wait() (*cordonv1.Result, error)    { return p.Wait() }
