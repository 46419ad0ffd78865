package network

import (
	"testing"

	"github.com/cordon/cordon/internal/remote/keys"
)

func TestNoEntryOpensAnAddressThatIsNotPublic(t *testing.T) {
	ceiling := keys.Ceiling{}.Policy()
	for _, entry := range []string{
		"127.0.0.1", "127.0.0.1:3000", "localhost:22", "LOCALHOST.:22", "http://localhost", "[::1]:22", "0.0.0.0", "10.0.0.0/8", "172.16.0.1:53/udp",
		"192.168.1.1", "100.64.0.1", "169.254.169.254", "169.254.0.0/16", "[fd00:ec2::254]", "[fe80::1]", "[::ffff:10.0.0.1]", "GET http://10.0.0.1/x",
	} {
		egress := Egress{AllowOut: []string{entry}}
		if policy, err := egress.Policy(true, ceiling); err == nil {
			t.Errorf("%s gives %v", entry, policy)
		}
		if policy, _ := egress.Within(true, ceiling); len(policy.GetAllow()) > 0 {
			t.Errorf("%s is narrowed to %v", entry, policy)
		}
	}
	for _, entry := range []string{"a.test", "*.a.test:443", "192.0.2.7", "192.0.2.0/24"} {
		if policy, err := (Egress{AllowOut: []string{entry}}).Policy(true, ceiling); err != nil || len(policy.GetAllow()) != 1 {
			t.Errorf("%s gives %v, %v", entry, policy, err)
		}
	}
}
