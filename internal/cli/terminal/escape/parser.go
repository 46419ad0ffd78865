// Package escape reads the two byte streams of a terminal: it tells keys from pastes and
// replies in the input, and records the screen and the modes that the output sets up. It makes
// no system call.
package escape

import (
	"bytes"
	"iter"
	"strconv"
	"strings"
)

const (
	enq, bel, can, sub, esc = 0x05, 0x07, 0x18, 0x1a, 0x1b
	// maxSequence bounds the sequences that are understood. Longer ones are only passed over.
	maxSequence = 4096
)

// Abort ends whatever sequence a terminal is in the middle of.
const Abort = "\x18\x1b\\"

type state int

const (
	inText state = iota
	afterEscape
	inIntermediates
	inCSI
	// inString is within an OSC, DCS, APC, PM or SOS.
	inString
)

// A token is a run of text, or a sequence, or as much of a sequence as one write holds.
type token struct {
	raw    []byte
	isText bool
	// sequence is the whole sequence without its ESC, if raw completes one. A string's
	// terminator is left out.
	sequence string
}

// A parser splits a stream into tokens, however it is cut into writes.
type parser struct {
	state state
	// begun is the start of the sequence in progress.
	begun []byte
}

// tokens yields tokens whose raw bytes add up to data.
func (p *parser) tokens(data []byte) iter.Seq[token] {
	return func(yield func(token) bool) {
		for len(data) > 0 {
			t := p.next(data)
			if data = data[len(t.raw):]; !yield(t) {
				return
			}
		}
	}
}

func (p *parser) next(data []byte) token {
	if p.state == inText && data[0] != esc {
		text, _, _ := bytes.Cut(data, []byte{esc})
		return token{raw: text, isText: true}
	}
	for i, c := range data {
		switch {
		case p.state == inText:
			p.state, p.begun = afterEscape, p.begun[:0]
			continue
		case p.state == inString && c == bel && p.begun[0] == ']':
			return p.end(data[:i+1], true)
		case p.state == inString && c != can && c != sub && c != esc:
		case c < ' ':
			// A control character cuts a sequence short. A string's terminator begins with ESC too.
			return p.end(data[:i], p.state == inString && c == esc)
		case p.state == afterEscape && c == '[':
			p.state = inCSI
		case p.state == afterEscape && strings.IndexByte("]P_^X", c) >= 0:
			p.state = inString
		case p.state == inCSI && c < '@':
		case c < '0':
			p.state = inIntermediates
		default:
			p.keep(c)
			return p.end(data[:i+1], true)
		}
		p.keep(c)
	}
	return token{raw: data}
}

func (p *parser) keep(c byte) {
	if len(p.begun) < maxSequence {
		p.begun = append(p.begun, c)
	}
}

func (p *parser) end(raw []byte, complete bool) token {
	p.state = inText
	if !complete || len(p.begun) == maxSequence {
		return token{raw: raw}
	}
	return token{raw: raw, sequence: string(p.begun)}
}

// unfinished returns the bytes that put a terminal in the parser's state again.
func (p *parser) unfinished() string {
	switch {
	case p.state == inText:
		return ""
	case len(p.begun) == maxSequence:
		return "\x1b_" // Terminals ignore the rest as an application's command.
	}
	return "\x1b" + string(p.begun)
}

// A control is a CSI sequence.
type control struct {
	// name is the private prefix, the intermediates and the final byte, as in "?h" or " q".
	name   string
	params []string
}

func parseControl(sequence string) (c control, ok bool) {
	body, ok := strings.CutPrefix(sequence, "[")
	if !ok {
		return c, false
	}
	rest := strings.TrimLeft(body, "<=>?")
	final := strings.TrimLeft(rest, "0123456789:;")
	return control{body[:len(body)-len(rest)] + final, strings.Split(rest[:len(rest)-len(final)], ";")}, true
}

// number returns part j of parameter i, or otherwise if that is left out.
func (c control) number(i, j, otherwise int) int {
	if i < len(c.params) {
		if parts := strings.Split(c.params[i], ":"); j < len(parts) {
			if n, err := strconv.Atoi(parts[j]); err == nil {
				return n
			}
		}
	}
	return otherwise
}
