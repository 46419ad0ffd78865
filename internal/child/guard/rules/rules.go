// Package rules decides which paths in a sandbox's trees are obeyed: those whose content the
// host's tools run or follow. They are the paths on the obeyed list, and the paths that the
// host's symbolic links and git configs lead to from there. It runs in init, as the workload's user.
package rules

import (
	"io/fs"
	"path"
	"strings"
	"time"

	"golang.org/x/sys/unix"

	"github.com/cordon/cordon/internal/child/guard/fileops"
	"github.com/cordon/cordon/internal/child/guard/trees"
	"github.com/cordon/cordon/internal/model/guardmsg"
	"github.com/cordon/cordon/internal/model/obeyed"
)

const (
	// cacheTime is how long the rules rely on what they have seen of a directory's links and git
	// config, which the host may change.
	cacheTime = time.Second
	// maxCached bounds the directories whose states are cached.
	maxCached = 1 << 16
	// maxSearchDepth bounds the search for links beneath a directory such as .claude.
	maxSearchDepth = 4
	// maxTopDirs bounds the directories that are searched before a tree's first write.
	maxTopDirs = 1000
)

// Rules gives the obeyed.State of each path. It is not safe for concurrent use.
type Rules struct {
	config *guardmsg.Config
	trees  *trees.Set
	// topSearched says, by tree number, whether searchTop has run.
	topSearched []bool

	list *obeyed.List
	// targets has, by folded path, the state that a link or a git config passes on to that path.
	// aboveTargets has the directories above those paths.
	targets      map[string]obeyed.State
	aboveTargets map[string]bool

	// The cache, which is dropped at expiry: directories' states, and the directories that have
	// been searched.
	states   map[string]obeyed.State
	searched map[string]bool
	expiry   time.Time
}

// New returns the rules for a sandbox's trees.
func New(config *guardmsg.Config, set *trees.Set) *Rules {
	return &Rules{config: config, trees: set, topSearched: make([]bool, len(config.Trees))}
}

// refresh drops an expired cache, and compiles the list on first use, so that the first write pays
// for that and not the launch.
func (r *Rules) refresh() {
	if now := time.Now(); now.After(r.expiry) || len(r.states) > maxCached {
		r.states, r.searched, r.expiry = map[string]obeyed.State{}, map[string]bool{}, now.Add(cacheTime)
	}
	if r.list != nil {
		return
	}
	r.list, r.targets, r.aboveTargets = obeyed.New(r.config.Patterns...), map[string]obeyed.State{}, map[string]bool{}
	for _, name := range r.config.Paths {
		r.addTarget(name, obeyed.Everything())
	}
}

// Forget drops the cache. It is called after directories have moved.
func (r *Rules) Forget() { r.expiry = time.Time{} }

// StateOf returns the state of a path in a tree.
func (r *Rules) StateOf(t *trees.Tree, name string) obeyed.State {
	r.refresh()
	if !r.topSearched[t.Number] {
		r.topSearched[t.Number] = true
		r.searchTop(t)
	}
	if name != t.Target {
		r.search(t, fileops.Parent(name))
	}
	return r.knownState(t, name)
}

// Leads reports whether obeyed files lie beneath name because of its path. s is its state.
func (r *Rules) Leads(name string, s obeyed.State) bool {
	return s.Leads() || len(r.aboveTargets) > 0 && r.aboveTargets[obeyed.Fold(name)]
}

// NoteNewDir marks a directory that has just been made as searched, since it is empty.
func (r *Rules) NoteNewDir(name string) {
	if r.searched[fileops.Parent(name)] {
		r.searched[name] = true
	}
}

// knownState is StateOf without any search.
func (r *Rules) knownState(t *trees.Tree, name string) (s obeyed.State) {
	dir, base := fileops.Split(name)
	switch above, known := r.states[dir]; {
	case name == t.Target && strings.HasSuffix(t.Source, "/.git/hooks"):
		s = obeyed.Everything()
	case name == t.Target:
		s = r.list.Start(t.Source, t.Workspace)
	case known:
		s = r.list.Step(above, base)
	default:
		r.states[dir] = r.knownState(t, dir)
		s = r.list.Step(r.states[dir], base)
	}
	if len(r.targets) > 0 {
		s = s.With(r.targets[obeyed.Fold(name)])
	}
	return s
}

