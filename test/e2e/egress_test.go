package e2e

import (
	"bufio"
	"fmt"
	"io"
	"net"
	"os"
	"path/filepath"
	"slices"
	"strconv"
	"strings"
	"testing"
	"time"

	cordonv1 "github.com/cordon/cordon/gen/cordon/v1"
	"github.com/cordon/cordon/test/harness"
	"github.com/cordon/cordon/test/testenv"
	"github.com/cordon/cordon/test/world"
)

// This file holds what the egress tests share.

const (
	egressLookup    = cordonv1.EventType_EVENT_TYPE_LOOKUP
	egressConnected = cordonv1.EventType_EVENT_TYPE_CONNECTED
	egressRefused   = cordonv1.EventType_EVENT_TYPE_REFUSED
	egressFailed    = cordonv1.EventType_EVENT_TYPE_UPSTREAM_FAILED
	egressChanged   = cordonv1.EventType_EVENT_TYPE_POLICY_CHANGED
	egressAsked     = cordonv1.EventType_EVENT_TYPE_ASKED
	egressAnswered  = cordonv1.EventType_EVENT_TYPE_ANSWERED
	egressGap       = cordonv1.EventType_EVENT_TYPE_GAP

	egressNotAllowed = cordonv1.EventReason_EVENT_REASON_NOT_ALLOWED
	egressDenyRule   = cordonv1.EventReason_EVENT_REASON_DENY_RULE
	egressOperator   = cordonv1.EventReason_EVENT_REASON_OPERATOR_DENIED
	egressGuard      = cordonv1.EventReason_EVENT_REASON_ADDRESS_GUARD
	egressOnWire     = cordonv1.EventReason_EVENT_REASON_NAME_ON_WIRE
	egressQuota      = cordonv1.EventReason_EVENT_REASON_QUOTA_REACHED
	egressLimit      = cordonv1.EventReason_EVENT_REASON_LIMIT_REACHED
	egressRejected   = cordonv1.EventReason_EVENT_REASON_REJECTED
	egressNoAnswer   = cordonv1.EventReason_EVENT_REASON_NO_ANSWER
)

// egressPrelude starts every Python script. Its query function speaks DNS itself,
// so that a test sees the reply and not a library's reading of it.
const egressPrelude = `
import socket, struct, sys
socket.setdefaulttimeout(30)
def say(*words): print(*words, flush=True)
def resolver():
    return [line.split()[1] for line in open('/etc/resolv.conf') if line.startswith('nameserver')][0], 53
def query(name, kind=1, tcp=False):
    labels = b''.join(bytes([len(label)]) + label for label in name.encode('latin-1').split(b'.'))
    message = struct.pack('>6H', 7, 0x100, 1, 0, 0, 0) + labels + struct.pack('>BHH', 0, kind, 1)
    with socket.socket(type=socket.SOCK_STREAM if tcp else socket.SOCK_DGRAM) as s:
        s.connect(resolver())
        s.send(struct.pack('>H', len(message)) + message if tcp else message)
        if tcp:
            stream = s.makefile('rb')
            reply = stream.read(struct.unpack('>H', stream.read(2))[0])
        else:
            reply = s.recv(4096)
    _, flags, _, answers, authorities, _ = struct.unpack('>6H', reply[:12])
    return {0: 'NOERROR', 2: 'SERVFAIL', 3: 'NXDOMAIN', 5: 'REFUSED'}[flags & 15], answers, authorities
def count(host, size):
    try:
        with socket.create_connection((host, 7000)) as s:
            s.sendall(bytes(size))
            s.shutdown(socket.SHUT_WR)
            return s.makefile().read().strip() or 'clean end'
    except TimeoutError:
        raise
    except OSError:
        return 'refused'
`

// egressBox is a sandbox with checks of what it can reach.
type egressBox struct {
	harness.Sandbox
	t      *testing.T
	user   harness.Caller
	report string
}

func egressLaunch(t *testing.T, user harness.Caller, flags ...string) egressBox {
	t.Helper()
	testenv.RequireTool(t, "/usr/bin/curl")
	user = user.T(t)
	return egressBox{user.Launch(flags...), t, user, filepath.Join(user.TempDir(), "report.json")}
}

func egressCurl(args ...string) []string {
	return append([]string{"curl", "--silent", "--show-error", "--globoff", "--insecure", "--max-time", "30"}, args...)
}

// reaches wants an answer from the world's web server at each URL.
func (b egressBox) reaches(urls ...string) {
	b.t.Helper()
	r := b.Exec(egressCurl(urls...)...)
	if r.Code != 0 || strings.Count(r.Stdout, " via ") != len(urls) {
		b.t.Fatalf("want %d answers, but %s", len(urls), r)
	}
}

// refuses wants curl to fail without waiting, and Cordon to say that it refused
// host for that reason.
func (b egressBox) refuses(host string, reason cordonv1.EventReason, curlArgs ...string) *cordonv1.Denial {
	b.t.Helper()
	const timedOut = 28
	r := b.Supctl("exec", append([]string{"--report", b.report, "--"}, egressCurl(curlArgs...)...)...).WantFailure()
	if r.Code == timedOut {
		b.t.Fatalf("want a refusal and not silence, but %s", r)
	}
	r.WantErr("supctl: refused ")
	return egressDenial(b.t, harness.ReadReport(b.t, b.report).Result.GetDenials(), host, reason)
}

