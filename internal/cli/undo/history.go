// Package undo keeps a project's undo points: what the project was like before and after each of
// an agent's runs. It runs with the user's rights.
//
// The points are in the user's state directory, in a directory for each project. Package snapshot
// reads and writes the project's files.
package undo

import (
	"cmp"
	"context"
	"crypto/rand"
	"encoding/hex"
	"encoding/json"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"time"

	"golang.org/x/sys/unix"

	"github.com/cordon/cordon/internal/cli/project"
	"github.com/cordon/cordon/internal/cli/undo/snapshot"
	"github.com/cordon/cordon/internal/cli/userdir"
	"github.com/cordon/cordon/internal/cli/userenv"
)

// formatDir is the directory for this version of the stored format. A later version has another.
const formatDir = "v1"

// The names in a project's directory, beside those of its snapshot.Store.
const (
	pointsDir = "points"
	// recordSuffix follows a point's id in the name of its record.
	recordSuffix = ".json"
	// pulseSuffix does so for the file that a run's supctl keeps locked, and touches as long as it lives.
	pulseSuffix = ".pulse"
	// journalSuffix does so for the journal of a run's sandbox, which is kept until the run's result is recorded.
	journalSuffix = ".journal"
)

// teardownTime bounds the time from a supctl's last pulse to the end of its sandbox.
const teardownTime = 30 * time.Second

// Label is the label that holds a sandbox's undo point.
const Label = "cordon.undo"

// Point is the record of one run, or of one undo.
type Point struct {
	ID string `json:"id"`
	// Root is the project's real path. It is in base64 when stored, since it need not be UTF-8.
	Root []byte `json:"root"`
	// Agent names the profile that ran, and Undoes the point that an undo took back. One is set.
	Agent  string    `json:"agent,omitempty"`
	Undoes string    `json:"undoes,omitempty"`
	Start  time.Time `json:"start"`
	// End and After are set once the run is over and its result has been recorded.
	End time.Time `json:"end,omitzero"`
	// Before and After name snapshots.
	Before string `json:"before"`
	After  string `json:"after,omitempty"`
	// Late is set if supctl did not see the run end, so that After was taken some time later.
	Late bool `json:"late,omitempty"`
	// Summary says what the run changed that can be undone, and Lost what it destroyed that was not saved.
	Summary string `json:"summary,omitempty"`
	Lost    string `json:"lost,omitempty"`
	// Made names the ignored directories that the run made.
	Made string `json:"made,omitempty"`
	// Conflicts names the parts of Summary that were conflicts already at the run's end.
	Conflicts string `json:"conflicts,omitempty"`
	// Authors is nil for an undo, and for a run whose sandbox kept no journal.
	Authors *snapshot.Authors `json:"authors,omitempty"`

	// Running is set if the run is still going.
	Running bool `json:"-"`
}

// Watcher asks the supervisor about the sandbox of a point whose supctl has gone. It returns the
// zero time if it does not know when that ended.
type Watcher func(ctx context.Context, point string) (running bool, ended time.Time)

// History is the undo points of one project.
type History struct {
	// Root is the project's real path, and Home the directory that has the points of all projects.
	Root, Home string
	// Watch may be nil.
	Watch Watcher

	store  *snapshot.Store
	bounds bounds
}

// Open returns the history of the project at the real path root. It makes no file.
func Open(ctx context.Context, env *userenv.Env, root string) (*History, error) {
	home, err := userdir.State(env, "undo")
	if err != nil {
		return nil, fmt.Errorf("there is no place for undo points: %w", err)
	}
	store := &snapshot.Store{Dir: filepath.Join(home, formatDir, project.Project{Root: root}.Key()), Limits: snapshot.DefaultLimits()}
	// Without git, each file is copied.
	store.Git, _ = env.Find(ctx, "git")
	for name, value := range env.ForTools().All() {
		store.Env = append(store.Env, name+"="+value)
	}
	return &History{Root: root, Home: home, store: store, bounds: defaultBounds()}, nil
}

