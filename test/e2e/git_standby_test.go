package e2e

import (
	"syscall"
	"testing"

	"github.com/cordon/cordon/test/harness"
)

// The helper that has pinned the commits may still be waiting, with the repository that it was given then.
func TestCommitsGoToTheRepositoryThatIsAtThePathInTheEnd(t *testing.T) {
	g := newGitShell(t, harness.Start(t).Caller, `repo w; cp -a w copy`)
	box := g.launch("--git", "private")
	box.Sh(gitCommit).OK()
	g.host("mv w old; mv copy w")
	box.Supctl("teardown").WantCode(0).WantErr("1 new commit")
	g.want(gitArrived, "heads/main work")
	g.want(`git -C old for-each-ref refs/cordon`, "")
}

func TestASyncedSandboxEndsAlikeWhetherOrNotItsHelperIsStillThere(t *testing.T) {
	harness.NativeOnly(t, harness.WritesHost)
	s := harness.Start(t)
	g := newGitShell(t, s.Caller, `repo w`)
	for _, killed := range []bool{false, true} {
		box := g.launch("--git", "sync")
		box.Sh(`git commit -q --allow-empty -m work`).OK()
		for _, member := range s.Processes() {
			if killed && member.Command == "cordon-git" {
				harness.Check(t, syscall.Kill(member.PID, syscall.SIGKILL))
			}
		}
		box.Supctl("teardown").WantCode(0).WantErr("main gained 1 commit")
		g.want(noTraces, "")
	}
}
