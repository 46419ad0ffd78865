package egress

import (
	"errors"
	"fmt"
	"log/slog"
	"net/netip"
	"os"
	"time"

	"github.com/cordon/cordon/internal/child/gateway"
	"github.com/cordon/cordon/internal/model/policy"
	"github.com/cordon/cordon/internal/nft"
	"github.com/cordon/cordon/internal/process/keeper"
)

// keptFormat numbers the entries below, and the names of the firewall's sets.
// Later releases adopt them: add fields, and change none.
const keptFormat = 1

// The entries of a network's bucket. Those that end in a slash are tables, with an
// entry for each item. Counters are not among them: they stay in the kernel.
const (
	keptNetwork    = "network"    // keptBase, with the listeners that last
	keptPorts      = "port/"      // the port, with its loopback listeners
	keptRules      = "rules"      // keptRuleset
	keptNames      = "name/"      // the name, in the order of the stand-ins
	keptMeter      = "meter"      // only its descriptor
	keptSlots      = "slot/"      // the account, in the order of the meter's slots
	keptGateway    = "gateway"    // the process, with a keptChild
	keptRefusals   = "refusals"   // keptDrain
	keptUnrouted   = "unrouted"   // keptDrain, of the sink
	keptAdmitted   = "admitted/"  // keptTarget
	keptRejected   = "rejected/"  // keptTarget
	keptTried      = "tried/"     // keptAttempt
	keptPrivate    = "private/"   // an address that Suggest would grant
	keptIncomplete = "incomplete" // true, once the last two have missed something
)

type keptVersion struct {
	Version int `json:"version"`
}

type keptChild struct {
	keptVersion
	// TakesUpstreams is set for a gateway that obeys gateway.Order.Upstreams. Any
	// other goes by Fixed for life.
	TakesUpstreams bool               `json:"takesUpstreams,omitempty"`
	Fixed          *gateway.Upstreams `json:"fixed,omitempty"`
}

type keptBase struct {
	keptVersion
	// Services has one for each descriptor.
	Services []gateway.Service `json:"services"`
}

type keptRuleset struct {
	Mode    policy.Mode    `json:"mode"`
	Allow   []keptGrant    `json:"allow,omitempty"`
	Deny    []policy.Rule  `json:"deny,omitempty"`
	Private []netip.Prefix `json:"private,omitempty"`
	// The operator's lists only tell whether today's are news.
	Floor        []policy.Rule `json:"floor,omitempty"`
	OperatorDeny []policy.Rule `json:"operatorDeny,omitempty"`
}

type keptGrant struct {
	Rule    policy.Rule `json:"rule"`
	Expires time.Time   `json:"expires,omitzero"`
}

type keptDrain struct {
	Recorded uint64       `json:"recorded"`
	Firewall nft.Progress `json:"firewall"`
}

type keptTarget struct {
	Name     string     `json:"name,omitempty"`
	Addr     netip.Addr `json:"addr,omitzero"`
	Protocol uint8      `json:"protocol,omitempty"`
	Port     uint16     `json:"port,omitempty"`
}

type keptAttempt struct {
	keptTarget
	Barred string `json:"barred,omitempty"`
}

func keptTargetOf(t policy.Target) keptTarget {
	return keptTarget{t.Name, t.Addr, uint8(t.Protocol), t.Port}
}

func (k keptTarget) target() policy.Target {
	return policy.Target{Name: k.Name, Addr: k.Addr, Protocol: policy.Protocol(k.Protocol), Port: k.Port}
}

// numbered names an item so that the order of text is that of the numbers.
func numbered(table string, i int) string { return fmt.Sprintf("%s%05d", table, i) }

func targetName(table string, t policy.Target) string {
	return fmt.Sprintf("%s%s %d %d", table, t.Host(), t.Protocol, t.Port)
}

// The zero bucket keeps nothing.
type bucket struct {
	*keeper.Bucket
	log *slog.Logger
}

// note puts an entry that has no descriptor, which only a bug can make fail.
func (s bucket) note(name string, value any) {
	if err := s.Put(name, value); err != nil {
		s.log.Error("the next supervisor will lack a part of the network's state", "error", err)
	}
}

// Keep lets the network outlast the supervisor, for Adopt. It comes between
// Attach and Serve.
func (n *Network) Keep() error {
	n.mu.Lock()
	defer n.mu.Unlock()
	if err := n.usable(); err != nil {
		return err
	}
	n.useBucket()
	return n.keepAll()
}

func (n *Network) useBucket() {
	n.bucket = bucket{n.cfg.Bucket, n.cfg.Log}
	n.history.bucket = n.bucket
}

// keepAll, like the rest of this file, needs n.mu held.
func (n *Network) keepAll() error {
	base := keptBase{keptVersion: keptVersion{keptFormat}}
	var files []*os.File
	errs := []error{n.keepRules(n.rules)}
	for _, l := range n.listeners {
		if l.Service == gateway.ServeLoopback {
			errs = append(errs, n.keepPort(l.Port))
		} else {
			base.Services, files = append(base.Services, l.Service), append(files, l.file)
		}
	}
	return errors.Join(append(errs, n.bucket.Put(keptNetwork, base, files...))...)
}

func (n *Network) keepRules(s *ruleset) error {
	kept := keptRuleset{Mode: s.mode, Deny: s.deny, Private: s.private, Floor: s.operator.Floor, OperatorDeny: s.operator.Deny}
	for _, g := range s.allow {
		kept.Allow = append(kept.Allow, keptGrant{g.rule, g.expires})
	}
	return n.bucket.Put(keptRules, kept)
}

func (n *Network) keepPort(port uint16) error {
	var files []*os.File
	for _, l := range n.listeners {
		if l.Service == gateway.ServeLoopback && l.Port == port {
			files = append(files, l.file)
		}
	}
	if len(files) == 0 {
		return nil
	}
	return n.bucket.Put(numbered(keptPorts, int(port)), port, files...)
}
