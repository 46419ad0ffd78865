package cow

import (
	"context"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"os"

	"golang.org/x/sys/unix"

	"github.com/cordon/cordon/internal/process/harden"
	"github.com/cordon/cordon/internal/process/ipc"
	"github.com/cordon/cordon/internal/process/reexec"
)

// batch is how many names the helper holds of one directory.
const batch = 1024

// Remover says how to run the helper that deletes a tree.
type Remover struct {
	// UID is an unprivileged id, and Filter the helper's seccomp program.
	UID    int
	Filter []byte
	// Place, unless nil, makes the helper's cgroups, as in reexec.Options.
	Place func() (dir *os.File, tasks []*os.File, remove func(), err error) `json:"-"`
}

// removalReply is any message from that helper. One without Claim is its last.
type removalReply struct {
	// Claim has the paths of directories that the helper needs to own. It has no
	// capabilities, and a layer has copies of other users' directories.
	Claim [][]byte `json:",omitempty"`
	Error string   `json:",omitempty"`
}

// RemoveTree deletes path, if it exists. A workload may have written anything in it,
// but must do so no more. A helper does the walking.
func RemoveTree(ctx context.Context, path string, by Remover) error {
	if err := os.Remove(path); err == nil || errors.Is(err, fs.ErrNotExist) {
		return nil
	}
	top, err := os.OpenFile(path, unix.O_PATH|unix.O_NOFOLLOW|unix.O_DIRECTORY, 0)
	if err != nil {
		return err
	}
	defer top.Close()
	opts := reexec.Options{Env: []string{"GOMAXPROCS=1"}, Cloneflags: unix.CLONE_NEWPID, Limits: ipc.Limits{Bytes: maxReply}}
	if by.Place != nil {
		var remove func()
		if opts.CgroupDir, opts.CgroupTasks, remove, err = by.Place(); err != nil {
			return err
		}
		defer remove()
	}
	if err := by.run(ctx, top, opts); err != nil {
		return fmt.Errorf("%s: %w", path, err)
	}
	return os.Remove(path)
}

// run has a helper empty top, and serves its claims.
func (by Remover) run(ctx context.Context, top *os.File, opts reexec.Options) error {
	if err := by.handOver(top, "."); err != nil {
		return err
	}
	helper, err := reexec.Start(removerRole, opts)
	if err != nil {
		return err
	}
	defer helper.Stop() //nolint:errcheck // Its answer is all that matters.
	defer context.AfterFunc(ctx, helper.Kill)()
	for err = helper.Conn.Send(by, top); err == nil; err = helper.Conn.Send(struct{}{}) {
		var r removalReply
		switch _, err := helper.Conn.Recv(&r); {
		case err != nil:
			return fmt.Errorf("%s: %w", removerRole, err)
		case r.Error != "":
			return fmt.Errorf("%.1000q", r.Error)
		case len(r.Claim) == 0:
			return nil
		}
		for _, path := range r.Claim {
			if err := by.handOver(top, string(path)); err != nil {
				return err
			}
		}
	}
	return err
}

// handOver gives the helper a directory beneath top. Whatever the path, the
// kernel lets it lead to nothing else.
func (by Remover) handOver(top *os.File, path string) error {
	fd, err := unix.Openat2(int(top.Fd()), path, &unix.OpenHow{
		Flags: unix.O_DIRECTORY | unix.O_CLOEXEC, Resolve: unix.RESOLVE_BENEATH | unix.RESOLVE_NO_SYMLINKS | unix.RESOLVE_NO_XDEV,
	})
	if err == nil {
		err = errors.Join(unix.Fchmod(fd, 0o700), unix.Fchown(fd, by.UID, by.UID), unix.Close(fd))
	}
	if err != nil {
		return fmt.Errorf("take over %.200q: %w", path, err)
	}
	return nil
}

func serveRemoval(supervisor *ipc.Conn) error {
	var by Remover
	files, err := supervisor.Recv(&by)
	if err != nil {
		return err
	}
	if len(files) != 1 {
		return fmt.Errorf("%d descriptors came with the request", len(files))
	}
	root := func() error { return harden.Chroot(files[0]) }
	if err := harden.Confine(harden.Confinement{User: harden.Identity{UID: by.UID, GID: by.UID}, Root: root, Filter: by.Filter}); err != nil {
		return err
	}
	var last removalReply
	if err := (removal{supervisor}).emptyRoot(); err != nil {
		last.Error = err.Error()
	}
	return supervisor.Send(last)
}

// removal is the helper's side. It ends at its next claim if the supervisor has gone.
type removal struct{ supervisor *ipc.Conn }

// emptyRoot moves each directory to the top instead of descending into it, so
// that no depth can use up its descriptors or its stack.
func (r removal) emptyRoot() error {
	for {
		found, err := r.sweep(".", func(path string) error {
			if _, err := r.sweep(path, hoist); err != nil {
				return err
			}
			return unix.Rmdir(path)
		})
		if err != nil || !found {
			return err
		}
	}
}

// sweep goes through a directory once. It deletes the files, and claims each
// directory and passes it to fn. It reads a part at a time, since the workload
// chooses how many there are.
func (r removal) sweep(path string, fn func(path string) error) (found bool, err error) {
	dir, err := os.OpenFile(path, unix.O_NOFOLLOW|unix.O_DIRECTORY, 0)
	if err != nil {
		return false, err
	}
	defer dir.Close()
	for ; ; found = true {
		names, err := dir.Readdirnames(batch)
		if errors.Is(err, io.EOF) {
			return found, nil
		} else if err != nil {
			return found, err
		}
		var inner [][]byte
		for _, name := range names {
			if err := unix.Unlinkat(int(dir.Fd()), name, 0); errors.Is(err, unix.EISDIR) {
				inner = append(inner, []byte(path+"/"+name))
			} else if err != nil {
				return found, err
			}
		}
		err = r.claim(inner)
		for i := 0; i < len(inner) && err == nil; i++ {
			err = fn(string(inner[i]))
		}
		if err != nil {
			return found, err
		}
	}
}

func (r removal) claim(paths [][]byte) error {
	if len(paths) == 0 {
		return nil
	}
	err := r.supervisor.Send(removalReply{Claim: paths})
	if err == nil {
		_, err = r.supervisor.Recv(&struct{}{})
	}
	return err
}

// hoist removes a directory if it is empty, and otherwise moves it to the top.
func hoist(path string) error {
	if unix.Rmdir(path) == nil {
		return nil
	}
	var stat unix.Stat_t
	if err := unix.Lstat(path, &stat); err != nil {
		return err
	}
	return unix.Rename(path, fmt.Sprint("/", stat.Dev, "-", stat.Ino))
}
