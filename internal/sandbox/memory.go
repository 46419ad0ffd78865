package sandbox

import (
	"cmp"
	"context"

	"github.com/cordon/cordon/internal/model/advice"
	"github.com/cordon/cordon/internal/model/errdefs"
	"github.com/cordon/cordon/internal/model/events"
	"github.com/cordon/cordon/internal/model/spec"
	"github.com/cordon/cordon/internal/sandbox/memory"
	"github.com/cordon/cordon/internal/sandbox/record"
)

// loadMemory finds the processes that a launch goes on with, if there are any.
func (o *Origin) loadMemory(sp *spec.Spec, isFork bool) (err error) {
	switch {
	case o.previous != nil && !o.filesOnly && o.previous.Disk() != nil:
		o.memory, err = o.previous.Disk().LoadMemory(sp, advice.CallWith("StartSandbox", o.previous.id, "files_only"))
	case isFork:
		o.memory, err = o.Snapshot.LoadMemory(sp, advice.CallWith("Fork", "", "files_only"))
	case o.Snapshot != nil && !sp.FilesOnly:
		o.memory, err = o.Snapshot.LoadMemory(sp, advice.Field("files_only", ""))
	}
	return err
}

// MemorySaver returns what saves the sandbox's processes, or nil if its kernel cannot.
func (s *Sandbox) MemorySaver() memory.Saver {
	if s.Info().Spec.Isolation != spec.GVisor {
		return nil
	}
	return func(ctx context.Context, dir string, room memory.Room) (proceed func(), err error) {
		s.freezeMu.Lock()
		release, err := s.hold(ctx)
		if err != nil {
			s.freezeMu.Unlock()
			return nil, err
		}
		from := memory.Source{Instance: s.instance, User: s.Account, Network: s.network, Routes: s.Routes, Commands: s.commands, MemoryBytes: s.spec.Limits.MemoryBytes}
		goOn, err := s.manager.Kept.Memory.Save(s.life, from, dir, room)
		finish := func() { release(); s.freezeMu.Unlock() }
		if err != nil {
			finish()
			return nil, err
		}
		return func() { goOn(); finish() }, nil
	}
}

// suspend ends a kept sandbox's run with its processes saved, or else as end does if its kernel cannot save them. After an error it runs on.
func (s *Sandbox) suspend(ctx context.Context, reason events.Reason, message string) error {
	save := s.MemorySaver()
	if save == nil || !s.spec.Keep || s.stopping.Load() {
		s.end(reason, message)
		return nil
	}
	proceed, err := s.Disk().Suspend(ctx, save)
	if err == nil {
		s.stopping.Store(true)
		s.cancel(&record.Ending{Reason: reason, Message: message + ", and its memory is saved", Suspended: true})
		proceed()
	}
	if s.life.Err() != nil {
		return nil //nolint:nilerr // It is stopping, as was asked.
	}
	return errdefs.New(cmp.Or(errdefs.ReasonOf(err), errdefs.MemoryUnusable), "", "sandbox %s runs on, since its memory could not be saved: %w; to stop it with its files alone, use %w",
		s.id, err, advice.CallWith("StopSandbox", s.id, "files_only"))
}
