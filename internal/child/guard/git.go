package guard

import (
	"errors"
	"io/fs"
	"path"
	"slices"
	"strings"
	"time"

	"golang.org/x/sys/unix"

	"github.com/cordon/cordon/internal/model/gitconfig"
	"github.com/cordon/cordon/internal/model/held"
	"github.com/cordon/cordon/internal/model/obeyed"
	"github.com/cordon/cordon/internal/model/redact"
)

// role is what a file is to git.
type role int

const (
	noRole role = iota
	roleConfig
	// rolePointer names another git directory.
	rolePointer
	roleHook
)

const (
	// ownGitDirs is where the sandbox has its private git directories. The host has nothing there.
	ownGitDirs      = "/run/cordon/git"
	maxIncludeDepth = 10
	lockPatience    = 2 * time.Second
)

// isGitDir reports whether git would obey a config in dir, now or once a HEAD is added.
// To git a repository is any directory with objects and refs.
func (t *tree) isGitDir(dir string) bool {
	return t.isNamedGit(dir) || exists(dir+"/objects") && exists(dir+"/refs")
}

func (t *tree) isNamedGit(dir string) bool {
	if dir == t.Target {
		dir = t.Source
	}
	return obeyed.Fold(path.Base(dir)) == ".git"
}

func (g *Guard) gitRole(p *place) role {
	name := obeyed.Fold(p.name)
	switch {
	case name == ".git", name == "commondir":
		return rolePointer
	case name == "config.worktree", name == "config" && p.tree.isGitDir(parent(p.path)):
		return roleConfig
	}
	repository := p.tree.hooksOwner(p.path)
	switch {
	case repository == "", strings.HasSuffix(name, ".sample"):
		return noRole
	// Source trees have directories with these names too, but no HEAD.
	case name == "hooks", isHookName(name), p.tree.isNamedGit(repository), exists(repository + "/HEAD"):
		return roleHook
	}
	return noRole
}

func isHookName(name string) bool { return slices.Contains(obeyed.HookNames(), obeyed.Fold(name)) }

// hooksOwner returns the git directory whose hooks directory is or holds name, or "".
func (t *tree) hooksOwner(name string) string { return t.ownerOf("hooks", name) }

// isJournal reports whether a file is one in which git notes commands and their URLs.
func (t *tree) isJournal(name string) bool {
	dir, base := split(name)
	return base == "FETCH_HEAD" && t.isGitDir(dir) || strings.Contains(name, "/logs/") && t.ownerOf("logs", name) != ""
}

func (t *tree) ownerOf(part, name string) string {
	for name != t.Target {
		dir, base := split(name)
		if obeyed.Fold(base) == part && t.isGitDir(dir) {
			return dir
		}
		name = dir
	}
	return ""
}

// lockGitDir keeps the guards of two sandboxes from each adding half of a repository.
func (c *call) lockGitDir(p *place) error {
	dir := parent(p.path)
	if obeyed.Fold(path.Base(dir)) == "hooks" && isHookName(p.name) {
		dir = parent(dir)
	} else if !slices.Contains([]string{"objects", "refs", "config", "hooks"}, obeyed.Fold(p.name)) {
		return nil
	}
	if slices.Contains(c.locked, dir) {
		return nil
	}
	fd, err := c.keep(unix.Open(dir, unix.O_DIRECTORY|unix.O_CLOEXEC, 0))
	if err != nil {
		return err
	}
	c.locked = append(c.locked, dir)
	for deadline := time.Now().Add(lockPatience); time.Now().Before(deadline); time.Sleep(time.Millisecond) {
		if err := unix.Flock(fd, unix.LOCK_EX|unix.LOCK_NB); !errors.Is(err, unix.EWOULDBLOCK) {
			return nil // Some filesystems have no locks on directories.
		}
	}
	return unix.EBUSY
}

