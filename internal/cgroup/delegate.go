package cgroup

import (
	"errors"
	"fmt"
	"io/fs"
	"os"
	"slices"
	"strconv"
	"strings"

	"golang.org/x/sys/unix"
)

// SupervisorGroup names the leaf that the supervisor moves into on v2, where a
// group cannot both hold processes and give controllers to its children.
//
// Starting the supervisor in a group of this name (with systemd,
// DelegateSubgroup=cordon.supervisor) hands it the parent group. That is how a
// supervisor returns to a group whose controllers its predecessor enabled, and how it
// runs beside other processes.
const SupervisorGroup = "cordon.supervisor"

// thisProcess is the pid that, written to cgroup.procs, means the writing process.
const thisProcess = 0

const delegationRemedy = "run it in a systemd unit with Delegate=yes, under `systemd-run --scope -p Delegate=yes`, " +
	"or as the only process of a container whose cgroup tree is writable"

// delegate makes the v2 controllers available to the children of own, and
// reports whether this process had to move into SupervisorGroup for that.
func delegate(own Group) (moved bool, err error) {
	controllers := own.V2Controllers()
	if len(controllers) == 0 {
		return false, nil
	}
	available, err := manager(own.Unified).Controllers()
	if err != nil {
		return false, err
	}
	for _, controller := range controllers {
		if !slices.Contains(available, controller) {
			return false, fmt.Errorf("%w: the %s controller is not delegated to the supervisor's cgroup %s; %s",
				ErrUnsupported, controller, own.Unified, delegationRemedy)
		}
	}
	if moved, err = vacate(own); err != nil {
		return false, err
	}
	if err := own.enable(controllers...); err != nil {
		err = fmt.Errorf("%w: enable controllers: %w; %s", ErrUnsupported, err, delegationRemedy)
		if moved {
			err = errors.Join(err, undelegate(own))
		}
		return false, err
	}
	return moved, nil
}

// vacate moves this process from own into SupervisorGroup, if own must be empty. It moves no other.
func vacate(own Group) (moved bool, err error) {
	procs, err := own.occupants()
	if err != nil || procs == "" {
		return false, err
	}
	self := strconv.Itoa(os.Getpid())
	for pid := range strings.FieldsSeq(procs) {
		if pid != self {
			return false, fmt.Errorf("%w: other processes share the supervisor's cgroup %s, so cgroup v2 allows no limits beneath it; %s",
				ErrUnsupported, own.Unified, delegationRemedy)
		}
	}
	leaf := own.Child(SupervisorGroup).Unified
	if err := mkdir(leaf, 0o755); err != nil && !errors.Is(err, fs.ErrExist) {
		return false, explainDenial(err)
	}
	if err := manager(leaf).AddProc(thisProcess); err != nil {
		return false, errors.Join(explainDenial(err), rmdir(leaf))
	}
	return true, nil
}

// undelegate undoes delegate, unless something else has come to rely on it.
func undelegate(own Group) error {
	names, err := children(own.Unified)
	if err != nil || !slices.Equal(names, []string{SupervisorGroup}) {
		return err
	}
	leaf := own.Unified + "/" + SupervisorGroup
	if procs, err := read(leaf + "/cgroup.procs"); err != nil || procs != strconv.Itoa(os.Getpid()) {
		return err
	}
	return own.restore()
}

// borrowedMark names an empty group whose presence says that Borrow moved the processes,
// and GiveBack must move them back. The last borrower to leave may not be the first that came.
const borrowedMark = "cordon.borrowed"

// Exists reports whether g is there in any hierarchy.
func (g Group) Exists() bool { return slices.ContainsFunc(g.Dirs(), exists) }

// Occupied reports whether processes in g keep it from giving v2 controllers to its children.
func (g Group) Occupied() (bool, error) {
	procs, err := g.occupants()
	return procs != "", err
}

// occupants returns the pids in g itself, one a line, if g must be empty.
func (g Group) occupants() (string, error) {
	if !g.mustBeEmpty() {
		return "", nil
	}
	return read(g.Unified + "/cgroup.procs")
}

// mustBeEmpty reports whether g may hold no process while its children have v2 controllers.
// The machine's root group is exempt. Unlike the root of a cgroup namespace, it has no cgroup.type.
func (g Group) mustBeEmpty() bool {
	return len(g.V2Controllers()) > 0 && exists(g.Unified+"/cgroup.type")
}

