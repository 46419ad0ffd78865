package spec

import (
	"cmp"
	"errors"
	"fmt"
	"maps"
	"path"
	"slices"
	"strings"
	"unicode/utf8"

	"github.com/cordon/cordon/internal/model/errdefs"
)

// DefaultWorkspace is where a workspace appears if the spec gives no target. A workspace
// from the host is mounted at its host path, and DefaultWorkspace is then a link to it.
const DefaultWorkspace = "/workspace"

// GitMode says what the workload sees of the workspace's .git.
type GitMode int

// The modes, numbered as in the API.
const (
	GitReadOnly GitMode = iota + 1
	GitHidden
	GitShared
	GitPrivate
	GitSync
)

// Commits reports whether the workload commits to a git directory of its own, from which the host gets its work.
func (m GitMode) Commits() bool { return m == GitPrivate || m == GitSync }

// Workspace is the directory that commands work in.
type Workspace struct {
	// Source is empty for a private workspace.
	Source      string  `json:"Source"`
	Target      string  `json:"Target"`
	ReadOnly    bool    `json:"ReadOnly"`
	Git         GitMode `json:"Git"`
	CopyOnWrite bool    `json:"CopyOnWrite"`
	// HideOptional has paths relative to the workspace.
	HideOptional []string `json:"HideOptional,omitempty"`
	Journal      string   `json:"Journal,omitempty"`
	// AtHostPath says that the spec gave no target. Target is DefaultWorkspace until Source has
	// been opened, and then MoveWorkspace changes it to Source's real path.
	AtHostPath bool `json:"AtHostPath"`
}

func (w *Workspace) normalize(problems *errdefs.Problems) {
	if w.Source != "" && cleanPath(problems, WorkspaceField+".source", &w.Source) && w.Target == "" {
		// A source beneath /workspace leaves no room for the link, so it keeps its own path.
		if Within(DefaultWorkspace, w.Source) {
			w.Target = w.Source
		} else {
			w.AtHostPath = true
		}
	}
	w.Target, w.Git = cmp.Or(w.Target, DefaultWorkspace), cmp.Or(w.Git, GitReadOnly)
	switch {
	case w.CopyOnWrite && (w.Source == "" || w.ReadOnly):
		problems.Addf(WorkspaceField+".copy_on_write", "needs a writable workspace from the host")
	case w.CopyOnWrite && w.Git == GitShared:
		problems.Addf(WorkspaceField+".git", "shared contradicts copy_on_write, under which nothing reaches the host unreviewed; use sync or private")
	case w.Git == GitPrivate && w.Source == "":
		problems.Addf(WorkspaceField+".git", "private needs a workspace from the host, to hand commits back to")
	case w.Git == GitSync && w.Source == "":
		problems.Addf(WorkspaceField+".git", "sync needs a workspace from the host, to keep in step with")
	}
}

// normalizeGuarded checks the fields that the guard serves.
func (w *Workspace) normalizeGuarded(problems *errdefs.Problems, unguarded bool) {
	if w.Journal != "" {
		cleanPath(problems, WorkspaceField+".journal", &w.Journal)
	}
	const field = WorkspaceField + ".hide_optional"
	switch {
	case len(w.HideOptional) > MaxMounts:
		problems.TooManyf(field, "%d entries; at most %d", len(w.HideOptional), MaxMounts)
		return
	case len(w.HideOptional) > 0 && (w.Source == "" || w.CopyOnWrite || unguarded && !w.ReadOnly):
		problems.Addf(field, "needs a workspace from the host that is guarded or read-only, and not copy_on_write")
	}
	for i, name := range w.HideOptional {
		clean := path.Clean(name)
		if first, _, _ := strings.Cut(clean, "/"); slices.Contains([]string{"", ".", "..", ".git"}, first) || len(name) > maxPathBytes || strings.ContainsRune(name, 0) {
			problems.Addf(fmt.Sprintf("%s[%d]", field, i), "%.200q is not a relative path in the workspace, outside its .git", name)
		}
		w.HideOptional[i] = clean
	}
}

// IsMoved reports whether the workspace is at its host path, behind the link DefaultWorkspace.
func (w Workspace) IsMoved() bool { return w.AtHostPath && w.Target != DefaultWorkspace }

