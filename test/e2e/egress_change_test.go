package e2e

import (
	"errors"
	"io"
	"strconv"
	"strings"
	"syscall"
	"testing"
	"time"

	cordonv1 "github.com/cordon/cordon/gen/cordon/v1"
	"github.com/cordon/cordon/test/harness"
	"github.com/cordon/cordon/test/world"
)

// holdConnection opens a connection to a name of the world's first server. wantCut
// has the client send on it, and wants both ends reset with nothing delivered.
func (b egressBox) holdConnection(host string) (wantCut func()) {
	b.t.Helper()
	server := egressListen(b.t)
	client, proceed := b.converse(`
s = socket.create_connection((sys.argv[1], int(sys.argv[2])))
s.send(b'before\n')
input()
try:
    s.send(b'after\n')
    say(s.recv(9))
except ConnectionError:
    say('reset')
`, host, server.port)
	conn := server.next()
	egressReadLine(b.t, conn)
	return func() {
		b.t.Helper()
		proceed()
		if n, err := conn.Read(make([]byte, 9)); !errors.Is(err, syscall.ECONNRESET) {
			b.t.Fatalf("want the server's end reset, but it read %d bytes and %v", n, err)
		}
		client.Wait().WantOut("reset\n")
	}
}

func TestEgressAllowAndRevokeTakeEffectAtOnce(t *testing.T) {
	box := egressLaunch(t, harness.Start(t).Caller, "--allow", "c.test")
	for _, host := range []string{"a.test", world.ServerA} {
		box.Supctl("allow", box.refuses(host, egressNotAllowed, "http://"+host).GetSuggestedRule()).OK()
		box.reaches("http://" + host)
		box.Supctl("revoke", box.allowed()[1]).OK()
		box.refuses(host, egressNotAllowed, "http://"+host)
	}
	box.reaches("http://c.test/")
	egressEqual(t, "granted", box.awaitReason(egressChanged, cordonv1.EventReason_EVENT_REASON_GRANTED).GetRule(), "a.test")
	egressEqual(t, "revoked", box.awaitReason(egressChanged, cordonv1.EventReason_EVENT_REASON_REVOKED).GetRule(), "a.test")
}

func TestEgressRevokeAndDenyCutOpenConnectionsAndKeepCounters(t *testing.T) {
	s := harness.Start(t)
	for _, c := range []struct{ verb, host string }{{"revoke", "a.test"}, {"revoke", world.ServerA}, {"deny", "a.test"}} {
		t.Run(c.verb+" "+c.host, func(t *testing.T) {
			box := egressLaunch(t, s.Caller, "--allow", c.host, "--allow", "b.test")
			box.Exec(egressCurl("-o", "/dev/null", "http://"+c.host+"/mb/1")...).OK()
			wantCut := box.holdConnection(c.host)
			server := egressListen(t)
			bystander, _ := box.converse(`say(socket.create_connection(('b.test', int(sys.argv[1]))).makefile().readline())`, server.port)
			conn := server.next()

			box.Supctl(c.verb, c.host).OK()
			wantCut()
			_, err := io.WriteString(conn, "still open\n")
			harness.Check(t, err)
			bystander.Wait().WantOut("still open\n\n")
			if got := harness.HostCounters(box.Counters(), c.host).GetRxBytes(); got < 1<<20 {
				t.Errorf("after a download of 1 MiB and the change, %d bytes are counted", got)
			}
		})
	}
}

func TestEgressDenyingAnAddressCutsTheNamesThatLeadToIt(t *testing.T) {
	box := egressLaunch(t, harness.Start(t).Caller, "--allow", "a.test", "--allow", "c.test")
	wantCut := box.holdConnection("a.test")
	box.Supctl("deny", world.ServerA).OK()
	wantCut()
	box.reaches("http://c.test/")
}

func TestEgressRevokedNameIsClosedToItsRememberedAddress(t *testing.T) {
	box := egressLaunch(t, harness.Start(t).Caller, "--allow", "a.test")
	const lookup, use = `say(socket.gethostbyname(sys.argv[1]))`, `say(count(sys.argv[1], 1))`
	address := box.python(lookup, "a.test").OK()
	box.Supctl("revoke", "a.test").OK()
	box.Supctl("allow", "c.test").OK()
	if other := box.python(lookup, "c.test").OK(); other == address {
		t.Errorf("c.test was given %s, which a.test had", other)
	}
	box.python(use, address).WantOut("refused\n").WantErr("a.test:7000")
	box.Supctl("allow", "a.test").OK()
	box.python(use, address).WantOut("1\n")
}

func TestEgressRevokeSaysWhenAnotherRuleStillCoversTheHost(t *testing.T) {
	box := egressLaunch(t, harness.Start(t).Caller, "--allow", "*.wild.test", "--allow", "x.wild.test")
	box.Supctl("revoke", "X.Wild.Test.").WantCode(0).WantErr("*.wild.test")
	box.reaches("http://x.wild.test/")
	box.Supctl("revoke", "x.wild.test").WantCode(125).WantErr("x.wild.test")
}

