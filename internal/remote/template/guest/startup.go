package guest

import (
	"context"
	"errors"
	"fmt"
	"sync"
	"time"

	"github.com/cordon/cordon/client"
)

// The pause between two runs of a ready command is a tenth of the time so far, within these bounds.
const (
	minReadyPause = 10 * time.Millisecond
	maxReadyPause = 2 * time.Second
)

// readyTimeout is how long a sandbox has to become ready.
const readyTimeout = 10 * time.Minute

// ErrNotReady is matched by the errors of a start command that fails, or a ready command that never succeeds.
var ErrNotReady = errors.New("the template did not become ready")

// Startup is what runs in a template's sandbox whenever that begins with no processes.
type Startup struct {
	Shell
	// Start runs in the background. Ready is repeated until it succeeds. Either may be empty.
	Start string `json:"start,omitempty"`
	Ready string `json:"ready,omitempty"`
}

// Run begins the start command, and returns once the sandbox is ready.
func (s *Startup) Run(ctx context.Context, box *client.Sandbox) error {
	var watcher sync.WaitGroup
	defer watcher.Wait()
	ctx, fail := context.WithCancelCause(ctx)
	defer fail(nil)
	if s.Start != "" {
		started, err := s.Command(ctx, box, s.Start, nil).StartDetached()
		if err != nil {
			return fmt.Errorf("the start command: %w", err)
		}
		watcher.Go(func() {
			// One that exits with 0 may have left a daemon.
			if result, err := box.WaitCommand(ctx, started.GetId()); err == nil && result.GetExitCode() != 0 {
				var output Tail
				replay := box.Attach(ctx, started.GetId())
				replay.Stdout = &output
				_ = replay.Run() // It fails as the command did.
				fail(fmt.Errorf("%w: the start command ended with status %d%s", ErrNotReady, result.GetExitCode(), output.Suffix()))
			}
		})
	}
	if s.Ready == "" {
		return nil
	}
	return s.awaitReady(ctx, box)
}

func (s *Startup) awaitReady(ctx context.Context, box *client.Sandbox) error {
	for began := time.Now(); ; {
		var output Tail
		cmd := s.Command(ctx, box, s.Ready, &output)
		cmd.Timeout = max(readyTimeout-time.Since(began), time.Second)
		err := cmd.Run()
		if _, exited := errors.AsType[*client.ExitError](err); ctx.Err() != nil {
			return context.Cause(ctx)
		} else if !exited {
			return err
		}
		if time.Since(began) > readyTimeout {
			return fmt.Errorf("%w within %v: the ready command: %w%s", ErrNotReady, readyTimeout, err, output.Suffix())
		}
		select {
		case <-ctx.Done():
			return context.Cause(ctx)
		case <-time.After(min(max(time.Since(began)/10, minReadyPause), maxReadyPause)):
		}
	}
}
