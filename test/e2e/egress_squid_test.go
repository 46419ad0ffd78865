package e2e

import (
	"bufio"
	"fmt"
	"io"
	"net"
	"net/http"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"syscall"
	"testing"

	"github.com/cordon/cordon/test/harness"
	"github.com/cordon/cordon/test/testenv"
	"github.com/cordon/cordon/test/world"
)

const egressSquidAddress = world.ServerPrivate + ":3128"

// egressStartSquid runs Squid in the pretend internet with the package's own rules.
// Where those have a site add its own, it admits one user and denies one host.
func egressStartSquid(t *testing.T) {
	t.Helper()
	w, root := harness.World(t), harness.Checkout(t, ".cache/squid")
	squid := testenv.RequireTool(t, filepath.Join(root, "usr/sbin/squid"))
	dir := harness.TempDir(t, harness.Alice)
	harness.Check(t, os.Chmod(dir, 0o755))
	login := filepath.Join(dir, "login")
	harness.Check(t, os.WriteFile(login, []byte("#!/bin/sh\nwhile read -r user password; do [ \"$password\" = s3cret ] && echo OK || echo ERR; done\n"), 0o755))
	config := strings.NewReplacer(
		"\ninclude /etc/squid/conf.d/*.conf\n", "\nauth_param basic program "+login+`
acl known proxy_auth REQUIRED
acl barred dstdomain barred.wild.test
http_access deny barred
http_access allow localnet known
`,
		"\nhttp_port 3128\n", "\nhttp_port "+egressSquidAddress+`
pid_filename none
access_log none
cache_log /dev/null
netdb_filename none
pinger_enable off
shutdown_lifetime 0 seconds
visible_hostname proxy.test
unlinkd_program /bin/true
logfile_daemon /bin/true
`,
		"\ncoredump_dir ", "\n#",
	).Replace(harness.ReadFile(t, filepath.Join(root, "etc/squid/squid.conf")))
	harness.Check(t, os.WriteFile(filepath.Join(dir, "squid.conf"), []byte(config), 0o644))

	var log strings.Builder
	// The name keeps its shared memory apart from that of any other Squid.
	cmd := exec.CommandContext(t.Context(), squid, "-N", "-d", "1", "-n", "cordon"+strings.ReplaceAll(filepath.Base(w.Dir), "-", ""), "-f", filepath.Join(dir, "squid.conf"))
	cmd.Dir, cmd.Stdout, cmd.Stderr = dir, &log, &log
	cmd.Cancel = func() error { return cmd.Process.Signal(syscall.SIGTERM) }
	harness.Check(t, w.Start(cmd))
	t.Cleanup(func() {
		if _ = cmd.Wait(); t.Failed() {
			t.Log("Squid's log:\n", log.String())
		}
	})
	testenv.Eventually(t, "Squid", func() bool {
		conn, err := net.Dial("tcp", egressSquidAddress)
		return err == nil && conn.Close() == nil
	})
}

func egressSquidConfig(password string) string {
	return fmt.Sprintf("network: {proxy: 'http://agent:%s@%s'}", password, egressSquidAddress)
}

