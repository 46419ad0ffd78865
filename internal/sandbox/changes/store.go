// Package changes keeps change sets: what a sandbox has written to a copy-on-write
// workspace, and the files that its guard has held back from the host.
//
// It runs in the supervisor, as root. It makes sets, mounts their overlays and reads
// their records, but never looks inside a layer or a workspace. Helpers do, which run
// as the workload's user and answer in bounded, typed messages.
package changes

import (
	"context"
	"errors"
	"io/fs"
	"log/slog"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"sync"
	"sync/atomic"

	"github.com/cordon/cordon/internal/cgroup"
	"github.com/cordon/cordon/internal/process/caller"
	"github.com/cordon/cordon/internal/sandbox/disk"
	"github.com/cordon/cordon/internal/sandbox/git"
	"github.com/cordon/cordon/internal/sandbox/quota"
	"github.com/cordon/cordon/internal/sandbox/state"
)

// storeDir is the store's place in the state directory. Each set has a directory there, named by its id.
const storeDir = "changes"

// Host is what a Store needs from the supervisor.
type Host struct {
	Log *slog.Logger
	// Filter is the helpers' seccomp program.
	Filter []byte
	// SharedRoots returns the directories that the operator lets callers name.
	SharedRoots func() []string
	// PlaceHelper makes the cgroups for one of an owner's helpers.
	PlaceHelper func(owner uint32, limits cgroup.Limits) (_ cgroup.Placement, remove func(), _ error)
	// MapRoot gives root's files in a detached mount to account.WorkloadID.
	MapRoot func(tree *os.File) error
	// FindSandbox looks a sandbox up, and waits out its launch.
	FindSandbox func(ctx context.Context, viewer caller.Identity, ref string) (Found, error)

	// Commits has the work in git that goes with a set.
	Commits *git.Store

	// RestoreDir counts the disk of a set that an earlier supervisor made as its owner's.
	RestoreDir func(dir string, owner uint32, live bool)
	// KeepDir makes the set of an ended sandbox durable, and RemoveDir deletes a set.
	KeepDir   func(dir string)
	RemoveDir func(dir string) error
	// ReopenDir undoes KeepDir.
	ReopenDir func(dir string, owner uint32) error
}

// A Writer is a sandbox that can still write to its sets.
type Writer interface {
	// AwaitStable waits until the sandbox is neither starting nor being torn down.
	AwaitStable(context.Context) error
	// WhileFrozen runs fn while none of the sandbox's commands can. The context of fn
	// ends with the sandbox.
	WhileFrozen(ctx context.Context, fn func(context.Context) error) error
}

// Store holds the change sets of all owners.
type Store struct {
	host Host
	dir  string
	// applies lets each owner run one apply at a time.
	applies quota.Queue
	// takeovers lets one launch of each owner's at a time take over held files.
	takeovers quota.Queue

	mu   sync.Mutex
	byID map[string]*set
}

// set is one change set.
type set struct {
	Record
	dir string
	// writer is nil once the sandbox can write no more.
	writer atomic.Pointer[Writer]
	// stopSurvey, unless nil, returns once the survey's helper has gone.
	stopSurvey func()
	// replaces has the ids of the sets whose held files have all moved to this one. Store.mu guards it.
	replaces []string
	// busy is full while a helper works on the set. It is the lock that guards removed.
	busy    chan struct{}
	removed bool
}

func (s *set) isLive() bool { return s.writer.Load() != nil }

func (s *set) lock(ctx context.Context) error {
	select {
	case s.busy <- struct{}{}:
		return nil
	case <-ctx.Done():
		return ctx.Err()
	}
}

func (s *set) unlock() { <-s.busy }

// Open takes over the sets that earlier supervisors have kept, and removes those
// that are empty or half made. isLive says which sandboxes are still running.
func Open(stateDir string, host Host, isLive func(id string) bool) (*Store, error) {
	st := &Store{host: host, dir: filepath.Join(stateDir, storeDir), byID: map[string]*set{}}
	if err := os.MkdirAll(st.dir, 0o700); err != nil {
		return nil, err
	}
	entries, err := os.ReadDir(st.dir)
	for _, entry := range entries {
		if entry.Name() == "lost+found" {
			continue
		}
		dir := filepath.Join(st.dir, entry.Name())
		record, err := readRecord(dir)
		live := isLive(sandboxOf(entry.Name()))
		if err == nil {
			host.RestoreDir(dir, record.OwnerUID, live)
		}
		// A set without a record is removed only if it is empty. One whose disk
		// was shrunk is not mounted just to find out.
		known := err == nil || errors.Is(err, fs.ErrNotExist)
		switch {
		case state.Abandoned(dir), known && !live && !disk.IsShrunk(dir) && dropIfUntouched(dir):
			st.removeFiles(dir)
		case err != nil:
			host.Log.Error("cannot read a change set; leaving it alone", "path", dir, "error", err)
		default:
			st.add(record, nil)
		}
	}
	return st, err
}

// sandboxOf returns the id of the sandbox that a set belongs to.
func sandboxOf(setID string) string {
	id, _, _ := strings.Cut(setID, "-")
	return id
}

func (st *Store) add(record Record, writer *Writer) *set {
	s := &set{Record: record, dir: filepath.Join(st.dir, record.ID), busy: make(chan struct{}, 1)}
	s.writer.Store(writer)
	st.mu.Lock()
	defer st.mu.Unlock()
	st.byID[s.ID] = s
	return s
}

// where returns the sets that match, oldest first.
func (st *Store) where(match func(*set) bool) (sets []*set) {
	st.mu.Lock()
	defer st.mu.Unlock()
	for _, s := range st.byID {
		if match(s) {
			sets = append(sets, s)
		}
	}
	slices.SortFunc(sets, func(a, b *set) int { return a.Created.Compare(b.Created) })
	return sets
}

// setsOf returns a sandbox's sets of held files, or else its overlay's set.
func (st *Store) setsOf(sandbox string, held bool) []*set {
	return st.where(func(s *set) bool { return s.Held == held && sandboxOf(s.ID) == sandbox })
}

// Info is a set's record at one moment.
type Info struct {
	Record
	// Live is set until the set's sandbox has ended.
	Live bool
}

// List returns the sets that viewer may see, oldest first.
func (st *Store) List(viewer caller.Identity) (infos []Info) {
	for _, s := range st.where(func(s *set) bool { return s.visibleTo(viewer) }) {
		infos = append(infos, Info{s.Record, s.isLive()})
	}
	return infos
}

func (s *set) visibleTo(viewer caller.Identity) bool { return viewer.Admin || s.OwnerUID == viewer.UID }

// remove deletes a set whose sandbox has ended. The caller holds the set's lock.
func (st *Store) remove(s *set) error {
	if err := state.Abandon(s.dir); err != nil {
		return err
	}
	s.removed = true
	st.mu.Lock()
	delete(st.byID, s.ID)
	st.mu.Unlock()
	st.removeFiles(s.dir)
	return nil
}

func (st *Store) removeFiles(dir string) {
	if err := st.host.RemoveDir(dir); err != nil {
		st.host.Log.Error("cannot remove a change set's files; the next start tries again", "path", dir, "error", err)
	}
}
