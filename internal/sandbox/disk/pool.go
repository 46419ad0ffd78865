package disk

import (
	"errors"
	"fmt"
	"io/fs"
	"iter"
	"log/slog"
	"os"
	"path/filepath"
	"slices"
	"sync"
	"sync/atomic"

	"golang.org/x/sys/unix"
)

// FullError says that a caller may have no more disk space.
type FullError struct {
	// Held is the bytes that the caller's images take, and Free the bytes that the host has left.
	Held, Free int64
}

func (e *FullError) Error() string {
	return fmt.Sprintf("the caller's images take %d bytes, and %d are free", e.Held, e.Free)
}

// Pool gives work directories their images. Its zero value is ready. Calls about one work
// directory must not overlap.
type Pool struct {
	// Each of Outside yields some of a caller's lasting images: their tenants, and the bytes that they
	// take. They count against Limits.Total. Add to it before any call.
	Outside []func(uid uint32) iter.Seq2[string, int64]
	// Log, unless nil, is told of what fails in the background.
	Log *slog.Logger
	// owners has an *owner for each uid, and byDir the same for each work directory with an image.
	owners, byDir sync.Map
	// reserving is held from reading the host's free space until some of it has been reserved.
	reserving sync.Mutex
	// claimed counts the bytes that have been found free, and are about to be reserved.
	claimed atomic.Int64
	// freeing is held for reading while a removed image is being unmounted, and so still takes its space.
	freeing sync.RWMutex
}

// owner is one caller's images. No image is shared between callers.
type owner struct {
	mu     sync.Mutex
	images []*pooled
	// shrinking is held for reading from the decision to shrink an image until that is done. It comes before mu.
	shrinking sync.RWMutex
	// claimed is the caller's part of Pool.claimed.
	claimed atomic.Int64
	sharing sharing
}

// heldOutside returns what all of a caller's lasting images take, and what its tenant's do.
func (p *Pool) heldOutside(c Caller) (all, tenants int64) {
	for _, images := range p.Outside {
		for tenant, held := range images(c.UID) {
			if all += held; tenant == c.Tenant {
				tenants += held
			}
		}
	}
	return all, tenants
}

// delayReopen keeps Reopen away from the images of a work directory's owner, until done.
func (p *Pool) delayReopen(dir string) (done func()) {
	value, ok := p.byDir.Load(dir)
	if !ok {
		return func() {}
	}
	value.(*owner).shrinking.RLock()
	return value.(*owner).shrinking.RUnlock
}

// pooled is an image with the work directories that have a link to it.
type pooled struct {
	info fs.FileInfo
	// dirs has each work directory, and whether its sandbox may still write.
	dirs map[string]bool
	// mount is open while any of those sandboxes may write. Only then does the image have all its
	// space, and can take another work directory.
	mount *os.File
}

func (p *Pool) ownerOf(uid uint32) *owner {
	value, ok := p.owners.Load(uid)
	if !ok {
		value, _ = p.owners.LoadOrStore(uid, new(owner))
	}
	return value.(*owner)
}

func (p *Pool) lockOwner(uid uint32) *owner {
	o := p.ownerOf(uid)
	o.mu.Lock()
	return o
}

// lockImage returns a work directory's image, with its owner locked, or nil if it has none.
func (p *Pool) lockImage(dir string) (*owner, *pooled) {
	value, ok := p.byDir.Load(dir)
	if !ok {
		return nil, nil
	}
	o := value.(*owner)
	o.mu.Lock()
	// The directory may have been removed meanwhile.
	if _, ok := p.byDir.Load(dir); !ok {
		o.mu.Unlock()
		return nil, nil
	}
	return o, o.imageOf(dir)
}

func (o *owner) imageOf(dir string) *pooled {
	return o.images[slices.IndexFunc(o.images, func(image *pooled) bool { _, has := image.dirs[dir]; return has })]
}

// Restore adds a work directory that an earlier supervisor has left. live says that its sandbox
// still runs.
func (p *Pool) Restore(dir string, uid uint32, live bool) error {
	info, err := os.Lstat(imagePath(dir))
	if errors.Is(err, fs.ErrNotExist) {
		return nil
	} else if err != nil {
		return err
	}
	o := p.lockOwner(uid)
	defer o.mu.Unlock()
	i := slices.IndexFunc(o.images, func(image *pooled) bool { return os.SameFile(image.info, info) })
	if i < 0 {
		i, o.images = len(o.images), append(o.images, &pooled{info: info, dirs: map[string]bool{}})
	}
	image := o.images[i]
	live = live && !IsShrunk(dir)
	image.dirs[dir] = live
	p.byDir.Store(dir, o)
	if live && image.mount == nil {
		image.mount, err = mountImage(dir)
	}
	return err
}

// ShrinkIdle shrinks the unused images that a crash has left unshrunk. Call it after the last
// Restore, and before any other method.
func (p *Pool) ShrinkIdle() (err error) {
	for _, value := range p.owners.Range {
		for _, image := range value.(*owner).images {
			if dir := image.anyDir(); !image.isLive() && !IsShrunk(dir) {
				err = errors.Join(err, withImage(dir, (*Image).Shrink))
			}
		}
	}
	return err
}

