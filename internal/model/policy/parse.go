package policy

import (
	"errors"
	"fmt"
	"net/netip"
	"strings"
	"unicode"

	"github.com/cordon/cordon/internal/model/scope"
)

const (
	maxEntryLen = 2048

	// MaxRuleLoopbackPorts bounds the ports of one loopback rule, since each
	// costs listening sockets in the sandbox.
	MaxRuleLoopbackPorts = 64
)

// Parse reads one entry of an allow list:
//
//	a.test  A.Test.  Bücher.test        that name, any TCP port
//	https://a.test  http://a.test       that name, on the scheme's port
//	GET,HEAD https://a.test/x/**        those requests there; either part may be left out
//	*.a.test                            its subdomains, not a.test itself
//	a.test:443  a.test:8000-8100        those TCP ports
//	a.test:123/udp  a.test/udp          those UDP ports, or any
//	192.0.2.7  192.0.2.0/24:443         literal addresses
//	2001:db8::/32  [2001:db8::/32]:443  IPv6 needs brackets before a port
//	localhost:5432  127.0.0.1:5432      a TCP port of the host's loopback
//
// The notice, if not empty, tells the user of a part that has no effect. Errors
// quote the entry, less any credentials, and suggest a fix.
func Parse(entry string) (rule Rule, notice string, err error) { return parseEntry(entry, allowing) }

// ParseDeny is Parse for a deny list. There a URL with no port or path stands for its
// whole host: whoever denies https://a.test does not mean to leave port 80 open.
func ParseDeny(entry string) (rule Rule, notice string, err error) { return parseEntry(entry, denying) }

// ParseWholeHost is ParseDeny for a list that cannot tell requests apart.
func ParseWholeHost(entry string) (Rule, error) {
	methods, origin, _ := scope.Split(entry)
	if methods != "" {
		return Rule{}, entryError("rule", entry, errors.New("this list names whole hosts; remove the method"))
	}
	rule, _, err := ParseDeny(origin)
	return rule, err
}

func parseEntry(entry string, s sense) (Rule, string, error) {
	rule, remarks, err := parse(entry, s)
	if err != nil {
		return Rule{}, "", entryError("rule", entry, err)
	}
	if len(remarks) == 0 {
		return rule, "", nil
	}
	return rule, fmt.Sprintf("rule %q: %s", rule, strings.Join(remarks, "; ")), nil
}

// entryError quotes a bad entry without the parts of a URL that hold secrets.
func entryError(what, entry string, err error) error {
	if at := strings.LastIndexByte(entry, '@'); at >= 0 {
		// A password may itself contain a slash or a colon, so err may quote a
		// piece of it as a host or a port.
		entry, err = "***"+entry[at:], errors.New(`a user name or password has no place here; write only the host that follows the "@"`)
	}
	if query := strings.IndexAny(entry, "?#"); query >= 0 && query < len(entry)-1 {
		entry = entry[:query+1] + "***"
	}
	return fmt.Errorf("%s %s: %w", what, quote(entry), err)
}

func parse(entry string, s sense) (rule Rule, remarks []string, err error) {
	if len(entry) > maxEntryLen {
		return Rule{}, nil, errors.New("the entry is too long; write only the host and port")
	}
	methods, origin, rest := scope.Split(entry)
	requests, remark, err := scope.ParseRequests(methods, origin, rest)
	if err != nil {
		return Rule{}, nil, err
	}
	if requests != (scope.Requests{}) {
		s = allowing // which gives the rule its scheme's port
	}
	if rule, remarks, err = parseOrigin(origin, s); remark != "" {
		remarks = append(remarks, remark)
	}
	rule.requests = requests
	return rule, remarks, err
}

// parseOrigin reads an entry that has no method, and no path if it is a URL.
func parseOrigin(entry string, s sense) (rule Rule, remarks []string, err error) {
	switch {
	case strings.TrimSpace(entry) == "":
		return Rule{}, nil, errors.New("the entry is empty; write a host such as example.com, or leave the entry out")
	case strings.ContainsAny(entry, ",;"):
		return Rule{}, nil, errors.New("a rule names one host; give each host or port as an entry of its own")
	case strings.ContainsFunc(entry, unicode.IsSpace):
		return Rule{}, nil, errors.New("a rule has no spaces; remove them, and give each host as an entry of its own")
	}
	if scheme, rest, ok := strings.Cut(entry, "://"); ok {
		return parseURL(scheme, rest, s)
	}
	if strings.ContainsAny(entry, "?#") {
		return Rule{}, nil, errors.New("a rule cannot match a query; write only the host and port")
	}
	var proto Protocol
	if slash := strings.LastIndexByte(entry, '/'); slash >= 0 {
		switch strings.ToLower(entry[slash+1:]) {
		case "tcp":
			entry, proto = entry[:slash], TCP
		case "udp":
			entry, proto = entry[:slash], UDP
		}
	}
	rule, err = parseHostPorts(entry, proto, "")
	return rule, nil, err
}

