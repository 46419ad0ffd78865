// Package httpproxy describes the operator's HTTP proxy, and which connections go through it. It is pure.
package httpproxy

import (
	"encoding/base64"
	"errors"
	"fmt"
	"net/netip"
	"net/url"
	"slices"
	"strings"

	"github.com/cordon/cordon/internal/model/policy"
)

// A Proxy is an HTTP proxy that TCP connections go through.
type Proxy struct {
	Server policy.Target `json:"Server"`
	// Authorization is the value of the Proxy-Authorization header, if any.
	Authorization string `json:"Authorization"`
	// Direct lists what is dialled without the proxy. DirectAll is everything.
	Direct    []policy.Rule `json:"Direct"`
	DirectAll bool          `json:"DirectAll"`
}

// String leaves the credentials out, so that a Proxy is safe to log.
func (p *Proxy) String() string { return "http://" + p.Server.String() }

// Carries reports whether traffic for t has to go through the proxy, which may
// be nil.
func (p *Proxy) Carries(t policy.Target) bool {
	if p == nil || p.DirectAll || t.Name == policy.Localhost {
		return false
	}
	return !slices.ContainsFunc(p.Direct, func(r policy.Rule) bool {
		if !r.Ports().Contains(t.Port) {
			return false
		}
		switch r.Kind() {
		case policy.KindAddress:
			return r.Prefix().Contains(t.Addr)
		case policy.KindWildcard:
			return strings.HasSuffix(t.Name, strings.TrimPrefix(r.Host(), "*"))
		default:
			return t.Name == r.Host() || strings.HasSuffix(t.Name, "."+r.Host())
		}
	})
}

// Parse reads a URL of the form http://[USER:PASSWORD@]HOST[:PORT], and the
// hosts to dial directly. As in NO_PROXY, a name there includes its subdomains,
// ".a.test" and "*.a.test" are the subdomains alone, an address or prefix matches
// literal destinations, and "*" is everything. Errors never quote the URL.
func Parse(rawURL string, noProxy []string) (*Proxy, error) {
	const form = "write http://[USER:PASSWORD@]HOST[:PORT], with special characters percent-encoded"
	u, err := url.Parse(rawURL)
	if err != nil || u.Scheme != "http" || strings.Trim(u.Path, "/") != "" || u.RawQuery != "" || u.Fragment != "" {
		return nil, errors.New("the proxy's URL is malformed or not http; " + form)
	}
	port := u.Port()
	if port == "" {
		port = "80"
	}
	server, ok := policy.ParseServer(u.Hostname(), port)
	if !ok {
		return nil, errors.New("the proxy's URL has a bad host or port; " + form)
	}
	p := &Proxy{Server: server}
	if u.User != nil {
		password, _ := u.User.Password()
		p.Authorization = "Basic " + base64.StdEncoding.EncodeToString([]byte(u.User.Username()+":"+password))
	}
	for i, entry := range noProxy {
		if entry == "*" {
			p.DirectAll = true
			continue
		}
		if isLoopback(entry) {
			continue // never proxied, yet in nearly every such list
		}
		if strings.HasPrefix(entry, ".") {
			entry = "*" + entry
		}
		rule, err := policy.ParseWholeHost(entry)
		if err != nil {
			return nil, fmt.Errorf("no-proxy entry %d: %w", i, err)
		}
		p.Direct = append(p.Direct, rule)
	}
	return p, nil
}

func isLoopback(entry string) bool {
	host, _, _ := strings.Cut(entry, "/")
	addr, err := netip.ParseAddr(strings.Trim(host, "[]"))
	return strings.EqualFold(entry, policy.Localhost) || err == nil && addr.IsLoopback()
}
