package egress

import (
	"bufio"
	"fmt"
	"io"
	"net"
	"net/http"
	"strings"
	"testing"

	"github.com/cordon/cordon/internal/model/events"
	"github.com/cordon/cordon/internal/model/httpproxy"
	"github.com/cordon/cordon/internal/model/policy"
	"github.com/cordon/cordon/test/world"
)

// proxied configures a proxy on a private address, which wants the password
// "p@ss", plays the server itself, and speaks first to say what it was asked for.
func proxied(t *testing.T, password string, noProxy []string, entries ...string) Config {
	l := must(world.Get(t).Listen("tcp", world.ServerPrivate+":0"))(t)
	serveOn(t, l, func(c net.Conn) {
		r, err := http.ReadRequest(bufio.NewReader(c))
		if err != nil {
			return
		}
		if got := r.Header.Get("Proxy-Authorization"); got != "Basic bWU6cEBzcw==" || r.Method != http.MethodConnect {
			_, _ = fmt.Fprintf(c, "HTTP/1.1 407 Bad %s\r\n\r\n", got)
			return
		}
		_, _ = fmt.Fprintf(c, "HTTP/1.1 200 OK\r\nVia: test\r\n\r\n%s\n", r.RequestURI)
		echo(c)
	})
	cfg := allowing(entries...)
	cfg.Proxy = must(httpproxy.Parse("http://me:"+password+"@"+l.Addr().String(), noProxy))(t)
	return cfg
}

func (b *fixture) expectTunnel(address string) net.Conn {
	b.t.Helper()
	conn := b.connect(address)
	if got := must(bufio.NewReader(conn).ReadString('\n'))(b.t); got != address+"\n" {
		b.t.Fatalf("the proxy was asked for %q, want %q", got, address)
	}
	return conn
}

func TestTheProxyIsUsedWithNoOutsideDNS(t *testing.T) {
	v6 := "[" + world.ServerV6 + "]:443"
	b := newFixture(t, proxied(t, "p%40ss", nil, "far.test", v6))
	silent := must(b.world.ListenPacket("udp", world.Spare+":53"))(t)
	defer silent.Close()
	world.Rewrite(t, b.world.ResolvConf, "nameserver "+world.Spare+"\noptions timeout:30 attempts:5\n")
	b.expectTunnel(v6)
	expectEcho(t, b.expectTunnel("far.test:22"), "\x00through")

	conn := b.expectTunnel("far.test:80")
	must(io.WriteString(conn, "GET / HTTP/1.1\r\nHost: b.test\r\n\r\n"))(t)
	expectReset(t, conn)
	b.refused("b.test", events.NameOnWire, "b.test:80")
}

func TestTheProxyIsGuardedAndBypassedAsListed(t *testing.T) {
	b := newFixture(t, proxied(t, "p%40ss", []string{"wild.test", "localhost"}, "a.test", "a.test:7/udp", "*.wild.test", "mirror.test"))
	b.reaches("x.wild.test:80", world.ServerA)
	b.expectTunnel("a.test:80")
	b.expectRefusedAt("mirror.test:80")
	b.refused("mirror.test", events.AddressGuard, "")
	b.update(Change{AllowPrivate: prefixes("10.77.0.10/32")})
	b.expectTunnel("mirror.test:80")

	must(io.WriteString(must(b.dial("udp", "a.test:7"))(t), "x"))(t)
	b.awaitEvent(events.UpstreamFailed, "a.test")
}

func TestAProxysRefusalIsReportedWithoutTheCredentials(t *testing.T) {
	b := newFixture(t, proxied(t, "wrong", nil, "a.test"))
	b.expectRefusedAt("a.test:80")
	if m := b.event(events.UpstreamFailed, "a.test").Message; !strings.Contains(m, "407") || strings.Contains(m, "Basic") || strings.Contains(m, "wrong") {
		t.Errorf("got %q", m)
	}
}

func TestParseProxyNeverEchoesThePassword(t *testing.T) {
	for _, url := range []string{
		"", "me:secret@proxy.test", "https://me:secret@proxy.test", "http://me:secret@", "http://me:secret/x@proxy.test",
		"http://me:1#secret@proxy.test", "http://me:secret%zz@proxy.test", "http://me:secret@proxy.test:0", "http://me:secret@proxy.test:99999",
	} {
		if _, err := httpproxy.Parse(url, nil); err == nil || strings.Contains(err.Error(), "secret") {
			t.Errorf("%q: %v", url, err)
		}
	}
	if got := fmt.Sprintf("%+v", must(httpproxy.Parse("http://me:secret@Proxy.Test/", nil))(t)); got != "http://proxy.test:80" {
		t.Errorf("a proxy prints as %q", got)
	}
	if _, err := httpproxy.Parse("http://proxy.test", []string{"a b"}); err == nil {
		t.Error("a bad no-proxy entry was accepted")
	}
}

func TestTheNoProxyListReadsAsUsual(t *testing.T) {
	p := must(httpproxy.Parse("http://proxy.test", []string{"a.test", ".b.test", "c.test:443", "192.0.2.0/24", "127.0.0.1", "::1"}))(t)
	for host, want := range map[string]bool{
		"a.test": false, "x.a.test": false, "xa.test": true, "b.test": true, "x.b.test": false, "c.test": true,
		"192.0.2.9": false, "198.51.100.1": true, "localhost": false,
	} {
		if target, _ := policy.TargetOf(host, policy.TCP, 80); p.Carries(target) != want {
			t.Errorf("%s: proxied is %t", host, !want)
		}
	}
}
