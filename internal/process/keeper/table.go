package keeper

import (
	"os"
	"strings"

	"golang.org/x/sys/unix"
)

// entry is what is kept under one name.
type entry struct {
	value []byte
	// fds are received descriptors, which the entry owns until Get turns them into files. The entry
	// never owns files. fds stay raw because an os.File would join this process's poller, and wake
	// it at each event.
	fds   []int
	files []*os.File
	// wipe makes release zero the value, which may hold secrets.
	wipe bool
	// closed says that fds have been closed.
	closed bool
}

// pin calls fn with the entry's descriptors, whose numbers cannot be reused
// meanwhile. It returns os.ErrClosed instead if one is closed already.
func (e *entry) pin(fn func([]int) error) error {
	if e.closed {
		return os.ErrClosed
	}
	return pin(e.files, e.fds, fn)
}

func pin(files []*os.File, fds []int, fn func([]int) error) (err error) {
	if len(files) == 0 {
		return fn(fds)
	}
	raw, err := files[0].SyscallConn()
	if err != nil || raw.Control(func(fd uintptr) { err = pin(files[1:], append(fds, int(fd)), fn) }) != nil {
		return os.ErrClosed
	}
	return err
}

// release wipes the value if need be, and closes fds in the background: the last close of a pipe
// takes a lock that a workload can hold.
func (e *entry) release() {
	if e.wipe {
		clear(e.value)
	}
	if e.closed = len(e.fds) > 0; e.closed {
		go closeAll(e.fds)
	}
}

func closeAll(fds []int) {
	for _, fd := range fds {
		_ = unix.Close(fd)
	}
}

// table holds entries by the first element of their name and then by the whole
// of it, so that work on one bucket does not grow with the others.
type table map[string]*row

// row is the entries of one bucket.
type row struct {
	entries map[string]*entry
	// size counts the bytes of their names and values, and peak is its highest.
	size, peak int
}

func bucketOf(name string) string {
	bucket, _, _ := strings.Cut(name, "/")
	return bucket
}

// bucket returns a copy of the row that name belongs in, or an empty row if there is none.
func (t table) bucket(name string) row {
	if r := t[bucketOf(name)]; r != nil {
		return *r
	}
	return row{}
}

// all iterates over every entry, in no order.
func (t table) all(yield func(string, *entry) bool) {
	for _, r := range t {
		for name, e := range r.entries {
			if !yield(name, e) {
				return
			}
		}
	}
}

func (t table) get(name string) *entry { return t.bucket(name).entries[name] }

func (t table) put(name string, e *entry) {
	bucket := bucketOf(name)
	if t[bucket] == nil {
		t[bucket] = &row{entries: map[string]*entry{}}
	}
	r := t[bucket]
	r.remove(name)
	r.entries[name] = e
	r.size += len(name) + len(e.value)
	r.peak = max(r.peak, r.size)
}

func (t table) delete(name string) {
	bucket := bucketOf(name)
	if r := t[bucket]; r != nil {
		if r.remove(name); len(r.entries) == 0 {
			delete(t, bucket)
		}
	}
}

func (r *row) remove(name string) {
	if e := r.entries[name]; e != nil {
		e.release()
		r.size -= len(name) + len(e.value)
		delete(r.entries, name)
	}
}

// names returns, in no order, the names that start with prefix. The prefix must start with a whole
// bucket name.
func (t table) names(prefix string) (names []string) {
	for name := range t.bucket(prefix).entries {
		if strings.HasPrefix(name, prefix) {
			names = append(names, name)
		}
	}
	return names
}

func (t table) clear(prefix string) (found bool) {
	for _, name := range t.names(prefix) {
		t.delete(name)
		found = true
	}
	return found
}

func (t table) clearAll() {
	for bucket := range t {
		t.clear(bucket)
	}
}
