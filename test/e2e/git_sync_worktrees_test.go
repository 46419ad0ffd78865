package e2e

import (
	"os/exec"
	"testing"

	"github.com/cordon/cordon/test/harness"
)

// eachRefFormat runs check on a repository at "w" whose refs are files, and on one with reftables.
func eachRefFormat(t *testing.T, check func(gitShell)) {
	s := harness.Start(t)
	t.Run("files", func(t *testing.T) { check(newGitShell(t, s.Caller, `repo w`)) })
	t.Run("reftable", func(t *testing.T) {
		caller := s.Caller
		if exec.Command("git", "init", "--ref-format=reftable", t.TempDir()).Run() != nil {
			caller = startWithNewerGit(t)
		}
		check(newGitShell(t, caller, `repo w --ref-format=reftable`))
	})
}

func TestAWorktreeAddedInsideWorksOnTheHostAndInTheNextSandbox(t *testing.T) {
	const state = `git -C w/.claude/worktrees/x status --porcelain --branch; git -C w/.claude/worktrees/x log -1 --format=%s; `
	eachRefFormat(t, func(g gitShell) {
		g.synced(`git worktree add -q --lock --reason busy -b topic .claude/worktrees/x; cd .claude/worktrees/x
			echo 1 >> a; git commit -qam inside; echo staged > new; git add new; echo loose > d/b`).
			WantCode(0).WantErr("topic is new, with 1 commit").WantNowhere("refs/cordon").WantNowhere("does not know")
		g.want(state+`git -C w worktree list --porcelain | grep ^locked; `+noTraces, "## topic\n M d/b\nA  new\ninside\nlocked busy")

		box := g.launch("--git", "sync")
		box.Sh(`cd .claude/worktrees/x; git status --porcelain; git commit -qam again; git worktree unlock .`).WantOut(" M d/b\nA  new\n")
		g.want(state, "## topic\nagain")
		g.host(`cd w/.claude/worktrees/x; git checkout -q --detach; git commit -q --allow-empty -m detached; git -C ../../.. worktree add -q yours`)
		box.Sh(`git worktree move .claude/worktrees/x y; git -C y log -1 --format=%s; git -C yours commit -q --allow-empty -m shared`).WantOut("detached\n")
		g.want(`cd w; git -C y log -1 --format=%s; git worktree list | grep -c '/w/y '; git log -1 --format=%s yours --; git worktree remove yours`, "detached\n1\nshared")
		box.Sh(`git worktree remove y; git branch -qD topic yours; git worktree list | wc -l`).WantOut("1\n")
		box.Teardown()
		g.want(`cd w; git worktree list | wc -l; git gc -q --prune=now; git reflog --format=%s refs/cordon/removed | grep -x -e detached -e shared | sort -u; `+gitCheck, "1\ndetached\nshared")
	})
}

func TestCommitsThatRaceWithARoundInAnotherWorktreeAreNoConflict(t *testing.T) {
	g := newGitShell(t, harness.Start(t).Caller, `repo w; git -C w worktree add -q b`)
	box := g.launch("--git", "sync")
	box.Sh(`true`).OK()
	g.host(`(cd w/b; for n in $(seq 2000); do [ -e ../../stop ] || git commit -q --allow-empty -m $n; done; touch ../../stopped) >/dev/null 2>&1 &`)
	for range 20 {
		box.Sh(`true`).WantCode(0).WantNowhere("supctl:")
	}
	g.host(`touch stop`)
	g.await(`test -e stopped`)
	box.Sh(`git -C b status --porcelain; git -C b rev-parse HEAD`).WantOut(g.host(`git -C w rev-parse refs/heads/b`) + "\n")
}

func TestAWorktreeAddedUnderCopyOnWriteArrivesWithTheApply(t *testing.T) {
	g := newGitShell(t, harness.Start(t).Caller, `repo w`)
	g.synced(`git worktree add -q x; cd x; echo 1 >> a; git commit -qam inside; echo staged > new; git add new`, "--cow", "--name", "job").WantCode(0)
	g.Supctl("apply", "job").WantCode(0)
	g.want(`git -C w/x status --porcelain --branch; `+noTraces, "## x\nA  new")
}

