package snapshot

import (
	"context"
	"io"
	"maps"
	"path"
	"slices"
	"strings"

	"github.com/cordon/cordon/internal/cli/undo/replay"
	"github.com/cordon/cordon/internal/model/journal"
)

// Authors says which of the changes between two snapshots are not the sandbox's alone. A path need not
// be UTF-8, so each is stored as bytes.
type Authors struct {
	// Others lists the paths that only somebody else has changed, and Both those that the sandbox has changed too.
	Others [][]byte `json:"others,omitempty"`
	Both   [][]byte `json:"both,omitempty"`
	// Within lists the omitted directories in which the sandbox has changed something.
	Within [][]byte `json:"within,omitempty"`
	// Overwritten lists the files and refs that the sandbox changed or removed, and that had somebody else's work.
	Overwritten []Overwritten `json:"overwritten,omitempty"`
}

// byPath returns Others and Both as a map. a may be nil.
func (a *Authors) byPath() map[string]replay.Author {
	all := map[string]replay.Author{}
	if a != nil {
		for author, names := range map[replay.Author][][]byte{replay.Others: a.Others, replay.Both: a.Both} {
			for _, name := range names {
				all[string(name)] = author
			}
		}
	}
	return all
}

func (e *Entry) version() journal.Version {
	if e == nil {
		return journal.Version{}
	}
	return journal.NewVersion(e.Stamp.Inode, e.Mode, e.Stamp.Size, e.Stamp.Mtime)
}

// Attribute finds the authors of the changes between two snapshots, from the journal of the sandbox that ran meanwhile.
func (s *Store) Attribute(ctx context.Context, before, after *Snapshot, from io.Reader) (*Authors, error) {
	var unlisted []string
	for _, e := range before.Entries {
		if e.IsDir() && e.omitted() {
			unlisted = append(unlisted, e.Path)
		}
	}
	run, err := replay.New(func(yield func(string, journal.Version) bool) {
		for i := range before.Entries {
			if e := &before.Entries[i]; !e.Object && !path.IsAbs(e.Path) && !yield(e.Path, e.version()) {
				return
			}
		}
	}, unlisted, from)
	if err != nil {
		return nil, err
	}
	a := attribution{comparison: s.compare(ctx, before, after), run: run, before: before, after: after, parts: map[string]replay.Author{}}
	if a.was, err = a.view(before); err != nil {
		return nil, err
	}
	if a.is, err = a.view(after); err != nil {
		return nil, err
	}
	either := maps.Clone(a.was)
	maps.Copy(either, a.is)
	names := slices.Sorted(maps.Keys(either))
	a.findGitAuthors(names)
	authors := &Authors{Overwritten: append(a.shared, a.overwrittenFiles()...)}
	for _, name := range names {
		was, is := a.was[name], a.is[name]
		if was.IsDir() && was.omitted() && run.Touched(name) {
			authors.Within = append(authors.Within, []byte(name))
		}
		if same(was, is) && !isLost(was, is) {
			continue
		}
		if author := a.authorOf(name); author == replay.Others {
			authors.Others = append(authors.Others, []byte(name))
		} else if author == replay.Both {
			authors.Both = append(authors.Both, []byte(name))
		}
	}
	return authors, nil
}

// attribution is the state of one call of Attribute.
type attribution struct {
	*comparison
	run           *replay.Run
	before, after *Snapshot
	was, is       view
	// parts has the authors of each result of partOf. Under a git directory's own path, it has Sandbox if sync has served that.
	parts map[string]replay.Author
	// shared lists the refs and indexes that sync has carried in both directions.
	shared []Overwritten
}

// partOf returns a key for the part of a repository that a name in its git directory belongs to. The
// checkout is one part: HEAD, its branch, the index and any operation in progress make sense only together.
func (a *attribution) partOf(gitDir, name string) string {
	name, common := strings.TrimPrefix(name, "logs/"), commonDir(a.before, gitDir)
	if !strings.HasPrefix(name, "refs/") && name != "config" {
		return join(gitDir, "HEAD")
	}
	for _, own := range a.before.GitDirs {
		if head := join(own, "HEAD"); commonDir(a.before, own) == common && (a.textOf(a.was[head]) == "ref: "+name || a.textOf(a.is[head]) == "ref: "+name) {
			return head
		}
	}
	return join(common, name)
}

