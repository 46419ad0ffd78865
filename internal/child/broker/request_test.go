package broker

import (
	"context"
	"io"
	"net/http"
	"net/http/httptest"
	"net/url"
	"strings"
	"sync"
	"sync/atomic"
	"testing"

	"github.com/cordon/cordon/internal/child/broker/usage"
	"github.com/cordon/cordon/internal/model/route"
	"github.com/cordon/cordon/internal/model/scope"
)

func TestSpaceFromHTTP2NeverReachesARequestLine(t *testing.T) {
	t.Parallel()
	b := newFixture(t, false, 0, func(w http.ResponseWriter, r *http.Request) { send(w, r.RequestURI) })
	b.route.Scopes = []scope.Scope{{Paths: []string{"/*.git"}}}
	b.broker.Update([]route.Route{b.route}, false)
	transport := b.client.Transport.(*http.Transport)
	transport.Protocols = new(http.Protocols)
	transport.Protocols.SetUnencryptedHTTP2(true)
	for target, want := range map[string]int{
		"/api/a%20b.git": http.StatusOK, "/api/admin HTTP.git": http.StatusForbidden, "/api/a.git?b c": http.StatusForbidden,
	} {
		res, err := transport.RoundTrip(&http.Request{URL: &url.URL{Scheme: "http", Host: "inside", Opaque: target}, Header: http.Header{}})
		check(t, err)
		if text := b.text(res); res.StatusCode != want {
			t.Errorf("%s got %s %s, want %d", target, res.Status, text, want)
		}
		check(t, res.Body.Close())
	}
}

// waitingContext tells when a request has begun to wait.
type waitingContext struct {
	context.Context
	waiting func()
}

func (c waitingContext) Done() <-chan struct{} {
	c.waiting()
	return c.Context.Done()
}

func TestRequestThatWaitedIsJudgedByTheRouteAsItThenIs(t *testing.T) {
	t.Parallel()
	for path, want := range map[string]int{"/v1": http.StatusOK, "/other": http.StatusForbidden} {
		var arrived atomic.Uint64
		b := newFixture(t, true, 1000, func(http.ResponseWriter, *http.Request) { arrived.Add(1) })
		ahead, err := (*b.broker.slots.Load())[0].account.admit(t.Context(), prompt{Request: usage.Opaque()})
		check(t, err)
		ctx := waitingContext{t.Context(), sync.OnceFunc(func() {
			b.route.Scopes = []scope.Scope{{Paths: []string{path}}}
			b.broker.Update([]route.Route{b.route}, false)
			ahead.close(whole)
		})}
		w := httptest.NewRecorder()
		b.broker.serve(w, httptest.NewRequestWithContext(ctx, http.MethodPost, "/api/v1", strings.NewReader("{}")))
		if w.Code != want || (arrived.Load() == 1) != (want == http.StatusOK) || b.usage[0].Requests != arrived.Load() {
			t.Errorf("narrowed to %s: got %d, with %d upstream and %d counted", path, w.Code, arrived.Load(), b.usage[0].Requests)
		}
	}
}

func TestGooglesQueryNamesNoOtherMethodOrHeader(t *testing.T) {
	const query = "alt=sse&%24httpMethod=DELETE&$httpHeaders=X-Goog-FieldMask:candidates"
	for upstream, want := range map[string]string{"https://a.googleapis.com": "alt=sse", "https://a.test": query} {
		e := endpoint{Route: route.Route{Upstream: route.Upstream{URL: upstream}}}
		if got := (&exchange{endpoint: &e, target: e.Target(), swaps: []swap{{endpoint: &e}}}).withoutKeys(query); got != want {
			t.Errorf("%s got %q, want %q", upstream, got, want)
		}
	}
}

func TestFieldMaskThatKeepsTheOutputIsChargedForTheInput(t *testing.T) {
	t.Parallel()
	b := newFixture(t, true, 1000, func(w http.ResponseWriter, r *http.Request) {
		_, _ = io.Copy(io.Discard, r.Body)
		send(w, `{"usageMetadata":{"candidatesTokenCount":3}}`)
	})
	b.text(b.post(strings.Repeat("x", 40), "X-Goog-FieldMask", "usageMetadata.candidatesTokenCount"))
	b.wantTokens(0, 3, 10)
}

func TestTokenInTheUsersPlaceIsMasked(t *testing.T) {
	t.Parallel()
	b := newFixture(t, true, 0, func(w http.ResponseWriter, r *http.Request) {
		user, _, _ := r.BasicAuth()
		send(w, "no user "+user+".")
	})
	b.route.Header, b.route.Form, b.route.Secret = "Authorization", route.Basic, testSecret+":"
	b.broker.Update([]route.Route{b.route}, false)
	if got := b.text(b.post("")); got != "no user "+strings.Repeat("*", len(testSecret))+"." {
		t.Errorf("got %q", got)
	}
}

func TestSpentBudgetHasTheStatusThatStopsTheAgentOfThatAPI(t *testing.T) {
	for path, want := range map[string]int{"/v1/messages": 402, "/chat/completions": 402, "/v1/responses": 400, "/responses/compact": 400} {
		if got := spentStatus(path); got != want {
			t.Errorf("%s gets %d, want %d", path, got, want)
		}
	}
}
