package wire

import (
	"errors"
	"slices"
	"strings"
	"testing"
)

var errForbidden = errors.New("forbidden")

// A run is a watcher that allows a.test alone, and what came of using it.
type run struct {
	*Watcher
	claims []Claim
	passed []byte
	wait   <-chan struct{}
	err    error
}

func newRun() *run {
	r := &run{}
	r.Watcher = New(func(c Claim) error {
		if r.claims = append(r.claims, c); c.Host != "a.test" {
			return errForbidden
		}
		return nil
	})
	return r
}

// send offers text in pieces of the given size, until the watcher objects.
func (r *run) send(text string, size int) *run {
	r.wait = nil
	for piece := range slices.Chunk([]byte(text), max(size, 1)) {
		if r.err != nil || r.wait != nil {
			break
		}
		var n int
		n, r.wait, r.err = r.Client(piece)
		r.passed = append(r.passed, piece[:n]...)
	}
	return r
}

type outcome string

const (
	passes    outcome = "passes"
	forbidden outcome = "is forbidden"
	refused   outcome = "is unreadable"
	waits     outcome = "waits"
)

func (r *run) outcome() outcome {
	switch {
	case errors.Is(r.err, errForbidden):
		return forbidden
	case r.err != nil:
		return refused
	case r.wait != nil:
		return waits
	}
	return passes
}

// expect checks the outcome for text however it is split.
func expect(t *testing.T, want outcome, cases map[string]string) {
	t.Helper()
	for name, text := range cases {
		for _, size := range []int{len(text), 1, 7, 4096} {
			r := newRun().send(text, size)
			if got := r.outcome(); got != want || (string(r.passed) == text) != (want == passes) {
				t.Errorf("%s in pieces of %d %s (%v) after %d of %d bytes, but it %s", name, size, got, r.err, len(r.passed), len(text), want)
			}
		}
	}
}

func otherProtocols() map[string]string {
	return map[string]string{
		"ssh":                "SSH-2.0-OpenSSH_9.2p1 Debian-2\r\n\x00\x00\x05\xdc" + badGet,
		"SMTP":               "EHLO b.test\r\nDATA\r\n" + badGet,
		"Redis inline":       "GET key\r\nSET k " + badGet,
		"Redis path key":     "GET /key\r\nKEYS *\r\nPING\r\n",
		"Redis HTTP value":   "SET k \"GET / HTTP/1.1\"\r\n",
		"RESP":               "*1\r\n$4\r\nPING\r\n",
		"Postgres":           "\x00\x00\x00\x08\x04\xd2\x16\x2f",
		"RTSP":               "OPTIONS rtsp://b.test/x RTSP/1.0\r\nCSeq: 1\r\n\r\n$\x00\x01",
		"one endless word":   strings.Repeat("x", 3*maxLine),
		"one long command":   "SET k " + strings.Repeat("v", 3*maxLine) + "\r\nPING\r\n",
		"begins like TLS":    "\x16\x03\x00\x00\x07binary",
		"begins like alert":  "\x15\x00\x00\x00\x09binary",
		"odd and not hello":  "\x16\x01\x00\x00\x08\x01\x00\x00\x04junk",
		"half a method":      "GE",
		"only a blank line":  "\r\n",
		"HTTP/0.9 to itself": "GET http://a.test/\r\n",
	}
}

func TestOtherProtocolsPassAtOnce(t *testing.T) { expect(t, passes, otherProtocols()) }

func FuzzHowAStreamIsSplitMakesNoDifference(f *testing.F) {
	for _, cases := range []map[string]string{otherProtocols(), goodHTTP(), forbiddenHTTP(), ambiguousHTTP(), goodTLS(), forbiddenTLS(), forbiddenHTTP2()} {
		for _, text := range cases {
			if len(text) < 4096 {
				f.Add(text, "HTTP/1.1 200 OK\r\nTransfer-Encoding: chunked\r\n\r\n0\r\n\r\n", uint8(3))
			}
		}
	}
	f.Fuzz(func(t *testing.T, client, server string, size uint8) {
		whole, split := newRun().send(client, len(client)), newRun().send(client, int(size))
		if whole.outcome() != split.outcome() || !slices.Equal(whole.claims, split.claims) {
			t.Fatalf("whole it %s with %v, split it %s with %v", whole.outcome(), whole.claims, split.outcome(), split.claims)
		}
		if whole.outcome() == passes && string(split.passed) != client {
			t.Fatalf("only %q passed", split.passed)
		}
		if whole.err == nil {
			whole.Server([]byte(server))
			whole.ServerEnded()
			if whole.send(client, len(client)); whole.wait != nil && whole.server.scanner == nil {
				t.Fatal("the client waits for a server that has ended")
			}
		}
	})
}

func TestARequestIsNotHiddenByAnOddMethod(t *testing.T) {
	const rest = " / HTTP/1.1\r\nHost: b.test\r\n\r\n"
	expect(t, refused, map[string]string{"separator": "G(T" + rest, "first": "@" + rest, "NUL": "GET\x00" + rest, "not ASCII": "G\xffT" + rest})
	expect(t, passes, map[string]string{
		"JSON":   `{"url": "http://b.test", "line": "GET / HTTP/1.1"}` + "\n" + badGet,
		"SOCKS":  "\x05\x01\x00GET" + rest,
		"binary": "@" + strings.Repeat("\x00", 3*maxLine) + rest,
	})
}
