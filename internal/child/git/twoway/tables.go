package twoway

import (
	"errors"
	"fmt"
	"slices"
	"strings"

	"github.com/cordon/cordon/internal/child/git/gitdir"
	"github.com/cordon/cordon/internal/child/git/twoway/logs"
	"github.com/cordon/cordon/internal/model/gitmsg"
)

// This file reads and writes the host's refs where they are in reftables, by running git on a copy.

// changeTables makes changes, each of which has its complete log.
func (s *side) changeTables(changes []*change) error {
	var errs []error
	for _, reader := range []*gitdir.RefReader{&s.common, &s.own} {
		here := slices.DeleteFunc(slices.Clone(changes), func(c *change) bool { return s.readerOf(c.name) != reader })
		if len(here) == 0 {
			continue
		}
		err := s.pair.link.UpdateTables(reader.Dir, func() error {
			here = slices.DeleteFunc(here, func(c *change) bool {
				errs = append(errs, s.expect(c))
				return errs[len(errs)-1] != nil
			})
			return s.replayAll(here)
		})
		if errs = append(errs, err); err == nil {
			for _, c := range here {
				s.wrote(c)
			}
		}
	}
	return errors.Join(errs...)
}

// replayAll makes changes in the copy. Each entry of a log takes a run of git, so many changes get one entry each.
func (s *side) replayAll(changes []*change) error {
	var batch strings.Builder
	for _, c := range changes {
		switch {
		case c.to == "":
			fmt.Fprintf(&batch, "delete %s\x00\x00", c.name)
		case gitmsg.IsID(c.to) && (len(changes) > maxSingly || len(c.log) == 0):
			fmt.Fprintf(&batch, "update %s\x00%s\x00\x00", c.name, c.to)
		default:
			if err := s.replay(c); err != nil {
				return err
			}
		}
	}
	if batch.Len() == 0 {
		return nil
	}
	args := []string{"update-ref", "--no-deref", "-z", "--stdin", "-m", fromSandbox}
	if slices.ContainsFunc(changes, func(c *change) bool { return len(c.log) > 0 }) {
		args = append(args, "--create-reflog")
	}
	_, err := s.pair.link.Git(batch.String(), logs.Environment(gitdir.NewLogEntry("", "")), args...)
	return err
}

// replay moves a ref in the copy through the entries of its log.
func (s *side) replay(c *change) error {
	link, entries, last := s.pair.link, c.log, gitdir.NewLogEntry("", fromSandbox)
	target, isSymbolic := strings.CutPrefix(c.to, symbolic)
	// Where git can see the branch, it logs the change of a symbolic ref.
	if isSymbolic && len(entries) > 0 && !s.linked {
		entries, last = entries[:len(entries)-1], entries[len(entries)-1]
	}
	current := c.from
	for _, entry := range entries {
		// Git does not log an update that leaves a detached HEAD where it is, as a checkout may. Nor does it log this detour.
		if c.name == "HEAD" && entry.ID == current {
			if _, err := link.Git("", logs.Environment(entry), "symbolic-ref", "HEAD", strings.TrimPrefix(unborn, symbolic)); err != nil {
				return err
			}
		}
		current = entry.ID
		if _, err := link.Git("", logs.Environment(entry), "update-ref", "--no-deref", "--create-reflog", "-m", reason(entry), c.name, entry.ID); err != nil {
			return err
		}
	}
	if !isSymbolic || len(c.log) == 0 && c.from == c.to {
		return nil
	}
	_, err := link.Git("", logs.Environment(last), "symbolic-ref", "-m", reason(last), c.name, target)
	return err
}

// reason returns the entry's message, which git does not accept empty.
func reason(e gitdir.LogEntry) string {
	if strings.TrimSpace(e.Message) == "" {
		return fromSandbox
	}
	return e.Message
}
