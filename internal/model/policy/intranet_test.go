package policy

import (
	"net/netip"
	"testing"
)

func TestIntranetLeavesOutMetadataLoopbackAndPublicAddresses(t *testing.T) {
	for text, want := range map[string]bool{
		"10.77.0.10": true, "::ffff:192.168.1.1": true, "100.64.0.1": true, "fd12::1": true,
		"100.100.100.200": false, "fd00:ec2::254": false, "169.254.169.254": false, "127.0.0.1": false, "192.0.2.10": false,
	} {
		if got := IsIntranet(netip.MustParseAddr(text)); got != want {
			t.Errorf("%s: got %v", text, got)
		}
	}
}
