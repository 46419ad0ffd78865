package world

import (
	"fmt"
	"io"
	"log/slog"
	"net"
	"net/http"
	"strconv"
	"strings"

	"github.com/cordon/cordon/test/testenv"
)

// BodyBytesHeader is the response header in which the standard web fixture says
// how long the request's body was.
const BodyBytesHeader = "X-Body-Bytes"

// Handle routes the requests for host, which may be a wildcard, to h, on ports 80 and
// 443 of every server. The requests are still logged. Handle adds no DNS record: use a
// name under wild.test, or call SetAddresses.
func (w *World) Handle(host string, h http.Handler) (undo func()) {
	return w.handlers.set(host, &h)
}

// webServer returns a server for one listener. Sharing one between plain and TLS
// listeners would make h2 depend on which of them was served first.
func (w *World) webServer() *http.Server {
	return &http.Server{
		Handler:           http.HandlerFunc(w.route),
		TLSConfig:         w.ServerTLS(),
		ReadHeaderTimeout: testenv.Patience,
		// Tests cut handshakes short on purpose.
		ErrorLog: slog.NewLogLogger(slog.Default().Handler(), slog.LevelDebug),
	}
}

func (w *World) route(rw http.ResponseWriter, r *http.Request) {
	entry := Request{Method: r.Method, Host: r.Host, Path: r.URL.RequestURI(), Proto: r.Proto, Header: r.Header.Clone()}
	if local, ok := r.Context().Value(http.LocalAddrContextKey).(net.Addr); ok {
		entry.Address = withoutPort(local.String())
	}
	if r.TLS != nil {
		entry.ServerName = r.TLS.ServerName
	}
	w.requests.add(entry)

	if h := w.handlers.find(withoutPort(r.Host)); h != nil {
		(*h).ServeHTTP(rw, r)
		return
	}
	size, err := io.Copy(io.Discard, r.Body)
	if err != nil {
		http.Error(rw, err.Error(), http.StatusBadRequest)
		return
	}
	rw.Header().Set(BodyBytesHeader, strconv.FormatInt(size, 10))
	if count, ok := strings.CutPrefix(r.URL.Path, "/mb/"); ok {
		sendMebibytes(rw, count)
		return
	}
	rw.Header().Set("Content-Type", "text/plain; charset=utf-8")
	_, _ = fmt.Fprintf(rw, "%s %s via %s\n", entry.Host, entry.Path, entry.Address)
}

func sendMebibytes(rw http.ResponseWriter, count string) {
	n, err := strconv.ParseUint(count, 10, 32)
	if err != nil {
		http.Error(rw, "want /mb/N, with N a number of MiB", http.StatusBadRequest)
		return
	}
	rw.Header().Set("Content-Type", "application/octet-stream")
	rw.Header().Set("Content-Length", strconv.FormatUint(n<<20, 10))
	zeros := make([]byte, 1<<20)
	for range n {
		if _, err := rw.Write(zeros); err != nil {
			return
		}
	}
}

func withoutPort(hostport string) string {
	if host, _, err := net.SplitHostPort(hostport); err == nil {
		return host
	}
	return hostport
}
