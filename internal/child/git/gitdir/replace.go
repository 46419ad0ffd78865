package gitdir

import (
	"errors"
	"fmt"
	"io"
	"io/fs"
	"os"
	"path"
	"strings"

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

// Replace gives a file new content in one step, and waits until that is on disk.
// The content is first written to temporary, a name in d itself.
func (d Dir) Replace(name, temporary string, write func(io.Writer) error) error {
	file, err := d.Create(temporary)
	if err != nil {
		return err
	}
	err = write(file)
	if err == nil {
		err = file.Sync()
	}
	if err = errors.Join(err, file.Close()); err == nil {
		err = d.MkdirAll(path.Dir(name))
	}
	if err == nil {
		err = d.inParent(name, func(parent int, base string) error {
			if err := unix.Renameat(int(d.Fd()), temporary, parent, base); err != nil {
				return err
			}
			return unix.Fsync(parent)
		})
	}
	return errors.Join(err, d.Remove(temporary))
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
