// Package writers has what the client needs to pass on a command's output.
package writers

import (
	"io"
	"reflect"
	"unicode/utf8"
)

// SameWriter reports whether a and b are one writer, as far as == can tell.
func SameWriter(a, b io.Writer) bool { return a != nil && reflect.ValueOf(a).Comparable() && a == b }

// Head keeps the first Limit bytes of what is written to it.
type Head struct {
	data  []byte
	Limit int
}

// Write never fails.
func (h *Head) Write(p []byte) (int, error) {
	h.data = append(h.data, p[:min(len(p), h.Limit-len(h.data))]...)
	return len(p), nil
}

// Bytes returns what was kept, without a character that the limit has cut.
func (h *Head) Bytes() []byte {
	for n := 1; n < utf8.UTFMax && len(h.data) == h.Limit; n++ {
		if !utf8.FullRune(h.data[h.Limit-n:]) {
			return h.data[:h.Limit-n]
		}
	}
	return h.data
}

// RestOfCharacter counts the bytes at the start of data that end an earlier character.
func RestOfCharacter(data []byte) (n int) {
	for n < min(len(data), utf8.UTFMax-1) && !utf8.RuneStart(data[n]) {
		n++
	}
	return n
}

// Write is w.Write, except that a nil writer discards and a short write is an error.
func Write(w io.Writer, data []byte) (int, error) {
	if w == nil || len(data) == 0 {
		return len(data), nil
	}
	n, err := w.Write(data)
	if err == nil && n < len(data) {
		err = io.ErrShortWrite
	}
	return n, err
}
