package spec

import (
	"cmp"
	"fmt"
	"path"
	"strings"

	"github.com/cordon/cordon/internal/errdefs"
)

const (
	// DefaultWorkspace is where the workspace appears unless the spec says otherwise.
	DefaultWorkspace = "/workspace"
	// MaxMounts keeps a launch's descriptors within one message to init.
	MaxMounts    = 128
	maxPathBytes = 4095
)

// GitMode says what the workload sees of the workspace's .git.
type GitMode int

// The modes, numbered as in the API.
const (
	GitReadOnly GitMode = iota + 1
	GitHidden
	GitShared
)

// Workspace is the directory that commands work in.
type Workspace struct {
	// Source is empty for a private workspace.
	Source   string
	Target   string
	ReadOnly bool
	Git      GitMode
}

// Mount grants a host path.
type Mount struct {
	Source   string
	Target   string
	Writable bool
}

// Grant is the workspace or a mount, with its place in the request.
type Grant struct {
	Mount
	// Field is "spec.workspace" or "spec.mounts[i]".
	Field string
}

// WorkspaceField is the Field of the workspace's Grant.
const WorkspaceField = "spec.workspace"

// Grants returns the host paths that the sandbox is given, the workspace first.
func (s *Spec) Grants() []Grant {
	var grants []Grant
	if w := s.Workspace; w.Source != "" {
		grants = append(grants, Grant{Mount{w.Source, w.Target, !w.ReadOnly}, WorkspaceField})
	}
	for i, m := range s.Mounts {
		grants = append(grants, Grant{m, fmt.Sprintf("spec.mounts[%d]", i)})
	}
	return grants
}

// Waiver is a part of the host that a spec exposes on purpose.
type Waiver struct {
	Field       string
	Description string
}

// Waivers lists what s exposes beyond its workspace.
func (s *Spec) Waivers() []Waiver {
	var waivers []Waiver
	if s.Workspace.Source != "" && s.Workspace.Git == GitShared {
		waivers = append(waivers, Waiver{"workspace.git", "the host's .git is shared, with its credentials, config and hooks"})
	}
	for i, m := range s.Mounts {
		access := "readable"
		if m.Writable {
			access = "writable"
		}
		waivers = append(waivers, Waiver{fmt.Sprintf("mounts[%d]", i), fmt.Sprintf("the host's %s is %s at %s", m.Source, access, m.Target)})
	}
	return waivers
}

// WorkingDirectory turns a command's cwd into a path inside the sandbox. A path
// within a grant's target is one already. Failing that, one within a grant's
// source is translated. Any other is left for chdir to accept or refuse.
func (s *Spec) WorkingDirectory(cwd string) string {
	if !path.IsAbs(cwd) {
		return path.Join(s.Workspace.Target, cwd)
	}
	cwd = path.Clean(cwd)
	if Within(s.Workspace.Target, cwd) {
		return cwd
	}
	var best Mount
	for _, g := range s.Grants() {
		if Within(g.Target, cwd) {
			return cwd
		}
		// Every path lies within "/", so that source says nothing about this one.
		if g.Source != "/" && Within(g.Source, cwd) && len(g.Source) > len(best.Source) {
			best = g.Mount
		}
	}
	return path.Join(best.Target, strings.TrimPrefix(cwd, best.Source))
}

// Within reports whether the clean, absolute path p is dir or lies beneath it.
func Within(dir, p string) bool {
	return p == dir || strings.HasPrefix(p, strings.TrimSuffix(dir, "/")+"/")
}

func (s *Spec) normalizeMounts(problems *errdefs.Problems) {
	w := &s.Workspace
	if w.Source != "" {
		cleanPath(problems, WorkspaceField+".source", &w.Source)
	}
	w.Target, w.Git = cmp.Or(w.Target, DefaultWorkspace), cmp.Or(w.Git, GitReadOnly)
	cleanTarget(problems, WorkspaceField+".target", &w.Target)

	if len(s.Mounts) > MaxMounts {
		problems.Addf("spec.mounts", "%d mounts; at most %d", len(s.Mounts), MaxMounts)
		return
	}
	taken := map[string]string{w.Target: WorkspaceField}
	for i := range s.Mounts {
		m, field := &s.Mounts[i], fmt.Sprintf("spec.mounts[%d]", i)
		if !cleanPath(problems, field+".source", &m.Source) {
			continue
		}
		m.Target = cmp.Or(m.Target, m.Source)
		cleanTarget(problems, field+".target", &m.Target)
		if other, ok := taken[m.Target]; ok {
			problems.Addf(field+".target", "%s is already the target of %s", m.Target, other)
		}
		taken[m.Target] = field
	}
}

func cleanPath(problems *errdefs.Problems, field string, p *string) bool {
	switch {
	case *p == "":
		problems.Addf(field, "a path is required")
	case len(*p) > maxPathBytes || strings.ContainsRune(*p, 0):
		problems.Addf(field, "%.80q is too long or has a NUL byte", *p)
	case !path.IsAbs(*p):
		problems.Addf(field, "%.200q is not an absolute path", *p)
	default:
		*p = path.Clean(*p)
		return true
	}
	return false
}

func cleanTarget(problems *errdefs.Problems, field string, target *string) {
	if !cleanPath(problems, field, target) || Within("/dev/shm", *target) {
		return
	}
	// Inside, as on most hosts, /var/run is a link to /run.
	if Within("/var/run", *target) {
		*target = strings.TrimPrefix(*target, "/var")
	}
	for _, reserved := range []string{"/proc", "/dev", "/run/cordon"} {
		if Within(reserved, *target) || Within(*target, reserved) {
			problems.Addf(field, "%.200s would cover the sandbox's own %s; choose another target", *target, reserved)
			return
		}
	}
}