func (i *pooled) anyDir() (dir string) {
	for dir = range i.dirs {
		break
	}
	return dir
}

func (i *pooled) isLive() bool {
	for _, live := range i.dirs {
		if live {
			return true
		}
	}
	return false
}

func withImage(dir string, fn func(*Image) error) error {
	image, err := OpenImage(imagePath(dir))
	if err != nil {
		return err
	}
	defer image.Close()
	return fn(image)
}

// Allot gives a new work directory, which belongs to uid, space in an image. A sandbox's two work
// directories have the same base name, and share an image. After an error that wraps
// [ErrUnsupported] the directory is unchanged. After any other error, call Remove.
func (p *Pool) Allot(dir string, uid uint32, limits Limits) error {
	if err := Available(); err != nil {
		return err
	}
	o := p.lockOwner(uid)
	defer o.mu.Unlock()
	if limits.Total != 0 {
		limits.outside, _ = p.heldOutside(Caller{UID: uid})
	}
	image, err := p.findOrCreate(o, dir, limits)
	if err != nil {
		return err
	}
	image.dirs[dir] = true
	p.byDir.Store(dir, o)
	return os.Mkdir(fdPath(image.mount)+"/"+innerName(dir), 0o700)
}

// findOrCreate links an image that is in use into dir, or creates a new image there.
func (p *Pool) findOrCreate(o *owner, dir string, limits Limits) (*pooled, error) {
	r := space{held: limits.outside}
	var emptiest *pooled
	for _, image := range o.images {
		if image.hasSandboxOf(dir) && image.link(dir) == nil {
			return image, nil
		}
		r.held += image.hostBytes()
		if free := image.free(); free > r.emptiest && image.isOnMountOf(dir) {
			r.emptiest, emptiest = free, image
		}
	}
	fresh, err := p.reserve(dir, r, limits)
	if err != nil {
		return nil, err
	}
	if fresh == nil {
		return emptiest, emptiest.link(dir)
	}
	defer fresh.Close()
	image := &pooled{dirs: map[string]bool{}}
	if image.info, err = fresh.file.Stat(); err == nil {
		err = fresh.Format()
	}
	// Only now does it get its name, so that a crash leaves no image that cannot be mounted.
	name := fresh.file.Name()
	if err == nil {
		err = os.Rename(name, imagePath(dir))
	}
	if err == nil {
		name = imagePath(dir)
		image.mount, err = fresh.Mount()
	}
	if err != nil {
		return nil, errors.Join(err, os.Remove(name))
	}
	o.images = append(o.images, image)
	return image, nil
}

// reserve returns a new image in dir, under a temporary name, or nil if dir is to share the caller's emptiest image.
func (p *Pool) reserve(dir string, r space, limits Limits) (*Image, error) {
	p.reserving.Lock()
	defer p.reserving.Unlock()
	host, err := p.statHost(dir)
	if err != nil {
		return nil, err
	}
	r.free, r.inMemory = freeBytes(host)-p.claimed.Load(), host.Type == unix.TMPFS_MAGIC
	switch size, join := r.choose(limits); {
	case join:
		return nil, nil
	case size == 0:
		return nil, &FullError{Held: r.held, Free: r.free}
	default:
		return Reserve(imagePath(dir)+".new", size)
	}
}

// statHost describes the filesystem that holds dir, once the removed images have given their space back.
func (p *Pool) statHost(dir string) (host unix.Statfs_t, _ error) {
	p.freeing.Lock()
	defer p.freeing.Unlock()
	if err := unix.Statfs(dir, &host); err != nil {
		return host, &os.PathError{Op: "statfs", Path: dir, Err: err}
	}
	return host, nil
}

// free closes the last descriptors of an image that has no name any more, which unmounts it and frees its
// blocks. If that will be brief, only the next reservation waits for it. That may be another caller's.
func (p *Pool) free(mount *os.File, image *Image) {
	const littleToWrite = 64 << 20
	release := func() { _, _ = mount.Close(), image.Close() }
	if used, _ := Usage(mount); used > littleToWrite {
		release()
		return
	}
	p.freeing.RLock()
	go func() {
		defer p.freeing.RUnlock()
		release()
	}()
}

func freeBytes(stat unix.Statfs_t) int64 { return int64(stat.Bavail) * stat.Bsize } //nolint:gosec // No disk has 2^63 bytes.

func (i *pooled) link(dir string) error { return os.Link(imagePath(i.anyDir()), imagePath(dir)) }

// hasSandboxOf reports whether the image holds the other work directory of dir's sandbox.
func (i *pooled) hasSandboxOf(dir string) bool {
	for other, live := range i.dirs {
		if live && i.mount != nil && filepath.Base(other) == filepath.Base(dir) {
			return true
		}
	}
	return false
}

