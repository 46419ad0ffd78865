package world

import (
	"strings"
	"sync"
)

// table maps host names to values. The key "*.a.test" stands for the subdomains
// of a.test at any depth.
type table[T any] struct {
	mu      sync.Mutex
	entries map[string]*T
}

// set stores the value for name, or removes it if value is nil. undo restores the
// previous value.
func (t *table[T]) set(name string, value *T) (undo func()) {
	name = canonical(name)
	t.mu.Lock()
	defer t.mu.Unlock()
	if t.entries == nil {
		t.entries = make(map[string]*T)
	}
	previous := t.entries[name]
	t.entries[name] = value
	return func() { t.set(name, previous) }
}

// find returns the value for name, or else the closest wildcard's value, or else nil.
func (t *table[T]) find(name string) *T {
	name = canonical(name)
	t.mu.Lock()
	defer t.mu.Unlock()
	value := t.entries[name]
	for value == nil && name != "" {
		_, name, _ = strings.Cut(name, ".")
		value = t.entries["*."+name]
	}
	return value
}

func canonical(name string) string {
	return strings.ToLower(strings.TrimSuffix(name, "."))
}
