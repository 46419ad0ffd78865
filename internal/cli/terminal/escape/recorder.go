package escape

import (
	"bytes"
	"slices"
	"strings"
)

const (
	// maxDrawing is how much of a screen's output is kept, at least. Twice as much may be.
	maxDrawing = 256 << 10
	// maxStyle bounds the sequences that are kept as the present colours and attributes.
	maxStyle = 512

	enterAlternate, leaveAlternate = "\x1b[?1049h", "\x1b[?1049l"
	// PlainText resets the colours, the attributes and the character set.
	PlainText = "\x1b[m\x0f\x1b(B"
	// wholeScreen resets the origin mode and the scrolling region, and moves the cursor home.
	wholeScreen = "\x1b[?6l\x1b[r"
	clearScreen = "\x1b[H\x1b[2J"
)

// A screen is a terminal's main screen or its alternate one.
type screen struct {
	// drawing is the output since the screen was last cleared, less all that does not draw.
	drawing []byte
	// inexact is set if drawing may no longer give the screen.
	inexact bool
	kitty   kittyStack
}

// A Recorder follows a program's output, so that a terminal can be put back as it was before
// the program, or brought to where the program thinks it is. It emulates no terminal: it keeps
// the output that draws, and leaves out queries, bells and writes to the clipboard, which must
// not happen twice. It is not safe for concurrent use.
type Recorder struct {
	// Query, unless nil, is called with each CSI sequence that neither draws nor sets a mode.
	Query func(sequence string)

	parser          parser
	modes           modes
	main, alternate screen
	onAlternate     bool
	style           string
}

func (r *Recorder) current() *screen {
	if r.onAlternate {
		return &r.alternate
	}
	return &r.main
}

// Record takes the next part of the output.
func (r *Recorder) Record(output []byte) {
	for t := range r.parser.tokens(output) {
		s := r.current()
		switch {
		case t.isText:
			start := len(s.drawing)
			s.drawing = append(s.drawing, t.raw...)
			kept := slices.DeleteFunc(s.drawing[start:], func(c byte) bool { return c == bel || c == enq })
			s.drawing = s.drawing[:start+len(kept)]
		case t.sequence != "":
			// Applying a sequence may change the drawing itself.
			draws := r.apply(t.sequence)
			s.drawing = append(s.drawing, draws...)
		}
		if len(s.drawing) > 2*maxDrawing {
			// Cut where no sequence and no character is in progress.
			rest := s.drawing[len(s.drawing)-maxDrawing:]
			s.drawing, s.inexact = append(s.drawing[:0], rest[max(bytes.IndexAny(rest, "\x1b\n"), 0):]...), true
		}
	}
}

// apply follows a sequence, and returns what of it draws.
func (r *Recorder) apply(sequence string) string {
	whole := "\x1b" + sequence
	if c, ok := parseControl(sequence); ok {
		return r.applyControl(c, whole)
	}
	command, argument, _ := strings.Cut(sequence, ";")
	switch command {
	case "]8": // a link
		return whole + "\x1b\\"
	case "]0", "]2":
		r.modes.note("title", false, setting{set: whole + "\a"})
	case "]10", "]11", "]12": // the default colours
		if !strings.Contains(argument, "?") {
			r.modes.note(command[1:], false, setting{whole + "\a", "\x1b]1" + command[1:] + "\a"})
		}
	case "]110", "]111", "]112":
		r.modes.note(command[2:], true, setting{})
	case "=", ">":
		r.modes.note("keypad", command == ">", setting{whole, "\x1b>"})
	case "c":
		*r = Recorder{Query: r.Query, parser: r.parser}
	default:
		if strings.IndexByte("78DEHM()*+#", sequence[0]) >= 0 {
			return whole
		}
	}
	return ""
}

func (r *Recorder) applyControl(c control, whole string) string {
	const all, scrollback, otherKeys = 2, 3, 4
	switch first := c.number(0, 0, 0); c.name {
	case "?h", "?l":
		return r.applyPrivate(c)
	case ">u", "<u", "=u":
		r.current().kitty.apply(c)
	case ">m":
		if first == otherKeys {
			r.modes.note("other keys", c.number(1, 0, 0) == 0, setting{whole, "\x1b[>4m"})
		}
	case " q":
		r.modes.note("cursor", first == 0, setting{whole, "\x1b[0 q"})
	case "r":
		if r.modes.margins = whole; first <= 1 && c.number(1, 0, 0) == 0 {
			r.modes.margins = ""
		}
		return whole
	case "m":
		if first == 0 || len(r.style) > maxStyle {
			r.style = ""
		}
		r.style += whole
		return whole
	case "J":
		if s := r.current(); first == all {
			s.drawing, s.inexact = append(s.drawing[:0], r.modes.margins+r.style+"\x1b[H"...), false
		}
		if first != scrollback {
			return whole
		}
	default:
		if len(c.name) == 1 && strings.Contains("@ABCDEFGHIKLMPSTXZ`abdefghlsu", c.name) {
			return whole
		} else if r.Query != nil {
			r.Query(whole)
		}
	}
	return ""
}

