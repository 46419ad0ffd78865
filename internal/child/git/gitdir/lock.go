package gitdir

import (
	"errors"
	"fmt"
	"io/fs"
	"path"
	"time"
)

// ErrLocked marks a lock that someone else holds.
var ErrLocked = errors.New("another git holds")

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
