package pid1

import (
	"errors"
	"fmt"
	"math"
	"os"
	"path"
	"runtime"
	"strings"
	"syscall"
	"unsafe"

	"golang.org/x/sys/unix"

	"github.com/cordon/cordon/internal/harden"
)

// spawner starts commands. The standard library cannot: between fork and exec
// a command must shed init's real uid and take a seccomp filter that forbids
// the very call that placed it in its cgroup.
type spawner struct {
	uid    uintptr
	filter *unix.SockFprog
	// userns is nil unless commands are root.
	userns *userNamespace
	script *script
}

func newSpawner(uid int, filter []byte) (spawner, error) {
	program, err := harden.Fprog(filter)
	if err != nil {
		return spawner{}, err
	}
	return spawner{uid: uintptr(uid), filter: program, script: &script{}}, stopIgnoringSignals()
}

// child is a forked command that may not have reached its exec.
type child struct {
	pid int
	// failures is a pipe, which ends empty at a successful exec.
	failures int
	steps    []string
	program  string
	dir      string
}

const (
	stepChdir = "chdir"
	stepExec  = "execve"
)

// spawn forks a command. files are laid out as askStart says.
func (s spawner) spawn(program *Program, files []*os.File) (*child, *StartError) {
	const cgroupDir = 3
	if len(files) <= cgroupDir || len(program.Argv) == 0 {
		return nil, failed(CodeFailed, "a malformed request")
	}
	file, failure := lookPath(program)
	if failure != nil {
		return nil, failure
	}
	argv := make([]string, len(program.Argv))
	for i, arg := range program.Argv {
		argv[i] = string(arg)
	}
	paths, pathsErr := syscall.SlicePtrFromStrings([]string{file, program.Dir, "0"})
	argvp, argvErr := syscall.SlicePtrFromStrings(argv)
	envp, envErr := syscall.SlicePtrFromStrings(program.Env)
	if errors.Join(pathsErr, argvErr, envErr) != nil {
		return nil, failed(CodeFailed, "a NUL byte in an argument or a variable")
	}

	var pipe [2]int
	if err := unix.Pipe2(pipe[:], unix.O_CLOEXEC); err != nil {
		return nil, failed(CodeFailed, "pipe: %v", err)
	}
	r, w := pipe[0], uintptr(pipe[1])
	defer unix.Close(pipe[1]) //nolint:errcheck // Nothing was written to it.

	script := s.script
	defer script.reset()
	for _, tasks := range files[cgroupDir+1:] {
		script.add("join a cgroup", unix.SYS_WRITE, tasks.Fd(), pin(script, paths[2]), 1)
	}
	script.add("setsid", unix.SYS_SETSID)
	for target, stream := range files[:cgroupDir] {
		// Init's own 0 to 2 are open, so no source is another's target.
		script.add("dup3", unix.SYS_DUP3, stream.Fd(), uintptr(target))
	}
	if program.Terminal {
		script.add("take the terminal", unix.SYS_IOCTL, 0, unix.TIOCSCTTY)
	}
	s.becomeWorkload(script)
	// Close-on-exec is too late: the working directory and the program are paths
	// of the caller's choosing, and /proc/self/fd would lead to the host's cgroups.
	script.add("close_range", unix.SYS_CLOSE_RANGE, uintptr(unix.Stderr+1), w-1)
	script.add("close_range", unix.SYS_CLOSE_RANGE, w+1, math.MaxUint32)
	script.add(stepChdir, unix.SYS_CHDIR, pin(script, paths[1]))
	script.add("unblock signals", unix.SYS_RT_SIGPROCMASK, unix.SIG_SETMASK, pin(script, new(uint64)), 0, sigsetSize)
	script.add("seccomp", unix.SYS_SECCOMP, unix.SECCOMP_SET_MODE_FILTER, 0, pin(script, s.filter))
	script.add(stepExec, unix.SYS_EXECVE, pin(script, paths[0]), pin(script, &argvp[0]), pin(script, &envp[0]))

	pid, errno := fork(&cloneArgs{
		flags:      unix.CLONE_INTO_CGROUP | unix.CLONE_CLEAR_SIGHAND,
		exitSignal: uint64(unix.SIGCHLD),
		cgroup:     uint64(files[cgroupDir].Fd()),
	}, script.calls, w)
	runtime.KeepAlive(files)
	if errno != 0 {
		_ = unix.Close(r)
		if errno == unix.EAGAIN {
			return nil, failed(CodeFailed, "cannot fork: the sandbox is at its limit of processes")
		}
		return nil, failed(CodeFailed, "cannot fork: %v", errno)
	}
	return &child{pid: int(pid), failures: r, steps: script.names, program: file, dir: program.Dir}, nil
}

// awaitExec returns nil once the child runs its program, or has been killed.
func (c *child) awaitExec() *StartError {
	defer unix.Close(c.failures)
	var f failure
	whole := unsafe.Slice((*byte)(unsafe.Pointer(&f)), unsafe.Sizeof(f))
	n, err := unix.Read(c.failures, whole)
	for errors.Is(err, unix.EINTR) {
		n, err = unix.Read(c.failures, whole)
	}
	if n != len(whole) {
		return nil
	}
	switch step := c.steps[f.call]; {
	case step == stepChdir:
		return failed(CodeFailed, "working directory %q: %v", c.dir, f.errno)
	case step != stepExec:
		return failed(CodeFailed, "%s: %v", step, f.errno)
	case f.errno != unix.ENOENT:
		return failed(CodeNotExecutable, "%q: %v", c.program, f.errno)
	}
	if _, err := os.Stat(within(c.dir, c.program)); err == nil {
		return failed(CodeNotFound, "%q: its interpreter is not in the sandbox", c.program)
	}
	return failed(CodeNotFound, "%q: no such file in the sandbox", c.program)
}

// lookPath finds a program as a shell would, in the command's own PATH.
func lookPath(program *Program) (string, *StartError) {
	name := string(program.Argv[0])
	if strings.Contains(name, "/") {
		return name, nil
	}
	var search, notExecutable string
	for _, variable := range program.Env {
		if value, ok := strings.CutPrefix(variable, "PATH="); ok {
			search = value
		}
	}
	for dir := range strings.SplitSeq(search, ":") {
		file := within(program.Dir, path.Join(dir, name))
		var stat unix.Stat_t
		if unix.Stat(file, &stat) != nil || stat.Mode&unix.S_IFMT == unix.S_IFDIR {
			continue
		}
		if unix.Faccessat2(unix.AT_FDCWD, file, unix.X_OK, unix.AT_EACCESS) == nil {
			return file, nil
		}
		notExecutable = file
	}
	if notExecutable != "" {
		return "", failed(CodeNotExecutable, "%q: %v", notExecutable, unix.EACCES)
	}
	return "", failed(CodeNotFound, "%q: not found in the sandbox's PATH", name)
}

func within(dir, file string) string {
	if path.IsAbs(file) {
		return file
	}
	return dir + "/" + file
}

func failed(code int, format string, args ...any) *StartError {
	return &StartError{Code: code, Message: clip(fmt.Sprintf(format, args...))}
}
