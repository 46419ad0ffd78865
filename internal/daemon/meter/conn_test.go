package meter

import (
	"bufio"
	"bytes"
	"io"
	"log/slog"
	"net"
	"testing"
	"testing/synctest"

	"golang.org/x/net/http2"

	"github.com/cordon/cordon/internal/model/errdefs"
	"github.com/cordon/cordon/internal/sandbox/quota"
)

// discard is a connection that takes every write.
type discard struct{ net.Conn }

func (discard) Write(data []byte) (int, error) { return len(data), nil }
func (discard) Close() error                   { return nil }

// readAhead returns a connection on which the client has sent the frames that script
// writes. Its server reads as far ahead as it is let, on a goroutine of its own.
func readAhead(limit int, script func(*http2.Framer)) (conn *Conn, held func() int) {
	sent := bytes.NewBufferString(http2.ClientPreface)
	script(http2.NewFramer(sent, nil))
	budget := Budget{Held: &quota.Counter{}, Limit: func() int { return limit }, Log: slog.New(slog.DiscardHandler)}
	conn = NewConn(discard{}, bufio.NewReader(sent), budget, func() {})
	go func() { _, _ = io.Copy(io.Discard, struct{ io.Reader }{conn}) }()
	return conn, func() int {
		synctest.Wait()
		return budget.Held.Add(0, 0)
	}
}

func request(client *http2.Framer, stream uint32, size int) {
	_ = client.WriteHeaders(http2.HeadersFrameParam{StreamID: stream, EndHeaders: true})
	_ = client.WriteData(stream, false, make([]byte, size))
}

func wantHeld(t *testing.T, got, want int) {
	t.Helper()
	if got != want {
		t.Fatalf("%d bytes are held, want %d", got, want)
	}
}

func wantAdmitted(t *testing.T, conn *Conn, stream uint32) *Call {
	t.Helper()
	call, err := conn.Admit()
	if err != nil || call.stream != stream {
		t.Fatalf("admitted %+v, want stream %d: %v", call, stream, err)
	}
	return call
}

func TestEachCallGetsItsOwnStreamHoweverFarTheServerReadsAhead(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		conn, held := readAhead(1<<20, func(client *http2.Framer) {
			request(client, 1, 1)
			request(client, 3, 20)
			request(client, 5, 300)
			_ = client.WriteRSTStream(5, http2.ErrCodeCancel)
			request(client, 7, 4000)
		})
		server := http2.NewFramer(conn, nil)
		wantHeld(t, held(), 1)
		first := wantAdmitted(t, conn, 1)
		wantHeld(t, held(), callOverhead+21)
		// The server refuses stream 3 without admitting it, and admits 5 although the client has reset it.
		_ = server.WriteHeaders(http2.HeadersFrameParam{StreamID: 3, EndHeaders: true, EndStream: true})
		wantHeld(t, held(), callOverhead+1)
		wantAdmitted(t, conn, 5)
		wantHeld(t, held(), callOverhead+4001)
		wantAdmitted(t, conn, 7)

		first.Add(500)
		_ = server.WriteData(1, false, make([]byte, 200))
		wantHeld(t, held(), 2*callOverhead+4301)
		_ = server.WriteRSTStream(1, http2.ErrCodeNo)
		wantHeld(t, held(), callOverhead+4000)
		_ = conn.Close()
		wantHeld(t, held(), 0)
	})
}

func TestGoAwayHoldsNoStreamBackAndAdmitsNoCall(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		conn, held := readAhead(1<<20, func(client *http2.Framer) {
			for stream := uint32(1); stream < 9; stream += 2 {
				request(client, stream, 0)
			}
		})
		held()
		_ = http2.NewFramer(conn, nil).WriteGoAway(0, http2.ErrCodeNo, nil)
		held()
		if _, err := conn.Admit(); errdefs.ReasonOf(err) != errdefs.ShuttingDown {
			t.Errorf("got %v", err)
		}
	})
}

func TestCallsAreRefusedAtTheLimitAndTheConnectionClosedAtTwiceThat(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		conn, held := readAhead(callOverhead, func(client *http2.Framer) {
			request(client, 1, 0)
			request(client, 3, 0)
		})
		held()
		call := wantAdmitted(t, conn, 1)
		held()
		if _, err := conn.Admit(); errdefs.ReasonOf(err) != errdefs.QuotaExceeded || call.TryAdd(1) {
			t.Errorf("at the limit: %v", err)
		}
		call.Add(callOverhead + 2)
		wantHeld(t, held(), 0)
	})
}

type broken struct{ discard }

func (broken) Write([]byte) (int, error) { return 0, io.ErrClosedPipe }

// readToEnd reads what script writes through a connection on socket, and gives the error that ends that.
func readToEnd(socket net.Conn, script func(*http2.Framer)) (*Conn, <-chan error) {
	sent := bytes.NewBufferString(http2.ClientPreface)
	script(http2.NewFramer(sent, nil))
	conn := NewConn(socket, bufio.NewReader(sent), Budget{Held: &quota.Counter{}, Limit: func() int { return 1 << 20 }}, func() {})
	ended := make(chan error, 1)
	go func() {
		_, err := io.Copy(io.Discard, struct{ io.Reader }{conn})
		ended <- err
	}()
	return conn, ended
}

// In a bubble, a reader that waits for ever fails the test.
func TestReaderFindsTheEndOfAClientThatCanNoLongerBeAnswered(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		conn, ended := readToEnd(broken{}, func(client *http2.Framer) {
			request(client, 1, 0)
			request(client, 3, 0)
		})
		synctest.Wait()
		_ = http2.NewFramer(conn, nil).WriteSettingsAck()
		if err := <-ended; err != nil {
			t.Error(err)
		}
	})
}

func TestFramesOutOfOrderEndTheConnection(t *testing.T) {
	for name, c := range map[string]struct {
		script  func(*http2.Framer)
		refused bool
	}{
		"a header block in two frames": {func(client *http2.Framer) {
			_ = client.WriteHeaders(http2.HeadersFrameParam{StreamID: 1})
			_ = client.WriteContinuation(1, true, nil)
			_ = client.WriteWindowUpdate(1, 1)
			_ = client.WriteWindowUpdate(0, 1)
		}, false},
		"a stream inside a header block": {func(client *http2.Framer) {
			_ = client.WriteHeaders(http2.HeadersFrameParam{StreamID: 1})
			request(client, 3, 0)
		}, true},
		"a window for a stream that has not begun": {func(client *http2.Framer) { _ = client.WriteWindowUpdate(1, 1) }, true},
	} {
		synctest.Test(t, func(t *testing.T) {
			_, ended := readToEnd(discard{}, c.script)
			if err := <-ended; (err != nil) != c.refused {
				t.Errorf("%s: %v", name, err)
			}
		})
	}
}
