package sandbox

import (
	"context"
	"errors"

	"github.com/cordon/cordon/internal/backend"
	"github.com/cordon/cordon/internal/model/errdefs"
	"github.com/cordon/cordon/internal/sandbox/files"
	"github.com/cordon/cordon/internal/sandbox/quota"
)

// Files returns the file calls on the sandbox.
func (s *Sandbox) Files() files.Calls {
	return files.Calls{Sandbox: fileHost{s}, Quotas: &s.manager.quotas, Owner: s.owner.UID}
}

// openFiles returns a service that holds the sandbox until its end, when the service's helpers have gone.
func (s *Sandbox) openFiles() backend.Files {
	service := s.instance.OpenFiles()
	s.holders.Add(1)
	context.AfterFunc(s.life, func() {
		defer s.holders.Done()
		service.Close()
	})
	return service
}

// fileHost is a Sandbox as a files.Sandbox. A call may wait on its client for ever, so
// no call holds the sandbox.
type fileHost struct{ *Sandbox }

func (s fileHost) Inside(path string) string { return s.Resolve(&s.spec, path) }

func (s fileHost) Begin(ctx context.Context) (context.Context, func(), error) {
	release, err := s.holdConfined(ctx)
	if err != nil {
		return nil, nil, err
	}
	defer release()
	markIdle := s.MarkBusy()
	ctx, cancel := context.WithCancelCause(ctx)
	unbind := context.AfterFunc(s.life, func() { cancel(s.hasEnded()) })
	return ctx, func() {
		unbind()
		cancel(nil)
		markIdle()
	}, nil
}

func (s fileHost) Serve(ctx context.Context, fn func(context.Context, backend.Files) error) error {
	release, err := s.holdConfined(ctx)
	if err == nil {
		service := s.files
		release()
		err = s.runFileCall(ctx, service, fn)
	}
	// A helper that ends with the sandbox fails in any number of ways.
	if _, classified := errors.AsType[*errdefs.Error](err); err != nil && !classified && s.life.Err() != nil {
		return s.hasEnded()
	}
	return err
}

// runFileCall counts a call's descriptors, and cancels the call if the sandbox is paused.
func (s fileHost) runFileCall(ctx context.Context, service backend.Files, fn func(context.Context, backend.Files) error) error {
	release, err := s.manager.TakeDescriptors(s.owner.UID, quota.HelperDescriptors)
	if err != nil {
		return err
	}
	defer release()
	ctx, cancel := context.WithCancelCause(ctx)
	defer cancel(nil)
	go func() {
		for ctx.Err() == nil {
			// Taken first, so that no pause falls between the two.
			changed := s.events.Changed()
			if s.currentState() == Paused {
				cancel(s.notRunning("was paused during the call; resume it and try again"))
			}
			select {
			case <-changed:
			case <-ctx.Done():
			}
		}
	}()
	return fn(ctx, service)
}
