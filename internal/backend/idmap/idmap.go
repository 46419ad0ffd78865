// Package idmap makes user namespaces: those through which files are mounted
// under other owners, and the one in which a workload is root. It runs in the
// supervisor, as root. No process lives in a namespace that it returns.
package idmap

import (
	"errors"
	"fmt"
	"math"
	"math/rand/v2"
	"os"
	"slices"
	"syscall"

	"golang.org/x/sys/unix"

	"github.com/cordon/cordon/internal/model/account"
	"github.com/cordon/cordon/internal/process/ipc"
	"github.com/cordon/cordon/internal/process/osthread"
	"github.com/cordon/cordon/internal/process/reexec"
)

const role = "cordon-userns"

// A user namespace can be made only along with a process. This role is that process, and only waits.
func init() {
	reexec.Main(role, func(supervisor *ipc.Conn) error {
		_, err := supervisor.Recv(&struct{}{})
		return err
	})
}

// IDs are a uid and a gid.
type IDs struct{ UID, GID int }

type table = []syscall.SysProcIDMap

// RootAs returns a user namespace that maps uid and gid 0 to id, and every
// other id to itself.
func RootAs(id int) (*os.File, error) {
	ids := append(table{{ContainerID: 0, HostID: id, Size: 1}}, same(1, id), same(id+1, math.MaxUint32))
	return create(ids, ids)
}

// Single returns a user namespace that maps one owner to another, and no more.
func Single(from, to IDs) (*os.File, error) {
	return create(table{{ContainerID: from.UID, HostID: to.UID, Size: 1}}, table{{ContainerID: from.GID, HostID: to.GID, Size: 1}})
}

// Fence returns a user namespace that is like RootAs(rootAs), but lacks the
// block of ids from first on. On a mount through it, the kernel lets no file be
// made by those ids, or given to them. A rootAs of 0 leaves root as it is.
func Fence(first, rootAs int) (*os.File, error) {
	ids := table{same(0, first)}
	if rootAs != 0 {
		ids = table{{ContainerID: 0, HostID: rootAs, Size: 1}, same(1, rootAs), same(rootAs+1, first)}
	}
	ids = append(ids, same(first+account.BlockSize, math.MaxUint32))
	return create(ids, ids)
}

// storedBlock is the first of the ids under which the files of a sandbox's users are stored.
const storedBlock = account.StoredID

// ForVolume returns a user namespace that exchanges stored with user, and, unless first is 0,
// the ids after storedBlock with those after first. It maps every other id to itself, since the
// kernel lets nobody change or remove a file whose owner or group is not mapped.
func ForVolume(stored, user IDs, first int) (*os.File, error) {
	exchange := func(a, b int) (ids table) {
		if a != b {
			ids = table{{ContainerID: a, HostID: b, Size: 1}, {ContainerID: b, HostID: a, Size: 1}}
		}
		if first != 0 {
			ids = append(ids, table{{ContainerID: storedBlock + 1, HostID: first + 1, Size: account.BlockSize - 1}, {ContainerID: first + 1, HostID: storedBlock + 1, Size: account.BlockSize - 1}}...)
		}
		slices.SortFunc(ids, func(x, y syscall.SysProcIDMap) int { return x.ContainerID - y.ContainerID })
		next := 0
		for _, moved := range slices.Clone(ids) {
			ids, next = append(ids, same(next, moved.ContainerID)), moved.ContainerID+moved.Size
		}
		return slices.DeleteFunc(append(ids, same(next, math.MaxUint32)), func(m syscall.SysProcIDMap) bool { return m.Size <= 0 })
	}
	return create(exchange(stored.UID, user.UID), exchange(stored.GID, user.GID))
}

// RootMaps returns the maps of a user namespace in which user is root and has its other groups
// from account.FirstGroup on. The remaining ids are those of the block from first on.
func RootMaps(user account.User, first int) (uids, gids []syscall.SysProcIDMap) {
	block := func(from, until int) syscall.SysProcIDMap {
		return syscall.SysProcIDMap{ContainerID: from, HostID: first + from, Size: until - from}
	}
	uids = table{{HostID: user.UID, Size: 1}, block(1, account.BlockSize)}
	gids = table{{HostID: user.GID, Size: 1}, block(1, account.FirstGroup)}
	others, _ := user.OtherGroups()
	for n, gid := range others {
		gids = append(gids, syscall.SysProcIDMap{ContainerID: account.FirstGroup + n, HostID: gid, Size: 1})
	}
	return uids, append(gids, block(account.FirstGroup+len(others), account.BlockSize))
}

