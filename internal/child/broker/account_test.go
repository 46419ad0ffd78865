package broker

import (
	"bytes"
	"context"
	"io"
	"net/http"
	"strings"
	"sync"
	"sync/atomic"
	"testing"

	"golang.org/x/net/websocket"

	"github.com/cordon/cordon/internal/model/route"
)

func TestRequestsSentAllAtOnceOvershootTheBudgetByOneReply(t *testing.T) {
	onBothProtocols(t, func(t *testing.T, h2 bool) {
		b := newFixture(t, h2, 250, func(w http.ResponseWriter, _ *http.Request) { send(w, opening+closing) })
		var refused atomic.Int32
		var clients sync.WaitGroup
		for range 20 {
			clients.Go(func() {
				res := b.post("{}")
				if strings.Contains(b.text(res), "budget of 250 tokens") && res.StatusCode == http.StatusPaymentRequired && res.Header.Get("X-Should-Retry") == "false" {
					refused.Add(1)
				}
			})
		}
		clients.Wait()
		b.wantTokens(210, 90, 0)
		if refused.Load() != 17 {
			t.Errorf("%d requests were refused, want 17", refused.Load())
		}
	})
}

func TestRequestsRunSideBySideWhileTheBudgetHasRoom(t *testing.T) {
	onBothProtocols(t, func(t *testing.T, h2 bool) {
		b := newFixture(t, h2, 1_000_000, func(w http.ResponseWriter, r *http.Request) {
			send(w, opening)
			<-r.Context().Done()
		})
		for range 20 {
			b.expect(b.post(`{"max_tokens":40000}`).Body, opening)
		}
	})
}

func TestHangingUpCancelsTheUpstreamAndIsChargedAnEstimate(t *testing.T) {
	onBothProtocols(t, func(t *testing.T, h2 bool) {
		text := `data: {"delta":{"text":"` + strings.Repeat("word", 50) + "\"}}\n\n"
		for _, c := range []struct {
			stream                   string
			budget                   uint64
			input, output, estimated uint64
		}{
			{opening + text, 1000, 70, 1, 49},
			{text, 1000, 0, 0, 100 + 50},
			{opening + text + closing, 1000, 70, 30, 0},
			{opening + text + closing + text, 1000, 70, 30, 50},
			{opening + text, 0, 70, 1, 0}, // its path is not a model's
		} {
			cancelled := make(chan struct{})
			b := newFixture(t, h2, c.budget, func(w http.ResponseWriter, r *http.Request) {
				_, _ = io.Copy(io.Discard, r.Body)
				send(w, c.stream)
				<-r.Context().Done()
				close(cancelled)
				// A return would end the stream properly, and the broker might still read that.
				panic(http.ErrAbortHandler)
			})
			res := b.post(strings.Repeat("x", 400))
			b.expect(res.Body, c.stream)
			check(t, res.Body.Close())
			<-cancelled
			b.wantTokens(c.input, c.output, c.estimated)
		}
	})
}

func TestHangingUpBeforeTheReplyCancelsTheUpstream(t *testing.T) {
	onBothProtocols(t, func(t *testing.T, h2 bool) {
		ctx, cancel := context.WithCancel(t.Context())
		cancelled := make(chan struct{})
		b := newFixture(t, h2, 1000, func(_ http.ResponseWriter, r *http.Request) {
			_, _ = io.Copy(io.Discard, r.Body)
			cancel()
			<-r.Context().Done()
			close(cancelled)
		})
		req, err := http.NewRequestWithContext(ctx, http.MethodPost, "http://inside/api", bytes.NewReader(make([]byte, 400)))
		check(t, err)
		if res, err := b.client.Do(req); err == nil {
			t.Errorf("it was answered: %v", res.Body.Close())
		}
		<-cancelled
		b.wantTokens(0, 0, 100)
	})
}

func TestEarlyRefusalOfALargeUploadReachesTheClient(t *testing.T) {
	onBothProtocols(t, func(t *testing.T, h2 bool) {
		b := newFixture(t, h2, 1000, func(w http.ResponseWriter, _ *http.Request) {
			w.Header().Set("Connection", "close")
			w.WriteHeader(http.StatusRequestEntityTooLarge)
		})
		conn, err := connectTo(b.broker.ServeConn)
		check(t, err)
		defer conn.Close()
		_, err = io.WriteString(conn, "POST /api HTTP/1.1\r\nHost: x\r\nContent-Length: 9000000\r\n\r\n"+strings.Repeat("x", 20000))
		check(t, err)
		b.expect(conn, "HTTP/1.1 413")
		b.wantTokens(0, 0, 0)
	})
}

