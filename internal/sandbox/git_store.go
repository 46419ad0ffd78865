package sandbox

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io/fs"
	"maps"
	"os"
	"path/filepath"
	"slices"
	"strconv"
	"sync"

	"github.com/cordon/cordon/internal/backend/native/rootfs"
	"github.com/cordon/cordon/internal/child/gitview"
	"github.com/cordon/cordon/internal/model/errdefs"
	"github.com/cordon/cordon/internal/process/ipc"
	"github.com/cordon/cordon/internal/sandbox/disk"
	"github.com/cordon/cordon/internal/sandbox/state"
)

const (
	// maxKeptGit is how many ended sandboxes of one owner may have commits waiting.
	maxKeptGit = 64
	// gitRecordVersion 1 differs only in that its place never has a disk.
	gitRecordVersion = 2
	// gitViews has the places of sandboxes that cannot commit.
	gitViews = "views"
	// gitPlaces matches those and the owners' places, but nothing in lost+found.
	gitPlaces = "[v0-9]*/*"
)

// gitStore holds the sandboxes' git directories, in the state directory:
//
//	git/views/ID    of a sandbox that cannot commit
//	git/UID/ID      of one that can; it outlives the sandbox while it has a record
//
// Each is root's alone. Its dirs and bases belong to the workload's user, and are
// on a disk if the sandbox can commit.
type gitStore struct {
	dir string
	// open ends when exports that callers have asked for are to stop.
	open   context.Context
	cancel context.CancelCauseFunc
	// keep is Manager.keepWork.
	keep func(dir string)

	mu sync.Mutex
	// live has the places whose sandboxes may still write to them.
	live map[string]bool
	// busy has a channel for each locked place, which its unlock closes.
	busy map[string]chan struct{}
}

// gitRecord says where a sandbox's commits are to go.
type gitRecord struct {
	Version int    `json:"version"`
	Name    string `json:"name,omitempty"`
	// InPlace says that the workload changed the host's files directly.
	InPlace bool `json:"in_place"`
	// CopyOnWrite says that it changed them in a change set.
	CopyOnWrite bool `json:"copy_on_write,omitempty"`
	// Repositories are in the order of their numbers in dirs.
	Repositories []gitTarget `json:"repositories"`
}

type gitTarget struct {
	Worktree   string     `json:"worktree"`
	Own        gitPlace   `json:"git_dir"`
	Common     gitPlace   `json:"common_dir"`
	Alternates []gitPlace `json:"alternates,omitempty"`
	LFS        lfsPlace   `json:"lfs,omitzero"`
}

// gitPlace is a host directory as it was named, and where that led.
type gitPlace struct {
	Named    string `json:"named"`
	Resolved string `json:"resolved"`
}

// openGitStore removes what an earlier supervisor left, unless it is in use or may hold commits.
func (m *Manager) openGitStore(stateDir string, isLive func(id string) bool) error {
	g := &m.git
	g.dir, g.live, g.busy = filepath.Join(stateDir, "git"), map[string]bool{}, map[string]chan struct{}{}
	g.keep = m.keepWork
	g.open, g.cancel = context.WithCancelCause(context.Background())
	if err := os.MkdirAll(g.dir, 0o700); err != nil {
		return err
	}
	places, err := fs.Glob(os.DirFS(g.dir), gitPlaces)
	for _, place := range places {
		dir := filepath.Join(g.dir, place)
		live := isLive(filepath.Base(dir))
		if owner, err := strconv.ParseUint(filepath.Dir(place), 10, 32); err == nil {
			m.restoreWork(dir, uint32(owner), live)
		}
		if live {
			continue
		}
		if err := state.RecoverWork(dir); err != nil {
			m.log.Error("cannot recover the record of a sandbox's commits", "error", err)
		}
		if hasGitRecord(dir) {
			m.log.Warn("a sandbox's commits are kept until its owner runs `supctl git export`", "sandbox", filepath.Base(dir), "dir", dir)
		} else if err := m.removeGitDir(dir); err != nil {
			m.log.Error("cannot remove a sandbox's git directories", "error", err)
		}
	}
	return err
}

// close stops the exports that are still under way, whose commits stay kept. It
// comes after the last sandbox has ended.
func (g *gitStore) close() {
	g.cancel(errdefs.New(errdefs.ShuttingDown, "", "the supervisor is shutting down"))
	g.mu.Lock()
	busy := slices.Collect(maps.Values(g.busy))
	g.mu.Unlock()
	for _, unlocked := range busy {
		<-unlocked
	}
}

func (g *gitStore) ownerDir(owner uint32) string { return filepath.Join(g.dir, fmt.Sprint(owner)) }

// reserve returns the place for a new sandbox, which is live until retire.
func (g *gitStore) reserve(owner uint32, id string, private bool) string {
	dir := filepath.Join(g.dir, gitViews, id)
	if private {
		dir = filepath.Join(g.ownerDir(owner), id)
	}
	g.mu.Lock()
	defer g.mu.Unlock()
	g.live[dir] = true
	return dir
}

