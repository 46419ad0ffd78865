package gitindex

import (
	"strings"
	"testing"
)

func FuzzIndexHasNoMoreEntriesThanItsSizeAllows(f *testing.F) {
	f.Add("DIRC\x00\x00\x00\x04\x00\x00\x00\x01" + strings.Repeat("\x00", 63) + "a\x00link\x00\x00\x00\x01x" + strings.Repeat("\x00", 20))
	f.Add("DIRC\x00\x00\x00\x02\xff\xff\xff\xff")
	f.Fuzz(func(t *testing.T, text string) {
		var x Index
		_ = x.parse(text)
		if entries := x.Entries; len(entries) > 1+len(text)/62 {
			t.Errorf("%d entries in %d bytes", len(entries), len(text))
		}
		if bits := (&indexReader{rest: text}).bitmap(100); len(bits) != 100 {
			t.Errorf("%d bits", len(bits))
		}
	})
}
