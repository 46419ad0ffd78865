// Package layer is the helper that turns a layer's tar stream into a directory that overlayfs can stack.
//
// It runs in a user namespace that maps only the stored ids, which no account has. There it may give
// files any owner and mode. It has no network, an empty root and a seccomp filter, and the only
// directory that it can write is a detached mount, which has no parent to climb to. Where the store
// cannot be id-mapped it runs as the caller instead, with no capability, and writes plain entries.
package layer

import (
	"bufio"
	"io"
	"os"

	"golang.org/x/sys/unix"

	"github.com/cordon/cordon/internal/child/imagefs"
	"github.com/cordon/cordon/internal/model/descriptor"
	"github.com/cordon/cordon/internal/model/unpackmsg"
	"github.com/cordon/cordon/internal/process/ipc"
	"github.com/cordon/cordon/internal/process/reexec"
)

func init() { reexec.Main(unpackmsg.WriterRole, run) }

func run(conn *ipc.Conn) error {
	var job unpackmsg.WriterJob
	files, err := conn.Recv(&job)
	if err != nil {
		return err
	}
	if err := imagefs.Confine(job.Confinement, nil); err != nil {
		return err
	}
	var layers []*os.Root
	for _, fd := range append([]descriptor.FD{job.Dir}, job.Lower...) {
		root, err := imagefs.RootAt(files.Get(fd))
		if err != nil {
			return err
		}
		layers = append(layers, root)
	}
	summary, err := write(job, bufio.NewReaderSize(files.Get(job.Stream), 64<<10), layers)
	if err != nil {
		return conn.Send(unpackmsg.Failure(err, err.Error()))
	}
	return conn.Send(unpackmsg.Reply{Written: &summary})
}

// write applies stream to the first of the layers' directories, above the others.
func write(job unpackmsg.WriterJob, stream io.Reader, layers []*os.Root) (_ unpackmsg.Summary, err error) {
	roots := make([]*os.Root, len(layers))
	for i, dir := range layers {
		if roots[i], err = dir.OpenRoot(unpackmsg.FilesDir); err != nil {
			return unpackmsg.Summary{}, err
		}
		defer roots[i].Close()
	}
	count := &budget{limits: job.Limits, used: job.Used, room: job.Room}
	t := newTree(roots[0], roots[1:], count)
	t.plain, t.layers = job.Capabilities == 0, layers
	if err = applyTar(t, stream); err == nil {
		// The reader sends what follows the last entry too.
		_, err = io.Copy(io.Discard, stream)
	}
	if err == nil {
		err = t.finish()
	}
	if err == nil && job.Finish && !t.plain {
		err = copyPlain(roots[0], layers[0], count)
	}
	if err == nil && job.Sync {
		err = syncfs(roots[0])
	}
	return count.Summary, err
}

// syncfs flushes the layers to disk, so that a power failure cannot leave an image of empty files.
func syncfs(root *os.Root) error {
	dir, err := root.Open(".")
	if err != nil {
		return err
	}
	defer dir.Close()
	return os.NewSyscallError("syncfs", unix.Syncfs(int(dir.Fd())))
}
