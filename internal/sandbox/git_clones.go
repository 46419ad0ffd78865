package sandbox

import (
	"context"
	"fmt"
	"sync"
	"time"

	"golang.org/x/sys/unix"

	"github.com/cordon/cordon/internal/child/gitview"
)

const (
	// clonesPoll is how often a sandbox is checked for having cloned a submodule.
	clonesPoll = time.Second
	// maxClonesPause is how many checks may pass between two searches, once it has.
	maxClonesPause = 30
)

// watchClones gives each submodule that the workload clones an empty repository on the
// host, until stop. The clone's .git leads there, and the host's git status fails without it.
func (s *Sandbox) watchClones() (stop func()) {
	if !s.git.recorded || s.spec.Workspace.ReadOnly || s.spec.Workspace.CopyOnWrite {
		return func() {}
	}
	ctx, cancel := context.WithCancel(s.life)
	var watcher sync.WaitGroup
	watcher.Go(func() {
		if err := s.attachClones(ctx); err != nil && ctx.Err() == nil {
			s.manager.log.Warn("cannot watch a sandbox's submodules", "sandbox", s.id, "error", err)
		}
	})
	return func() {
		cancel()
		watcher.Wait()
	}
}

func (s *Sandbox) attachClones(ctx context.Context) error {
	ticker := time.NewTicker(clonesPoll)
	defer ticker.Stop()
	ticked := func() bool {
		select {
		case <-ticker.C:
			return true
		case <-ctx.Done():
			return false
		}
	}
	// Many sandboxes have ended by then.
	if !ticked() {
		return nil
	}
	record, err := readGitRecord(s.git.dir)
	if err != nil {
		return err
	}
	store, err := loadGitStore(s.git.dir)
	if err != nil {
		return err
	}
	defer closeGitStore(store)
	var last int64
	// A clone may be slow, or lie deep in another, so the search is repeated, ever less often.
	for pause, left := 1, 0; ; left-- {
		if now := clonesStamp(store, len(record.Repositories)); now != last {
			last, pause, left = now, 1, 0
		}
		if last != 0 && left <= 0 {
			left, pause = pause, min(2*pause, maxClonesPause)
			s.attachClonesOnce(ctx)
		}
		if !ticked() {
			return nil
		}
	}
}

func (s *Sandbox) attachClonesOnce(ctx context.Context) {
	ctx, cancel := context.WithTimeout(ctx, gitTeardownTimeout)
	defer cancel()
	if unlock, err := s.manager.git.lock(ctx, s.git.dir); err == nil {
		defer unlock()
		_, _ = s.manager.runGit(ctx, s.owner, s.git.dir, gitview.Attach, false) // The hand-back reports what persists.
	}
}

// clonesStamp is zero while none of count repositories has a clone, and changes when
// git begins another. It looks at times, and reads nothing that the workload wrote.
func clonesStamp(store gitview.Store, count int) (stamp int64) {
	how := unix.OpenHow{Flags: unix.O_PATH | unix.O_CLOEXEC, Resolve: unix.RESOLVE_BENEATH | unix.RESOLVE_NO_SYMLINKS}
	for n := range count {
		for _, name := range []string{"modules", "config"} {
			fd, err := unix.Openat2(int(store.Dirs.Fd()), fmt.Sprint(n, "/", name), &how)
			if err != nil {
				break
			}
			var stat unix.Stat_t
			if unix.Fstat(fd, &stat) == nil {
				stamp += stat.Ctim.Nano()
			}
			_ = unix.Close(fd)
		}
	}
	return stamp
}
