package egress

import (
	"encoding/json"
	"errors"
	"fmt"
	"net"
	"os"
	"path/filepath"
	"reflect"
	"slices"
	"strconv"
	"strings"
	"sync"
	"testing"
	"time"

	"golang.org/x/net/dns/dnsmessage"
	"golang.org/x/sys/unix"

	"github.com/cordon/cordon/internal/egress/firewall"
	"github.com/cordon/cordon/internal/model/events"
	"github.com/cordon/cordon/internal/model/gatewaymsg"
	"github.com/cordon/cordon/internal/model/policy"
	"github.com/cordon/cordon/internal/model/route"
	"github.com/cordon/cordon/internal/process/keeper"
	"github.com/cordon/cordon/test/testenv"
	"github.com/cordon/cordon/test/world"
)

// A savedFixture is a fixture whose supervisor can die and be followed by another.
type savedFixture struct {
	*fixture
	config Config
	dir    string
	keeper *keeper.Keeper
	dead   []*Network
}

func newSavedFixture(t *testing.T, cfg Config) *savedFixture {
	world.Get(t)
	b := &savedFixture{config: cfg, dir: t.TempDir()}
	b.openKeeper(t)
	t.Cleanup(func() {
		check(t, b.keeper.Close())
		for _, n := range b.dead {
			_ = n.Close() // some of it is closed already
		}
	})
	b.fixture = newFixture(t, b.config)
	return b
}

func (b *savedFixture) openKeeper(t testing.TB) {
	b.keeper = must(keeper.Open(b.dir, keeper.Options{}))(t)
	b.config.Bucket = b.keeper.Bucket("network")
}

// crash does to the network what the supervisor's death does, and no more.
func (b *savedFixture) crash() {
	n := b.Network
	n.mu.Lock()
	defer n.mu.Unlock()
	b.keeper.Leave()
	n.closed, n.cfg.Record = true, func(events.Event) {}
	if c := n.gateway; c != nil {
		c.OnKill = func() {}
		defer c.Kill(nil)
	}
	n.asks.abandon()
	n.cancel()
	for _, r := range n.refusers {
		check(b.t, errors.Join(r.notifier.Close(), r.table.Close()))
	}
	n.listeners.Close()
	b.dead = append(b.dead, n)
}

// adopt starts the next supervisor, which may first change what was kept.
func (b *savedFixture) adopt(edits ...func(*keeper.Bucket)) {
	b.t.Helper()
	b.openKeeper(b.t)
	for _, edit := range edits {
		edit(b.config.Bucket)
	}
	b.Network = must(Adopt(b.complete(b.config)))(b.t)
	b.expectIntact()
}

// refusedAtOnce checks that the kernel itself refuses a connection.
func (b *fixture) refusedAtOnce(address string) bool {
	conn, err := b.dialAddr("tcp", address)
	if err == nil {
		_ = conn.Close()
	}
	return errors.Is(err, unix.ECONNREFUSED)
}

func (b *fixture) countOf(kind events.Type, host string) (total uint64) {
	b.Sync(b.t.Context())
	for _, e := range b.events(func(e events.Event) bool { return e.Type == kind && e.Host == host }) {
		total += e.Count
	}
	return total
}