// admitName refuses a new name that would make a repository of a directory which
// already holds a hook, or a config that is not harmless.
func (g *Guard) admitName(p *place) error {
	other, completes := map[string]string{"objects": "refs", "refs": "objects"}[obeyed.Fold(p.name)]
	dir := parent(p.path)
	if !completes || p.tree.isGitDir(dir) || !exists(dir+"/"+other) {
		return nil
	}
	hooks, err := entriesOf(dir + "/hooks")
	if err != nil && !errors.Is(err, unix.ENOENT) && !errors.Is(err, unix.ENOTDIR) ||
		slices.ContainsFunc(hooks, func(e fs.DirEntry) bool { return isHookName(e.Name()) }) {
		return unix.EPERM
	}
	config, err := openSource(p.dir, "config")
	if errors.Is(err, unix.ENOENT) || errors.Is(err, unix.EISDIR) {
		return nil
	} else if err != nil {
		return err
	}
	defer config.close()
	text, ok := harmlessConfig(dir, "", config)
	if !ok {
		return unix.EPERM
	}
	// The workload may still have the old one open.
	return g.writeChecked(p.dir, "config", config, text, true)
}

// harmlessConfig returns the text for the host, if s differs from before in harmless settings alone.
func harmlessConfig(gitDir, before string, s *source) (string, bool) {
	after, err := s.text()
	if err != nil || s.fileType() != unix.S_IFREG {
		return "", false
	}
	// Git sets this in each submodule, and does without it. It could send the host's checkout anywhere.
	const worktree = "\tworktree = "
	if strings.Contains(gitDir, "/modules/") && !strings.Contains(before, worktree) {
		lines := slices.DeleteFunc(slices.Collect(strings.Lines(after)), func(line string) bool { return strings.HasPrefix(line, worktree) })
		after = strings.Join(lines, "")
	}
	after = redact.Restore(after, before)
	return after, obeyed.HarmlessChange(before, after)
}

// accept gives the host a git file that is harmless, and reports whether s was one.
func (g *Guard) accept(p *place, s *source) (bool, error) {
	role := g.gitRole(p)
	if role != roleConfig && role != rolePointer || g.stateOf(p.tree, p.path).Holds() || s.fileType() != unix.S_IFREG {
		return false, nil
	}
	before, err := readText(p.dir, p.name)
	if err != nil && !errors.Is(err, unix.ENOENT) {
		return false, nil
	}
	// The host's own changes are not overwritten with an older copy.
	if p.entry != nil && p.entry.origin != held.OriginOf(&p.host) {
		return false, nil
	}
	var text string
	var ok bool
	if role == roleConfig {
		text, ok = harmlessConfig(parent(p.path), before, s)
	} else if text, err = s.text(); err == nil {
		target := p.tree.pointedTo(p.path, text)
		ok = target != "" && (within(p.tree.Target, target) || within(ownGitDirs, target))
	}
	if !ok {
		return false, nil
	}
	isOwn := p.entry == nil || !p.entry.hasSecrets
	if err := g.writeChecked(p.dir, p.name, s, text, isOwn); err != nil {
		return false, err
	}
	// The rename has taken any mount off.
	g.forget(p.entry)
	return true, g.reload(p)
}

// writeChecked replaces a file with a text that has been judged. isOwn says that any
// credential in it is the workload's, and so need not be kept from it.
func (g *Guard) writeChecked(dir int, name string, like *source, text string, isOwn bool) error {
	if err := install(dir, dir, name, makeFile(permissionsOf(&like.stat), withText(text))); err != nil || !isOwn {
		return err
	}
	stat, err := statAt(dir, name)
	g.notePlain(&stat)
	return err
}

// pointedTo returns the directory that a .git file or a commondir names, or "".
func (t *tree) pointedTo(pointer, text string) string {
	target := strings.TrimPrefix(strings.TrimSuffix(text, "\n"), "gitdir: ")
	if target == "" || strings.ContainsFunc(target, func(r rune) bool { return r < ' ' }) {
		return ""
	}
	if path.IsAbs(target) && !within(t.Source, target) {
		return path.Clean(target)
	}
	return t.inside(parent(pointer), target)
}

