package client

import (
	"fmt"
	"io"
	"reflect"
	"unicode/utf8"
)

// LostOutputError reports output that could not be had after a restart of the
// supervisor. Wait returns it, together with any [*ExitError].
type LostOutputError struct {
	// Stdout and Stderr count the bytes that are missing.
	Stdout, Stderr uint64
}

func (e *LostOutputError) Error() string {
	return fmt.Sprintf("output was lost in a restart of the supervisor: %d bytes of stdout and %d of stderr", e.Stdout, e.Stderr)
}

func lostOutput(stdout, stderr uint64) error {
	if stdout == 0 && stderr == 0 {
		return nil
	}
	return &LostOutputError{stdout, stderr}
}

// sameWriter reports whether a and b are one writer, as far as == can tell.
func sameWriter(a, b io.Writer) bool { return a != nil && reflect.ValueOf(a).Comparable() && a == b }

// head keeps the start of what is written to it.
type head struct {
	data  []byte
	limit int
}

func (h *head) Write(p []byte) (int, error) {
	h.data = append(h.data, p[:min(len(p), h.limit-len(h.data))]...)
	return len(p), nil
}

// bytes returns what was kept, without a character that the limit has cut.
func (h *head) bytes() []byte {
	for n := 1; n < utf8.UTFMax && len(h.data) == h.limit; n++ {
		if !utf8.FullRune(h.data[h.limit-n:]) {
			return h.data[:h.limit-n]
		}
	}
	return h.data
}

// restOfCharacter counts the bytes at the start of data that end an earlier character.
func restOfCharacter(data []byte) (n int) {
	for n < min(len(data), utf8.UTFMax-1) && !utf8.RuneStart(data[n]) {
		n++
	}
	return n
}
