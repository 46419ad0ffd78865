package changes

import (
	"crypto/sha256"
	"encoding/hex"
	"errors"
	"fmt"
	"io"

	"golang.org/x/sys/unix"

	"github.com/cordon/cordon/internal/model/sparse"
)

// A file's sum is its SHA-256. But a file of largeFile bytes or more may be mostly holes, and
// too long to hash. Its all-zero chunks are left out of the hash, and a second hash of their
// offsets is appended. Either way the sum depends only on the content, not on how it is stored.
const (
	largeFile = 64 << 20
	chunkSize = 1 << 20
)

// read copies a file to w, and returns the state of exactly what it copied.
func (t tree) read(dir *handle, name string, was state, w io.Writer) (state, error) {
	file, err := t.open(dir, name, unix.S_IFREG)
	if err != nil {
		return was, err
	}
	defer file.close()
	size, err := file.Seek(0, io.SeekEnd)
	if err != nil {
		return was, err
	}
	// The limit keeps a file that grows from being read for ever.
	size = min(size, was.Size)
	sum, err := file.copyTo(w, size)
	if err != nil {
		return was, err
	}
	return state{Mode: was.Mode, Size: size, Sum: sum}, nil
}

// readPath reads the file at path as read does, and stores its state in n.
func (t tree) readPath(path string, n *node, w io.Writer) error {
	return t.in(path, func(dir *handle, name string) (err error) {
		n.state, err = t.read(dir, name, n.state, w)
		return err
	})
}

// copyTo copies the first size bytes to w, and returns their sum.
func (h *handle) copyTo(w io.Writer, size int64) (string, error) {
	holes, _ := w.(*sparse.Writer)
	large, buffer := size >= largeFile, make([]byte, min(size, chunkSize))
	data, gaps := sha256.New(), sha256.New()
	var hashed, dataEnd int64
	for offset := int64(0); offset < size; {
		if large && (holes != nil || w == io.Discard) {
			if next := h.nextData(offset, size); next > offset {
				if holes != nil {
					holes.Skip(next - offset)
				}
				offset = next
				continue
			}
		}
		chunk := buffer[:min(size-offset, chunkSize)]
		if _, err := h.ReadAt(chunk, offset); errors.Is(err, io.EOF) {
			return "", errReplaced
		} else if err != nil {
			return "", err
		}
		if _, err := w.Write(chunk); err != nil {
			return "", err
		}
		if !large || !sparse.IsZero(chunk) {
			if offset != dataEnd {
				fmt.Fprintln(gaps, dataEnd, offset)
			}
			data.Write(chunk)
			hashed, dataEnd = hashed+int64(len(chunk)), offset+int64(len(chunk))
		}
		offset += int64(len(chunk))
	}
	if hashed == size {
		return hex.EncodeToString(data.Sum(nil)), nil
	}
	fmt.Fprintln(gaps, dataEnd, size)
	return fmt.Sprintf("%x+%x", data.Sum(nil), gaps.Sum(nil)), nil
}

// nextData returns the start of the first chunk from offset on that is not all a
// hole, or size if there is none.
func (h *handle) nextData(offset, size int64) int64 {
	next, err := unix.Seek(h.fd, offset, unix.SEEK_DATA)
	switch {
	case errors.Is(err, unix.ENXIO), next >= size:
		return size
	case err != nil:
		return offset
	}
	return next - next%chunkSize
}
