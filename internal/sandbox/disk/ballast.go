package disk

import (
	"cmp"
	"errors"
	"fmt"
	"os"
	"slices"
	"unsafe"

	"golang.org/x/sys/unix"

	"github.com/cordon/cordon/internal/sandbox/disk/ext4"
)

// ballastName is a file in the top directory of a lasting image. It takes up the blocks that are not
// reserved on the host, so that no workload writes to them. A block is reserved before it leaves
// the ballast, and released only after it has joined it, so a crash at any point wastes room at worst.
const ballastName = "ballast"

func openBallast(mount *os.File) (*os.File, error) {
	return os.OpenFile(Within(mount, ballastName), os.O_RDWR|os.O_CREATE, 0o600)
}

// Withheld returns the size of the ballast in a mount of a lasting image.
func Withheld(mount *os.File) int64 {
	var stat unix.Stat_t
	_ = unix.Fstatat(int(mount.Fd()), ballastName, &stat, 0) // There may be none.
	return stat.Size
}

// DropBallast frees the blocks that were withheld in a mount of a lasting image, if any were.
func DropBallast(mount *os.File) error { return os.RemoveAll(Within(mount, ballastName)) }

// growBallast adds up to n bytes to the ballast, and returns their places. It adds less if a workload takes the blocks first.
func growBallast(mount *os.File, n int64) ([]ext4.Range, error) {
	if n -= n % ext4.BlockSize; n <= 0 {
		return nil, nil
	}
	ballast, err := openBallast(mount)
	if err != nil {
		return nil, err
	}
	defer ballast.Close()
	from := Withheld(mount)
	// ext4 would cut a longer request into pieces of 8 MiB, and search for each.
	const step = ext4.GroupSize - ext4.TableSize - ext4.BlockSize
	for at := int64(0); at < n && err == nil; at += step {
		err = unix.Fallocate(int(ballast.Fd()), 0, from+at, min(step, n-at))
	}
	if err != nil && !errors.Is(err, unix.ENOSPC) {
		return nil, fmt.Errorf("withhold room: %w", err)
	}
	return placesOf(ballast, from)
}

// reserveAround reserves all of an image of size bytes but for some ranges.
func (i *Image) reserveAround(size int64, withheld []ext4.Range) (err error) {
	from := int64(0)
	for _, r := range append(slices.SortedFunc(slices.Values(withheld), func(a, b ext4.Range) int { return cmp.Compare(a.Start, b.Start) }), ext4.Range{Start: size}) {
		if err == nil {
			err, from = i.reserve(from, r.Start), r.Start+r.Length
		}
	}
	return err
}

// withhold moves up to n free bytes of a mounted image to its ballast, and gives them back to the host.
func (i *Image) withhold(mount *os.File, n int64) error {
	places, err := growBallast(mount, n)
	for _, r := range places {
		err = errors.Join(err, unix.Fallocate(int(i.file.Fd()), unix.FALLOC_FL_PUNCH_HOLE|unix.FALLOC_FL_KEEP_SIZE, r.Start, r.Length))
	}
	return err
}

// grant reserves up to n bytes of a mounted image's ballast on the host, and frees them for the workload.
func (i *Image) grant(mount *os.File, n int64) error {
	ballast, err := openBallast(mount)
	if err != nil {
		return err
	}
	defer ballast.Close()
	from := max(Withheld(mount)-n, 0) / ext4.BlockSize * ext4.BlockSize
	places, err := placesOf(ballast, from)
	for _, r := range places {
		if err == nil {
			err = i.reserve(r.Start, r.Start+r.Length)
		}
	}
	if err == nil {
		err = ballast.Truncate(from)
	}
	if err != nil {
		return err
	}
	// ext4 counts the blocks as free only once the journal has committed that.
	return ballast.Sync()
}

// extent is the kernel's struct fiemap_extent.
type extent struct {
	logical, physical, length int64
	_                         [32]byte
}

// placesOf returns where a file's blocks from an offset on lie on its device.
func placesOf(file *os.File, from int64) (places []ext4.Range, _ error) {
	for {
		request := struct {
			start, length          int64
			_, mapped, capacity, _ uint32
			extents                [128]extent
		}{start: from, length: ext4.MaxSize, capacity: 128}
		if _, _, errno := unix.Syscall(unix.SYS_IOCTL, file.Fd(), extentsRequest, uintptr(unsafe.Pointer(&request))); errno != 0 {
			return nil, os.NewSyscallError("fiemap", errno)
		} else if request.mapped == 0 {
			return places, nil
		}
		for _, e := range request.extents[:request.mapped] {
			before := max(from-e.logical, 0)
			places, from = append(places, ext4.Range{Start: e.physical + before, Length: e.length - before}), e.logical+e.length
		}
	}
}
