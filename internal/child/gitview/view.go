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

	"github.com/cordon/cordon/internal/model/obeyed"
	"github.com/cordon/cordon/internal/model/spec"
	"github.com/cordon/cordon/internal/process/caller"
	"github.com/cordon/cordon/internal/process/ipc"
)

const (
	// maxCovers bounds the .git entries of a workspace, and maxDepth the
	// directories above one. Each of those becomes a mount.
	maxCovers     = 1024
	maxDepth      = 32
	maxAlternates = 16
	maxNotices    = 8
	// MaxFileBytes bounds one of the user's config, ignore or attributes files.
	MaxFileBytes = 512 << 10
)

// Options say what to make of a workspace.
type Options struct {
	Mode spec.GitMode
	// Path is the workspace's path without links, and Source as it was named. Both
	// are empty if there is no workspace.
	Path, Source string
	// Replaced are paths in the workspace at which the sandbox sees something else.
	Replaced []string
	// Hidden are paths in the workspace that show a stand-in for the host's file or
	// directory. Git takes them as unchanged, and never stores them.
	Hidden []string
	// Grants are the host's directories that the sandbox sees. Writable says that
	// some workload may write there, which is so for every workspace.
	Grants []spec.Mount
	// MaxRepositories is how many can be shown. Further ones are shadowed.
	MaxRepositories int
	// Remapped says that files have other owners or inodes than on the host.
	Remapped bool
	// ReadOnly and CopyOnWrite are the workspace's.
	ReadOnly, CopyOnWrite bool
	// Image says that the sandbox does not see the host's /etc.
	Image bool
	// Env has the caller's variables that say where git's config is.
	Env Env
}

// Dirs are the directories that Prepare works in.
type Dirs struct {
	// Settings is empty, and is to be shown at SettingsPath.
	Settings *os.File
	// Workspace is nil if there is none.
	Workspace *os.File
	// Store is empty unless the workspace has a .git that is to be covered.
	Store Store
}

// Host decides whether the caller may have what the helper asks for. Each method
// also returns the path free of links.
type Host interface {
	// OpenDir returns a directory, which Prepare closes.
	OpenDir(path string) (*os.File, string, error)
	// ReadFile returns a regular file of at most MaxFileBytes.
	ReadFile(path string) ([]byte, string, error)
}

// View is what is to be mounted. Its paths are relative to the workspace.
type View struct {
	// Repositories are numbered by their places here.
	Repositories []Repository
	// Shadows are to be covered with something empty.
	Shadows []string
	Notices []string
	// Settings says that Dirs.Settings has been filled, and Overrides that commands
	// need OverrideVariable.
	Settings, Overrides bool
	// LFS are the host's LFS object directories that are to be shown.
	LFS []LFSMount
	// Obeyed are patterns and host paths for the guard, of what git's settings and hooks lead to.
	Obeyed []string
	// Nested are git directories that the sandbox sees as they are.
	Nested []string
}

// LFSMount puts the directory that was opened as Handle at LFSPath(Number).
type LFSMount struct {
	Number, Handle int
	// Writable says that it is git-lfs's whole storage, and belongs at the directory above.
	Writable bool
}

// Repository is a git directory that has been made in the Store.
type Repository struct {
	// Worktree is "." or the path of a submodule.
	Worktree string
	// Pointer says that its .git is a file.
	Pointer bool
	// Own and Common are the host's git directories, as the numbers of the
	// successful calls of OpenDir, from 0.
	Own, Common int
	// Borrows says that the host's objects/info names other repositories, by
	// paths or URLs that mean nothing in the sandbox.
	Borrows bool
	// Alternates are those of them that lie in a grant.
	Alternates []string
	// LFSObjects is the directory in which the host keeps the repository's LFS
	// objects, or would. It is empty if the host has no LFS filter.
	LFSObjects string
}

// Prepare fills dirs from the repositories of a workspace and the caller's git config.
func Prepare(ctx context.Context, h Helper, opts Options, dirs Dirs, host Host) (View, error) {
	asked, handles := 0, 0
	answer := func(conn *ipc.Conn, request reply) error {
		name := request.Open
		if asked++; asked > 8*maxCovers || !isClean(name) || !path.IsAbs(name) {
			return fmt.Errorf("%w: a request for %.80q", ipc.ErrProtocol, name)
		}
		if request.Read {
			content, resolved, err := host.ReadFile(name)
			if err != nil {
				return conn.Send(refusal(err))
			}
			return conn.Send(opened{Path: resolved, Content: content})
		}
		dir, resolved, err := host.OpenDir(name)
		if err != nil {
			return conn.Send(refusal(err))
		}
		defer dir.Close()
		handles++
		return conn.Send(opened{Handle: handles - 1, Path: resolved}, dir)
	}
	files := []*os.File{dirs.Settings, dirs.Workspace, dirs.Store.Dirs, dirs.Store.Bases}
	files = slices.DeleteFunc(files, func(file *os.File) bool { return file == nil })
	r, err := run(ctx, job{Helper: h, Prepare: &opts}, files, answer)
	if err == nil {
		err = r.View.check(opts, handles)
	}
	return r.View, err
}

func refusal(err error) opened {
	return opened{Error: err.Error(), Missing: isAbsent(err), Unshared: errors.Is(err, caller.ErrForbidden)}
}

// room returns how many more repositories can be shown. Each takes two descriptors,
// and a directory of LFS objects one.
func (v *View) room(opts Options) int {
	return opts.MaxRepositories - len(v.Repositories) - (len(v.LFS)+1)/2
}

// check makes sure that a view names only what the helper was given.
func (v *View) check(opts Options, handles int) error {
	ok := (v.room(opts) >= 0 || len(v.Repositories)+len(v.LFS) == 0) && len(v.Shadows) <= 2*maxCovers && len(v.Notices) <= maxNotices+1
	for _, r := range v.Repositories {
		ok = ok && isInside(r.Worktree) && min(r.Own, r.Common) >= 0 && max(r.Own, r.Common) < handles && len(r.Alternates) <= maxAlternates &&
			!slices.ContainsFunc(r.Alternates, func(dir string) bool { return !isClean(dir) || opts.granted(dir) == "" }) &&
			(r.LFSObjects == "" || isClean(r.LFSObjects) && path.IsAbs(r.LFSObjects))
	}
	ok = ok && len(v.Obeyed) <= maxObeyed && !slices.ContainsFunc(v.Obeyed, func(name string) bool { return obeyed.Check(name) != nil }) &&
		len(v.Nested) <= maxCovers && !slices.ContainsFunc(v.Nested, func(name string) bool { return !isClean(name) || path.IsAbs(name) || strings.HasPrefix(name, "../") })
	for _, m := range v.LFS {
		ok = ok && v.Settings && min(m.Number, m.Handle) >= 0 && m.Handle < handles && (!m.Writable || opts.sharesWrites())
	}
	if !ok || opts.Path == "" && len(v.Shadows) > 0 || slices.ContainsFunc(v.Shadows, func(name string) bool { return !isInside(name) || name == "." }) {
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

// sharesWrites reports whether the workload is meant to write to the host's repository.
func (o *Options) sharesWrites() bool {
	return o.Mode == spec.GitShared && !o.ReadOnly && !o.CopyOnWrite
}

// isWritable reports whether a host path is in a grant that workloads may write.
func (o *Options) isWritable(name string) bool {
	return slices.ContainsFunc(o.Grants, func(g spec.Mount) bool { return g.Writable && spec.Within(g.Source, name) })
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
