package truststore

import (
	"bytes"
	"crypto/sha256"
	"errors"
	"fmt"
	"time"

	"github.com/pavlo-v-chernykh/keystore-go/v4"
	"software.sslmate.com/src/go-pkcs12"
)

// defaultPassword is that of a JDK's keystore.
const defaultPassword = "changeit"

// A javaStore is the content of a keystore.
type javaStore struct{ keystore.KeyStore }

func newJavaStore() javaStore {
	return javaStore{keystore.New(keystore.WithCaseExactAliases(), keystore.WithOrderedAliases())}
}

// parseJavaStore reads a keystore in the JKS format, or in PKCS #12 as JDKs have it from version 18.
func parseJavaStore(data []byte, password string) (javaStore, error) {
	store := newJavaStore()
	if bytes.HasPrefix(data, []byte("\xfe\xed\xfe\xed")) {
		// The password only checks the digest, which Java skips when it is given none.
		if err := store.Load(bytes.NewReader(data), []byte(password)); err != nil && err.Error() != "got invalid digest" {
			return store, fmt.Errorf("it is not a keystore: %w", err)
		}
		return store, nil
	}
	certificates, err := pkcs12.DecodeTrustStore(data, "")
	if errors.Is(err, pkcs12.ErrIncorrectPassword) {
		certificates, err = pkcs12.DecodeTrustStore(data, password)
	}
	if err != nil {
		return store, fmt.Errorf("it is not a keystore that can be read: %w", err)
	}
	for _, certificate := range certificates {
		store.add(certificate.Raw)
	}
	return store, nil
}

// add adds a trusted certificate.
func (s javaStore) add(der []byte) {
	sum := sha256.Sum256(der)
	entry := keystore.TrustedCertificateEntry{CreationTime: time.Unix(0, 0), Certificate: keystore.Certificate{Type: "X.509", Content: der}}
	_ = s.SetTrustedCertificateEntry(fmt.Sprintf("cordon-%x", sum[:12]), entry) // It refuses only an empty one.
}

// trusted returns the trusted certificates, by alias.
func (s javaStore) trusted() map[string][]byte {
	certificates := map[string][]byte{}
	for _, alias := range s.Aliases() {
		if entry, err := s.GetTrustedCertificateEntry(alias); err == nil {
			certificates[alias] = entry.Certificate.Content
		}
	}
	return certificates
}

// encodeWith puts the authority in the store, and returns the store in the JKS format, which every JDK reads.
func (s javaStore) encodeWith(a *authority, password string) ([]byte, error) {
	for alias, der := range s.trusted() {
		if a.replaces(der) {
			s.DeleteEntry(alias)
		}
	}
	s.add(a.Raw)
	const usualEntry = 1280
	encoded := bytes.NewBuffer(make([]byte, 0, usualEntry*len(s.Aliases())))
	err := s.Store(encoded, []byte(password))
	return encoded.Bytes(), err
}
