package pid1

import (
	"errors"
	"fmt"
	"os"
	"slices"
	"strconv"

	"golang.org/x/sys/unix"

	"github.com/cordon/cordon/internal/child/setid"
	"github.com/cordon/cordon/internal/model/account"
	"github.com/cordon/cordon/internal/model/passwd"
	"github.com/cordon/cordon/internal/model/refusal"
)

// userNamespace is the user namespace in which a sandbox's commands are root.
type userNamespace struct {
	fd uintptr
	// owner is init's real uid, which owns the namespace. A child of init can enter only
	// under that uid, and no process of the caller's can ever take it.
	owner          uintptr
	lastCapability uintptr
	// root has the host's ids of the namespace's root.
	root account.User
	// capabilities are those of a command.
	capabilities uint64
}

func keepUserNamespace(file *os.File, root account.User, capabilities uint64) (*userNamespace, error) {
	fd, err := unix.FcntlInt(file.Fd(), unix.F_DUPFD_CLOEXEC, 0)
	if err != nil {
		return nil, os.NewSyscallError("dup", err)
	}
	ns := &userNamespace{fd: uintptr(fd), owner: uintptr(root.RealUID), root: root, capabilities: capabilities}
	for unix.Prctl(unix.PR_CAPBSET_READ, ns.lastCapability+1, 0, 0, 0) == nil {
		ns.lastCapability++
	}
	return ns, nil
}

// contains reports whether a thread is in the commands' user namespace, and not in one that they
// have made. ns is nil if that is init's.
func (ns *userNamespace) contains(proc, tid int) bool {
	ours := "thread-self/ns/user"
	if ns != nil {
		ours = "thread-self/fd/" + strconv.Itoa(int(ns.fd))
	}
	var a, b unix.Stat_t
	return unix.Fstatat(proc, ours, &a, 0) == nil && unix.Fstatat(proc, strconv.Itoa(tid)+"/ns/user", &b, 0) == nil && a.Dev == b.Dev && a.Ino == b.Ino
}

// uidInside converts a uid of the host's.
func (ns *userNamespace) uidInside(uid int) uintptr {
	if uid == ns.root.UID {
		return 0
	}
	return uintptr(uid) - ns.owner
}

// gidInside converts a gid of the host's.
func (ns *userNamespace) gidInside(gid int) uint32 {
	others, _ := ns.root.OtherGroups()
	if n := slices.Index(others, gid); n >= 0 {
		return uint32(account.FirstGroup + n) //nolint:gosec // It is small.
	} else if gid == ns.root.GID {
		return 0
	}
	return uint32(gid - ns.root.RealUID) //nolint:gosec // It is in the block.
}

// setGroups adds the call that gives a child of init groups, beside those of the sandbox's owner. If
// the owner has too many, no groups can change.
func (ns *userNamespace) setGroups(script *script, groups []uint32) {
	if kept := ns.root.GroupsInside(); kept != nil {
		groups = slices.Compact(slices.Sorted(slices.Values(append(kept, groups...))))
		script.add("setgroups", unix.SYS_SETGROUPS, uintptr(len(groups))|refusal.Approved<<32, pointerTo(script, groups...))
	}
}

// enter adds the calls by which a child of init enters the namespace. That grants it every
// capability there, and refills its bounding set.
func (ns *userNamespace) enter(script *script) {
	script.add("setresuid", unix.SYS_SETRESUID, ns.owner, ns.owner, ns.owner)
	script.add("enter the user namespace", unix.SYS_SETNS, ns.fd, unix.CLONE_NEWUSER)
}

// setCapabilities adds the last calls of a change of credentials.
func setCapabilities(script *script, set uint64) {
	// A change of uid resets the dumpable flag to fs.suid_dumpable. Clear it before capset lets
	// the workload trace the child, which still has init's descriptors.
	script.add("refuse debuggers", unix.SYS_PRCTL, unix.PR_SET_DUMPABLE, 0)
	low, high := uint32(set), uint32(set>>32) //nolint:gosec // They are its halves.
	script.add("capset", unix.SYS_CAPSET,
		pointerTo(script, unix.CapUserHeader{Version: unix.LINUX_CAPABILITY_VERSION_3}),
		pointerTo(script, [2]unix.CapUserData{{Effective: low, Permitted: low}, {Effective: high, Permitted: high}}))
}

// actAs adds the calls by which a child of init takes a thread's rights over files.
func (ns *userNamespace) actAs(script *script, as *setid.Credentials) {
	ns.enter(script)
	var groups []uint32
	for _, gid := range as.Groups {
		groups = append(groups, ns.gidInside(gid))
	}
	ns.setGroups(script, groups)
	script.add("setfsgid", unix.SYS_SETFSGID, uintptr(ns.gidInside(as.GID)))
	script.add("setfsuid", unix.SYS_SETFSUID, ns.uidInside(as.UID))
	setCapabilities(script, as.Capabilities)
}

// becomeWorkload adds the calls by which a child of init takes a command's ids and filter. For a
// command with a user of its own, those are root's ids and that user's groups.
func (s spawner) becomeWorkload(script *script, user *passwd.Identity) {
	ns := s.userns
	if s.runtime != nil {
		s.runtime.enter(script)
	} else if ns == nil {
		script.add("setresuid", unix.SYS_SETRESUID, s.uid, s.uid, s.uid)
	} else if ns.enter(script); user != nil {
		ns.setGroups(script, user.Groups)
	}
	// Without no_new_privs this takes CAP_SYS_ADMIN, which is about to go.
	s.addFilter(script)
	if ns == nil {
		return
	}
	for capability := range ns.lastCapability + 1 {
		if ns.capabilities>>capability&1 == 0 {
			script.add("shrink the bounding set", unix.SYS_PRCTL, unix.PR_CAPBSET_DROP, capability)
		}
	}
	script.add("become root", unix.SYS_SETRESUID, 0, 0, 0)
	setCapabilities(script, ns.capabilities)
}

// addFilter adds the call that installs the spawner's filter.
func (s spawner) addFilter(script *script) {
	filter := sockFprog{uint16(len(s.filter)), pointerTo(script, s.filter...)} //nolint:gosec // It came from a uint16.
	script.add("seccomp", unix.SYS_SECCOMP, unix.SECCOMP_SET_MODE_FILTER, 0, pointerTo(script, filter))
}

// probe returns the pid of a child that took a command's credentials and exited. Until the child
// is reaped, the supervisor can read those credentials in /proc.
func (s spawner) probe() (int, error) {
	script, err := newScript(len(s.filter) * unix.SizeofSockFilter)
	if err != nil {
		return 0, err
	}
	defer script.free()
	s.becomeWorkload(script, nil)
	script.add("exit", unix.SYS_EXIT_GROUP, 0)
	var pipe [2]int
	if err := unix.Pipe2(pipe[:], unix.O_CLOEXEC); err != nil {
		return 0, os.NewSyscallError("pipe", err)
	}
	r, w := pipe[0], pipe[1]
	pid, err := script.fork(cloneArgs{}, w)
	_ = unix.Close(w)
	if err != nil {
		return 0, errors.Join(fmt.Errorf("fork: %w", err), unix.Close(r))
	}
	// Wait for the child to exit, without reaping it: only then are its credentials final.
	defer unix.Waitid(unix.P_PID, pid, nil, unix.WEXITED|unix.WNOWAIT, nil) //nolint:errcheck // The supervisor notices if it is gone.
	if failure := (&child{failures: r, steps: script.names}).awaitExec(); failure != nil {
		return 0, failure
	}
	return pid, nil
}