func TestAWorktreesEntryGivesTheHostNothingToObeyAndLeadsNowhereElse(t *testing.T) {
	g := newGitShell(t, harness.Start(t).Caller, `repo w; mkdir other; cd w; git config extensions.worktreeConfig true; git worktree add -q yours; git -C yours rm -q a`)
	box := g.launch("--git", "sync")
	box.Sh(`set -e; git worktree add -q x; git worktree add -q /tmp/far; ln -s ` + g.dir + `/other/deep link
		printf '[core]\nfsmonitor = touch ran\n' > .git/worktrees/x/config.worktree`).WantCode(0)
	const listed = `cd w; git worktree list | cut -d' ' -f1 | sed 's|.*/||' | sort; find .git -name config.worktree; git -C yours status --porcelain; git -C x status --porcelain`
	g.want(listed, "w\nx\nyours\nD  a")
	for _, script := range []string{`rm -rf .git/worktrees/yours`, `echo $PWD/link/../x/.git > .git/worktrees/x/gitdir`, `echo ` + g.dir + `/other/.git > .git/worktrees/yours/gitdir`} {
		box.Sh(script).WantCode(0)
		g.want(listed, "w\nx\nyours\nD  a")
	}
	box.Sh(`git worktree add -q ../sib`).WantFailure().WantErr("a new worktree must lie in a directory that the sandbox may write")
	g.Supctl("teardown", box.ID).WantCode(0).WantErr("your git does not know the worktrees: far")
}

func TestSyncLetsGitRemoveAndMoveASubmodule(t *testing.T) {
	s := harness.Start(t)
	g := newGitShell(t, s.Caller, gitSubmodules+`git rm -qf embedded >/dev/null 2>&1; git commit -qm absorbed`)
	const state = `cd w; git status --porcelain; git log -1 --format=%s; git submodule -q foreach --recursive 'echo $displaypath; git status --porcelain'`
	box := g.launch("--git", "sync")
	box.Sh(`set -e; git reset -q --hard --recurse-submodules; git mv deps/lib moved; git commit -qm moved; git -C moved/leaf commit -q --allow-empty -m leaf; git -C moved/leaf reset -q HEAD~; ` + gitSearch).
		WantCode(0).WantOut("none\n")
	g.want(state, "moved\nmoved\nmoved/leaf")
	g.Supctl("teardown", box.ID).WantCode(0).WantNowhere("not carried")
	g.want(`git -C w/moved config --get-regexp worktree`, "cordon.worktree ../../../../moved")

	g.synced(`git -C moved/leaf log -1 --format=%s; git rm -q moved; git commit -qm removed`).WantCode(0).WantOut("second\n").WantNowhere("shadowed")
	g.want(state+`; test ! -e moved; git --git-dir .git/modules/by/name --work-tree . log -1 --format=%s`, "removed\nleaf")
}

// The host's git writes a submodule's files where its core.worktree leads.
func TestASubmodulesWorktreeCannotBeLedOutOfTheWorkspace(t *testing.T) {
	g := newGitShell(t, harness.Start(t).Caller, `repo s; repo w; mkdir other; cd w; git submodule -q add ../s deps/s; git commit -qm s`)
	const links = `find w -type l -printf '%P\n' | sort`
	g.synced(`git rm -q deps/s; mkdir -p deps; ln -s ../../other deps/s; ln -s ../other plain`).WantCode(0).WantErr("deps/s")
	g.want(links+`; rm -rf w/deps`, "plain")
	g.inside(`ln -s ../other deps`).WantCode(0)
	g.want(links, "plain")

	g.synced(`git -c protocol.file.allow=always submodule -q add ../s new; git -C new config core.worktree ../../../plain`, "--mount", g.dir+"/s").WantCode(0)
	g.want(`test -d w/.git/modules/new/objects; git config -f w/.git/modules/new/config --get-regexp worktree || true`, "")
}
