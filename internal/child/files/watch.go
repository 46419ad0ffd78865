package files

import (
	"bytes"
	"encoding/binary"
	"errors"
	"os"
	"path"
	"strings"

	"golang.org/x/sys/unix"

	"github.com/cordon/cordon/internal/model/filesmsg"
)

// IN_EXCL_UNLINK leaves out the writes to a file that has no name yet.
const watchMask = unix.IN_CREATE | unix.IN_MODIFY | unix.IN_DELETE | unix.IN_MOVED_FROM | unix.IN_MOVED_TO | unix.IN_ATTRIB |
	unix.IN_DELETE_SELF | unix.IN_MOVE_SELF | unix.IN_ONLYDIR | unix.IN_EXCL_UNLINK

func newInotify() (*os.File, error) {
	fd, err := unix.InotifyInit1(unix.IN_CLOEXEC | unix.IN_NONBLOCK)
	if err != nil {
		return nil, err
	}
	return os.NewFile(uintptr(fd), "inotify"), nil
}

// newInotifyAs makes an instance that counts against the limits of uid. The calling thread is root's.
func newInotifyAs(uid int) (*os.File, error) {
	const keep = ^uintptr(0)
	if _, _, errno := unix.RawSyscall(unix.SYS_SETRESUID, keep, uintptr(uid), keep); errno != 0 {
		return nil, errno
	}
	inotify, err := newInotify()
	if _, _, errno := unix.RawSyscall(unix.SYS_SETRESUID, keep, 0, keep); errno != 0 {
		return nil, errno
	}
	return inotify, err
}

// watcher is one watch in progress. It holds no directory open, since the kernel would then
// not report that directory's removal.
type watcher struct {
	*worker
	fd        int
	root      string
	recursive bool
	// dirs has the path of each watched directory, relative to root.
	dirs map[int32]string
	// temp is the latest of WriteFile's temporary files to be renamed, and cookie identifies that rename.
	temp   string
	cookie uint32
	batch  []filesmsg.Event
	size   int
}

// watch sends the changes in a directory until the supervisor hangs up.
func (w *worker) watch(req filesmsg.Request) (err error) {
	inotify := w.inotify
	if inotify == nil {
		if inotify, err = newInotify(); err != nil {
			return err
		}
	}
	defer inotify.Close()
	v := &watcher{worker: w, root: string(req.Path), recursive: req.Recursive, dirs: map[int32]string{}}
	raw, err := inotify.SyscallConn()
	if err == nil {
		// Fd would make it blocking.
		err = raw.Control(func(fd uintptr) { v.fd = int(fd) })
	}
	if err == nil {
		err = v.add(".", false)
	}
	if err == nil {
		err = w.conn.Send(filesmsg.Reply{})
	}
	go func() {
		_, _ = w.conn.Recv(&struct{}{})
		_ = inotify.Close()
	}()
	for events := make([]byte, 64<<10); err == nil; {
		var n int
		if n, err = inotify.Read(events); err == nil {
			w.accounts = nil
			err = errors.Join(v.handleAll(events[:n]), v.flush())
		}
	}
	return err
}

// add watches the directory at name, and if the watch is recursive those beneath it. With
// report, what they hold counts as new: it was made before they could be watched.
func (v *watcher) add(name string, report bool) error {
	p, err := v.resolve([]byte(path.Join(v.root, name)), lookup{follow: name == "."})
	if err != nil {
		return err
	}
	defer p.close()
	return v.addTree(p.file, name, report)
}

func (v *watcher) addTree(dir *node, name string, report bool) error {
	switch {
	case dir.isKernel():
		return filesmsg.ErrKernel
	case len(v.root)+len(name) >= filesmsg.MaxPath:
		return unix.ENAMETOOLONG
	case len(v.dirs) >= filesmsg.MaxWatched:
		return filesmsg.ErrTooManyWatched
	}
	if v.inGuest {
		// gVisor would watch a directory that the user may not read.
		fd, err := unix.Open(v.pathOf(dir), unix.O_RDONLY|unix.O_CLOEXEC, 0)
		if err != nil {
			return err
		}
		_ = unix.Close(fd)
	}
	id, err := unix.InotifyAddWatch(v.fd, v.pathOf(dir), watchMask)
	if errors.Is(err, unix.ENOSPC) {
		return filesmsg.ErrTooManyWatched
	} else if err != nil {
		return err
	}
	if _, known := v.dirs[int32(id)]; known { //nolint:gosec // It is an int in C.
		return nil
	}
	if v.dirs[int32(id)] = name; !v.recursive { //nolint:gosec // It is an int in C.
		return nil
	}
	return v.eachName(dir, func(base string) error {
		n, err := openNode(dir.fd, base)
		if err != nil {
			return unlessUnwatchable(err)
		}
		defer n.close()
		child := path.Join(name, base)
		if report && !isTemp(base) {
			if err = v.emit(filesmsg.Created, child); err == nil && n.kind() == filesmsg.Regular && n.stat.Size > 0 {
				err = v.emit(filesmsg.Written, child)
			}
		}
		if err != nil || n.kind() != filesmsg.Directory {
			return err
		}
		return unlessUnwatchable(v.addTree(n, child, report))
	})
}

