package cgroup

import (
	"errors"
	"fmt"
	"io/fs"
	"os"
	"slices"
	"strconv"
	"strings"
)

// SupervisorGroup names the leaf that the supervisor moves into on v2, where a
// group cannot both hold processes and give controllers to its children.
//
// Starting the supervisor in a group of this name (with systemd,
// DelegateSubgroup=cordon.supervisor) hands it the parent group. That is how a
// supervisor returns to a group that its predecessor left divided, and how it
// runs beside other processes.
const SupervisorGroup = "cordon.supervisor"

const delegationRemedy = "run it in a systemd unit with Delegate=yes, under `systemd-run --scope -p Delegate=yes`, " +
	"or as the only process of a container whose cgroup tree is writable"

// delegate makes the v2 controllers available to the children of own, and
// reports whether this process had to move into SupervisorGroup for that.
func delegate(own Group) (moved bool, err error) {
	controllers := own.V2Controllers()
	if len(controllers) == 0 {
		return false, nil
	}
	available, err := read(own.Unified + "/cgroup.controllers")
	if err != nil {
		return false, err
	}
	for _, controller := range controllers {
		if !slices.Contains(strings.Fields(available), controller) {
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
			err = errors.Join(err, reoccupy(own))
		}
		return false, err
	}
	return moved, nil
}

// vacate moves this process from own into SupervisorGroup, if it is in the way.
func vacate(own Group) (moved bool, err error) {
	// The machine's root group is exempt from the rule. Unlike the root of a
	// cgroup namespace, it has no cgroup.type.
	if !exists(own.Unified + "/cgroup.type") {
		return false, nil
	}
	procs, err := read(own.Unified + "/cgroup.procs")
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
	leaf := own.Unified + "/" + SupervisorGroup
	if err := mkdir(leaf, 0o755); err != nil && !errors.Is(err, fs.ErrExist) {
		return false, explainDenial(err)
	}
	if err := write(leaf+"/cgroup.procs", "0"); err != nil {
		return false, errors.Join(explainDenial(err), rmdir(leaf))
	}
	return true, nil
}

// reoccupy undoes delegate, unless something else has come to rely on it.
func reoccupy(own Group) error {
	names, err := children(own.Unified)
	if err != nil || !slices.Equal(names, []string{SupervisorGroup}) {
		return err
	}
	leaf := own.Unified + "/" + SupervisorGroup
	if procs, err := read(leaf + "/cgroup.procs"); err != nil || procs != strconv.Itoa(os.Getpid()) {
		return err
	}
	if err := write(own.Unified+"/cgroup.subtree_control", "-"+strings.Join(own.V2Controllers(), " -")); err != nil {
		return err
	}
	if err := write(own.Unified+"/cgroup.procs", "0"); err != nil {
		return err
	}
	return rmdir(leaf)
}
