package twoway

import (
	"errors"
	"maps"
	"slices"
	"strings"

	"github.com/cordon/cordon/internal/child/git/gitdir"
	"github.com/cordon/cordon/internal/child/git/twoway/moves"
	"github.com/cordon/cordon/internal/child/git/twoway/objects"
	"github.com/cordon/cordon/internal/child/git/twoway/record"
	"github.com/cordon/cordon/internal/model/gitmsg"
)

// recordIntent notes what an update is about to write. Without that, a write that the state does not
// know of would look like the other side's own change.
func (p *pair) recordIntent(u *update) {
	for name, c := range u.refs {
		if c.from != c.to {
			p.state.Set(u.to.kind(pendingRefKind), name, c.to)
			u.to.noteWrite(name)
		}
	}
	if u.index != nil {
		if len(u.index.changes) > 0 {
			u.to.noteWrite("index")
		}
		if u.to.isHost() {
			p.recordObeyed(u.index.changes)
		}
		for name, stages := range u.index.changes {
			p.state.Set(u.to.kind(pendingIndexKind), name, stages.String())
		}
	}
}

// recoverRefs finds out which refs an earlier round had written before it was cut short.
func (p *pair) recoverRefs() {
	for _, s := range p.sides() {
		for name, value := range p.state.Of(s.kind(pendingRefKind)) {
			if s.refs[name] == value {
				p.finishChange(s, &change{name: name, from: p.base[name], to: value})
			}
			p.state.Drop(s.kind(pendingRefKind), name)
		}
	}
}

// finishChange records a change that a side has been given.
func (p *pair) finishChange(s *side, c *change) {
	if c.from != c.to {
		if p.agree(c.name, c.to); s.isHost() {
			c.record(p.state)
		}
	}
	if c.to == "" {
		p.state.Drop(logKind, c.name)
	} else if c.logMark != "" {
		p.state.Set(logKind, c.name, c.logMark)
	}
}

// record adds a change of the host's to those that are summed up for the user.
func (c *change) record(state *record.Record) {
	if moves.Record(state, c.name, c.from, c.to); c.renames != nil {
		moves.RecordRename(state, c.renames.name, c.name)
	}
}

// apply writes an update, and reports whether that included its whole checkout.
// It holds the index's lock meanwhile, so no git commits between the ref's change and the index's.
func (p *pair) apply(u *update) (whole bool, err error) {
	s, planned := u.to, slices.Collect(maps.Values(u.refs))
	defer func() {
		for _, c := range planned {
			if c.done {
				p.finishChange(s, c)
			}
			p.state.Drop(s.kind(pendingRefKind), c.name)
		}
	}()
	if u.index == nil && u.operation == nil && !slices.ContainsFunc(planned, func(c *change) bool { return u.inCheckout(c.name) }) {
		_, err := p.applyRefs(u)
		return true, err
	}
	began := false
	err = s.locked(s.Own, "index", func() (err error) {
		if u.index != nil && !u.index.stamp.Same(s.Own.Stamp("index")) {
			return gitdir.ErrMoved
		}
		began = true
		if whole, err = p.applyRefs(u); !whole {
			return err
		}
		checkoutErr := p.writeIndex(u)
		if checkoutErr == nil {
			checkoutErr = p.writeOperation(u)
		}
		whole = checkoutErr == nil
		return errors.Join(err, checkoutErr)
	})
	if !began {
		u.dropCheckout()
		_, refsErr := p.applyRefs(u)
		err = errors.Join(err, refsErr)
	}
	return whole, err
}

// applyRefs writes an update's refs, and reports whether HEAD then leads where it was to.
func (p *pair) applyRefs(u *update) (arrived bool, err error) {
	s := u.to
	wantBranch, wantID := u.head()
	_, before := s.refs.Resolve("HEAD")
	var deletions, first, last []*change
	deleted := gitdir.NewNameSet()
	for _, name := range slices.Sorted(maps.Keys(u.refs)) {
		if c := u.refs[name]; c.to == "" {
			deletions = append(deletions, c)
			deleted.Add(name)
		}
	}
	for _, name := range slices.Sorted(maps.Keys(u.refs)) {
		switch c := u.refs[name]; {
		case c.to == "" || name == "HEAD":
		case deleted.Clashes(name):
			last = append(last, c)
		default:
			first = append(first, c)
		}
	}
	if err := p.rescueUnlogged(s, first); err != nil {
		return false, err
	}
	// New refs come before deletions, so that the commits of a renamed branch always have a ref.
	err = s.setRefs(first)
	deleteErr := p.rescueRefs(s, deletions, first)
	if deleteErr == nil {
		deleteErr = s.deleteRefs(deletions)
	}
	if err = errors.Join(err, deleteErr); deleteErr == nil {
		err = errors.Join(err, s.setRefs(last))
	}
	if wantBranch != "HEAD" && s.refs[wantBranch] != wantID {
		return false, err
	}
	if head := u.refs["HEAD"]; head != nil {
		err = errors.Join(err, s.setHead(head, before, wantID))
		return head.done || head.from == head.to, err
	}
	return true, err
}

// keep gives each refused ref a name beneath refs/cordon/, and says so. It removes
// such a name once the two sides agree again, and the host's ref has its commits.
func (p *pair) keep(refused map[string]string) error {
	var errs []error
	var changes, merged []*change
	for name, why := range refused {
		id := p.sandbox.refs[name]
		if !gitmsg.IsID(id) {
			p.remark("the sandbox's change to %s is not carried, since %s", gitdir.ShortName(name), why)
			continue
		}
		kept := p.state.Of(keptKind)[name]
		if kept == "" {
			if kept = name; p.top != nil {
				kept = "refs/worktrees/" + p.entry + "/" + name
			}
			kept = p.link.KeptName(kept, id, p.host.refs)
			p.state.Set(keptKind, name, kept)
		}
		if p.host.refs[kept] != id {
			if len(changes)+len(errs) == maxRetries {
				continue // The end of the sandbox hands the others back.
			}
			if err := p.send([]objects.Object{{ID: id}}); err != nil {
				errs = append(errs, errors.New(gitdir.ShortName(name)+": "+err.Error()))
				continue
			}
			changes = append(changes, &change{name: kept, from: p.host.refs[kept], to: id})
		}
		p.remark("the sandbox's %s is kept as %s, since %s", gitdir.ShortName(name), kept, why)
	}
	for name, kept := range p.state.Of(keptKind) {
		id, theirs := p.host.refs[kept], p.host.refs[name]
		if refused[name] != "" || theirs != p.sandbox.refs[name] {
			continue
		}
		if p.state.Drop(keptKind, name); strings.HasPrefix(name, "refs/") && p.isAncestor(id, theirs) {
			merged = append(merged, &change{name: kept, from: id})
		} else if id != "" {
			p.report("what the sandbox once had as %s is kept as %s", gitdir.ShortName(name), kept)
		}
	}
	return errors.Join(append(errs, p.host.setRefs(changes), p.host.deleteRefs(merged))...)
}