// isOnMountOf reports whether dir and the image file are on the same host mount, as a hard link
// requires.
func (i *pooled) isOnMountOf(dir string) bool {
	var a, b unix.Statx_t
	return unix.Statx(unix.AT_FDCWD, dir, 0, unix.STATX_MNT_ID, &a) == nil &&
		unix.Statx(unix.AT_FDCWD, i.anyDir(), 0, unix.STATX_MNT_ID, &b) == nil && a.Mnt_id == b.Mnt_id
}

// hostBytes returns the space that the image takes on the host.
func (i *pooled) hostBytes() int64 {
	var stat unix.Stat_t
	if i.isLive() || unix.Lstat(imagePath(i.anyDir()), &stat) != nil {
		return i.info.Size()
	}
	return stat.Blocks * 512
}

// free returns the space that another sandbox would find in the image.
func (i *pooled) free() int64 {
	var stat unix.Statfs_t
	if i.mount == nil || unix.Fstatfs(int(i.mount.Fd()), &stat) != nil || stat.Flags&unix.ST_RDONLY != 0 {
		return 0
	}
	// Few free inodes also limit the usable space: count at most two blocks for each.
	stat.Bavail = min(stat.Bavail, 2*stat.Ffree)
	return freeBytes(stat)
}

// retire notes that dir's sandbox writes no more. It returns the mount that the
// caller is to close, or nil while the image is in use. The caller holds the owner's mu.
func (i *pooled) retire(dir string) (mount *os.File) {
	if i.dirs[dir] = false; !i.isLive() {
		mount, i.mount = i.mount, nil
	}
	return mount
}

// Keep makes a work directory's files durable, once its sandbox has ended. If no other sandbox
// uses the image, Keep also shrinks it.
func (p *Pool) Keep(dir string) error {
	defer p.delayReopen(dir)()
	o, image := p.lockImage(dir)
	if o == nil {
		return nil
	}
	mount, finish := image.retire(dir), (*Image).Shrink
	if image.isLive() {
		finish = (*Image).Sync
	}
	o.mu.Unlock()
	_ = mount.Close()
	return withImage(dir, finish)
}

// Reopen undoes Keep, for a sandbox of uid's that starts again. total is [Limits.Total].
func (p *Pool) Reopen(dir string, uid uint32, total int64) error {
	value, ok := p.byDir.Load(dir)
	if !ok {
		return nil
	}
	value.(*owner).shrinking.Lock()
	defer value.(*owner).shrinking.Unlock()
	size, held := Lasting(dir).Sizes()
	room, unlock, err := p.lockRoomFor(dir, Caller{UID: uid, Total: func() int64 { return total }}, func(room) (_, _ int64) { return size - held, 0 })
	defer unlock()
	if err != nil {
		return err
	}
	left := room.left
	if total == 0 {
		left = room.onHost
	}
	image := value.(*owner).imageOf(dir)
	if image.mount == nil {
		size, held := image.info.Size(), image.hostBytes()
		if size-held > left {
			return &FullError{Held: held, Free: left}
		}
		if err := withImage(dir, func(i *Image) error { return errors.Join(i.file.Chmod(0o600), i.reserve(0, size)) }); err != nil {
			return err
		}
		if image.mount, err = mountImage(dir); err != nil {
			return err
		}
	}
	image.dirs[dir] = true
	return nil
}

// Remove unlinks the image from a work directory that nothing writes to any more. If other work
// directories share the image, removeTree deletes this one's files in it.
func (p *Pool) Remove(dir string, removeTree func(path string) error) error {
	image, err := OpenImage(imagePath(dir))
	if errors.Is(err, fs.ErrNotExist) {
		return nil
	} else if err != nil {
		return err
	}
	defer p.delayReopen(dir)()
	mount, done, _, err := p.unlink(dir, true)
	if done {
		p.free(mount, image)
		return nil
	}
	defer image.Close()
	if err == nil {
		err = With(dir, removeTree)
	}
	if err != nil {
		return err
	}
	mount, _, idle, err := p.unlink(dir, false)
	_ = mount.Close()
	if err != nil || !idle {
		return err
	}
	// A failure only wastes space, and the next start or removal tries again.
	_ = image.Shrink()
	return nil
}

// unlink removes dir's link to its image; with ifLast, only if there is no other. done says that
// the link was removed, and idle that other work directories remain in the image but all their
// sandboxes have ended. The caller closes mount, which may be nil: an unmount is too slow for the owner's lock.
func (p *Pool) unlink(dir string, ifLast bool) (mount *os.File, done, idle bool, err error) {
	o, image := p.lockImage(dir)
	if o != nil {
		defer o.mu.Unlock()
	}
	var stat unix.Stat_t
	if err := unix.Lstat(imagePath(dir), &stat); err != nil || ifLast && stat.Nlink > 1 {
		return nil, false, false, err
	}
	if err := os.Remove(imagePath(dir)); err != nil || o == nil {
		return nil, err == nil, false, err
	}
	mount = image.retire(dir)
	delete(image.dirs, dir)
	p.byDir.Delete(dir)
	if len(image.dirs) == 0 {
		o.images = slices.DeleteFunc(o.images, func(other *pooled) bool { return other == image })
	}
	return mount, true, len(image.dirs) > 0 && !image.isLive(), nil
}
