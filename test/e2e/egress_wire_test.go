package e2e

import (
	"crypto/tls"
	"encoding/binary"
	"encoding/hex"
	"io"
	"net"
	"slices"
	"testing"

	"github.com/cordon/cordon/test/harness"
	"github.com/cordon/cordon/test/world"
)

func egressWantNoRequestFor(t *testing.T, host string) {
	t.Helper()
	for _, r := range harness.World(t).Requests() {
		if r.Host == host || r.ServerName == host {
			t.Errorf("a request for %s reached the server: %+v", host, r)
		}
	}
}

func TestEgressAllowedNameDoesNotOpenItsNeighbour(t *testing.T) {
	s := harness.Start(t)
	box := egressLaunch(t, s.Caller, "--allow", "a.test")
	requests := [][]string{
		{"--connect-to", "b.test:443:a.test:443", "https://b.test/"},
		{"-H", "Host: b.test", "http://a.test/"},
		{"-H", "Host: B.TEST.:80", "http://a.test/"},
		{"--request-target", "http://b.test/", "http://a.test/"},
		// The second request on a connection that the first has opened.
		{"http://a.test/", "--next", "-H", "Host: b.test", "http://a.test/"},
	}
	s.World.ResetLogs()
	for _, request := range requests {
		box.refuses("b.test", egressOnWire, request...)
	}
	egressWantNoRequestFor(t, "b.test")
	egressEqual(t, "the event's reason", box.AwaitEvent(egressRefused, "b.test").GetReason(), egressOnWire)

	box.Supctl("allow", "b.test").OK()
	for _, request := range requests {
		box.Exec(egressCurl(request...)...).WantCode(0).WantOutHas(" via ").WantNowhere("supctl:")
	}
}

// egressHello returns a real TLS hello for a name, with one more extension: the
// decoy encrypted hello that browsers send.
func egressHello(t *testing.T, name string) string {
	t.Helper()
	near, far := net.Pipe()
	ended := make(chan error)
	go func() { ended <- tls.Client(near, &tls.Config{ServerName: name}).HandshakeContext(t.Context()) }()
	defer func() { _, _ = far.Close(), <-ended }()
	record := make([]byte, 1<<14)
	n, err := far.Read(record)
	harness.Check(t, err)

	const extensionECH, keySize, payloadSize = 0xfe0d, 32, 144
	decoy := slices.Concat([]byte{0, 0, 1, 0, 1, 7, 0, keySize}, make([]byte, keySize), []byte{0, payloadSize}, make([]byte, payloadSize))
	hello := binary.BigEndian.AppendUint16(record[:n], extensionECH)
	hello = append(binary.BigEndian.AppendUint16(hello, uint16(len(decoy))), decoy...)

	const recordLength, messageLength, sessionID = 3, 7, 43
	suites := sessionID + 1 + int(hello[sessionID])
	compression := suites + 2 + int(binary.BigEndian.Uint16(hello[suites:]))
	extensions := compression + 1 + int(hello[compression])
	for _, at := range []int{recordLength, messageLength, extensions} {
		binary.BigEndian.PutUint16(hello[at:], uint16(len(hello)-at-2))
	}
	return hex.EncodeToString(hello)
}

func TestEgressTLSHelloWithADecoyExtensionIsJudgedByItsName(t *testing.T) {
	const script = `
hello, size = bytes.fromhex(sys.argv[1]), int(sys.argv[2])
with socket.create_connection(('a.test', 443)) as s:
    s.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    try:
        for at in range(0, len(hello), size):
            s.send(hello[at:at + size])
        say('server hello' if s.recv(1) == b'\x16' else 'no server hello')
    except ConnectionError:
        say('reset')
`
	box := egressLaunch(t, harness.Start(t).Caller, "--allow", "a.test")
	for _, segmentSize := range []string{"16384", "3"} {
		box.python(script, egressHello(t, "a.test"), segmentSize).WantOut("server hello\n")
		box.python(script, egressHello(t, "b.test"), segmentSize).WantOut("reset\n").WantErr("b.test", "TLS server name")
	}
}

func TestEgressRelayIsInvisibleToOtherProtocols(t *testing.T) {
	box := egressLaunch(t, harness.Start(t).Caller, "--allow", "a.test")
	box.python(`say(socket.create_connection(('a.test', 2222)).makefile().read(), count('a.test', 8 << 20), count('a.test', 0))`).
		WantOut(world.Greeting + " 8388608 0\n")

	// Each opening could still become TLS or HTTP, and is followed by a wait for the server.
	server := egressListen(t)
	for _, opening := range []string{"\x16", "G", "GET ", "GET key\r\n", "PRI", "SSH-2.0-x\r\n"} {
		client, _ := box.converse(`
with socket.create_connection(('a.test', int(sys.argv[1]))) as s:
    s.send(sys.argv[2].encode())
    say(s.makefile().read())
`, server.port, opening)
		conn, got := server.next(), make([]byte, len(opening))
		_, err := io.ReadFull(conn, got)
		harness.Check(t, err)
		egressEqual(t, "what the server read", string(got), opening)
		_, err = io.WriteString(conn, "heard")
		harness.Check(t, err)
		harness.Check(t, conn.Close())
		client.Wait().WantOut("heard\n")
	}
}

func TestEgressUpstreamResetIsNeverACleanEnd(t *testing.T) {
	box := egressLaunch(t, harness.Start(t).Caller, "--allow", "a.test")
	const script = `
try:
    with socket.create_connection(('a.test', int(sys.argv[1]))) as s:
        s.send(b'hi\n')
        s.makefile().read()
    say('clean end')
except ConnectionError:
    say('reset')
`
	server := egressListen(t)
	for linger, want := range map[int]string{-1: "clean end\n", 0: "reset\n"} {
		client, _ := box.converse(script, server.port)
		conn := server.next()
		egressReadLine(t, conn)
		harness.Check(t, conn.SetLinger(linger))
		harness.Check(t, conn.Close())
		client.Wait().WantOut(want)
	}
	harness.Check(t, server.Close())
	box.python(script, server.port).WantOut("reset\n")
}

func TestEgressNeedsAndSetsNoProxyVariable(t *testing.T) {
	s := harness.Start(t, harness.Environment("https_proxy=http://"+world.Spare+":3128", "HTTP_PROXY=http://"+world.Spare+":3128"))
	box := egressLaunch(t, s.Caller, "--allow", "a.test")
	box.Exec("env").WantOutHas("PATH=").WantNowhere("proxy").WantNowhere("PROXY")
	box.Exec(append([]string{"env", "-i"}, egressPython(t, `say(count('a.test', 5), count('b.test', 5))`)...)...).WantOut("5 refused\n")
}
