package clip

import (
	"strings"
	"testing"
	"unicode/utf8"
)

func FuzzACutKeepsAllTheWholeCharactersThatFit(f *testing.F) {
	f.Add("aé€😀😀€éa\uFFFD")
	f.Add("\x80\x80\x80\x80\xf0\x9f\xff")
	f.Fuzz(func(t *testing.T, text string) {
		for limit := range min(len(text)+2, 64) {
			head, tail := Head(text, limit), string(Tail([]byte(text), limit))
			if !strings.HasPrefix(text, head) || !strings.HasSuffix(text, tail) ||
				max(len(head), len(tail)) > limit || min(len(head), len(tail)) <= min(limit, len(text))-utf8.UTFMax {
				t.Fatalf("in %d bytes: %q and %q", limit, head, tail)
			}
			if !utf8.ValidString(text) || len(text) <= limit {
				continue
			}
			_, after := utf8.DecodeRuneInString(text[len(head):])
			_, before := utf8.DecodeLastRuneInString(text[:len(text)-len(tail)])
			if !utf8.ValidString(head) || !utf8.ValidString(tail) || len(head)+after <= limit || len(tail)+before <= limit {
				t.Fatalf("in %d bytes: %q and %q", limit, head, tail)
			}
			if middle := Middle(text, limit+1, "-"); len(middle) > limit+1 || !utf8.ValidString(middle) {
				t.Fatalf("in %d bytes: %q", limit+1, middle)
			}
		}
	})
}
