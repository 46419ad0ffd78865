package gatewaymsg

import (
	"net/netip"

	"github.com/cordon/cordon/internal/model/policy"
)

// A Kind is a sort of thing that happens in the gateway.
type Kind string

// The kinds of report.
const (
	LookedUp       Kind = "looked-up"
	Connected      Kind = "connected"
	UpstreamFailed Kind = "upstream-failed"
	BrokerFailed   Kind = "broker-failed"

	// RefusedByRules is a lookup or a connection that the policy does not allow.
	RefusedByRules Kind = "rules"
	// RefusedQuery is a DNS question that no rule would help: its name is
	// malformed, and so in Detail, or it is for a type that the gateway never answers.
	RefusedQuery Kind = "query"
	// RefusedByGuard is a Target that led to Address.
	RefusedByGuard Kind = "guard"
	// RefusedName is a Target that was named, in the place that Detail says, on
	// a connection to Via.
	RefusedName Kind = "name"
	// RefusedUnreadable is a connection whose name could not be established.
	RefusedUnreadable Kind = "unreadable"
	// RefusedUnanswered is a held connection whose time ran out with no supervisor.
	RefusedUnanswered Kind = "unanswered"

	RefusedHostQuota   Kind = "host-quota"
	RefusedTotalQuota  Kind = "total-quota"
	RefusedConnections Kind = "connections"
	RefusedFlows       Kind = "flows"
)

// The kinds of report about routes, and about the requests to a host whose TLS the gateway ends.
const (
	// RouteAnswered has the reply's status as its Detail.
	RouteAnswered Kind = "route-answered"
	// RefusedRoute is a request that its route does not permit, or that is for none.
	RefusedRoute  Kind = "route-forbids"
	RefusedBudget Kind = "route-budget"
	// RefusedRequest is a request that the rules do not allow. Its scheme is the Detail.
	RefusedRequest Kind = "request"
	// RefusedPush is a git push. Its Path is the pattern of branches that would let it pass, if one would.
	RefusedPush Kind = "push"
	// CertificateRejected is a client that answered the gateway's certificate with an alert, as Detail says.
	CertificateRejected Kind = "certificate"
	// HungUp is a client that left once it had the certificate, with no alert and no request. Node and
	// git reject a certificate that way, and any client that is cancelled looks the same.
	HungUp Kind = "hung-up"
)

// An Occurrence states facts. The supervisor draws the conclusions, such as the
// rule to blame and the grant to suggest, from its own copy of the policy.
type Occurrence struct {
	Kind Kind `json:"Kind"`
	// Target is zero for the broker, and where reports about too many hosts were merged.
	Target policy.Target `json:"Target,omitzero"`
	Via    policy.Target `json:"Via,omitzero"`
	// Address is the real address behind Target.
	Address netip.Addr `json:"Address,omitzero"`
	// Own is set if the guard found this address to be the host's own.
	Own    netip.Addr `json:"Own,omitzero"`
	Detail string     `json:"Detail,omitempty"`
	// Route is the name of the route or the secret that it happened on, if any.
	Route string `json:"Route,omitempty"`
	// Method and Path are those of the request that it is about, if any.
	Method string `json:"Method,omitempty"`
	Path   string `json:"Path,omitempty"`
}

// A Report says how often something occurred.
type Report struct {
	Occurrence
	Count uint32 `json:"Count"`
}
