// Package moves remembers how a sandbox has moved the host's branches, tags and HEAD, and sums
// that up for the user. It runs in the git helper, without root.
package moves

import (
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

// MaxNamed is how many branches, tags or settings a notice names.
const MaxNamed = 8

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

// Repository is the host's repository, for counting commits.
type Repository struct {
	Link *handback.Link
	// Launch are its refs at the sandbox's launch.
	Launch gitdir.Refs
}

// Describe says what the sandbox has done to the host's branches, tags and HEAD, and that it has
// added a number of stashes. It returns "" if that is nothing.
func (r Repository) Describe(state *record.Record, stashes int) string {
	var moved, tagged []string
	var head string
	for _, name := range slices.Sorted(maps.Keys(state.Of(movedKind))) {
		runs := strings.Split(strings.TrimSuffix(state.Of(movedKind)[name], "\n"), "\n")
		from, _, _ := strings.Cut(runs[0], "\t")
		_, to, _ := strings.Cut(runs[len(runs)-1], "\t")
		switch short := gitdir.ShortName(name); {
		case from == to:
		case name == "HEAD" && gitmsg.IsID(to):
			head = "HEAD is detached at " + to[:12]
		case name == "HEAD":
			head = "you are now on " + gitdir.ShortName(strings.TrimPrefix(to, "ref: "))
		case strings.HasPrefix(name, "refs/tags/"):
			tagged = append(tagged, short)
		case len(moved) >= MaxNamed:
			moved = append(moved, short)
		case to == "":
			moved = append(moved, fmt.Sprintf("%s was deleted (it was %.12s)", short, from))
		case from == "":
			moved = append(moved, short+r.describeNew(to))
		default:
			moved = append(moved, short+r.describeRuns(runs))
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

func (r Repository) describeNew(id string) string {
	if count := r.count(id, slices.Collect(maps.Values(r.Launch))...); count > 0 {
		return " is new, with " + commits(count)
	}
	return " is new"
}

func (r Repository) describeRuns(runs []string) string {
	gained, lost := 0, 0
	for _, run := range runs {
		if from, to, _ := strings.Cut(run, "\t"); from != "" && to != "" {
			gained, lost = gained+r.count(to, from), lost+r.count(from, to)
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
func (r Repository) count(id string, others ...string) (count int) {
	input := id + "\n"
	if others = slices.DeleteFunc(others, func(value string) bool { return !gitmsg.IsID(value) }); len(others) > 0 {
		input += "^" + strings.Join(others, "\n^") + "\n"
	}
	out, _ := r.Link.Git(input, nil, "rev-list", "--count", "--ignore-missing", "--stdin")
	_, _ = fmt.Sscan(out, &count)
	return count
}

func commits(count int) string {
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