// MoveWorkspace moves the workspace from DefaultWorkspace to hostPath, with every
// target that lies in it. If that path is needed for something else, it says for
// what and changes nothing. It replaces the spec's lists, which copies may share.
func (s *Spec) MoveWorkspace(hostPath string) error {
	if err := s.checkWorkspacePath(hostPath); err != nil {
		return err
	}
	moved := *s
	moved.Mounts, moved.Tmpfs, moved.Layout = slices.Clone(s.Mounts), slices.Clone(s.Tmpfs), s.Layout.clone()
	moved.Hide, moved.Protect, moved.Volumes = slices.Clone(s.Hide), slices.Clone(s.Protect), slices.Clone(s.Volumes)
	move := func(p string) string {
		return Rebase(Rebase(p, DefaultWorkspace, hostPath), s.Workspace.Source, hostPath)
	}
	taken := map[string]bool{}
	for _, target := range moved.mountTargets() {
		if *target = move(*target); taken[*target] {
			return fmt.Errorf("%s is the target of a mount", *target)
		}
		taken[*target] = true
	}
	for _, covers := range [][]string{moved.Hide, moved.Protect} {
		for i, cover := range covers {
			if Within(cover, hostPath) && !Within(DefaultWorkspace, cover) {
				return fmt.Errorf("%s is hidden or protected", cover)
			}
			covers[i] = move(cover)
		}
	}
	s.Workspace.Target, s.Mounts, s.Tmpfs, s.Layout = moved.Workspace.Target, moved.Mounts, moved.Tmpfs, moved.Layout
	s.Hide, s.Protect, s.Volumes = moved.Hide, moved.Protect, moved.Volumes
	return nil
}

func (s *Spec) checkWorkspacePath(hostPath string) error {
	if !CanHoldWorkspace(hostPath) {
		return errors.New("the sandbox needs that path for itself")
	}
	if s.Workspace.ReadOnly && slices.Contains([]string{"/tmp", "/var/tmp", "/dev/shm"}, hostPath) {
		return errors.New("programs need to write there")
	}
	for _, g := range s.Grants()[1:] {
		if Within(g.Target, hostPath) && g.Source != g.Target {
			return fmt.Errorf("%s is the target of a mount", g.Target)
		}
	}
	return nil
}

// CanHoldWorkspace reports whether a workspace, or a link to it, can be at a
// host path without taking the place of a part that every sandbox has.
func CanHoldWorkspace(hostPath string) bool {
	var problems errdefs.Problems
	target := hostPath
	cleanTarget(&problems, "", &target)
	return problems.Err() == nil && target == hostPath && utf8.ValidString(hostPath) &&
		!Within(DefaultWorkspace, hostPath) && !Within("/sys", hostPath) &&
		!slices.ContainsFunc(append(systemDirs(), "/var/run"), func(dir string) bool { return Within(hostPath, dir) })
}

// InnermostTarget returns the target of the mount that a path inside lies in, or "" if that is the root.
func (s *Spec) InnermostTarget(inside string) (innermost string) {
	for _, target := range s.mountTargets() {
		if Within(*target, inside) && len(*target) > len(innermost) {
			innermost = *target
		}
	}
	return innermost
}

// mountTargets returns every mount's target, the workspace's first. Hide and Protect are not included.
func (s *Spec) mountTargets() []*string {
	targets := []*string{&s.Workspace.Target}
	for i := range s.Mounts {
		targets = append(targets, &s.Mounts[i].Target)
	}
	for i := range s.Tmpfs {
		targets = append(targets, &s.Tmpfs[i].Target)
	}
	for i := range s.Volumes {
		targets = append(targets, &s.Volumes[i].Target)
	}
	for _, r := range s.Layout.roles() {
		targets = append(targets, &r.Target)
	}
	return targets
}

func (l Layout) clone() Layout {
	for _, place := range []**Place{&l.Outputs, &l.Uploads, &l.ToolResults, &l.Transcripts, &l.Scratch} {
		if *place != nil {
			*place = new(**place)
		}
	}
	l.Skills = maps.Clone(l.Skills)
	for id, place := range l.Skills {
		if place != nil {
			l.Skills[id] = new(*place)
		}
	}
	return l
}

// Rebase returns the path that p has once the directory from has become to.
func Rebase(p, from, to string) string {
	if !Within(from, p) {
		return p
	}
	return path.Join(to, strings.TrimPrefix(p, from))
}
