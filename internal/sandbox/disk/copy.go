package disk

import (
	"bytes"
	"context"
	"encoding/binary"
	"errors"
	"hash/maphash"
	"io"
	"os"
	"runtime"
	"sync"
	"sync/atomic"

	"golang.org/x/sys/unix"

	"github.com/cordon/cordon/internal/process/fault"
	"github.com/cordon/cordon/internal/sandbox/disk/ext4"
)

// An image that is in use is copied while it changes, in chunks, and then frozen only to find and
// copy the chunks that differ. A reflink would be faster, but a block that is shared is no longer reserved.
const (
	// chunkSize is what one 64-bit word of a block bitmap stands for.
	chunkSize = 64 * ext4.BlockSize
	// The copying before the freeze is repeated, at most maxPasses times, until it finds under fewChunks changed.
	maxPasses, fewChunks = 4, 32
	maxCopiers           = 4

	freezeRequest     = 0xC0045877 // FIFREEZE
	thawRequest       = 0xC0045878 // FITHAW
	checkpointRequest = 0x4004662B // EXT4_IOC_CHECKPOINT
)

// ErrNoRoom says that a copy would take more of the host's space than it may.
var ErrNoRoom = errors.New("there is no room for the copy")

// copier brings a sparse copy of an image up to date.
type copier struct {
	from, to *os.File
	size     int64
	// room is how many chunks the copy may have.
	room int
	seed maphash.Seed
	// sums has the hash of each chunk in the copy, by its offset.
	sums map[int64]uint64
}

// CopyTo copies the image, as it is at one instant, to a new file of at most room bytes. mount is
// nil if the image is not in use. The copy is not synced. After a crash, call Thaw.
//
// For an image in use, beforeFreeze runs once most is copied. It returns how much of the room it has taken.
func (l Lasting) CopyTo(ctx context.Context, path string, mount *os.File, room int64, beforeFreeze func() (int64, error)) (err error) {
	c := copier{room: int(room / chunkSize), seed: maphash.MakeSeed(), sums: map[int64]uint64{}}
	c.size, _ = l.Sizes()
	if c.from, err = os.Open(imagePath(string(l))); err != nil {
		return err
	}
	defer c.from.Close()
	if c.to, err = os.OpenFile(path, os.O_WRONLY|os.O_CREATE|os.O_EXCL, 0o600); err != nil {
		return err
	}
	defer c.to.Close()
	// The loop device writes past the cache, so these pages are of use to nobody else.
	defer unix.Fadvise(int(c.from.Fd()), 0, 0, unix.FADV_DONTNEED) //nolint:errcheck // It is advice.
	// Reading ahead would make reserved space look like data.
	if err := errors.Join(c.to.Truncate(c.size), unix.Fadvise(int(c.from.Fd()), 0, 0, unix.FADV_RANDOM)); err != nil {
		return err
	}
	if mount == nil {
		_, err := c.pass(ctx, true)
		return err
	}
	return withTop(mount, func(top int) error { return c.copyLive(ctx, top, beforeFreeze) })
}

func (c *copier) copyLive(ctx context.Context, top int, beforeFreeze func() (int64, error)) (err error) {
	for n, changed := 0, fewChunks; n < maxPasses && changed >= fewChunks; n++ {
		// After the checkpoint the bitmaps are on the disk, and not only in the journal.
		if err := errors.Join(unix.Syncfs(top), unix.IoctlSetPointerInt(top, checkpointRequest, 0)); err != nil {
			return os.NewSyscallError("sync the disk", err)
		}
		if changed, err = c.pass(ctx, true); err != nil {
			return err
		}
	}
	taken, err := beforeFreeze()
	if err != nil {
		return err
	}
	c.room -= int(taken / chunkSize)
	if err := errors.Join(fault.At("snapshot", "copy"), unix.Syncfs(top)); err != nil {
		return err
	}
	if err := unix.IoctlSetInt(top, freezeRequest, 0); err != nil {
		return os.NewSyscallError("freeze the disk", err)
	}
	_, err = c.pass(ctx, false)
	return errors.Join(err, fault.At("snapshot", "freeze"), os.NewSyscallError("thaw the disk", unix.IoctlSetInt(top, thawRequest, 0)))
}

