package unpack

import (
	"bufio"
	"bytes"
	"compress/gzip"
	"encoding/binary"
	"io"

	"github.com/klauspost/compress/zstd"

	"github.com/cordon/cordon/internal/model/unpackmsg"
)

const maxZstdWindow = 128 << 20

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
		return n, b.limits.TooLarge()
	}
	return n, err
}
