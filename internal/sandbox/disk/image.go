// Package disk bounds what workloads can write to the state directory, by giving
// them filesystems of their own. It runs in the supervisor, as root, and mounts
// only images that it made, which no other user can open.
//
// An [Image] is one such filesystem. A [Pool] shares each caller's space among
// images, and [With], [Tree] and [Enter] reach the files that it has put in them.
// A [Lasting] image holds a volume, or a sandbox's own disk, which may be [Shared].
//
// The mounts are detached, so none appears in the host's mount table. The kernel unmounts an image,
// and frees its loop device, when the last descriptor or sandbox that uses it has gone.
package disk

import (
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"time"
	"unsafe"

	"github.com/dustin/go-humanize"
	"golang.org/x/sys/unix"

	"github.com/cordon/cordon/internal/process/flock"
	"github.com/cordon/cordon/internal/process/mounts"
	"github.com/cordon/cordon/internal/sandbox/disk/ext4"
)

// ErrUnsupported marks a host, or a container, that cannot have images.
var ErrUnsupported = errors.New("disk images cannot be used here")

const (
	// shrunkMode is the file mode by which Shrink marks an image as shrunk.
	shrunkMode = 0o400

	noCopyOnWrite  = 0x00800000 // FS_NOCOW_FL
	trimRequest    = 0xC0185879 // FITRIM
	extentsRequest = 0xC020660B // FS_IOC_FIEMAP
)

// Image is a file that holds an ext4 filesystem.
type Image struct {
	file *os.File
	// readOnly says that the image never changes again.
	readOnly bool
}

// Reserve makes a file of size bytes for [Image.Format], and allocates all that space on the host.
// If the file were sparse and the host's disk filled, a write inside the image could succeed and
// then be lost.
func Reserve(path string, size int64) (*Image, error) {
	file, err := os.OpenFile(path, os.O_RDWR|os.O_CREATE|os.O_EXCL, 0o600)
	if err != nil {
		return nil, err
	}
	// Turn copy-on-write off, or Btrfs would need new space to overwrite a block. Other filesystems
	// may refuse the flag.
	_ = unix.IoctlSetPointerInt(int(file.Fd()), unix.FS_IOC_SETFLAGS, noCopyOnWrite)
	if err = unix.Fallocate(int(file.Fd()), 0, 0, size); errors.Is(err, unix.EOPNOTSUPP) {
		err = fmt.Errorf("%w: the state directory's filesystem cannot reserve room", ErrUnsupported)
	} else if err != nil {
		err = &os.PathError{Op: "reserve", Path: path, Err: err}
	}
	if err != nil {
		return nil, errors.Join(err, file.Close(), os.Remove(path))
	}
	return &Image{file: file}, nil
}

// Format puts an empty filesystem in an image that [Reserve] has returned. The first mount makes
// it durable: ext4 then writes its superblock through to the disk, for which the loop device syncs the file.
func (i *Image) Format() error {
	info, err := i.file.Stat()
	if err != nil {
		return err
	}
	return ext4.Format(i.file, info.Size())
}

// OpenImage opens an image that was made earlier.
func OpenImage(path string) (*Image, error) {
	file, err := os.OpenFile(path, os.O_RDWR|unix.O_NOFOLLOW, 0)
	if err != nil {
		return nil, err
	}
	return &Image{file: file}, nil
}

// Close closes the file. The image's mounts stay.
func (i *Image) Close() error { return i.file.Close() }

// reopen opens the image again, so that the new descriptor shares no lock with another.
func (i *Image) reopen() (*os.File, error) {
	if i.readOnly {
		return os.Open(fdPath(i.file))
	}
	return os.OpenFile(fdPath(i.file), os.O_RDWR, 0)
}

// MountReadOnly returns a new detached mount of an image that [Lasting.CopyTo] has made, through a device that cannot write.
func MountReadOnly(path string) (*os.File, error) {
	file, err := os.OpenFile(path, os.O_RDONLY|unix.O_NOFOLLOW, 0)
	if err != nil {
		return nil, err
	}
	defer file.Close()
	return (&Image{file: file, readOnly: true}).Mount()
}

// unmountTimeout is generous, since an unmount first writes back all that is dirty, on a host that may be busy.
const unmountTimeout = 2 * time.Minute

// AwaitUnmount waits until the kernel has unmounted the image, and makes it durable.
func (i *Image) AwaitUnmount() error {
	file, err := i.reopen()
	if err != nil {
		return err
	}
	defer file.Close()
	if err := flock.TakeWithin(file, unmountTimeout); err != nil {
		return fmt.Errorf("wait for %s to be unmounted: %w", i.file.Name(), err)
	}
	return file.Sync()
}

func fdPath(file *os.File) string { return fmt.Sprint("/proc/self/fd/", file.Fd()) }

// Within returns a path to a file in a detached mount.
func Within(mount *os.File, name string) string { return fdPath(mount) + "/" + name }

