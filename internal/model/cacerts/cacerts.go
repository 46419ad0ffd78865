// Package cacerts says where Linux distributions keep the certificates of the
// authorities that they trust. It runs with its caller's privilege, and imports
// little, since init uses it.
package cacerts

import (
	"bytes"
	"encoding/pem"
	"os"
	"slices"
)

// Bundles are the files that hold all the certificates as PEM, in order of preference.
func Bundles() []string {
	return []string{
		"/etc/ssl/certs/ca-certificates.crt",                // Debian, Arch, Alpine, NixOS
		"/etc/pki/tls/certs/ca-bundle.crt",                  // RHEL
		"/etc/ssl/ca-bundle.pem",                            // openSUSE
		"/etc/pki/ca-trust/extracted/pem/tls-ca-bundle.pem", // Fedora
		"/etc/ssl/cert.pem",
		"/etc/ssl/certs/ca-bundle.crt",
		"/etc/pki/tls/cert.pem",
		"/etc/pki/tls/cacert.pem",
		"/var/lib/ca-certificates/ca-bundle.pem",
	}
}

// Directories hold a PEM file for each certificate. openSUSE's libraries have the
// last two compiled in.
func Directories() []string {
	return []string{"/etc/ssl/certs", "/etc/pki/tls/certs", "/var/lib/ca-certificates/pem", "/var/lib/ca-certificates/openssl"}
}

// Keystores hold the certificates for Java.
func Keystores() []string {
	return []string{"/etc/ssl/certs/java/cacerts", "/etc/pki/java/cacerts", "/var/lib/ca-certificates/java-cacerts"}
}

// Places are all of those, with the directories first.
func Places() []string { return slices.Concat(Directories(), Bundles(), Keystores()) }

// Bundle returns the first of the Bundles that is public and not empty, or "".
func Bundle() string {
	for _, name := range Bundles() {
		if info, err := os.Stat(name); err == nil && IsPublicFile(info) && info.Size() > 0 {
			return name
		}
	}
	return ""
}

// IsPublicFile reports whether info is that of a regular file that every user may read.
func IsPublicFile(info os.FileInfo) bool { return info.Mode().IsRegular() && info.Mode()&0o004 != 0 }

// Only returns the certificates in PEM text, without the keys or anything else beside them.
func Only(text []byte) []byte {
	var certificates bytes.Buffer
	for block, rest := pem.Decode(text); block != nil; block, rest = pem.Decode(rest) {
		if block.Type == "CERTIFICATE" || block.Type == "TRUSTED CERTIFICATE" {
			_ = pem.Encode(&certificates, &pem.Block{Type: block.Type, Bytes: block.Bytes}) // a buffer takes every write
		}
	}
	return certificates.Bytes()
}
