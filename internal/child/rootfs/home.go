package rootfs

import (
	"errors"
	"os"
	"path"

	"golang.org/x/sys/unix"

	"github.com/cordon/cordon/internal/model/rootplan"
	"github.com/cordon/cordon/internal/process/mounts"
)

// fillHome writes an account's files into its new, empty home.
func fillHome(home string, account rootplan.Account) error {
	for name, text := range account.HomeFiles {
		err := errors.Join(os.MkdirAll(path.Join(home, path.Dir(name)), 0o755), os.WriteFile(path.Join(home, name), []byte(text), 0o644))
		for ; err == nil && name != "."; name = path.Dir(name) {
			err = os.Chown(path.Join(home, name), account.UID, account.Groups[0].GID)
		}
		if err != nil {
			return err
		}
	}
	return nil
}

// cloneHomeFiles returns a detached mount for each HomeFile of a plan, at its index in Plan.Mounts.
// It must be called before a volume covers the home.
func cloneHomeFiles(plan rootplan.Plan) (trees []*os.File, err error) {
	trees = make([]*os.File, len(plan.Mounts))
	for i, m := range plan.Mounts {
		if m.Kind == rootplan.HomeFile && err == nil {
			trees[i], err = mounts.Clone(unix.AT_FDCWD, m.Target, mounts.Restrictions(true))
		}
	}
	return trees, err
}
