// Package ext4 writes an empty ext4 filesystem into a file, and grows one. It is pure, and needs
// no privilege. Offsets and flags are those of the kernel's
// Documentation/filesystems/ext4.
//
// All metadata lies at the start, with no backup copies, so that a filesystem of
// any size takes a few small writes:
//
//	superblock, group descriptors, block bitmaps, inode bitmaps, inode tables,
//	the root directory, lost+found, the journal
package ext4

import (
	"crypto/rand"
	"encoding/binary"
	"fmt"
	"io"
	"time"
)

const (
	// BlockSize is the unit of allocation, in bytes.
	BlockSize = 4096
	// MinSize is the size of the smallest filesystem.
	MinSize = 8 << 20
	// MaxSize is the size of the largest.
	MaxSize = 1 << 40

	groupBlocks    = 8 * BlockSize
	descriptorSize = 32
	inodeSize      = 256
	// extraInodeSize makes room for nanoseconds and birth times.
	extraInodeSize = 32
	inodesPerBlock = BlockSize / inodeSize
	// blocksPerInode suits source trees, whose files are small.
	blocksPerInode = 2
	// journalBlocks is the least that the kernel takes.
	journalBlocks = 1024

	rootInode, journalInode, lostInode = 2, 8, 11
	// The flags of a group.
	inodesUnused, blocksUnused, tableZeroed = 0x1, 0x2, 0x4
)

// layout has a filesystem's counts, and the block at which each of its parts starts.
type layout struct {
	blocks, groups, groupInodes             int
	blockBitmaps, inodeBitmaps, inodeTables int
	root, lost, journal, free               int
}

func layOut(size int64) (l layout) {
	l.blocks = int(size / BlockSize)
	l.groups = (l.blocks + groupBlocks - 1) / groupBlocks
	l.groupInodes = min(l.blocks, groupBlocks) / blocksPerInode / inodesPerBlock * inodesPerBlock
	l.blockBitmaps = 1 + (l.groups*descriptorSize+BlockSize-1)/BlockSize
	l.inodeBitmaps = l.blockBitmaps + l.groups
	l.inodeTables = l.inodeBitmaps + l.groups
	l.root = l.inodeTables + l.groups*l.groupInodes/inodesPerBlock
	l.lost, l.journal = l.root+1, l.root+2
	l.free = l.journal + journalBlocks
	return l
}

// Journal returns the journal's offset and length, in bytes, in a filesystem of that size.
func Journal(size int64) (offset, length int64) {
	return int64(layOut(size).journal) * BlockSize, journalBlocks * BlockSize
}

// Format writes a filesystem of size bytes to image, which must read as zeros.
// Its top directory is root's, with mode 0700.
func Format(image io.WriterAt, size int64) error {
	if size < MinSize || size > MaxSize {
		return fmt.Errorf("a filesystem cannot have %d bytes", size)
	}
	f := formatter{layout: layOut(size), now: int(time.Now().Unix()), content: map[int]record{}}
	_, _ = rand.Read(f.uuid[:]) // documented never to fail
	f.superblock()
	for group := range f.groups {
		f.group(group)
	}
	f.directory(rootInode, f.root, []dirEntry{{rootInode, "."}, {rootInode, ".."}, {lostInode, "lost+found"}})
	f.directory(lostInode, f.lost, []dirEntry{{lostInode, "."}, {rootInode, ".."}})
	f.emptyJournal()
	return f.writeTo(image)
}

func (f *formatter) writeTo(image io.WriterAt) error {
	for number, block := range f.content {
		if _, err := image.WriteAt(block, int64(number)*BlockSize); err != nil {
			return err
		}
	}
	return nil
}

// record is a structure on disk, with little-endian fields.
type record []byte

func (r record) put16(offset, value int) { binary.LittleEndian.PutUint16(r[offset:], uint16(value)) } //nolint:gosec // MaxSize bounds it.
func (r record) put32(offset, value int) { binary.LittleEndian.PutUint32(r[offset:], uint32(value)) } //nolint:gosec // MaxSize bounds it.

// setBits marks a range of a bitmap as used.
func (r record) setBits(from, until int) {
	for bit := from; bit < until; bit++ {
		r[bit/8] |= 1 << (bit % 8)
	}
}

type formatter struct {
	layout
	uuid [16]byte
	now  int
	// content has the blocks that are not all zeros, by number.
	content map[int]record
}

// at returns the bytes from offset after the start of block to the next block boundary. offset may
// be larger than a block.
func (f *formatter) at(block, offset int) record {
	block += offset / BlockSize
	if f.content[block] == nil {
		f.content[block] = make(record, BlockSize)
	}
	return f.content[block][offset%BlockSize:]
}

