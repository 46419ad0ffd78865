package volume

import (
	"cmp"

	"github.com/cordon/cordon/internal/sandbox/disk/ext4"
)

const (
	// headroom is the most free space that growth gives a volume which has no fixed size.
	headroom = 4 << 30
	// defaultCeiling is where that growth ends, unless the operator has set disks.size.
	defaultCeiling = 16 << 30
	// leastFree is the free space that is never withheld.
	leastFree = 1 << 20
	// spareVolumes is how many volumes a caller may open beyond its bound, with almost no free space, to delete files.
	spareVolumes = 4
)

// fit returns the size of a volume that is given size, which is at most spec.MaxVolumeBytes.
func fit(size uint64) uint64 { return uint64(ext4.Fit(int64(size))) } //nolint:gosec // It is bounded.

// space has the figures, in bytes, that decide a volume's size when its first user comes.
type space struct {
	// size, held, free and usable are the image's, as disk.Lasting gives them, or 0 if it has none yet.
	size, held, free, usable int64
	// left is how much more the caller may take on the host.
	left int64
	// fixed says that the volume has been given a size. asked is the size that it is given now, if any.
	fixed bool
	asked int64
	// ceiling is the operator's disks.size.
	ceiling int64
}

// choose returns the size that the image is to have, and how much of its free space must be
// withheld for want of room on the host. ok is false if there is too little room even so.
//
// A volume with no fixed size takes only a small part of what is left, so that many fit.
func (r space) choose() (size, withheld int64, ok bool) {
	size, share := max(r.size, ext4.Fit(r.asked)), r.left
	if !r.fixed && r.asked == 0 {
		if want := min(max(r.left/8, ext4.GroupSize), r.left/2, headroom); r.usable < want/2 {
			size = max(size, ext4.Fit(min(r.size+want-r.usable, cmp.Or(r.ceiling, defaultCeiling), r.held+r.left/2)))
		}
		share = min(r.left, max(r.left/4, r.least()))
	}
	if size > r.size || size == 0 {
		return size, 0, size > 0 && size-r.held <= r.left
	}
	withheld = max(size-r.held-share, 0)
	return size, withheld, withheld == 0 || withheld <= r.free-r.reserve()-leastFree
}

// reserve returns the part of the free space that ext4 gives to no file.
func (r space) reserve() int64 { return min(r.size/50, 16<<20) }

// least returns the room on the host that the image needs to be of any use. Only free blocks can be
// withheld, and so not the inode tables.
func (r space) least() int64 { return r.size - r.held - r.free + r.reserve() + ext4.MinSize }
