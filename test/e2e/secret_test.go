package e2e

import (
	"crypto/x509"
	"encoding/base64"
	"encoding/pem"
	"fmt"
	"io"
	"net/http"
	"net/http/httputil"
	"os"
	"path/filepath"
	"regexp"
	"slices"
	"strings"
	"syscall"
	"testing"

	cordonv1 "github.com/cordon/cordon/gen/cordon/v1"
	"github.com/cordon/cordon/test/harness"
	"github.com/cordon/cordon/test/testenv"
)

const (
	realToken = "ghp_Real0Token0123456789abcdefghijklmnop"
	withToken = `-H "Authorization: Bearer $TOKEN" `
)

// startTrusting starts a supervisor that trusts the world's authority, with a caller who has the token in TOKEN.
func startTrusting(t *testing.T, options ...harness.Option) (*harness.Supervisor, harness.Caller) {
	t.Helper()
	s := harness.Start(t, append(options, harness.Environment("SSL_CERT_FILE="+harness.World(t).CAFile))...)
	return s, s.Env("TOKEN=" + realToken)
}

func (u routeUpstream) url(path string) string { return "https://" + u.host + path }

// secret is the flag for the secret in TOKEN at the upstream.
func (u routeUpstream) secret(keys ...string) string {
	return "--secret=" + strings.Join(append([]string{"env=TOKEN", "host=" + u.host}, keys...), ",")
}

// worldCA returns flags that show the world's authority at /ca.pem.
func worldCA(t *testing.T) string { return "--mount=" + harness.World(t).CAFile + ":/ca.pem" }

func eventsOf(box harness.Sandbox, match func(*cordonv1.Event) bool) []*cordonv1.Event {
	return slices.DeleteFunc(box.Events(), func(e *cordonv1.Event) bool { return !match(e) })
}

func TestSecretReplacesItsPlaceholderInHeadersAtTheRealAddress(t *testing.T) {
	_, user := startTrusting(t)
	up := routeServe(t, nil)
	box := user.Launch(up.secret())
	placeholder := strings.TrimSpace(box.Sh("echo $TOKEN").OK())
	if !regexp.MustCompile(`^ghp_[A-Za-z0-9]{36}$`).MatchString(placeholder) || placeholder == realToken {
		t.Fatalf("the placeholder is %q", placeholder)
	}
	basic := func(login string) string { return "Basic " + base64.StdEncoding.EncodeToString([]byte(login)) }
	for _, c := range []struct{ curl, header, want string }{
		{withToken, "Authorization", "Bearer " + realToken},
		{`--http1.1 -H "X-Key: a=$TOKEN;b"`, "X-Key", "a=" + realToken + ";b"},
		{`-u "me:$TOKEN"`, "Authorization", basic("me:" + realToken)},
		{`-u "$TOKEN:"`, "Authorization", basic(realToken + ":")},
		{`-H "Authorization: token cordon-placeholder"`, "Authorization", "token " + realToken},
		{`-H "Authorization: Bearer mine" -b a=b`, "Cookie", "a=b"},
		{`-A "$TOKEN"`, "User-Agent", placeholder},
	} {
		box.Sh("curl -sS " + c.curl + " " + up.url("/v1?a=b")).WantOut(up.host + " /v1?a=b via 192.0.2.10\n")
		up.wantLast(c.header, c.want)
	}
	box.Sh("curl -sS http://" + up.host).WantCode(7)
	if got := box.Counters(); got.GetRoutes()[0].GetName() != "TOKEN" || got.GetRoutes()[0].GetRequests() != 5 || harness.HostCounters(got, up.host).GetRxBytes() == 0 {
		t.Errorf("the counters are %v", got)
	}

	user.Sh("curl -sS -u me:mine "+up.url("/"), up.secret("header=x-api-key")).WantCode(0)
	if got := up.wantLast("X-Api-Key", realToken); got.Header["Authorization"] != nil {
		t.Errorf("the workload's own credential went too: %v", got.Header)
	}
	file := filepath.Join(user.TempDir(harness.File{Name: "token", Content: "\ufefffrom-a-file-0123456789\r\n"}), "token")
	user.Sh("curl -sS "+withToken+up.url("/"), up.secret("file="+file)).WantCode(0)
	up.wantLast("Authorization", "Bearer from-a-file-0123456789")
}

