package gitdir

import (
	"io/fs"
	"slices"
	"time"

	"golang.org/x/sys/unix"
)

// A file may change twice within one tick of its filesystem's clock, so a stamp that
// is younger than a tick proves nothing. Some filesystems keep only seconds.
const (
	fineTick   = 12 * time.Millisecond
	coarseTick = 2 * time.Second
)

// Stamp identifies one version of a file, or one set of entries of a directory. The zero Stamp matches none.
type Stamp struct {
	version fileVersion
	settled bool
}

// fileVersion is zero for a file that does not exist.
type fileVersion struct {
	inode             uint64
	mode              uint32
	size              int64
	modified, changed unix.Timespec
}

// Stamp returns the stamp of an entry, which need not exist. It reads no content, so it may follow links above the entry.
func (d Dir) Stamp(name string) Stamp {
	var stat unix.Stat_t
	if unix.Fstatat(int(d.Fd()), name, &stat, unix.AT_SYMLINK_NOFOLLOW) != nil {
		return Stamp{settled: true}
	}
	s := Stamp{version: fileVersion{stat.Ino, stat.Mode, stat.Size, stat.Mtim, stat.Ctim}}
	s.settled = s.Age().Abs() > fineTick && stat.Ctim.Nsec != 0 || s.Age().Abs() > coarseTick
	return s
}

// Holds reports whether the entry has certainly not changed between s and now.
func (s Stamp) Holds(now Stamp) bool { return s.settled && s.version == now.version }

// Same reports whether both stamps are of one version, unless a change has come within a tick and kept the inode.
func (s Stamp) Same(now Stamp) bool { return s.version == now.version }

// Exists reports whether there was an entry.
func (s Stamp) Exists() bool { return s.version.mode != 0 }

// Size returns the entry's size, which is zero if there was none.
func (s Stamp) Size() int64 { return s.version.size }

// Age returns the time since the entry last changed.
func (s Stamp) Age() time.Duration { return time.Since(time.Unix(s.version.changed.Unix())) }

// Type returns fs.ModeDir for a directory, zero for a regular file, and fs.ModeIrregular for anything else.
func (s Stamp) Type() fs.FileMode {
	switch s.version.mode & unix.S_IFMT {
	case unix.S_IFDIR:
		return fs.ModeDir
	case unix.S_IFREG:
		return 0
	}
	return fs.ModeIrregular
}

// Watch remembers the stamps of what has been read, to tell cheaply whether reading it again could give another result.
type Watch struct{ seen []watched }

type watched struct {
	dir   Dir
	name  string
	stamp Stamp
}

// Add returns the stamp of an entry, and watches it. Call it before reading the entry.
func (w *Watch) Add(d Dir, name string) Stamp {
	stamp := d.Stamp(name)
	w.seen = append(w.seen, watched{d, name, stamp})
	return stamp
}

// Include watches all that another Watch does.
func (w *Watch) Include(other *Watch) { w.seen = append(w.seen, other.seen...) }

// Changed reports whether an entry may have changed since Add. It is true of an empty Watch.
func (w *Watch) Changed() bool {
	return len(w.seen) == 0 || slices.ContainsFunc(w.seen, func(e watched) bool { return !e.stamp.Holds(e.dir.Stamp(e.name)) })
}
