package layer

import (
	"encoding/binary"
	"errors"
	"io/fs"
	"maps"
	"os"
	"slices"
	"strings"
	"syscall"
	"time"

	"golang.org/x/sys/unix"

	"github.com/cordon/cordon/internal/child/imagefs"
	"github.com/cordon/cordon/internal/model/initmsg"
)

const setID = unix.S_ISUID | unix.S_ISGID

// attributes are all that an entry has but its content.
type attributes struct {
	uid, gid int
	// mode has the type too, as in stat(2).
	mode     uint32
	modified time.Time
	xattrs   map[string]string
}

// attributesOf returns those of a stored entry, without its xattrs.
func attributesOf(info fs.FileInfo) attributes {
	stat := info.Sys().(*syscall.Stat_t)
	return attributes{uid: int(stat.Uid), gid: int(stat.Gid), mode: stat.Mode, modified: info.ModTime()}
}

// plainMode returns the mode of the entry's plain copy.
func (a attributes) plainMode() uint32 {
	if a.mode&unix.S_IFMT == unix.S_IFDIR {
		return a.mode&^setID | 0o700
	}
	return a.mode &^ setID
}

// isPlain reports whether the entry needs no copy in unpackmsg.PlainDir.
func (a attributes) isPlain() bool { return a.uid == 0 && a.gid == 0 && a.mode == a.plainMode() }

// setAttributes gives the entry base of dir its attributes. file is open on it, unless it can have no xattrs.
func (t *tree) setAttributes(dir *os.File, base string, file *os.File, a attributes) error {
	if t.plain {
		a.uid, a.gid, a.mode = t.owner, t.owner, a.plainMode()
	}
	at := int(dir.Fd())
	// The owner comes first, since changing it clears the setuid bit and the file capabilities.
	if err := unix.Fchownat(at, base, a.uid, a.gid, unix.AT_SYMLINK_NOFOLLOW); err != nil {
		return os.NewSyscallError("chown", err)
	}
	for _, name := range slices.Sorted(maps.Keys(a.xattrs)) {
		value, keep := a.xattrs[name], file != nil && (!t.plain || strings.HasPrefix(name, "user."))
		if keep && name == imagefs.CapabilityXattr {
			value, keep = limitCapabilities(value)
		}
		if !keep {
			continue
		}
		// ext4 answers ENOSPC if a file's attributes do not fit in one block.
		err := unix.Fsetxattr(int(file.Fd()), name, []byte(value), 0)
		if slices.Contains([]error{unix.ENOTSUP, unix.EINVAL, unix.E2BIG, unix.ERANGE, unix.ENOSPC, unix.EACCES}, err) {
			t.LostXattrs++
		} else if err != nil {
			return os.NewSyscallError("setxattr", err)
		}
	}
	var chmodErr error
	if a.mode&unix.S_IFMT != unix.S_IFLNK {
		chmodErr = os.NewSyscallError("chmod", unix.Fchmodat(at, base, a.mode&0o7777, 0))
	}
	when := unix.Timespec{Sec: a.modified.Unix(), Nsec: int64(a.modified.Nanosecond())}
	return errors.Join(chmodErr, os.NewSyscallError("utimensat", unix.UtimesNanoAt(at, base, []unix.Timespec{when, when}, unix.AT_SYMLINK_NOFOLLOW)))
}

// limitCapabilities cuts file capabilities down to those that a sandbox's root has, and reports whether
// any are left. The kernel refuses to run a program that insists on another.
//
// The result names no root id, so the kernel records that of this namespace: on the host it means nothing.
func limitCapabilities(value string) (string, bool) {
	const revision2, effective = 0x02000000, 1
	var stored struct {
		Magic uint32
		Sets  [2]struct{ Permitted, Inheritable uint32 }
	}
	if _, err := binary.Decode([]byte(value), binary.LittleEndian, &stored); err != nil {
		return "", false
	}
	stored.Magic = revision2 | stored.Magic&effective
	var left uint32
	for i := range stored.Sets {
		set, allowed := &stored.Sets[i], uint32(uint64(initmsg.RootCapabilities)>>(32*i))
		set.Permitted, set.Inheritable = set.Permitted&allowed, set.Inheritable&allowed
		left |= set.Permitted | set.Inheritable
	}
	limited, err := binary.Append(nil, binary.LittleEndian, stored)
	return string(limited), err == nil && left != 0
}
