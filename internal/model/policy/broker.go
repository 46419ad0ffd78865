package policy

import (
	"errors"
	"fmt"
	"net/netip"
	"path"
	"slices"
	"strings"
)

// A broker is a broker's address in comparable form: a socket or a TCP port.
type broker struct {
	socket string
	rule   Rule
}

func parseBroker(address string) (broker, error) {
	if socket, ok := strings.CutPrefix(address, "unix:"); ok && socket != "" {
		// Past a symbolic link, ".." does not lead where the text suggests, so
		// such a path equals only itself.
		if !slices.Contains(strings.Split(socket, "/"), "..") {
			socket = path.Clean(socket)
		}
		return broker{socket: socket}, nil
	}
	rule, _, err := parse(address, allowing)
	if err == nil && (strings.ContainsAny(address, "/*") || rule.ports.len() != 1) {
		err = errors.New("a broker is one socket or one TCP port; write unix:PATH or HOST:PORT")
	}
	if err == nil && rule.Kind() == KindAddress && blockOf(rule.Prefix()).access == noGrant {
		err = errors.New("the address is not that of one host; write localhost:PORT for a broker on this one")
	}
	if err != nil {
		return broker{}, entryError("address", address, err)
	}
	return broker{rule: rule}, nil
}

// asRules returns the allow rules that would reach as much as a TCP broker does.
func (b broker) asRules() []Rule {
	if b.rule.Kind() != KindAddress {
		return []Rule{b.rule}
	}
	var out []Rule
	for _, addr := range forms(b.rule.Prefix().Addr()) {
		r := b.rule
		if r.hosts = addrHosts(addr); addr.IsLoopback() {
			r.hosts = hosts{kind: KindLoopback}
		}
		out = append(out, r)
	}
	return out
}

// CheckBroker reports, with an [*Error], why a sandbox may not have the broker
// at address, which is unix:PATH or HOST:PORT. A broker is a way out that works
// in every mode, so the deny list applies to it as well as the ceiling.
func (op Operator) CheckBroker(address string) error {
	if err := op.Validate(); err != nil {
		return fmt.Errorf("operator policy: %w", err)
	}
	b, err := parseBroker(address)
	if err != nil {
		return invalid(FieldBroker, -1, "%v", err)
	}
	deny := newList(denying, op.Deny)
	denied := func(r Rule) bool { return deny.covers(r.hosts, r.portSet(allowing)) }
	if b.socket == "" && (denied(b.rule) || slices.ContainsFunc(b.asRules(), denied)) {
		return forbidden(FieldBroker, -1, "%s is on the operator's deny list; use another broker", quote(address))
	}
	var why string
	for _, c := range op.Ceiling.operands() {
		if why = c.brokerExcess(b); why == "" {
			return nil
		}
	}
	return forbidden(FieldBroker, -1, "%s is %s; use another, or ask the operator to list it as a broker", quote(address), why)
}

func (c Ceiling) brokerExcess(b broker) string {
	for _, address := range c.Brokers.Items {
		if listed, err := parseBroker(address); err == nil && listed == b {
			return ""
		}
	}
	if c.Brokers.Bounded {
		return "not among the brokers that the operator permits"
	}
	if b.socket != "" {
		return ""
	}
	if !c.permitsMode(Allowlist) && !c.permitsMode(Public) {
		return "on the network, which the operator does not permit"
	}
	// A broker's name is not held to the address guard. Unless the operator
	// chose the name, its owner could point it past these two bounds.
	if b.rule.Kind() == KindName && !c.Rules.Bounded && (c.Private.Bounded || c.LoopbackPorts.Bounded) {
		return "a name, which could lead outside the private ranges and loopback ports that the operator permits"
	}
	bounds := c.bounds()
	for _, r := range b.asRules() {
		if why := bounds.excess(r); why != "" {
			return why
		}
	}
	return ""
}

// GuardBroker judges the address that a broker's HOST:PORT resolved to. Brokers
// are expected on loopback and private addresses, so only the operator's deny
// list applies.
func (p *Policy) GuardBroker(target Target, resolved netip.Addr) Verdict {
	v := Verdict{Target: target, Resolved: plain(resolved)}
	if !resolved.IsValid() {
		return v.refuse(ClassReserved, resolved, false)
	}
	if denied, ok := p.deniedAddr(v, false); ok {
		return denied
	}
	v.Allowed = true
	return v
}
