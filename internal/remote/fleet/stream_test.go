package fleet

import (
	"errors"
	"io"
	"strings"
	"testing"
	"testing/iotest"
)

func TestABrokenStreamGetsAnEndOnlyBetweenMessages(t *testing.T) {
	const stream = "\x00\x00\x00\x00\x02{}" + "\x00\x00\x00\x00\x00" + "\x02\x00\x00\x00\x02{}"
	const ending = "\x02\x00\x00\x00\x31" + `{"error":{"code":"unavailable","message":"lost"}}`
	for cut := range len(stream) + 1 {
		for _, split := range []func(io.Reader) io.Reader{iotest.OneByteReader, iotest.DataErrReader} {
			broken := split(io.MultiReader(strings.NewReader(stream[:cut]), iotest.ErrReader(io.ErrUnexpectedEOF)))
			got, err := io.ReadAll(&explainedStream{ReadCloser: io.NopCloser(broken), explain: func(error) error { return errors.New("lost") }})
			want, between := stream[:cut], cut == 0 || cut == 7 || cut == 12
			if between {
				want += ending
			}
			if string(got) != want || between != (err == nil) {
				t.Errorf("cut at %d: got %q and %v, want %q", cut, got, err, want)
			}
		}
	}
}
