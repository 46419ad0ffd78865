package sandbox

import (
	"errors"
	"fmt"
	"runtime"
	"slices"
	"strings"
	"sync"
	"time"

	"github.com/cordon/cordon/internal/cgroup"
	"github.com/cordon/cordon/internal/model/events"
	"github.com/cordon/cordon/internal/model/policy"
	"github.com/cordon/cordon/internal/model/spec"
	"github.com/cordon/cordon/internal/process/caller"
	"github.com/cordon/cordon/internal/process/keeper"
	"github.com/cordon/cordon/internal/sandbox/state"
)

const (
	// settleFirst is how long the API waits for all adoptions. After that, a call
	// waits only for its own sandbox.
	settleFirst     = 3 * time.Second
	adoptionsPerCPU = 4
	turnLength      = 2 * time.Second
)

// openHost opens the records, the cgroups and the keeper, and changes no sandbox.
func (m *Manager) openHost(opts Options) (err error) {
	if !opts.Transient {
		if m.store, err = state.Open(opts.StateDir); err != nil {
			return fmt.Errorf("--state-dir: %w", err)
		}
	}
	earlier, err := m.store.Cgroup()
	if err != nil {
		m.log.Warn("cannot read where the last supervisor's cgroups are", "dir", m.store.Dir(), "error", err)
	}
	if m.cgroups, err = cgroup.ReopenIn(opts.Cgroup, opts.Instance, cgroup.Group(earlier)); err != nil {
		return fmt.Errorf("cgroups: %w", err)
	}
	if opts.Transient {
		return nil
	}
	if now := state.Cgroup(m.cgroups.Group()); now != earlier {
		if err := m.store.SetCgroup(now); err != nil {
			m.log.Warn("the next supervisor finds the sandboxes only if it starts in the same cgroup", "error", err)
		}
	}
	m.keeper, err = keeper.Open(m.store.Dir(), keeper.Options{
		Place: m.cgroups.KeeperPlacement,
		Warn: func(err error) {
			m.log.Warn("sandboxes outlive the supervisor only while its keeper runs", "error", err)
		},
		Replaced: func() { m.log.Info("a new keeper has taken over") },
	})
	return err
}

// closeHost ends the keeper, and removes the cgroups if no sandbox is left in them.
func (m *Manager) closeHost() error {
	// The deletion of a tree may be under way, and the next start finishes it.
	err := m.cgroups.Sweep(func(name string) bool { return !strings.HasPrefix(name, cgroup.HelperPrefix) })
	if m.keeper != nil {
		err = errors.Join(err, m.keeper.Close(), m.cgroups.RemoveKeeper())
	}
	return errors.Join(err, m.cgroups.Close())
}

// inheritance is what earlier supervisors have left.
type inheritance struct {
	// live are to be adopted or taken down, and ended only listed.
	live  map[string]*Sandbox
	ended []*Sandbox
	// lost are those of which there is only a record, with the reason for that.
	lost map[string]lostSandbox
}

type lostSandbox struct {
	state.Record
	why string
}

func (i inheritance) isLive(id string) bool { return i.live[id] != nil }

// survey compares the records with what the keeper has.
func (m *Manager) survey() (inheritance, error) {
	found := inheritance{live: map[string]*Sandbox{}, lost: map[string]lostSandbox{}}
	records, aside, err := m.store.Load()
	if err != nil {
		return found, err
	}
	for _, u := range aside {
		m.log.Error("set aside a record that cannot be read", "sandbox", u.ID, "path", u.Path, "error", u.Err)
		// A later release may have given it a protection that this one would drop.
		if errors.Is(u.Err, state.ErrVersion) {
			m.keeper.Bucket(u.ID).Clear()
		}
	}
	for id, record := range records {
		why := "the supervisor and its keeper both died"
		if m.store.Rebooted(record) {
			why = "the host was restarted"
		}
		found.lost[id] = lostSandbox{record, why}
	}
	for _, id := range m.keeper.Buckets() {
		s, err := m.restore(id)
		if err != nil {
			m.log.Error("cannot adopt a sandbox", "sandbox", id, "error", err)
			m.keeper.Bucket(id).Clear()
			if record, ok := records[id]; ok {
				found.lost[id] = lostSandbox{record, "the next supervisor could not adopt it: " + err.Error()}
			}
			continue
		}
		delete(found.lost, id)
		if s.kept(endedEntry, &s.endTime) {
			s.end(events.NotAdopted, "it had ended, for a reason that cannot be read")
			found.ended = append(found.ended, s)
			continue
		}
		found.live[id] = s
		if _, ok := records[id]; !ok && s.life.Err() == nil {
			if err := m.store.Write(s.record()); err != nil {
				m.log.Warn("cannot write a sandbox's record again", "sandbox", id, "error", err)
			}
		}
	}
	return found, nil
}

