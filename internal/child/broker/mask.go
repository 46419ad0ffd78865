package broker

import (
	"bytes"
	"net/http"
	"slices"
	"strings"

	"github.com/cordon/cordon/internal/model/route"
)

// minHeld is the length of the shortest word that a masker holds back.
const minHeld = 4

// secrets are the texts that must not reach the workload, should an upstream echo them.
type secrets [][]byte

func newSecrets(spellings []string) secrets { return secrets(nil).with(spellings) }

// with returns s and further spellings, and leaves s as it is.
func (s secrets) with(spellings []string) secrets {
	for _, text := range spellings {
		if len(text) >= route.MinSoughtBytes && !slices.ContainsFunc(s, func(known []byte) bool { return string(known) == text }) {
			s = append(slices.Clip(s), []byte(text))
		}
	}
	return s
}

// mask overwrites each secret in p with asterisks. The length is unchanged, so framing
// stays valid.
func (s secrets) mask(p []byte) (found bool) {
	// Find all before overwriting any, since two secrets may overlap.
	var matches [][]byte
	for _, secret := range s {
		for rest := p; ; {
			i := bytes.Index(rest, secret)
			if i < 0 {
				break
			}
			matches, rest = append(matches, rest[i:i+len(secret)]), rest[i+len(secret):]
		}
	}
	for _, match := range matches {
		copy(match, strings.Repeat("*", len(match)))
	}
	return matches != nil
}

func (s secrets) maskText(text string) string {
	if p := []byte(text); s.mask(p) {
		return string(p)
	}
	return text
}

func (s secrets) maskHeader(h http.Header) {
	for _, values := range h {
		for i, value := range values {
			values[i] = s.maskText(value)
		}
	}
}

// A masker masks a stream, in which a secret may straddle two pieces.
//
// It holds back the word at the end of each piece, whatever that word is. If it held back
// only prefixes of the secret, a workload that can get its own text echoed could guess the
// secret a byte at a time, by watching where replies pause.
type masker struct {
	secrets secrets
	// buffer has the stream's latest bytes. held counts those at its end not yet returned.
	buffer []byte
	held   int
	found  bool
}

// pass masks the next piece, and returns the bytes that can be forwarded now. They are
// valid until the next call.
func (m *masker) pass(p []byte) []byte {
	window := 0
	for _, secret := range m.secrets {
		window = max(window, len(secret)-1)
	}
	kept := copy(m.buffer, m.buffer[max(0, len(m.buffer)-window):])
	start := kept - m.held
	m.buffer = append(m.buffer[:kept], p...)
	m.found = m.secrets.mask(m.buffer) || m.found

	end, word := len(m.buffer), 0
	for word < min(window, end) && inWord(m.buffer[end-1-word]) {
		word++
	}
	if m.held = min(word, end-start); word < minHeld {
		m.held = 0
	}
	return m.buffer[start : end-m.held]
}

// flush returns what is held back, valid until the next pass.
func (m *masker) flush() []byte {
	rest := m.buffer[len(m.buffer)-m.held:]
	m.held = 0
	return rest
}

// inWord reports whether c can be part of a word that is held back. The bytes that end
// events and JSON cannot, so those are never delayed.
func inWord(c byte) bool { return c > ' ' && c <= '~' && c != '"' && c != '}' }
