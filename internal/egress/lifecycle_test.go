package egress

import (
	"errors"
	"fmt"
	"io"
	"io/fs"
	"net"
	"net/netip"
	"os"
	"os/exec"
	"runtime"
	"strconv"
	"strings"
	"sync/atomic"
	"testing"
	"time"

	"golang.org/x/net/dns/dnsmessage"
	"golang.org/x/sys/unix"

	"github.com/cordon/cordon/internal/cgroup"
	"github.com/cordon/cordon/internal/egress/gatewayproc"
	"github.com/cordon/cordon/internal/model/errdefs"
	"github.com/cordon/cordon/internal/model/events"
	"github.com/cordon/cordon/internal/model/gatewaymsg"
	"github.com/cordon/cordon/internal/model/policy"
	"github.com/cordon/cordon/internal/netns"
	"github.com/cordon/cordon/test/testenv"
	"github.com/cordon/cordon/test/world"
)

func TestTheGatewayStartsOnFirstUseAndIsConfined(t *testing.T) {
	b := newFixture(t, allowing("a.test"))
	inheritable := must(unix.Open("/", unix.O_RDONLY, 0))(t)
	defer unix.Close(inheritable)
	b.Sync(t.Context())
	b.update(Change{Allow: rules("c.test")})
	if b.pid() != 0 {
		t.Fatal("a gateway runs for an idle sandbox")
	}
	b.reaches("c.test:80", world.ServerC)

	proc := fmt.Sprint("/proc/", b.pid())
	for _, task := range must(os.ReadDir(proc + "/task"))(t) {
		status := string(must(os.ReadFile(proc + "/task/" + task.Name() + "/status"))(t))
		for _, want := range []string{
			fmt.Sprintf("Uid:\t%d\t%[1]d\t%[1]d\t%[1]d", gatewayUID), "CapPrm:\t0000000000000000", "NoNewPrivs:\t1", "Seccomp:\t2",
		} {
			if !strings.Contains(status, want) {
				t.Errorf("thread %s lacks %q", task.Name(), want)
			}
		}
	}
	for _, kind := range []string{"pid", "mnt", "ipc", "uts", "net"} {
		if shared := must(os.Readlink(proc+"/ns/"+kind))(t) == must(os.Readlink("/proc/self/ns/"+kind))(t); shared != (kind == "net") {
			t.Errorf("the %s namespace is shared: %t", kind, shared)
		}
	}
	check(t, fs.WalkDir(os.DirFS(proc+"/root/"), ".", func(path string, d fs.DirEntry, err error) error {
		if err == nil && !d.IsDir() && path != "etc/ssl/certs/ca-certificates.crt" {
			t.Errorf("its root has %s", path)
		}
		return err
	}))
	if err := os.Mkdir(proc+"/root/x", 0o755); !errors.Is(err, unix.EROFS) {
		t.Errorf("its root is writable: %v", err)
	}
	if n := countFiles(t, b.pid(), "/") - countFiles(t, b.pid(), os.DevNull); n > 0 {
		t.Errorf("it holds %d of the host's files open", n)
	}
}

func TestTheGatewayImportsNoRPCLibrary(t *testing.T) {
	out := must(exec.CommandContext(t.Context(), testenv.RequireTool(t, "go"), "list", "-deps", "../child/gateway").Output())(t)
	if deps := string(out); strings.Contains(deps, "grpc") || strings.Contains(deps, "protobuf") || !strings.Contains(deps, "dnsmessage") {
		t.Errorf("its imports are:\n%s", deps)
	}
}

func TestAKilledGatewayResetsItsConnectionsAndComesBack(t *testing.T) {
	var starts atomic.Int32
	cfg := allowing("a.test")
	cfg.Cgroup = func() (cgroup.Placement, error) {
		if starts.Add(1) == 2 {
			return cgroup.Placement{}, errors.New("no room")
		}
		return cgroup.Placement{}, nil
	}
	b := newFixture(t, cfg)
	address := b.lookUp("a.test").String() + ":" + serveA(t, echo)
	conn := b.connect(address)
	expectEcho(t, conn, "\x00")
	b.killGateway()
	expectReset(t, conn)

	expectEcho(t, b.connect(address), "\x00with no new lookup")
	deaths := b.eventsOf(events.GatewayDied)
	if len(deaths) != 2 || !strings.HasSuffix(deaths[0].Message, "SIGKILL") || !strings.HasSuffix(deaths[1].Message, "no room") {
		t.Errorf("got %+v", deaths)
	}
}

