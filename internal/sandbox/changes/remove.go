package changes

import (
	"context"
	"errors"
	"fmt"
	"io/fs"
	"os"

	"golang.org/x/sys/unix"

	"github.com/cordon/cordon/internal/model/account"
	"github.com/cordon/cordon/internal/model/changesmsg"
	"github.com/cordon/cordon/internal/process/ipc"
	"github.com/cordon/cordon/internal/process/reexec"
	"github.com/cordon/cordon/internal/seccomp"
)

// RemoveTree deletes path, if it exists. A workload may have written anything in it,
// but must do so no more. A helper does the walking, in the cgroup that place provides.
func RemoveTree(ctx context.Context, path string, place reexec.Placer) error {
	if err := os.Remove(path); err == nil || errors.Is(err, fs.ErrNotExist) {
		return nil
	}
	top, err := os.OpenFile(path, unix.O_PATH|unix.O_NOFOLLOW|unix.O_DIRECTORY, 0)
	if err != nil {
		return err
	}
	defer top.Close()
	if err := empty(ctx, top, place); err != nil {
		return fmt.Errorf("%s: %w", path, err)
	}
	return os.Remove(path)
}

// empty has a helper delete all that is in top, and gives it the directories that it claims.
func empty(ctx context.Context, top *os.File, place reexec.Placer) error {
	filter, err := seccomp.Remover()
	if err := errors.Join(err, handOver(top, ".")); err != nil {
		return err
	}
	var files ipc.Files
	req := changesmsg.RemoveRequest{User: account.User{UID: account.WorkloadID, GID: account.WorkloadID}, Filter: filter, Top: files.Add(top)}
	helper := reexec.Helper{Role: changesmsg.RemoverRole, Place: place, Options: reexec.Options{
		Env: []string{"GOMAXPROCS=1"}, Cloneflags: unix.CLONE_NEWPID, Limits: ipc.Limits{Bytes: changesmsg.MaxReplyBytes},
	}}
	return reexec.Call(ctx, helper, req, files, func(r *changesmsg.RemoveReply, send reexec.Send) (bool, error) {
		switch {
		case r.Error != "":
			return true, fmt.Errorf("%.1000q", r.Error)
		case len(r.Claim) == 0:
			return true, nil
		}
		for _, path := range r.Claim {
			if err := handOver(top, string(path)); err != nil {
				return true, err
			}
		}
		return false, send(struct{}{})
	})
}

// handOver makes the helper the owner of a directory beneath top. The kernel
// refuses a path that leads anywhere else.
func handOver(top *os.File, path string) error {
	fd, err := unix.Openat2(int(top.Fd()), path, &unix.OpenHow{
		Flags: unix.O_DIRECTORY | unix.O_CLOEXEC, Resolve: unix.RESOLVE_BENEATH | unix.RESOLVE_NO_SYMLINKS | unix.RESOLVE_NO_XDEV,
	})
	if err == nil {
		err = errors.Join(unix.Fchmod(fd, 0o700), unix.Fchown(fd, account.WorkloadID, account.WorkloadID), unix.Close(fd))
	}
	if err != nil {
		return fmt.Errorf("take over %.200q: %w", path, err)
	}
	return nil
}