// Thaw ends a freeze that a crash has left. Until then, a process that writes to the image cannot even be killed.
func (l Lasting) Thaw() error {
	mount, err := l.Remount()
	if err != nil {
		return err
	}
	defer mount.Close()
	return withTop(mount, func(top int) error {
		if err := unix.IoctlSetInt(top, thawRequest, 0); !errors.Is(err, unix.EINVAL) {
			return os.NewSyscallError("thaw the disk", err)
		}
		return nil // It was not frozen.
	})
}

// pass copies the chunks in use that differ from the copy's, and counts them. With writeBack it
// starts writing each to the host's disk at once.
func (c *copier) pass(ctx context.Context, writeBack bool) (int, error) {
	offsets, err := c.chunksInUse()
	if err != nil {
		return 0, err
	}
	added := 0
	for _, at := range offsets {
		if _, has := c.sums[at]; !has {
			added++
		}
	}
	if len(c.sums)+added > c.room {
		return 0, ErrNoRoom
	}
	sums, errs := make([]uint64, len(offsets)), make([]error, min(runtime.GOMAXPROCS(0), maxCopiers))
	var next, changed atomic.Int64
	var running sync.WaitGroup
	for worker := range errs {
		running.Go(func() {
			chunk := make([]byte, chunkSize)
			for i := next.Add(1) - 1; i < int64(len(offsets)) && errs[worker] == nil; i = next.Add(1) - 1 {
				at := offsets[i]
				n, err := c.from.ReadAt(chunk, at)
				if errors.Is(err, io.EOF) {
					err = nil // The last chunk may be short.
				}
				sums[i] = maphash.Bytes(c.seed, chunk[:n])
				if old, has := c.sums[at]; err == nil && (has && old != sums[i] || !has && bytes.Count(chunk[:n], []byte{0}) < n) {
					changed.Add(1)
					if _, err = c.to.WriteAt(chunk[:n], at); writeBack {
						_ = unix.SyncFileRange(int(c.to.Fd()), at, chunkSize, unix.SYNC_FILE_RANGE_WRITE) // It only makes the sync shorter.
					}
				}
				errs[worker] = errors.Join(err, context.Cause(ctx))
			}
		})
	}
	running.Wait()
	for i, at := range offsets {
		c.sums[at] = sums[i]
	}
	return int(changed.Load()), errors.Join(errs...)
}

// chunksInUse returns the offsets of the chunks that have been written, apart from those that ext4
// has freed. It includes those in the copy, since the loop device zeroes a block by making it a hole.
func (c *copier) chunksInUse() (offsets []int64, err error) {
	fd, group := int(c.from.Fd()), -1
	var bitmap []byte
	for at, data, hole := int64(0), int64(0), int64(0); at < c.size; at += chunkSize {
		if at >= hole {
			if data, err = unix.Seek(fd, at, unix.SEEK_DATA); errors.Is(err, unix.ENXIO) {
				data, hole, err = c.size, c.size, nil
			} else if err == nil {
				hole, err = unix.Seek(fd, data, unix.SEEK_HOLE)
			}
			if err != nil {
				return nil, os.NewSyscallError("lseek", err)
			}
		}
		if _, has := c.sums[at]; !has && at+chunkSize <= data {
			continue
		}
		if int(at/ext4.GroupSize) != group {
			group = int(at / ext4.GroupSize)
			if bitmap, err = ext4.BlockBitmap(c.from, group); err != nil {
				return nil, err
			}
		}
		if bitmap == nil || binary.LittleEndian.Uint64(bitmap[at%ext4.GroupSize/chunkSize*8:]) != 0 {
			offsets = append(offsets, at)
		}
	}
	return offsets, nil
}
