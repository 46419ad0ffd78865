package rootfs

import (
	"errors"
	"fmt"
	"os"
	"path"

	"golang.org/x/sys/unix"
)

// MaxFiles returns how many files a private tmpfs of a size may hold. An empty file
// takes up to 1.5 KiB of memory and none of the size. At this ratio, a sandbox with
// both limits reached has a tenth of its memory left, which rm needs to list them.
func MaxFiles(bytes uint64) uint64 {
	const skeleton = 256
	return skeleton + bytes/(8<<10)
}

func tmpfsOptions(bytes uint64) string {
	return fmt.Sprintf("size=%d,nr_inodes=%d", bytes, MaxFiles(bytes))
}

// Tmpfs returns the size of each private tmpfs, by a path inside that neither the
// workload nor the host can redirect.
func (p Plan) Tmpfs() map[string]uint64 {
	sizes := map[string]uint64{"/": p.PrivateBytes}
	if p.Image != nil {
		sizes = map[string]uint64{upperHandle: p.PrivateBytes}
	}
	for i, m := range p.Mounts {
		if m.Kind == Tmpfs {
			sizes[tmpfsHandle(i)] = m.Size
		}
	}
	return sizes
}

// upperHandle is a mount of the tmpfs beneath an image's overlay.
const upperHandle = RunDir + "/tmpfs/upper"

// tmpfsHandle is a second mount of the Tmpfs at an index of Plan.Mounts.
func tmpfsHandle(index int) string { return fmt.Sprintf("%s/tmpfs/%d", RunDir, index) }

// mountHandle mounts source at handle, in a directory that is closed to all but root.
func mountHandle(dir int, source, handle string) error {
	if err := errors.Join(os.MkdirAll(path.Dir(handle), 0o700), os.Mkdir(handle, 0o700)); err != nil {
		return err
	}
	tree, err := cloneTree(dir, source, restrictions(false))
	if err != nil {
		return err
	}
	defer tree.Close()
	return os.NewSyscallError("move_mount", unix.MoveMount(int(tree.Fd()), "", unix.AT_FDCWD, handle, unix.MOVE_MOUNT_F_EMPTY_PATH))
}

func newTmpfs(size uint64, owner Account) (*os.File, error) {
	config, err := unix.Fsopen("tmpfs", unix.FSOPEN_CLOEXEC)
	if err != nil {
		return nil, os.NewSyscallError("fsopen", err)
	}
	defer unix.Close(config)
	options := map[string]any{"source": "cordon", "mode": "755", "size": size, "nr_inodes": MaxFiles(size), "uid": owner.UID, "gid": owner.Groups[0].GID}
	for key, value := range options {
		if err := unix.FsconfigSetString(config, key, fmt.Sprint(value)); err != nil {
			return nil, fmt.Errorf("set the %s of a tmpfs: %w", key, err)
		}
	}
	if err := unix.FsconfigCreate(config); err != nil {
		return nil, os.NewSyscallError("fsconfig", err)
	}
	fd, err := unix.Fsmount(config, unix.FSMOUNT_CLOEXEC, int(restrictions(true)))
	if err != nil {
		return nil, os.NewSyscallError("fsmount", err)
	}
	return os.NewFile(uintptr(fd), "tmpfs"), nil
}
