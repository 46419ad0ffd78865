package nft

import (
	"encoding/binary"
	"errors"
	"fmt"
	"net/netip"

	"github.com/google/nftables"
	"github.com/google/nftables/expr"
	"github.com/mdlayher/netlink"
)

const (
	synGroup = 2
	// synBytes holds the longest IPv4 and TCP headers.
	synBytes = 120
	// synBuffer holds a burst of as many SYNs as a sandbox may have connections. It is a limit, not an allocation.
	synBuffer = 4 << 20
	// refusedSYNRate is how many refused SYNs are logged in a second. The kernel resets the others itself.
	refusedSYNRate = 20
)

// OpenSYNLog opens the socket at which the logged SYNs of ns arrive. It is for the gateway to
// read, and the caller closes it. A namespace can have only one.
func OpenSYNLog(ns Namespace) (*netlink.Conn, error) {
	socket, err := openLog(ns, synGroup, synBytes)
	if err != nil {
		return nil, fmt.Errorf("open the log of connections: %w", err)
	}
	if err := socket.SetReadBuffer(synBuffer); err != nil {
		return nil, errors.Join(fmt.Errorf("size the log of connections: %w", err), socket.Close())
	}
	return socket, nil
}

// LogLoopbackSYNs does for some ports of a sandbox's 127.0.0.1 and ::1 what Config.LogSYNs does in the
// outer namespace. It replaces the ports of an earlier call. A SYN that has the mark passes.
func LogLoopbackSYNs(ns Namespace, ports []uint16, mark uint32) error {
	t := &Table{ns: ns, table: &nftables.Table{Family: nftables.TableFamilyINet, Name: "cordon_loopback"}}
	err := t.do(func(c *conn) error {
		set := &nftables.Set{Table: t.table, ID: 1, Name: "ports", KeyType: nftables.TypeInetService}
		c.AddTable(t.table)
		c.AddChain(&nftables.Chain{
			Table: t.table, Name: chainInput, Type: nftables.ChainTypeFilter,
			Hooknum: nftables.ChainHookInput, Priority: nftables.ChainPriorityFilter,
		})
		if err := c.addSets(set); err != nil {
			return err
		}
		c.FlushTable(t.table)
		c.FlushSet(set)
		for v, local := range map[ipVersion]netip.Addr{ipv4(): netip.AddrFrom4([4]byte{127, 0, 0, 1}), ipv6(): netip.IPv6Loopback()} {
			f := family{ipVersion: v}
			c.AddRule(f.rule(chainInput, isSYN(),
				step{transport(reg, offsetDestinationPort, 2)}, in(set),
				f.outbound().address, step{&expr.Cmp{Op: expr.CmpOpEq, Register: reg, Data: local.AsSlice()}},
				meta(expr.MetaKeyMARK, expr.CmpOpNeq, binary.NativeEndian.AppendUint32(nil, mark)...),
				logSYN(), drop()).in(t.table))
		}
		elements := make([]nftables.SetElement, len(ports))
		for i, port := range ports {
			elements[i].Key = binary.BigEndian.AppendUint16(nil, port)
		}
		if err := inMessages(c.SetAddElements, set, elements); err != nil {
			return err
		}
		return c.Flush()
	})
	if err := errors.Join(err, t.Close()); err != nil {
		return fmt.Errorf("log the connections to loopback ports: %w", err)
	}
	return nil
}
