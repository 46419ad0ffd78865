package plan

import (
	"errors"
	"fmt"
	"os"
	"path"
	"slices"
	"strings"

	"golang.org/x/sys/unix"

	"github.com/cordon/cordon/internal/model/guardmsg"
	"github.com/cordon/cordon/internal/model/journal"
	"github.com/cordon/cordon/internal/model/obeyed"
	"github.com/cordon/cordon/internal/model/spec"
	"github.com/cordon/cordon/internal/process/caller"
	"github.com/cordon/cordon/internal/sandbox/hostpath"
)

// Guard works out what a sandbox's guard is told: which of the host's directories it
// looks after, and each name under which a hidden file would show.
type Guard struct {
	guardmsg.Config
	request Request
	grants  Grants
}

// Guard plans the guard, which has a tree for each of Directories. secretFiles are the
// real paths of files to hide besides the spec's.
func (r Request) Guard(grants Grants, secretFiles []string) *Guard {
	sp := r.Spec
	g := &Guard{request: r, grants: grants, Config: guardmsg.Config{
		Hidden: slices.Clone(sp.Hide), Protected: sp.Protect, SharedGit: sp.Workspace.Git == spec.GitShared,
		HasSecrets: slices.ContainsFunc(slices.Concat(sp.Routes, sp.Secrets), func(r spec.Route) bool { return r.Secret.Operator == "" }),
	}}
	for _, grant := range grants.Directories() {
		isCovered := withinAny(sp.Hide, grant.Target)
		g.Trees = append(g.Trees, guardmsg.Tree{
			Source: grant.RealPath, Target: grant.Target, Workspace: grant.IsWorkspace() && !isCovered,
			Guarded: grant.Writable && !sp.Unguarded && !isCovered && (!grant.IsWorkspace() || !sp.Workspace.CopyOnWrite),
		})
	}
	for _, hidden := range sp.Hide {
		if onHost := g.hostPathOf(hidden); onHost != "" {
			g.hideWithBackups(onHost)
		}
	}
	for _, file := range secretFiles {
		g.hideWithBackups(file)
	}
	return g
}

// HideOptional hides the workspace's paths that may be absent.
func (g *Guard) HideOptional() error {
	workspace, _ := g.grants.Workspace()
	for i, name := range g.request.Spec.Workspace.HideOptional {
		err := g.request.WithOpener(func(*caller.Opener) error {
			fd, err := unix.Openat2(int(workspace.File.Fd()), name, &unix.OpenHow{Flags: unix.O_PATH | unix.O_CLOEXEC, Resolve: unix.RESOLVE_NO_SYMLINKS | unix.RESOLVE_BENEATH})
			if err != nil {
				return err
			}
			return unix.Close(fd)
		})
		onHost, field := path.Join(workspace.RealPath, name), fmt.Sprintf("%s.hide_optional[%d]", spec.WorkspaceField, i)
		switch {
		case err == nil:
			g.hideWithBackups(onHost)
		case errors.Is(err, unix.ELOOP):
			return hostpath.Error(field, fmt.Errorf("%s is a symbolic link, or lies beneath one; hide the place that it leads to", onHost))
		case !errors.Is(err, unix.ENOENT) && !errors.Is(err, unix.ENOTDIR):
			return hostpath.Error(field, fmt.Errorf("%s: %w", onHost, err))
		}
		// If the path has gone since it was opened, it is still not among the hidden ones.
		for _, inside := range g.namesInside(onHost) {
			if !withinAny(g.Hidden, inside) {
				g.Hidden, g.Absent = append(g.Hidden, inside), append(g.Absent, inside)
			}
		}
	}
	return nil
}

// OpenJournal opens the spec's journal, or returns nil. No protection depends on it, so a failure is only a notice.
func (r Request) OpenJournal() (file *os.File) {
	name := r.Spec.Workspace.Journal
	if name == "" {
		return nil
	}
	if err := r.WithOpener(func(opener *caller.Opener) (err error) {
		if file, err = opener.OpenToAppend(name, true); err == nil {
			_, err = file.WriteString(journal.Header)
		}
		return err
	}); err != nil {
		r.Notice("no journal is kept of the sandbox's changes: %v", err)
	}
	return file
}

// Directories returns the grants that are not single files.
func (gs Grants) Directories() Grants {
	return slices.DeleteFunc(slices.Clone(gs), func(g Grant) bool { return !g.Info.IsDir() })
}

// Hold adds to the files that the guard holds: patterns, and paths on the host.
func (g *Guard) Hold(patterns []string) {
	for _, pattern := range patterns {
		if path.IsAbs(pattern) {
			g.Paths = append(g.Paths, g.namesInside(path.Clean(pattern))...)
		} else {
			g.Patterns = append(g.Patterns, pattern)
		}
	}
}

