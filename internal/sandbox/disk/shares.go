package disk

import "github.com/cordon/cordon/internal/sandbox/disk/ext4"

const (
	// leastShare is the free space that a shared disk is never left without, while it has any.
	leastShare = 8 << 20
	// lookAhead is for how many seconds of its writing a disk is given room.
	lookAhead = 2
	// tableInodes is how many inodes one table has.
	tableInodes = 16 << 10
)

// shares divides a caller's room among its shared disks. Its figures are in bytes.
type shares struct {
	// spare is what the caller may yet take, and what is free on those disks.
	spare int64
	// disks counts them, and busy those whose sandboxes are in use.
	disks, busy int64
}

// free returns the free space that a disk should have. rate is what it has lately written in a second.
//
// The idle disks together get a quarter of what is spare and the busy ones half, so that a
// launch or a fast writer seldom has to wait for room to be taken back.
func (s shares) free(busy bool, rate int64) int64 {
	share := s.spare / 4 / max(s.disks, 1)
	if busy {
		share = s.spare / 2 / max(s.busy, 1)
	}
	return max(min(max(share, min(rate*lookAhead, s.spare/2)), Headroom), leastShare)
}

// tables returns how many empty inode tables a disk of size bytes is to have for its run.
//
// Those cannot be taken back. The first disks get all that they have, and each later one fewer, down
// to a number that leaves room for hundreds more.
func (s shares) tables(size int64) int64 {
	return min(max(s.spare/24/s.disks, s.spare/1024, min(s.spare/64, 4*ext4.TableSize), ext4.TableSize)/ext4.TableSize, size/ext4.GroupSize+1)
}

// overhead returns the most that a disk of size bytes needs beside its files and its free space: the
// journal, the bitmaps, that many tables, and the blocks that ext4 gives to no file.
func overhead(size, tables int64) int64 {
	_, journal := ext4.Journal(ext4.MinSize)
	return journal + (size/ext4.GroupSize+1)*4*ext4.BlockSize + min(tables*ext4.TableSize, size/32+ext4.TableSize) + Sizing{Size: size}.reserve()
}
