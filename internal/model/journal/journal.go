// Package journal defines a sandbox's journal: a file of the caller's, in which the guard and the
// git helper record what the sandbox changes in its workspace. By comparing it with the workspace,
// the caller can tell those changes from anybody else's. The package is pure.
//
// A journal is Header and then one line for each Record. Each line is appended with one write.
package journal

import (
	"bufio"
	"errors"
	"fmt"
	"io"
	"strconv"
	"strings"
)

// Header starts a journal. The supervisor writes it.
const Header = "cordon-journal 1\n"

// MaxBytes is the most that the guard writes. It then writes a record of the kind Full, and stops.
const MaxBytes = 256 << 20

// Kind is a record's first character.
type Kind byte

const (
	// Guarded says that the guard is recording. A journal without it lacks the changes to files.
	Guarded Kind = 'g'
	// Call is a system call, with a Change for each name that it concerned.
	Call Kind = 'c'
	// Write is a write to an open file. Its one Change has only After.
	Write Kind = 'w'
	// Close is as Write, for a file that has then been closed.
	Close Kind = 'x'
	// Full says that later changes are missing.
	Full Kind = 'f'
	// Synced says that the sandbox has changed parts of a git directory through the git mode sync. Each Change
	// has only a Path: the first is the git directory's on the host, and the others are refs, "index" or "config".
	// One with no others ends each round of sync.
	Synced Kind = 's'
	// Outside is as Synced, for parts that somebody else has changed.
	Outside Kind = 'o'
)

// Version is a state of a file that any edit changes, and a rename does not. The zero value means no file.
type Version struct {
	Inode uint64
	Mode  uint32
	// Size and Mtime are 0 for a directory. Mtime is in nanoseconds.
	Size, Mtime int64
}

// NewVersion returns the version of a file with these attributes.
func NewVersion(inode uint64, mode uint32, size, mtime int64) Version {
	const typeBits, directory = 0o170000, 0o040000
	if mode&typeBits == directory {
		size, mtime = 0, 0
	}
	return Version{inode, mode, size, mtime}
}

// Change is what one name held before and after a call. Path is relative to the workspace.
type Change struct {
	Path          string
	Before, After Version
}

// Record is one line.
type Record struct {
	Kind    Kind
	Changes []Change
}

// GitRecord returns a record of the kind Synced or Outside.
func GitRecord(kind Kind, gitDir string, names ...string) Record {
	r := Record{kind, []Change{{Path: gitDir}}}
	for _, name := range names {
		r.Changes = append(r.Changes, Change{Path: name})
	}
	return r
}

// Append adds the record's line to a buffer. Each Change is a tab, a quoted path and eight numbers.
func (r Record) Append(line []byte) []byte {
	line = append(line, byte(r.Kind))
	for _, c := range r.Changes {
		line = strconv.AppendQuote(append(line, '\t'), c.Path)
		for _, v := range [...]Version{c.Before, c.After} {
			for _, n := range [...]int64{int64(v.Inode), int64(v.Mode), v.Size, v.Mtime} { //nolint:gosec // parseChange converts it back.
				line = strconv.AppendInt(append(line, ' '), n, 10)
			}
		}
	}
	return append(line, '\n')
}

// Read calls visit with each record. It fails unless the journal is whole, apart from a last line that was cut short.
func Read(r io.Reader, visit func(Record)) error {
	lines := bufio.NewReader(r)
	missing := errors.New("the sandbox kept no journal")
	if first, _ := lines.ReadString('\n'); first != Header {
		return missing
	}
	for {
		line, err := lines.ReadString('\n')
		if errors.Is(err, io.EOF) {
			return missing
		} else if err != nil {
			return err
		}
		record := Record{Kind: Kind(line[0])}
		for _, field := range strings.Split(line[:len(line)-1], "\t")[1:] {
			change, err := parseChange(field)
			if err != nil {
				return fmt.Errorf("the sandbox's journal is damaged: %w", err)
			}
			record.Changes = append(record.Changes, change)
		}
		if record.Kind == Full {
			return errors.New("the sandbox's journal was full")
		}
		if record.Kind == Guarded {
			missing = nil
		}
		visit(record)
	}
}

func parseChange(field string) (c Change, err error) {
	quoted, _ := strconv.QuotedPrefix(field) // Unquote fails too.
	if c.Path, err = strconv.Unquote(quoted); err != nil {
		return c, err
	}
	var n [8]int64
	words := strings.Fields(field[len(quoted):])
	if len(words) != len(n) {
		return c, strconv.ErrSyntax
	}
	for i, word := range words {
		if n[i], err = strconv.ParseInt(word, 10, 64); err != nil {
			return c, err
		}
	}
	c.Before, c.After = Version{uint64(n[0]), uint32(n[1]), n[2], n[3]}, Version{uint64(n[4]), uint32(n[5]), n[6], n[7]} //nolint:gosec // As Append wrote them.
	return c, nil
}
