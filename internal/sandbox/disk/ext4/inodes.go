package ext4

import "io"

// An inode table takes a 32nd of its group, and the kernel may write to any table that has a free inode.
// A group that has never had an inode can be closed, by a descriptor that says that it has none free. The
// kernel then leaves its table alone. Checkers take that for a wrong count, so it lasts only for one mount.

// A Range is some bytes of an image.
type Range struct{ Start, Length int64 }

// TableSize is the size of the inode table of a whole group.
const TableSize = groupBlocks / blocksPerInode * inodeSize

// LimitInodes leaves a growing filesystem, which must not be mounted, with open tables for at least free
// more inodes, as far as it has them, and closes the others. It returns the closed tables, each with the bitmap before it. It can be interrupted.
func LimitInodes(image File, free int) (closed []Range, _ error) {
	f, descriptors, err := readDescriptors(image)
	if err != nil {
		return nil, err
	}
	for _, d := range descriptors {
		if d[0x12]&inodesUnused == 0 {
			free -= d.get16(0x0E)
		}
	}
	changed, total := false, 0
	for number, d := range descriptors {
		count := d.get16(0x0E)
		if d[0x12]&inodesUnused != 0 && free > 0 {
			count, free = f.groupInodes, free-f.groupInodes
		} else if d[0x12]&inodesUnused != 0 {
			count, closed = 0, append(closed, Range{int64(d.get32(0x04)) * BlockSize, BlockSize + int64(f.groupInodes)*inodeSize})
		}
		changed, total = changed || count != d.get16(0x0E), total+count
		d.put16(0x0E, count)
		f.checksum(d, number)
	}
	if !changed {
		return closed, nil
	}
	f.at(0, 1024).put32(0x10, total)
	return closed, f.writeTo(image)
}

// UsedTables returns how many of a growing filesystem's inode tables cannot be closed.
func UsedTables(image io.ReaderAt) (n int, _ error) {
	_, descriptors, err := readDescriptors(image)
	for _, d := range descriptors {
		if d[0x12]&inodesUnused == 0 {
			n++
		}
	}
	return n, err
}

// readDescriptors returns each group's descriptor, as a part of the content of a formatter that has the superblock too.
func readDescriptors(image io.ReaderAt) (f formatter, descriptors []record, err error) {
	first, err := readBlock(image, 0)
	s := first[1024:]
	f = formatter{layout: layout{blocks: s.get32(0x04), groupInodes: s.get32(0x28)}, uuid: [16]byte(s[0x68:]), content: map[int]record{0: first}}
	for number := 0; number*groupBlocks < f.blocks && err == nil; number++ {
		block, offset := descriptorAt(number)
		if offset == 0 {
			f.content[block], err = readBlock(image, block)
		}
		descriptors = append(descriptors, f.at(block, offset))
	}
	return f, descriptors, err
}

func (r record) get16(offset int) int { return int(r[offset]) | int(r[offset+1])<<8 }
