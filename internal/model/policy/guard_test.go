package policy

import (
	"net/netip"
	"strings"
	"testing"
)

func testEnv() GuardEnv {
	return GuardEnv{
		StandIns:  netip.MustParsePrefix("198.18.0.0/15"),
		HostAddrs: []netip.Addr{netip.MustParseAddr("::ffff:203.0.113.5"), netip.MustParseAddr("10.0.0.5")},
	}
}

func guardName(p *Policy, resolved string) Verdict {
	return p.Guard(Target{Name: "a.test", Protocol: TCP, Port: 80}, netip.MustParseAddr(resolved), testEnv())
}

func granting(t *testing.T, ranges string) *Policy {
	t.Helper()
	return build(t, Operator{}, Request{Mode: Public, AllowPrivate: prefixes(t, ranges)})
}

func TestNameCannotLeadToAGuardedAddressWithoutAGrant(t *testing.T) {
	closed := granting(t, "")
	for class, addrs := range map[Class]string{
		ClassPublic:     "192.0.2.7 198.51.100.1 203.0.113.6 2001:db8::7 172.32.0.0 100.128.0.0 64:ff9b::c000:207 64:ff9b:1::c000:207 2002:c000:207::1",
		ClassLoopback:   "127.0.0.1 127.255.255.255 ::1",
		ClassLinkLocal:  "169.254.0.1 169.254.169.254 fe80::1 fe80::1%eth0",
		ClassPrivate:    "10.77.0.10 172.31.255.255 192.168.0.1 fd00::1 fec0::1 fd00:ec2::254",
		ClassCarrierNAT: "100.64.0.0 100.127.255.255 100.100.100.200",
		ClassMulticast:  "224.0.0.1 ff02::1",
		ClassReserved:   "0.0.0.0 0.1.2.3 :: 255.255.255.255 240.0.0.1 192.0.0.192 168.63.129.16 100::1 64:ff9b:1::",
		ClassStandIn:    "198.18.0.1 198.19.255.255",
		ClassHost:       "203.0.113.5",
	} {
		for addr := range strings.FieldsSeq(addrs) {
			v := guardName(closed, addr)
			if v.Class != class || v.Allowed != (class == ClassPublic) || v.Allowed != (v.Err() == nil) {
				t.Errorf("%s: got %v; want %v", addr, v.Err(), class)
			}
			if v.Allowed {
				continue
			}
			// The advice in the error must work, and be given whenever it would.
			p, err := New(Operator{}, Request{Mode: Public, AllowPrivate: prefixes(t, v.Addr.String())})
			if opened := err == nil && guardName(p, addr).Allowed; opened != v.Grantable {
				t.Errorf("%v: a grant opens it: %t", v.Err(), opened)
			}
		}
	}
	if closed.Guard(target(t, "a.test:80"), netip.Addr{}, testEnv()).Allowed {
		t.Error("the zero address passed")
	}
}

func TestGuardSeesThroughEveryIPv4InIPv6Form(t *testing.T) {
	// Each is 10.1.2.3, with whether the IPv6 address around it is routed.
	for addr, routed := range map[string]bool{
		"::ffff:10.1.2.3":             true,
		"::10.1.2.3":                  false,
		"::ffff:0:10.1.2.3":           false,
		"64:ff9b::10.1.2.3":           true,
		"64:ff9b:1::10.1.2.3":         true,
		"64:ff9b:1:0:a:102:300:0":     true,
		"64:ff9b:1:a:1:203::":         true,
		"64:ff9b:1:a01:2:300::":       true,
		"2002:a01:203::1":             true,
		"2001:0:c000:207::f5fe:fdfc":  true,
		"2001:0:a01:203::3fff:fdf8":   true,
		"2001:db8::5efe:10.1.2.3":     true,
		"2001:db8::200:5efe:10.1.2.3": true,
	} {
		inner := netip.MustParseAddr("10.1.2.3")
		if v := guardName(granting(t, "2000::/3 64:ff9b::/32"), addr); v.Class != ClassPrivate || v.Addr != inner {
			t.Errorf("%s: got %v", addr, v.Err())
		}
		if v := guardName(granting(t, "10.1.2.3"), addr); v.Allowed != routed {
			t.Errorf("%s, granted: got %v", addr, v.Err())
		}
		denied := build(t, Operator{}, Request{Mode: Public, Deny: rules(t, "10.1.2.3"), AllowPrivate: prefixes(t, "10.0.0.0/8")})
		if v := guardName(denied, addr); v.Class != ClassDenied || v.Addr != inner {
			t.Errorf("%s, denied: got %v", addr, v.Err())
		}
	}
}

