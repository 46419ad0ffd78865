package disk

import (
	"cmp"

	"github.com/cordon/cordon/internal/sandbox/disk/ext4"
)

// MinSize and MaxSize bound the size of an image.
const (
	MinSize = ext4.MinSize
	MaxSize = ext4.MaxSize
)

const (
	defaultSize  = 16 << 30
	defaultTotal = 64 << 30
	// defaultSizeInMemory is for a host filesystem whose space is RAM.
	defaultSizeInMemory = 512 << 20
	// leastToJoin is the free space that an image needs to take another sandbox.
	leastToJoin = 1 << 20
)

// Limits bound one caller's images. A limit of 0 means a default that is derived from the host's
// free space.
type Limits struct {
	// Size is the size of each image, and Total bounds the space that all of them take.
	Size, Total int64
	// Enough, unless it is 0, bounds an image whose size the operator has left open.
	Enough int64
	// outside is the part of Total that lasting images take.
	outside int64
}

// space has the figures that decide which image a caller's next sandbox gets.
type space struct {
	// free is the host's free space, and inMemory says that it is RAM.
	free     int64
	inMemory bool
	// held is what the caller's images take on the host.
	held int64
	// emptiest is the free space of the caller's emptiest image that is in use.
	emptiest int64
}

// choose returns the size for a new image. If the size is 0, join says whether the sandbox can
// share the emptiest image instead.
//
// By default a caller holds no more than it leaves free, and an image takes half
// of what the caller may still have. So each caller leaves space for the next. Once
// a new image would be much smaller than what is free in another, sandboxes share:
// hundreds then fit, and any one of them can still write a lot.
func (r space) choose(limits Limits) (size int64, join bool) {
	total := cmp.Or(limits.Total, min(defaultTotal, (r.free+r.held)/2))
	left := min(total-r.held, r.free-r.free/8)
	size = min(max(left/2, MinSize), defaultSize)
	if r.inMemory {
		size = min(size, defaultSizeInMemory)
	}
	size = min(cmp.Or(limits.Size, size), left) / ext4.BlockSize * ext4.BlockSize
	if size >= MinSize && size >= r.emptiest/2 {
		if limits.Size == 0 {
			size = min(size, cmp.Or(limits.Enough, size))
		}
		return size, false
	}
	return 0, r.emptiest >= leastToJoin
}
