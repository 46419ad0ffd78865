package sandbox

import (
	"cmp"
	"errors"
	"runtime"
	"slices"
	"time"

	"github.com/cordon/cordon/internal/model/advice"
	"github.com/cordon/cordon/internal/model/events"
	"github.com/cordon/cordon/internal/model/policy"
	"github.com/cordon/cordon/internal/model/spec"
	"github.com/cordon/cordon/internal/process/caller"
	"github.com/cordon/cordon/internal/sandbox/kept"
	"github.com/cordon/cordon/internal/sandbox/quota"
	"github.com/cordon/cordon/internal/sandbox/record"
	"github.com/cordon/cordon/internal/sandbox/state"
	"github.com/cordon/cordon/internal/sandbox/stores"
)

const (
	// adoptionWait is how long the API waits for all adoptions. After that, a call
	// waits only for its own sandbox.
	adoptionWait = 3 * time.Second
	// adoptionsPerCPU run at once. If a thousand did, each would spend its timeout waiting for the processor.
	adoptionsPerCPU = 4
	// slotTime is how long one adoption may keep another waiting.
	slotTime = 2 * time.Second
)

// leftovers is what earlier supervisors have left.
type leftovers struct {
	// live are to be adopted or torn down, and ended only listed.
	live  map[string]*Sandbox
	ended []*Sandbox
	// lost are those of which there is only a record on disk.
	lost map[string]lostSandbox
}

type lostSandbox struct {
	state.Record
	why string
}

func (l leftovers) isLive(id string) bool { return l.live[id] != nil }

// takeOver opens the stores, and sets about adopting or removing what earlier supervisors
// have left. sweep kills the processes of all sandboxes but those that it is told to spare.
// When it returns, the API may be served.
func (m *Manager) takeOver(stateDir string, sweep func(spare func(id string) bool) error) error {
	found, err := m.findLeftovers()
	if err != nil {
		return err
	}
	if err := kept.Thaw(stateDir); err != nil {
		m.log.Error("cannot thaw a sandbox's disk", "error", err)
	}
	// Before the stores, so that no lost workload is still writing to them. One
	// that is stuck in the kernel is no reason to strand the others.
	if err := sweep(found.isLive); err != nil {
		m.log.Error("cannot remove all that the last supervisor left; the next start tries again", "error", err)
	}
	if err := m.Open(stateDir, stores.Supervisor{Host: &m.host, Config: m.Config, FindSandbox: m.findForChanges, Transient: m.transient}, found.isLive); err != nil {
		return err
	}
	// First, so that one whose name is in use again does not take the name with it.
	slices.SortFunc(found.ended, func(a, b *Sandbox) int { return a.status.Ended.Compare(b.status.Ended) })
	var stopped []*Sandbox
	for _, s := range found.ended {
		if s.Disk().IsKept() {
			stopped = append(stopped, s)
		} else {
			m.listEnded(s)
		}
	}
	for id, lost := range found.lost {
		if !m.Kept.Disk(id).IsKept() {
			m.listLost(lost)
		}
	}
	// After those, whose names these may have now.
	for _, s := range stopped {
		m.listEnded(s)
	}
	for _, disk := range m.Kept.Disks() {
		if r, _ := disk.Record(); r.Spec.Keep && !found.isLive(disk.ID) && !slices.ContainsFunc(stopped, func(s *Sandbox) bool { return s.id == disk.ID }) {
			m.listStopped(disk.ID, r, found.lost)
		}
	}
	if len(found.live)+len(found.lost) > 0 {
		m.adoptAll(found)
	}
	m.running.Go(m.Commits.Tidy)
	m.running.Go(m.Volumes.Tidy)
	m.running.Go(m.Kept.Tidy)
	return nil
}

