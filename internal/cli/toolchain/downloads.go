package toolchain

import (
	"context"
	"crypto/x509"
	"errors"
	"fmt"
	"io"
	"net/http"
	"net/url"
	"slices"
	"strings"
	"time"

	"golang.org/x/net/http/httpproxy"

	"github.com/cordon/cordon/internal/model/policy"
)

// A registry may serve its files from a second host, which no setting names. To find that host,
// each registry is asked for one sample package. Only the registry itself is ever contacted.

const (
	probeTimeout  = 5 * time.Second
	maxProbeBytes = 4 << 20
)

// reply is a registry's answer. Its body is empty unless the status was 200.
type reply struct {
	body string
	// url is the URL of the last request, after any redirects within the registry.
	url *url.URL
}

// fetch sends a request to a registry, and follows redirects within the registry's host. A redirect
// to another host is not followed, but goes to allowDownloads.
func (q *query) fetch(ctx context.Context, r *registry, method string, u *url.URL) (reply, error) {
	key := fmt.Sprint(method, " ", u, " ", r.token != "")
	got, isKnown := probed{}, false
	if q.memo != nil {
		got, isKnown = q.memo.Replies[key]
	}
	if !isKnown {
		var lasts bool
		var err error
		if got, lasts, err = q.probe(ctx, r, method, u); err != nil {
			return reply{}, err
		}
		if lasts && q.memo != nil {
			q.memo.Replies[key], q.memo.changed = got, true
		}
	}
	if elsewhere, err := url.Parse(got.Elsewhere); err == nil && got.Elsewhere != "" {
		q.allowDownloads(r, elsewhere)
	}
	last, err := url.Parse(got.URL)
	return reply{got.Body, last}, err
}

// probe makes the request of fetch. lasts is false if the reply may well be another next time.
func (q *query) probe(ctx context.Context, r *registry, method string, u *url.URL) (got probed, lasts bool, err error) {
	request, err := http.NewRequestWithContext(ctx, method, u.String(), nil)
	if err != nil {
		return got, false, err
	}
	if r.token != "" {
		request.Header.Set("Authorization", r.header())
	}
	client := q.client(r)
	defer client.CloseIdleConnections()
	response, err := client.Do(request)
	if failed, ok := errors.AsType[*url.Error](err); ok {
		q.noticef("could not ask %s where its downloads are (%v); a second host may need --allow", r.url.Host, failed.Err)
	}
	if err != nil {
		return got, false, err
	}
	defer response.Body.Close()
	got.URL = response.Request.URL.String()
	if elsewhere, err := response.Location(); err == nil && !r.serves(elsewhere) {
		got.Elsewhere = (&url.URL{Scheme: elsewhere.Scheme, Host: elsewhere.Host}).String()
	}
	if status := response.StatusCode; status != http.StatusOK {
		return got, status < http.StatusTooManyRequests, nil
	}
	body, err := io.ReadAll(io.LimitReader(response.Body, maxProbeBytes))
	got.Body = string(body)
	return got, r.token == "" || !strings.Contains(got.Body, r.token), err
}

// client returns an HTTP client that follows only redirects within the registry.
func (q *query) client(r *registry) *http.Client {
	const maxRedirects = 5
	transport := q.transport
	if transport == nil {
		transport = q.networkTransport()
	}
	return &http.Client{Transport: transport, Timeout: probeTimeout, CheckRedirect: func(next *http.Request, via []*http.Request) error {
		if !r.serves(next.URL) || len(via) > maxRedirects {
			return http.ErrUseLastResponse
		}
		return nil
	}}
}

// networkTransport returns a transport with the caller's proxy and the tool's certificates.
func (q *query) networkTransport() *http.Transport {
	either := func(upper, lower string) string {
		if value := q.env.Get(upper); value != "" {
			return value
		}
		return q.env.Get(lower)
	}
	proxy := (&httpproxy.Config{
		HTTPProxy: either("HTTP_PROXY", "http_proxy"), HTTPSProxy: either("HTTPS_PROXY", "https_proxy"), NoProxy: either("NO_PROXY", "no_proxy"),
	}).ProxyFunc()
	// Cloning gives the transport a TLS configuration of its own.
	transport := http.DefaultTransport.(*http.Transport).Clone()
	transport.Proxy = func(request *http.Request) (*url.URL, error) { return proxy(request.URL) }
	if q.Certificates != nil {
		transport.TLSClientConfig.RootCAs = x509.NewCertPool()
		transport.TLSClientConfig.RootCAs.AppendCertsFromPEM(q.Certificates)
	}
	return transport
}

// follow allows the host that a download link in a reply points to. For a link within the registry,
// it sends a HEAD request to find any redirect.
func (q *query) follow(ctx context.Context, r *registry, from reply, link string) {
	switch u, err := from.url.Parse(link); {
	case err != nil || link == "":
	case r.serves(u):
		// fetch has added a notice for a failure.
		_, _ = q.fetch(ctx, r, http.MethodHead, u)
	default:
		q.allowDownloads(r, u)
	}
}

// allowDownloads allows the host that a registry serves its files from. It accepts only
// names, because a rule for an address or localhost would let the registry bypass the
// address guard.
func (q *query) allowDownloads(r *registry, u *url.URL) {
	if rule, _, err := policy.Parse(HostPort(u)); !isWeb(u) || err != nil || rule.Kind() != policy.KindName {
		q.noticef("%s serves downloads from %.200q, which only --allow can open", r.url.Host, u.Host)
		return
	}
	if !slices.Contains(q.Hosts, HostPort(u)) {
		q.NamedBy[HostPort(u)] = r.url.Hostname()
	}
	q.allow(u)
}
