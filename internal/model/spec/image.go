package spec

import (
	"slices"

	"github.com/cordon/cordon/internal/model/errdefs"
)

// ImageField is the path of the image in a request, for errors.
const ImageField = "spec.image"

// ProfileBinDir is where a profile mounts its programs. In an image, such a mount is put last on the image's PATH.
const ProfileBinDir = "/run/profile/bin"

const maxReference = 1024

// Image is a root filesystem: a host path or a registry reference.
type Image struct {
	Source    string `json:"Source"`
	Reference string `json:"Reference"`
	// Root makes commands uid 0 of a user namespace.
	Root bool `json:"Root"`
}

func (s *Spec) normalizeImage(problems *errdefs.Problems) {
	if s.Image == nil {
		return
	}
	s.Image.Normalize(problems, ImageField)
	if s.FullFilesystem {
		problems.Addf("spec.filesystem", "full shows the host's root, which an image replaces; use mounts")
	}
}

// Normalize makes the image canonical. field is its place in the request.
func (i *Image) Normalize(problems *errdefs.Problems, field string) {
	switch {
	case i.Root && i.Source == "" && i.Reference == "":
		problems.Addf(field+".root", "needs an image: give a source or a reference")
	case (i.Source == "") == (i.Reference == ""):
		problems.Addf(field, "give either a source or a reference")
	case i.Source != "":
		cleanPath(problems, field+".source", &i.Source)
	case len(i.Reference) > maxReference:
		problems.Addf(field+".reference", "%d bytes; at most %d", len(i.Reference), maxReference)
	}
}

// UsesWorkspace reports whether the spec names a workspace, or puts anything in its place.
func (s *Spec) UsesWorkspace() bool {
	w := s.Workspace
	return w.Source != "" || w.Target != DefaultWorkspace ||
		slices.ContainsFunc(s.mountTargets()[1:], func(target *string) bool { return Within(w.Target, *target) })
}
