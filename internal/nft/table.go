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

// Config is what is fixed for a table's life.
type Config struct {
	// Port is where the gateway's transparent TCP and UDP sockets are bound.
	// While they are not open, everything is refused.
	Port uint16

	// MaxAddresses is how many addresses of each family can be counted. Past
	// it, new addresses are refused, but for one more each day. Zero means
	// DefaultMaxAddresses; the most is 65,535.
	MaxAddresses int

	// Hold, if not zero, diverts new TCP connections to unlisted addresses to
	// the gateway instead of refusing them. Unless a span has come to allow
	// it, such a connection is cut after this long. The gateway must not relay
	// it before then. Its traffic is reported by Held.
	Hold time.Duration

	// StandIns are never held, since only a lookup can give them a meaning.
	// Hold requires it.
	StandIns netip.Prefix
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
	ns     *os.File
	config Config
	table  *nftables.Table

	mu       sync.Mutex
	conn     *conn // nil after an error, until the next operation
	closed   bool
	v4, v6   *family // v6 is nil until it is needed
	reported map[Destination]Count
	drained  Count // the refused total when the record was last read
}

// Create installs the table in the network namespace ns, in one transaction,
// with the given elements allowed. The caller keeps ns open until Close.
func Create(ns *os.File, config Config, allow []Element) (*Table, error) {
	config.MaxAddresses = cmp.Or(config.MaxAddresses, DefaultMaxAddresses)
	if err := errors.Join(config.validate(), validate(allow), refuseOwnNamespace(ns)); err != nil {
		return nil, fmt.Errorf("create firewall: %w", err)
	}
	table := &nftables.Table{Family: nftables.TableFamilyINet, Name: "cordon"}
	t := &Table{ns: ns, config: config, table: table, v4: newFamily(table, ipv4(), config)}
	err := t.do(len(allow), func(c *conn) error {
		c.CreateTable(table)
		c.AddObj(t.refusedTotal())
		for _, chain := range chains(table) {
			c.AddChain(chain)
		}
		for _, r := range commonRules() {
			c.AddRule(r.in(table))
		}
		if err := t.install(c, t.v4); err != nil {
			return err
		}
		return t.commit(c, allow, false)
	})
	if err != nil {
		return nil, fmt.Errorf("create firewall: %w", err)
	}
	return t, nil
}

// refuseOwnNamespace guards the host, which this table would cut off.
func refuseOwnNamespace(ns *os.File) error {
	given, err := ns.Stat()
	if err != nil {
		return fmt.Errorf("network namespace: %w", err)
	}
	own, err := os.Stat("/proc/self/ns/net")
	if err != nil {
		return err
	}
	if os.SameFile(given, own) {
		return errors.New("refusing to filter the host's network namespace")
	}
	return nil
}

// EnableIPv6 installs the IPv6 sets and rules, as the first IPv6 element does.
// Until then IPv6 is refused and counted in the total, but neither recorded nor
// held; leaving it out nearly halves the cost of Create.
func (t *Table) EnableIPv6() error {
	if err := t.do(0, func(c *conn) error { return t.commit(c, nil, true) }); err != nil {
		return fmt.Errorf("filter IPv6: %w", err)
	}
	return nil
}

// install queues a family's sets, and its rules ahead of the common ones.
func (t *Table) install(c *conn, f *family) error {
	for _, set := range f.sets() {
		if err := c.AddSet(set, nil); err != nil {
			return err
		}
	}
	rules := f.rules(t.config)
	for i := range rules {
		c.InsertRule(rules[len(rules)-1-i].in(t.table))
	}
	return nil
}

// families returns those that are installed. The caller holds t.mu.
func (t *Table) families() []*family {
	if t.v6 == nil {
		return []*family{t.v4}
	}
	return []*family{t.v4, t.v6}
}

// do runs one operation, on about so many elements, with the table locked.
// After an error the socket may hold unread answers and the library unsent
// messages, so the connection is discarded.
func (t *Table) do(elements int, op func(*conn) error) (err error) {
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
	if err = t.conn.allowTimeFor(elements); err == nil {
		err = op(t.conn)
	}
	if err != nil {
		err = errors.Join(err, t.conn.CloseLasting())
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
	if c == nil {
		return nil
	}
	return c.CloseLasting()
}
