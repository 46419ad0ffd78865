package rootfs

import (
	"errors"
	"fmt"
	"os"
	"slices"
	"strings"

	"golang.org/x/sys/unix"

	"github.com/cordon/cordon/internal/model/descriptor"
	"github.com/cordon/cordon/internal/model/rootplan"
	"github.com/cordon/cordon/internal/process/ipc"
)

// skeletonDir is the layer that init makes.
const skeletonDir = "skeleton"

// A stack is the layers of an overlay. From the top they are: the sandbox's own changes, on its
// disk or in memory; its snapshots; the skeleton; and its image.
//
// The skeleton hides anything but a directory that the image has at a path which init uses.
//
// The layers are named relative to the current directory, an empty one in a tmpfs. That keeps
// the mount's options within their limit of a page.
type stack struct {
	snapshots, image []string
	// top holds rootplan.UpperDir and rootplan.WorkDir.
	top string
}

// newStack attaches a plan's layers in dir, and makes it the current directory.
func newStack(dir string, plan rootplan.Plan, files ipc.Files) (s stack, err error) {
	if err := errors.Join(os.Chdir(dir), os.Mkdir(skeletonDir, 0o755)); err != nil {
		return s, err
	}
	attach := func(tree descriptor.FD) string {
		name := fmt.Sprint(tree)
		if file := files.Get(tree); file == nil {
			err = errNoTree
		} else if err == nil {
			err = errors.Join(os.Mkdir(name, 0o700), os.NewSyscallError("move_mount", unix.MoveMount(int(file.Fd()), "", unix.AT_FDCWD, name, unix.MOVE_MOUNT_F_EMPTY_PATH)))
		}
		return name
	}
	for _, tree := range plan.Layers {
		s.image = append(s.image, attach(tree))
	}
	for _, tree := range plan.Snapshots {
		s.snapshots = append(s.snapshots, attach(tree)+"/"+rootplan.UpperDir)
	}
	if plan.HasDisk() {
		s.top = attach(plan.Disk) + "/"
		return s, err
	}
	return s, errors.Join(err, os.Mkdir(rootplan.UpperDir, 0o755), os.Mkdir(rootplan.WorkDir, 0o700),
		os.Chown(rootplan.UpperDir, plan.Account.UID, plan.Account.Groups[0].GID))
}

// mount mounts the overlay on target.
func (s stack) mount(target string, flags uintptr) error {
	lower := strings.Join(slices.Concat(s.snapshots, []string{skeletonDir}, s.image), ":")
	if err := unix.Mount("cordon", target, "overlay", flags, "lowerdir="+lower+","+rootplan.OverlayOptions(s.top)); err != nil {
		return fmt.Errorf("overlayfs: %w", err)
	}
	return nil
}

// inspectImage calls look with the top directory of the image's layers together. Call it while the skeleton is empty.
func (s stack) inspectImage(look func(root *os.File) error) error {
	const dir = "image"
	if err := os.Mkdir(dir, 0o700); err != nil {
		return err
	}
	// An overlay without an upper layer needs two lower ones.
	if err := unix.Mount("cordon", dir, "overlay", unix.MS_RDONLY|unix.MS_NOSUID|unix.MS_NODEV, "lowerdir="+skeletonDir+":"+strings.Join(s.image, ":")); err != nil {
		return fmt.Errorf("overlayfs: %w", err)
	}
	root, err := os.Open(dir)
	if err != nil {
		return err
	}
	return errors.Join(look(root), root.Close(), unix.Unmount(dir, unix.MNT_DETACH))
}

// ensureDir puts an empty directory in place of anything else that an earlier workload has left
// at name. Call it for the directories above name first.
func ensureDir(name string) error {
	if info, err := os.Lstat(name); err == nil && info.IsDir() {
		return nil
	} else if err == nil {
		_ = os.Remove(name) // If this fails, so does the next call.
	}
	return os.Mkdir(name, 0o755)
}
