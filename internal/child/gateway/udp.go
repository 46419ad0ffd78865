package gateway

import (
	"bytes"
	"encoding/binary"
	"errors"
	"net"
	"net/netip"
	"sync"
	"sync/atomic"
	"syscall"
	"time"

	"golang.org/x/sys/unix"

	"github.com/cordon/cordon/internal/child/gateway/quota"
	"github.com/cordon/cordon/internal/child/gateway/sock"
	"github.com/cordon/cordon/internal/model/gatewaymsg"
	"github.com/cordon/cordon/internal/model/policy"
)

const (
	// udpIdle is how long a flow lasts without traffic. At the limit of flows, one that has
	// been quiet for udpEvictable makes way for a new one.
	udpIdle      = time.Minute
	udpEvictable = 5 * time.Second
	// udpRetry is how long a flow that failed drops datagrams before it is tried anew.
	udpRetry = time.Second
	// maxBacklog bounds the bytes, of all flows, that wait for their flow's upstream.
	maxBacklog = 1 << 20
	// backlogOverhead is charged for each datagram, so that empty ones count.
	backlogOverhead = 64
	// keptReplySockets is how many reply sockets may stay open unused. Only a supervisor can
	// make a new one.
	keptReplySockets = 32

	maxUDP = 1 << 16
)

// A udpRelay gives each pair of source and destination a socket to the upstream.
type udpRelay struct {
	g       *gateway
	buffers sync.Pool

	mu      sync.Mutex
	flows   map[udpKey]*udpFlow
	replies map[uint16]*replySocket
	backlog int
}

type udpKey struct{ from, to netip.AddrPort }

type udpFlow struct {
	*flow
	key      udpKey
	from     unix.Sockaddr
	lastUsed atomic.Int64 // in Unix nanoseconds

	// These are guarded by the relay's mutex.
	server  *sock.Socket // nil until it is connected
	account quota.Account
	backlog [][]byte
}

// A replySocket sends replies to the workload from one port. All flows to that port share it.
type replySocket struct {
	*sock.Socket
	users int
}

func newUDPRelay(g *gateway) *udpRelay {
	return &udpRelay{
		g: g, flows: map[udpKey]*udpFlow{}, replies: map[uint16]*replySocket{},
		buffers: sync.Pool{New: func() any { return new([maxUDP]byte) }},
	}
}

// receive waits for a datagram without holding a buffer, and calls use with it. The data
// is valid only during the call.
func (r *udpRelay) receive(s *sock.Socket, control []byte, use func(data, control []byte, from unix.Sockaddr)) error {
	var buf *[maxUDP]byte
	var controlLen int
	var from unix.Sockaddr
	n, err := s.ReadWith(func(fd int) (n int, err error) {
		buf, _ = r.buffers.Get().(*[maxUDP]byte)
		if n, controlLen, _, from, err = unix.Recvmsg(fd, buf[:], control, 0); err != nil {
			r.buffers.Put(buf)
		}
		return n, err
	})
	if err == nil {
		use(buf[:n], control[:controlLen], from)
		r.buffers.Put(buf)
	}
	return err
}

func (r *udpRelay) serve(s *sock.Socket) {
	control := make([]byte, 2*unix.CmsgSpace(unix.SizeofSockaddrInet6))
	for {
		err := r.receive(s, control, r.forward)
		if _, passing := errors.AsType[unix.Errno](err); err != nil && !passing {
			return
		}
	}
}

