package gitdir

import (
	"cmp"
	"crypto/sha1" //nolint:gosec // It is the checksum of git's format.
	"crypto/sha256"
	"encoding/binary"
	"slices"
	"strings"
)

// Skip sets an entry's skip-worktree bit, with which git neither reads nor writes its file.
func (e *IndexEntry) Skip() { e.extendedFlags |= skipWorktree }

// Skipped reports whether an entry's skip-worktree bit is set.
func (e *IndexEntry) Skipped() bool { return e.extendedFlags&skipWorktree != 0 }

// keptExtensions returns the extensions that Encode writes. The others describe the layout
// of the original file, or are caches of the host's worktree.
func keptExtensions() []string { return []string{"TREE", "REUC", "sdir"} }

// Encode returns the index as one file of version 3.
func (x Index) Encode() []byte {
	const nameBits = 0xfff
	entries := slices.SortedFunc(slices.Values(x.Entries), func(a, b IndexEntry) int {
		return cmp.Or(strings.Compare(a.Path, b.Path), cmp.Compare(a.flags&stageBits, b.flags&stageBits))
	})
	out := binary.BigEndian.AppendUint32([]byte("DIRC\x00\x00\x00\x03"), uint32(len(entries))) //nolint:gosec // maxIndexBytes bounds it.
	for _, e := range entries {
		start := len(out)
		flags := e.flags&^(nameBits|extendedBit) | uint16(min(len(e.Path), nameBits)) //nolint:gosec // It has 12 bits.
		out = append(out, e.statAndID...)
		if e.extendedFlags == 0 {
			out = binary.BigEndian.AppendUint16(out, flags)
		} else {
			out = binary.BigEndian.AppendUint16(binary.BigEndian.AppendUint16(out, flags|extendedBit), e.extendedFlags)
		}
		out = append(out, e.Path...)
		out = append(out, make([]byte, 8-(len(out)-start)%8)...)
	}
	for _, name := range keptExtensions() {
		if data, ok := x.extensions[name]; ok {
			out = append(binary.BigEndian.AppendUint32(append(out, name...), uint32(len(data))), data...) //nolint:gosec // It was read as 32 bits.
		}
	}
	checksum := sha1.New() //nolint:gosec // As above.
	if x.sha256 {
		checksum = sha256.New()
	}
	checksum.Write(out)
	return checksum.Sum(out)
}
