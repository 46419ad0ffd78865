package e2e

import (
	"fmt"
	"io"
	"net"
	"net/http"
	"path/filepath"
	"strings"
	"sync/atomic"
	"testing"

	"golang.org/x/net/websocket"

	"github.com/cordon/cordon/test/harness"
	"github.com/cordon/cordon/test/testenv"
)

// routeSink counts the bytes of the bodies that it is sent, whole or not.
type routeSink struct{ got atomic.Int64 }

func (s *routeSink) Write(p []byte) (int, error) {
	s.got.Add(int64(len(p)))
	return len(p), nil
}

func (s *routeSink) ServeHTTP(w http.ResponseWriter, r *http.Request) {
	if _, err := io.Copy(s, r.Body); err == nil {
		_, _ = io.WriteString(w, "taken")
	}
}

func (s *routeSink) wantAtMost(t *testing.T, limit int64) {
	t.Helper()
	if got := s.got.Load(); got > limit {
		t.Errorf("the upstream got %d bytes, past a quota of %d", got, limit)
	}
}

func routeUpload(size int, curlArgs string) string {
	return fmt.Sprintf("head -c %d /dev/zero | curl -sS -H Expect: --data-binary @- %s", size, curlArgs)
}

func TestSendQuotasBindARoute(t *testing.T) {
	s := harness.Start(t)
	for flag, says := range map[string]string{"--max-send": "2048 bytes for all hosts", "--max-send-per-host": "2048 bytes for each host"} {
		sink := &routeSink{}
		up := routeServe(t, sink)
		box := routeCaller(s).Launch(append(up.flags(), flag, "2KiB")...)
		box.Sh(routeUpload(1_000_000, routeURL)).WantOutHas("quota_exceeded").WantErr(up.host, says)
		box.Sh("curl -sS " + routeURL + "?" + strings.Repeat("q", 3000)).WantOutHas("quota_exceeded")
		box.Sh("curl -sS -H 'X: " + strings.Repeat("h", 3000) + "' " + routeURL).WantOutHas("quota_exceeded")
		if got := up.requests(); len(got) > 0 {
			t.Errorf("the upstream got %v", got)
		}
		// What was refused has cost nothing, and a new gateway wins nothing back.
		box.Sh(routeUpload(1000, routeURL)).WantOut("taken")
		routeKillGateway(t, s, box)
		box.Sh(routeUpload(1000, routeURL)).WantOutHas("quota_exceeded")
		box.Sh(routeUpload(100_000, "-H 'Transfer-Encoding: chunked' "+routeURL)).WantOutHas("quota_exceeded").WantErr(says)
		sink.wantAtMost(t, 2048)
		if used := box.Counters().GetQuotaUsedBytes(); flag == "--max-send" && (used < 1000 || used > 2048) {
			t.Errorf("%d bytes are shown as charged", used)
		}
	}
	up := routeServe(t, &routeSink{})
	routeCaller(s).Sh(routeUpload(1_000_000, routeURL), append(up.flags(), "--max-send", "2MiB")...).WantOut("taken")
	routeCaller(s).Sh(routeUpload(1_000_000, routeURL), append(up.flags(), "--max-send", "2KiB", "--fail-on-denied")...).WantCode(123)
}

func TestRouteSharesItsHostsQuotaWithDirectTrafficAndIsNotChargedForWhatFailed(t *testing.T) {
	s, up := harness.Start(t), routeServe(t, &routeSink{})
	box := routeCaller(s).Launch(append(up.flags(), "--allow", up.host, "--max-send-per-host", "8KiB", "--max-send", "1MiB",
		"--route", "name=gone,url=https://gone.test,env=KEY")...)
	box.Sh(routeUpload(5000, "$CORDON_BROKER_URL/gone")).WantOutHas("upstream_failed")
	if used := box.Counters().GetQuotaUsedBytes(); used != 0 {
		t.Errorf("%d bytes were charged, and none sent", used)
	}
	box.Sh(routeUpload(5000, "http://"+up.host)).WantOut("taken")
	box.Sh(routeUpload(5000, routeURL)).WantOutHas("quota_exceeded")
	box.Sh(routeUpload(1000, routeURL)).WantOut("taken")
}

func TestSendQuotaBindsAWebSocketThroughARoute(t *testing.T) {
	testenv.RequireTool(t, "/usr/bin/python3")
	const client = `
import socket
s = socket.create_connection(("127.0.0.1", 8787)).makefile("rwb")
s.write(b"GET /api/live HTTP/1.1\r\nHost: x\r\nOrigin: http://x\r\nConnection: Upgrade\r\nUpgrade: websocket\r\n"
        b"Sec-WebSocket-Key: AAAAAAAAAAAAAAAAAAAAAA==\r\nSec-WebSocket-Version: 13\r\n\r\n")
s.flush()
while s.readline().strip(): pass
for answered in range(10):
    s.write(b"\x81\xfe\x02\0\0\0\0\0" + b"x" * 512)
    s.flush()
    if s.read(4) != b"\x81\x02ok": break
print(answered)`
	s := harness.Start(t)
	for _, budget := range []string{"method=get", "max-tokens=1000000"} {
		up := routeServe(t, websocket.Handler(func(ws *websocket.Conn) {
			for websocket.Message.Receive(ws, new(string)) == nil {
				_ = websocket.Message.Send(ws, "ok")
			}
		}))
		routeCaller(s).Launch(append(up.flags(budget), "--max-send", "2KiB")...).Exec("/usr/bin/python3", "-c", client).
			WantOut("3\n").WantErr(up.host, "quota of 2048 bytes")
	}
}

func TestSendQuotasBindTheUsersOwnBroker(t *testing.T) {
	s, sink := harness.Start(t), &routeSink{}
	socket := filepath.Join(s.TempDir(), "broker.sock")
	harness.ServeUnix(t, harness.Alice, socket, sink)
	listener, err := net.Listen("tcp", "127.0.0.1:0")
	harness.Check(t, err)
	harness.Serve(t, listener, sink)
	withRoute := routeServe(t, nil).flags()
	for _, flags := range [][]string{
		{"--broker", "unix:" + socket, "--max-send", "2KiB"},
		{"--broker", listener.Addr().String(), "--max-send-per-host", "2KiB"},
		append([]string{"--broker", "unix:" + socket, "--max-send-per-host", "2KiB"}, withRoute...),
		append([]string{"--broker", listener.Addr().String(), "--max-send", "2KiB"}, withRoute...),
	} {
		box := routeCaller(s).Launch(flags...)
		before := sink.got.Load()
		box.Sh(routeUpload(1000, "$CORDON_BROKER_URL/")).WantOut("taken")
		box.Sh(routeUpload(1_000_000, "-f $CORDON_BROKER_URL/")).WantFailure().WantErr("quota of 2048 bytes")
		box.Sh(routeUpload(1000, "-f --unix-socket /run/cordon/broker.sock http://broker/")).WantFailure()
		sink.wantAtMost(t, before+2048)
	}
}
