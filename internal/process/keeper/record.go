package keeper

import (
	"encoding/json"
	"errors"
	"fmt"
	"os"
	"strings"
)

// ErrVersion is Load's error for a record that a later release wrote.
var ErrVersion = errors.New("this supervisor is too old to read it")

// Record is the name and the format of one component's entry in a bucket. T is a
// struct, stored as a JSON object with a "version" key beside its own fields.
//
// A format keeps its version while fields are only added. An entry with no version
// is of version 1.
type Record[T any] struct {
	Name    string
	Version int
}

// At returns the record of one item in a table. A table is a Record whose Name ends in a slash.
func (r Record[T]) At(key string) Record[T] { return Record[T]{r.Name + key, r.Version} }

// Keys returns the keys of a table's items, sorted as text.
func (r Record[T]) Keys(b *Bucket) []string {
	keys := b.Names(r.Name)
	for i, name := range keys {
		keys[i] = strings.TrimPrefix(name, r.Name)
	}
	return keys
}

// Save replaces the entry, as [Bucket.Put] does.
func (r Record[T]) Save(b *Bucket, value T, files ...*os.File) error {
	if b == nil {
		return nil
	}
	fields, err := json.Marshal(&value)
	if err != nil || fields[0] != '{' {
		return errors.Join(fmt.Errorf("keep %s: a %T is not a JSON object", r.Name, value), err)
	}
	text := fmt.Appendf(make([]byte, 0, len(fields)+16), `{"version":%d`, r.Version)
	if len(fields) > len("{}") {
		text = append(text, ',')
	}
	return b.put(r.Name, append(text, fields[1:]...), files)
}

// Load returns the entry and its files, as [Bucket.Get] does.
func (r Record[T]) Load(b *Bucket) (value T, _ []*os.File, _ error) {
	var head struct {
		Version int `json:"version"`
	}
	if err := b.decode(r.Name, &head); err != nil {
		return value, nil, err
	}
	if head.Version > r.Version {
		return value, nil, fmt.Errorf("what is kept of %s is of version %d, and %w", r.Name, head.Version, ErrVersion)
	}
	files, err := b.Get(r.Name, &value)
	return value, files, err
}

// Exists reports whether the bucket has the entry.
func (r Record[T]) Exists(b *Bucket) bool { return b.decode(r.Name, nil) == nil }

// Delete removes the entry, if there is one.
func (r Record[T]) Delete(b *Bucket) { b.Delete(r.Name) }
