package broker

import (
	"cmp"
	"errors"
	"io"
	"net/http"
	"net/http/httputil"
	"net/url"
	"slices"
	"strings"
	"sync/atomic"
)

// rewrite turns the workload's request into the upstream's. path is what follows
// the route's name, as it was written.
func (e *endpoint) rewrite(r *httputil.ProxyRequest, path string) {
	host, base := e.Split()
	path = cmp.Or(base+path, "/")
	u := &url.URL{Scheme: "https", Host: host, Opaque: path, RawQuery: e.withoutKeys(r.In.URL.RawQuery), ForceQuery: r.In.URL.ForceQuery}
	if strings.HasPrefix(path, "//") {
		// As Opaque, this would be sent as a URL with a host of its own.
		u.Opaque, u.RawPath = "", path
		u.Path, _ = url.PathUnescape(path) // scope.CheckPath has accepted it
	}
	r.Out.URL, r.Out.Host, r.Out.Trailer = u, host, nil

	h := r.Out.Header
	for name := range h {
		// CGI-style servers treat "_" and "-" in a header name alike.
		if plain := strings.ReplaceAll(name, "_", "-"); isWithheld(plain) || strings.EqualFold(plain, strings.ReplaceAll(e.Header, "_", "-")) {
			delete(h, name)
		}
	}
	if !strings.EqualFold(h.Get("Upgrade"), "websocket") {
		// Allow only WebSocket upgrades. Another protocol, such as h2c, would carry unchecked
		// requests.
		h.Del("Upgrade")
		h.Del("Connection")
	}
	narrowEncodings(h)
	h.Set(e.Header, e.credential)
}

// isWithheld reports whether a request header must not reach the upstream.
func isWithheld(header string) bool {
	switch strings.ToLower(header) {
	case "authorization", "cookie", "x-api-key", "api-key", "x-goog-api-key", "private-token":
		return true // the workload's own credentials
	case "x-forwarded-host", "x-forwarded-server", "x-forwarded-prefix", "x-host", "x-original-host", "x-original-url", "x-rewrite-url",
		"x-http-method-override", "x-http-method", "x-method-override":
		return true // servers take these for another host, path or method
	case "sec-websocket-extensions":
		return true // compressed frames could be neither counted nor masked
	}
	return false
}

// withoutKeys removes credentials from a query, and Google's parameters that override the
// method and headers. It leaves the rest as it is.
func (e *endpoint) withoutKeys(query string) string {
	google := e.Header == "X-Goog-Api-Key" || strings.HasSuffix(e.Target().Name, ".googleapis.com")
	return strings.Join(slices.DeleteFunc(strings.Split(query, "&"), func(pair string) bool {
		name, _, _ := strings.Cut(pair, "=")
		name, _ = url.QueryUnescape(name)
		return name == "access_token" || name == "private_token" || google && slices.Contains([]string{"key", "$key", "$httpMethod", "$httpHeaders"}, name)
	}), "&")
}

// narrowEncodings removes from Accept-Encoding the codings that the broker cannot decode.
func narrowEncodings(h http.Header) {
	const header = "Accept-Encoding"
	if h[header] == nil {
		return
	}
	offers := strings.Split(strings.Join(h[header], ","), ",")
	kept := slices.DeleteFunc(slices.Clone(offers), func(offer string) bool {
		coding, _, _ := strings.Cut(offer, ";")
		return decoderFor(coding) == nil && !strings.EqualFold(strings.TrimSpace(coding), "identity")
	})
	if len(kept) < len(offers) {
		h.Set(header, cmp.Or(strings.TrimSpace(strings.Join(kept, ",")), "identity"))
	}
}

// A requestBody counts the bytes read from a body. It remembers EOF, because the transport
// reads once more, and by then the server may have closed the underlying body.
type requestBody struct {
	io.ReadCloser
	// sending is called before the transport gets n bytes. An error withholds them.
	sending func(n int, last bool) error
	ended   atomic.Bool
}

func (b *requestBody) Read(p []byte) (int, error) {
	if b.ended.Load() {
		return 0, io.EOF
	}
	n, err := b.ReadCloser.Read(p)
	last := errors.Is(err, io.EOF)
	if err := b.sending(n, last); err != nil {
		return 0, err
	}
	b.ended.Store(last)
	return n, err
}
