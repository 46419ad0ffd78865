package layer

import (
	"archive/tar"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"os"
	"path"
	"slices"
	"strings"

	"golang.org/x/sys/unix"

	"github.com/cordon/cordon/internal/child/imagefs"
	"github.com/cordon/cordon/internal/model/account"
	"github.com/cordon/cordon/internal/model/sparse"
	"github.com/cordon/cordon/internal/model/unpackmsg"
)

const (
	opaqueMarker = ".wh..wh..opq"
	// maxSparseBytes bounds the apparent size of a stream's sparse files. Their holes take no room, but take time to read.
	maxSparseBytes = 1 << 40
)

// applier applies one tar stream to a tree.
type applier struct {
	*tree
	// own has what this stream wrote, and the directories above it. Whiteouts are for what was there before.
	own         map[pathKey]bool
	sparseBytes int64
}

// applyTar reads a tar stream up to its last entry.
func applyTar(t *tree, stream io.Reader) error {
	c := &applier{tree: t, own: map[pathKey]bool{}}
	for entries := tar.NewReader(stream); ; {
		header, err := entries.Next()
		if errors.Is(err, io.EOF) {
			return nil
		}
		if err != nil {
			return err
		}
		if err := c.apply(header, entries); err != nil {
			return fmt.Errorf("%.200q: %w", header.Name, err)
		}
	}
}

func (c *applier) apply(header *tar.Header, content io.Reader) error {
	a, size := headerAttributes(header), max(0, header.Size)
	if isSparse(header) {
		if size > maxSparseBytes-c.sparseBytes {
			return fmt.Errorf("the layer's sparse files have more than %d bytes, with their holes", maxSparseBytes)
		}
		c.sparseBytes += size
		size, content = 0, countedData{content, c.budget}
	}
	if err := c.admit(size); err != nil {
		return err
	}
	if len(a.xattrs) > 0 {
		if err := c.grow(blockSize); err != nil {
			return err
		}
	}
	name := unpackmsg.Inside(header.Name)
	switch {
	case name == "." || header.Typeflag == tar.TypeXGlobalHeader:
		return nil
	case strings.HasPrefix(path.Base(name), unpackmsg.WhiteoutPrefix) && header.PAXRecords[unpackmsg.LiteralRecord] == "":
		return c.whiteout(path.Dir(name), path.Base(name))
	}
	p, err := c.locate(name)
	if err != nil {
		return err
	}
	for written := p.resolved; written != "." && !c.own[keyOf(written)]; written = path.Dir(written) {
		c.own[keyOf(written)] = true
	}
	switch header.Typeflag {
	case tar.TypeDir:
		a.mode |= unix.S_IFDIR
		return c.directory(p.resolved, a)
	case tar.TypeReg, tar.TypeGNUSparse, tar.TypeCont:
		return c.file(p, a, func(file *os.File) error { return c.fill(file, content) })
	case tar.TypeSymlink:
		a.mode |= unix.S_IFLNK
		return c.special(p, a, header.Linkname)
	case tar.TypeFifo:
		a.mode |= unix.S_IFIFO
		return c.special(p, a, "")
	case tar.TypeLink:
		return c.link(p, unpackmsg.Inside(header.Linkname))
	case tar.TypeChar, tar.TypeBlock:
		return c.omitDevice(p)
	}
	return fmt.Errorf("an entry of the unknown type %q", header.Typeflag)
}

// headerAttributes returns an entry's attributes, with no type in the mode.
func headerAttributes(header *tar.Header) attributes {
	mapped := func(id int) int {
		if id < 0 || id >= account.BlockSize {
			return account.Nobody
		}
		return id
	}
	a := attributes{uid: mapped(header.Uid), gid: mapped(header.Gid), mode: uint32(header.Mode & 0o7777), modified: header.ModTime}
	for key, value := range header.PAXRecords {
		if name, ok := strings.CutPrefix(key, unpackmsg.XattrRecord); ok && imagefs.IsKept(name) {
			if a.xattrs == nil {
				a.xattrs = map[string]string{}
			}
			a.xattrs[name] = value
		}
	}
	return a
}

func isSparse(header *tar.Header) bool {
	return header.Typeflag == tar.TypeGNUSparse || header.PAXRecords["GNU.sparse.major"] != "" || header.PAXRecords["GNU.sparse.map"] != ""
}

// countedData counts the blocks of a sparse file that are not holes, as they are read.
type countedData struct {
	content io.Reader
	budget  *budget
}

func (c countedData) Read(p []byte) (int, error) {
	n, err := c.content.Read(p)
	for block := range slices.Chunk(p[:n], blockSize) {
		if sparse.IsZero(block) {
			continue
		}
		if err := c.budget.grow(blockSize); err != nil {
			return 0, err
		}
	}
	return n, err
}

func (c *applier) whiteout(dir, marker string) error {
	resolved, err := c.resolve(dir, false)
	if errors.Is(err, fs.ErrNotExist) || errors.Is(err, unix.ENOTDIR) {
		return nil
	}
	if err != nil {
		return err
	}
	switch name := strings.TrimPrefix(marker, unpackmsg.WhiteoutPrefix); {
	case marker == opaqueMarker:
		return c.dropOlderIn(resolved)
	case name == "" || name == "." || name == "..":
		return errors.New("a whiteout that names no file")
	default:
		return c.dropOlder(path.Join(resolved, name))
	}
}

// dropOlder deletes what earlier streams put at resolved and beneath it.
func (c *applier) dropOlder(resolved string) error {
	if !c.own[keyOf(resolved)] {
		return c.remove(resolved)
	}
	if info, _, err := c.lstat(resolved); err == nil && info.IsDir() {
		return c.dropOlderIn(resolved)
	}
	return nil
}

func (c *applier) dropOlderIn(dir string) error {
	names, err := c.lower.names(dir)
	own, ownErr := imagefs.Names(c.root, dir)
	if !errors.Is(ownErr, fs.ErrNotExist) {
		err = errors.Join(err, ownErr)
	}
	names = append(names, own...)
	slices.Sort(names)
	for _, name := range slices.Compact(names) {
		// One marker can stand for any number of whiteouts.
		if err == nil {
			err = c.admit(0)
		}
		if err == nil {
			err = c.dropOlder(path.Join(dir, name))
		}
	}
	return err
}
