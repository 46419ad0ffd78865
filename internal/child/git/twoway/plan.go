package twoway

import (
	"errors"
	"fmt"
	"maps"
	"path"
	"slices"
	"strings"

	"github.com/cordon/cordon/internal/child/git/gitdir"
	"github.com/cordon/cordon/internal/model/gitmsg"
)

const maxChangedRefs = 50_000

const (
	branches = "refs/heads/"
	tags     = "refs/tags/"
	remotes  = "refs/remotes/"
	symbolic = "ref: "
)

// change is a new value for a ref. "" is no ref. If from and to are equal, only the reflog grows.
type change struct {
	name, from, to string
	log            []gitdir.LogEntry
	// logMark is the item of logKind once log has been written.
	logMark string
	// renames is the deletion of the branch that this new one was renamed from, or nil.
	renames *change
	done    bool
}

// update is what a round writes to one side.
type update struct {
	to   *side
	refs map[string]*change
	// index and operation are nil unless they change.
	index     *indexUpdate
	operation *operationUpdate
}

// plan is what a round does about the refs and the checkout. The checkout is HEAD with its branch,
// the index and any merge or rebase. It is carried as a whole or not at all, since an index beside
// another commit than its own would make the next commit undo the difference.
type plan struct {
	out, in update
	// refused has the reason for each of the sandbox's refs that the host does not take.
	refused map[string]string
	// split says why the checkout is not carried, or is empty if it is.
	split string
	index *indexPlan
}

func (u *update) add(name, to string) *change {
	u.refs[name] = &change{name: name, from: u.to.refs[name], to: to}
	return u.refs[name]
}

// value returns what a ref will be after the update.
func (u *update) value(name string) string {
	if c := u.refs[name]; c != nil {
		return c.to
	}
	return u.to.refs[name]
}

// head returns the branch and the commit that will be checked out after the update.
func (u *update) head() (branch, id string) {
	if branch, isSymbolic := strings.CutPrefix(u.value("HEAD"), symbolic); isSymbolic {
		return branch, u.value(branch)
	}
	return "HEAD", u.value("HEAD")
}

// inCheckout reports whether a ref is part of the side's checkout.
func (u *update) inCheckout(name string) bool {
	return !strings.HasPrefix(name, "refs/") || u.to.refs["HEAD"] == symbolic+name
}

// dropCheckout takes the checkout out of the update, and returns the refs that were to change.
func (u *update) dropCheckout() (dropped []string) {
	for name, c := range u.refs {
		if u.inCheckout(name) {
			if delete(u.refs, name); c.from != c.to {
				dropped = append(dropped, name)
			}
		}
	}
	u.index, u.operation = nil, nil
	return dropped
}

func (pl *plan) refuse(name, format string, args ...any) {
	delete(pl.out.refs, name)
	// The refs of an operation, such as ORIG_HEAD, are not worth a word.
	if name == "HEAD" || strings.HasPrefix(name, "refs/") {
		pl.refused[name] = fmt.Sprintf(format, args...)
	}
}

// checkTogether splits the checkout if the two sides would end on different branches or commits.
func (pl *plan) checkTogether() {
	hostBranch, hostID := pl.out.head()
	if branch, id := pl.in.head(); pl.split == "" && (branch != hostBranch || id != hostID) {
		pl.split = "you and the sandbox are on different commits"
	}
}

// dropCheckouts takes both sides' checkouts out of the plan.
func (pl *plan) dropCheckouts() {
	pl.in.dropCheckout()
	for _, name := range pl.out.dropCheckout() {
		pl.refuse(name, "your checkout stays as it is")
	}
}

// syncRefs carries the refs and the checkout.
func (p *pair) syncRefs() error {
	p.recoverRefs()
	pl := p.planRefs()
	// Each becomes a file and a reflog on the host, and too many would make its refs unreadable.
	if n := len(pl.out.refs); n > maxChangedRefs || n > 0 && len(p.state.Of(refKind)) > 4*maxChangedRefs {
		return fmt.Errorf("the sandbox has changed over %d refs", maxChangedRefs)
	}
	if pl.checkTogether(); pl.split == "" {
		if err := errors.Join(p.planOperation(pl), p.planIndex(pl)); errors.Is(err, gitdir.ErrMoved) {
			return err
		} else if err != nil {
			pl.split = err.Error()
		}
	}
	p.planLogs(pl)
	p.sendPlanned(pl)
	if pl.split != "" {
		pl.dropCheckouts()
		p.remark("the sandbox's HEAD and index are not carried, since %s", pl.split)
	}
	for _, u := range []*update{&pl.out, &pl.in} {
		p.recordIntent(u)
	}
	if err := p.save(); err != nil {
		return err
	}
	outWhole, outErr := p.apply(&pl.out)
	inWhole, inErr := p.apply(&pl.in)
	var indexErr error
	if pl.split == "" {
		p.checkoutAgreed = outWhole
		indexErr = p.unlessEnded(p.agreeOnIndex(pl, outWhole, inWhole))
	}
	return errors.Join(outErr, p.unlessEnded(inErr), indexErr, p.keep(pl.refused))
}