func TestCookieIsThatOfTheSandboxsNamespace(t *testing.T) {
	listener, _ := brokerSocket(t)
	cfg := allowing("a.test")
	cfg.Broker = &Broker{Listener: listener, Upstream: "localhost:1"}
	for _, b := range []*fixture{newFixture(t, cfg), newFixture(t, Config{})} {
		if want := must(b.ns.Cookie())(t); b.Cookie() != want {
			t.Errorf("got %d, want %d", b.Cookie(), want)
		}
	}
}

func TestARequestOutsideTheTableEndsTheGateway(t *testing.T) {
	b := newFixture(t, allowing("a.test"))
	b.lookUp("a.test")
	a := policy.Target{Name: "a.test", Protocol: policy.TCP, Port: 80}
	report := func(o gatewaymsg.Occurrence) []gatewaymsg.Report {
		return []gatewaymsg.Report{{Occurrence: o, Count: 1}}
	}
	g := newFakeGateway(t, b.Network)
	for name, r := range map[string]gatewaymsg.Request{
		"unknown operation": {Op: "exec"},
		"stray ack":         {Op: gatewaymsg.OpAck, ID: 7},
		"no name":           {Op: gatewaymsg.OpLookup},
		"odd name":          {Op: gatewaymsg.OpLookup, Target: policy.Target{Name: "A.test"}},
		"zone":              {Op: gatewaymsg.OpSlot, Target: policy.Target{Addr: netip.MustParseAddr("2001:db8::1%x")}},
		"ask without --ask": {Op: gatewaymsg.OpAsk, Target: a},
		"stray release":     {Op: gatewaymsg.OpRelease, Target: a},
		"TCP reply socket":  {Op: gatewaymsg.OpReplySocket, Target: a},
		"no broker":         {Op: gatewaymsg.OpBroker},
		"no broker to fail": {Op: gatewaymsg.OpReport, Reports: report(gatewaymsg.Occurrence{Kind: gatewaymsg.BrokerFailed})},
		"unknown kind":      {Op: gatewaymsg.OpReport, Reports: report(gatewaymsg.Occurrence{Kind: "ended"})},
		"long text":         {Op: gatewaymsg.OpReport, Reports: report(gatewaymsg.Occurrence{Kind: gatewaymsg.Connected, Detail: strings.Repeat("x", 256)})},
		"many reports":      {Op: gatewaymsg.OpReport, Reports: make([]gatewaymsg.Report, gatewaymsg.MaxReports+1)},
	} {
		if _, _, err := g.request(r); err == nil {
			t.Errorf("%s was accepted", name)
		}
	}

	other := policy.Target{Name: "b.test", Protocol: policy.UDP, Port: 7}
	for _, op := range []gatewaymsg.Op{gatewaymsg.OpLookup, gatewaymsg.OpSlot, gatewaymsg.OpReplySocket} {
		replies, descriptors, err := g.request(gatewaymsg.Request{Op: op, ID: 1, Target: other})
		check(t, err)
		if replies[0].OK || descriptors > 0 {
			t.Errorf("%s was granted against the policy", op)
		}
	}

	// The runtime answers SIGQUIT with a dump, which is no frame.
	check(t, unix.Kill(b.pid(), unix.SIGQUIT))
	if e := b.awaitEvent(events.GatewayDied, ""); strings.Contains(e.Message, "goroutine") || !strings.Contains(e.Message, "misbehaved") {
		t.Errorf("got %q", e.Message)
	}
	b.reaches("a.test:80", world.ServerA)
}

func TestAFloodIsFoldedOrPacedButFullyCounted(t *testing.T) {
	b := newFixture(t, allowing("a.test"))
	conn := must(b.dialAddr("udp", ResolverAddr+":53"))(t)
	const lookups, refusals = 2000, gatewayproc.RequestBurst + 1000
	for range lookups {
		ask53(t, conn, "a.test", dnsmessage.TypeA)
	}
	var count uint64
	testenv.Eventually(t, "every lookup to be counted", func() bool {
		count = 0
		for _, e := range b.eventsOf(events.Lookup) {
			count += e.Count
		}
		return count == lookups
	})
	if n := len(b.eventsOf(events.Lookup)); n > lookups/4 {
		t.Errorf("%d lookups made %d events", lookups, n)
	}

	began := time.Now()
	for range refusals {
		ask53(t, conn, "b.test", dnsmessage.TypeA)
	}
	if took, least := time.Since(began), (refusals-gatewayproc.RequestBurst-1)*gatewayproc.RequestInterval; took < least || len(b.eventsOf(events.Refused)) != refusals {
		t.Errorf("%d refusals were recorded in %v", len(b.eventsOf(events.Refused)), took)
	}
}

