package twoway

import (
	"errors"
	"fmt"
	"slices"

	"github.com/cordon/cordon/internal/child/git/gitdir"
	"github.com/cordon/cordon/internal/child/git/twoway/logs"
	"github.com/cordon/cordon/internal/child/git/twoway/objects"
	"github.com/cordon/cordon/internal/model/gitmsg"
)

const (
	stashRef = "refs/stash"
	// stashItem names the stashes among the items of wholeKind.
	stashItem = "stash"
)

// syncStash gives both sides the host's stashes, without those that the sandbox has dropped, and with those that it has added.
func (p *pair) syncStash() error {
	theirs, hostErr := p.host.readStash()
	mine, sandboxErr := p.sandbox.readStash()
	if err := errors.Join(hostErr, sandboxErr); err != nil {
		return err
	}
	lists := map[*side][]gitdir.LogEntry{p.host: theirs, p.sandbox: mine}
	for s, list := range lists {
		if pending, ok := p.state.Of(s.kind(pendingWholeKind))[stashItem]; ok && sameStashes(gitdir.ParseLog(pending), list) {
			p.state.Set(wholeKind, stashItem, pending)
		}
		p.state.Drop(s.kind(pendingWholeKind), stashItem)
	}
	merged := p.mergeStashes(theirs, mine)
	if !sameStashes(merged, theirs) {
		p.host.noteWrite(stashRef)
		if err := p.prepareStash(theirs, merged); err != nil {
			return fmt.Errorf("the stash: %w", err)
		}
		// If the round ends after this write, the host has had all of the sandbox's changes.
		if err := p.writeStash(p.host, theirs, merged, mine); err != nil {
			return err
		}
	}
	if p.stashAgreed = true; !sameStashes(merged, mine) {
		p.sandbox.noteWrite(stashRef)
		return p.unlessEnded(p.writeStash(p.sandbox, mine, merged, merged))
	}
	p.state.Set(wholeKind, stashItem, gitdir.FormatLog("", merged))
	return nil
}

// mergeStashes returns the stashes that both sides are to have, given the host's and the sandbox's.
func (p *pair) mergeStashes(theirs, mine []gitdir.LogEntry) []gitdir.LogEntry {
	base := gitdir.ParseLog(p.state.Of(wholeKind)[stashItem])
	if sameStashes(theirs, base) {
		return mine
	}
	return slices.Concat(without(theirs, without(base, mine)), without(without(mine, base), theirs))
}

// prepareStash sends the stashes that the host gains, and logs those of the user's that it loses.
func (p *pair) prepareStash(before, after []gitdir.LogEntry) error {
	added, dropped := without(after, before), without(before, after)
	var wants []objects.Object
	for _, e := range added {
		wants = append(wants, objects.Object{ID: e.ID, Kind: "commit"})
	}
	if err := p.send(wants); err != nil {
		return err
	}
	var lost []gitdir.LogEntry
	for _, e := range dropped {
		if !p.state.Has(ownStashKind, e.ID) {
			lost = append(lost, gitdir.NewLogEntry(e.ID, "dropped stash: "+e.Message))
		}
	}
	for _, e := range added {
		// A second entry for one of the user's stashes does not make that the sandbox's.
		if !slices.ContainsFunc(before, func(old gitdir.LogEntry) bool { return old.ID == e.ID }) {
			p.state.Set(ownStashKind, e.ID, "")
		}
	}
	return p.rescue(lost, nil)
}

func sameStashes(a, b []gitdir.LogEntry) bool {
	return slices.EqualFunc(a, b, func(a, b gitdir.LogEntry) bool { return a.ID == b.ID })
}

// without returns the entries of list that others lack. Each of others cancels one entry.
func without(list, others []gitdir.LogEntry) (rest []gitdir.LogEntry) {
	count := map[string]int{}
	for _, e := range others {
		count[e.ID]++
	}
	for _, e := range list {
		if count[e.ID]--; count[e.ID] < 0 {
			rest = append(rest, e)
		}
	}
	return rest
}

// readStash returns the side's stashes, oldest first.
func (s *side) readStash() (_ []gitdir.LogEntry, err error) {
	top := s.refs[stashRef]
	if top == gitdir.Broken {
		return nil, fmt.Errorf("the %s's %s is damaged", s.name, stashRef)
	} else if !gitmsg.IsID(top) {
		return nil, nil
	}
	source := "logs/" + stashRef
	if s.Reftable() {
		source = "reftable/tables.list"
	}
	if stamp := s.pair.watch.Add(s.Common, source); !s.stashStamp.Holds(stamp) {
		if s.stashes, err = s.log(stashRef); err != nil {
			s.stashStamp = gitdir.Stamp{}
			return nil, err
		}
		s.stashStamp = stamp
	}
	if len(s.stashes) == 0 {
		return []gitdir.LogEntry{gitdir.NewLogEntry(top, "")}, nil
	}
	return s.stashes, nil
}

// writeStash replaces a side's stashes, if they are still from. base is what both sides have then agreed on.
func (p *pair) writeStash(s *side, from, to, base []gitdir.LogEntry) error {
	p.state.Set(s.kind(pendingWholeKind), stashItem, gitdir.FormatLog("", to))
	if err := p.save(); err != nil {
		return err
	}
	c := &change{name: stashRef, from: s.refs[stashRef], log: to}
	if len(to) > 0 {
		c.to = to[len(to)-1].ID
	}
	expect := func(log []gitdir.LogEntry, err error) error {
		if err == nil && len(log) > 0 && c.from != "" && !sameStashes(log, from) {
			err = gitdir.ErrMoved
		}
		return errors.Join(err, s.expect(c))
	}
	var err error
	switch {
	case s.Reftable():
		err = p.link.UpdateTables(s.Common, func() (err error) {
			if err = s.expect(c); err == nil && c.from != "" {
				if err = expect(logs.FromTables(p.link, stashRef)); err == nil {
					err = s.replayAll([]*change{{name: stashRef}})
				}
			}
			if err != nil || len(to) == 0 {
				return err
			}
			return s.replay(c)
		})
	case len(to) == 0:
		err = s.deleteRefs([]*change{c})
	default:
		// The log is the list, and goes last: until it is written, the next round does this again.
		err = s.locked(s.Common, stashRef, func() error {
			if err := expect(s.log(stashRef)); err != nil {
				return err
			}
			if err := s.replace(s.Common, stashRef, c.to+"\n"); err != nil {
				return err
			}
			return s.replace(s.Common, "logs/"+stashRef, gitdir.FormatLog("", to))
		})
	}
	if err == nil {
		p.state.Set(wholeKind, stashItem, gitdir.FormatLog("", base))
		p.state.Drop(s.kind(pendingWholeKind), stashItem)
	}
	return err
}