func (f *formatter) superblock() {
	const (
		hasJournal, extAttr, dirIndex, sparseSuper2 = 0x4, 0x8, 0x20, 0x200
		fileType, extents, flexGroups               = 0x2, 0x40, 0x200
		sparseSuper, largeFile, hugeFile            = 0x1, 0x2, 0x8
		groupChecksums, dirNlink, extraIsize        = 0x10, 0x20, 0x40
		userXattr, acl                              = 0x4, 0x8
	)
	s := f.at(0, 1024)
	s.put32(0x00, f.groups*f.groupInodes)
	s.put32(0x04, f.blocks)
	s.put32(0x0C, f.blocks-f.free)
	s.put32(0x10, f.groups*f.groupInodes-lostInode)
	s.put32(0x18, 2) // a block is 1024 << 2 bytes
	s.put32(0x1C, 2) // and so is a cluster
	s.put32(0x20, groupBlocks)
	s.put32(0x24, groupBlocks)
	s.put32(0x28, f.groupInodes)
	s.put16(0x36, 0xFFFF) // no number of mounts calls for a check
	s.put16(0x38, 0xEF53) // the magic number
	s.put16(0x3A, 1)      // it is clean
	s.put16(0x3C, 2)      // an error makes it read-only
	s.put32(0x4C, 1)      // the revision
	s.put32(0x54, lostInode)
	s.put16(0x58, inodeSize)
	s.put32(0x5C, hasJournal|extAttr|dirIndex|sparseSuper2)
	s.put32(0x60, fileType|extents|flexGroups)
	s.put32(0x64, sparseSuper|largeFile|hugeFile|groupChecksums|dirNlink|extraIsize)
	copy(s[0x68:], f.uuid[:])
	s.put32(0xE0, journalInode)
	_, _ = rand.Read(s[0xEC:0xFC]) // the seed of the directories' hashes
	s[0xFC] = 1                    // which are half MD4
	s.put32(0x160, 2)              // of unsigned characters
	s.put32(0x100, userXattr|acl)
	s.put16(0x15C, extraInodeSize)
	s.put16(0x15E, extraInodeSize)
	s[0x174] = 4 // 1 << 4 groups are allocated from as one
	for _, offset := range []int{0x30, 0x40, 0x108} {
		s.put32(offset, f.now) // when it was written, checked and made
	}
}

// group writes a group's descriptor, and its bitmaps unless they are empty.
func (f *formatter) group(number int) {
	first := number * groupBlocks
	blocks := min(f.blocks-first, groupBlocks)
	used := min(max(f.free-first, 0), blocks)
	if used > 0 || blocks < groupBlocks {
		bitmap := f.at(f.blockBitmaps+number, 0)
		bitmap.setBits(0, used)
		bitmap.setBits(blocks, groupBlocks)
	}
	freeInodes, directories, flags := f.groupInodes, 0, inodesUnused|tableZeroed
	if number == 0 {
		freeInodes, directories, flags = f.groupInodes-lostInode, 2, tableZeroed
		bitmap := f.at(f.inodeBitmaps, 0)
		bitmap.setBits(0, lostInode)
		bitmap.setBits(f.groupInodes, groupBlocks)
	}
	d := f.at(1, number*descriptorSize)
	d.put32(0x00, f.blockBitmaps+number)
	d.put32(0x04, f.inodeBitmaps+number)
	d.put32(0x08, f.inodeTables+number*f.groupInodes/inodesPerBlock)
	d.put16(0x0C, blocks-used)
	d.put16(0x0E, freeInodes)
	d.put16(0x10, directories)
	d.put16(0x12, flags)
	d.put16(0x1C, freeInodes) // how many at the table's end have never been used
	f.checksum(d, number)
}

// checksum completes the descriptor of a group.
func (f *formatter) checksum(d record, number int) {
	seed := append(record(nil), f.uuid[:]...)
	seed = append(seed, 0, 0, 0, 0)
	seed.put32(len(f.uuid), number)
	d.put16(0x1E, crc16(append(seed, d[:0x1E]...)))
}

// crc16 has the polynomial 0x8005, reflected, and starts from all ones.
func crc16(data []byte) int {
	sum := 0xFFFF
	for _, b := range data {
		sum ^= int(b)
		for range 8 {
			sum = sum>>1 ^ (sum&1)*0xA001
		}
	}
	return sum
}

// inode writes an inode that root owns, and whose content is one extent.
func (f *formatter) inode(number, mode, links, start, blocks int) {
	const hasExtents = 0x80000
	i := f.at(f.inodeTables, (number-1)*inodeSize)
	i.put16(0x00, mode)
	i.put32(0x04, blocks*BlockSize)
	for _, offset := range []int{0x08, 0x0C, 0x10} {
		i.put32(offset, f.now)
	}
	i.put16(0x1A, links)
	i.put32(0x1C, blocks*BlockSize/512)
	i.put32(0x20, hasExtents)
	i.put16(0x80, extraInodeSize)
	tree := i[0x28:]
	tree.put16(0, 0xF30A) // the magic number
	tree.put16(2, 1)      // one extent
	tree.put16(4, 4)      // of the four that fit
	tree.put16(16, blocks)
	tree.put32(20, start)
}

type dirEntry struct {
	inode int
	name  string
}

// directory writes a directory's inode and its one block. Every entry must be a directory.
func (f *formatter) directory(inode, block int, entries []dirEntry) {
	const isDirectory = 2
	f.inode(inode, 0o040700, len(entries), block, 1)
	rest := f.at(block, 0)
	for n, entry := range entries {
		length := 8 + (len(entry.name)+3)&^3
		if n == len(entries)-1 {
			length = len(rest)
		}
		rest.put32(0, entry.inode)
		rest.put16(4, length)
		rest.put16(6, isDirectory<<8|len(entry.name))
		copy(rest[8:], entry.name)
		rest = rest[length:]
	}
}

func (f *formatter) emptyJournal() {
	f.inode(journalInode, 0o100600, 1, f.journal, journalBlocks)
	j := f.at(f.journal, 0)
	for offset, value := range map[int]uint32{
		0x00: 0xC03B3998, // the magic number
		0x04: 4,          // a superblock, of version 2
		0x0C: BlockSize,
		0x10: journalBlocks,
		0x14: 1, // the log's first block
		0x18: 1, // the first transaction
		0x40: 1, // one filesystem uses it
	} {
		binary.BigEndian.PutUint32(j[offset:], value)
	}
	copy(j[0x30:], f.uuid[:])
}
