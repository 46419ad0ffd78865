package unpack

import (
	"net/netip"
	"testing"

	"github.com/cordon/cordon/internal/model/policy"
)

func TestGateGrantsOnlyWhatNamingTheRegistryStandsFor(t *testing.T) {
	target := func(host string) policy.Target {
		target, _ := policy.TargetOf(host, policy.TCP, 443)
		return target
	}
	type hop struct {
		host, addr string
		allowed    bool
	}
	// The first hop of each pull is to the registry.
	for name, pull := range map[string][]hop{
		"a public registry": {
			{"a.test", "192.0.2.10", true}, {"cdn.test", "192.0.2.11", true}, {"192.0.2.12", "192.0.2.12", true},
			{"inner.test", "10.0.0.1", false}, {"10.0.0.1", "10.0.0.1", false}, {"inner.test", "::ffff:10.0.0.1", false},
			{"inner.test", "64:ff9b::a00:1", false}, {"host.test", "192.0.2.1", false}, {"192.0.2.1", "192.0.2.1", false},
			{"localhost", "127.0.0.1", false}, {"127.0.0.1", "127.0.0.1", false}, {"loop.test", "127.0.0.1", false},
		},
		"a private registry": {
			{"mirror.test", "10.0.0.1", true}, {"storage.test", "10.0.0.2", true}, {"storage.test", "127.0.0.1", false},
			{"storage.test", "169.254.169.254", false}, {"169.254.169.254", "169.254.169.254", false}, {"storage.test", "fd00:ec2::254", false},
		},
		"a public registry that also lists a private address": {
			{"a.test", "10.0.0.1", true}, {"a.test", "192.0.2.10", true}, {"inner.test", "10.0.0.2", false},
		},
		"a name for metadata":    {{"a.test", "169.254.169.254", false}, {"a.test", "100.100.100.200", false}},
		"metadata by address":    {{"169.254.169.254", "169.254.169.254", false}},
		"a name for loopback":    {{"a.test", "127.0.0.1", false}, {"a.test", "0.0.0.0", false}},
		"a registry on the host": {{"localhost", "127.0.0.1", true}, {"localhost", "::1", true}, {"localhost", "10.0.0.1", false}},
	} {
		g := &gate{registry: target(pull[0].host), env: policy.GuardEnv{HostAddrs: []netip.Addr{netip.MustParseAddr("192.0.2.1")}}}
		for _, h := range pull {
			if err := g.checkAddress(target(h.host), netip.MustParseAddr(h.addr)); (err == nil) != h.allowed {
				t.Errorf("%s: %s at %s: %v", name, h.host, h.addr, err)
			}
		}
	}
}

func TestGateOfAPublicPullRefusesEvenTheNamedRegistry(t *testing.T) {
	for _, registry := range []struct {
		host, addr string
		public     bool
	}{
		{"a.test", "192.0.2.10", true}, {"a.test", "10.0.0.1", false}, {"10.0.0.1", "10.0.0.1", false},
		{"a.test", "fd00::1", false}, {"localhost", "127.0.0.1", false}, {"127.0.0.1", "127.0.0.1", false},
	} {
		target, _ := policy.TargetOf(registry.host, policy.TCP, 443)
		for _, publicOnly := range []bool{false, true} {
			g := &gate{registry: target, publicOnly: publicOnly}
			if err := g.checkAddress(target, netip.MustParseAddr(registry.addr)); (err == nil) != (registry.public || !publicOnly) {
				t.Errorf("%v with publicOnly %v: %v", registry, publicOnly, err)
			}
		}
	}
}
