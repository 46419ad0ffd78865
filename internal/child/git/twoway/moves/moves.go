// Package moves remembers how a sandbox has moved the host's branches, tags and HEAD, and sums
// that up for the user. It runs in the git helper, without root.
package moves

import (
	"cmp"
	"fmt"
	"maps"
	"slices"
	"strings"

	"github.com/cordon/cordon/internal/child/git/gitdir"
	"github.com/cordon/cordon/internal/child/git/handback"
	"github.com/cordon/cordon/internal/child/git/twoway/record"
	"github.com/cordon/cordon/internal/model/gitmsg"
)

// movedKind has the moves that the sandbox has made of one of the host's refs.
const movedKind record.Kind = "moved"

// renamedKind maps each branch that the sandbox has renamed on the host to its first name.
const renamedKind record.Kind = "renamed"

// MaxNamed is how many branches, tags or settings a notice names.
const MaxNamed = 8

// Forget drops the moves that have been recorded.
func Forget(state *record.Record) {
	for _, kind := range []record.Kind{movedKind, renamedKind} {
		for name := range state.Of(kind) {
			state.Drop(kind, name)
		}
	}
}

// Record adds a change of the host's HEAD, or of a branch or a tag, to the summary. The item has a line for
// each run of the sandbox's moves, with the values before and after. The host's own moves lie between the runs.
func Record(state *record.Record, name, from, to string) {
	const maxRuns = 64
	if name != "HEAD" && !strings.HasPrefix(name, "refs/heads/") && !strings.HasPrefix(name, "refs/tags/") {
		return
	}
	runs := state.Of(movedKind)[name]
	if strings.HasSuffix(runs, "\t"+from+"\n") || strings.Count(runs, "\n") == maxRuns {
		runs = runs[:strings.LastIndexByte(runs, '\t')]
	} else {
		runs += from
	}
	state.Set(movedKind, name, runs+"\t"+to+"\n")
}

// RecordRename adds to the summary that a new branch is an old one under another name.
func RecordRename(state *record.Record, from, to string) {
	state.Set(renamedKind, to, cmp.Or(state.Of(renamedKind)[from], from))
	state.Drop(renamedKind, from)
}

// Repository is the host's repository, for counting commits.
type Repository struct {
	Link *handback.Link
	// Launch are its refs at the sandbox's launch, and Now those after the recorded moves.
	Launch, Now gitdir.Refs
}

// move is all that the sandbox has done to one ref.
type move struct {
	name, from, to string
	runs           []string
	// oldName is set if the ref is a renamed branch.
	oldName string
}

// recorded returns the moves that have had an effect, by name. A rename is one move.
func (r Repository) recorded(state *record.Record) []move {
	all := map[string]move{}
	for name, text := range state.Of(movedKind) {
		m := move{name: name, runs: strings.Split(strings.TrimSuffix(text, "\n"), "\n")}
		m.from, _, _ = strings.Cut(m.runs[0], "\t")
		_, m.to, _ = strings.Cut(m.runs[len(m.runs)-1], "\t")
		// The user may have checked out something else since.
		if m.from != m.to && (name != "HEAD" || m.to == r.Now[name]) {
			all[name] = m
		}
	}
	for name, oldName := range state.Of(renamedKind) {
		if m, old := all[name], all[oldName]; m.from == "" && m.to != "" && old.from != "" && old.to == "" {
			all[name] = move{name, old.from, m.to, []string{old.from + "\t" + m.to}, oldName}
			delete(all, oldName)
		}
	}
	return slices.SortedFunc(maps.Values(all), func(a, b move) int { return cmp.Compare(a.name, b.name) })
}

// Changes returns the recorded moves. New refs come last, so that no number of them pushes the others
// out of a list. Commits are counted for the first gitmsg.MaxListedRefs only.
func (r Repository) Changes(state *record.Record) (changes []gitmsg.Change) {
	all := r.recorded(state)
	slices.SortStableFunc(all, func(a, b move) int { return min(len(b.from), 1) - min(len(a.from), 1) })
	for i, m := range all {
		c := gitmsg.Change{Kind: KindOf(m.name), Name: gitdir.ShortName(m.name), How: How(m.from, m.to)}
		if c.Kind == "head" {
			c.Name = gitdir.ShortName(strings.TrimPrefix(m.to, "ref: "))
		} else if c.Kind == "branch" && i < gitmsg.MaxListedRefs {
			c = r.branchChange(m)
		}
		changes = append(changes, c)
	}
	return changes
}

// KindOf returns the gitmsg.Change.Kind for a ref.
func KindOf(name string) string {
	switch {
	case name == "HEAD":
		return "head"
	case strings.HasPrefix(name, "refs/heads/"):
		return "branch"
	case strings.HasPrefix(name, "refs/tags/"):
		return "tag"
	}
	return "ref"
}

