package fleet

import (
	"crypto/tls"
	"crypto/x509"
	"fmt"
	"log/slog"
	"os"
	"path/filepath"

	"github.com/cordon/cordon/internal/remote/web"
)

// PeerDomain is such that every node's certificate is for *.PeerDomain. It is never looked up.
const PeerDomain = "peers.cordon.internal"

// Credentials is a directory in the form of a Kubernetes TLS Secret: tls.crt, tls.key and ca.crt.
// Each new connection uses the files as they are then.
type Credentials struct {
	certificate *web.Certificate
	authority   string
}

// LoadCredentials reads the directory, and checks that its certificate would pass as a node's.
func LoadCredentials(dir string, log *slog.Logger) (*Credentials, error) {
	certificate, err := web.LoadCertificate(filepath.Join(dir, "tls.crt"), filepath.Join(dir, "tls.key"), log)
	if err != nil {
		return nil, err
	}
	c := &Credentials{certificate, filepath.Join(dir, "ca.crt")}
	config, err := c.config("any")
	if err != nil {
		return nil, err
	}
	own, chain := config.Certificates[0], x509.NewCertPool()
	for _, der := range own.Certificate[1:] {
		if intermediate, err := x509.ParseCertificate(der); err == nil {
			chain.AddCert(intermediate)
		}
	}
	for _, usage := range []x509.ExtKeyUsage{x509.ExtKeyUsageServerAuth, x509.ExtKeyUsageClientAuth} {
		options := x509.VerifyOptions{DNSName: config.ServerName, Roots: config.RootCAs, Intermediates: chain, KeyUsages: []x509.ExtKeyUsage{usage}}
		if _, err := own.Leaf.Verify(options); err != nil {
			return nil, fmt.Errorf("tls.crt must be signed by ca.crt, for *.%s, as both a server and a client: %w", PeerDomain, err)
		}
	}
	return c, nil
}

// config is for either end of a connection to the node that has the tag.
func (c *Credentials) config(tag string) (*tls.Config, error) {
	text, err := os.ReadFile(c.authority)
	if err != nil {
		return nil, err
	}
	roots, name := x509.NewCertPool(), tag+"."+PeerDomain
	if !roots.AppendCertsFromPEM(text) {
		return nil, fmt.Errorf("%s has no certificate", c.authority)
	}
	return &tls.Config{
		MinVersion: tls.VersionTLS13, Certificates: []tls.Certificate{*c.certificate.Current()}, SessionTicketsDisabled: true,
		ServerName: name, RootCAs: roots, ClientCAs: roots, ClientAuth: tls.RequireAndVerifyClientCert,
		// The authority may sign for others too, and they are not nodes.
		VerifyConnection: func(state tls.ConnectionState) error { return state.PeerCertificates[0].VerifyHostname(name) },
	}, nil
}

// PeerTLS is for the server of [Fleet.Peers].
func (f *Fleet) PeerTLS() *tls.Config {
	return &tls.Config{GetConfigForClient: func(hello *tls.ClientHelloInfo) (*tls.Config, error) {
		// Addresses are reused. This node must not say of another's sandbox that there is none.
		if hello.ServerName != f.self.tag+"."+PeerDomain {
			return nil, fmt.Errorf("the connection is for %.80q, another node", hello.ServerName)
		}
		return f.credentials.config(f.self.tag)
	}}
}
