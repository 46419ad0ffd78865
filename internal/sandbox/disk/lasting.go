package disk

import (
	"errors"
	"fmt"
	"io/fs"
	"math"
	"os"

	"golang.org/x/sys/unix"

	"github.com/cordon/cordon/internal/process/flock"
	"github.com/cordon/cordon/internal/sandbox/disk/ext4"
)

// leastToRelease is the smallest run of free space that a lasting image gives back. Each run costs
// a call at the end of every use, and a cache has thousands of small ones.
const leastToRelease = 512 << 10

// Lasting is a directory with an image that is outside the pool, can grow, and is used many times.
// [With] and [Tree] reach its files. Calls about one directory must not overlap.
type Lasting string

// Sizes returns the image's size, and the bytes that it takes on the host. Both are 0 if there is none.
func (l Lasting) Sizes() (size, held int64) {
	var stat unix.Stat_t
	_ = unix.Lstat(imagePath(string(l)), &stat)
	return stat.Size, stat.Blocks * 512
}

// Files returns the path of the files' directory in a mount of the image.
func (l Lasting) Files(mount *os.File) string { return Within(mount, innerName(string(l))) }

// A Request says how a lasting image is to be mounted.
type Request struct {
	Caller Caller
	// Fixed, Asked and Ceiling are as in Sizing.
	Fixed          bool
	Asked, Ceiling int64
	// Shared makes an image that has no size one of the caller's shared disks.
	Shared bool
	// Siblings, unless 0, is how many new images are being made at once. They make do with less than
	// Asked, so as to take no more than half of the room together.
	Siblings int64
	// MayExceed reports whether the caller may go beyond its bound for an image that exists, with almost no free space, to fetch or delete files.
	MayExceed func() bool
}

// Mounted is a lasting image in use.
type Mounted struct {
	Mount *os.File
	// Shared is nil unless the request asked for it.
	Shared *Shared
	// Size is the filesystem's, and Free what can be written now.
	Size, Free int64
	// Short says that the owner should know of free space that is withheld for want of room.
	Short bool
}

// NoRoomError says that an image needs more bytes than its owner has left.
type NoRoomError struct{ Needed, Left int64 }

func (e *NoRoomError) Error() string {
	return fmt.Sprintf("the image needs %d bytes more, and %d are left", e.Needed, e.Left)
}

// Mount creates or grows an image that is not in use, reserves its room on the host, and mounts it.
func (p *Pool) Mount(l Lasting, r Request) (m Mounted, err error) {
	s := Sizing{Fixed: r.Fixed, Asked: r.Asked, Ceiling: r.Ceiling}
	if err := s.Measure(l); err != nil {
		return m, err
	} else if r.Shared {
		return p.mountShared(l, r, s)
	}
	room, unlock, err := p.lockRoomFor(string(l), r.Caller, func(room) (need, like int64) {
		if s.Fixed || s.Asked != 0 {
			return max(s.Size, s.Asked) - s.Held, 0
		}
		return s.Least() + leastShare, Headroom
	})
	defer unlock()
	if err != nil {
		return m, err
	}
	if s.Left = room.left; r.Siblings > 0 && s.Size == 0 {
		s.Asked = max(min(s.Asked, s.Left/2/r.Siblings), MinSize)
	}
	size, withheld, ok := s.Choose()
	if !ok && size == s.Size && size > 0 && (s.Least() <= room.callers || r.MayExceed()) {
		s.Left, s.Fixed = min(s.Least(), room.onHost), true
		size, withheld, ok = s.Choose()
	}
	if !ok {
		return m, &NoRoomError{Needed: max(size-s.Held, MinSize), Left: room.left}
	}
	if m.Mount, err = l.mount(size, withheld, unlock); err == nil {
		_, m.Free = Usage(m.Mount)
	}
	m.Size, m.Short = size, withheld > 0 && (s.Fixed || s.Free-withheld < Headroom/8)
	return m, err
}

