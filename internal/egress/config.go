package egress

import (
	"context"
	"fmt"
	"log/slog"
	"net"
	"net/netip"
	"os"
	"time"

	"github.com/cordon/cordon/internal/cgroup"
	"github.com/cordon/cordon/internal/egress/ruleset"
	"github.com/cordon/cordon/internal/model/account"
	"github.com/cordon/cordon/internal/model/events"
	"github.com/cordon/cordon/internal/model/gatewaymsg"
	"github.com/cordon/cordon/internal/model/httpproxy"
	"github.com/cordon/cordon/internal/model/initmsg"
	"github.com/cordon/cordon/internal/model/login"
	"github.com/cordon/cordon/internal/model/policy"
	"github.com/cordon/cordon/internal/model/quiet"
	"github.com/cordon/cordon/internal/model/route"
	"github.com/cordon/cordon/internal/process/keeper"
	"github.com/cordon/cordon/internal/seccomp"
)

// Where a sandbox finds its services.
const (
	// ResolverAddr is the name server for the sandbox's resolv.conf.
	ResolverAddr = "127.0.0.53"
	// BrokerPort is the broker's port on the sandbox's 127.0.0.1.
	BrokerPort = gatewaymsg.BrokerPort
)

// MaxAsks bounds the destinations of one sandbox that await an answer.
const MaxAsks = 32

// DefaultAskTimeout is the default of Config.AskTimeout.
const DefaultAskTimeout = time.Minute

// DefaultSupervisorTimeout is the default of Config.SupervisorTimeout.
const DefaultSupervisorTimeout = 30 * time.Second

// DefaultIdleTimeout is the default of Config.IdleTimeout.
const DefaultIdleTimeout = time.Minute

type (
	// A Change edits a sandbox's own rules.
	Change = ruleset.Change
	// Rules are the rules in force.
	Rules = ruleset.Rules
	// A RuleInForce is one of the Rules.
	RuleInForce = ruleset.RuleInForce
)

// Config is what a sandbox's network is made from.
type Config struct {
	Operator policy.Operator
	Request  policy.Request

	// Ask holds TCP connections to unlisted hosts for up to AskTimeout.
	Ask        bool
	AskTimeout time.Duration
	// Tell, unless nil, has a process told of a refusal, and closes done afterwards. It takes done over.
	Tell func(to initmsg.Socket, refusal events.Event, done *os.File)
	// Quiet hosts are neither asked about nor told of.
	Quiet quiet.List
	// The quotas are in payload bytes. Zero means no limit.
	MaxSendBytes, MaxSendBytesPerHost uint64

	// Earlier is what a sandbox that has been started again had counted. The counters and quotas go on from there.
	Earlier Counters

	// Remembered is what the programs of a sandbox that goes on from a checkpoint know already.
	Remembered Remembered

	// StandIns defaults to policy.DefaultStandIns.
	StandIns netip.Prefix
	// OwnStack says that the sandbox has a network stack of its own, which takes the link's addresses once
	// and passes no table of the sandbox's namespace. It gets a link with IPv6 in every mode, so
	// that the firewall sees all that it refuses.
	OwnStack bool
	// RealAddresses gives names labels.
	RealAddresses bool
	// Proxy is the operator's upstream proxy, or nil.
	Proxy *httpproxy.Proxy

	// User and Filter confine the gateway.
	User   account.User
	Filter seccomp.Program
	// Cgroup is called at each start of the gateway.
	Cgroup func() (cgroup.Placement, error)

	// CountDescriptors, unless nil, is told of each change in the descriptors of the loopback ports.
	// It may refuse a rise if mustFit is set.
	CountDescriptors func(n int, mustFit bool) error
	// OneRun says that the sandbox is for one run of a program. If the last such sandbox of User's used
	// its gateway, this one's starts with Serve, while the program loads.
	OneRun bool

	// Broker is nil if the sandbox has none.
	Broker *Broker
	// Routes are the routes and then the secrets. A route needs a Broker, whose Upstream may then be empty.
	Routes []route.Route
	// Trust makes the sandbox trust a new certificate of its authority, which is PEM.
	Trust func(certificate []byte) error
	// RelayPorts is nil unless the sandbox has a loopback of its own. It leads ports there to its
	// namespace's, and returns those that the workload has taken.
	RelayPorts func(ports []uint16) (taken []uint16, _ error)
	// Login carries out a step of a secret's login. The context ends with the gateway.
	Login func(context.Context, *route.Route, gatewaymsg.LoginRequest) (login.Tokens, error)
	// DialAsOwner connects to a Unix socket with the rights of the sandbox's owner.
	DialAsOwner func(ctx context.Context, path string) (*os.File, error)

	// Builder is where Attach has its spare built. It may be nil.
	Builder *Builder
	// Bucket is where the network outlasts the supervisor, from Keep on. It may be nil.
	Bucket *keeper.Bucket
	// SupervisorTimeout is how long a connection or a lookup waits for the next supervisor.
	SupervisorTimeout time.Duration
	// IdleTimeout is how long a gateway lasts with no traffic and no connection.
	IdleTimeout time.Duration

	// Record receives events, from several goroutines. It must neither block
	// nor call the Network. The text is not escaped.
	Record func(events.Event)
	Log    *slog.Logger
}

// Broker configures the relay to a sandbox's broker.
type Broker struct {
	// Listener is the non-blocking Unix socket inside the sandbox. It must be
	// listening by the time of Serve. New takes it over, even if it fails.
	Listener *os.File
	// Upstream is the broker's address as the user wrote it.
	Upstream string
	// DialUnix connects to the broker, once for each relayed connection. If it
	// is nil, Upstream is a HOST:PORT that the gateway dials itself.
	DialUnix func(context.Context) (*os.File, error)
}

// target returns what the gateway is to dial, or nil if it is not to.
func (b *Broker) target() (*policy.Target, error) {
	if b == nil || b.DialUnix != nil || b.Upstream == "" {
		return nil, nil
	}
	host, port, err := net.SplitHostPort(b.Upstream)
	if t, ok := policy.ParseServer(host, port); err == nil && ok {
		return &t, nil
	}
	return nil, fmt.Errorf("%q is not an address; write unix:PATH or HOST:PORT", b.Upstream)
}

// upstream returns Upstream, or "" if b is nil.
func (b *Broker) upstream() string {
	if b == nil {
		return ""
	}
	return b.Upstream
}
