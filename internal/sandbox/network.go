package sandbox

import (
	"context"
	"errors"
	"os"
	"slices"

	"github.com/cordon/cordon/internal/backend"
	"github.com/cordon/cordon/internal/cgroup"
	"github.com/cordon/cordon/internal/egress"
	"github.com/cordon/cordon/internal/model/account"
	"github.com/cordon/cordon/internal/model/config"
	"github.com/cordon/cordon/internal/model/errdefs"
	"github.com/cordon/cordon/internal/model/events"
	"github.com/cordon/cordon/internal/model/initmsg"
	"github.com/cordon/cordon/internal/model/route"
	"github.com/cordon/cordon/internal/model/spec"
	"github.com/cordon/cordon/internal/process/caller"
	"github.com/cordon/cordon/internal/sandbox/network"
	"github.com/cordon/cordon/internal/sandbox/policyedit"
	"github.com/cordon/cordon/internal/sandbox/record"
	"github.com/cordon/cordon/internal/sandbox/routes"
)

// The bounds of a gateway, apart from those of the sandbox that it serves.
const (
	gatewayMemory = 512 << 20
	gatewayPids   = 256
)

// egressConfig serves a launch and an adoption. Its Broker has no Listener.
func (s *Sandbox) egressConfig(operator *config.Config, credentials []route.Route) egress.Config {
	n, instance := s.spec.Network, s.instance
	cfg := egress.Config{
		Operator: routes.Operator(operator, s.owner, &s.spec), Request: n.Request, Routes: credentials,
		Trust: func(certificate []byte) error { return s.trust(instance, certificate) }, Login: s.serveLogin, DialAsOwner: s.dialAsOwner,
		Ask: n.Ask, AskTimeout: n.AskTimeout, MaxSendBytes: n.MaxSendBytes, MaxSendBytesPerHost: n.MaxSendBytesPerHost,
		RealAddresses: n.RealAddresses, Quiet: n.QuietHosts, OwnStack: s.spec.Isolation == spec.GVisor,
		Earlier: s.Earlier, StandIns: s.StandIns, Proxy: operator.Network.Proxy,
		User: s.Account.User(), Filter: s.manager.host.Filters.Gateway, OneRun: s.spec.Lifetime.EndsWithClient,
		Cgroup: func() (cgroup.Placement, error) {
			return instance.GatewayPlacement(cgroup.Limits{MemoryBytes: gatewayMemory, Pids: gatewayPids})
		},
		Bucket: s.bucket.Sub(record.NetworkBucket), Record: s.events.Record, Log: s.log, CountDescriptors: s.manager.quotas.DescriptorCounter(s.owner.UID),
	}
	// A gateway that holds an operator's secret gets a real uid that is not the caller's, who
	// can then neither signal it nor, whatever fs.suid_dumpable says, attach to it.
	if slices.ContainsFunc(credentials, func(r route.Route) bool { return r.Operator }) {
		cfg.User.RealUID = account.InitID
	}
	if relay, ok := instance.(backend.PortRelay); ok {
		cfg.RelayPorts = func(ports []uint16) ([]uint16, error) { return relay.RelayPorts(s.life, ports) }
	}
	if n.Explain {
		cfg.Tell = func(to initmsg.Socket, e events.Event, done *os.File) {
			instance.Tell(initmsg.Refusal{
				Socket: to, Sandbox: instance.ID(), Reason: e.Message, Rule: e.SuggestedRule, Private: e.SuggestedPrivate, Hint: n.ExplainHint,
			}, done)
		}
	}
	if s.spec.HasBroker() {
		cfg.Broker = &egress.Broker{Upstream: s.spec.Broker}
		if s.broker != nil {
			cfg.Broker.DialUnix = s.broker.Dial
		}
	}
	return cfg
}

// adoptNetwork takes over the network that an earlier supervisor kept, unless
// that one had got as far as removing it.
func (s *Sandbox) adoptNetwork(cfg *config.Config) error {
	if s.status.Counters != nil {
		return nil
	}
	routes, err := s.routes().Load()
	if err = errors.Join(err, s.secretVariables.Load(s.routes()), s.adoptLogins()); err == nil {
		s.network, err = s.manager.networks.Adopt(s.egressConfig(cfg, routes))
	}
	s.connected = err == nil
	return err
}