func parseURL(scheme, rest string, s sense) (rule Rule, remarks []string, err error) {
	scheme = strings.ToLower(scheme)
	if scheme == "" || strings.Trim(scheme, "abcdefghijklmnopqrstuvwxyz0123456789+-") != "" {
		return Rule{}, nil, errors.New("the URL's scheme is malformed; write only the host and port")
	}
	if scheme == "udp" {
		return Rule{}, nil, errors.New("a URL always means TCP; write HOST:PORT/udp")
	}
	if s == denying {
		rule, err = parseHostPorts(rest, 0, "")
		return rule, remarks, err
	}
	if rule, err = parseHostPorts(rest, 0, schemePort(scheme)); rule.proto == 0 {
		remarks = append(remarks, "the URL's scheme stands for no one port, so every TCP port is allowed; add :PORT to choose")
	}
	return rule, remarks, err
}

// schemePort returns the port of a URL that names none, or "" if there is no one
// such port. In a scheme such as git+https, the last part is the transport.
func schemePort(scheme string) string {
	switch scheme[strings.LastIndexByte(scheme, '+')+1:] {
	case "https", "wss":
		return "443"
	case "http", "ws":
		return "80"
	case "ssh", "sftp":
		return "22"
	case "git":
		return "9418"
	case "rsync":
		return "873"
	case "postgres", "postgresql":
		return "5432"
	case "mysql":
		return "3306"
	case "redis", "rediss":
		return "6379"
	case "mongodb":
		return "27017"
	}
	return ""
}

// parseHostPorts reads HOST[:PORTS]. With no ports and no defaultPort, the rule has all.
func parseHostPorts(s string, proto Protocol, defaultPort string) (Rule, error) {
	host, ports, hasPorts, err := splitHostPorts(s)
	if err != nil {
		return Rule{}, err
	}
	if !hasPorts && defaultPort != "" {
		ports, hasPorts = defaultPort, true
	}
	rule := Rule{proto: proto, ports: allPorts()}
	if rule.hosts, err = parseHosts(host); err != nil {
		return Rule{}, err
	}
	if hasPorts {
		if strings.Contains(ports, "/") {
			return Rule{}, errors.New("only /tcp or /udp may follow a port; remove the rest")
		}
		if rule.ports, err = ParsePortRange(ports); err != nil {
			return Rule{}, err
		}
		rule.proto = rule.Protocol()
	}
	if rule.Kind() == KindLoopback {
		switch {
		case !hasPorts:
			return Rule{}, errors.New("a loopback rule needs its port; write localhost:5432, or 127.0.0.0/8 to deny every port")
		case proto == UDP:
			return Rule{}, errors.New("loopback ports are relayed over TCP only; remove /udp")
		case rule.ports.len() > MaxRuleLoopbackPorts:
			return Rule{}, fmt.Errorf("a loopback rule has at most %d ports; name the ones in use", MaxRuleLoopbackPorts)
		}
	}
	return rule, nil
}

func splitHostPorts(s string) (host, ports string, hasPorts bool, err error) {
	if inner, ok := strings.CutPrefix(s, "["); ok {
		host, rest, closed := strings.Cut(inner, "]")
		ports, hasPorts = strings.CutPrefix(rest, ":")
		if !closed || !strings.Contains(host, ":") || rest != "" && !hasPorts {
			return "", "", false, errors.New("brackets enclose an IPv6 address or prefix; write [2001:db8::7]:443 or [2001:db8::/32]:443")
		}
		return host, ports, hasPorts, nil
	}
	if strings.Count(s, ":") > 1 {
		return s, "", false, nil
	}
	host, ports, hasPorts = strings.Cut(s, ":")
	return host, ports, hasPorts, nil
}

