package twoway

import (
	"errors"
	"maps"
	"os"
	"path"
	"strings"

	"golang.org/x/sys/unix"

	"github.com/cordon/cordon/internal/child/git/gitdir"
)

// standInPrefix begins the name of each entry of the sandbox's worktrees/ that stands for one of the host's.
const standInPrefix = "cordon-host-"

// showWorktrees finds the branches that the host's other worktrees have checked out, and lists those worktrees
// in the sandbox's git directory. Git there then refuses to check such a branch out or to move it, as on the host.
func (p *pair) showWorktrees() error {
	found, err := p.findWorktrees()
	if err != nil || p.elsewhere != nil && maps.Equal(found, p.elsewhere) {
		return err
	}
	if p.elsewhere = found; p.link.Ended {
		return nil
	}
	dir := p.sandbox.Own
	stale, err := dir.List("worktrees")
	errs, wanted := []error{err}, map[string]bool{}
	for branch, worktree := range found {
		name := standInPrefix + digest(branch)[:12]
		wanted[name] = true
		// Git takes the entry for a worktree once it has gitdir.
		for _, file := range [][2]string{{"locked", "it is on the host"}, {"commondir", "../.."}, {"HEAD", symbolic + branch}, {"gitdir", worktree + "/.git"}} {
			errs = append(errs, p.sandbox.replace(dir, path.Join("worktrees", name, file[0]), file[1]+"\n"))
		}
	}
	for _, name := range stale {
		if strings.HasPrefix(name, standInPrefix) && !wanted[name] {
			for _, file := range []string{"gitdir", "HEAD", "commondir", "locked"} {
				errs = append(errs, dir.Remove(path.Join("worktrees", name, file)))
			}
			removeEmpty(dir, "worktrees/"+name)
		}
	}
	return errors.Join(errs...)
}

// findWorktrees maps each branch that another worktree has checked out, or is rebasing, to that worktree's path.
func (p *pair) findWorktrees() (map[string]string, error) {
	host, found := p.host, map[string]string{}
	add := func(dir, worktree string) {
		head := ""
		if host.Reftable() {
			p.watch.Add(host.Common, dir+"/reftable/tables.list")
			if sub, err := host.Common.Sub(dir); err == nil {
				head, _ = (&gitdir.RefReader{Dir: sub, Reftable: true}).Current("HEAD") // Git passes over a damaged worktree too.
				_ = sub.Close()
			}
		} else {
			p.watch.Add(host.Common, dir+"/HEAD")
			head, _ = host.Common.Text(dir+"/HEAD", unix.PathMax)
		}
		rebased, _ := host.Common.Text(dir+"/rebase-merge/head-name", unix.PathMax)
		for _, text := range []string{strings.TrimPrefix(head, symbolic), rebased} {
			if branch := strings.TrimSpace(text); strings.HasPrefix(branch, branches) && gitdir.ValidName(branch) {
				found[branch] = worktree
			}
		}
	}
	if shared, _ := gitdir.ReadConfig(host.Common, "config.worktree"); host.linked && !host.Config.Bool("core.bare") && !shared.Bool("core.bare") {
		add(".", strings.TrimSuffix(p.commonPath(), "/.git"))
	}
	p.watch.Add(host.Common, "worktrees")
	names, err := host.Common.List("worktrees")
	own, ownErr := host.Own.Stat()
	for _, name := range names {
		dir := "worktrees/" + name
		p.watch.Add(host.Common, dir+"/gitdir")
		pointer, _ := host.Common.Text(dir+"/gitdir", unix.PathMax)
		if info, err := host.Common.Lstat(dir); err == nil && pointer != "" && !os.SameFile(info, own) {
			add(dir, path.Dir(gitdir.Resolve(path.Join(p.commonPath(), dir), pointer)))
		}
	}
	// With git checkout --ignore-other-worktrees, this worktree may have the branch too.
	branch, _ := host.refs.Resolve("HEAD")
	delete(found, branch)
	return found, errors.Join(err, ownErr)
}

// commonPath returns the host's path of the common directory.
func (p *pair) commonPath() string {
	if p.host.linked {
		return path.Dir(path.Dir(p.link.Host.GitDir))
	}
	return p.link.Host.GitDir
}
