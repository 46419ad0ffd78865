package broker

import (
	"context"
	"fmt"
	"io"
	"net/http"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"golang.org/x/net/websocket"
)

// awaitWaiter returns once a request is waiting for the budget.
func (b *fixture) awaitWaiter() {
	b.t.Helper()
	a := &(*b.broker.slots.Load())[0].account
	for deadline := time.Now().Add(patience); time.Now().Before(deadline); time.Sleep(time.Millisecond) {
		a.mu.Lock()
		waiting := a.changed != nil
		a.mu.Unlock()
		if waiting {
			return
		}
	}
	b.t.Fatal("no request is waiting")
}

func answerWith(reply string) http.HandlerFunc {
	return func(w http.ResponseWriter, r *http.Request) {
		_, _ = io.Copy(io.Discard, r.Body)
		send(w, reply)
	}
}

func TestLargeRepliesInParallelOvershootTheBudgetByOneAtMost(t *testing.T) {
	for body, want := range map[string]uint64{`{"max_tokens":64000}`: 2, `{"max_tokens":8000,"n":8}`: 2, `{}`: 2, "not JSON": 2} {
		t.Run(body, func(t *testing.T) {
			t.Parallel()
			proceed := make(chan struct{})
			b := newFixture(t, true, 100_000, func(w http.ResponseWriter, _ *http.Request) {
				<-proceed
				send(w, `{"usage":{"input_tokens":10,"output_tokens":64000}}`)
			})
			var clients sync.WaitGroup
			for range 10 {
				// In chunks, as its length is not known.
				clients.Go(func() { b.text(b.call(http.MethodPost, "/v1", io.MultiReader(strings.NewReader(body)))) })
			}
			b.awaitWaiter()
			close(proceed)
			clients.Wait()
			b.wantTokens(want*10, want*64000, 0)
		})
	}
}

func TestReportedInputFreesItsReservation(t *testing.T) {
	t.Parallel()
	b := newFixture(t, true, 10_000, func(w http.ResponseWriter, r *http.Request) {
		answerWith(opening)(w, r)
		<-r.Context().Done()
	})
	for range 5 {
		b.expect(b.post(`{"max_tokens":1000,"previous_response_id":"a"}`).Body, opening)
	}
}

func TestRequestThatIsGivenUpWhileItWaitsIsNeverSent(t *testing.T) {
	t.Parallel()
	b := newFixture(t, true, 1000, func(w http.ResponseWriter, r *http.Request) {
		answerWith(opening)(w, r)
		<-r.Context().Done()
	})
	first := b.post(`{"max_tokens":5000}`)
	conn, err := connectTo(b.broker.ServeConn)
	check(t, err)
	defer conn.Close()
	_, err = io.WriteString(conn, "POST /api HTTP/1.1\r\nHost: x\r\nContent-Length: 2\r\n\r\n{}")
	check(t, err)
	b.awaitWaiter()
	check(t, conn.(interface{ CloseWrite() error }).CloseWrite())
	if reply, _ := io.ReadAll(conn); len(reply) > 0 {
		t.Errorf("it was answered: %q", reply)
	}
	check(t, first.Body.Close())
	b.wantTokens(70, 1, 0)
	if n := atomic.LoadUint64(&b.usage[0].Requests); n != 1 {
		t.Errorf("%d requests were sent", n)
	}
}

func TestBodyThatWasReadAheadArrivesWholeAndIsFreed(t *testing.T) {
	t.Parallel()
	b := newFixture(t, true, 1<<40, func(w http.ResponseWriter, r *http.Request) {
		n, _ := io.Copy(io.Discard, r.Body)
		send(w, fmt.Sprint(n))
	})
	for _, size := range []int{0, 100_000, maxReadAhead + 100_000} {
		body := `{"text":"` + strings.Repeat("x", size) + "\"}\ntrailing"
		if got := b.text(b.post(body)); got != fmt.Sprint(len(body)) || b.broker.readAhead.Load() != 0 {
			t.Errorf("of %d bytes %s arrived, and %d are held", len(body), got, b.broker.readAhead.Load())
		}
	}
}

func TestReplyWithNoFiguresIsEstimated(t *testing.T) {
	t.Parallel()
	const chat = `{"choices":[{"message":{"content":"12345678"}}]`
	for _, c := range []struct {
		path, reply       string
		budget, estimated uint64
	}{
		{"/v1", chat + "}", 1000, 10 + 2},
		{"/v1", chat + `,"usage":{"prompt_tokens":-1,"completion_tokens":0}}`, 1000, 10 + 2},
		{"/v1", "data: {\"choices\":[{\"delta\":{\"content\":\"12345678\"}}],\"usage\":null}\n\ndata: [DONE]\n\n", 1000, 10 + 2},
		{"/v1", `{"candidates":[{"content":{"parts":[{"text":"12345678"}]}}]}`, 1000, 10 + 2},
		{"/v1", "data: {\"delta\":\"12345678\"}\n\ndata: {\"text\":\"12345678\"}\n\n", 1000, 10 + 2},
		{"/v1/chat/completions", chat + "}", 0, 10 + 2},
		{"/v1/messages/count_tokens", `{"input_tokens":5}`, 1000, 0},
		{"/app.git/git-upload-pack", chat + "}", 0, 0},
	} {
		b := newFixture(t, true, c.budget, answerWith(c.reply))
		b.text(b.call(http.MethodPost, c.path, strings.NewReader(strings.Repeat("x", 40))))
		b.wantTokens(0, 0, c.estimated)
	}
}

