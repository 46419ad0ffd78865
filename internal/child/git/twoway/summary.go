package twoway

import (
	"cmp"
	"maps"
	"slices"
	"strconv"
	"strings"

	"github.com/cordon/cordon/internal/child/git/gitdir"
	"github.com/cordon/cordon/internal/child/git/twoway/moves"
	"github.com/cordon/cordon/internal/child/git/twoway/settings"
)

// summary returns notices of what the sandbox has done to the host's repository, if anything.
func (p *pair) summary() []string {
	stashes := slices.DeleteFunc(gitdir.ParseLog(p.state.Of(wholeKind)[stashItem]), func(e gitdir.LogEntry) bool { return !p.state.Has(ownStashKind, e.ID) })
	var notices []string
	if text := (moves.Repository{Link: p.link, Launch: p.launch, Now: p.host.refs}).Describe(p.state, len(stashes)); text != "" {
		notices = append(notices, p.link.Noticef("%s", text))
	}
	if keys := settings.Carried(p.state); len(keys) > 0 {
		notices = append(notices, p.link.Noticef("the sandbox changed these git settings of yours: %s", strings.Join(keys, ", ")))
	}
	return notices
}

// recordObeyed notes the obeyed files among changes to the host's index. The guard keeps a
// workload from writing such a file, but git on the host would write it from there.
func (p *pair) recordObeyed(changes gitdir.IndexChanges) {
	p = cmp.Or(p.top, p)
	for _, name := range moves.Obeyed(p.link.Host.Worktree, maps.Keys(p.state.Of(heldKind)), maps.Keys(changes)) {
		if len(changes[name]) > 0 && len(p.state.Of(obeyedKind)) < 4*moves.MaxNamed {
			p.state.Set(obeyedKind, strconv.QuoteToGraphic(name), "")
		}
	}
}

// leftBehind returns notices of what the sandbox has changed that the host is never given.
func (p *pair) leftBehind() (notices []string) {
	say := func(format string, args ...any) { notices = append(notices, p.link.Noticef(format, args...)) }
	changed, _ := p.sandbox.changedKeys() // The round has said if they cannot be read.
	names := slices.DeleteFunc(slices.Sorted(maps.Keys(changed)), func(key string) bool {
		// Git and git-lfs set these unasked, and a cloned submodule gets a notice of its own.
		return strings.HasPrefix(key, "lfs.") || strings.HasPrefix(key, "submodule.") && changed[key] != "" || strings.HasPrefix(key, "extensions.") ||
			key == "core.repositoryformatversion" || key == "core.worktree"
	})
	if names = append(names, p.changedPatterns()...); len(names) > 0 {
		say("these git settings of the sandbox's are not carried over: %s", moves.List(names))
	}
	if names := p.remotes().Dropped; len(names) > 0 {
		say("the sandbox renamed or removed remotes, which stay as they were for you, with their branches and upstreams: %s", moves.List(names))
	}
	if name := p.state.Of(wholeKind)[cutItem]; name != "" {
		say("the unfinished rebase or merge is carried over without the lines of %s that could run a program", name)
	}
	if names := p.worktrees.Unshared(); len(names) > 0 {
		say("the branches of the worktrees that the sandbox added have arrived, but your git does not know the worktrees: %s", moves.List(names))
	}
	return notices
}
