package unpack

import (
	"archive/tar"
	"bufio"
	"bytes"
	"compress/gzip"
	"crypto/sha256"
	"encoding/binary"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"path"
	"strings"

	"github.com/klauspost/compress/zstd"
	"golang.org/x/sys/unix"

	"github.com/cordon/cordon/internal/model/unpackmsg"
)

const (
	whiteoutPrefix = ".wh."
	opaqueMarker   = ".wh..wh..opq"
	maxZstdWindow  = 128 << 20
)

// decompress returns r decompressed, or nil if it is not compressed. It goes by the
// first bytes, since media types are often wrong or absent.
func decompress(r *bufio.Reader) (io.ReadCloser, error) {
	// Ignore Peek's error: the tar reader refuses a stream that is too short for a magic number.
	switch magic, _ := r.Peek(4); {
	case bytes.HasPrefix(magic, []byte{0x1f, 0x8b}):
		return gzip.NewReader(r)
	case isZstd(magic):
		decoder, err := zstd.NewReader(r, zstd.WithDecoderConcurrency(1), zstd.WithDecoderMaxWindow(maxZstdWindow))
		if err != nil {
			return nil, err
		}
		return decoder.IOReadCloser(), nil
	}
	return nil, nil
}

// isZstd reports whether magic starts a zstd stream. That includes the sixteen magic
// numbers of a skippable frame, with which pzstd starts its output.
func isZstd(magic []byte) bool {
	const frame, skippable = 0xfd2fb528, 0x184d2a50
	if len(magic) < 4 {
		return false
	}
	number := binary.LittleEndian.Uint32(magic)
	return number == frame || number&^0xf == skippable
}

// bounded is a reader that fails after twice the image size limit. That stops a
// decompression bomb that expands without end but holds no entry to count.
type bounded struct {
	io.Reader
	limits unpackmsg.Limits
	read   uint64
}

func (b *bounded) Read(p []byte) (int, error) {
	n, err := b.Reader.Read(p)
	if b.read += uint64(n); b.read/2 > b.limits.Bytes {
		return n, errTooLarge(b.limits)
	}
	return n, err
}

// layerWriter applies one layer to a tree.
type layerWriter struct {
	*tree
	// own has what this layer wrote, and the directories above it. Whiteouts
	// are for lower layers only. Paths are hashed, as they may be long.
	own map[[16]byte]struct{}
}

// applyLayer reads a tar stream up to its last entry.
func applyLayer(t *tree, stream io.Reader) error {
	c := layerWriter{t, map[[16]byte]struct{}{}}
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

// inside makes an entry's name clean and relative to the image's root, which ".." cannot leave.
func inside(name string) string { return path.Join(".", path.Clean("/"+name)) }

func (c layerWriter) apply(header *tar.Header, content io.Reader) error {
	if err := c.admit(max(0, header.Size)); err != nil {
		return err
	}
	name := inside(header.Name)
	switch {
	case name == "." || header.Typeflag == tar.TypeXGlobalHeader:
		return nil
	case strings.HasPrefix(path.Base(name), whiteoutPrefix):
		return c.whiteout(path.Dir(name), path.Base(name))
	}
	p, err := c.locate(name)
	if err != nil {
		return err
	}
	for written := p.resolved; written != "." && !c.wrote(written); written = path.Dir(written) {
		c.own[pathKey(written)] = struct{}{}
	}
	switch mode := header.FileInfo().Mode(); header.Typeflag {
	case tar.TypeDir:
		return c.directory(p, mode)
	case tar.TypeReg, tar.TypeGNUSparse, tar.TypeCont:
		return c.file(p, mode, header.ModTime, content)
	case tar.TypeSymlink:
		return c.symlink(p, header.Linkname)
	case tar.TypeLink:
		return c.link(p, inside(header.Linkname))
	case tar.TypeChar, tar.TypeBlock, tar.TypeFifo:
		return c.omit(p)
	}
	return fmt.Errorf("an entry of the unknown type %q", header.Typeflag)
}

func (c layerWriter) whiteout(dir, marker string) error {
	resolved, err := c.resolve(dir, false)
	if errors.Is(err, fs.ErrNotExist) || errors.Is(err, unix.ENOTDIR) {
		return nil
	}
	if err != nil {
		return err
	}
	switch name := strings.TrimPrefix(marker, whiteoutPrefix); {
	case marker == opaqueMarker:
		return c.dropLowerIn(resolved)
	case name == "" || name == "." || name == "..":
		return errors.New("a whiteout that names no file")
	default:
		return c.dropLower(path.Join(resolved, name))
	}
}

// dropLower removes what lower layers put at resolved and beneath it.
func (c layerWriter) dropLower(resolved string) error {
	if !c.wrote(resolved) {
		return c.remove(resolved)
	}
	if info, err := c.root.Lstat(resolved); err == nil && info.IsDir() {
		return c.dropLowerIn(resolved)
	}
	return nil
}

func (c layerWriter) dropLowerIn(dir string) error {
	names, err := namesIn(c.root, dir)
	for _, name := range names {
		if err == nil {
			err = c.dropLower(path.Join(dir, name))
		}
	}
	return err
}

func (c layerWriter) wrote(resolved string) bool {
	_, ok := c.own[pathKey(resolved)]
	return ok
}

func pathKey(resolved string) [16]byte {
	sum := sha256.Sum256([]byte(resolved))
	return [16]byte(sum[:])
}
