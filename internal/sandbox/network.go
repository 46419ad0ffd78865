package sandbox

import (
	"context"
	"errors"
	"net"

	"github.com/cordon/cordon/internal/egress"
	"github.com/cordon/cordon/internal/model/errdefs"
	"github.com/cordon/cordon/internal/model/events"
)

// adoptNetwork takes over the network that an earlier supervisor kept, unless
// that one had got as far as removing it.
func (b *builder) adoptNetwork() error {
	if b.kept(countersEntry, nil) {
		return nil
	}
	network, err := egress.Adopt(b.egressConfig())
	if err != nil {
		return err
	}
	b.network, b.awaitNetwork = network, func() (*egress.Network, error) { return network, nil }
	b.undo.push("remove the network", b.removeNetwork)
	return nil
}

// Counters is a sandbox's traffic and what it was refused.
type Counters struct {
	egress.Counters
	Denials []events.Event
}

// Counters reads the kernel's counters, or returns the final ones.
func (s *Sandbox) Counters(ctx context.Context) (Counters, error) {
	var counters Counters
	release, err := s.hold(ctx)
	if err == nil {
		defer release()
		s.network.Sync(ctx)
		counters.Counters, err = s.network.Counters()
	} else if errdefs.ReasonOf(err) == errdefs.SandboxNotRunning {
		err = s.waitGone(ctx)
		s.mu.Lock()
		counters.Counters = s.final
		s.mu.Unlock()
	}
	counters.Denials = s.events.Denials(nil)
	return counters, err
}

// Network returns the sandbox's network for reading its rules, asks and
// suggestions, which outlast it. It is nil unless the launch has succeeded.
func (s *Sandbox) Network() *egress.Network {
	s.infoMu.RLock()
	defer s.infoMu.RUnlock()
	return s.rules
}

// UpdatePolicy changes the sandbox's rules, and returns notices about the change.
func (s *Sandbox) UpdatePolicy(ctx context.Context, change egress.Change) ([]string, error) {
	release, err := s.hold(ctx)
	if err != nil {
		return nil, err
	}
	defer release()
	// What narrows the rules must work at any limit.
	if len(change.Allow) > 0 {
		if err := s.checkGrowth(); err != nil {
			return nil, err
		}
	}
	return s.network.Update(ctx, change)
}

// Answer decides the held connections to a host.
func (s *Sandbox) Answer(ctx context.Context, host string, port uint16, approve, always bool) error {
	release, err := s.hold(ctx)
	if err != nil {
		return err
	}
	defer release()
	return s.network.Answer(ctx, host, port, approve, always)
}

// applyOperator brings a running sandbox under the operator's present policy.
// One that is still starting does so itself.
func (s *Sandbox) applyOperator(ctx context.Context) {
	if s.Network() == nil {
		return
	}
	if release, err := s.hold(ctx); err == nil {
		defer release()
		s.setOperator(ctx)
	}
}

func (s *Sandbox) setOperator(ctx context.Context) {
	s.operatorMu.Lock()
	defer s.operatorMu.Unlock()
	network := &s.manager.Config().Network
	if err := errors.Join(s.network.SetOperator(ctx, network.Operator(s.owner.UID, s.owner.GIDs()), network.Proxy), s.reloadRoutes()); err != nil {
		// Running on under rules that the operator has withdrawn would fail open.
		s.manager.log.Error("cannot apply the new policy; ending the sandbox", "sandbox", s.id, "error", err)
		s.end(events.Reloaded, "the operator's new policy could not be applied: "+err.Error())
	}
}

// Dial connects to a port on the sandbox's loopback. The connection is closed,
// and open ends, with the sandbox, with ctx, or at done, which the caller must call.
func (s *Sandbox) Dial(ctx context.Context, port uint16) (conn *net.TCPConn, open context.Context, done func(), err error) {
	release, err := s.hold(ctx)
	if err != nil {
		return nil, nil, nil, err
	}
	defer release()
	open, done = s.bound(ctx)
	if conn, err = s.network.DialLoopback(open, port); err != nil {
		done()
		return nil, nil, nil, err
	}
	idle := s.markBusy()
	context.AfterFunc(open, func() {
		_ = conn.Close()
		idle()
	})
	return conn, open, done, nil
}
