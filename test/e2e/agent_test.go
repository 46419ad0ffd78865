package e2e

import (
	"testing"

	"github.com/cordon/cordon/test/harness"
)

// agentProject returns a user with a home of their own, in a new repository that has the given files.
func agentProject(s *harness.Supervisor, files ...harness.File) (user harness.Caller, home, dir string) {
	home, dir = s.TempDir(harness.File{Name: ".gitconfig", Content: "[user]\nname = a\nemail = a@a.test\n"}), s.TempDir(files...)
	user = s.AtHome(home, "bin").In(dir)
	user.Script("git init -q && git add . && git commit -qm first --allow-empty").OK()
	return user, home, dir
}

func TestAnAgentStartsWhereTheUserIsAndCommitsToTheirBranch(t *testing.T) {
	s := harness.Start(t)
	user, home, dir := agentProject(s, harness.File{Name: "top", Content: "top\n"}, harness.File{Name: "src/a", Content: "a\n"})
	harness.WriteFile(t, s.User, dir+"/.venv/bin/tool", "#!/bin/sh\necho tool\n")
	harness.Mkdir(t, s.User, home+"/unseen")
	user = user.In(dir + "/src")

	user.Supctl("shell", "--", "-c", "pwd; cat ../top; echo b >a; git commit -qam second").WantOut(dir + "/src\ntop\n")
	user.Script("git log -1 --format=%s; git status --short .").WantOut("second\n")
	user.Supctl("agent", "shell", "--env", "A=b", "--", "-c", "echo $A; exit 7").WantCode(7).WantOutHas("b\n")

	path := home + "/unseen:" + dir + "/.venv/bin:/usr/bin:" + harness.Binary(t, "supctl") + "/.."
	user.Env("PATH="+path, "TZ=Asia/Tokyo", "MY_TOKEN=secret").Supctl("shell", "--", "-c", `tool; echo "$TZ $MY_TOKEN$PATH"`).
		WantCode(0).WantOutHas("tool\nAsia/Tokyo " + dir + "/.venv/bin:/run/profile/bin:/usr/bin:").WantNowhere("unseen")

	user.Supctl("shell", "-c", "true").WantCode(125).WantErr("the program's own flags go after --")
	user.Supctl("agent").WantCode(125).WantErr("missing PROFILE")
	user.Supctl("agent", "github").WantCode(125).WantErr("no program to run")
	user.In(home).Supctl("shell", "--", "-c", "true").WantCode(125).WantErr("home directory")
	user.In(s.TempDir()).Supctl("shell", "--", "-c", "echo no repository").WantOut("no repository\n")
}

func TestAnAgentsNetworkIsClosedUntilItIsOpened(t *testing.T) {
	s := harness.Start(t)
	user, _, dir := agentProject(s)
	agent := user.Background("shell", "--name", "work", "--", "-c",
		"curl -fs http://a.test/ || echo closed; until [ -e opened ]; do sleep 0.05; done; curl -sS http://a.test/")
	agent.AwaitOut("closed")
	user.Supctl("allow", "work", "a.test").OK()
	harness.WriteFile(t, s.User, dir+"/opened", "")
	agent.Wait().WantCode(0).WantOutHas("a.test / via")
}

func TestAProjectsSettingsOnlyRestrictUntilTheyAreTrusted(t *testing.T) {
	s := harness.Start(t)
	const settings = "network: {allow: [a.test]}\nenv: {A: set}\nhide: [private]\n"
	user, _, dir := agentProject(s, harness.File{Name: ".cordon.yaml", Content: settings}, harness.File{Name: "private", Content: "private\n"})
	look := []string{"shell", "--", "-c", `cat private; echo "A=$A"; curl -fs http://a.test/ >/dev/null && echo open || echo closed`}

	user.Supctl(look...).WantOut("A=\nclosed\n").WantErr(`network.allow: "a.test"`, "supctl trust")
	user.Supctl("trust", ".cordon.yaml").OK()
	user.Supctl(look...).WantOut("A=set\nopen\n")

	user.Supctl("shell", "--", "-c", "echo 'network: {mode: public}' >.cordon.yaml").WantCode(0).WantErr("held")
	if got := harness.ReadFile(t, dir+"/.cordon.yaml"); got != settings {
		t.Errorf("the workload changed its settings to %q", got)
	}
	harness.WriteFile(t, s.User, dir+"/.cordon.yaml", "network: {mode: public}\n")
	user.Supctl(look...).WantOut("private\nA=\nclosed\n").WantErr("has changed since you trusted it")
}
