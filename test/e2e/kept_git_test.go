package e2e

import (
	"testing"

	"github.com/cordon/cordon/test/harness"
)

const (
	gitWorkUnderWay = "set -e; git switch -qc topic; " + gitCommit + "; echo stashed >>a; git stash -q; echo staged >s; git add s"
	gitDescribeWork = "git branch --show-current; git log -1 --format=%s; git stash list | wc -l; git status -s"
	gitWorkAsLeft   = "topic\nwork\n1\nA  s\n"
)

func TestKeptSandboxGoesOnWithItsPrivateGitAndNoRunReplacesAnothersRefs(t *testing.T) {
	s := harness.Start(t)
	g := newGitShell(t, s.Caller, `repo w`)
	box := g.launch("--keep", "--disk", "16MiB", "--git", "private")
	box.Sh(gitWorkUnderWay).OK()
	for _, meanwhile := range []func(){func() {}, func() { s.PowerOff(); s.Restart() }, func() { s.Supctl("git", "export", box.ID).OK() }} {
		box.Supctl("stop").OK()
		g.want("cd w; git log -1 --format=%s refs/cordon/"+box.ID+"/heads/topic", "work")
		meanwhile()
		s.Sh("true", "--workspace", g.dir+"/w", "--git", "private").WantCode(0).WantNowhere(box.ID)
		box.Supctl("start").OK()
		box.Sh(gitDescribeWork).WantOut(gitWorkAsLeft)
	}

	box.Supctl("stop").OK()
	s.Supctl("git", "discard", box.ID).OK()
	box.Supctl("start").OK()
	box.Sh("git switch -qc topic && git commit -q --allow-empty -m afresh").OK()
	// Only the teardown is left to hand this commit back.
	s.PowerOff()
	s.Restart()
	box.Supctl("teardown").WantCode(0).WantErr("1 new commit arrived")
	g.want("cd w; git for-each-ref --format='%(subject)' 'refs/cordon/*/heads/topic' refs/cordon-pins", "afresh\nwork")
	wantNoGitDirectories(t, s)
}

func TestKeptSandboxStartsQuietlyWhileItsWorkInGitWaits(t *testing.T) {
	s := harness.Start(t)
	g := newGitShell(t, s.Caller, `repo w`)
	box := g.launch("--keep", "--disk", "16MiB", "--git", "sync", "--cow")
	box.Sh(gitWorkUnderWay).OK()
	box.Supctl("stop").OK()
	if got := box.Supctl("start").WantCode(0); got.Stderr != "" {
		t.Errorf("the start says %q", got.Stderr)
	}
	box.Sh(gitDescribeWork).WantOut(gitWorkAsLeft)
	g.want("cd w; git branch --list topic", "")
	box.Teardown()
	box.Supctl("apply").OK()
	g.want("cd w; "+gitDescribeWork, "topic\nwork\n1\nA  s")
}
