package e2e

import (
	"fmt"
	"io"
	"net"
	"net/http"
	"strings"
	"testing"

	cordonv1 "github.com/cordon/cordon/gen/cordon/v1"
	"github.com/cordon/cordon/test/harness"
)

func TestRuleWithAMethodOrAPathBinds(t *testing.T) {
	s, _ := startTrusting(t)
	w := harness.World(t)
	box := s.Launch("--allow", "GET https://a.test/repos/acme/**", "--allow", "b.test", "--allow", "192.0.2.10", worldCA(t))
	box.Sh("curl -sS 'https://a.test/repos/acme/app?q=1'").WantOut("a.test /repos/acme/app?q=1 via 192.0.2.10\n")
	w.ResetLogs()

	box.Sh("curl -sS -X POST 'https://a.test/repos/acme/app?q=hidden'").
		WantOutHas("rule_forbids", "POST /repos/acme/app on a.test:443", "'GET https://a.test/repos/acme/**'").
		WantErr("no rule allows POST /repos/acme/app", "allow "+box.ID+" 'POST https://a.test/repos/acme/app'").WantNowhere("hidden")
	e := box.AwaitEvent(cordonv1.EventType_EVENT_TYPE_REFUSED, "a.test")
	if e.GetMethod() != "POST" || e.GetPath() != "/repos/acme/app" || e.GetReason() != cordonv1.EventReason_EVENT_REASON_NOT_ALLOWED {
		t.Errorf("the event is %v", e)
	}
	for _, version := range []string{"--http1.1 ", "--http2 "} {
		for _, request := range []string{
			"https://a.test/repos/other", "https://a.test/repos/acme/../other", "https://a.test/repos/acme/%2e%2e/other", "https://a.test/repos/acme/..%2fother",
			"https://a.test/repos%2facme/x", "'https://a.test/repos/acme/..;/other'", "-H 'Host: b.test' https://a.test/repos/acme/x", "-H 'Host: a.test:8443' https://a.test/repos/acme/x",
		} {
			box.Sh(routeStatus(version + request)).WantOut("403")
		}
	}
	box.Sh(routeStatus("--http1.1 --request-target https://b.test/repos/acme/x https://a.test/")).WantOut("403")
	// Neither another name nor the address of the same server leads round the rule, nor the other way.
	for _, connect := range []string{"a.test:443:b.test:443 https://a.test/x", "a.test:443:192.0.2.10:443 https://a.test/x", "b.test:443:a.test:443 https://b.test/repos/acme/x"} {
		box.Sh("curl -sSk --connect-to " + connect).WantFailure().WantErr("must connect to the host that it names")
	}
	box.Sh("curl -sS http://a.test/repos/acme/x").WantCode(7)
	if got := w.Requests(); len(got) != 0 {
		t.Errorf("the server got %v", got)
	}
	box.Sh("curl -sS -H 'X-HTTP-Method-Override: DELETE' https://a.test/repos/acme/x").OK()
	if got := w.Requests()[0].Header; got["X-Http-Method-Override"] != nil {
		t.Errorf("the server got %v", got)
	}

	box.Supctl("suggest").WantOutHas("GET https://a.test/repos/acme/**").WantNowhere("a.test:443\"")
	box.Supctl("allow", e.GetSuggestedRule()).OK()
	box.Sh(routeStatus("-X POST https://a.test/repos/acme/app")).WantOut("200")
	s.Sh("true", "--allow", "a.test", "--allow", "GET https://a.test/x").WantErr("narrows nothing, because a.test allows the whole host")
}

func TestRulesBindOverPlainHTTPOnAddressesAndOnLoopbackPorts(t *testing.T) {
	s, _ := startTrusting(t)
	listener, err := net.Listen("tcp", "127.0.0.1:0")
	harness.Check(t, err)
	harness.Serve(t, listener, harness.Says("local"))
	local := fmt.Sprint("localhost:", listener.Addr().(*net.TCPAddr).Port)
	for _, origin := range []string{"http://a.test", "http://192.0.2.11", "http://" + local, "https://x.wild.test"} {
		box := s.Launch("--allow", strings.Replace(origin, "x.wild", "*.wild", 1)+"/open/**")
		box.Sh(routeStatus(origin+"/open/x") + "; " + routeStatus(origin+"/shut")).WantOut("200403")
		if origin == "http://"+local && harness.HostCounters(box.Counters(), local).GetRxBytes() == 0 {
			t.Errorf("nothing is counted: %v", box.Counters())
		}
	}
	// Where requests are judged, nothing but HTTP passes.
	// nc would not do: it stops reading at POLLERR, which gVisor reports once both sides have closed.
	const hello = `python3 -c 'import socket; s = socket.create_connection(("a.test", 7000)); s.send(b"hello\n"); s.shutdown(1); print(s.recv(99).decode())'`
	s.Sh(hello, "--allow", "http://a.test:7000/x").WantOutHas("400 Bad Request")
	s.Sh(hello, "--allow", "a.test:7000").WantOutHas("6")
}