func TestANetworkWorksWithNoSupervisorAndIsAdoptedWhole(t *testing.T) {
	port, local := serveA(t, echo), serveHost(t, "127.0.0.1", echo)
	cfg := allowing("a.test", "b.test", "a.test:7/udp", "[2001:db8::10]:80")
	cfg.MaxSendBytes = 1 << 20
	b := newSavedFixture(t, cfg)
	b.update(Change{Allow: rules("localhost:" + local), Revoke: rules("b.test"), Deny: rules("bad.wild.test"), AllowPrivate: prefixes("10.77.0.10/32")})
	b.update(Change{Allow: rules("*.wild.test"), For: time.Hour})
	wild, pid := b.lookUp("x.wild.test"), b.pid()
	open := []net.Conn{b.connect("a.test:" + port), b.connect("127.0.0.1:" + local), must(b.dial("udp", "a.test:7"))(t)}
	flowing := func() {
		t.Helper()
		for _, conn := range open {
			expectEcho(t, conn, "\x00")
		}
	}
	flowing()
	b.cannotReach(world.ServerC + ":80")
	b.Sync(t.Context())
	inForce, listing := b.Rules(), must(b.Inspect())(t).Firewall

	for round := range uint64(2) {
		before := must(b.Counters())(t)
		b.crash()
		flowing()
		b.reaches("a.test:80", world.ServerA)
		expectEcho(t, b.connect("[::1]:"+local), "new")
		expectEcho(t, must(b.dial("udp", "a.test:7"))(t), "new")
		if b.lookUp("x.wild.test") != wild || b.lookUp("b.test").IsValid() || !b.refusedAtOnce(world.ServerC+":80") {
			t.Fatal("names or refusals changed with no supervisor")
		}

		b.adopt()
		flowing()
		b.reaches("[2001:db8::10]:80", "2001:db8::10")
		after := must(b.Counters())(t)
		if b.pid() != pid || b.lookUp("x.wild.test") != wild || b.Cookie() != must(b.ns.Cookie())(t) {
			t.Error("the gateway, a stand-in or the cookie changed")
		}
		if got := b.Rules(); !reflect.DeepEqual(asJSON(t, got), asJSON(t, inForce)) {
			t.Errorf("the rules are %+v, want %+v", got, inForce)
		}
		if got := must(b.Inspect())(t).Firewall; !reflect.DeepEqual(got, listing) {
			t.Errorf("the firewall is %+v, want %+v", got, listing)
		}
		if after.QuotaUsedBytes <= before.QuotaUsedBytes || after.RefusedPackets != round+2 || b.counter("localhost:"+local).TxBytes != 1+5*(round+1) {
			t.Errorf("the counters went from %+v to %+v", before, after)
		}
		if kernel, lookups := b.countOf(events.Refused, world.ServerC), b.countOf(events.Refused, "b.test"); kernel != round+2 || lookups != round+1 {
			t.Errorf("%d packets and %d lookups were reported as refused in round %d", kernel, lookups, round)
		}
	}
	if allow, _, _ := b.Suggest(); !slices.Contains(allow, "x.wild.test") || !slices.Contains(allow, "b.test") {
		t.Errorf("the suggestion is %q", allow)
	}

	b.update(Change{Revoke: rules("a.test", "localhost:"+local)})
	expectReset(t, open[0])
	expectReset(t, open[1])
	b.update(Change{Allow: rules("localhost:" + local)})
	b.killGateway()
	expectEcho(t, b.connect("127.0.0.1:"+local), "after")
	b.reaches("x.wild.test:80", world.ServerA)
}

func asJSON(t testing.TB, v any) string { return string(must(json.Marshal(v))(t)) }

func TestWhatNeedsASupervisorWaitsForTheNext(t *testing.T) {
	for _, started := range []bool{true, false} {
		t.Run(fmt.Sprint("gateway=", started), func(t *testing.T) {
			listener, inside := brokerSocket(t)
			outside := filepath.Join(t.TempDir(), "out.sock")
			serveOn(t, must(new(net.ListenConfig).Listen(t.Context(), "unix", outside))(t), echo)
			cfg := asking("a.test", "c.test")
			cfg.Broker = &Broker{Listener: listener, Upstream: "unix:out.sock", DialUnix: dialUnix(outside)}
			b := newSavedFixture(t, cfg)
			if started {
				b.lookUp("c.test")
			}
			b.crash()
			resolver := must(b.dialAddr("udp", ResolverAddr+":53"))(t)
			must(resolver.Write(packQuestion(t, "a.test", dnsmessage.TypeA)))(t)
			broker, held := must(b.dialAddr("unix", inside))(t), b.beginConnect(world.ServerA+":"+serveA(t, echo))
			if started {
				b.reaches("c.test:80", world.ServerC) // for the first time, so it is resolved with no supervisor
			}

			b.adopt()
			var reply dnsmessage.Message
			buf := make([]byte, 512)
			check(t, reply.Unpack(buf[:must(resolver.Read(buf))(t)]))
			if addr := addressIn(reply); !addr.IsValid() || addr != b.lookUp("a.test") {
				t.Errorf("the lookup got %+v", reply)
			}
			expectEcho(t, broker, "broker")
			b.awaitHeld(1)
			check(t, b.Answer(t.Context(), world.ServerA, 0, true, false))
			expectEcho(t, held(), "\x00")
		})
	}
}

