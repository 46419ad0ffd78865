package changes

import (
	"context"
	"time"

	"golang.org/x/sys/unix"

	"github.com/cordon/cordon/internal/model/advice"
	"github.com/cordon/cordon/internal/model/changesmsg"
	"github.com/cordon/cordon/internal/process/caller"
)

// endTimeout bounds how long a teardown looks for changes. After it they are kept uncounted.
const endTimeout = 10 * time.Second

// EndOverlay removes a sandbox's overlay set if it is certainly empty. Otherwise it keeps
// the set, and returns a notice for the owner. Nothing may be running in the sandbox.
func (st *Store) EndOverlay(ctx context.Context, owner caller.Identity, id string) (notice advice.Message, _ error) {
	sets := st.setsOf(id, false)
	if len(sets) == 0 {
		return notice, nil
	}
	s := sets[0]
	if s.stopSurvey != nil {
		s.stopSurvey()
	}
	ctx, cancel := context.WithTimeout(ctx, endTimeout)
	defer cancel()
	var summary changesmsg.Summary
	err := s.lock(ctx)
	if err == nil {
		defer s.unlock()
		if st.hasCommits(s) || !dropIfUntouched(s.dir) {
			summary, err = st.runInWorkspace(ctx, owner, s, job{op: changesmsg.Count})
		}
	}
	s.writer.Store(nil)
	switch {
	case err != nil:
		st.host.Log.Debug("cannot count a sandbox's changes", "sandbox", id, "error", err)
	case summary.Remaining == 0 && !st.hasCommits(s):
		return notice, st.remove(s)
	}
	st.host.KeepDir(s.dir)
	return keptNotice(s.Record, summary.Remaining), nil
}

// EndHeld clears the host's directories of the stubs that a sandbox's guard made, and
// returns notices of the files that it held. Nothing may be running in the sandbox.
// hasCommits says that the sandbox has a private git directory to hand back.
func (st *Store) EndHeld(ctx context.Context, owner caller.Identity, id string, hasCommits bool) (notices []advice.Message) {
	ctx, cancel := context.WithTimeout(ctx, endTimeout)
	defer cancel()
	for _, s := range st.setsOf(id, true) {
		if !s.isLive() {
			continue
		}
		names, err := st.endHeldSet(ctx, owner, s)
		if err != nil {
			st.host.Log.Warn("cannot list a sandbox's held files", "set", s.ID, "error", err)
		}
		if err != nil || len(names) > 0 {
			notices = append(notices, heldNotice(s.Record, names, hasCommits && s.ID == id))
		}
	}
	return notices
}

// endHeldSet removes a set's stubs from the host, and returns the paths of its files.
// It removes a set that has none.
func (st *Store) endHeldSet(ctx context.Context, owner caller.Identity, s *set) (names []string, err error) {
	defer s.writer.Store(nil)
	if err := s.lock(ctx); err != nil {
		return nil, err
	}
	defer s.unlock()
	if s.removed {
		return nil, nil
	}
	_, err = st.runInWorkspace(ctx, owner, s, job{op: changesmsg.Diff, ended: true, yield: func(c *changesmsg.Change) error {
		if c.New.Mode&unix.S_IFMT != unix.S_IFDIR && c.Old.Mode&unix.S_IFMT != unix.S_IFDIR {
			names = append(names, string(c.Path))
		}
		return nil
	}})
	if err == nil && len(names) == 0 {
		return nil, st.remove(s)
	}
	st.host.KeepDir(s.dir)
	return names, err
}

// Lost returns notices of the sets of a sandbox that ended with the machine. It passes
// the removal of that sandbox's stubs to background, which is to run it in a goroutine.
func (st *Store) Lost(id string, background func(func())) (notices []advice.Message) {
	for _, s := range st.setsOf(id, true) {
		notices = append(notices, heldNotice(s.Record, nil, false))
		background(func() {
			ctx, cancel := context.WithTimeout(context.Background(), endTimeout)
			defer cancel()
			owner := caller.Identity{UID: s.OwnerUID, GID: uint32(s.GID), Admin: s.OwnerUID == 0} //nolint:gosec // It is an id.
			if _, err := st.endHeldSet(ctx, owner, s); err != nil {
				st.host.Log.Warn("cannot tidy after a sandbox's guard; its owner's diff, apply or discard will", "set", s.ID, "error", err)
			}
		})
	}
	for _, s := range st.setsOf(id, false) {
		notices = append(notices, keptNotice(s.Record, 0))
	}
	return notices
}
