package gitdir

import (
	"errors"
	"fmt"
	"io"
	"io/fs"
	"os"
	"path"
	"strings"
	"time"

	"golang.org/x/sys/unix"
)

// MkdirAll makes a directory and those above it, unless they exist.
func (d Dir) MkdirAll(name string) error {
	parts := strings.Split(name, "/")
	for i := range parts {
		if err := d.Mkdir(strings.Join(parts[:i+1], "/")); err != nil && !errors.Is(err, fs.ErrExist) {
			return fmt.Errorf("%s: %w", name, err)
		}
	}
	return nil
}

// Remove removes a file or a link, if there is one.
func (d Dir) Remove(name string) error {
	// Checked first, since on a read-only mount even removing a missing file fails.
	if !d.Has(name) {
		return nil
	}
	return d.inParent(name, func(parent int, base string) error { return unix.Unlinkat(parent, base, 0) })
}

// Symlink makes a link, and fails if the name is taken.
func (d Dir) Symlink(target, name string) error {
	return d.inParent(name, func(parent int, base string) error { return unix.Symlinkat(target, parent, base) })
}

// RemoveDir removes a directory if it is empty.
func (d Dir) RemoveDir(name string) error {
	return d.inParent(name, func(parent int, base string) error { return unix.Unlinkat(parent, base, unix.AT_REMOVEDIR) })
}

// RemoveEmpty removes a directory that holds only directories, as git leaves them where a ref is to go.
func (d Dir) RemoveEmpty(name string) {
	if !d.Stamp(name).Type().IsDir() || len(name) > unix.PathMax {
		return
	}
	names, _ := d.List(name) // Whatever stays makes the caller's write fail.
	for _, entry := range names {
		d.RemoveEmpty(name + "/" + entry)
	}
	_ = d.RemoveDir(name)
}

// RemoveAll removes an entry with all that lies beneath it, if there is one.
func (d Dir) RemoveAll(name string) error {
	if !d.Stamp(name).Type().IsDir() || len(name) > unix.PathMax {
		return d.Remove(name)
	}
	names, err := d.List(name)
	for _, entry := range names {
		if err == nil {
			err = d.RemoveAll(name + "/" + entry)
		}
	}
	if err != nil {
		return err
	}
	return d.RemoveDir(name)
}

// Append adds text to a regular file, which it makes if need be. With durable, it waits until the text is on disk.
func (d Dir) Append(name, text string, durable bool) error {
	file, err := d.open(name, unix.O_WRONLY|unix.O_CREAT|unix.O_APPEND|unix.O_NONBLOCK|unix.O_NOCTTY)
	if err != nil {
		return err
	}
	if info, err := file.Stat(); err != nil || !info.Mode().IsRegular() {
		return errors.Join(fmt.Errorf("%s is not a regular file", name), file.Close())
	}
	if _, err = file.WriteString(text); err == nil && durable {
		err = file.Sync()
	}
	return errors.Join(err, file.Close())
}

// Replace gives a file new content in one step, and waits until that is on disk.
// The content is first written to temporary, a name in d itself.
func (d Dir) Replace(name, temporary string, write func(io.Writer) error) error {
	return d.Swap(name, temporary, true, func(file *os.File) error { return write(file) })
}

// Swap is Replace, but waits for the disk only if durable is set.
func (d Dir) Swap(name, temporary string, durable bool, write func(*os.File) error) error {
	file, err := d.Create(temporary)
	if err != nil {
		return err
	}
	if err = write(file); err == nil && durable {
		err = file.Sync()
	}
	if err = errors.Join(err, file.Close()); err == nil {
		err = d.MkdirAll(path.Dir(name))
	}
	if err == nil {
		err = d.inParent(name, func(parent int, base string) error {
			if err := unix.Renameat(int(d.Fd()), temporary, parent, base); err != nil || !durable {
				return err
			}
			return unix.Fsync(parent)
		})
	}
	return errors.Join(err, d.Remove(temporary))
}

// SetModified sets the times of an open file.
func SetModified(file *os.File, modified time.Time) error {
	when := unix.NsecToTimespec(modified.UnixNano())
	return os.NewSyscallError("utimensat", unix.UtimesNanoAt(int(file.Fd()), "", []unix.Timespec{when, when}, unix.AT_EMPTY_PATH))
}

func (d Dir) inParent(name string, do func(parent int, base string) error) error {
	parent, err := d.open(path.Dir(name), unix.O_RDONLY|unix.O_DIRECTORY)
	if err != nil {
		return err
	}
	defer parent.Close()
	if err := do(int(parent.Fd()), path.Base(name)); err != nil {
		return &os.PathError{Op: "write", Path: name, Err: err}
	}
	return nil
}
