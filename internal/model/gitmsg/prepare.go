package gitmsg

import (
	"path"
	"slices"
	"strings"

	"github.com/cordon/cordon/internal/model/descriptor"
	"github.com/cordon/cordon/internal/model/gitconfig"
	"github.com/cordon/cordon/internal/model/obeyed"
	"github.com/cordon/cordon/internal/model/spec"
)

// The bounds of a Prepare.
const (
	// MaxCovers bounds the .git entries of a workspace. Each becomes a mount.
	MaxCovers     = 1024
	MaxAlternates = 16
	MaxNotices    = 8
	MaxObeyed     = 4096
	// MaxFileBytes bounds one of the user's config, ignore or attributes files.
	MaxFileBytes = 512 << 10
	// SettingsBytes is the size of the tmpfs at SettingsPath.
	SettingsBytes = 512 << 20
)

// Prepare asks the helper to generate a sandbox's git directories and git settings.
type Prepare struct {
	// Settings is an empty directory, for SettingsPath. Workspace is absent if there is none.
	Settings, Workspace descriptor.FD

	Mode spec.GitMode
	// Sync asks for the record that keeping the git directories in step starts from.
	Sync bool
	// Source is the workspace's path as the caller named it, and Path the same with
	// links resolved. Both are empty if there is no workspace.
	Source, Path string
	// Replaced are paths in the workspace that another mount covers.
	Replaced []string
	// Hidden are paths in the workspace whose real content the sandbox does not see.
	// Git is made to treat them as unchanged, and never to store them.
	Hidden []string
	// Hold are the patterns and host paths that the user and the operator add to the guard's.
	Hold []string
	// Grants are the host's directories that the sandbox sees. Writable says that some
	// workload may write there, which is assumed of every workspace.
	Grants []spec.Mount
	// MaxRepositories is how many repositories can be mounted. Further ones are shadowed.
	MaxRepositories int
	// Remapped says that files have other owners or inodes than on the host.
	Remapped bool
	// ReadOnly and CopyOnWrite describe the workspace.
	ReadOnly, CopyOnWrite bool
	// Guarded says that the guard checks the writes to the workspace.
	Guarded bool
	// Image says that the sandbox runs an image, and so does not see the host's /etc.
	Image bool
	Env   gitconfig.Env
}

// WritesHostRepository reports whether the workload is meant to write to the host's git directory.
func (p *Prepare) WritesHostRepository() bool {
	return p.Mode == spec.GitShared && !p.ReadOnly && !p.CopyOnWrite
}

// InSandbox returns where the sandbox sees a host path, or "" if the path is in no grant.
func (p *Prepare) InSandbox(hostPath string) string {
	for _, g := range p.Grants {
		if spec.Within(g.Source, hostPath) {
			return path.Join(g.Target, strings.TrimPrefix(hostPath, g.Source))
		}
	}
	return ""
}

// View tells the supervisor what to mount. Its relative paths are in the workspace.
type View struct {
	// Repositories are numbered by their index.
	Repositories []Repository
	// Shadows are paths to cover with an empty file or directory.
	Shadows []string
	Notices []string
	// Settings says that Prepare.Settings has been filled. Overrides says that its file
	// "uncovered" must take precedence over a repository's own config.
	Settings, Overrides bool
	LFS                 []LFSMount
	// Obeyed are patterns and host paths, for the guard, of the files that the host's git
	// reads or runs because of its settings and hooks.
	Obeyed []string
	// Nested are the host's git directories that the sandbox sees uncovered.
	Nested []string
}

// LFSMount mounts the directory that was opened as Handle at LFSPath(Number).
type LFSMount struct {
	Number, Handle int
	// Writable says that the directory is git-lfs's whole storage, and belongs one level higher.
	Writable bool
}

// Repository is a git directory that the helper has made in Request.Dirs.
type Repository struct {
	// Worktree is "." or the path of a submodule.
	Worktree string
	// Pointer says that the worktree's .git is a file.
	Pointer bool
	// Module is the path in the workspace that a submodule's .git file leads to, if the git directory
	// is to be mounted there. That file then needs no cover, so the submodule can be moved or removed.
	Module string `json:",omitempty"`
	// Own and Common are the handles of the host's git directory and common directory.
	Own, Common int
	// HasAlternates says that the host's objects/info names other repositories, by
	// paths or URLs that mean nothing in the sandbox.
	HasAlternates bool
	// Alternates are the object directories of those that lie in a grant.
	Alternates []string
	// LFSObjects is the host's directory for the repository's LFS objects, which need
	// not exist yet. It is empty if the host has no LFS filter.
	LFSObjects string
}

// Room returns how many more repositories can be mounted. Each takes two descriptors,
// and a directory of LFS objects takes one.
func (v *View) Room(p *Prepare) int {
	return p.MaxRepositories - len(v.Repositories) - (len(v.LFS)+1)/2
}

// Valid reports whether a view is within its bounds, and names only what the helper was
// given. handles is the number of directories that were opened for the helper.
func (v *View) Valid(p *Prepare, handles int) bool {
	isHandle := func(handle int) bool { return 0 <= handle && handle < handles }
	validRepository := func(r Repository) bool {
		return IsLocal(r.Worktree) && isHandle(r.Own) && isHandle(r.Common) && (r.LFSObjects == "" || IsHostPath(r.LFSObjects)) &&
			(r.Module == "" || IsLocal(r.Module) && strings.HasPrefix(r.Module, ".git/modules/")) &&
			len(r.Alternates) <= MaxAlternates && all(r.Alternates, func(dir string) bool { return isClean(dir) && p.InSandbox(dir) != "" })
	}
	validLFS := func(m LFSMount) bool {
		return v.Settings && m.Number >= 0 && isHandle(m.Handle) && (!m.Writable || p.WritesHostRepository())
	}
	return (v.Room(p) >= 0 || len(v.Repositories)+len(v.LFS) == 0) && len(v.Notices) <= MaxNotices+1 &&
		all(v.Repositories, validRepository) && all(v.LFS, validLFS) &&
		len(v.Shadows) <= 2*MaxCovers && all(v.Shadows, func(name string) bool { return p.Path != "" && IsLocal(name) && name != "." }) &&
		len(v.Obeyed) <= MaxObeyed && all(v.Obeyed, func(name string) bool { return obeyed.Check(name) == nil }) &&
		len(v.Nested) <= MaxCovers && all(v.Nested, func(name string) bool { return isClean(name) && !path.IsAbs(name) && !strings.HasPrefix(name, "../") })
}

func all[T any](items []T, ok func(T) bool) bool {
	return !slices.ContainsFunc(items, func(item T) bool { return !ok(item) })
}
