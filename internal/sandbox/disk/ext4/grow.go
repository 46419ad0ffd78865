package ext4

import (
	"encoding/binary"
	"errors"
	"io"
	"math/bits"
)

// A growing filesystem starts as one group that Format has written. Each further group begins with
// its own inode bitmap and table, and with the feature meta_bg the group descriptors are spread
// over the groups too. So growth moves nothing. The block bitmaps of the groups that one growth adds
// lie together in the first of them: a file that spans the groups then takes one write, and not one each.

const (
	// GroupSize is the size of a block group, and the most that Format may be given before Grow.
	GroupSize = groupBlocks * BlockSize

	groupsPerDescriptorBlock = BlockSize / descriptorSize
	// rootBlocks are kept for root, so that it can make mount points in a full filesystem.
	rootBlocks = 64
)

// File is an image that can be changed in place.
type File interface {
	io.ReaderAt
	io.WriterAt
	Sync() error
}

func (r record) get32(offset int) int { return int(binary.LittleEndian.Uint32(r[offset:])) }

func readBlock(image io.ReaderAt, number int) (record, error) {
	block := make(record, BlockSize)
	_, err := image.ReadAt(block, int64(number)*BlockSize)
	return block, err
}

// Fit rounds a size down to one that Grow accepts: whole blocks, and no last group too small for its metadata.
func Fit(size int64) int64 {
	if rest := size % GroupSize; rest < MinSize {
		return size - rest
	}
	return size - size%BlockSize
}

// Free returns the free bytes of a filesystem that is not mounted. usable is less if few inodes are free.
func Free(image io.ReaderAt) (free, usable int64, err error) {
	first, err := readBlock(image, 0)
	blocks, inodes := first.get32(1024+0x0C), first.get32(1024+0x10)
	return int64(blocks) * BlockSize, int64(min(blocks, inodes*blocksPerInode)) * BlockSize, err
}

// Grow extends a growing filesystem to size, which comes from Fit. The new part of the image must
// read as zeros. If Grow is interrupted, it must be called again with the same size before a mount.
// It leaves a filesystem as it is if that is mounted, or its journal has yet to be replayed.
func Grow(image File, size int64) error {
	const needsRecovery, metaGroups = 0x4, 0x10
	first, err := readBlock(image, 0)
	s := first[1024:]
	from, until, features := s.get32(0x04), int(size/BlockSize), s.get32(0x60)
	if err != nil || features&needsRecovery != 0 || until <= from && features&metaGroups != 0 {
		return err
	}
	f := formatter{layout: layout{blocks: until, groupInodes: s.get32(0x28)}, uuid: [16]byte(s[0x68:]), content: map[int]record{}}
	last := (from - 1) / groupBlocks
	if err := f.extendGroup(image, last, from); err != nil {
		return err
	}
	free, groups := s.get32(0x0C)+until-from, max((until+groupBlocks-1)/groupBlocks, last+1)
	for number := last + 1; number < groups; number++ {
		free -= f.addGroup(number, last+1, groups)
	}
	if err := errors.Join(f.writeTo(image), image.Sync()); err != nil {
		return err
	}
	// The superblock comes last: until it is written, a new call repeats all of the above.
	s.put32(0x00, groups*f.groupInodes)
	s.put32(0x04, until)
	s.put32(0x08, rootBlocks)
	s.put32(0x0C, free)
	s.put32(0x10, s.get32(0x10)+(groups-last-1)*f.groupInodes)
	s.put32(0x60, features|metaGroups)
	s.put32(0x248, 0) // the kernel counts the metadata's blocks again
	if _, err := image.WriteAt(first, 0); err != nil {
		return err
	}
	return image.Sync()
}

// descriptorAt returns the block and the offset of a group's descriptor in a growing filesystem.
func descriptorAt(group int) (block, offset int) {
	index := group % groupsPerDescriptorBlock
	return max((group-index)*groupBlocks, 1), index * descriptorSize
}

// extendGroup adds the blocks from the filesystem's old end on to its last group.
func (f *formatter) extendGroup(image io.ReaderAt, number, oldEnd int) (err error) {
	block, offset := descriptorAt(number)
	if f.content[block], err = readBlock(image, block); err != nil {
		return err
	}
	d := f.at(block, offset)
	bitmap, err := readBlock(image, d.get32(0x00))
	f.content[d.get32(0x00)] = bitmap
	for first, at := number*groupBlocks, oldEnd; at < min(f.blocks, first+groupBlocks); at++ {
		bitmap[(at-first)/8] &^= 1 << (at % 8)
	}
	free := groupBlocks
	for _, b := range bitmap {
		free -= bits.OnesCount8(b)
	}
	d.put16(0x0C, free)
	f.checksum(d, number)
	return err
}

// afterDescriptors returns the first block of a group that is not for descriptors, or for a copy of them.
func afterDescriptors(number int) int {
	if index := number % groupsPerDescriptorBlock; index <= 1 || index == groupsPerDescriptorBlock-1 {
		return number*groupBlocks + 1
	}
	return number * groupBlocks
}

// addGroup writes an empty group, which is one of those from one number until another. It
// returns how many of its blocks are metadata.
func (f *formatter) addGroup(number, from, until int) (used int) {
	first, flags := number*groupBlocks, inodesUnused|blocksUnused|tableZeroed
	blocks, bitmap, inodeBitmap := min(f.blocks-first, groupBlocks), afterDescriptors(from)+number-from, afterDescriptors(number)
	if number == from {
		inodeBitmap += until - from
	}
	used = inodeBitmap - first + 1 + f.groupInodes/inodesPerBlock
	// The kernel works out the bitmap of an unused group. The last group must have a real one, and so must one with others' bitmaps.
	if number == from || first+blocks == f.blocks {
		flags &^= blocksUnused
		f.at(bitmap, 0).setBits(0, used)
		f.at(bitmap, 0).setBits(blocks, groupBlocks)
	}
	d := f.at(descriptorAt(number))
	d.put32(0x00, bitmap)
	d.put32(0x04, inodeBitmap)
	d.put32(0x08, inodeBitmap+1)
	d.put16(0x0C, blocks-used)
	d.put16(0x0E, f.groupInodes)
	d.put16(0x12, flags)
	d.put16(0x1C, f.groupInodes)
	f.checksum(d, number)
	return used
}

// BlockBitmap returns a bit for each block of a group in a growing filesystem, which is set if the
// block is in use. It returns nil for a group that has never held a file.
func BlockBitmap(image io.ReaderAt, group int) ([]byte, error) {
	block, offset := descriptorAt(group)
	descriptors, err := readBlock(image, block)
	if d := descriptors[offset:]; err == nil && d[0x12]&blocksUnused == 0 {
		return readBlock(image, d.get32(0x00))
	}
	return nil, err
}
