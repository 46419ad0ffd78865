package keeper

import (
	"encoding/json"
	"errors"
	"fmt"
	"os"
	"slices"

	"github.com/cordon/cordon/internal/ipc"
)

// ErrNotFound is Get's error for a name that has no entry.
var ErrNotFound = errors.New("nothing is kept")

// Shelf is a set of named entries, each a JSON value with any descriptors. It is
// safe for concurrent use. A nil Shelf keeps nothing.
//
// Changes reach the keeper in the order of the calls, and each survives the
// supervisor's death from the moment that its call returns. None awaits a reply.
type Shelf struct {
	keeper *Keeper
	prefix string
	// discarded is shared with the shelf's parts. The keeper's lock guards it.
	discarded *bool
}

// Shelf returns the shelf called name, which has no slash. A nil Keeper's are nil.
func (k *Keeper) Shelf(name string) *Shelf {
	if k == nil {
		return nil
	}
	return &Shelf{keeper: k, prefix: name + "/", discarded: new(bool)}
}

// Sub returns the part of the shelf whose names start with name and a slash.
func (s *Shelf) Sub(name string) *Shelf {
	if s == nil {
		return nil
	}
	return &Shelf{keeper: s.keeper, prefix: s.prefix + name + "/", discarded: s.discarded}
}

// Put replaces an entry. The files stay the caller's, who keeps them open until
// the entry is gone, since a new keeper is filled from them. Until then the
// keeper's copies count as open ends.
//
// It fails only for a value or a file that cannot be sent.
func (s *Shelf) Put(name string, value any, files ...*os.File) error {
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
	k.mu.Lock()
	defer k.mu.Unlock()
	if *s.discarded {
		return nil
	}
	if err := k.tell(func(w *wire) error { return w.sendEntry(whole, e) }); err != nil {
		return fmt.Errorf("keep %s: %w", name, err)
	}
	k.kept.put(whole, e)
	return nil
}

// Get decodes an entry into what value points to, and hands its files over to
// the caller as if the caller had Put them. It ignores fields that value lacks.
// The files of an entry that nobody gets are closed with it.
func (s *Shelf) Get(name string, value any) ([]*os.File, error) {
	if s == nil {
		return nil, fmt.Errorf("%s: %w", name, ErrNotFound)
	}
	s.keeper.mu.Lock()
	defer s.keeper.mu.Unlock()
	e := s.keeper.kept.get(s.prefix + name)
	if e == nil {
		return nil, fmt.Errorf("%s: %w", name, ErrNotFound)
	}
	if value != nil {
		if err := json.Unmarshal(e.value, value); err != nil {
			return nil, fmt.Errorf("what is kept of %s: %w", name, err)
		}
	}
	for _, fd := range e.fds {
		e.files = append(e.files, os.NewFile(uintptr(fd), name))
	}
	e.fds = nil
	return slices.Clone(e.files), nil
}

// Names returns the names that start with prefix, sorted as text.
func (s *Shelf) Names(prefix string) []string {
	if s == nil {
		return nil
	}
	s.keeper.mu.Lock()
	names := s.keeper.kept.names(s.prefix + prefix)
	s.keeper.mu.Unlock()
	for i, name := range names {
		names[i] = name[len(s.prefix):]
	}
	slices.Sort(names)
	return names
}

// Size returns the bytes in the whole shelf that s is a part of, and the most that
// it has had. The keeper and the supervisor each hold a copy of them.
func (s *Shelf) Size() (now, peak int) {
	if s == nil {
		return 0, 0
	}
	s.keeper.mu.Lock()
	defer s.keeper.mu.Unlock()
	r := s.keeper.kept.shelf(s.prefix)
	return r.size, r.peak
}

// Delete removes an entry, if there is one.
func (s *Shelf) Delete(name string) {
	if s == nil {
		return
	}
	k := s.keeper
	k.mu.Lock()
	defer k.mu.Unlock()
	if name = s.prefix + name; k.kept.get(name) != nil {
		_ = k.tell(func(w *wire) error { return w.send(opDelete, []byte(name), nil) }) // It has no file to fail on.
		k.kept.delete(name)
	}
}

// Discard clears a shelf that Keeper.Shelf returned, and makes it and its parts
// ignore the Puts of those who have yet to notice.
func (s *Shelf) Discard() {
	if s == nil {
		return
	}
	s.keeper.mu.Lock()
	*s.discarded = true
	s.keeper.mu.Unlock()
	s.Clear()
}

// Clear removes every entry, all at once.
func (s *Shelf) Clear() {
	if s == nil {
		return
	}
	k := s.keeper
	k.mu.Lock()
	defer k.mu.Unlock()
	if k.kept.clear(s.prefix) {
		_ = k.tell(func(w *wire) error { return w.send(opClear, []byte(s.prefix), nil) }) // It has no file to fail on.
	}
}
