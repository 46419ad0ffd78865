package e2e

import (
	"crypto/tls"
	"fmt"
	"net"
	"net/http/httptest"
	"os"
	"path/filepath"
	"slices"
	"strconv"
	"testing"

	cordonv1 "github.com/cordon/cordon/gen/cordon/v1"
	"github.com/cordon/cordon/test/harness"
	"github.com/cordon/cordon/test/world"
)

// routeOperatorConfig returns a config with the route "team", and the file of its secret.
func routeOperatorConfig(t *testing.T, host, keys string) (config, secretFile string) {
	t.Helper()
	secretFile = filepath.Join(t.TempDir(), "team.key")
	harness.Check(t, os.WriteFile(secretFile, []byte(routeSecret+"\n"), 0o600))
	return fmt.Sprintf("routes:\n  team:\n    url: https://%s\n    header: x-api-key\n    secret_file: %s\n    ca_file: %s\n    %s\n",
		host, secretFile, harness.World(t).CAFile, keys), secretFile
}

func TestOperatorsSecretServesThoseItIsGrantedToAndOnlyItsUpstream(t *testing.T) {
	s, up := harness.Start(t), routeServe(t, nil)
	config, _ := routeOperatorConfig(t, up.host, fmt.Sprintf("users: [%d]\n    groups: [43000]\n    paths: [/v1/**]\n    max_tokens: 500", harness.Alice.UID))
	s.Reload(config + "network: {ceiling: {modes: [none]}}")
	const team = "--route=name=api,operator=team"

	box := s.Launch(team + ",path=/*/messages,max-tokens=9000")
	box.Sh(routeStatus(routeURL + "/v1/messages")).WantOut("200")
	up.wantLast("X-Api-Key", routeSecret)
	box.Sh(routeStatus(routeURL + "/v2/messages")).WantOut("403")
	box.Sh(routeStatus(routeURL + "/v1/models")).WantOut("403")
	if got := box.Counters().GetRoutes()[0].GetMaxTokens(); got != 500 {
		t.Errorf("the budget is %d, want the operator's 500", got)
	}
	// A notice here would confirm a guess.
	s.Sh("true", team, "--env", "GUESS="+routeSecret).WantCode(0).WantNowhere("GUESS")
	box.Supctl("inspect", "-o", "json").WantOutHas("team").WantNowhere(routeSecret)
	s.Env("KEY=mine").Supctl("rotate", box.ID, "api", "--env", "KEY").WantCode(125).WantErr("is the operator's")

	member := harness.Bob
	member.Groups = []uint32{43000}
	s.As(member).Sh(routeStatus(routeURL+"/v1/x"), team).WantOut("200")
	s.As(harness.Bob).Sh("true", team).WantCode(125).WantErr(fmt.Sprintf(`no route "team" that uid %d may use`, harness.Bob.UID))
	for _, own := range []string{"url=https://b.test", "ca=" + up.world.CAFile, "header=user-agent", "form=basic", "user=me"} {
		s.Sh("true", team+","+own).WantCode(125).WantErr("fixes its url")
	}

	gateway := strconv.Itoa(s.Helper(box, "gateway"))
	s.Host("cat", "/proc/"+gateway+"/cmdline").WantOutHas("cordon-gateway").WantNowhere(routeSecret)
	s.Host("cat", "/proc/"+gateway+"/maps").WantFailure().WantErr("Permission denied")
	s.Host("sh", "-c", "kill -0 "+gateway).WantFailure()
}

func TestReloadRotatesAndWithdrawsTheOperatorsSecret(t *testing.T) {
	s, up := harness.Start(t), routeServe(t, nil)
	config, secretFile := routeOperatorConfig(t, up.host, fmt.Sprintf("users: [%d]", harness.Alice.UID))
	s.Reload(config)
	box := s.Launch("--route", "name=api,operator=team")
	box.Sh(routeStatus(routeURL)).WantOut("200")

	harness.Check(t, os.WriteFile(secretFile, []byte("rotated"), 0o600))
	s.Reload(config)
	box.Sh(routeStatus(routeURL)).WantOut("200")
	up.wantLast("X-Api-Key", "rotated")

	s.Reload("{}")
	box.Sh("curl -sS " + routeURL).WantOutHas("the operator has withdrawn it")
	s.Reload(config)
	box.Sh(routeStatus(routeURL)).WantOut("200")

	harness.Check(t, os.Chmod(secretFile, 0o644))
	if s.TryReload(config) {
		t.Error("a secret that everybody can read was accepted")
	}
}

