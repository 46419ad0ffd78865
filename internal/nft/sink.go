package nft

import (
	"errors"
	"fmt"
	"net/netip"
	"sync"

	"github.com/google/nftables"
	"github.com/google/nftables/expr"
	"golang.org/x/sys/unix"
)

// A Refuser is a table that refuses packets and keeps a record of them.
type Refuser interface {
	Refused() (Count, error)
	DrainRefusals() ([]Refusal, error)
	Progress() Progress
	Notifier() (*Notifier, error)
	Close() error
}

// A SinkTemplate makes sinks. A sink is a table in the sandbox's own namespace that
// refuses and records packets sent over the loopback to an address that is not the
// sandbox's. netns.RouteToSink sends every packet with no other route that way.
//
// Nothing can leave over a loopback, so a sink confines nothing. It is there so that
// such an attempt is reported. It is safe for concurrent use.
type SinkTemplate struct{ batch func() (batch, error) }

// NewSinkTemplate returns a template whose sinks let the local addresses pass. If local
// has no address of an IP version, that version is not filtered.
func NewSinkTemplate(local []netip.Prefix) *SinkTemplate {
	return &SinkTemplate{sync.OnceValues(func() (batch, error) {
		d := newEncoder()
		if err := newSinkTable(nil).addSinkTo(d, local); err != nil {
			return nil, err
		}
		return d.finish()
	})}
}

// Install creates the sink in ns, or takes over the one that is there and goes on
// from progress. The caller keeps ns open until Close.
func (b *SinkTemplate) Install(ns Namespace, progress Progress) (Refuser, error) {
	t := newSinkTable(ns)
	t.progress = progress
	transaction, err := b.batch()
	if err == nil {
		err = t.do(func(c *conn) error { return c.commit(transaction) })
	}
	if err != nil && !errors.Is(err, unix.EEXIST) {
		return nil, fmt.Errorf("create the record of unrouted packets: %w", err)
	}
	return &sink{Table: t}, nil
}

// A sink is seldom read, so it keeps no netlink connection open, and Refused makes none
// until the notifier has fired. Call Notifier before any other method.
type sink struct {
	*Table
	notifier *Notifier
}

func (s *sink) Notifier() (_ *Notifier, err error) {
	defer s.disconnect()
	s.notifier, err = s.Table.Notifier()
	return s.notifier, err
}

func (s *sink) Refused() (Count, error) {
	if !s.notifier.hasFired() {
		return Count{}, nil
	}
	defer s.disconnect()
	return s.Table.Refused()
}

func (s *sink) DrainRefusals() ([]Refusal, error) {
	defer s.disconnect()
	return s.Table.DrainRefusals()
}

func (s *sink) disconnect() {
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.conn != nil {
		_ = s.conn.close() // nothing is pending
		s.conn = nil
	}
}

// newSinkTable returns a Table whose only sets are those that record refusals.
func newSinkTable(ns Namespace) *Table {
	table := &nftables.Table{Family: nftables.TableFamilyINet, Name: "cordon_sink"}
	t := &Table{ns: ns, table: table}
	for _, v := range []ipVersion{ipv4(), ipv6()} {
		t.families = append(t.families, family{ipVersion: v, refused: newFamily(table, v, Config{}).refused})
	}
	return t
}

func (t *Table) addSinkTo(d *encoder, local []netip.Prefix) error {
	d.CreateTable(t.table)
	d.AddObj(t.refusedTotal())
	d.AddChain(&nftables.Chain{
		Table: t.table, Name: chainOutput, Type: nftables.ChainTypeFilter,
		Hooknum: nftables.ChainHookOutput, Priority: nftables.ChainPriorityFilter,
	})
	d.AddChain(&nftables.Chain{Table: t.table, Name: chainRefuse})
	rules := []rule{newRule(chainOutput, notLoopback(expr.MetaKeyOIF), accept())}
	for _, f := range t.families {
		if err := d.addSets(f.refused); err != nil {
			return err
		}
		var foreign step
		for _, p := range local {
			if f.has(p.Addr()) {
				foreign = append(append(foreign, f.outbound().address...), outside(p)...)
			}
		}
		if foreign != nil {
			rules = append(rules,
				f.rule(chainOutput, foreign, goTo(chainRefuse)),
				f.rule(chainRefuse, protocolIsNot(f.icmp), f.outbound().destination, add(f.refused)))
		}
	}
	// Only TCP needs a reject: in the output hook, a drop fails the call that sent the datagram.
	for _, r := range append(rules,
		newRule(chainRefuse, countIn(refusedTotalName), notify()),
		newRule(chainRefuse, protocol(unix.IPPROTO_TCP), reject(unix.NFT_REJECT_TCP_RST, 0)),
		newRule(chainRefuse, drop()),
	) {
		d.AddRule(r.in(t.table))
	}
	return nil
}
