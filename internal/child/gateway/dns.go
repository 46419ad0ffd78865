package gateway

import (
	"cmp"
	"context"
	"errors"
	"net/netip"
	"slices"
	"strings"
	"time"

	"golang.org/x/net/dns/dnsmessage"

	"github.com/cordon/cordon/internal/child/gateway/nameserver"
	"github.com/cordon/cordon/internal/child/gateway/resolve"
	"github.com/cordon/cordon/internal/model/gatewaymsg"
	"github.com/cordon/cordon/internal/model/policy"
)

// maxWaitingLookups bounds the lookups that wait for a supervisor or a name server, so that there
// is always room to answer for known names.
const maxWaitingLookups = nameserver.MaxQueries / 2

// respond answers a DNS question from the policy and the name table. It asks upstream
// only about an allowed name, so one that is not allowed cannot carry data out.
func (g *gateway) respond(q nameserver.Question) ([]dnsmessage.ResourceBody, dnsmessage.RCode) {
	g.trimmer.touch()
	g.lookups.Add(1)
	defer g.lookups.Add(-1)
	switch {
	case q.Name == "":
		return nil, nameserver.Exists
	case q.Name == policy.Localhost || strings.HasSuffix(q.Name, "."+policy.Localhost):
		if q.Type == dnsmessage.TypeAAAA {
			return []dnsmessage.ResourceBody{&dnsmessage.AAAAResource{AAAA: netip.IPv6Loopback().As16()}}, nameserver.Exists
		}
		return nameserver.AddressRecord(q, netip.AddrFrom4([4]byte{127, 0, 0, 1})), nameserver.Exists
	case strings.HasSuffix(q.Name, ".in-addr.arpa") || strings.HasSuffix(q.Name, ".ip6.arpa"):
		return g.reverse(q)
	}
	name, err := policy.CanonicalName(q.Name)
	if err != nil {
		g.reports.Record(gatewaymsg.Occurrence{Kind: gatewaymsg.RefusedQuery, Detail: q.Name})
		return nil, nameserver.Unknown
	}
	forwarded := q.Type == dnsmessage.TypeSRV || q.Type == dnsmessage.TypeTXT || q.Type == dnsmessage.TypeMX
	if forwarded {
		if name, forwarded = g.decidingName(name); !forwarded {
			return nil, nameserver.Unknown
		}
	}
	t := policy.Target{Name: name}

	addr, d := g.names.standIn(name), g.currentPolicy().DecideName(name)
	possible := d.Allowed || g.config.Ask && !d.Denied() && !g.config.Quiet.Has(t)
	if q.Type != dnsmessage.TypeA && q.Type != dnsmessage.TypeAAAA && !forwarded {
		// Other record types need no stand-in address, so do not allocate one.
		if possible {
			return nil, nameserver.Exists
		}
		g.reports.Record(gatewaymsg.Occurrence{Kind: gatewaymsg.RefusedQuery, Target: t})
		return nil, nameserver.Unknown
	}
	if !addr.IsValid() || !d.Allowed {
		var outcome dnsmessage.RCode
		if addr, outcome = g.lookUp(t, addr, possible); outcome != nameserver.Exists {
			if outcome == nameserver.Unknown && !d.Allowed {
				g.tell(q.From, gatewaymsg.Occurrence{Kind: gatewaymsg.RefusedByRules, Target: t})
			}
			return nil, outcome
		}
	}
	if forwarded {
		return g.forward(q, t)
	}
	if q.Type == dnsmessage.TypeA {
		g.reports.Queue(gatewaymsg.Occurrence{Kind: gatewaymsg.LookedUp, Target: t})
		if g.config.RealAddresses && g.currentPolicy().DecideName(name).Allowed {
			addr = cmp.Or(g.labelFor(t), addr)
		}
	}
	return nameserver.AddressRecord(q, addr), nameserver.Exists
}

// decidingName returns the name whose rules decide whether another's SRV, TXT or MX records may be looked up.
// For a well-known service that is its host, unless a rule is about the service's own name. It reports
// false for a name that is taken not to exist.
func (g *gateway) decidingName(name string) (_ string, exists bool) {
	p, host := g.currentPolicy(), nameserver.HostOf(name)
	own := p.DecideName(name)
	if own.Denied() || own.Allowed && !p.DecideName(host).Denied() {
		host = name
	}
	return host, !nameserver.IsWebService(name) || own.Allowed && own.Rule.Kind() != policy.KindWildcard
}

