package cgroup

import (
	"errors"
	"fmt"
	"io/fs"
	"os"
	"slices"
	"strings"

	"golang.org/x/sys/unix"
)

// borrowedMark is an empty group that tells a borrowed group from one that was
// found divided. Whoever leaves last needs to know, and may not be who came first.
const borrowedMark = "cordon.borrowed"

// Exists reports whether g is there in any hierarchy.
func (g Group) Exists() bool { return slices.ContainsFunc(g.Dirs(), exists) }

// Occupied reports whether processes in g keep it from giving v2 controllers to its children.
func (g Group) Occupied() (bool, error) {
	if !g.mustBeEmpty() {
		return false, nil
	}
	procs, err := read(g.Unified + "/cgroup.procs")
	return procs != "", err
}

// mustBeEmpty is false for the machine's root group, which alone has no cgroup.type.
func (g Group) mustBeEmpty() bool {
	return len(g.V2Controllers()) > 0 && exists(g.Unified+"/cgroup.type")
}

// Borrow makes room for sandboxes beneath g by moving its processes into
// [SupervisorGroup], where g's own limits still bind them. The last borrower to
// call giveBack puts them back. It is for a group that no service manager
// looks after, since one would take the controllers away again.
func (g Group) Borrow() (giveBack func() error, err error) {
	lock, err := g.lockLoan(unix.LOCK_SH)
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
			err = g.divide()
		}
	}
	if err != nil {
		return nil, errors.Join(explainDenial(err), giveBack())
	}
	return giveBack, nil
}

// GiveBack undoes Borrow, also that of a borrower who has died. It does nothing
// while anybody uses the room that was made.
func (g Group) GiveBack() error {
	if !exists(g.Unified + "/" + borrowedMark) {
		return nil
	}
	lock, err := g.lockLoan(unix.LOCK_EX | unix.LOCK_NB)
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
	if err := write(g.Unified+"/cgroup.subtree_control", "-"+strings.Join(g.V2Controllers(), " -")); err != nil {
		return err
	}
	leaf := g.Unified + "/" + SupervisorGroup
	if err := drain(leaf, g.Unified, func() error { return rmdir(leaf) }); err != nil {
		return err
	}
	return rmdir(g.Unified + "/" + borrowedMark)
}

// lockLoan returns nil for a group that never needs borrowing. It locks
// cgroup.kill because only the group's owner can open that.
func (g Group) lockLoan(how int) (*os.File, error) {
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

// divide moves every process of g into SupervisorGroup, and enables the controllers.
func (g Group) divide() error {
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

// drain moves processes until then, which needs from to be empty, stops failing
// with EBUSY. One that forks while it is being moved leaves a child behind.
func drain(from, to string, then func() error) (err error) {
	const attempts = 1000
	for range attempts {
		procs, readErr := read(from + "/cgroup.procs")
		if readErr != nil && !gone(readErr) {
			return readErr
		}
		for pid := range strings.FieldsSeq(procs) {
			if pid == "0" {
				return fmt.Errorf("%w: the cgroup %s holds processes of another pid namespace; %s", ErrUnsupported, from, delegationRemedy)
			}
			if err := write(to+"/cgroup.procs", pid); err != nil && !errors.Is(err, unix.ESRCH) {
				return err
			}
		}
		if err = then(); !errors.Is(err, unix.EBUSY) {
			break
		}
	}
	return err
}