// searchTop searches the directories nearest a tree's top. It finds the links and configs whose
// targets lie in another branch of the tree, which search would miss.
func (r *Rules) searchTop(t *trees.Tree) {
	queue := []string{t.Target}
	for i := 0; i < len(queue) && i < maxTopDirs; i++ {
		if s := r.knownState(t, queue[i]); !s.Packaged() && r.trees.Of(queue[i]) == t && !t.IsNamedGit(queue[i]) {
			queue = append(queue, r.searchIn(t, queue[i], s, 0)...)
		}
	}
}

// search looks through dir, and each directory above it, for links and repositories
// that make further files obeyed. Those files nearly always lie beneath the directory of the link or repository.
func (r *Rules) search(t *trees.Tree, dir string) {
	if r.searched[dir] {
		return
	}
	if dir != t.Target {
		r.search(t, fileops.Parent(dir))
	}
	r.searched[dir] = true
	if s := r.knownState(t, dir); !s.Packaged() {
		r.searchIn(t, dir, s, maxSearchDepth)
	}
}

// searchIn searches one directory, and returns its subdirectories.
func (r *Rules) searchIn(t *trees.Tree, dir string, above obeyed.State, depth int) (subdirs []string) {
	entries, _ := fileops.ReadDir(dir) // What the user cannot list, the user's tools are unlikely to obey.
	for _, entry := range entries {
		name := dir + "/" + entry.Name()
		if entry.Name() == ".git" || entry.Name() == "refs" {
			r.searchGit(t, dir, entry.Name())
		}
		if entry.Type()&(fs.ModeDir|fs.ModeSymlink) == 0 {
			continue
		}
		if entry.IsDir() {
			subdirs = append(subdirs, name)
		}
		switch s := r.list.Step(above, entry.Name()); {
		case !entry.IsDir() && (s.Holds() || s.Leads()):
			r.addTarget(name, s)
		case entry.IsDir() && s.Leads() && depth > 0 && r.trees.Of(name) == t:
			r.searchIn(t, name, s, depth-1)
		}
	}
	return subdirs
}

// addTarget adds the state s to a path, and to each path that the host's links lead to from there.
func (r *Rules) addTarget(name string, s obeyed.State) {
	for range fileops.MaxLinks {
		t := r.trees.Of(name)
		if t == nil {
			return
		}
		r.noteTarget(t, name, s)
		link, rest := firstLink(t.Target, t.Relative(name))
		target, err := fileops.Readlink(unix.AT_FDCWD, link)
		if name = t.Inside(fileops.Parent(link), target); err != nil || name == "" {
			return
		}
		name = path.Join(name, rest)
	}
}

// firstLink splits a path beneath dir after its first symbolic link, if it has one.
func firstLink(dir, rest string) (link, after string) {
	for rest != "" {
		var name string
		name, rest, _ = strings.Cut(rest, "/")
		dir += "/" + name
		if stat, err := fileops.Stat(unix.AT_FDCWD, dir); err != nil || fileops.Type(&stat) != unix.S_IFDIR {
			break
		}
	}
	return dir, rest
}

// noteTarget merges s into the state of one path, and follows no link.
func (r *Rules) noteTarget(t *trees.Tree, name string, s obeyed.State) {
	key := obeyed.Fold(name)
	before, known := r.targets[key]
	after := before.With(s)
	if known && after.Holds() == before.Holds() && after.SameBeneath(before) {
		return
	}
	r.targets[key] = after
	for dir := fileops.Parent(name); fileops.Within(t.Target, dir); dir = fileops.Parent(dir) {
		r.aboveTargets[obeyed.Fold(dir)] = true
	}
	clear(r.states)
}
