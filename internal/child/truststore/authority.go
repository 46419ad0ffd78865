package truststore

import (
	"bytes"
	"crypto/sha1"
	"crypto/x509"
	"encoding/asn1"
	"encoding/binary"
	"encoding/pem"
	"errors"
	"fmt"
	"slices"
	"strings"
)

// authority is the certificate to trust.
type authority struct {
	*x509.Certificate
	pem []byte
	// keys are the public keys of the certificates that this one replaces, its own among them.
	keys [][]byte
}

func parseAuthority(text []byte) (*authority, error) {
	block, _ := pem.Decode(text)
	if block == nil {
		return nil, errors.New("it is not PEM")
	}
	certificate, err := x509.ParseCertificate(block.Bytes)
	if err != nil {
		return nil, err
	}
	return &authority{certificate, pem.EncodeToMemory(block), [][]byte{certificate.RawSubjectPublicKeyInfo}}, nil
}

// replace makes the authority take the place of the one in text.
func (a *authority) replace(text []byte) {
	if earlier, err := parseAuthority(text); err == nil {
		a.keys = append(a.keys, earlier.keys...)
	}
}

// replaces reports whether a certificate is this authority's or the earlier one's. It looks for
// the key's bytes, since parsing all of a bundle would take some milliseconds.
func (a *authority) replaces(der []byte) bool {
	return slices.ContainsFunc(a.keys, func(key []byte) bool { return bytes.Contains(der, key) })
}

// addToBundle returns PEM text without the certificates that the authority replaces, and with
// the authority at its end. It also returns the other certificates in the text. Comments are kept.
func (a *authority) addToBundle(text []byte) (bundle []byte, others [][]byte) {
	bundle = make([]byte, 0, len(text)+len(a.pem)+1)
	for block, rest := pem.Decode(text); block != nil; block, rest = pem.Decode(rest) {
		part := text[:len(text)-len(rest)]
		if text = rest; a.replaces(block.Bytes) {
			continue
		}
		if bundle = append(bundle, part...); block.Type == "CERTIFICATE" {
			others = append(others, block.Bytes)
		}
	}
	// What follows the last block is left out: half a block there would make OpenSSL stop before the authority.
	if len(bundle) > 0 && bundle[len(bundle)-1] != '\n' {
		bundle = append(bundle, '\n')
	}
	return append(bundle, a.pem...), others
}

// relativeNameSET is one part of an X.509 name. Package asn1 takes a type whose name ends in SET for a set.
type relativeNameSET []struct {
	Type  asn1.ObjectIdentifier
	Value asn1.RawValue
}

// hashedName returns the name under which OpenSSL looks for the authority in a directory. That
// is a hash of the subject, with its strings in UTF-8, in lower case and with single spaces.
func (a *authority) hashedName() string {
	var parts []relativeNameSET
	_, _ = asn1.Unmarshal(a.RawSubject, &parts) // x509 has parsed it.
	hash := sha1.New()
	for _, part := range parts {
		for i := range part {
			words := strings.FieldsFunc(string(part[i].Value.Bytes), func(r rune) bool { return strings.ContainsRune(" \t\n\v\f\r", r) })
			part[i].Value = asn1.RawValue{Tag: asn1.TagUTF8String, Bytes: []byte(strings.Map(lowerASCII, strings.Join(words, " ")))}
		}
		encoded, _ := asn1.Marshal(part) // It was parsed from the same types.
		hash.Write(encoded)
	}
	return fmt.Sprintf("%08x.0", binary.LittleEndian.Uint32(hash.Sum(nil)))
}

func lowerASCII(r rune) rune {
	if 'A' <= r && r <= 'Z' {
		return r + 'a' - 'A'
	}
	return r
}
