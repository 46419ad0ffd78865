package twoway

import (
	"errors"
	"fmt"
	"path"
	"slices"
	"strings"

	"golang.org/x/sys/unix"

	"github.com/cordon/cordon/internal/child/git/gitdir"
	"github.com/cordon/cordon/internal/model/gitmsg"
)

// This file writes refs that are stored as files. Git could, but it would have to see the config and the
// hooks, could not be given a reflog's entries, and if killed would leave locks that look like the user's.

// maxSingly is how many refs are made durable one by one. More are made durable together.
const maxSingly = 16

// expect fails unless a ref is as the round has read it. The caller holds the ref's lock.
func (s *side) expect(c *change) error {
	value, err := s.readerOf(c.name).Current(c.name)
	if err == nil && value != c.from {
		return fmt.Errorf("%s: %w", c.name, gitdir.ErrMoved)
	}
	return err
}

// wrote notes a change that has been made.
func (s *side) wrote(c *change) {
	if c.done, s.refs[c.name] = true, c.to; c.to == "" {
		delete(s.refs, c.name)
	}
}

// setRefs makes changes that delete nothing. One that fails does not hold back the others.
func (s *side) setRefs(changes []*change) error {
	for _, c := range changes {
		c.log = s.completeLog(c, c.from, c.to)
	}
	if s.Reftable() {
		return s.changeTables(changes)
	}
	var errs []error
	together := len(changes) > maxSingly
	for _, c := range changes {
		errs = append(errs, s.setRef(c, c.from, s.isHost() && !together))
	}
	if together && s.isHost() {
		errs = append(errs, unix.Syncfs(int(s.Common.Fd())))
	}
	return errors.Join(errs...)
}

// setHead changes HEAD, which led to the commit before and is to lead to after.
func (s *side) setHead(c *change, before, after string) error {
	if after == "" && c.from == before && len(c.log) == 0 {
		// A move to a branch with no commits is not logged, and a detached HEAD may have had the only name for its commit.
		c.log = []gitdir.LogEntry{gitdir.NewLogEntry(before, "left for a new branch")}
	}
	if c.log = s.completeLog(c, before, after); s.Reftable() {
		return s.changeTables([]*change{c})
	}
	return s.setRef(c, before, s.isHost() && c.from != c.to)
}

func (s *side) setRef(c *change, before string, durable bool) error {
	dir := s.readerOf(c.name).Dir
	return s.locked(dir, c.name, func() error {
		if err := s.expect(c); err != nil {
			return err
		}
		// The reflog comes first, so that the old commit is never without a name.
		if log := "logs/" + c.name; len(c.log) > 0 {
			entries := c.log
			if dir.RemoveEmpty(log); dir.Stamp(log).Size() == 0 && gitmsg.IsID(before) && s.isHost() {
				entries, before = slices.Concat([]gitdir.LogEntry{gitdir.NewLogEntry(before, "before the sandbox moved it")}, entries), ""
			}
			if err := dir.Append(log, gitdir.FormatLog(before, entries), durable); err != nil {
				return err
			}
		}
		if c.to != c.from {
			dir.RemoveEmpty(c.name)
			if err := s.swap(dir, c.name, c.to+"\n", durable); err != nil {
				return err
			}
		}
		s.wrote(c)
		return nil
	})
}

// deleteRefs deletes refs with their reflogs. It deletes none if it cannot lock them all.
func (s *side) deleteRefs(changes []*change) (err error) {
	if len(changes) == 0 || s.Reftable() {
		return s.changeTables(changes)
	}
	owner, names := s.pair.link.Temporary(), map[string]bool{}
	defer func() {
		for _, c := range changes {
			dir := s.readerOf(c.name).Dir
			err = errors.Join(err, dir.Unlock(c.name, owner))
			removeEmptyParents(dir, "", c.name)
			removeEmptyParents(dir, "logs/", c.name)
		}
	}()
	for _, c := range changes {
		if err := s.readerOf(c.name).Dir.Lock(c.name, owner, s.pair.patience); err != nil {
			return err
		}
		if err := s.expect(c); err != nil {
			return err
		}
		names[c.name] = !gitdir.PerWorktree(c.name)
	}
	removeLoose := func() error {
		for _, c := range changes {
			dir := s.readerOf(c.name).Dir
			dir.RemoveEmpty(c.name)
			dir.RemoveEmpty("logs/" + c.name)
			if err := errors.Join(dir.Remove(c.name), dir.Remove("logs/"+c.name)); err != nil {
				return err
			}
			s.wrote(c)
		}
		return nil
	}
	if !slices.ContainsFunc(changes, func(c *change) bool { return names[c.name] }) {
		return removeLoose()
	}
	// The packed value goes first, or it would show once the loose one is gone.
	return s.locked(s.Common, "packed-refs", func() error {
		packed, err := s.Common.Optional("packed-refs", gitdir.MaxRefBytes)
		if rest := gitdir.WithoutRefs(packed, func(name string) bool { return names[name] }); err == nil && rest != packed {
			err = s.replace(s.Common, "packed-refs", rest)
		}
		if err != nil {
			return err
		}
		return removeLoose()
	})
}

// removeEmptyParents removes the directories above a deleted ref, down to those such as refs/heads.
func removeEmptyParents(dir gitdir.Dir, prefix, name string) {
	for name = path.Dir(name); strings.Count(name, "/") > 1 && dir.RemoveDir(prefix+name) == nil; {
		name = path.Dir(name)
	}
}
