package nft

import (
	"encoding/binary"
	"errors"
	"fmt"
	"net/netip"

	"github.com/google/nftables"
	"github.com/google/nftables/expr"
	"golang.org/x/sys/unix"

	"github.com/cordon/cordon/internal/model/policy"
)

// An ipVersion is what the rules need to know about IPv4 or IPv6.
type ipVersion struct {
	number              uint32
	nfproto             byte
	addrType            nftables.SetDatatype
	source, destination uint32 // offsets in the IP header
	icmp, echoRequest   byte
}

func ipv4() ipVersion {
	return ipVersion{
		number: 4, nfproto: unix.NFPROTO_IPV4, addrType: nftables.TypeIPAddr,
		source: 12, destination: 16, icmp: unix.IPPROTO_ICMP, echoRequest: 8,
	}
}

func ipv6() ipVersion {
	return ipVersion{
		number: 6, nfproto: unix.NFPROTO_IPV6, addrType: nftables.TypeIP6Addr,
		source: 8, destination: 24, icmp: unix.IPPROTO_ICMPV6, echoRequest: 128,
	}
}

// A family is the sets of one IP version.
type family struct {
	ipVersion
	allowed allowlist
	refused *nftables.Set // address . protocol . port, with counters
	passed  traffic

	// These exist only with Config.Hold.
	waiting *nftables.Set // address . port . the sandbox's port
	held    traffic
}

// A traffic is a counter for each address and direction. It is separate from the
// allowed set, because an element's counter is deleted with the element.
type traffic struct {
	tx, rx *nftables.Set
	// room bounds the addresses: it is a token bucket, and each new address takes a
	// token. It refills at the slowest rate that the kernel accepts for every size.
	room *nftables.NamedObj
}

func newFamily(table *nftables.Table, v ipVersion, config Config) family {
	// Assign set IDs here: the library's own numbering has a data race.
	id := 100 * v.number
	set := func(name string, s nftables.Set) *nftables.Set {
		id++
		s.Table, s.ID, s.Name = table, id, fmt.Sprint(name, v.number)
		return &s
	}
	// These sets are neither sized nor marked dynamic, or the kernel would allocate
	// all their buckets now and scan them every second. Packets can add to them all
	// the same, and room bounds them.
	newTraffic := func(name string) traffic {
		return traffic{
			tx: set(name+"_tx", nftables.Set{KeyType: v.addrType, Counter: true}),
			rx: set(name+"_rx", nftables.Set{KeyType: v.addrType, Counter: true}),
			room: &nftables.NamedObj{
				Table: table, Name: fmt.Sprint(name, "_room", v.number), Type: nftables.ObjTypeLimit,
				Obj: &expr.Limit{Rate: 1, Unit: expr.LimitTimeDay, Burst: uint32(config.MaxAddresses), Over: true},
			},
		}
	}
	f := family{
		ipVersion: v,
		allowed:   newAllowlist(table, v, 0),
		refused:   set("refused", nftables.Set{KeyType: v.destinationType(), Counter: true, Dynamic: true, Size: MaxRefusals}),
		passed:    newTraffic("passed"),
	}
	if config.Hold > 0 {
		flow := nftables.MustConcatSetType(v.addrType, nftables.TypeInetService, nftables.TypeInetService)
		f.waiting = set("waiting", nftables.Set{
			KeyType: flow, Dynamic: true, Size: MaxHeld, HasTimeout: true, Timeout: max(config.Hold, minTimeout),
		})
		f.held = newTraffic("held")
	}
	return f
}

func (v ipVersion) destinationType() nftables.SetDatatype {
	return nftables.MustConcatSetType(v.addrType, nftables.TypeInetProto, nftables.TypeInetService)
}

// addTo queues the creation of the family's sets and objects.
func (f *family) addTo(d *encoder) error {
	d.AddObj(f.passed.room)
	return errors.Join(d.addSets(f.allowed.ranges, f.allowed.hosts, f.refused, f.passed.tx, f.passed.rx), f.addHoldTo(d))
}

// addHoldTo queues the sets and objects that only Config.Hold needs.
func (f *family) addHoldTo(d *encoder) error {
	if f.waiting == nil {
		return nil
	}
	d.AddObj(f.held.room)
	return d.addSets(f.waiting, f.held.tx, f.held.rx)
}

func (d *encoder) addSets(sets ...*nftables.Set) error {
	for _, set := range sets {
		if err := d.AddSet(set, nil); err != nil {
			return err
		}
	}
	return nil
}

func (f *family) has(addr netip.Addr) bool { return addr.BitLen() == 8*int(f.addrType.Bytes) }

// A Destination is where a packet was going.
type Destination struct {
	Addr     netip.Addr
	Protocol policy.Protocol // an IP protocol number, not always TCP or UDP
	Port     uint16
}

// key encodes d for a set, in which each field is padded to four bytes.
func (d Destination) key() []byte {
	return append(d.Addr.AsSlice(), byte(d.Protocol), 0, 0, 0, byte(d.Port>>8), byte(d.Port), 0, 0)
}

func parseDestination(key []byte) (Destination, error) {
	n := max(len(key)-8, 0)
	addr, ok := netip.AddrFromSlice(key[:n])
	if !ok {
		return Destination{}, fmt.Errorf("the kernel returned a key of %d bytes", len(key))
	}
	return Destination{addr, policy.Protocol(key[n]), binary.BigEndian.Uint16(key[n+4:])}, nil
}
