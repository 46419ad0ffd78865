package broker

import (
	"bufio"
	"bytes"
	"encoding/binary"
	"io"
	"sync"

	"github.com/cordon/cordon/internal/broker/usage"
)

// From RFC 6455.
const (
	finalBit, controlBit, maskedBit = 0x80, 0x08, 0x80

	closeFrame      = 0x88
	policyViolation = 1008
	maxCloseReason  = 123
)

// A socket is a WebSocket to an upstream. The server's frames are followed, so
// that its messages can be counted and masked. The workload's pass unread.
type socket struct {
	conn       io.ReadWriteCloser
	x          *exchange
	overBudget func()

	in        *bufio.Reader
	buffer    []byte
	first     byte   // of the frame being read
	remaining uint64 // of its payload
	message   usage.Scanner
	// text is what the messages since the last figures have generated.
	text   uint64
	masker masker
	out    bytes.Buffer
	err    error
}

func newSocket(x *exchange, conn io.ReadWriteCloser) *socket {
	s := &socket{conn: conn, x: x, in: bufio.NewReader(conn), buffer: make([]byte, pieceSize/3), masker: masker{secrets: x.secrets}}
	s.overBudget = sync.OnceFunc(func() {
		x.report(Report{Outcome: OverBudget, Route: x.Name, Detail: "the budget of tokens is spent, so a WebSocket was closed"})
	})
	return s
}

func (s *socket) Close() error { return s.conn.Close() }

func (s *socket) Write(p []byte) (int, error) {
	if err := s.x.tab.check(); err != nil {
		s.overBudget()
		return 0, err
	}
	s.x.tab.sent(len(p))
	return s.conn.Write(p)
}

func (s *socket) Read(p []byte) (int, error) {
	for s.out.Len() == 0 {
		if s.err != nil {
			return 0, s.err
		}
		if s.remaining == 0 {
			s.err = s.readHeader()
		}
		if s.err == nil {
			s.err = s.readPayload()
		}
	}
	return s.out.Read(p)
}

func (s *socket) readHeader() error {
	var header [14]byte
	if _, err := io.ReadFull(s.in, header[:2]); err != nil {
		return err
	}
	size := 2
	switch s.first, s.remaining = header[0], uint64(header[1]&^maskedBit); s.remaining {
	case 126:
		size += 2
	case 127:
		size += 8
	}
	if header[1]&maskedBit != 0 {
		size += 4
	}
	if _, err := io.ReadFull(s.in, header[2:size]); err != nil {
		return err
	}
	switch s.remaining {
	case 126:
		s.remaining = uint64(binary.BigEndian.Uint16(header[2:]))
	case 127:
		s.remaining = binary.BigEndian.Uint64(header[2:])
	}
	s.x.tab.received(size)
	s.out.Write(header[:size])
	return nil
}

func (s *socket) readPayload() (err error) {
	var n int
	if s.remaining > 0 {
		n, err = s.in.Read(s.buffer[:min(s.remaining, uint64(len(s.buffer)))])
	}
	s.remaining -= uint64(n)
	s.x.tab.received(n)
	s.out.Write(s.masker.pass(s.buffer[:n]))
	if s.remaining == 0 || err != nil {
		s.out.Write(s.masker.flush())
	}
	if s.first&controlBit != 0 {
		return err
	}
	s.message.Scan(s.buffer[:n])
	reading := s.message.Reading()
	reading.TextBytes += s.text
	s.x.tab.read(reading)
	if s.remaining > 0 || s.first&finalBit == 0 || err != nil {
		return err
	}
	return s.endMessage(reading)
}

// endMessage takes a message with figures for the end of one reply. Those of the
// next are added to them.
func (s *socket) endMessage(reading usage.Reading) error {
	s.message, s.text = usage.Scanner{}, reading.TextBytes
	if reading.Tokens == (usage.Tokens{}) {
		return nil
	}
	s.text = 0
	s.x.tab.next()
	err := s.x.tab.check()
	if err != nil {
		s.overBudget()
		reason := "cordon: " + err.Error()
		reason = reason[:min(len(reason), maxCloseReason)]
		s.out.Write(binary.BigEndian.AppendUint16([]byte{closeFrame, byte(2 + len(reason))}, policyViolation))
		s.out.WriteString(reason)
	}
	return err
}