// mount creates or grows the image to size, reserves its space on the host, and mounts it. withheld
// is how many of its free bytes are to stay unreserved and unusable. mount calls reserved as soon
// as the space is taken.
func (l Lasting) mount(size, withheld int64, reserved func()) (mount *os.File, err error) {
	image, isNew, err := l.openOrCreate(size)
	if err != nil {
		return nil, err
	}
	defer image.Close()
	if withheld == 0 {
		// The size changes only once the space is there. After a failure, the old size frees what was taken beyond it.
		if err = image.reserve(0, size); err != nil {
			size, _ = l.Sizes()
		}
		err = errors.Join(err, image.file.Truncate(size))
		reserved()
	}
	if err == nil {
		err = format(image.file, size, isNew)
	}
	if err == nil {
		mount, err = image.Mount()
	}
	if err != nil || withheld == 0 {
		return mount, err
	}
	ballast, err := growBallast(mount, withheld)
	if err == nil {
		err = image.reserveAround(size, ballast)
	}
	if err != nil {
		return nil, errors.Join(err, mount.Close())
	}
	return mount, nil
}

// openOrCreate opens the image for a use, or reserves a new one of size bytes.
func (l Lasting) openOrCreate(size int64) (image *Image, isNew bool, err error) {
	image, err = OpenImage(imagePath(string(l)))
	if isNew = errors.Is(err, fs.ErrNotExist); isNew {
		image, err = Reserve(imagePath(string(l)), size)
	}
	if err != nil {
		return nil, false, err
	} else if err := image.file.Chmod(0o600); err != nil {
		return nil, false, errors.Join(err, image.Close())
	}
	return image, isNew, nil
}

// format makes or grows the filesystem of a lasting image.
func format(image ext4.File, size int64, isNew bool) error {
	if isNew {
		if err := ext4.Format(image, min(size, ext4.GroupSize)); err != nil {
			return err
		}
	}
	return ext4.Grow(image, size)
}

// limitInodes is [ext4.LimitInodes], once the kernel has unmounted the image.
func (i *Image) limitInodes(free int) ([]ext4.Range, error) {
	file, err := i.reopen()
	if err != nil {
		return nil, err
	}
	defer file.Close()
	if err := flock.Take(file); err != nil {
		return nil, fmt.Errorf("wait for %s to be unmounted: %w", i.file.Name(), err)
	}
	return ext4.LimitInodes(file, free)
}

// Remount mounts an image that an earlier supervisor has left in use.
func (l Lasting) Remount() (mount *os.File, err error) {
	err = withImage(string(l), func(image *Image) error {
		// A crash may have interrupted a growth.
		size, _ := l.Sizes()
		if err = ext4.Grow(image.file, size); err == nil {
			mount, err = image.Mount()
		}
		return err
	})
	return mount, err
}

func (i *Image) reserve(from, until int64) error {
	if until <= from {
		return nil
	}
	if err := unix.Fallocate(int(i.file.Fd()), unix.FALLOC_FL_KEEP_SIZE, from, until-from); err != nil {
		return &os.PathError{Op: "reserve", Path: i.file.Name(), Err: err}
	}
	return nil
}

// Shrink makes the image's contents durable, and gives the rest of its space back to the host.
// It closes mount, which must be the image's last.
func (l Lasting) Shrink(mount *os.File) error {
	// The ballast goes after the trim, since its blocks take no room already.
	if err := errors.Join(trim(mount, leastToRelease), DropBallast(mount), mount.Close()); err != nil {
		return err
	}
	size, _ := l.Sizes()
	return withImage(string(l), func(image *Image) error {
		if _, err := image.limitInodes(math.MaxInt); err != nil {
			return err
		}
		return image.releaseUnwritten(size, leastToRelease)
	})
}

// Usage returns the bytes that the files take in a mount of a lasting image, and how many more they can have now.
func Usage(mount *os.File) (used, free int64) {
	var stat unix.Statfs_t
	_ = unix.Fstatfs(int(mount.Fd()), &stat)                                                     // It does not fail for ext4.
	return max(int64(stat.Blocks-stat.Bfree)*ext4.BlockSize-Withheld(mount), 0), freeBytes(stat) //nolint:gosec // No disk has 2^63 bytes.
}
