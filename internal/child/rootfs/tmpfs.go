package rootfs

import (
	"errors"
	"fmt"
	"os"
	"path"

	"golang.org/x/sys/unix"

	"github.com/cordon/cordon/internal/model/rootplan"
	"github.com/cordon/cordon/internal/process/mounts"
)

func tmpfsOptions(bytes uint64) string {
	return fmt.Sprintf("size=%d,nr_inodes=%d", bytes, rootplan.MaxFiles(bytes))
}

// mountHandle bind-mounts source read-only at the path handle, in a directory that only root can enter.
func mountHandle(dir int, source, handle string) error {
	if err := errors.Join(os.MkdirAll(path.Dir(handle), 0o700), os.Mkdir(handle, 0o700)); err != nil {
		return err
	}
	tree, err := mounts.Clone(dir, source, mounts.Restrictions(false))
	if err != nil {
		return err
	}
	defer tree.Close()
	return os.NewSyscallError("move_mount", unix.MoveMount(int(tree.Fd()), "", unix.AT_FDCWD, handle, unix.MOVE_MOUNT_F_EMPTY_PATH))
}
