package pid1

import (
	"errors"
	"math"
	"os"
	"runtime"
	"slices"
	"strings"
	"unsafe"

	"golang.org/x/sys/unix"

	"github.com/cordon/cordon/internal/child/program"
	"github.com/cordon/cordon/internal/model/initmsg"
	"github.com/cordon/cordon/internal/process/harden"
)

// spawner starts commands. The standard library cannot: between fork and exec
// a command must shed init's real uid and take a seccomp filter that forbids
// the very call that placed it in its cgroup.
type spawner struct {
	uid    uintptr
	filter []unix.SockFilter
	// userns is nil unless commands are root.
	userns *userNamespace
	// runtime is nil unless commands are runsc.
	runtime *runtimeNamespaces
	// leafOwner is the uid that may start a process in a command's cgroup, or 0 if that is the workload's.
	leafOwner int
}

func newSpawner(uid int, filter []byte) (spawner, error) {
	program, err := harden.Fprog(filter)
	if err != nil {
		return spawner{}, err
	}
	return spawner{uid: uintptr(uid), filter: unsafe.Slice(program.Filter, program.Len)}, nil
}

// child is a forked command that may not have reached its exec.
type child struct {
	pid int
	// failures is the read end of a pipe. It gives a failure, or just EOF if the exec succeeds.
	failures int
	steps    []string
	program  string
	dir      string
}

const (
	stepChdir = "chdir"
	stepExec  = "execve"
)

// spawn forks a command. files are laid out as RequestStart says.
func (s spawner) spawn(p *initmsg.Program, files []*os.File) (*child, *initmsg.StartError) {
	const cgroupDir = 3
	if len(files) <= cgroupDir || len(p.Argv) == 0 {
		return nil, program.Failed("a malformed request")
	}
	user, err := s.userns.lookUpUser(p)
	if err != nil {
		return nil, program.Failed("user %q: %v", p.User, err)
	}
	file, failure := program.LookPath(p, s.userns != nil)
	if failure != nil {
		return nil, failure
	}
	paths := []string{file, p.Dir}
	if hasNUL(paths) || hasNUL(p.Argv) || hasNUL(p.Env) {
		return nil, program.Failed("a NUL byte in an argument or a variable")
	}
	script, err := newScript(sizeOfList(paths) + sizeOfList(p.Argv) + sizeOfList(p.Env) + len(s.filter)*unix.SizeofSockFilter)
	if err != nil {
		return nil, program.Failed("%v", err)
	}
	defer script.free()

	var pipe [2]int
	if err := unix.Pipe2(pipe[:], unix.O_CLOEXEC); err != nil {
		return nil, program.Failed("pipe: %v", err)
	}
	r, w := pipe[0], uintptr(pipe[1])
	defer unix.Close(pipe[1])

	for _, tasks := range files[cgroupDir+1:] {
		script.add("join a cgroup", unix.SYS_WRITE, tasks.Fd(), pointerTo[byte](script, '0'), 1)
	}
	script.add("setsid", unix.SYS_SETSID)
	for target, stream := range files[:cgroupDir] {
		// Init's own 0 to 2 are open, so no source is another's target.
		script.add("dup3", unix.SYS_DUP3, stream.Fd(), uintptr(target))
	}
	if p.Terminal {
		script.add("take the terminal", unix.SYS_IOCTL, 0, unix.TIOCSCTTY)
	}
	s.becomeWorkload(script, user)
	// Close init's descriptors now, since close-on-exec is too late: the caller chooses the working
	// directory and the program, and a path through /proc/self/fd would lead to the host's cgroups.
	script.add("close_range", unix.SYS_CLOSE_RANGE, uintptr(unix.Stderr+1), w-1)
	script.add("close_range", unix.SYS_CLOSE_RANGE, w+1, math.MaxUint32)
	script.add(stepChdir, unix.SYS_CHDIR, pointerTo(script, []byte(p.Dir)...))
	// After the chdir, since the workspace may be closed to that user.
	s.userns.becomeUser(script, user, files[:cgroupDir])
	script.add("unblock signals", unix.SYS_RT_SIGPROCMASK, unix.SIG_SETMASK, pointerTo(script, uint64(0)), 0, sigsetSize)
	script.add(stepExec, unix.SYS_EXECVE, pointerTo(script, []byte(file)...), pointerToList(script, p.Argv), pointerToList(script, p.Env))

	pid, err := s.forkInto(script, files[cgroupDir], pipe[1])
	runtime.KeepAlive(files)
	if err != nil {
		_ = unix.Close(r)
		return nil, program.ForkError(err)
	}
	return &child{pid: pid, failures: r, steps: script.names, program: file, dir: p.Dir}, nil
}

// forkInto starts a script in a cgroup.
func (s spawner) forkInto(script *script, cgroup *os.File, failures int) (pid int, err error) {
	if s.leafOwner != 0 {
		// Both uids are init's own, so these calls cannot fail. A change of uid resets the dumpable flag.
		_ = unix.Setfsuid(s.leafOwner)
		defer func() { _, _ = unix.Setfsuid(int(s.uid)), unix.Prctl(unix.PR_SET_DUMPABLE, 0, 0, 0, 0) }() //nolint:gosec // It is a uid.
	}
	return script.fork(cloneArgs{flags: unix.CLONE_INTO_CGROUP, cgroup: uint64(cgroup.Fd())}, failures)
}

// sockFprog is unix.SockFprog without a Go pointer.
type sockFprog struct {
	count  uint16
	filter uintptr
}

func hasNUL[T string | []byte](texts []T) bool {
	return slices.ContainsFunc(texts, func(text T) bool { return strings.Contains(string(text), "\x00") })
}

// awaitExec waits for the child's exec, and returns the reason if a step has failed. It returns
// nil if the child runs its program, or has been killed.
func (c *child) awaitExec() *initmsg.StartError {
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
	switch step := c.steps[f.call]; step {
	case stepChdir:
		return program.ChdirError(c.dir, f.errno)
	case stepExec:
		return program.ExecError(c.dir, c.program, f.errno)
	default:
		return program.Failed("%s: %v", step, f.errno)
	}
}