func TestWideGrantLeavesLoopbackAndMetadataClosed(t *testing.T) {
	p := granting(t, "0.0.0.0/0 ::/0")
	for addr, want := range map[string]bool{
		"10.0.0.1": true, "100.64.0.1": true, "fd00::1": true, "203.0.113.5": true,
		"127.0.0.1": false, "::1": false, "169.254.0.1": false, "100.100.100.200": false, "fd00:ec2::254": false, "0.0.0.0": false, "224.0.0.1": false,
	} {
		if v := guardName(p, addr); v.Allowed != want {
			t.Errorf("%s: got %v", addr, v.Err())
		}
	}
	p = granting(t, "169.254.0.0/16")
	if !guardName(p, "169.254.0.1").Allowed || guardName(p, "169.254.169.254").Allowed {
		t.Error("link-local should open without the metadata address")
	}
}

func TestLiteralReachesAGuardedAddressOnlyByARuleThatMeansIt(t *testing.T) {
	noPrivate := Operator{Ceiling: Ceiling{Private: Only[netip.Prefix]()}}
	floor := noPrivate
	floor.Floor = rules(t, "203.0.113.5 10.0.0.1")
	for _, c := range []struct {
		op            Operator
		allow, target string
		want          bool
	}{
		{Operator{}, "", "192.0.2.7:80", true},
		{Operator{}, "", "10.0.0.1:80", false},
		{Operator{}, "0.0.0.0/0", "10.0.0.1:80", false},
		{Operator{}, "10.0.0.0/8", "10.0.0.1:80", true},
		{Operator{}, "10.0.0.0/8", "10.0.0.5:80", true},
		{Operator{}, "10.0.0.0/8:81", "10.0.0.1:80", false},
		{Operator{}, "169.254.0.0/16", "169.254.169.254:80", false},
		{Operator{}, "169.254.169.254", "169.254.169.254:80", true},
		{Operator{}, "64:ff9b::a00:1 10.0.0.1", "[64:ff9b::a00:1]:80", false},
		{Operator{}, "198.18.0.0/15", "198.18.0.1:80", false},
		{Operator{}, "", "203.0.113.5:80", false},
		{Operator{}, "203.0.113.0/24", "203.0.113.5:80", false},
		{Operator{}, "203.0.113.5", "203.0.113.5:80", true},
		{noPrivate, "203.0.113.5", "203.0.113.5:80", false},
		{floor, "", "203.0.113.5:80", true},
		{floor, "", "10.0.0.1:80", true},
		{Operator{}, "localhost:80", "127.0.0.1:80", true},
		{Operator{}, "localhost:80", "127.0.0.1:81", false},
	} {
		p := shipped(t, build(t, c.op, Request{Mode: Public, Allow: rules(t, c.allow)}))
		to := target(t, c.target)
		if v := p.Guard(to, to.Addr, testEnv()); v.Allowed != c.want {
			t.Errorf("%s with %q: got %v", c.target, c.allow, v.Err())
		}
		if v := guardName(p, to.Addr.String()); v.Allowed && c.allow+c.target != "192.0.2.7:80" {
			t.Errorf("%q opened %s to a name", c.allow, to.Addr)
		}
	}
}

func TestDeniedAddressWinsOverAGrantButNotOverTheFloor(t *testing.T) {
	op := Operator{Floor: rules(t, "floor.test"), Deny: rules(t, "192.0.2.1 localhost:22")}
	p := build(t, op, Request{Mode: Public, Deny: rules(t, "192.0.2.2 10.0.0.1:80"), AllowPrivate: prefixes(t, "10.0.0.0/8 127.0.0.0/8")})
	for _, c := range []struct{ target, resolved, want string }{
		{"floor.test:80", "192.0.2.2", ""},
		{"floor.test:80", "192.0.2.1", `floor.test resolves to 192.0.2.1, a denied address; the operator's rule "192.0.2.1" denies it`},
		{"a.test:80", "192.0.2.2", `a.test resolves to 192.0.2.2, a denied address; the rule "192.0.2.2" denies it`},
		{"a.test:81", "10.0.0.1", ""},
		{"10.0.0.1:80", "10.0.0.1", `10.0.0.1 is a denied address; the rule "10.0.0.1:80" denies it`},
		{"a.test:80", "127.0.0.2", ""},
		{"a.test:22", "127.0.0.2", `a.test resolves to 127.0.0.2, a denied address; the operator's rule "localhost:22" denies it`},
		{"Mirror.test.:80", "172.16.0.10", "mirror.test resolves to 172.16.0.10, a private address; grant it with `network.allow_private: 172.16.0.10`"},
		{"a.test:80", "2002:ac10:1::", "a.test resolves to 2002:ac10:1::, which leads to 172.16.0.1, a private address; grant it with `network.allow_private: 172.16.0.1`"},
	} {
		got := ""
		if err := p.Guard(target(t, c.target), netip.MustParseAddr(c.resolved), testEnv()).Err(); err != nil {
			got = err.Error()
		}
		if got != c.want {
			t.Errorf("%s at %s:\n got %s\nwant %s", c.target, c.resolved, got, c.want)
		}
	}
}

func TestEachBlockComesBeforeThoseThatContainIt(t *testing.T) {
	for _, b := range blocks {
		if got := blockOf(b.prefix); got != b {
			t.Errorf("%s is hidden by %s", b.prefix, got.prefix)
		}
	}
}
