// Package nameserver speaks DNS to a sandbox, over UDP and TCP, and leaves the answers
// to a Responder. It parses the workload's bytes, and runs in the gateway, without privilege.
package nameserver

import (
	"encoding/binary"
	"errors"
	"io"
	"net/netip"
	"strings"
	"time"

	"golang.org/x/net/dns/dnsmessage"
	"golang.org/x/sys/unix"

	"github.com/cordon/cordon/internal/child/gateway/sock"
	"github.com/cordon/cordon/internal/model/initmsg"
)

const (
	// maxQuery is how many bytes of a UDP query are read. The question is at the start.
	maxQuery = 1500
	// maxDatagram is the size of reply that every client takes.
	maxDatagram = 512
	// standInTTL is short so that clients notice a revocation. A stand-in itself never
	// changes.
	standInTTL = 30

	// MaxQueries bounds the UDP queries in progress and, separately, the TCP connections.
	MaxQueries = 256

	dnsPort       = 53
	dnsStreamIdle = 10 * time.Second
)

// A Question is a DNS question, with its name in lower case and no final dot.
type Question struct {
	Name string
	Type dnsmessage.Type
	// From is the socket that asked.
	From initmsg.Socket
}

// The outcomes of a question.
const (
	Exists   = dnsmessage.RCodeSuccess
	Unknown  = dnsmessage.RCodeNameError
	TryAgain = dnsmessage.RCodeServerFailure
)

// A Responder returns the records, which may be none, and the outcome.
type Responder func(Question) ([]dnsmessage.ResourceBody, dnsmessage.RCode)

// from returns a Responder that fills in where each question came from.
func (respond Responder) from(udp bool, port uint16) Responder {
	return func(q Question) ([]dnsmessage.ResourceBody, dnsmessage.RCode) {
		q.From = initmsg.Socket{UDP: udp, LocalPort: port, RemotePort: dnsPort}
		return respond(q)
	}
}

// ServeDatagrams answers the queries on a UDP socket, until it is closed.
func ServeDatagrams(s *sock.Socket, respond Responder) {
	slots := make(chan struct{}, MaxQueries)
	for {
		var query [maxQuery]byte
		var from unix.Sockaddr
		n, err := s.ReadWith(func(fd int) (n int, err error) {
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
			if reply := answerQuery(query[:n], maxDatagram, respond.from(true, sock.AddrPort(from).Port())); reply != nil {
				s.Tune(func(fd int) error { return unix.Sendto(fd, reply, 0, from) }) // a failure looks like a lost datagram
			}
		}()
	}
}

// ServeStreams answers the queries on each connection to a listener, until it is
// closed.
func ServeStreams(listener *sock.Socket, respond Responder) {
	slots := make(chan struct{}, MaxQueries)
	for conn, from := listener.Accept(); conn != nil; conn, from = listener.Accept() {
		slots <- struct{}{}
		go func() {
			defer func() { <-slots }()
			defer conn.Close()
			for conn.SetDeadline(time.Now().Add(dnsStreamIdle)) == nil {
				if answerStream(conn, respond.from(false, from.Port())) != nil {
					return
				}
			}
		}()
	}
}

// answerStream answers one query of a TCP connection.
func answerStream(conn io.ReadWriter, respond Responder) error {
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
func answerQuery(query []byte, limit int, respond Responder) []byte {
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
		var records []dnsmessage.ResourceBody
		records, reply.RCode = respond(Question{Name: lowerASCII(strings.TrimSuffix(q.Name.String(), ".")), Type: q.Type})
		for _, record := range records {
			header := dnsmessage.ResourceHeader{Name: q.Name, Class: q.Class, TTL: standInTTL}
			reply.Answers = append(reply.Answers, dnsmessage.Resource{Header: header, Body: record})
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

// lowerASCII lowers the case of ASCII letters only. Unicode's rules would turn some
// other characters into ASCII.
func lowerASCII(s string) string {
	b := []byte(s)
	for i, c := range b {
		if 'A' <= c && c <= 'Z' {
			b[i] = c + 'a' - 'A'
		}
	}
	return string(b)
}

// AddressRecord returns the A record for an IPv4 address, or nil if q is not for one.
func AddressRecord(q Question, addr netip.Addr) []dnsmessage.ResourceBody {
	if q.Type != dnsmessage.TypeA {
		return nil
	}
	return []dnsmessage.ResourceBody{&dnsmessage.AResource{A: addr.As4()}}
}
