// Package osthread runs code that changes the state of one kernel thread:
// its namespaces, credentials or cgroups. It needs no privilege of its own.
package osthread

import (
	"runtime"

	"golang.org/x/sys/unix"
)

// Do runs fn on a thread that no other goroutine will ever use, and returns
// its error. Goroutines that fn starts run elsewhere and see none of its changes.
func Do(fn func() error) error {
	done := make(chan error, 1)
	go func() {
		runtime.LockOSThread()
		if unix.Gettid() == unix.Getpid() {
			// The runtime parks the main thread instead of ending it, and
			// /proc/self describes it. Holding it forces fn onto another.
			defer runtime.UnlockOSThread()
			done <- Do(fn)
			return
		}
		// Returning while locked ends the thread, and its changes with it.
		done <- fn()
	}()
	return <-done
}
