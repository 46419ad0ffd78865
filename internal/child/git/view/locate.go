package view

import (
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path"
	"slices"
	"strings"

	"golang.org/x/sys/unix"

	"github.com/cordon/cordon/internal/child/git/gitdir"
	"github.com/cordon/cordon/internal/model/gitmsg"
	"github.com/cordon/cordon/internal/model/spec"
	"github.com/cordon/cordon/internal/process/ipc"
)

// hostDir is a directory that the supervisor has opened with the caller's rights.
type hostDir struct {
	gitdir.Dir
	handle int
	path   string
}

// source is the host's repository of one worktree.
type source struct {
	*gitdir.Repository
	own, common hostDir
	pointer     bool
}

func (p *preparer) open(name string) (hostDir, error) {
	_, dir, err := p.ask(gitmsg.Open{Path: name})
	return dir, err
}

// ask asks the supervisor to open a host path. After a refusal, answer says why.
func (p *preparer) ask(request gitmsg.Open) (answer gitmsg.Opened, dir hostDir, err error) {
	if !gitmsg.IsHostPath(request.Path) {
		return answer, dir, fmt.Errorf("%.80q is not a path", request.Path)
	}
	var files ipc.Files
	if err = p.supervisor.Send(gitmsg.Reply{Open: request}); err == nil {
		files, err = p.supervisor.Recv(&answer)
	}
	if err == nil && answer.Error != "" {
		err = errors.New(answer.Error)
	}
	return answer, hostDir{gitdir.Dir{File: files.Get(answer.Dir)}, answer.Handle, answer.Path}, err
}

// locate finds the repository of a worktree, whose .git is of the given kind.
func (p *preparer) locate(worktree string, kind fs.FileMode) (*source, error) {
	entry := path.Join(worktree, ".git")
	here := path.Join(p.Path, worktree)
	switch kind.Type() {
	case fs.ModeDir:
		own, err := p.open(path.Join(here, ".git"))
		if err != nil {
			return nil, err
		}
		if own.Has("commondir") {
			return nil, errors.New("it has a commondir, but is no linked worktree")
		}
		return load(own, own, false)
	case fs.ModeSymlink:
		if target, err := p.workspace.Readlink(entry); err == nil {
			p.noteGitDir(gitdir.Resolve(here, target))
		}
		return nil, errors.New("it is a symbolic link")
	}
	text, err := p.workspace.Text(entry, unix.PathMax)
	if err != nil {
		return nil, err
	}
	target, ok := strings.CutPrefix(text, "gitdir: ")
	if !ok {
		return nil, errors.New("it is a file, but does not begin with gitdir")
	}
	own, err := p.open(gitdir.Resolve(here, target))
	if err != nil {
		return nil, err
	}
	p.noteGitDir(own.path)
	if own.Has("commondir") {
		return p.locateLinked(worktree, own)
	}
	s, err := load(own, own, true)
	if err != nil {
		return nil, fmt.Errorf("%s: %w", own.path, err)
	}
	if back := s.Config.Worktree(); back == "" || !p.isAt(worktree, gitdir.Resolve(own.path, back)) {
		return nil, fmt.Errorf("it points to %s, which does not point back; if that is its repository, set core.worktree there", own.path)
	}
	return s, nil
}

// locateLinked finds the repository of a linked worktree. It derives the common directory from
// the path of own, and not from own's commondir file: a workload may have planted all of own.
func (p *preparer) locateLinked(worktree string, own hostDir) (*source, error) {
	back, err := own.Text("gitdir", unix.PathMax)
	if err != nil || !p.isAt(path.Join(worktree, ".git"), gitdir.Resolve(own.path, back)) {
		return nil, fmt.Errorf("it points to %s, which does not point back; if the worktree was moved, run git worktree repair", own.path)
	}
	stray := fmt.Errorf("it points to %s, which is not among the worktrees of the repository that it names", own.path)
	above := path.Dir(path.Dir(own.path))
	if named, err := own.Text("commondir", unix.PathMax); err != nil || gitdir.Resolve(own.path, named) != above {
		return nil, stray
	}
	common, err := p.open(above)
	if err != nil {
		return nil, err
	}
	listed, listedErr := common.Lstat("worktrees/" + path.Base(own.path))
	actual, actualErr := own.Stat()
	if listedErr != nil || actualErr != nil || !os.SameFile(listed, actual) {
		return nil, stray
	}
	p.noteGitDir(common.path)
	return load(own, common, true)
}