func TestTheWaitForASupervisorIsBoundedAndReported(t *testing.T) {
	listener, _ := brokerSocket(t)
	cfg := asking("a.test", "c.test")
	cfg.SupervisorTimeout, cfg.AskTimeout = 50*time.Millisecond, 50*time.Millisecond
	cfg.Broker = &Broker{Listener: listener, Upstream: "unix:none", DialUnix: dialUnix("/nonexistent")}
	b := newSavedFixture(t, cfg)
	b.lookUp("c.test")
	b.crash()
	if reply := b.query("udp", "a.test", dnsmessage.TypeA); reply.RCode != dnsmessage.RCodeServerFailure {
		t.Errorf("the lookup got %v", reply.RCode)
	}
	b.expectResetAt("127.0.0.1:8787")
	b.expectResetAt(world.ServerA + ":80")

	b.adopt()
	b.refused(world.ServerA, events.NoAnswer, world.ServerA+":80")
	for _, e := range []events.Event{b.event(events.UpstreamFailed, "a.test"), b.event(events.BrokerFailed, "")} {
		if !strings.Contains(e.Message, "no supervisor") {
			t.Errorf("got %q", e.Message)
		}
	}
	b.reaches("a.test:80", world.ServerA)
}

func TestWaitingLookupsDoNotHoldUpKnownNames(t *testing.T) {
	cfg := allowing("*.wild.test")
	cfg.SupervisorTimeout = time.Hour
	b := newSavedFixture(t, cfg)
	known := b.lookUp("known.wild.test")
	b.crash()
	flood := must(b.dialAddr("udp", ResolverAddr+":53"))(t)
	for i := range 400 {
		must(flood.Write(packQuestion(t, fmt.Sprintf("n%d.wild.test", i), dnsmessage.TypeA)))(t)
		if b.lookUp("known.wild.test") != known {
			t.Fatalf("the known name failed behind %d others", i)
		}
	}
	b.adopt()
}

func TestGrantsExpireWithNoSupervisor(t *testing.T) {
	port, local := serveA(t, echo), serveHost(t, "127.0.0.1", echo)
	b := newSavedFixture(t, allowing("a.test:80", world.ServerA+":80"))
	grants := rules("a.test", "192.0.2.8/29", "localhost:"+local)
	b.update(Change{Allow: grants, For: time.Hour})
	b.update(Change{Allow: rules("a.test:2222"), For: time.Hour})
	a := b.lookUp("a.test").String()
	open := []net.Conn{b.connect(a + ":" + port), b.connect(world.ServerA + ":" + port), b.connect("127.0.0.1:" + local)}
	for _, conn := range open {
		expectEcho(t, conn, "\x00")
	}
	b.update(Change{Revoke: grants, Allow: grants, For: time.Second})
	b.crash()

	for _, conn := range open {
		expectReset(t, conn)
	}
	for _, address := range []string{a + ":" + port, world.ServerA + ":" + port, world.ServerC + ":80"} {
		testenv.Eventually(t, "the kernel to refuse "+address, func() bool { return b.refusedAtOnce(address) })
	}
	b.expectResetAt("127.0.0.1:" + local)
	b.reaches("a.test:80", world.ServerA)
	b.reaches(world.ServerA+":80", world.ServerA)
	expectEcho(t, b.connect(a+":2222"), world.Greeting)

	b.adopt()
	if expired := b.events(func(e events.Event) bool { return e.Reason == events.Expired }); len(expired) != len(grants) || len(b.Rules().Allow) != 3 {
		t.Errorf("%+v expired, and %+v are left", expired, b.Rules().Allow)
	}
	testenv.Eventually(t, "the port to be the workload's again", func() bool {
		l, err := b.listenInside("127.0.0.1:" + local)
		return err == nil && l.Close() == nil
	})
}

