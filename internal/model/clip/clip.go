// Package clip shortens text without cutting inside a UTF-8 character. Bytes that
// are not UTF-8 pass through, though up to three more may go at a cut. It is pure.
package clip

import "unicode/utf8"

// Text is a string or its bytes.
type Text interface{ ~string | ~[]byte }

// Head returns the start of text, in at most limit bytes.
func Head[T Text](text T, limit int) T {
	if len(text) <= limit {
		return text
	}
	return TrimEnd(text[:limit])
}

// Tail returns the end of text, in at most limit bytes.
func Tail[T Text](text T, limit int) T {
	if len(text) <= limit {
		return text
	}
	return TrimStart(text[len(text)-limit:])
}

// Middle returns text in at most limit bytes, with gap in place of its middle.
func Middle(text string, limit int, gap string) string {
	if len(text) <= limit {
		return text
	}
	half := (limit - len(gap)) / 2
	return Head(text, half) + gap + Tail(text, half)
}

// TrimEnd removes the start of a character from the end of text, which has been cut there.
func TrimEnd[T Text](text T) T {
	for n := 1; n < utf8.UTFMax && n <= len(text); n++ {
		if !utf8.FullRuneInString(string(text[len(text)-n:])) {
			return text[:len(text)-n]
		}
	}
	return text
}

// TrimStart removes the rest of a character from the start of text, which has been cut there.
func TrimStart[T Text](text T) T {
	for n := 1; n < utf8.UTFMax && len(text) > 0 && !utf8.RuneStart(text[0]); n++ {
		text = text[1:]
	}
	return text
}
