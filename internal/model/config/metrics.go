package config

import (
	"fmt"
	"net/netip"
)

// Metrics says where Prometheus may scrape.
type Metrics struct {
	// Listen is the zero value if metrics are off.
	Listen Address `yaml:"listen"`
}

// Address is an IP address with a port.
type Address netip.AddrPort

// UnmarshalText implements encoding.TextUnmarshaler. It takes no bare port, so
// that listening on every interface is never an accident.
func (a *Address) UnmarshalText(text []byte) error {
	address, err := netip.ParseAddrPort(string(text))
	if err != nil {
		return fmt.Errorf("%q is not an IP address with a port, such as 127.0.0.1:9787 or \"[::]:9787\"", text)
	}
	*a = Address(address)
	return nil
}
