package client

import (
	"errors"
	"fmt"
	"io"
	"sync"

	cordonv1 "github.com/cordon/cordon/gen/cordon/v1"
)

// keptInput is how much recent input is kept for sending again. It exceeds what can be in
// flight: the supervisor's window, and a message or two at each end.
const keptInput = 2 << 20

// input is a command's recent stdin and terminal size, kept so that a new stream can send
// them again after a restart of the supervisor.
type input struct {
	mu sync.Mutex
	// recent are the bytes before end, which is an offset in the command's stdin.
	recent []byte
	end    uint64
	ended  bool
	size   *cordonv1.TerminalSize
	// err holds the error that cut the input short, if one did.
	err chan error
}

func (in *input) add(data []byte) {
	if len(in.recent) > 2*keptInput {
		in.recent = append(in.recent[:0], in.recent[len(in.recent)-keptInput:]...)
	}
	in.recent, in.end = append(in.recent, data...), in.end+uint64(len(data))
}

func (in *input) fail(err error) {
	select {
	case in.err <- err:
	default:
	}
}

// catchUp sends what l has not carried yet.
func (in *input) catchUp(l *link) error {
	// Another attachment's input can put the command ahead of this one's.
	for l.offset < in.end {
		missing := in.end - l.offset
		if missing > uint64(len(in.recent)) {
			in.fail(fmt.Errorf("%d bytes of stdin were lost in a restart of the supervisor", missing-uint64(len(in.recent))))
			missing = uint64(len(in.recent))
		}
		data := in.recent[uint64(len(in.recent))-missing:]
		data = data[:min(len(data), chunkSize)]
		if err := l.send(&cordonv1.Input{Input: &cordonv1.Input_Stdin{Stdin: data}}); err != nil {
			return err
		}
		l.offset, l.ended = in.end-missing+uint64(len(data)), false
	}
	if in.ended && !l.ended {
		if err := l.send(&cordonv1.Input{Input: &cordonv1.Input_StdinEnd{StdinEnd: &cordonv1.StdinEnd{}}}); err != nil {
			return err
		}
		l.ended = true
	}
	if l.size != in.size {
		l.size = in.size
		return l.send(&cordonv1.Input{Input: &cordonv1.Input_Resize{Resize: in.size}})
	}
	return nil
}

// updateInput applies a change to the input, and returns once a stream has sent it or the
// session is over.
func (s *session) updateInput(change func(*input)) {
	s.in.mu.Lock()
	defer s.in.mu.Unlock()
	change(&s.in)
	// A send fails only with its stream, and receive learns why.
	for l := s.link.Load(); s.in.catchUp(l) != nil; l = s.link.Load() {
		select {
		case <-l.replaced:
		case <-s.ctx.Done():
			return
		}
	}
}

// feed sends stdin and then its end. A Read cannot be interrupted, so nothing
// waits for feed: it returns at the first Read after the session has ended.
func (s *session) feed(stdin io.Reader) {
	// Most commands get little input, so the buffer starts small.
	buf := make([]byte, 4<<10)
	for !s.over() {
		n, err := stdin.Read(buf)
		if n > 0 {
			s.updateInput(func(in *input) { in.add(buf[:n]) })
		}
		if err != nil {
			if !errors.Is(err, io.EOF) {
				s.in.fail(fmt.Errorf("read stdin: %w", err))
			}
			s.endInput()
			return
		}
		if n == len(buf) && n < chunkSize {
			buf = make([]byte, chunkSize)
		}
	}
}

func (s *session) endInput() { s.updateInput(func(in *input) { in.ended = true }) }