// originalDestination reads where a diverted datagram was going.
func originalDestination(control []byte) (netip.AddrPort, bool) {
	messages, _ := unix.ParseSocketControlMessage(control) // after an error, no destination is found
	for _, m := range messages {
		var addr []byte
		switch {
		case m.Header.Level == unix.SOL_IP && m.Header.Type == unix.IP_ORIGDSTADDR && len(m.Data) >= unix.SizeofSockaddrInet4:
			addr = m.Data[4:8]
		case m.Header.Level == unix.SOL_IPV6 && m.Header.Type == unix.IPV6_ORIGDSTADDR && len(m.Data) >= unix.SizeofSockaddrInet6:
			addr = m.Data[8:24]
		default:
			continue
		}
		to, ok := netip.AddrFromSlice(addr)
		return netip.AddrPortFrom(to.Unmap(), binary.BigEndian.Uint16(m.Data[2:])), ok
	}
	return netip.AddrPort{}, false
}

// forward sends one of the workload's datagrams on its flow, which it starts if need
// be. It never waits, since one goroutine reads for all flows.
func (r *udpRelay) forward(data, control []byte, from unix.Sockaddr) {
	to, ok := originalDestination(control)
	if !ok {
		return
	}
	key := udpKey{sock.AddrPort(from), to}
	r.mu.Lock()
	defer r.mu.Unlock()
	f := r.flows[key]
	if f == nil || f.ctx.Err() != nil {
		t := r.g.target(to, policy.UDP)
		if f == nil && len(r.flows) >= gatewaymsg.MaxUDPFlows && !r.evict() {
			r.g.reports.Queue(gatewaymsg.Occurrence{Kind: gatewaymsg.RefusedFlows})
			return
		}
		f = &udpFlow{flow: r.g.newFlow(t), key: key, from: from}
		r.flows[key] = f
		go r.run(f)
	}
	f.lastUsed.Store(time.Now().UnixNano())
	if f.server != nil {
		f.send(data)
	} else if cost := len(data) + backlogOverhead; r.backlog+cost <= maxBacklog {
		f.backlog, r.backlog = append(f.backlog, bytes.Clone(data)), r.backlog+cost
	}
}

// evict ends the flow that has been quiet longest, if that is long enough.
func (r *udpRelay) evict() bool {
	var oldest *udpFlow
	for _, f := range r.flows {
		if oldest == nil || f.lastUsed.Load() < oldest.lastUsed.Load() {
			oldest = f
		}
	}
	if oldest.quiet() < udpEvictable {
		return false
	}
	oldest.cut()
	delete(r.flows, oldest.key)
	return true
}

func (f *udpFlow) quiet() time.Duration { return time.Since(time.Unix(0, f.lastUsed.Load())) }

func (f *udpFlow) send(data []byte) {
	if _, exceeded := f.account.Send(len(data), true); exceeded != "" {
		f.g.reports.Queue(gatewaymsg.Occurrence{Kind: exceeded, Target: f.target})
		return
	}
	f.server.Tune(func(fd int) error {
		_, err := unix.Write(fd, data) // a failure looks like a lost datagram
		return err
	})
}

// takeBacklog removes and returns the datagrams that wait for a flow's upstream. The
// caller holds r.mu.
func (r *udpRelay) takeBacklog(f *udpFlow) (backlog [][]byte) {
	backlog, f.backlog = f.backlog, nil
	for _, data := range backlog {
		r.backlog -= len(data) + backlogOverhead
	}
	return backlog
}

func (r *udpRelay) run(f *udpFlow) {
	defer func() {
		f.end()
		r.mu.Lock()
		defer r.mu.Unlock()
		r.takeBacklog(f)
		if r.flows[f.key] == f {
			delete(r.flows, f.key)
		}
	}()
	if err := r.relay(f); err != nil {
		if !errors.Is(err, errRecorded) {
			f.report(err)
		}
		select {
		case <-time.After(udpRetry):
		case <-f.ctx.Done():
		}
	}
}

var errRecorded = errors.New("an event says why already")

