package sandbox

import (
	"context"
	"errors"
	"sync"

	"github.com/cordon/cordon/internal/model/account"
	"github.com/cordon/cordon/internal/model/errdefs"
	"github.com/cordon/cordon/internal/model/filesmsg"
	"github.com/cordon/cordon/internal/model/rootplan"
	"github.com/cordon/cordon/internal/sandbox/files"
)

// fileParts hold a sandbox's file service, which its first file call makes.
type fileParts struct {
	once    sync.Once
	service *files.Service
}

// Files returns the file calls on the sandbox.
func (s *Sandbox) Files() files.Calls {
	return files.Calls{Sandbox: fileHost{s}, Queue: &s.manager.fileCalls, Owner: s.owner.UID, Limit: s.manager.Config().PerCaller.FileCalls}
}

// fileService returns the service, which holds the sandbox until its helpers have gone.
// The caller holds the sandbox.
func (s *Sandbox) fileService() *files.Service {
	s.files.once.Do(func() {
		setup := filesmsg.Setup{Init: s.init.Proc("."), User: account.User(identityOf(s.root.Account)), Filter: s.manager.filters.files, Guarded: s.guard.guardsWrites()}
		setup.User.RealUID = account.InitID
		for i, m := range s.root.Mounts {
			if m.Kind == rootplan.Staged {
				setup.StagingDirs = append(setup.StagingDirs, rootplan.StagingPath(i))
			}
		}
		s.files.service = files.NewService(files.Target{Setup: setup, Cgroup: s.cgroup, Limits: s.spec.Limits})
		s.holders.Add(1)
		context.AfterFunc(s.life, func() {
			defer s.holders.Done()
			s.files.service.Close()
		})
	})
	return s.files.service
}

// fileHost is a Sandbox as a files.Sandbox. A call may wait on its client for ever, so
// no call holds the sandbox.
type fileHost struct{ *Sandbox }

func (s fileHost) Inside(path string) string { return s.spec.Inside(path) }

func (s fileHost) Begin(ctx context.Context) (context.Context, func(), error) {
	release, err := s.admitCommand(ctx)
	if err != nil {
		return nil, nil, err
	}
	defer release()
	markIdle := s.markBusy()
	ctx, cancel := context.WithCancelCause(ctx)
	unbind := context.AfterFunc(s.life, func() { cancel(s.hasEnded()) })
	return ctx, func() {
		unbind()
		cancel(nil)
		markIdle()
	}, nil
}

func (s fileHost) Serve(ctx context.Context, fn func(context.Context, *files.Service) error) error {
	release, err := s.admitCommand(ctx)
	if err == nil {
		service := s.fileService()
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
func (s fileHost) runFileCall(ctx context.Context, service *files.Service, fn func(context.Context, *files.Service) error) error {
	release, err := s.manager.TakeDescriptors(s.owner.UID, HelperDescriptors)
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
			if s.Info().State == Paused {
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
