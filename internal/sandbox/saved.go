package sandbox

import (
	"github.com/cordon/cordon/internal/sandbox/record"
	"github.com/cordon/cordon/internal/sandbox/state"
)

// saveStatus writes s.status to the keeper. The caller holds mu.
func (s *Sandbox) saveStatus() { s.logUnsaved(record.Statuses.Save(s.bucket, s.status)) }

// updateStatus changes s.status and saves it.
func (s *Sandbox) updateStatus(change func(*record.Status)) {
	s.mu.Lock()
	defer s.mu.Unlock()
	change(&s.status)
	s.saveStatus()
}

// saveRequest writes the spec to the keeper. Only the sandbox's goroutine calls it.
func (s *Sandbox) saveRequest() {
	saved := record.Request{Owner: s.owner, Spec: s.spec, Network: s.spec.Network.Request, Created: s.created, Restarted: s.restarted}
	if s.options.RequestID != "" {
		saved.RequestID, saved.Fingerprint = s.options.RequestID, s.options.Fingerprint[:]
	}
	s.logUnsaved(record.Requests.Save(s.bucket, saved))
}

// logUnsaved takes the error of a save that has no descriptors, which only a bug can cause.
func (s *Sandbox) logUnsaved(err error) {
	if err != nil {
		s.log.Error("cannot keep part of a sandbox's state", "error", err)
	}
}

// diskRecord is what a supervisor learns of the sandbox if the keeper is lost too.
func (s *Sandbox) diskRecord() state.Record {
	w := s.spec.Workspace
	return state.Record{
		ID: s.id, Name: s.spec.Name, Labels: s.Labels(), OwnerUID: s.owner.UID, Created: s.created.UTC(),
		Workspace: w.Source, PrivateGit: w.Git.Commits(), CopyOnWrite: w.CopyOnWrite,
	}
}

// checkStored fails if the buckets of the owner's live sandboxes hold too much.
func (s *Sandbox) checkStored() error {
	return s.manager.quotas.CheckStored(s.owner.UID, s.manager.records.StoredBy(s.owner.UID))
}

// checkGrowth is checkStored for what adds to a running sandbox. It exempts one
// that holds no more than an even share, so that a flood in another cannot stop it.
func (s *Sandbox) checkGrowth() error {
	if size, _ := s.bucket.Size(); size <= s.manager.quotas.EvenShare() {
		return nil
	}
	return s.checkStored()
}
