package harness

import (
	"fmt"
	"net"
	"net/http"
	"testing"

	"github.com/cordon/cordon/test/testenv"
)

// ServeUnix serves HTTP on a Unix socket that only owner may dial, until stop is
// called or the test ends. Stopping removes the socket.
func ServeUnix(t testing.TB, owner User, path string, handler http.Handler) (stop func()) {
	t.Helper()
	listener, err := net.Listen("unix", path)
	Check(t, err)
	setOwnerAndMode(t, owner, path, 0o600)
	return Serve(t, listener, handler)
}

// Serve serves HTTP on a listener until stop is called or the test ends.
func Serve(t testing.TB, listener net.Listener, handler http.Handler) (stop func()) {
	server := &http.Server{Handler: handler, ReadHeaderTimeout: testenv.Patience}
	ended := make(chan struct{})
	go func() {
		defer close(ended)
		_ = server.Serve(listener) // returns at Close
	}()
	stop = func() { _ = server.Close(); <-ended }
	t.Cleanup(stop)
	return stop
}

// Says returns a handler that answers "NAME PATH\n".
func Says(name string) http.Handler {
	return http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		_, _ = fmt.Fprintln(w, name, r.URL.Path)
	})
}
