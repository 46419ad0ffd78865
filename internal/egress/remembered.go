package egress

import (
	"net/netip"

	"github.com/cordon/cordon/internal/egress/authority"
	"github.com/cordon/cordon/internal/model/gatewaymsg"
)

// Remembered is what a sandbox's running programs may know of its network. It is part of a stored format.
type Remembered struct {
	StandIns netip.Prefix `json:"stand_ins"`
	// Names are in the order of their stand-ins, and Labels are their real addresses.
	Names  []string              `json:"names,omitempty"`
	Labels map[string]netip.Addr `json:"labels,omitempty"`
	// Authority is the subject of the certificate authority, and Key its private key, which JSON leaves out.
	Authority string `json:"authority,omitempty"`
	Key       []byte `json:"-"`
}

// Remembered returns what another network needs in order to look the same to the sandbox's programs.
func (n *Network) Remembered() Remembered {
	n.mu.Lock()
	defer n.mu.Unlock()
	signer := n.signer()
	r := Remembered{StandIns: n.cfg.StandIns, Labels: map[string]netip.Addr{}, Authority: signer.Name, Key: signer.Key}
	// Labels first, since a name gets its stand-in before its label.
	for _, label := range n.firewall.Labels() {
		r.Labels[label.Name] = label.Addr
	}
	r.Names, _ = n.firewall.Names()
	return r
}

// signer returns the authority, or until there is one, the key and the subject that it is to have. The caller holds n.mu or n.changeMu.
func (n *Network) signer() authority.Authority {
	if r := n.cfg.Remembered; n.authority.Key == nil {
		return authority.Authority{Name: r.Authority, Authority: gatewaymsg.Authority{Key: r.Key}}
	}
	return n.authority
}
