package harness

import (
	"errors"
	"os"
	"slices"
	"sync"
	"testing"

	"golang.org/x/sys/unix"
)

// started has this process's supervisors, from their start until their clean-up.
var started supervisors

// supervisors delays the removal of directories. A test's clean-ups run in reverse order, so a
// directory that is made after a supervisor would go while that and its sandboxes still write in it.
type supervisors struct {
	mu   sync.Mutex
	list []*delayed
}

// delayed has the directories that wait for one supervisor of a test.
type delayed struct {
	t    testing.TB
	dirs []string
}

// add counts a supervisor of t's. ended is to be called when it has stopped.
func (s *supervisors) add(t testing.TB) (ended func()) {
	d := &delayed{t: t}
	s.mu.Lock()
	defer s.mu.Unlock()
	s.list = append(s.list, d)
	return func() {
		s.mu.Lock()
		s.list = slices.DeleteFunc(s.list, func(other *delayed) bool { return other == d })
		s.mu.Unlock()
		for _, dir := range d.dirs {
			Check(t, s.remove(t, dir))
		}
	}
}

// remove deletes a directory of t's, or leaves that to a supervisor of t's. The supervisor of an
// enclosing test may last for many more directories, so it gets only one that is being written.
func (s *supervisors) remove(t testing.TB, dir string) error {
	if s.delay(dir, func(d *delayed) bool { return d.t == t }) {
		return nil
	}
	err := os.RemoveAll(dir)
	if errors.Is(err, unix.ENOTEMPTY) && s.delay(dir, func(*delayed) bool { return true }) {
		return nil
	}
	return err
}

// delay leaves a directory to the oldest supervisor that matches, and reports whether there is one.
func (s *supervisors) delay(dir string, match func(*delayed) bool) bool {
	s.mu.Lock()
	defer s.mu.Unlock()
	i := slices.IndexFunc(s.list, match)
	if i >= 0 {
		s.list[i].dirs = append(s.list[i].dirs, dir)
	}
	return i >= 0
}
