// Package wire finds the host names that a client claims on a TCP connection:
// the TLS server name, and the host of each plain HTTP/1 or HTTP/2 request. It
// is pure, and runs in the gateway.
//
// A Watcher follows the stream instead of holding it back. Every byte may pass
// at once, except one that would complete a forbidden name. So a protocol that
// merely begins like HTTP never stalls, and no timeout exists for a client to
// outwait by sending slowly.
//
// Once a stream is known to be TLS or HTTP, input that servers could parse in different
// ways is refused.
package wire

import (
	"fmt"
	"math"
	"strconv"
	"strings"
	"sync"
)

// Unlimited is the result of ClientUnseen or ServerUnseen once that direction needs no
// more inspection.
const Unlimited = math.MaxInt64

// A Claim is a host that the client named.
type Claim struct {
	// Host is as it was sent, and may be neither a name nor an address.
	Host string
	// Port is set if the client named a port to connect to, as in a request to a proxy.
	Port uint16
	// Place says where the name was, such as "TLS server name".
	Place string
}

// An UnreadableError says that TLS or HTTP was too malformed to name one host.
type UnreadableError string

func (e UnreadableError) Error() string { return string(e) }

func unreadable(format string, args ...any) error {
	return UnreadableError(fmt.Sprintf(format, args...))
}

// A scanner consumes the start of p, which is not empty. It either consumes a
// byte or changes the watcher's state.
type scanner interface {
	scan(w *Watcher, p []byte) (int, error)
}

// A side is the state of one direction.
type side struct {
	scanner scanner // nil if the rest need not be seen
	skip    int64   // bytes to pass before the scanner goes on
}

func (s *side) unseen() int64 {
	if s.scanner == nil {
		return Unlimited
	}
	return s.skip
}

// pass skips up to n bytes, and returns how many.
func (s *side) pass(n int) int {
	if s.scanner == nil {
		return n
	}
	n = int(min(int64(n), s.skip))
	s.skip -= int64(n)
	return n
}

// A Watcher follows one connection. Each direction may have its own goroutine.
type Watcher struct {
	check func(Claim) error

	mu             sync.Mutex
	client, server side
	// boundary is set by a scanner when the client's bytes so far end a message.
	boundary bool
	// waiting is set while the client's next bytes depend on the server's answer.
	waiting <-chan struct{}
}

// New returns a Watcher that passes each claim to check, which refuses it by
// returning an error.
func New(check func(Claim) error) *Watcher {
	return &Watcher{check: check, client: side{scanner: greeting{}}, server: side{scanner: silence{}}}
}

// Ignore stops watching.
func (w *Watcher) Ignore() {
	w.mu.Lock()
	defer w.mu.Unlock()
	w.ignore()
}

func (w *Watcher) ignore() { w.client, w.server = side{}, side{} }

// Client inspects the client's next bytes, and returns how many may be sent to the server.
//
// After an error from check, or an [UnreadableError], n covers only the messages before
// the offending one, and the connection must end. If wait is not nil, the client has sent
// bytes before the response to an upgrade: offer the rest again once wait is closed.
func (w *Watcher) Client(p []byte) (n int, wait <-chan struct{}, err error) {
	w.mu.Lock()
	defer w.mu.Unlock()
	whole := 0
	for n < len(p) {
		if n += w.client.pass(len(p) - n); n == len(p) {
			break
		}
		w.boundary, w.waiting = false, nil
		used, err := w.client.scanner.scan(w, p[n:])
		if err != nil {
			return whole, nil, err
		}
		if n += used; w.waiting != nil {
			return n, w.waiting, nil
		}
		if w.boundary {
			whole = n
		}
	}
	return n, nil, nil
}

// ClientEnded tells the watcher that the client will send no more. Some servers treat EOF
// as the end of a line, so after an error the caller must reset the server's connection.
func (w *Watcher) ClientEnded() (err error) {
	w.mu.Lock()
	defer w.mu.Unlock()
	switch s := w.client.scanner.(type) {
	case *opening:
		if len(s.line) > 0 {
			_, err = s.scan(w, []byte("\n"))
		}
	case *requests:
		err = s.endLine(w)
	}
	return err
}

