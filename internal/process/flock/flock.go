// Package flock takes the locks that keep two processes apart. It needs no privilege.
package flock

import (
	"errors"
	"os"
	"time"

	"golang.org/x/sys/unix"
)

// timeout is how long Take waits. The locks of a supervisor that has just been killed
// stay held until any child that it was starting has called exec.
const timeout = time.Second

// Take locks file exclusively, or returns unix.EWOULDBLOCK.
func Take(file *os.File) error { return TakeWithin(file, timeout) }

// TakeWithin is Take for a lock that is known to be on its way to being released.
func TakeWithin(file *os.File, wait time.Duration) error {
	for deadline := time.Now().Add(wait); ; time.Sleep(5 * time.Millisecond) {
		err := unix.Flock(int(file.Fd()), unix.LOCK_EX|unix.LOCK_NB)
		if !errors.Is(err, unix.EWOULDBLOCK) || time.Now().After(deadline) {
			return err
		}
	}
}

// Dir waits for a directory's lock, and holds it until the result is closed. It serves those who replace a file there.
func Dir(path string) (*os.File, error) {
	dir, err := os.Open(path)
	if err != nil {
		return nil, err
	}
	if err := unix.Flock(int(dir.Fd()), unix.LOCK_EX); err != nil {
		return nil, errors.Join(&os.PathError{Op: "lock", Path: path, Err: err}, dir.Close())
	}
	return dir, nil
}
