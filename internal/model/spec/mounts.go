package spec

import (
	"cmp"
	"fmt"
	"path"
	"slices"
	"strings"

	"github.com/cordon/cordon/internal/model/errdefs"
	"github.com/cordon/cordon/internal/model/obeyed"
)

const (
	// MaxMounts keeps a launch's descriptors within one message to init.
	MaxMounts      = 128
	maxTargetDepth = 32
	maxPathBytes   = 4095
	maxBytes       = 1 << 62
)

// Mount shows a host path inside the sandbox.
type Mount struct {
	Source   string `json:"Source"`
	Target   string `json:"Target"`
	Writable bool   `json:"Writable"`
}

// Tmpfs is a private directory with a size of its own.
type Tmpfs struct {
	Target    string `json:"Target"`
	SizeBytes uint64 `json:"SizeBytes"`
}

// Grant is a directory or file that the spec puts in the sandbox: the workspace, a mount
// or a directory of the Layout.
// Its Source is empty if it is private to the sandbox.
type Grant struct {
	Mount
	// Field is such as "spec.workspace" or "spec.mounts[0]".
	Field string
	// Directory says that Source must be a directory.
	Directory bool
}

// WorkspaceField is the Field of the workspace's Grant.
const WorkspaceField = "spec.workspace"

// Places returns the workspace, the mounts and the Layout's directories, in that order.
func (s *Spec) Places() []Grant {
	w := s.Workspace
	places := []Grant{{Mount{w.Source, w.Target, !w.ReadOnly}, WorkspaceField, true}}
	for i, m := range s.Mounts {
		places = append(places, Grant{m, fmt.Sprintf("spec.mounts[%d]", i), false})
	}
	for _, r := range s.Layout.roles() {
		places = append(places, Grant{Mount{r.Source, r.Target, r.writable}, r.field, true})
	}
	return places
}

// Grants returns those of Places that are host paths.
func (s *Spec) Grants() []Grant {
	return slices.DeleteFunc(s.Places(), func(g Grant) bool { return g.Source == "" })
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
	if s.Unguarded {
		waivers = append(waivers, Waiver{"unguarded", "files that the host obeys, such as hooks and agents' settings, can be written with no review"})
	}
	if s.Nested && s.Isolation != GVisor {
		waivers = append(waivers, Waiver{"nested", "commands can make namespaces and mounts, which exposes more of the kernel"})
	}
	if s.FullFilesystem {
		waivers = append(waivers, Waiver{"filesystem", "all of the host's files that the user may read are readable, home directories and credentials included"})
	}
	for _, g := range s.Grants() {
		if g.Field == WorkspaceField {
			continue
		}
		access := "readable"
		if g.Writable {
			access = "writable"
		}
		waivers = append(waivers, Waiver{strings.TrimPrefix(g.Field, "spec."), fmt.Sprintf("the host's %s is %s at %s", g.Source, access, g.Target)})
	}
	return waivers
}

// Inside turns a path from a request into one inside the sandbox. A relative
// path starts at the workspace, and one within a place's target is inside already.
// Failing that, one within a grant's source is translated. Any other is left as
// it is, for the kernel to find or refuse.
func (s *Spec) Inside(p string) string {
	if !path.IsAbs(p) {
		return path.Join(s.Workspace.Target, p)
	}
	if p = path.Clean(p); s.Workspace.IsMoved() {
		p = Rebase(p, DefaultWorkspace, s.Workspace.Target)
	}
	if slices.ContainsFunc(s.Volumes, func(v VolumeMount) bool { return Within(v.Target, p) && !Within(v.Target, s.Workspace.Source) }) {
		return p
	}
	var best Mount
	for _, g := range s.Places() {
		if Within(g.Target, p) {
			return p
		}
		// Every path lies within "/", so that source says nothing about this one.
		if len(g.Source) > max(len(best.Source), len("/")) && Within(g.Source, p) {
			best = g.Mount
		}
	}
	return path.Join(best.Target, strings.TrimPrefix(p, best.Source))
}

