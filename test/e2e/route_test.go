package e2e

import (
	"crypto/rand"
	"fmt"
	"io"
	"net"
	"net/http"
	"net/http/httputil"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"

	cordonv1 "github.com/cordon/cordon/gen/cordon/v1"
	"github.com/cordon/cordon/test/harness"
	"github.com/cordon/cordon/test/world"
)

const (
	routeSecret = "sk-route-5ecret-0123456789"
	routeURL    = "http://127.0.0.1:8787/api"
)

// routeUpstream is a host of one test's own.
type routeUpstream struct {
	t     *testing.T
	world *world.World
	host  string
}

// routeServe gives a handler a name of its own. A nil one is the world's standard fixture.
func routeServe(t *testing.T, handler http.Handler) routeUpstream {
	t.Helper()
	u := routeUpstream{t, harness.World(t), strings.ToLower(rand.Text()) + ".wild.test"}
	if handler != nil {
		t.Cleanup(u.world.Handle(u.host, handler))
	}
	return u
}

// flags are those of a route named api, whose secret is in KEY.
func (u routeUpstream) flags(keys ...string) []string {
	return routeFlags(u.t, "https://"+u.host, keys...)
}

func routeFlags(t *testing.T, url string, keys ...string) []string {
	t.Helper()
	return []string{"--route", strings.Join(append([]string{"name=api", "url=" + url, "env=KEY", "ca=" + harness.World(t).CAFile}, keys...), ",")}
}

func (u routeUpstream) requests() []world.Request {
	return slices.DeleteFunc(u.world.Requests(), func(r world.Request) bool { return r.ServerName != u.host })
}

// wantLast checks a header of the latest request, and returns the request.
func (u routeUpstream) wantLast(header, value string) world.Request {
	u.t.Helper()
	requests := u.requests()
	if len(requests) == 0 {
		u.t.Fatal("no request has reached the upstream")
	}
	last := requests[len(requests)-1]
	if got := last.Header.Values(header); !slices.Equal(got, []string{value}) {
		u.t.Errorf("the upstream got %s: %q, want %q", header, got, value)
	}
	return last
}

func routeCaller(s *harness.Supervisor) harness.Caller { return s.Env("KEY=" + routeSecret) }

// routeStatus is a script that prints the status of a request.
func routeStatus(curlArgs string) string {
	return "curl -sS --path-as-is -o /dev/null -w '%{http_code}' " + curlArgs
}

func TestRouteAddsItsCredentialOutsideASandboxWithNoNetwork(t *testing.T) {
	s, up := harness.Start(t), routeServe(t, nil)
	for _, c := range []struct{ keys, header, value string }{
		{"header=x-api-key", "X-Api-Key", routeSecret},
		{"method=get", "Authorization", "Bearer " + routeSecret},
		{"form=raw", "Authorization", routeSecret},
		{"header=x-token,form=bearer", "X-Token", "Bearer " + routeSecret},
		{"user=me", "Authorization", "Basic bWU6c2stcm91dGUtNWVjcmV0LTAxMjM0NTY3ODk="},
	} {
		routeCaller(s).Sh(`curl -sS "$CORDON_BROKER_URL/api/v1?a=b"`, up.flags(c.keys)...).WantOut(up.host + " /v1?a=b via 192.0.2.10\n")
		if got := up.wantLast(c.header, c.value); got.Proto != "HTTP/2.0" {
			t.Errorf("the upstream was spoken to in %s", got.Proto)
		}
	}
	box := routeCaller(s).Launch(up.flags()...)
	box.Sh("curl -sS --unix-socket /run/cordon/broker.sock http://x/api").WantOut(up.host + " / via 192.0.2.10\n")
	box.Sh("curl -sS --http2-prior-knowledge " + routeURL + "/h2").WantOut(up.host + " /h2 via 192.0.2.10\n")
	box.Sh("curl -sSk https://" + up.host).WantCode(6)
}

