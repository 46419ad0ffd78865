// Package issuer signs the certificates that the gateway shows the workload for the hosts
// whose TLS it ends. It runs in the gateway, without privilege.
package issuer

import (
	"crypto/ecdsa"
	"crypto/elliptic"
	"crypto/rand"
	"crypto/tls"
	"crypto/x509"
	"crypto/x509/pkix"
	"errors"
	"net"
	"sync"
	"time"

	"github.com/cordon/cordon/internal/model/gatewaymsg"
	"github.com/cordon/cordon/internal/model/policy"
)

const (
	// lifetime is how long a certificate is valid. It is replaced when half of that is left.
	lifetime = 30 * 24 * time.Hour
	// maxKept bounds the certificates that are kept, since a wildcard has any number of hosts.
	maxKept = 256
)

// An Issuer signs with one authority. It is safe for concurrent use.
type Issuer struct {
	authority    *x509.Certificate
	authorityKey *ecdsa.PrivateKey
	// key is that of every certificate.
	key *ecdsa.PrivateKey

	mu     sync.Mutex
	byHost map[string]issued
}

type issued struct {
	*tls.Certificate
	renew time.Time
}

// New returns an issuer for the sandbox's authority.
func New(a gatewaymsg.Authority) (*Issuer, error) {
	certificate, certificateErr := x509.ParseCertificate(a.Certificate)
	authorityKey, keyErr := ecdsa.ParseRawPrivateKey(elliptic.P256(), a.Key)
	key, err := ecdsa.GenerateKey(elliptic.P256(), rand.Reader)
	return &Issuer{authority: certificate, authorityKey: authorityKey, key: key, byHost: map[string]issued{}}, errors.Join(certificateErr, keyErr, err)
}

// Certificate returns a certificate for a target's host.
func (i *Issuer) Certificate(t policy.Target) (*tls.Certificate, error) {
	i.mu.Lock()
	defer i.mu.Unlock()
	now := time.Now().Round(0) // the wall clock, which goes on while the machine sleeps
	if known := i.byHost[t.Host()]; now.Before(known.renew) {
		return known.Certificate, nil
	}
	template := &x509.Certificate{
		Subject: pkix.Name{Organization: []string{"Cordon"}}, NotBefore: now.AddDate(0, 0, -1), NotAfter: now.Add(lifetime),
		KeyUsage: x509.KeyUsageDigitalSignature, ExtKeyUsage: []x509.ExtKeyUsage{x509.ExtKeyUsageServerAuth}, BasicConstraintsValid: true,
	}
	switch t.Name {
	case "":
		template.IPAddresses = []net.IP{t.Addr.AsSlice()}
	case policy.Localhost:
		template.DNSNames, template.IPAddresses = []string{t.Name}, []net.IP{net.IPv4(127, 0, 0, 1), net.IPv6loopback}
	default:
		template.DNSNames = []string{t.Name}
	}
	der, err := x509.CreateCertificate(rand.Reader, template, i.authority, &i.key.PublicKey, i.authorityKey)
	if err != nil {
		return nil, err
	}
	leaf, err := x509.ParseCertificate(der) // or package tls would at each handshake
	if len(i.byHost) == maxKept {
		clear(i.byHost)
	}
	certificate := &tls.Certificate{Certificate: [][]byte{der}, PrivateKey: i.key, Leaf: leaf}
	i.byHost[t.Host()] = issued{certificate, now.Add(lifetime / 2)}
	return certificate, err
}
