package keeper

import (
	"encoding/json"
	"errors"
	"fmt"
	"os"
	"slices"

	"github.com/cordon/cordon/internal/process/ipc"
)

// ErrNotFound is the error for a name that has no entry.
var ErrNotFound = errors.New("nothing is kept")

// Bucket is a set of named entries, each a JSON value with any descriptors. It is
// safe for concurrent use. A nil Bucket keeps nothing. Components use it through a
// [Record].
//
// No call but Sync waits for the keeper, so the others may be made under any lock.
// Changes reach the keeper in the order of the calls: before the call returns, or
// later if the keeper has fallen behind.
type Bucket struct {
	keeper *Keeper
	prefix string
	// discarded is set by Discard, and shared with the buckets that Sub returns. Keeper.mu guards
	// it.
	discarded *bool
}

// Bucket returns the bucket called name, which has no slash. A nil Keeper returns a nil Bucket.
func (k *Keeper) Bucket(name string) *Bucket {
	if k == nil {
		return nil
	}
	return &Bucket{keeper: k, prefix: name + "/", discarded: new(bool)}
}

// Sub returns the part of the bucket whose names start with name and a slash.
func (b *Bucket) Sub(name string) *Bucket {
	if b == nil {
		return nil
	}
	return &Bucket{keeper: b.keeper, prefix: b.prefix + name + "/", discarded: b.discarded}
}

// Sync is [Keeper.Sync].
func (b *Bucket) Sync() {
	if b != nil {
		b.keeper.Sync()
	}
}

// AfterSync is Sync for a caller that holds a lock. It calls do at once if the keeper has
// every change so far, and otherwise later, on another goroutine.
func (b *Bucket) AfterSync(do func()) {
	if b == nil {
		do()
		return
	}
	synced := b.keeper.synced()
	select {
	case <-synced:
		do()
	default:
		go func() {
			<-synced
			do()
		}()
	}
}

// Put creates or replaces an entry. The caller still owns the files, and must keep them open until
// the entry is gone, since they are sent again to any replacement keeper. Until then the keeper
// holds copies, so the other end of a pipe or socket does not see it close.
//
// It fails only for a value or a file that cannot be sent.
func (b *Bucket) Put(name string, value any, files ...*os.File) error {
	if b == nil {
		return nil
	}
	text, err := json.Marshal(value)
	if err != nil {
		return fmt.Errorf("keep %s: %w", name, err)
	}
	return b.put(name, text, files)
}

func (b *Bucket) put(name string, text []byte, files []*os.File) error {
	if len(files) > ipc.MaxFiles {
		return fmt.Errorf("keep %s: %d descriptors; at most %d", name, len(files), ipc.MaxFiles)
	}
	k, e := b.keeper, &entry{value: text, files: slices.Clone(files)}
	if err := e.pin(func([]int) error { return nil }); err != nil {
		return fmt.Errorf("keep %s: %w", name, err)
	}
	k.mu.Lock()
	defer k.mu.Unlock()
	if name = b.prefix + name; !*b.discarded {
		k.kept.put(name, e)
		k.post(message{op: opPut, name: name, entry: e, weight: len(name) + len(text)})
	}
	return nil
}

// Get decodes an entry into what value points to, and hands its files over to the caller as if the
// caller had Put them. It ignores fields that value lacks. If Get is never called, files from an
// earlier supervisor are closed when their entry is removed.
func (b *Bucket) Get(name string, value any) ([]*os.File, error) {
	if err := b.decode(name, value); err != nil {
		return nil, err
	}
	b.keeper.mu.Lock()
	defer b.keeper.mu.Unlock()
	e := b.keeper.kept.get(b.prefix + name)
	if e == nil {
		return nil, fmt.Errorf("%s: %w", name, ErrNotFound)
	}
	for _, fd := range e.fds {
		e.files = append(e.files, os.NewFile(uintptr(fd), name))
	}
	e.fds = nil
	return slices.Clone(e.files), nil
}

// decode reads an entry's value, unless value is nil, and leaves its files alone.
func (b *Bucket) decode(name string, value any) error {
	var e *entry
	if b != nil {
		b.keeper.mu.Lock()
		e = b.keeper.kept.get(b.prefix + name)
		b.keeper.mu.Unlock()
	}
	if e == nil {
		return fmt.Errorf("%s: %w", name, ErrNotFound)
	}
	if value != nil {
		if err := json.Unmarshal(e.value, value); err != nil {
			return fmt.Errorf("what is kept of %s: %w", name, err)
		}
	}
	return nil
}

// Names returns the names that start with prefix, sorted as text.
func (b *Bucket) Names(prefix string) []string {
	if b == nil {
		return nil
	}
	b.keeper.mu.Lock()
	names := b.keeper.kept.names(b.prefix + prefix)
	b.keeper.mu.Unlock()
	for i, name := range names {
		names[i] = name[len(b.prefix):]
	}
	slices.Sort(names)
	return names
}

// Size returns the current and peak size in bytes of the top-level bucket that b belongs to. The
// keeper and the supervisor each hold a copy of those bytes.
func (b *Bucket) Size() (now, peak int) {
	if b == nil {
		return 0, 0
	}
	b.keeper.mu.Lock()
	defer b.keeper.mu.Unlock()
	r := b.keeper.kept.bucket(b.prefix)
	return r.size, r.peak
}

// Delete removes an entry, if there is one.
func (b *Bucket) Delete(name string) {
	if b == nil {
		return
	}
	k := b.keeper
	k.mu.Lock()
	defer k.mu.Unlock()
	if name = b.prefix + name; k.kept.get(name) != nil {
		k.kept.delete(name)
		k.post(message{op: opDelete, name: name, weight: len(name)})
	}
}

// Discard clears a bucket that Keeper.Bucket returned, and makes it and its sub-buckets ignore
// later Puts.
func (b *Bucket) Discard() {
	if b == nil {
		return
	}
	b.keeper.mu.Lock()
	*b.discarded = true
	b.keeper.mu.Unlock()
	b.Clear()
}

// Clear removes every entry, all at once.
func (b *Bucket) Clear() {
	if b == nil {
		return
	}
	k := b.keeper
	k.mu.Lock()
	defer k.mu.Unlock()
	if k.kept.clear(b.prefix) {
		k.post(message{op: opClear, name: b.prefix, weight: len(b.prefix)})
	}
}
