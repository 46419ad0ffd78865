package guard

import (
	"errors"
	"fmt"
	"os"
	"slices"
	"strconv"
	"strings"

	"golang.org/x/sys/unix"

	"github.com/cordon/cordon/internal/child/guard/fanevents"
	"github.com/cordon/cordon/internal/child/guard/fileops"
	"github.com/cordon/cordon/internal/child/guard/trapped"
	"github.com/cordon/cordon/internal/child/guard/view"
	"github.com/cordon/cordon/internal/model/guardmsg"
	"github.com/cordon/cordon/internal/process/mounts"
)

// ownBytes is the size of the guard's tmpfs, which holds the redacted copies of files with secrets.
const ownBytes = 64 << 20

const maxMountTable = 64 << 20

// prepareOwnNamespace makes the guard's files and socket in the present mount namespace,
// which the guard keeps for itself. It returns that namespace.
func (g *Guard) prepareOwnNamespace() (namespace *os.File, err error) {
	if err := errors.Join(os.Mkdir(guardmsg.OwnDir, 0), os.Mkdir(guardmsg.PrivateDir, 0o700)); err != nil {
		return nil, err
	}
	options := fmt.Sprintf("mode=700,uid=%d,gid=%d,size=%d", g.uid, g.gid, ownBytes)
	if err := unix.Mount("cordon", guardmsg.OwnDir, "tmpfs", unix.MS_NOSUID|unix.MS_NODEV, options); err != nil {
		return nil, os.NewSyscallError("mount", err)
	}
	if g.proc, err = trapped.OpenProc(); err != nil {
		return nil, err
	}
	if namespace, err = os.Open("/proc/thread-self/ns/mnt"); err != nil || !g.guardsWrites() {
		return namespace, err
	}
	g.helperSocket, err = fileops.Listen(guardmsg.CallSocket)
	return namespace, err
}

// prepareMounts makes the guarded trees read-only in the workload's namespace, and has fanotify
// report the opens in trees that may hold secrets.
func (g *Guard) prepareMounts() (err error) {
	const table = "/proc/thread-self/mountinfo"
	if g.mountTable, err = unix.Open(table, unix.O_RDONLY|unix.O_CLOEXEC, 0); err != nil {
		return err
	}
	text, err := fileops.ReadAll(g.mountTable, maxMountTable)
	if err != nil {
		return err
	}
	for _, t := range g.config.Trees {
		if !t.Guarded {
			continue
		}
		if err := view.SetReadOnly(t.Target, 0, unix.MountAttr{Attr_set: unix.MOUNT_ATTR_RDONLY}, unix.AT_RECURSIVE); err != nil {
			return fmt.Errorf("%s: %w", t.Target, err)
		}
	}
	for line := range strings.Lines(text) {
		if err := g.prepareMount(strings.Fields(line)); err != nil {
			return err
		}
	}
	return nil
}

// prepareMount has fanotify report the opens on a mount that may hold secrets. It also makes an
// unguarded mount beneath a guarded tree writable again, if it was before. fields are the mount's
// line in the mount table.
func (g *Guard) prepareMount(fields []string) error {
	id, _ := strconv.ParseUint(fields[0], 10, 64)
	target := mounts.Unescape(fields[4])
	t := g.trees.Of(target)
	if t != nil && g.opens != nil && g.mayHoldSecrets(t) && !g.hidden.Contains(target) {
		err := fanevents.Mark(g.opens, unix.FAN_MARK_ADD|unix.FAN_MARK_MOUNT|unix.FAN_MARK_DONT_FOLLOW, unix.FAN_OPEN_PERM, target)
		// Only the tree's own mount must succeed: a submount may be covered, inaccessible to root, or a kernel filesystem.
		if err != nil && target == t.Target {
			return fmt.Errorf("watch %s: %w", target, err)
		}
	}
	isBeneathGuarded := slices.ContainsFunc(g.config.Trees, func(t guardmsg.Tree) bool { return t.Guarded && fileops.Within(t.Target, target) })
	if isBeneathGuarded && (t == nil || !t.Guarded) && strings.HasPrefix(fields[5], "rw") {
		// It fails if another mount covers this one, which is then unreachable anyway.
		_ = view.SetReadOnly(target, id, unix.MountAttr{Attr_clr: unix.MOUNT_ATTR_RDONLY}, 0)
	}
	return nil
}
