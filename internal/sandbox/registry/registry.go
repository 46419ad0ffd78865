// Package registry is the table of sandboxes: it finds them by id, name and request, counts
// each owner's, and decides how long an ended one stays on record. It needs no privilege.
package registry

import (
	"math"
	"slices"
	"strings"
	"sync"
	"time"

	"github.com/cordon/cordon/internal/model/advice"
	"github.com/cordon/cordon/internal/model/errdefs"
	"github.com/cordon/cordon/internal/process/caller"
	"github.com/cordon/cordon/internal/process/keeper"
	"github.com/cordon/cordon/internal/sandbox/quota"
)

const (
	// MinIDPrefix is the shortest start of an id that names a sandbox.
	MinIDPrefix = 4
	// MaxEnded is how many ended sandboxes of each owner stay on record at most. At least minEnded
	// stay whatever their size, for watchers and the audit file.
	MaxEnded = 256
	minEnded = 16
)

// Entry is one sandbox, of type T, with what it is found by.
type Entry[T any] struct {
	Sandbox  T
	ID, Name string
	Owner    uint32
	Created  time.Time
	// RequestID, unless empty, makes a launch idempotent. Fingerprint detects a different request
	// under the same id.
	RequestID   string
	Fingerprint [32]byte
	// Bucket is discarded when the entry goes.
	Bucket *keeper.Bucket
	// Forgotten hides the sandbox from all but watchers.
	Forgotten bool

	// stopped says that the sandbox is kept, and holds its name but no quota.
	stopped bool
	// releaseQuota is nil once the sandbox has ended or stopped. weight is then the size of its record, in
	// bytes.
	releaseQuota func()
	weight       int
}

// Registry is the one table of sandboxes. The zero value is ready.
type Registry[T any] struct {
	mu   sync.RWMutex
	byID map[string]*Entry[T]
	// byName has only live sandboxes, and byRequest those that were launched with a request id.
	byName, byRequest map[ownedKey]*Entry[T]
	// ended has each owner's ended sandboxes, oldest first.
	ended  map[uint32][]*Entry[T]
	live   quota.Counter
	closed bool
}

type ownedKey struct {
	owner uint32
	key   string
}

func (e *Entry[T]) nameKey() ownedKey    { return ownedKey{e.Owner, e.Name} }
func (e *Entry[T]) requestKey() ownedKey { return ownedKey{e.Owner, e.RequestID} }

func (e *Entry[T]) isRetired() bool { return e.releaseQuota == nil && !e.stopped }

func (e *Entry[T]) visibleTo(viewer caller.Identity) bool {
	return viewer.Admin || viewer.UID == e.Owner
}

// Add records a new sandbox and calls start, unless the entry repeats an earlier request, whose
// sandbox it then returns. An entry with the id of a stopped sandbox takes its place. limit is how
// many live sandboxes the owner may have.
func (r *Registry[T]) Add(e Entry[T], limit int, start func()) (sandbox T, err error) {
	r.mu.Lock()
	defer r.mu.Unlock()
	if r.closed {
		return sandbox, errdefs.New(errdefs.ShuttingDown, "", "the supervisor is shutting down")
	}
	if earlier := r.byRequest[e.requestKey()]; earlier != nil && earlier.ID != e.ID {
		if earlier.Fingerprint != e.Fingerprint {
			return sandbox, errdefs.New(errdefs.AlreadyExists, "request_id", "%q launched sandbox %s from a different spec", e.RequestID, earlier.ID)
		}
		return earlier.Sandbox, nil
	}
	if other := r.byName[e.nameKey()]; other != nil && other.ID != e.ID {
		if other.stopped {
			return sandbox, errdefs.New(errdefs.AlreadyExists, "spec.name", "%q is the name of a stopped sandbox; start that with %w, delete it with %w, or choose another",
				e.Name, advice.Call("StartSandbox", e.Name), advice.Call("Teardown", e.Name))
		}
		return sandbox, errdefs.New(errdefs.AlreadyExists, "spec.name", "%q is the name of sandbox %s; tear that down or choose another", e.Name, other.ID)
	}
	if e.releaseQuota, err = r.live.Take(e.Owner, limit, "sandboxes"); err != nil {
		return sandbox, err
	}
	r.enter(&e)
	// Under the lock, so that Close sees every sandbox that will ever start.
	start()
	return e.Sandbox, nil
}

// Restore records an earlier supervisor's sandbox, whatever the quota is now.
func (r *Registry[T]) Restore(e Entry[T]) {
	r.mu.Lock()
	defer r.mu.Unlock()
	e.releaseQuota, _ = r.live.Take(e.Owner, math.MaxInt, "sandboxes")
	r.enter(&e)
}

func (r *Registry[T]) enter(e *Entry[T]) {
	if r.byID == nil {
		r.byID, r.ended = map[string]*Entry[T]{}, map[uint32][]*Entry[T]{}
		r.byName, r.byRequest = map[ownedKey]*Entry[T]{}, map[ownedKey]*Entry[T]{}
	}
	r.byID[e.ID] = e
	if e.Name != "" {
		r.byName[e.nameKey()] = e
	}
	if e.RequestID != "" && !e.Forgotten {
		r.byRequest[e.requestKey()] = e
	}
}

