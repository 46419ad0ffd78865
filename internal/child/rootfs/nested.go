package rootfs

import (
	"errors"
	"io/fs"
	"os"

	"golang.org/x/sys/unix"

	"github.com/cordon/cordon/internal/model/rootplan"
)

// uncoveredDir has the mounts of mountUncovered. Only root can enter it.
const uncoveredDir = rootplan.RunDir + "/uncovered"

const tunDevice = "/dev/net/tun"

// mountTun gives a nested sandbox the device with which a container gets a network of its own. It
// works only in a network namespace that the workload has made.
func mountTun(plan rootplan.Plan) error {
	if _, err := os.Stat(tunDevice); !plan.Nested || errors.Is(err, fs.ErrNotExist) {
		return nil
	}
	if err := errors.Join(os.Mkdir(stage+"/dev/net", 0o755), unix.Mknod(stage+tunDevice, unix.S_IFREG, 0)); err != nil {
		return err
	}
	return unix.Mount(tunDevice, stage+tunDevice, "", unix.MS_BIND, "")
}

// mountUncovered lets a nested sandbox mount /proc for a pid namespace of its own, and one whose
// commands are root mount /sys for a container. The kernel allows each only if the mount namespace
// has that filesystem already, whole and with nothing mounted on it.
func mountUncovered(plan rootplan.Plan) error {
	mount := func(fsType string, flags uintptr) error {
		dir := uncoveredDir + "/" + fsType
		if err := os.MkdirAll(dir, 0o700); err != nil {
			return err
		}
		return unix.Mount(fsType, dir, fsType, flags|unix.MS_NOSUID|unix.MS_NODEV|unix.MS_NOEXEC, "")
	}
	switch {
	case !plan.Nested:
		return nil
	case plan.Image != nil && plan.Image.Root:
		return errors.Join(mount("proc", 0), mount("sysfs", unix.MS_RDONLY))
	}
	return mount("proc", 0)
}
