package mux

import (
	"bytes"
	"crypto/rand"
	"encoding/binary"
	"errors"
	"io"
	"os"
	"testing"

	"golang.org/x/sys/unix"
)

func socketPair(t testing.TB) (a, b *os.File) {
	t.Helper()
	fds, err := unix.Socketpair(unix.AF_UNIX, unix.SOCK_SEQPACKET|unix.SOCK_NONBLOCK|unix.SOCK_CLOEXEC, 0)
	if err != nil {
		t.Fatal(err)
	}
	a, b = os.NewFile(uintptr(fds[0]), "a"), os.NewFile(uintptr(fds[1]), "b")
	t.Cleanup(func() { _, _ = a.Close(), b.Close() })
	return a, b
}

// connect returns a bridge's session and socket, and the sessions that its guest begins.
func connect(t *testing.T) (*Session, *os.File, <-chan *Session) {
	t.Helper()
	outside, inside := socketPair(t)
	begun := make(chan *Session, 2)
	go Accept(inside, func(s *Session) { begun <- s }) //nolint:errcheck // It ends with the test.
	bridge, err := Dial(outside)
	if err != nil {
		t.Fatal(err)
	}
	go bridge.Run() //nolint:errcheck // Likewise.
	return bridge, outside, begun
}

func frame(kind byte, id uint64, payload []byte) []byte {
	return append(binary.BigEndian.AppendUint64([]byte{kind}, id), payload...)
}

func TestAChannelThatIsNotReadHoldsUpNoOtherAndLosesNothing(t *testing.T) {
	bridge, _, begun := connect(t)
	guest, sent := <-begun, make([]byte, 8*Window)
	_, _ = rand.Read(sent)
	stalled, busy := bridge.Open(), bridge.Open()
	for _, c := range []*Channel{stalled, busy} {
		go func() {
			_, _ = c.Write(sent)
			c.End()
			c.Close()
		}()
	}
	for _, c := range []*Channel{busy, stalled} {
		if arrived := guest.Channel(stalled.ID).Arrived(); arrived > Window {
			t.Errorf("%d bytes have come unread", arrived)
		}
		if got, err := io.ReadAll(guest.Channel(c.ID)); err != nil || !bytes.Equal(got, sent) {
			t.Errorf("channel %d gave %d bytes of %d, or others: %v", c.ID, len(got), len(sent), err)
		}
	}
}

func TestASecondHelloEndsTheSessionAndKeepsWhatHadArrived(t *testing.T) {
	bridge, socket, begun := connect(t)
	first, c := <-begun, bridge.Open()
	_, err := c.Write([]byte("before"))
	if _, helloErr := socket.Write(frame(hello, 0, nil)); errors.Join(err, helloErr) != nil {
		t.Fatal(err, helloErr)
	}
	second, old := <-begun, first.Channel(c.ID)
	if got, err := io.ReadAll(old); string(got) != "before" || !errors.Is(err, ErrClosed) {
		t.Errorf("the old channel gave %q and %v", got, err)
	}
	if _, err := old.Write([]byte("late")); !errors.Is(err, ErrClosed) || second.Channel(c.ID).Arrived() != 0 {
		t.Errorf("a write in the old session gave %v, or the new one has the old one's bytes", err)
	}
}

// hear returns a bridge's channel, and why its session ended, after a guest has sent frames and hung up.
func hear(t testing.TB, frames ...[]byte) (*Channel, error) {
	t.Helper()
	outside, inside := socketPair(t)
	bridge, err := Dial(outside)
	if err != nil {
		t.Fatal(err)
	}
	c := bridge.Open()
	go func() {
		for _, f := range frames {
			_, _ = inside.Write(f)
		}
		_ = Control(inside, func(fd int) error { return unix.Shutdown(fd, unix.SHUT_WR) })
	}()
	return c, bridge.Run()
}

func TestABridgeIgnoresAnEarlierSessionAndEndsAtAFrameOutOfPlace(t *testing.T) {
	greeting, full := frame(hello, 0, nil), frame(data, 1, make([]byte, MaxPayload))
	c, err := hear(t, frame(data, 1, []byte("stale")), greeting, frame(data, 1, []byte("fresh")), frame(data, 1<<60, []byte("nobody's")), full, full, full)
	if got, _ := c.Receive(); string(got) != "fresh" || !errors.Is(err, io.EOF) || len(c.session.channels) != 2 {
		t.Errorf("got %q, %v and %d channels", got, err, len(c.session.channels))
	}
	for name, frames := range map[string][][]byte{
		"past the window": {greeting, full, full, full, full},
		"after the end":   {greeting, frame(end, 1, nil), frame(data, 1, []byte("x"))},
		"too long":        {greeting, append(full, 0)},
		"too short":       {greeting, {data}},
		"a second hello":  {greeting, greeting},
	} {
		if _, err := hear(t, frames...); !errors.Is(err, errProtocol) {
			t.Errorf("%s: %v", name, err)
		}
	}
}

func FuzzNoFramesMakeABridgeHoldMoreThanAWindow(f *testing.F) {
	f.Add(frame(data, 1, []byte("x")), frame(credit, 1, []byte{255, 255, 255, 255}), uint16(5000))
	f.Fuzz(func(t *testing.T, a, b []byte, repeats uint16) {
		frames := [][]byte{frame(hello, 0, nil)}
		for range repeats {
			frames = append(frames, a, b)
		}
		c, _ := hear(t, frames...)
		if c.Arrived()+uint64(len(c.queue))*frameCost > Window || c.credit > Window || len(c.session.channels) != 2 {
			t.Errorf("%d bytes in %d frames, a credit of %d and %d channels", c.Arrived(), len(c.queue), c.credit, len(c.session.channels))
		}
	})
}
