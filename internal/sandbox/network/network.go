// Package network is the seam between a sandbox's life cycle and its egress. It runs in the supervisor, as root.
package network

import (
	"context"
	"errors"
	"os"
	"sync"
	"time"

	"github.com/cordon/cordon/internal/backend"
	"github.com/cordon/cordon/internal/egress"
	"github.com/cordon/cordon/internal/model/httpproxy"
	"github.com/cordon/cordon/internal/model/policy"
	"github.com/cordon/cordon/internal/sandbox/routes"
	"golang.org/x/sys/unix"
)

// Network is what a sandbox uses of an *egress.Network, which only root can make.
type Network interface {
	backend.Network
	routes.Gateway
	Rules

	Cookie() uint64
	Keep() error
	Certify() error
	Remembered() egress.Remembered
	Serve()
	Close() error

	Sync(context.Context)
	Counters() (egress.Counters, error)
	Inspect() (egress.Report, error)

	Update(context.Context, egress.Change) (notices []string, err error)
	UpdateWithSecrets(egress.Change, egress.SecretsChange) (notices []string, err error)
	Answer(ctx context.Context, host string, port uint16, approve, always bool) error
	SetOperator(context.Context, policy.Operator, *httpproxy.Proxy) error
}

// Rules is the part of a network that can still be read after its end.
type Rules interface {
	Rules() egress.Rules
	Mode() policy.Mode
	Asks() []egress.Ask
	Suggest() (allow, allowPrivate, notices []string)
}

// Maker makes a sandbox's network, or takes over one that was kept.
type Maker struct {
	New, Adopt func(egress.Config) (Network, error)
}

// NewMaker returns a Maker of real networks.
func NewMaker(builder *egress.Builder) Maker {
	return Maker{asNetwork(builder, egress.New), asNetwork(builder, egress.Adopt)}
}

// asNetwork adapts one of egress's constructors, whose nil must not become a Network.
func asNetwork(builder *egress.Builder, construct func(egress.Config) (*egress.Network, error)) func(egress.Config) (Network, error) {
	return func(cfg egress.Config) (Network, error) {
		cfg.Builder = builder
		network, err := construct(cfg)
		if err != nil {
			return nil, err
		}
		return network, nil
	}
}

// NewBrokerListener returns two descriptors of one socket: the instance binds it
// inside the sandbox, and the gateway accepts on it.
func NewBrokerListener() (forInstance, forGateway *os.File, _ error) {
	fd, err := unix.Socket(unix.AF_UNIX, unix.SOCK_STREAM|unix.SOCK_NONBLOCK|unix.SOCK_CLOEXEC, 0)
	if err != nil {
		return nil, nil, os.NewSyscallError("socket", err)
	}
	other, err := unix.FcntlInt(uintptr(fd), unix.F_DUPFD_CLOEXEC, 0)
	if err != nil {
		return nil, nil, errors.Join(os.NewSyscallError("dup", err), unix.Close(fd))
	}
	return os.NewFile(uintptr(fd), "broker"), os.NewFile(uintptr(other), "broker"), nil
}

// Namespaces holds the network namespace cookies of sandboxes.
type Namespaces struct{ cookies sync.Map }

// Add records a cookie.
func (n *Namespaces) Add(cookie uint64) { n.cookies.Store(cookie, nil) }

// Retire drops a cookie only after a delay: a connection that the workload
// made, with a request already written, may still be waiting to be accepted.
func (n *Namespaces) Retire(cookie uint64) {
	time.AfterFunc(5*time.Minute, func() { n.cookies.Delete(cookie) })
}

// Has reports whether a cookie is a sandbox's.
func (n *Namespaces) Has(cookie uint64) bool {
	_, ok := n.cookies.Load(cookie)
	return ok
}
