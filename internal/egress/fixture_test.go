package egress

import (
	"bufio"
	"context"
	"encoding/binary"
	"errors"
	"fmt"
	"io"
	"log/slog"
	"net"
	"net/http"
	"net/netip"
	"os"
	"slices"
	"strings"
	"sync"
	"testing"
	"time"

	"golang.org/x/net/dns/dnsmessage"
	"golang.org/x/sys/unix"

	"github.com/cordon/cordon/internal/cgroup"
	_ "github.com/cordon/cordon/internal/child/gateway"
	"github.com/cordon/cordon/internal/egress/gatewayproc"
	"github.com/cordon/cordon/internal/egress/ruleset"
	"github.com/cordon/cordon/internal/model/account"
	"github.com/cordon/cordon/internal/model/errdefs"
	"github.com/cordon/cordon/internal/model/events"
	"github.com/cordon/cordon/internal/model/gatewaymsg"
	"github.com/cordon/cordon/internal/model/policy"
	"github.com/cordon/cordon/internal/netns"
	"github.com/cordon/cordon/internal/process/ipc"
	"github.com/cordon/cordon/internal/seccomp"
	"github.com/cordon/cordon/test/testenv"
	"github.com/cordon/cordon/test/world"
)

func TestMain(m *testing.M) {
	// The fuzzer's workers would lose their pipes on the way into the world, and need none.
	if slices.ContainsFunc(os.Args, func(arg string) bool { return strings.HasPrefix(arg, "-test.fuzz=") }) {
		os.Exit(m.Run())
	}
	world.Main(m)
}

const gatewayUID = 61234

// A fixture is a Network with the real gateway, and a namespace to be its sandbox.
type fixture struct {
	*Network
	t     testing.TB
	world *world.World
	ns    *netns.Namespace

	eventsMu sync.Mutex
	recorded []events.Event
}

func must[T any](v T, err error) func(testing.TB) T {
	return func(t testing.TB) T {
		t.Helper()
		check(t, err)
		return v
	}
}