func TestDenyRuleWithAMethodOrAPathClosesJustThat(t *testing.T) {
	s, _ := startTrusting(t)
	box := s.Launch("--allow", "a.test", "--deny", "DELETE https://a.test", "--deny", "https://a.test/admin/**")
	for request, want := range map[string]string{
		"https://a.test/x": "200", "-X POST http://a.test/x": "200",
		"-X DELETE https://a.test/x": "403", "https://a.test/admin": "403", "https://a.test//ADMIN/x": "403", "http://a.test/admin/x": "403",
	} {
		box.Sh(routeStatus(request)).WantOut(want)
	}
	box.Sh("curl -sS https://a.test/admin").WantOutHas("'https://a.test/admin/**' denies it").WantErr("is denied by the rule")
	routeCaller(s).Sh(routeStatus(routeURL+"/x")+"; "+routeStatus(routeURL+"/admin/x"), append(routeFlags(t, "https://a.test"), "--deny", "https://a.test/admin/**")...).WantOut("200403")
}

func TestChangeOfRulesCutsJustTheRequestsThatItForbids(t *testing.T) {
	s, _ := startTrusting(t)
	release := make(chan struct{})
	up := routeServe(t, http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		_, _ = io.WriteString(w, "begun\n")
		_ = http.NewResponseController(w).Flush()
		select {
		case <-release:
			_, _ = io.WriteString(w, "ended\n")
		case <-r.Context().Done():
		}
	}))
	box := s.Launch("--allow", up.host, "--allow", up.url("/kept"), "--allow", up.url("/revoked"), worldCA(t))
	stream := func(args ...string) *harness.Process {
		p := box.Background("exec", append([]string{"--", "curl", "-sSN"}, args...)...)
		p.AwaitOut("begun")
		return p
	}
	unseen := stream("--cacert", "/ca.pem", up.url("/kept"))
	box.Supctl("revoke", up.host).OK()
	unseen.Wait().WantFailure().WantNowhere("ended")

	kept, revoked := stream(up.url("/kept")), stream(up.url("/revoked"))
	box.Supctl("revoke", up.url("/revoked")).OK()
	revoked.Wait().WantFailure().WantNowhere("ended")
	close(release)
	kept.Wait().WantCode(0).WantOut("begun\nended\n")
}

func TestOperatorsFloorAndCeilingBindWithAPath(t *testing.T) {
	s, user := startTrusting(t, harness.Config("network: {ceiling: {rules: ['GET https://a.test/pub/**']}}"))
	s.Sh("true", "--allow", "a.test:443").WantCode(125).WantErr("outside the rules that the operator permits")
	user.Sh("true", "--secret", "env=TOKEN,host=a.test").WantCode(125).WantErr("secrets", "outside the rules")
	box := s.Launch("--allow", "GET https://a.test/pub/x")
	box.Sh(routeStatus("https://a.test/pub/x")).WantOut("200")
	box.Sh(routeStatus("https://a.test/private")).WantOut("403").WantErr("the operator does not permit a rule for it")

	s.Reload("network: {floor: ['GET https://c.test/index/**']}")
	box.Sh(routeStatus("https://c.test/index/x") + "; " + routeStatus("https://c.test/other")).WantOut("200403")
}

func TestSecretsAndRulesWithAPathWorkBehindSquid(t *testing.T) {
	egressStartSquid(t)
	_, user := startTrusting(t, harness.Config(egressSquidConfig("s3cret")))
	up := routeServe(t, nil)
	box := user.Launch(up.secret(), "--allow", "GET http://a.test/open")
	box.Sh(routeStatus(withToken + up.url("/"))).WantOut("200")
	up.wantLast("Authorization", "Bearer "+realToken)
	if e := box.AwaitEvent(cordonv1.EventType_EVENT_TYPE_CONNECTED, up.host); !strings.Contains(e.GetMessage(), "through the proxy") {
		t.Errorf("the event is %v", e)
	}
	box.Sh("curl -sS http://a.test/open http://a.test/shut http://a.test/open?again").WantOutHas("a.test /open via", "rule_forbids", "a.test /open?again via")
	if last := up.world.Requests()[len(up.world.Requests())-1]; !strings.Contains(last.Header.Get("Via"), "squid") {
		t.Errorf("the server got %v", last)
	}
}
