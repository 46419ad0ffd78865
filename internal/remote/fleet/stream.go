package fleet

import (
	"bytes"
	"encoding/binary"
	"encoding/json"
	"io"
)

// Each message of a Connect stream starts with a byte of flags and four of length.
const (
	envelopeSize  = 5
	endStreamFlag = 2
)

// explainedStream is the body of a Connect stream, such as a command's output. If it breaks between
// two messages, it ends with one that says why. The SDK would otherwise report only "terminated".
type explainedStream struct {
	io.ReadCloser
	explain func(error) error
	// envelope is what has passed of the next message's start, and left what remains of the message.
	envelope []byte
	left     int
	// finished says that the node has sent the last message itself.
	finished bool
	ending   *bytes.Reader
}

func (s *explainedStream) Read(p []byte) (int, error) {
	if s.ending != nil {
		return s.ending.Read(p)
	}
	n, err := s.ReadCloser.Read(p)
	s.pass(p[:n])
	if err == nil || err == io.EOF || s.finished || s.left > 0 || len(s.envelope) > 0 {
		return n, err
	}
	text, _ := json.Marshal(map[string]any{"error": map[string]string{"code": "unavailable", "message": s.explain(err).Error()}})
	s.ending = bytes.NewReader(append(binary.BigEndian.AppendUint32([]byte{endStreamFlag}, uint32(len(text))), text...)) //nolint:gosec // It is a sentence.
	return n, nil
}

func (s *explainedStream) pass(data []byte) {
	for len(data) > 0 {
		if skipped := min(s.left, len(data)); skipped > 0 {
			s.left, data = s.left-skipped, data[skipped:]
			continue
		}
		if s.envelope, data = append(s.envelope, data[0]), data[1:]; len(s.envelope) == envelopeSize {
			s.finished, s.left = s.envelope[0]&endStreamFlag != 0, int(binary.BigEndian.Uint32(s.envelope[1:]))
			s.envelope = s.envelope[:0]
		}
	}
}
