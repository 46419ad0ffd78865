package rootfs

import (
	"errors"
	"fmt"
	"io"
	"os"
	"strings"

	"golang.org/x/sys/unix"

	"github.com/cordon/cordon/internal/model/rootplan"
	"github.com/cordon/cordon/internal/process/mounts"
)

// The parts of an image's overlay. They lie in a tmpfs that the overlay then covers.
const (
	lowerDir = stage + "/lower"
	upperDir = stage + "/upper"
	workDir  = stage + "/work"
	shmDir   = stage + "/shm"
)

// maxAccountFile bounds the size of an image's /etc/passwd and /etc/group.
const maxAccountFile = 4 << 20

// mountImage covers the stage with an overlay. Whatever init will use by path is made
// in the upper layer first, where it hides anything but a directory that the
// image has by that name. So no link of the image's is followed before the pivot.
func mountImage(plan rootplan.Plan, image *os.File) error {
	if err := errors.Join(os.Mkdir(lowerDir, 0o700), os.Mkdir(upperDir, 0o755), os.Mkdir(workDir, 0o700), os.Mkdir(shmDir, sharedMode)); err != nil {
		return err
	}
	if err := unix.MoveMount(int(image.Fd()), "", unix.AT_FDCWD, lowerDir, unix.MOVE_MOUNT_F_EMPTY_PATH); err != nil {
		return os.NewSyscallError("move_mount", err)
	}
	if err := fillUpper(plan, image); err != nil {
		return err
	}
	// C libraries insist that /dev/shm be a tmpfs.
	shm, err := mounts.Clone(unix.AT_FDCWD, shmDir, mounts.Restrictions(true))
	if err != nil {
		return err
	}
	defer shm.Close()
	// Package managers rename directories, which takes redirect_dir. With xino
	// every file is on one device, as attacher expects of the private ones.
	const options = "lowerdir=" + lowerDir + ",upperdir=" + upperDir + ",workdir=" + workDir + ",redirect_dir=on,index=off,xino=on"
	if err := unix.Mount("cordon", stage, "overlay", unix.MS_NOSUID|unix.MS_NODEV, options); err != nil {
		return fmt.Errorf("overlayfs: %w", err)
	}
	// Make these directories mount points, or the workload, which owns the root, could rename
	// them. The supervisor and its helpers open paths in them, and a sandbox whose mounts
	// have moved runs no more commands.
	for _, dir := range []string{"/dev", "/run", rootplan.RunDir, "/sys"} {
		if err := bind(stage+dir, stage+dir, 0); err != nil {
			return fmt.Errorf("%s: %w", dir, err)
		}
	}
	if err := unix.MoveMount(int(shm.Fd()), "", unix.AT_FDCWD, stage+"/dev/shm", unix.MOVE_MOUNT_F_EMPTY_PATH); err != nil {
		return os.NewSyscallError("move_mount", err)
	}
	return mountHandle(int(shm.Fd()), "", stage+rootplan.UpperHandle)
}

func fillUpper(plan rootplan.Plan, image *os.File) error {
	if err := errors.Join(makeSkeleton(upperDir, plan.Account), os.Mkdir(upperDir+"/sys", 0o755)); err != nil {
		return err
	}
	for _, dir := range []string{"/dev", "/proc", "/sys", rootplan.RunDir} {
		if err := unix.Setxattr(upperDir+dir, "trusted.overlay.opaque", []byte("y"), 0); err != nil {
			return fmt.Errorf("make %s opaque: %w", dir, err)
		}
	}
	// Make top-level links to the workspace in the upper layer, where they hide any directory
	// that the image has by the same name.
	for _, m := range plan.Mounts {
		if m.Kind == rootplan.Link && strings.Count(m.Target, "/") == 1 {
			_ = os.Symlink(plan.Workspace, upperDir+m.Target) // It fails only for a name that the skeleton has.
		}
	}
	owned := []string{"", "/etc", "/home", "/run", "/tmp", "/var", "/var/tmp"}
	if err := os.MkdirAll(upperDir+"/home", 0o755); err != nil {
		return err
	}
	// The image's own /var/run is kept if it leads to a directory, which in a few images has content.
	if own, err := openInImage(image, "var/run", unix.O_PATH|unix.O_DIRECTORY); err == nil {
		if err := errors.Join(own.Close(), os.Remove(upperDir+"/var/run")); err != nil {
			return err
		}
	}
	files, err := imageEtcFiles(plan, image)
	if err != nil {
		return err
	}
	for name, text := range files {
		owned = append(owned, "/etc/"+name)
		if err := os.WriteFile(upperDir+"/etc/"+name, []byte(text), 0o644); err != nil {
			return err
		}
	}
	for _, name := range owned {
		if err := os.Chown(upperDir+name, plan.Account.UID, plan.Account.Groups[0].GID); err != nil {
			return err
		}
	}
	return nil
}

// imageEtcFiles returns the generated files for an image's /etc. In passwd and group it puts
// the workload's entries before the image's, which it does not parse.
func imageEtcFiles(plan rootplan.Plan, image *os.File) (map[string]string, error) {
	own := accountFiles(plan.Account)
	if plan.Image.Root {
		own = map[string]string{"passwd": "", "group": ""}
	}
	files := networkFiles(plan)
	for name, fallback := range map[string]string{"passwd": rootPasswd, "group": "root:x:0:\n"} {
		text, err := readInImage(image, "etc/"+name)
		if err != nil {
			return nil, &rootplan.TargetError{Field: "spec.image", Problem: fmt.Sprintf("its /etc/%s: %v", name, err)}
		}
		if text == "" {
			text = fallback
		}
		files[name] = own[name] + text
	}
	return files, nil
}

// openInImage resolves links as if the image were the root.
func openInImage(image *os.File, name string, flags uint64) (*os.File, error) {
	how := unix.OpenHow{Flags: flags | unix.O_CLOEXEC, Resolve: unix.RESOLVE_IN_ROOT | unix.RESOLVE_NO_XDEV}
	fd, err := unix.Openat2(int(image.Fd()), name, &how)
	// Retry: a rename anywhere on the machine can make the lookup of ".." fail with EAGAIN.
	for tries := 0; errors.Is(err, unix.EAGAIN) && tries < 64; tries++ {
		fd, err = unix.Openat2(int(image.Fd()), name, &how)
	}
	if err != nil {
		return nil, err
	}
	return os.NewFile(uintptr(fd), name), nil
}

// readInImage returns the text of a file in the image, or "" if name does not lead to a regular file.
func readInImage(image *os.File, name string) (string, error) {
	file, err := openInImage(image, name, unix.O_RDONLY|unix.O_NONBLOCK)
	if errors.Is(err, unix.ENOENT) || errors.Is(err, unix.ENOTDIR) || errors.Is(err, unix.ELOOP) {
		return "", nil
	}
	if err != nil {
		return "", err
	}
	defer file.Close()
	if info, err := file.Stat(); err != nil || !info.Mode().IsRegular() {
		return "", err
	}
	text, err := io.ReadAll(io.LimitReader(file, maxAccountFile+1))
	if len(text) > maxAccountFile {
		return "", fmt.Errorf("it has more than %d bytes", maxAccountFile)
	}
	return string(text), err
}
