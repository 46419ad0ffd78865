package gateway

import (
	"context"
	"crypto/tls"
	"errors"
	"io"
	"net"
	"slices"
	"strings"
	"sync/atomic"
	"time"

	"golang.org/x/sys/unix"

	"github.com/cordon/cordon/internal/child/gateway/quota"
	"github.com/cordon/cordon/internal/child/gateway/sock"
	"github.com/cordon/cordon/internal/child/gateway/tunnel"
	"github.com/cordon/cordon/internal/model/gatewaymsg"
	"github.com/cordon/cordon/internal/model/policy"
)

const (
	// tlsHandshakeRecord is the first byte of TLS.
	tlsHandshakeRecord = 0x16
	// helloTimeout is how long a client has for its first byte, and then for its handshake.
	helloTimeout = 30 * time.Second
	// hangUpTime is how soon after the handshake a client that dislikes the certificate hangs up.
	hangUpTime = time.Second
	// dialledTime is how long the connection that answered a client's connect is kept for its first request.
	dialledTime = 2 * time.Second
)

// An inspection is a connection of the workload's whose requests the broker serves one by one,
// because its host has a secret, or a rule with a method or a path.
type inspection struct {
	*flow
	account quota.Account
	secure  bool
	// used is set by the first request.
	used atomic.Bool
}

// A request is one that an inspection has let through, and that is still in progress.
type request struct{ method, path string }

// inspects reports whether the broker is to serve the flow, and if so whether it is TLS. If not, the
// flow is a relay from now on.
func (f *flow) inspects(client *sock.Socket) (inspect, secure bool) {
	g := f.g
	g.mu.Lock()
	inspect = f.isInspected()
	f.relayed = !inspect
	g.mu.Unlock()
	if !inspect {
		return false, false
	}
	switch first, ok := firstByte(client); {
	case !ok:
		f.cut() // a client that spoke later would miss its secret
		return true, false
	case first == tlsHandshakeRecord:
		return true, true
	}
	// A secret travels only over TLS, so only a rule can need these requests.
	g.mu.Lock()
	defer g.mu.Unlock()
	f.relayed = !f.policy().Inspects(f.target)
	return !f.relayed, false
}

// isInspected reports whether the flow's host has a secret, or a rule with a method or a path. The caller holds g.mu.
func (f *flow) isInspected() bool {
	return f.policy().Inspects(f.target) || slices.ContainsFunc(f.g.secretRules, func(r policy.Rule) bool { return r.Reaches(f.target) })
}

// firstByte waits for the client's first byte, and leaves it unread.
func firstByte(client *sock.Socket) (_ byte, ok bool) {
	var first [1]byte
	_ = client.SetReadDeadline(time.Now().Add(helloTimeout)) // it fails only once closed
	n, _ := client.ReadWith(func(fd int) (n int, err error) {
		n, _, err = unix.Recvfrom(fd, first[:], unix.MSG_PEEK)
		return n, err
	})
	_ = client.SetReadDeadline(time.Time{})
	return first[0], n == 1
}

// inspect hands a connection to the broker, and returns when it is over.
func (f *flow) inspect(client *sock.Socket, account quota.Account, secure bool) {
	// Serve a duplicate. The original socket stays open, and decides between a close and a reset.
	raw, err := client.DupConn()
	if err == nil && secure {
		raw, err = f.g.batcher.Wrap(raw, true)
	}
	if err != nil {
		f.report(err)
		return
	}
	defer raw.Close()
	defer context.AfterFunc(f.ctx, func() { _ = raw.Close() })()

	// The broker may have a connection already, and a server may drop one that stays silent.
	defer time.AfterFunc(dialledTime, func() {
		if unused := f.takeDialled(); unused != nil {
			unused.Close()
		}
	}).Stop()

	in, began := &inspection{flow: f, account: account, secure: secure}, time.Now()
	var handshake func(net.Conn) (net.Conn, error)
	if secure {
		handshake = in.handshake
	}
	err = f.g.broker().ServeSite(raw, in, handshake)
	switch _, isFlowError := errors.AsType[*flowError](err); {
	case isFlowError:
		f.report(err)
	case err != nil || in.used.Load():
	case !secure:
		f.report(&flowError{Kind: gatewaymsg.RefusedUnreadable, Target: f.target, Detail: "it sent no HTTP request, and a rule for the host has a method or a path"})
	case time.Since(began) < hangUpTime && !f.g.requestedSince(f.target, began):
		// A client that opens spare connections uses one of the others.
		f.report(&flowError{Kind: gatewaymsg.HungUp, Target: f.target})
	}
	if f.ctx.Err() == nil {
		client.CloseWrite()
		f.closeGracefully(client)
	}
}

