package broker

import (
	"bytes"
	"errors"
	"fmt"
	"io"
	"net/http"
	"path"
	"slices"
	"strings"
	"sync"
	"sync/atomic"

	"github.com/cordon/cordon/internal/child/broker/coding"
	"github.com/cordon/cordon/internal/child/broker/usage"
)

// maxReadAhead bounds the bytes of all the requests that are held in memory to learn
// what they may cost. It is as much as Anthropic takes in one request.
const maxReadAhead = 32 << 20

var errTooLarge = errors.New("the requests that are being checked come to more than 32 MiB")

// A prompt is what an account needs to know of a request. The zero prompt reserves
// nothing, and is charged only the figures in its reply.
type prompt struct {
	usage.Request
	// estimated is set if the request is assumed to run a model, so that tokens which its
	// reply does not report are estimated.
	estimated bool
	// fetches is the id of the stored reply that the request may be fetching.
	fetches string
}

// bound returns the most tokens that the request may cost.
func (p *prompt) bound() uint64 { return p.Input + p.Output + p.Loop }

// generates reports whether a path is one at which a vendor's API runs a model.
func generates(path string) bool {
	return hasSuffix(path, "/v1/messages", "/completions", "/v1/responses", "/interactions", ":generateContent", ":streamGenerateContent")
}

// isFree reports whether a path is one at which a vendor's API takes a body and runs no model.
func isFree(path string) bool {
	return hasSuffix(path, "/count_tokens", "/input_tokens", ":countTokens", ":computeTokens", "/cancel", "/files")
}

func hasSuffix(text string, suffixes ...string) bool {
	return slices.ContainsFunc(suffixes, func(suffix string) bool { return strings.HasSuffix(text, suffix) })
}

// promptOf works out what a request may cost. target is its path on the upstream. If the
// route has a budget, promptOf reads ahead in body.
func promptOf(r *http.Request, body *replayedBody, target string, hasBudget bool) (p prompt) {
	if r.ContentLength == 0 { // no model is prompted without a body
		return prompt{fetches: path.Base(strings.TrimSuffix(target, "/cancel"))}
	}
	p.estimated = generates(target) || hasBudget && !isFree(target)
	switch {
	case !hasBudget:
	case r.Header.Get("Content-Encoding") != "":
		p.Request = usage.Unbounded()
	default:
		p.Request = usage.ReadRequest(io.MultiReader(bytes.NewReader(body.held.bytes), readerFunc(body.readAhead)))
	}
	p.Stream = p.Stream || strings.HasSuffix(target, ":streamGenerateContent")
	return p
}

// A readAhead buffers part of a request, and counts the bytes in a total that all requests
// share.
type readAhead struct {
	total *atomic.Int64
	bytes []byte
}

// add appends p, and returns an error if the shared total is then over its bound.
func (h *readAhead) add(p []byte) error {
	h.bytes = append(h.bytes, p...)
	if h.total.Add(int64(len(p))) > maxReadAhead {
		return errTooLarge
	}
	return nil
}

// take removes the first n bytes, and returns them.
func (h *readAhead) take(n int) []byte {
	first := h.bytes[:n]
	if h.bytes = h.bytes[n:]; len(h.bytes) == 0 {
		h.bytes = nil
	}
	h.total.Add(-int64(n))
	return first
}

// release drops what is left.
func (h *readAhead) release() {
	h.total.Add(-int64(len(h.bytes)))
	h.bytes = nil
}

type readerFunc func([]byte) (int, error)

func (f readerFunc) Read(p []byte) (int, error) { return f(p) }

// A replayedBody is a request body that returns the bytes read ahead, and then the rest.
type replayedBody struct {
	io.ReadCloser
	// mu guards held once the transport has the body. The transport may still read it after
	// the handler has returned.
	mu   sync.Mutex
	held readAhead
	// err is the error, such as io.EOF, that the body returned during the read-ahead.
	err error
}

// whole reads all of the body ahead, unless it is longer than limit.
func (b *replayedBody) whole(limit int) ([]byte, error) {
	_, err := io.Copy(io.Discard, io.LimitReader(readerFunc(b.readAhead), int64(limit+1-len(b.held.bytes))))
	if len(b.held.bytes) > limit {
		return nil, fmt.Errorf("the request is longer than the %d bytes that can be checked", limit)
	}
	return b.held.bytes, err
}

func (b *replayedBody) readAhead(p []byte) (n int, err error) {
	if b.err != nil {
		return 0, b.err
	}
	n, b.err = b.ReadCloser.Read(p[:min(len(p), coding.PieceSize)])
	if err := b.held.add(p[:n]); err != nil {
		return 0, err
	}
	return n, b.err
}

func (b *replayedBody) Read(p []byte) (int, error) {
	b.mu.Lock()
	n := copy(p, b.held.take(min(len(p), len(b.held.bytes))))
	more, err := len(b.held.bytes) > 0, b.err
	b.mu.Unlock()
	switch {
	case more:
		return n, nil
	case n > 0 || err != nil:
		return n, err
	}
	return b.ReadCloser.Read(p)
}

// release frees what has not been read, and makes a later Read fail.
func (b *replayedBody) release() {
	b.mu.Lock()
	defer b.mu.Unlock()
	if len(b.held.bytes) > 0 {
		b.held.release()
		b.err = http.ErrBodyReadAfterClose
	}
}

// promptIn finds out what a WebSocket message may cost. Most messages of the vendors'
// protocols only prepare for a reply, and those reserve nothing.
func promptIn(message []byte) prompt {
	p := prompt{Request: usage.ReadRequest(bytes.NewReader(message)), estimated: true}
	if p.Typed && !p.Creates {
		return prompt{}
	}
	p.Stream = true
	return p
}
