//go:build dist

package dist

import (
	"os/exec"
	"strings"
	"testing"
	"time"

	"go.yaml.in/yaml/v3"
	"golang.org/x/sys/unix"

	"github.com/cordon/cordon/test/harness"
	"github.com/cordon/cordon/test/testenv"
)

const repository = "github.com/cordon/cordon"

// job is a CI job in a checkout, whose Makefile fetches the hosts in HOSTS. It is
// root already, so its sudo does nothing. Its Go takes Cordon from a local git
// repository, and other modules from this machine's cache.
type job struct {
	harness.Caller
	t         *testing.T
	dir, temp string
}

func goEnv(t *testing.T, name string) string {
	t.Helper()
	value, err := exec.Command("go", "env", name).Output()
	harness.Check(t, err)
	return strings.TrimSpace(string(value))
}

func newJob(t *testing.T) job {
	t.Helper()
	testenv.RequireTool(t, "jq")
	// The world has its own mounts.
	harness.Check(t, unix.Mount("tmpfs", "/usr/local/bin", "tmpfs", 0, "mode=755"))
	t.Cleanup(func() { harness.Check(t, unix.Unmount("/usr/local/bin", 0)) })
	harness.WriteFile(t, harness.Root, "/usr/local/bin/sudo", "#!/bin/sh\nexec \"$@\"\n")

	j := job{t: t, temp: harness.TempDir(t, harness.Root)}
	j.dir = j.temp + "/checkout"
	harness.WriteFile(t, harness.Alice, j.dir+"/Makefile", "all:\n\t@for host in $$(cat HOSTS); do curl -so fetched http://$$host/; done; true\n")
	harness.WriteFile(t, harness.Alice, j.dir+"/HOSTS", "a.test")
	harness.WriteFile(t, harness.Root, j.temp+"/.gitconfig",
		"[url \"file://"+j.temp+"/origin\"]\ninsteadOf = https://"+repository+"\n[user]\nname = Test\nemail = test@a.test\n")
	j.Caller = harness.NewCaller(t, "").As(harness.Root).In(j.dir).Env(
		"PATH=/usr/local/bin:"+goEnv(t, "GOROOT")+"/bin:/usr/bin:/bin", "HOME="+j.temp, "CORDON_STANDALONE_DIR="+j.temp,
		"RUNNER_TEMP="+j.temp, "GITHUB_STEP_SUMMARY="+j.temp+"/summary",
		"GOCACHE="+goEnv(t, "GOCACHE"), "GOPROXY=file://"+goEnv(t, "GOMODCACHE")+"/cache/download", "GOPRIVATE="+repository, "GOSUMDB=off",
	)
	j.Env("GIT_DIR=" + j.temp + "/origin").In(harness.Checkout(t, ".")).
		Script("git init -q --bare; git --work-tree=. add -A; git --work-tree=. commit -qm release; git tag v0.1.0").OK()
	return j
}

// run puts a host of the world in the place of the example's.
func (j job) run(commands string) harness.Result {
	j.t.Helper()
	commands = strings.ReplaceAll(commands, "modules.example", "a.test")
	return j.Spawn(j.Command("bash", "-euo", "pipefail", "-c", commands)).WaitFor(8 * time.Minute)
}

// workflowSteps returns the shell steps by name.
func workflowSteps(t *testing.T) map[string]string {
	t.Helper()
	var workflow struct {
		Jobs map[string]struct{ Steps []struct{ Name, Run string } }
	}
	harness.Check(t, yaml.Unmarshal([]byte(harness.ReadFile(t, harness.Checkout(t, "deploy/github-actions/confined-build.yml"))), &workflow))
	steps := map[string]string{}
	for _, step := range workflow.Jobs["build"].Steps {
		steps[step.Name] = step.Run
	}
	return steps
}

func TestAJobGetsFromGoInstallToProofOfWhatItsBuildContacted(t *testing.T) {
	j, page, steps := newJob(t), harness.ReadPage(t, "docs/guide/ci.md"), workflowSteps(t)
	install := page.Block("sh", "go install")
	j.run(install).OK()
	j.run("supctl --version; supervisor --version").WantOut("supctl version v0.1.0\nsupervisor version v0.1.0\n")
	j.run(page.Block("sh", "--fail-on-denied")).WantOut(strings.ReplaceAll(page.Block("text", ""), "modules.example", "a.test"))
	harness.WantOwner(t, j.dir+"/fetched", harness.Alice)
	page.WantAllUsed()

	if step := steps["Install Cordon"]; step == "" || !strings.HasPrefix(install, step) {
		t.Errorf("the workflow does not install as the page does:\n%s", step)
	}
	j.run(steps["Build"]).OK()
	harness.WriteFile(t, harness.Alice, j.dir+"/HOSTS", "a.test b.test")
	j.run(steps["Build"]).WantCode(123).WantErr("refused b.test")
	j.run(steps["List the hosts"] + "cat $GITHUB_STEP_SUMMARY").WantOut("- contacted `a.test`\n- refused `b.test`\n")
}