// RootOf returns the project that has the point with this id.
func RootOf(env *userenv.Env, id string) (string, error) {
	home, err := userdir.State(env, "undo")
	if err != nil {
		return "", err
	}
	projects, _ := os.ReadDir(filepath.Join(home, formatDir))
	for _, dir := range projects {
		if point, err := readPoint(filepath.Join(home, formatDir, dir.Name(), pointsDir, filepath.Base(id)+recordSuffix)); err == nil {
			return string(point.Root), nil
		}
	}
	return "", fmt.Errorf("there is no undo point %q; `supctl undo --list` lists a project's", id)
}

// Exists reports whether an agent has ever run in the project, as far as is still known.
func (h *History) Exists() bool {
	_, err := os.Stat(h.store.Dir)
	return err == nil
}

// lock waits until no other supctl is using the project's directory, which it makes if need be.
func (h *History) lock(ctx context.Context) (unlock func(), err error) {
	for {
		if err := os.MkdirAll(filepath.Join(h.store.Dir, pointsDir), 0o700); err != nil {
			return nil, err
		}
		dir, err := tryLock(h.store.Dir)
		if err == nil {
			return func() { _ = dir.Close() }, nil
		}
		if !errors.Is(err, unix.EWOULDBLOCK) && !errors.Is(err, fs.ErrNotExist) {
			return nil, err
		}
		select {
		case <-ctx.Done():
			return nil, context.Cause(ctx)
		case <-time.After(10 * time.Millisecond):
		}
	}
}

// tryLock locks a file until it is closed. It fails if the file has been removed meanwhile.
func tryLock(name string) (*os.File, error) {
	file, err := os.Open(name)
	if err != nil {
		return nil, err
	}
	var st unix.Stat_t
	if err = errors.Join(unix.Flock(int(file.Fd()), unix.LOCK_EX|unix.LOCK_NB), unix.Fstat(int(file.Fd()), &st)); err == nil && st.Nlink == 0 {
		err = fs.ErrNotExist
	}
	if err != nil {
		return nil, errors.Join(err, file.Close())
	}
	return file, nil
}

// NewID returns an id for a point.
func NewID() string {
	var id [4]byte
	_, _ = rand.Read(id[:]) // It never fails.
	return hex.EncodeToString(id[:])
}

func (h *History) file(id, suffix string) string {
	return filepath.Join(h.store.Dir, pointsDir, id+suffix)
}

func readPoint(name string) (*Point, error) {
	text, err := os.ReadFile(name)
	if err != nil {
		return nil, err
	}
	point := &Point{}
	return point, json.Unmarshal(text, point)
}

// write stores a point's record. Like the snapshots, it is not synced, since a launch would wait for the disk.
func (h *History) write(point *Point) error {
	text, err := json.Marshal(point)
	if err != nil {
		return err
	}
	draft := h.file("draft", "")
	if err := os.WriteFile(draft, append(text, '\n'), 0o600); err != nil {
		return err
	}
	return os.Rename(draft, h.file(point.ID, recordSuffix))
}

// records returns the project's points, the last to end first. A record that a power failure has emptied is passed over.
func (h *History) records() (points []*Point, err error) {
	files, err := os.ReadDir(filepath.Join(h.store.Dir, pointsDir))
	for _, file := range files {
		if id, ok := strings.CutSuffix(file.Name(), recordSuffix); ok {
			point, err := readPoint(h.file(id, recordSuffix))
			if _, unreadable := errors.AsType[*fs.PathError](err); unreadable {
				return nil, err
			} else if err == nil {
				points = append(points, point)
			}
		}
	}
	slices.SortFunc(points, func(a, b *Point) int { return cmp.Or(b.End, b.Start).Compare(cmp.Or(a.End, a.Start)) })
	return points, err
}

