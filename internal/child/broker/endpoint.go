package broker

import (
	"bytes"
	"cmp"
	"context"
	"crypto/tls"
	"crypto/x509"
	"errors"
	"fmt"
	"net"
	"net/http"
	"strings"
	"time"

	"github.com/cordon/cordon/internal/child/broker/coding"
	"github.com/cordon/cordon/internal/model/policy"
	"github.com/cordon/cordon/internal/model/route"
	"github.com/cordon/cordon/internal/model/scope"
)

const (
	handshakeTimeout = 30 * time.Second
	// idleTimeout is just under the minute after which most load balancers hang up.
	idleTimeout = 50 * time.Second
	// pingAfter is the silence after which an HTTP/2 connection is pinged. A dead connection
	// would stall every request, since they all share it.
	pingAfter    = 30 * time.Second
	maxIdleConns = 64
)

var errWithdrawn = errors.New("the operator has withdrawn it")

// An endpoint is one version of the settings of a route or a secret. It is immutable.
type endpoint struct {
	route.Route
	// target is that of URL, and tokenRule is for the token endpoint of Login. Either may be zero.
	target    policy.Target
	tokenRule policy.Rule
	secrets   secrets
	link      *link
}

// A link holds the connections to an upstream. It outlasts a change of secret.
type link struct {
	transport *http.Transport
	// open is cancelled when the route stops using this link.
	open   context.Context
	cancel context.CancelFunc
}

// newEndpoint returns the endpoint that replaces old, which may be nil. It reuses old's
// link if the upstream is unchanged, and otherwise closes that link.
func newEndpoint(r route.Route, old *endpoint, cfg *Config) *endpoint {
	e := &endpoint{Route: r, secrets: newSecrets(append(r.Spellings(), r.HeaderSecrets()...))}
	if r.URL != "" {
		e.target = r.Target()
	}
	if r.Login != nil {
		e.tokenRule = r.Login.Rule()
	}
	if old != nil && old.URL == r.URL && bytes.Equal(old.CA, r.CA) && old.Withdrawn == r.Withdrawn {
		e.link = old.link
		return e
	}
	if old != nil {
		old.link.close()
	}
	r.Secret = ""
	e.link = newLink(&r, cfg)
	return e
}

func newLink(r *route.Route, cfg *Config) *link {
	config := &tls.Config{MinVersion: tls.VersionTLS12, ClientSessionCache: tls.NewLRUClientSessionCache(8)}
	var unusable error
	if len(r.CA) == 0 {
		config.RootCAs, unusable = cfg.Roots()
	} else if config.RootCAs = x509.NewCertPool(); !config.RootCAs.AppendCertsFromPEM(r.CA) {
		unusable = errors.New("no certificate in its CA file can be read")
	}
	if r.Withdrawn {
		unusable = errWithdrawn
	}
	l := &link{transport: &http.Transport{
		// Ignore the address: always dial the route's upstream, or the host that the workload dialled.
		DialContext: func(ctx context.Context, _, _ string) (net.Conn, error) {
			switch {
			case unusable != nil:
				return nil, unusable
			case r.URL != "":
				return cfg.Dial(r)
			}
			return siteOf(ctx).Dial()
		},
		TLSClientConfig: config, TLSHandshakeTimeout: handshakeTimeout,
		ForceAttemptHTTP2: true, HTTP2: &http.HTTP2Config{SendPingTimeout: pingAfter, MaxReadFrameSize: coding.BulkSize},
		IdleConnTimeout: idleTimeout, MaxIdleConnsPerHost: maxIdleConns, MaxIdleConns: 4 * maxIdleConns,
		MaxResponseHeaderBytes: maxHeaderBytes, DisableCompression: true,
	}}
	l.open, l.cancel = context.WithCancel(context.Background())
	return l
}

func (l *link) close() {
	l.cancel()
	l.transport.CloseIdleConnections()
}

// checkRequest returns an error for a request that never passes, whatever the rules.
func checkRequest(r *http.Request, path string) error {
	// HTTP/2 allows a space here, which would end the path early in an HTTP/1.1 request line.
	if strings.Contains(r.RequestURI, " ") {
		return errors.New("the path or the query has a space; write it as %20")
	}
	if !(scope.Scope{}).PermitsMethod(r.Method) {
		return fmt.Errorf("the method %s never passes", r.Method)
	}
	return scope.CheckPath(path)
}

// permits returns an error if a request that checkRequest accepts is outside e's scopes. path
// is what follows e's URL.
func (e *endpoint) permits(method, path string) error {
	if e.Withdrawn {
		return errWithdrawn
	}
	for _, s := range e.Scopes {
		if !s.PermitsMethod(method) {
			return fmt.Errorf("the method %.20s is not permitted, only %s", method, strings.Join(s.Methods, ", "))
		}
		if !s.PermitsPath(path) {
			return fmt.Errorf("the path %.100s is not permitted, only %s", cmp.Or(path, "/"), strings.Join(s.Paths, ", "))
		}
	}
	return nil
}