func check(t testing.TB, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

func rules(entries ...string) (parsed []policy.Rule) {
	for _, entry := range entries {
		r, _, err := policy.Parse(entry)
		if err != nil {
			panic(err)
		}
		parsed = append(parsed, r)
	}
	return parsed
}

func prefixes(entries ...string) (parsed []netip.Prefix) {
	for _, entry := range entries {
		parsed = append(parsed, netip.MustParsePrefix(entry))
	}
	return parsed
}

func allowing(entries ...string) Config {
	return Config{Request: policy.Request{Mode: policy.Allowlist, Allow: rules(entries...)}}
}

// complete fills in what every test's Config has in common.
func (b *fixture) complete(cfg Config) Config {
	cfg.User = account.User{UID: gatewayUID, GID: gatewayUID}
	cfg.Filter = must(seccomp.Gateway())(b.t)
	if cfg.Cgroup == nil {
		cfg.Cgroup = func() (cgroup.Placement, error) { return cgroup.Placement{}, nil }
	}
	cfg.Log = slog.New(slog.NewTextHandler(b.t.Output(), nil))
	cfg.Record = func(e events.Event) {
		b.eventsMu.Lock()
		defer b.eventsMu.Unlock()
		b.recorded = append(b.recorded, e)
	}
	return cfg
}

func newFixture(t testing.TB, cfg Config) *fixture {
	t.Helper()
	b := &fixture{t: t, world: world.Get(t)}
	b.ns = must(netns.New())(t)
	b.Network = must(New(b.complete(cfg)))(t)
	t.Cleanup(b.stop)
	check(t, b.Attach(b.namespaceFile()))
	check(t, b.Keep())
	b.Serve()
	return b
}

func (b *fixture) namespaceFile() *os.File {
	return must(b.ns.Dup())(b.t)
}

func (b *fixture) stop() {
	if err := b.Close(); err != nil {
		b.t.Error(err)
	}
	_ = b.ns.Close()
	if b.t.Failed() {
		for _, e := range ruleset.First(b.events(nil)) {
			b.t.Logf("event: %+v", e)
		}
	}
}

func (b *fixture) events(keep func(events.Event) bool) []events.Event {
	b.eventsMu.Lock()
	defer b.eventsMu.Unlock()
	return slices.DeleteFunc(slices.Clone(b.recorded), func(e events.Event) bool { return keep != nil && !keep(e) })
}

func (b *fixture) eventsOf(kind events.Type) []events.Event {
	return b.events(func(e events.Event) bool { return e.Type == kind })
}

// event returns the last event of a type about a host. It must be there after a
// Sync, with no waiting.
func (b *fixture) event(kind events.Type, host string) events.Event {
	b.t.Helper()
	b.Sync(b.t.Context())
	found := b.events(func(e events.Event) bool { return e.Type == kind && e.Host == host })
	if len(found) == 0 {
		b.t.Fatalf("no %s event about %q", kind, host)
	}
	return found[len(found)-1]
}

func (b *fixture) awaitEvent(kind events.Type, host string) events.Event {
	b.t.Helper()
	testenv.Eventually(b.t, fmt.Sprintf("a %s event about %q", kind, host), func() bool {
		return len(b.events(func(e events.Event) bool { return e.Type == kind && e.Host == host })) > 0
	})
	return b.event(kind, host)
}

// refused checks the reason and the suggested rule of a refusal.
func (b *fixture) refused(host string, reason events.Reason, suggested string) events.Event {
	b.t.Helper()
	e := b.event(events.Refused, host)
	if e.Reason != reason || e.SuggestedRule != suggested {
		b.t.Fatalf("got %+v, want the reason %s and the suggestion %q", e, reason, suggested)
	}
	return e
}

func (b *fixture) update(c Change) []string {
	b.t.Helper()
	return must(b.Update(b.t.Context(), c))(b.t)
}

// pid returns the gateway's, or 0.
func (b *fixture) pid() int {
	b.mu.Lock()
	defer b.mu.Unlock()
	if b.gateway == nil {
		return 0
	}
	return b.gateway.PID()
}

func (b *fixture) killGateway() {
	b.t.Helper()
	pid, deaths := b.pid(), len(b.eventsOf(events.GatewayDied))
	if pid == 0 {
		b.t.Fatal("no gateway is running")
	}
	check(b.t, unix.Kill(pid, unix.SIGKILL))
	testenv.Eventually(b.t, "the gateway's death", func() bool { return len(b.eventsOf(events.GatewayDied)) > deaths })
}

// dialAddr connects from the sandbox to a literal address.
func (b *fixture) dialAddr(network, address string) (conn net.Conn, err error) {
	err = b.ns.Do(func() error {
		conn, err = (&net.Dialer{Timeout: testenv.Patience, KeepAlive: -1}).DialContext(context.Background(), network, address)
		return err
	})
	if err != nil {
		return nil, err
	}
	b.t.Cleanup(func() { _ = conn.Close() })
	return conn, conn.SetDeadline(time.Now().Add(testenv.Patience))
}

func (b *fixture) query(network, name string, kind dnsmessage.Type) (reply dnsmessage.Message) {
	b.t.Helper()
	conn := must(b.dialAddr(network, ResolverAddr+":53"))(b.t)
	defer conn.Close()
	return ask53(b.t, conn, name, kind)
}

func packQuestion(t testing.TB, name string, kind dnsmessage.Type) []byte {
	question := dnsmessage.Question{Name: dnsmessage.MustNewName(name + "."), Type: kind, Class: dnsmessage.ClassINET}
	return must((&dnsmessage.Message{Questions: []dnsmessage.Question{question}}).Pack())(t)
}

func ask53(t testing.TB, conn net.Conn, name string, kind dnsmessage.Type) (reply dnsmessage.Message) {
	t.Helper()
	packed := packQuestion(t, name, kind)
	buf := make([]byte, 512)
	if _, stream := conn.(*net.TCPConn); stream {
		must(conn.Write(append(binary.BigEndian.AppendUint16(nil, uint16(len(packed))), packed...)))(t)
		must(io.ReadFull(conn, buf[:2]))(t)
		buf = buf[:binary.BigEndian.Uint16(buf)]
		must(io.ReadFull(conn, buf))(t)
	} else {
		must(conn.Write(packed))(t)
		buf = buf[:must(conn.Read(buf))(t)]
	}
	check(t, reply.Unpack(buf))
	return reply
}

// lookUp returns a name's address, or the zero address.
func (b *fixture) lookUp(name string) netip.Addr {
	b.t.Helper()
	return addressIn(b.query("udp", name, dnsmessage.TypeA))
}

func addressIn(reply dnsmessage.Message) netip.Addr {
	for _, answer := range reply.Answers {
		if a, ok := answer.Body.(*dnsmessage.AResource); ok {
			return netip.AddrFrom4(a.A)
		}
	}
	return netip.Addr{}
}

var errNoSuchHost = errors.New("no such host")

// dial connects from the sandbox as a client would.
func (b *fixture) dial(network, address string) (net.Conn, error) {
	b.t.Helper()
	host, port, err := net.SplitHostPort(address)
	check(b.t, err)
	if _, err := netip.ParseAddr(host); err != nil {
		addr := b.lookUp(host)
		if !addr.IsValid() {
			return nil, errNoSuchHost
		}
		host = addr.String()
	}
	return b.dialAddr(network, net.JoinHostPort(host, port))
}

func (b *fixture) connect(address string) *net.TCPConn {
	b.t.Helper()
	conn, _ := must(b.dial("tcp", address))(b.t).(*net.TCPConn)
	return conn
}

// get fetches / from address, and returns the body.
func (b *fixture) get(address string) (string, error) {
	b.t.Helper()
	conn, err := b.dial("tcp", address)
	if err != nil {
		return "", err
	}
	defer conn.Close()
	return roundTrip(conn, "GET / HTTP/1.1\r\nHost: "+strings.TrimSuffix(address, ":80")+"\r\n\r\n")
}

func roundTrip(conn net.Conn, request string) (string, error) {
	if _, err := io.WriteString(conn, request); err != nil {
		return "", err
	}
	response, err := http.ReadResponse(bufio.NewReader(conn), nil)
	if err != nil {
		return "", err
	}
	defer response.Body.Close()
	body, err := io.ReadAll(response.Body)
	return string(body), err
}

// reaches checks that a web server at the given real address answers.
func (b *fixture) reaches(address, server string) {
	b.t.Helper()
	if body, err := b.get(address); err != nil || !strings.HasSuffix(body, " via "+server+"\n") {
		b.t.Fatalf("GET %s: %q, %v; want an answer from %s", address, body, err, server)
	}
}

func (b *fixture) cannotReach(address string) {
	b.t.Helper()
	if body, err := b.get(address); err == nil || errors.Is(err, os.ErrDeadlineExceeded) {
		b.t.Fatalf("GET %s: %q, %v; want a prompt failure", address, body, err)
	}
}

// expectReset reads to the end, and returns what came before the reset.
func expectReset(t testing.TB, conn net.Conn) string {
	t.Helper()
	data, err := io.ReadAll(conn)
	if !errors.Is(err, unix.ECONNRESET) {
		t.Fatalf("read %d bytes and then %v, want a reset", len(data), err)
	}
	return string(data)
}

func expectEcho(t testing.TB, conn net.Conn, text string) {
	t.Helper()
	must(io.WriteString(conn, text))(t)
	got := make([]byte, len(text))
	if _, err := io.ReadFull(conn, got); err != nil || string(got) != text {
		t.Fatalf("sent %.40q, got back %.40q, %v", text, got, err)
	}
}

func expectError(t testing.TB, err error, reason errdefs.Reason, field string) {
	t.Helper()
	if e, ok := errors.AsType[*errdefs.Error](err); !ok || e.Reason != reason || e.Field != field {
		t.Fatalf("got %v (%s), want %s in %q", err, errdefs.ReasonOf(err), reason, field)
	}
}

func echo(conn net.Conn) {
	// The wrapper keeps io.Copy from splicing, whose pipes would count as leaks.
	_, _ = io.Copy(struct{ io.Writer }{conn}, struct{ io.Reader }{conn})
}

// serveOn runs handle for each connection until the test ends, and returns the port.
func serveOn(t testing.TB, l net.Listener, handle func(net.Conn)) string {
	t.Cleanup(func() { _ = l.Close() })
	go func() {
		for {
			conn, err := l.Accept()
			if err != nil {
				return
			}
			go func() {
				defer conn.Close()
				handle(conn)
			}()
		}
	}()
	_, port, _ := net.SplitHostPort(l.Addr().String())
	return port
}

// serveA adds a fixture to a.test's server.
func serveA(t testing.TB, handle func(net.Conn)) (port string) {
	return serveOn(t, must(world.Get(t).Listen("tcp", world.ServerA+":0"))(t), handle)
}

// serveHost adds a fixture to the world's host.
func serveHost(t testing.TB, addr string, handle func(net.Conn)) (port string) {
	world.Get(t)
	return serveOn(t, must(new(net.ListenConfig).Listen(t.Context(), "tcp", net.JoinHostPort(addr, "0")))(t), handle)
}

func (b *fixture) counter(host string) HostCounters {
	b.t.Helper()
	for _, h := range must(b.Counters())(b.t).Hosts {
		if h.Host == host {
			return h
		}
	}
	return HostCounters{}
}

func (b *fixture) expectIntact() {
	b.t.Helper()
	if r := must(b.Inspect())(b.t); len(r.Mismatches) > 0 {
		b.t.Fatalf("mismatches: %q", r.Mismatches)
	}
}

// A fakeGateway sends a Network whatever messages a test likes.
type fakeGateway struct {
	t       testing.TB
	n       *Network
	session *gatewayproc.Session
	peer    *ipc.Conn
}

func newFakeGateway(t testing.TB, n *Network) *fakeGateway {
	conn, file, err := ipc.Pair(gatewayproc.Limits())
	check(t, err)
	peer := must(ipc.FromFile(file, ipc.Limits{Bytes: ipc.MaxBytes, Files: ipc.MaxFiles}))(t)
	g := &fakeGateway{t, n, gatewayproc.NewSession(t.Context(), conn, nil), peer}
	t.Cleanup(func() {
		g.session.Kill(nil)
		_ = peer.Close()
	})
	return g
}

// serve has the Network handle the next message, and returns the replies so far.
func (g *fakeGateway) serve() (r gatewaymsg.Request, replies []gatewaymsg.Reply, descriptors int, err error) {
	r, err = g.session.ServeOne(g.n.handle)
	g.session.Send(gatewaymsg.Order{}) // marks the end
	g.session.Flush()
	for {
		var order gatewaymsg.Order
		files := must(g.peer.Recv(&order))(g.t)
		if ipc.CloseAll(files); order.Reply == nil {
			return r, replies, descriptors, err
		}
		replies, descriptors = append(replies, *order.Reply), descriptors+len(files)
	}
}

func (g *fakeGateway) request(r gatewaymsg.Request) (replies []gatewaymsg.Reply, descriptors int, err error) {
	check(g.t, g.peer.Send(r))
	_, replies, descriptors, err = g.serve()
	return replies, descriptors, err
}
