package changes

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"sync"
	"time"

	"github.com/cordon/cordon/internal/backend/detached"
	"github.com/cordon/cordon/internal/cgroup"
	"github.com/cordon/cordon/internal/model/account"
	"github.com/cordon/cordon/internal/model/advice"
	"github.com/cordon/cordon/internal/model/changesmsg"
	"github.com/cordon/cordon/internal/model/errdefs"
	"github.com/cordon/cordon/internal/model/held"
	"github.com/cordon/cordon/internal/model/spec"
	"github.com/cordon/cordon/internal/sandbox/disk"
	"github.com/cordon/cordon/internal/sandbox/state"
)

const (
	// MaxKeptSets is how many overlays' sets of ended sandboxes an owner may have before
	// launches that would add another are refused. The quota of sandboxes bounds live ones.
	MaxKeptSets = 64
	// maxHeldSets is how many sets of held files an owner may have before no more are held.
	maxHeldSets = 1024
	// MaxHeldBytes is the most room that a set of held files should be given.
	MaxHeldBytes = 256 << 20
)

// Sandbox is a sandbox for which a set is made.
type Sandbox struct {
	Writer
	ID, Name string
	// Run counts the starts of a kept sandbox after its first.
	Run   int
	Owner uint32
	User  account.User
	// Hold is as in Record.
	Hold []string
	// MakeDir begins a work directory, and bounds what can be written to it.
	MakeDir func(dir string) error
}

// create makes an empty set, and leaves nothing if it fails.
func (st *Store) create(box Sandbox, record Record) (*set, error) {
	record.Version, record.Name, record.Hold = formatVersion, box.Name, box.Hold
	record.OwnerUID, record.UID, record.GID = box.Owner, box.User.UID, box.User.GID
	dir := filepath.Join(st.dir, record.ID)
	err := box.MakeDir(dir)
	if err == nil {
		record.Created = cmp.Or(record.Created, time.Now()).UTC()
		err = writeSet(dir, record)
	}
	if err != nil {
		st.removeFiles(dir)
		return nil, err
	}
	return st.add(record, &box.Writer), nil
}

// Overlay describes a copy-on-write workspace.
type Overlay struct {
	// Path names the host's directory, and Source is that directory, opened with the owner's rights.
	Path   string
	Source *os.File
	// Lower is a detached mount of Source as the workload is to see it. It is of no use afterwards.
	Lower *os.File
	// MapUpper, unless nil, id-maps the mount of the upper layer.
	MapUpper func(tree *os.File) error
	// SurveyCgroup opens the cgroup for the helper that surveys the workspace. That helper
	// goes on in the background until it is done, Life ends or EndOverlay is called.
	SurveyCgroup func() (cgroup.Placement, error)
	Life         context.Context
	Masking      Masking
}

// NewOverlay returns a detached overlay of a workspace, whose upper layer is a new set, or the one
// that the sandbox's last run has left. The sandbox must call EndOverlay, even if NewOverlay fails.
func (st *Store) NewOverlay(ctx context.Context, box Sandbox, o Overlay) (*os.File, error) {
	for _, s := range st.setsOf(box.ID, false) {
		if overlay, err := st.reopen(ctx, s, box, o); overlay != nil || err != nil {
			return overlay, err
		}
	}
	if kept := len(st.where(func(s *set) bool { return s.OwnerUID == box.Owner && !s.Held && !s.isLive() })); kept >= MaxKeptSets {
		return nil, errdefs.New(errdefs.QuotaExceeded, "", "%d change sets are kept for you, and the limit is %d; apply or discard some of those that %w lists",
			kept, MaxKeptSets, advice.Call("ListChangeSets", ""))
	}
	directory, err := Identify(o.Source)
	if err != nil {
		return nil, err
	}
	masks, err := st.findMasks(ctx, box.User, o)
	if err != nil {
		return nil, err
	}
	record := Record{ID: box.ID, Workspace: o.Path, Directory: directory}
	for _, m := range masks {
		record.Masked = append(record.Masked, m.Path)
	}
	s, err := st.create(box, record)
	if err != nil {
		return nil, err
	}
	begun, begin := context.WithCancel(ctx)
	defer begin()
	if err := st.startSurvey(s, box.User, o, begin); err != nil {
		return nil, err
	}
	overlay, err := s.mount(o.Lower, box.User, o.MapUpper, masks)
	if classified, ok := errors.AsType[*errdefs.Error](err); ok {
		classified.Field = spec.WorkspaceField + ".copy_on_write"
	}
	if err == nil {
		<-begun.Done()
	}
	return overlay, err
}