// How returns the gitmsg.Change.How for a change between two values, of which "" is none.
func How(from, to string) string {
	switch {
	case to == "":
		return "deleted"
	case from == "":
		return "new"
	}
	return "changed"
}

// branchChange counts the commits that a branch has gained and lost.
func (r Repository) branchChange(m move) gitmsg.Change {
	c := gitmsg.Change{Kind: "branch", Name: gitdir.ShortName(m.name), How: How(m.from, m.to)}
	switch {
	case m.to == "":
		left := maps.Clone(r.Now)
		maps.DeleteFunc(left, func(name, _ string) bool { return KindOf(name) != "branch" && KindOf(name) != "tag" })
		c.Lost, c.Detail = r.count(m.from, slices.Collect(maps.Values(left))...), fmt.Sprintf("it was %.12s", m.from)
		return c
	case m.from == "":
		c.Gained = r.count(m.to, slices.Collect(maps.Values(r.Launch))...)
		return c
	}
	for _, run := range m.runs {
		if from, to, _ := strings.Cut(run, "\t"); from != "" && to != "" {
			c.Gained, c.Lost = c.Gained+r.count(to, from), c.Lost+r.count(from, to)
		}
	}
	switch {
	case m.oldName != "":
		c.How, c.Detail = "renamed", "it was "+gitdir.ShortName(m.oldName)
	case c.Gained+c.Lost == 0:
		// The commits could not be counted.
	case c.Lost == 0:
		c.How = "gained"
	case c.Gained == 0:
		c.How = "rewound"
	default:
		c.How = "rewritten"
	}
	return c
}

// Describe says what the sandbox has done to the host's branches, tags and HEAD, and that it has
// added a number of stashes. It returns "" if that is nothing.
func (r Repository) Describe(state *record.Record, stashes int) string {
	var moved, tagged []string
	var head string
	for _, m := range r.recorded(state) {
		switch short := gitdir.ShortName(m.name); {
		case m.name == "HEAD" && gitmsg.IsID(m.to):
			head = "HEAD is detached at " + m.to[:12]
		case m.name == "HEAD":
			head = "you are now on " + gitdir.ShortName(strings.TrimPrefix(m.to, "ref: "))
		case KindOf(m.name) == "tag":
			tagged = append(tagged, short)
		case len(moved) >= MaxNamed:
			moved = append(moved, short)
		default:
			moved = append(moved, r.describeBranch(m))
		}
	}
	if len(moved) > MaxNamed {
		moved = append(moved[:MaxNamed], fmt.Sprint(len(moved)-MaxNamed, " more branches changed"))
	}
	if len(tagged) > 0 {
		moved = append(moved, "tags changed: "+List(tagged))
	}
	if stashes > 0 {
		moved = append(moved, fmt.Sprint("the stash gained ", stashes))
	}
	if head != "" {
		moved = append(moved, head)
	}
	return strings.Join(moved, "; ")
}

func (r Repository) describeBranch(m move) string {
	c := r.branchChange(m)
	switch {
	case m.to == "":
		return c.Name + " was deleted (" + c.Detail + ")"
	case m.from == "" && c.Gained == 0:
		return c.Name + " is new"
	case m.from == "":
		return c.Name + " is new, with " + commits(c.Gained)
	case m.oldName != "":
		if c.Name = gitdir.ShortName(m.oldName) + " was renamed to " + c.Name; c.Gained+c.Lost == 0 {
			return c.Name
		}
		c.Name += ", and"
	}
	switch {
	case c.Lost == 0:
		return c.Name + " gained " + commits(c.Gained)
	case c.Gained == 0:
		return c.Name + " went back by " + commits(c.Lost)
	}
	return fmt.Sprintf("%s was rewritten: it gained %s and lost %d", c.Name, commits(c.Gained), c.Lost)
}

// count returns how many commits id reaches and others do not. It only informs, so an error counts as none.
func (r Repository) count(id string, others ...string) (count uint32) {
	input := id + "\n"
	if others = slices.DeleteFunc(others, func(value string) bool { return !gitmsg.IsID(value) }); len(others) > 0 {
		input += "^" + strings.Join(others, "\n^") + "\n"
	}
	args := []string{"rev-list", "--count", "--ignore-missing", "--stdin"}
	var out string
	if r.Link.Action == gitmsg.Forecast {
		out, _ = r.Link.GitWithSandbox(input, args...)
	} else {
		out, _ = r.Link.Git(input, nil, args...)
	}
	_, _ = fmt.Sscan(out, &count)
	return count
}

func commits(count uint32) string {
	if count == 1 {
		return "1 commit"
	}
	return fmt.Sprint(count, " commits")
}

// List joins the first MaxNamed of names, and counts the rest.
func List(names []string) string {
	if len(names) <= MaxNamed {
		return strings.Join(names, ", ")
	}
	return fmt.Sprint(strings.Join(names[:MaxNamed], ", "), " and ", len(names)-MaxNamed, " more")
}