// removeNetwork follows the end of the last process, so the counters that it keeps are final.
func (s *Sandbox) removeNetwork(ctx context.Context) error {
	if s.connected {
		s.network.Sync(ctx)
		final, err := s.network.Counters()
		if err != nil {
			s.noticef("the final counters could not be read: %w", err)
		}
		s.updateStatus(func(st *record.Status) { st.Counters = &final })
		s.bucket.Sync()
		s.connected = false
	}
	return s.network.Close()
}

// Counters is a sandbox's traffic and what it was refused.
type Counters struct {
	egress.Counters
	Denials []events.Event
}

// Counters reads the kernel's counters, or returns the final ones.
func (s *Sandbox) Counters(ctx context.Context) (counters Counters, err error) {
	err = s.whileHeld(ctx, func() (err error) {
		s.network.Sync(ctx)
		counters.Counters, err = s.network.Counters()
		return err
	})
	if errdefs.ReasonOf(err) == errdefs.SandboxNotRunning {
		err = s.waitGone(ctx)
		stored, _ := s.Disk().Record()
		counters.Counters = stored.Counters
		s.mu.Lock()
		if final := s.status.Counters; final != nil {
			counters.Counters = *final
		}
		s.mu.Unlock()
	}
	counters.Denials = s.events.Denials(nil)
	return counters, err
}

// Network returns the sandbox's rules, which outlast it. It is nil unless the launch has succeeded.
func (s *Sandbox) Network() network.Rules {
	s.mu.Lock()
	defer s.mu.Unlock()
	return s.rules
}

// EditPolicy holds the sandbox while edit changes its rules or secrets for who.
func (s *Sandbox) EditPolicy(ctx context.Context, who caller.Identity, edit func(policyedit.Editor) error) error {
	return s.whileHeld(ctx, func() error {
		s.editMu.Lock()
		defer s.editMu.Unlock()
		cfg := s.manager.Config()
		return edit(policyedit.Editor{
			Config: cfg, Request: s.requestBy(who, cfg), IsOwner: who.UID == s.owner.UID, Network: s.network, Routes: s.routes(),
			Variables: &s.secretVariables, Disk: s.Disk(), CanRead: s.canRead, CheckGrowth: s.checkGrowth,
		})
	})
}

// applyOperator brings a running sandbox under the operator's present policy.
// One that is still starting does so itself.
func (s *Sandbox) applyOperator(ctx context.Context) {
	if s.Network() != nil {
		_ = s.whileHeld(ctx, func() error { s.setOperator(ctx); return nil }) // One that has ended needs no policy.
	}
}

func (s *Sandbox) setOperator(ctx context.Context) {
	s.operatorMu.Lock()
	defer s.operatorMu.Unlock()
	cfg := s.manager.Config()
	err := s.network.SetOperator(ctx, routes.Operator(cfg, s.owner, &s.spec), cfg.Network.Proxy)
	if err = errors.Join(err, s.routes().Reload(s.network, cfg, s.owner)); err != nil {
		// Running on under rules that the operator has withdrawn would fail open.
		s.log.Error("cannot apply the new policy; ending the sandbox", "error", err)
		s.end(events.Reloaded, "the operator's new policy could not be applied: "+err.Error())
	}
}

// Dial connects to a port on the sandbox's loopback. The connection is closed,
// and open ends, with the sandbox, with ctx, or at done, which the caller must call.
func (s *Sandbox) Dial(ctx context.Context, port uint16) (conn backend.Conn, open context.Context, done func(), err error) {
	release, err := s.hold(ctx)
	if err != nil {
		return nil, nil, nil, err
	}
	defer release()
	open, done = s.withLife(ctx)
	if conn, err = s.instance.Dial(open, port); err != nil {
		done()
		return nil, nil, nil, err
	}
	idle := s.MarkBusy()
	context.AfterFunc(open, func() {
		_ = conn.Close()
		idle()
	})
	return conn, open, done, nil
}
