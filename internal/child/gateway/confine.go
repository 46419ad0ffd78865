package gateway

import (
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
