package usage

import (
	"bytes"
	"slices"
	"strings"
)

// A Scanner reads one reply as it passes, in pieces of any size and in constant
// memory. The reply is JSON or server-sent events, as its first byte tells. The
// zero Scanner is ready.
type Scanner struct {
	json    lexer
	framing framing
	// column counts the bytes of dataField that the current line has matched. It is negative
	// once the line is known not to be a data line.
	column  int
	afterCR bool
}

type framing uint8

const (
	undecided framing = iota
	document
	eventStream
)

const dataField = "data:"

// Reading is what a Scanner knows so far. Its Tokens never fall.
type Reading struct {
	Tokens
	// Final is set once the reply has reported its output tokens. The counts that open a
	// stream do not set it.
	Final bool
	// Events is set if the reply is a stream of server-sent events.
	Events bool
	// TextBytes is the size of the generated text that no final figures cover.
	TextBytes uint64
	// ID is the reply's id, and Event the type of its latest event. Either may be empty.
	ID, Event string
}

// Reading returns what has been found.
func (s *Scanner) Reading() Reading {
	l := &s.json
	return Reading{Tokens: l.figures.tokens, Final: l.final, Events: s.framing == eventStream, TextBytes: l.textBytes, ID: l.id, Event: l.event}
}

// NextMessage begins another WebSocket message of the same reply.
func (s *Scanner) NextMessage() {
	*s = Scanner{json: s.json}
	s.json.place, s.json.event = place{}, ""
}

// Scan takes the next piece of the reply.
func (s *Scanner) Scan(p []byte) {
	for ; s.framing == undecided && len(p) > 0; p = p[1:] {
		if c := p[0]; strings.IndexByte(" \t\r\n\ufeff", c) < 0 {
			if s.framing = eventStream; c == '{' || c == '[' {
				s.framing = document
			}
			break
		}
	}
	if s.framing == document {
		s.json.scan(p)
		return
	}
	for len(p) > 0 {
		p = p[s.scanEvents(p):]
	}
}

// scanEvents scans the start of p as server-sent events, and returns how many bytes it consumed.
func (s *Scanner) scanEvents(p []byte) int {
	c, afterCR := p[0], s.afterCR
	s.afterCR = c == '\r'
	switch {
	case c == '\n' && afterCR:
	case c == '\n' || c == '\r':
		if s.column == 0 {
			s.json.place = place{} // so that a malformed event does not spoil the next
		}
		s.column = 0
	case s.column < 0 || s.column == len(dataField):
		end := lineEnd(p)
		if s.column > 0 {
			s.json.scan(p[:end])
		}
		return end
	case c == dataField[s.column]:
		s.column++
	default:
		s.column = -1
	}
	return 1
}

// lineEnd returns the position of the first CR or LF in p, or len(p). It searches in blocks, so that
// the search for one does not run far past the other.
func lineEnd(p []byte) (end int) {
	for block := range slices.Chunk(p, 1<<10) {
		line, _, foundLF := bytes.Cut(block, []byte{'\n'})
		line, _, foundCR := bytes.Cut(line, []byte{'\r'})
		if end += len(line); foundLF || foundCR {
			break
		}
	}
	return end
}