func TestEgressPlainHTTPWorksBehindSquidsStockRules(t *testing.T) {
	egressStartSquid(t)
	s := harness.Start(t, harness.Config(egressSquidConfig("s3cret")))
	launch := func(t *testing.T, flags ...string) egressBox {
		t.Helper()
		return egressLaunch(t, s.Caller, append(flags, "--allow", "a.test", "--allow", "*.wild.test")...)
	}

	t.Run("requests and answers arrive as they were sent", func(t *testing.T) {
		box := launch(t, "--allow", world.ServerC, "--allow", world.ServerV6)
		box.reaches("http://a.test/1", "http://a.test/2", "https://a.test/", "http://"+world.ServerC, "http://["+world.ServerV6+"]")
		const path = "//a%2Fb/../c?x=1;y=%zz"
		box.Exec(egressCurl("--path-as-is", "-A", "", "-H", "X-Forwarded-Host: mine", "http://a.test"+path)...).WantOutHas("a.test")
		last := s.World.Requests()[len(s.World.Requests())-1]
		egressEqual(t, "the path", last.Path, path)
		egressEqual(t, "it came through Squid", strings.Contains(last.Header.Get("Via"), "squid"), true)
		for header, want := range map[string]string{"X-Forwarded-Host": "mine", "User-Agent": "", "Accept-Encoding": "", "Proxy-Authorization": ""} {
			egressEqual(t, header, last.Header.Get(header), want)
		}
		box.Sh("curl -sS http://a.test/mb/20 | wc -c; curl -sS -0 http://a.test/mb/20 | wc -c").WantOut("20971520\n20971520\n")
		box.Sh("head -c 3000000 /dev/zero >/tmp/f; curl -sSi -T /tmp/f http://a.test/; cat /tmp/f /tmp/f | curl -sSi -T - http://a.test/").
			WantOutHas(world.BodyBytesHeader+": 3000000", world.BodyBytesHeader+": 6000000")
		box.python(`
s = socket.create_connection(('a.test', 80))
s.sendall(b'GET /1 HTTP/1.1\r\nHost: a.test\r\n\r\nHEAD /2 HTTP/1.1\r\nHost: a.test\r\n\r\n')
s.shutdown(socket.SHUT_WR)
say(s.makefile().read().count('200 OK'))`).WantOut("2\n")
	})

	t.Run("another port streams, and a broken answer is not whole", func(t *testing.T) {
		box, server := launch(t), egressListen(t)
		client := box.Background("exec", append([]string{"--"}, egressCurl("-N", "http://a.test:"+server.port)...)...)
		conn := server.next()
		_, err := http.ReadRequest(bufio.NewReader(conn))
		harness.Check(t, err)
		_, err = io.WriteString(conn, "HTTP/1.1 200 OK\r\nTransfer-Encoding: chunked\r\n\r\n5\r\nbegun\r\n")
		harness.Check(t, err)
		client.AwaitOut("begun")
		harness.Check(t, conn.Close())
		client.Wait().WantFailure()
	})

	t.Run("rules and quotas hold", func(t *testing.T) {
		box := launch(t, "--max-send", "20KiB")
		box.refuses("b.test", egressOnWire, "-H", "Host: b.test", "http://a.test/")
		box.Exec(egressCurl("--request-target", "http://b.test/", "http://a.test/")...).WantFailure()
		t.Cleanup(s.World.Handle("endless.wild.test", http.HandlerFunc(egressEndless)))
		stream := box.Background("exec", append([]string{"--"}, egressCurl("-N", "http://endless.wild.test/endless")...)...)
		stream.AwaitOut("begun")
		box.Supctl("deny", "endless.wild.test").OK()
		stream.Wait().WantCode(56)
		box.reaches("http://a.test/")
		box.refuses("a.test", egressQuota, "-d", strings.Repeat("x", 30000), "http://a.test/")
	})

	t.Run("what Squid refuses fails with the reason, and shows no credentials", func(t *testing.T) {
		box := launch(t)
		for _, args := range [][]string{{"http://barred.wild.test/"}, {"https://a.test:2222/"}, {"telnet://a.test:2222"}, {"-X", "TRACE", "-H", "Max-Forwards: 0", "http://a.test/"}} {
			box.Exec(egressCurl(args...)...).WantFailure().WantNowhere("<html").WantErr("the proxy at " + egressSquidAddress + ": it answered with status 403")
		}
		box.Exec(egressCurl("http://a.test:9999/")...).WantFailure().WantNowhere("<html").WantErr("status 503")
		s.Reload(egressSquidConfig("stale"))
		box.Exec(egressCurl("http://a.test/")...).WantFailure().WantNowhere("<html").WantErr("credentials")
		s.Reload(egressSquidConfig("s3cret"))
		box.reaches("http://a.test/")
	})
}
