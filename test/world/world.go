// Package world runs a program on a pretend host whose only neighbour is a
// pretend internet, so that tests, benchmarks and the demo can use real sockets
// while no packet can leave the machine.
//
//	the host (the program)         the internet (its fixtures)
//	192.0.2.1/24                   192.0.2.10    a.test, b.test, *.wild.test
//	10.77.0.1/24     ═══ veth ═══  192.0.2.11    c.test
//	2001:db8::1/64                 10.77.0.10    mirror.test
//	no default route               2001:db8::10  v6.test
//	                               192.0.2.53    the resolver
//	                               192.0.2.20    spare: nothing listens
//
// The four named servers all offer:
//
//	80, 443  HTTP/1.1, and h2 over TLS: "HOST PATH via ADDRESS\n", or N MiB for /mb/N
//	2222     speaks first
//	7000     answers, after the end of its input, with the number of bytes
//	7/udp    echoes
//
// The fixtures are goroutines of the program, and last as long as it does.
//
// The package needs root. It changes only namespaces that it made, and one
// temporary directory.
package world

import (
	"fmt"
	"net/http"
	"path/filepath"
)

// The addresses of the host.
const (
	Host        = "192.0.2.1"
	HostPrivate = "10.77.0.1"
	HostV6      = "2001:db8::1"
)

// The addresses of the internet.
const (
	ServerA       = "192.0.2.10"   // a.test, b.test and *.wild.test
	ServerC       = "192.0.2.11"   // c.test
	ServerPrivate = "10.77.0.10"   // mirror.test
	ServerV6      = "2001:db8::10" // v6.test
	Resolver      = "192.0.2.53"   // DNS over UDP and TCP
	Spare         = "192.0.2.20"   // every port is free for a test's own fixture
)

// Servers returns the addresses that offer the standard fixtures.
func Servers() []string {
	return []string{ServerA, ServerC, ServerPrivate, ServerV6}
}

// World is the program's handle on the pretend internet: its DNS zone, servers and
// logs. The methods are safe for concurrent use.
type World struct {
	// Dir is a directory that every user can read, removed when the world ends.
	Dir string
	// CAFile, in Dir, holds the PEM certificate of the CA that signs the servers'
	// certificates.
	CAFile string
	// HostsFile and ResolvConf, in Dir, are mounted on /etc/hosts and
	// /etc/resolv.conf. Write to them in place: a mount does not follow a rename.
	HostsFile, ResolvConf string

	internet  *internet
	authority *authority
	zone      table[record]
	handlers  table[http.Handler]

	queries     syncList[Query]
	requests    syncList[Request]
	connections syncList[string]
}

func build(dir string) (*World, error) {
	w := &World{
		Dir:        dir,
		CAFile:     filepath.Join(dir, "ca.pem"),
		HostsFile:  filepath.Join(dir, "hosts"),
		ResolvConf: filepath.Join(dir, "resolv.conf"),
	}
	w.SetAddresses("a.test", ServerA)
	w.SetAddresses("b.test", ServerA)
	w.SetAddresses("*.wild.test", ServerA)
	w.SetAddresses("c.test", ServerC)
	w.SetAddresses("mirror.test", ServerPrivate)
	w.SetAddresses("v6.test", ServerV6)

	var err error
	if w.authority, err = newAuthority(w.CAFile); err != nil {
		return nil, fmt.Errorf("make the certificate authority: %w", err)
	}
	if w.internet, err = newInternet(); err != nil {
		return nil, fmt.Errorf("make the network: %w", err)
	}
	if err := w.startFixtures(); err != nil {
		return nil, fmt.Errorf("start the fixtures: %w", err)
	}
	return w, nil
}