// alternatesForHost serves a clone of the workspace's own repository. Git gives that the
// path at which the sandbox has the host's objects, and this returns one that leads there on both sides.
func (g *Guard) alternatesForHost(from, to *place) (string, bool) {
	const borrowed = ownGitDirs + "/objects/0\n"
	t := to.tree
	if !strings.HasSuffix(to.path, "/objects/info/alternates") || !t.Workspace || g.isObeyed(to, unix.S_IFREG) ||
		from.entry != nil || g.isSecret(from) || !exists(t.Target+"/.git/objects") {
		return "", false
	}
	objects := t.Target + "/.git/objects\n"
	if t.Source != t.Target {
		objects = strings.Repeat("../", strings.Count(t.relative(to.path), "/")-1) + ".git/objects\n"
	}
	text, err := readText(from.dir, from.name)
	return strings.ReplaceAll(text, borrowed, objects), err == nil && strings.Contains(text, borrowed)
}

// mayDelete reports whether the host loses no safeguard with an obeyed file. That lets
// a workload remove a repository that it could have made.
func (g *Guard) mayDelete(p *place) bool {
	if typeOf(&p.host) != unix.S_IFREG || g.stateOf(p.tree, p.path).Holds() {
		return false
	}
	role := g.gitRole(p)
	if role != roleConfig {
		return role == rolePointer
	}
	text, err := readText(p.dir, p.name)
	return err == nil && obeyed.HarmlessChange(text, "")
}

// searchGit finds what a repository's config and hooks lead to. name is the entry
// of dir that suggests one: .git, or the refs of a bare one.
func (g *Guard) searchGit(t *tree, dir, name string) {
	gitDir := dir
	if name == ".git" {
		gitDir = dir + "/.git"
	} else if t.isNamedGit(dir) || !t.isGitDir(dir) {
		return
	}
	// A linked worktree leads to its own directory, and that to the common one.
	for _, pointer := range []string{"", "/commondir"} {
		if text, err := readText(unix.AT_FDCWD, gitDir+pointer); err == nil {
			gitDir = t.pointedTo(gitDir+pointer, text)
		}
		if g.treeOf(gitDir) != t {
			return
		}
		g.searchConfig(t, dir, gitDir+"/config.worktree", 0)
	}
	g.searchConfig(t, dir, gitDir+"/config", 0)
	g.searchHooks(gitDir + "/hooks")
}

func (g *Guard) searchHooks(dir string) {
	entries, err := entriesOf(dir)
	if errors.Is(err, unix.ELOOP) {
		g.addTarget(dir, obeyed.Everything())
	}
	for _, entry := range entries {
		if entry.Type()&fs.ModeSymlink != 0 {
			g.addTarget(dir+"/"+entry.Name(), obeyed.Everything())
		}
	}
}

func (g *Guard) searchConfig(t *tree, worktree, config string, depth int) {
	text, err := readText(unix.AT_FDCWD, config)
	if errors.Is(err, unix.EINVAL) {
		g.addTarget(config, obeyed.Everything())
	}
	settings, _ := gitconfig.Parse(text) // Git obeys none of a file that it cannot read.
	for _, s := range settings {
		if included := t.inside(parent(config), s.Value); obeyed.IsInclude(s.Key) && s.Value != "" && depth < maxIncludeDepth && g.treeOf(included) == t {
			if _, known := g.rules.targets[obeyed.Fold(included)]; !known || depth == 0 {
				g.addTarget(included, obeyed.Everything())
				g.searchConfig(t, worktree, included, depth+1)
			}
		}
		hooks, programs := obeyed.GitTargets(s)
		if dir := t.inside(worktree, hooks); hooks != "" && dir != worktree && g.treeOf(dir) == t {
			g.addTarget(dir, obeyed.Everything())
			g.searchHooks(dir)
		}
		for _, program := range programs {
			if stat, _ := statAt(unix.AT_FDCWD, t.inside(worktree, program)); typeOf(&stat) != unix.S_IFDIR {
				g.addTarget(t.inside(worktree, program), obeyed.Everything())
			}
		}
		for _, pattern := range obeyed.GitPatterns(s) {
			if g.rules.list.Hold(pattern) {
				clear(g.rules.states)
			}
		}
	}
}
