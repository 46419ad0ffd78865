package sandbox

import (
	"math"
	"slices"
	"strings"
	"sync"

	"github.com/cordon/cordon/internal/model/errdefs"
	"github.com/cordon/cordon/internal/process/caller"
	"github.com/cordon/cordon/internal/sandbox/quota"
)

const (
	// MaxEndedRecords is how many ended sandboxes of each owner stay on record.
	MaxEndedRecords = 256
	minIDPrefix     = 4
)

// registry is the one table of sandboxes. The zero value is ready.
type registry struct {
	// mu is taken by every caller's lookups, so no bucket is changed under it.
	mu     sync.RWMutex
	byID   map[string]*Sandbox
	byName map[ownedKey]*Sandbox // live ones only
	// byRequest has the sandboxes that were launched with a request id.
	byRequest map[ownedKey]*Sandbox
	ended     map[uint32][]*Sandbox // by owner, oldest first
	// weights are the bytes that the ended ones count for.
	weights map[*Sandbox]int
	live    quota.Counter
	// output counts the bytes in each owner's spools.
	output quota.Counter
	closed bool
}

type ownedKey struct {
	owner uint32
	key   string
}

// add records s and calls start, unless s repeats an earlier request, whose
// sandbox it then returns.
func (r *registry) add(s *Sandbox, limit int, start func()) (*Sandbox, error) {
	r.mu.Lock()
	defer r.mu.Unlock()
	if r.closed {
		return nil, errdefs.New(errdefs.ShuttingDown, "", "the supervisor is shutting down")
	}
	if earlier := r.byRequest[s.requestKey()]; earlier != nil {
		if earlier.options.Fingerprint != s.options.Fingerprint {
			return nil, errdefs.New(errdefs.AlreadyExists, "request_id", "%q launched sandbox %s from a different spec", s.options.RequestID, earlier.id)
		}
		return earlier, nil
	}
	if other := r.byName[s.nameKey()]; other != nil {
		return nil, errdefs.New(errdefs.AlreadyExists, "spec.name", "%q is the name of sandbox %s; tear that down or choose another", s.spec.Name, other.id)
	}
	var err error
	if s.releaseQuota, err = r.live.Take(s.owner.UID, limit, "sandboxes"); err != nil {
		return nil, err
	}
	r.enter(s)
	// Under the lock, so that close sees every sandbox that will ever start.
	start()
	return s, nil
}

// restore records an earlier supervisor's sandbox, whatever the quota is now.
func (r *registry) restore(s *Sandbox) {
	r.mu.Lock()
	defer r.mu.Unlock()
	s.releaseQuota, _ = r.live.Take(s.owner.UID, math.MaxInt, "sandboxes")
	r.enter(s)
}

func (r *registry) enter(s *Sandbox) {
	if r.byID == nil {
		r.byID, r.ended = map[string]*Sandbox{}, map[uint32][]*Sandbox{}
		r.weights = map[*Sandbox]int{}
		r.byName, r.byRequest = map[ownedKey]*Sandbox{}, map[ownedKey]*Sandbox{}
	}
	r.byID[s.id] = s
	if s.spec.Name != "" {
		r.byName[s.nameKey()] = s
	}
	if s.options.RequestID != "" && !s.forgotten {
		r.byRequest[s.requestKey()] = s
	}
}

func (s *Sandbox) nameKey() ownedKey    { return ownedKey{s.owner.UID, s.spec.Name} }
func (s *Sandbox) requestKey() ownedKey { return ownedKey{s.owner.UID, s.options.RequestID} }

// retire frees the name and quota of a sandbox that has left nothing behind.
func (r *registry) retire(s *Sandbox) {
	// A launch that was refused before its first step has left no entry, by which
	// to weigh it or for a successor to list it.
	if !s.kept(launchEntry, nil) {
		s.keepLaunch()
	}
	// The peak, since its last rules have left the bucket but are still in memory.
	_, weight := s.bucket.Size()
	owner := s.owner.UID
	r.mu.Lock()
	r.weights[s] = weight
	s.releaseQuota()
	delete(r.byName, s.nameKey())
	r.ended[owner] = append(r.ended[owner], s)
	dropped := slices.Clone(r.ended[owner][:r.surplus(owner, s.manager.bufferLimit()/endedShare)])
	r.ended[owner] = slices.Delete(r.ended[owner], 0, len(dropped))
	for _, old := range dropped {
		r.unlist(old)
		delete(r.byID, old.id)
		delete(r.weights, old)
	}
	r.mu.Unlock()
	for _, old := range dropped {
		old.bucket.Discard()
	}
}

// forget leaves nothing of a retired sandbox but its events, which watchers
// and the audit file may not have read yet.
func (r *registry) forget(s *Sandbox) {
	r.mu.Lock()
	retired := slices.Contains(r.ended[s.owner.UID], s)
	if retired {
		r.unlist(s)
	}
	r.mu.Unlock()
	if retired {
		s.keep(forgottenEntry, nil)
	}
}

func (r *registry) unlist(s *Sandbox) {
	s.forgotten = true
	if r.byRequest[s.requestKey()] == s {
		delete(r.byRequest, s.requestKey())
	}
}

// close refuses further sandboxes, and returns those on record.
func (r *registry) close() []*Sandbox {
	r.mu.Lock()
	r.closed = true
	r.mu.Unlock()
	return r.list(func(*Sandbox) bool { return true })
}

// list returns the sandboxes that keep accepts, oldest first.
func (r *registry) list(keep func(*Sandbox) bool) []*Sandbox {
	r.mu.RLock()
	kept := r.filter(keep)
	r.mu.RUnlock()
	slices.SortFunc(kept, func(a, b *Sandbox) int { return a.created.Compare(b.created) })
	return kept
}

func (r *registry) filter(keep func(*Sandbox) bool) []*Sandbox {
	var kept []*Sandbox
	for _, s := range r.byID {
		if keep(s) {
			kept = append(kept, s)
		}
	}
	return kept
}

// find prefers an id, then a name of the viewer's own, live before ended, and
// only then looks at other owners' names and at prefixes. So a name whose
// sandbox has just ended does not come to mean a different sandbox.
func (r *registry) find(viewer caller.Identity, ref string) (*Sandbox, error) {
	if ref == "" {
		return nil, errdefs.New(errdefs.InvalidArgument, "sandbox", "an id or a name is required")
	}
	r.mu.RLock()
	defer r.mu.RUnlock()
	findable := func(s *Sandbox) bool { return s.visibleTo(viewer) && !s.forgotten }
	if s := r.byID[ref]; s != nil && findable(s) {
		return s, nil
	}
	if s := r.byName[ownedKey{viewer.UID, ref}]; s != nil {
		return s, nil
	}
	for _, s := range slices.Backward(r.ended[viewer.UID]) {
		if s.spec.Name == ref && findable(s) {
			return s, nil
		}
	}
	matches := r.filter(func(s *Sandbox) bool {
		return findable(s) && (r.byName[ownedKey{s.owner.UID, ref}] == s || len(ref) >= minIDPrefix && strings.HasPrefix(s.id, ref))
	})
	switch len(matches) {
	case 0:
		return nil, errdefs.New(errdefs.SandboxNotFound, "sandbox", "there is no sandbox %.80q", ref)
	case 1:
		return matches[0], nil
	}
	return nil, errdefs.New(errdefs.InvalidArgument, "sandbox", "%q matches %d sandboxes; give a whole id", ref, len(matches))
}
