package twoway

import (
	"fmt"
	"maps"
	"slices"
	"strconv"
	"strings"

	"github.com/cordon/cordon/internal/child/git/gitdir"
	"github.com/cordon/cordon/internal/model/gitmsg"
	"github.com/cordon/cordon/internal/model/obeyed"
)

// maxNamed is how many branches, tags or settings a notice names.
const maxNamed = 8

// recordMove adds a change of the host's HEAD, or of a branch or a tag, to the summary. The item has a line for
// each run of the sandbox's moves, with the values before and after. The host's own moves lie between the runs.
func (p *pair) recordMove(c *change) {
	const maxRuns = 64
	if c.name != "HEAD" && !strings.HasPrefix(c.name, branches) && !strings.HasPrefix(c.name, tags) {
		return
	}
	runs := p.state.Of(movedKind)[c.name]
	if strings.HasSuffix(runs, "\t"+c.from+"\n") || strings.Count(runs, "\n") == maxRuns {
		runs = runs[:strings.LastIndexByte(runs, '\t')]
	} else {
		runs += c.from
	}
	p.state.Set(movedKind, c.name, runs+"\t"+c.to+"\n")
}

// summary returns a notice of what the sandbox has done to the host's branches, tags and HEAD, if anything.
func (p *pair) summary() []string {
	var moved, tagged []string
	var head string
	for _, name := range slices.Sorted(maps.Keys(p.state.Of(movedKind))) {
		runs := strings.Split(strings.TrimSuffix(p.state.Of(movedKind)[name], "\n"), "\n")
		from, _, _ := strings.Cut(runs[0], "\t")
		_, to, _ := strings.Cut(runs[len(runs)-1], "\t")
		switch short := shortName(name); {
		case from == to:
		case name == "HEAD" && gitmsg.IsID(to):
			head = "HEAD is detached at " + to[:12]
		case name == "HEAD":
			head = "you are now on " + shortName(strings.TrimPrefix(to, symbolic))
		case strings.HasPrefix(name, tags):
			tagged = append(tagged, short)
		case len(moved) >= maxNamed:
			moved = append(moved, short)
		case to == "":
			moved = append(moved, fmt.Sprintf("%s was deleted (it was %.12s)", short, from))
		case from == "":
			moved = append(moved, short+p.describeNew(to))
		default:
			moved = append(moved, short+p.describeRuns(runs))
		}
	}
	if len(moved) > maxNamed {
		moved = append(moved[:maxNamed], fmt.Sprint(len(moved)-maxNamed, " more branches changed"))
	}
	if len(tagged) > 0 {
		moved = append(moved, "tags changed: "+list(tagged))
	}
	stashes := len(slices.DeleteFunc(gitdir.ParseLog(p.state.Of(wholeKind)[stashItem]), func(e gitdir.LogEntry) bool { return !p.state.Has(ownStashKind, e.ID) }))
	if stashes > 0 {
		moved = append(moved, fmt.Sprint("the stash gained ", stashes))
	}
	if head != "" {
		moved = append(moved, head)
	}
	if len(moved) == 0 {
		return nil
	}
	return []string{inWorktree(p.link.Job, "%s", strings.Join(moved, "; "))}
}

func (p *pair) describeNew(id string) string {
	if count := p.count(id, slices.Collect(maps.Values(p.launch))...); count > 0 {
		return " is new, with " + commits(count)
	}
	return " is new"
}

func (p *pair) describeRuns(runs []string) string {
	gained, lost := 0, 0
	for _, run := range runs {
		if from, to, _ := strings.Cut(run, "\t"); from != "" && to != "" {
			gained, lost = gained+p.count(to, from), lost+p.count(from, to)
		}
	}
	switch {
	case lost == 0:
		return " gained " + commits(gained)
	case gained == 0:
		return " went back by " + commits(lost)
	}
	return fmt.Sprintf(" was rewritten: it gained %s and lost %d", commits(gained), lost)
}

// count returns how many commits id reaches and others do not. It only informs, so an error counts as none.
func (p *pair) count(id string, others ...string) (count int) {
	input := id + "\n"
	if others = sortedIDs(others); len(others) > 0 {
		input += "^" + strings.Join(others, "\n^") + "\n"
	}
	out, _ := p.link.Git(input, nil, "rev-list", "--count", "--ignore-missing", "--stdin")
	_, _ = fmt.Sscan(out, &count)
	return count
}

func commits(count int) string {
	if count == 1 {
		return "1 commit"
	}
	return fmt.Sprint(count, " commits")
}

func list(names []string) string {
	if len(names) <= maxNamed {
		return strings.Join(names, ", ")
	}
	return fmt.Sprint(strings.Join(names[:maxNamed], ", "), " and ", len(names)-maxNamed, " more")
}

// recordObeyed notes the obeyed files among changes to the host's index. The guard keeps a
// workload from writing such a file, but git on the host would write it from there.
func (p *pair) recordObeyed(changes gitdir.IndexChanges) {
	rules := obeyed.New()
	top := rules.Start(p.link.Host.Worktree, true)
	for name, stages := range changes {
		state := top
		for part := range strings.SplitSeq(name, "/") {
			state = rules.Step(state, part)
		}
		if (state.Holds() || state.Leads()) && len(stages) > 0 && len(p.state.Of(obeyedKind)) < 4*maxNamed {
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
		return strings.HasPrefix(key, "lfs.") || strings.HasPrefix(key, "submodule.") || strings.HasPrefix(key, "extensions.") || key == "core.repositoryformatversion"
	})
	for _, name := range patternFiles() {
		if text, err := p.sandbox.patterns(&gitdir.Watch{}, name); err == nil && digest(text) != p.state.Of(p.sandbox.kind(patternsKind))[name] {
			names = append(names, name)
		}
	}
	if len(names) > 0 {
		say("these git settings of the sandbox's are not carried over: %s", list(names))
	}
	if name := p.state.Of(wholeKind)[cutItem]; name != "" {
		say("the unfinished rebase or merge is carried over without the lines of %s that could run a program", name)
	}
	if names := slices.Sorted(maps.Keys(p.state.Of(obeyedKind))); len(names) > 0 {
		say("the sandbox staged or committed files that your tools would obey, and git may write them at your next checkout, stash or reset: %s", list(names))
	}
	worktrees, _ := p.sandbox.Own.List("worktrees") // As above.
	if worktrees = slices.DeleteFunc(worktrees, func(name string) bool { return strings.HasPrefix(name, standInPrefix) }); len(worktrees) > 0 {
		slices.Sort(worktrees)
		say("the branches of the worktrees that the sandbox added have arrived, but your git does not know the worktrees: %s", list(worktrees))
	}
	return notices
}