// Server inspects the server's next bytes. Call it before sending them to the client.
func (w *Watcher) Server(p []byte) {
	w.mu.Lock()
	defer w.mu.Unlock()
	for {
		if p = p[w.server.pass(len(p)):]; len(p) == 0 {
			return
		}
		used, err := w.server.scanner.scan(w, p)
		if err != nil {
			w.loseServer()
		}
		p = p[used:]
	}
}

// ServerEnded says that the server will send no more.
func (w *Watcher) ServerEnded() {
	w.mu.Lock()
	defer w.mu.Unlock()
	w.loseServer()
}

// loseServer stops following the server's side. The client's side is still checked,
// but can no longer change protocol.
func (w *Watcher) loseServer() {
	if r, ok := w.server.scanner.(*responses); ok {
		r.abandon()
	}
	w.server = side{}
}

// ClientUnseen returns how many of the client's next bytes may go to SkipClient
// instead of Client.
func (w *Watcher) ClientUnseen() int64 {
	w.mu.Lock()
	defer w.mu.Unlock()
	return w.client.unseen()
}

// SkipClient accounts for n bytes that ClientUnseen allowed.
func (w *Watcher) SkipClient(n int) {
	w.mu.Lock()
	defer w.mu.Unlock()
	w.client.pass(n)
}

// ServerUnseen is ClientUnseen for the other direction.
func (w *Watcher) ServerUnseen() int64 {
	w.mu.Lock()
	defer w.mu.Unlock()
	return w.server.unseen()
}

// SkipServer accounts for n bytes that ServerUnseen allowed.
func (w *Watcher) SkipServer(n int) {
	w.mu.Lock()
	defer w.mu.Unlock()
	if w.server.pass(n) < n {
		w.loseServer()
	}
}

// greeting is the scanner of a client that has yet to send its first byte.
type greeting struct{}

func (greeting) scan(w *Watcher, p []byte) (int, error) {
	if p[0] == recordHandshake || p[0] == recordAlert {
		startTLS(w)
	} else {
		w.client.scanner = &opening{}
	}
	return 0, nil
}

// silence is the scanner of the server until the client's protocol is known. In
// neither TLS nor HTTP does the server speak then.
type silence struct{}

func (silence) scan(*Watcher, []byte) (int, error) { return 0, unreadable("the server spoke first") }

// follow makes s the server's scanner, unless the server's side is no longer watched.
func (w *Watcher) follow(s scanner) {
	if w.server.scanner != nil {
		w.server.scanner = s
	}
}

// fill appends from p until buf has size bytes, and returns how many it took.
func fill(buf *[]byte, p []byte, size int) int {
	n := min(len(p), size-len(*buf))
	*buf = append(*buf, p[:n]...)
	return n
}

// splitAuthority reads HOST[:PORT]. The port is 0 if there is none.
func splitAuthority(authority string) (host string, port uint16, err error) {
	host, digits := authority, ""
	if i := strings.LastIndexByte(authority, ':'); i > strings.LastIndexByte(authority, ']') {
		host, digits = authority[:i], authority[i+1:]
	}
	number, err := strconv.ParseUint(digits, 10, 16)
	inner, bracketed := strings.CutPrefix(host, "[")
	if bracketed {
		host, bracketed = strings.CutSuffix(inner, "]")
		if !bracketed {
			host = ""
		}
	}
	if host == "" || digits != "" && err != nil || bracketed != strings.Contains(host, ":") || strings.ContainsAny(host, `@\%`) {
		// Do not quote the authority, which may hold a password.
		return "", 0, unreadable("the host of an HTTP request is not of the form HOST[:PORT]")
	}
	return host, uint16(number), nil
}

// claimHeader checks the host in a Host header. Servers ignore the header's port, so the
// claim uses the port argument.
func (w *Watcher) claimHeader(value string, port uint16) error {
	if value == "" {
		return nil
	}
	host, _, err := splitAuthority(value)
	if err != nil {
		return err
	}
	return w.check(Claim{Host: host, Port: port, Place: "HTTP host"})
}
