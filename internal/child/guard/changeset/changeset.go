// Package changeset writes a tree's change set: the files that the workload has written and
// the guard holds back from the host, laid out as package held describes. It runs in init, as
// the workload's user.
package changeset

import (
	"errors"
	"path"
	"strconv"
	"strings"

	"golang.org/x/sys/unix"

	"github.com/cordon/cordon/internal/child/guard/fileops"
	"github.com/cordon/cordon/internal/child/guard/view"
	"github.com/cordon/cordon/internal/model/guardmsg"
	"github.com/cordon/cordon/internal/model/held"
)

// Set is the change set of one tree. Its methods take paths relative to the tree.
// It is not safe for concurrent use.
type Set struct {
	// Tree is the tree's number.
	Tree int
	// dir is where the set is mounted, or "" until Attach.
	dir string
}

// Attach asks the supervisor to make and mount the set, unless it is mounted already. Most
// sandboxes never need one.
func (s *Set) Attach(v *view.View) error {
	if s.dir != "" {
		return nil
	}
	dir := guardmsg.OwnDir + "/held-" + strconv.Itoa(s.Tree)
	if err := unix.Mkdir(dir, 0o700); err != nil && !errors.Is(err, unix.EEXIST) {
		return err
	}
	if err := v.AttachChangeSet(s.Tree, dir); err != nil {
		return err
	}
	s.dir = dir
	return nil
}

// Path returns where the set keeps the workload's version of name.
func (s *Set) Path(name string) string { return s.pathIn(held.Upper, name) }

func (s *Set) pathIn(layer, name string) string { return s.dir + "/" + layer + "/" + name }

// Put creates or replaces the workload's version of name.
func (s *Set) Put(name string, create fileops.CreateFunc) error {
	return s.putIn(held.Upper, name, create)
}

// PutRecord stores the record of the workload's version of name.
func (s *Set) PutRecord(name string, record held.Record) error {
	return s.putIn(held.Origins, name, func(dir int, base string) error { return unix.Symlinkat(record.String(), dir, base) })
}

// Sync makes the set durable.
func (s *Set) Sync() error {
	if s.dir == "" {
		return nil
	}
	fd, err := unix.Open(s.dir, unix.O_DIRECTORY|unix.O_CLOEXEC, 0)
	if err != nil {
		return err
	}
	return errors.Join(unix.Syncfs(fd), unix.Close(fd))
}

func (s *Set) putIn(layer, name string, create fileops.CreateFunc) error {
	scratch, err := fileops.OpenPath(unix.AT_FDCWD, s.dir, unix.O_DIRECTORY)
	if err != nil {
		return err
	}
	defer unix.Close(scratch)
	dir, err := s.openParent(layer, name)
	if err != nil {
		return err
	}
	defer unix.Close(dir)
	return fileops.Install(scratch, dir, path.Base(name), create)
}

// openParent makes and opens the directory that is to hold name in a layer. It follows
// no symbolic link, since the layer also holds links that the workload made.
func (s *Set) openParent(layer, name string) (int, error) {
	dir, err := fileops.OpenPath(unix.AT_FDCWD, s.dir+"/"+layer, unix.O_DIRECTORY)
	for part := range strings.SplitSeq(path.Dir(name), "/") {
		if err != nil {
			break
		}
		above := dir
		if err = unix.Mkdirat(above, part, 0o755); err == nil {
			err = unix.Fchmodat(above, part, 0o755, 0)
		}
		if err == nil || errors.Is(err, unix.EEXIST) {
			dir, err = fileops.OpenPath(above, part, unix.O_DIRECTORY)
		}
		_ = unix.Close(above)
	}
	return dir, err
}

// Remove removes name from the set, with the directories that this leaves empty.
func (s *Set) Remove(name string) {
	for _, layer := range []string{held.Upper, held.Origins} {
		file := s.pathIn(layer, name)
		_ = fileops.InParent(file, func(dir int, base string) error { return unix.Unlinkat(dir, base, 0) })
		for dir := fileops.Parent(file); dir != s.dir+"/"+layer; dir = fileops.Parent(dir) {
			if fileops.InParent(dir, func(dir int, base string) error { return unix.Unlinkat(dir, base, unix.AT_REMOVEDIR) }) != nil {
				break
			}
		}
	}
}

// Move moves a file within the set, after a directory above it was renamed. from and to have
// the same base name.
func (s *Set) Move(from, to string) error {
	for _, layer := range []string{held.Origins, held.Upper} {
		toDir, err := s.openParent(layer, to)
		if err != nil {
			return err
		}
		err = fileops.InParent(s.pathIn(layer, from), func(dir int, base string) error { return unix.Renameat(dir, base, toDir, base) })
		if _ = unix.Close(toDir); err != nil {
			return err
		}
	}
	s.Remove(from)
	return nil
}

// MarkDeleted records whether the directory name has been deleted along with its files.
func (s *Set) MarkDeleted(name string, isDeleted bool) {
	if s.dir == "" {
		return
	}
	mode := uint32(0o755)
	if isDeleted {
		mode |= held.DeletedDir
	}
	if dir, err := fileops.OpenPath(unix.AT_FDCWD, s.Path(name), unix.O_DIRECTORY); err == nil {
		_ = unix.Chmod(fileops.ProcLink(dir), mode) // At worst an empty directory stays.
		_ = unix.Close(dir)
	}
}
