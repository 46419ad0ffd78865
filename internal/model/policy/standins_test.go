package policy

import (
	"net/netip"
	"testing"
)

func TestDivideKeepsTheLinkOutOfTheStandIns(t *testing.T) {
	addr := netip.MustParseAddr
	want := Addresses{Gateway: addr("198.18.0.1"), Sandbox: addr("198.18.0.2"), FirstStandIn: addr("198.18.0.4")}
	if got, err := Divide(DefaultStandIns()); err != nil || got != want {
		t.Errorf("got %v, want %v", got, want)
	}
	for _, bad := range []string{"2001:db8::/32", "198.18.0.1/15", "192.0.2.0/25", "127.1.0.0/16", "0.0.0.0/0", "239.0.0.0/8", "unset"} {
		prefix, _ := netip.ParsePrefix(bad)
		if _, err := Divide(prefix); err == nil {
			t.Errorf("%s was accepted", bad)
		}
	}
}
