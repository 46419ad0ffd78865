package disk

import (
	"cmp"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"slices"
	"sync"
	"unsafe"

	"golang.org/x/sys/unix"

	"github.com/cordon/cordon/internal/sandbox/disk/ext4"
)

// ballastName is a file in the top directory of a lasting image. It takes up the blocks for which
// the host has no room, so that no workload writes to them.
const ballastName = "ballast"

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
func (l Lasting) Files(mount *os.File) string { return fdPath(mount) + "/" + innerName(string(l)) }

// Mount creates or grows the image to size, reserves its space on the host, and mounts it. withheld
// is how many of its free bytes are to stay unreserved and unusable. Mount calls reserved as soon
// as the space is taken.
func (l Lasting) Mount(size, withheld int64, reserved func()) (mount *os.File, err error) {
	path := imagePath(string(l))
	image, err := OpenImage(path)
	isNew := errors.Is(err, fs.ErrNotExist)
	if isNew {
		image, err = Reserve(path, size)
	}
	if err != nil {
		return nil, err
	}
	defer image.Close()
	if err = image.file.Chmod(0o600); err == nil && withheld == 0 {
		// The size changes only once the space is there. After a failure, the old size frees what was taken beyond it.
		if err = image.reserve(0, size); err != nil {
			size, _ = l.Sizes()
		}
		err = errors.Join(err, image.file.Truncate(size))
		reserved()
	}
	if err == nil && isNew {
		err = ext4.Format(image.file, min(size, ext4.GroupSize))
	}
	if err == nil {
		err = ext4.Grow(image.file, size)
	}
	if err == nil {
		mount, err = image.Mount()
	}
	if err == nil && withheld > 0 {
		if err = image.reserveAroundBallast(mount, size, withheld); err != nil {
			return nil, errors.Join(err, mount.Close())
		}
	}
	return mount, err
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

// reserveAroundBallast makes a ballast of withheld bytes, and reserves all of the image but that file's blocks.
func (i *Image) reserveAroundBallast(mount *os.File, size, withheld int64) error {
	ballast, err := os.Create(fdPath(mount) + "/" + ballastName)
	if err != nil {
		return err
	}
	defer ballast.Close()
	if err := unix.Fallocate(int(ballast.Fd()), 0, 0, withheld); err != nil {
		return fmt.Errorf("withhold room in %s: %w", i.file.Name(), err)
	}
	extents, err := extentsOf(ballast)
	from := int64(0)
	for _, e := range append(extents, extent{physical: size}) {
		if err == nil {
			err, from = i.reserve(from, e.physical), e.physical+e.length
		}
	}
	return err
}

// extent is the kernel's struct fiemap_extent.
type extent struct {
	logical, physical, length int64
	_                         [32]byte
}

// extentsOf returns the places of a file's blocks on its device, in the device's order.
func extentsOf(file *os.File) (all []extent, _ error) {
	for next := int64(0); ; {
		request := struct {
			start, length          int64
			_, mapped, capacity, _ uint32
			extents                [128]extent
		}{start: next, length: ext4.MaxSize, capacity: 128}
		if _, _, errno := unix.Syscall(unix.SYS_IOCTL, file.Fd(), extentsRequest, uintptr(unsafe.Pointer(&request))); errno != 0 || request.mapped == 0 {
			slices.SortFunc(all, func(a, b extent) int { return cmp.Compare(a.physical, b.physical) })
			if errno != 0 {
				return nil, os.NewSyscallError("fiemap", errno)
			}
			return all, nil
		}
		all = append(all, request.extents[:request.mapped]...)
		next = all[len(all)-1].logical + all[len(all)-1].length
	}
}

// Shrink makes the image's contents durable, and gives the rest of its space back to the host.
// It closes mount, which must be the image's last.
func (l Lasting) Shrink(mount *os.File) error {
	if err := errors.Join(DropBallast(mount), trim(mount, leastToRelease), mount.Close()); err != nil {
		return err
	}
	size, _ := l.Sizes()
	return withImage(string(l), func(image *Image) error { return image.releaseUnwritten(size, leastToRelease) })
}

// Room returns how many more bytes uid's lasting images may take of the filesystem that holds dir.
// total is [Limits.Total], and onHost the answer if there were no such limit. Nothing else reserves space until unlock, which may be called twice.
func (p *Pool) Room(dir string, uid uint32, total int64) (left, onHost int64, unlock func(), _ error) {
	o := p.lockOwner(uid)
	p.reserving.Lock()
	unlock = sync.OnceFunc(func() { p.reserving.Unlock(); o.mu.Unlock() })
	var host unix.Statfs_t
	if err := unix.Statfs(dir, &host); err != nil {
		return 0, 0, unlock, &os.PathError{Op: "statfs", Path: dir, Err: err}
	}
	free, held := freeBytes(host), p.heldOutside(uid)
	if total == 0 {
		total = min(defaultTotal, (free+held)/4*3)
	} else {
		for _, image := range o.images {
			held += image.hostBytes()
		}
	}
	return max(min(total-held, free-free/8), 0), free - free/8, unlock, nil
}

// Withheld returns the size of the ballast in a mount of a lasting image.
func Withheld(mount *os.File) uint64 {
	var stat unix.Stat_t
	_ = unix.Fstatat(int(mount.Fd()), ballastName, &stat, 0) // Usually there is none.
	return uint64(stat.Size)                                 //nolint:gosec // It is not negative.
}

// DropBallast frees the blocks that were withheld in a mount of a lasting image, if any were.
func DropBallast(mount *os.File) error { return os.RemoveAll(fdPath(mount) + "/" + ballastName) }

// Usage returns the bytes that the files take in a mount of a lasting image, and how many more they can have now.
func Usage(mount *os.File) (used, free uint64) {
	var stat unix.Statfs_t
	_ = unix.Fstatfs(int(mount.Fd()), &stat) // It does not fail for ext4.
	used = (stat.Blocks - stat.Bfree) * ext4.BlockSize
	return used - min(used, Withheld(mount)), stat.Bavail * ext4.BlockSize
}