func TestRoutesObeyTheOperatorsDenyListAndCeiling(t *testing.T) {
	s, up := harness.Start(t, harness.Config("network: {deny: [b.test], ceiling: {rules: ['*.wild.test', b.test]}}")), routeServe(t, nil)
	routeCaller(s).Sh("true", routeFlags(t, "https://b.test")...).WantCode(125).WantErr("routes[0].url", "deny list")
	routeCaller(s).Sh("true", routeFlags(t, "https://c.test")...).WantCode(125).WantErr("routes[0].url", "operator")
	routeCaller(s).Sh("true", append(up.flags(), "--deny", up.host)...).WantCode(125).WantErr("own rules")

	box := routeCaller(s).Launch(up.flags()...)
	for _, denied := range []string{up.host, world.ServerA} {
		s.Reload("{}")
		box.Sh(routeStatus(routeURL)).WantOut("200")
		// The connection that is kept open must not outlast the rule.
		s.Reload("network: {deny: [" + denied + "]}")
		box.Sh(routeStatus(routeURL)).WantOut("403").WantErr("operator's rule")
	}
}

func TestRouteToAPrivateAddressNeedsAGrantUnlessItIsTheOperators(t *testing.T) {
	config, _ := routeOperatorConfig(t, "mirror.test", fmt.Sprintf("users: [%d]", harness.Alice.UID))
	s := harness.Start(t, harness.Config(config))
	flags := routeFlags(t, "https://mirror.test")
	routeCaller(s).Sh(routeStatus(routeURL), flags...).WantOut("403").WantErr("--allow-private " + world.ServerPrivate)
	routeCaller(s).Sh(routeStatus(routeURL), append(flags, "--allow-private", world.ServerPrivate)...).WantOut("200")
	s.Sh(routeStatus(routeURL), "--route", "name=api,operator=team").WantOut("200")

	routeCaller(s).Launch(flags...).Sh(routeStatus(routeURL)).WantErr("--allow-private " + world.ServerPrivate + " at the next launch").WantNowhere("to allow, run")
	box := routeCaller(s).Launch(append(flags, "--network", "allowlist")...)
	box.Sh(routeStatus(routeURL)).WantOut("403").WantErr("allow " + box.ID + " --private " + world.ServerPrivate)
	box.Supctl("allow", "--private", world.ServerPrivate).WantCode(0)
	box.Sh(routeStatus(routeURL)).WantOut("200")

	local := httptest.NewUnstartedServer(harness.Says("local"))
	local.Listener = routeTLS(t, local.Listener)
	local.Start()
	defer local.Close()
	_, port, _ := net.SplitHostPort(local.Listener.Addr().String())
	for _, host := range []string{"127.0.0.1", "localhost"} {
		routeCaller(s).Sh("curl -sS "+routeURL+"/x", routeFlags(t, "https://"+host+":"+port)...).WantOut("local /x\n")
	}
	s.Reload("network: {ceiling: {private: [], loopback_ports: []}}")
	routeCaller(s).Sh("true", append(flags, "--allow-private", world.ServerPrivate)...).WantCode(125).WantErr("operator")
	routeCaller(s).Sh("true", routeFlags(t, "https://localhost:"+port)...).WantCode(125).WantErr("operator")
}

func routeTLS(t *testing.T, l net.Listener) net.Listener {
	t.Helper()
	return tls.NewListener(l, harness.World(t).ServerTLS())
}

func TestRoutesGoThroughTheOperatorsProxy(t *testing.T) {
	proxy := egressStartProxy(t)
	s := harness.Start(t, harness.Config("network: {proxy: 'http://"+egressProxyUserinfo+"@"+proxy.address+"'}"))
	box := routeCaller(s).Launch(routeFlags(t, "https://api.outside.test")...)
	box.Sh("curl -sS " + routeURL + "/x").WantOut("api.outside.test /x via 192.0.2.10\n")
	box.AwaitEvent(cordonv1.EventType_EVENT_TYPE_CONNECTED, "api.outside.test")
	proxy.mu.Lock()
	defer proxy.mu.Unlock()
	if !slices.Equal(proxy.tunnels, []string{"api.outside.test:443"}) {
		t.Errorf("the proxy made the tunnels %q", proxy.tunnels)
	}
}