func TestRouteSecretIsNowhereInsideOrInWhatCordonShows(t *testing.T) {
	s := harness.Start(t)
	up := routeServe(t, http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		w.Header().Set("X-Seen", r.Header.Get("Authorization"))
		dump, _ := httputil.DumpRequest(r, false)
		_, _ = w.Write(dump)
	}))
	box := routeCaller(s).Launch(up.flags()...)
	box.Sh("curl -sSi "+routeURL+"/echo").WantOutHas("X-Seen: Bearer ****", "Authorization: Bearer ****").WantNowhere(routeSecret)
	up.wantLast("Authorization", "Bearer "+routeSecret)
	box.Sh(routeStatus("-X TRACE " + routeURL)).WantOut("403")
	box.Sh("env; cat /proc/*/environ /proc/*/cmdline; grep -r sk-route /run /tmp /etc/hosts $HOME; true").WantOutHas("CORDON_BROKER_URL").WantNowhere(routeSecret)
	for _, verb := range []string{"inspect", "events", "counters"} {
		box.Supctl(verb).WantOutHas("api").WantNowhere(routeSecret)
		box.Supctl(verb, "-o", "json").WantOutHas("api").WantNowhere(routeSecret)
	}
	if strings.Contains(s.Log(), routeSecret) {
		t.Error("the secret is in the supervisor's log")
	}
}

func TestWorkloadChoosesNeitherTheCredentialNorTheDestination(t *testing.T) {
	s, up := harness.Start(t), routeServe(t, nil)
	box := routeCaller(s).Launch(routeFlags(t, "https://"+up.host+"/base/", "header=x-goog-api-key")...)
	box.Sh(`curl -sSg -u me:mine -b s=mine -H 'x-goog-api-key: mine' -H 'X_Goog_Api_Key: mine' -H 'Host: b.test' -H 'X-Forwarded-Host: mine' ` +
		`-H 'Connection: x-goog-api-key' -H 'X-Kept: as sent' '` + routeURL + `/a%2Fb/{c}|d?z=1;y&key=mine&a=%zz'`).
		WantOut(up.host + " /base/a/b/%7Bc%7D%7Cd?z=1;y&a=%zz via 192.0.2.10\n") // as the fixture spells it
	up.wantLast("X-Goog-Api-Key", routeSecret)
	if got := up.wantLast("X-Kept", "as sent"); strings.Contains(fmt.Sprint(got.Header), "mine") || len(got.Header) != 4 {
		t.Errorf("the upstream got the headers %v", got.Header)
	}
	box.Sh("curl -sS " + routeURL + "//b.test/@c.test").WantOut(up.host + " /base//b.test/@c.test via 192.0.2.10\n")

	before := len(up.requests())
	for args, status := range map[string]string{
		routeURL + "/../x": "403", routeURL + "/%2e%2E/x": "403", routeURL + "/a/..%2f..%2fx": "403", "'" + routeURL + "/..;/x'": "403",
		routeURL + "/%252e%252e/x": "403", routeURL + "/..%5cx": "403", routeURL + "x/": "404", routeURL + "@b.test/": "404",
		"--request-target https://b.test/api/x " + routeURL: "404", "-X CONNECT --request-target b.test:443 " + routeURL: "404",
	} {
		box.Sh(routeStatus(args)).WantOut(status)
	}
	if got := up.requests()[before:]; len(got) > 0 {
		t.Errorf("refused requests reached the upstream: %v", got)
	}
}

func TestRedirectsAreHandedBackAndNeverFollowed(t *testing.T) {
	s, elsewhere := harness.Start(t), routeServe(t, nil)
	up := routeServe(t, http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		if to := r.URL.Query().Get("to"); to != "" {
			http.Redirect(w, r, to, http.StatusFound)
			return
		}
		_, _ = io.WriteString(w, "arrived")
	}))
	box := routeCaller(s).Launch(up.flags()...)
	box.Sh("curl -sS -o /dev/null -w '%{http_code} %{redirect_url}' " + routeURL + "/?to=https://" + elsewhere.host + "/x").WantOut("302 https://" + elsewhere.host + "/x")
	if got := elsewhere.requests(); len(got) > 0 {
		t.Errorf("the redirect was followed: %v", got)
	}
	box.Sh("curl -sSL " + routeURL + "/?to=https://" + up.host + "/x").WantOut("arrived")
	box.Sh("curl -sSL " + routeURL + "/?to=/x").WantOut("arrived")
}

