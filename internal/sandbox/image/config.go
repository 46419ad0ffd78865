package image

import (
	"cmp"
	"slices"
	"strings"

	"github.com/cordon/cordon/internal/model/spec"
)

// Environment returns the variables that the image gives to a sandbox's commands.
func (i *Image) Environment(sp *spec.Spec) map[string]string {
	env := map[string]string{}
	for _, entry := range i.Config.Env {
		// These two describe the image's own user, which commands do not run as.
		if name, value, _ := strings.Cut(entry, "="); name != "HOME" && name != "USER" {
			env[name] = value
		}
	}
	if slices.ContainsFunc(sp.Mounts, func(m spec.Mount) bool { return m.Target == spec.ProfileBinDir }) {
		env["PATH"] = cmp.Or(env["PATH"], spec.DefaultPath) + ":" + spec.ProfileBinDir
	}
	return env
}

// WorkingDir returns where a sandbox's commands start, or "" if that is its workspace.
func (i *Image) WorkingDir(sp *spec.Spec) string {
	// Builders write "/" for an image that has no working directory.
	if i.Config.WorkingDir == "/" || sp.UsesWorkspace() {
		return ""
	}
	return i.Config.WorkingDir
}

// NoticeFor says what the image lacks, for a sandbox that has several users or only one.
func (i *Image) NoticeFor(hasUsers bool) string {
	if !hasUsers || i.HasOwners() {
		return i.Notice
	}
	return strings.TrimPrefix(i.Notice+"; the image was stored without its owners and setuid bits, by an earlier release or on a filesystem that cannot be id-mapped", "; ")
}
