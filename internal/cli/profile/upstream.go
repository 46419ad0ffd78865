package profile

import (
	"encoding/pem"
	"io"
	"log/slog"
	"net"
	"net/http"
	"net/http/httptest"
	"strings"
	"sync"
	"sync/atomic"
)

// upstream is the mock API server of a check. Its TLS key is public, which does no harm:
// only made-up secrets are sent to it.
type upstream struct {
	*httptest.Server

	mu sync.Mutex
	// wanted maps the names of routes and secrets to a header and the secret in it.
	wanted map[string][2]string
	notify func()
}

func startUpstream() *upstream {
	u := &upstream{wanted: map[string][2]string{}, notify: func() {}}
	u.Server = httptest.NewUnstartedServer(u)
	u.Config.ErrorLog = slog.NewLogLogger(slog.DiscardHandler, slog.LevelDebug)
	u.StartTLS()
	return u
}

func (u *upstream) authority() string {
	return string(pem.EncodeToMemory(&pem.Block{Type: "CERTIFICATE", Bytes: u.Certificate().Raw}))
}

func (u *upstream) port() uint16 { return u.Listener.Addr().(*net.TCPAddr).AddrPort().Port() }

// expect records the header and secret that a route or a secret must bring, and returns its URL.
func (u *upstream) expect(route, header, secret string) string {
	u.mu.Lock()
	defer u.mu.Unlock()
	u.wanted[route] = [2]string{header, secret}
	return "https://" + u.Listener.Addr().String() + "/" + route
}

// onKey has f called for each later request with the right key, and returns
// whether there has been one.
func (u *upstream) onKey(f func()) (called func() bool) {
	u.mu.Lock()
	defer u.mu.Unlock()
	var seen atomic.Bool
	u.notify = func() { seen.Store(true); f() }
	return seen.Load
}

// ServeHTTP notes a request that has the right key. It answers every request with 400,
// which no client retries.
func (u *upstream) ServeHTTP(w http.ResponseWriter, r *http.Request) {
	u.mu.Lock()
	route, _, _ := strings.Cut(strings.TrimPrefix(r.URL.Path, "/"), "/")
	if want, known := u.wanted[route]; known {
		_, password, _ := r.BasicAuth()
		if got := r.Header.Get(want[0]); got == want[1] || got == "Bearer "+want[1] || password == want[1] {
			u.notify()
		}
	}
	u.mu.Unlock()
	w.Header().Set("Content-Type", "application/json")
	w.WriteHeader(http.StatusBadRequest)
	_, _ = io.WriteString(w, `{"error": {"type": "invalid_request_error", "message": "this is the mock of supctl profile check"}}`)
}
