package keeper

import (
	"encoding/json"
	"errors"
	"fmt"
	"os"
	"slices"

	"github.com/cordon/cordon/internal/process/ipc"
)

// ErrNotFound is Get's error for a name that has no entry.
var ErrNotFound = errors.New("nothing is kept")

// Bucket is a set of named entries, each a JSON value with any descriptors. It is
// safe for concurrent use. A nil Bucket keeps nothing.
//
// Changes reach the keeper in the order of the calls, and each survives the
// supervisor's death from the moment that its call returns. None awaits a reply,
// but each waits while the keeper's socket is full, so make none under a lock that
// different users' calls share. Reading does not wait for the keeper.
type Bucket struct {
	keeper *Keeper
	prefix string
	// discarded is shared with the bucket's parts. The keeper's sendMu guards it.
	discarded *bool
}

// Bucket returns the bucket called name, which has no slash. A nil Keeper's are nil.
func (k *Keeper) Bucket(name string) *Bucket {
	if k == nil {
		return nil
	}
	return &Bucket{keeper: k, prefix: name + "/", discarded: new(bool)}
}

// Sub returns the part of the bucket whose names start with name and a slash.
func (s *Bucket) Sub(name string) *Bucket {
	if s == nil {
		return nil
	}
	return &Bucket{keeper: s.keeper, prefix: s.prefix + name + "/", discarded: s.discarded}
}

// Put replaces an entry. The files stay the caller's, who keeps them open until
// the entry is gone, since a new keeper is filled from them. Until then the
// keeper's copies count as open ends.
//
// It fails only for a value or a file that cannot be sent.
func (s *Bucket) Put(name string, value any, files ...*os.File) error {
	if s == nil {
		return nil
	}
	if len(files) > ipc.MaxFiles {
		return fmt.Errorf("keep %s: %d descriptors; at most %d", name, len(files), ipc.MaxFiles)
	}
	text, err := json.Marshal(value)
	if err != nil {
		return fmt.Errorf("keep %s: %w", name, err)
	}
	k, whole, e := s.keeper, s.prefix+name, &entry{value: text, files: slices.Clone(files)}
	k.sendMu.Lock()
	defer k.sendMu.Unlock()
	if *s.discarded {
		return nil
	}
	if err := k.tell(func(w *wire) error { return w.sendEntry(whole, e) }); err != nil {
		return fmt.Errorf("keep %s: %w", name, err)
	}
	k.change(func() { k.kept.put(whole, e) })
	return nil
}

// Get decodes an entry into what value points to, and hands its files over to
// the caller as if the caller had Put them. It ignores fields that value lacks.
// The files of an entry that nobody gets are closed with it.
func (s *Bucket) Get(name string, value any) ([]*os.File, error) {
	if s == nil {
		return nil, fmt.Errorf("%s: %w", name, ErrNotFound)
	}
	k := s.keeper
	k.keptMu.RLock()
	e := k.kept.get(s.prefix + name)
	var held entry
	if e != nil {
		held = *e
	}
	k.keptMu.RUnlock()
	if e == nil {
		return nil, fmt.Errorf("%s: %w", name, ErrNotFound)
	}
	if value != nil {
		if err := json.Unmarshal(held.value, value); err != nil {
			return nil, fmt.Errorf("what is kept of %s: %w", name, err)
		}
	}
	if len(held.fds) > 0 {
		return s.takeFiles(name)
	}
	return slices.Clone(held.files), nil
}

// takeFiles turns the descriptors that an entry was received with into files.
func (s *Bucket) takeFiles(name string) ([]*os.File, error) {
	k := s.keeper
	k.sendMu.Lock()
	defer k.sendMu.Unlock()
	e := k.kept.get(s.prefix + name)
	if e == nil {
		return nil, fmt.Errorf("%s: %w", name, ErrNotFound)
	}
	k.change(func() {
		for _, fd := range e.fds {
			e.files = append(e.files, os.NewFile(uintptr(fd), name))
		}
		e.fds = nil
	})
	return slices.Clone(e.files), nil
}

// Names returns the names that start with prefix, sorted as text.
func (s *Bucket) Names(prefix string) []string {
	if s == nil {
		return nil
	}
	s.keeper.keptMu.RLock()
	names := s.keeper.kept.names(s.prefix + prefix)
	s.keeper.keptMu.RUnlock()
	for i, name := range names {
		names[i] = name[len(s.prefix):]
	}
	slices.Sort(names)
	return names
}

// Size returns the bytes in the whole bucket that s is a part of, and the most that
// it has had. The keeper and the supervisor each hold a copy of them.
func (s *Bucket) Size() (now, peak int) {
	if s == nil {
		return 0, 0
	}
	s.keeper.keptMu.RLock()
	defer s.keeper.keptMu.RUnlock()
	r := s.keeper.kept.bucket(s.prefix)
	return r.size, r.peak
}

// Delete removes an entry, if there is one.
func (s *Bucket) Delete(name string) {
	if s == nil {
		return
	}
	k := s.keeper
	k.sendMu.Lock()
	defer k.sendMu.Unlock()
	if name = s.prefix + name; k.kept.get(name) != nil {
		_ = k.tell(func(w *wire) error { return w.send(opDelete, []byte(name), nil) }) // It has no file to fail on.
		k.change(func() { k.kept.delete(name) })
	}
}

// Discard clears a bucket that Keeper.Bucket returned, and makes it and its parts
// ignore the Puts of those who have yet to notice.
func (s *Bucket) Discard() {
	if s == nil {
		return
	}
	s.keeper.sendMu.Lock()
	*s.discarded = true
	s.keeper.sendMu.Unlock()
	s.Clear()
}

// Clear removes every entry, all at once.
func (s *Bucket) Clear() {
	if s == nil {
		return
	}
	k := s.keeper
	k.sendMu.Lock()
	defer k.sendMu.Unlock()
	var found bool
	if k.change(func() { found = k.kept.clear(s.prefix) }); found {
		_ = k.tell(func(w *wire) error { return w.send(opClear, []byte(s.prefix), nil) }) // It has no file to fail on.
	}
}
