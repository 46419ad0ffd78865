package gitindex

import (
	"crypto/sha1" //nolint:gosec // It is the checksum of git's format.
	"crypto/sha256"
	"encoding/binary"
	"slices"
)

// keptExtensions returns the extensions that Encode writes. The others describe the layout
// of the original file, or are caches of the host's worktree.
func keptExtensions() []string { return []string{"TREE", "REUC", "sdir"} }

// Encode returns the index as one file. It has version 4 if it was read as that, and otherwise the lowest that fits.
func (x Index) Encode() []byte {
	const nameBits, overhead = 0xfff, 12
	version, size := uint32(2), 64
	for _, e := range x.Entries {
		if size += len(e.statAndID) + len(e.Path) + overhead; e.extendedFlags != 0 {
			version = 3
		}
	}
	for _, data := range x.extensions {
		size += len(data) + overhead
	}
	if x.version == 4 {
		version = 4
	}
	out := binary.BigEndian.AppendUint32(append(make([]byte, 0, size), "DIRC"...), version)
	out = binary.BigEndian.AppendUint32(out, uint32(len(x.Entries))) //nolint:gosec // MaxBytes bounds it.
	previous := ""
	for _, e := range x.Entries {
		start := len(out)
		flags := e.flags&^(nameBits|extendedBit) | uint16(min(len(e.Path), nameBits)) //nolint:gosec // It has 12 bits.
		out = append(out, e.statAndID...)
		if e.extendedFlags == 0 {
			out = binary.BigEndian.AppendUint16(out, flags)
		} else {
			out = binary.BigEndian.AppendUint16(binary.BigEndian.AppendUint16(out, flags|extendedBit), e.extendedFlags)
		}
		if version == 4 {
			out, previous = appendName(out, previous, e.Path), e.Path
		} else {
			out = append(out, e.Path...)
			out = append(out, make([]byte, 8-(len(out)-start)%8)...)
		}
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

// appendName appends a path as version 4 has it: how many bytes to take off the previous path, and what to add.
func appendName(out []byte, previous, name string) []byte {
	shared := 0
	for shared < min(len(previous), len(name)) && previous[shared] == name[shared] {
		shared++
	}
	strip, at := len(previous)-shared, len(out)
	out = append(out, byte(strip&0x7f))
	for strip >>= 7; strip > 0; strip >>= 7 {
		strip--
		out = slices.Insert(out, at, byte(0x80|strip&0x7f))
	}
	return append(append(out, name[shared:]...), 0)
}
