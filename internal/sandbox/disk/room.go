package disk

import (
	"cmp"
	"sync"

	"github.com/cordon/cordon/internal/model/config"
)

// A Caller is the owner of lasting images.
type Caller struct {
	UID uint32
	// Tenant, unless empty, is the one of the caller's tenants that an image is for.
	Tenant string
	// Total returns [Limits.Total] as it stands.
	Total func() int64
}

// CallerUnder returns the caller with a uid, under the operator's changing config.
func CallerUnder(uid uint32, tenant string, cfg func() *config.Config) Caller {
	return Caller{uid, tenant, func() int64 { return int64(cfg().Disks.MaxSizePerCaller) }} //nolint:gosec // The config bounds it.
}

// room is what a caller's lasting images may yet take of the filesystem that holds them.
type room struct {
	// left is within the tenant's bound, callers within only the caller's, and onHost as if there were none.
	left, callers, onHost int64
	// most is what one image could ever take.
	most int64
}

// lockRoom measures a caller's room. Nothing else reserves space until unlock, which may be called twice.
func (p *Pool) lockRoom(dir string, c Caller) (_ room, unlock func(), _ error) {
	o := p.lockOwner(c.UID)
	p.reserving.Lock()
	unlock = sync.OnceFunc(func() { p.reserving.Unlock(); o.mu.Unlock() })
	// Read first, so that room which is reserved meanwhile counts twice, and not never.
	free, held, total := -p.claimed.Load(), o.claimed.Load(), c.Total()
	host, err := p.statHost(dir)
	if err != nil {
		return room{}, unlock, err
	}
	outside, tenants := p.heldOutside(c)
	free, held = max(free+freeBytes(host), 0), held+outside
	most := min(cmp.Or(total, defaultTotal), int64(host.Blocks)*host.Bsize) //nolint:gosec // No disk has 2^63 bytes.
	if total == 0 {
		total = min(defaultTotal, (free+held)/4*3)
	} else {
		for _, image := range o.images {
			held += image.hostBytes()
		}
	}
	r := room{callers: max(min(total-held, free-free/8), 0), onHost: free - free/8, most: most}
	if r.left = r.callers; c.Tenant != "" {
		// A tenant leaves the others an eighth of what would be free without it.
		r.left = max(r.callers-(r.callers+tenants)/8, 0)
	}
	return r, unlock, nil
}

// claim counts n bytes as the owner's until they have been reserved, which is when done is to be called. The room is locked.
func (p *Pool) claim(o *owner, n int64) (done func()) {
	p.claimed.Add(n)
	o.claimed.Add(n)
	return sync.OnceFunc(func() { p.claimed.Add(-n); o.claimed.Add(-n) })
}

// lockRoomFor is lockRoom for a caller who needs some bytes, and would like some more. It first takes
// what is missing from the caller's shared disks: for the second figure, only what they have beyond their shares.
func (p *Pool) lockRoomFor(dir string, c Caller, wants func(room) (need, like int64)) (room, func(), error) {
	r, unlock, err := p.lockRoom(dir, c)
	if err != nil {
		return r, unlock, err
	}
	need, like := wants(r)
	sharing := &p.ownerOf(c.UID).sharing
	if max(need, like) <= r.left || len(sharing.list()) == 0 {
		return r, unlock, nil
	}
	unlock()
	sharing.takeBack(r, need, like)
	return p.lockRoom(dir, c)
}

// Room returns how many more bytes a caller's lasting images may take of the filesystem that
// holds dir. If that is less than need, it first takes free space back from the caller's shared disks.
func (p *Pool) Room(dir string, c Caller, need int64) (int64, error) {
	r, unlock, err := p.lockRoomFor(dir, c, func(room) (int64, int64) { return need, 0 })
	unlock()
	return r.left, err
}
