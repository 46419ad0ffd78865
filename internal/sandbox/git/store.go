// Package git gives sandboxes git directories of their own, and hands their commits
// back to the host. It runs in the supervisor, as root, and reads nothing of a
// repository: it opens directories with their owner's rights, and passes them to a
// helper that has given up root.
//
// A [Store] holds the git directories of all sandboxes. [Store.Prepare] and
// [Store.Adopt] return the [Dirs] of one, which last until [Dirs.Finish].
package git

import (
	"context"
	"errors"
	"fmt"
	"io/fs"
	"log/slog"
	"os"
	"path/filepath"
	"strconv"
	"sync"

	"github.com/cordon/cordon/internal/cgroup"
	"github.com/cordon/cordon/internal/model/errdefs"
	"github.com/cordon/cordon/internal/sandbox/disk"
	"github.com/cordon/cordon/internal/sandbox/state"
)

// viewsDir holds the directories of sandboxes that cannot commit.
const viewsDir = "views"

// Host is what a Store needs of the supervisor.
type Host struct {
	Log *slog.Logger
	// SharedRoots returns the operator's present shared_roots.
	SharedRoots func() []string
	// Filter and CommandFilter are the seccomp programs of a workload.
	Filter, CommandFilter []byte
	// MapRoot makes root's files in a detached mount appear as WorkloadID's.
	MapRoot func(tree *os.File) error
	// PlaceHelper makes a cgroup among an owner's helpers, apart from any sandbox.
	PlaceHelper func(owner uint32, limits cgroup.Limits) (_ cgroup.Placement, remove func(), _ error)
	// Disks has the images of the sandboxes' directories.
	Disks *disk.Pool
	// RestoreWork counts the disk of a directory that an earlier supervisor left, KeepWork
	// syncs and shrinks an ended sandbox's disk, and RemoveWork deletes a directory.
	RestoreWork func(dir string, owner uint32, live bool)
	KeepWork    func(dir string)
	RemoveWork  func(dir string) error
	// ReopenWork undoes KeepWork.
	ReopenWork func(dir string, owner uint32) error
	// IsKept reports whether a sandbox can be started again. Open does not call it.
	IsKept func(id string) bool
}

// Store is the git/ tree of the state directory:
//
//	git/views/ID    the directory of a sandbox that cannot commit
//	git/UID/ID      that of one that can; it outlives the sandbox while it has a record
//
// Only root can enter those directories. In each, dirs/ and bases/ belong to the
// workload's user, and are on a disk of bounded size if the sandbox can commit.
type Store struct {
	host Host
	root string
	// inherited are the directories that Open found, for Tidy.
	inherited []string
	// open ends at Close, which stops Export and Tidy.
	open   context.Context
	cancel context.CancelCauseFunc

	// live has a key for each directory that a sandbox may still write to.
	live sync.Map
	// locks maps each locked directory to a channel that its unlock closes.
	locks sync.Map
}

// Open opens the store. It removes what earlier supervisors have left, except the
// directories of live sandboxes and those that may hold commits.
func Open(stateDir string, host Host, isLive func(id string) bool) (*Store, error) {
	s := &Store{host: host, root: filepath.Join(stateDir, "git")}
	if err := os.MkdirAll(s.root, 0o700); err != nil {
		return nil, err
	}
	s.open, s.cancel = context.WithCancelCause(context.Background())
	// The pattern matches views and the uids, but not lost+found.
	names, err := fs.Glob(os.DirFS(s.root), "[v0-9]*/*")
	for _, name := range names {
		dir, id := filepath.Join(s.root, name), filepath.Base(name)
		live := isLive(id)
		if owner, err := strconv.ParseUint(filepath.Dir(name), 10, 32); err == nil {
			host.RestoreWork(dir, uint32(owner), live)
			s.inherited = append(s.inherited, dir)
		}
		if live {
			continue
		}
		if err := state.RecoverWork(dir); err != nil {
			host.Log.Error("cannot recover the record of a sandbox's commits", "error", err)
		}
		if hasRecord(dir) {
			host.Log.Warn("a sandbox's commits are kept until its owner exports them", "sandbox", id, "dir", dir)
		} else if err := s.remove(dir); err != nil {
			host.Log.Error("cannot remove a sandbox's git directories", "error", err)
		}
	}
	return s, err
}

// Close stops the exports under way, whose commits stay kept, and waits for them.
// Every sandbox must have ended.
func (s *Store) Close() {
	s.cancel(errdefs.New(errdefs.ShuttingDown, "", "the supervisor is shutting down"))
	for _, unlocked := range s.locks.Range {
		<-unlocked.(chan struct{})
	}
}

// Kept returns the ids of an owner's ended sandboxes whose commits are still in the store.
func (s *Store) Kept(owner uint32) (ids []string) {
	entries, _ := os.ReadDir(s.dirOf(owner, "")) // It exists from the owner's first launch.
	for _, entry := range entries {
		if dir := s.dirOf(owner, entry.Name()); s.hasEnded(dir) && hasRecord(dir) {
			ids = append(ids, entry.Name())
		}
	}
	return ids
}

// dirOf returns the directory of a sandbox that can commit.
func (s *Store) dirOf(owner uint32, id string) string {
	return filepath.Join(s.root, fmt.Sprint(owner), id)
}

func (s *Store) isLive(dir string) bool {
	_, live := s.live.Load(dir)
	return live
}

// lock makes the exports and the removal of one directory take turns.
func (s *Store) lock(ctx context.Context, dir string) (unlock func(), err error) {
	mine := make(chan struct{})
	for {
		unlocked, held := s.locks.LoadOrStore(dir, mine)
		if !held {
			return func() {
				s.locks.Delete(dir)
				close(mine)
			}, nil
		}
		select {
		case <-unlocked.(chan struct{}):
		case <-ctx.Done():
			return nil, context.Cause(ctx)
		}
	}
}

// remove deletes a directory that nothing writes to any more. It spares one that
// has lost its record and may hold commits.
func (s *Store) remove(dir string) error {
	if !hasRecord(dir) && MayHoldCommits(dir) {
		s.host.Log.Error("a git directory has lost its record, and may hold commits; leaving it alone", "dir", dir)
		return nil
	}
	return s.host.RemoveWork(dir)
}

// MayHoldCommits reports whether a sandbox's directory in a store must be kept, with or without its record.
func MayHoldCommits(dir string) bool {
	if hasRecord(dir) {
		return true
	}
	if filepath.Base(filepath.Dir(dir)) == viewsDir || state.Abandoned(dir) {
		return false
	}
	repositories, err := os.ReadDir(dir + "/dirs")
	return disk.HasImage(dir) || len(repositories) > 0 || err != nil && !errors.Is(err, fs.ErrNotExist)
}
