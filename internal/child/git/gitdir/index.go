package gitdir

import (
	"encoding/binary"
	"encoding/hex"
	"errors"
	"slices"
	"strings"

	"golang.org/x/sys/unix"
)

const maxIndexBytes = 256 << 20

// The bits of an entry's flags, and one of its extended flags.
const (
	extendedBit  = 0x4000
	stageBits    = 0x3000
	skipWorktree = 0x4000
)

var errBadIndex = errors.New("its index is damaged, or of an unknown version")

// IndexEntry is what the index says of a path. The path has not been checked.
type IndexEntry struct {
	Path, ID string
	// Regular says that the entry is a regular file, and Merged that it has no conflict.
	Regular, Merged bool
	// Size and Modified are the low bits of the file's size and of its time in
	// seconds, as git last saw them. A Size of 0 may also mean that git is unsure.
	Size, Modified uint32
	// Submodule says that the entry names a commit.
	Submodule bool

	// The remaining fields are kept as they were read, for Encode.
	statAndID            string
	flags, extendedFlags uint16
}

// Index is a worktree's index.
type Index struct {
	// Entries are in no order.
	Entries    []IndexEntry
	extensions map[string]string
	sha256     bool
}

// Index reads the worktree's index.
func (r *Repository) Index() (Index, error) {
	entries, extensions, err := r.readIndex()
	return Index{entries, extensions, r.SHA256()}, err
}

func (r *Repository) readIndex() (_ []IndexEntry, extensions map[string]string, _ error) {
	idBytes := 20
	if r.SHA256() {
		idBytes = 32
	}
	text, err := r.Own.Optional("index", maxIndexBytes)
	if err != nil || text == "" {
		return nil, nil, err
	}
	entries, extensions, err := parseIndex(text, idBytes)
	link := extensions["link"]
	if err != nil || len(link) <= idBytes {
		return entries, extensions, err
	}
	// A split index lists only how it differs from a shared one.
	if text, err = r.Own.Text("sharedindex."+hex.EncodeToString([]byte(link[:idBytes])), maxIndexBytes); err != nil {
		return nil, nil, err
	}
	shared, _, err := parseIndex(text, idBytes)
	if err != nil {
		return nil, nil, err
	}
	in := indexReader{rest: link[idBytes:]}
	deleted, replaced := in.bitmap(len(shared)), in.bitmap(len(shared))
	var all []IndexEntry
	for i, entry := range shared {
		if replaced[i] && len(entries) > 0 {
			entries[0].Path = entry.Path
			entry, entries = entries[0], entries[1:]
		}
		if !deleted[i] {
			all = append(all, entry)
		}
	}
	return append(all, entries...), extensions, in.err
}

// parseIndex reads an index of version 2 to 4. It returns the link extension and the keptExtensions.
func parseIndex(text string, idBytes int) (entries []IndexEntry, extensions map[string]string, err error) {
	in := indexReader{rest: text}
	signature, version, count := in.take(4), in.number(), in.number()
	if signature != "DIRC" || version < 2 || version > 4 {
		return nil, nil, errBadIndex
	}
	for name := ""; count > 0 && in.err == nil; count-- {
		from, start := in.rest, len(in.rest)
		var stat [10]uint32
		for i := range stat {
			stat[i] = in.number()
		}
		id, flags := in.take(idBytes), binary.BigEndian.Uint16([]byte(in.take(2)))
		var extendedFlags uint16
		if flags&extendedBit != 0 {
			extendedFlags = binary.BigEndian.Uint16([]byte(in.take(2)))
		}
		if version == 4 {
			name = name[:len(name)-in.offset(len(name))] + in.name()
		} else {
			name = in.name()
			in.take((len(in.rest) - start) & 7)
		}
		if len(name) > unix.PathMax {
			return nil, nil, errBadIndex
		}
		entries = append(entries, IndexEntry{
			Path: name, ID: hex.EncodeToString([]byte(id)), Regular: stat[6]&unix.S_IFMT == unix.S_IFREG, Merged: flags&stageBits == 0,
			Size: stat[9], Modified: stat[2], Submodule: stat[6]&unix.S_IFMT == unix.S_IFDIR|unix.S_IFLNK,
			statAndID: from[:min(4*len(stat)+idBytes, start)], flags: flags, extendedFlags: extendedFlags,
		})
	}
	extensions = map[string]string{}
	for in.err == nil && len(in.rest) > idBytes {
		if signature, data := in.take(4), in.take(int(in.number())); signature == "link" || slices.Contains(keptExtensions(), signature) {
			extensions[signature] = data
		}
	}
	return entries, extensions, in.err
}

// indexReader reads the fields of an index. Past the end it returns zeros, and sets err.
type indexReader struct {
	rest string
	err  error
}

func (in *indexReader) take(count int) (taken string) {
	if count < 0 || count > len(in.rest) {
		in.rest, in.err = "", errBadIndex
		return "\x00\x00\x00\x00"
	}
	taken, in.rest = in.rest[:count], in.rest[count:]
	return taken
}

func (in *indexReader) number() uint32 { return binary.BigEndian.Uint32([]byte(in.take(4))) }

func (in *indexReader) name() string {
	name := in.take(strings.IndexByte(in.rest, 0))
	in.take(1)
	return name
}

// offset reads a number of variable length, which must be at most limit.
func (in *indexReader) offset(limit int) int {
	for value := 0; value <= limit; value = (value + 1) << 7 {
		next := in.take(1)[0]
		if value |= int(next & 0x7f); next < 0x80 && value <= limit {
			return value
		}
	}
	in.err = errBadIndex
	return 0
}

// bitmap reads count bits in EWAH form: each marker word gives a run of equal
// words, and the number of plain words that follow it.
func (in *indexReader) bitmap(count int) []bool {
	bits := make([]bool, 0, count)
	add := func(word uint64) {
		for i := 0; i < 64 && len(bits) < count; i++ {
			bits = append(bits, word>>i&1 == 1)
		}
	}
	in.number() // How many bits are in use.
	for words, plain := in.number(), uint64(0); words > 0 && in.err == nil; words-- {
		word := uint64(in.number())<<32 | uint64(in.number())
		if plain > 0 {
			plain--
			add(word)
			continue
		}
		for run := word >> 1 & (1<<32 - 1); run > 0 && len(bits) < count; run-- {
			add(-(word & 1))
		}
		plain = word >> 33
	}
	in.number() // Where the last marker is.
	return bits[:count]
}