func TestRouteVerifiesItsUpstreamsCertificate(t *testing.T) {
	s, up := harness.Start(t), routeServe(t, nil)
	routeCaller(s).Sh("curl -sS "+routeURL, "--route", "name=api,env=KEY,url=https://"+up.host).
		WantOutHas("upstream_failed", "unknown authority").WantErr("route api: the request to", "unknown authority", "name its file in ca").WantNowhere(routeSecret)
	if got := up.requests(); len(got) > 0 {
		t.Errorf("an unverified upstream got %v", got)
	}
	routeCaller(s).Sh(routeStatus(routeURL), up.flags()...).WantOut("200")
}

func TestRoutePassesOnlyItsMethodsAndPaths(t *testing.T) {
	s, up := harness.Start(t), routeServe(t, nil)
	box := routeCaller(s).Launch(up.flags("method=post", "path=/v1/messages", "path=/models/*:go", "path=/files/**")...)
	for _, path := range []string{"/v1/messages", "/v1/messages?beta=true", "/models/m:go", "/files/a/b"} {
		box.Sh(routeStatus("-d x " + routeURL + path)).WantOut("200")
	}
	for _, path := range []string{"", "/v1/messages/batches", "/models/a%2Fb:go", "/filesystem"} {
		box.Sh(routeStatus("-d x " + routeURL + path)).WantOut("403")
	}
	box.Sh("curl -sS " + routeURL + "/v1/messages").WantOutHas("the method GET is not permitted, only POST").WantErr("route api: the method GET")
	if got := box.Counters().GetRoutes()[0]; got.GetRequests() != 4 || got.GetRefusedRequests() != 5 || got.GetTxBytes() != 4 || len(up.requests()) != 4 {
		t.Errorf("the route counted %v, and the upstream %d", got, len(up.requests()))
	}
	if e := box.AwaitEvent(cordonv1.EventType_EVENT_TYPE_REFUSED, up.host); e.GetRoute() != "api" || e.GetReason() != cordonv1.EventReason_EVENT_REASON_ROUTE_FORBIDS {
		t.Errorf("the refusal is %v", e)
	}
}

func TestRotatedSecretIsInTheNextRequestAndOutlivesTheGateway(t *testing.T) {
	s, up := harness.Start(t), routeServe(t, nil)
	dir := s.TempDir(harness.File{Name: "key", Content: "first\n"}, harness.File{Name: "spec.yaml", Content: fmt.Sprintf(
		"routes:\n  - name: api\n    url: https://%s\n    form: raw\n    ca_file: %s\n    secret: {file: key}\n", up.host, up.world.CAFile)})
	box := s.Launch("-f", filepath.Join(dir, "spec.yaml"))
	wantSecret := func(secret string) {
		t.Helper()
		box.Sh(routeStatus(routeURL)).WantOut("200")
		up.wantLast("Authorization", secret)
	}
	wantSecret("first")
	harness.WriteFile(t, harness.Alice, filepath.Join(dir, "key"), "second\r\n")
	box.Supctl("rotate", "api").OK()
	wantSecret("second")
	s.Env("NEXT=third").Supctl("rotate", box.ID, "api", "--env", "NEXT").OK()
	wantSecret("third")
	s.Input("fourth\n").Supctl("rotate", box.ID, "api", "--file", "/dev/stdin").OK()
	box.AwaitEvent(cordonv1.EventType_EVENT_TYPE_ROUTE_CHANGED, "")

	s.Input("two\nlines").Supctl("rotate", box.ID, "api", "--file", "/dev/stdin").WantCode(125).WantErr("one line")
	box.Supctl("rotate", "nope").WantCode(125).WantErr(`no route named "nope"`)
	s.As(harness.Bob).Env("NEXT=bob").Supctl("rotate", box.ID, "api", "--env", "NEXT").WantCode(125)
	routeKillGateway(t, s, box)
	wantSecret("fourth")
}

