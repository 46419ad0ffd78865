package git

import (
	"context"
	"encoding/json"
	"errors"
	"io/fs"
	"os"
	"path/filepath"
	"sync"
	"sync/atomic"
	"time"

	"github.com/cordon/cordon/internal/model/advice"
	"github.com/cordon/cordon/internal/model/gitmsg"
	"github.com/cordon/cordon/internal/model/spec"
	"github.com/cordon/cordon/internal/process/caller"
)

// Dirs are one sandbox's git directories. A nil *Dirs stands for a sandbox that
// has none, and its methods do nothing. The calls on one Dirs must take turns,
// except those that bring it in step for a command.
type Dirs struct {
	store *Store
	dir   string
	owner caller.Identity
	// inPlace says that the workload writes to the host's files directly.
	inPlace bool
	// recorded says that dir has a record, so that its commits are owed to the host.
	recorded bool
	// waits says that the commits are to arrive with the sandbox's change set.
	waits bool
	// resumed says that an earlier run of the sandbox has used the directories.
	resumed bool
	// rounds takes requests for Follow. It is nil unless the directories are kept in step while the sandbox runs.
	rounds chan roundRequest
	// stopFollowing is set once the helper that serves rounds has been started.
	stopFollowing func()
	// group has a helper that waits for its next task, or is nil. Whoever takes it must close it, or put it back.
	group atomic.Pointer[group]
	// dismiss is set if a timer closes group. It returns when that has been done or prevented.
	dismiss func()
}

// standbyTime is how long the helper that has pinned a sandbox's commits waits to hand them back too.
// After a longer run nobody notices a helper's start, and an idle sandbox should not pay for its memory.
const standbyTime = time.Second

func (d *Dirs) takeGroup() *group { return d.group.Swap(nil) }

// keepBriefly makes g the sandbox's group for standbyTime.
func (d *Dirs) keepBriefly(g *group) {
	d.group.Store(g)
	closed := make(chan struct{})
	timer := time.AfterFunc(standbyTime, func() {
		defer close(closed)
		d.takeGroup().close()
	})
	d.dismiss = sync.OnceFunc(func() {
		if !timer.Stop() {
			<-closed
		}
	})
}

// newDirs marks a sandbox's directory as live, whether or not it exists.
func (s *Store) newDirs(id string, owner caller.Identity, w spec.Workspace) *Dirs {
	d := &Dirs{store: s, dir: filepath.Join(s.root, viewsDir, id), owner: owner, inPlace: !w.ReadOnly && !w.CopyOnWrite}
	if w.Git.Commits() {
		d.dir = s.dirOf(owner.UID, id)
	}
	s.live.Store(d.dir, nil)
	return d
}

// Adopt returns the Dirs that an earlier supervisor prepared for a sandbox, or nil.
func (s *Store) Adopt(id string, owner caller.Identity, w spec.Workspace) *Dirs {
	d := s.newDirs(id, owner, w)
	if _, err := os.Lstat(d.dir); errors.Is(err, fs.ErrNotExist) {
		d.release()
		return nil
	}
	d.recorded = hasRecord(d.dir)
	if record, err := readRecord(d.dir); err == nil {
		d.setRecord(record)
	}
	return d
}

func (d *Dirs) setRecord(r record) {
	if d.recorded, d.waits = true, r.waits(); r.Sync && r.InPlace {
		d.rounds = make(chan roundRequest)
	}
}

// release makes what is left in the directory durable, and marks its sandbox as ended.
func (d *Dirs) release() {
	d.store.host.KeepWork(d.dir)
	d.store.live.Delete(d.dir)
}

// HandsBack reports whether the sandbox's commits are still to be handed back.
func (d *Dirs) HandsBack() bool { return d != nil && d.recorded }

// InStep reports whether the sandbox's commits reach the host's branches while it runs.
func (d *Dirs) InStep() bool { return d != nil && d.rounds != nil }

// Pin keeps the host's git from pruning the objects that the sandbox's commits will
// be built on. It must come before the first command, and Finish undoes it.
func (d *Dirs) Pin(ctx context.Context) (notices []advice.Message, err error) {
	if !d.HandsBack() {
		return nil, nil
	}
	text, err := json.Marshal(ownerRecord{ownerVersion, d.owner.UID, d.owner.GID, d.owner.Groups, d.owner.Admin})
	if err == nil {
		// Not synced: if the file is lost, the owner's export or discard still tidies.
		err = os.WriteFile(filepath.Join(d.dir, ownerFile), text, 0o600)
	}
	// Where commits reach the host at once, its own refs and reflogs keep what they are built on.
	if err != nil || d.InStep() {
		// The first command waits for the first round, so that runs beside the rest of the launch.
		d.startFollowing()
		return nil, err
	}
	action := gitmsg.Pin
	if d.resumed {
		action = gitmsg.Repin
	}
	g := d.takeGroup()
	report, err := d.store.applyIn(ctx, g, d.owner, d.dir, action, false)
	if notices = report.Notices; err != nil {
		notices = append(notices, advice.Sprintf("do not prune the repository while the sandbox runs, since its commits could not be pinned (%w)", err))
		g.close()
	} else {
		d.keepBriefly(g)
	}
	return notices, nil
}

// Finish hands the commits back, unless the launch failed, and removes the directories.
// No process of the sandbox may be left. Commits that cannot be handed back stay in the
// store, with a notice and no error, and so do those that wait for a change set. After an error, Finish may be called again.
// Unless the sandbox is being torn down, a kept one's private directories stay too, for its next run.
func (d *Dirs) Finish(ctx context.Context, launchFailed, tornDown bool) (notices []advice.Message, err error) {
	if d == nil {
		return nil, nil
	}
	s := d.store
	defer d.release()
	if d.stopFollowing != nil {
		d.stopFollowing()
	}
	if d.dismiss != nil {
		d.dismiss()
	}
	// Its helpers have mounts of the disk, so they end before that is removed or shrunk.
	g := d.takeGroup()
	closeGroup := sync.OnceFunc(g.close)
	defer closeGroup()
	if !d.recorded {
		if filepath.Base(filepath.Dir(d.dir)) == viewsDir {
			removeSmallView(d.dir)
		}
		return nil, s.remove(d.dir)
	}
	ctx, cancel := context.WithTimeoutCause(ctx, teardownTimeout, errors.New("it takes longer than a teardown waits"))
	defer cancel()
	var report Report
	stays := !launchFailed && !tornDown && s.resumes(d.dir)
	unlock, err := s.lock(ctx, d.dir)
	if err == nil {
		defer unlock()
		action := gitmsg.Export
		if d.waits && !launchFailed {
			// With nothing to wait for, this carries only the objects that no ref reaches.
			action = gitmsg.Accept
			// What goes wrong here is reported by the apply, if it persists.
			if report, err = s.apply(ctx, d.owner, d.dir, gitmsg.Preview, true); report.waiting || err != nil {
				return report.Notices, nil
			}
		}
		if launchFailed {
			report = s.unpin(ctx, d.owner, d.dir)
		} else {
			report, err = s.applyIn(ctx, g, d.owner, d.dir, action, !stays)
		}
	}
	if err != nil {
		s.host.Log.Warn("kept a sandbox's commits", "sandbox", filepath.Base(d.dir), "owner", d.owner.UID, "dir", d.dir, "error", err)
		return append(report.Notices, advice.Sprintf("%w", keptError(d.dir, err))), nil
	}
	if stays {
		return report.Notices, nil
	}
	d.recorded = false
	closeGroup()
	return report.Notices, s.remove(d.dir)
}
