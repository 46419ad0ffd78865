package gitdir

import (
	"errors"
	"fmt"
	"io/fs"
	"path"
	"strings"
	"time"
)

// ErrLocked marks a lock that someone else holds.
var ErrLocked = errors.New("another git holds")

// ErrMoved marks a read or a write that another git has got in the way of.
var ErrMoved = errors.New("another git changed it meanwhile")

// Lock takes git's lock on a file. Git treats any entry named NAME.lock as a lock. This one is
// a symbolic link to owner, so that it names its owner from the moment that it exists.
func (d Dir) Lock(name, owner string, timeout time.Duration) error {
	for deadline := time.Now().Add(timeout); ; time.Sleep(2 * time.Millisecond) {
		err := d.Symlink(owner, name+".lock")
		// Git removes directories of refs as they become empty.
		if errors.Is(err, fs.ErrNotExist) {
			if err = d.MkdirAll(path.Dir(name)); err == nil {
				err = d.Symlink(owner, name+".lock")
			}
		}
		if !errors.Is(err, fs.ErrExist) {
			return err
		}
		if time.Now().After(deadline) {
			return fmt.Errorf("%w %s.lock", ErrLocked, name)
		}
	}
}

// Unlock releases the lock on a file, if owner holds it.
func (d Dir) Unlock(name, owner string) error {
	if holder, _ := d.Readlink(name + ".lock"); holder != owner {
		return nil
	}
	return d.Remove(name + ".lock")
}

// UnlockAll removes the locks and the temporary files that owner has in a repository, and in its linked worktrees.
func (r *Repository) UnlockAll(owner string) error {
	const maxDirs = 1 << 16
	var errs []error
	for _, dir := range []Dir{r.Common, r.Own} {
		for i, dirs := 0, []string{".", "info", "refs", "worktrees"}; i < min(len(dirs), maxDirs); i++ {
			entries, _ := dir.Peek(dirs[i], maxEntries) // No lock was made where nothing can be read.
			for _, entry := range entries {
				name := dirs[i] + "/" + entry.Name()
				switch locked, isLock := strings.CutSuffix(name, ".lock"); {
				case isLock:
					errs = append(errs, dir.Unlock(locked, owner))
				case entry.IsDir() && i > 0 && (entry.Name() != "modules" || strings.Contains("/"+name, "/refs/")):
					dirs = append(dirs, name)
				case entry.Name() == owner && !strings.Contains("/"+name, "/refs/"):
					errs = append(errs, dir.Remove(name))
				}
			}
		}
	}
	return errors.Join(errs...)
}

// IsPassing reports whether an error comes from another git's being at work.
func IsPassing(err error) bool {
	return errors.Is(err, ErrLocked) || errors.Is(err, ErrMoved)
}