func egressDenial(t *testing.T, denials []*cordonv1.Denial, host string, reason cordonv1.EventReason) *cordonv1.Denial {
	t.Helper()
	i := slices.IndexFunc(denials, func(d *cordonv1.Denial) bool { return d.GetHost() == host && d.GetReason() == reason })
	if i < 0 {
		t.Fatalf("want a refusal of %q for %v, but got %.2000s", host, reason, fmt.Sprint(denials))
	}
	return denials[i]
}

func (b egressBox) python(script string, args ...string) harness.Result {
	b.t.Helper()
	return b.Exec(egressPython(b.t, script, args...)...)
}

// converse starts a script that waits, wherever it calls input(), for proceed.
func (b egressBox) converse(script string, args ...string) (p *harness.Process, proceed func()) {
	b.t.Helper()
	r, w, err := os.Pipe()
	harness.Check(b.t, err)
	b.t.Cleanup(func() { _, _ = r.Close(), w.Close() })
	p = b.user.Stdin(r).Sandbox(b.ID).Background("exec", append([]string{"--"}, egressPython(b.t, script, args...)...)...)
	return p, func() {
		b.t.Helper()
		_, err := w.WriteString("\n")
		harness.Check(b.t, err)
	}
}

func egressPython(t *testing.T, script string, args ...string) []string {
	t.Helper()
	return append([]string{testenv.RequireTool(t, "/usr/bin/python3"), "-IS", "-c", egressPrelude + script}, args...)
}

// allowed returns the allow rules in force, the operator's marked with a "!".
func (b egressBox) allowed() []string {
	b.t.Helper()
	var rules []string
	for _, rule := range b.Inspect().Sandbox.GetPolicy().GetAllow() {
		if rule.GetOperator() {
			rules = append(rules, "!"+rule.GetRule())
		} else {
			rules = append(rules, rule.GetRule())
		}
	}
	return rules
}

// awaitReason waits for an event of one type and reason, and returns the first.
func (b egressBox) awaitReason(kind cordonv1.EventType, reason cordonv1.EventReason) (found *cordonv1.Event) {
	b.t.Helper()
	testenv.Eventually(b.t, fmt.Sprint(kind, " for ", reason), func() bool {
		events := b.Events()
		i := slices.IndexFunc(events, func(e *cordonv1.Event) bool { return e.GetType() == kind && e.GetReason() == reason })
		if i >= 0 {
			found = events[i]
		}
		return i >= 0
	})
	return found
}

func egressEqual[T comparable](t *testing.T, what string, got, want T) {
	t.Helper()
	if got != want {
		t.Errorf("%s: got %v, want %v", what, got, want)
	}
}

func egressEqualList(t *testing.T, what string, got []string, want ...string) {
	t.Helper()
	if !slices.Equal(got, want) {
		t.Errorf("%s: got %q, want %q", what, got, want)
	}
}

// egressServer is a TCP server whose connections the test handles one by one.
type egressServer struct {
	net.Listener
	t    *testing.T
	port string
}

// egressListen listens on a free port of the server behind a.test and b.test.
func egressListen(t *testing.T) egressServer {
	t.Helper()
	l, err := harness.World(t).Listen("tcp", world.ServerA+":0")
	harness.Check(t, err)
	t.Cleanup(func() { _ = l.Close() })
	return egressServer{l, t, egressPort(l)}
}

func egressPort(l net.Listener) string { return strconv.Itoa(l.Addr().(*net.TCPAddr).Port) }

func (s egressServer) next() *net.TCPConn {
	s.t.Helper()
	giveUp := time.AfterFunc(testenv.Patience, func() { _ = s.Close() })
	defer giveUp.Stop()
	conn, err := s.Accept()
	harness.Check(s.t, err)
	s.t.Cleanup(func() { _ = conn.Close() })
	harness.Check(s.t, conn.SetDeadline(time.Now().Add(testenv.Patience)))
	return conn.(*net.TCPConn)
}

// egressServeOnHost serves "host / via ADDRESS" on an address of the supervisor's
// own machine, and returns the port.
func egressServeOnHost(t *testing.T, address string) string {
	t.Helper()
	l, err := net.Listen("tcp", net.JoinHostPort(address, "0"))
	harness.Check(t, err)
	harness.Serve(t, l, harness.Says("host via "+address))
	return egressPort(l)
}

// egressReplace rewrites one of the world's resolver files until the test ends.
func egressReplace(t *testing.T, path, content string) {
	t.Helper()
	original := harness.ReadFile(t, path)
	t.Cleanup(func() { harness.Check(t, os.WriteFile(path, []byte(original), 0o644)) })
	harness.Check(t, os.WriteFile(path, []byte(content), 0o644))
}

// egressWantUnasked wants the world's resolver never to have heard of a name.
func egressWantUnasked(t *testing.T, name string) {
	t.Helper()
	for _, q := range harness.World(t).Queries() {
		if strings.Contains(q.Name, name) {
			t.Errorf("a query for %s left the machine", q.Name)
		}
	}
}

func egressReadLine(t *testing.T, r io.Reader) string {
	t.Helper()
	line, err := bufio.NewReader(r).ReadString('\n')
	harness.Check(t, err)
	return line
}
