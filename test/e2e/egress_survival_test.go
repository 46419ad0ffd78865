package e2e

import (
	"bufio"
	"fmt"
	"slices"
	"strings"
	"syscall"
	"testing"

	cordonv1 "github.com/cordon/cordon/gen/cordon/v1"
	"github.com/cordon/cordon/test/harness"
	"github.com/cordon/cordon/test/testenv"
	"github.com/cordon/cordon/test/world"
)

// A puppet is a script in a sandbox that evaluates what the test sends it. It
// does so over a connection through the gateway, and so needs no supervisor.
type puppet struct {
	t *testing.T
	*bufio.ReadWriter
}

// puppet needs a.test to be allowed.
func (b egressBox) puppet() puppet {
	b.t.Helper()
	server := egressListen(b.t)
	b.Supctl("exec", append([]string{"--detach", "--"}, egressPython(b.t, `
s = socket.create_connection(('a.test', int(sys.argv[1])), None)
for line in s.makefile():
    s.sendall(b'\0' + str(eval(line)).encode() + b'\n')
`, server.port)...)...).OK()
	conn := server.next()
	return puppet{b.t, bufio.NewReadWriter(bufio.NewReader(conn), bufio.NewWriter(conn))}
}

func (p puppet) start(format string, args ...any) {
	p.t.Helper()
	_, _ = fmt.Fprintf(p, format+"\n", args...) // Flush reports it
	harness.Check(p.t, p.Flush())
}

func (p puppet) result() string {
	p.t.Helper()
	line, err := p.ReadString('\n')
	harness.Check(p.t, err)
	return strings.Trim(line, "\x00\n")
}

// reaches reports whether a byte gets to a host's counting server.
func (p puppet) reaches(host string) bool {
	p.t.Helper()
	p.start("count(%q, 1)", host)
	return p.result() == "1"
}

func TestEgressGoesOnWithNoSupervisorAndIsAdopted(t *testing.T) {
	for _, signal := range []syscall.Signal{syscall.SIGKILL, syscall.SIGTERM} {
		t.Run(signal.String(), func(t *testing.T) {
			s := harness.Start(t, harness.Flags("--on-exit", "keep"))
			box := egressLaunch(t, s.Caller, "--allow", "a.test", "--allow", "b.test")
			box.Supctl("allow", "*.wild.test", "--for", "1h").OK()
			box.Supctl("revoke", "b.test").OK()
			inside, gateway := box.puppet(), s.Helper(box.Sandbox, "gateway")
			egressEqual(t, "a.test is reached", inside.reaches("a.test"), true)
			policy, before := box.Inspect().Sandbox.GetPolicy().String(), harness.HostCounters(box.Counters(), "a.test")

			s.End(signal)
			for host, want := range map[string]bool{"a.test": true, "b.test": false, world.ServerC: false} {
				egressEqual(t, host+" is reached with no supervisor", inside.reaches(host), want)
			}
			inside.start("count('first.wild.test', 1)")
			s.Restart()
			egressEqual(t, "the first lookup, which waited", inside.result(), "1")

			after := box.Inspect()
			egressEqual(t, "the policy", after.Sandbox.GetPolicy().String(), policy)
			egressEqual(t, "isolation", after.Isolation.GetStatus(), cordonv1.IsolationStatus_ISOLATION_STATUS_SANDBOXED)
			egressEqual(t, "the gateway", s.Helper(box.Sandbox, "gateway"), gateway)
			counters := box.Counters()
			egressEqual(t, "counting went on", harness.HostCounters(counters, "a.test").GetTxBytes() > before.GetTxBytes(), true)
			// A name is asked for in both families.
			for host, want := range map[string]uint64{"b.test": 2, world.ServerC: 1} {
				egressEqual(t, "refusals of "+host, egressDenial(t, counters.GetDenials(), host, egressNotAllowed).GetCount(), want)
			}

			harness.Check(t, syscall.Kill(gateway, syscall.SIGKILL))
			box.AwaitEvent(cordonv1.EventType_EVENT_TYPE_GATEWAY_DIED, "")
			box.reaches("http://a.test/", "http://first.wild.test/")
		})
	}
}

func TestEgressGrantExpiresWithNoSupervisor(t *testing.T) {
	s := harness.Start(t)
	box := egressLaunch(t, s.Caller, "--allow", "a.test")
	inside := box.puppet()
	box.Supctl("allow", "c.test", "--for", "1h").OK()
	egressEqual(t, "c.test is reached under the grant", inside.reaches("c.test"), true)
	box.Supctl("allow", "c.test:7000", "--for", "2s").OK()
	box.Supctl("revoke", "c.test").OK()
	s.Kill()
	testenv.Eventually(t, "the grant to end", func() bool { return !inside.reaches("c.test") })
	egressEqual(t, "a.test is still reached", inside.reaches("a.test"), true)

	s.Restart()
	egressEqual(t, "what expired", box.awaitReason(egressChanged, cordonv1.EventReason_EVENT_REASON_EXPIRED).GetRule(), "c.test:7000")
	egressEqualList(t, "rules", box.allowed(), "a.test")
}

func TestEgressIsNoWiderThanAskedWhenAChangeIsCutShort(t *testing.T) {
	s := harness.Start(t)
	box := egressLaunch(t, s.Env("CORDON_RECONNECT=0"), "--allow", "a.test")
	inside := box.puppet()
	s.World.ResetLogs()
	for round := range 6 {
		verb := map[bool]string{false: "allow", true: "revoke"}[slices.Contains(box.allowed(), world.ServerA)]
		// So many rules that the change lasts, and the kill falls ever later in it.
		rules := []string{world.ServerA}
		for i := range 2000 {
			rules = append(rules, fmt.Sprintf("198.51.100.%d:%d-%d", i%250, 3*i+1, 3*i+2))
		}
		change, idle := box.Background(verb, rules...), harness.CPUTicks(t, s.PID())
		testenv.Eventually(t, "the change to be under way", func() bool { return harness.CPUTicks(t, s.PID()) > idle+round || change.Ended() })
		s.Kill()
		acknowledged := change.Wait().Code == 0
		if open := inside.reaches(world.ServerA); acknowledged && open != (verb == "allow") {
			t.Errorf("after %s was acknowledged the host is open: %t", verb, open)
		}
		egressEqual(t, "a host that was never asked for is reached", inside.reaches(world.ServerC), false)

		s.Restart()
		listed := box.allowed()
		granted := slices.Contains(listed, world.ServerA)
		if len(listed) != map[bool]int{false: 1, true: 1 + len(rules)}[granted] || acknowledged && granted != (verb == "allow") {
			t.Errorf("%s was acknowledged: %t, and left %d rules", verb, acknowledged, len(listed))
		}
		egressEqual(t, "the host is reached", inside.reaches(world.ServerA), granted)
		egressEqual(t, "isolation", box.Inspect().Isolation.GetStatus(), cordonv1.IsolationStatus_ISOLATION_STATUS_SANDBOXED)
		t.Logf("%s: acknowledged %t, granted %t", verb, acknowledged, granted)
	}
	egressEqual(t, "connections to the forbidden server", s.World.Connections(world.ServerC+":7000"), 0)
}
