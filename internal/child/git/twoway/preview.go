package twoway

import (
	"errors"
	"maps"
	"slices"
	"strings"

	"github.com/cordon/cordon/internal/child/git/gitdir"
	"github.com/cordon/cordon/internal/child/git/handback"
	"github.com/cordon/cordon/internal/child/git/twoway/moves"
	"github.com/cordon/cordon/internal/child/git/twoway/shallow"
)

// preview returns a notice of what a round would carry to the host, if anything. It writes nothing.
func preview(link *handback.Link) []string {
	var changed []string
	p, err := openPair(link)
	if err == nil {
		changed, err = p.sandboxChanges()
	}
	switch {
	case err != nil:
		return []string{link.Noticef("the sandbox may have work in git, which arrives with its changes (%v)", err)}
	case len(changed) > 0:
		return []string{link.Noticef("the sandbox's work in git arrives with its changes: %s", moves.List(changed))}
	}
	return nil
}

// sandboxChanges names what the sandbox has changed since both sides last agreed.
func (p *pair) sandboxChanges() (changed []string, err error) {
	if err := errors.Join(p.host.read(), p.sandbox.read()); err != nil {
		return nil, err
	}
	for name := range p.changedRefs(p.sandbox) {
		if name == "HEAD" || strings.HasPrefix(name, "refs/") {
			changed = append(changed, gitdir.ShortName(name))
		}
	}
	slices.Sort(changed)
	ip := &indexPlan{}
	index, indexErr := p.sandbox.Index()
	stashes, stashErr := p.sandbox.readStash()
	operation, operationErr := p.sandbox.operation(&p.watch)
	settings, settingsErr := p.sandbox.changedKeys()
	ends, shallowErr := shallow.Ends(p.sandbox.Common, &p.watch)
	err = errors.Join(indexErr, shallowErr, stashErr, operationErr, settingsErr, p.readBaseIndex(ip, nil))
	for _, part := range []struct {
		name    string
		changed bool
	}{
		{"the index", len(index.Since(ip.base)) > 0},
		{"the stash", !sameStashes(stashes, gitdir.ParseLog(p.state.Of(wholeKind)[stashItem]))},
		{"an unfinished merge or rebase", operation.digest() != p.state.Of(wholeKind)[operationItem]},
		{"settings", len(settings)+len(p.changedPatterns()) > 0},
		{"the ends of the history", !slices.Equal(ends, slices.Sorted(maps.Keys(p.state.Of(shallow.Kind))))},
		{"a worktree", len(p.worktrees.Shared())+len(p.worktrees.Unshared()) > 0},
	} {
		if part.changed {
			changed = append(changed, part.name)
		}
	}
	return changed, err
}
