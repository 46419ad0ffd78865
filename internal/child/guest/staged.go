package guest

import (
	"errors"
	"fmt"
	"os"
	"path"

	"golang.org/x/sys/unix"

	"github.com/cordon/cordon/internal/model/rootplan"
)

// showStaged shows each of a plan's Staged directories read-only at its target, and closes its
// writable path to the workload. It returns those paths.
func showStaged(plan *rootplan.Plan) (dirs []string, _ error) {
	for n, m := range plan.Mounts {
		if m.Kind != rootplan.Staged {
			continue
		}
		dir := rootplan.StagingPath(n)
		err := errors.Join(os.Chmod(path.Dir(dir), 0o700), unix.Mount(dir, m.Target, "", unix.MS_BIND, ""))
		if err == nil {
			err = unix.Mount("", m.Target, "", unix.MS_BIND|unix.MS_REMOUNT|unix.MS_RDONLY|unix.MS_NOSUID, "")
		}
		if err != nil {
			return nil, fmt.Errorf("show %s: %w", m.Target, err)
		}
		dirs = append(dirs, dir)
	}
	return dirs, nil
}

// openStaged opens the directories of showStaged for a file helper. The caller closes them.
func (g *guest) openStaged() (fds []uintptr) {
	for _, dir := range g.staged {
		// If this fails, the helper finds the directory read-only.
		if fd, err := unix.Open(dir, unix.O_PATH|unix.O_DIRECTORY|unix.O_NOFOLLOW|unix.O_CLOEXEC, 0); err == nil {
			fds = append(fds, uintptr(fd))
		}
	}
	return fds
}
