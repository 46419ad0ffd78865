package wire

import (
	"encoding/binary"

	"golang.org/x/crypto/cryptobyte"
)

const (
	recordChangeCipher = 20
	recordAlert        = 21
	recordHandshake    = 22
	recordHeartbeat    = 24

	recordHeaderSize    = 5
	handshakeHeaderSize = 4
	alertSize           = 2

	typeClientHello     = 1
	extensionServerName = 0

	// maxHello is above what the fields of a hello can add up to.
	maxHello = 1<<17 + 1024

	// retryRandom marks a ServerHello as a HelloRetryRequest (RFC 8446, 4.1.3).
	retryRandom = "\xcf\x21\xad\x74\xe5\x9a\x61\x11\xbe\x1d\x8c\x02\x1e\x65\xb8\x91" +
		"\xc2\xa2\x11\x16\x7a\xbb\x8c\x5e\x07\x9e\x09\xe2\xc8\xa8\x33\x9c"
	randomOffset = recordHeaderSize + handshakeHeaderSize + 2
)

// tlsClient is the scanner for a client's TLS records. It stops after the first
// ClientHello, or after the second if the server asks for a retry. No later hello can be
// unencrypted.
type tlsClient struct {
	header []byte // of the record being read
	left   int    // unread bytes of a handshake record's body
	hello  hello
	hellos int
	// sure is set once the stream is beyond doubt TLS. Until then, what does not
	// parse is some other protocol that happens to begin with the same byte.
	sure bool
	// usualVersion is set if the current record has TLS's major version, 3. Some servers
	// accept other versions, so those records are parsed too, but do not set sure.
	usualVersion bool
	retry        bool // the server asked for a second hello
}

func startTLS(w *Watcher) {
	c := &tlsClient{}
	w.client.scanner = c
	w.follow(&tlsServer{client: c})
}

func (c *tlsClient) scan(w *Watcher, p []byte) (int, error) {
	if c.hellos == 2 || c.hellos == 1 && w.server.scanner == nil && !c.retry {
		w.ignore()
		return 0, nil
	}
	if c.left == 0 {
		n := fill(&c.header, p, recordHeaderSize)
		if len(c.header) < recordHeaderSize {
			return n, nil
		}
		return n, c.beginRecord(w)
	}

	if len(c.hello.buf) == 0 && p[0] != typeClientHello {
		return 0, c.giveUp(w, "a TLS handshake does not begin with a hello")
	}
	c.sure = c.sure || c.usualVersion
	n, names, ok := c.hello.feed(p[:min(len(p), c.left)])
	c.left -= n
	for _, name := range names {
		c.sure = true
		if err := w.check(Claim{Host: name, Place: "TLS server name"}); err != nil {
			return 0, err
		}
	}
	if !ok {
		return n, c.giveUp(w, "the TLS hello is malformed")
	}
	if c.hello.complete() {
		c.hello, c.sure, w.boundary = hello{}, true, true
		c.hellos++
	}
	return n, nil
}

func (c *tlsClient) beginRecord(w *Watcher) error {
	kind, size := c.header[0], int(binary.BigEndian.Uint16(c.header[3:]))
	c.usualVersion, c.header = c.header[1] == 3, c.header[:0]
	switch {
	case kind == recordHandshake:
		c.left = size
	case kind == recordAlert && size == alertSize:
		// Skip alerts: servers ignore warnings, even before the hello.
		c.sure, w.client.skip = c.sure || c.usualVersion, alertSize
	case c.sure && recordChangeCipher <= kind && kind <= recordHeartbeat:
		// Skip these records: a server that asks for a retry ignores early data.
		w.client.skip = int64(size)
	default:
		return c.giveUp(w, "a TLS handshake is interrupted by something else")
	}
	return nil
}

// giveUp returns an UnreadableError if the stream is surely TLS, and otherwise stops watching.
func (c *tlsClient) giveUp(w *Watcher, why string) error {
	if c.sure {
		return UnreadableError(why)
	}
	w.ignore()
	return nil
}

// tlsServer reads just enough to tell whether the server asks for a retry.
type tlsServer struct {
	client *tlsClient
	start  []byte
}

func (s *tlsServer) scan(w *Watcher, p []byte) (int, error) {
	if len(s.start) == 0 && p[0] == recordAlert {
		w.server.skip = recordHeaderSize + alertSize
		return 0, nil
	}
	n := fill(&s.start, p, randomOffset+len(retryRandom))
	if s.start[0] != recordHandshake {
		w.server = side{}
	} else if len(s.start) == randomOffset+len(retryRandom) {
		s.client.retry = string(s.start[randomOffset:]) == retryRandom
		w.server = side{}
	}
	return n, nil
}

// A hello is a ClientHello being put together. Each server name is reported as
// soon as it is whole, because a router may act on it without the rest.
type hello struct {
	buf  []byte
	size int // the total size, header included; 0 until the header is read
	next int // where the next extension begins; 0 until the first is found
}

func (h *hello) complete() bool { return h.size > 0 && len(h.buf) == h.size }

// feed consumes the hello's bytes from p, and returns the server names that they complete.
// It reports false for a malformed hello.
func (h *hello) feed(p []byte) (n int, names []string, ok bool) {
	if h.size == 0 {
		if n = fill(&h.buf, p, handshakeHeaderSize); len(h.buf) < handshakeHeaderSize {
			return n, nil, true
		}
		h.size = handshakeHeaderSize + int(binary.BigEndian.Uint32(h.buf)&0xffffff)
		if h.size > maxHello {
			return n, nil, false
		}
	}
	n += fill(&h.buf, p[n:], h.size)

	if h.next == 0 {
		var session, ciphers, compression cryptobyte.String
		var extensions uint16
		s := cryptobyte.String(h.buf[handshakeHeaderSize:])
		if !s.Skip(2+32) || !s.ReadUint8LengthPrefixed(&session) || !s.ReadUint16LengthPrefixed(&ciphers) ||
			!s.ReadUint8LengthPrefixed(&compression) {
			return n, nil, !h.complete()
		}
		if !s.ReadUint16(&extensions) {
			return n, nil, !h.complete() || s.Empty()
		}
		if h.next = len(h.buf) - len(s); h.next+int(extensions) != h.size {
			return n, nil, false
		}
	}
	for h.next < h.size {
		var kind uint16
		var body cryptobyte.String
		s := cryptobyte.String(h.buf[h.next:])
		if !s.ReadUint16(&kind) || !s.ReadUint16LengthPrefixed(&body) {
			return n, names, !h.complete()
		}
		h.next = len(h.buf) - len(s)
		if kind == extensionServerName {
			if names, ok = appendServerNames(names, body); !ok {
				return n, names, false
			}
		}
	}
	return n, names, true
}

// appendServerNames appends every name in a server_name extension, whatever its type:
// servers differ in which they use.
func appendServerNames(names []string, body cryptobyte.String) ([]string, bool) {
	var list, name cryptobyte.String
	if !body.ReadUint16LengthPrefixed(&list) || !body.Empty() {
		return names, false
	}
	for !list.Empty() {
		if !list.Skip(1) || !list.ReadUint16LengthPrefixed(&name) {
			return names, false
		}
		if len(name) > 0 {
			names = append(names, string(name))
		}
	}
	return names, true
}
