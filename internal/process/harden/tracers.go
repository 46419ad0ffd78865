package harden

import (
	"errors"
	"os"
	"runtime"

	"golang.org/x/sys/unix"
)

// Tracers are threads of a sandbox's init that keep CAP_SYS_PTRACE when init gives up root.
// They can reach no process outside the sandbox's pid namespace. The zero value has none.
type Tracers struct {
	// released is closed by Release. Each thread then sends on dropped the result of giving up
	// its other capabilities.
	released chan struct{}
	dropped  chan error
	threads  int
}

// Go prepares a thread that runs fn after Release, and returns its id. Call it as root.
func (t *Tracers) Go(fn func()) (tid int, err error) {
	if t.threads++; t.threads == 1 {
		t.released, t.dropped = make(chan struct{}), make(chan error)
	}
	ready := make(chan struct{})
	go func() {
		runtime.LockOSThread()
		tid, err = unix.Gettid(), os.NewSyscallError("keep a capability", unix.Prctl(unix.PR_SET_KEEPCAPS, 1, 0, 0, 0))
		close(ready)
		<-t.released
		header := unix.CapUserHeader{Version: unix.LINUX_CAPABILITY_VERSION_3}
		kept := [2]unix.CapUserData{{Effective: 1 << unix.CAP_SYS_PTRACE, Permitted: 1 << unix.CAP_SYS_PTRACE}}
		failure := errors.Join(unix.Capset(&header, &kept[0]), unix.Prctl(unix.PR_SET_KEEPCAPS, 0, 0, 0, 0))
		if t.dropped <- failure; failure == nil {
			fn()
		}
	}()
	<-ready
	return tid, err
}

// Release has each thread drop its other capabilities and begin its work. Call it after Confine.
func (t *Tracers) Release() error {
	if t.threads == 0 {
		return nil
	}
	close(t.released)
	var err error
	for range t.threads {
		err = errors.Join(err, os.NewSyscallError("keep CAP_SYS_PTRACE alone", <-t.dropped))
	}
	return err
}
