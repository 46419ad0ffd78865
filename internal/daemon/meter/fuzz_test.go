package meter

import (
	"bytes"
	"io"
	"slices"
	"testing"

	"golang.org/x/net/http2"
)

func FuzzFramesAreFoundWhereHTTP2FindsThem(f *testing.F) {
	var seed bytes.Buffer
	framer := http2.NewFramer(&seed, nil)
	_, _, _ = framer.WriteSettings(), framer.WriteDataPadded(1, true, []byte("data"), []byte{0, 0}), framer.WriteRSTStream(1<<31-1, 8)
	for _, chunk := range []uint8{0, 8, 9, 200} {
		f.Add(seed.Bytes(), chunk)
	}
	f.Fuzz(func(t *testing.T, data []byte, chunk uint8) {
		var got, want [][4]uint32
		fields := func(h http2.FrameHeader) [4]uint32 {
			return [4]uint32{h.Length, uint32(h.Type), uint32(h.Flags), h.StreamID}
		}
		var scanner frameScanner
		for part := range slices.Chunk(data, 1+int(chunk)) {
			scanner.scan(part, func(h http2.FrameHeader) { got = append(got, fields(h)) })
		}
		for r := bytes.NewReader(data); ; {
			h, err := http2.ReadFrameHeader(r)
			if err != nil {
				break
			}
			want = append(want, fields(h))
			_, _ = r.Seek(int64(h.Length), io.SeekCurrent)
		}
		if !slices.Equal(got, want) {
			t.Errorf("got %v, want %v", got, want)
		}
	})
}
