package escape

import (
	"strings"
	"testing"
	"time"
)

func keysIn(d *Decoder, data string, at time.Time) (keys string) {
	for _, in := range d.Decode([]byte(data), at) {
		if in.Kind == Key {
			keys += string(rune(in.Code))
		}
	}
	return keys
}

func TestAKeyIsTheSameInEveryEncodingAndNothingElseIsAKey(t *testing.T) {
	for input, want := range map[string]string{
		"a\x1d": "a\x1d", "\x1b": "\x1b", "\x1b[27u": "\x1b", "\x1b[27;5;93~": "\x1d",
		"\x1b[93;5u": "\x1d", "\x1b[93;133:1u": "\x1d", "\x1b[1098::93;5u": "\x1d", "\x1b[121;;121u": "y",
		// A release, a modifier, another modifier, and Alt-y.
		"\x1b[93;5:3u": "", "\x1b[57442;5u": "", "\x1b[93;7u": "", "\x1by": "",
		"\x1b[200~y\x1d\x1b[93;5u\x1b[201~z": "z",
		// Replies about a mode, the keyboard, the title, a setting, and an image.
		"\x1b[?2026;2$y": "", "\x1b[?93;5u": "", "\x1b]l\x1d1y\r\x1b\\": "", "\x1bP1$ry\x1b\\": "", "\x1b_Gy\x1b\\": "", "\x1b]11;y\az": "z",
	} {
		if got := keysIn(&Decoder{}, input, time.Now()); got != want {
			t.Errorf("%q has the keys %q, want %q", input, got, want)
		}
	}
}

func TestASequenceSpansReadsButNotALongPause(t *testing.T) {
	var d Decoder
	at := time.Now()
	for _, step := range []struct {
		pause      time.Duration
		data, want string
	}{
		{0, "\x1b[?2026;2$", ""}, {time.Second, "y", ""},
		{0, "\x1b[200~a\x1b", ""}, {time.Second, "[201~y", "y"},
		{0, "\x1b", "\x1b"}, {time.Second, "P\x1d", "P\x1d"},
		{0, "\x1b]", ""}, {3 * time.Second, "\x1d", "\x1d"},
	} {
		if at = at.Add(step.pause); keysIn(&d, step.data, at) != step.want {
			t.Errorf("%q does not have the keys %q", step.data, step.want)
		}
	}
}

func recorded(output string) *Recorder {
	var r Recorder
	r.Record([]byte(output))
	return &r
}

func TestARedrawRepeatsNoQueryBellOrClipboardWrite(t *testing.T) {
	r := recorded("a\a\x05\x1b[6n\x1b[c\x1b[?u\x1b]11;?\a\x1b]52;c;eA==\x1b\\\x1bP+q544e\x1b\\\x1bZ\x1b[21t\x1b[3J\x1b[1mb\x1b[?2004h\x1b[>1u\x1b[3")
	if got, want := r.Redraw(1), "\r\n\x1b[Ha\x1b[1mb\x1b[>1u\x1b[?2004h\x1b[3"; got != want {
		t.Errorf("got %q, want %q", got, want)
	}
}

func TestUndoResetsOnlyWhatIsStillSet(t *testing.T) {
	for output, want := range map[string]string{
		"text\x1b[?25l\x1b[>1u\x1b[1m\x1b[<u\x1b[?25h\x1b[m": "",
		"\x1b[>1u\x1b[?1049h\x1b[>3u\x1b[>7u":                "\x1b[<2u\x1b[?1049l\x1b[<1u" + PlainText,
		"\x1b[?1000;1006h\x1b[?25l\x1b[>4;2m\x1b=":           "\x1b[?1000l\x1b[?1006l\x1b[?25h\x1b>\x1b[>4m" + PlainText,
		"\x1b]0;never ended":                                 Abort + PlainText,
	} {
		if got := recorded(output).Undo(); got != want {
			t.Errorf("%q: got %q, want %q", output, got, want)
		}
	}
}

func TestTheRecordIsBoundedAndKnowsWhenItIsIncomplete(t *testing.T) {
	r := recorded(strings.Repeat("a line\r\n\x1b[m", maxDrawing))
	if size := len(r.Redraw(0)); size < maxDrawing/2 || size > 2*maxDrawing+8 || r.Exact() {
		t.Errorf("kept %d bytes; exact: %v", size, r.Exact())
	}
	if r.Record([]byte("\x1b[H\x1b[2Jnew")); !r.Exact() || strings.Contains(r.Redraw(0), "line") {
		t.Errorf("after clearing, the redraw is %.100q", r.Redraw(0))
	}
}

func FuzzHowAStreamIsCutChangesNothing(f *testing.F) {
	f.Add("a\x1b[?1049h\x1b[1;31mb\x1b]8;;x\x1b\\\x1b[>1u\x1b(0\x1b[2;5r\x1b[2J\x1b\x1b[\x18\x1bP", uint(7))
	f.Add("\x1b[200~\x1b[201~\x1b[93;5u\x1bc\x1b]\a\x1b;", uint(3))
	f.Fuzz(func(t *testing.T, stream string, cut uint) {
		cut %= uint(len(stream) + 1)
		whole, parts := recorded(stream), recorded(stream[:cut])
		parts.Record([]byte(stream[cut:]))
		if whole.Redraw(0) != parts.Redraw(0) || whole.Undo() != parts.Undo() {
			t.Errorf("whole, it gives %q; cut, %q", whole.Redraw(0), parts.Redraw(0))
		}
		var d Decoder
		var passed []byte
		for _, part := range []string{stream[:cut], stream[cut:]} {
			for _, in := range d.Decode([]byte(part), time.Now()) {
				passed = append(passed, in.Raw...)
			}
		}
		if string(passed) != stream {
			t.Errorf("the inputs add up to %q", passed)
		}
	})
}
