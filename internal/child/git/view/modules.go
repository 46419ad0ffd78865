package view

import (
	"errors"
	"path"
	"slices"
	"strconv"
	"strings"

	"golang.org/x/sys/unix"

	"github.com/cordon/cordon/internal/child/git/gitdir"
	"github.com/cordon/cordon/internal/model/gitmsg"
	"github.com/cordon/cordon/internal/model/obeyed"
)

// modulePath returns the value for gitmsg.Repository.Module. The submodule's .git file goes without a cover
// only if commits are kept in step, the guard checks what is written in its place, and it leads to the
// same path in the sandbox as on the host.
func (p *preparer) modulePath(worktree string, s *source) string {
	text, _ := p.workspace.Text(path.Join(worktree, ".git"), unix.PathMax) // locate has read it.
	name := gitdir.Resolve(worktree, strings.TrimPrefix(text, "gitdir: "))
	if !p.Sync || !p.Guarded || !s.pointer || s.own.path != p.Path+"/"+name || !gitmsg.IsLocal(name) || !strings.HasPrefix(name, ".git/modules/") ||
		len(p.view.Repositories) == 0 || p.view.Repositories[0].Pointer {
		return ""
	}
	// forbidLinks may have missed it, as it does past its limit.
	if !slices.Contains(p.view.Obeyed, p.linkMarker(worktree)) {
		return ""
	}
	return name
}

// makeModuleDirs makes the directories on which the submodules' git directories are mounted. It
// returns the value for twoway.Start.Movable.
func (p *preparer) makeModuleDirs() (movable map[string]string, err error) {
	movable = map[string]string{}
	for n, r := range p.view.Repositories {
		if r.Module == "" {
			continue
		}
		movable[strings.TrimPrefix(r.Module, ".git/")] = strconv.Itoa(n)
		number, above := "0", ".git"
		for i, outer := range p.view.Repositories[:n] {
			if outer.Module != "" && within(outer.Module, r.Module) {
				number, above = strconv.Itoa(i), outer.Module
			}
		}
		err = errors.Join(err, p.dirs.MkdirAll(number+strings.TrimPrefix(r.Module, above)))
		// By these times the supervisor knows that the workload has cloned no submodule yet.
		for _, name := range []string{"/modules", "/config"} {
			err = errors.Join(err, unix.UtimesNanoAt(int(p.dirs.Fd()), number+name, make([]unix.Timespec, 2), unix.AT_SYMLINK_NOFOLLOW))
		}
	}
	return movable, err
}

// forbidLinks has the guard hold a symbolic link at the place of a submodule's worktree, or above it. The host's git
// would check the submodule's files out wherever that link leads, even after git rm. The guard does
// so for the directories above any obeyed file, so this names one that git never makes.
func (p *preparer) forbidLinks(places []string) {
	for _, place := range places {
		if name := p.linkMarker(place); len(p.view.Obeyed) < gitmsg.MaxObeyed && obeyed.Check(name) == nil {
			p.view.Obeyed = append(p.view.Obeyed, name)
		}
	}
}

func (p *preparer) linkMarker(place string) string {
	return path.Join(p.Path, place, ".git/no-links-above")
}
