package disk

import (
	"cmp"
	"errors"
	"maps"
	"os"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"golang.org/x/sys/unix"

	"github.com/cordon/cordon/internal/sandbox/disk/ext4"
)

const (
	// The disks are looked at before one that is written at fastestWrite could fill, within these bounds.
	shortestLook, longestLook = 50 * time.Millisecond, 500 * time.Millisecond
	fastestWrite              = 4 << 30
	// busyFor is how long a disk counts as busy after its sandbox's last use, or its last large write.
	busyFor = 10 * time.Second
	// remeasureEvery is how soon room that something else has freed or taken is noticed.
	remeasureEvery = time.Second
	// topUpsAtOnce bounds the work after each look. The fastest writers come first.
	topUpsAtOnce = 4
	// tooLittleToWait is the free space below which a use of a sandbox waits for its disk's share.
	tooLittleToWait = 256 << 20
)

// A Shared is a lasting image in use that has no size of its own. Its filesystem is as large as it
// may become, and all but its files and its share of free space is ballast. The Pool moves
// room between the ballast and the host while the sandbox runs.
type Shared struct {
	pool   *Pool
	image  Lasting
	caller Caller
	// users counts the uses of the sandbox. busyUntil is in Unix nanoseconds, and rate in bytes a second.
	users, busyUntil, rate atomic.Int64
	// copying is set while the image may be frozen.
	copying atomic.Bool

	// mu is held while the ballast changes. mountMu comes after it, and either keeps mount from becoming nil.
	mu      sync.Mutex
	mountMu sync.RWMutex
	mount   *os.File

	// mu guards these too. refused is when there was last no room for the disk.
	used            int64
	looked, refused time.Time
}

// sharing is one caller's shared disks.
type sharing struct {
	mu    sync.Mutex
	disks map[*Shared]bool
	// watched says that watch runs. It ends when there is no disk.
	watched bool
	// latest is from the last time that the room was measured.
	latest shares
}

func (s *sharing) list() []*Shared {
	s.mu.Lock()
	defer s.mu.Unlock()
	return slices.Collect(maps.Keys(s.disks))
}

// Share makes a mounted image one of a caller's shared disks, until Leave. Close mount only after that.
func (p *Pool) Share(image Lasting, c Caller, mount *os.File) *Shared {
	d, s := &Shared{pool: p, image: image, caller: c, mount: mount}, &p.ownerOf(c.UID).sharing
	d.markBusy()
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.disks == nil {
		s.disks = map[*Shared]bool{}
	}
	if s.disks[d] = true; !s.watched {
		s.watched = true
		go s.watch()
	}
	return d
}

// Leave ends the sharing. d may be nil.
func (d *Shared) Leave() {
	if d == nil {
		return
	}
	s := d.sharing()
	s.mu.Lock()
	delete(s.disks, d)
	s.mu.Unlock()
	d.mu.Lock()
	defer d.mu.Unlock()
	d.mountMu.Lock()
	defer d.mountMu.Unlock()
	d.mount = nil
}

func (d *Shared) sharing() *sharing { return &d.pool.ownerOf(d.caller.UID).sharing }

// Use counts the disk as busy until done. It returns once a disk that is short of room has its share. d may be nil.
func (d *Shared) Use() (done func()) {
	if d == nil {
		return func() {}
	}
	s, wasBusy := d.sharing(), d.isBusy()
	d.users.Add(1)
	s.mu.Lock()
	if !wasBusy {
		s.latest.busy++
	}
	share := d.share(s.latest)
	s.mu.Unlock()
	if d.free() < min(share/2, tooLittleToWait) && !d.copying.Load() {
		d.mu.Lock()
		d.topUp()
		d.mu.Unlock()
	}
	return func() {
		d.markBusy()
		d.users.Add(-1)
	}
}

// Copying keeps others from waiting for the disk, which may be frozen until done. d may be nil.
func (d *Shared) Copying() (done func()) {
	if d == nil {
		return func() {}
	}
	d.copying.Store(true)
	return func() { d.copying.Store(false) }
}

func (d *Shared) markBusy() { d.busyUntil.Store(time.Now().Add(busyFor).UnixNano()) }
func (d *Shared) isBusy() bool {
	return d.users.Load() > 0 || time.Now().UnixNano() < d.busyUntil.Load()
}

func (d *Shared) share(of shares) int64 { return of.free(d.isBusy(), d.rate.Load()) }

