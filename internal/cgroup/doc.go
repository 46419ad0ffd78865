// Package cgroup limits, measures, freezes and kills the processes of
// sandboxes. It runs in the supervisor, as root, and writes only within the
// control group that the supervisor was started in.
//
// Two layouts are supported: cgroup v2 alone, and hybrid, where controllers
// live in v1 hierarchies. Both use the v2 tree to know which processes belong
// to whom, since only it can kill a group atomically and report it empty.
//
//	cordon.supervisor/    the supervisor itself, where v2 requires it to move
//	cordon-<instance>/    mode 0700, which hides the files chowned below
//	    <sandbox>/        init's limits; made before the owner is known
//	        init/         in the v2 tree only
//	    <uid>.work/       limits on all of one owner's commands
//	        <sandbox>/    the sandbox's limits
//	            cmd-<n>/  one per command; in the v2 tree and the memory hierarchy
//	    <uid>.helpers/    limits on all its gateways and helpers
//	        <sandbox>/    made on first use
//	            gateway/  limits of its own
//	            jobs/
//	        job-<name>/   a helper that needs no running sandbox
//
// Processes are born in their groups (see [Placement]). Migrating one takes a
// system-wide lock that costs milliseconds, and would let it run unlimited first.
//
// containerd/cgroups finds this process's groups, lists controllers, moves processes and
// writes limits. It is not used for the rest. Creating a group with it enables controllers in
// every ancestor. Its statistics report an unreadable counter as zero. Its listing of processes
// fails if a child group is removed meanwhile. Its Kill does not wait, its Freeze has no
// timeout, and its Delete sleeps 10 ms on a busy group.
//
// Every method is safe for concurrent use. A sandbox holds no descriptor and no
// goroutine between calls.
package cgroup

import "errors"

// ErrUnsupported is wrapped by every error that means this host cannot do what
// was asked, as opposed to this attempt having failed.
var ErrUnsupported = errors.New("unsupported on this host")

// ErrKilled is the error for placing a process in a sandbox after Kill or
// Destroy was called, and for freezing or thawing a destroyed one.
var ErrKilled = errors.New("the sandbox has been killed")
