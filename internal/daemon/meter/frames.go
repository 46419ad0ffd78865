package meter

import (
	"encoding/binary"

	"golang.org/x/net/http2"
)

const frameHeaderLen = 9

func parseFrameHeader(header []byte) http2.FrameHeader {
	return http2.FrameHeader{
		Length:   binary.BigEndian.Uint32(header) >> 8,
		Type:     http2.FrameType(header[3]),
		Flags:    http2.Flags(header[4]),
		StreamID: binary.BigEndian.Uint32(header[5:]) &^ (1 << 31),
	}
}

// frameScanner finds the frame headers in one direction of an HTTP/2
// connection. It reads no payload, and leaves all checking to gRPC.
type frameScanner struct {
	// skip is how many bytes come before the next header.
	skip   int
	header [frameHeaderLen]byte
	have   int
}

// scan calls found for each header that data completes.
func (s *frameScanner) scan(data []byte, found func(http2.FrameHeader)) {
	for len(data) > 0 {
		skipped := min(s.skip, len(data))
		s.skip -= skipped
		copied := copy(s.header[s.have:], data[skipped:])
		data = data[skipped+copied:]
		if s.have += copied; s.have < frameHeaderLen {
			return
		}
		frame := parseFrameHeader(s.header[:])
		s.have, s.skip = 0, int(frame.Length)
		found(frame)
	}
}