func TestPlaceholderInABodyOrSentElsewherePassesUnchanged(t *testing.T) {
	_, user := startTrusting(t)
	echo := http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		body, _ := io.ReadAll(r.Body)
		_, _ = fmt.Fprint(w, r.URL.RawQuery, " ", string(body), " ", r.Header.Get("X-Key"))
	})
	up, other, bound := routeServe(t, echo), routeServe(t, echo), routeServe(t, echo)
	box := user.Launch(up.secret(), "--allow", other.host, "--allow", up.host+":80", "--allow", "POST "+bound.url("/x"), worldCA(t))
	p := strings.TrimSpace(box.Sh("echo $TOKEN").OK())
	box.Sh(`curl -sS -d "$TOKEN" "` + up.url("/x?$TOKEN") + `"`).WantOut(p + " " + p + " ")
	for _, target := range []string{"--cacert /ca.pem " + other.url("/x"), "http://" + up.host + "/x", bound.url("/x")} {
		box.Sh(`curl -sS -d b -H "X-Key: $TOKEN" ` + target).WantOut(" b " + p)
	}
	// The other host's own certificate arrives, and the sandbox's authority could not stand in for it.
	box.Sh("curl -sS --cacert /run/cordon/trust/ca.pem --capath /none " + other.url("/")).WantCode(60)
	block, _ := pem.Decode([]byte(box.Sh("cat /run/cordon/trust/ca.pem").OK()))
	ca, err := x509.ParseCertificate(block.Bytes)
	harness.Check(t, err)
	if want := slices.Sorted(slices.Values([]string{up.host, bound.host})); !slices.Equal(ca.PermittedDNSDomains, want) || len(ca.ExcludedIPRanges) != 2 {
		t.Errorf("the authority is for %v, but for %v; want %v", ca.PermittedDNSDomains, ca.ExcludedIPRanges, want)
	}
	if again := user.Sh("cat /run/cordon/trust/ca.pem", up.secret()).OK(); strings.Contains(again, base64.StdEncoding.EncodeToString(block.Bytes)[:60]) {
		t.Error("two sandboxes have one authority")
	}
}

func TestSecretIsNowhereInsideOnDiskOrInWhatCordonShows(t *testing.T) {
	s, user := startTrusting(t)
	up := routeServe(t, http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		w.Header().Set("X-Seen", r.Header.Get("Authorization"))
		w.Header().Set("Set-Cookie", "session=opened")
		dump, _ := httputil.DumpRequest(r, false)
		_, _ = fmt.Fprint(w, string(dump), "stored: ", realToken)
	}))
	workspace := user.TempDir(harness.File{Name: ".env", Content: "TOKEN=" + realToken + "\n"})
	box := user.Launch(up.secret(), "--env", "TOKEN", "--workspace", workspace)
	box.Sh("curl -sSi "+withToken+up.url("/echo?private=query")).WantOutHas("x-seen: Bearer ****", "Authorization: Bearer ****").WantNowhere(realToken).WantNowhere("opened")
	up.wantLast("Authorization", "Bearer "+realToken)
	box.Sh(`curl -sSi -u "me:$TOKEN" ` + up.url("/")).WantOutHas("Basic ****").WantNowhere(base64.RawStdEncoding.EncodeToString([]byte("me:" + realToken))[:40])
	box.Sh("curl -sSi "+up.url("/")).WantOutHas("stored: ****", "session=opened").WantNowhere(realToken)
	box.Sh(routeStatus("-X TRACE " + withToken + up.url("/"))).WantOut("403")
	box.Sh("env; cat .env /proc/*/environ /proc/*/cmdline; grep -rs -e ghp_Real -e 'PRIVATE KEY' /run /tmp $HOME; true").WantOutHas("TOKEN=ghp_").WantNowhere(realToken).WantNowhere("PRIVATE KEY-")
	for _, verb := range []string{"inspect", "events", "counters"} {
		box.Supctl(verb).WantOutHas("TOKEN").WantNowhere(realToken).WantNowhere("private=")
		box.Supctl(verb, "-o", "json").WantOutHas("TOKEN").WantNowhere(realToken).WantNowhere("private=")
	}
	used := eventsOf(box, func(e *cordonv1.Event) bool { return e.GetPath() == "/echo" })
	if len(used) != 1 || used[0].GetMethod() != "GET" || used[0].GetStatus() != 200 || used[0].GetHost() != up.host || used[0].GetRoute() != "TOKEN" {
		t.Errorf("the events of the request are %v", used)
	}
	s.As(harness.Root).Host("grep", "-rs", "-e", "ghp_Real", "-e", `"key"`, s.StateDir).WantCode(1)
	if strings.Contains(s.Log(), realToken) {
		t.Error("the secret is in the supervisor's log")
	}
}

