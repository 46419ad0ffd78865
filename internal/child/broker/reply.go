package broker

import (
	"bytes"
	"encoding/binary"
	"errors"
	"io"
	"strings"
	"time"

	"github.com/cordon/cordon/internal/child/broker/coding"
	"github.com/cordon/cordon/internal/child/broker/usage"
)

// holdTime is how long held-back bytes wait for the next piece before they are sent
// anyway. The upstream may be waiting for the workload to answer them.
const holdTime = 50 * time.Millisecond

var errEchoed = errors.New("its compressed reply held the secret, and was cut off")

// A reply is a body on its way to the workload. It is counted and searched for the
// secret, and otherwise passes byte for byte, compressed if it came so.
type reply struct {
	io.Closer
	x       *exchange
	decoder *coding.Decoder
	scanner usage.Scanner
	masker  masker
	// decompress makes Read return the decompressed content.
	decompress bool
	// messages is nil unless the reply is gRPC.
	messages *grpcFraming

	// ahead delivers the next piece, while a goroutine is reading it. Close ends that read.
	ahead chan coding.Piece
	// withheld are compressed bytes whose content has not been fully checked for the secret.
	withheld   []byte
	compressed bool
	size       int64

	out bytes.Buffer
	err error
}

func newReply(x *exchange) *reply {
	res := x.response
	r := &reply{Closer: res.Body, x: x, decoder: coding.NewDecoder(res.Body, res.Header.Get("Content-Encoding")), masker: masker{secrets: x.secrets}}
	if strings.HasPrefix(res.Header.Get("Content-Type"), "application/grpc") {
		r.messages = new(grpcFraming)
	}
	return r
}

// A grpcFraming follows the boundaries of gRPC's messages, at which nothing need be held back.
type grpcFraming struct {
	// prefix has the bytes so far of a message's flag and length, and left counts those of its content.
	prefix []byte
	left   uint32
}

// endsMessage takes the next piece of a reply, and reports whether that ends at a boundary.
func (f *grpcFraming) endsMessage(p []byte) bool {
	const prefixSize = 5
	for len(p) > 0 {
		if n := min(uint32(len(p)), f.left); n > 0 { //nolint:gosec // A piece is small.
			p, f.left = p[n:], f.left-n
		} else if f.prefix, p = append(f.prefix, p[0]), p[1:]; len(f.prefix) == prefixSize {
			f.left, f.prefix = binary.BigEndian.Uint32(f.prefix[1:]), f.prefix[:0]
		}
	}
	return f.left == 0 && len(f.prefix) == 0
}

// A plainReply is a body that passes as it is.
type plainReply struct {
	io.ReadCloser
	x *exchange
}

func (r *plainReply) Read(p []byte) (int, error) {
	n, err := r.ReadCloser.Read(p)
	if errors.Is(err, io.EOF) {
		r.x.finish(whole)
	}
	return n, err
}

func (r *reply) Read(p []byte) (int, error) {
	for r.out.Len() == 0 {
		if r.err != nil {
			return 0, r.err
		}
		if next, ok := r.await(); ok {
			r.take(next)
		} else {
			r.release()
		}
	}
	return r.out.Read(p)
}

// await returns the next piece. It reports false if none came before the held-back
// bytes were due.
func (r *reply) await() (coding.Piece, bool) {
	var patience <-chan time.Time
	if r.masker.held > 0 {
		patience = time.After(holdTime)
		if r.ahead == nil {
			ahead := make(chan coding.Piece, 1)
			r.ahead = ahead
			go func() { ahead <- r.decoder.Next() }()
		}
	}
	if r.ahead == nil {
		return r.decoder.Next(), true
	}
	select {
	case p := <-r.ahead:
		r.ahead = nil
		return p, true
	case <-patience:
		return coding.Piece{}, false
	}
}

// take counts a piece, checks it for the secret, and queues what may be sent in r.out.
func (r *reply) take(p coding.Piece) {
	x := r.x
	r.scanner.Scan(p.Plain)
	x.reservation.read(r.scanner.Reading())
	if r.compressed && !p.Decoded {
		r.release()
	}
	r.compressed = p.Decoded && !r.decompress

	if masked := r.masker.pass(p.Plain); r.compressed {
		r.withheld = append(r.withheld, p.Wire...)
	} else {
		r.out.Write(masked)
	}
	size := len(p.Plain)
	if p.Decoded {
		size = len(p.Wire)
	}
	x.countReceived(size)
	if r.compressed && r.masker.found {
		x.failed(errEchoed)
		r.err = errEchoed
		return
	}
	r.size += int64(size)

	// Detect the end at the last byte, without waiting for EOF: the workload may act on that
	// byte at once, so the charges must be settled first.
	complete := errors.Is(p.Err, io.EOF) || r.size == x.response.ContentLength && (p.Drained || !p.Decoded)
	if r.messages != nil && r.messages.endsMessage(p.Plain) || complete || p.Err != nil || p.Drained && r.masker.held == 0 {
		r.release()
	}
	if complete {
		x.finish(whole)
	}
	if r.err = p.Err; r.err != nil {
		x.secrets.maskHeader(x.response.Trailer)
	}
}

// release queues all held-back bytes in r.out.
func (r *reply) release() {
	if rest := r.masker.flush(); !r.compressed {
		r.out.Write(rest)
	}
	r.out.Write(r.withheld)
	r.withheld = r.withheld[:0]
}
