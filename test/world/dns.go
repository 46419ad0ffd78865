package world

import (
	"encoding/binary"
	"io"
	"math"
	"net"
	"net/netip"

	"golang.org/x/net/dns/dnsmessage"
)

const (
	// maxUDPReply is the limit of a server without EDNS. A test can exceed it,
	// with some forty addresses, to send a client to TCP.
	maxUDPReply = 512
	// maxAliases ends a loop of CNAMEs.
	maxAliases = 16
)

// record is a name's entry in the zone: an alias, or else its addresses and other records.
type record struct {
	alias     *dnsmessage.Name
	addresses []netip.Addr
	others    []dnsmessage.ResourceBody
	ttl       uint32
}

// SetAddresses makes name, which may be a wildcard such as "*.a.test", resolve
// to the given addresses; with none, it exists but has no address. Answers have
// a TTL of zero. It panics if an address is malformed.
func (w *World) SetAddresses(name string, addresses ...string) (undo func()) {
	return w.SetCacheable(name, 0, addresses...)
}

// SetCacheable is SetAddresses with a TTL in seconds, as real names have.
func (w *World) SetCacheable(name string, ttl uint32, addresses ...string) (undo func()) {
	r := record{ttl: ttl}
	for _, address := range addresses {
		r.addresses = append(r.addresses, netip.MustParseAddr(address))
	}
	return w.zone.set(name, &r)
}

// SetRecords gives name SRV, TXT and MX records, and no address.
func (w *World) SetRecords(name string, records ...dnsmessage.ResourceBody) (undo func()) {
	return w.zone.set(name, &record{others: records})
}

// SetCNAME makes name an alias of target. It panics if target is too long.
func (w *World) SetCNAME(name, target string) (undo func()) {
	alias := dnsmessage.MustNewName(canonical(target) + ".")
	return w.zone.set(name, &record{alias: &alias})
}

// RemoveName takes name out of the zone. A wildcard that covers the name still answers
// for it.
func (w *World) RemoveName(name string) (undo func()) {
	return w.zone.set(name, nil)
}

func (w *World) answerDatagram(query []byte) []byte {
	return w.answerQuery(query, "udp", maxUDPReply)
}

func (w *World) answerStream(conn net.Conn) {
	for {
		var size uint16
		if binary.Read(conn, binary.BigEndian, &size) != nil {
			return
		}
		query := make([]byte, size)
		if _, err := io.ReadFull(conn, query); err != nil {
			return
		}
		reply := w.answerQuery(query, "tcp", math.MaxUint16)
		if reply == nil {
			return
		}
		framed := append(binary.BigEndian.AppendUint16(nil, uint16(len(reply))), reply...)
		if _, err := conn.Write(framed); err != nil {
			return
		}
	}
}

// answerQuery returns a reply of at most limit bytes, or nil if the bytes are not a
// DNS query.
func (w *World) answerQuery(query []byte, network string, limit int) []byte {
	var parser dnsmessage.Parser
	header, err := parser.Start(query)
	if err != nil || header.Response {
		return nil
	}
	question, err := parser.Question()
	if err != nil {
		return nil
	}
	w.queries.add(Query{Name: canonical(question.Name.String()), Type: question.Type, Network: network})

	reply := dnsmessage.Message{
		Header: dnsmessage.Header{
			ID:                 header.ID,
			Response:           true,
			Authoritative:      true,
			RecursionDesired:   header.RecursionDesired,
			RecursionAvailable: true,
		},
		Questions: []dnsmessage.Question{question},
	}
	reply.Answers, reply.RCode = w.resolve(question.Name, question.Type)
	packed, err := reply.Pack()
	if err == nil && len(packed) > limit {
		reply.Answers, reply.Truncated = nil, true
		packed, err = reply.Pack()
	}
	if err != nil {
		return nil
	}
	return packed
}

func (w *World) resolve(name dnsmessage.Name, kind dnsmessage.Type) ([]dnsmessage.Resource, dnsmessage.RCode) {
	var answers []dnsmessage.Resource
	add := func(ttl uint32, body dnsmessage.ResourceBody) {
		header := dnsmessage.ResourceHeader{Name: name, Class: dnsmessage.ClassINET, TTL: ttl}
		answers = append(answers, dnsmessage.Resource{Header: header, Body: body})
	}
	for range maxAliases {
		r := w.zone.find(name.String())
		if r == nil {
			return answers, dnsmessage.RCodeNameError
		}
		if r.alias != nil {
			add(r.ttl, &dnsmessage.CNAMEResource{CNAME: *r.alias})
			name = *r.alias
			continue
		}
		for _, address := range r.addresses {
			switch {
			case kind == dnsmessage.TypeA && address.Is4():
				add(r.ttl, &dnsmessage.AResource{A: address.As4()})
			case kind == dnsmessage.TypeAAAA && address.Is6():
				add(r.ttl, &dnsmessage.AAAAResource{AAAA: address.As16()})
			}
		}
		for _, body := range r.others {
			if typeOf(body) == kind {
				add(r.ttl, body)
			}
		}
		return answers, dnsmessage.RCodeSuccess
	}
	return nil, dnsmessage.RCodeServerFailure
}

func typeOf(body dnsmessage.ResourceBody) dnsmessage.Type {
	switch body.(type) {
	case *dnsmessage.SRVResource:
		return dnsmessage.TypeSRV
	case *dnsmessage.MXResource:
		return dnsmessage.TypeMX
	}
	return dnsmessage.TypeTXT
}