func TestSecretGoesOnlyToAVerifiedUpstream(t *testing.T) {
	s, up := harness.Start(t), routeServe(t, nil)
	user := s.Env("TOKEN=" + realToken)
	user.Sh("curl -sSk "+withToken+up.url("/"), up.secret()).WantOutHas("upstream_failed", "unknown authority").WantErr("unknown authority")
	if got := up.requests(); len(got) != 0 {
		t.Errorf("the upstream got %v", got)
	}
	box := user.Launch(up.secret("ca=" + up.world.CAFile))
	box.Sh(routeStatus(up.url("/no-secret"))).WantOut("200")
	box.Sh(routeStatus(withToken + up.url("/"))).WantOut("200")
	up.wantLast("Authorization", "Bearer "+realToken)

	private := "--secret=env=TOKEN,host=mirror.test,ca=" + up.world.CAFile
	user.Sh(routeStatus(withToken+"https://mirror.test"), private).WantOut("403").WantErr("--allow-private 10.77.0.10")
	user.Sh(routeStatus(withToken+"https://mirror.test"), private, "--allow-private", "10.77.0.10").WantOut("200")
}

func TestSecretsMethodsAndPathsBindEvenWhereItsHostIsAllowed(t *testing.T) {
	_, user := startTrusting(t)
	up := routeServe(t, nil)
	scoped := up.secret("method=GET", "path=/repos/**")
	box := user.Launch(scoped, "--secret", "env=TOKEN,host="+up.host+",method=POST,path=/search")
	for request, want := range map[string]string{"GET /repos/a": "200", "POST /search": "200", "POST /repos/a": "403", "GET /search": "403"} {
		method, path, _ := strings.Cut(request, " ")
		box.Sh(routeStatus("-X " + method + " " + withToken + up.url(path))).WantOut(want)
	}
	advised := "name=TOKEN,host=PUT " + up.url("/x")
	box.Sh(routeStatus("-X PUT " + withToken + up.url("/x"))).WantOut("403").WantErr("add --secret '" + advised + "'")
	box.Supctl("allow", "--secret", advised).OK()
	box.Sh(routeStatus("-X PUT " + withToken + up.url("/x"))).WantOut("200")
	up.wantLast("Authorization", "Bearer "+realToken)
	user.Sh(routeStatus("-X PUT "+withToken+up.url("/x")), scoped, "--secret", advised).WantOut("200")
	up.wantLast("Authorization", "Bearer "+realToken)

	up.world.ResetLogs()
	open := user.Launch(scoped, "--network", "public")
	open.Sh("curl -sS -X POST " + withToken + up.url("/repos/a")).WantOutHas("it is only for GET " + up.url("/repos/**"))
	open.Sh(routeStatus("-X POST " + up.url("/repos/a"))).WantOut("200")
	if got := up.requests(); len(got) != 1 || got[0].Header["Authorization"] != nil {
		t.Errorf("the upstream got %v", got)
	}
}

func TestSecretWithNoMutationsServesOnlyGraphQLQueries(t *testing.T) {
	_, user := startTrusting(t)
	up := routeServe(t, http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) { _, _ = io.Copy(w, r.Body) }))
	box := user.Launch(up.secret("no-mutations=true", "max-tokens=100000"))
	post := func(body string) harness.Result {
		return box.Sh("curl -sS " + withToken + "--json '" + body + "' " + up.url("/graphql"))
	}
	const query = `{"query":"query { viewer { login } }","variables":{"text":"mutation"}}`
	post(query).WantOut(query)
	post(`{"query":"mutation { deleteIssue }"}`).WantOutHas("this request has a mutation")
	if got := up.requests(); len(got) != 1 {
		t.Errorf("the upstream got %v", got)
	}
}

