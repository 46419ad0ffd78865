package resolve

import (
	"context"
	"encoding/binary"
	"errors"
	"fmt"
	"io"
	"math/rand/v2"
	"net"
	"net/netip"
	"os"
	"slices"
	"strings"
	"time"

	"golang.org/x/net/dns/dnsmessage"
)

const (
	// maxDatagram is the largest UDP answer that crosses any network path unfragmented.
	maxDatagram = 1232
	// familyDelay is how long one family's addresses wait for the other's (RFC 8305).
	familyDelay = 50 * time.Millisecond
)

var (
	errTruncated = errors.New("the answer does not fit a datagram")
	errStray     = errors.New("not an answer to this query")
)

// ask tries each server in turn. An answer that the name does not exist is final.
func (c config) ask(ctx context.Context, name string, kinds ...dnsmessage.Type) (a answer, err error) {
	var last netip.AddrPort
	for range c.attempts {
		for _, last = range c.servers {
			if a, err = c.askServer(ctx, last, name, kinds); err == nil || errors.Is(err, ErrNotFound) {
				return a, err
			}
			if ctx.Err() != nil {
				return answer{}, fmt.Errorf("the name server %s did not answer in time", last.Addr())
			}
		}
	}
	if e, ok := errors.AsType[*net.OpError](err); ok {
		err = e.Err
	}
	return answer{}, fmt.Errorf("the name server %s failed: %w", last.Addr(), err)
}

// A transport is how queries travel.
type transport uint8

const (
	plainUDP transport = iota // answers of up to 512 bytes
	overTCP
	largeUDP // EDNS, for answers of up to maxDatagram
)

// askServer queries one server as the C library does, without EDNS, which some servers
// reject and some firewalls drop. It uses EDNS only as a last resort, for a long
// answer from a server that cannot be reached over TCP.
func (c config) askServer(ctx context.Context, server netip.AddrPort, name string, kinds []dnsmessage.Type) (answer, error) {
	if c.tcp {
		return exchange(ctx, overTCP, server, name, kinds, c.timeout)
	}
	a, err := exchange(ctx, plainUDP, server, name, kinds, c.timeout)
	if !errors.Is(err, errTruncated) {
		return a, err
	}
	if a, err = exchange(ctx, overTCP, server, name, kinds, c.timeout); err == nil || errors.Is(err, ErrNotFound) {
		return a, err
	}
	return exchange(ctx, largeUDP, server, name, kinds, c.timeout)
}

// exchange sends one server a query of each kind together, and merges the answers.
func exchange(ctx context.Context, via transport, server netip.AddrPort, name string, kinds []dnsmessage.Type, timeout time.Duration) (answer, error) {
	network := "udp"
	if via == overTCP {
		network = "tcp"
	}
	pending, err := newQueries(name, kinds)
	if err != nil {
		return answer{}, err
	}
	deadline := time.Now().Add(timeout)
	conn, err := (&net.Dialer{Deadline: deadline}).DialContext(ctx, network, server.String())
	if err != nil {
		return answer{}, err
	}
	defer conn.Close()
	defer context.AfterFunc(ctx, func() { _ = conn.Close() })()
	if err := conn.SetDeadline(deadline); err != nil {
		return answer{}, err
	}
	for _, q := range pending {
		if err := q.send(conn, via); err != nil {
			return answer{}, err
		}
	}

	a := answer{expires: time.Now().Add(maxTTL)}
	failure := ErrNotFound
	for len(pending) > 0 {
		message, err := receive(conn, via == overTCP)
		if err != nil {
			if len(a.addrs) > 0 && (errors.Is(err, os.ErrDeadlineExceeded) || errors.Is(err, io.EOF)) {
				return answer{addrs: a.addrs}, nil // half an answer is not to be cached
			}
			return answer{}, err
		}
		pending = slices.DeleteFunc(pending, func(q query) bool {
			err := q.read(message, &a)
			if err != nil && !errors.Is(err, errStray) && !errors.Is(failure, errTruncated) {
				failure = err
			}
			return !errors.Is(err, errStray)
		})
		if errors.Is(failure, errTruncated) {
			return answer{}, failure
		}
		// Shorten the wait only once there is an IPv4 address: the host may have no IPv6.
		if len(pending) > 0 && slices.ContainsFunc(a.addrs, netip.Addr.Is4) {
			_ = conn.SetDeadline(time.Now().Add(familyDelay)) // it fails only once closed
		}
	}
	if len(a.addrs)+len(a.records) == 0 {
		return answer{missing: a.missing}, failure
	}
	return a, nil
}

