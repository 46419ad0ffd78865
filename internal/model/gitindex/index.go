// Package gitindex parses, edits and encodes git's index, which a workload may have written.
// It opens no file.
package gitindex

import (
	"cmp"
	"encoding/binary"
	"encoding/hex"
	"errors"
	"slices"
	"strconv"
	"strings"
	"time"

	"golang.org/x/sys/unix"
)

// MaxBytes is the size of the largest index that should be read.
const MaxBytes = 256 << 20

// The bits of an entry's flags, and of its extended flags.
const (
	extendedBit  = 0x4000
	stageBits    = 0x3000
	skipWorktree = 0x4000
	intentToAdd  = 0x2000
)

// The offsets of an entry's fields. Its object's id follows statBytes.
const (
	modifiedAt = 8
	modeAt     = 24
	sizeAt     = 36
	statBytes  = 40
)

var errBadIndex = errors.New("its index is damaged, or of an unknown version")

// Entry is what the index says of a path. The path has not been checked.
type Entry struct {
	Path string
	// The remaining fields are kept as they were read, for Encode.
	statAndID            string
	flags, extendedFlags uint16
}

func (e Entry) field(at int) uint32 {
	return binary.BigEndian.Uint32([]byte(e.statAndID[at : at+4]))
}

// ID returns the id of the entry's object.
func (e Entry) ID() string { return hex.EncodeToString([]byte(e.statAndID[statBytes:])) }

// Mode returns the entry's mode, as a tree has it.
func (e Entry) Mode() uint32 { return e.field(modeAt) }

// Regular reports whether the entry is a regular file.
func (e Entry) Regular() bool { return e.Mode()&unix.S_IFMT == unix.S_IFREG }

// Submodule reports whether the entry names a commit.
func (e Entry) Submodule() bool { return e.Mode()&unix.S_IFMT == unix.S_IFDIR|unix.S_IFLNK }

// Merged reports whether the entry has no conflict.
func (e Entry) Merged() bool { return e.flags&stageBits == 0 }

// Size returns the low bits of the file's size, as git last saw it. 0 may also mean that git is unsure.
func (e Entry) Size() uint32 { return e.field(sizeAt) }

// Modified returns the file's time, as git last saw it.
func (e Entry) Modified() time.Time {
	return time.Unix(int64(e.field(modifiedAt)), int64(e.field(modifiedAt+4)%1e9))
}

// compareEntries is the order of an index: by path, and then by stage.
func compareEntries(a, b Entry) int {
	if order := strings.Compare(a.Path, b.Path); order != 0 {
		return order
	}
	return cmp.Compare(a.flags&stageBits, b.flags&stageBits)
}

// Index is a worktree's index.
type Index struct {
	// Entries are in git's order.
	Entries []Entry
	// Modified is the time of the index's file. It is zero if there is no file.
	Modified   time.Time
	version    uint32
	extensions map[string]string
	sha256     bool
}

// Empty returns an index with no entries.
func Empty(sha256 bool) Index { return Index{sha256: sha256} }

// Parse parses the text of an index file. If the index is split, readBeside is asked for another file of its directory.
func Parse(text string, sha256 bool, readBeside func(name string) (string, error)) (x Index, err error) {
	x.sha256 = sha256
	if err := x.parse(text); err != nil {
		return Index{sha256: sha256}, err
	}
	if link := x.extensions["link"]; len(link) > x.idBytes() {
		err = x.joinShared(link, readBeside)
	}
	for i := 1; i < len(x.Entries) && err == nil; i++ {
		if compareEntries(x.Entries[i-1], x.Entries[i]) >= 0 {
			err = errBadIndex
		}
	}
	if err != nil {
		return Index{sha256: sha256}, err
	}
	return x, nil
}

// Tree returns the id of the tree that has the entries, if git has noted it in the index, and otherwise "".
func (x Index) Tree() string {
	in := indexReader{rest: x.extensions["TREE"]}
	name := in.name()
	entries, _, _ := strings.Cut(in.take(strings.IndexByte(in.rest, '\n')), " ")
	in.take(1)
	if id := in.take(x.idBytes()); in.err == nil && name == "" && entries == strconv.Itoa(len(x.Entries)) {
		return hex.EncodeToString([]byte(id))
	}
	return ""
}

func (x *Index) idBytes() int {
	if x.sha256 {
		return 32
	}
	return 20
}

// joinShared completes a split index, which lists only how it differs from a shared one.
func (x *Index) joinShared(link string, readBeside func(name string) (string, error)) error {
	text, err := readBeside("sharedindex." + hex.EncodeToString([]byte(link[:x.idBytes()])))
	shared := Index{sha256: x.sha256}
	if err == nil {
		err = shared.parse(text)
	}
	if err != nil {
		return err
	}
	in := indexReader{rest: link[x.idBytes():]}
	deleted, replaced := in.bitmap(len(shared.Entries)), in.bitmap(len(shared.Entries))
	var all []Entry
	for i, entry := range shared.Entries {
		if replaced[i] && len(x.Entries) > 0 {
			x.Entries[0].Path = entry.Path
			entry, x.Entries = x.Entries[0], x.Entries[1:]
		}
		if !deleted[i] {
			all = append(all, entry)
		}
	}
	x.Entries = append(all, x.Entries...)
	slices.SortFunc(x.Entries, compareEntries)
	return in.err
}

// parse reads an index of version 2 to 4. It keeps the link extension and the keptExtensions.
func (x *Index) parse(text string) error {
	in := indexReader{rest: text}
	signature, version, count := in.take(4), in.number(), int(in.number())
	fixedBytes := statBytes + x.idBytes()
	if signature != "DIRC" || version < 2 || version > 4 || count > len(text)/fixedBytes {
		return errBadIndex
	}
	x.version, x.Entries, x.extensions = version, make([]Entry, 0, count), map[string]string{}
	for name := ""; count > 0; count-- {
		start := len(in.rest)
		e := Entry{statAndID: in.take(fixedBytes), flags: binary.BigEndian.Uint16([]byte(in.take(2)))}
		if e.flags&extendedBit != 0 {
			e.extendedFlags = binary.BigEndian.Uint16([]byte(in.take(2)))
		}
		if version == 4 {
			name = name[:len(name)-in.offset(len(name))] + in.name()
		} else {
			name = in.name()
			in.take((len(in.rest) - start) & 7)
		}
		if len(name) > unix.PathMax || in.err != nil {
			return errBadIndex
		}
		e.Path = name
		x.Entries = append(x.Entries, e)
	}
	for in.err == nil && len(in.rest) > x.idBytes() {
		switch signature, data := in.take(4), in.take(int(in.number())); {
		case signature == "link" || slices.Contains(keptExtensions(), signature):
			x.extensions[signature] = data
		case signature[0] < 'A' || signature[0] > 'Z':
			// Only an extension that begins with a capital may be passed over.
			return errBadIndex
		}
	}
	return in.err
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