// findLeftovers compares the records on disk with what the keeper has.
func (m *Manager) findLeftovers() (leftovers, error) {
	found := leftovers{live: map[string]*Sandbox{}, lost: map[string]lostSandbox{}}
	records, aside, err := m.host.Records.Load()
	if err != nil {
		return found, err
	}
	for _, u := range aside {
		m.log.Error("set aside a record that cannot be read", "sandbox", u.ID, "path", u.Path, "error", u.Err)
		// A later release may have given it a protection that this one would drop.
		if errors.Is(u.Err, state.ErrVersion) {
			m.host.Keeper.Bucket(u.ID).Clear()
		}
	}
	for id, onDisk := range records {
		why := "the supervisor and its keeper both died"
		if m.host.Records.Rebooted(onDisk) {
			why = "the host was restarted"
		}
		found.lost[id] = lostSandbox{onDisk, why}
	}
	for _, id := range m.host.Keeper.Buckets() {
		s, err := m.load(id)
		if err != nil {
			m.log.Error("cannot adopt a sandbox", "sandbox", id, "error", err)
			m.host.Keeper.Bucket(id).Clear()
			if onDisk, ok := records[id]; ok {
				found.lost[id] = lostSandbox{onDisk, "the next supervisor could not adopt it: " + err.Error()}
			}
			continue
		}
		delete(found.lost, id)
		if !s.status.Ended.IsZero() {
			s.end(events.NotAdopted, "it had ended, for a reason that cannot be read")
			found.ended = append(found.ended, s)
			continue
		}
		found.live[id] = s
		if _, ok := records[id]; !ok && s.life.Err() == nil {
			if err := m.host.Records.Write(s.diskRecord()); err != nil {
				s.log.Warn("cannot write a sandbox's record again", "error", err)
			}
		}
	}
	return found, nil
}

// adoptAll starts each live sandbox's goroutine, and waits a little for the adoptions.
func (m *Manager) adoptAll(found leftovers) {
	cfg, slots := m.Config(), make(quota.Turns, adoptionsPerCPU*runtime.GOMAXPROCS(0))
	for _, s := range found.live {
		m.records.Restore(s.entry())
		s.restoreParts(cfg)
		m.running.Go(func() { s.resume(cfg, slots) })
	}
	settled := make(chan struct{})
	m.running.Go(func() {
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
	case <-time.After(adoptionWait):
	}
}

// listEnded lists a sandbox that has no parts, with its commands' results.
func (m *Manager) listEnded(s *Sandbox) {
	m.records.Restore(s.entry())
	commands, err := s.commands.Load()
	if err != nil {
		s.log.Error("some commands' records are lost", "error", err)
	}
	s.resumeEnded(commands)
	s.finish()
	close(s.started)
}

// listLost lists a sandbox whose processes have gone, so that its owner learns why, and what work is kept.
func (m *Manager) listLost(lost lostSandbox) {
	sp := spec.Spec{
		Name: lost.Name, Labels: lost.Labels, Network: spec.Network{Mode: new(policy.None)},
		Workspace: spec.Workspace{Source: lost.Workspace, CopyOnWrite: lost.CopyOnWrite},
	}
	if lost.PrivateGit {
		sp.Workspace.Git = spec.GitPrivate
	}
	s := newSandbox(m, lost.ID, caller.Identity{UID: lost.OwnerUID}, sp, LaunchOptions{})
	s.created = lost.Created
	s.recordLoss(lost.why)
}

// listStopped lists a kept sandbox of which the keeper knows nothing.
func (m *Manager) listStopped(id string, r kept.Record, lost map[string]lostSandbox) {
	r.Spec.Network.Request.Mode = *r.Spec.Network.Mode
	s := newSandbox(m, id, caller.Identity{UID: r.Owner}, r.Spec, LaunchOptions{})
	if s.created = r.Created; r.Status.Ending == nil {
		s.recordLoss(cmp.Or(lost[id].why, "the supervisor and its keeper both died"))
		return
	}
	s.status = r.Status
	s.cancel(r.Status.Ending)
	s.saveRequest()
	m.listEnded(s)
	_ = m.host.Records.Remove(id) // Usually there is none, and the next start tries again.
}

// recordLoss lists a sandbox whose processes have gone, with notices of the work that it has left.
func (s *Sandbox) recordLoss(why string) {
	m := s.manager
	s.log.Warn("a sandbox was lost", "owner", s.owner.UID, "why", why)
	s.end(events.NotAdopted, why)
	s.saveRequest()
	s.updateStatus(func(st *record.Status) { st.Ending = s.whyEnding() })
	if slices.Contains(m.Commits.Kept(s.owner.UID), s.id) && !m.Commits.Waits(s.owner.UID, s.id) {
		s.noticef("any commits are kept: hand them back with %w, or drop them with %w", advice.Call("ExportGit", s.id), advice.CallWith("ExportGit", s.id, "discard"))
	}
	s.notice(m.Changes.Lost(s.id, m.running.Go)...)
	m.listEnded(s)
	if err := m.host.Records.Remove(s.id); err != nil {
		s.log.Error("cannot remove a sandbox's record", "error", err)
	}
}
