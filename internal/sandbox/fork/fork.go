// Package fork copies sandboxes: into snapshots, and into new sandboxes. It runs in the supervisor, as root.
package fork

import (
	"cmp"
	"context"
	"errors"
	"sync"

	"github.com/cordon/cordon/internal/model/advice"
	"github.com/cordon/cordon/internal/model/errdefs"
	"github.com/cordon/cordon/internal/model/spec"
	"github.com/cordon/cordon/internal/process/caller"
	"github.com/cordon/cordon/internal/process/fault"
	"github.com/cordon/cordon/internal/sandbox"
	"github.com/cordon/cordon/internal/sandbox/kept"
)

const (
	// MaxForks is how many one call can make.
	MaxForks = 256
	// launchesAtOnce keeps the forks within the descriptors that a caller's launches may have.
	launchesAtOnce = 8
)

// source returns the disk of one of who's sandboxes, with its record.
func source(ctx context.Context, who caller.Identity, s *sandbox.Sandbox) (*kept.Disk, kept.Record, error) {
	err := s.WaitStarted(ctx)
	info, disk := s.Info(), s.Disk()
	r, hasDisk := disk.Record()
	switch {
	case err != nil:
	case info.OwnerUID != who.UID:
		err = errdefs.New(errdefs.PermissionDenied, "sandbox", "only its owner, uid %d, may copy sandbox %s", info.OwnerUID, info.ID)
	case !hasDisk && info.State >= sandbox.Ending:
		err = errdefs.New(errdefs.SandboxNotRunning, "", "sandbox %s has ended, and its files are gone", info.ID)
	case !hasDisk:
		err = errdefs.New(errdefs.InvalidArgument, "sandbox", "sandbox %s has its files in memory, where they cannot be copied at one instant; launch it with %w or %w",
			info.ID, advice.Field("keep", ""), advice.Field("disk_bytes", ""))
	}
	return disk, r, err
}

// Save stores a snapshot of one of who's sandboxes, running or stopped, under a name.
func Save(ctx context.Context, m *sandbox.Manager, who caller.Identity, s *sandbox.Sandbox, name string, metadata spec.Metadata, filesOnly bool) (snapshot *kept.Snapshot, _ error) {
	disk, r, err := source(ctx, who, s)
	if err != nil {
		return nil, err
	}
	defer s.MarkBusy()()
	err = m.Work(ctx, func(ctx context.Context) (err error) {
		snapshot, err = disk.Save(ctx, who, cmp.Or(r.Spec.Name, disk.ID), name, metadata, kept.Contents{FilesOnly: filesOnly, Running: s.MemorySaver()})
		return err
	})
	return snapshot, err
}

// Fork launches count sandboxes that have the files and the policy of one of who's, as they are at
// one instant. If one fails, none is left.
func Fork(ctx context.Context, m *sandbox.Manager, who caller.Identity, parent *sandbox.Sandbox, count int, given kept.Given) (forks []*sandbox.Sandbox, _ error) {
	if count > MaxForks {
		return nil, errdefs.New(errdefs.InvalidArgument, "count", "%d forks; at most %d at once", count, MaxForks)
	}
	disk, r, err := source(ctx, who, parent)
	if err != nil {
		return nil, err
	}
	defer parent.MarkBusy()()
	running, err := parent.Routes()
	if err != nil {
		running = nil // It has stopped.
	}
	r = r.ForFork()
	// Before the copy, which takes long.
	sp, err := r.SpecWith(disk.ID, given, running)
	if err == nil {
		_, err = m.Admit(who, &sp)
	}
	if err != nil {
		return nil, err
	}
	// An end time that passes during the copy is the forks' to act on.
	given.Update.Lifetime = new(sp.Lifetime)
	forks = make([]*sandbox.Sandbox, count)
	err = m.Work(ctx, func(ctx context.Context) error {
		snapshot, err := disk.Copy(ctx, who, disk.ID, kept.Contents{FilesOnly: given.FilesOnly, Running: parent.MemorySaver()})
		if err != nil {
			return err
		}
		defer snapshot.Discard()
		errs, slots := make([]error, count), make(chan struct{}, launchesAtOnce)
		var launching sync.WaitGroup
		for i := range forks {
			slots <- struct{}{}
			launching.Go(func() {
				defer func() { <-slots }()
				if errs[i] = cmp.Or(context.Cause(ctx), fault.At("fork", "launch")); errs[i] == nil {
					sp, _ := r.SpecWith(disk.ID, given, running) // It has worked above.
					// A launch that is abandoned could leave a kept sandbox.
					forks[i], errs[i] = m.Launch(context.WithoutCancel(ctx), who, sp, sandbox.LaunchOptions{Origin: sandbox.Origin{Record: r, Snapshot: snapshot, Siblings: count}})
				}
			})
		}
		launching.Wait()
		if err = cmp.Or(append(errs, context.Cause(ctx))...); err != nil {
			for _, made := range forks {
				if made != nil {
					err = errors.Join(err, m.Discard(context.WithoutCancel(ctx), made))
				}
			}
		}
		return err
	})
	return forks, err
}
