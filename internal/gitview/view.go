package gitview

import (
	"context"
	"errors"
	"fmt"
	"os"
	"path"
	"path/filepath"
	"slices"
	"strings"

	"github.com/cordon/cordon/internal/ipc"
	"github.com/cordon/cordon/internal/spec"
)

const (
	// maxCovers bounds the .git entries of a workspace, and maxDepth the
	// directories above one. Each of those becomes a mount.
	maxCovers     = 1024
	maxDepth      = 32
	maxAlternates = 16
	maxNotices    = 8
)

// Options say what to make of a workspace.
type Options struct {
	Mode spec.GitMode
	// Path is the workspace's path without links, and Source as it was named.
	Path, Source string
	// Replaced are paths in the workspace at which the sandbox sees something else.
	Replaced []string
	// Grants are the host's directories that the sandbox sees.
	Grants []spec.Mount
	// MaxRepositories is how many can be shown. Further ones are shadowed.
	MaxRepositories int
	// Remapped says that files have other owners or inodes than on the host.
	Remapped bool
}

// View is what is to be mounted. Its paths are relative to the workspace.
type View struct {
	// Repositories are numbered by their places here.
	Repositories []Repository
	// Shadows are to be covered with something empty.
	Shadows []string
	Notices []string
}

// Repository is a git directory that has been made in the Store.
type Repository struct {
	// Worktree is "." or the path of a submodule.
	Worktree string
	// Pointer says that its .git is a file.
	Pointer bool
	// Own and Common are the host's git directories, as the numbers of the
	// successful calls of open, from 0.
	Own, Common int
	// Borrows says that the host's objects/info names other repositories, by
	// paths or URLs that mean nothing in the sandbox.
	Borrows bool
	// Alternates are those of them that lie in a grant.
	Alternates []string
}

// Prepare fills store from the repositories of a workspace. For each directory
// that the helper wants, open must decide whether the caller may have it, and
// return it with its path free of links. Prepare closes it.
func Prepare(ctx context.Context, h Helper, opts Options, store Store, workspace *os.File, open func(path string) (*os.File, string, error)) (View, error) {
	asked, handles := 0, 0
	answer := func(conn *ipc.Conn, name string) error {
		if asked++; asked > 4*maxCovers || !isClean(name) || !path.IsAbs(name) {
			return fmt.Errorf("%w: a request for %.80q", ipc.ErrProtocol, name)
		}
		dir, resolved, err := open(name)
		if err != nil {
			return conn.Send(opened{Error: err.Error()})
		}
		defer dir.Close()
		handles++
		return conn.Send(opened{Handle: handles - 1, Path: resolved}, dir)
	}
	r, err := run(ctx, job{Helper: h, Prepare: &opts}, []*os.File{store.Dirs, store.Bases, workspace}, answer)
	if err == nil {
		err = r.View.check(opts, handles)
	}
	return r.View, err
}

// check makes sure that a view names only what the helper was given.
func (v *View) check(opts Options, handles int) error {
	ok := len(v.Repositories) <= opts.MaxRepositories && len(v.Shadows) <= 2*maxCovers && len(v.Notices) <= maxNotices+1
	for _, r := range v.Repositories {
		ok = ok && isInside(r.Worktree) && min(r.Own, r.Common) >= 0 && max(r.Own, r.Common) < handles && len(r.Alternates) <= maxAlternates &&
			!slices.ContainsFunc(r.Alternates, func(dir string) bool { return !isClean(dir) || opts.granted(dir) == "" })
	}
	if !ok || slices.ContainsFunc(v.Shadows, func(name string) bool { return !isInside(name) || name == "." }) {
		return errors.New("the git helper's answer is out of bounds")
	}
	for i, notice := range v.Notices {
		v.Notices[i] = clip(notice)
	}
	return nil
}

func isClean(name string) bool {
	return name == path.Clean(name) && len(name) < 4096 && !strings.ContainsRune(name, 0)
}

func isInside(name string) bool {
	return isClean(name) && filepath.IsLocal(name) && strings.Count(name, "/") <= maxDepth
}

// granted returns where the sandbox sees a host path, or "" if it does not.
func (o *Options) granted(name string) string {
	for _, g := range o.Grants {
		if spec.Within(g.Source, name) {
			return path.Join(g.Target, strings.TrimPrefix(name, g.Source))
		}
	}
	return ""
}
