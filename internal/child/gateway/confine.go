package gateway

import (
	"cmp"
	"crypto/x509"
	"errors"
	"fmt"
	"os"
	"sync"

	"github.com/cordon/cordon/internal/model/account"
	"github.com/cordon/cordon/internal/model/cacerts"
	"github.com/cordon/cordon/internal/process/harden"
)

// caBundle is where crypto/x509 looks first.
const caBundle = "/etc/ssl/certs/ca-certificates.crt"

// confine drops privileges, and enters a root directory that holds only the host's CA
// certificates. The hosts file and resolv.conf arrive as descriptors instead, because a
// bind mount would go stale when they are replaced. Call confine on the process's first
// thread.
func confine(user account.User, filter []byte) error {
	var root harden.EmptyRoot
	if bundle := cacerts.Bundle(); bundle != "" {
		root.Binds = map[string]string{caBundle: bundle}
	}
	return harden.Confine(harden.Confinement{User: user, Umask: 0o022, Root: root.Enter, Filter: filter})
}

// openRoots returns a function that loads the authorities against which upstreams are verified:
// the host's, and those in file, if it is named. Call it before confine.
func openRoots(name string) func() (*x509.CertPool, error) {
	if name == "" {
		return func() (*x509.CertPool, error) { return nil, nil } //nolint:nilnil // To package tls, nil is the host's.
	}
	text, readErr := os.ReadFile(name)
	return sync.OnceValues(func() (*x509.CertPool, error) {
		pool, err := x509.SystemCertPool()
		if err == nil && !pool.AppendCertsFromPEM(text) {
			err = fmt.Errorf("the supervisor's SSL_CERT_FILE has no certificate: %w", cmp.Or(readErr, errors.New(name)))
		}
		text = nil
		return pool, err
	})
}
