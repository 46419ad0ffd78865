package sandbox

import (
	"context"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"time"

	"github.com/cordon/cordon/internal/backend/native/procfs"
	"github.com/cordon/cordon/internal/model/config"
	"github.com/cordon/cordon/internal/model/errdefs"
	"github.com/cordon/cordon/internal/model/events"
	"github.com/cordon/cordon/internal/model/spec"
	"github.com/cordon/cordon/internal/process/fault"
	"github.com/cordon/cordon/internal/process/keeper"
)

// adoptTimeout bounds the adoption of one sandbox. Past it, the sandbox is reaped.
const adoptTimeout = 30 * time.Second

// restore returns the sandbox that a bucket describes, with none of its parts.
func (m *Manager) restore(id string) (*Sandbox, error) {
	bucket := m.keeper.Bucket(id)
	var head struct{ Version int }
	if _, err := bucket.Get(launchEntry, &head); err != nil {
		return nil, err
	}
	if head.Version != bucketVersion {
		return nil, fmt.Errorf("its state is of version %d, and this supervisor reads version %d", head.Version, bucketVersion)
	}
	var launch keptLaunch
	if _, err := bucket.Get(launchEntry, &launch); err != nil {
		return nil, err
	}
	var kept keptParts
	if _, err := bucket.Get(partsEntry, &kept); err == nil {
		if len(kept.Root.Account.Groups) == 0 {
			return nil, errors.New("its state names no user")
		}
	} else if !errors.Is(err, keeper.ErrNotFound) {
		return nil, err
	}

	// Releases that had no guard kept no such time either.
	if len(kept.Root.Mounts) > 0 && kept.PlanTime == 0 && launch.Spec.IsGuarded() && !launch.Spec.Workspace.CopyOnWrite {
		launch.Spec.Unguarded = true
	}
	launch.Spec.Network.Request, launch.Spec.Network.Mode = launch.Request, &launch.Request.Mode
	opts := LaunchOptions{RequestID: launch.RequestID}
	copy(opts.Fingerprint[:], launch.Fingerprint)
	s := newSandbox(m, id, launch.Owner, launch.Spec, kept.Notices, opts)
	s.created, s.forgotten = launch.Created, s.kept(forgottenEntry, nil)
	s.kept(noticesEntry, &s.notices)
	s.kept(countersEntry, &s.final)
	if groups := kept.Root.Account.Groups; len(groups) > 0 {
		s.runAs = &spec.User{UID: uint32(kept.Root.Account.UID), GID: new(uint32(groups[0].GID))} //nolint:gosec // They were made from these.
	}

	var why keptEnding
	isEnding := s.kept(endingEntry, &why)
	if !s.wasBuilt() && why.Reason != events.NotAdopted {
		if !isEnding {
			why = keptEnding{events.LaunchFailed, "the supervisor stopped during the launch"}
		}
		if !s.kept(endedEntry, nil) {
			// Its client has had no answer, and a retry is to launch afresh.
			s.options = LaunchOptions{}
			s.keepLaunch()
		}
		isEnding, s.launchErr = true, errdefs.New(errdefs.LaunchFailed, "", "%s", why.Message)
	}
	if isEnding {
		s.end(why.Reason, why.Message)
	}
	s.adoptLifelines()
	return s, nil
}

// wasBuilt reports whether an earlier supervisor completed the launch.
func (s *Sandbox) wasBuilt() bool { return s.kept(partsEntry, nil) }

// reclaim takes over what a restored sandbox holds in the Manager's tables and
// on disk, and returns the undo of it all. Unlike the rest of an adoption this
// cannot fail, so a sandbox that has to be reaped is taken down like any other.
func (s *Sandbox) reclaim(cfg *config.Config) *builder {
	m, b := s.manager, &builder{Sandbox: s, cfg: cfg, undo: s.newUndoStack()}
	var kept keptParts
	s.kept(partsEntry, &kept)
	s.root, s.standIns, s.inheritedFilters, s.reclaimed = kept.Root, kept.StandIns, kept.InheritedFilters, true
	s.planTime = kept.PlanTime
	s.awaitClient()
	for _, mount := range kept.Mounts {
		s.mounts = append(s.mounts, procfs.Mount{Target: string(mount.Target), Filesystem: mount.Filesystem, Writable: mount.Writable})
	}
	m.descriptors.Add(s.owner.UID, s.descriptorCost())
	b.undo.push("count the descriptors out", func(context.Context) error { m.descriptors.Add(s.owner.UID, -s.descriptorCost()); return nil })
	if kept.Cookie != 0 {
		b.refuseAsPeer(kept.Cookie)
	}
	if kept.FirstID != 0 {
		m.images.blocks.taken.Store(kept.FirstID, nil)
		b.holdIDs(kept.FirstID)
		s.image.root.witnessed = kept.Witnessed
	}
	if kept.Image != "" {
		if lease := m.images.Hold(s.owner.UID, kept.Image); lease != nil {
			b.holdImage(lease)
		}
	}
	s.cgroup = m.cgroups.AdoptSandbox(m.cgroupOwner(s.owner.UID), s.id, s.root.Account.UID)
	b.undo.push("empty the cgroups", s.cgroup.Kill)

	if s.spec.Workspace.CopyOnWrite {
		if sets := m.changes.match(s.owner, s.id); len(sets) == 1 && sets[0].ID == s.id {
			s.cow.set = sets[0]
			s.cow.set.live.Store(s)
			b.undo.push("settle the changes", b.settleChanges)
		}
	}
	dir := m.git.reserve(s.owner.UID, s.id, s.spec.Workspace.Git == spec.GitPrivate)
	if _, err := os.Lstat(dir); errors.Is(err, os.ErrNotExist) {
		m.git.retire(dir)
	} else {
		s.git = gitParts{dir: dir, recorded: hasGitRecord(dir)}
		b.undo.push("put away the git directories", s.finishGit)
	}
	b.reclaimGuard()
	return b
}

