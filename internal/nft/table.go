// Package nft is a sandbox's firewall: one nftables table in its outer network
// namespace, which diverts allowed packets to the gateway, refuses all others
// at once, and counts both.
//
// The table keeps no connection state. Every packet is checked, so a span that
// is removed or expires closes to open connections too.
//
// The package runs as root, with CAP_SYS_ADMIN and CAP_NET_ADMIN. It never sees
// a packet, and never acts in the process's own namespace.
package nft

import (
	"cmp"
	"errors"
	"fmt"
	"net/netip"
	"os"
	"sync"
	"time"

	"github.com/google/nftables"
)

const (
	// DefaultMaxAddresses is the default of Config.MaxAddresses.
	DefaultMaxAddresses = 16384
	// maxSetSize is the kernel's bound on a set that packets fill.
	maxSetSize = 65535
	// MaxRefusals is how many destinations of each address family the record
	// of refusals holds. After DrainRefusals at least half of it is free.
	MaxRefusals = 256
	// MaxHeld is how many connections of each family can be held at once.
	MaxHeld = 256
)

// Config is what a table is made from.
type Config struct {
	// Port is where the gateway's transparent TCP and UDP sockets are bound.
	// While they are not open, everything is refused.
	Port uint16

	// MaxAddresses is how many addresses of each family can be counted. After that, new
	// addresses are refused, except for one more each day. Zero means DefaultMaxAddresses; the
	// most is 65,535.
	MaxAddresses int

	// Hold, if not zero, diverts new TCP connections to unlisted addresses to the gateway
	// instead of refusing them. Such a connection is cut after this long, unless a span allows
	// it by then. The gateway must not relay it until a span does. Held reports its traffic.
	Hold time.Duration

	// StandIns are never held, since only a lookup can give them a meaning.
	// Hold requires it.
	StandIns netip.Prefix

	// LogSYNs sends each SYN for the gateway to the namespace's SYN log instead. Its listener gets only
	// those that the gateway sends again, over the loopback.
	LogSYNs bool
	// LogRefusedSYNs does the same for refused ones, up to a rate, and leaves their resets to the gateway.
	LogRefusedSYNs bool
}

func (c Config) validate() error {
	switch {
	case c.Port == 0:
		return errors.New("no gateway port")
	case c.MaxAddresses < 0 || c.MaxAddresses > maxSetSize:
		return fmt.Errorf("cannot count %d addresses; the most is %d", c.MaxAddresses, maxSetSize)
	case c.Hold < 0:
		return fmt.Errorf("cannot hold connections for %s", c.Hold)
	case c.Hold > 0 && (!c.StandIns.IsValid() || !c.StandIns.Addr().Is4()):
		return errors.New("holding connections needs the IPv4 stand-in range")
	}
	return nil
}

// A Table is the firewall of one sandbox. It holds one descriptor, and is safe
// for concurrent use.
type Table struct {
	ns     Namespace
	config Config
	table  *nftables.Table

	mu       sync.Mutex
	conn     *conn // nil after an error, until the next operation
	closed   bool
	families []family // IPv4, then IPv6 once it is needed

	stored     []entry // what the allowed sets hold
	dirty      bool    // an update failed, perhaps after the kernel had applied it
	generation int     // of the newest allowed sets

	expected Layout // as it was installed
	progress Progress
}

func newTable(ns Namespace, config Config, allow []Element) (*Table, plan, error) {
	config.MaxAddresses = cmp.Or(config.MaxAddresses, DefaultMaxAddresses)
	p, err := newPlan(nil, nil, allow, time.Now())
	if err := errors.Join(err, config.validate()); err != nil {
		return nil, plan{}, err
	}
	table := &nftables.Table{Family: nftables.TableFamilyINet, Name: "cordon"}
	return &Table{ns: ns, config: config, table: table, stored: p.result, families: []family{newFamily(table, ipv4(), config)}}, p, nil
}

// addTo queues the creation of the table.
func (t *Table) addTo(d *encoder) error {
	d.CreateTable(t.table)
	d.AddObj(t.refusedTotal())
	for _, chain := range chains(t.table) {
		d.AddChain(chain)
	}
	for _, f := range t.families {
		if err := f.addTo(d); err != nil {
			return err
		}
	}
	t.addRules(d, t.families, t.config)
	return nil
}