// Mount returns a new detached mount of the image. All of an image's mounts share one superblock,
// whichever supervisor made them.
func (i *Image) Mount() (*os.File, error) {
	device, err := i.device()
	if err != nil {
		return nil, err
	}
	defer device.Close()
	options := []string{"source=" + fdPath(device), "no_prefetch_block_bitmaps"}
	if i.readOnly {
		options = append(options, "ro")
	}
	mount, err := mounts.New("ext4", mounts.Restrictions(!i.readOnly), options...)
	if errors.Is(err, mounts.ErrUnknownType) {
		return nil, fmt.Errorf("%w: the kernel has no ext4", ErrUnsupported)
	} else if err != nil {
		return nil, fmt.Errorf("mount %s: %w", i.file.Name(), err)
	}
	// Stop ext4 from zeroing the small gaps in a preallocated file: the loop device zeroes by
	// punching holes, which gives up reserved space. The write fails if a container's /sys is
	// read-only.
	_ = os.WriteFile("/sys/fs/ext4/"+filepath.Base(device.Name())+"/extent_max_zeroout_kb", []byte("0"), 0)
	return mount, nil
}

// Shrink makes an image's contents durable, and gives the rest of its space back to
// the host. No workload may write to it again. Its journal keeps its space, so that
// files can be read and removed even when the host is full.
func (i *Image) Shrink() error {
	info, err := i.file.Stat()
	if err != nil {
		return err
	}
	mount, err := i.Mount()
	if err != nil {
		return err
	}
	if err := errors.Join(trim(mount, 0), mount.Close()); err != nil {
		return err
	}
	journal, _ := ext4.Journal(info.Size())
	return i.releaseUnwritten(journal, 0)
}

// trim syncs a mount of an image, and gives each run of at least least free bytes back to the host.
func trim(mount *os.File, least uint64) error {
	return withTop(mount, func(top int) error {
		// Sync first: ext4 trims a freed block only after the journal has committed its release.
		if err := unix.Syncfs(top); err != nil {
			return os.NewSyscallError("syncfs", err)
		}
		all := struct{ start, length, least uint64 }{length: ext4.MaxSize, least: least}
		if _, _, errno := unix.Syscall(unix.SYS_IOCTL, uintptr(top), trimRequest, uintptr(unsafe.Pointer(&all))); errno != 0 {
			return os.NewSyscallError("trim", errno)
		}
		return nil
	})
}

// Sync makes an image's contents durable.
func (i *Image) Sync() error {
	mount, err := i.Mount()
	if err != nil {
		return err
	}
	defer mount.Close()
	return SyncFilesystem(fdPath(mount))
}

// SyncFilesystem makes durable all of the filesystem that has a directory.
func SyncFilesystem(dir string) error {
	top, err := os.Open(dir)
	if err != nil {
		return err
	}
	defer top.Close()
	return os.NewSyscallError("syncfs", unix.Syncfs(int(top.Fd())))
}

// FormatSize returns a number of bytes as a message gives it.
func FormatSize[N int64 | uint64](n N) string { return humanize.IBytes(uint64(max(n, 0))) }

// withTop runs fn with a descriptor of a mount's top directory.
func withTop(mount *os.File, fn func(top int) error) error {
	top, err := os.Open(fdPath(mount))
	if err != nil {
		return err
	}
	defer top.Close()
	return fn(int(top.Fd()))
}

// releaseUnwritten frees the space before the offset until that was reserved and never written,
// such as the unused part of the inode tables, in runs of at least least bytes. It marks the image as shrunk.
func (i *Image) releaseUnwritten(until, least int64) error {
	// The lock becomes free once the kernel has unmounted the image, and holding it prevents a new mount.
	file, err := i.reopen()
	if err != nil {
		return err
	}
	defer file.Close()
	if err := flock.Take(file); err != nil {
		return fmt.Errorf("wait for %s to be unmounted: %w", i.file.Name(), err)
	}
	if err := punchHoles(int(file.Fd()), until, least); err != nil {
		return fmt.Errorf("release the unused room of %s: %w", i.file.Name(), err)
	}
	return file.Chmod(shrunkMode)
}

func punchHoles(fd int, until, least int64) error {
	// Drop the page cache: SEEK_HOLE reports unwritten space as a hole only if it is not cached.
	if err := unix.Fadvise(fd, 0, 0, unix.FADV_DONTNEED); err != nil {
		return err
	}
	for data := int64(0); data < until; {
		hole, err := unix.Seek(fd, data, unix.SEEK_HOLE)
		if err != nil || hole >= until {
			return err
		}
		if data, err = unix.Seek(fd, hole, unix.SEEK_DATA); errors.Is(err, unix.ENXIO) {
			data, err = until, nil
		}
		if err == nil && data-hole >= least {
			err = unix.Fallocate(fd, unix.FALLOC_FL_PUNCH_HOLE|unix.FALLOC_FL_KEEP_SIZE, hole, data-hole)
		}
		if err != nil {
			return err
		}
	}
	return nil
}
