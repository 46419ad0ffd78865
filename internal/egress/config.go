package egress

import (
	"context"
	"encoding/base64"
	"errors"
	"fmt"
	"log/slog"
	"net"
	"net/netip"
	"net/url"
	"os"
	"strconv"
	"strings"
	"time"

	"github.com/cordon/cordon/internal/cgroup"
	"github.com/cordon/cordon/internal/child/gateway"
	"github.com/cordon/cordon/internal/model/events"
	"github.com/cordon/cordon/internal/model/policy"
	"github.com/cordon/cordon/internal/model/route"
	"github.com/cordon/cordon/internal/process/harden"
	"github.com/cordon/cordon/internal/process/keeper"
	"github.com/cordon/cordon/internal/seccomp"
)

// Where a sandbox finds its services.
const (
	// ResolverAddr is the name server for the sandbox's resolv.conf.
	ResolverAddr = "127.0.0.53"
	// BrokerPort is the broker's port on the sandbox's 127.0.0.1.
	BrokerPort = gateway.BrokerPort
)

// Limits of one sandbox. The gateway has those on connections.
const (
	// MaxNames bounds the names that get a stand-in in a sandbox's life.
	MaxNames = 16384
	// MaxHosts bounds the names and literal addresses that are counted.
	MaxHosts = 2 * MaxNames
	// MaxNameEntries bounds the firewall's entries for names, which have one for
	// each port or range of ports. MaxNameRanges bounds the ranges among them that
	// are short of all ports, each of which slows the kernel's work on the next.
	MaxNameEntries = 4 * MaxNames
	MaxNameRanges  = 4096
	// MaxAsks bounds the destinations that await an answer.
	MaxAsks = 32
)

// DefaultAskTimeout is the default of Config.AskTimeout.
const DefaultAskTimeout = time.Minute

// DefaultPatience is the default of Config.Patience.
const DefaultPatience = 30 * time.Second

// Config is what a sandbox's network is made from.
type Config struct {
	Operator policy.Operator
	Request  policy.Request

	// Ask holds TCP connections to unlisted hosts for up to AskTimeout.
	Ask        bool
	AskTimeout time.Duration
	// The quotas are in payload bytes. Zero means no limit.
	MaxSendBytes, MaxSendBytesPerHost uint64

	// StandIns defaults to netns.DefaultStandIns.
	StandIns netip.Prefix
	// Proxy is the operator's upstream proxy, or nil.
	Proxy *Proxy

	// User and Filter confine the gateway.
	User   harden.Identity
	Filter seccomp.Program
	// Cgroup is called at each start of the gateway.
	Cgroup func() (cgroup.Placement, error)

	// Broker is nil if the sandbox has none.
	Broker *Broker
	// Routes need a Broker, whose Upstream may then be empty. They hold secrets.
	Routes []route.Route

	// Workshop is where Attach has its spare built. It may be nil.
	Workshop *Workshop
	// Bucket is where the network outlasts the supervisor, from Keep on. It may be nil.
	Bucket *keeper.Bucket
	// Patience is how long a connection or a lookup waits for the next supervisor.
	Patience time.Duration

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
	if t, ok := serverAt(host, port); err == nil && ok {
		return &t, nil
	}
	return nil, fmt.Errorf("%q is not an address; write unix:PATH or HOST:PORT", b.Upstream)
}

func serverAt(host, port string) (policy.Target, bool) {
	number, err := strconv.ParseUint(port, 10, 16)
	t, ok := writtenTarget(host, uint16(number))
	return t, ok && err == nil && number != 0
}

// writtenTarget returns the TCP target for a name or an address that a person wrote.
func writtenTarget(host string, port uint16) (policy.Target, bool) {
	if name, err := policy.ParseName(host); err == nil {
		host = name
	}
	return gateway.TargetOf(host, policy.TCP, port)
}

// A Proxy is an upstream HTTP proxy. It prints without its credentials.
type Proxy = gateway.Proxy

// ParseProxy reads a URL of the form http://[USER:PASSWORD@]HOST[:PORT], and the
// hosts to dial directly. As in NO_PROXY, a name there includes its subdomains,
// ".a.test" and "*.a.test" are the subdomains alone, an address or prefix matches
// literal destinations, and "*" is everything. Errors never quote the URL.
func ParseProxy(rawURL string, noProxy []string) (*Proxy, error) {
	const form = "write http://[USER:PASSWORD@]HOST[:PORT], with special characters percent-encoded"
	u, err := url.Parse(rawURL)
	if err != nil || u.Scheme != "http" || strings.Trim(u.Path, "/") != "" || u.RawQuery != "" || u.Fragment != "" {
		return nil, errors.New("the proxy's URL is malformed or not http; " + form)
	}
	port := u.Port()
	if port == "" {
		port = "80"
	}
	server, ok := serverAt(u.Hostname(), port)
	if !ok {
		return nil, errors.New("the proxy's URL has a bad host or port; " + form)
	}
	p := &Proxy{Server: server}
	if u.User != nil {
		password, _ := u.User.Password()
		p.Authorization = "Basic " + base64.StdEncoding.EncodeToString([]byte(u.User.Username()+":"+password))
	}
	for i, entry := range noProxy {
		if entry == "*" {
			p.DirectAll = true
			continue
		}
		if isLoopback(entry) {
			continue // never proxied, yet in nearly every such list
		}
		if strings.HasPrefix(entry, ".") {
			entry = "*" + entry
		}
		rule, _, err := policy.ParseDeny(entry) // as there, a URL stands for its whole host
		if err != nil {
			return nil, fmt.Errorf("no-proxy entry %d: %w", i, err)
		}
		p.Direct = append(p.Direct, rule)
	}
	return p, nil
}

func isLoopback(entry string) bool {
	host, _, _ := strings.Cut(entry, "/")
	addr, err := netip.ParseAddr(strings.Trim(host, "[]"))
	return strings.EqualFold(entry, gateway.Localhost) || err == nil && addr.IsLoopback()
}