func routeKillGateway(t *testing.T, s *harness.Supervisor, box harness.Sandbox) {
	t.Helper()
	gateway, err := os.FindProcess(s.Helper(box, "gateway"))
	harness.Check(t, err)
	harness.Check(t, gateway.Kill())
	box.AwaitEvent(cordonv1.EventType_EVENT_TYPE_GATEWAY_DIED, "")
}

func TestSecretFileIsReadWithTheCallersRights(t *testing.T) {
	s, up := harness.Start(t), routeServe(t, nil)
	dir := s.TempDir(harness.File{Name: "key", Content: routeSecret})
	key := filepath.Join(dir, "key")
	harness.Check(t, os.Chmod(dir, 0o755))
	harness.Check(t, os.Chmod(key, 0o600))
	harness.Check(t, os.Symlink(key, filepath.Join(dir, "link")))
	route := func(file string) string {
		return "--route=name=api,url=https://" + up.host + ",ca=" + up.world.CAFile + ",file=" + file
	}
	s.Sh(routeStatus(routeURL), route(filepath.Join(dir, "link"))).WantOut("200")
	s.As(harness.Bob).Sh("true", route(key)).WantCode(125).WantErr("secret.file", "permission denied")
	s.Sh("true", route("/proc/self/environ")).WantCode(125).WantErr("/proc")
	s.Sh("true", route(filepath.Join(dir, "link")), "--workspace", dir).WantCode(125).WantErr("symbolic link")
	s.Sh("cat key", route(key), "--workspace", dir).WantOut("")
}

func TestBadRouteIsRefusedWithItsCauseAndWithoutItsSecret(t *testing.T) {
	s := harness.Start(t)
	for route, cause := range map[string]string{
		"name=api,url=http://a.test,env=KEY":                               "use https",
		"name=api,url=https://me:" + routeSecret + "@a.test,env=KEY":       "must not hold a user",
		"name=api,url=https://a.test?key=" + routeSecret + ",env=KEY":      "no query",
		"name=api,url=https://a.test,env=" + routeSecret:                   "not its value",
		"name=api,url=https://a.test,value=" + routeSecret:                 "part 3",
		"name=api,url=https://a.test,env=KEY,header=x-key: " + routeSecret: "only a header's name",
		"name=api,url=https://a.test,env=UNSET":                            "UNSET is not set",
		"name=api,url=https://a.test":                                      "a secret is required",
		"name=api,env=KEY":                                                 "a URL is required",
		"url=https://a.test,env=KEY":                                       "a name is required",
		"name=a/b,url=https://a.test,env=KEY":                              "routes[0].name",
		"name=api,url=https://a.test,env=KEY,header=host":                  "part of HTTP itself",
		"name=api,url=https://a.test,env=KEY,ca=/etc/hosts":                "no PEM certificate",
		"name=api,url=https://a.test,env=KEY,path=v1":                      "start it with a slash",
		"name=api,url=https://a.test,env=KEY,method=trace":                 "never passes",
		"name=api,url=https://a.test,env=KEY,max-tokens=-1":                "above 0",
		"name=api,url=https://a.test,file=" + routeSecret:                  "path of a file",
		"name=api,url=https://a.test,file=/nonexistent":                    "no such file",
	} {
		routeCaller(s).Sh("true", "--route", route).WantCode(125).WantErr(cause).WantNowhere(routeSecret)
	}
}

func TestRoutesAndTheUsersOwnBrokerShareThePort(t *testing.T) {
	s, up := harness.Start(t), routeServe(t, nil)
	socket := filepath.Join(s.TempDir(), "broker.sock")
	harness.ServeUnix(t, harness.Alice, socket, harness.Says("broker"))
	listener, err := net.Listen("tcp", "127.0.0.1:0")
	harness.Check(t, err)
	harness.Serve(t, listener, harness.Says("broker"))
	for _, broker := range []string{"unix:" + socket, listener.Addr().String()} {
		// One connection carries all three.
		routeCaller(s).Sh("curl -sS $CORDON_BROKER_URL/one $CORDON_BROKER_URL/api/two $CORDON_BROKER_URL/three", append(up.flags(), "--broker", broker)...).
			WantOut("broker /one\n" + up.host + " /two via 192.0.2.10\nbroker /three\n")
	}
}
