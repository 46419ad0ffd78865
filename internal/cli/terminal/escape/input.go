package escape

import (
	"strings"
	"time"
)

const (
	// loneEscape is how long after an ESC the next byte belongs to it. Later, the ESC was a key.
	loneEscape = 50 * time.Millisecond
	// stalled is how long a sequence or a paste may pause before it counts as over. Alt-] and
	// Alt-P look like the start of a string that never ends.
	stalled = 2 * time.Second
)

// A Kind is a sort of input.
type Kind int

// The kinds of input.
const (
	// Other is a function key, the mouse, or a part of a sequence.
	Other Kind = iota
	// Key is the press of a key that has an ASCII code, with Ctrl or with no modifier.
	Key
	// Release is the release of a key, or the press of a modifier by itself.
	Release
	// Paste is text that the terminal has marked as pasted, or one of the marks.
	Paste
	// Reply is what the terminal says by itself or in answer to a query.
	Reply
)

// An Input is one thing that a terminal has sent.
type Input struct {
	Kind Kind
	Raw  []byte
	// Code is a Key's ASCII code, such as 0x1d for Ctrl-], however the terminal encodes it.
	Code byte
}

// A Decoder splits a terminal's input. It holds no byte back.
type Decoder struct {
	parser  parser
	pasting bool
	last    time.Time
}

// Decode returns the inputs in data, which was read at now. Their Raw bytes add up to data.
func (d *Decoder) Decode(data []byte, now time.Time) (inputs []Input) {
	if pause := now.Sub(d.last); pause > stalled || pause > loneEscape && d.parser.state == afterEscape && !d.pasting {
		d.parser.state, d.pasting = inText, false
	}
	d.last = now
	for t := range d.parser.tokens(data) {
		switch {
		case d.pasting || t.sequence == "[200~":
			d.pasting = t.sequence != "[201~"
			inputs = append(inputs, Input{Kind: Paste, Raw: t.raw})
		case t.isText:
			for i, c := range t.raw {
				inputs = append(inputs, Input{Kind: Key, Raw: t.raw[i : i+1], Code: c})
			}
		case string(data) == "\x1b" && len(t.raw) == 1:
			inputs = append(inputs, Input{Kind: Key, Raw: t.raw, Code: esc})
		case len(t.raw) > 0:
			input := Input{Raw: t.raw}
			// The start of a sequence that came in an earlier read has been passed on already.
			if t.raw[0] == esc {
				input.Kind, input.Code = classify(t.sequence)
			}
			inputs = append(inputs, input)
		}
	}
	return inputs
}

func classify(sequence string) (Kind, byte) {
	// From the kitty keyboard protocol.
	const release, firstModifier, lastModifier = 3, 57441, 57454
	c, isControl := parseControl(sequence)
	switch code := c.number(0, 0, 0); {
	case sequence == "":
		return Other, 0
	case strings.IndexByte("]P_\\", sequence[0]) >= 0:
		return Reply, 0
	case !isControl:
		return Other, 0
	case c.number(1, 1, 1) == release, c.name == "u" && code >= firstModifier && code <= lastModifier:
		return Release, 0
	case c.name == "u":
		// Under another layout, the key's place on a US keyboard counts.
		if code > 0x7f {
			code = c.number(0, 2, code)
		}
		return keyOf(code, c.number(1, 0, 1))
	case c.name == "~" && code == 27:
		// This is xterm's modifyOtherKeys.
		return keyOf(c.number(2, 0, 0), c.number(1, 0, 1))
	case c.name[0] == '?', c.name[0] == '>', len(c.name) == 1 && strings.Contains("RntIO", c.name):
		return Reply, 0
	}
	return Other, 0
}

// keyOf converts a key's code and its modifiers, which are one more than their bits.
func keyOf(code, modifiers int) (Kind, byte) {
	const ctrl, capsLock, numLock = 4, 64, 128
	switch held := (modifiers - 1) &^ (capsLock | numLock); {
	case code <= 0 || code > 0x7f:
	case held == 0:
		return Key, byte(code)
	case held == ctrl && code >= '@':
		return Key, byte(code) & 0x1f
	}
	return Other, 0
}