func TestCloseLeavesNothingAtAnyStage(t *testing.T) {
	world.Get(t)
	port := serveA(t, echo)
	stages := map[string]func(*testing.T){
		"failed New": func(t *testing.T) {
			cfg := allowing("localhost:8787")
			listener, _ := brokerSocket(t)
			cfg.Broker = &Broker{Listener: listener, Upstream: "localhost:1"}
			_, err := New(cfg)
			expectError(t, err, errdefs.InvalidArgument, "spec.network.allow")
		},
		"New": func(t *testing.T) { check(t, must(New(allowing("a.test")))(t).Close()) },
		"failed Attach": func(t *testing.T) {
			n := must(New(allowing("a.test")))(t)
			if n.Attach(must(os.Open("/proc/self/ns/net"))(t)) == nil {
				t.Error("the host's namespace was attached")
			}
			check(t, n.Close())
		},
		"Attach after Close": func(t *testing.T) {
			n := must(New(allowing("a.test")))(t)
			check(t, n.Close())
			if n.Use(must(NewBuilder().NewSpare(n.Topology(), nil))(t)) == nil {
				t.Error("a closed network was attached")
			}
			n.Serve()
		},
		"idle": func(t *testing.T) { newFixture(t, allowing("a.test")) },
		"starting": func(t *testing.T) {
			must(must(newFixture(t, Config{}).dialAddr("udp", ResolverAddr+":53"))(t).Write([]byte{0}))(t)
		},
		"busy, then stopped": func(t *testing.T) {
			b := newFixture(t, asking("a.test", "a.test:7/udp", "localhost:5432"))
			b.update(Change{Allow: rules("b.test"), For: time.Hour})
			expectEcho(t, b.connect("a.test:"+port), "\x00")
			expectEcho(t, must(b.dial("udp", "a.test:7"))(t), "x")
			b.connect("c.test:80")
			b.awaitHeld(1)
			check(t, unix.Kill(b.pid(), unix.SIGSTOP))
			check(t, errors.Join(b.Close(), b.Close()))
			_, err := b.Update(t.Context(), Change{Allow: rules("c.test")})
			expectError(t, err, errdefs.SandboxNotRunning, "")
			b.Sync(t.Context())
			if deaths := b.eventsOf(events.GatewayDied); len(deaths) > 0 {
				t.Errorf("got %+v", deaths)
			}
		},
	}
	for name, stage := range stages {
		files, goroutines := countFiles(t, os.Getpid(), ""), runtime.NumGoroutine()
		t.Run(name, stage)
		testenv.Eventually(t, "the descriptors and goroutines of "+name+" to end", func() bool {
			return countFiles(t, os.Getpid(), "") <= files && runtime.NumGoroutine() <= goroutines
		})
		if _, err := unix.Wait4(-1, nil, unix.WNOHANG, nil); !errors.Is(err, unix.ECHILD) {
			t.Errorf("%s left a process: %v", name, err)
		}
	}
}

func TestASpareAllowsNothingAndServesOnce(t *testing.T) {
	b := &fixture{t: t, world: world.Get(t)}
	builder, topology := NewBuilder(), TopologyOf(policy.Allowlist, netip.Prefix{})
	check(t, must(builder.NewSpare(topology, nil))(t).Close()) // so that the next is built from what this left
	spare := must(builder.NewSpare(topology, nil))(t)
	b.ns = must(netns.FromFile(must(spare.Namespace())(t)))(t)
	if !b.refusedAtOnce(world.ServerA + ":80") {
		t.Error("a spare allows a connection")
	}
	b.Network = must(New(b.complete(allowing(world.ServerA))))(t)
	t.Cleanup(b.stop)
	check(t, b.Use(spare))
	check(t, spare.Close())
	b.Serve()
	b.reaches(world.ServerA+":80", world.ServerA)
	b.expectIntact()

	for what, unfit := range map[string]*Spare{"used": spare, "of mode none": must(builder.NewSpare(Topology{}, nil))(t)} {
		n := must(New(allowing("a.test")))(t)
		if n.Use(unfit) == nil {
			t.Errorf("a spare that is %s was taken", what)
		}
		check(t, n.Close())
	}
}