// reconcile lists every sandbox that was found, and sets about adopting or
// reaping the live ones. When it returns the API may be served.
func (m *Manager) reconcile(found inheritance) {
	// First, so that one whose name is in use again does not take it with it.
	slices.SortFunc(found.ended, func(a, b *Sandbox) int { return a.endTime.Compare(b.endTime) })
	for _, s := range found.ended {
		m.records.restore(s)
		s.adoptEndedCommands()
		s.finishAtOnce()
	}
	for _, lost := range found.lost {
		m.mourn(lost)
	}
	if len(found.live)+len(found.lost) == 0 {
		return
	}
	cfg, turns := m.Config(), make(turns, adoptionsPerCPU*runtime.GOMAXPROCS(0))
	for _, s := range found.live {
		m.records.restore(s)
		b := s.reclaim(cfg)
		m.lives.Go(func() { b.resume(turns) })
	}
	settled := make(chan struct{})
	m.lives.Go(func() {
		defer close(settled)
		adopted := 0
		for _, s := range found.live {
			if <-s.started; s.life.Err() == nil {
				adopted++
			}
		}
		m.log.Info("took over from the last supervisor", "adopted", adopted, "reaped", len(found.live)+len(found.lost)-adopted)
	})
	select {
	case <-settled:
	case <-time.After(settleFirst):
	}
}

// turns lets a few adoptions run at once. If a thousand did, each would spend its
// timeout waiting for the processor.
type turns chan struct{}

// take waits for a turn, which ends at done, or sooner for one that stalls.
func (t turns) take() (done func()) {
	t <- struct{}{}
	end := sync.OnceFunc(func() { <-t })
	stalled := time.AfterFunc(turnLength, end)
	return func() {
		stalled.Stop()
		end()
	}
}

// mourn lists a sandbox whose processes have gone, so that its owner learns why.
func (m *Manager) mourn(lost lostSandbox) {
	sp := spec.Spec{
		Name: lost.Name, Labels: lost.Labels, Network: spec.Network{Mode: new(policy.None)},
		Workspace: spec.Workspace{Source: lost.Workspace, CopyOnWrite: lost.CopyOnWrite},
	}
	if lost.PrivateGit {
		sp.Workspace.Git = spec.GitPrivate
	}
	s := newSandbox(m, lost.ID, caller.Identity{UID: lost.OwnerUID}, sp, m.keptNotices(lost.OwnerUID, lost.ID), LaunchOptions{})
	s.created = lost.Created
	m.log.Warn("a sandbox was lost", "sandbox", s.id, "owner", s.owner.UID, "why", lost.why)
	s.end(events.NotAdopted, lost.why)
	s.keepLaunch()
	s.keep(noticesEntry, s.notices)
	s.keep(endingEntry, keptEnding{events.NotAdopted, lost.why})
	m.records.restore(s)
	s.finishAtOnce()
	if err := m.store.Remove(s.id); err != nil {
		m.log.Error("cannot remove a sandbox's record", "error", err)
	}
}

// finishAtOnce ends the life of a sandbox that has no parts.
func (s *Sandbox) finishAtOnce() {
	s.endMessage = s.endingOf().message
	s.finish()
	close(s.started)
}
