package guard

import (
	"io/fs"
	"path"
	"strings"
	"time"

	"golang.org/x/sys/unix"

	"github.com/cordon/cordon/internal/model/obeyed"
)

const (
	// memoryTime is how long the guard trusts what it has seen of a directory's
	// links and git config, which the host may change.
	memoryTime = time.Second
	// maxRemembered bounds the directories that it remembers.
	maxRemembered = 1 << 16
	// maxSearchDepth bounds the search for links beneath a directory such as .claude.
	maxSearchDepth = 4
	// maxSurveyed bounds the directories that are searched before a tree's first write.
	maxSurveyed = 1000
)

// rules say which paths are obeyed: those on the list, and those that the host's own
// links and git configs make stand for them.
type rules struct {
	list *obeyed.List
	// targets has, by folded path, the state of what leads there. onTheWay has the directories above them.
	targets  map[string]obeyed.State
	onTheWay map[string]bool

	// states has directories' states, and searched those that have been looked through since expiry began.
	states   map[string]obeyed.State
	searched map[string]bool
	expiry   time.Time
}

// refreshRules makes the rules ready for use. The first write pays for that, and not the launch.
func (g *Guard) refreshRules() {
	r := &g.rules
	if now := time.Now(); now.After(r.expiry) || len(r.states) > maxRemembered {
		r.states, r.searched, r.expiry = map[string]obeyed.State{}, map[string]bool{}, now.Add(memoryTime)
	}
	if r.list != nil {
		return
	}
	r.list, r.targets, r.onTheWay = obeyed.New(g.config.Patterns...), map[string]obeyed.State{}, map[string]bool{}
	for _, name := range g.config.Paths {
		g.addTarget(name, obeyed.Everything())
	}
}

// forget drops what is remembered of directories, after some have moved.
func (r *rules) forget() { r.expiry = time.Time{} }

// stateOf returns the state of a path in a tree.
func (g *Guard) stateOf(t *tree, name string) obeyed.State {
	g.refreshRules()
	if !t.isSurveyed {
		t.isSurveyed = true
		g.survey(t)
	}
	if name != t.Target {
		g.search(t, parent(name))
	}
	return g.derive(t, name)
}

// derive is stateOf by what is known already.
func (g *Guard) derive(t *tree, name string) (s obeyed.State) {
	r := &g.rules
	dir, base := split(name)
	switch above, known := r.states[dir]; {
	case name == t.Target && strings.HasSuffix(t.Source, "/.git/hooks"):
		s = obeyed.Everything()
	case name == t.Target:
		s = r.list.Start(t.Source, t.Workspace)
	case known:
		s = r.list.Step(above, base)
	default:
		r.states[dir] = g.derive(t, dir)
		s = r.list.Step(r.states[dir], base)
	}
	if len(r.targets) > 0 {
		s = s.With(r.targets[obeyed.Fold(name)])
	}
	return s
}

// isObeyed reports whether the host would obey a file of some type at a place.
func (g *Guard) isObeyed(p *place, fileType uint32) bool {
	if fileType == unix.S_IFDIR {
		return false
	}
	if p.entry != nil || g.gitRole(p) != noRole {
		return true
	}
	s := g.stateOf(p.tree, p.path)
	return s.Holds() || fileType == unix.S_IFLNK && g.leads(p, s)
}

// leads reports whether obeyed files lie beneath a place because of its name.
func (g *Guard) leads(p *place, s obeyed.State) bool {
	return s.Leads() || len(g.rules.onTheWay) > 0 && g.rules.onTheWay[obeyed.Fold(p.path)]
}

// survey searches the directories nearest a tree's top, for what leads sideways.
func (g *Guard) survey(t *tree) {
	queue := []string{t.Target}
	for i := 0; i < len(queue) && i < maxSurveyed; i++ {
		if s := g.derive(t, queue[i]); !s.Packaged() && g.treeOf(queue[i]) == t && !t.isNamedGit(queue[i]) {
			queue = append(queue, g.searchIn(t, queue[i], s, 0)...)
		}
	}
}

// search looks through dir, and each directory above it, for links and repositories
// that make further files obeyed. Those nearly always lie beneath what leads to them.
func (g *Guard) search(t *tree, dir string) {
	r := &g.rules
	if r.searched[dir] {
		return
	}
	if dir != t.Target {
		g.search(t, parent(dir))
	}
	r.searched[dir] = true
	if s := g.derive(t, dir); !s.Packaged() {
		g.searchIn(t, dir, s, maxSearchDepth)
	}
}

// searchIn searches one directory, and returns those in it.
func (g *Guard) searchIn(t *tree, dir string, above obeyed.State, depth int) (subdirs []string) {
	entries, _ := entriesOf(dir) // What the user cannot list, the user's tools are unlikely to obey.
	for _, entry := range entries {
		name := dir + "/" + entry.Name()
		if entry.Name() == ".git" || entry.Name() == "refs" {
			g.searchGit(t, dir, entry.Name())
		}
		if entry.Type()&(fs.ModeDir|fs.ModeSymlink) == 0 {
			continue
		}
		if entry.IsDir() {
			subdirs = append(subdirs, name)
		}
		switch s := g.rules.list.Step(above, entry.Name()); {
		case !entry.IsDir() && (s.Holds() || s.Leads()):
			g.addTarget(name, s)
		case entry.IsDir() && s.Leads() && depth > 0 && g.treeOf(name) == t:
			g.searchIn(t, name, s, depth-1)
		}
	}
	return subdirs
}

// addTarget gives a path a state, and also each path that the host's links lead to from there.
func (g *Guard) addTarget(name string, s obeyed.State) {
	for range maxLinks {
		t := g.treeOf(name)
		if t == nil {
			return
		}
		g.noteTarget(t, name, s)
		link, rest := firstLink(t.Target, t.relative(name))
		target, err := readlink(unix.AT_FDCWD, link)
		if name = t.inside(parent(link), target); err != nil || name == "" {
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
		if stat, err := statAt(unix.AT_FDCWD, dir); err != nil || typeOf(&stat) != unix.S_IFDIR {
			break
		}
	}
	return dir, rest
}

func (g *Guard) noteTarget(t *tree, name string, s obeyed.State) {
	r, key := &g.rules, obeyed.Fold(name)
	before, known := r.targets[key]
	after := before.With(s)
	if known && after.Holds() == before.Holds() && after.SameBeneath(before) {
		return
	}
	r.targets[key] = after
	for dir := parent(name); within(t.Target, dir); dir = parent(dir) {
		r.onTheWay[obeyed.Fold(dir)] = true
	}
	clear(r.states)
}

func isTempName(name string) bool {
	return strings.HasPrefix(obeyed.Fold(name), tempPrefix)
}
