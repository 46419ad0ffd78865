package unattended

import (
	"slices"
	"strings"
	"testing"

	"github.com/cordon/cordon/internal/sandbox/stdio"
)

func TestATailIsTheEndOfTheStreamWithNoPartOfASecret(t *testing.T) {
	const secret = "0123456789abcdef"
	// The tail begins in the middle of the second one.
	stream := secret + strings.Repeat("x", 300_000) + secret + strings.Repeat("y", TailBytes-8-len(secret)) + secret
	want := strings.ReplaceAll(stream, secret, strings.Repeat("*", len(secret)))[len(stream)-TailBytes:]
	for _, size := range []int{7, 4096, heldBytes + 1, len(stream)} {
		var kept tail
		for piece := range slices.Chunk([]byte(stream), size) {
			_ = kept.add(stdio.Chunk{Data: piece, Offset: kept.end})
		}
		got := kept.masked(map[string]string{"WHOLE": secret, "PART": secret[:8], "SHORT": "y"})
		if string(got.Data) != want || got.Dropped != uint64(len(stream)-TailBytes) || len(kept.data) > 2*heldBytes {
			t.Errorf("in pieces of %d: %.40q after %d, with %d held", size, got.Data, got.Dropped, len(kept.data))
		}
	}
}

func TestATailIsDroppedIfASecretIsNoLongerKnown(t *testing.T) {
	var kept tail
	_ = kept.add(stdio.Chunk{Data: []byte("0123456789")})
	if got := kept.masked(map[string]string{"TOKEN": ""}); len(got.Data) > 0 || got.Dropped != 10 {
		t.Errorf("%q after %d", got.Data, got.Dropped)
	}
}
