package doctor

import (
	"errors"
	"fmt"
	"os"

	"github.com/cordon/cordon/internal/model/cacerts"
	"github.com/cordon/cordon/internal/model/spec"
	"github.com/cordon/cordon/internal/sandbox"
)

const certificatesRemedy = "install the package ca-certificates and run update-ca-certificates or update-ca-trust; " +
	"every user must be able to read the certificates, and the directories above them must be root's"

// checkBundle checks the CA bundle with which routes and secrets verify their upstreams.
func checkBundle() (string, error) {
	bundle := cacerts.Bundle()
	if bundle == "" {
		return "", fmt.Errorf("no route can verify its upstream: there is no public bundle of CA certificates, such as %s", cacerts.Bundles()[0])
	}
	text, err := os.ReadFile(bundle)
	if err == nil && len(cacerts.Only(text)) == 0 {
		err = fmt.Errorf("no route can verify its upstream: %s holds no PEM certificate", bundle)
	}
	if extra := os.Getenv("SSL_CERT_FILE"); extra != "" && extra != bundle && err == nil {
		if text, err = os.ReadFile(extra); len(cacerts.Only(text)) == 0 {
			return "", errors.Join(fmt.Errorf("no route can verify its upstream: SSL_CERT_FILE names %s, which holds no PEM certificate", extra), err)
		}
		bundle += " and " + extra
	}
	return "routes trust " + bundle, err
}

// certificates checks that a sandbox can read each of the host's places for CA certificates.
func (t trial) certificates() (string, error) {
	return "a sandbox can read the host's", t.inSandbox(spec.Spec{}, func(box *sandbox.Sandbox) error {
		for _, place := range cacerts.Places() {
			if _, err := os.Stat(place); err != nil {
				continue
			}
			result, err := t.run(box, []byte("test"), []byte("-r"), []byte(place))
			if err != nil {
				return err
			}
			if result.ExitCode != 0 {
				return errors.New("HTTPS may not verify in a sandbox, which cannot read " + place)
			}
		}
		return nil
	})
}