// free returns the bytes that the workload can write now.
func (d *Shared) free() int64 {
	d.mountMu.RLock()
	defer d.mountMu.RUnlock()
	var stat unix.Statfs_t
	if d.mount != nil {
		_ = unix.Fstatfs(int(d.mount.Fd()), &stat) // It does not fail for ext4.
	}
	return freeBytes(stat)
}

// divide returns the shares when the caller may take left more, and remembers them.
func (s *sharing) divide(left int64) shares {
	now := shares{spare: left}
	for _, d := range s.list() {
		if now.spare, now.disks = now.spare+d.free(), now.disks+1; d.isBusy() {
			now.busy++
		}
	}
	s.mu.Lock()
	defer s.mu.Unlock()
	s.latest = now
	return now
}

// takeBack shrinks the emptiest disks to their shares until the caller has like of room. If
// that does not give it need, and the disks have that much, it shrinks them further.
func (s *sharing) takeBack(r room, need, like int64) {
	now, left := s.divide(r.callers), r.left
	shrink := func(until int64, keep func(*Shared) int64) {
		excess := map[*Shared]int64{}
		for _, d := range s.list() {
			excess[d] = d.free() - keep(d)
		}
		for _, d := range slices.SortedFunc(maps.Keys(excess), func(a, b *Shared) int { return cmp.Compare(excess[b], excess[a]) }) {
			if left < until && excess[d] >= max(keep(d)/4, leastFree) {
				left += d.shrinkTo(keep(d)) / 8 * 7 // The host keeps an eighth of what is free.
			}
		}
	}
	shrink(max(need, like), func(d *Shared) int64 { return d.share(now) })
	if rest := now.spare - (r.callers - r.left) - need; left < need && rest >= now.disks*leastShare {
		shrink(need, func(*Shared) int64 { return max(rest/2/now.disks, leastShare) })
	}
}

// shrinkTo gives the host the disk's free space beyond keep, unless the disk is occupied, and returns how much that was.
func (d *Shared) shrinkTo(keep int64) int64 {
	if d.copying.Load() || !d.mu.TryLock() {
		return 0
	}
	defer d.mu.Unlock()
	if d.mount == nil {
		return 0
	}
	before := Withheld(d.mount)
	d.report(withImage(string(d.image), func(i *Image) error { return i.withhold(d.mount, d.free()-keep) }))
	return Withheld(d.mount) - before
}

// topUp gives the disk its share, as far as there is room. The caller holds d.mu.
func (d *Shared) topUp() {
	if d.mount == nil || Withheld(d.mount) == 0 || time.Since(d.refused) < remeasureEvery {
		return
	}
	var more int64
	r, unlock, err := d.pool.lockRoomFor(string(d.image), d.caller, func(r room) (_, _ int64) {
		more = min(d.share(d.sharing().divide(r.callers))-d.free(), Withheld(d.mount))
		return 0, more
	})
	least := min(leastFree, Withheld(d.mount))
	if r.left < least {
		d.refused = time.Now()
	}
	if more = min(more, r.left); err != nil || more < least {
		unlock()
		d.report(err)
		return
	}
	defer d.pool.claim(d.pool.ownerOf(d.caller.UID), more)()
	unlock()
	d.report(withImage(string(d.image), func(i *Image) error { return i.grant(d.mount, more) }))
}

func (d *Shared) report(err error) {
	if err != nil && !errors.Is(err, unix.ENOSPC) && d.pool.Log != nil {
		d.pool.Log.Warn("cannot change the free space of a disk", "dir", string(d.image), "error", err)
	}
}

// look notes how fast the disk fills, and reports whether it may be given more.
func (d *Shared) look(now time.Time) (free int64, canGrow bool) {
	if !d.mu.TryLock() {
		return 0, false
	}
	defer d.mu.Unlock()
	if d.mount == nil {
		return Headroom, false
	}
	used, free := Usage(d.mount)
	rate := d.rate.Load() / 8 * 7
	if written := used - d.used; written >= leastFree && !d.looked.IsZero() {
		rate = max(rate, int64(float64(written)/now.Sub(d.looked).Seconds()))
		d.markBusy()
	}
	d.used, d.looked = used, now
	d.rate.Store(rate)
	return free, Withheld(d.mount) > 0 && now.Sub(d.refused) >= remeasureEvery
}

