package ipc

import (
	"errors"
	"io"
	"os"
	"strings"
	"testing"

	"golang.org/x/sys/unix"
)

type message struct{ Text string }

// pair returns a connection with limits, and a peer that may send anything.
func pair(t testing.TB, limits Limits) (*Conn, *Conn) {
	conn, file, err := Pair(limits)
	if err != nil {
		t.Fatal(err)
	}
	defer file.Close()
	fd, err := unix.Dup(int(file.Fd()))
	if err != nil {
		t.Fatal(err)
	}
	peer, err := FromFD(fd, Limits{})
	if err != nil {
		t.Fatal(err)
	}
	t.Cleanup(func() { _, _ = conn.Close(), peer.Close() })
	return conn, peer
}

func TestALargeMessageArrivesWholeWithItsOwnDescriptors(t *testing.T) {
	conn, peer := pair(t, Limits{Bytes: MaxBytes, Files: 1})
	r, w, _ := os.Pipe()
	defer r.Close()
	large := strings.Repeat("x", 3<<20)
	go func() {
		_, _ = peer.Send(message{"first"}), peer.Send(message{large}, w)
		_, _ = w.Close(), peer.Close()
	}()
	var m message
	if files, err := conn.Recv(&m); err != nil || m.Text != "first" || len(files) != 0 {
		t.Fatalf("first message: %.10q, %d files, %v", m.Text, len(files), err)
	}
	files, err := conn.Recv(&m)
	if err != nil || m.Text != large || len(files) != 1 {
		t.Fatalf("second message: %d bytes, %d files, %v", len(m.Text), len(files), err)
	}
	_, _ = files[0].WriteString("through")
	CloseAll(files)
	if got, _ := io.ReadAll(r); string(got) != "through" {
		t.Errorf("read %q through the passed pipe", got)
	}
	if _, err := conn.Recv(&m); !errors.Is(err, io.EOF) {
		t.Errorf("after the peer has gone: %v", err)
	}
}

func TestAPeerThatBreaksALimitIsRefusedAndItsDescriptorsClosed(t *testing.T) {
	for name, c := range map[string]struct {
		message any
		files   int
		ok      bool
	}{
		"within the limits": {message{"hello"}, 1, true},
		"too long":          {message{strings.Repeat("x", 64)}, 1, false},
		"too many files":    {message{"hello"}, 2, false},
		"far too many":      {message{"hello"}, 50, false},
		"an unknown field":  {map[string]int{"Other": 1}, 1, false},
		"the wrong type":    {map[string]int{"Text": 1}, 1, false},
	} {
		t.Run(name, func(t *testing.T) {
			conn, peer := pair(t, Limits{Bytes: 64, Files: 1})
			r, w, _ := os.Pipe()
			defer r.Close()
			var sent []*os.File
			for range c.files {
				sent = append(sent, w)
			}
			if err := errors.Join(peer.Send(c.message, sent...), w.Close()); err != nil {
				t.Fatal(err)
			}
			files, err := conn.Recv(&message{})
			if c.ok && err != nil || !c.ok && (!errors.Is(err, ErrProtocol) || files != nil) {
				t.Fatalf("Recv = %v, %v", files, err)
			}
			CloseAll(files)
			// The pipe hangs up only if no copy of its write end is left.
			if n, _ := unix.Poll([]unix.PollFd{{Fd: int32(r.Fd())}}, 10_000); n != 1 {
				t.Error("a received descriptor is still open")
			}
		})
	}
}

func TestAChildsCrashReportBecomesAnEscapedError(t *testing.T) {
	conn, peer := pair(t, Limits{Bytes: 64})
	_, _ = peer.file.WriteString("panic: boom\n\x1b[2J")
	_ = peer.Close()
	if _, err := conn.Recv(&message{}); !errors.Is(err, ErrProtocol) || !strings.Contains(err.Error(), `panic: boom\n\x1b[2J`) {
		t.Errorf("got %v", err)
	}
}

func TestAMessageTornByAKillIsDroppedAndTheNextArrives(t *testing.T) {
	for name, torn := range map[string]string{
		"its writer died": "\x00\x00\x00\x30{\"Text\":",
		"its reader died": "\x01\x00\x00\x08\"lost\"}",
	} {
		t.Run(name, func(t *testing.T) {
			conn, peer := pair(t, Limits{Bytes: 64})
			_, _ = peer.file.WriteString(torn)
			_ = peer.Send(message{"whole"})
			var m message
			if _, err := conn.Recv(&m); err != nil || m.Text != "whole" {
				t.Errorf("got %q: %v", m.Text, err)
			}
			for range 100 {
				_, _ = peer.file.WriteString(torn)
			}
			if _, err := conn.Recv(&m); !errors.Is(err, ErrProtocol) {
				t.Errorf("a flood of torn messages: %v", err)
			}
		})
	}
}

func TestALastMessageArrivesThoughItsSenderLeftOneUnread(t *testing.T) {
	conn, peer := pair(t, Limits{Bytes: 64})
	if err := errors.Join(conn.Send(message{"unread"}), peer.Send(message{"last"}), peer.Close()); err != nil {
		t.Fatal(err)
	}
	var m message
	if _, err := conn.Recv(&m); err != nil || m.Text != "last" {
		t.Errorf("got %q: %v", m.Text, err)
	}
}

func FuzzRecvNeverReturnsMoreThanItsLimit(f *testing.F) {
	for _, seed := range []string{"\x00\x00\x00\x0c{\"Text\":\"a\"}", "\x00\xff\xff\xff", "\x00\x00\x00\x05{", "panic", ""} {
		f.Add([]byte(seed))
	}
	f.Fuzz(func(t *testing.T, data []byte) {
		conn, peer := pair(t, Limits{Bytes: 64})
		_, _ = peer.file.Write(data[:min(len(data), 4096)])
		_ = peer.Close()
		var m message
		// Each invalid byte decodes to a replacement character of three.
		if _, err := conn.Recv(&m); err == nil && len(m.Text) > 3*64 {
			t.Errorf("accepted %d bytes", len(m.Text))
		}
	})
}