func (r *Recorder) applyPrivate(c control) (draws string) {
	on := c.name == "?h"
	for i, text := range c.params {
		switch mode := c.number(i, 0, 0); mode {
		case 47, 1047, 1049:
			if on && !r.onAlternate {
				r.alternate.drawing, r.alternate.inexact = r.alternate.drawing[:0], false
			}
			r.onAlternate = on
		case originMode, autoWrap:
			draws += "\x1b[?" + text + c.name[1:]
			fallthrough
		default:
			r.modes.setPrivate(mode, on)
		}
	}
	return draws
}

// Resized records that the terminal's size has changed, which moves what was drawn before.
func (r *Recorder) Resized() { r.main.inexact, r.alternate.inexact = true, true }

// Exact reports whether Redraw gives the whole screen. If not, the program has to repaint it.
func (r *Recorder) Exact() bool { return !r.current().inexact }

// OnAlternate reports whether the program is on the alternate screen.
func (r *Recorder) OnAlternate() bool { return r.onAlternate }

// Undo returns what puts a terminal that has had the output back in its default modes. It is
// empty if the program has done that itself.
func (r *Recorder) Undo() string {
	var b strings.Builder
	if r.parser.state != inText {
		b.WriteString(Abort)
	}
	if r.modes.margins != "" || slices.Contains(r.modes.flipped, originMode) {
		b.WriteString("\x1b7\x1b[r\x1b8")
		if slices.Contains(r.modes.flipped, originMode) {
			b.WriteString("\x1b[?6l\x1b[999H")
		}
	}
	if r.onAlternate {
		r.alternate.kitty.undo(&b)
		b.WriteString(leaveAlternate)
	}
	r.main.kitty.undo(&b)
	r.modes.write(&b, true)
	if b.Len() > 0 || !slices.Contains([]string{"", "\x1b[m", "\x1b[0m"}, r.style) {
		b.WriteString(PlainText)
	}
	return b.String()
}

// Redraw returns what brings a terminal in its default modes to where the output has led. What
// the terminal's rows show now is scrolled away, and not erased.
func (r *Recorder) Redraw(rows int) string {
	var b strings.Builder
	b.WriteString(strings.Repeat("\r\n", rows) + "\x1b[H")
	b.Write(r.main.drawing)
	r.main.kitty.set(&b)
	if r.onAlternate {
		b.WriteString(enterAlternate + "\x1b[H")
		b.Write(r.alternate.drawing)
		r.alternate.kitty.set(&b)
	}
	r.modes.write(&b, false)
	b.WriteString(r.parser.unfinished())
	return b.String()
}

// Cover returns what gives supctl an empty screen, whatever the program has done to the
// terminal. Pastes are marked there, and no output of the program's may follow until Uncover.
func (r *Recorder) Cover() string {
	cover := Abort
	if !r.onAlternate {
		cover += enterAlternate
	}
	// Modes 69 and 4 are the left and right margins, and inserting.
	return cover + "\x1b[?2026l\x1b[?69l\x1b[4l\x1b[?7h\x1b[?25l\x1b[?2004h" + wholeScreen + PlainText + clearScreen
}

// Uncover returns what gives the program its screen back.
func (r *Recorder) Uncover() string {
	var b strings.Builder
	b.WriteString(clearScreen)
	if r.onAlternate {
		b.Write(r.alternate.drawing)
	} else {
		// The screens share their margins. Leaving the alternate one restores the cursor and the style.
		b.WriteString(r.modes.margins + leaveAlternate)
	}
	for _, mode := range []struct {
		number           int
		flipped, initial string
	}{{autoWrap, "\x1b[?7l", ""}, {showCursor, "", "\x1b[?25h"}, {bracketedPaste, "", "\x1b[?2004l"}} {
		if slices.Contains(r.modes.flipped, mode.number) {
			b.WriteString(mode.flipped)
		} else {
			b.WriteString(mode.initial)
		}
	}
	return b.String() + r.parser.unfinished()
}

// Notice returns what shows a line of supctl's amid the output. Where the program is drawing the
// screen or editing a line, it goes over the top row, which keeps the cursor in its place.
func (r *Recorder) Notice(line string) string {
	notice := PlainText + "\r\n" + line + "\r\n" + r.style
	if r.onAlternate || slices.Contains(r.modes.flipped, showCursor) || slices.Contains(r.modes.flipped, bracketedPaste) {
		notice = "\x1b7\x1b[H" + PlainText + "\x1b[7m" + line + "\x1b[m\x1b[K\x1b8"
	}
	if r.parser.state != inText {
		return Abort + notice + r.parser.unfinished()
	}
	return notice
}