// EnableIPv6 installs the IPv6 sets and rules, as the first IPv6 element does.
// Until then IPv6 is refused and counted in the total, but neither recorded nor
// held; leaving it out makes a table cheaper.
func (t *Table) EnableIPv6() error {
	if err := t.do(t.enableIPv6); err != nil {
		return fmt.Errorf("filter IPv6: %w", err)
	}
	return nil
}

// HasIPv6 reports whether the IPv6 sets and rules are installed.
func (t *Table) HasIPv6() bool {
	t.mu.Lock()
	defer t.mu.Unlock()
	return len(t.families) > 1
}

func (t *Table) enableIPv6(c *conn) error {
	if len(t.families) > 1 {
		return nil
	}
	return t.extend(c, t.config)
}

// EnableHold sets Config.Hold and Config.StandIns of a table that was made
// without them, and enables IPv6, whose literals could not be held otherwise.
func (t *Table) EnableHold(hold time.Duration, standIns netip.Prefix) error {
	err := t.do(func(c *conn) error {
		config := t.config
		config.Hold, config.StandIns = hold, standIns
		if err := config.validate(); err != nil {
			return err
		}
		return t.extend(c, config)
	})
	if err != nil {
		return fmt.Errorf("hold connections: %w", err)
	}
	return nil
}

// EnableLogRefusedSYNs sets Config.LogRefusedSYNs of a table that was made without it.
func (t *Table) EnableLogRefusedSYNs() error {
	err := t.do(func(c *conn) error {
		config := t.config
		config.LogRefusedSYNs = true
		return t.trackLayout(c, func() error { return t.replaceRules(c, t.families, config) })
	})
	if err != nil {
		return fmt.Errorf("log refused connections: %w", err)
	}
	return nil
}

// extend installs the sets that the table lacks for IPv4 and IPv6 under config, and
// replaces the rules.
func (t *Table) extend(c *conn, config Config) error {
	both := []family{newFamily(t.table, ipv4(), config), newFamily(t.table, ipv6(), config)}
	return t.trackLayout(c, func() error {
		for i := range both {
			add := both[i].addTo
			if i < len(t.families) {
				if both[i].allowed = t.families[i].allowed; t.families[i].waiting != nil {
					continue
				}
				add = both[i].addHoldTo
			}
			if err := add(c.encoder); err != nil {
				return err
			}
		}
		return t.replaceRules(c, both, config)
	})
}

// replaceRules commits what is queued, together with the rules for families and config.
func (t *Table) replaceRules(c *conn, families []family, config Config) error {
	c.FlushTable(t.table)
	t.addRules(c.encoder, families, config)
	if err := c.Flush(); err != nil {
		return err
	}
	t.families, t.config = families, config
	return nil
}

// addRules queues every rule. All state is in sets and named objects, so the rules can be
// flushed and added again in any transaction.
func (t *Table) addRules(d *encoder, families []family, config Config) {
	var rules []rule
	for _, f := range families {
		rules = append(rules, f.rules(config)...)
	}
	for _, r := range append(rules, commonRules(config)...) {
		d.AddRule(r.in(t.table))
	}
}

// do runs one operation with the table locked. After an error the socket may
// hold unread answers and the library unsent messages, so the connection is
// discarded.
func (t *Table) do(op func(*conn) error) (err error) {
	t.mu.Lock()
	defer t.mu.Unlock()
	if t.closed {
		return os.ErrClosed
	}
	if t.conn == nil {
		if t.conn, err = dial(t.ns); err != nil {
			return err
		}
	}
	if err = t.conn.allowTimeFor(0); err == nil {
		err = op(t.conn)
	}
	if err != nil {
		err = errors.Join(err, t.conn.close())
		t.conn = nil
	}
	return err
}

// Close releases the table's descriptor. The rules stay in force for as long as
// the namespace lasts. Closing twice is harmless.
func (t *Table) Close() error {
	t.mu.Lock()
	defer t.mu.Unlock()
	c := t.conn
	t.conn, t.closed = nil, true
	t.families, t.stored, t.expected, t.progress = nil, nil, nil, Progress{}
	if c == nil {
		return nil
	}
	return c.close()
}