func TestAdoptionAppliesTheOperatorsPresentPolicy(t *testing.T) {
	port := serveA(t, echo)
	cfg := allowing("a.test", "b.test")
	cfg.Operator.Floor = rules("v6.test")
	b := newSavedFixture(t, cfg)
	denied, kept := b.connect("a.test:"+port), b.connect("b.test:"+port)
	expectEcho(t, denied, "\x00")
	b.reaches("v6.test:80", "2001:db8::10")
	b.crash()
	b.config.Operator = policy.Operator{Floor: rules("c.test"), Deny: rules("a.test")}
	b.adopt()
	expectReset(t, denied)
	expectEcho(t, kept, "\x00")
	b.cannotReach("v6.test:80")
	b.reaches("c.test:80", world.ServerC)
	if e := b.event(events.PolicyChanged, ""); e.Reason != events.Reloaded {
		t.Errorf("got %+v", e)
	}
}

func TestAnswersOutlastTheSupervisor(t *testing.T) {
	port := serveA(t, echo)
	b := newSavedFixture(t, asking())
	answered := func(address string, approve, always bool) net.Conn {
		conn := b.connect(address)
		b.awaitHeld(1)
		check(t, b.Answer(t.Context(), address[:strings.IndexByte(address, ':')], 0, approve, always))
		return conn
	}
	lasting, brief := answered("a.test:"+port, true, false), answered("b.test:"+port, true, false)
	expectEcho(t, brief, "\x00")
	expectReset(t, answered("c.test:80", false, true))
	held := b.connect(world.ServerA + ":" + port)
	b.awaitHeld(1)
	expires := b.Asks()[0].Expires

	b.crash()
	check(t, brief.Close())
	expectEcho(t, lasting, "\x00")
	b.adopt()
	expectEcho(t, lasting, "\x00")
	b.awaitHeld(1)
	if ask := b.Asks()[0]; ask.Expires.Sub(expires).Abs() > firewall.HoldMargin/2 {
		t.Errorf("the ask ends at %v, not at %v", ask.Expires, expires)
	}
	b.expectResetAt("c.test:80")
	check(t, b.Answer(t.Context(), world.ServerA, 0, false, false))
	expectReset(t, held)
	allowed := func(want ...string) func() bool {
		return func() bool { return slices.Equal(must(b.Inspect())(t).Firewall.Allowed, want) }
	}
	testenv.Eventually(t, "only the open connection's approval to be left", allowed("a.test tcp "+port))
	check(t, lasting.Close())
	testenv.Eventually(t, "that one to go too", allowed())
}

func TestQuotasOutlastBothTheSupervisorAndTheGateway(t *testing.T) {
	cfg := allowing("a.test", "b.test")
	cfg.MaxSendBytesPerHost = 1000
	b := newSavedFixture(t, cfg)
	send := b.sink()
	send("b.test", 1)
	send("a.test", 300)
	pid := b.pid()
	b.crash()
	send("a.test", 300)
	check(t, unix.Kill(pid, unix.SIGKILL))
	b.adopt()
	b.awaitEvent(events.GatewayDied, "")
	if got := send("a.test", 1000); got != 400 {
		t.Errorf("%d bytes arrived, want the 400 that were left", got)
	}
}

