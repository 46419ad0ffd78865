package world

import (
	"errors"
	"fmt"
	"os"
	"os/signal"
	"runtime"
	"slices"
	"strings"
	"syscall"
)

// dirVariable passes the world's directory to the copies of the program that Enter
// starts. A process that finds it set is such a copy.
const dirVariable = "CORDON_WORLD_DIR"

// Enter moves the program into a new world. It runs the program again, with the
// same arguments and standard streams and no proxy variables, in new network,
// mount and pid namespaces. In that copy Enter returns the World. In the
// original it returns only an error, which matches os.ErrPermission if privilege
// is what is lacking; otherwise the original exits with the copy's status.
//
// Call it first: whatever precedes it runs three times, in the original, in the
// world's PID 1 and in the copy. Every process in the world is killed when the
// copy or the original ends.
func Enter() (*World, error) {
	dir := os.Getenv(dirVariable)
	if dir == "" {
		return nil, exitWith(runOutside())
	}
	// A stray variable must not be enough to reconfigure a real machine.
	if err := checkNetworkIsNew(); err != nil {
		return nil, fmt.Errorf("world: %s is set outside a new world: %w", dirVariable, err)
	}
	if os.Getpid() == 1 {
		return nil, exitWith(runInit(dir))
	}
	// The variable is removed so that a child that calls Enter gets a new world.
	if err := os.Unsetenv(dirVariable); err != nil {
		return nil, fmt.Errorf("world: %w", err)
	}
	// Fixtures that root writes are read by other users.
	syscall.Umask(0o022)
	w, err := build(dir)
	if err != nil {
		return nil, fmt.Errorf("world: %w", err)
	}
	return w, nil
}

// exitWith exits with status if err is nil, and otherwise returns the error.
func exitWith(status int, err error) error {
	if err == nil {
		// Under the race detector os.Exit lingers for a second.
		syscall.Exit(status)
	}
	return fmt.Errorf("world: %w", err)
}

// runOutside starts the world's PID 1 and cleans up after it.
func runOutside() (int, error) {
	if uid := os.Geteuid(); uid != 0 {
		return 0, fmt.Errorf("needs root, but runs as uid %d: %w", uid, os.ErrPermission)
	}
	// Not $TMPDIR, which other users may be unable to search.
	dir, err := os.MkdirTemp("/tmp", "cordon-world-")
	if err != nil {
		return 0, err
	}
	defer func() {
		if err := os.RemoveAll(dir); err != nil {
			fmt.Fprintln(os.Stderr, "world:", err)
		}
	}()
	if err := os.Chmod(dir, 0o755); err != nil {
		return 0, err
	}

	// Pdeathsig fires when the starting thread ends, so that thread must last.
	runtime.LockOSThread()
	defer runtime.UnlockOSThread()
	env := append(slices.DeleteFunc(os.Environ(), isWithheld), dirVariable+"="+dir)
	return runCopy(env, &syscall.SysProcAttr{
		Cloneflags: syscall.CLONE_NEWNET | syscall.CLONE_NEWNS | syscall.CLONE_NEWPID,
		Pdeathsig:  syscall.SIGKILL,
		// In the terminal's process group the program would get each Ctrl-C
		// three times: once directly, and once through each forwarder.
		Setsid: true,
	})
}

// isWithheld reports whether an environment variable must be kept out of a new world.
func isWithheld(variable string) bool {
	name, _, _ := strings.Cut(variable, "=")
	return name == dirVariable || strings.HasSuffix(strings.ToLower(name), "_proxy")
}

// runInit runs as the world's PID 1: it makes the mounts, starts the program and reaps
// orphans. The program cannot be PID 1 itself, because reaping would take the exit
// statuses that its os/exec calls wait for.
func runInit(dir string) (int, error) {
	if err := mountAll(dir); err != nil {
		return 0, err
	}
	return runCopy(os.Environ(), nil)
}

// runCopy runs this program again, forwards signals to it and returns its status
// as a shell would.
func runCopy(env []string, sys *syscall.SysProcAttr) (int, error) {
	self, err := os.Executable()
	if err != nil {
		return 0, err
	}
	// SIGQUIT is how go test asks a hung test for its stacks.
	forwarded := []os.Signal{syscall.SIGINT, syscall.SIGTERM, syscall.SIGHUP, syscall.SIGQUIT}
	signals := make(chan os.Signal, len(forwarded))
	signal.Notify(signals, forwarded...)
	defer close(signals)
	defer signal.Stop(signals)

	child, err := os.StartProcess(self, os.Args, &os.ProcAttr{
		Env:   env,
		Files: []*os.File{os.Stdin, os.Stdout, os.Stderr},
		Sys:   sys,
	})
	if err != nil {
		return 0, fmt.Errorf("run the program in new namespaces: %w", err)
	}
	go func() {
		for s := range signals {
			_ = child.Signal(s) // fails only once the child has ended
		}
	}()
	return reapUntil(child.Pid)
}

// reapUntil reaps children until the process pid has exited, and returns its status.
func reapUntil(pid int) (int, error) {
	for {
		var status syscall.WaitStatus
		ended, err := syscall.Wait4(-1, &status, 0, nil)
		switch {
		case errors.Is(err, syscall.EINTR):
		case err != nil:
			return 0, fmt.Errorf("wait for the program: %w", err)
		case ended == pid && status.Signaled():
			return 128 + int(status.Signal()), nil
		case ended == pid:
			return status.ExitStatus(), nil
		}
	}
}