// forward asks the host's name servers a question, if t is allowed. They see only its name, in lower case, and its type.
func (g *gateway) forward(q nameserver.Question, t policy.Target) ([]dnsmessage.ResourceBody, dnsmessage.RCode) {
	if !g.currentPolicy().DecideName(t.Name).Allowed {
		// A connection to it could be approved, but the user is not asked about a lookup.
		refused := gatewaymsg.Occurrence{Kind: gatewaymsg.RefusedByRules, Target: t}
		g.reports.Record(refused)
		g.tell(q.From, refused)
		return nil, nameserver.Exists
	}
	defer g.waitingLookups.Add(-1)
	if g.waitingLookups.Add(1) > maxWaitingLookups {
		return nil, nameserver.TryAgain
	}
	g.reports.Queue(gatewaymsg.Occurrence{Kind: gatewaymsg.LookedUp, Target: t})
	ctx, cancel := context.WithTimeout(context.Background(), dialTimeout)
	defer cancel()
	records, err := g.resolver.Records(ctx, q.Name, q.Type)
	switch {
	case errors.Is(err, resolve.ErrNotFound):
		return nil, nameserver.Unknown
	case err != nil:
		g.reports.Record(gatewaymsg.Occurrence{Kind: gatewaymsg.UpstreamFailed, Target: t, Detail: err.Error()})
		return nil, nameserver.TryAgain
	}
	return records, nameserver.Exists
}

// lookUp asks the supervisor for a name's stand-in address, even if the gateway's policy
// refuses the name, since the supervisor's may be newer. known is the name's existing
// stand-in, if any, and possible says that the name is allowed or could be approved.
// lookUp waits for an absent supervisor only if possible is set and there is no stand-in.
func (g *gateway) lookUp(t policy.Target, known netip.Addr, possible bool) (netip.Addr, dnsmessage.RCode) {
	var deadline time.Time
	if possible && !known.IsValid() {
		defer g.waitingLookups.Add(-1)
		if g.waitingLookups.Add(1) <= maxWaitingLookups {
			deadline = time.Now().Add(g.config.SupervisorTimeout)
		}
	}
	request := gatewaymsg.Request{Op: gatewaymsg.OpLookup, Target: t}
	switch a, answered := g.supervisor.Try(request, deadline); {
	case a.Reply.OK:
		g.names.add(a.Reply.Addr, []string{t.Name})
		return a.Reply.Addr, nameserver.Exists
	case answered:
		return netip.Addr{}, nameserver.Unknown
	case !possible:
		g.reports.Record(gatewaymsg.Occurrence{Kind: gatewaymsg.RefusedByRules, Target: t})
		return netip.Addr{}, nameserver.Unknown
	case known.IsValid():
		return known, nameserver.Exists
	}
	g.supervisor.ReportTimeout(request)
	return netip.Addr{}, nameserver.TryAgain
}

// reverse answers reverse lookups of stand-ins, labels and loopback addresses. Tools ask about
// every address that they see, so an unknown address makes no event.
func (g *gateway) reverse(q nameserver.Question) ([]dnsmessage.ResourceBody, dnsmessage.RCode) {
	labels := strings.Split(strings.TrimSuffix(q.Name, ".in-addr.arpa"), ".")
	slices.Reverse(labels)
	addr, _ := netip.ParseAddr(strings.Join(labels, ".")) // the zero address has no name
	name := g.names.name(addr)
	if addr.IsLoopback() || q.Name == "1"+strings.Repeat(".0", 31)+".ip6.arpa" {
		name = policy.Localhost
	}
	target, err := dnsmessage.NewName(name + ".")
	switch {
	case name == "":
		return nil, nameserver.Unknown
	case err != nil || q.Type != dnsmessage.TypePTR:
		return nil, nameserver.Exists
	}
	return []dnsmessage.ResourceBody{&dnsmessage.PTRResource{PTR: target}}, nameserver.Exists
}
