// Package shallow keeps the ends of a shallow history in step between the host's repository and a
// sandbox's. It runs in the git helper, without root.
package shallow

import (
	"errors"
	"fmt"
	"maps"
	"os"
	"slices"
	"strings"

	"github.com/cordon/cordon/internal/child/git/gitdir"
	"github.com/cordon/cordon/internal/child/git/handback"
	"github.com/cordon/cordon/internal/child/git/twoway/objects"
	"github.com/cordon/cordon/internal/child/git/twoway/record"
)

// File lists the commits at which a shallow history ends.
const File = "shallow"

// Kind names the agreed ends.
const Kind record.Kind = "shallow"

// History is the shallow history of one repository on both sides.
type History struct {
	Link *handback.Link
	// Host and Sandbox are the common git directories.
	Host, Sandbox gitdir.Dir
	State         *record.Record
	Watch         *gitdir.Watch
	// ReplaceOnHost and ReplaceInSandbox replace the side's File under git's lock, if its text is still before.
	ReplaceOnHost, ReplaceInSandbox Replace
	// Report tells the user of something that is not carried.
	Report func(format string, args ...any)
}

// Replace replaces a file in dir, if its text is still before.
type Replace func(dir gitdir.Dir, name, before, after string) error

// Ends returns the ends of a git directory's history, sorted.
func Ends(dir gitdir.Dir, watch *gitdir.Watch) ([]string, error) {
	watch.Add(dir, File)
	text, err := dir.Optional(File, gitdir.MaxRefBytes)
	return objects.SortedIDs(strings.Fields(text)), err
}

func lines(ids []string) string {
	if len(ids) == 0 {
		return ""
	}
	return strings.Join(ids, "\n") + "\n"
}

// except returns those of ids that the sorted others lack.
func except(ids, others []string) []string {
	return slices.DeleteFunc(slices.Clone(ids), func(id string) bool {
		_, found := slices.BinarySearch(others, id)
		return found
	})
}

// Sync carries the ends of a shallow history, which a fetch moves.
func (h History) Sync() error {
	theirs, hostErr := Ends(h.Host, h.Watch)
	mine, sandboxErr := Ends(h.Sandbox, h.Watch)
	if err := errors.Join(hostErr, sandboxErr); err != nil {
		return err
	}
	base := slices.Sorted(maps.Keys(h.State.Of(Kind)))
	merged, outErr := h.moveHostsEnds(theirs, except(except(mine, base), theirs), except(except(base, mine), except(base, theirs)))
	if err := errors.Join(outErr, h.show(merged)); err != nil {
		return fmt.Errorf("the shallow history: %w", err)
	}
	// The sandbox keeps the ends that the host has not taken.
	if err := write(h.Sandbox, h.ReplaceInSandbox, mine, objects.SortedIDs(slices.Concat(merged, except(mine, base)))); err != nil && !h.Link.Ended {
		return err
	}
	for _, id := range except(base, merged) {
		h.State.Drop(Kind, id)
	}
	for _, id := range merged {
		h.State.Set(Kind, id, "")
	}
	return nil
}

// moveHostsEnds adds and removes ends of the host's history, and returns those that it then has.
func (h History) moveHostsEnds(ends, added, removed []string) ([]string, error) {
	if len(added) > 0 {
		found, err := objects.LookUp(h.Link, added)
		if err != nil {
			return ends, err
		}
		// An end at a commit that the host has would let its git gc prune all that came before.
		next := slices.Clone(ends)
		for i, id := range added {
			if found[i].ID == "" {
				next = append(next, id)
			}
		}
		next = objects.SortedIDs(next)
		if err := write(h.Host, h.ReplaceOnHost, ends, next); err != nil {
			return ends, err
		}
		ends = next
	}
	if len(removed) == 0 {
		return ends, nil
	}
	// Git gc also removes an end that none of the sandbox's refs reaches. The sandbox has nothing behind such an end.
	if err := h.show(except(ends, removed)); err != nil {
		return ends, err
	}
	removed = slices.DeleteFunc(removed, func(id string) bool {
		_, err := h.Link.GitWithSandbox("", "rev-list", "--quiet", id)
		return err != nil
	})
	next := except(ends, removed)
	if err := h.show(next); err != nil || len(removed) == 0 {
		return ends, err
	}
	// An end goes only when the host has all that lies behind it.
	err := h.Link.SendObjects(removed, nil)
	if err == nil {
		_, err = h.Link.Git(lines(removed), nil, "rev-list", "--objects", "--quiet", "--missing=allow-promisor", "--stdin")
	}
	if err != nil {
		h.Report("the history that the sandbox has deepened stays shallow: %v", err)
		return ends, nil
	}
	if err := write(h.Host, h.ReplaceOnHost, ends, next); err != nil {
		return ends, err
	}
	return next, nil
}

// show makes the helper's git take ends for those of the history.
func (h History) show(ends []string) error {
	if len(ends) == 0 {
		return os.RemoveAll(h.Link.Scratch(File))
	}
	return os.WriteFile(h.Link.Scratch(File), []byte(lines(ends)), 0o644)
}

func write(dir gitdir.Dir, replace Replace, from, to []string) error {
	if slices.Equal(from, to) {
		return nil
	}
	text, err := dir.Optional(File, gitdir.MaxRefBytes)
	if err != nil || !slices.Equal(objects.SortedIDs(strings.Fields(text)), from) {
		return errors.Join(err, gitdir.ErrMoved)
	}
	return replace(dir, File, text, lines(to))
}
