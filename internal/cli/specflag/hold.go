package specflag

import (
	"os"
	"path/filepath"

	cordonv1 "github.com/cordon/cordon/gen/cordon/v1"
	"github.com/cordon/cordon/internal/cli/userenv"
)

// holdSpecFile has writes to the spec file, and to each link on the way to it, held for
// review. Otherwise a workload could choose the policy of its next run.
func holdSpecFile(spec *cordonv1.Spec, file string) error {
	if info, err := os.Stat(file); err != nil || !info.Mode().IsRegular() {
		return nil //nolint:nilerr // There is no spec file, or it was a pipe.
	}
	cwd, err := os.Getwd()
	if err == nil {
		cwd, err = filepath.EvalSymlinks(cwd)
	}
	if err != nil {
		return err
	}
	target, links := userenv.FollowLinks(cwd, file)
	spec.Hold = append(spec.Hold, target)
	for _, link := range links {
		// Hold one path through the link, and not the whole directory that it leads to.
		if info, err := os.Stat(link); err == nil && info.IsDir() {
			link = filepath.Join(link, filepath.Base(target))
		}
		spec.Hold = append(spec.Hold, link)
	}
	return nil
}
