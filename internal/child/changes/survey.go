package changes

import (
	"errors"

	"golang.org/x/sys/unix"

	"github.com/cordon/cordon/internal/model/changesmsg"
)

const (
	// surveyHead is how many names a launch waits for, and surveyLimit how many are
	// recorded in all. A scan lists further directories when it needs them.
	surveyHead  = 2000
	surveyLimit = 1_000_000
)

// survey records the listings of the workspace's directories in the base, before the host changes them.
func (h *helper) survey() error {
	top, err := h.host.openTop()
	if err != nil {
		return nil // What cannot be listed stays unknown.
	}
	defer top.close()
	s := surveyor{helper: h}
	h.base.early = true
	return s.walk(history{}, "", top)
}

type surveyor struct {
	*helper
	seen int
}

func (s *surveyor) walk(parent history, path string, dir *handle) error {
	n, err := dir.stat("")
	if err != nil {
		return err
	}
	own, err := s.base.historyOf(parent, path, n, dir, nil)
	if errors.Is(err, unix.ENOENT) {
		return nil // The host has just deleted it.
	}
	if err != nil {
		return err
	}
	before := s.seen
	if s.seen += len(own.names); before < surveyHead && s.seen >= surveyHead {
		s.base.early = false
		// An empty Change tells the supervisor that the launch may go on.
		if err := s.emit(changesmsg.Change{}); err != nil {
			return err
		}
	}
	// Ignore the error: if the directory has gone by now, its subdirectories stay unknown.
	entries, _ := dir.entries()
	for _, entry := range entries {
		inner := join(path, entry.Name())
		if !entry.IsDir() || inGit(inner) || len(inner) > maxPath || s.seen > surveyLimit {
			continue
		}
		child, err := s.host.open(dir, entry.Name(), unix.S_IFDIR)
		if err != nil {
			continue
		}
		err = s.walk(own, inner, child)
		child.close()
		if err != nil {
			return err
		}
	}
	return nil
}