// watch tops up the disks that are filling, and keeps the others from holding most of the caller's room.
func (s *sharing) watch() {
	var measured time.Time
	for pause := shortestLook; ; {
		time.Sleep(pause)
		s.mu.Lock()
		disks, latest := slices.Collect(maps.Keys(s.disks)), s.latest
		s.watched = len(disks) > 0
		s.mu.Unlock()
		if len(disks) == 0 {
			return
		}
		now, least, allFree := time.Now(), int64(Headroom), int64(0)
		var short []*Shared
		for _, d := range disks {
			free, canGrow := d.look(now)
			if least, allFree = min(least, free), allFree+free; canGrow && d.isBusy() && free < d.share(latest)/2 {
				short = append(short, d)
			}
		}
		slices.SortFunc(short, func(a, b *Shared) int { return cmp.Compare(b.rate.Load(), a.rate.Load()) })
		for _, d := range short[:min(len(short), topUpsAtOnce)] {
			// Each by itself, since one may be frozen.
			if d.mu.TryLock() {
				go func() {
					defer d.mu.Unlock()
					d.topUp()
				}()
			}
		}
		if d := disks[0]; now.Sub(measured) >= remeasureEvery {
			measured = now
			// An error says that this disk has just gone.
			r, unlock, err := d.pool.lockRoom(string(d.image), Caller{UID: d.caller.UID, Total: d.caller.Total})
			if unlock(); err == nil {
				s.takeBack(r, 0, (r.left+allFree)/2)
			}
		}
		pause = min(max(time.Duration(least>>20)*time.Second/(fastestWrite>>20), shortestLook), longestLook)
	}
}

// mountShared is Mount for an image that is to be shared.
func (p *Pool) mountShared(l Lasting, r Request, s Sizing) (m Mounted, err error) {
	var usedTables, tables, free, need int64
	if s.Size > 0 {
		if err := withImage(string(l), func(i *Image) error { n, err := ext4.UsedTables(i.file); usedTables = int64(n); return err }); err != nil {
			return m, err
		}
	}
	o := p.ownerOf(r.Caller.UID)
	room, unlock, err := p.lockRoomFor(string(l), r.Caller, func(room room) (_, _ int64) {
		now := o.sharing.divide(room.callers)
		now.disks, now.busy = now.disks+1, now.busy+1
		if m.Size = s.Size; !s.Fixed {
			m.Size = max(s.Size, ext4.Fit(min(s.Limit(), room.most)), MinSize)
		}
		tables, free = now.tables(m.Size), min(now.free(true, 0), m.Size)
		need = min(overhead(m.Size, usedTables+tables), m.Size-s.Held)
		return min(need+leastShare, m.Size-s.Held), min(need+free, m.Size-s.Held)
	})
	defer unlock()
	if err != nil {
		return m, err
	}
	if room.left < min(need+leastFree, m.Size-s.Held) {
		tables, need = 0, min(overhead(m.Size, usedTables), m.Size-s.Held)
		if s.Size == 0 || room.onHost < need || room.callers < need+leastFree && !r.MayExceed() {
			return m, &NoRoomError{Needed: need + leastShare, Left: room.left}
		}
		room.left = max(room.left, min(need+leastFree, room.onHost))
	}
	if need < m.Size-s.Held {
		free = min(free, room.left-need)
	}
	defer p.claim(o, min(need+free, m.Size-s.Held))()
	unlock()
	// A table that is in use counts if it is at least half empty.
	if m.Mount, err = l.mountWithin(m.Size, int(tables)*tableInodes-tableInodes/2, free); err != nil {
		return m, err
	}
	_, m.Free = Usage(m.Mount)
	m.Shared, m.Short = p.Share(l, r.Caller, m.Mount), m.Free < leastShare/2 && Withheld(m.Mount) > 0
	return m, nil
}

// mountWithin creates or grows the image to size, and mounts it with that many free inodes and bytes. It reserves nothing else.
func (l Lasting) mountWithin(size int64, inodes int, free int64) (mount *os.File, err error) {
	image, isNew, err := l.openOrCreate(MinSize)
	if err != nil {
		return nil, err
	}
	defer image.Close()
	var closed, ballast []ext4.Range
	var file ext4.File = image.file
	if isNew {
		file = unsynced{image.file}
	}
	if err = image.file.Truncate(size); err == nil {
		err = format(file, size, isNew)
	}
	if err == nil {
		closed, err = image.limitInodes(inodes)
	}
	if err == nil {
		mount, err = image.Mount()
	}
	if err != nil {
		return nil, err
	}
	_, all := Usage(mount)
	if ballast, err = growBallast(mount, all-free); err == nil {
		err = image.reserveAround(size, append(closed, ballast...))
	}
	if err != nil {
		return nil, errors.Join(err, mount.Close())
	}
	return mount, nil
}

// unsynced is a new image, of which nothing need be durable until its first user syncs the filesystem.
type unsynced struct{ *os.File }

func (unsynced) Sync() error { return nil }
