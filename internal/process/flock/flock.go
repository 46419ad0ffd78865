// Package flock takes the locks that keep two supervisors apart.
package flock

import (
	"errors"
	"os"
	"time"

	"golang.org/x/sys/unix"
)

// patience covers a supervisor that has just been killed: a child that it was
// starting shares its locks until the exec.
const patience = time.Second

// Take locks file exclusively, or returns unix.EWOULDBLOCK.
func Take(file *os.File) error {
	for deadline := time.Now().Add(patience); ; time.Sleep(5 * time.Millisecond) {
		err := unix.Flock(int(file.Fd()), unix.LOCK_EX|unix.LOCK_NB)
		if !errors.Is(err, unix.EWOULDBLOCK) || time.Now().After(deadline) {
			return err
		}
	}
}
