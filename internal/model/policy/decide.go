package policy

import (
	"fmt"
	"math"
	"net"
	"net/netip"
	"strconv"
)

// A Target is where a workload wants to go: a Name, or else an Addr.
// "localhost", 127.0.0.1 and ::1 all mean the host's loopback.
type Target struct {
	Name     string     `json:"Name"`
	Addr     netip.Addr `json:"Addr"`
	Protocol Protocol   `json:"Protocol"`
	Port     uint16     `json:"Port"`
}

// Host returns the name, or else the address.
func (t Target) Host() string {
	if t.Name != "" {
		return t.Name
	}
	return t.Addr.String()
}

// String spells the target like a rule. It does not escape the name.
func (t Target) String() string {
	if t.Port == 0 {
		return t.Host()
	}
	s := net.JoinHostPort(t.Host(), strconv.Itoa(int(t.Port)))
	if t.Protocol == UDP {
		s += "/udp"
	}
	return s
}

// hosts returns the target's host in canonical form, or the zero hosts, which
// nothing matches, if it is malformed.
func (t Target) hosts() hosts {
	if t.Name == "" {
		switch addr := plain(t.Addr); {
		case isLocalhost(addr):
			return hosts{kind: KindLoopback}
		case addr.IsValid():
			return addrHosts(addr)
		}
		return hosts{}
	}
	switch name, err := canonicalName(t.Name); {
	case err != nil:
		return hosts{}
	case name == localhost:
		return hosts{kind: KindLoopback}
	default:
		return hosts{kind: KindName, name: name}
	}
}

func (t Target) run() run { return runOf(t.Protocol, PortRange{t.Port, t.Port}) }

// Source is the part of a policy that made a decision.
type Source uint8

// The sources. From SourceOperatorDeny on they are in order of precedence.
const (
	SourceNoMatch Source = iota
	SourceOperatorDeny
	SourceFloor
	SourceDeny
	SourceAllow
	SourcePublic
)

func (s Source) String() string {
	switch s {
	case SourceNoMatch:
		return "no match"
	case SourceOperatorDeny:
		return "operator deny"
	case SourceFloor:
		return "floor"
	case SourceDeny:
		return "deny"
	case SourceAllow:
		return "allow"
	case SourcePublic:
		return "public mode"
	}
	return fmt.Sprintf("Source(%d)", uint8(s))
}

// A Decision is an answer and its reason. The zero Decision refuses.
type Decision struct {
	Allowed bool
	// Rule is the rule that matched, the narrowest host first. It is zero for
	// SourcePublic and SourceNoMatch.
	Rule   Rule
	Source Source
}

type layer struct {
	*list
	source Source
}

// layers returns the lists in order of precedence.
func (p *Policy) layers() [4]layer {
	return [...]layer{{p.operatorDeny, SourceOperatorDeny}, {p.floor, SourceFloor}, {p.deny, SourceDeny}, {p.allow, SourceAllow}}
}

// A reach says which of the allow rules that match a host can take effect.
type reach struct {
	minBits int  // the shortest prefix that counts
	public  bool // whether public mode counts
}

// reach returns which allow rules can open h. It applies the guard to literals ahead
// of time, so that the kernel refuses them at once. A guarded address is opened by a
// grant, or by a rule inside its block: 10.0.0.0/8 says that private addresses are
// meant, and 0.0.0.0/0 does not.
func (p *Policy) reach(h hosts) reach {
	if h.kind != KindAddress {
		return reach{public: h.kind == KindName}
	}
	switch b := blockOf(h.prefix); {
	case !b.takesLiterals():
		return reach{minBits: math.MaxInt}
	case b.class == ClassPublic || p.granted(h.prefix, b):
		return reach{public: true}
	default:
		return reach{minBits: b.prefix.Bits()}
	}
}

// Decide says whether the rules allow a connection to t. The address that is
// then dialled, a literal included, must still pass [Policy.Guard].
func (p *Policy) Decide(t Target) Decision { return p.decide(t.hosts(), t.run()) }

// decide answers for one port.
func (p *Policy) decide(h hosts, port run) Decision { return p.decideBy(h, port, nil) }

// decideBy is decide. If applies is not nil, a rule with a method or a path counts only if applies accepts it.
func (p *Policy) decideBy(h hosts, port run, applies func(Rule, sense) bool) Decision {
	reach := p.reach(h)
	for _, l := range p.layers() {
		binding := l.binding
		if applies == nil {
			binding = nil
		} else {
			l.list = l.whole
		}
		minBits := 0
		if l.sense == allowing {
			minBits = reach.minBits
		}
		if i := l.match(h, minBits, port); i >= 0 {
			return Decision{Allowed: l.sense == allowing, Rule: l.rules[i], Source: l.source}
		}
		for _, r := range binding {
			if r.hosts.contains(h) && applies(r, l.sense) {
				return Decision{Allowed: l.sense == allowing, Rule: r, Source: l.source}
			}
		}
	}
	if tcp := runOf(TCP, allPorts()); p.mode == Public && reach.public && tcp.lo <= port.lo && port.lo <= tcp.hi {
		return Decision{Allowed: true, Source: SourcePublic}
	}
	return Decision{}
}

// allowedPorts returns every port for which decide allows h.
func (p *Policy) allowedPorts(h hosts) portSet {
	reach := p.reach(h)
	set := p.allow.ports(h, reach.minBits)
	if p.mode == Public && reach.public {
		set = set.union(portSet{runOf(TCP, allPorts())})
	}
	return set.minus(p.deny.ports(h, 0)).union(p.floor.ports(h, reach.minBits)).minus(p.operatorDeny.ports(h, 0))
}

// DecideName answers for a DNS question: a name is allowed if any of its ports
// is. "localhost" never is, since it needs no stand-in address.
func (p *Policy) DecideName(name string) Decision {
	h := Target{Name: name}.hosts()
	if h.kind != KindName {
		return Decision{}
	}
	ports := p.allowedPorts(h)
	if len(ports) == 0 {
		// A deny rule is to blame if it took away a port that would be open, or
		// if it would still stand in the way of any allow rule.
		ports = p.floor.ports(h, 0).union(p.allow.ports(h, 0))
		if len(ports) == 0 {
			ports = portSet{runOf(TCP, allPorts())}
			if len(ports.minus(p.operatorDeny.ports(h, 0)).minus(p.deny.ports(h, 0))) > 0 {
				return Decision{}
			}
		}
	}
	return p.decide(h, run{ports[0].lo, ports[0].lo})
}

// NamePorts returns what is allowed for a name, in ascending order with no two
// ranges touching. It is empty exactly when DecideName refuses.
func (p *Policy) NamePorts(name string) []ProtoPorts {
	h := Target{Name: name}.hosts()
	if h.kind != KindName {
		return nil
	}
	var out []ProtoPorts
	for _, r := range p.allowedPorts(h) {
		out = append(out, r.protoPorts())
	}
	return out
}

// LoopbackPorts returns, in ascending order, the TCP ports of the host's
// loopback that the sandbox may reach.
func (p *Policy) LoopbackPorts() []uint16 {
	var out []uint16
	for _, r := range p.allowedPorts(hosts{kind: KindLoopback}) {
		for at := r.lo; at <= r.hi; at++ {
			out = append(out, run{at, at}.protoPorts().Ports.First)
		}
	}
	return out
}

// Denied reports whether the decision comes from a deny rule, as opposed to the
// mere lack of an allow rule.
func (d Decision) Denied() bool { return !d.Allowed && d.Source != SourceNoMatch }
