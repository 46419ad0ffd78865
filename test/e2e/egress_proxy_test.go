package e2e

import (
	"encoding/base64"
	"fmt"
	"io"
	"net"
	"net/http"
	"os"
	"slices"
	"strings"
	"sync"
	"testing"

	"github.com/cordon/cordon/test/harness"
	"github.com/cordon/cordon/test/world"
)

// The password has characters that a URL must encode.
const (
	egressProxyPassword = "s3cr@t/pw"
	egressProxyUserinfo = "agent:s3cr%40t%2Fpw"
)

// egressProxy is a company's CONNECT proxy. It alone knows the names under
// outside.test, and takes every destination to the world's first server.
type egressProxy struct {
	world   *world.World
	address string

	mu      sync.Mutex
	tunnels []string
}

func egressStartProxy(t *testing.T) *egressProxy {
	t.Helper()
	p := &egressProxy{world: harness.World(t)}
	// A private address, as such a proxy has, and for which no spec has a grant.
	l, err := p.world.Listen("tcp", world.ServerPrivate+":0")
	harness.Check(t, err)
	p.address = l.Addr().String()
	harness.Serve(t, l, p)
	return p
}

func (p *egressProxy) ServeHTTP(w http.ResponseWriter, r *http.Request) {
	if r.Header.Get("Proxy-Authorization") != "Basic "+base64.StdEncoding.EncodeToString([]byte("agent:"+egressProxyPassword)) {
		w.WriteHeader(http.StatusProxyAuthRequired)
		return
	}
	p.mu.Lock()
	p.tunnels = append(p.tunnels, r.Host)
	p.mu.Unlock()
	_, port, _ := net.SplitHostPort(r.Host) // with no port, the dial fails
	far, err := p.world.Dial(r.Context(), "tcp", net.JoinHostPort(world.ServerA, port))
	if err != nil {
		w.WriteHeader(http.StatusBadGateway)
		return
	}
	defer far.Close()
	near, buffered, err := http.NewResponseController(w).Hijack()
	if err != nil {
		return
	}
	defer near.Close()
	_, _ = io.WriteString(near, "HTTP/1.1 200 Connection established\r\n\r\n")
	var sending sync.WaitGroup
	defer sending.Wait()
	sending.Go(func() { _, _ = io.Copy(far, buffered); _ = far.(*net.TCPConn).CloseWrite() })
	_, _ = io.Copy(near, far)
	_ = near.(*net.TCPConn).CloseWrite()
}

func (p *egressProxy) asked() []string {
	p.mu.Lock()
	defer p.mu.Unlock()
	return slices.Clone(p.tunnels)
}

func (p *egressProxy) config(userinfo, noProxy string) string {
	return fmt.Sprintf("network: {proxy: 'http://%s@%s', no_proxy: [%s]}", userinfo, p.address, noProxy)
}

func TestEgressGoesThroughTheOperatorsProxyWithNoOutsideDNS(t *testing.T) {
	for name, resolver := range map[string]func(*testing.T) string{
		"resolver knows no outside name": func(*testing.T) string { return world.Resolver },
		"no resolver listens":            func(*testing.T) string { return world.Spare },
		"resolver keeps silent": func(t *testing.T) string {
			silent, err := harness.World(t).ListenPacket("udp", world.Spare+":53")
			harness.Check(t, err)
			t.Cleanup(func() { _ = silent.Close() })
			return world.Spare
		},
	} {
		t.Run(name, func(t *testing.T) {
			proxy := egressStartProxy(t)
			egressReplace(t, proxy.world.ResolvConf, "nameserver "+resolver(t)+"\n")
			s := harness.Start(t, harness.Config(proxy.config(egressProxyUserinfo, "")))
			box := egressLaunch(t, s.Caller, "--allow", "a.outside.test")
			box.reaches("https://a.outside.test/", "http://a.outside.test/")
			box.python(`say(socket.create_connection(('a.outside.test', 2222)).makefile().readline(), count('a.outside.test', 99))`).
				WantOut(world.Greeting + " 99\n")
			box.refuses("b.outside.test", egressNotAllowed, "https://b.outside.test/")
			egressEqualList(t, "tunnels", proxy.asked(), "a.outside.test:443", "a.outside.test:80", "a.outside.test:2222", "a.outside.test:7000")
			egressEqual(t, "counted", harness.HostCounters(box.Counters(), "a.outside.test").GetRxBytes() > 0, true)
		})
	}
}

func TestEgressProxyIsPassedByForTheNoProxyListAndOpensNothing(t *testing.T) {
	proxy := egressStartProxy(t)
	s := harness.Start(t, harness.Config(proxy.config(egressProxyUserinfo, "localhost, c.test, .wild.test")))
	box := egressLaunch(t, s.Caller, "--allow", "a.test", "--allow", "c.test", "--allow", "*.wild.test", "--allow", "mirror.test")
	box.reaches("http://c.test/", "http://x.wild.test/", "http://a.test/")
	box.refuses("mirror.test", egressGuard, "http://mirror.test/")
	box.refuses(world.ServerPrivate, egressNotAllowed, "http://"+proxy.address)
	egressEqualList(t, "tunnels", proxy.asked(), "a.test:80")
	box.refuses("b.test", egressOnWire, "-H", "Host: b.test", "http://a.test/")
}

func TestEgressProxyCredentialsAreNeverShown(t *testing.T) {
	proxy := egressStartProxy(t)
	s := harness.Start(t, harness.Config(proxy.config("agent:s3cr-stale", "")))
	box := egressLaunch(t, s.Caller, "--allow", "a.test")
	failed := box.Exec(egressCurl("http://a.test/")...).WantFailure()
	if message := box.AwaitEvent(egressFailed, "a.test").GetMessage(); !strings.Contains(message, "credentials") {
		t.Errorf("the event does not blame the credentials: %s", message)
	}
	egressEqual(t, "a malformed URL accepted", s.TryReload(proxy.config("agent:"+egressProxyPassword+"%", "")), false)

	s.Reload(proxy.config(egressProxyUserinfo, ""))
	fresh := egressLaunch(t, s.Caller, "--allow", "a.test")
	fresh.reaches("http://a.test/")
	for _, r := range []harness.Result{failed, box.Supctl("events", "-o", "json"), fresh.Supctl("inspect", "-o", "json"), fresh.Exec("env"), s.Supctl("doctor")} {
		r.WantNowhere("s3cr")
	}
	egressEqual(t, "the password in the log", strings.Contains(s.Log(), "s3cr"), false)
}

func TestEgressReloadedProxyReachesRunningSandboxes(t *testing.T) {
	proxy := egressStartProxy(t)
	s := harness.Start(t, harness.Survivable())
	box := egressLaunch(t, s.Caller, "--allow", "a.test")
	wantCut := box.holdConnection("a.test")
	s.Reload(proxy.config("agent:stale", ""))
	wantCut()
	box.Exec(egressCurl("http://a.test/")...).WantFailure().WantErr("credentials")

	s.Reload(proxy.config(egressProxyUserinfo, ""))
	box.reaches("https://a.test/")
	egressEqualList(t, "tunnels", proxy.asked(), "a.test:443")

	// A new password, even across a restart, leaves open tunnels alone.
	wantOpen := box.openConnection("a.test")
	harness.Check(t, os.WriteFile(s.ConfigFile, []byte(proxy.config("agent:stale", "")), 0o644))
	s.Kill()
	s.Restart()
	box.Exec(egressCurl("http://a.test/")...).WantFailure().WantErr("credentials")
	wantOpen()
}