type query struct {
	id       uint16
	question dnsmessage.Question
}

func newQueries(name string, kinds []dnsmessage.Type) (queries []query, err error) {
	rooted, err := dnsmessage.NewName(name + ".")
	for _, kind := range kinds {
		//nolint:gosec // the runtime's generator is ChaCha8, seeded by the kernel, as for package net
		id := uint16(rand.Uint32())
		queries = append(queries, query{id, dnsmessage.Question{Name: rooted, Type: kind, Class: dnsmessage.ClassINET}})
	}
	return queries, err
}

func (q query) send(conn io.Writer, via transport) error {
	message := dnsmessage.Message{
		Header:    dnsmessage.Header{ID: q.id, RecursionDesired: true},
		Questions: []dnsmessage.Question{q.question},
	}
	if via == largeUDP {
		var opt dnsmessage.ResourceHeader
		if err := opt.SetEDNS0(maxDatagram, dnsmessage.RCodeSuccess, false); err != nil {
			return err
		}
		message.Additionals = []dnsmessage.Resource{{Header: opt, Body: &dnsmessage.OPTResource{}}}
	}
	packed, err := message.Pack()
	if err != nil {
		return err
	}
	if via == overTCP {
		packed = append(binary.BigEndian.AppendUint16(nil, uint16(len(packed))), packed...)
	}
	_, err = conn.Write(packed)
	return err
}

func receive(conn io.Reader, framed bool) ([]byte, error) {
	if !framed {
		message := make([]byte, maxDatagram)
		n, err := conn.Read(message)
		return message[:n], err
	}
	var size [2]byte
	if _, err := io.ReadFull(conn, size[:]); err != nil {
		return nil, err
	}
	message := make([]byte, binary.BigEndian.Uint16(size[:]))
	_, err := io.ReadFull(conn, message)
	return message, err
}

// read parses an answer to q, and adds its addresses or other records, which may be none, to a.
// Addresses expire with the smallest TTL among the records, aliases included.
func (q query) read(message []byte, a *answer) error {
	var p dnsmessage.Parser
	header, err := p.Start(message)
	if err != nil || !header.Response || header.ID != q.id {
		return errStray
	}
	echoed, err := p.AllQuestions()
	if err != nil || len(echoed) != 1 || echoed[0].Type != q.question.Type ||
		!strings.EqualFold(echoed[0].Name.String(), q.question.Name.String()) {
		return errStray
	}
	switch {
	case header.Truncated:
		return errTruncated
	case header.RCode == dnsmessage.RCodeNameError:
		a.missing = true
		return nil
	case header.RCode != dnsmessage.RCodeSuccess:
		return fmt.Errorf("it answered %s", strings.TrimPrefix(header.RCode.String(), "RCode"))
	}
	answers, err := p.AllAnswers()
	if err != nil {
		return fmt.Errorf("its answer is malformed: %w", err)
	}
	ttl, had := maxTTL, len(a.addrs)
	for _, record := range answers {
		ttl = min(ttl, time.Duration(record.Header.TTL)*time.Second)
		switch body := record.Body.(type) {
		case *dnsmessage.AResource:
			a.addrs = append(a.addrs, netip.AddrFrom4(body.A))
		case *dnsmessage.AAAAResource:
			a.addrs = append(a.addrs, netip.AddrFrom16(body.AAAA).Unmap())
		case *dnsmessage.SRVResource, *dnsmessage.TXTResource, *dnsmessage.MXResource:
			if record.Header.Type == q.question.Type {
				a.records = append(a.records, body)
			}
		}
	}
	if expires := time.Now().Add(ttl); len(a.addrs) > had && expires.Before(a.expires) {
		a.expires = expires
	}
	return nil
}
