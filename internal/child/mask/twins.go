package mask

import (
	"errors"
	"os"
	"syscall"

	"golang.org/x/sys/unix"

	"github.com/cordon/cordon/internal/model/maskmsg"
)

// errTwins ends the walk that has found them.
var errTwins = errors.New("two files have one inode number")

// findTwins looks for two files that differ in their device alone. An overlay of the
// workspace shows them on one device, and gVisor would then read the one for the other.
func (f *finder) findTwins(workspace *os.File, top *os.Root) error {
	var filesystem unix.Statfs_t
	var stat unix.Stat_t
	if err := errors.Join(unix.Fstatfs(int(workspace.Fd()), &filesystem), unix.Fstat(int(workspace.Fd()), &stat)); err != nil {
		return err
	}
	// Only these have several devices in one mount: btrfs one for each subvolume, and an overlay without xino one for each layer.
	if filesystem.Type != unix.BTRFS_SUPER_MAGIC && filesystem.Type != unix.OVERLAYFS_SUPER_MAGIC {
		return nil
	}
	// In both, one file of each directory tells whether that is so.
	var last *os.Root
	var spans bool
	err := f.walk(top, "", false, func(at file) error {
		if at.dir != last && !spans {
			id, ok := identify(at)
			last, spans = at.dir, ok && id.Dev != stat.Dev
		}
		return nil
	})
	if err != nil || !spans {
		return err
	}
	type seen struct {
		device uint64
		path   string
	}
	byInode := map[uint64]seen{}
	return f.walk(top, "", false, func(at file) error {
		id, ok := identify(at)
		if !ok {
			return nil
		}
		if other, ok := byInode[id.Ino]; ok && other.device != id.Dev {
			return errors.Join(errTwins, f.supervisor.Send(maskmsg.Reply{Twins: &[2][]byte{[]byte(other.path), []byte(at.path)}}))
		}
		byInode[id.Ino] = seen{id.Dev, at.path}
		return nil
	})
}

func identify(at file) (*syscall.Stat_t, bool) {
	info, err := at.dir.Lstat(at.name)
	if err != nil {
		return nil, false
	}
	stat, ok := info.Sys().(*syscall.Stat_t)
	return stat, ok
}
