package broker

import (
	"bytes"
	"errors"
	"io"
	"time"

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
	decoder *decoder
	scanner usage.Scanner
	masker  masker
	// decompress makes Read return the decompressed content.
	decompress bool

	// ahead delivers the next piece, while a goroutine is reading it. Close ends that read.
	ahead chan piece
	// withheld are compressed bytes whose content has not been fully checked for the secret.
	withheld   []byte
	compressed bool
	size       int64

	out bytes.Buffer
	err error
}

func newReply(x *exchange) *reply {
	res := x.response
	return &reply{Closer: res.Body, x: x, decoder: newDecoder(res.Body, res.Header.Get("Content-Encoding")), masker: masker{secrets: x.secrets}}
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
func (r *reply) await() (piece, bool) {
	var patience <-chan time.Time
	if r.masker.held > 0 {
		patience = time.After(holdTime)
		if r.ahead == nil {
			ahead := make(chan piece, 1)
			r.ahead = ahead
			go func() { ahead <- r.decoder.next() }()
		}
	}
	if r.ahead == nil {
		return r.decoder.next(), true
	}
	select {
	case p := <-r.ahead:
		r.ahead = nil
		return p, true
	case <-patience:
		return piece{}, false
	}
}

// take counts a piece, checks it for the secret, and queues what may be sent in r.out.
func (r *reply) take(p piece) {
	x := r.x
	r.scanner.Scan(p.plain)
	x.reservation.read(r.scanner.Reading())
	if r.compressed && !p.decoded {
		r.release()
	}
	r.compressed = p.decoded && !r.decompress

	if masked := r.masker.pass(p.plain); r.compressed {
		r.withheld = append(r.withheld, p.wire...)
	} else {
		r.out.Write(masked)
	}
	size := len(p.plain)
	if p.decoded {
		size = len(p.wire)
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
	complete := errors.Is(p.err, io.EOF) || r.size == x.response.ContentLength && (p.drained || !p.decoded)
	if complete || p.err != nil || p.drained && r.masker.held == 0 {
		r.release()
	}
	if complete {
		x.finish(whole)
	}
	if r.err = p.err; r.err != nil {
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
