package changes

import (
	"bytes"
	"crypto/sha256"
	"encoding/hex"
	"errors"
	"io"
	"os"
	"strconv"
	"strings"

	"golang.org/x/sys/unix"

	"github.com/cordon/cordon/internal/model/held"
	"github.com/cordon/cordon/internal/model/sparse"
	"github.com/cordon/cordon/internal/process/dirmode"
)

// The permissions that a helper may need on a directory.
const (
	mayRead  = unix.S_IRUSR | unix.S_IXUSR
	mayWrite = mayRead | unix.S_IWUSR
)

const (
	// modeBits are the bits of a mode that a helper may set.
	modeBits = unix.S_ISVTX | 0o777
	// originAttr marks a file or directory that the overlay has copied from the workspace.
	originAttr = "user.overlay.origin"
)

var errReplaced = errors.New("it was replaced while it was being read")

// tree is the upper layer or the workspace. Either may hold any link and change
// at any time, so files are reached one name at a time and no link is followed.
type tree struct {
	// top is nil for a workspace that has gone.
	top *os.File
	// extraPerm are the owner's permissions that are added to a file while it is open, if
	// the workload has taken them away.
	extraPerm uint32
	// beforeChmod, unless nil, is called before each such change of mode.
	beforeChmod func(path string, l tempMode)
}

func (t tree) isGone() bool { return t.top == nil }

// handle is an open file or directory. A nil one is an empty directory.
type handle struct {
	*os.File
	fd   int
	path string
	// restore is the mode to put back, if chmodded is set.
	restore  uint32
	chmodded bool
}

func (h *handle) close() {
	if h == nil {
		return
	}
	if h.chmodded {
		_ = setPermissions(h.fd, h.restore) // A chmod of this file succeeded when it was opened.
	}
	_ = h.Close()
}

func (h *handle) names() ([]string, error) {
	if h == nil {
		return nil, nil
	}
	if _, err := h.Seek(0, io.SeekStart); err != nil {
		return nil, err
	}
	return h.Readdirnames(0)
}

// entries lists the directory, with each name's type.
func (h *handle) entries() ([]os.DirEntry, error) {
	if _, err := h.Seek(0, io.SeekStart); err != nil {
		return nil, err
	}
	return h.ReadDir(0)
}

func (t tree) openTop() (*handle, error) {
	if t.isGone() {
		return nil, nil
	}
	return t.reopen(int(t.top.Fd()), "", unix.S_IFDIR)
}

// open opens name for reading if it is of the given type. Opening anything else
// could block, or act on a device.
func (t tree) open(dir *handle, name string, fileType uint32) (*handle, error) {
	located, err := unix.Openat(dir.fd, name, unix.O_PATH|unix.O_NOFOLLOW|unix.O_CLOEXEC, 0)
	if err != nil {
		return nil, err
	}
	defer unix.Close(located)
	return t.reopen(located, join(dir.path, name), fileType)
}

func (t tree) reopen(located int, path string, fileType uint32) (*handle, error) {
	var stat unix.Stat_t
	if err := unix.Fstat(located, &stat); err != nil {
		return nil, err
	}
	if stat.Mode&unix.S_IFMT != fileType {
		return nil, errReplaced
	}
	self, need := pathOf(located), t.extraPerm
	if fileType != unix.S_IFDIR {
		need &= unix.S_IRUSR
	}
	h := &handle{path: path, restore: stat.Mode & modeBits}
	if stat.Mode&need != need {
		if t.beforeChmod != nil {
			t.beforeChmod(path, tempMode{Inode: stat.Ino, Mode: h.restore, Temp: h.restore | need})
		}
		// The chmod fails for another user's file, which may be readable all the same.
		h.chmodded = setPermissions(located, h.restore|need) == nil
	}
	var err error
	if h.fd, err = unix.Open(self, unix.O_RDONLY|unix.O_CLOEXEC, 0); err != nil {
		return nil, err
	}
	h.File = os.NewFile(uintptr(h.fd), "file")
	return h, nil
}

// setPermissions changes a file's modeBits. A directory keeps its setgid bit, so that a shared project stays shared.
func setPermissions(fd int, mode uint32) error {
	var stat unix.Stat_t
	if err := unix.Fstat(fd, &stat); err != nil {
		return err
	}
	if stat.Mode&unix.S_IFMT == unix.S_IFDIR {
		return dirmode.Set(fd, mode|stat.Mode&unix.S_ISGID)
	}
	return unix.Chmod(pathOf(fd), mode)
}

func pathOf(fd int) string { return "/proc/self/fd/" + strconv.Itoa(fd) }

