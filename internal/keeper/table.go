package keeper

import (
	"os"
	"strings"

	"golang.org/x/sys/unix"
)

// entry is what is kept under one name.
type entry struct {
	value []byte
	// fds have been received, and are the entry's until Get makes files of them,
	// which are somebody else's. As files they would be in this process's poller,
	// and wake it at each of their events.
	fds   []int
	files []*os.File
}

// release does not wait: the last close of a pipe takes a lock that a workload can hold.
func (e *entry) release() {
	if e != nil && len(e.fds) > 0 {
		go closeAll(e.fds)
	}
}

func closeAll(fds []int) {
	for _, fd := range fds {
		_ = unix.Close(fd)
	}
}

// table holds entries by the first element of their name and then by the whole
// of it, so that work on one shelf does not grow with the others.
type table map[string]map[string]*entry

func shelfOf(name string) string {
	shelf, _, _ := strings.Cut(name, "/")
	return shelf
}

func (t table) get(name string) *entry { return t[shelfOf(name)][name] }

func (t table) put(name string, e *entry) {
	shelf := shelfOf(name)
	if t[shelf] == nil {
		t[shelf] = map[string]*entry{}
	}
	t[shelf][name].release()
	t[shelf][name] = e
}

func (t table) delete(name string) {
	shelf := shelfOf(name)
	t[shelf][name].release()
	if delete(t[shelf], name); len(t[shelf]) == 0 {
		delete(t, shelf)
	}
}

// names returns, in no order, the names that start with prefix, which includes a shelf.
func (t table) names(prefix string) (names []string) {
	for name := range t[shelfOf(prefix)] {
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
	for shelf := range t {
		t.clear(shelf)
	}
}