func TestSecretHasARoutesRotationBudgetAndQuota(t *testing.T) {
	_, user := startTrusting(t)
	up := routeServe(t, http.HandlerFunc(func(w http.ResponseWriter, _ *http.Request) {
		_, _ = io.WriteString(w, `{"usage":{"input_tokens":40,"output_tokens":20}}`)
	}))
	box := user.Launch(up.secret("max-tokens=100"))
	ask := routeStatus(`-d '{"max_tokens":20}' ` + withToken + up.url("/v1/messages"))
	box.Sh(ask).WantOut("200")
	user.Env("NEW=rotated-0123456789").Supctl("rotate", box.ID, "TOKEN", "--env", "NEW").OK()
	box.Sh(ask).WantOut("200")
	up.wantLast("Authorization", "Bearer rotated-0123456789")
	box.Sh(ask).WantOut("402")
	if got := box.Counters().GetRoutes()[0]; got.GetInputTokens() != 80 || got.GetOutputTokens() != 40 || got.GetRefusedRequests() != 1 {
		t.Errorf("the usage is %v", got)
	}

	for _, flag := range []string{up.secret(), "--allow=" + up.url("/**")} {
		limited := user.Launch(flag, "--max-send", "10KiB")
		send := "head -c 6000 /dev/zero | " + routeStatus("--data-binary @- "+withToken+up.url("/"))
		limited.Sh(send).WantOut("200")
		limited.Sh(send).WantOut("402").WantErr("quota")
	}
}

func TestSecretsAndHostsAreAddedToARunningSandboxAndOutlastRestarts(t *testing.T) {
	s, user := startTrusting(t, harness.Survivable())
	first, second, third := routeServe(t, nil), routeServe(t, nil), routeServe(t, nil)
	box := user.Launch("--network", "allowlist")
	user.Supctl("allow", box.ID, first.secret()).OK()
	box.Sh("cp /run/cordon/trust/ca.pem /tmp/first.pem; echo $TOKEN >/tmp/token").OK()
	user.Supctl("allow", box.ID, second.secret(), "GET "+third.url("/x")).OK()
	works := func() {
		t.Helper()
		// What an earlier command holds of the authority and the placeholder stays good.
		box.Sh(routeStatus(`--cacert /tmp/first.pem --capath /none -H "Authorization: Bearer $(cat /tmp/token)" ` + first.url("/"))).WantOut("200")
		box.Sh(routeStatus(withToken + second.url("/"))).WantOut("200")
		first.wantLast("Authorization", "Bearer "+realToken)
		second.wantLast("Authorization", "Bearer "+realToken)
		box.Sh(routeStatus(third.url("/x")) + "; " + routeStatus(third.url("/y"))).WantOut("200403")
		first.world.ResetLogs()
	}
	works()
	s.Kill()
	s.Restart()
	works()
	harness.Check(t, syscall.Kill(s.Helper(box, "gateway"), syscall.SIGKILL))
	box.AwaitEvent(cordonv1.EventType_EVENT_TYPE_GATEWAY_DIED, "")
	works()

	user.Supctl("allow", box.ID, third.secret("header=x-other"), "b.test").WantCode(125).WantErr("clashes with the secret TOKEN")
	box.Sh("curl -sS http://b.test").WantCode(6)
	box.Supctl("revoke", second.host+":443").OK()
	box.Sh("curl -sS " + second.url("/")).WantCode(6)
}

func TestOperatorsSecretWorksAtItsRealAddressAndNowhereElse(t *testing.T) {
	s, up := harness.Start(t), routeServe(t, nil)
	config, secretFile := routeOperatorConfig(t, up.host, fmt.Sprintf("users: [%d]\n    paths: [/v1/**]", harness.Alice.UID))
	config += "network: {ceiling: {rules: [a.test, c.test]}}"
	s.Reload(config)
	box := s.Launch("--secret", "operator=team,env=TOKEN,method=GET")
	box.Sh(routeStatus(`-H "X-Echoed: $TOKEN" ` + up.url("/v1/x"))).WantOut("200")
	if got := up.wantLast("X-Api-Key", routeSecret); strings.Contains(got.Header.Get("X-Echoed"), routeSecret) {
		t.Error("the workload chose the header of the operator's secret")
	}
	box.Sh(routeStatus(up.url("/v2/x")) + "; " + routeStatus("-X POST "+up.url("/v1/x"))).WantOut("403403")
	// The ceiling lacks the host, so nothing reaches it but through the secret.
	up.world.ResetLogs()
	fronted := s.Launch("--secret", "operator=team", "--allow", "a.test")
	fronted.Sh("curl -sSk --connect-to ::a.test: " + up.url("/v2/x")).WantFailure()
	fronted.Sh(routeStatus("http://" + up.host + ":443/v1/x")).WantOut("403")
	if got := up.world.Requests(); len(got) != 0 {
		t.Errorf("the upstream got %v", got)
	}
	s.Sh("true", "--secret", "operator=team,host=c.test").WantCode(125).WantErr("alone, and not for c.test")
	s.As(harness.Bob).Sh("true", "--secret", "operator=team").WantCode(125).WantErr("may use")
	s.Host("sh", "-c", fmt.Sprint("kill -0 ", s.Helper(box, "gateway"))).WantFailure()

	harness.Check(t, os.WriteFile(secretFile, []byte("rotated"), 0o600))
	s.Reload(config)
	box.Sh(routeStatus(up.url("/v1/x"))).WantOut("200")
	up.wantLast("X-Api-Key", "rotated")
	s.Reload("{}")
	box.Sh("curl -sS " + up.url("/v1/x")).WantCode(6)
}

