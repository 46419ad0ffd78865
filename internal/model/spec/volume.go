package spec

import (
	"fmt"
	"path"
	"slices"
	"strings"

	"github.com/cordon/cordon/internal/model/errdefs"
)

// Bounds on a spec's volumes.
const (
	MaxVolumes     = 16
	MinVolumeBytes = 8 << 20
	MaxVolumeBytes = 1 << 40
)

// VolumeMount shows one of the caller's volumes inside the sandbox.
type VolumeMount struct {
	Name string `json:"Name"`
	// Target may be "~" or start with "~/", until ExpandHome.
	Target    string            `json:"Target"`
	ReadOnly  bool              `json:"ReadOnly"`
	SizeBytes uint64            `json:"SizeBytes"`
	Labels    map[string]string `json:"Labels"`
	// Nolock lets the sandbox write beside others that cannot see its locks.
	Nolock bool `json:"Nolock"`
}

// NolockField names VolumeMount.Nolock in advice.
const NolockField = "volumes.nolock"

// VolumeField returns the path, in a request, of the volume at an index of Spec.Volumes.
func VolumeField(index int) string { return fmt.Sprintf("spec.volumes[%d]", index) }

// CheckVolumeSize adds a problem if a volume cannot have that size.
func CheckVolumeSize(problems *errdefs.Problems, field string, size uint64) {
	if size < MinVolumeBytes || size > MaxVolumeBytes {
		problems.Addf(field, "%d bytes: give from 8MiB to 1TiB", size)
	}
}

func (s *Spec) normalizeVolumes(problems *errdefs.Problems, claim func(field string, target *string)) {
	if len(s.Volumes) > MaxVolumes || len(s.Volumes)+len(s.Mounts) > MaxMounts {
		problems.TooManyf("spec.volumes", "%d entries; at most %d, and %d together with the mounts", len(s.Volumes), MaxVolumes, MaxMounts)
		return
	}
	for i := range s.Volumes {
		v, field := &s.Volumes[i], VolumeField(i)
		CheckName(problems, field+".name", v.Name)
		CheckLabels(problems, field+".labels", v.Labels)
		if v.SizeBytes != 0 {
			CheckVolumeSize(problems, field+".size_bytes", v.SizeBytes)
		}
		if slices.ContainsFunc(s.Volumes[:i], func(other VolumeMount) bool { return other.Name == v.Name }) {
			problems.Addf(field+".name", "%.80q is mounted twice", v.Name)
		}
		// A volume may take the place of a private workspace.
		if s.Workspace.Source == "" && path.Clean(v.Target) == s.Workspace.Target && !slices.ContainsFunc(s.Volumes[:i], s.isAtWorkspace) {
			v.Target = s.Workspace.Target
		} else if !Within("~", v.Target) {
			claim(field, &v.Target)
		} else if v.Target = path.Clean(v.Target); !Within("~", v.Target) {
			problems.Addf(field+".target", "it leads out of the home directory")
		}
	}
}

func (s *Spec) isAtWorkspace(v VolumeMount) bool { return v.Target == s.Workspace.Target }

// DropsWorkspace reports whether the workspace's files end with the sandbox.
func (s *Spec) DropsWorkspace() bool {
	return s.Workspace.Source == "" && !slices.ContainsFunc(s.Volumes, s.isAtWorkspace)
}

// ExpandHome replaces the "~" in the volumes' targets with the variable HOME, or if the spec has
// none, with accountHome. It replaces the list, which copies of the spec may share.
func (s *Spec) ExpandHome(accountHome string) error {
	var problems errdefs.Problems
	home, isSet := s.Env["HOME"]
	if !isSet {
		home = accountHome
	}
	s.Volumes = slices.Clone(s.Volumes)
	for i, v := range s.Volumes {
		rest, inHome := strings.CutPrefix(v.Target, "~")
		if !inHome {
			continue
		}
		target, field := home+rest, VolumeField(i)+".target"
		cleanTarget(&problems, field, &target)
		if slices.ContainsFunc(s.mountTargets(), func(other *string) bool { return *other == target }) {
			problems.Addf(field, "%.200s is already the target of another mount", target)
		}
		s.Volumes[i].Target = target
	}
	return problems.Err()
}