func parseHosts(s string) (hosts, error) {
	beforeSlash, _, hasSlash := strings.Cut(s, "/")
	if strings.Contains(s, ":") || isIPv4(beforeSlash) {
		prefix, err := parsePrefix(s)
		if err != nil {
			return hosts{}, err
		}
		if prefix.IsSingleIP() && isLocalhost(prefix.Addr()) {
			return hosts{kind: KindLoopback}, nil
		}
		return hosts{kind: KindAddress, prefix: prefix}, nil
	}
	h, err := parseNames(beforeSlash)
	if err == nil && hasSlash {
		return hosts{}, fmt.Errorf("a rule with a path is a URL; write https://%s/PATH, or %[1]s for the whole host", h)
	}
	return h, err
}

func parseNames(s string) (hosts, error) {
	base, wild := strings.CutPrefix(s, "*.")
	switch {
	case s == "*" || s == "*.":
		return hosts{}, errors.New("a rule cannot match every host; use the network mode public or none, or write *.example.com")
	case strings.Contains(base, "*"):
		if name, err := parseName(strings.TrimLeft(s, "*.")); err == nil {
			return hosts{}, fmt.Errorf("a wildcard is one whole label, at the start; write *.%s", name)
		}
		return hosts{}, errors.New("a wildcard is one whole label, at the start; write *.example.com, or 192.0.2.0/24 for addresses")
	case strings.HasPrefix(s, "."):
		if name, err := parseName(s[1:]); err == nil {
			return hosts{}, fmt.Errorf("a name cannot start with a dot; write *.%s for its subdomains", name)
		}
	}
	name, err := parseName(base)
	switch {
	case err != nil:
		return hosts{}, err
	case name == localhost && !wild:
		return hosts{kind: KindLoopback}, nil
	case name == localhost || strings.HasSuffix(name, "."+localhost):
		// Clients resolve these by themselves, so the rule would never match.
		return hosts{}, errors.New("names under localhost mean the loopback address; write localhost:PORT")
	case !wild:
		return hosts{kind: KindName, name: name}, nil
	case len(name) > maxNameLen-len("a."):
		return hosts{}, errors.New("the name is too long to have subdomains; remove the wildcard")
	}
	return hosts{kind: KindWildcard, name: name}, nil
}

func isIPv4(s string) bool {
	addr, err := netip.ParseAddr(s)
	return err == nil && addr.Is4()
}

// ParsePrivate reads an address or a prefix, as in the spec's network.allow_private.
func ParsePrivate(entry string) (netip.Prefix, error) {
	prefix, err := parsePrefix(entry)
	if err != nil {
		return netip.Prefix{}, entryError("range", entry, err)
	}
	return prefix, nil
}

func parsePrefix(s string) (netip.Prefix, error) {
	if strings.Contains(s, "%") {
		return netip.Prefix{}, errors.New(`a zone names an interface, which the sandbox does not share; remove the "%" and the zone`)
	}
	addrText, _, hasBits := strings.Cut(s, "/")
	addr, err := netip.ParseAddr(addrText)
	if err != nil {
		return netip.Prefix{}, errors.New("the address is malformed; write one such as 192.0.2.7, 192.0.2.0/24 or 2001:db8::7, with an IPv6 address in brackets before a port")
	}
	prefix := netip.PrefixFrom(addr, addr.BitLen())
	if hasBits {
		if prefix, err = netip.ParsePrefix(s); err != nil {
			return netip.Prefix{}, fmt.Errorf("the prefix length is malformed; write a number from 0 to %d, with an IPv6 prefix in brackets before a port", addr.BitLen())
		}
	}
	return prefix, checkPrefix(prefix)
}

// checkPrefix refuses any prefix that has a second spelling.
func checkPrefix(p netip.Prefix) error {
	const mappedBits = 96
	switch {
	case !p.IsValid():
		return errors.New("the range is empty; write one such as 10.0.0.0/8")
	case p.Addr().Is4In6() && p.Bits() >= mappedBits:
		plain := netip.PrefixFrom(p.Addr().Unmap(), p.Bits()-mappedBits).Masked()
		return fmt.Errorf("the address is IPv4-mapped; write %s", prefixString(plain))
	case p != p.Masked():
		return fmt.Errorf("the prefix has host bits set; write %s for the network, or %s for the one address", p.Masked(), p.Addr())
	}
	return nil
}
