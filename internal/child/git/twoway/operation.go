package twoway

import (
	"errors"
	"maps"
	"slices"
	"strings"

	"github.com/cordon/cordon/internal/child/git/carried"
	"github.com/cordon/cordon/internal/child/git/gitdir"
	"github.com/cordon/cordon/internal/child/git/twoway/objects"
)

const (
	// operationItem names the operation among the items of wholeKind.
	operationItem = "operation"
	// cutItem names, among the same items, a file of the operation that the host has not been given whole.
	cutItem = "cut"
)

// operation is the files that git keeps during a merge, rebase, cherry-pick, revert, am or bisection, by their names.
type operation map[string]string

// operationUpdate is a side's next operation.
type operationUpdate struct {
	from, to operation
	wants    []objects.Object
}

// operation reads the side's operation.
func (s *side) operation(watch *gitdir.Watch) (operation, error) {
	return gitdir.ReadOperation(s.Own, watch)
}

// digest is the same for two operations that differ only in what the host would not be given.
func (o operation) digest() string {
	if len(o) == 0 {
		return ""
	}
	safe, _ := carried.Operation(o, nil)
	var text strings.Builder
	for _, name := range slices.Sorted(maps.Keys(safe)) {
		text.WriteString(name + " " + digest(safe[name]) + "\n")
	}
	return digest(text.String())
}

// planOperation adds the operation of the side that has changed it to the other's update.
func (p *pair) planOperation(pl *plan) error {
	theirs, hostErr := p.host.operation(&p.watch)
	mine, sandboxErr := p.sandbox.operation(&p.watch)
	if err := errors.Join(hostErr, sandboxErr); err != nil {
		return err
	}
	digests := map[*side]string{p.host: theirs.digest(), p.sandbox: mine.digest()}
	changed := map[*side]bool{}
	for s, now := range digests {
		if pending, ok := p.state.Of(s.kind(pendingWholeKind))[operationItem]; ok && pending == now {
			p.agreeOnOperation(now)
		}
	}
	for s, now := range digests {
		// An operation has many files, so a round that was cut short may have written some of them.
		changed[s] = now != p.state.Of(wholeKind)[operationItem] && !p.state.Has(s.kind(pendingWholeKind), operationItem)
	}
	switch {
	case digests[p.host] == digests[p.sandbox]:
		p.agreeOnOperation(digests[p.host])
	case changed[p.host] && changed[p.sandbox]:
		return errors.New("you are each in the middle of another merge or rebase")
	case changed[p.host] || !changed[p.sandbox] && p.state.Has(p.sandbox.kind(pendingWholeKind), operationItem):
		pl.in.operation = &operationUpdate{from: mine, to: theirs}
	default:
		safe, cut := carried.Operation(mine, theirs)
		if len(cut) > 0 {
			p.state.Set(wholeKind, cutItem, slices.Min(cut))
		}
		wants, err := p.objectsIn(safe)
		pl.out.operation = &operationUpdate{theirs, safe, wants}
		return err
	}
	return nil
}

func (p *pair) agreeOnOperation(digest string) {
	if p.state.Set(wholeKind, operationItem, digest); digest == "" {
		p.state.Drop(wholeKind, cutItem)
	}
	for _, s := range p.sides() {
		p.state.Drop(s.kind(pendingWholeKind), operationItem)
	}
}

// objectsIn returns the commits that an operation names. Any word may be one, and a list of things to do has abbreviations.
func (p *pair) objectsIn(o operation) (wants []objects.Object, err error) {
	var words []string
	for name, text := range o {
		if !carried.NamesCommits(name) {
			continue
		}
		for word := range strings.FieldsSeq(text) {
			if len(word) >= 4 && strings.Trim(word, "0123456789abcdef") == "" {
				words = append(words, word)
			}
		}
	}
	if len(words) == 0 {
		return nil, nil
	}
	found, err := objects.LookUpWithSandbox(p.link, words)
	return slices.DeleteFunc(found, func(w objects.Object) bool { return w.Kind != "commit" }), err
}

// writeOperation writes an update's operation, if it has one. Git has no lock for these files, so the caller holds the index's.
func (p *pair) writeOperation(u *update) error {
	o, s := u.operation, u.to
	if o == nil {
		return nil
	}
	if now, err := s.operation(&gitdir.Watch{}); err != nil || !maps.Equal(now, o.from) {
		return errors.Join(err, gitdir.ErrMoved)
	}
	p.state.Set(s.kind(pendingWholeKind), operationItem, o.to.digest())
	errs := []error{p.save()}
	for name := range o.from {
		if _, stays := o.to[name]; !stays {
			errs = append(errs, s.Own.Remove(name))
		}
	}
	for name, text := range o.to {
		if old, exists := o.from[name]; !exists || old != text {
			errs = append(errs, s.swap(s.Own, name, text, p.link.Ended && s.isHost()))
		}
	}
	for _, dir := range gitdir.OperationDirs() {
		s.Own.RemoveEmpty(dir)
	}
	err := errors.Join(errs...)
	if err == nil {
		p.agreeOnOperation(o.to.digest())
	}
	return err
}
