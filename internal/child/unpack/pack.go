package unpack

import (
	"archive/tar"
	"bufio"
	"bytes"
	"crypto/rand"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"os"
	"path"
	"strings"
	"syscall"

	"golang.org/x/sys/unix"

	"github.com/cordon/cordon/internal/child/imagefs"
	"github.com/cordon/cordon/internal/model/sparse"
	"github.com/cordon/cordon/internal/model/unpackmsg"
)

const tarBlock = 512

// packer writes the entries of a directory tree as a tar stream. It leaves out sockets and devices.
type packer struct {
	out      *bufio.Writer
	entries  *tar.Writer
	progress io.Writer
	// owner returns the uid and gid to write for an entry.
	owner func(*syscall.Stat_t) (uid, gid int)
	// firstLink has the name under which each file with several links was written.
	firstLink map[inode]string
	buffer    []byte
}

type inode struct{ device, number uint64 }

func newPacker(out, progress io.Writer, owner func(*syscall.Stat_t) (uid, gid int)) *packer {
	buffered := bufio.NewWriterSize(out, 64<<10)
	return &packer{out: buffered, entries: tar.NewWriter(buffered), progress: progress, owner: owner, firstLink: map[inode]string{}, buffer: make([]byte, 256<<10)}
}

func (p *packer) close() error { return errors.Join(p.entries.Close(), p.out.Flush()) }

// add writes the entry name, which dir holds. If it fails with EACCES, it has written nothing.
func (p *packer) add(dir *os.Root, name string, info fs.FileInfo) (err error) {
	stat, base := info.Sys().(*syscall.Stat_t), path.Base(name)
	header := &tar.Header{Name: name, Mode: int64(stat.Mode & 0o7777), ModTime: info.ModTime(), Format: tar.FormatPAX, PAXRecords: map[string]string{}}
	header.Uid, header.Gid = p.owner(stat)
	if strings.HasPrefix(base, unpackmsg.WhiteoutPrefix) {
		header.PAXRecords[unpackmsg.LiteralRecord] = "1"
	}
	id := inode{stat.Dev, stat.Ino}
	if first, ok := p.firstLink[id]; ok {
		header.Typeflag, header.Linkname = tar.TypeLink, first
		return p.entries.WriteHeader(header)
	}
	switch info.Mode().Type() {
	case fs.ModeDir:
		return p.addDirectory(header, dir)
	case 0:
		err = p.addFile(header, dir, stat)
	case fs.ModeNamedPipe:
		header.Typeflag = tar.TypeFifo
		err = p.entries.WriteHeader(header)
	case fs.ModeSymlink:
		header.Typeflag = tar.TypeSymlink
		if header.Linkname, err = dir.Readlink(base); err == nil {
			err = p.entries.WriteHeader(header)
		}
	default:
		return nil
	}
	if err == nil && stat.Nlink > 1 {
		p.firstLink[id] = name
	}
	return err
}

func (p *packer) addDirectory(header *tar.Header, parent *os.Root) error {
	// One that cannot be read is written empty.
	if dir, err := parent.OpenFile(path.Base(header.Name), os.O_RDONLY|unix.O_DIRECTORY, 0); err == nil {
		if err := errors.Join(addXattrs(header, dir), dir.Close()); err != nil {
			return err
		}
	}
	header.Typeflag, header.Name = tar.TypeDir, header.Name+"/"
	return p.entries.WriteHeader(header)
}

func addXattrs(header *tar.Header, file *os.File) error {
	xattrs, err := imagefs.Xattrs(file)
	for name, value := range xattrs {
		header.PAXRecords[unpackmsg.XattrRecord+name] = value
	}
	return err
}

func (p *packer) addFile(header *tar.Header, dir *os.Root, stat *syscall.Stat_t) error {
	// Below this, zeros compress so well that the plain format, which every tool reads, is as good.
	const minSparseSize = 1 << 20
	file, err := openRegular(dir, path.Base(header.Name))
	if err != nil {
		return err
	}
	defer file.Close()
	if err := addXattrs(header, file); err != nil {
		return err
	}
	header.Typeflag, header.Size = tar.TypeReg, stat.Size
	if stat.Size >= minSparseSize && sparse.HasHoles(stat.Size, stat.Blocks) {
		return p.addSparse(header, file)
	}
	if err := p.entries.WriteHeader(header); err != nil {
		return err
	}
	return p.copy(p.entries, file, extent{0, stat.Size})
}

type extent struct{ offset, size int64 }

func (p *packer) copy(out io.Writer, file *os.File, e extent) error {
	n, err := io.CopyBuffer(io.MultiWriter(out, p.progress), io.NewSectionReader(file, e.offset, e.size), p.buffer)
	if err == nil && n < e.size {
		err = fmt.Errorf("%.200q has shrunk while it was read", path.Base(file.Name()))
	}
	return err
}

// dataExtents returns the parts of a file that are not holes, and lastly an empty one at its end.
func dataExtents(file *os.File, size int64) (extents []extent) {
	// Go's tar reader takes a map of at most 1 MiB. The last extent takes in the holes that are left.
	const most = 20_000
	for offset := int64(0); offset < size; {
		start, err := file.Seek(offset, unix.SEEK_DATA)
		if errors.Is(err, unix.ENXIO) || start >= size {
			break
		}
		end, holeErr := file.Seek(start, unix.SEEK_HOLE)
		if err != nil || holeErr != nil || len(extents) == most {
			start, end = offset, size
		}
		extents, offset = append(extents, extent{start, min(end, size) - start}), end
	}
	return append(extents, extent{size, 0})
}

// addSparse writes a file in GNU's sparse format 1.0, in which the content starts with a map of the data.
func (p *packer) addSparse(header *tar.Header, file *os.File) error {
	extents := dataExtents(file, header.Size)
	table, data := fmt.Appendln(nil, len(extents)), int64(0)
	for _, e := range extents {
		table, data = fmt.Appendf(table, "%d\n%d\n", e.offset, e.size), data+e.size
	}
	table = append(table, padding(int64(len(table)))...)

	// archive/tar reads this format, but drops its records when it writes. So they are written under
	// another prefix of the same length, and renamed. A record has no checksum.
	const prefix = "GNU.sparse."
	standIn := rand.Text()[:len(prefix)]
	for key, value := range map[string]string{"major": "1", "minor": "0", "name": header.Name, "realsize": fmt.Sprint(header.Size)} {
		header.PAXRecords[standIn+key] = value
	}
	header.Name, header.Size = "GNUSparseFile.0/data", int64(len(table))+data
	var encoded bytes.Buffer
	if err := errors.Join(tar.NewWriter(&encoded).WriteHeader(header), p.entries.Flush()); err != nil {
		return err
	}
	_, err := p.out.Write(append(bytes.ReplaceAll(encoded.Bytes(), []byte(standIn), []byte(prefix)), table...))
	for _, e := range extents {
		if err == nil {
			err = p.copy(p.out, file, e)
		}
	}
	if err == nil {
		_, err = p.out.Write(padding(data))
	}
	return err
}

// padding returns the zeros that fill the last block of size bytes.
func padding(size int64) []byte { return make([]byte, -size&(tarBlock-1)) }
