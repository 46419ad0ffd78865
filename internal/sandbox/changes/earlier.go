package changes

import (
	"context"
	"os"
	"slices"

	"golang.org/x/sys/unix"

	"github.com/cordon/cordon/internal/model/advice"
	"github.com/cordon/cordon/internal/model/guardmsg"
	"github.com/cordon/cordon/internal/model/held"
	"github.com/cordon/cordon/internal/process/caller"
	"github.com/cordon/cordon/internal/sandbox/disk"
	"github.com/cordon/cordon/internal/sandbox/quota"
)

const (
	// maxEarlier is how many of a workspace's sets a launch looks at, newest first.
	maxEarlier = 16
	// maxReplaced is how many ids of replaced sets a set remembers.
	maxReplaced = 256
)

// Earlier is the sets of held files that other sandboxes have for a new sandbox's workspace.
// Its guard moves their files to its own set.
type Earlier struct {
	// Sets describes to the guard the sets that it may open.
	Sets []guardmsg.EarlierSet

	store *Store
	// heir is the id of the set that takes the files.
	heir string
	// all are the sets, and locked those that Sets describes.
	all, locked []*set
	slot        *quota.Slot
}

// LockEarlier locks the sets of held files that box's owner has for the workspace g. If takes is
// false it only finds them, for the notices. With ownOnly it looks only at those of box's earlier runs.
// The caller must call Finish.
func (st *Store) LockEarlier(ctx context.Context, box Sandbox, g Guarded, takes, ownOnly bool) Earlier {
	find := func() []*set {
		sets := st.where(func(s *set) bool {
			return s.Held && s.OwnerUID == box.Owner && s.UID == box.User.UID && s.Directory == g.Directory && (!ownOnly || sandboxOf(s.ID) == box.ID)
		})
		// A snapshot of a filesystem has directories with the same identities.
		sets = slices.DeleteFunc(sets, func(s *set) bool { return !isSamePath(s.Workspace, g.Path) })
		return sets[max(0, len(sets)-maxEarlier):]
	}
	e := Earlier{store: st, all: find(), heir: box.heldID(Guarded{IsWorkspace: true})}
	if len(e.all) == 0 || !takes {
		return e
	}
	ctx, cancel := context.WithTimeout(ctx, endTimeout)
	defer cancel()
	// One launch at a time, so that each finds the set to which the one before has moved the files.
	var err error
	if e.slot, err = st.takeovers.Wait(ctx, quota.Request{UID: box.Owner, Limit: 1}); err != nil {
		return e
	}
	e.all = find()
	for _, s := range slices.Backward(e.all) {
		if s.lock(ctx) != nil {
			continue
		}
		if s.removed {
			s.unlock()
			continue
		}
		e.locked, e.Sets = append(e.locked, s), append(e.Sets, guardmsg.EarlierSet{Live: s.isLive()})
	}
	return e
}

// isSamePath reports whether two paths lead to the same file.
func isSamePath(a, b string) bool {
	if a == b {
		return true
	}
	first, firstErr := os.Stat(a)
	second, secondErr := os.Stat(b)
	return firstErr == nil && secondErr == nil && os.SameFile(first, second)
}

// Open returns the directory of Sets[n], for the guard. e may be nil.
func (e *Earlier) Open(n int) (*os.File, error) {
	if e == nil || n < 0 || n >= len(e.locked) {
		return nil, unix.ENOENT
	}
	return disk.Open(e.locked[n].dir, held.Dir, unix.O_PATH|unix.O_NOFOLLOW)
}

// Finish unlocks the sets, and removes those that the guard has emptied. It
// returns notices of what its sandbox has taken over, and of what it does not see.
func (e *Earlier) Finish(ctx context.Context, owner caller.Identity) (notices []advice.Message) {
	if e.slot != nil {
		defer e.slot.Release()
	}
	for _, s := range e.locked {
		s.unlock()
	}
	ctx, cancel := context.WithTimeout(context.WithoutCancel(ctx), endTimeout)
	defer cancel()
	own := e.store.where(func(s *set) bool { return s.Held && s.ID == e.heir })
	for _, s := range e.all {
		if s.isLive() {
			continue
		}
		if names, err := e.store.endHeldSet(ctx, owner, s); err != nil || len(names) > 0 {
			notices = append(notices, unseenNotice(s.Record, names))
		} else if len(own) > 0 {
			e.store.noteReplaced(s, own[0])
		}
	}
	if len(e.locked) > 0 && len(own) > 0 {
		notices = append(notices, takenOverNotice(e.heir))
	}
	return notices
}

// noteReplaced remembers where the files of an emptied set are, for a caller who still has its id.
func (st *Store) noteReplaced(emptied, by *set) {
	st.mu.Lock()
	defer st.mu.Unlock()
	ids := slices.Concat(by.replaces, emptied.replaces, []string{emptied.ID})
	by.replaces = ids[max(0, len(ids)-maxReplaced):]
}
