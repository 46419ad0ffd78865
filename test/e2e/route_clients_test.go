//go:build clients

package e2e

import (
	"net/http"
	"testing"

	"github.com/cordon/cordon/test/harness"
	"github.com/cordon/cordon/test/testenv"
)

// routeGuarded lets only requests with a credential through to h.
func routeGuarded(h http.Handler, accepts func(*http.Request) bool) http.Handler {
	return http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		if !accepts(r) {
			w.Header().Set("WWW-Authenticate", `Basic realm="test"`)
			w.WriteHeader(http.StatusUnauthorized)
			return
		}
		h.ServeHTTP(w, r)
	})
}

func TestClientsGitPushesThroughARouteWithBasicAuthentication(t *testing.T) {
	s := harness.Start(t)
	up := routeServe(t, routeGuarded(clientsGitServer(t), func(r *http.Request) bool {
		user, password, _ := r.BasicAuth()
		return user == "agent" && password == routeSecret
	}))
	// The file is large enough for git to send its pack in chunks.
	const script = `set -e
		git clone -q $CORDON_BROKER_URL/api/repo.git one
		head -c 3000000 /dev/urandom >one/large
		git -C one add large
		git -C one -c user.name=a -c user.email=a@a.test commit -qm 'pushed from inside'
		git -C one push -q
		git clone -q $CORDON_BROKER_URL/api/repo.git two
		cmp one/large two/large
		git -C two log -1 --format=%s
		! grep -r sk-route . $HOME`
	routeCaller(s).Sh(script, up.flags("user=agent", "path=/repo.git/**")...).WantOut("pushed from inside\n")
	s.Env("KEY=wrong").Sh(script, up.flags("user=agent")...).WantFailure()
	// Fetching alone.
	routeCaller(s).Sh(script, up.flags("user=agent", "path=/repo.git/info/refs", "path=/repo.git/git-upload-pack")...).
		WantFailure().WantErr("/repo.git/git-receive-pack is not permitted")
}

func TestClientsNpmInstallsThroughARoute(t *testing.T) {
	testenv.RequireTool(t, "/usr/bin/npm")
	s := harness.Start(t)
	up := routeServe(t, routeGuarded(clientsNpmRegistry(t), func(r *http.Request) bool {
		return r.Header.Get("Authorization") == "Bearer "+routeSecret
	}))
	const script = `set -e
		/usr/bin/npm install --prefix . --no-audit --no-fund --no-update-notifier --fetch-retries 0 --registry $CORDON_BROKER_URL/api/ greeter >&2
		/usr/bin/node -e 'require("greeter")'`
	routeCaller(s).Sh(script, up.flags("method=GET", "rewrite-urls=true")...).WantOut("hello from a tarball\n")
	s.Env("KEY=wrong").Sh(script, up.flags("rewrite-urls=true")...).WantFailure().WantErr("401")
}
