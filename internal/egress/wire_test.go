package egress

import (
	"context"
	"crypto/tls"
	"io"
	"net"
	"net/http"
	"slices"
	"strings"
	"testing"

	"github.com/cordon/cordon/internal/model/events"
	"github.com/cordon/cordon/test/world"
)

func (b *fixture) handshake(address, serverName string) error {
	config := b.world.ClientTLS()
	config.ServerName = serverName
	return tls.Client(b.connect(address), config).HandshakeContext(b.t.Context())
}

func (b *fixture) expectUnasked(host string) {
	b.t.Helper()
	if slices.ContainsFunc(b.world.Requests(), func(r world.Request) bool { return r.Host == host }) {
		b.t.Fatalf("a request for %s reached the server", host)
	}
}

func TestAnAllowedNameDoesNotOpenItsNeighboursOverTLS(t *testing.T) {
	b := newFixture(t, allowing("a.test"))
	check(t, b.handshake("a.test:443", "a.test"))
	if b.handshake("a.test:443", "b.test") == nil {
		t.Fatal("the handshake for b.test succeeded")
	}
	b.refused("b.test", events.NameOnWire, "b.test:443")
	b.update(Change{Allow: rules("b.test:443")})
	check(t, b.handshake("a.test:443", "b.test"))
}

func TestEachRequestOnAConnectionIsChecked(t *testing.T) {
	b := newFixture(t, allowing("a.test"))
	b.world.ResetLogs()
	conn := b.connect("a.test:80")
	upload := "POST / HTTP/1.1\r\nHost: a.test\r\nContent-Length: 4194304\r\n\r\n" + strings.Repeat("x", 4<<20)
	must(roundTrip(conn, upload))(t)
	must(roundTrip(conn, "GET /mb/2 HTTP/1.1\r\nHost: a.test\r\nUpgrade: refused\r\n\r\n"))(t)
	if body, err := roundTrip(conn, "GET / HTTP/1.1\r\nHost: b.test\r\n\r\n"); err == nil {
		t.Fatalf("got %q", body)
	}
	b.refused("b.test", events.NameOnWire, "b.test:80")
	b.expectUnasked("b.test")

	if _, err := roundTrip(b.connect("a.test:80"), "GET / HTTP/1.1\r\nHost : b.test\r\n\r\n"); err == nil {
		t.Fatal("a malformed request passed")
	}
	b.refused("a.test", events.NameOnWire, "")
}

func TestAnUpgradeThatTheServerAcceptsIsNoLongerRead(t *testing.T) {
	b := newFixture(t, allowing("ws.wild.test"))
	const switching = "HTTP/1.1 101 Switching Protocols\r\nUpgrade: echo\r\n\r\n"
	defer b.world.Handle("ws.wild.test", http.HandlerFunc(func(w http.ResponseWriter, _ *http.Request) {
		conn, buffered, _ := http.NewResponseController(w).Hijack()
		defer conn.Close()
		_, _ = io.WriteString(conn, switching)
		_, _ = io.Copy(conn, buffered.Reader)
	}))()
	conn := b.connect("ws.wild.test:80")
	const early = "\x81\x00GET / HTTP/1.1\r\nHost: b.test\r\n\r\n"
	must(io.WriteString(conn, "GET / HTTP/1.1\r\nHost: ws.wild.test\r\nUpgrade: echo\r\n\r\n"+early))(t)
	got := make([]byte, len(switching+early))
	if must(io.ReadFull(conn, got))(t); string(got) != switching+early {
		t.Errorf("got %q", got)
	}
}

func TestHTTP2InTheClearIsChecked(t *testing.T) {
	b := newFixture(t, allowing("a.test"))
	var protocols http.Protocols
	protocols.SetUnencryptedHTTP2(true)
	l := must(b.world.Listen("tcp", world.ServerA+":0"))(t)
	server := &http.Server{Protocols: &protocols, Handler: http.NotFoundHandler()}
	go func() { _ = server.Serve(l) }()
	defer server.Close()
	_, port, _ := net.SplitHostPort(l.Addr().String())
	address := b.lookUp("a.test").String() + ":" + port
	transport := &http.Transport{Protocols: &protocols, DialContext: func(context.Context, string, string) (net.Conn, error) {
		return b.dialAddr("tcp", address)
	}}
	defer transport.CloseIdleConnections()
	for _, host := range []string{"a.test", "a.test", "b.test"} {
		request := must(http.NewRequestWithContext(t.Context(), http.MethodGet, "http://a.test/", nil))(t)
		request.Host = host
		response, err := transport.RoundTrip(request)
		if (err == nil) != (host == "a.test") {
			t.Fatalf("%s: %v", host, err)
		}
		if err == nil {
			check(t, response.Body.Close())
		}
	}
	b.refused("b.test", events.NameOnWire, "b.test:"+port)
}

func TestALiteralAddressServesAnyNameThatIsNotDenied(t *testing.T) {
	b := newFixture(t, allowing(world.ServerA))
	check(t, b.handshake(world.ServerA+":443", "b.test"))
	const malformed = "GET / HTTP/1.1\r\nHost : b.test\r\n\r\n"
	expectEcho(t, b.connect(world.ServerA+":"+serveA(t, echo)), malformed)

	b.update(Change{Deny: rules("b.test")})
	check(t, b.handshake(world.ServerA+":443", "a.test"))
	if b.handshake(world.ServerA+":443", "b.test") == nil {
		t.Error("a denied name passed")
	}
	b.refused("b.test", events.NameOnWire, "")
	if _, err := roundTrip(b.connect(world.ServerA+":80"), malformed); err == nil {
		t.Error("a request that may hide a denied name passed")
	}
}

func TestRevokingANameCutsAConnectionThatUsedItOnTheWire(t *testing.T) {
	b := newFixture(t, allowing("a.test", "b.test"))
	borrowed, plain := b.connect("a.test:80"), b.connect("a.test:80")
	must(roundTrip(borrowed, "GET / HTTP/1.1\r\nHost: b.test\r\n\r\n"))(t)
	b.update(Change{Revoke: rules("b.test")})
	expectReset(t, borrowed)
	must(roundTrip(plain, "GET / HTTP/1.1\r\nHost: a.test\r\n\r\n"))(t)
}

func TestARequestThatTheEndOfInputCompletesIsChecked(t *testing.T) {
	b := newFixture(t, allowing("a.test"))
	ended := make(chan error, 1)
	port := serveA(t, func(conn net.Conn) {
		_, err := io.ReadAll(conn)
		ended <- err
	})
	for host, clean := range map[string]bool{"a.test": true, "b.test": false} {
		conn := b.connect("a.test:" + port)
		must(io.WriteString(conn, "GET / HTTP/1.1\r\nHost: "+host))(t)
		check(t, conn.CloseWrite())
		if err := <-ended; (err == nil) != clean {
			t.Fatalf("for %s the server's input ended with %v", host, err)
		}
	}
	b.refused("b.test", events.NameOnWire, "b.test:"+port)
}