func TestEgressIsNeverOpenNorShutWhileRulesChange(t *testing.T) {
	s := harness.Start(t)
	box := egressLaunch(t, s.Caller, "--allow", "a.test:7000", "--allow", world.ServerA+":7000")
	s.World.ResetLogs()
	client, proceed := box.converse(`
import select
allowed, forbidden, rounds = set(), set(), 0
say('started')
while rounds < 20000 and not select.select([0], [], [], 0)[0]:
    allowed |= {count('a.test', 1), count(sys.argv[1], 1)}
    forbidden |= {count('c.test', 1), count(sys.argv[2], 1)}
    rounds += 1
say(allowed, forbidden, rounds > 1)
`, world.ServerA, world.ServerC)
	client.AwaitOut("started")
	for i := range 10 {
		// These overlap the rules in use, so that the firewall's entries are replaced.
		rules := []string{"a.test:6000-" + strconv.Itoa(7000+i), "192.0.2.8/31", world.ServerA, world.ServerC + ":6999"}
		box.Supctl("allow", rules...).OK()
		box.Supctl("revoke", rules...).OK()
	}
	proceed()
	client.Wait().WantOut("started\n{'1'} {'refused'} True\n")
	egressEqual(t, "connections to the forbidden server", s.World.Connections(world.ServerC+":7000"), 0)
}

func TestEgressTemporaryGrantExpires(t *testing.T) {
	box := egressLaunch(t, harness.Start(t).Caller, "--allow", "c.test")
	before := time.Now()
	box.Supctl("allow", "a.test", "c.test", "--for", "1h").OK()
	rules := box.Inspect().Sandbox.GetPolicy().GetAllow()
	for _, rule := range rules {
		temporary := rule.GetExpireTime().AsTime().Sub(before).Round(10*time.Minute) == time.Hour
		egressEqual(t, rule.GetRule()+" ends in an hour", temporary, rule.GetRule() == "a.test")
	}
	egressEqual(t, "rules", len(rules), 2)

	// The connection is made under the long grant, so that a slow machine has time for it.
	wantCut := box.holdConnection("a.test")
	box.Supctl("allow", "a.test:1024-65535", "--for", "500ms").OK()
	box.Supctl("revoke", "a.test").OK()
	expired := box.awaitReason(egressChanged, cordonv1.EventReason_EVENT_REASON_EXPIRED)
	egressEqual(t, "what expired", expired.GetRule(), "a.test:1024-65535")
	wantCut()
	box.python(`say(count('a.test', 1), count('c.test', 1))`).WantOut("refused 1\n")
	egressEqualList(t, "rules", box.allowed(), "c.test")
}

func TestEgressRulesAreChangedOnlyByTheOwnerOfANetworkedSandbox(t *testing.T) {
	s := harness.Start(t)
	box := egressLaunch(t, s.Caller, "--allow", "a.test")
	for _, args := range [][]string{{"allow", "c.test"}, {"revoke", "a.test"}, {"deny", "a.test"}, {"suggest"}, {"events"}, {"counters"}} {
		s.As(harness.Bob).Sandbox(box.ID).Supctl(args[0], args[1:]...).WantCode(125).WantErr(box.ID)
		box.Supctl(args[0], args[1:]...).OK()
	}
	egressLaunch(t, s.Caller).Supctl("allow", "a.test").WantCode(125).WantErr("--network allowlist")
}

func TestEgressSuggestionMakesTheSameJobWork(t *testing.T) {
	s := harness.Start(t, harness.Config("network: {floor: [v6.test], deny: [bad.wild.test]}"))
	user := s.In(s.TempDir())
	urls := []string{"https://a.test/", "https://a.test/again", "http://c.test/", "http://" + world.ServerA, "http://v6.test/"}
	for name, c := range map[string]struct{ flags, want []string }{
		"reached": {[]string{"--network", "public"}, []string{"a.test:443", "c.test:80", world.ServerA + ":80"}},
		// A name that was refused at its lookup never showed a port.
		"refused": {[]string{"--allow", "unused.test"}, []string{"a.test", "c.test", world.ServerA + ":80"}},
	} {
		t.Run(name, func(t *testing.T) {
			trial := egressLaunch(t, user, c.flags...)
			trial.Exec(egressCurl(append(urls, "http://bad.wild.test/")...)...).WantFailure()
			trial.Teardown()
			trial.Supctl("suggest").WantCode(0).WantErr("left out", "bad.wild.test")

			trial.user.Host("sh", "-c", "supctl suggest "+trial.ID+" >spec.yaml").OK()
			box := egressLaunch(t, user, "-f", "spec.yaml")
			egressEqualList(t, "rules", box.allowed(), append([]string{"!v6.test"}, c.want...)...)
			box.reaches(urls...)
			box.refuses("b.test", egressNotAllowed, "http://b.test/")
		})
	}
}

func TestEgressSuggestionKeepsPrivateRangesLoopbackAndUDP(t *testing.T) {
	s := harness.Start(t)
	user, port := s.In(s.TempDir()), egressServeOnHost(t, "127.0.0.1")
	const job = `
with socket.socket(type=socket.SOCK_DGRAM) as s:
    s.sendto(b'ping', ('a.test', 7))
    say(s.recv(9).decode(), count('mirror.test', 1), count('2001:db8::10', 2))
`
	trial := egressLaunch(t, user, "--allow", "*.test", "--allow", "a.test/udp", "--allow", "2001:db8::/64", "--allow", "localhost:"+port)
	trial.python(job).WantOut("ping refused 2\n")
	trial.reaches("http://localhost:" + port)
	for _, format := range []string{"", "-o json"} {
		user.Host("sh", "-c", "supctl suggest "+trial.ID+" "+format+" >spec").OK()
		box := egressLaunch(t, user, "-f", "spec")
		box.python(job).WantOut("ping 1 2\n")
		box.reaches("http://localhost:" + port)
		if rules := box.allowed(); len(rules) != 4 || strings.Contains(strings.Join(rules, " "), "*") {
			t.Errorf("want one exact rule for each of 4 destinations, but got %q", rules)
		}
	}
}