// handshake ends the client's TLS. An error that deserves an event is a *flowError.
func (in *inspection) handshake(raw net.Conn) (net.Conn, error) {
	var refused error
	shown, began := false, time.Now()
	conn := tls.Server(raw, &tls.Config{
		MinVersion: tls.VersionTLS12, NextProtos: []string{"h2", "http/1.1"},
		// Nothing but the workload can see this connection, so its cheapest key exchange will do.
		CurvePreferences:       []tls.CurveID{tls.X25519, tls.CurveP256, tls.CurveP384},
		SessionTicketsDisabled: true, DynamicRecordSizingDisabled: true,
		GetCertificate: func(hello *tls.ClientHelloInfo) (certificate *tls.Certificate, _ error) {
			issuer := in.g.issuer.Load()
			switch named, _ := policy.TargetOf(hello.ServerName, policy.TCP, in.target.Port); {
			case hello.ServerName != "" && named != in.target:
				refused = &flowError{Kind: gatewaymsg.RefusedName, Target: named, Via: in.target, Detail: "TLS server name"}
			case issuer == nil:
				refused = &flowError{Kind: gatewaymsg.RefusedUnreadable, Target: in.target, Detail: "it began TLS, and the rules for the host are for http"}
			default:
				certificate, refused = issuer.Certificate(in.target)
			}
			shown = refused == nil
			return certificate, refused
		},
	})
	ctx, cancel := context.WithTimeout(in.ctx, helloTimeout)
	defer cancel()
	err := conn.HandshakeContext(ctx)
	if err == nil {
		return conn, nil
	}
	switch alert, isAlert := strings.CutPrefix(err.Error(), "remote error: tls: "); {
	case refused != nil:
		return nil, refused
	case !shown && (errors.Is(err, io.EOF) || errors.Is(err, io.ErrUnexpectedEOF) || errors.Is(err, unix.ECONNRESET)):
		return nil, err // it was cancelled
	case !shown:
		return nil, &flowError{Kind: gatewaymsg.RefusedUnreadable, Target: in.target, Detail: "its TLS is not for HTTP, or is too old: " + sock.ErrorText(err)}
	case isAlert:
		return nil, &flowError{Kind: gatewaymsg.CertificateRejected, Target: in.target, Detail: alert}
	case strings.HasSuffix(err.Error(), "tls: bad record MAC"):
		// Under TLS 1.3, OpenSSL sends its alert in the clear, where an encrypted record is due.
		return nil, &flowError{Kind: gatewaymsg.CertificateRejected, Target: in.target, Detail: "it broke the handshake off"}
	case in.g.requestedSince(in.target, began):
		return nil, err
	}
	return nil, &flowError{Kind: gatewaymsg.HungUp, Target: in.target}
}

// requestedSince reports whether any connection has carried a request to t since a time.
func (g *gateway) requestedSince(t policy.Target, since time.Time) bool {
	g.mu.Lock()
	defer g.mu.Unlock()
	return g.lastRequest[t].After(since)
}

// Target implements broker.Site.
func (in *inspection) Target() policy.Target { return in.target }

// Begin implements broker.Site.
func (in *inspection) Begin() {
	in.used.Store(true)
	in.g.mu.Lock()
	defer in.g.mu.Unlock()
	if len(in.g.lastRequest) == maxClaims {
		clear(in.g.lastRequest)
	}
	in.g.lastRequest[in.target] = time.Now()
}

// Admit implements broker.Site. A later policy that forbids the request cuts the connection.
func (in *inspection) Admit(method, path string) (done func(), err error) {
	g, r := in.g, &request{method, path}
	g.mu.Lock()
	p := in.policy()
	d := p.DecideRequest(in.target, method, path)
	if d.Allowed {
		in.requests = append(in.requests, r)
	}
	g.mu.Unlock()
	if d.Allowed {
		return func() {
			g.mu.Lock()
			defer g.mu.Unlock()
			in.requests = slices.DeleteFunc(in.requests, func(other *request) bool { return other == r })
		}, nil
	}
	scheme := "http"
	if in.secure {
		scheme = "https"
	}
	g.reports.Record(gatewaymsg.Occurrence{Kind: gatewaymsg.RefusedRequest, Target: in.target, Method: method, Path: path, Detail: scheme})
	if d.Denied() {
		return nil, deniedBy(d.Rule)
	}
	allow, _ := p.BindingRules()
	var rules []string
	for _, r := range allow {
		if r.Reaches(in.target) && len(rules) < 8 {
			rules = append(rules, "'"+r.String()+"'")
		}
	}
	return nil, errors.New("no rule of the sandbox allows it; the rules for this host are " + strings.Join(rules, ", "))
}

// StillAllows implements broker.Site.
func (in *inspection) StillAllows(rules []policy.Rule, method, path string) bool {
	return in.g.currentPolicy().AllowsWithin(rules, in.target, method, path)
}

// Dial implements broker.Site. The connection is a flow of its own, since the broker shares it
// among the workload's.
func (in *inspection) Dial() (net.Conn, error) {
	g := in.g
	f, server := g.newFlow(in.target), in.takeDialled()
	g.mu.Lock()
	approved := in.approved
	if server != nil {
		f.direct, f.addrs = in.direct, in.addrs
		f.own(server)
	}
	g.mu.Unlock()
	if !f.admit(approved) {
		f.end()
		return nil, dialError{&flowError{Kind: gatewaymsg.RefusedByRules, Target: f.target}}
	}
	var err error
	if server == nil {
		server, err = f.dial()
	}
	if tunnel.IsForbidden(err) && !in.secure {
		return f.dialForwarder(err), nil
	}
	if err != nil {
		f.end()
		return nil, dialError{err}
	}
	conn, err := f.conn(server, in.secure)
	if err != nil {
		return nil, err
	}
	return &countedConn{conn, in.account, !g.meter.Limited()}, nil
}

// dialForwarder returns a connection whose requests go to the proxy one by one, for a proxy
// that has refused a tunnel.
func (f *flow) dialForwarder(noTunnel error) net.Conn {
	ours, theirs := net.Pipe()
	go func() {
		defer f.end()
		f.forwardConn(theirs, quota.Account{}, noTunnel)
	}()
	return ours
}

// A countedConn counts what an inspection receives in its host's account. It counts what is
// sent only if there is no quota, to which the broker would charge that.
type countedConn struct {
	net.Conn
	account   quota.Account
	countSent bool
}

func (c *countedConn) Read(p []byte) (int, error) {
	n, err := c.Conn.Read(p)
	c.account.Receive(n)
	return n, err
}

func (c *countedConn) Write(p []byte) (int, error) {
	if c.countSent {
		c.account.Send(len(p), false)
	}
	return c.Conn.Write(p)
}
