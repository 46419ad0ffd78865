package cgroup

import (
	"errors"
	"fmt"
	"io/fs"
	"os"
	"slices"
	"sync"
	"time"

	"golang.org/x/sys/unix"

	"github.com/cordon/cordon/internal/model/rootplan"
	"github.com/cordon/cordon/internal/process/flock"
)

// reapTimeout bounds the kills in calls that take no context. Only a process
// stuck in the kernel makes one last that long.
const reapTimeout = 30 * time.Second

// Root is the group that holds all the sandboxes of one supervisor.
type Root struct {
	own   Group
	group Group
	features
	owners      ownerGroups
	hierarchies []rootplan.Cgroup

	mu    sync.Mutex
	lock  *os.File // nil once closed
	moved bool     // this process left own for SupervisorGroup
}

// features are the cgroup properties that vary between hosts, even with the same layout.
type features struct {
	swapAccounting bool
	cpuQuota       bool
	// localOOMKills means that a kill is counted only in the victim's group,
	// and not in its ancestors too.
	localOOMKills bool
}

// ReopenIn creates or opens the group of a supervisor instance, beneath the group at the
// path parent or, if that is empty, beneath this process's own. It fails if another
// supervisor of the instance is running, and leaves what it finds to Sweep and AdoptSandbox.
//
// earlier is the previous supervisor's Group. If processes are left in that group it is used again,
// wherever this process runs, since moving them would leave their memory charges behind.
func ReopenIn(parent, instance string, earlier Group) (*Root, error) {
	if err := checkName("instance", instance); err != nil {
		return nil, err
	}
	own, unified, err := findParent(parent)
	if err != nil {
		return nil, err
	}
	r := &Root{own: own, group: own.Child("cordon-" + instance)}
	if earlier != r.group && earlier.inUse("cordon-"+instance) {
		r.group = earlier
	} else if r.moved, err = delegate(own); err != nil {
		return nil, err
	}
	if err := r.acquire(); err != nil {
		return nil, errors.Join(err, r.moveBack())
	}
	if err := r.prepare(); err != nil {
		return nil, errors.Join(err, r.Close())
	}
	if r.hierarchies, err = findHierarchies(r.group); err != nil {
		return nil, errors.Join(err, r.Close())
	}
	r.features = features{
		swapAccounting: exists(r.group.swapLimitFile()),
		cpuQuota:       exists(r.group.CPU+"/cpu.max") || exists(r.group.CPU+"/cpu.cfs_quota_us"),
		localOOMKills:  !own.memoryOnV2() || hasOption(unified.VFSOptions, "memory_localevents"),
	}
	return r, nil
}

// acquire creates and locks the v2 directory. Without the lock, a second supervisor would mistake
// the first one's live sandboxes for leftovers.
func (r *Root) acquire() error {
	if err := makePrivate(r.group.Unified); err != nil {
		return err
	}
	lock, err := os.Open(r.group.Unified)
	if err != nil {
		return err
	}
	if err := flock.Take(lock); err != nil {
		return errors.Join(fmt.Errorf("cgroup %s is in use by another supervisor: %w", r.group.Unified, err), lock.Close())
	}
	r.lock = lock
	return nil
}

func (r *Root) prepare() error {
	if !exists(r.group.Unified + "/cgroup.kill") {
		return fmt.Errorf("%w: the kernel has no cgroup.kill; Linux 6.1 or newer is required", ErrUnsupported)
	}
	for _, dir := range r.group.V1() {
		if err := makePrivate(dir); err != nil {
			return err
		}
	}
	// To start a process in a leaf, an init needs write access to cgroup.procs in the closest
	// ancestor that it shares with the leaf, which is this group. The leaves' own files decide the rest.
	procs := r.group.Unified + "/cgroup.procs"
	if err := unix.Chmod(procs, 0o666); err != nil {
		return pathError("chmod", procs, err)
	}
	if !r.group.memoryOnV2() {
		// A disabled OOM killer is inherited, and would leave a workload at its
		// limit hanging instead of ending it.
		if err := write(r.group.Memory+"/memory.oom_control", "0"); err != nil {
			return err
		}
	}
	return r.group.enable(r.group.V2Controllers()...)
}

// makePrivate ensures that dir exists and that only root can enter it.
func makePrivate(dir string) error {
	err := mkdir(dir, 0o700)
	if errors.Is(err, fs.ErrExist) {
		err = pathError("chmod", dir, unix.Chmod(dir, 0o700))
	}
	return explainDenial(err)
}

// explainDenial adds the remedy to an error that says the tree is not writable.
func explainDenial(err error) error {
	if errors.Is(err, unix.EROFS) || errors.Is(err, fs.ErrPermission) {
		return fmt.Errorf("%w: %w; the supervisor needs root and a writable cgroup tree "+
			"(in a container, start it with --container; under systemd, set Delegate=yes and ProtectControlGroups=no)", ErrUnsupported, err)
	}
	return err
}

// Layout returns "v2" or "hybrid".
func (r *Root) Layout() string {
	if len(r.group.V1()) == 0 {
		return "v2"
	}
	return "hybrid"
}

// Close removes the instance's group and returns the supervisor to the group it
// started in. It kills nothing: sandboxes that were not destroyed are reported
// as an error and left running, for the next supervisor. Further calls do nothing.
func (r *Root) Close() error {
	r.mu.Lock()
	defer r.mu.Unlock()
	if r.lock == nil {
		return nil
	}
	// The v2 directory goes last, since it carries the lock.
	var errs []error
	for _, dir := range slices.Backward(r.group.Dirs()) {
		errs = append(errs, rmdir(dir))
	}
	// A child between fork and exec shares the descriptor, so closing it alone
	// might not release the lock.
	errs = append(errs, unix.Flock(int(r.lock.Fd()), unix.LOCK_UN), r.lock.Close(), r.moveBack())
	r.lock = nil
	return errors.Join(errs...)
}

func (r *Root) moveBack() error {
	if !r.moved {
		return nil
	}
	return undelegate(r.own)
}
