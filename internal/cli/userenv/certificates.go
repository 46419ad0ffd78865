package userenv

import (
	"bytes"
	"encoding/pem"
	"fmt"
	"os"
	"path/filepath"
	"strings"

	"github.com/cordon/cordon/internal/model/cacerts"
)

// Certificates returns the certificates in a PEM file, followed by the host's
// own. A private key in the same file is left out.
func (e *Env) Certificates(path string) ([]byte, error) {
	if inHome, ok := strings.CutPrefix(path, "~/"); ok {
		path = filepath.Join(e.Home(), inHome)
	}
	path, err := filepath.Abs(path)
	if err != nil {
		return nil, err
	}
	if !e.Trusted(path) {
		return nil, fmt.Errorf("%s %w", path, ErrUntrusted)
	}
	rest, err := os.ReadFile(path)
	if err != nil {
		return nil, err
	}
	if system, err := os.ReadFile(cacerts.Bundle()); err == nil && !bytes.Equal(system, rest) {
		if block, _ := pem.Decode(rest); block != nil {
			rest = append(append(rest, '\n'), system...)
		}
	}
	var certificates []byte
	seen := map[string]bool{}
	for block, rest := pem.Decode(rest); block != nil; block, rest = pem.Decode(rest) {
		if block.Type == "CERTIFICATE" && !seen[string(block.Bytes)] {
			seen[string(block.Bytes)] = true
			certificates = append(certificates, pem.EncodeToMemory(block)...)
		}
	}
	if certificates == nil {
		return nil, fmt.Errorf("%s holds no PEM certificate", path)
	}
	return certificates, nil
}