func TestCallersSecretCannotShareAHostWithTheOperators(t *testing.T) {
	s := harness.Start(t)
	up := routeServe(t, http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		_, _ = fmt.Fprint(w, "bad key: ", r.Header.Get("X-Api-Key"))
	}))
	config, _ := routeOperatorConfig(t, up.host, fmt.Sprintf("users: [%d]", harness.Alice.UID))
	s.Reload(config)
	// Masking a right guess would show in the echo.
	guesser := s.Env("TOKEN=bad key: " + routeSecret[:1])
	guesser.Sh("true", up.secret(), "--secret", "operator=team").WantCode(125).WantErr("cannot have the secret TOKEN too")
	box := s.Launch("--secret", "operator=team")
	guesser.Supctl("allow", box.ID, up.secret()).OK()
	box.Sh("curl -sS " + withToken + up.url("/")).WantOut("bad key: " + strings.Repeat("*", len(routeSecret)))
}

func TestSecretEndsWithItsRuleEvenWhereAnotherAllowsTheHost(t *testing.T) {
	_, user := startTrusting(t)
	revoked, temporary := routeServe(t, nil), routeServe(t, nil)
	box := user.Launch("--allow", "*.wild.test", revoked.secret())
	box.Sh(routeStatus(withToken + revoked.url("/"))).WantOut("200")
	box.Supctl("revoke", revoked.host+":443").OK()
	box.Sh("curl -sS " + withToken + revoked.url("/")).WantOutHas("has been revoked")
	user.Supctl("allow", box.ID, temporary.secret(), "--for", "1ms").OK()
	testenv.Eventually(t, "the secret to expire", func() bool { return box.Sh(routeStatus(withToken+temporary.url("/"))).Stdout == "403" })
	box.Sh(routeStatus(temporary.url("/"))).WantOut("200")
}

func TestClientThatPinsItsCertificateGetsAnEvent(t *testing.T) {
	_, user := startTrusting(t)
	up := routeServe(t, nil)
	for _, version := range []string{"1.2", "1.3"} {
		box := user.Launch(up.secret(), worldCA(t))
		box.Sh("curl -sS --cacert /ca.pem --capath /none --tls-max " + version + " " + up.url("/")).WantFailure()
		if e := box.AwaitEvent(cordonv1.EventType_EVENT_TYPE_REFUSED, up.host); e.GetReason() != cordonv1.EventReason_EVENT_REASON_CERTIFICATE_REJECTED || !strings.Contains(e.GetMessage(), "pins") {
			t.Errorf("TLS %s: the event is %v", version, e)
		}
	}

	// One that says nothing may have been cancelled, so it gets the hint and no refusal.
	for _, script := range []string{
		"! curl -sS --pinnedpubkey sha256//" + base64.StdEncoding.EncodeToString(make([]byte, 32)) + " " + up.url("/"),
		`/usr/bin/python3 -c 'import http.client, sys; c = http.client.HTTPSConnection(sys.argv[1][8:]); c.connect(); c.close()' ` + up.url(""),
	} {
		box := user.Launch(up.secret())
		box.Sh(script).WantCode(0)
		if e := box.AwaitEvent(cordonv1.EventType_EVENT_TYPE_UPSTREAM_FAILED, up.host); !strings.Contains(e.GetMessage(), "pins") || len(box.Counters().GetDenials()) > 0 {
			t.Errorf("%s: the event is %v, and the denials are %v", script, e, box.Counters().GetDenials())
		}
	}
	box := user.Launch(up.secret())
	box.Sh(routeStatus(up.url("/"))).WantOut("200")
	if got := box.Counters().GetDenials(); len(got) != 0 {
		t.Errorf("a client that accepts the certificate caused %v", got)
	}
}