// Within reports whether the clean, absolute path p is dir or lies beneath it.
func Within(dir, p string) bool {
	return p == dir || strings.HasPrefix(p, strings.TrimSuffix(dir, "/")+"/")
}

func (s *Spec) normalizeMounts(problems *errdefs.Problems) {
	for field, count := range map[string]int{"mounts": len(s.Mounts), "tmpfs": len(s.Tmpfs), "hide": len(s.Hide), "protect": len(s.Protect)} {
		if count > MaxMounts {
			problems.TooManyf("spec."+field, "%d entries; at most %d", count, MaxMounts)
			return
		}
	}
	taken := map[string]string{}
	claim := func(field string, target *string) {
		cleanTarget(problems, field+".target", target)
		if other, ok := taken[*target]; ok {
			problems.Addf(field+".target", "%.200s is already the target of %s", *target, other)
		}
		taken[*target] = field
	}
	s.Workspace.normalize(problems)
	s.Workspace.normalizeGuarded(problems, s.Unguarded)
	claim(WorkspaceField, &s.Workspace.Target)
	for i := range s.Mounts {
		m, field := &s.Mounts[i], fmt.Sprintf("spec.mounts[%d]", i)
		if cleanPath(problems, field+".source", &m.Source) {
			m.Target = cmp.Or(m.Target, m.Source)
			claim(field, &m.Target)
		}
	}
	for i := range s.Tmpfs {
		t, field := &s.Tmpfs[i], fmt.Sprintf("spec.tmpfs[%d]", i)
		if t.SizeBytes == 0 || t.SizeBytes > maxBytes {
			problems.Addf(field+".size_bytes", "give a size, of at most 4EiB")
		}
		claim(field, &t.Target)
	}
	s.Layout.normalize(problems, claim)
	s.normalizeVolumes(problems, claim)
	s.normalizeInsidePaths(problems, "spec.hide", s.Hide)
	s.normalizeInsidePaths(problems, "spec.protect", s.Protect)
	CheckHold(problems, "spec.hold", s.Hold)
}

// CheckHold reports the invalid ones among patterns that name further files for the guard to hold.
func CheckHold(problems *errdefs.Problems, field string, patterns []string) {
	if len(patterns) > obeyed.MaxPatterns {
		problems.Addf(field, "%d patterns; at most %d", len(patterns), obeyed.MaxPatterns)
		return
	}
	for i, pattern := range patterns {
		if err := obeyed.Check(pattern); err != nil {
			problems.Addf(fmt.Sprintf("%s[%d]", field, i), "%.200q: %v", pattern, err)
		}
	}
}

// IsGuarded reports whether the guard may hold some of the sandbox's writes.
func (s *Spec) IsGuarded() bool {
	return !s.Unguarded && slices.ContainsFunc(s.Grants(), func(g Grant) bool { return g.Writable })
}

func (s *Spec) normalizeInsidePaths(problems *errdefs.Problems, field string, paths []string) {
	for i, p := range paths {
		if p != "" {
			paths[i] = s.Inside(p)
		}
		cleanTarget(problems, fmt.Sprintf("%s[%d]", field, i), &paths[i])
	}
}

// cleanPath cleans the absolute path at p. If it is not one, it adds a problem and returns false.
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

// cleanTarget is cleanPath for a mount point, which must not cover the sandbox's own directories.
func cleanTarget(problems *errdefs.Problems, field string, target *string) {
	if !cleanPath(problems, field, target) || Within("/dev/shm", *target) {
		return
	}
	if strings.Count(*target, "/") > maxTargetDepth {
		problems.Addf(field, "%.200s is more than %d directories deep", *target, maxTargetDepth)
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

// systemDirs are the host's directories that a sandbox without an image sees by default.
func systemDirs() []string {
	return []string{"/usr", "/bin", "/sbin", "/lib", "/lib32", "/lib64", "/libx32", "/opt", "/etc", "/nix/store", "/gnu/store"}
}

// InSystemDirs reports whether a sandbox without an image sees the host's path by default.
func InSystemDirs(path string) bool {
	return slices.ContainsFunc(systemDirs(), func(dir string) bool { return Within(dir, path) })
}