func TestAbandonedReplyThatIsNotStreamedIsChargedItsLimit(t *testing.T) {
	t.Parallel()
	for body, estimated := range map[string]uint64{`{"max_tokens":500}`: 4 + 500, `{"max_tokens":500,"stream":true}`: 8} {
		ctx, cancel := context.WithCancel(t.Context())
		b := newFixture(t, true, 1000, func(_ http.ResponseWriter, r *http.Request) {
			_, _ = io.Copy(io.Discard, r.Body)
			cancel()
			<-r.Context().Done()
		})
		req, err := http.NewRequestWithContext(ctx, http.MethodPost, "http://inside/api", strings.NewReader(body))
		check(t, err)
		if res, err := b.client.Do(req); err == nil {
			t.Errorf("it was answered: %v", res.Body.Close())
		}
		b.wantTokens(0, 0, estimated)
	}
}

func TestBackgroundReplyIsEstimatedUntilItIsFetchedAndThenCountedOnce(t *testing.T) {
	t.Parallel()
	b := newFixture(t, true, 1000, func(w http.ResponseWriter, r *http.Request) {
		if r.Method == http.MethodPost {
			answerWith(`{"id":"resp_1","status":"queued","usage":null}`)(w, r)
		} else {
			send(w, `{"id":"resp_1","usage":{"input_tokens":70,"output_tokens":30}}`)
		}
	})
	b.text(b.post(`{"background":true,"max_output_tokens":500}`))
	b.wantTokens(0, 0, 10+500)
	for range 3 {
		b.text(b.call(http.MethodGet, "/v1/responses/resp_1", nil))
		b.wantTokens(70, 30, 0)
	}
}

func TestWebSocketsInParallelOvershootTheBudgetByOneReplyAtMost(t *testing.T) {
	for _, c := range []struct{ sockets, prompts int }{{5, 1}, {1, 5}} {
		t.Run(fmt.Sprint(c), func(t *testing.T) {
			t.Parallel()
			proceed := make(chan struct{})
			b := newFixture(t, false, 100_000, websocket.Handler(func(ws *websocket.Conn) {
				for text := ""; websocket.Message.Receive(ws, &text) == nil; {
					if strings.Contains(text, "session.update") {
						continue
					}
					<-proceed
					_ = websocket.Message.Send(ws, `{"type":"response.created"}`)
					_ = websocket.Message.Send(ws, `{"type":"response.completed","response":{"usage":{"input_tokens":10,"output_tokens":64000}}}`)
				}
			}).ServeHTTP)
			var clients sync.WaitGroup
			for range c.sockets {
				ws := b.openSocket()
				check(t, websocket.Message.Send(ws, `{"type":"session.update"}`))
				for range c.prompts {
					check(t, websocket.Message.Send(ws, `{"type":"response.create","max_output_tokens":64000}`))
				}
				clients.Go(func() {
					for text := ""; websocket.Message.Receive(ws, &text) == nil; {
						if c.prompts == 1 && strings.Contains(text, "completed") {
							return
						}
					}
				})
			}
			b.awaitWaiter()
			close(proceed)
			clients.Wait()
			b.wantTokens(20, 128_000, 0)
		})
	}
}

func TestWebSocketRepliesAreEachChargedOnceHoweverTheyEnd(t *testing.T) {
	t.Parallel()
	b := newFixture(t, false, 1000, websocket.Handler(func(ws *websocket.Conn) {
		for _, replies := range [][]string{
			{`{"type":"error"}`},
			{
				`{"event_type":"interaction.created"}`, `{"event_type":"step.stop","usage":{"total_input_tokens":70,"total_output_tokens":10}}`,
				`{"event_type":"interaction.completed","interaction":{"usage":{"total_input_tokens":70,"total_output_tokens":30}}}`,
			},
			{`{"type":"response.created"}`, `{"type":"response.output_text.delta","delta":"12345678"}`},
		} {
			if websocket.Message.Receive(ws, new(string)) == nil {
				for _, reply := range replies {
					_ = websocket.Message.Send(ws, reply)
				}
			}
		}
	}).ServeHTTP)
	const prompt = `{"type":"response.create"}`
	ws := b.openSocket()
	for _, replies := range []int{1, 3, 2} {
		check(t, websocket.Message.Send(ws, prompt))
		for range replies {
			check(t, websocket.Message.Receive(ws, new(string)))
		}
	}
	check(t, ws.Close())
	b.wantTokens(70, 30, uint64(len(prompt)/bytesPerToken+2))
}
