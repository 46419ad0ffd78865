package guard

import (
	"errors"
	"path"
	"slices"
	"strings"

	"golang.org/x/sys/unix"

	"github.com/cordon/cordon/internal/child/guard/fileops"
	"github.com/cordon/cordon/internal/child/guard/trees"
	"github.com/cordon/cordon/internal/model/held"
	"github.com/cordon/cordon/internal/model/obeyed"
)

// ownGitDirs is where the sandbox has its private git directories. The host has nothing there.
const ownGitDirs = "/run/cordon/git"

// lockGitDir locks the would-be git directory of p, if p is named like a part of a repository.
// Without the lock, two sandboxes' guards could each allow a name that is harmless alone, and
// together make a repository with a hook or config that neither has checked.
func (c *call) lockGitDir(p *place) error {
	dir := fileops.Parent(p.path)
	if obeyed.Fold(path.Base(dir)) == "hooks" && trees.IsHookName(p.name) {
		dir = fileops.Parent(dir)
	} else if !slices.Contains([]string{"objects", "refs", "config", "hooks"}, obeyed.Fold(p.name)) {
		return nil
	}
	if slices.Contains(c.locked, dir) {
		return nil
	}
	fd, err := c.Keep(unix.Open(dir, unix.O_DIRECTORY|unix.O_CLOEXEC, 0))
	if err != nil {
		return err
	}
	c.locked = append(c.locked, dir)
	return fileops.LockDir(fd)
}

// checkNewName refuses a new entry named objects or refs if it would turn into a repository a
// directory that already holds a hook, or a config that is not harmless.
func (g *Guard) checkNewName(p *place) error {
	other, completes := map[string]string{"objects": "refs", "refs": "objects"}[obeyed.Fold(p.name)]
	dir := fileops.Parent(p.path)
	if !completes || p.tree.IsGitDir(dir) || !fileops.Exists(dir+"/"+other) {
		return nil
	}
	if trees.MayHaveHooks(dir) {
		return unix.EPERM
	}
	config, err := fileops.OpenHandle(p.dir, "config")
	if errors.Is(err, unix.ENOENT) || errors.Is(err, unix.EISDIR) {
		return nil
	} else if err != nil {
		return err
	}
	defer config.Close()
	text, ok := trees.HarmlessConfig(dir, "", config)
	if !ok {
		return unix.EPERM
	}
	// Replace the config with a copy, since the workload may still have the checked file open.
	return g.writeChecked(p.dir, "config", config, text, true)
}

// writeIfHarmless writes s to the host at p if s is a harmless git config or pointer, and reports
// whether it did.
func (g *Guard) writeIfHarmless(p *place, s *fileops.Handle) (bool, error) {
	role := p.gitRole()
	if role != trees.GitConfig && role != trees.GitPointer || g.rules.StateOf(p.tree, p.path).Holds() || s.Type() != unix.S_IFREG {
		return false, nil
	}
	before, err := fileops.ReadText(p.dir, p.name)
	if err != nil && !errors.Is(err, unix.ENOENT) {
		return false, nil
	}
	// If the host has changed the file since the override was made, do not overwrite that change.
	if p.override != nil && p.override.origin != held.OriginOf(&p.host) {
		return false, nil
	}
	var text string
	var ok bool
	if role == trees.GitConfig {
		text, ok = trees.HarmlessConfig(fileops.Parent(p.path), before, s)
	} else if text, err = s.Text(); err == nil {
		target := p.tree.PointedTo(p.path, text)
		ok = target != "" && (fileops.Within(p.tree.Target, target) || fileops.Within(ownGitDirs, target))
	}
	if !ok {
		return false, nil
	}
	isOwn := p.override == nil || !p.override.hasSecrets
	if err := g.writeChecked(p.dir, p.name, s, text, isOwn); err != nil {
		return false, err
	}
	// Renaming over the host's file has removed any mount on it.
	g.dropOverride(p.override)
	return true, g.reload(p)
}

// writeChecked replaces a file with a text that has been checked. isOwn says that any credential
// in the text is the workload's, and so need not be redacted.
func (g *Guard) writeChecked(dir int, name string, like *fileops.Handle, text string, isOwn bool) error {
	if err := fileops.Install(dir, dir, name, fileops.NewFile(fileops.Permissions(&like.Stat), fileops.WithText(text))); err != nil || !isOwn {
		return err
	}
	stat, err := fileops.Stat(dir, name)
	g.notePlain(&stat)
	return err
}

// alternatesForHost returns new text for from, if the rename installs the alternates file of a
// clone of the workspace's own repository. Git has written the sandbox's private path to the host's
// objects; the new text has a path that works on the host too. It reports false for any other rename.
func (g *Guard) alternatesForHost(from, to *place) (string, bool) {
	const borrowed = ownGitDirs + "/objects/0\n"
	t := to.tree
	if !strings.HasSuffix(to.path, "/objects/info/alternates") || !t.Workspace || g.isObeyed(to, unix.S_IFREG) ||
		from.override != nil || g.isSecret(from) || !fileops.Exists(t.Target+"/.git/objects") {
		return "", false
	}
	objects := t.Target + "/.git/objects\n"
	if t.Source != t.Target {
		objects = strings.Repeat("../", strings.Count(t.Relative(to.path), "/")-1) + ".git/objects\n"
	}
	text, err := fileops.ReadText(from.dir, from.name)
	return strings.ReplaceAll(text, borrowed, objects), err == nil && strings.Contains(text, borrowed)
}

// mayDelete reports whether an obeyed file can be deleted on the host without loss of a safeguard.
// That lets a workload remove a repository that it could have made.
func (g *Guard) mayDelete(p *place) bool {
	if fileops.Type(&p.host) != unix.S_IFREG || g.rules.StateOf(p.tree, p.path).Holds() {
		return false
	}
	role := p.gitRole()
	if role != trees.GitConfig {
		return role == trees.GitPointer
	}
	text, err := fileops.ReadText(p.dir, p.name)
	return err == nil && obeyed.HarmlessChange(text, "")
}
