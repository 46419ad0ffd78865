package rig

import (
	"crypto/tls"
	"crypto/x509"
	"encoding/pem"
	"testing"

	"github.com/cordon/cordon/test/harness"
)

// WriteCertificate writes a certificate for a name or an address, from the world's authority, and its key.
func WriteCertificate(t testing.TB, certFile, keyFile, name string) {
	t.Helper()
	pair, err := harness.World(t).ServerTLS().GetCertificate(&tls.ClientHelloInfo{ServerName: name})
	harness.Check(t, err)
	key, err := x509.MarshalPKCS8PrivateKey(pair.PrivateKey)
	harness.Check(t, err)
	harness.WriteFile(t, harness.Alice, certFile, string(pem.EncodeToMemory(&pem.Block{Type: "CERTIFICATE", Bytes: pair.Certificate[0]})))
	harness.WriteFile(t, harness.Alice, keyFile, string(pem.EncodeToMemory(&pem.Block{Type: "PRIVATE KEY", Bytes: key})))
}
