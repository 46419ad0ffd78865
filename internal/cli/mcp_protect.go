//go:build !slim

package cli

import (
	"cmp"
	"os"
	"path/filepath"

	cordonv1 "github.com/cordon/cordon/gen/cordon/v1"
	"github.com/cordon/cordon/internal/userenv"
)

// protectSpecFile keeps the model from changing the policy of its next session,
// where that lies in a grant that it can write to.
func protectSpecFile(spec *cordonv1.Spec, file string) error {
	if file == "" {
		return nil
	}
	cwd, err := os.Getwd()
	if err == nil {
		cwd, err = filepath.EvalSymlinks(cwd)
	}
	if err != nil {
		return err
	}
	target, links := userenv.FollowLinks(cwd, file)

	// Paths inside by host path. Relative ones start at the workspace.
	grants := map[string]string{}
	for _, mount := range spec.GetMounts() {
		if mount.GetWritable() {
			grants[mount.GetSource()] = cmp.Or(mount.GetTarget(), mount.GetSource())
		}
	}
	if workspace := spec.GetWorkspace(); workspace.GetSource() != "" && !workspace.GetReadOnly() {
		grants[workspace.GetSource()] = ""
	}
	for source, inside := range grants {
		source, _ = userenv.FollowLinks(cwd, source)
		for _, link := range links {
			if _, ok := beneath(source, link); ok {
				return usagef("-f %s: the model could replace the link %s, and so choose its next policy; use -f %s",
					shellQuote(file), shellQuote(link), shellQuote(target))
			}
		}
		if name, ok := beneath(source, target); ok {
			spec.Protect = appendNew(spec.Protect, filepath.Join(inside, name))
		}
	}
	return nil
}

func beneath(dir, path string) (name string, ok bool) {
	name, err := filepath.Rel(dir, path)
	return name, err == nil && filepath.IsLocal(name)
}