func TestARunThatUsedItsGatewayHasTheNextRunsStartedEarly(t *testing.T) {
	builder := NewBuilder()
	begin := func(oneRun bool) *fixture {
		cfg := allowing("a.test")
		cfg.Builder, cfg.OneRun = builder, oneRun
		return newFixture(t, cfg)
	}
	// expected reports whether the next run would start its gateway early.
	expected := func() bool { _, ok := builder.expected.Load(gatewayUID); return ok }
	end := func(b *fixture, want bool) {
		t.Helper()
		if check(t, b.Close()); expected() != want {
			t.Fatalf("a gateway is expected: %t, want %t", !want, want)
		}
	}
	early := func() *fixture {
		b := begin(true)
		testenv.Eventually(t, "a gateway with no traffic", func() bool { return b.pid() != 0 })
		return b
	}

	lasting := begin(false)
	lasting.reaches("a.test:80", world.ServerA)
	end(lasting, false)
	first := begin(true)
	first.reaches("a.test:80", world.ServerA)
	end(first, true)
	end(begin(false), true)

	second := early()
	second.reaches("a.test:80", world.ServerA)
	second.cannotReach("c.test:80")
	end(second, true)
	unused := early()
	unused.Sync(t.Context())
	end(unused, false)
}

func TestAnIdleNetworkHoldsFewDescriptors(t *testing.T) {
	world.Get(t)
	before := countFiles(t, os.Getpid(), "") + 1 // and the fixture's own
	b := newFixture(t, allowing("a.test"))
	atMost := func(n int) {
		testenv.Eventually(t, fmt.Sprint("at most ", n, " descriptors"), func() bool { return countFiles(t, os.Getpid(), "") <= before+n })
	}
	atMost(9)
	b.lookUp("a.test")
	atMost(12)
}

func TestAnIdleGatewayGivesItsGarbageBack(t *testing.T) {
	b := newFixture(t, allowing("a.test"))
	address := b.lookUp("a.test").String() + ":" + serveA(t, echo)
	anonymous := func() (kib int) {
		maps := string(must(os.ReadFile(fmt.Sprintf("/proc/%d/smaps", b.pid())))(t))
		// The race detector never gives its own memory back. It puts the heap at this address.
		raced, counts := strings.Contains(maps, "\nc000000000-"), true
		for line := range strings.Lines(maps) {
			if first := strings.Fields(line)[0]; !strings.HasSuffix(first, ":") {
				counts = !raced || strings.HasPrefix(first, "c00")
			} else if first == "Anonymous:" && counts {
				kib += must(strconv.Atoi(strings.Fields(line)[1]))(t)
			}
		}
		return kib
	}
	var open []net.Conn
	for range 400 {
		open = append(open, b.connect(address))
		expectEcho(t, open[len(open)-1], "\x00")
	}
	busy := anonymous()
	for _, conn := range open {
		check(t, conn.Close())
	}
	testenv.Eventually(t, fmt.Sprintf("it to shrink from %d KiB", busy), func() bool { return anonymous() < busy-1024 })
	t.Logf("%d KiB, then %d", busy, anonymous())
}

func TestBulkTrafficDoesNotKeepTheGatewayFromAChange(t *testing.T) {
	b := newFixture(t, allowing("a.test", "b.test"))
	conn := b.connect("a.test:" + serveA(t, func(c net.Conn) { _, _ = io.CopyN(c, zeros{}, 64<<30) }))
	must(io.CopyN(io.Discard, conn, 16<<20))(t)
	drained := make(chan error)
	go func() {
		_, err := io.Copy(io.Discard, conn)
		drained <- err
	}()
	b.reaches("b.test:80", world.ServerA)
	b.update(Change{Revoke: rules("a.test")})
	if err := <-drained; !errors.Is(err, unix.ECONNRESET) || len(b.eventsOf(events.GatewayDied)) > 0 {
		t.Errorf("the download ended with %v, after %+v", err, b.eventsOf(events.GatewayDied))
	}
}

type zeros struct{}

func (zeros) Read(p []byte) (int, error) { return len(p), nil }
