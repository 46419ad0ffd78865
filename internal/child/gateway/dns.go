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

	"github.com/cordon/cordon/internal/model/policy"
)

const (
	// maxQuery is the most that is read of a query. Its question comes first.
	maxQuery = 1500
	// maxDatagram is the size of reply that every client takes.
	maxDatagram = 512
	// standInTTL could be for ever, but for a client that should notice a revocation.
	standInTTL = 30

	// maxQueries bounds the datagrams being answered, and the connections. Only
	// maxWaitingLookups of them wait for a supervisor, so that known names do not.
	maxQueries        = 256
	maxWaitingLookups = maxQueries / 2

	dnsStreamIdle = 10 * time.Second
)

// A question is a DNS question, with its name in lower case and no final dot.
type question struct {
	name string
	kind dnsmessage.Type
}

// The outcomes of a question.
const (
	exists   = dnsmessage.RCodeSuccess
	unknown  = dnsmessage.RCodeNameError
	tryAgain = dnsmessage.RCodeServerFailure
)

// A responder returns a record, or none, and the outcome.
type responder func(question) (dnsmessage.ResourceBody, dnsmessage.RCode)

func (g *gateway) serveDNSDatagrams(s *socket) {
	slots := make(chan struct{}, maxQueries)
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
	slots := make(chan struct{}, maxQueries)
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
		var record dnsmessage.ResourceBody
		record, reply.RCode = respond(question{lowerASCII(strings.TrimSuffix(q.Name.String(), ".")), q.Type})
		if record != nil {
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
func (g *gateway) respond(q question) (dnsmessage.ResourceBody, dnsmessage.RCode) {
	g.trimmer.stir()
	switch {
	case q.name == "":
		return nil, exists
	case q.name == policy.Localhost || strings.HasSuffix(q.name, "."+policy.Localhost):
		if q.kind == dnsmessage.TypeAAAA {
			return &dnsmessage.AAAAResource{AAAA: netip.IPv6Loopback().As16()}, exists
		}
		return addressRecord(q, netip.AddrFrom4([4]byte{127, 0, 0, 1})), exists
	case strings.HasSuffix(q.name, ".in-addr.arpa") || strings.HasSuffix(q.name, ".ip6.arpa"):
		return g.reverse(q)
	}
	name, err := policy.CanonicalName(q.name)
	if err != nil {
		g.reports.record(Occurrence{Kind: RefusedQuery, Detail: q.name})
		return nil, unknown
	}
	t := policy.Target{Name: name}

	g.mu.Lock()
	addr, known := g.standIns[name]
	d := g.policy.DecideName(name)
	g.mu.Unlock()
	possible := d.Allowed || g.config.Ask && !d.Denied()
	if q.kind != dnsmessage.TypeA && q.kind != dnsmessage.TypeAAAA {
		// Such a question needs no stand-in, and must not use one up.
		if possible {
			return nil, exists
		}
		g.reports.record(Occurrence{Kind: RefusedQuery, Target: t})
		return nil, unknown
	}
	if !known || !d.Allowed {
		var outcome dnsmessage.RCode
		if addr, outcome = g.lookUp(t, addr, possible); outcome != exists {
			return nil, outcome
		}
	}
	if q.kind == dnsmessage.TypeA {
		g.reports.note(Occurrence{Kind: LookedUp, Target: t})
	}
	return addressRecord(q, addr), exists
}

// lookUp has the supervisor judge a name, since its policy may be newer. While
// there is none, only a name that is possible and has no stand-in yet waits.
func (g *gateway) lookUp(t policy.Target, known netip.Addr, possible bool) (netip.Addr, dnsmessage.RCode) {
	var deadline time.Time
	if possible && !known.IsValid() {
		defer g.waitingLookups.Add(-1)
		if g.waitingLookups.Add(1) <= maxWaitingLookups {
			deadline = time.Now().Add(g.config.Patience)
		}
	}
	request := Request{Op: OpLookup, Target: t}
	switch a, heard := g.supervisor.try(request, deadline); {
	case a.reply.OK:
		g.learnNames(a.reply.Addr, []string{t.Name})
		return a.reply.Addr, exists
	case heard:
		return netip.Addr{}, unknown
	case !possible:
		g.reports.record(Occurrence{Kind: RefusedByRules, Target: t})
		return netip.Addr{}, unknown
	case known.IsValid():
		return known, exists
	}
	g.supervisor.giveUp(request)
	return netip.Addr{}, tryAgain
}

func addressRecord(q question, addr netip.Addr) dnsmessage.ResourceBody {
	if q.kind != dnsmessage.TypeA {
		return nil
	}
	return &dnsmessage.AResource{A: addr.As4()}
}

// reverse names stand-ins and loopback. Tools ask about any address that they
// see, so the lack of a name is no refusal and makes no event.
func (g *gateway) reverse(q question) (dnsmessage.ResourceBody, dnsmessage.RCode) {
	labels := strings.Split(strings.TrimSuffix(q.name, ".in-addr.arpa"), ".")
	slices.Reverse(labels)
	addr, _ := netip.ParseAddr(strings.Join(labels, ".")) // the zero address has no name
	name := g.targetAt(netip.AddrPortFrom(addr, 0), 0).Name
	if addr.IsLoopback() || q.name == "1"+strings.Repeat(".0", 31)+".ip6.arpa" {
		name = policy.Localhost
	}
	target, err := dnsmessage.NewName(name + ".")
	switch {
	case name == "":
		return nil, unknown
	case err != nil || q.kind != dnsmessage.TypePTR:
		return nil, exists
	}
	return &dnsmessage.PTRResource{PTR: target}, exists
}
