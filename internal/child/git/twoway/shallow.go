package twoway

import (
	"errors"
	"fmt"
	"maps"
	"os"
	"slices"
	"strings"

	"github.com/cordon/cordon/internal/child/git/gitdir"
	"github.com/cordon/cordon/internal/model/gitmsg"
)

// shallowFile lists the commits at which a shallow history ends.
const shallowFile = "shallow"

// shallow returns the ends of the side's history, sorted.
func (s *side) shallow(watch *gitdir.Watch) ([]string, error) {
	watch.Add(s.Common, shallowFile)
	text, err := s.Common.Optional(shallowFile, gitdir.MaxRefBytes)
	return sortedIDs(strings.Fields(text)), err
}

func sortedIDs(words []string) []string {
	return slices.Compact(slices.Sorted(slices.Values(slices.DeleteFunc(words, func(word string) bool { return !gitmsg.IsID(word) }))))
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

// syncShallow carries the ends of a shallow history, which a fetch moves.
func (p *pair) syncShallow() error {
	theirs, hostErr := p.host.shallow(&p.watch)
	mine, sandboxErr := p.sandbox.shallow(&p.watch)
	if err := errors.Join(hostErr, sandboxErr); err != nil {
		return err
	}
	base := slices.Sorted(maps.Keys(p.state.Of(shallowKind)))
	merged, outErr := p.moveHostsEnds(theirs, except(except(mine, base), theirs), except(except(base, mine), except(base, theirs)))
	if err := errors.Join(outErr, p.showShallow(merged)); err != nil {
		return fmt.Errorf("the shallow history: %w", err)
	}
	// The sandbox keeps the ends that the host has not taken.
	if err := p.sandbox.writeShallow(mine, sortedIDs(slices.Concat(merged, except(mine, base)))); p.unlessEnded(err) != nil {
		return err
	}
	for _, id := range except(base, merged) {
		p.state.Drop(shallowKind, id)
	}
	for _, id := range merged {
		p.state.Set(shallowKind, id, "")
	}
	return nil
}

// moveHostsEnds adds and removes ends of the host's history, and returns those that it then has.
func (p *pair) moveHostsEnds(ends, added, removed []string) ([]string, error) {
	if len(added) > 0 {
		found, err := p.lookUp(added)
		if err != nil {
			return ends, err
		}
		// An end at a commit that the host has would let its git gc prune all that came before.
		next := slices.Clone(ends)
		for i, id := range added {
			if found[i].id == "" {
				next = append(next, id)
			}
		}
		next = sortedIDs(next)
		if err := p.host.writeShallow(ends, next); err != nil {
			return ends, err
		}
		ends = next
	}
	if len(removed) == 0 {
		return ends, nil
	}
	// Git gc also removes an end that none of the sandbox's refs reaches. The sandbox has nothing behind such an end.
	if err := p.showShallow(except(ends, removed)); err != nil {
		return ends, err
	}
	removed = slices.DeleteFunc(removed, func(id string) bool {
		_, err := p.link.GitWithSandbox("", "rev-list", "--quiet", id)
		return err != nil
	})
	next := except(ends, removed)
	if err := p.showShallow(next); err != nil || len(removed) == 0 {
		return ends, err
	}
	// An end goes only when the host has all that lies behind it.
	err := p.link.SendObjects(removed, nil)
	if err == nil {
		_, err = p.link.Git(lines(removed), nil, "rev-list", "--objects", "--quiet", "--missing=allow-promisor", "--stdin")
	}
	if err != nil {
		p.report("the history that the sandbox has deepened stays shallow: %v", err)
		return ends, nil
	}
	if err := p.host.writeShallow(ends, next); err != nil {
		return ends, err
	}
	return next, nil
}

// showShallow makes the helper's git take ends for those of the history.
func (p *pair) showShallow(ends []string) error {
	if len(ends) == 0 {
		return os.RemoveAll(p.link.Scratch(shallowFile))
	}
	return os.WriteFile(p.link.Scratch(shallowFile), []byte(lines(ends)), 0o644)
}

func (s *side) writeShallow(from, to []string) error {
	if slices.Equal(from, to) {
		return nil
	}
	text, err := s.Common.Optional(shallowFile, gitdir.MaxRefBytes)
	if err != nil || !slices.Equal(sortedIDs(strings.Fields(text)), from) {
		return errors.Join(err, gitdir.ErrMoved)
	}
	return s.replaceUnchanged(s.Common, shallowFile, text, lines(to))
}
