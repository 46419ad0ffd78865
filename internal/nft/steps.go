package nft

import (
	"encoding/binary"
	"net"
	"net/netip"
	"slices"
	"time"

	"github.com/google/nftables"
	"github.com/google/nftables/expr"
	"golang.org/x/sys/unix"
)

// A step is one match or action of a rule. A step that uses a set takes the key
// that the step before it loaded.
type step = []expr.Any

// reg is the register at which every key and value starts. A longer key continues in the
// following registers, of four bytes each.
const reg = unix.NFT_REG32_00

// Offsets in the TCP and UDP headers, and TCP's flags.
const (
	offsetSourcePort      = 0
	offsetDestinationPort = 2
	offsetTCPFlags        = 13

	flagSYN = 0x02
	flagRST = 0x04
	flagACK = 0x10
)

// keys are the steps that load set keys for a packet's remote end: the destination of an
// outbound packet, or the source of an inbound one.
type keys struct {
	address     step
	destination step // address . protocol . port
	everyPort   step // address . protocol . everyPort
	flow        step // address . port . the sandbox's port
	hasPort     step // matches unless the port is 0
}

func (v ipVersion) outbound() keys {
	return v.keys(v.destination, offsetDestinationPort, offsetSourcePort)
}

func (v ipVersion) inbound() keys {
	return v.keys(v.source, offsetSourcePort, offsetDestinationPort)
}

func (v ipVersion) keys(remoteAddr, remotePort, sandboxPort uint32) keys {
	addr := &expr.Payload{DestRegister: reg, Base: expr.PayloadBaseNetworkHeader, Offset: remoteAddr, Len: v.addrType.Bytes}
	next := reg + v.addrType.Bytes/4
	proto := &expr.Meta{Key: expr.MetaKeyL4PROTO, Register: next}
	return keys{
		everyPort:   step{addr, proto, &expr.Immediate{Register: next + 1, Data: make([]byte, 4)}},
		hasPort:     step{transport(reg, remotePort, 2), &expr.Cmp{Op: expr.CmpOpNeq, Register: reg, Data: make([]byte, 2)}},
		address:     step{addr},
		destination: step{addr, proto, transport(next+1, remotePort, 2)},
		flow:        step{addr, transport(next, remotePort, 2), transport(next+1, sandboxPort, 2)},
	}
}

func transport(register, offset, length uint32) expr.Any {
	return &expr.Payload{DestRegister: register, Base: expr.PayloadBaseTransportHeader, Offset: offset, Len: length}
}

func meta(key expr.MetaKey, op expr.CmpOp, value ...byte) step {
	return step{&expr.Meta{Key: key, Register: reg}, &expr.Cmp{Op: op, Register: reg, Data: value}}
}

func masked(mask []byte, op expr.CmpOp, value []byte) step {
	return step{
		&expr.Bitwise{SourceRegister: reg, DestRegister: reg, Len: uint32(len(mask)), Mask: mask, Xor: make([]byte, len(mask))},
		&expr.Cmp{Op: op, Register: reg, Data: value},
	}
}

func protocol(p byte) step      { return meta(expr.MetaKeyL4PROTO, expr.CmpOpEq, p) }
func protocolIsNot(p byte) step { return meta(expr.MetaKeyL4PROTO, expr.CmpOpNeq, p) }

const loopbackIndex = 1

func isLoopback(direction expr.MetaKey) step {
	return meta(direction, expr.CmpOpEq, binary.NativeEndian.AppendUint32(nil, loopbackIndex)...)
}

// notLoopback matches the link to the sandbox, the only other interface.
func notLoopback(direction expr.MetaKey) step {
	return meta(direction, expr.CmpOpNeq, binary.NativeEndian.AppendUint32(nil, loopbackIndex)...)
}

func icmpTypeIsNot(icmpType byte) step {
	return step{transport(reg, 0, 1), &expr.Cmp{Op: expr.CmpOpNeq, Register: reg, Data: []byte{icmpType}}}
}

func tcpFlags(mask, want byte) step {
	return slices.Concat(protocol(unix.IPPROTO_TCP), step{transport(reg, offsetTCPFlags, 1)},
		masked([]byte{mask}, expr.CmpOpEq, []byte{want}))
}

func isSYN() step { return tcpFlags(flagSYN|flagACK|flagRST, flagSYN) }

func outside(p netip.Prefix) step {
	return masked(net.CIDRMask(p.Bits(), p.Addr().BitLen()), expr.CmpOpNeq, p.Masked().Addr().AsSlice())
}

// in matches if the key is in a set. The set must have no counters, as a match would
// count.
func in(set *nftables.Set) step {
	return step{&expr.Lookup{SourceRegister: reg, SetName: set.Name, SetID: set.ID}}
}

func notIn(set *nftables.Set) step {
	return step{&expr.Lookup{SourceRegister: reg, SetName: set.Name, SetID: set.ID, Invert: true}}
}

// add puts the key in a set, and counts the packet there if the set has
// counters. It does not match if there is no room.
func add(set *nftables.Set) step {
	return step{&expr.Dynset{SrcRegKey: reg, SetName: set.Name, SetID: set.ID, Operation: unix.NFT_DYNSET_OP_ADD}}
}

func remove(set *nftables.Set) step {
	const opDelete = 2 // NFT_DYNSET_OP_DELETE
	return step{&expr.Dynset{SrcRegKey: reg, SetName: set.Name, SetID: set.ID, Operation: opDelete}}
}

func countIn(counter string) step {
	return step{&expr.Objref{Type: unix.NFT_OBJECT_COUNTER, Name: counter}}
}

// noRoomIn takes a token for a new address, and matches if there was none.
func noRoomIn(l traffic) step {
	return step{&expr.Objref{Type: unix.NFT_OBJECT_LIMIT, Name: l.room.Name}}
}

// notify sends the Notifier a message, at most once in each notifyInterval.
func notify() step {
	return slices.Concat(atMost(uint64(time.Second/notifyInterval), 1), logTo(notifyGroup))
}

func logSYN() step { return logTo(synGroup) }

// logTo sends the packet to an nflog group, without waiting for more.
func logTo(group uint16) step {
	return step{&expr.Log{Key: 1<<unix.NFTA_LOG_GROUP | 1<<unix.NFTA_LOG_QTHRESHOLD, Group: group, QThreshold: 1}}
}

// atMost matches so many packets a second.
func atMost(rate uint64, burst uint32) step {
	return step{&expr.Limit{Type: expr.LimitTypePkts, Rate: rate, Unit: expr.LimitTimeSecond, Burst: burst}}
}

// divert hands the packet to the gateway, and does not match if the gateway has
// no transparent socket for it.
func (v ipVersion) divert(port uint16) step {
	return step{
		&expr.Immediate{Register: reg, Data: binary.BigEndian.AppendUint16(nil, port)},
		&expr.TProxy{Family: v.nfproto, RegPort: reg},
	}
}

func reject(kind uint32, code uint8) step { return step{&expr.Reject{Type: kind, Code: code}} }

func accept() step           { return step{&expr.Verdict{Kind: expr.VerdictAccept}} }
func drop() step             { return step{&expr.Verdict{Kind: expr.VerdictDrop}} }
func goTo(chain string) step { return step{&expr.Verdict{Kind: expr.VerdictGoto, Chain: chain}} }
