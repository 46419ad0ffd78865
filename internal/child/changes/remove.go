package changes

import (
	"errors"
	"fmt"
	"io"
	"os"

	"golang.org/x/sys/unix"

	"github.com/cordon/cordon/internal/model/changesmsg"
	"github.com/cordon/cordon/internal/process/harden"
	"github.com/cordon/cordon/internal/process/ipc"
)

// batch is how many names the helper reads from a directory at a time.
const batch = 1024

func serveRemoval(supervisor *ipc.Conn) error {
	var req changesmsg.RemoveRequest
	files, err := supervisor.Recv(&req)
	if err != nil {
		return err
	}
	root := func() error { return harden.Chroot(files.Get(req.Top)) }
	if err := harden.Confine(harden.Confinement{User: req.User, Root: root, Filter: req.Filter}); err != nil {
		return err
	}
	var last changesmsg.RemoveReply
	if err := (removal{supervisor}).emptyRoot(); err != nil {
		last.Error = err.Error()
	}
	return supervisor.Send(last)
}

// removal deletes a tree. If the supervisor has gone, it fails at its next claim.
type removal struct{ supervisor *ipc.Conn }

// emptyRoot deletes all that is in the root. It moves each directory to the top instead
// of descending into it, so that no depth can use up its descriptors or stack.
func (r removal) emptyRoot() error {
	for {
		found, err := r.sweep(".", func(path string) error {
			if _, err := r.sweep(path, moveToTop); err != nil {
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
// subdirectory and passes it to fn. It reads in batches, since the workload controls
// the number of entries. found reports whether there were any.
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

// claim asks the supervisor to make the helper the owner of some directories.
func (r removal) claim(paths [][]byte) error {
	if len(paths) == 0 {
		return nil
	}
	err := r.supervisor.Send(changesmsg.RemoveReply{Claim: paths})
	if err == nil {
		_, err = r.supervisor.Recv(&struct{}{})
	}
	return err
}

// moveToTop removes a directory if it is empty, and otherwise moves it to the top.
func moveToTop(path string) error {
	if unix.Rmdir(path) == nil {
		return nil
	}
	var stat unix.Stat_t
	if err := unix.Lstat(path, &stat); err != nil {
		return err
	}
	return unix.Rename(path, fmt.Sprint("/", stat.Dev, "-", stat.Ino))
}
