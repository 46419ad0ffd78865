package twoway

import (
	"cmp"
	"maps"
	"slices"
	"strconv"
	"strings"

	"github.com/cordon/cordon/internal/child/git/gitdir"
	"github.com/cordon/cordon/internal/child/git/twoway/moves"
	"github.com/cordon/cordon/internal/model/obeyed"
)

// summary returns a notice of what the sandbox has done to the host's repository, if anything.
func (p *pair) summary() []string {
	stashes := slices.DeleteFunc(gitdir.ParseLog(p.state.Of(wholeKind)[stashItem]), func(e gitdir.LogEntry) bool { return !p.state.Has(ownStashKind, e.ID) })
	if text := (moves.Repository{Link: p.link, Launch: p.launch}).Describe(p.state, len(stashes)); text != "" {
		return []string{inWorktree(p.link.Job, "%s", text)}
	}
	return nil
}

// recordObeyed notes the obeyed files among changes to the host's index. The guard keeps a
// workload from writing such a file, but git on the host would write it from there.
func (p *pair) recordObeyed(changes gitdir.IndexChanges) {
	p = cmp.Or(p.top, p)
	rules := obeyed.New()
	top := rules.Start(p.link.Host.Worktree, true)
	for name, stages := range changes {
		state := top
		for part := range strings.SplitSeq(name, "/") {
			state = rules.Step(state, part)
		}
		if (state.Holds() || state.Leads()) && len(stages) > 0 && len(p.state.Of(obeyedKind)) < 4*moves.MaxNamed {
			p.state.Set(obeyedKind, strconv.QuoteToGraphic(name), "")
		}
	}
}

// leftBehind returns notices of what the sandbox has changed that the host is never given, or that the user should review.
func (p *pair) leftBehind() (notices []string) {
	say := func(format string, args ...any) { notices = append(notices, inWorktree(p.link.Job, format, args...)) }
	changed, _ := p.sandbox.changedKeys() // The round has said if they cannot be read.
	names := slices.DeleteFunc(slices.Sorted(maps.Keys(changed)), func(key string) bool {
		// Git and git-lfs set these unasked, and a cloned submodule gets a notice of its own.
		return strings.HasPrefix(key, "lfs.") || strings.HasPrefix(key, "submodule.") || strings.HasPrefix(key, "extensions.") ||
			key == "core.repositoryformatversion" || key == "core.worktree"
	})
	if names = append(names, p.changedPatterns()...); len(names) > 0 {
		say("these git settings of the sandbox's are not carried over: %s", moves.List(names))
	}
	if name := p.state.Of(wholeKind)[cutItem]; name != "" {
		say("the unfinished rebase or merge is carried over without the lines of %s that could run a program", name)
	}
	if names := slices.Sorted(maps.Keys(p.state.Of(obeyedKind))); len(names) > 0 {
		say("the sandbox staged or committed files that your tools would obey, and git may write them at your next checkout, stash or reset: %s", moves.List(names))
	}
	if names := p.worktrees.Unshared(); len(names) > 0 {
		say("the branches of the worktrees that the sandbox added have arrived, but your git does not know the worktrees: %s", moves.List(names))
	}
	return notices
}
