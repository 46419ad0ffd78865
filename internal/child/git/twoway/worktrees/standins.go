package worktrees

import (
	"errors"
	"maps"
	"os"
	"path"
	"strings"

	"golang.org/x/sys/unix"

	"github.com/cordon/cordon/internal/child/git/gitdir"
)

// standInPrefix begins the name of each of the sandbox's entries that stands for one of the host's worktrees.
const standInPrefix = "cordon-host-"

// Elsewhere maps each branch that an unshared worktree of the host's has checked out, or is rebasing, to that
// worktree's path. It gives the sandbox a stand-in for each, so that git there refuses to check such a branch
// out or to move it, as on the host. current is the branch that the workspace has.
func (s *Set) Elsewhere(current string) (map[string]string, error) {
	found, err := s.findBranches()
	// With git checkout --ignore-other-worktrees, another worktree may have that branch too.
	delete(found, current)
	if err != nil || s.Link.Ended || s.standIns != nil && maps.Equal(found, s.standIns) {
		return found, err
	}
	s.standIns = found
	stale, err := s.Sandbox.List("worktrees")
	errs, wanted := []error{err}, map[string]bool{}
	for branch, worktree := range found {
		name := standInPrefix + shortDigest(branch)
		wanted[name] = true
		// Git takes the entry for a worktree once it has gitdir.
		for _, file := range [][2]string{{"locked", "it is on the host"}, {"commondir", "../.."}, {"HEAD", "ref: " + branch}, {"gitdir", worktree + "/.git"}} {
			errs = append(errs, s.write(s.Sandbox, path.Join("worktrees", name, file[0]), file[1]+"\n"))
		}
	}
	for _, name := range stale {
		if strings.HasPrefix(name, standInPrefix) && !wanted[name] {
			errs = append(errs, entry{common: s.Sandbox, dir: "worktrees/" + name}.remove())
		}
	}
	return found, errors.Join(errs...)
}

func (s *Set) findBranches() (map[string]string, error) {
	host, common, found := s.Host, s.Link.Host.GitDir, map[string]string{}
	add := func(dir, worktree string) {
		head := ""
		if host.Reftable() {
			s.Watch.Add(host.Common, dir+"/reftable/tables.list")
			if sub, err := host.Common.Sub(dir); err == nil {
				head, _ = (&gitdir.RefReader{Dir: sub, Reftable: true}).Current("HEAD") // Git passes over a damaged worktree too.
				_ = sub.Close()
			}
		} else {
			s.Watch.Add(host.Common, dir+"/HEAD")
			head, _ = host.Common.Text(dir+"/HEAD", unix.PathMax)
		}
		rebased, _ := host.Common.Text(dir+"/rebase-merge/head-name", unix.PathMax)
		for _, text := range []string{strings.TrimPrefix(head, "ref: "), rebased} {
			if branch := strings.TrimSpace(text); strings.HasPrefix(branch, "refs/heads/") && gitdir.ValidName(branch) {
				found[branch] = worktree
			}
		}
	}
	if s.Linked {
		common = path.Dir(path.Dir(common))
		if shared, _ := gitdir.ReadConfig(host.Common, "config.worktree"); !host.Config.Bool("core.bare") && !shared.Bool("core.bare") {
			add(".", strings.TrimSuffix(common, "/.git"))
		}
	}
	s.Watch.Add(host.Common, "worktrees")
	names, err := host.Common.List("worktrees")
	own, ownErr := host.Own.Stat()
	for _, name := range names {
		e := s.read(host.Common, name)
		if info, err := host.Common.Lstat(e.dir); err == nil && e.gitdir != "" && !os.SameFile(info, own) && !s.State.Has(sharedKind, name) {
			add(e.dir, path.Dir(gitdir.Resolve(path.Join(common, e.dir), e.gitdir)))
		}
	}
	return found, errors.Join(err, ownErr)
}
