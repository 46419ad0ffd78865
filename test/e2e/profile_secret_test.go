package e2e

import (
	"fmt"
	"net/http"
	"strings"
	"testing"

	"github.com/cordon/cordon/test/harness"
)

const profileOfTracker = `secrets:
  - {name: tracker, env: [TRACKER_TOKEN, TRACKER_KEY], hosts: HOST, methods: GET, paths: /issues/**, ca_env: TRACKER_CA}
files: {~/.tracker: "Authorization: Bearer ${secret.tracker}"}
`

// profileTracker returns a user whose profile "tracker" has a secret for host. The host says
// whether each request had profileKey.
func profileTracker(t *testing.T, s *harness.Supervisor, host string, files ...harness.File) harness.Caller {
	t.Cleanup(s.World.Handle(host, http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		_, _ = fmt.Fprintln(w, r.Method, r.Header.Get("Authorization") == "Bearer "+profileKey)
	})))
	user, _ := profileUser(s, append(files, profileFile("tracker", strings.Replace(profileOfTracker, "HOST", host, 1)))...)
	return user.Env("TRACKER_CA=" + s.World.CAFile)
}

func TestAProfilesSecretIsUsedAtItsHostAndAdjustedByTheFlag(t *testing.T) {
	t.Parallel()
	const host = "tracker.wild.test"
	const get, post = "curl -fsS -H @$HOME/.tracker https://" + host + "/issues/1; ", "curl -fsS -H @$HOME/.tracker -d x https://" + host + "/issues/1"
	s := harness.Start(t)
	user := profileTracker(t, s, host)
	run := func(user harness.Caller, script string, flags ...string) harness.Result {
		t.Helper()
		return user.Sh(script, append(flags, "--profile", "tracker")...).WantNowhere(profileKey)
	}

	run(user, "true").WantCode(125).WantErr("export TRACKER_TOKEN or TRACKER_KEY, or give --secret name=tracker,file=FILE")
	run(user, get, "--secret", "name=tracker,file="+s.TempDir(harness.File{Name: "key", Content: profileKey})+"/key").WantOut("GET true\n")
	run(user.Env("OTHER="+profileKey), get, "--secret", "name=tracker,env=OTHER").WantOut("GET true\n")

	user = user.Env("TRACKER_KEY=" + profileKey)
	run(user, get+post).WantCode(22).WantOutHas("GET true\n").WantErr("403", "--secret 'name=tracker,host=POST https://"+host+"/issues/1'")
	run(user, get+post, "--secret", "name=tracker,host=POST https://"+host+"/issues/1").WantOut("GET true\nPOST true\n")
	run(user, `env >&2; curl -fsS -H "Authorization: Bearer $TRACKER_KEY" https://`+host+"/issues/1").WantOut("GET true\n")
	run(user, get+post, "--secret", "name=tracker,method=POST").WantOut("POST true\n").WantErr("403")
	run(user, get+post, "--secret", "name=tracker,host="+host+",method=POST").WantOut("GET true\nPOST true\n")

	run(user, "true", "--env", "TRACKER_KEY").WantCode(125).WantErr("TRACKER_KEY would carry")
	run(user, "true", "--secret", "name=trakcer,method=POST").WantCode(125).WantErr("none of the profiles' secrets: tracker")
	run(user, "true", "--secret", "name=tracker,var=OTHER").WantCode(125).WantErr("do not change that")
	run(user, "true", "--route", "name=tracker,method=POST").WantCode(125).WantErr("adjust it with --secret name=tracker")
	run(user, "echo ran; "+get+"true", "--network", "none").WantOut("ran\n").WantErr("with --network none, the secret tracker is left out")

	again := []string{"--profile", "tracker", "--request-id", "once"}
	if first, second := user.Launch(again...), user.Launch(again...); first.ID != second.ID {
		t.Errorf("a repeated launch gave %s and %s", first.ID, second.ID)
	}
}

func TestProfileCheckTriesSecretsOnItsMockAlone(t *testing.T) {
	t.Parallel()
	const host = "checked-tracker.wild.test"
	s := harness.Start(t)
	user := profileTracker(t, s, host, harness.File{Name: ".mine/login", Content: profileKey},
		profileFile("mounts-token", "{include: tracker, mounts: ~/.mine}"),
		profileFile("header", "secrets: {name: h, env: H, hosts: 'PUT https://"+host+"/a/*', username: me}"),
		profileFile("calls-out", "{include: tracker, hosts: a.test, probe: [curl, -fsS, http://a.test/]}"))

	for _, name := range []string{"tracker", "header", "github", "github-write"} {
		user.Supctl("profile", "check", name).WantCode(0).WantOutHas("brought its token to the mock", "absent")
	}
	user.Env("TRACKER_KEY="+profileKey).Supctl("profile", "check", "mounts-token").WantCode(1).WantOutHas("your TRACKER_KEY can be read inside").WantNowhere(profileKey)
	user.Supctl("profile", "check", "calls-out").WantCode(1).WantOutHas("Could not resolve host")
	egressWantUnasked(t, host)
}
