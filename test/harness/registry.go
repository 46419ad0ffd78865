package harness

import (
	"context"
	"fmt"
	"net"
	"net/http"
	"net/http/httputil"
	"os/exec"
	"testing"

	"github.com/cordon/cordon/test/testenv"
)

// StartRegistry runs Debian's OCI registry behind a name of the world's, which it returns.
func StartRegistry(t testing.TB, host string) string {
	t.Helper()
	dir := TempDir(t, Root)
	socket := dir + "/socket"
	WriteFile(t, Root, dir+"/config", fmt.Sprintf("{version: 0.1, http: {net: unix, addr: %s, relativeurls: true}, storage: {delete: {enabled: true}, filesystem: {rootdirectory: %s/data}}}", socket, dir))
	registry := exec.Command(testenv.RequireTool(t, Checkout(t, ".cache/docker-registry/usr/bin/docker-registry")), "serve", dir+"/config")
	Check(t, World(t).Start(registry))
	t.Cleanup(func() { _, _ = registry.Process.Kill(), registry.Wait() })
	testenv.Eventually(t, "the registry to listen", func() bool { return Exists(socket) })
	t.Cleanup(World(t).Handle(host, &httputil.ReverseProxy{
		Rewrite: func(r *httputil.ProxyRequest) { r.Out.URL.Scheme, r.Out.URL.Host = "http", host },
		Transport: &http.Transport{DisableKeepAlives: true, DialContext: func(ctx context.Context, _, _ string) (net.Conn, error) {
			return new(net.Dialer).DialContext(ctx, "unix", socket)
		}},
	}))
	return host
}