// retire notes that a place's sandbox has ended. What is still there is kept.
func (g *gitStore) retire(dir string) {
	g.keep(dir)
	g.mu.Lock()
	defer g.mu.Unlock()
	delete(g.live, dir)
}

func (g *gitStore) isLive(dir string) bool {
	g.mu.Lock()
	defer g.mu.Unlock()
	return g.live[dir]
}

// lock makes exports and the removal of one place take turns.
func (g *gitStore) lock(ctx context.Context, dir string) (unlock func(), err error) {
	mine := make(chan struct{})
	for {
		g.mu.Lock()
		other := g.busy[dir]
		if other == nil {
			g.busy[dir] = mine
		}
		g.mu.Unlock()
		if other == nil {
			break
		}
		select {
		case <-other:
		case <-ctx.Done():
			return nil, context.Cause(ctx)
		}
	}
	return func() {
		g.mu.Lock()
		defer g.mu.Unlock()
		delete(g.busy, dir)
		close(mine)
	}, nil
}

// kept returns the ids of an owner's ended sandboxes that still have a record.
func (g *gitStore) kept(owner uint32) (ids []string) {
	entries, _ := os.ReadDir(g.ownerDir(owner)) // It exists from the owner's first launch.
	for _, entry := range entries {
		if dir := filepath.Join(g.ownerDir(owner), entry.Name()); !g.isLive(dir) && hasGitRecord(dir) {
			ids = append(ids, entry.Name())
		}
	}
	return ids
}

// hasGitRecord errs towards yes, since no leads to removal.
func hasGitRecord(dir string) bool {
	_, err := os.Lstat(filepath.Join(dir, state.WorkRecord))
	return !errors.Is(err, fs.ErrNotExist)
}

// mayHoldCommits reports whether a place must be kept, with or without its record.
func mayHoldCommits(dir string) bool {
	if hasGitRecord(dir) {
		return true
	}
	if isGitView(dir) || state.Abandoned(dir) {
		return false
	}
	repositories, err := os.ReadDir(dir + "/dirs")
	return disk.HasImage(dir) || len(repositories) > 0 || err != nil && !errors.Is(err, fs.ErrNotExist)
}

func isGitView(dir string) bool { return filepath.Base(filepath.Dir(dir)) == gitViews }

func (r gitRecord) write(dir string) error {
	r.Version = gitRecordVersion
	return state.CommitWork(dir, r)
}

func readGitRecord(dir string) (record gitRecord, err error) {
	text, err := os.ReadFile(filepath.Join(dir, state.WorkRecord))
	if err == nil {
		err = json.Unmarshal(text, &record)
	}
	if err == nil && (record.Version < 1 || record.Version > gitRecordVersion) {
		err = fmt.Errorf("its record is of version %d, and this supervisor reads up to version %d", record.Version, gitRecordVersion)
	}
	return record, err
}

// createGitStore makes the sandbox's place, and opens it.
func (b *builder) createGitStore() (gitview.Store, error) {
	dir, user := b.git.dir, identityOf(b.root.Account)
	begin := func(dir string) error { return b.beginWork(dir, 0) }
	if isGitView(dir) {
		begin = state.BeginWork
	}
	if err := begin(dir); err != nil {
		return gitview.Store{}, err
	}
	if err := disk.With(dir, func(files string) (err error) {
		for _, name := range []string{files + "/dirs", files + "/bases"} {
			// A root caller's export may run as another user than its workload did.
			err = errors.Join(err, os.Mkdir(name, 0o755), os.Chmod(name, 0o755), os.Chown(name, user.UID, user.GID))
		}
		return err
	}); err != nil {
		return gitview.Store{}, err
	}
	return loadGitStore(dir)
}

func loadGitStore(dir string) (store gitview.Store, err error) {
	store.Tree = func(name string, writable bool) (*os.File, error) {
		return disk.Tree(dir, "dirs/"+name, func(source *os.File) (*os.File, error) { return rootfs.Tree(source, writable) })
	}
	err = disk.With(dir, func(files string) (err error) {
		if store.Dirs, err = os.Open(files + "/dirs"); err != nil {
			return err
		}
		if store.Bases, err = os.Open(files + "/bases"); err != nil {
			_ = store.Dirs.Close()
		}
		return err
	})
	return store, err
}

func closeGitStore(store gitview.Store) { ipc.CloseAll([]*os.File{store.Dirs, store.Bases}) }

// removeGitDir removes a place that nothing writes to any more.
func (m *Manager) removeGitDir(dir string) error {
	if !hasGitRecord(dir) && mayHoldCommits(dir) {
		m.log.Error("a git directory has lost its record, and may hold commits; leaving it alone", "dir", dir)
		return nil
	}
	return m.removeWork(dir)
}
