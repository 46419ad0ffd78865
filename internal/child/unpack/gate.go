package unpack

import (
	"fmt"
	"net/netip"
	"sync/atomic"
	"syscall"

	"github.com/cordon/cordon/internal/model/policy"
	"github.com/cordon/cordon/internal/model/unpackmsg"
)

// gate decides where a pull may connect: only where a sandbox of the same caller
// could be allowed to. A private or loopback address needs a grant, and the registry
// that the caller named counts as granted. The hosts that a registry redirects or refers
// to do not, except that a private registry may refer to other private hosts.
type gate struct {
	operator policy.Operator
	registry policy.Target
	env      policy.GuardEnv
	// publicOnly takes away what naming the registry grants.
	publicOnly bool
	// private and public say at which kinds of address the registry was tried.
	private, public atomic.Bool
}

// registryIsPrivate reports whether every address at which the registry was tried is private.
// One private address is not enough: the owner of any DNS name can list one before a public one.
func (g *gate) registryIsPrivate() bool { return g.private.Load() && !g.public.Load() }

func isLoopback(t policy.Target) bool { return t.Name == policy.Localhost || t.Addr.IsLoopback() }

func (g *gate) checkHost(target policy.Target) error {
	_, err := g.policyFor(target, nil)
	return err
}

// policyFor returns a policy within the caller's ceiling that allows target.
func (g *gate) policyFor(target policy.Target, private []netip.Prefix) (*policy.Policy, error) {
	if isLoopback(target) && g.publicOnly {
		return nil, fmt.Errorf("%s is this host's loopback, and the pull may reach only public addresses", target)
	}
	if isLoopback(target) && target != g.registry {
		return nil, fmt.Errorf("the registry sent the pull on to %s, which is this host's loopback", target)
	}
	rule, _, err := policy.Parse(target.String())
	if err != nil {
		return nil, err
	}
	why := "is outside your ceiling"
	for _, request := range []policy.Request{
		{Mode: policy.Allowlist}, // the floor: what the operator allows every sandbox
		{Mode: policy.Public},
		{Mode: policy.Allowlist, Allow: []policy.Rule{rule}},
	} {
		request.AllowPrivate = private
		p, err := policy.New(g.operator, request)
		if err != nil {
			continue
		}
		decision := p.Decide(target)
		if decision.Allowed {
			return p, nil
		}
		if decision.Denied() {
			why = fmt.Sprintf("is denied by the rule %q", decision.Rule)
		}
	}
	if private != nil {
		return nil, fmt.Errorf("%w: %s has the private address %s, which %s", unpackmsg.ErrForbidden, target, private[0].Addr(), why)
	}
	return nil, fmt.Errorf("%w: %s %s", unpackmsg.ErrForbidden, target, why)
}

func (g *gate) checkAddress(target policy.Target, addr netip.Addr) error {
	addr = addr.Unmap().WithZone("")
	var grant []netip.Prefix
	if ungranted := g.guard(target, addr); !ungranted.Allowed && !isLoopback(target) {
		// A grant of everything opens private ranges, but not loopback,
		// link-local or metadata addresses.
		everything := []netip.Prefix{netip.PrefixFrom(netip.IPv4Unspecified(), 0), netip.PrefixFrom(netip.IPv6Unspecified(), 0)}
		switch named := target == g.registry; {
		case ungranted.Class == policy.ClassDenied:
			return fmt.Errorf("%w: %w", unpackmsg.ErrForbidden, ungranted.Err())
		case g.publicOnly, !named && !g.registryIsPrivate(), !g.guard(target, addr, everything...).Allowed:
			ungranted.Grantable = false
			return ungranted.Err()
		case named:
			g.private.Store(true)
		}
		grant = []netip.Prefix{netip.PrefixFrom(ungranted.Addr, ungranted.Addr.BitLen())}
	} else if target == g.registry {
		g.public.Store(true)
	}
	p, err := g.policyFor(target, grant)
	if err != nil {
		return err
	}
	verdict := p.Guard(target, addr, g.env)
	if verdict.Grantable = false; !verdict.Allowed {
		return fmt.Errorf("%w: %w", unpackmsg.ErrForbidden, verdict.Err())
	}
	return nil
}

// guard checks an address against the operator's deny list, but not the caller's ceiling.
func (g *gate) guard(target policy.Target, addr netip.Addr, private ...netip.Prefix) policy.Verdict {
	p, err := policy.New(policy.Operator{Deny: g.operator.Deny}, policy.Request{Mode: policy.Public, AllowPrivate: private})
	if err != nil {
		return policy.Verdict{Target: target, Resolved: addr, Addr: addr, Class: policy.ClassDenied}
	}
	return p.Guard(target, addr, g.env)
}

// control returns a check of the address that a socket for target is about to connect to.
func (g *gate) control(target policy.Target) control {
	return func(_, address string, _ syscall.RawConn) error {
		to, err := netip.ParseAddrPort(address)
		if err != nil {
			return err
		}
		return g.checkAddress(target, to.Addr())
	}
}