// unlessUnwatchable drops the error for a directory that has gone, or that the user may not read.
func unlessUnwatchable(err error) error {
	if errors.Is(err, unix.ENOENT) || errors.Is(err, unix.ENOTDIR) || errors.Is(err, unix.EACCES) || errors.Is(err, filesmsg.ErrKernel) {
		return nil
	}
	return err
}

// forget stops watching the directory that was at name, and those beneath it.
func (v *watcher) forget(name string) {
	for id, dir := range v.dirs {
		if dir == name || strings.HasPrefix(dir, name+"/") {
			delete(v.dirs, id)
			_, _ = unix.InotifyRmWatch(v.fd, uint32(id)) //nolint:gosec // It is not negative.
		}
	}
}

// isTemp reports whether name is that of a temporary file of WriteFile's.
func isTemp(name string) bool {
	random, ok := strings.CutPrefix(strings.TrimSuffix(name, newSuffix), filesmsg.TempPrefix)
	return ok && len(random) == 26 && strings.ToUpper(random) == random
}

// isUnnamed reports whether name is like those that the kernel gives a file made with O_TMPFILE.
// Such a file has events in spite of IN_EXCL_UNLINK.
func isUnnamed(name string) bool {
	return len(name) > 1 && strings.TrimRight(name, "0123456789") == "#"
}

func (v *watcher) handleAll(events []byte) error {
	for len(events) > 0 {
		var e unix.InotifyEvent
		header, err := binary.Decode(events, binary.NativeEndian, &e)
		if err != nil {
			return err
		}
		base := bytes.TrimRight(events[header:][:e.Len], "\x00")
		if err := v.handle(e, string(base)); err != nil {
			return err
		}
		events = events[header+int(e.Len):]
	}
	return nil
}

func (v *watcher) handle(e unix.InotifyEvent, base string) error {
	has := func(bits uint32) bool { return e.Mask&bits != 0 }
	dir, known := v.dirs[e.Wd]
	name := path.Join(dir, base)
	switch {
	case has(unix.IN_Q_OVERFLOW):
		return filesmsg.ErrEventsLost
	case dir == "." && has(unix.IN_DELETE_SELF|unix.IN_MOVE_SELF|unix.IN_IGNORED):
		return unix.ENOENT
	case has(unix.IN_IGNORED):
		delete(v.dirs, e.Wd)
	case !known, base == "":
	case isTemp(base):
		// WriteFile appears as what it amounts to, and its temporary file not at all.
		if has(unix.IN_MOVED_FROM) {
			v.temp, v.cookie = base, e.Cookie
		}
	case has(unix.IN_MOVED_TO) && v.temp != "" && e.Cookie == v.cookie:
		if strings.HasSuffix(v.temp, newSuffix) {
			return errors.Join(v.emit(filesmsg.Created, name), v.emit(filesmsg.Written, name))
		}
		return v.emit(filesmsg.Written, name)
	case has(unix.IN_CREATE | unix.IN_MOVED_TO):
		if err := v.emit(filesmsg.Created, name); err != nil || !v.recursive || !has(unix.IN_ISDIR) {
			return err
		}
		return unlessUnwatchable(v.add(name, has(unix.IN_CREATE)))
	case has(unix.IN_MODIFY):
		return v.emit(filesmsg.Written, name)
	case has(unix.IN_DELETE):
		return v.emit(filesmsg.Removed, name)
	case has(unix.IN_MOVED_FROM):
		if has(unix.IN_ISDIR) {
			v.forget(name)
		}
		return v.emit(filesmsg.Renamed, name)
	case has(unix.IN_ATTRIB):
		return v.emit(filesmsg.Changed, name)
	}
	return nil
}

func (v *watcher) emit(what filesmsg.EventType, name string) error {
	event, whole := filesmsg.Event{Type: what, Name: []byte(name)}, []byte(path.Join(v.root, name))
	if len(whole) > filesmsg.MaxPath {
		return unix.ENAMETOOLONG
	}
	if what != filesmsg.Removed && what != filesmsg.Renamed {
		if infos, err := v.stat(filesmsg.Request{Entry: filesmsg.Entry{Path: whole}, NoFollow: true}); err == nil {
			event.Info = &infos[0]
			v.size += replySize(event.Info)
		}
	}
	if event.Info == nil && (what == filesmsg.Written || what == filesmsg.Changed) && isUnnamed(path.Base(name)) {
		return nil
	}
	const otherFields = 32
	v.batch = append(v.batch, event)
	if v.size += otherFields + len(name); v.size >= filesmsg.BatchBytes {
		return v.flush()
	}
	return nil
}

func (v *watcher) flush() error {
	if len(v.batch) == 0 {
		return nil
	}
	err := v.conn.Send(filesmsg.Reply{Events: v.batch})
	v.batch, v.size = v.batch[:0], 0
	return err
}