func (r *udpRelay) relay(f *udpFlow) error {
	if !f.admit(false) {
		return &flowError{Kind: gatewaymsg.RefusedByRules, Target: f.target}
	}
	account, ok := r.g.accountFor(f.target)
	if !ok {
		return errRecorded
	}
	server, err := f.connect()
	if err != nil {
		return err
	}
	reply := r.acquireReply(f.target)
	if reply == nil {
		return errRecorded
	}
	defer r.releaseReply(f.target.Port)

	r.mu.Lock()
	f.server, f.account = server, account
	for _, data := range r.takeBacklog(f) {
		f.send(data)
	}
	r.mu.Unlock()

	source := sourceControl(f.key.to.Addr())
	back := func(data, _ []byte, _ unix.Sockaddr) {
		f.lastUsed.Store(time.Now().UnixNano())
		reply.Tune(func(fd int) error { return unix.Sendmsg(fd, data, source, f.from, 0) })
	}
	for f.ctx.Err() == nil && f.quiet() < udpIdle {
		_ = server.SetReadDeadline(time.Now().Add(udpIdle - f.quiet())) // it fails only once closed
		// The upstream's ICMP errors arrive as errors of a read.
		if errno, ok := errors.AsType[unix.Errno](r.receive(server, nil, back)); ok {
			r.g.reports.Queue(f.occurrence(errno))
		}
	}
	return nil
}

// connect opens a UDP socket to the first of the target's addresses that has a route.
func (f *udpFlow) connect() (*sock.Socket, error) {
	if f.chooseProxy() != nil {
		return nil, errors.New("UDP cannot go through the operator's proxy, and the host is not on its no-proxy list")
	}
	// Turn off SO_BROADCAST, which package net sets: the guard does not know the broadcast
	// addresses of the host's subnets.
	dialer := net.Dialer{Control: func(_, _ string, raw syscall.RawConn) (err error) {
		controlErr := raw.Control(func(fd uintptr) { err = unix.SetsockoptInt(int(fd), unix.SOL_SOCKET, unix.SO_BROADCAST, 0) })
		return errors.Join(controlErr, err)
	}}
	addrs, err := f.resolve(time.Now().Add(dialTimeout))
	for _, addr := range addrs {
		var conn *net.UDPConn
		if conn, err = dialer.DialUDP(f.ctx, "udp", netip.AddrPort{}, netip.AddrPortFrom(addr, f.target.Port)); err != nil {
			err = errors.New(sock.ErrorText(err))
			continue
		}
		server, err := sock.New(conn)
		if err != nil {
			return nil, err
		}
		f.own(server)
		f.setReached(addr)
		f.reportConnected(addr, "")
		return server, nil
	}
	return nil, err
}

// sourceControl returns the control message that sets a reply's source address to addr.
func sourceControl(addr netip.Addr) []byte {
	if addr.Is4() {
		return unix.PktInfo4(&unix.Inet4Pktinfo{Spec_dst: addr.As4()})
	}
	return unix.PktInfo6(&unix.Inet6Pktinfo{Addr: addr.As16()})
}

// acquireReply returns the reply socket for t's port, or nil if the supervisor does not
// supply one. Call releaseReply when done with it.
func (r *udpRelay) acquireReply(t policy.Target) *sock.Socket {
	var fresh *sock.Socket
	for {
		r.mu.Lock()
		if r.replies[t.Port] == nil && fresh != nil {
			r.replies[t.Port] = &replySocket{Socket: fresh}
		} else if fresh != nil {
			fresh.Close() // another flow added one first
		}
		if reply := r.replies[t.Port]; reply != nil {
			reply.users++
			r.mu.Unlock()
			return reply.Socket
		}
		r.mu.Unlock()
		if fresh = r.g.requestSocket(gatewaymsg.OpReplySocket, t); fresh == nil {
			return nil
		}
	}
}

func (r *udpRelay) releaseReply(port uint16) {
	r.mu.Lock()
	defer r.mu.Unlock()
	reply := r.replies[port]
	if reply.users--; reply.users == 0 && len(r.replies) > keptReplySockets {
		reply.Close()
		delete(r.replies, port)
	}
}
