package e2e

import (
	"testing"

	"github.com/cordon/cordon/test/harness"
	"github.com/cordon/cordon/test/world"
)

// egressTry makes one attempt on a literal address, and succeeds whatever comes of it.
const egressTry = `
how, host = sys.argv[1:]
s = socket.socket(socket.AF_INET6 if ':' in host else socket.AF_INET, socket.SOCK_STREAM if how == 'tcp' else socket.SOCK_DGRAM)
try:
    if how == 'sendto':
        s.sendto(b'x', (host, 7))
    else:
        s.connect((host, 2222 if how == 'tcp' else 7))
        s.send(b'x')
    s.recv(99)
    say('reached')
except (ConnectionError, PermissionError):
    say('refused')
`

func TestEgressLiteralWithNoRouteIsRefusedAndReported(t *testing.T) {
	harness.NativeOnly(t, harness.AlwaysALink)
	s := harness.Start(t)
	const v6 = "[" + world.ServerV6 + "]"
	for _, c := range []struct{ mode, how, host, rule string }{
		{"none", "tcp", world.ServerA, world.ServerA + ":2222"},
		{"none", "tcp", "::ffff:" + world.ServerA, world.ServerA + ":2222"},
		{"none", "udp", world.ServerA, world.ServerA + ":7/udp"},
		{"none", "sendto", world.ServerA, world.ServerA + ":7/udp"},
		{"none", "tcp", world.ServerV6, v6 + ":2222"},
		{"none", "udp", world.ServerV6, v6 + ":7/udp"},
		{"allowlist", "tcp", world.ServerV6, v6 + ":2222"},
		{"allowlist", "udp", world.ServerV6, v6 + ":7/udp"},
		{"allowlist", "sendto", world.ServerV6, v6 + ":7/udp"},
	} {
		command := append([]string{"--fail-on-denied", "--"}, egressPython(t, egressTry, c.how, c.host)...)
		s.Run(append([]string{"--network", c.mode}, command...)...).WantCode(123).WantOutHas("refused").WantErr("no rule allows it", "--allow ", c.rule)
		s.Run(append([]string{"--allow", c.rule}, command...)...).WantCode(0).WantOut("reached\n")
	}
}

func TestEgressLiteralWithNoRouteIsReportedOnceAcrossARestartAndCanBeAllowed(t *testing.T) {
	s := harness.Start(t, harness.Survivable())
	none, box := egressLaunch(t, s.Caller), egressLaunch(t, s.Caller, "--allow", "a.test")
	const url = "http://[" + world.ServerV6 + "]/"
	egressEqual(t, "the reason", none.refuses(world.ServerA, egressNotAllowed, "http://"+world.ServerA).GetMessage(),
		world.ServerA+":80 is not allowed: the sandbox has no network; launch one with --allow "+world.ServerA+":80")
	box.refuses(world.ServerV6, egressNotAllowed, url)

	s.Kill()
	s.Restart()
	box.Supctl("allow", box.refuses(world.ServerV6, egressNotAllowed, url).GetSuggestedRule()).OK()
	box.reaches(url)
	counters := box.Counters()
	egressEqual(t, "refused packets", counters.GetRefusedPackets(), 2)
	egressEqual(t, "refusals", egressDenial(t, counters.GetDenials(), world.ServerV6, egressNotAllowed).GetCount(), 2)
	none.refuses(world.ServerC, egressNotAllowed, "http://"+world.ServerC)
}

// egressStayInside only asks the kernel about routes, and talks to itself.
const egressStayInside = `
for family, host in (socket.AF_INET, sys.argv[1]), (socket.AF_INET6, sys.argv[2]):
    with socket.socket(family, socket.SOCK_DGRAM) as probe:
        probe.connect((host, 53))
        own = probe.getsockname()[0]
    socket.getaddrinfo(host, 80)
    server = socket.create_server(('', 0), family=family)
    socket.create_connection((own, server.getsockname()[1])).close()
    socket.socket(family).connect_ex((own, 1))
    socket.socket(family, socket.SOCK_DGRAM).sendto(b'x', (own, 1))
socket.getaddrinfo('localhost', 80)
say(*{a[4][0] for a in socket.getaddrinfo('localhost', 80, flags=socket.AI_ADDRCONFIG)})
`

func TestEgressProbingForARouteIsNoRefusal(t *testing.T) {
	harness.NativeOnly(t, harness.AlwaysALink)
	s := harness.Start(t)
	command := append([]string{"--fail-on-denied", "--"}, egressPython(t, egressStayInside, world.ServerA, world.ServerV6)...)
	for _, mode := range []string{"none", "allowlist"} {
		s.Run(append([]string{"--network", mode}, command...)...).WantCode(0).WantOut("127.0.0.1\n")
	}
	s.Run(append([]string{"--allow", world.ServerV6}, command...)...).WantCode(0)
}

func TestEgressOwnServerDoesNotAnswerForAnotherAddress(t *testing.T) {
	egressLaunch(t, harness.Start(t).Caller).python(`
server = socket.create_server(('', 8000), family=socket.AF_INET6, dualstack_ipv6=True)
for host in sys.argv[1:]:
    say(socket.socket(socket.AF_INET6 if ':' in host else socket.AF_INET).connect_ex((host, 8000)) == 0)
`, "127.0.0.1", "::1", world.ServerA, world.ServerV6).WantOut("True\nTrue\nFalse\nFalse\n")
}