// PatternsIn returns patterns for a diff of the grant, in which a host path within the
// grant has become a pattern too.
func (g Grant) PatternsIn(patterns []string) []string {
	patterns = slices.Clone(patterns)
	for i, pattern := range patterns {
		if name, ok := strings.CutPrefix(path.Clean(pattern), g.RealPath+"/"); ok {
			patterns[i] = obeyed.Literal(name)
		}
	}
	return patterns
}

// IsReadable reports whether a sandbox with this spec, trees and hidden paths is shown a real path of the host's.
func IsReadable(sp *spec.Spec, trees []guardmsg.Tree, hidden []string, onHost string) bool {
	return showsItself(sp, onHost) && !withinAny(hidden, onHost) || slices.ContainsFunc(trees, func(t guardmsg.Tree) bool {
		return spec.Within(t.Source, onHost) && !withinAny(hidden, spec.Rebase(onHost, t.Source, t.Target))
	})
}

func withinAny(dirs []string, name string) bool {
	return slices.ContainsFunc(dirs, func(dir string) bool { return spec.Within(dir, name) })
}

// showsItself reports whether a host path is at that same path inside, unless a mount covers it.
func showsItself(sp *spec.Spec, onHost string) bool {
	isPrivate := withinAny([]string{"/tmp", "/var/tmp", "/run", "/dev", "/proc", "/sys"}, onHost)
	return sp.Image == nil && spec.InSystemDirs(onHost) || sp.FullFilesystem && !isPrivate
}

// hostPathOf returns the real path on the host of a path inside, or "" if it has none.
func (g *Guard) hostPathOf(inside string) string {
	var best spec.Grant
	for _, place := range g.request.Spec.Places() {
		if spec.Within(place.Target, inside) && len(place.Target) > len(best.Target) {
			best = place
		}
	}
	if slices.ContainsFunc(g.request.Spec.Volumes, func(v spec.VolumeMount) bool {
		return spec.Within(v.Target, inside) && len(v.Target) > len(best.Target)
	}) {
		return ""
	}
	for _, grant := range g.grants {
		if grant.Field == best.Field {
			return spec.Rebase(inside, grant.Target, grant.RealPath)
		}
	}
	if best.Target == "" && showsItself(g.request.Spec, inside) {
		return inside
	}
	return ""
}

// namesInside returns each path at which the sandbox sees a real path of the host's.
func (g *Guard) namesInside(onHost string) (names []string) {
	candidates := []string{onHost}
	for _, grant := range g.grants {
		if spec.Within(grant.RealPath, onHost) {
			candidates = append(candidates, spec.Rebase(onHost, grant.RealPath, grant.Target))
		}
	}
	for _, name := range candidates {
		inTmpfs := slices.ContainsFunc(g.request.Spec.Tmpfs, func(t spec.Tmpfs) bool { return spec.Within(t.Target, name) })
		if !inTmpfs && g.hostPathOf(name) == onHost && !slices.Contains(names, name) {
			names = append(names, name)
		}
	}
	return names
}

// hideWithBackups hides a path, and the copies that editors and people leave beside a file.
func (g *Guard) hideWithBackups(onHost string) {
	if !g.hide(onHost, false) {
		return
	}
	dir, name := path.Split(onHost)
	for _, backup := range []string{name + "~", name + ".bak", name + ".orig", name + ".save", "#" + name + "#", "." + strings.TrimPrefix(name, ".") + ".swp"} {
		g.hide(dir+backup, true)
	}
}

// hide hides a host path under every name that it has inside, and reports whether it is
// that of a regular file. With onlyFile, it leaves anything else alone.
func (g *Guard) hide(onHost string, onlyFile bool) bool {
	var stat unix.Statx_t
	// What the caller cannot open, the launch does not show either.
	err := g.request.Owner.WithOpener(nil, func(opener *caller.Opener) error {
		file, _, err := opener.Open(onHost)
		if err != nil {
			return err
		}
		defer file.Close()
		if resolved, err := caller.RealPath(file); err != nil || onlyFile && resolved != onHost {
			return errors.Join(err, unix.ELOOP)
		}
		return unix.Statx(int(file.Fd()), "", unix.AT_EMPTY_PATH, unix.STATX_BASIC_STATS|unix.STATX_BTIME, &stat)
	})
	isFile := stat.Mode&unix.S_IFMT == unix.S_IFREG
	if err != nil || onlyFile && !isFile {
		return false
	}
	if isFile {
		g.HiddenFiles = append(g.HiddenFiles, guardmsg.IDOf(&stat))
		g.Linked = g.Linked || stat.Nlink > 1
	}
	w := g.request.Spec.Workspace
	for _, name := range g.namesInside(onHost) {
		// The sandbox's own git directory stands in for the host's.
		isReplaced := w.Git != spec.GitShared && spec.Within(path.Join(w.Target, ".git"), name)
		if !isReplaced && !withinAny(g.Hidden, name) {
			g.Hidden = append(g.Hidden, name)
		}
	}
	return isFile
}
