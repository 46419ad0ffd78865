package rootfs

import (
	"errors"
	"fmt"
	"io"
	"os"
	"strings"

	"golang.org/x/sys/unix"

	"github.com/cordon/cordon/internal/model/rootplan"
	"github.com/cordon/cordon/internal/process/ipc"
)

// maxAccountFile bounds the size of an image's /etc/passwd and /etc/group.
const maxAccountFile = 4 << 20

// mountImage covers the stage with an overlay. Whatever init will use by path is in the
// skeleton, so no link of the image's is followed before the pivot.
func mountImage(plan rootplan.Plan, files ipc.Files) error {
	layers, err := newStack(stage, plan, files)
	if err == nil {
		err = fillSkeleton(plan, layers)
	}
	if err != nil {
		return err
	}
	// These stay in memory, whatever takes the other changes. C libraries insist that /dev/shm be a tmpfs.
	const fresh = "fresh"
	if err := errors.Join(os.Mkdir(fresh, 0o755), makeSkeleton(fresh, rootplan.Account{}), os.Mkdir(fresh+"/sys", 0o755)); err != nil {
		return err
	}
	flags := uintptr(unix.MS_NODEV)
	// The kernel honours a setuid bit only in this mount namespace, and only for an owner that the user namespace maps.
	if !plan.Image.Root {
		flags |= unix.MS_NOSUID
	}
	if err := layers.mount(stage, flags); err != nil {
		return err
	}
	for _, dir := range []string{"/dev", "/proc", "/run", rootplan.RunDir, "/sys"} {
		if err := ensureDir(stage + dir); err != nil {
			return err
		}
	}
	if err := bindStaged(stage+rootplan.RunDir, fresh, plan); err != nil {
		return err
	}
	// As mount points, these cannot be renamed by the workload, which owns the root. The supervisor
	// and its helpers open paths in them, and a sandbox whose mounts have moved runs no more commands.
	if err := bind(stage+"/run", stage+"/run", 0); err != nil {
		return fmt.Errorf("/run: %w", err)
	}
	// The current directory is still the tmpfs that the overlay covers.
	for _, dir := range []string{"/dev", rootplan.RunDir, "/sys"} {
		if err := bind(fresh+dir, stage+dir, 0); err != nil {
			return fmt.Errorf("%s: %w", dir, err)
		}
	}
	return mountHandle(unix.AT_FDCWD, fresh+"/dev/shm", stage+rootplan.UpperHandle)
}

// fillSkeleton makes the layer that lies on the image.
func fillSkeleton(plan rootplan.Plan, layers stack) error {
	var files map[string]string
	var hasVarRun bool
	err := layers.inspectImage(func(image *os.File) (err error) {
		// The image's own /var/run is kept if it leads to a directory, which in a few images has content.
		if own, err := openInImage(image, "var/run", unix.O_PATH|unix.O_DIRECTORY); err == nil {
			hasVarRun = own.Close() == nil
		}
		files, err = imageEtcFiles(plan, image)
		return err
	})
	if err != nil {
		return err
	}
	if err := errors.Join(makeSkeleton(skeletonDir, plan.Account), os.Mkdir(skeletonDir+"/sys", 0o755), os.MkdirAll(skeletonDir+"/home", 0o755)); err != nil {
		return err
	}
	if err := makePrivateDirs(skeletonDir+rootplan.RunDir, plan, rootplan.Staged); err != nil {
		return err
	}
	if hasVarRun {
		if err := os.Remove(skeletonDir + "/var/run"); err != nil {
			return err
		}
	}
	// Top-level links to the workspace hide any directory that the image has by the same name.
	for _, m := range plan.Mounts {
		if m.Kind == rootplan.Link && strings.Count(m.Target, "/") == 1 {
			_ = os.Symlink(plan.Workspace, skeletonDir+m.Target) // It fails only for a name that the skeleton has.
		}
	}
	owned := []string{"", "/etc", "/home", "/run", "/tmp", "/var", "/var/tmp"}
	for name, text := range files {
		owned = append(owned, "/etc/"+name)
		if err := os.WriteFile(skeletonDir+"/etc/"+name, []byte(text), 0o644); err != nil {
			return err
		}
	}
	for _, name := range owned {
		if err := os.Chown(skeletonDir+name, plan.Account.UID, plan.Account.Groups[0].GID); err != nil {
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
		own = map[string]string{"passwd": "", "group": hostGroups(plan.Account)}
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
