package agent

import (
	"cmp"
	"context"
	"errors"
	"io/fs"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"syscall"

	cordonv1 "github.com/cordon/cordon/gen/cordon/v1"
	"github.com/cordon/cordon/internal/cli/undo"
	"github.com/cordon/cordon/internal/cli/userenv"
	"github.com/cordon/cordon/internal/model/spec"
)

// coveredPaths fits the paths to hide and protect to the workspace, since a launch fails on one that is absent.
func coveredPaths() extension {
	return extension{prepare: func(_ context.Context, j *job) error {
		s := j.plan.Spec
		var unprotected, absent []string
		s.Protect, unprotected = j.fitToWorkspace(s.Protect)
		s.Hide, absent = j.fitToWorkspace(s.Hide)
		if w := s.Workspace; !w.GetCopyOnWrite() && (!s.GetUnguarded() || w.GetReadOnly()) {
			absent = slices.DeleteFunc(absent, func(name string) bool {
				canWait := filepath.IsLocal(name) && !spec.Within(".git", name)
				if canWait {
					w.HideOptional = append(w.HideOptional, name)
				}
				return canWait
			})
		}
		for _, name := range slices.Concat(unprotected, absent) {
			if filepath.IsLocal(name) {
				s.Hold = append(s.Hold, filepath.Join(j.workspace, name))
			}
		}
		if len(absent) > 0 {
			j.sess.Sayf("the project's settings hide what is absent: %s; if you put it there during this run, the agent may read it", undo.List(absent))
		}
		return nil
	}}
}

// fitToWorkspace turns paths in the project into those in the workspace, which may be a worktree. It leaves out the files
// that only the project has, and returns apart the absent ones that the project's settings name.
func (j *job) fitToWorkspace(names []string) (fitted, absent []string) {
	s := j.plan.Spec
	for _, name := range names {
		relative, target := name, s.GetWorkspace().GetTarget()
		for _, top := range []string{j.project.Root, cmp.Or(target, "/workspace")} {
			if rest, ok := strings.CutPrefix(name, top+"/"); ok && filepath.IsAbs(relative) {
				relative = rest
			}
		}
		if isMountedOver(s, name) || !filepath.IsAbs(relative) && isMountedOver(s, filepath.Join(cmp.Or(target, j.workspace), relative)) {
			fitted = append(fitted, name)
			continue
		}
		if !filepath.IsLocal(relative) {
			// The sandbox's own /run and an image have files that the host lacks.
			if !filepath.IsAbs(name) || !isAbsent(name) || !slices.Contains(j.savedCovers, name) || spec.Within("/run", name) || s.GetImage() != nil {
				fitted = append(fitted, name)
			} else {
				absent = append(absent, name)
			}
			continue
		}
		own, original := filepath.Join(j.workspace, relative), filepath.Join(j.project.Root, relative)
		if own != original && !isAbsent(original) && shows(s, original) {
			fitted = append(fitted, original)
		}
		switch {
		case isAbsent(own) && slices.Contains(j.savedCovers, name):
			absent = append(absent, filepath.Clean(relative))
		case !isAbsent(own) || isAbsent(original):
			fitted = append(fitted, relative)
		}
	}
	return fitted, absent
}

// isMountedOver reports whether a path inside has other content than the host's at that path.
func isMountedOver(s *cordonv1.Spec, name string) bool {
	return slices.ContainsFunc(s.GetMounts(), func(m *cordonv1.Mount) bool {
		return m.GetTarget() != "" && m.GetTarget() != m.GetSource() && spec.Within(m.GetTarget(), name)
	}) || slices.ContainsFunc(s.GetVolumes(), func(v *cordonv1.VolumeMount) bool { return spec.Within(v.GetTarget(), name) })
}

func isAbsent(name string) bool {
	_, err := os.Lstat(name)
	return errors.Is(err, fs.ErrNotExist) || errors.Is(err, syscall.ENOTDIR)
}

// shows reports whether a spec's mounts or its view of the host show a real path.
func shows(s *cordonv1.Spec, name string) bool {
	return s.GetFilesystem() == cordonv1.FilesystemMode_FILESYSTEM_MODE_FULL &&
		!slices.ContainsFunc([]string{"/tmp", "/var/tmp", "/run", "/dev"}, func(unshown string) bool { return spec.Within(unshown, name) }) ||
		slices.ContainsFunc(s.GetMounts(), func(mount *cordonv1.Mount) bool {
			source, _ := userenv.FollowLinks("/", mount.GetSource())
			return spec.Within(source, name)
		})
}
