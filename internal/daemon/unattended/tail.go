package unattended

import (
	"bytes"

	"github.com/cordon/cordon/internal/model/clip"
	"github.com/cordon/cordon/internal/model/route"
	"github.com/cordon/cordon/internal/sandbox/stdio"
)

const (
	// TailBytes is how much is kept of the end of each output stream.
	TailBytes = 32 << 10
	// heldBytes leaves room to recognise a secret that begins before the tail does.
	heldBytes = TailBytes + route.MaxSecretBytes
	// shortestMasked keeps short values, which could turn up by chance, from being masked.
	shortestMasked = 8
)

// tail keeps the end of a stream.
type tail struct {
	data []byte
	end  uint64
}

func (t *tail) add(c stdio.Chunk) error {
	if c.Offset != t.end {
		t.data = t.data[:0]
	}
	t.end = c.Offset + uint64(len(c.Data))
	fresh := last(c.Data, heldBytes)
	if len(t.data)+len(fresh) > 2*heldBytes {
		t.data = append(t.data[:0], last(t.data, heldBytes)...)
	}
	t.data = append(t.data, fresh...)
	return nil
}

// masked returns the tail, with each of the secrets overwritten. An empty secret was
// erased when its sandbox ended, and cannot be masked, so no output is returned.
func (t *tail) masked(secrets map[string]string) stdio.Chunk {
	data := bytes.Clone(t.data)
	for _, secret := range secrets {
		if secret == "" {
			return stdio.Chunk{Offset: t.end, Dropped: t.end}
		}
		// The search is in the unmasked data, since one secret may be part of another.
		for from := 0; len(secret) >= shortestMasked; from += len(secret) {
			i := bytes.Index(t.data[from:], []byte(secret))
			if i < 0 {
				break
			}
			from += i
			copy(data[from:], bytes.Repeat([]byte{'*'}, len(secret)))
		}
	}
	if data = last(data, TailBytes); t.end > uint64(len(data)) {
		data = clip.TrimStart(data)
	}
	start := t.end - uint64(len(data))
	return stdio.Chunk{Data: data, Offset: start, Dropped: start}
}

func last(data []byte, n int) []byte { return data[max(len(data)-n, 0):] }
