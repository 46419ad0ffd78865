// Package record stores what package twoway must remember of one repository, in a file that no
// workload can reach. It runs in the git helper, without root.
package record

import (
	"errors"
	"fmt"
	"maps"
	"os"
	"slices"
	"strconv"
	"strings"

	"github.com/cordon/cordon/internal/child/git/gitdir"
)

const (
	header   = "cordon-sync 1\n"
	maxBytes = 256 << 20
)

// Kind is a sort of item. It has no space.
type Kind string

// Record is the file bases/N.sync: a header, and a line for each item with its kind, its quoted name and its quoted value.
// Beside it, N.index is the agreed index.
type Record struct {
	dir         gitdir.Dir
	name, index string
	items       map[Kind]map[string]string
	dirty       bool
	// stamp is that of the file as it was last read or written.
	stamp gitdir.Stamp
}

// New returns an empty record for the repository with that number.
func New(bases gitdir.Dir, number string) *Record {
	return &Record{dir: bases, name: number + ".sync", index: number + ".index", items: map[Kind]map[string]string{}}
}

// Load reads the file.
func (r *Record) Load() error {
	r.stamp = r.dir.Stamp(r.name)
	text, err := r.dir.Text(r.name, maxBytes)
	if err != nil {
		return err
	}
	text, ok := strings.CutPrefix(text, header)
	if !ok {
		return fmt.Errorf("%s is damaged, or of a later version", r.name)
	}
	for line := range strings.Lines(text) {
		k, rest, _ := strings.Cut(strings.TrimSuffix(line, "\n"), " ")
		quoted, _ := strconv.QuotedPrefix(rest) // Unquote fails too.
		name, nameErr := strconv.Unquote(quoted)
		value, valueErr := strconv.Unquote(strings.TrimPrefix(rest[len(quoted):], " "))
		if errors.Join(nameErr, valueErr) != nil {
			return fmt.Errorf("%s is damaged", r.name)
		}
		r.Set(Kind(k), name, value)
	}
	r.dirty = false
	return nil
}

// Save writes the file if an item has changed. It does not wait for the disk. The host's side is on
// disk first, so an older record only makes a finished update look like one that both sides have made.
func (r *Record) Save() error {
	if !r.dirty {
		return nil
	}
	text := []byte(header)
	for _, k := range slices.Sorted(maps.Keys(r.items)) {
		for name, value := range r.items[k] {
			text = fmt.Appendf(text, "%s %q %q\n", k, name, value)
		}
	}
	err := r.write(r.name, text)
	r.dirty, r.stamp = err != nil, r.dir.Stamp(r.name)
	return err
}

// Stale reports whether another process has saved the file since Load or Save.
func (r *Record) Stale() bool { return !r.stamp.Same(r.dir.Stamp(r.name)) }

// Remove removes the record's files.
func (r *Record) Remove() error { return errors.Join(r.dir.Remove(r.name), r.dir.Remove(r.index)) }

// ReadIndex reads the agreed index.
func (r *Record) ReadIndex(sha256 bool) (gitdir.Index, error) {
	index, err := gitdir.ReadIndex(r.dir, r.index, sha256)
	if err != nil || index.Modified.IsZero() {
		return index, errors.New("there is no record of the index that both had")
	}
	return index, nil
}

// WriteIndex replaces the agreed index.
func (r *Record) WriteIndex(content []byte) error { return r.write(r.index, content) }

func (r *Record) write(name string, content []byte) error {
	temporary := r.name + ".new"
	if err := r.dir.Remove(temporary); err != nil {
		return err
	}
	return r.dir.Swap(name, temporary, false, func(file *os.File) error {
		_, err := file.Write(content)
		return err
	})
}

// Of returns the items of a kind, which the caller must not change.
func (r *Record) Of(k Kind) map[string]string { return r.items[k] }

// Has reports whether there is an item.
func (r *Record) Has(k Kind, name string) bool {
	_, ok := r.items[k][name]
	return ok
}

// Set adds or changes an item.
func (r *Record) Set(k Kind, name, value string) {
	if r.items[k] == nil {
		r.items[k] = map[string]string{}
	}
	if old, ok := r.items[k][name]; !ok || old != value {
		r.items[k][name], r.dirty = value, true
	}
}

// Drop removes an item, if there is one.
func (r *Record) Drop(k Kind, name string) {
	if r.Has(k, name) {
		delete(r.items[k], name)
		r.dirty = true
	}
}