func load(own, common hostDir, pointer bool) (*source, error) {
	repository, err := gitdir.Load(own.Dir, common.Dir)
	if err != nil {
		return nil, err
	}
	return &source{repository, own, common, pointer}, nil
}

// isAt reports whether hostPath is the workspace's path name. It compares text: if it followed
// links, a link planted at another worktree's path could make that worktree's back pointer match.
func (p *preparer) isAt(name, hostPath string) bool {
	return hostPath == path.Join(p.Path, name) || hostPath == path.Join(p.Source, name)
}

// noteGitDir records a git directory that lies in the workspace under another name than
// .git, so that it is shadowed. Otherwise the workload could read and write its config.
func (p *preparer) noteGitDir(hostPath string) {
	if name, ok := strings.CutPrefix(hostPath, p.Path+"/"); ok && gitmsg.IsLocal(name) && p.workspace.Has(name+"/HEAD") && p.workspace.Has(name+"/config") {
		p.gitDirs = append(p.gitDirs, name)
	}
}

// submodules returns the paths beneath a worktree that may hold a submodule. A workload
// can edit .gitmodules, so the submodules that the git directory records count as well.
func (p *preparer) submodules(worktree string, s *source) []string {
	var places []string
	declared, err := gitdir.ReadConfig(p.workspace, path.Join(worktree, ".gitmodules"))
	if err != nil {
		p.notice("submodules that only .gitmodules names are not protected: %v", err)
	}
	for _, place := range declared.Subsections("submodule", "path") {
		places = append(places, path.Join(worktree, place))
	}
	if s != nil {
		for name := range s.Config.Subsections("submodule", "url") {
			places = append(places, path.Join(worktree, name))
		}
		left := 16 * gitmsg.MaxCovers
		absorbed := p.absorbed(s.own, "modules", &left)
		if places = append(places, absorbed...); p.Guarded && p.Mode != spec.GitShared {
			p.forbidLinks(absorbed)
		}
	}
	slices.Sort(places)
	return slices.DeleteFunc(slices.Compact(places), func(place string) bool {
		return place == worktree || strings.HasPrefix(place+"/", "../") || !within(worktree, place) || slices.Contains(strings.Split(place, "/"), ".git")
	})
}

// absorbed returns the worktrees of the submodules whose git directories lie beneath dir.
// A submodule's name may have slashes. left bounds the entries that are visited.
func (p *preparer) absorbed(own hostDir, dir string, left *int) (places []string) {
	if config, _ := gitdir.ReadConfig(own.Dir, dir+"/config"); len(config) > 0 {
		if place, ok := strings.CutPrefix(gitdir.Resolve(path.Join(own.path, dir), config.Worktree()), p.Path+"/"); ok {
			return []string{place}
		}
		return nil
	}
	names, _ := own.List(dir) // Git could not use what cannot be listed.
	for _, name := range names {
		if *left--; *left > 0 && gitmsg.IsLocal(dir+"/"+name) {
			places = append(places, p.absorbed(own, dir+"/"+name, left)...)
		}
	}
	return places
}

// within is spec.Within for paths in the workspace.
func within(dir, name string) bool { return spec.Within(path.Join("/", dir), path.Join("/", name)) }

// alternates appends to found the alternates of an object directory, recursively, if they lie
// in a grant. An entry in info/alternates gives no access, since a workload could have written it.
func (p *preparer) alternates(objects gitdir.Dir, hostPath string, found []string) []string {
	text, err := objects.Optional("info/alternates", 64<<10)
	if err != nil {
		p.notice("some history may be missing: %s/%v", hostPath, err)
	}
	for line := range strings.Lines(text) {
		name := gitdir.Resolve(hostPath, line)
		switch {
		case line[0] == '#' || name == hostPath || slices.Contains(found, name) || len(found) == gitmsg.MaxAlternates:
		case p.InSandbox(name) == "":
			p.notice("the repository borrows objects from %s, which the sandbox cannot see; if that is expected, add --mount %[1]s", name)
		default:
			dir, err := p.open(name)
			if err == nil && p.InSandbox(dir.path) == "" {
				err = fmt.Errorf("%s leads out of its mount", name)
			}
			if err != nil {
				p.notice("some history may be missing: %v", err)
			} else if !slices.Contains(found, dir.path) {
				found = p.alternates(dir.Dir, dir.path, append(found, dir.path))
			}
		}
	}
	return found
}