// Stop frees the quota of a kept sandbox whose run has ended. It stays on record, with its name, until Retire.
func (r *Registry[T]) Stop(id string) {
	r.mu.Lock()
	defer r.mu.Unlock()
	e := r.byID[id]
	e.releaseQuota()
	e.releaseQuota, e.stopped = nil, true
}

// Retire frees the name and quota of a sandbox that has ended and been cleaned up. It drops the
// owner's oldest ended sandboxes if there are too many, or if they take more than room bytes.
func (r *Registry[T]) Retire(id string, room int) {
	r.mu.Lock()
	defer r.mu.Unlock()
	e := r.byID[id]
	// Use the bucket's peak size: the sandbox's last rules have been deleted from the bucket, but
	// are still in memory.
	_, e.weight = e.Bucket.Size()
	if !e.stopped {
		e.releaseQuota()
	}
	e.releaseQuota, e.stopped = nil, false
	if r.byName[e.nameKey()] == e {
		delete(r.byName, e.nameKey())
	}

	ended, surplus := append(r.ended[e.Owner], e), 0
	for i, e := range slices.Backward(ended) {
		room -= e.weight
		if kept := len(ended) - i; kept > MaxEnded || kept > minEnded && room < 0 {
			surplus = i + 1
			break
		}
	}
	for _, old := range ended[:surplus] {
		r.hide(old)
		delete(r.byID, old.ID)
		old.Bucket.Discard()
	}
	r.ended[e.Owner] = slices.Delete(ended, 0, surplus)
}

// Forget hides a retired sandbox from all but watchers, who may not have read its events
// yet. It reports false for one that is not retired.
func (r *Registry[T]) Forget(id string) bool {
	r.mu.Lock()
	defer r.mu.Unlock()
	e := r.byID[id]
	retired := e != nil && e.isRetired()
	if retired {
		r.hide(e)
	}
	return retired
}

func (r *Registry[T]) hide(e *Entry[T]) {
	e.Forgotten = true
	if r.byRequest[e.requestKey()] == e {
		delete(r.byRequest, e.requestKey())
	}
}

// Close refuses further sandboxes.
func (r *Registry[T]) Close() {
	r.mu.Lock()
	defer r.mu.Unlock()
	r.closed = true
}

// List returns the sandboxes that viewer may see, oldest first.
func (r *Registry[T]) List(viewer caller.Identity, withForgotten bool) (sandboxes []T) {
	r.mu.RLock()
	found := r.filter(func(e *Entry[T]) bool { return e.visibleTo(viewer) && (withForgotten || !e.Forgotten) })
	r.mu.RUnlock()
	slices.SortFunc(found, func(a, b *Entry[T]) int { return a.Created.Compare(b.Created) })
	for _, e := range found {
		sandboxes = append(sandboxes, e.Sandbox)
	}
	return sandboxes
}

// StoredBy returns the bytes in the buckets of an owner's live and stopped sandboxes.
func (r *Registry[T]) StoredBy(owner uint32) (total int) {
	r.mu.RLock()
	defer r.mu.RUnlock()
	for _, e := range r.filter(func(e *Entry[T]) bool { return e.Owner == owner && !e.isRetired() }) {
		size, _ := e.Bucket.Size()
		total += size
	}
	return total
}

func (r *Registry[T]) filter(keep func(*Entry[T]) bool) (kept []*Entry[T]) {
	for _, e := range r.byID {
		if keep(e) {
			kept = append(kept, e)
		}
	}
	return kept
}

// Find returns the sandbox that ref names. It prefers an id, then a name of the viewer's own, live
// before ended, and only then looks at other owners' names and at prefixes. So a name whose sandbox
// has just ended does not come to mean a different sandbox.
func (r *Registry[T]) Find(viewer caller.Identity, ref string) (sandbox T, _ error) {
	if ref == "" {
		return sandbox, errdefs.New(errdefs.InvalidArgument, "sandbox", "an id or a name is required")
	}
	r.mu.RLock()
	defer r.mu.RUnlock()
	findable := func(e *Entry[T]) bool { return e.visibleTo(viewer) && !e.Forgotten }
	if e := r.byID[ref]; e != nil && findable(e) {
		return e.Sandbox, nil
	}
	if e := r.byName[ownedKey{viewer.UID, ref}]; e != nil {
		return e.Sandbox, nil
	}
	for _, e := range slices.Backward(r.ended[viewer.UID]) {
		if e.Name == ref && findable(e) {
			return e.Sandbox, nil
		}
	}
	matches := r.filter(func(e *Entry[T]) bool {
		return findable(e) && (r.byName[ownedKey{e.Owner, ref}] == e || len(ref) >= MinIDPrefix && strings.HasPrefix(e.ID, ref))
	})
	switch len(matches) {
	case 0:
		return sandbox, errdefs.New(errdefs.SandboxNotFound, "sandbox", "there is no sandbox %.80q", ref)
	case 1:
		return matches[0].Sandbox, nil
	}
	return sandbox, errdefs.New(errdefs.InvalidArgument, "sandbox", "%q matches %d sandboxes; give a whole id", ref, len(matches))
}
