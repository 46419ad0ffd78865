package unpack

import (
	"bytes"
	"context"
	"crypto/sha256"
	"encoding/base64"
	"errors"
	"fmt"
	"io"
	"net"
	"net/http"
	"net/url"
	"strings"
	"time"

	"github.com/google/go-containerregistry/pkg/authn"
	"github.com/google/go-containerregistry/pkg/name"
	v1 "github.com/google/go-containerregistry/pkg/v1"
	"github.com/google/go-containerregistry/pkg/v1/remote"

	"github.com/cordon/cordon/internal/model/policy"
	"github.com/cordon/cordon/internal/model/unpackmsg"
)

const (
	dialTimeout = 30 * time.Second
	// stallTimeout is how long a connection may carry nothing.
	stallTimeout = 2 * time.Minute
	// identityTokenUser is Docker's user name for a password that is an OAuth refresh token.
	identityTokenUser = "<token>"
)

// connect returns a job's reference, and the options with which to reach it.
func connect(r *unpackmsg.Registry) (name.Reference, []remote.Option, error) {
	ref, err := name.ParseReference(r.Reference)
	if err != nil {
		return nil, nil, err
	}
	c, err := newCheckedTransport(r, ref.Context().RegistryStr())
	if err != nil {
		return nil, nil, err
	}
	auth := authn.Anonymous
	if r.Username == identityTokenUser {
		auth = authn.FromConfig(authn.AuthConfig{IdentityToken: r.Password})
	} else if r.Username != "" {
		auth = &authn.Basic{Username: r.Username, Password: r.Password}
	}
	return ref, []remote.Option{remote.WithTransport(c), remote.WithAuth(auth), remote.WithUserAgent("cordon")}, nil
}

func fromRegistry(r *unpackmsg.Registry) (contents, error) {
	ref, options, err := connect(r)
	if err != nil {
		return nil, err
	}
	repository := ref.Context()
	puller, err := remote.NewPuller(options...)
	if err != nil {
		return nil, err
	}
	// The supervisor ends a pull by killing the process.
	ctx := context.Background()
	top, err := puller.Get(ctx, ref)
	if err != nil {
		return nil, err
	}
	// The library checks this too, but takes the registry's word for the digest
	// of a manifest that is labelled as signed schema 1.
	if pinned, ok := ref.(name.Digest); ok {
		if got := fmt.Sprintf("sha256:%x", sha256.Sum256(top.Manifest)); got != pinned.DigestStr() {
			return nil, fmt.Errorf("its manifest has the digest %s", got)
		}
	}
	return blobs{
		manifest: func(digest v1.Hash) (io.ReadCloser, error) {
			found, err := puller.Get(ctx, repository.Digest(digest.String()))
			if err != nil {
				return nil, err
			}
			return io.NopCloser(bytes.NewReader(found.Manifest)), nil
		},
		blob: func(digest v1.Hash) (io.ReadCloser, error) {
			found, err := puller.Layer(ctx, repository.Digest(digest.String()))
			if err != nil {
				return nil, err
			}
			return found.Compressed()
		},
	}.image(top.Manifest)
}

// redact removes the credentials, which a server may echo, from the text of an error.
func redact(r *unpackmsg.Registry, text string) string {
	if r == nil {
		return text
	}
	secrets := []string{r.Password}
	if r.Username != "" {
		secrets = append(secrets, base64.StdEncoding.EncodeToString([]byte(r.Username+":"+r.Password)))
	}
	if r.Proxy != nil {
		secrets = append(secrets, strings.TrimPrefix(r.Proxy.Authorization, "Basic "))
	}
	for _, secret := range secrets {
		if secret != "" {
			text = strings.ReplaceAll(text, secret, "[redacted]")
		}
	}
	return text
}

// checkedTransport checks every request of a pull against the policy, including redirects and
// token requests.
type checkedTransport struct {
	*unpackmsg.Registry
	gate            *gate
	direct, proxied *http.Transport
}

func newCheckedTransport(r *unpackmsg.Registry, registry string) (*checkedTransport, error) {
	named, err := targetOf(&url.URL{Scheme: "https", Host: registry})
	if err != nil {
		return nil, err
	}
	c := &checkedTransport{Registry: r, gate: &gate{operator: r.Operator, registry: named, publicOnly: r.PublicOnly, env: policy.GuardEnv{StandIns: r.StandIns}}}
	if c.gate.env.HostAddrs, err = hostAddresses(); err != nil {
		return nil, err
	}
	c.direct = &http.Transport{DialContext: c.dialChecked, TLSHandshakeTimeout: dialTimeout}
	if p := r.Proxy; p != nil {
		c.proxied = &http.Transport{
			DialContext: dial, TLSHandshakeTimeout: dialTimeout,
			Proxy: http.ProxyURL(&url.URL{Scheme: "http", Host: p.Server.String()}),
			OnProxyConnectResponse: func(_ context.Context, _ *url.URL, _ *http.Request, answer *http.Response) error {
				if answer.StatusCode != http.StatusOK {
					return fmt.Errorf("the proxy at %s answered with status %d", p.Server, answer.StatusCode)
				}
				return nil
			},
		}
		if p.Authorization != "" {
			c.proxied.ProxyConnectHeader = http.Header{"Proxy-Authorization": {p.Authorization}}
		}
	}
	return c, nil
}

func targetOf(u *url.URL) (policy.Target, error) {
	port := u.Port()
	if port == "" {
		port = u.Scheme
	}
	number, err := net.LookupPort("tcp", port)
	target, ok := policy.TargetOf(u.Hostname(), policy.TCP, uint16(number))
	if err != nil || !ok || number == 0 {
		return target, fmt.Errorf("%.200q is not a host and port", u.Host)
	}
	return target, nil
}

// RoundTrip implements http.RoundTripper.
func (c *checkedTransport) RoundTrip(request *http.Request) (*http.Response, error) {
	target, err := targetOf(request.URL)
	if err != nil {
		return nil, err
	}
	// Check the name first, so that a forbidden name is not even looked up.
	if err := c.gate.checkHost(target); err != nil {
		return nil, err
	}
	switch {
	case isLoopback(target):
	case request.URL.Scheme != "https":
		return nil, errors.New("plain HTTP is used only on loopback")
	case c.Proxy.Carries(target):
		// The proxy picks the address, and may be the only one that can resolve
		// the name. So each address that this host can look up quickly must pass.
		brief, cancel := context.WithTimeout(request.Context(), 2*time.Second)
		defer cancel()
		known, _ := lookUp(brief, target)
		for _, addr := range known {
			if err := c.gate.checkAddress(target, addr); err != nil {
				return nil, err
			}
		}
		return c.proxied.RoundTrip(request)
	}
	return c.direct.RoundTrip(request)
}

// dialChecked checks each address against the policy just before it connects to it.
func (c *checkedTransport) dialChecked(ctx context.Context, network, address string) (net.Conn, error) {
	target, err := targetOf(&url.URL{Host: address})
	if err != nil {
		return nil, err
	}
	return dialWith(ctx, network, address, c.gate.control(target))
}
