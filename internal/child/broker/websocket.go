package broker

import (
	"bufio"
	"bytes"
	"encoding/binary"
	"errors"
	"io"
	"sync"
	"sync/atomic"

	"github.com/cordon/cordon/internal/child/broker/coding"
)

// From RFC 6455.
const (
	finalBit, controlBit, maskedBit = 0x80, 0x08, 0x80

	closeFrame      = 0x88
	policyViolation = 1008
	maxCloseReason  = 123
	maskSize        = 4
)

// frameHeaderSize returns the size of a frame's header, given its second byte.
func frameHeaderSize(second byte) int {
	size := 2
	switch second &^ maskedBit {
	case 126:
		size += 2
	case 127:
		size += 8
	}
	if second&maskedBit != 0 {
		size += maskSize
	}
	return size
}

func payloadSize(header []byte) uint64 {
	switch size := header[1] &^ maskedBit; size {
	case 126:
		return uint64(binary.BigEndian.Uint16(header[2:]))
	case 127:
		return binary.BigEndian.Uint64(header[2:])
	default:
		return uint64(size)
	}
}

// A socket is a WebSocket to an upstream. The server's frames are parsed, so that its
// messages can be counted and masked. The workload's frames pass unread, unless the route
// has a budget: then each message is held until it is complete and has been admitted.
type socket struct {
	conn         io.ReadWriteCloser
	x            *exchange
	conversation conversation
	reportOnce   sync.Once

	// Write uses these. held buffers the workload's unsent bytes, framed counts those that are
	// complete frames, and message is the unmasked payload of those frames.
	inspect bool
	held    readAhead
	framed  int
	message []byte

	// These belong to Read.
	in        *bufio.Reader
	buffer    []byte
	first     byte   // the first byte of the frame being read
	remaining uint64 // the unread bytes of that frame's payload
	masker    masker
	out       bytes.Buffer
	err       error

	// writing is held during Write, so that Close can safely release the held buffer.
	writing sync.Mutex
	closed  atomic.Bool
}

func newSocket(x *exchange, conn io.ReadWriteCloser) *socket {
	return &socket{
		conn: conn, x: x, conversation: conversation{account: x.account}, inspect: x.account.hasBudget(), held: readAhead{total: x.readAhead},
		in: bufio.NewReader(conn), buffer: make([]byte, coding.PieceSize/3), masker: masker{secrets: x.secrets},
	}
}

func (s *socket) Close() error {
	s.closed.Store(true)
	err := s.conn.Close()
	s.x.cancel()
	s.conversation.close()
	s.writing.Lock()
	defer s.writing.Unlock()
	s.held.release()
	return err
}

// refuse reports why the socket is about to be closed, and returns err.
func (s *socket) refuse(outcome Outcome, err error) error {
	s.reportOnce.Do(func() {
		s.x.tell(outcome, err.Error()+", so a WebSocket was closed", err)
	})
	return err
}

func (s *socket) Write(p []byte) (int, error) {
	s.writing.Lock()
	defer s.writing.Unlock()
	if s.closed.Load() {
		return 0, io.ErrClosedPipe
	}
	if !s.inspect {
		if err := s.x.account.check(); err != nil {
			return 0, s.refuse(OverBudget, err)
		}
		return len(p), s.send(p)
	}
	if err := s.held.add(p); err != nil {
		return 0, s.refuse(Forbidden, err)
	}
	for {
		first, whole := s.takeFrame()
		if !whole {
			return len(p), nil
		}
		if err := s.endFrame(first); err != nil {
			return 0, err
		}
	}
}

// takeFrame adds the next held frame to the message, if all of it has come.
func (s *socket) takeFrame() (first byte, whole bool) {
	frame := s.held.bytes[s.framed:]
	if len(frame) < 2 {
		return 0, false
	}
	header := frameHeaderSize(frame[1])
	if len(frame) < header || uint64(len(frame[header:])) < payloadSize(frame) {
		return 0, false
	}
	payload := frame[header:][:payloadSize(frame)]
	s.framed += header + len(payload)
	if frame[0]&controlBit == 0 {
		var mask [maskSize]byte
		if frame[1]&maskedBit != 0 {
			copy(mask[:], frame[header-maskSize:])
		}
		for i, c := range payload {
			s.message = append(s.message, c^mask[i%maskSize])
		}
	}
	return frame[0], true
}

// endFrame admits and sends the frames taken so far, unless their message is incomplete.
// first is the first byte of the last frame.
func (s *socket) endFrame(first byte) (err error) {
	control := first&controlBit != 0
	if first&finalBit == 0 || control && len(s.message) > 0 {
		return nil
	}
	if !control {
		if err = s.x.account.check(); err == nil {
			err = s.conversation.prompt(s.x.ctx, s.message)
		}
	}
	frames := s.held.take(s.framed)
	s.framed, s.message = 0, nil
	switch {
	case err == nil:
		return s.send(frames)
	case errors.Is(err, s.x.ctx.Err()):
		return err
	case s.conversation.awaited() > 0:
		return nil // Read closes the socket once those replies are whole.
	}
	return s.refuse(OverBudget, err)
}

func (s *socket) send(p []byte) error {
	if err := s.x.allowance.spend(int64(len(p))); err != nil {
		return s.refuse(OverQuota, err)
	}
	s.x.countSent(len(p))
	_, err := s.conn.Write(p)
	return err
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
	size := frameHeaderSize(header[1])
	if _, err := io.ReadFull(s.in, header[2:size]); err != nil {
		return err
	}
	s.first, s.remaining = header[0], payloadSize(header[:])
	s.x.countReceived(size)
	s.out.Write(header[:size])
	return nil
}

func (s *socket) readPayload() (err error) {
	var n int
	if s.remaining > 0 {
		n, err = s.in.Read(s.buffer[:min(s.remaining, uint64(len(s.buffer)))])
	}
	s.remaining -= uint64(n)
	s.x.countReceived(n)
	s.out.Write(s.masker.pass(s.buffer[:n]))
	if s.remaining == 0 || err != nil {
		s.out.Write(s.masker.flush())
	}
	if s.first&controlBit != 0 {
		return err
	}
	s.conversation.read(s.buffer[:n])
	if s.remaining > 0 || s.first&finalBit == 0 || err != nil {
		return err
	}
	if !s.conversation.endMessage() || s.conversation.awaited() > 0 {
		return nil
	}
	return s.closeIfSpent()
}

// closeIfSpent gives the workload a close frame if the budget is spent.
func (s *socket) closeIfSpent() error {
	err := s.x.account.check()
	if err == nil {
		return nil
	}
	reason := "cordon: " + err.Error()
	reason = reason[:min(len(reason), maxCloseReason)]
	s.out.Write(binary.BigEndian.AppendUint16([]byte{closeFrame, byte(2 + len(reason))}, policyViolation))
	s.out.WriteString(reason)
	return s.refuse(OverBudget, err)
}
