package pid1

import (
	"errors"
	"fmt"
	"math"
	"os"
	"path"
	"runtime"
	"slices"
	"strings"
	"unsafe"

	"golang.org/x/sys/unix"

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
func (s spawner) spawn(program *initmsg.Program, files []*os.File) (*child, *initmsg.StartError) {
	const cgroupDir = 3
	if len(files) <= cgroupDir || len(program.Argv) == 0 {
		return nil, failed(initmsg.CodeFailed, "a malformed request")
	}
	user, err := s.userns.lookUpUser(program)
	if err != nil {
		return nil, failed(initmsg.CodeFailed, "user %q: %v", program.User, err)
	}
	file, failure := lookPath(program, s.userns != nil)
	if failure != nil {
		return nil, failure
	}
	paths := []string{file, program.Dir}
	if hasNUL(paths) || hasNUL(program.Argv) || hasNUL(program.Env) {
		return nil, failed(initmsg.CodeFailed, "a NUL byte in an argument or a variable")
	}
	script, err := newScript(sizeOfList(paths) + sizeOfList(program.Argv) + sizeOfList(program.Env) + len(s.filter)*unix.SizeofSockFilter)
	if err != nil {
		return nil, failed(initmsg.CodeFailed, "%v", err)
	}
	defer script.free()

	var pipe [2]int
	if err := unix.Pipe2(pipe[:], unix.O_CLOEXEC); err != nil {
		return nil, failed(initmsg.CodeFailed, "pipe: %v", err)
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
	if program.Terminal {
		script.add("take the terminal", unix.SYS_IOCTL, 0, unix.TIOCSCTTY)
	}
	s.becomeWorkload(script, user)
	// Close init's descriptors now, since close-on-exec is too late: the caller chooses the working
	// directory and the program, and a path through /proc/self/fd would lead to the host's cgroups.
	script.add("close_range", unix.SYS_CLOSE_RANGE, uintptr(unix.Stderr+1), w-1)
	script.add("close_range", unix.SYS_CLOSE_RANGE, w+1, math.MaxUint32)
	script.add(stepChdir, unix.SYS_CHDIR, pointerTo(script, []byte(program.Dir)...))
	// After the chdir, since the workspace may be closed to that user.
	s.userns.becomeUser(script, user, files[:cgroupDir])
	script.add("unblock signals", unix.SYS_RT_SIGPROCMASK, unix.SIG_SETMASK, pointerTo(script, uint64(0)), 0, sigsetSize)
	script.add(stepExec, unix.SYS_EXECVE, pointerTo(script, []byte(file)...), pointerToList(script, program.Argv), pointerToList(script, program.Env))

	pid, err := s.forkInto(script, files[cgroupDir], pipe[1])
	runtime.KeepAlive(files)
	if err != nil {
		_ = unix.Close(r)
		if errors.Is(err, unix.EAGAIN) {
			return nil, failed(initmsg.CodeFailed, "cannot fork: the sandbox is at its limit of processes")
		}
		return nil, failed(initmsg.CodeFailed, "cannot fork: %v", err)
	}
	return &child{pid: pid, failures: r, steps: script.names, program: file, dir: program.Dir}, nil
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
	switch step := c.steps[f.call]; {
	case step == stepChdir && f.errno == unix.ENOENT:
		return failed(initmsg.CodeFailed, "working directory %q: %v; create it first, or mount it if it is the host's", c.dir, f.errno)
	case step == stepChdir:
		return failed(initmsg.CodeFailed, "working directory %q: %v", c.dir, f.errno)
	case step != stepExec:
		return failed(initmsg.CodeFailed, "%s: %v", step, f.errno)
	case f.errno != unix.ENOENT:
		return failed(initmsg.CodeNotExecutable, "%q: %v", c.program, f.errno)
	}
	return failed(initmsg.CodeNotFound, "%q: %s", c.program, whatIsMissing(within(c.dir, c.program)))
}

// whatIsMissing explains an ENOENT from exec: the program, the target of its link, or its
// interpreter is absent.
func whatIsMissing(program string) string {
	if _, err := os.Stat(program); err != nil {
		if target, err := os.Readlink(program); err == nil {
			return fmt.Sprintf("it is a link to %q, which is not in the sandbox", target)
		}
		return "no such file in the sandbox"
	}
	// The kernel reads at most 256 bytes of a script's #! line.
	var head [256]byte
	n := 0
	if fd, err := unix.Open(program, unix.O_RDONLY|unix.O_NONBLOCK|unix.O_NOCTTY|unix.O_CLOEXEC, 0); err == nil {
		n, _ = unix.Pread(fd, head[:], 0)
		_ = unix.Close(fd)
	}
	line, isScript := strings.CutPrefix(string(head[:max(n, 0)]), "#!")
	if words := strings.FieldsFunc(line, func(r rune) bool { return r == ' ' || r == '\t' || r == '\n' }); isScript && len(words) > 0 {
		return fmt.Sprintf("its interpreter is not in the sandbox: %q", words[0])
	}
	return "its interpreter is not in the sandbox"
}

// lookPath finds a program as a shell would, in the command's own PATH. hasUsers says that the
// command may have rights that init lacks, so that only its exec can tell what it may run.
func lookPath(program *initmsg.Program, hasUsers bool) (string, *initmsg.StartError) {
	name := string(program.Argv[0])
	if strings.Contains(name, "/") {
		return name, nil
	}
	var search, notExecutable, unseen string
	for _, variable := range program.Env {
		if value, ok := strings.CutPrefix(variable, "PATH="); ok {
			search = value
		}
	}
	for dir := range strings.SplitSeq(search, ":") {
		file := within(program.Dir, path.Join(dir, name))
		var stat unix.Stat_t
		err := unix.Stat(file, &stat)
		if hasUsers && unseen == "" && errors.Is(err, unix.EACCES) {
			unseen = file
		}
		if err != nil || stat.Mode&unix.S_IFMT == unix.S_IFDIR {
			continue
		}
		if hasUsers && stat.Mode&0o111 != 0 || unix.Faccessat2(unix.AT_FDCWD, file, unix.X_OK, unix.AT_EACCESS) == nil {
			return file, nil
		}
		notExecutable = file
	}
	if unseen != "" {
		return unseen, nil
	}
	if notExecutable != "" {
		return "", failed(initmsg.CodeNotExecutable, "%q: %v", notExecutable, unix.EACCES)
	}
	return "", failed(initmsg.CodeNotFound, "%q: not found in the sandbox's PATH", name)
}

func within(dir, file string) string {
	if path.IsAbs(file) {
		return file
	}
	return dir + "/" + file
}

func failed(code int, format string, args ...any) *initmsg.StartError {
	return &initmsg.StartError{Code: code, Message: initmsg.Shorten(fmt.Sprintf(format, args...))}
}