// reopen mounts the overlay of a set that a kept sandbox has left. It returns nil if the set has just been removed.
func (st *Store) reopen(ctx context.Context, s *set, box Sandbox, o Overlay) (*os.File, error) {
	if err := s.lock(ctx); err != nil {
		return nil, err
	}
	defer s.unlock()
	directory, err := Identify(o.Source)
	if s.removed || err != nil {
		return nil, err
	}
	if directory != s.Directory || box.User.UID != s.UID {
		return nil, errdefs.New(errdefs.InvalidArgument, spec.WorkspaceField+".source", "%s is not the directory that the sandbox's changes were made to, or has another owner; review them with %w, then %w or %w",
			o.Path, advice.Call("DiffChanges", s.ID), advice.Call("ApplyChanges", s.ID), advice.Call("DiscardChanges", s.ID))
	}
	masks, err := st.findMasks(ctx, box.User, o)
	if err != nil {
		return nil, err
	}
	record := s.Record
	for _, m := range masks {
		if !slices.ContainsFunc(s.Masked, func(path []byte) bool { return slices.Equal(path, m.Path) }) {
			record.Masked = append(slices.Clip(record.Masked), m.Path)
		}
	}
	if len(record.Masked) > len(s.Masked) {
		if err := state.CommitAgain(s.dir, record); err != nil {
			return nil, err
		}
		// A set's record is read without its lock.
		s.removed, s = true, st.add(record, nil)
	}
	if err := st.host.ReopenDir(s.dir, s.OwnerUID); err != nil {
		return nil, err
	}
	s.writer.Store(&box.Writer)
	return s.mount(o.Lower, box.User, o.MapUpper, masks)
}

// startSurvey records the workspace's names in the background, so that a launch does
// not take longer for a large one. It calls begun once the first of them are recorded.
func (st *Store) startSurvey(s *set, user account.User, o Overlay, begun func()) error {
	tree, err := st.treeFor(user, o.Source)
	if err != nil {
		return err
	}
	placement, err := o.SurveyCgroup()
	if err != nil {
		return errors.Join(err, tree.Close())
	}
	// Nobody else can hold the lock: they wait for the launch first.
	s.busy <- struct{}{}
	ctx, cancel := context.WithCancel(o.Life)
	var running sync.WaitGroup
	running.Go(func() {
		defer begun()
		defer s.unlock()
		defer tree.Close()
		defer placement.Close()
		survey := job{op: changesmsg.Survey, yield: func(*changesmsg.Change) error { begun(); return nil }}
		if _, err := st.call(ctx, s, survey, access{user: user, tree: tree, cgroup: placement}); err != nil && ctx.Err() == nil {
			// A name that the survey has missed can only cause a needless conflict.
			st.host.Log.Warn("cannot survey a workspace", "sandbox", s.ID, "error", err)
		}
	})
	s.stopSurvey = func() {
		cancel()
		running.Wait()
	}
	return nil
}

// Guarded describes one of the host's directories that a sandbox's guard looks after.
type Guarded struct {
	// Number tells apart those of one sandbox. The workspace's set has no number in its id.
	Number      int
	IsWorkspace bool
	Path        string
	Directory   changesmsg.Directory
	// Since precedes the first moment at which the sandbox could see a file.
	Since time.Time
}

// heldID returns the id of the set for the files that are held back from g. Each run has sets of its own.
func (box Sandbox) heldID(g Guarded) string {
	const perRun = 1000 // more than a sandbox has directories
	switch {
	case !g.IsWorkspace:
		return fmt.Sprint(box.ID, "-", box.Run*perRun+g.Number)
	case box.Run > 0:
		return fmt.Sprint(box.ID, "-", box.Run*perRun+perRun-1)
	}
	return box.ID
}

// HeldTree returns a detached mount of the directory in which a guard stores the files that it
// holds back from g. The first call for g makes the set. The sandbox must call EndHeld.
func (st *Store) HeldTree(box Sandbox, g Guarded) (*os.File, error) {
	id := box.heldID(g)
	sets := st.where(func(s *set) bool { return s.OwnerUID == box.Owner && s.Held })
	if !slices.ContainsFunc(sets, func(s *set) bool { return s.ID == id }) {
		if len(sets) >= maxHeldSets {
			return nil, fmt.Errorf("%d sets of held files are kept for you; apply or discard some of those that %w lists", len(sets), advice.Call("ListChangeSets", ""))
		}
		if _, err := st.create(box, Record{ID: id, Workspace: g.Path, Directory: g.Directory, Held: true, Created: g.Since}); err != nil {
			return nil, err
		}
	}
	return disk.Tree(filepath.Join(st.dir, id), held.Dir, func(dir *os.File) (*os.File, error) { return detached.Tree(dir, true) })
}

// Adopt marks the sets of a sandbox that an earlier supervisor launched as live again.
// The sandbox must call EndOverlay and EndHeld.
func (st *Store) Adopt(id string, writer Writer) {
	for _, s := range st.where(func(s *set) bool { return sandboxOf(s.ID) == id }) {
		s.writer.Store(&writer)
	}
}
