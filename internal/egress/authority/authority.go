// Package authority makes a sandbox's certificate authority, with which its gateway ends TLS.
// It runs in the supervisor, and parses no certificate. The key is only ever in memory: here,
// in the keeper and in the gateway.
package authority

import (
	"crypto/ecdsa"
	"crypto/elliptic"
	"crypto/rand"
	"crypto/x509"
	"crypto/x509/pkix"
	"encoding/pem"
	"net"
	"net/netip"
	"slices"
	"strings"
	"time"

	"github.com/cordon/cordon/internal/model/errdefs"
	"github.com/cordon/cordon/internal/model/gatewaymsg"
	"github.com/cordon/cordon/internal/model/policy"
	"github.com/cordon/cordon/internal/model/route"
)

// MaxHosts bounds the hosts of one authority, which all go in its certificate.
const MaxHosts = 256

// An Authority is a key, and a certificate for it that is valid for Hosts alone. The zero value has none.
type Authority struct {
	gatewaymsg.Authority
	// Name is the certificate's subject.
	Name  string   `json:"name"`
	Hosts []string `json:"hosts"`
}

// Hosts returns the names and addresses for which a gateway with these rules and secrets ends TLS.
func Hosts(p *policy.Policy, routes []route.Route) (hosts []string) {
	allow, rules := p.BindingRules()
	rules = slices.Concat(rules, slices.DeleteFunc(allow, func(r policy.Rule) bool { return r.Requests().Plain() }))
	for i := range routes {
		rules = append(rules, routes[i].Rules...)
	}
	for _, r := range rules {
		if hosts = append(hosts, strings.TrimPrefix(r.Host(), "*.")); r.Kind() == policy.KindLoopback {
			hosts = append(hosts, "127.0.0.1", "::1")
		}
	}
	slices.Sort(hosts)
	return slices.Compact(hosts)
}

// Covers reports whether the certificate is valid for all of hosts.
func (a Authority) Covers(hosts []string) bool {
	return !slices.ContainsFunc(hosts, func(host string) bool { return !slices.Contains(a.Hosts, host) })
}

// For returns the authority with a new certificate, for hosts. Its key and subject stay, so a
// program that trusts the old certificate can go on reaching that one's hosts.
func (a Authority) For(hosts []string) (_ Authority, err error) {
	if len(hosts) > MaxHosts {
		return a, errdefs.New(errdefs.QuotaExceeded, "", "%d hosts have a secret, or a rule with a method or a path; at most %d", len(hosts), MaxHosts)
	}
	var key *ecdsa.PrivateKey
	if a.Key == nil {
		a.Name = "Cordon sandbox " + rand.Text()
		key, err = ecdsa.GenerateKey(elliptic.P256(), rand.Reader)
	} else {
		key, err = ecdsa.ParseRawPrivateKey(elliptic.P256(), a.Key)
	}
	if err != nil {
		return a, err
	}
	if a.Key, err = key.Bytes(); err != nil {
		return a, err
	}
	a.Hosts = hosts
	template := &x509.Certificate{
		Subject:   pkix.Name{CommonName: a.Name},
		NotBefore: time.Now().AddDate(0, 0, -2), NotAfter: time.Now().AddDate(10, 0, 0),
		KeyUsage: x509.KeyUsageCertSign | x509.KeyUsageCRLSign, BasicConstraintsValid: true, IsCA: true, MaxPathLenZero: true,
	}
	constrain(template, hosts)
	a.Certificate, err = x509.CreateCertificate(rand.Reader, template, template, &key.PublicKey, key)
	return a, err
}

// constrain limits a certificate to hosts. A kind of name that has no constraint would be unlimited.
func constrain(c *x509.Certificate, hosts []string) {
	c.PermittedDNSDomainsCritical = true
	for _, host := range hosts {
		if addr, err := netip.ParseAddr(host); err == nil {
			c.PermittedIPRanges = append(c.PermittedIPRanges, &net.IPNet{IP: addr.AsSlice(), Mask: net.CIDRMask(addr.BitLen(), addr.BitLen())})
		} else {
			c.PermittedDNSDomains = append(c.PermittedDNSDomains, host)
		}
	}
	if c.PermittedDNSDomains == nil {
		c.PermittedDNSDomains = []string{"invalid"}
	}
	if c.PermittedIPRanges == nil {
		c.ExcludedIPRanges = []*net.IPNet{{IP: make(net.IP, 4), Mask: make(net.IPMask, 4)}, {IP: make(net.IP, 16), Mask: make(net.IPMask, 16)}}
	}
}

// PEM returns the certificate.
func (a Authority) PEM() []byte {
	return pem.EncodeToMemory(&pem.Block{Type: "CERTIFICATE", Bytes: a.Certificate})
}