// findGitAuthors fills in parts. The git helper has recorded them for the repositories that it served. Any other's
// files were written through the guard, and its refs tell.
func (a *attribution) findGitAuthors(names []string) {
	for onHost, authors := range a.run.Git {
		gitDir := onHost
		if rest, ok := beneath(a.before.Root, onHost); ok {
			gitDir = rest
		}
		a.parts[gitDir], a.parts[commonDir(a.before, gitDir)] = replay.Sandbox, replay.Sandbox
		for name, author := range authors {
			a.parts[a.partOf(gitDir, name)] |= author
			if author == replay.Both && isOwnRef(name) {
				a.shared = append(a.shared, Overwritten{Path: []byte(join(commonDir(a.before, gitDir), name))})
			} else if author == replay.Both && name == "index" {
				a.shared = append(a.shared, Overwritten{Path: []byte(join(gitDir, name))})
			}
		}
	}
	for _, name := range names {
		gitDir, rest := a.locate(name)
		if gitDir == "" || a.parts[gitDir] != 0 || same(a.was[name], a.is[name]) {
			continue
		}
		stored := name
		if same(a.before.at(name), a.after.at(name)) {
			stored = join(gitDir, "packed-refs")
		}
		// An editor's git status rewrites the index, and the guard writes a checked config outside any call.
		if author := a.run.AuthorOf(stored, a.before.at(stored).version(), a.after.at(stored).version()); rest == "HEAD" || strings.HasPrefix(rest, "refs/") {
			a.parts[a.partOf(gitDir, rest)] |= author
		} else if author != replay.Others || rest == "config" {
			a.parts[a.partOf(gitDir, rest)] |= replay.Sandbox
		}
	}
}

func (a *attribution) authorOf(name string) replay.Author {
	was, is := a.before.at(name), a.after.at(name)
	gitDir, rest := a.locate(name)
	whole := name
	for parent := range parents(name) {
		if _, isGitDir := a.lasting[parent]; isGitDir || slices.Contains(a.after.GitDirs, parent) {
			whole = parent
			break
		}
	}
	switch {
	case gitDir != "" && a.parts[gitDir] == 0 && !a.run.Touched(gitDir):
		return replay.Others
	case gitDir != "" && a.parts[gitDir] != 0 && (strings.HasPrefix(rest, "hooks/") || rest == "config" && a.parts[name]&replay.Sandbox == 0):
		return replay.Others
	case gitDir != "":
		return max(a.parts[a.partOf(gitDir, rest)], replay.Sandbox)
	case whole != name || path.Base(name) == ".git" || slices.Contains(a.before.GitDirs, name) || slices.Contains(a.after.GitDirs, name):
		return a.authorOfRepository(whole)
	case (was.IsDir() && was.omitted() || is.IsDir() && is.omitted()) && a.run.Touched(name):
		return replay.Sandbox
	}
	return a.run.AuthorOf(name, was.version(), is.version())
}

// authorOfRepository says who has made or removed a git directory, or a .git file. Sync does that
// for the workload's worktrees and submodules, whose files the guard has written.
func (a *attribution) authorOfRepository(name string) replay.Author {
	places := []string{name}
	if !a.before.at(name).IsDir() && !a.after.at(name).IsDir() {
		places = append(places, path.Dir(name))
	}
	for _, s := range []*Snapshot{a.before, a.after} {
		if pointer := a.textOf(s.at(join(name, "gitdir"))); pointer != "" {
			places = append(places, path.Dir(s.target(name, pointer)))
		}
	}
	isSubmodule := false
	for parent := range parents(name) {
		isSubmodule = isSubmodule || len(places) == 1 && a.parts[parent] != 0 && a.run.Touched(".")
	}
	if isSubmodule || slices.ContainsFunc(places, a.run.Touched) {
		return replay.Sandbox
	}
	return replay.Others
}
