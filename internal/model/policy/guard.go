package policy

import (
	"errors"
	"fmt"
	"net/netip"
	"slices"

	"github.com/cordon/cordon/internal/model/advice"
)

// GuardEnv is what the guard needs to know about the host.
type GuardEnv struct {
	StandIns  netip.Prefix
	HostAddrs []netip.Addr
}

// A Verdict is the guard's answer. The zero Verdict refuses.
type Verdict struct {
	Allowed  bool
	Target   Target
	Resolved netip.Addr

	// The rest explains a refusal.
	Class Class
	// Addr is the address of that class: Resolved, or an IPv4 address inside it.
	Addr netip.Addr
	// Grantable is set if adding Addr to AllowPrivate would lift it.
	Grantable bool
	// Rule and Source are the deny rule, for ClassDenied.
	Rule   Rule
	Source Source
}

func (v Verdict) refuse(class Class, addr netip.Addr, grantable bool) Verdict {
	v.Class, v.Addr, v.Grantable = class, addr, grantable
	return v
}

// Err returns nil if the address is allowed, and otherwise an error that says
// why not and what would allow it.
func (v Verdict) Err() error {
	if v.Allowed {
		return nil
	}
	msg := fmt.Sprintf("%s is ", v.Resolved)
	if v.Addr != v.Resolved {
		msg = fmt.Sprintf("%s leads to %s, ", v.Resolved, v.Addr)
	}
	if v.Target.Name != "" {
		name, err := canonicalName(v.Target.Name)
		if err != nil {
			name = quote(v.Target.Name)
		}
		msg = fmt.Sprintf("%s resolves to %s, ", name, v.Resolved)
		if v.Addr != v.Resolved {
			msg += fmt.Sprintf("which leads to %s, ", v.Addr)
		}
	}
	msg += v.Class.String()
	switch {
	case v.Source == SourceOperatorDeny:
		msg += fmt.Sprintf("; the operator's rule %q denies it", v.Rule)
	case v.Source == SourceDeny:
		msg += fmt.Sprintf("; the rule %q denies it", v.Rule)
	case v.Grantable:
		return fmt.Errorf("%s; grant it with %w", msg, advice.Field("network.allow_private", v.Addr.String()))
	}
	return errors.New(msg)
}

// Guard says whether resolved may be dialled for a target that Decide allowed.
// For a literal target, resolved is that address.
//
// The address, and every IPv4 address embedded in it, must each pass:
//
//   - A deny rule wins over everything, except that a spec's rules cannot cut
//     off a floor host by denying its address.
//   - Multicast, unspecified and broadcast addresses never pass.
//   - Loopback, link-local and metadata addresses pass by a grant that lies
//     inside their block, so 0.0.0.0/0 does not grant them by accident.
//   - Other guarded addresses pass by any grant that contains them.
//   - A literal target also passes by a rule inside the address's block, or, for
//     a public address of the host, by a rule for that one address. Both are
//     held to the ceiling on private ranges. Such a rule does nothing for a name
//     that resolves there, or for an IPv6 address that embeds it.
func (p *Policy) Guard(target Target, resolved netip.Addr, env GuardEnv) Verdict {
	resolved = plain(resolved)
	v := Verdict{Target: target, Resolved: resolved}
	if !resolved.IsValid() {
		return v.refuse(ClassReserved, resolved, false)
	}
	h := target.hosts()
	decision := p.decide(h, target.run())
	if denied, ok := p.deniedAddr(v, decision.Source != SourceFloor); ok {
		return denied
	}
	if h.kind == KindLoopback {
		if v.Allowed = decision.Allowed && isLocalhost(resolved); !v.Allowed {
			return v.refuse(ClassLoopback, resolved, false)
		}
		return v
	}
	for _, addr := range forms(resolved) {
		own := addrHosts(addr)
		literal := addr == resolved && h == own
		b := blockOf(own.prefix)
		granted := p.granted(own.prefix, b)
		switch {
		case env.StandIns.Contains(addr):
			// A name may really resolve here, behind a VPN that makes up
			// addresses. From the workload, such an address is one of ours.
			if literal || !granted {
				return v.refuse(ClassStandIn, addr, !literal && b.access != noGrant)
			}
		case granted:
		case b.class != ClassPublic:
			// Decide allows a guarded literal only by a rule inside its block.
			if !literal || !decision.Allowed {
				return v.refuse(b.class, addr, b.access != noGrant)
			}
		case slices.ContainsFunc(env.HostAddrs, func(a netip.Addr) bool { return plain(a) == addr }):
			if !literal || !p.namesHostAddr(own, target.run()) {
				return v.refuse(ClassHost, addr, true)
			}
		}
	}
	v.Allowed = true
	return v
}

// deniedAddr looks for a deny rule that matches any form of v.Resolved.
func (p *Policy) deniedAddr(v Verdict, withSpec bool) (Verdict, bool) {
	lists := []layer{{p.operatorDeny, SourceOperatorDeny}, {p.deny, SourceDeny}}
	if !withSpec {
		lists = lists[:1]
	}
	addrs := forms(v.Resolved)
	for _, l := range lists {
		for _, addr := range addrs {
			i := l.match(addrHosts(addr), 0, v.Target.run())
			if i < 0 && (addr.IsLoopback() || addr.IsUnspecified()) {
				i = l.match(hosts{kind: KindLoopback}, 0, v.Target.run())
			}
			if i >= 0 {
				v.Rule, v.Source = l.rules[i], l.source
				return v.refuse(ClassDenied, addr, false), true
			}
		}
	}
	return v, false
}

// granted reports whether AllowPrivate opens an address of block b.
func (p *Policy) granted(addr netip.Prefix, b block) bool {
	grant, ok := p.grants.narrowest(addr)
	return ok && (b.access == anyGrant || b.access == insideGrant && prefixContains(b.prefix, grant))
}

// namesHostAddr reports whether a rule is for this one address of the host. New
// could not know the address for the host's, so the ceiling is applied here.
func (p *Policy) namesHostAddr(h hosts, port run) bool {
	if p.floor.match(h, h.prefix.Bits(), port) >= 0 {
		return true
	}
	withinCeiling := !p.privateCeiling.Bounded ||
		slices.ContainsFunc(p.privateCeiling.Items, func(c netip.Prefix) bool { return prefixContains(c, h.prefix) })
	return withinCeiling && p.allow.match(h, h.prefix.Bits(), port) >= 0
}