// adoptionSteps bring a reclaimed sandbox back to life. Each registers its own undo.
func (b *builder) adoptionSteps() []step {
	return []step{
		{"end the helpers", func() error { return b.cgroup.KillHelpers(b.ctx) }},
		{"adopt the broker's socket", b.adoptSocket},
		{"adopt the routes", b.adoptRoutes},
		// Even a sandbox that has died since has counters to be read.
		{"adopt the network", b.adoptNetwork},
		{"adopt init", b.adoptInit},
		{"adopt the guard", b.adoptGuard},
		{"restore the pause", b.restorePause},
		{"adopt the commands", b.adoptRunningCommands},
	}
}

// adopt ends the sandbox if it cannot be made to run as it did.
func (b *builder) adopt(turns turns) {
	if !b.wasBuilt() {
		return
	}
	defer turns.take()()
	ctx, cancel := context.WithTimeout(context.Background(), adoptTimeout)
	defer cancel()
	b.ctx = ctx
	// It ends any wait for a child that does not answer.
	groups := b.cgroup
	defer context.AfterFunc(ctx, func() {
		b.end(events.NotAdopted, fmt.Sprintf("the next supervisor could not adopt it within %v", adoptTimeout))
		_ = groups.Kill(ctx)
	})()
	for _, step := range b.adoptionSteps() {
		err := fault.At("adoption", step.name)
		if err == nil {
			err = step.do()
		}
		if err != nil {
			if b.life.Err() == nil {
				b.manager.log.Error("cannot adopt a sandbox", "sandbox", b.id, "step", step.name, "error", err)
			}
			b.end(events.NotAdopted, fmt.Sprintf("the next supervisor could not %s: %v", step.name, err))
			break
		}
	}
	if !b.commandsAdopted {
		// They are about to be reported killed, and there may be no init to do it.
		// Calls wait for this, so a process that is stuck is left to the teardown.
		brief, cancel := context.WithTimeout(ctx, turnLength)
		defer cancel()
		_ = groups.Kill(brief)
		b.adoptEndedCommands()
	}
}

func (b *builder) adoptSocket() error {
	path, hasSocket := b.spec.BrokerSocket()
	if !hasSocket || b.kept(countersEntry, nil) {
		return nil
	}
	files, err := b.bucket.Get(socketEntry, nil)
	if err != nil {
		return err
	}
	b.holdSocket(b.owner.SocketIn(files[0], filepath.Base(path)))
	return nil
}

// restorePause also thaws a sandbox that was frozen only while its changes were applied.
func (b *builder) restorePause() error {
	switch {
	case isClosed(b.life.Done()):
		return nil
	case b.kept(pausedEntry, nil):
		return b.cgroup.Freeze(b.ctx)
	}
	return b.cgroup.Thaw(b.ctx)
}

func (b *builder) adoptRunningCommands() error {
	if isClosed(b.life.Done()) {
		return nil
	}
	if err := b.adoptCommands(b.ctx); err != nil {
		return err
	}
	b.commandsAdopted = true
	b.cgroup.SweepLeaves()
	return nil
}

// resume is the rest of a restored sandbox's life.
func (b *builder) resume(turns turns) {
	s := b.Sandbox
	b.adopt(turns)
	if s.life.Err() == nil {
		s.network.Serve()
		s.setOperator(s.life)
	}
	if s.life.Err() == nil {
		if s.events.Last().Sequence == 0 {
			s.recordLaunch()
		}
		s.events.Record(events.Event{Type: events.Adopted, Message: "a new supervisor has taken over"})
		s.serve(b.cfg)
	} else if s.launchErr == nil {
		// Unlike a failed launch, it frees no name that a client is about to use
		// again, so nobody need wait for its teardown.
		s.mu.Lock()
		s.setInfo(func() { s.state, s.endMessage = Ending, s.endingOf().message })
		s.mu.Unlock()
		close(s.started)
	}
	s.takeDown(b.undo, s.launchErr)
}

// keptNotices tell an owner of the commits and changes that a lost sandbox has left.
func (m *Manager) keptNotices(owner uint32, id string) (notices []string) {
	if slices.Contains(m.git.kept(owner), id) {
		notices = append(notices, fmt.Sprintf("any commits are kept: hand them back with `supctl git export %s`, or drop them with `supctl git discard %[1]s`", id))
	}
	for _, set := range m.changes.heldBy(id) {
		notices = append(notices, heldNotice(set, nil))
		m.tidyLostHeld(set)
	}
	m.changes.mu.Lock()
	defer m.changes.mu.Unlock()
	if set := m.changes.byID[id]; set != nil && !set.Held {
		notices = append(notices, keptChanges(fmt.Sprintf("any changes to %s are", set.Workspace), id))
	}
	return notices
}
