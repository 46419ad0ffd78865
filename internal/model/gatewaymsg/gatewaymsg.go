// Package gatewaymsg holds the messages between the supervisor and a sandbox's
// gateway, and the layout of the memory that they share. It is pure.
//
// A supervisor adopts the running gateways of earlier releases, which reject unknown
// fields. So within a Version only Setup may change freely. A field that is added to another
// message is left out while it is empty, and those messages carry their descriptors in a fixed order.
package gatewaymsg

import (
	"net/netip"
	"time"

	"github.com/cordon/cordon/internal/model/account"
	"github.com/cordon/cordon/internal/model/descriptor"
	"github.com/cordon/cordon/internal/model/httpproxy"
	"github.com/cordon/cordon/internal/model/initmsg"
	"github.com/cordon/cordon/internal/model/login"
	"github.com/cordon/cordon/internal/model/policy"
	"github.com/cordon/cordon/internal/model/quiet"
	"github.com/cordon/cordon/internal/model/route"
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

// BrokerPort is where the workload reaches its routes and its broker, on its own loopback.
const BrokerPort = 8787

// Setup is the first message on the control socket of a new gateway. It has all
// that is fixed for the gateway's life.
type Setup struct {
	// The gateway runs as this user, under the seccomp program Filter.
	User   account.User
	Filter []byte
	// Meter names the meter's memory file.
	Meter descriptor.FD
	// RootsFile is the supervisor's SSL_CERT_FILE, with authorities to trust beside the host's. It may be empty.
	RootsFile string

	StandIns netip.Prefix
	// RealAddresses has the gateway ask for names' labels.
	RealAddresses bool
	// SupervisorTimeout is how long a connection or a lookup waits for the next supervisor.
	SupervisorTimeout time.Duration
	// IdleTimeout is how long the gateway goes unused before it sends OpIdle.
	IdleTimeout time.Duration

	Ask                               bool
	AskTimeout                        time.Duration
	Explain                           bool
	Quiet                             quiet.List
	MaxSendBytes, MaxSendBytesPerHost uint64
	// Broker is the broker's host and port. It is nil if there is no broker, or
	// if it is a Unix socket, which the supervisor dials.
	Broker *policy.Target
}

// A Greeting opens a session. Each supervisor sends one on the control socket, with a
// new socket for all its other messages. The gateway therefore sees each supervisor's
// end, and no supervisor inherits half a message.
type Greeting struct{}

// Expiries says when each temporary allow rule expires. The gateway removes such a
// rule by itself, since there may be no supervisor then.
type Expiries map[policy.Rule]time.Time

// An Order is a message from the supervisor. At most one of its first eight fields is
// set. An Order with none asks for the reports that are waiting for their batch.
type Order struct {
	State  *State           `json:"Start,omitempty"`
	Listen *Listener        `json:"Listen,omitempty"`
	Policy *policy.Snapshot `json:"Policy,omitempty"`
	Reply  *Reply           `json:"Reply,omitempty"`
	Routes *Routes          `json:"Routes,omitempty"`
	// Authority replaces the certificate authority.
	Authority *Authority `json:"Authority,omitempty"`
	// Upstreams replaces what earlier orders said.
	Upstreams *Upstreams `json:"Upstreams,omitempty"`
	// Resolver comes with the descriptors that OpResolverFiles would get.
	Resolver bool `json:"Resolver,omitempty"`
	// Expiries goes with State or Policy.
	Expiries Expiries `json:"Ends,omitempty"`
	// Ack, if not zero, is to be returned in an OpAck once the order has taken
	// effect. For a policy, that is when all that it forbids has been cut.
	Ack uint64 `json:"Ack,omitempty"`
}

// State is the first order of each session: what the gateway must know before it
// serves the supervisor that sent it.
type State struct {
	Policy policy.Snapshot `json:"Policy"`
	// Names have the consecutive stand-ins that begin at FirstStandIn.
	Names        []string   `json:"Names"`
	FirstStandIn netip.Addr `json:"FirstStandIn"`
	Labels       []Label    `json:"Labels,omitempty"`
}

// A Label is a real address of a name. Inside the sandbox it means that name, as its stand-in does.
type Label struct {
	Name string     `json:"Name"`
	Addr netip.Addr `json:"Addr"`
}

// An Authority signs the certificates with which a gateway ends TLS.
type Authority struct {
	// Key is a raw P-256 key, and Certificate is DER.
	Key         []byte `json:"key"`
	Certificate []byte `json:"certificate"`
}

// Routes configures the broker's routes and secrets. After the first, each has at least as many,
// and one that stays keeps its place.
type Routes struct {
	Routes []route.Route `json:"Routes"`
	// Relay is set if requests for no route go to the user's own broker.
	Relay bool `json:"Relay"`
}

// BrokerWithdrawn is why a broker cannot be reached under Upstreams.NoBroker.
const BrokerWithdrawn = "the operator no longer permits it"

// Upstreams is the part of the operator's policy that is not rules.
type Upstreams struct {
	Proxy *httpproxy.Proxy `json:"Proxy,omitempty"`
	// NoBroker is set while the operator does not permit the sandbox's broker.
	NoBroker bool `json:"NoBroker,omitempty"`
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
	ServeGitSSH   Service = "git-ssh"

	// ServeSYN and ServeLoopbackSYN are the logs of the SYNs for ServeTCP and ServeLoopback. Each is
	// followed by a raw socket in its namespace for IPv4 and, if the host has it, one for IPv6. The
	// sandboxes of earlier releases have neither log.
	ServeSYN         Service = "syn"
	ServeLoopbackSYN Service = "loopback-syn"
)

// A Listener describes the socket that comes with it.
type Listener struct {
	Service Service `json:"Service"`
	// Port is set for ServeLoopback. The gateway closes such a listener when a
	// policy no longer allows its port.
	Port uint16 `json:"Port"`
}

// A Reply answers the request with the same ID.
type Reply struct {
	ID uint64 `json:"ID"`
	// OK is false for a refusal or a failure. The supervisor has recorded it.
	OK   bool       `json:"OK"`
	Addr netip.Addr `json:"Addr,omitzero"`
	Slot int        `json:"Slot,omitempty"`
	// Approved is set if an answer let a held connection through, and no rule.
	Approved bool `json:"Approved,omitempty"`
	// Tokens answers an OpLogin. If that or an OpAgent fails, Problem says why, and no event does.
	Tokens  login.Tokens `json:"Tokens,omitzero"`
	Problem string       `json:"Problem,omitempty"`
}

// An Op is something that a gateway may ask of the supervisor.
type Op string

// The operations. All but OpAck, OpRelease, OpReadmit and OpIdle get a Reply.
const (
	// OpAck returns an Order's Ack as its ID.
	OpAck Op = "ack"
	// OpReport passes Reports on. The reply says that they are recorded.
	OpReport Op = "report"
	// OpLookup asks for the stand-in of Target.Name, as Reply.Addr.
	OpLookup Op = "lookup"
	// OpLabel proposes Request.Addr as the label of Target.Name. Reply.Addr is the name's label, if it has one.
	OpLabel Op = "label"
	// OpAsk asks whether a held connection to Target may go on. The answer is
	// due within Left.
	OpAsk Op = "ask"
	// OpRelease says that a connection which OpAsk admitted has ended.
	OpRelease Op = "release"
	// OpReadmit says, as soon as a State is in force, that Count connections to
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
	// OpAgent asks for a connection to the ssh agent of Request.Secret.
	OpAgent Op = "agent"
	// OpLogin asks for the step in Request.Login.
	OpLogin Op = "login"
	// OpTell asks that the owner of Request.Socket be told of the refusal in the one Report. The
	// reply comes with a pipe, which ends when that is done.
	OpTell Op = "tell"
	// OpIdle says that the gateway has nothing in progress and reads no listener any more. The supervisor ends it.
	OpIdle Op = "idle"
)

// A Request is a message from the gateway. It never carries a descriptor.
type Request struct {
	Op      Op            `json:"Op"`
	ID      uint64        `json:"ID,omitempty"`
	Target  policy.Target `json:"Target,omitzero"`
	Reports []Report      `json:"Reports,omitempty"`
	// Batched is set if the Reports are a batch, after which more may be waiting.
	Batched bool           `json:"Folding,omitempty"`
	Left    time.Duration  `json:"Left,omitempty"`
	Count   int            `json:"Count,omitempty"`
	Addr    netip.Addr     `json:"Addr,omitzero"`
	Secret  string         `json:"Secret,omitempty"`
	Login   *LoginRequest  `json:"Login,omitempty"`
	Socket  initmsg.Socket `json:"Socket,omitzero"`
}