// Borrow lets g give v2 controllers to sandboxes beneath it, by moving g's processes into
// [SupervisorGroup], where g's own limits still bind them. The last borrower to call giveBack puts
// them back. It is for a group that no service manager looks after, since one would take the
// controllers away again.
func (g Group) Borrow() (giveBack func() error, err error) {
	lock, err := g.lockBorrowers(unix.LOCK_SH)
	if lock == nil {
		return func() error { return nil }, explainDenial(err)
	}
	giveBack = func() error {
		// A child between fork and exec shares the descriptor, so closing might not unlock.
		return errors.Join(unix.Flock(int(lock.Fd()), unix.LOCK_UN), lock.Close(), g.GiveBack())
	}
	occupied, err := g.Occupied()
	if occupied {
		if err = mkdir(g.Unified+"/"+borrowedMark, 0o700); err == nil || errors.Is(err, fs.ErrExist) {
			err = g.evacuate()
		}
	}
	if err != nil {
		return nil, errors.Join(explainDenial(err), giveBack())
	}
	return giveBack, nil
}

// GiveBack undoes Borrow, even if the borrower has died. It does nothing while another borrower
// holds the lock, or a supervisor's group remains beneath g.
func (g Group) GiveBack() error {
	if !exists(g.Unified + "/" + borrowedMark) {
		return nil
	}
	lock, err := g.lockBorrowers(unix.LOCK_EX | unix.LOCK_NB)
	if errors.Is(err, unix.EWOULDBLOCK) {
		return nil
	}
	if lock == nil {
		return err
	}
	defer lock.Close()
	names, err := children(g.Unified)
	if err != nil || slices.ContainsFunc(names, func(name string) bool { return strings.HasPrefix(name, "cordon-") }) {
		return err
	}
	if err := g.restore(); err != nil {
		return err
	}
	return rmdir(g.Unified + "/" + borrowedMark)
}

// lockBorrowers takes the lock that each borrower holds shared, or returns nil for a group
// that never needs borrowing. The lock is on cgroup.kill because only the group's owner can open that.
func (g Group) lockBorrowers(how int) (*os.File, error) {
	if !g.mustBeEmpty() {
		return nil, nil
	}
	lock, err := os.OpenFile(g.Unified+"/cgroup.kill", os.O_WRONLY, 0)
	if err != nil {
		return nil, err
	}
	if err := unix.Flock(int(lock.Fd()), how); err != nil {
		return nil, errors.Join(pathError("lock", lock.Name(), err), lock.Close())
	}
	return lock, nil
}

// evacuate moves every process of g into SupervisorGroup, and enables the controllers.
func (g Group) evacuate() error {
	leaf := g.Unified + "/" + SupervisorGroup
	if err := mkdir(leaf, 0o755); err != nil && !errors.Is(err, fs.ErrExist) {
		return err
	}
	err := drain(g.Unified, leaf, func() error { return g.enable(g.V2Controllers()...) })
	if errors.Is(err, unix.ENOENT) {
		return fmt.Errorf("%w: the cgroup %s lacks one of the controllers %s; enable them in its parent's cgroup.subtree_control",
			ErrUnsupported, g.Unified, strings.Join(g.V2Controllers(), ", "))
	}
	return err
}

// restore disables the controllers, moves SupervisorGroup's processes back into g, and removes it.
func (g Group) restore() error {
	if err := write(g.Unified+"/cgroup.subtree_control", "-"+strings.Join(g.V2Controllers(), " -")); err != nil {
		return err
	}
	leaf := g.Child(SupervisorGroup).Unified
	return drain(leaf, g.Unified, func() error { return rmdir(leaf) })
}

// drain moves all processes from one group to another, and calls needsEmpty. It repeats while
// that fails with EBUSY, since a process that forks while it is being moved leaves a child behind.
func drain(from, to string, needsEmpty func() error) (err error) {
	const attempts = 1000
	for range attempts {
		procs, readErr := read(from + "/cgroup.procs")
		if readErr != nil && !gone(readErr) {
			return readErr
		}
		for line := range strings.FieldsSeq(procs) {
			pid, _ := strconv.ParseUint(line, 10, 64)
			if pid == 0 {
				return fmt.Errorf("%w: the cgroup %s holds processes of another pid namespace; %s", ErrUnsupported, from, delegationRemedy)
			}
			if err := manager(to).AddProc(pid); err != nil && !errors.Is(err, unix.ESRCH) {
				return err
			}
		}
		if err = needsEmpty(); !errors.Is(err, unix.EBUSY) {
			break
		}
	}
	return err
}
