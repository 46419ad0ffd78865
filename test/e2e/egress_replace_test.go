package e2e

import (
	"errors"
	"fmt"
	"net/http"
	"strings"
	"testing"

	"github.com/cordon/cordon/client"
	cordonv1 "github.com/cordon/cordon/gen/cordon/v1"
	"github.com/cordon/cordon/test/harness"
	"github.com/cordon/cordon/test/world"
)

const (
	modeAllowlist = cordonv1.NetworkMode_NETWORK_MODE_ALLOWLIST
	modePublic    = cordonv1.NetworkMode_NETWORK_MODE_PUBLIC
)

func replacePolicy(t *testing.T, s *harness.Supervisor, id string, with *cordonv1.UpdatePolicyRequest) error {
	t.Helper()
	with.Replace = true
	_, err := s.Client().Sandbox(id).UpdatePolicy(harness.Context(t), with)
	return err
}

func TestEgressPolicyCanBeReplacedWholeWithinTheCeiling(t *testing.T) {
	s := harness.Start(t, harness.Survivable())
	box := egressLaunch(t, s.Caller, "--allow", "a.test", "--deny", "b.test", "--keep", "--disk", "8MiB")
	wantCut := box.holdConnection("a.test")
	harness.Check(t, replacePolicy(t, s, box.ID, &cordonv1.UpdatePolicyRequest{Mode: modePublic, Deny: []string{"a.test"}}))
	wantCut()
	for _, interrupt := range []func(){func() {}, func() { crashAndRestart(s) }, func() { stopAndStart(box.Sandbox) }} {
		interrupt()
		box.reaches("http://b.test/", "http://c.test/")
		box.refuses("a.test", cordonv1.EventReason_EVENT_REASON_DENY_RULE, "http://a.test/")
		egressEqual(t, "the listed mode", s.List()[0].GetPolicy().GetMode(), modePublic)
	}

	wantCut = box.holdConnection(world.ServerA)
	box.Supctl("pause").OK()
	harness.Check(t, replacePolicy(t, s, box.ID, &cordonv1.UpdatePolicyRequest{Mode: modeAllowlist}))
	box.Supctl("resume").OK()
	wantCut()
	box.refuses("b.test", egressNotAllowed, "http://b.test/")

	s.Reload("network: {ceiling: {rules: [a.test]}}")
	harness.Check(t, replacePolicy(t, s, box.ID, &cordonv1.UpdatePolicyRequest{Allow: []string{"a.test"}}))
	for _, beyond := range []*cordonv1.UpdatePolicyRequest{{Mode: modePublic}, {Allow: []string{"b.test"}}} {
		if err := replacePolicy(t, s, box.ID, beyond); !errors.Is(err, client.ErrPolicyConflict) {
			t.Errorf("%v gave %v", beyond, err)
		}
	}
	box.reaches("http://a.test/")
	box.refuses("b.test", cordonv1.EventReason_EVENT_REASON_OPERATOR_DENIED, "http://b.test/")
}

