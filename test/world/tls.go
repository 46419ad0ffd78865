package world

import (
	"crypto/ecdsa"
	"crypto/elliptic"
	"crypto/rand"
	"crypto/tls"
	"crypto/x509"
	"crypto/x509/pkix"
	"encoding/pem"
	"net"
	"sync"
	"time"
)

// ServerTLS returns a configuration for a test's own TLS server. It presents a
// certificate for whichever name the client asks for, or with no name for the
// address that was dialled.
func (w *World) ServerTLS() *tls.Config {
	return &tls.Config{GetCertificate: w.authority.certificateFor}
}

// ClientTLS returns a configuration that trusts the world's servers only.
func (w *World) ClientTLS() *tls.Config {
	roots := x509.NewCertPool()
	roots.AddCert(w.authority.root.Leaf)
	return &tls.Config{RootCAs: roots}
}

// authority signs certificates. Its key never leaves the program's memory.
type authority struct {
	root *tls.Certificate

	mu     sync.Mutex
	issued map[string]*tls.Certificate
}

func newAuthority(pemFile string) (*authority, error) {
	root, err := newCertificate(&x509.Certificate{
		Subject:  pkix.Name{CommonName: "Cordon test world CA"},
		IsCA:     true,
		KeyUsage: x509.KeyUsageCertSign,
	}, nil)
	if err != nil {
		return nil, err
	}
	if err := writePublic(pemFile, pem.EncodeToMemory(&pem.Block{Type: "CERTIFICATE", Bytes: root.Leaf.Raw})); err != nil {
		return nil, err
	}
	return &authority{root: root, issued: make(map[string]*tls.Certificate)}, nil
}

func (a *authority) certificateFor(hello *tls.ClientHelloInfo) (*tls.Certificate, error) {
	name := canonical(hello.ServerName)
	if name == "" {
		name = withoutPort(hello.Conn.LocalAddr().String())
	}
	a.mu.Lock()
	defer a.mu.Unlock()
	if cert := a.issued[name]; cert != nil {
		return cert, nil
	}
	template := &x509.Certificate{
		Subject:     pkix.Name{CommonName: "Cordon test world server"},
		KeyUsage:    x509.KeyUsageDigitalSignature,
		ExtKeyUsage: []x509.ExtKeyUsage{x509.ExtKeyUsageServerAuth},
	}
	if ip := net.ParseIP(name); ip != nil {
		template.IPAddresses = []net.IP{ip}
	} else {
		template.DNSNames = []string{name}
	}
	cert, err := newCertificate(template, a.root)
	if err != nil {
		return nil, err
	}
	a.issued[name] = cert
	return cert, nil
}

// newCertificate makes a key and its certificate, which is self-signed if issuer is
// nil.
func newCertificate(template *x509.Certificate, issuer *tls.Certificate) (*tls.Certificate, error) {
	key, err := ecdsa.GenerateKey(elliptic.P256(), rand.Reader)
	if err != nil {
		return nil, err
	}
	template.BasicConstraintsValid = true
	template.NotBefore, template.NotAfter = time.Now().Add(-time.Hour), time.Now().AddDate(0, 0, 7)
	if issuer == nil {
		issuer = &tls.Certificate{Leaf: template, PrivateKey: key}
	}
	der, err := x509.CreateCertificate(rand.Reader, template, issuer.Leaf, key.Public(), issuer.PrivateKey)
	if err != nil {
		return nil, err
	}
	leaf, err := x509.ParseCertificate(der)
	if err != nil {
		return nil, err
	}
	return &tls.Certificate{Certificate: [][]byte{der}, PrivateKey: key, Leaf: leaf}, nil
}
