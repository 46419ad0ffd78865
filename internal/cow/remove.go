package cow

import (
	"context"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"os"
	"syscall"

	"golang.org/x/sys/unix"

	"github.com/cordon/cordon/internal/harden"
	"github.com/cordon/cordon/internal/ipc"
	"github.com/cordon/cordon/internal/reexec"
)

// batch is how many names the helper holds of one directory.
const batch = 1024

// Remover says how to run the helper that deletes a tree.
type Remover struct {
	// UID is an unprivileged id.
	UID int
	// Place, unless nil, makes the helper's cgroups, as in reexec.Options.
	Place func() (dir *os.File, tasks []*os.File, remove func(), err error)
}

// RemoveTree deletes dir, if it exists. A workload may have written anything in it,
// but must do so no more. A helper does the walking.
func RemoveTree(ctx context.Context, dir string, by Remover) error {
	if err := os.Remove(dir); err == nil || errors.Is(err, fs.ErrNotExist) {
		return nil
	}
	top, err := os.OpenFile(dir, unix.O_PATH|unix.O_NOFOLLOW|unix.O_DIRECTORY, 0)
	if err != nil {
		return err
	}
	defer top.Close()
	opts := reexec.Options{Env: []string{"GOMAXPROCS=1"}}
	if by.Place != nil {
		var remove func()
		if opts.CgroupDir, opts.CgroupTasks, remove, err = by.Place(); err != nil {
			return err
		}
		defer remove()
	}
	if _, err := converse(ctx, removerRole, opts, by.UID, []*os.File{top}, nil); err != nil {
		return fmt.Errorf("%s: %w", dir, err)
	}
	return os.Remove(dir)
}

func serveRemoval(supervisor *ipc.Conn) error {
	var uid int
	files, err := supervisor.Recv(&uid)
	if err != nil {
		return err
	}
	if len(files) != 1 {
		return fmt.Errorf("%d descriptors came with the request", len(files))
	}
	if err := harden.AllowOOMKill(); err != nil {
		return err
	}
	if err := jail(files[0], uid); err != nil {
		return err
	}
	go exitWith(supervisor)
	return answer(supervisor, Summary{}, emptyRoot())
}

// jail makes dir the root, and keeps of root's rights only those to delete. The
// owner's would not do: a layer has copies of other users' directories.
func jail(dir *os.File, uid int) error {
	if err := errors.Join(dir.Chdir(), dir.Close()); err != nil {
		return err
	}
	if err := unix.Chroot("."); err != nil {
		return os.NewSyscallError("chroot", err)
	}
	const keep = 1<<unix.CAP_DAC_OVERRIDE | 1<<unix.CAP_FOWNER
	kept := [2]unix.CapUserData{{Permitted: keep, Effective: keep}}
	return errors.Join(
		unix.Prctl(unix.PR_SET_KEEPCAPS, 1, 0, 0, 0),
		syscall.Setgroups(nil), syscall.Setresgid(uid, uid, uid), syscall.Setresuid(uid, uid, uid),
		unix.Capset(&unix.CapUserHeader{Version: unix.LINUX_CAPABILITY_VERSION_3}, &kept[0]),
		unix.Prctl(unix.PR_SET_DUMPABLE, 0, 0, 0, 0), unix.Prctl(unix.PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0),
	)
}

// emptyRoot moves each directory to the top instead of descending into it, so
// that no depth can use up its descriptors or its stack.
func emptyRoot() error {
	for {
		if found, err := sweepRoot(); err != nil || !found {
			return err
		}
	}
}

// sweepRoot goes through the top once. It reads a part at a time, since the
// workload chooses how many directories come to be there.
func sweepRoot() (found bool, err error) {
	top, err := os.Open("/")
	if err != nil {
		return false, err
	}
	defer top.Close()
	for ; ; found = true {
		entries, err := top.ReadDir(batch)
		if errors.Is(err, io.EOF) {
			return found, nil
		} else if err != nil {
			return found, err
		}
		for _, entry := range entries {
			if entry.IsDir() {
				err = hoist("/" + entry.Name())
			}
			if err := errors.Join(err, os.Remove("/"+entry.Name())); err != nil {
				return found, err
			}
		}
	}
}

// hoist deletes the files in a directory, and moves its directories to the top.
func hoist(path string) error {
	dir, err := os.OpenFile(path, unix.O_NOFOLLOW|unix.O_DIRECTORY, 0)
	if err != nil {
		return err
	}
	defer dir.Close()
	for {
		names, err := dir.Readdirnames(batch)
		if errors.Is(err, io.EOF) {
			return nil
		}
		for _, name := range names {
			if err = unix.Unlinkat(int(dir.Fd()), name, 0); errors.Is(err, unix.EISDIR) {
				var stat unix.Stat_t
				if err = unix.Lstat(path+"/"+name, &stat); err == nil {
					err = unix.Rename(path+"/"+name, fmt.Sprint("/", stat.Dev, "-", stat.Ino))
				}
			}
			if err != nil {
				break
			}
		}
		if err != nil {
			return err
		}
	}
}
