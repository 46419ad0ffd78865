package guard

import (
	"errors"
	"os"

	"golang.org/x/sys/unix"

	"github.com/cordon/cordon/internal/model/guardmsg"
	"github.com/cordon/cordon/internal/process/ipc"
)

// link is the connection to the supervisor, or to the one after it.
type link struct {
	conn *ipc.Conn
	// namespace is the guard's own mount namespace.
	namespace *os.File
	epoch     uint64
}

// errDone is how the writer of a request says that none is needed.
var errDone = errors.New("there is nothing to ask")

// ask waits for an answer, however long no supervisor runs. write fills in the request and
// returns its files. It runs again for each new supervisor, since the last may have done the job.
func (l *link) ask(write func(*guardmsg.Request) ([]*os.File, error)) ([]byte, error) {
	text, _, err := l.askForFiles(write)
	return text, err
}

func (l *link) askForFiles(write func(*guardmsg.Request) ([]*os.File, error)) ([]byte, []*os.File, error) {
	for {
		request := guardmsg.Request{Epoch: l.epoch}
		files, err := write(&request)
		if err == nil {
			err = l.conn.Send(request, append([]*os.File{l.namespace}, files...)...)
		}
		ipc.CloseAll(files)
		var reply guardmsg.Reply
		if err == nil {
			files, err = l.conn.Recv(&reply)
		}
		switch {
		case errors.Is(err, errDone):
			return nil, nil, nil
		case err != nil:
			return nil, nil, err
		case reply.Epoch != l.epoch:
			l.epoch = reply.Epoch
		case reply.Errno != 0:
			return nil, nil, reply.Errno
		default:
			return reply.Text, files, nil
		}
	}
}

func openHandle(dir int, name string) (*os.File, error) {
	fd, err := openPath(dir, name, unix.O_NOFOLLOW)
	if err != nil {
		return nil, err
	}
	return os.NewFile(uintptr(fd), name), nil
}

// openShown returns a handle on what the workload has at a path, and whether that is a mount of the guard's.
func (g *Guard) openShown(name string) (handle *os.File, isOurs bool, err error) {
	if handle, err = openHandle(g.view, "."+name); err != nil {
		return nil, false, err
	}
	seen, err := statAt(int(handle.Fd()), "")
	// A mount that the launch made is in the guard's namespace too.
	own, _ := statAt(unix.AT_FDCWD, name)
	return handle, seen.Mode == 0 || isMountRoot(&seen) && (!isMountRoot(&own) || own.Ino != seen.Ino), err
}

// isShown reports whether the workload has the very file source at a path.
func (g *Guard) isShown(name, source string) bool {
	seen, err := statAt(g.view, "."+name)
	want, _ := statAt(unix.AT_FDCWD, source)
	return err == nil && seen.Mode != 0 && seen.Ino == want.Ino && seen.Dev_major == want.Dev_major && seen.Dev_minor == want.Dev_minor
}

// show has the workload see the file source at a path.
func (g *Guard) show(name, source string) error {
	return g.cover(name, func(r *guardmsg.Request) (*os.File, error) {
		r.Op = guardmsg.Show
		return openHandle(unix.AT_FDCWD, source)
	})
}

// showNothing has the workload see no file at a path.
func (g *Guard) showNothing(name string, isDirectory bool) error {
	return g.cover(name, func(r *guardmsg.Request) (*os.File, error) {
		r.Op, r.Directory = guardmsg.Erase, isDirectory
		return nil, nil
	})
}

// cover mounts something on a path. It replaces an earlier mount in one step where the kernel can.
func (g *Guard) cover(name string, write func(*guardmsg.Request) (source *os.File, err error)) error {
	replaces := false
	request := func(r *guardmsg.Request) ([]*os.File, error) {
		target, isOurs, err := g.openShown(name)
		if err != nil {
			return nil, err
		}
		r.Replace, replaces = isOurs, isOurs
		source, err := write(r)
		if source == nil {
			return []*os.File{target}, err
		}
		return []*os.File{target, source}, err
	}
	_, err := g.supervisor.ask(request)
	if err != nil && replaces {
		if err = g.unshow(name); err == nil {
			_, err = g.supervisor.ask(request)
		}
	}
	return err
}

// unshow takes the guard's mounts off a path.
func (g *Guard) unshow(name string) (err error) {
	for more := true; more && err == nil; {
		_, err = g.supervisor.ask(func(r *guardmsg.Request) ([]*os.File, error) {
			target, isOurs, err := g.openShown(name)
			if r.Op, more = guardmsg.Unshow, isOurs; errors.Is(err, unix.ENOENT) || err == nil && !isOurs {
				err = errDone
			}
			return []*os.File{target}, err
		})
	}
	return err
}