// in calls fn with the directory that holds path, and path's last name.
func (t tree) in(path string, fn func(dir *handle, name string) error) error {
	dir, err := t.openTop()
	for err == nil {
		name, rest, deeper := strings.Cut(path, "/")
		parent := dir
		if !deeper {
			defer parent.close()
			return fn(parent, name)
		}
		dir, err = t.open(parent, name, unix.S_IFDIR)
		parent.close()
		path = rest
	}
	return err
}

// node describes the file at a name. Its zero value stands for no file.
type node struct {
	state
	target       string
	inode        uint64
	uid, gid     uint32
	links        uint32
	ctime, mtime int64
	// stored is how many bytes of a file are not holes, at most its size.
	stored  int64
	isMount bool
	// isWhiteout is set for the character device 0:0, by which the overlay marks a deletion.
	isWhiteout bool
}

// stat describes name, or the directory itself if name is empty. If there is no
// such file it returns the zero node, and no error.
func (h *handle) stat(name string) (node, error) {
	if h == nil {
		return node{}, nil
	}
	var stat unix.Statx_t
	err := unix.Statx(h.fd, name, unix.AT_SYMLINK_NOFOLLOW|unix.AT_EMPTY_PATH|unix.AT_NO_AUTOMOUNT, unix.STATX_BASIC_STATS, &stat)
	if errors.Is(err, unix.ENOENT) || err == nil && held.IsStub(&stat) {
		return node{}, nil
	}
	if err != nil {
		return node{}, err
	}
	n := node{
		// Setuid and setgid bits are dropped here, so nothing later can set them.
		state: state{Mode: uint32(stat.Mode) & (unix.S_IFMT | 0o777)},
		inode: stat.Ino, uid: stat.Uid, gid: stat.Gid, links: stat.Nlink, ctime: nanoseconds(stat.Ctime), mtime: nanoseconds(stat.Mtime),
		isMount: stat.Attributes&unix.STATX_ATTR_MOUNT_ROOT != 0,
	}
	switch n.fileType() {
	case unix.S_IFREG:
		n.Size, n.stored = int64(stat.Size), int64(stat.Size)
		if sparse.HasHoles(n.Size, int64(stat.Blocks)) {
			n.stored = int64(stat.Blocks) * 512
		}
	case unix.S_IFDIR:
		n.Mode |= uint32(stat.Mode) & unix.S_ISVTX
	case unix.S_IFCHR:
		n.isWhiteout = stat.Rdev_major == 0 && stat.Rdev_minor == 0
	case unix.S_IFLNK:
		target := make([]byte, unix.PathMax)
		size, err := unix.Readlinkat(h.fd, name, target)
		if err != nil {
			return node{}, err
		}
		sum := sha256.Sum256(target[:size])
		n.target, n.Size, n.Sum = string(target[:size]), int64(size), hex.EncodeToString(sum[:])
	}
	return n, nil
}

// isOpaque reports whether a directory of the upper layer hides the host's.
func (h *handle) isOpaque() (bool, error) {
	var value [8]byte
	n, err := unix.Fgetxattr(h.fd, opaqueAttr, value[:])
	if isUnset(err) {
		return false, nil
	}
	return err == nil && string(value[:n]) == "y", err
}

// isCopy reports whether the overlay has marked name, in the upper layer, as a
// copy of something in the workspace.
func (t tree) isCopy(dir *handle, name string) bool {
	n, err := dir.stat(name)
	if err != nil || !n.isFile() && !n.isDir() {
		return false
	}
	file, err := t.open(dir, name, n.fileType())
	if err != nil {
		return false
	}
	defer file.close()
	_, err = unix.Fgetxattr(file.fd, originAttr, nil)
	return err == nil
}

// isCopyOf reports whether the overlay copied h, a directory of the upper layer,
// from dir. The overlay's mark ends in the original's file handle, if the filesystem has those.
func (h *handle) isCopyOf(dir *handle) bool {
	if h == nil {
		return false
	}
	var origin [256]byte
	n, err := unix.Fgetxattr(h.fd, originAttr, origin[:])
	if err != nil {
		return false
	}
	id, _, err := unix.NameToHandleAt(dir.fd, "", unix.AT_EMPTY_PATH)
	return err == nil && id.Size() > 0 && bytes.HasSuffix(origin[:n], id.Bytes())
}

func nanoseconds(t unix.StatxTimestamp) int64 { return t.Sec*1e9 + int64(t.Nsec) }

func join(dir, name string) string {
	if dir == "" {
		return name
	}
	return dir + "/" + name
}

// split undoes join.
func split(path string) (dir, name string) {
	i := strings.LastIndexByte(path, '/')
	return path[:max(i, 0)], path[i+1:]
}

// isUnset reports whether err means that a file lacks an extended attribute.
func isUnset(err error) bool { return errors.Is(err, unix.ENODATA) || errors.Is(err, unix.EOPNOTSUPP) }
