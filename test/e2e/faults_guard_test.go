//go:build faults

package e2e

import (
	"testing"

	"github.com/cordon/cordon/test/harness"
	"github.com/cordon/cordon/test/testenv"
)

func TestLaunchThatFailsLosesNoHeldFileOfAnEarlierSandbox(t *testing.T) {
	control := harness.TempDir(t, harness.Root)
	s := harness.Start(t, harness.Environment("CORDON_FAULTS="+control), harness.Survivable())
	g := newGitShell(t, s.Env("CORDON_RECONNECT=0"), "repo w")
	g.synced("mkdir .vscode; echo own | tee .envrc >.vscode/tasks.json").WantCode(0)
	for _, step := range []string{"configure init", "set up init", "hand it to the keeper"} {
		harness.WriteFile(t, harness.Root, control+"/fail launch: "+step, "")
		g.synced("true").WantCode(125).WantErr("injected fault")
	}
	harness.WriteFile(t, harness.Root, control+"/kill launch: set up init", "")
	g.synced("true").WantCode(125)
	testenv.Eventually(t, "the supervisor to die", s.Ended)
	crashAndRestart(s)
	g.synced("cat .envrc .vscode/tasks.json").WantCode(0).WantOut("own\nown\n")
	g.Supctl("apply", g.onlySet()).OK()
	g.want("cd w; cat .envrc .vscode/tasks.json", "own\nown")
}
