package files

import (
	"bytes"
	"errors"
	"fmt"
	"io"
	"os"
	"path"
	"slices"

	"golang.org/x/sys/unix"

	"github.com/cordon/cordon/internal/model/filesmsg"
)

// readMany sends the content of those entries that can be read whole and fit in one chunk.
func (w *worker) readMany(req filesmsg.Request) error {
	sizes, total := map[uint32]uint32{}, 0
	for i, entry := range req.Entries {
		if size, err := w.readWhole(entry.Path, w.buffer[total:]); err == nil {
			sizes[uint32(i)], total = uint32(size), total+size //nolint:gosec // Both are small.
		}
	}
	if total > 0 {
		if err := w.sendData(w.buffer[:total]); err != nil {
			return err
		}
	}
	return w.conn.Send(filesmsg.Reply{Sizes: sizes})
}

func (w *worker) readWhole(name, into []byte) (int, error) {
	p, err := w.resolve(name, lookup{follow: true})
	if err != nil {
		return 0, err
	}
	defer p.close()
	if p.file.stat.Size > int64(len(into)) {
		return 0, unix.EFBIG
	}
	file, err := w.openToRead(p.file)
	if err != nil {
		return 0, err
	}
	defer file.Close()
	return io.ReadFull(file, into[:p.file.stat.Size])
}

// maxRun is how many files the guard is asked for at a time. The calls and their answers
// must fit in the socket's buffers, or each side would wait for the other.
const maxRun = 32

// pending is an entry of a WriteMany, as a request of its own.
type pending struct {
	filesmsg.Request
	data    []byte
	written bool
	// file is the one that the guard has made, and calls counts those that were sent to give it its name.
	file  *os.File
	calls int
}

func (f *pending) dir() string  { return path.Dir(string(f.Path)) }
func (f *pending) name() string { return path.Base(string(f.Path)) }

// mayJoin reports whether f is a further file for the directory of run.
func (f *pending) mayJoin(run []*pending) bool {
	return len(run) < maxRun && f.Type == filesmsg.Regular && f.dir() == run[0].dir() &&
		!slices.ContainsFunc(run, func(other *pending) bool { return bytes.Equal(other.Path, f.Path) })
}

// fill gives a new file its content and its mode.
func (f *pending) fill() error {
	_, err := f.file.Write(f.data)
	if err = errors.Join(err, f.file.Chmod(modeOr(f.Mode, defaultFileMode))); err != nil {
		return err
	}
	// A network filesystem may report a failed write only at a close.
	other, err := unix.FcntlInt(f.file.Fd(), unix.F_DUPFD_CLOEXEC, 0)
	if err != nil {
		return err
	}
	return unix.Close(other)
}

// writeMany writes each entry that it can, and says which those were.
func (w *worker) writeMany(req filesmsg.Request) error {
	var content bytes.Buffer
	if err := w.receive(&content); err != nil {
		return err
	}
	var run []*pending
	all := make([]pending, len(req.Entries))
	for i, entry := range req.Entries {
		f := &all[i]
		f.Request, f.data = filesmsg.Request{Op: filesmsg.Write, Entry: entry, Temp: tempOf(req, i)}, content.Next(entry.Size)
		// A write of its own would be made as the user who stands in the way, who would own the file.
		if req.User == "" && (w.uids != nil || w.inGuest && w.isRoot) && w.ownerInTheWay(f.Request) != nil {
			continue
		}
		if len(run) > 0 && !f.mayJoin(run) {
			w.writeRun(run)
			run = nil
		}
		if f.Type == filesmsg.Regular {
			run = append(run, f)
		} else {
			f.written = w.writeEntry(f.Request, nil) == nil
		}
	}
	w.writeRun(run)
	sizes := map[uint32]uint32{}
	for i, f := range all {
		if f.written {
			sizes[uint32(i)] = uint32(len(f.data)) //nolint:gosec // Both are small.
		}
	}
	return w.conn.Send(filesmsg.Reply{Sizes: sizes})
}

// tempOf returns the temporary name for one of a request's entries.
func tempOf(req filesmsg.Request, index int) string {
	return fmt.Sprintf("%s%02X", req.Temp[:len(req.Temp)-2], index)
}

// writeRun writes regular files that lie in one directory.
func (w *worker) writeRun(run []*pending) {
	if len(run) > 1 && w.guard != nil {
		w.createThroughGuard(run)
	}
	for _, f := range run {
		f.written = f.written || w.writeEntry(f.Request, f.data) == nil
	}
}

// createThroughGuard writes those of a run's files that are new, if their directory is guarded. It makes the calls
// that replace would, but sends many before it waits: waking the guard for each costs more than the call.
func (w *worker) createThroughGuard(run []*pending) {
	p, err := w.resolve(run[0].Path, lookup{optional: true})
	if err != nil {
		return
	}
	defer p.close()
	dir := p.dir().writable()
	var filesystem unix.Statfs_t
	if unix.Fstatfs(dir, &filesystem) != nil || filesystem.Flags&unix.ST_RDONLY == 0 {
		return
	}
	var asked, filled []*pending
	for _, f := range run {
		if errors.Is(unix.Fstatat(dir, f.name(), new(unix.Stat_t), unix.AT_SYMLINK_NOFOLLOW), unix.ENOENT) &&
			w.sendCall(unix.SYS_OPENAT, descriptor(dir), ".", unix.O_WRONLY|unix.O_CLOEXEC|unix.O_TMPFILE, privateMode) == nil {
			asked = append(asked, f)
		}
	}
	for _, f := range asked {
		if opened, err := w.awaitResult(); err == nil {
			f.file = opened[0]
			defer f.file.Close()
			if f.fill() == nil {
				filled = append(filled, f)
			}
		}
	}
	for _, f := range filled {
		if w.sendCall(unix.SYS_LINKAT, descriptor(f.file.Fd()), "", descriptor(dir), f.Temp+newSuffix, unix.AT_EMPTY_PATH) != nil {
			continue
		}
		if f.calls++; w.sendCall(unix.SYS_RENAMEAT2, descriptor(dir), f.Temp+newSuffix, descriptor(dir), f.name()) == nil {
			f.calls++
		}
	}
	for _, f := range filled {
		f.written = f.calls == 2
		for range f.calls {
			if _, err := w.awaitResult(); err != nil {
				f.written = false
			}
		}
	}
	for _, f := range filled {
		if !f.written {
			_ = w.unlinkAt(dir, f.Temp+newSuffix, 0)
		}
	}
}

func (w *worker) writeEntry(req filesmsg.Request, data []byte) error {
	p, err := w.resolve(req.Path, lookup{follow: req.Type != filesmsg.Symlink, optional: true})
	if err != nil {
		return err
	}
	defer p.close()
	var written *node
	switch {
	case req.Type != filesmsg.Directory:
		written, err = w.replace(p, req, nil, func(file io.Writer) error {
			_, err := file.Write(data)
			return err
		})
	case p.file != nil:
		written, err = w.makeDirectory(p, nil, nil)
	default:
		written, err = w.makeDirectory(p, req.Mode, nil)
	}
	if err == nil {
		written.close()
	}
	return err
}
