// Package view changes what the workload sees at a path, by asking the supervisor to mount
// something there. It has all of the guard's requests to the supervisor. It runs in init,
// as the workload's user.
package view

import (
	"errors"
	"os"

	"golang.org/x/sys/unix"

	"github.com/cordon/cordon/internal/child/guard/fanevents"
	"github.com/cordon/cordon/internal/child/guard/fileops"
	"github.com/cordon/cordon/internal/model/guardmsg"
	"github.com/cordon/cordon/internal/model/held"
	"github.com/cordon/cordon/internal/process/ipc"
)

// View is the workload's mount namespace. It is not safe for concurrent use.
type View struct {
	// Root is an O_PATH descriptor of the root directory as the workload sees it.
	Root       int
	supervisor connection
}

// New returns the view beneath root. namespace is the guard's own mount namespace.
func New(root int, supervisor *ipc.Conn, namespace *os.File) *View {
	return &View{Root: root, supervisor: connection{conn: supervisor, namespace: namespace}}
}

func openFile(dir int, name string) (*os.File, error) {
	fd, err := fileops.OpenPath(dir, name, unix.O_NOFOLLOW)
	if err != nil {
		return nil, err
	}
	return os.NewFile(uintptr(fd), name), nil
}

// openShown opens what the workload sees at name, and reports whether that is a mount of the
// guard's.
func (v *View) openShown(name string) (handle *os.File, isOurs bool, err error) {
	if handle, err = openFile(v.Root, "."+name); err != nil {
		return nil, false, err
	}
	seen, err := fileops.Stat(int(handle.Fd()), "")
	// Tell the guard's mounts from the launch's, which are in the guard's namespace too.
	own, _ := fileops.Stat(unix.AT_FDCWD, name)
	return handle, seen.Mode == 0 || fileops.IsMountRoot(&seen) && (!fileops.IsMountRoot(&own) || own.Ino != seen.Ino), err
}

// Shows reports whether the workload sees the file source itself at name.
func (v *View) Shows(name, source string) bool {
	seen, err := fileops.Stat(v.Root, "."+name)
	want, _ := fileops.Stat(unix.AT_FDCWD, source)
	return err == nil && seen.Mode != 0 && seen.Ino == want.Ino && seen.Dev_major == want.Dev_major && seen.Dev_minor == want.Dev_minor
}

// Show mounts the file source read-only at name.
func (v *View) Show(name, source string) error {
	return v.cover(name, func(r *guardmsg.Request) (*os.File, error) {
		r.Op = guardmsg.Show
		return openFile(unix.AT_FDCWD, source)
	})
}

// Erase makes name seem not to exist.
func (v *View) Erase(name string, isDirectory bool) error {
	return v.cover(name, func(r *guardmsg.Request) (*os.File, error) {
		r.Op, r.Directory = guardmsg.Erase, isDirectory
		return nil, nil
	})
}

// cover mounts something on a path. It replaces an earlier mount in one step where the kernel can.
func (v *View) cover(name string, write func(*guardmsg.Request) (source *os.File, err error)) error {
	replaces := false
	request := func(r *guardmsg.Request) ([]*os.File, error) {
		target, isOurs, err := v.openShown(name)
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
	_, err := v.supervisor.ask(request)
	if err != nil && replaces {
		if err = v.Unshow(name); err == nil {
			_, err = v.supervisor.ask(request)
		}
	}
	return err
}

// Unshow takes the guard's mounts off a path.
func (v *View) Unshow(name string) (err error) {
	for more := true; more && err == nil; {
		_, err = v.supervisor.ask(func(r *guardmsg.Request) ([]*os.File, error) {
			target, isOurs, err := v.openShown(name)
			if r.Op, more = guardmsg.Unshow, isOurs; errors.Is(err, unix.ENOENT) || err == nil && !isOurs {
				err = errDone
			}
			return []*os.File{target}, err
		})
	}
	return err
}

// AttachChangeSet has a tree's change set mounted on dir, in the guard's own namespace.
func (v *View) AttachChangeSet(tree int, dir string) error {
	_, err := v.supervisor.ask(func(r *guardmsg.Request) ([]*os.File, error) {
		// The last supervisor may have done it, and died before it answered.
		if fileops.Exists(dir + "/" + held.Upper) {
			return nil, errDone
		}
		r.Op, r.Tree = guardmsg.Store, tree
		target, err := openFile(unix.AT_FDCWD, dir)
		return []*os.File{target}, err
	})
	return err
}

// Redact returns text as the workload may see it: without the secrets that the supervisor holds.
func (v *View) Redact(text string) (string, error) {
	redacted, err := v.supervisor.ask(func(r *guardmsg.Request) ([]*os.File, error) {
		r.Op, r.Text = guardmsg.Redact, []byte(text)
		return nil, nil
	})
	return string(redacted), err
}

// WatchReads returns a fanotify group that reports the workload's reads on the mount of dir.
func (v *View) WatchReads(dir string) (*os.File, error) {
	group, err := v.supervisor.askForFile(func(r *guardmsg.Request) ([]*os.File, error) {
		r.Op = guardmsg.WatchReads
		handle, err := openFile(v.Root, "."+dir)
		return []*os.File{handle}, err
	})
	if err != nil {
		return nil, err
	}
	defer group.Close()
	return fanevents.TakeGroup(group)
}

// OpenEarlier returns the directory of guardmsg.Config.Earlier[n].
func (v *View) OpenEarlier(n int) (*os.File, error) {
	return v.supervisor.askForFile(func(r *guardmsg.Request) ([]*os.File, error) {
		r.Op, r.Set = guardmsg.OpenEarlier, n
		return nil, nil
	})
}