func TestHeaderRulesSetHeadersOnAllowedRequestsAndGoWithThePolicy(t *testing.T) {
	s, user := startTrusting(t, harness.Survivable())
	up, other := routeServe(t, http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		w.Header().Set("Set-Cookie", "session=opened")
		_, _ = fmt.Fprint(w, r.Header.Get("Authorization"), ";", r.Header.Get("X-Team"))
	})), routeServe(t, nil)
	rule := func(name, host string, headers map[string]string) *cordonv1.HostSecret {
		return &cordonv1.HostSecret{Name: name, Hosts: []string{host}, Headers: headers}
	}
	exact := rule("exact", up.host, map[string]string{"authorization": "Bearer " + realToken, "x-team": "the-narrow-one", "x-n": "1"})
	wide := rule("wide", "*.wild.test", map[string]string{"X-Team": "the-wide-one", "X-Wide": "yes"})
	launched, err := s.Client().Launch(harness.Context(t), &cordonv1.Spec{Keep: true, DiskBytes: 8 << 20, Secrets: []*cordonv1.HostSecret{exact, wide}})
	harness.Check(t, err)
	box := user.Sandbox(launched.ID())
	replace := func(mode cordonv1.NetworkMode, secrets ...*cordonv1.HostSecret) {
		t.Helper()
		harness.Check(t, replacePolicy(t, s, box.ID, &cordonv1.UpdatePolicyRequest{Mode: mode, Secrets: secrets}))
	}
	box.Sh("curl -sS " + up.url("/")).WantCode(6)

	replace(modePublic, wide, exact)
	wantHeaders := func(box harness.Sandbox) {
		t.Helper()
		box.Sh("curl -sSi -H 'x_team: mine' -b own=1 "+up.url("/")).WantOutHas("Bearer ****", "*;the-narrow-one").WantNowhere("opened")
		for header, want := range map[string]string{"Authorization": "Bearer " + realToken, "X-Team": "the-narrow-one", "X-N": "1", "X-Wide": "yes", "Cookie": "own=1"} {
			up.wantLast(header, want)
		}
		box.Sh("curl -sS " + other.url("/")).OK()
		if got := other.wantLast("X-Team", "the-wide-one"); got.Header["Authorization"] != nil {
			t.Errorf("another host got %v", got.Header)
		}
	}
	for _, interrupt := range []func(){func() {}, func() { crashAndRestart(s) }, func() { s.PowerOff(); s.Restart(); box.Supctl("start").OK() }} {
		interrupt()
		wantHeaders(box)
	}
	wantHeaders(user.Sandbox(strings.TrimSpace(box.Supctl("fork").OK())))
	box.Supctl("inspect", "-o", "json").WantOutHas("X-Team").WantNowhere(realToken)

	// More come and go than a sandbox can have at once.
	for n := range 40 {
		replace(modePublic, rule(fmt.Sprint("rule", n), up.host, map[string]string{"X-Team": fmt.Sprint(n)}))
	}
	crashAndRestart(s)
	box.Sh("curl -sSi "+up.url("/")).WantOutHas("\n;39", "session=opened")
	if used := box.Counters().GetRoutes(); len(used) != 1 || used[0].GetName() != "rule39" || used[0].GetRequests() != 1 {
		t.Errorf("the counters are %v", used)
	}

	token := &cordonv1.HostSecret{Name: "token", Variable: "TOKEN", Hosts: []string{other.host}, Secret: client.SecretValue(realToken)}
	replace(modeAllowlist, token)
	placeholder := box.Sh("echo $TOKEN").OK()
	token.Secret = nil
	replace(modePublic, token)
	box.Sh("curl -sS " + withToken + other.url("/") + " >/dev/null; echo $TOKEN").WantOutHas(placeholder)
	other.wantLast("Authorization", "Bearer "+realToken)
	replace(modePublic)
	for _, interrupt := range []func(){func() {}, func() { stopAndStart(box) }} {
		interrupt()
		box.Sh("echo $TOKEN; curl -sSk -H 'Authorization: " + strings.TrimSpace(placeholder) + "' " + other.url("/") + " >/dev/null").WantOut("\n")
		other.wantLast("Authorization", strings.TrimSpace(placeholder))
	}

	for _, bad := range []map[string]string{{"Host": "b.test"}, {"a b": "1"}, {"X-A": "1\r\nX-B: 2"}, {"x-a": "1", "X-A": "2"}} {
		if err := replacePolicy(t, s, box.ID, &cordonv1.UpdatePolicyRequest{Secrets: []*cordonv1.HostSecret{rule("bad", up.host, bad)}}); !errors.Is(err, client.ErrInvalidArgument) {
			t.Errorf("%q gave %v", bad, err)
		}
	}
}

func TestHeaderRuleCutsAConnectionThatWouldGoWithoutIt(t *testing.T) {
	s := harness.Start(t)
	box, server := egressLaunch(t, s.Caller, "--allow", "a.test"), egressListen(t)
	waiting, _ := box.converse(`
s = socket.create_connection(('a.test', int(sys.argv[1])))
s.send(b'before\n')
try:
    say(s.recv(9))
except ConnectionError:
    say('reset')
`, server.port)
	egressReadLine(t, server.next())
	_, err := s.Client().Sandbox(box.ID).UpdatePolicy(harness.Context(t), &cordonv1.UpdatePolicyRequest{
		Secrets: []*cordonv1.HostSecret{{Hosts: []string{"a.test:" + server.port}, Headers: map[string]string{"X-A": "1"}}},
	})
	harness.Check(t, err)
	waiting.Wait().WantOut("reset\n")
}

func TestEgressPublicOnlyKeepsEveryRuleFromTheHostAndPrivateAddresses(t *testing.T) {
	s, port := harness.Start(t), egressServeOnHost(t, world.Host)
	url := "http://" + world.Host + ":" + port
	s.Sh("curl -sS "+url, "--allow", world.Host).WantCode(0)
	box := egressLaunch(t, s.Caller, "--public-only", "--allow", world.Host, "--allow", "a.test")
	box.reaches("http://a.test/")
	box.refuses(world.Host, cordonv1.EventReason_EVENT_REASON_ADDRESS_GUARD, url)
	for _, args := range [][]string{{world.HostPrivate}, {"localhost:" + port}, {"--private", world.HostPrivate}} {
		box.Supctl("allow", args...).WantCode(125).WantErr("public_only")
	}
	s.Sh("true", "--public-only", "--allow", world.HostPrivate).WantCode(125).WantErr("public_only")
}