// Points returns the project's points, newest first.
func (h *History) Points(ctx context.Context) ([]*Point, error) {
	if !h.Exists() {
		return nil, nil
	}
	unlock, err := h.lock(ctx)
	if err != nil {
		return nil, err
	}
	defer unlock()
	return h.settled(ctx)
}

// settled is Points for a caller that holds the lock. It first records the result of each run
// that ended without its supctl.
func (h *History) settled(ctx context.Context) ([]*Point, error) {
	points, err := h.records()
	if err != nil {
		return nil, err
	}
	var kept []*Point
	for _, point := range points {
		if point.After == "" {
			point.Running, point.End = h.fate(ctx, point)
		}
		if point.After == "" && !point.Running {
			point.Late = true
			changed, err := h.finish(ctx, point)
			// The project, or its git directory, has been removed.
			if errors.Is(err, fs.ErrNotExist) {
				err = h.drop(point)
			}
			if err != nil {
				return nil, err
			} else if !changed {
				continue
			}
		}
		kept = append(kept, point)
	}
	return kept, nil
}

// fate reports whether a run with no recorded result is still going, and if not, the last moment
// at which it is known to have been.
func (h *History) fate(ctx context.Context, point *Point) (running bool, end time.Time) {
	pulse, err := tryLock(h.file(point.ID, pulseSuffix))
	if errors.Is(err, unix.EWOULDBLOCK) {
		return true, time.Time{}
	}
	end = point.Start
	if err == nil {
		if info, err := pulse.Stat(); err == nil {
			end = info.ModTime()
		}
		_ = pulse.Close()
	}
	if h.Watch != nil {
		// If the supervisor died too, the end that its successor records may be days late.
		if running, ended := h.Watch(ctx, point.ID); running || !ended.IsZero() && ended.Before(end.Add(teardownTime)) {
			return running, ended
		}
	}
	return false, end
}

// finish records the project's state as a point's result. It drops a point whose run changed
// nothing, or whose first snapshot is lost, and reports whether it is kept.
func (h *History) finish(ctx context.Context, point *Point, earlier ...*snapshot.Snapshot) (kept bool, err error) {
	if len(earlier) == 0 {
		before, err := h.store.Load(point.Before)
		if err != nil {
			return false, h.drop(point)
		}
		earlier = append(earlier, before)
	}
	after, err := h.store.Take(ctx, h.Root, earlier...)
	if err != nil {
		return false, err
	}
	point.After = after.ID()
	if point.After != point.Before {
		if journal, err := os.Open(h.file(point.ID, journalSuffix)); err == nil {
			point.Authors, _ = h.store.Attribute(ctx, earlier[0], after, journal) // Without them, undo says that it cannot tell.
			_ = journal.Close()
		}
		plan, err := h.store.Plan(ctx, snapshot.Request{Before: earlier[0], After: after, Now: after, Authors: point.Authors})
		if err != nil {
			return false, err
		}
		changes := Changes(plan)
		point.Summary, point.Lost, point.Made = summarize(changes), List(plan.Lost), List(plan.Made)
		point.Conflicts = summarize(slices.DeleteFunc(changes, func(c Change) bool { return c.Conflict == "" }))
	}
	if point.Summary == "" && point.Lost == "" && point.Made == "" {
		return false, h.drop(point)
	}
	return true, errors.Join(h.write(point), h.remove(point, pulseSuffix, journalSuffix))
}

func (h *History) drop(point *Point) error {
	return h.remove(point, recordSuffix, pulseSuffix, journalSuffix)
}

// remove removes those of a point's files that exist.
func (h *History) remove(point *Point, suffixes ...string) (all error) {
	for _, suffix := range suffixes {
		if err := os.Remove(h.file(point.ID, suffix)); !errors.Is(err, fs.ErrNotExist) {
			all = errors.Join(all, err)
		}
	}
	return all
}
