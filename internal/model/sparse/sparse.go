// Package sparse writes files with holes in place of zeros. It needs no privilege.
package sparse

import (
	"bytes"
	"os"
)

// blockSize is the smallest hole that the common filesystems can keep.
const blockSize = 4096

// HasHoles reports whether a file takes less space than its size, given
// st_size and st_blocks. That is how cp(1) decides whether to make holes.
func HasHoles(size, blocks int64) bool { return blocks < size/512 }

// Writer fills a new, empty file, and leaves out each block of zeros.
// The file has its full size only after Finish.
type Writer struct {
	file *os.File
	// size is where the next byte goes, and written where the file ends so far.
	size, written int64
}

// NewWriter returns a Writer for file, which stays the caller's to close.
func NewWriter(file *os.File) *Writer { return &Writer{file: file} }

func (w *Writer) Write(p []byte) (n int, err error) {
	for n < len(p) {
		hole := w.run(p[n:], true)
		w.Skip(int64(hole))
		n += hole
		data := p[n : n+w.run(p[n:], false)]
		if len(data) == 0 {
			break
		}
		done, err := w.file.WriteAt(data, w.size)
		n, w.size = n+done, w.size+int64(done)
		if w.written = w.size; err != nil {
			return n, err
		}
	}
	return n, nil
}

// run returns the length of the blocks at the start of p that are all zeros, or
// of those that are not. Blocks are aligned to the file, and not to p.
func (w *Writer) run(p []byte, zeros bool) (n int) {
	for n < len(p) {
		end := min(len(p), n+blockSize-int((w.size+int64(n))%blockSize))
		if IsZero(p[n:end]) != zeros {
			break
		}
		n = end
	}
	return n
}

// Skip adds n zeros.
func (w *Writer) Skip(n int64) { w.size += n }

// Finish extends the file over any hole at its end.
func (w *Writer) Finish() error {
	if w.written == w.size {
		return nil
	}
	return w.file.Truncate(w.size)
}

// IsZero reports whether every byte of p is 0.
func IsZero(p []byte) bool { return len(p) == 0 || p[0] == 0 && bytes.Equal(p[1:], p[:len(p)-1]) }