// ForRoot returns a user namespace with the maps of RootMaps. It allows setgroups, so a seccomp
// filter must keep its processes from dropping user's groups.
//
// The namespace is owned by the uid first, which it does not map. An owner has every capability
// in a namespace, so it must not be the caller; and is charged for its inotify
// instances and the like, so it must not be root.
func ForRoot(user account.User, first int) (userns *os.File, err error) {
	uids, gids := RootMaps(user, first)
	err = osthread.Do(func() error {
		if err := borrowUID(first); err != nil {
			return fmt.Errorf("act as uid %d: %w", first, err)
		}
		userns, err = start(reexec.Options{UIDMappings: uids, GIDMappings: gids, SetGroups: true})
		return err
	})
	return userns, err
}

// ForRuntime returns the user namespace in which runsc runs for user, and a network namespace that
// it owns. With a block of ids from first on, the maps are those of RootMaps. With a first of 0,
// only user's own ids are mapped, to themselves. No process in it can drop a group.
//
// The user namespace is owned by the uid owner, for the reasons that ForRoot gives.
func ForRuntime(user account.User, owner, first int) (userns, network *os.File, err error) {
	uids, gids := RootMaps(user, first)
	if first == 0 {
		uids, gids = table{same(user.UID, user.UID+1)}, table{same(user.GID, user.GID+1)}
		others, _ := user.OtherGroups()
		for _, gid := range others {
			gids = append(gids, same(gid, gid+1))
		}
	}
	err = osthread.Do(func() error {
		if err := borrowUID(owner); err != nil {
			return fmt.Errorf("act as uid %d: %w", owner, err)
		}
		return hold(reexec.Options{Cloneflags: unix.CLONE_NEWNET, UIDMappings: uids, GIDMappings: gids}, func(namespaces string) (err error) {
			if userns, err = os.Open(namespaces + "/user"); err == nil {
				network, err = os.Open(namespaces + "/net")
			}
			return err
		})
	})
	if err != nil {
		ipc.CloseAll([]*os.File{userns, network})
	}
	return userns, network, err
}

// AsNobodyElse runs fn with root's capabilities and an effective uid that no account
// has, so that what it makes counts against nobody's limits in the kernel.
func AsNobodyElse(fn func() error) error {
	// The first of a range that distributions and systemd leave unused.
	const first, count = 0x7FFF0000, 1 << 12
	return osthread.Do(func() error {
		if err := borrowUID(first + rand.IntN(count)); err != nil { //nolint:gosec // The choice only spreads the use of the limits.
			return err
		}
		return fn()
	})
}

// borrowUID changes this thread's effective uid, and keeps root's capabilities and access to
// files. The capabilities let it make user namespaces where unprivileged ones are off.
func borrowUID(uid int) error {
	const keep = ^uintptr(0)
	header := unix.CapUserHeader{Version: unix.LINUX_CAPABILITY_VERSION_3}
	var held [2]unix.CapUserData
	if err := unix.Capget(&header, &held[0]); err != nil {
		return err
	}
	if _, _, errno := unix.RawSyscall(unix.SYS_SETRESUID, keep, uintptr(uid), keep); errno != 0 {
		return errno
	}
	return errors.Join(unix.Capset(&header, &held[0]), unix.Setfsuid(0))
}

// same maps the ids in [from, until) to themselves.
func same(from, until int) syscall.SysProcIDMap {
	return syscall.SysProcIDMap{ContainerID: from, HostID: from, Size: until - from}
}

// holders bounds the processes that create runs at once, since no caller's quota counts them. Each
// lasts a few milliseconds, and waits for nothing that a caller controls.
var holders = make(chan struct{}, 8)

// create returns a new user namespace with the given maps.
func create(uids, gids table) (*os.File, error) {
	return start(reexec.Options{UIDMappings: uids, GIDMappings: gids})
}

func start(options reexec.Options) (userns *os.File, err error) {
	err = hold(options, func(namespaces string) (err error) {
		userns, err = os.Open(namespaces + "/user")
		return err
	})
	return userns, err
}

// hold calls open with the directory of the namespaces of a process in a new user namespace.
func hold(options reexec.Options, open func(namespaces string) error) error {
	options.Cloneflags |= syscall.CLONE_NEWUSER
	holders <- struct{}{}
	defer func() { <-holders }()
	holder, err := reexec.Start(role, options)
	if err != nil {
		return err
	}
	return errors.Join(open(holder.Proc("ns")), holder.Stop())
}
