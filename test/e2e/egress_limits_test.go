package e2e

import (
	"fmt"
	"io"
	"net"
	"strings"
	"sync"
	"sync/atomic"
	"testing"

	"github.com/cordon/cordon/internal/model/gatewaymsg"
	"github.com/cordon/cordon/test/harness"
	"github.com/cordon/cordon/test/testenv"
)

func TestEgressQuotaForEachHostIsExact(t *testing.T) {
	box := egressLaunch(t, harness.Start(t).Caller, "--allow", "a.test", "--allow", "b.test", "--max-send-per-host", "100KB")
	box.python(`say(count('a.test', 60_000), count('a.test', 40_000), count('a.test', 1), count('b.test', 70_000))`).
		WantOut("60000 40000 refused 70000\n").WantErr("a.test:7000", "quota")
	counters := box.Counters()
	egressDenial(t, counters.GetDenials(), "a.test", egressQuota)
	egressEqual(t, "charged to a.test", harness.HostCounters(counters, "a.test").GetQuotaUsedBytes(), 100_000)
	egressEqual(t, "charged to b.test", harness.HostCounters(counters, "b.test").GetQuotaUsedBytes(), 70_000)

	box.Exec(egressCurl("-o", "/dev/null", "-w", "%{size_download}", "http://b.test/mb/1")...).WantOut("1048576")
	box.Supctl("revoke", "a.test").OK()
	box.Supctl("allow", "a.test").OK()
	box.refuses("a.test", egressQuota, "http://a.test/")
}

func TestEgressTotalQuotaBoundsWhatAllServersReceive(t *testing.T) {
	const quota, senders = 1 << 20, 8
	s := harness.Start(t)
	box := egressLaunch(t, s.Caller, "--allow", "*.wild.test", "--max-send", "1MiB")
	server := egressListen(t)
	client, proceed := box.converse(`
conns = [socket.create_connection((f'h{i}.wild.test', int(sys.argv[1]))) for i in range(int(sys.argv[2]))]
input()
for _ in range(32):
    for s in conns:
        try:
            s.sendall(bytes(1 << 16))
        except ConnectionError:
            pass
`, server.port, fmt.Sprint(senders))
	var received atomic.Int64
	var reading sync.WaitGroup
	for range senders {
		conn := server.next()
		reading.Go(func() {
			n, _ := io.Copy(io.Discard, conn) // ends in a reset
			received.Add(n)
			_ = conn.Close()
		})
	}
	proceed()
	client.Wait().WantCode(0)
	reading.Wait()
	if got := received.Load(); got == 0 || got > quota {
		t.Errorf("the servers received %d bytes under a quota of %d", got, quota)
	}
	box.refuses("other.wild.test", egressQuota, "http://other.wild.test/")
	egressEqual(t, "charged", box.Counters().GetQuotaUsedBytes(), quota)
	egressLaunch(t, s.Caller, "--allow", "*.wild.test", "--max-send", "1MiB").reaches("http://other.wild.test/")
}

func TestEgressQuotaCountsDatagrams(t *testing.T) {
	box := egressLaunch(t, harness.Start(t).Caller, "--allow", "a.test", "--allow", "a.test:7/udp", "--max-send", "10KB")
	box.python(`
with socket.socket(type=socket.SOCK_DGRAM) as s:
    for _ in range(9):
        s.sendto(bytes(1000), ('a.test', 7))
        s.recv(1000)
say(count('a.test', 1000), count('a.test', 1))
`).WantOut("1000 refused\n")
}

func TestEgressLimitOnNamesHitsOnlyThatSandbox(t *testing.T) {
	// A small range lowers the limit to its 256 addresses, less the link's four.
	const limit = 252
	s := harness.Start(t, harness.Config("network: {stand_in_range: 198.18.0.0/24}"))
	box, other := egressLaunch(t, s.Caller, "--allow", "*.wild.test"), egressLaunch(t, s.Caller, "--allow", "*.wild.test")
	box.python(`say(sum(query(f'n{i}.wild.test')[1] for i in range(300)))`).WantOut(fmt.Sprintln(limit))
	if message := box.refuses("more.wild.test", egressLimit, "http://more.wild.test/").GetMessage(); !strings.Contains(message, fmt.Sprint(limit)) {
		t.Errorf("the refusal does not state the limit: %s", message)
	}
	box.reaches("http://n0.wild.test/", fmt.Sprintf("http://n%d.wild.test/", limit-1))
	egressEqual(t, "counted at the limit", harness.HostCounters(box.Counters(), "n0.wild.test").GetRxBytes() > 0, true)
	other.reaches("http://more.wild.test/")
}

func TestEgressLimitOnConnectionsHitsOnlyThatSandbox(t *testing.T) {
	if harness.Race() {
		testenv.RunsElsewhere(t, "test RACE=", "with the race detector, the gateway outgrows its memory bound before it reaches the limit")
	}
	s := harness.Start(t)
	box, other := egressLaunch(t, s.Caller, "--allow", "a.test"), egressLaunch(t, s.Caller, "--allow", "a.test")
	server := egressListen(t)
	client, proceed := box.converse(`
import resource
resource.setrlimit(resource.RLIMIT_NOFILE, (resource.getrlimit(resource.RLIMIT_NOFILE)[1],) * 2)
address, conns = socket.gethostbyname('a.test'), []
for _ in range(int(sys.argv[2])):
    conns.append(socket.create_connection((address, int(sys.argv[1]))))
    assert conns[-1].recv(1) == b'!'
say('full')
input()
`, server.port, fmt.Sprint(gatewaymsg.MaxConnections))
	var conns []net.Conn
	for range gatewaymsg.MaxConnections {
		conn := server.next()
		_, err := io.WriteString(conn, "!")
		harness.Check(t, err)
		conns = append(conns, conn)
	}
	client.AwaitOut("full")
	box.Exec(egressCurl("http://a.test/")...).WantFailure().WantErr(fmt.Sprint(gatewaymsg.MaxConnections))
	box.awaitReason(egressRefused, egressLimit)
	other.reaches("http://a.test/")

	proceed()
	client.Wait().WantCode(0)
	for _, conn := range conns {
		harness.Check(t, conn.Close())
	}
	testenv.Eventually(t, "room for a connection", func() bool { return box.Exec(egressCurl("http://a.test/")...).Code == 0 })
}
