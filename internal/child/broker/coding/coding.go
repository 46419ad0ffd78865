// Package coding reads an HTTP body both as it was sent and decompressed. It runs in the
// gateway, without privilege.
package coding

import (
	"bufio"
	"compress/flate"
	"compress/gzip"
	"compress/zlib"
	"errors"
	"io"
	"strings"

	"github.com/andybalholm/brotli"
	"github.com/klauspost/compress/zstd"
)

const (
	// PieceSize is larger than flate's window, so that one Read returns all of flate's pending
	// output.
	PieceSize = 48 << 10
	// BulkSize is that of the pieces of a plain body that arrives faster than it is read.
	BulkSize = 128 << 10
	// maxZstdWindow is the most that HTTP's zstd coding may use (RFC 9659).
	maxZstdWindow = 8 << 20
)

// Supported reports whether a content coding can be decompressed.
func Supported(coding string) bool { return decoderFor(coding) != nil }

// decoderFor returns the decompressor for a content coding, or nil if there is none.
func decoderFor(coding string) func(*recorder) (io.Reader, error) {
	switch strings.ToLower(strings.TrimSpace(coding)) {
	case "gzip", "x-gzip":
		return func(r *recorder) (io.Reader, error) { return gzip.NewReader(r) }
	case "deflate":
		return func(r *recorder) (io.Reader, error) {
			// Some servers leave zlib's header out.
			if first, err := r.source.Peek(1); err == nil && first[0]&0x0f != 8 {
				return flate.NewReader(r), nil
			}
			return zlib.NewReader(r)
		}
	case "br":
		return func(r *recorder) (io.Reader, error) { return brotli.NewReader(r), nil }
	case "zstd":
		// With no concurrency it has no goroutines, and needs no closing.
		return func(r *recorder) (io.Reader, error) {
			return zstd.NewReader(r, zstd.WithDecoderConcurrency(1), zstd.WithDecoderMaxWindow(maxZstdWindow))
		}
	}
	return nil
}

// A Piece is the result of one read of a body. Its bytes are valid until the next read.
type Piece struct {
	Plain []byte
	// If Decoded is set, Wire holds the compressed bytes consumed to produce Plain, and
	// Drained means that the decompressor holds no more output for the bytes read so far.
	Decoded, Drained bool
	Wire             []byte
	Err              error
}

// A Decoder reads a body both as it was sent and decompressed. If decompression fails
// it passes the remaining bytes on as they are, for the client to deal with.
type Decoder struct {
	body     io.Reader
	open     func(*recorder) (io.Reader, error)
	recorder *recorder
	plain    io.Reader
	buffer   []byte
}

// NewDecoder returns a decoder for a body with this Content-Encoding.
func NewDecoder(body io.Reader, coding string) *Decoder {
	d := &Decoder{body: body, open: decoderFor(coding)}
	if d.open == nil {
		d.buffer = make([]byte, PieceSize/3)
		return d
	}
	d.recorder, d.buffer = &recorder{source: bufio.NewReader(body)}, make([]byte, PieceSize)
	d.body = d.recorder.source
	return d
}

// Next reads the body once.
func (d *Decoder) Next() Piece {
	if d.open == nil {
		n, err := d.body.Read(d.buffer)
		p := Piece{Plain: d.buffer[:n], Err: err}
		if n == len(d.buffer) && n < BulkSize {
			d.buffer = make([]byte, BulkSize)
		}
		return p
	}
	r := d.recorder
	r.consumed = r.consumed[:0]
	var n int
	var err error
	if d.plain == nil {
		d.plain, err = d.open(r)
	}
	if err == nil {
		n, err = d.plain.Read(d.buffer)
	}
	p := Piece{Plain: d.buffer[:n], Decoded: true, Drained: n < len(d.buffer) || err != nil, Wire: r.consumed}
	if err != nil {
		d.open, p.Err = nil, r.err
	}
	return p
}

// A recorder keeps the bytes that a decompressor reads. It has ReadByte so that flate
// reads no more than it needs.
type recorder struct {
	source   *bufio.Reader
	consumed []byte
	err      error
}

func (r *recorder) Read(p []byte) (int, error) {
	n, err := r.source.Read(p)
	r.consumed = append(r.consumed, p[:n]...)
	return n, r.note(err)
}

func (r *recorder) ReadByte() (byte, error) {
	c, err := r.source.ReadByte()
	if err == nil {
		r.consumed = append(r.consumed, c)
	}
	return c, r.note(err)
}

// note records an error of the body itself, to tell it from an error of decompression.
func (r *recorder) note(err error) error {
	if err != nil && (r.err == nil || errors.Is(r.err, io.EOF)) {
		r.err = err
	}
	return err
}
