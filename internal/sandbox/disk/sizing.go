package disk

import (
	"cmp"

	"github.com/cordon/cordon/internal/sandbox/disk/ext4"
)

const (
	// Headroom is the most free space that growth gives an image which has no fixed size.
	Headroom = 4 << 30
	// leastFree is the free space that is never withheld.
	leastFree = 1 << 20
)

// Sizing has the figures, in bytes, that decide the size of a lasting image when it is mounted.
type Sizing struct {
	// Size, Held, Free and Usable are the image's, or 0 if there is none yet. Usable is less than Free if few inodes are free.
	Size, Held, Free, Usable int64
	// Left is how much more the caller may take on the host.
	Left int64
	// Fixed says that the image has been given a size. Asked is the size that it is given now, if any.
	Fixed bool
	Asked int64
	// Ceiling is the operator's disks.size.
	Ceiling int64
}

// Measure fills in the figures of an image that is not in use.
func (r *Sizing) Measure(l Lasting) error {
	if r.Size, r.Held = l.Sizes(); r.Size == 0 {
		return nil
	}
	// An image that could not be shrunk may still be mounted, and must not grow.
	if !IsShrunk(string(l)) {
		r.Fixed, r.Asked = true, 0
	}
	return withImage(string(l), func(i *Image) (err error) { r.Free, r.Usable, err = ext4.Free(i.file); return err })
}

// Limit returns where growth ends.
func (r Sizing) Limit() int64 { return cmp.Or(r.Ceiling, defaultSize) }

// Choose returns the size that the image is to have, and how much of its free space must be
// withheld for want of room on the host. ok is false if there is too little room even so.
//
// An image with no fixed size takes only a small part of what is left, so that many fit.
func (r Sizing) Choose() (size, withheld int64, ok bool) {
	size, share := max(r.Size, ext4.Fit(r.Asked)), r.Left
	if !r.Fixed && r.Asked == 0 {
		if want := min(max(r.Left/8, ext4.GroupSize), r.Left/2, Headroom); r.Usable < want/2 {
			size = max(size, ext4.Fit(min(r.Size+want-r.Usable, r.Limit(), r.Held+r.Left/2)))
		}
		share = min(r.Left, max(r.Left/4, r.Least()))
	}
	if size > r.Size || size == 0 {
		return size, 0, size > 0 && size-r.Held <= r.Left
	}
	withheld = max(size-r.Held-share, 0)
	return size, withheld, withheld == 0 || withheld <= r.Free-r.reserve()-leastFree
}

// reserve returns the part of the free space that ext4 gives to no file.
func (r Sizing) reserve() int64 { return min(r.Size/50, 16<<20) }

// Least returns the room on the host that the image needs to be of any use. Only free blocks can be
// withheld, and so not the inode tables.
func (r Sizing) Least() int64 { return r.Size - r.Held - r.Free + r.reserve() + ext4.MinSize }
