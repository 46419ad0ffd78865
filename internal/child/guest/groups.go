package guest

import (
	"errors"
	"fmt"
	"io"
	"os"
	"slices"
	"strconv"
	"strings"
	"sync"
	"sync/atomic"
	"time"

	"golang.org/x/sys/unix"
)

// workGroup is the pids cgroup of all commands.
const workGroup = "cordon"

// groups are cgroups of gVisor's own, which follow version 1. Each command has one in job, which finds its
// processes, and one in cpuacct. A container runtime moves processes in the second, and knows nothing of the first.
type groups struct {
	job, cpuacct, pids hierarchy

	// most is the limit of the commands' processes and threads, or 0.
	most atomic.Uint64

	mu   sync.Mutex
	last uint64
	// lingering are the groups of forgotten commands that still had processes.
	lingering []*group
}

// hierarchy is the top directory of a mount that no path leads to.
type hierarchy int

func mountHierarchy(controller string) (hierarchy, error) {
	const anywhere = "/proc"
	if err := unix.Mount("cgroup", anywhere, "cgroup", 0, controller); err != nil {
		return -1, fmt.Errorf("mount %s: %w", controller, err)
	}
	fd, err := unix.Open(anywhere, unix.O_RDONLY|unix.O_DIRECTORY|unix.O_CLOEXEC, 0)
	return hierarchy(fd), errors.Join(err, unix.Unmount(anywhere, unix.MNT_DETACH))
}

func (h hierarchy) write(name, text string) error {
	fd, err := unix.Openat(int(h), name, unix.O_WRONLY|unix.O_CLOEXEC, 0)
	if err == nil {
		_, err = unix.Write(fd, []byte(text))
		_ = unix.Close(fd)
	}
	return os.NewSyscallError("write "+name, err)
}

// numbers returns those in a file, or none if it cannot be read.
func (h hierarchy) numbers(name string) (numbers []int) {
	fd, err := unix.Openat(int(h), name, unix.O_RDONLY|unix.O_CLOEXEC, 0)
	if err != nil {
		return nil
	}
	file := os.NewFile(uintptr(fd), name)
	defer file.Close()
	text, _ := io.ReadAll(file)
	for word := range strings.FieldsSeq(string(text)) {
		if n, err := strconv.Atoi(word); err == nil {
			numbers = append(numbers, n)
		}
	}
	return numbers
}

func (h hierarchy) number(name string) int { return append(h.numbers(name), 0)[0] }

// enter moves the calling thread, and so what it forks, to a group.
func (h hierarchy) enter(name string) error {
	return h.write(name+"/tasks", strconv.Itoa(unix.Gettid()))
}

func newGroups() (*groups, error) {
	job, jobErr := mountHierarchy("job")
	cpuacct, cpuErr := mountHierarchy("cpuacct")
	limits, pidsErr := mountHierarchy("pids")
	err := errors.Join(jobErr, cpuErr, pidsErr)
	if err == nil {
		err = unix.Mkdirat(int(limits), workGroup, 0o755)
	}
	return &groups{job: job, cpuacct: cpuacct, pids: limits}, err
}

// group holds one command and its descendants.
type group struct {
	*groups
	name string
	// terminal says that the command has one.
	terminal bool
}

func (gs *groups) add(terminal bool) (*group, error) {
	gs.mu.Lock()
	gs.last++
	g := &group{groups: gs, name: fmt.Sprint(workGroup, "-", gs.last), terminal: terminal}
	gs.mu.Unlock()
	return g, errors.Join(unix.Mkdirat(int(gs.job), g.name, 0o755), unix.Mkdirat(int(gs.cpuacct), g.name, 0o755))
}

// within runs fork with the calling thread in the group. It returns EAGAIN if no pid is left.
func (g *group) within(fork func()) error {
	free := g.freePids()
	if free <= 0 {
		return unix.EAGAIN
	}
	err := errors.Join(g.job.enter(g.name), g.cpuacct.enter(g.name), g.pids.enter(workGroup))
	// The thread takes a place in the group, which must not be the command's own.
	if err == nil && free == 1 {
		err = g.setPidsMax(g.most.Load() + 1)
		defer g.setPidsMax(g.most.Load()) //nolint:errcheck // The same write has just worked.
	}
	if err == nil {
		fork()
	}
	// If these fail, the thread stays where it is until the next command.
	_, _, _ = g.job.enter("."), g.cpuacct.enter("."), g.pids.enter(".")
	return err
}

func (g *group) processes() []int {
	return slices.DeleteFunc(g.job.numbers(g.name+"/cgroup.procs"), func(pid int) bool { return pid <= 1 })
}

// kill returns when the group has no process left.
func (g *group) kill() {
	for wait := time.Millisecond; ; wait = min(2*wait, 50*time.Millisecond) {
		pids := g.processes()
		if len(pids) == 0 {
			return
		}
		for _, pid := range pids {
			// A process group goes at one stroke, so that forks cannot outrun this.
			if leader, err := unix.Getpgid(pid); err == nil && leader > 1 {
				_ = unix.Kill(-leader, unix.SIGKILL)
			}
			_ = unix.Kill(pid, unix.SIGKILL) // It may be gone.
		}
		time.Sleep(wait)
	}
}

// release removes the group, now or at a later release, once its background jobs have ended.
func (g *group) release() {
	const triesAtOnce = 4
	g.mu.Lock()
	defer g.mu.Unlock()
	n := min(len(g.lingering), triesAtOnce)
	tried := append(slices.Clone(g.lingering[:n]), g)
	g.lingering = append(g.lingering[n:], slices.DeleteFunc(tried, (*group).remove)...)
}

func (g *group) remove() (gone bool) {
	if errors.Is(unix.Unlinkat(int(g.job), g.name, unix.AT_REMOVEDIR), unix.EBUSY) {
		return false
	}
	_ = unix.Unlinkat(int(g.cpuacct), g.name, unix.AT_REMOVEDIR) // It has no process that the first lacks.
	return true
}
