package route

import (
	"bytes"
	"errors"
	"fmt"
	"strings"
	"unicode/utf8"

	"golang.org/x/text/encoding/unicode"
	"golang.org/x/text/transform"

	"github.com/cordon/cordon/internal/model/scope"
)

// MaxSecretBytes bounds a secret.
const MaxSecretBytes = 16 << 10

// MinSoughtBytes is the shortest secret that is searched for. A shorter one would
// turn up by chance.
const MinSoughtBytes = 8

// Holds reports whether text contains a secret that is too long to be there by chance.
func Holds(text, secret string) bool {
	return len(secret) >= MinSoughtBytes && strings.Contains(text, secret)
}

// A Secret is a route's credential. It does not print, but it does marshal, which is
// how it reaches the gateway.
type Secret string

func (Secret) String() string { return "[secret]" }

// GoString implements fmt.GoStringer.
func (s Secret) GoString() string { return s.String() }

// ParseSecret drops the white space that files and shells put around a secret.
// Its errors never quote the text.
func ParseSecret(text string) (Secret, error) {
	decoded, _, _ := transform.String(unicode.BOMOverride(transform.Nop), text) // neither decoder fails
	secret := strings.TrimSpace(decoded)
	switch {
	case len(text) > MaxSecretBytes:
		return "", fmt.Errorf("the secret is longer than %d bytes", MaxSecretBytes)
	case secret == "":
		return "", errors.New("the secret is empty")
	case strings.ContainsFunc(secret, scope.IsControl) || strings.ContainsRune(secret, utf8.RuneError):
		return "", errors.New("the secret must be one line of UTF-8 text, with no control characters")
	}
	return Secret(secret), nil
}

// CheckCA checks that a file looks like PEM certificates. Parsing them is left to the
// gateway, so that root does not.
func CheckCA(pem []byte) error {
	switch {
	case len(pem) > MaxCABytes:
		return fmt.Errorf("it is longer than %d bytes", MaxCABytes)
	case !bytes.Contains(pem, []byte("-----BEGIN CERTIFICATE-----")):
		return errors.New("it holds no PEM certificate")
	}
	return nil
}
