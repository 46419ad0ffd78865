package nft

import (
	"errors"
	"fmt"
	"os"
	"slices"
	"time"

	"github.com/google/nftables"
	"github.com/mdlayher/netlink"
)

const (
	// elementsPerMessage keeps a list within the 16-bit length of a netlink
	// attribute. The library lets a longer one wrap, and the kernel then
	// stores a part of it and reports success.
	elementsPerMessage = 512

	// socketBuffer must hold a whole transaction, which is one datagram. It
	// is a limit, not an allocation.
	socketBuffer = 32 << 20

	// headerSize is the size of struct nfgenmsg, which comes before a message's attributes.
	headerSize = 4

	// These bound the wait for the kernel, which is long for a large batch.
	baseTimeout    = 30 * time.Second
	elementTimeout = 10 * time.Millisecond
)

// A conn is a lasting connection to nftables in one namespace. Closing a
// connection after a deletion waits for an RCU grace period, so one for each
// operation would be many times slower.
type conn struct {
	*encoder
	reader *nftables.Conn
	socket *netlink.Conn
}

func dial(ns Namespace) (*conn, error) {
	c := &conn{encoder: newEncoder()}
	err := inNamespace(ns, func() (err error) {
		c.reader, err = nftables.New(nftables.AsLasting(), nftables.WithSockOptions(func(s *netlink.Conn) error {
			c.socket = s
			return nil
		}))
		return err
	})
	if err != nil {
		return nil, fmt.Errorf("connect to nftables: %w", err)
	}
	err = errors.Join(
		c.socket.SetWriteBuffer(socketBuffer),
		c.socket.SetReadBuffer(socketBuffer),
		c.socket.SetOption(netlink.CapAcknowledge, true),
	)
	if err != nil {
		return nil, errors.Join(fmt.Errorf("configure nftables socket: %w", err), c.close())
	}
	return c, nil
}

func (c *conn) close() error { return c.reader.CloseLasting() }

// A Namespace is a network namespace.
type Namespace interface {
	// Do runs a function on a thread inside the namespace. The netlink libraries' own
	// namespace option would borrow any thread, the main one included.
	Do(func() error) error
}

// inNamespace runs fn in ns. It refuses the host's own namespace, which the table
// would cut off.
func inNamespace(ns Namespace, fn func() error) error {
	return ns.Do(func() error {
		entered, err := os.Stat("/proc/thread-self/ns/net")
		if err != nil {
			return err
		}
		own, err := os.Stat("/proc/self/ns/net")
		if err != nil {
			return err
		}
		if os.SameFile(entered, own) {
			return errors.New("refusing to filter the host's network namespace")
		}
		return fn()
	})
}

// allowTimeFor sets the socket's deadline for a transaction of so many elements.
func (c *conn) allowTimeFor(elements int) error {
	return c.socket.SetDeadline(time.Now().Add(baseTimeout + time.Duration(elements)*elementTimeout))
}

// inMessages queues elements with queue, as many at a time as a message holds.
func inMessages(queue func(*nftables.Set, []nftables.SetElement) error, set *nftables.Set, elements []nftables.SetElement) error {
	for chunk := range slices.Chunk(elements, elementsPerMessage) {
		if err := queue(set, chunk); err != nil {
			return err
		}
	}
	return nil
}
