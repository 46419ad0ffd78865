package egress

import (
	"errors"
	"fmt"

	"github.com/cordon/cordon/internal/model/errdefs"
	"github.com/cordon/cordon/internal/model/policy"
	"github.com/cordon/cordon/internal/netns"
)

// checkFits refuses allow rules that collide with the sandbox's broker port or
// stand-in range.
func (n *Network) checkFits(p *policy.Policy) error {
	if n.cfg.Broker != nil && asksForLoopback(p, BrokerPort) {
		return invalidAllow("port %d of localhost is the broker's inside this sandbox; use another port", BrokerPort)
	}
	return p.CheckStandIns(n.cfg.StandIns)
}

// asksForLoopback reports whether one of the sandbox's own rules opens a loopback
// port. The operator's floor does not count, since the caller cannot remove it.
func asksForLoopback(p *policy.Policy, port uint16) bool {
	return p.Decide(policy.Target{Name: policy.Localhost, Protocol: policy.TCP, Port: port}).Source == policy.SourceAllow
}

func invalidAllow(format string, args ...any) error {
	return &policy.Error{Field: policy.FieldAllow, Index: -1, Message: fmt.Sprintf(format, args...)}
}

// requestError gives an error its class, and its field under prefix.
func requestError(prefix string, err error) error {
	if errors.Is(err, netns.ErrNoIPv6) {
		return errdefs.New(errdefs.HostUnsupported, prefix+string(policy.FieldAllow), "%w", netns.ErrNoIPv6)
	}
	e, ok := errors.AsType[*policy.Error](err)
	if !ok {
		return err
	}
	reason, field := errdefs.InvalidArgument, prefix+string(e.Field)
	if e.Forbidden {
		reason = errdefs.PolicyConflict
	} else if e.TooMany {
		reason = errdefs.QuotaExceeded
	}
	if e.Index >= 0 {
		field += fmt.Sprintf("[%d]", e.Index)
	}
	return errdefs.New(reason, field, "%s", e.Message)
}
