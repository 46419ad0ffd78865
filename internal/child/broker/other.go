package broker

import (
	"context"
	"errors"
	"net"
	"net/http"
	"net/http/httputil"

	"github.com/cordon/cordon/internal/child/broker/refuse"
)

// newOther returns a handler that forwards requests which match no route to the user's own
// broker. It works per request, because one connection may carry both kinds.
func newOther(dial func() (net.Conn, error)) http.Handler {
	transport := &http.Transport{
		DialContext: func(context.Context, string, string) (net.Conn, error) { return dial() },
		// The broker may restart between two requests.
		DisableKeepAlives: true, DisableCompression: true,
	}
	proxy := &httputil.ReverseProxy{
		Transport: transport, FlushInterval: -1,
		Rewrite: func(r *httputil.ProxyRequest) {
			r.Out.URL.Scheme, r.Out.URL.Host, r.Out.URL.RawQuery = "http", "broker", r.In.URL.RawQuery
		},
		ErrorHandler: func(w http.ResponseWriter, r *http.Request, err error) {
			if errors.Is(err, ErrOverQuota) {
				refuse.Write(w, r, spentStatus(r.URL.Path), quotaExceeded, ErrOverQuota.Error())
				return
			}
			refuse.Write(w, r, http.StatusBadGateway, "upstream_failed", "the broker did not answer")
		},
	}
	return http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		r.Body = &requestBody{ReadCloser: r.Body, sending: func(int, bool) error { return nil }}
		proxy.ServeHTTP(w, r)
	})
}