// changedRefs returns the refs that a side has changed. It leaves out Cordon's own, and the stash, which is carried as a list.
func (p *pair) changedRefs(s *side) map[string]bool {
	changed, shared := map[string]bool{}, 0
	for name, value := range s.refs {
		base, inBase := p.base[name]
		if inBase {
			shared++
		}
		if value != base {
			changed[name] = true
		}
	}
	if shared < len(p.base) {
		for name := range p.base {
			if s.refs[name] == "" {
				changed[name] = true
			}
		}
	}
	maps.DeleteFunc(changed, func(name string, _ bool) bool {
		return name == stashRef || gitmsg.IsPin(name) || strings.HasPrefix(name, gitmsg.ExportsPrefix) || p.top != nil && !gitdir.PerWorktree(name)
	})
	return changed
}

// planRefs decides about each ref that either side has changed.
func (p *pair) planRefs() *plan {
	pl := &plan{out: update{to: p.host, refs: map[string]*change{}}, in: update{to: p.sandbox, refs: map[string]*change{}}, refused: map[string]string{}}
	changed := p.changedRefs(p.host)
	maps.Copy(changed, p.changedRefs(p.sandbox))
	compared := p.remotes()
	for name := range changed {
		if p.planRef(pl, name); compared.Withholds(name) {
			delete(pl.out.refs, name)
			delete(pl.refused, name)
		}
	}
	for _, name := range pl.out.clashing() {
		pl.refuse(name, "its name clashes with a ref of yours")
	}
	for _, name := range pl.in.clashing() {
		delete(pl.in.refs, name)
	}
	return pl
}

func (p *pair) planRef(pl *plan, name string) {
	base, mine, theirs := p.base[name], p.sandbox.refs[name], p.host.refs[name]
	if kept := p.state.Of(keptKind)[name]; mine != base && gitmsg.IsID(theirs) && theirs == p.host.refs[kept] {
		// The user has moved the ref to what was kept of it.
		base = theirs
		p.agree(name, base)
	}
	switch {
	case mine == gitdir.Broken || theirs == gitdir.Broken:
	case mine == theirs:
		p.agree(name, mine)
	case mine == base:
		pl.in.add(name, theirs)
	case theirs == base:
		pl.out.add(name, mine)
		if why := p.objection(name, mine); why != "" {
			pl.refuse(name, "%s", why)
		}
	case name != "HEAD" && (!strings.HasPrefix(name, "refs/") || !gitmsg.IsID(mine)), p.isAncestor(mine, theirs):
		// The sandbox loses no commit by taking the host's.
		pl.in.add(name, theirs)
	default:
		pl.refuse(name, "you have changed it too")
		p.sandbox.noteWrite(name)
	}
}

// objection says why the host may not be given a value for a ref, or returns "".
func (p *pair) objection(name, value string) string {
	target, isSymbolic := strings.CutPrefix(value, symbolic)
	isRemoteHead := strings.HasPrefix(name, remotes) && path.Base(name) == "HEAD"
	switch {
	case strings.HasPrefix(name, "refs/replace/"):
		return "it would change what your git shows of other commits"
	case name+"/" == gitmsg.ExportsPrefix || name+"/" == gitmsg.PinsPrefix:
		return "Cordon needs that name"
	case p.elsewhere[name] != "":
		return "it is checked out in " + p.elsewhere[name]
	case name == "HEAD" && p.elsewhere[target] != "":
		return gitdir.ShortName(target) + " is checked out in " + p.elsewhere[target]
	case isSymbolic && (name != "HEAD" || !strings.HasPrefix(target, branches)) && (!isRemoteHead || !strings.HasPrefix(target, remotes)):
		return "it is a symbolic ref"
	}
	return ""
}

// clashing returns the new refs that git could not store, since a name cannot be both a ref and a directory of refs.
func (u *update) clashing() (clashing []string) {
	var after *gitdir.NameSet
	for name, c := range u.refs {
		if c.from != "" {
			continue
		}
		if after == nil {
			after = gitdir.NewNameSet()
			for _, other := range slices.Concat(slices.Collect(maps.Keys(u.to.refs)), slices.Collect(maps.Keys(u.refs))) {
				if u.value(other) != "" {
					after.Add(other)
				}
			}
		}
		if after.Clashes(name) {
			clashing = append(clashing, name)
		}
	}
	return clashing
}

// agree records a value that both sides have, or have had.
func (p *pair) agree(name, value string) {
	if p.base[name] = value; value == "" {
		delete(p.base, name)
	}
	if value == p.launch[name] && name != "HEAD" {
		p.state.Drop(refKind, name)
	} else {
		p.state.Set(refKind, name, value)
	}
}
