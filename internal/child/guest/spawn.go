package guest

import (
	"cmp"
	"errors"
	"fmt"
	"os"
	"runtime"
	"slices"
	"sync"
	"syscall"

	"golang.org/x/sys/unix"

	"github.com/cordon/cordon/internal/child/program"
	"github.com/cordon/cordon/internal/model/account"
	"github.com/cordon/cordon/internal/model/guestmsg"
	"github.com/cordon/cordon/internal/model/initmsg"
)

// spawner starts processes and reaps them. It forks on a thread of its own, from which they inherit
// their bounding set and their working directory.
type spawner struct {
	user account.User
	work chan func()

	// mu is held from a fork until its child is listed.
	mu      sync.Mutex
	waiting map[int]func(unix.WaitStatus, *unix.Rusage)
	// forks counts the forks. idleAfter is that count when there was last no child. forked is signalled at each.
	forks, idleAfter uint64
	forked           sync.Cond
}

func newSpawner(setup *guestmsg.Setup) (*spawner, error) {
	s := &spawner{user: setup.User, work: make(chan func()), waiting: map[int]func(unix.WaitStatus, *unix.Rusage){}}
	s.forked.L = &s.mu
	go func() {
		runtime.LockOSThread()
		for fn := range s.work {
			fn()
		}
	}()
	var err error
	if s.do(func() { err = s.prepareThread(setup.Capabilities) }); err != nil {
		return nil, fmt.Errorf("confine the commands: %w", err)
	}
	go s.reap()
	return s, nil
}

// do runs fn on the spawner's thread.
func (s *spawner) do(fn func()) {
	done := make(chan struct{})
	s.work <- func() {
		defer close(done)
		fn()
	}
	<-done
}

// prepareThread bounds what the calling thread's children have after their exec. The thread keeps its own capabilities.
func (s *spawner) prepareThread(capabilities uint64) error {
	err := unix.Unshare(unix.CLONE_FS)
	if s.user.UID != 0 {
		err, capabilities = errors.Join(err, unix.Prctl(unix.PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0)), 0
	}
	for capability := range uintptr(unix.CAP_LAST_CAP + 1) {
		if capabilities>>capability&1 != 0 {
			continue
		}
		if dropErr := unix.Prctl(unix.PR_CAPBSET_DROP, capability, 0, 0, 0); !errors.Is(dropErr, unix.EINVAL) {
			err = errors.Join(err, dropErr)
		}
	}
	header, held := unix.CapUserHeader{Version: unix.LINUX_CAPABILITY_VERSION_3}, [2]unix.CapUserData{}
	err = errors.Join(err, unix.Capget(&header, &held[0]))
	held[0].Inheritable, held[1].Inheritable = 0, 0
	// Package unix changes the groups of this thread alone.
	return errors.Join(err, unix.Capset(&header, &held[0]), unix.Setgroups(append([]int{s.user.GID}, s.user.Groups...)))
}

// showCPUs has later commands see no more than n processors, or all if n is 0. Runtimes size their
// pools by that, since they find no cgroup. In gVisor an affinity binds nothing on the host.
func (s *spawner) showCPUs(n int) (err error) {
	var set unix.CPUSet
	for cpu := range min(cmp.Or(n, runtime.NumCPU()), runtime.NumCPU()) {
		set.Set(cpu)
	}
	s.do(func() { err = unix.SchedSetaffinity(0, &set) })
	return os.NewSyscallError("sched_setaffinity", err)
}

// asWorkload runs fn, on the spawner's thread, with the workload's access to files.
func (s *spawner) asWorkload(fn func()) {
	const keep = ^uintptr(0)
	become := func(uid int) {
		if _, _, errno := unix.RawSyscall(unix.SYS_SETRESUID, keep, uintptr(uid), keep); errno != 0 {
			panic(os.NewSyscallError("setresuid", errno))
		}
	}
	become(s.user.UID)
	defer become(0)
	fn()
}

// enter changes the working directory. It refuses a cgroup, which /proc/self/fd would lead to among the guest's own.
func enter(dir string) error {
	var filesystem unix.Statfs_t
	if err := unix.Chdir(dir); err != nil {
		return err
	}
	if unix.Statfs(".", &filesystem) == nil && filesystem.Type == unix.CGROUP_SUPER_MAGIC {
		return unix.EACCES
	}
	return nil
}

