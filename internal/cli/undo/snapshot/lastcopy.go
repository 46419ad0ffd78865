package snapshot

import (
	"cmp"
	"maps"
	"slices"
	"strings"

	"github.com/cordon/cordon/internal/cli/undo/replay"
)

// Overwritten is somebody else's work during a run, which neither snapshot has. The sandbox may have copied it first.
type Overwritten struct {
	Path []byte `json:"path"`
	// Size is the file's, and 0 for a ref or an index.
	Size int64 `json:"size,omitempty"`
}

// isOwnRef reports whether a name in a git directory is a ref whose commits may be nowhere else.
func isOwnRef(name string) bool {
	return name == "refs/stash" || strings.HasPrefix(name, "refs/heads/") || strings.HasPrefix(name, "refs/tags/")
}

// overwrittenFiles returns the files of others that the sandbox came upon, unless they still exist under some name.
func (a *attribution) overwrittenFiles() (all []Overwritten) {
	for _, e := range a.is {
		delete(a.run.Found, e.version())
	}
	for version, name := range a.run.Found {
		if _, rest := a.locate(name); isOwnRef(rest) && !strings.HasSuffix(rest, ".lock") {
			all = append(all, Overwritten{Path: []byte(name)})
		} else if rest == "" && !strings.Contains("/"+name+"/", "/.git/") {
			all = append(all, Overwritten{[]byte(name), version.Size})
		}
	}
	return all
}

// checkLastCopies makes a conflict of each step that may remove the only copy of somebody else's work.
// The content of that work is unknown, so it cannot be looked for.
func (p *planner) checkLastCopies() {
	r := p.request
	// Each is the name of some work that may be there.
	var inStash, inCommits, inFiles string
	bySize, all := map[int64]string{}, map[string]bool{}
	gone := slices.Clone(cmp.Or(r.Authors, &Authors{}).Overwritten)
	for name, author := range p.authors {
		// A switch of branches since the run takes away an edit that the sandbox has committed.
		if gitDir, _ := p.locate(name); author == replay.Others && gitDir == "" && p.after[name].version().Size > 0 && same(p.before[name], p.now[name]) {
			gone = append(gone, Overwritten{[]byte(name), p.after[name].Stamp.Size})
		}
	}
	slices.SortFunc(gone, func(a, b Overwritten) int { return slices.Compare(b.Path, a.Path) })
	for _, work := range gone {
		name := string(work.Path)
		if work.Size > 0 {
			bySize[work.Size] = name
		} else if p.after[name] != nil && !p.equivalent(p.before[name], p.after[name], r.Before, r.After) {
			continue // It is a conflict itself.
		} else if _, rest := p.locate(name); rest != "index" {
			inFiles = name
		}
		if inStash, all[name] = name, true; !cmp.Or(p.before[name], p.after[name], &Entry{}).Ignored {
			inCommits = name
		}
	}
	p.Overwritten = slices.Sorted(maps.Keys(all))
	for name, e := range p.after {
		if _, rest := p.locate(name); inFiles != "" && isOwnRef(rest) && p.authors[name] != replay.Others && !p.equivalent(p.before[name], e, r.Before, r.After) {
			inFiles = "" // Its commits are the likelier place, and `--keep .git` keeps them.
		}
	}
	for _, step := range p.steps {
		var work string
		switch {
		case step.From == nil || step.From.IsDir() || step.Conflict != "":
		case step.GitDir == "":
			work = cmp.Or(bySize[step.From.Stamp.Size], inFiles)
		case strings.HasSuffix(step.Name, "refs/stash") || strings.HasSuffix(strings.ToLower(step.Name), "autostash"):
			work = inStash
		case isOwnRef(step.Name), step.Name == "index", step.Name == "packed-refs", step.Name == "reftable/tables.list",
			step.Name == "HEAD" && !strings.HasPrefix(p.textOf(step.From), "ref: "):
			work = inCommits
		}
		if work != "" {
			step.Conflict = "may have the only copy of your work on " + work
		}
	}
}
