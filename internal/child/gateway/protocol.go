package gateway

import (
	"net/netip"
	"time"

	"github.com/cordon/cordon/internal/model/policy"
	"github.com/cordon/cordon/internal/process/harden"
)

// Role is the name under which the supervisor starts a gateway.
const Role = "cordon-gateway"

// Version numbers this protocol. A gateway outlives the supervisor that started
// it, and one of another version is replaced, at the cost of its connections.
const Version = 1

// Limits of one sandbox that the gateway enforces.
const (
	// MaxConnections bounds the open TCP connections, held ones included. The
	// broker has as many again, so that a runaway client cannot cut it off.
	MaxConnections = 4096
	// MaxUDPFlows bounds the pairs of source port and destination in use.
	MaxUDPFlows = 1024
)

// Limits of the protocol. The supervisor ends a gateway that exceeds one.
const (
	// MaxCalls bounds the requests that await a reply, asks aside.
	MaxCalls = 64
	// MaxReports bounds Request.Reports.
	MaxReports = 64
	// MaxText bounds a name or a detail, in bytes.
	MaxText = 255
	// MaxRequestBytes holds the largest request, with all its text escaped.
	MaxRequestBytes = 256 << 10
)

// A Greeting is the only message on the control socket, which outlasts a
// supervisor. Each sends one, with a socket of its own for all the rest. So the
// gateway sees a supervisor's end, and none inherits half a message.
type Greeting struct{}

// Ends says when each temporary allow rule lapses. The gateway sees to that by
// itself, as there may be no supervisor then.
type Ends map[policy.Rule]time.Time

// An Order is a message from the supervisor. The first is a Start; each of the
// others has one of the next six fields set, or none to ask for the reports
// that are still being folded.
type Order struct {
	Start  *Start           `json:",omitempty"`
	Listen *Listener        `json:",omitempty"`
	Policy *policy.Snapshot `json:",omitempty"`
	Reply  *Reply           `json:",omitempty"`
	Routes *Routes          `json:",omitempty"`
	// Upstreams replaces Start.Proxy, and what earlier orders said.
	Upstreams *Upstreams `json:",omitempty"`
	// Resolver comes with the descriptors that OpResolverFiles would get.
	Resolver bool `json:",omitempty"`
	// Ends goes with the policy of a Start or a Policy.
	Ends Ends `json:",omitempty"`
	// Ack, if not zero, is to be returned in an OpAck once the order has taken
	// effect. For a policy, that is when all that it forbids has been cut.
	Ack uint64 `json:",omitempty"`
}

// Start configures a gateway. It comes with the descriptor of a [Meter]. One
// that is running already takes only Policy and Names from it.
type Start struct {
	User   harden.Identity
	Filter []byte
	Policy policy.Snapshot

	StandIns netip.Prefix
	// Names have the consecutive stand-ins that begin at FirstStandIn.
	Names        []string
	FirstStandIn netip.Addr

	// Patience is how long a connection or a lookup waits for the next supervisor.
	Patience time.Duration

	Ask                               bool
	AskTimeout                        time.Duration
	MaxSendBytes, MaxSendBytesPerHost uint64
	Proxy                             *policy.Proxy
	// Broker is the broker's host and port. It is nil if there is no broker, or
	// if it is a Unix socket, which the supervisor dials.
	Broker *policy.Target
}

// A Service is what a listener is for.
type Service string

// The services.
const (
	ServeDNSUDP   Service = "dns-udp"
	ServeDNSTCP   Service = "dns-tcp"
	ServeTCP      Service = "tcp"
	ServeUDP      Service = "udp"
	ServeLoopback Service = "loopback"
	ServeBroker   Service = "broker"
)

// A Listener describes the socket that comes with it.
type Listener struct {
	Service Service
	// Port is set for ServeLoopback. The gateway closes such a listener when a
	// policy no longer allows its port.
	Port uint16
}

// A Reply answers the request with the same ID.
type Reply struct {
	ID uint64
	// OK is false for a refusal or a failure. The supervisor has recorded it.
	OK   bool
	Addr netip.Addr `json:",omitzero"`
	Slot int        `json:",omitempty"`
	// Approved is set if an answer let a held connection through, and no rule.
	Approved bool `json:",omitempty"`
}

// An Op is something that a gateway may ask of the supervisor.
type Op string

// The operations. All but OpAck, OpRelease and OpReadmit get a Reply.
const (
	// OpAck returns an Order's Ack as its ID.
	OpAck Op = "ack"
	// OpReport passes Reports on. The reply says that they are recorded.
	OpReport Op = "report"
	// OpLookup asks for the stand-in of Target.Name, as Reply.Addr.
	OpLookup Op = "lookup"
	// OpAsk asks whether a held connection to Target may go on. The answer is
	// due within Left.
	OpAsk Op = "ask"
	// OpRelease says that a connection which OpAsk admitted has ended.
	OpRelease Op = "release"
	// OpReadmit says, as soon as a Start is in force, that Count connections to
	// Target which earlier supervisors admitted are still open.
	OpReadmit Op = "readmit"
	// OpSlot asks for the place of Target's host in the meter, as Reply.Slot.
	OpSlot Op = "slot"
	// OpReplySocket asks for a socket that can answer datagrams sent to Target.
	OpReplySocket Op = "reply-socket"
	// OpBroker asks for a connection to the broker's Unix socket.
	OpBroker Op = "broker"
	// OpResolverFiles asks for the host's hosts file and resolv.conf, in that order.
	OpResolverFiles Op = "resolver-files"
)

// A Request is a message from the gateway. It never carries a descriptor.
type Request struct {
	Op      Op
	ID      uint64        `json:",omitempty"`
	Target  policy.Target `json:",omitzero"`
	Reports []Report      `json:",omitempty"`
	// Folding is set if more reports may be held back for a moment.
	Folding bool          `json:",omitempty"`
	Left    time.Duration `json:",omitempty"`
	Count   int           `json:",omitempty"`
}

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
	// malformed, and so in Detail, or it is not for an address.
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

// An Occurrence states facts. The supervisor draws the conclusions, such as the
// rule to blame and the grant to suggest, from its own copy of the policy.
type Occurrence struct {
	Kind Kind
	// Target is zero for the broker, and where a flood of hosts was folded.
	Target policy.Target `json:",omitzero"`
	Via    policy.Target `json:",omitzero"`
	// Address is the real address behind Target.
	Address netip.Addr `json:",omitzero"`
	// Own is set if the guard found this address to be the host's own.
	Own    netip.Addr `json:",omitzero"`
	Detail string     `json:",omitempty"`
	// Route is the name of the route that it happened on, if any.
	Route string `json:",omitempty"`
}

// A Report says how often something occurred.
type Report struct {
	Occurrence
	Count uint32
}

// Account returns the host that a target's bytes are charged to. Each port of
// the host's loopback is a service of its own, and so counts as a host.
func Account(t policy.Target) string {
	if t.Name == policy.Localhost {
		return t.String()
	}
	return t.Host()
}