func TestBadSecretIsRefusedWithItsCause(t *testing.T) {
	_, user := startTrusting(t)
	for flags, cause := range map[string]string{
		"env=TOKEN":                              "name the hosts",
		"host=a.test":                            "a secret is required",
		"env=UNSET,host=a.test":                  "UNSET is not set",
		"env=" + realToken + ",host=a.test":      "not its value",
		"env=TOKEN,host=http://a.test":           "only over https",
		"env=TOKEN,host=*":                       "every host",
		"env=TOKEN,host=a.test,path=x":           "start it with a slash",
		"env=TOKEN,hots=a.test":                  "part 2",
		"file=/etc/hostname,host=a.test":         "give it a variable",
		"env=TOKEN,host=a.test --network=none":   "none contradicts",
		"env=TOKEN,host=a.test,placeholder=tiny": "16 to 4096",
	} {
		user.Sh("true", strings.Fields("--secret "+flags)...).WantCode(125).WantErr(cause).WantNowhere(realToken)
	}
}

func TestAddedSecretIsListedRotatesFromItsFileAndSaysWhatItChanges(t *testing.T) {
	s, user := startTrusting(t)
	a := routeUpstream{t, s.World, "a.test"}
	keys := s.TempDir(harness.File{Name: "token", Content: "first-token-0123456789\n"})
	workspace := s.TempDir(harness.File{Name: ".env", Content: "KEY=exposed-token-0123456789\n"})
	box := user.Env("EXPOSED=exposed-token-0123456789").Launch("--workspace", workspace, "--secret", "env=TOKEN,host=c.test")

	if said := box.Supctl("allow", "--secret", "file="+keys+"/token,env=KEY,host=a.test", "--secret", "name=TOKEN,host=b.test").WantCode(0).Stderr; said != "" {
		t.Errorf("allow says %s", said)
	}
	box.Supctl("inspect").WantOutHas("KEY, added later, for a.test:443", "for c.test; later also b.test:443").WantNowhere("first-token")
	harness.WriteFile(t, harness.Alice, keys+"/token", "\xff\xfes\x00e\x00c\x00o\x00n\x00d\x00\r\x00\n\x00")
	s.Kill()
	s.Restart()
	box.Supctl("rotate", "KEY").OK()
	box.Sh(`curl -sS -H "Authorization: Bearer $KEY" https://a.test/`).OK()
	a.wantLast("Authorization", "Bearer second")

	box.Supctl("rotate", "KEY", "--env", "EXPOSED").WantCode(0).WantErr(".env has this token")
	box.Supctl("allow", "--secret", "env=EXPOSED,name=TOKEN,var=TOKEN,host=x.wild.test").WantCode(0).WantErr(".env has this token", "TOKEN now has the token just given")
}

func TestEachRefusedRequestIsSummedUpAndNoMistakeEchoesAToken(t *testing.T) {
	s, user := startTrusting(t)
	user.Sh("curl -s "+withToken+"https://a.test/v2; curl -s -d x "+withToken+"https://a.test/v1/a; curl -sf -X PUT "+withToken+"https://a.test/v1/a",
		"--secret", "env=TOKEN, host=a.test,method=GET,PUT,path=/v1/**").WantCode(0).WantErr("host=GET https://a.test/v2", "host=POST https://a.test/v1/a")
	user.Sh("curl -s -A npm/10.8.2 https://a.test/other", "--secret", "env=TOKEN,host=GET,HEAD https://a.test/v1/**").WantOutHas(`"error":"cordon: `)

	dir := s.TempDir(harness.File{Name: "spec.yaml", Content: "secrets:\n  - secret: " + realToken + "\n"})
	for flags, want := range map[string]string{
		"-f|" + dir + "/spec.yaml":         "not a single value",
		"--secret|env=TOKEN,hots=a.test":   "did you mean host?",
		"--secret|env=TOKEN," + realToken:  "part 2 is not KEY=VALUE",
		"--deny|DELTE https://a.test/x/**": "did you mean DELETE?",
	} {
		user.Sh("true", strings.Split(flags, "|")...).WantCode(125).WantErr(want).WantNowhere(realToken)
	}
}