func TestWithdrawalEndsAStreamAndRotationDoesNot(t *testing.T) {
	onBothProtocols(t, func(t *testing.T, h2 bool) {
		rotated := make(chan struct{})
		b := newFixture(t, h2, 0, func(w http.ResponseWriter, r *http.Request) {
			send(w, opening)
			<-rotated
			send(w, closing)
			<-r.Context().Done()
		})
		res := b.post("")
		b.expect(res.Body, opening)
		b.route.Secret = "another"
		b.broker.Update([]route.Route{b.route}, false)
		close(rotated)
		b.expect(res.Body, closing)
		b.route.Secret, b.route.Withdrawn = "", true
		b.broker.Update([]route.Route{b.route}, false)
		if _, err := io.ReadAll(res.Body); err == nil || b.post("").StatusCode != http.StatusForbidden {
			t.Errorf("the route still works: %v", err)
		}
	})
}

func TestWebSocketIsCountedMaskedAndClosedAtTheBudget(t *testing.T) {
	onBothProtocols(t, func(t *testing.T, h2 bool) {
		padding := strings.Repeat(" ", 70_000)
		done := `{"type":"response.done",` + padding + `"response":{"usage":{"input_tokens":70,"output_tokens":30}}}`
		b := newFixture(t, h2, 150, websocket.Handler(func(ws *websocket.Conn) {
			for prompt := ""; websocket.Message.Receive(ws, &prompt) == nil; {
				_ = websocket.Message.Send(ws, prompt+ws.Request().Header.Get("X-Api-Key"))
				_ = websocket.Message.Send(ws, done)
			}
		}).ServeHTTP)
		ws := b.openSocket()
		var got string
		for range 2 {
			check(t, websocket.Message.Send(ws, "hello "))
			for _, want := range []string{"hello " + strings.Repeat("*", len(testSecret)), done} {
				if check(t, websocket.Message.Receive(ws, &got)); got != want {
					t.Fatalf("got %.80q, want %.80q", got, want)
				}
			}
		}
		if err := websocket.Message.Receive(ws, &got); err == nil {
			t.Errorf("past the budget, got %q", got)
		}
		b.wantTokens(140, 60, 0)
	})
}

func TestOnlyWebSocketIsUpgradedTo(t *testing.T) {
	t.Parallel()
	b := newFixture(t, false, 0, func(w http.ResponseWriter, r *http.Request) { send(w, "upgrade:"+r.Header.Get("Upgrade")) })
	for protocol, want := range map[string]string{"h2c": "upgrade:", "websocket, h2c": "upgrade:", "websocket": "upgrade:websocket"} {
		if got := b.text(b.post("", "Connection", "Upgrade", "Upgrade", protocol)); got != want {
			t.Errorf("for %s got %q", protocol, got)
		}
	}
}

func FuzzWebSocketFramesPassUnchanged(f *testing.F) {
	f.Add([]byte("\x01\x09{\"usage\":\x89\x00\x80\x7e\x00\x13{\"input_tokens\":7}}"))
	f.Add([]byte("\x82\xff\xff\xff\xff\xff\xff\xff\xff\xffmask and more"))
	f.Fuzz(func(t *testing.T, frames []byte) {
		var a account
		a.open(new(route.Usage))
		x := &exchange{endpoint: &endpoint{secrets: newSecrets([]string{testSecret})}, account: &a}
		got, _ := io.ReadAll(newSocket(x, struct {
			io.Reader
			io.WriteCloser
		}{Reader: bytes.NewReader(frames)}))
		// Only a header that was cut short is lost.
		if !bytes.Contains(frames, []byte(testSecret[:8])) && (!bytes.HasPrefix(frames, got) || len(frames)-len(got) >= 14) {
			t.Errorf("%q became %q", frames, got)
		}
		if a.usage.InputTokens > uint64(len(frames))*(1<<40) {
			t.Errorf("the tokens have wrapped around: %+v", a.usage)
		}
	})
}