func TestAChangeThatWasCutShortIsFinished(t *testing.T) {
	port := serveA(t, echo)
	for steps := range 3 {
		b := newSavedFixture(t, allowing("a.test", "b.test", "192.0.2.10/31:1-9"))
		revoked, kept := b.connect("a.test:"+port), b.connect("b.test:"+port)
		expectEcho(t, revoked, "\x00")
		local := serveHost(t, "127.0.0.1", echo)
		change := Change{Revoke: rules("a.test", "192.0.2.10/31:1-9"), Allow: rules(world.ServerC, "localhost:"+local, "[2001:db8::10]")}
		next, _, _, err := b.currentRules().Apply(change, b.checkFits)
		check(t, err)
		b.mu.Lock()
		for _, step := range []func() error{
			func() error { return b.saveRules(next) },
			func() error { _, err := b.openLoopback(next, nil); return err },
			func() error { return b.firewall.Update(next, b.asks.admittedTargets(), nil) },
		}[:steps+1] {
			check(t, step())
		}
		b.mu.Unlock()
		b.crash()
		b.cannotReach(world.ServerC + ":80") // the gateway has not heard of it

		b.adopt()
		expectReset(t, revoked)
		expectEcho(t, kept, "\x00")
		expectEcho(t, b.connect("127.0.0.1:"+local), "local")
		b.reaches(world.ServerC+":80", world.ServerC)
		b.reaches("[2001:db8::10]:80", "2001:db8::10")
	}
}

func TestAChangeThatFailedIsNotAdopted(t *testing.T) {
	b := newSavedFixture(t, allowing("a.test"))
	taken := serveOn(t, must(b.listenInside("127.0.0.1:0"))(t), echo)
	if _, err := b.Update(t.Context(), Change{Allow: rules("c.test", "localhost:"+taken)}); err == nil {
		t.Fatal("a port in use was allowed")
	}
	b.crash()
	b.adopt()
	b.cannotReach("c.test:80")
	b.reaches("a.test:80", world.ServerA)
}

func TestAGatewayOfAnotherVersionIsReplaced(t *testing.T) {
	b := newSavedFixture(t, Config{})
	b.lookUp("a.test")
	pid := b.pid()
	b.crash()
	b.adopt(func(bucket *keeper.Bucket) {
		record := json.RawMessage(fmt.Sprintf(`{"pid": %d, "value": {"version": %d}}`, pid, gatewaymsg.Version+1))
		check(t, bucket.Put("gateway", record, must(bucket.Get("gateway", nil))(t)...))
	})
	b.event(events.GatewayDied, "")
	if !b.lookUp("localhost").IsLoopback() || b.pid() == pid {
		t.Error("no new gateway serves")
	}
}

func TestAnUnknownFormatIsNotAdopted(t *testing.T) {
	b := newSavedFixture(t, allowing("a.test"))
	b.crash()
	b.openKeeper(t)
	check(t, b.config.Bucket.Put("network", json.RawMessage(`{"version": 2}`)))
	if _, err := Adopt(b.complete(b.config)); !errors.Is(err, keeper.ErrVersion) || !strings.Contains(err.Error(), "version 2") {
		t.Errorf("got %v", err)
	}
	if left := b.config.Bucket.Names(""); len(left) > 0 {
		t.Errorf("%q are left", left)
	}
	b.Network = must(New(Config{}))(t) // for the fixture to close
}

func TestFormat1IsAdopted(t *testing.T) {
	var sample map[string]json.RawMessage
	check(t, json.Unmarshal(must(os.ReadFile("testdata/kept-1.json"))(t), &sample))
	b := newSavedFixture(t, asking())
	b.crash()
	b.adopt(func(bucket *keeper.Bucket) {
		for name, value := range sample {
			check(t, bucket.Put(name, value))
		}
		base := json.RawMessage(`{"version": 1, "services": ["tcp", "udp", "dns-udp", "dns-tcp"]}`)
		check(t, bucket.Put("network", base, slices.Delete(must(bucket.Get("network", nil))(t), 2, 3)...))
	})
	want := `{"Mode":"allowlist","Allow":[{"Rule":"a.test","Operator":false,"Expires":"0001-01-01T00:00:00Z"},` +
		`{"Rule":"*.wild.test:80","Operator":false,"Expires":"2200-01-01T00:00:00Z"}],` +
		`"Deny":[{"Rule":"bad.wild.test","Operator":false,"Expires":"0001-01-01T00:00:00Z"}],"AllowPrivate":["10.77.0.10"]}`
	if got := asJSON(t, b.Rules()); got != want {
		t.Errorf("the rules are %s", got)
	}
	allow, private, notices := b.Suggest()
	if got := fmt.Sprint(allow, private, len(notices)); got != "[a.test:443] [10.77.0.10] 2" {
		t.Errorf("the suggestion is %s: %q", got, notices)
	}
	if slot := b.meter.Slot("a.test"); slot != 1 {
		t.Errorf("a.test has the slot %d", slot)
	}
	if got := b.lookUp("a.test").String(); got != "198.18.0.5" {
		t.Errorf("a.test stands at %s", got)
	}
	b.reaches("x.wild.test:80", world.ServerA)
	b.expectResetAt(world.ServerC + ":80")
	b.refused(world.ServerC, events.Rejected, world.ServerC+":80")
}