func credential(user account.User) *syscall.Credential {
	c := &syscall.Credential{Uid: uint32(user.UID), Gid: uint32(user.GID)} //nolint:gosec // They are ids.
	for _, gid := range user.Groups {
		c.Groups = append(c.Groups, uint32(gid)) //nolint:gosec // Likewise.
	}
	return c
}

// command starts a program in a group, on the descriptors stdio. It calls exited when the program has ended.
func (s *spawner) command(p *initmsg.Program, stdio [3]int, g *group, exited func(unix.WaitStatus, *unix.Rusage)) (pid int, failure *initmsg.StartError) {
	user, isRoot := s.user, s.user.UID == 0
	if id, err := program.LookUpUser(p, isRoot); err != nil {
		return 0, program.Failed("user %q: %v", p.User, err)
	} else if id != nil {
		user = account.User{UID: int(id.UID), GID: int(id.GID), Groups: slices.Clone(s.user.Groups)}
		for _, gid := range id.Groups {
			user.Groups = append(user.Groups, int(gid))
		}
		user.Groups = slices.Compact(slices.Sorted(slices.Values(user.Groups)))
	}
	attributes := &syscall.ProcAttr{Env: p.Env, Sys: &syscall.SysProcAttr{Setsid: true, Setctty: p.Terminal, Credential: credential(user)}}
	for _, fd := range stdio {
		_ = unix.Fchown(fd, user.UID, user.GID) // Without it the command cannot open /dev/stdout, but can still write.
		attributes.Files = append(attributes.Files, uintptr(fd))
	}
	var argv []string
	for _, arg := range p.Argv {
		argv = append(argv, string(arg))
	}
	s.do(func() {
		defer unix.Chdir("/") //nolint:errcheck // The thread would only keep a directory in use.
		var file string
		// As the sandbox's own user, since the workspace may be closed to another.
		s.asWorkload(func() {
			if file, failure = program.LookPath(p, isRoot); failure != nil {
				return
			}
			if err := enter(p.Dir); err != nil {
				failure = program.ChdirError(p.Dir, err)
			}
		})
		if failure != nil {
			return
		}
		var execErr error
		switch err := g.within(func() { pid, execErr = s.fork(file, argv, attributes, exited) }); {
		case errors.Is(err, unix.EAGAIN) || errors.Is(execErr, unix.EAGAIN):
			failure = program.ForkError(unix.EAGAIN)
		case err != nil:
			failure = program.Failed("join a cgroup: %v", err)
		case execErr != nil:
			s.asWorkload(func() { failure = program.ExecError(p.Dir, file, execErr) })
		}
	})
	return pid, failure
}

// fork starts a program, and calls exited when it has ended.
func (s *spawner) fork(file string, argv []string, attributes *syscall.ProcAttr, exited func(unix.WaitStatus, *unix.Rusage)) (int, error) {
	s.mu.Lock()
	defer s.mu.Unlock()
	pid, err := syscall.ForkExec(file, argv, attributes)
	if err == nil {
		s.waiting[pid] = exited
		s.forks++
		s.forked.Broadcast()
	}
	return pid, err
}

// awaitChildren waits while the guest is the only process, and returns the count of forks.
func (s *spawner) awaitChildren() uint64 {
	s.mu.Lock()
	defer s.mu.Unlock()
	for s.forks == s.idleAfter {
		s.forked.Wait()
	}
	return s.forks
}

// reap collects every process that ends, orphans too.
func (s *spawner) reap() {
	for {
		var status unix.WaitStatus
		var usage unix.Rusage
		forks := s.awaitChildren()
		pid, err := unix.Wait4(-1, &status, unix.WALL, &usage)
		if errors.Is(err, unix.ECHILD) {
			s.mu.Lock()
			s.idleAfter = forks
			s.mu.Unlock()
		}
		// A child that asked to be traced by its parent reports stops too.
		if err != nil || !status.Exited() && !status.Signaled() {
			continue
		}
		s.mu.Lock()
		exited := s.waiting[pid]
		delete(s.waiting, pid)
		s.mu.Unlock()
		if exited != nil {
			go exited(status, &usage)
		}
	}
}
