package files

import (
	"bytes"
	"errors"
	"slices"
	"strconv"
	"unicode/utf8"

	"golang.org/x/sys/unix"

	"github.com/cordon/cordon/internal/model/filesmsg"
	"github.com/cordon/cordon/internal/model/sparse"
)

const (
	attributePrefix = "user."
	// maxAttributeList is the kernel's limit on the names of a file's attributes.
	maxAttributeList = 64 << 10
)

// pathOf returns a path to n, for the calls that take no O_PATH descriptor.
func (w *worker) pathOf(n *node) string { return w.selfPath + strconv.Itoa(n.fd) }

func timeOf(t unix.Timespec) filesmsg.Time {
	return filesmsg.Time{Seconds: t.Sec, Nanos: uint32(t.Nsec)}
}

// describe returns what is known of n, which is at path. It overwrites w.buffer.
func (w *worker) describe(n *node, path []byte) (info filesmsg.Info, err error) {
	info = filesmsg.Info{
		Path: path, Type: n.kind(), Mode: n.mode(), Seconds: n.stat.Mtim.Sec, Nanos: uint32(n.stat.Mtim.Nsec),
		Accessed: timeOf(n.stat.Atim), Changed: timeOf(n.stat.Ctim), UID: w.uids.ToSandbox(n.stat.Uid), GID: w.gids.ToSandbox(n.stat.Gid),
	}
	names := w.readAccounts()
	info.Owner, info.Group = names.users[info.UID], names.groups[info.GID]
	switch info.Type {
	case filesmsg.Regular:
		info.Size, info.Sparse = uint64(n.stat.Size), sparse.HasHoles(n.stat.Size, n.stat.Blocks)
		w.addAttributes(&info, n)
	case filesmsg.Directory:
		info.DirectorySize = uint64(n.stat.Size)
		w.addAttributes(&info, n)
	case filesmsg.Symlink:
		info.Target, err = n.readlink()
	}
	return info, err
}

// addAttributes adds the extended attributes that the helper may read.
func (w *worker) addAttributes(info *filesmsg.Info, n *node) {
	path := w.pathOf(n)
	// Most files have none, and asking for the size spares the kernel a buffer.
	size, err := unix.Listxattr(path, nil)
	if err == nil && size > 0 {
		size, err = unix.Listxattr(path, w.buffer[:maxAttributeList])
	}
	if err != nil {
		info.MoreAttributes = errors.Is(err, unix.E2BIG)
		return
	}
	room, value := filesmsg.MaxAttributeBytes, w.buffer[maxAttributeList:][:filesmsg.MaxAttributeBytes]
	for whole := range bytes.SplitSeq(w.buffer[:size], []byte{0}) {
		name, isUsers := bytes.CutPrefix(whole, []byte(attributePrefix))
		if !isUsers {
			continue
		}
		size, err := unix.Getxattr(path, string(whole), value)
		if err != nil && !errors.Is(err, unix.ERANGE) {
			continue
		}
		a := filesmsg.Attribute{Name: slices.Clone(name), Value: slices.Clone(value[:max(size, 0)])}
		if err != nil || a.Size() > room || !utf8.Valid(name) {
			info.MoreAttributes = true
			continue
		}
		info.Attributes, room = append(info.Attributes, a), room-a.Size()
	}
}

// replySize is what a description counts towards filesmsg.BatchBytes. In JSON it takes at most half as much again.
func replySize(info *filesmsg.Info) int {
	const otherFields, escaped = 256, 6
	size := otherFields + len(info.Path) + len(info.Target) + escaped*(len(info.Owner)+len(info.Group))
	for _, a := range info.Attributes {
		size += a.Size()
	}
	return size
}