func TestCountersStoredByGoFieldNamesAreRead(t *testing.T) {
	var got Counters
	check(t, json.Unmarshal([]byte(`{"Hosts":[{"Host":"a.test","TxBytes":1,"RxPackets":2}],"RefusedBytes":3,
		"Routes":[{"Name":"model","InputTokens":4,"MaxTokens":5}]}`), &got))
	want := Counters{
		Hosts: []HostCounters{{Host: "a.test", TxBytes: 1, RxPackets: 2}}, RefusedBytes: 3,
		Routes: []RouteUsage{{Name: "model", Usage: route.Usage{InputTokens: 4}, MaxTokens: 5}},
	}
	if !reflect.DeepEqual(got, want) {
		t.Errorf("got %+v", got)
	}
}

// keeperPID returns that of the keeper which this process started.
func keeperPID(t *testing.T) int {
	for _, list := range must(filepath.Glob("/proc/self/task/*/children"))(t) {
		children, _ := os.ReadFile(list) // the thread may have ended
		for pid := range strings.FieldsSeq(string(children)) {
			if name, _ := os.ReadFile("/proc/" + pid + "/cmdline"); strings.Contains(string(name), "keeper") {
				return must(strconv.Atoi(pid))(t)
			}
		}
	}
	t.Fatal("no keeper is running")
	return 0
}

func TestNamesAndRulesWaitForAStalledKeeperWhileTheNetworkCanBeRead(t *testing.T) {
	b := newSavedFixture(t, allowing("a.test", "b.test"))
	open := b.connect("a.test:" + serveA(t, echo))
	expectEcho(t, open, "\x00")
	gateway, stalled := b.pid(), keeperPID(t)
	check(t, unix.Kill(stalled, unix.SIGSTOP))
	resume := sync.OnceFunc(func() { _ = unix.Kill(stalled, unix.SIGCONT) })
	defer resume()
	check(t, b.keeper.Bucket("filler").Put("x", strings.Repeat("x", 8<<20)))

	resolver := must(b.dialAddr("udp", ResolverAddr+":53"))(t)
	must(resolver.Write(packQuestion(t, "b.test", dnsmessage.TypeA)))(t)
	updated := make(chan error, 1)
	go func() {
		_, err := b.Update(t.Context(), Change{Allow: rules("c.test")})
		updated <- err
	}()
	testenv.Eventually(t, "the name and the rules to be queued", func() bool {
		saved, _, _ := rulesRecord().Load(b.config.Bucket)
		return b.firewall.StandIn("b.test").IsValid() && len(saved.Allow) == 3
	})
	expectEcho(t, open, "\x00")
	must(b.Counters())(t)
	check(t, resolver.SetReadDeadline(time.Now().Add(50*time.Millisecond)))
	if _, err := resolver.Read(make([]byte, 512)); err == nil || len(b.Rules().Allow) != 2 {
		t.Error("a name or a rule took effect before the keeper had it")
	}

	resume()
	check(t, errors.Join(<-updated, resolver.SetReadDeadline(time.Now().Add(testenv.Patience))))
	must(resolver.Read(make([]byte, 512)))(t)
	if b.reaches("c.test:80", world.ServerC); b.pid() != gateway {
		t.Error("the gateway was blamed for the delay")
	}
}
