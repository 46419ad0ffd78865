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

	"github.com/cordon/cordon/internal/child/broker/coding"
)

// upstreamPath returns the path that the upstream gets, as it was written.
func (x *exchange) upstreamPath() string {
	if x.site != nil {
		return x.path
	}
	_, base := x.Split()
	return cmp.Or(base+x.path, "/")
}

// rewrite turns the workload's request into the upstream's.
func (x *exchange) rewrite(r *httputil.ProxyRequest) {
	path := x.upstreamPath()
	u := &url.URL{Scheme: "https", Host: x.host, Opaque: path, RawQuery: x.withoutKeys(r.In.URL.RawQuery), ForceQuery: r.In.URL.ForceQuery}
	switch {
	case x.site == nil:
		u.Host, _ = x.Split()
	case x.site.secure:
		u.Host = strings.TrimSuffix(u.Host, ":443")
	default:
		u.Scheme, u.Host = "http", strings.TrimSuffix(u.Host, ":80")
	}
	if strings.HasPrefix(path, "//") {
		// As Opaque, this would be sent as a URL with a host of its own.
		u.Opaque, u.RawPath = "", path
		u.Path, _ = url.PathUnescape(path) // scope.CheckPath has accepted it
	}
	r.Out.URL, r.Out.Host, r.Out.Trailer = u, u.Host, nil

	h := r.Out.Header
	dropHeaders(h, isWithheld)
	if !strings.EqualFold(h.Get("Upgrade"), "websocket") {
		// Allow only WebSocket upgrades. Another protocol, such as h2c, would carry unchecked
		// requests.
		h.Del("Upgrade")
		h.Del("Connection")
	}
	if x.slot != nil || len(x.secrets) > 0 {
		narrowEncodings(h)
		h.Del("Grpc-Accept-Encoding") // compressed messages could not be masked
	}
	if !slices.ContainsFunc(x.swaps, func(s swap) bool { return s.Header == "" }) && x.setsHeader() {
		dropHeaders(h, isCredential)
	}
	for name, value := range x.headers {
		replaceHeader(h, name, string(value))
	}
	for _, swap := range x.swaps {
		x.secrets = x.secrets.with(swap.apply(h))
	}
}

// setsHeader reports whether the request gets a credential outright, in place of the workload's own.
func (x *exchange) setsHeader() bool {
	return slices.ContainsFunc(x.swaps, func(s swap) bool { return s.Header != "" })
}

func (x *exchange) setsHeaderNamed(name string) bool {
	return slices.ContainsFunc(x.swaps, func(s swap) bool { return s.Header == name })
}

// dropHeaders removes the headers whose names, in lower case, match.
func dropHeaders(h http.Header, match func(name string) bool) {
	for name := range h {
		// CGI-style servers treat "_" and "-" in a header name alike.
		if match(strings.ToLower(strings.ReplaceAll(name, "_", "-"))) {
			delete(h, name)
		}
	}
}

// isCredential reports whether a request header may have a credential of the workload's own.
func isCredential(header string) bool {
	return slices.Contains([]string{"authorization", "cookie", "x-api-key", "api-key", "x-goog-api-key", "private-token"}, header)
}

// isWithheld reports whether a request header must not reach the upstream.
func isWithheld(header string) bool {
	switch header {
	case "x-forwarded-host", "x-forwarded-server", "x-forwarded-prefix", "x-host", "x-original-host", "x-original-url", "x-rewrite-url",
		"x-http-method-override", "x-http-method", "x-method-override":
		return true // servers take these for another host, path or method
	case "sec-websocket-extensions":
		return true // compressed frames could be neither counted nor masked
	}
	return false
}

// withoutKeys removes from a query Google's parameters that override the method and headers, and
// credentials if the request gets one outright. It leaves the rest as it is.
func (x *exchange) withoutKeys(query string) string {
	google, outright := x.Header == "X-Goog-Api-Key" || strings.HasSuffix(x.target.Name, ".googleapis.com"), x.setsHeader()
	return strings.Join(slices.DeleteFunc(strings.Split(query, "&"), func(pair string) bool {
		name, _, _ := strings.Cut(pair, "=")
		switch name, _ = url.QueryUnescape(name); name {
		case "access_token", "private_token":
			return outright
		case "key", "$key":
			return outright && google
		}
		return google && (name == "$httpMethod" || name == "$httpHeaders")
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
		name, _, _ := strings.Cut(offer, ";")
		return !coding.Supported(name) && !strings.EqualFold(strings.TrimSpace(name), "identity")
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
