package gateway

import (
	"encoding/binary"
	"errors"
	"io"
	"net/netip"
	"slices"
	"strings"
	"time"

	"golang.org/x/net/dns/dnsmessage"
	"golang.org/x/sys/unix"

	"github.com/cordon/cordon/internal/policy"
)

const (
	// maxQuery is the most that is read of a query. Its question comes first.
	maxQuery = 1500
	// maxDatagram is the size of reply that every client takes.
	maxDatagram = 512
	// standInTTL could be for ever, but for a client that should notice a revocation.
	standInTTL = 30

	maxDNSStreams = 64
	dnsStreamIdle = 10 * time.Second
)

// A question is a DNS question, with its name in lower case and no final dot.
type question struct {
	name string
	kind dnsmessage.Type
}

// A responder returns a record, or none, and whether the name exists.
type responder func(question) (record dnsmessage.ResourceBody, exists bool)

func (g *gateway) serveDNSDatagrams(s *socket) {
	slots := make(chan struct{}, MaxCalls)
	for {
		var query [maxQuery]byte
		var from unix.Sockaddr
		n, err := s.read(func(fd int) (n int, err error) {
			n, from, err = unix.Recvfrom(fd, query[:], 0)
			return n, err
		})
		if _, passing := errors.AsType[unix.Errno](err); passing {
			continue
		} else if err != nil {
			return
		}
		slots <- struct{}{}
		go func() {
			defer func() { <-slots }()
			if reply := answerQuery(query[:n], maxDatagram, g.respond); reply != nil {
				s.tune(func(fd int) error { return unix.Sendto(fd, reply, 0, from) }) // to the client, a lost datagram
			}
		}()
	}
}

func (g *gateway) serveDNSStreams(listener *socket) {
	slots := make(chan struct{}, maxDNSStreams)
	for conn := listener.accept(); conn != nil; conn = listener.accept() {
		slots <- struct{}{}
		go func() {
			defer func() { <-slots }()
			defer conn.close()
			for conn.SetDeadline(time.Now().Add(dnsStreamIdle)) == nil {
				if answerStream(conn, g.respond) != nil {
					return
				}
			}
		}()
	}
}

// answerStream answers one query of a TCP connection.
func answerStream(conn io.ReadWriter, respond responder) error {
	var size [2]byte
	if _, err := io.ReadFull(conn, size[:]); err != nil {
		return err
	}
	query := make([]byte, binary.BigEndian.Uint16(size[:]))
	if _, err := io.ReadFull(conn, query); err != nil {
		return err
	}
	reply := answerQuery(query, 1<<16-1, respond)
	if reply == nil {
		return errors.New("not a query")
	}
	_, err := conn.Write(append(binary.BigEndian.AppendUint16(nil, uint16(len(reply))), reply...))
	return err
}

// answerQuery returns a reply of at most limit bytes, or nil if none is due. A
// negative reply has no SOA record, which tells resolvers not to cache it.
func answerQuery(query []byte, limit int, respond responder) []byte {
	var parser dnsmessage.Parser
	header, err := parser.Start(query)
	if err != nil || header.Response {
		return nil
	}
	reply := dnsmessage.Message{Header: dnsmessage.Header{
		ID: header.ID, Response: true, OpCode: header.OpCode, Authoritative: true,
		RecursionDesired: header.RecursionDesired, RecursionAvailable: true,
	}}
	questions, err := parser.AllQuestions()
	switch {
	case header.OpCode != 0:
		reply.RCode = dnsmessage.RCodeNotImplemented
	case err != nil || len(questions) != 1:
		reply.RCode = dnsmessage.RCodeFormatError
	case questions[0].Class != dnsmessage.ClassINET:
		reply.Questions, reply.RCode = questions, dnsmessage.RCodeRefused
	default:
		q := questions[0]
		reply.Questions = questions
		record, exists := respond(question{lowerASCII(strings.TrimSuffix(q.Name.String(), ".")), q.Type})
		if !exists {
			reply.RCode = dnsmessage.RCodeNameError
		} else if record != nil {
			header := dnsmessage.ResourceHeader{Name: q.Name, Class: q.Class, TTL: standInTTL}
			reply.Answers = []dnsmessage.Resource{{Header: header, Body: record}}
		}
	}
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

// lowerASCII leaves other bytes alone: Unicode would fold some of them to ASCII.
func lowerASCII(s string) string {
	b := []byte(s)
	for i, c := range b {
		if 'A' <= c && c <= 'Z' {
			b[i] = c + 'a' - 'A'
		}
	}
	return string(b)
}

// respond never asks upstream, so a name that is not allowed cannot carry data out.
func (g *gateway) respond(q question) (dnsmessage.ResourceBody, bool) {
	switch {
	case q.name == "":
		return nil, true
	case q.name == Localhost || strings.HasSuffix(q.name, "."+Localhost):
		if q.kind == dnsmessage.TypeAAAA {
			return &dnsmessage.AAAAResource{AAAA: netip.IPv6Loopback().As16()}, true
		}
		return addressRecord(q, netip.AddrFrom4([4]byte{127, 0, 0, 1})), true
	case strings.HasSuffix(q.name, ".in-addr.arpa") || strings.HasSuffix(q.name, ".ip6.arpa"):
		return g.reverse(q)
	}
	name, err := policy.CanonicalName(q.name)
	if err != nil {
		g.reports.record(Occurrence{Kind: RefusedQuery, Detail: q.name})
		return nil, false
	}
	t := policy.Target{Name: name}

	g.mu.Lock()
	addr, known := g.standIns[name]
	d := g.policy.DecideName(name)
	g.mu.Unlock()
	if q.kind != dnsmessage.TypeA && q.kind != dnsmessage.TypeAAAA {
		// Such a question needs no stand-in, and must not use one up.
		if d.Allowed || g.config.Ask && !Denied(d) {
			return nil, true
		}
		g.reports.record(Occurrence{Kind: RefusedQuery, Target: t})
		return nil, false
	}
	if !known || !d.Allowed {
		reply, _ := g.supervisor.call(Request{Op: OpLookup, Target: t})
		if !reply.OK {
			return nil, false
		}
		addr = reply.Addr
		g.mu.Lock()
		g.standIns[name], g.names[addr] = addr, name
		g.mu.Unlock()
	}
	if q.kind == dnsmessage.TypeA {
		g.reports.note(Occurrence{Kind: LookedUp, Target: t})
	}
	return addressRecord(q, addr), true
}

func addressRecord(q question, addr netip.Addr) dnsmessage.ResourceBody {
	if q.kind != dnsmessage.TypeA {
		return nil
	}
	return &dnsmessage.AResource{A: addr.As4()}
}

// reverse names stand-ins and loopback. Tools ask about any address that they
// see, so the lack of a name is no refusal and makes no event.
func (g *gateway) reverse(q question) (dnsmessage.ResourceBody, bool) {
	labels := strings.Split(strings.TrimSuffix(q.name, ".in-addr.arpa"), ".")
	slices.Reverse(labels)
	addr, _ := netip.ParseAddr(strings.Join(labels, ".")) // the zero address has no name
	name := g.targetAt(netip.AddrPortFrom(addr, 0), 0).Name
	if addr.IsLoopback() || q.name == "1"+strings.Repeat(".0", 31)+".ip6.arpa" {
		name = Localhost
	}
	target, err := dnsmessage.NewName(name + ".")
	if name == "" || err != nil || q.kind != dnsmessage.TypePTR {
		return nil, name != ""
	}
	return &dnsmessage.PTRResource{PTR: target}, true
}
