package e2e

import (
	"os"
	"path/filepath"
	"strings"
	"syscall"
	"testing"

	cordonv1 "github.com/cordon/cordon/gen/cordon/v1"
	"github.com/cordon/cordon/test/harness"
	"github.com/cordon/cordon/test/testenv"
)

const (
	gitCommit = `echo new > new; git add new; git commit -qm work`
	// gitArrived lists what has been handed back, without the sandbox's id.
	gitArrived = `git -C w for-each-ref --format='%(refname:lstrip=3) %(subject)' refs/cordon`
	// gitHostState is all that a hand-back must leave alone.
	gitHostState = `cd w; git for-each-ref | grep -v refs/cordon/; git rev-parse HEAD; git worktree list
		cksum "$(git rev-parse --git-path index)" "$(git rev-parse --git-path config)"; ls "$(git rev-parse --git-path hooks)"`
)

func (g gitShell) export(id string, flags ...string) harness.Result {
	g.t.Helper()
	return g.Supctl(append([]string{"git", "export", id}, flags...)...)
}

func wantNoGitDirectories(t *testing.T, s *harness.Supervisor) {
	t.Helper()
	if left, _ := filepath.Glob(s.StateDir + "/git/*/*"); len(left) > 0 {
		t.Errorf("left behind: %q", left)
	}
}

func TestCommitsArriveAndTheAdviceMergesThem(t *testing.T) {
	eachGitLayout(t, func(g gitShell) {
		before := g.host(gitHostState)
		run := g.inside("git config core.pager evil;"+gitCommit, "--git", "private").WantCode(0).WantErr("1 new commit arrived", "refs/cordon/")
		g.want(gitHostState, before)
		g.want("git -C w fsck --no-dangling 2>&1; find . -name 'tmp_*'", "")
		g.host(g.advice(run, "reset"))
		g.want("cd w; git status --porcelain; git log -1 --format='%s by %an'", "work by Cordon sandbox")
	})
}

func TestEveryKindOfNewRefArrives(t *testing.T) {
	s := harness.Start(t)
	g := newGitShell(t, s.Caller, `repo w`)
	g.inside(`git branch unchanged v1; git checkout -qb 'a/$(b)'; `+gitCommit+`; git tag -am tagged v2; git gc -q
		git checkout -q --detach main; git commit -q --allow-empty -m loose; echo x >> a; git stash -qm aside`, "--git", "private").
		WantCode(0).WantErr("4 new commits")
	g.want(gitArrived, "HEAD loose\nheads/a/$(b) work\nstash On (no branch): aside\ntags/v2 tagged")
	g.inside(`git checkout -qb '$(b)'; git commit -q --allow-empty -m quoted`, "--git", "private").WantErr(`'refs/heads/$(b)'`)
	wantNoGitDirectories(t, s)
}

func TestSubmodulesCommitsArriveInTheirOwnRepositories(t *testing.T) {
	g := newGitShell(t, harness.Start(t).Caller, gitSubmodules)
	g.inside("for d in deps/lib/leaf embedded; do (cd $d; "+gitCommit+"); done; git -C deps/lib commit -qam bump; git commit -qam bump", "--git", "private").
		WantCode(0).WantErr("w/deps/lib/leaf", "w/embedded")
	g.want(`cd w; for d in . deps/lib deps/lib/leaf embedded; do git -C $d for-each-ref --format='%(subject)' refs/cordon; done`, "bump\nbump\nwork\nwork")
}

func TestPartialCloneHandsBackWithoutFetching(t *testing.T) {
	g := newGitShell(t, harness.Start(t).Caller, `repo r; git -C r config uploadpack.allowfilter true
		git clone -q --filter=blob:none --sparse "file://$PWD/r" w; secrets w; rm -rf r`)
	g.inside("git status --porcelain; git remote; git log --format=%s;"+gitCommit+";"+gitSearch, "--git", "private").
		WantOut("origin\nup\nsecond\nfirst of r\nnone\n").WantErr("partial clone", "1 new commit")
	g.want(gitArrived, "heads/main work")
}

func TestExportFollowsARunningSandbox(t *testing.T) {
	g := newGitShell(t, harness.Start(t).Caller, `repo w`)
	box := g.launch("--git", "private", "--name", "dev")
	g.export("dev").WantOut("").WantErr("no commits")
	box.Sh("git checkout -qb a;" + gitCommit).OK()
	first := harness.JSON[cordonv1.ExportGitResponse](g.export("dev", "-o", "json")).GetRepositories()[0]
	if ref := first.GetRefs()[0]; first.GetNewCommits() != 1 || ref.GetName() != "refs/cordon/"+box.ID+"/heads/a" || ref.GetObjectId() != box.Sh("git rev-parse HEAD").OK() {
		t.Errorf("exported %v", first)
	}
	box.Sh("git commit -q --amend -m amended").OK()
	box.Supctl("pause").OK()
	g.export("dev").OK()
	box.Supctl("resume").OK()
	g.want(gitArrived+"/"+box.ID+"/heads", "heads/a amended")
	g.Supctl("git", "discard", "dev").WantCode(125).WantErr("tear it down first")

	// A name that git could not store beside the earlier one, and a workload that never rests.
	box.Sh(`git branch -m a/b; git commit -q --allow-empty -m more
		(for i in $(seq 200); do git commit -q --allow-empty -m more; git pack-refs --all; done) >/dev/null 2>&1 &`).OK()
	g.export("dev").OK()
	box.Supctl("teardown").WantCode(0).WantErr("heads-a-b-")
	g.want("git -C w fsck --no-dangling 2>&1", "")
	g.export("dev").WantCode(0).WantErr("no commits left")
}

func TestHandBackRunsNothingThatAWorkloadWrote(t *testing.T) {
	const plant = `printf '#!/bin/sh\ntouch %s/ran\nexit 1\n' "$1" > evil; chmod +x evil; mkdir -p .git/hooks
		for hook in reference-transaction pre-receive post-update pre-auto-gc; do cp evil .git/hooks/$hook; done
		for key in core.fsmonitor core.alternateRefsCommand uploadpack.packObjectsHook; do git config $key "$1/evil"; done
		`
	g := newGitShell(t, harness.Start(t).Caller, `repo w`)
	script := "set -- " + g.dir + "/w;" + plant
	// The host's repository may be a workload's work too.
	g.inside(script, "--git", "shared", "--unguarded").OK()
	g.inside(gitCommit+";"+script+"echo '[broken' >> .git/config; rm .git/objects/info/alternates; mkfifo .git/objects/info/alternates", "--git", "private").
		WantCode(0).WantErr("1 new commit")
	g.want("test ! -e w/ran;"+gitArrived, "heads/main work")
	g.host("git -C w branch x 2>/dev/null || :; test -e w/ran")
}

func TestHandBackTakesNoObjectsFromElsewhere(t *testing.T) {
	s := harness.Start(t)
	for name, plant := range map[string]string{
		"alternates": `echo $objects >> .git/objects/info/alternates`,
		"link":       `rm -rf .git/objects/pack; ln -s $objects/pack .git/objects/pack`,
	} {
		t.Run(name, func(t *testing.T) {
			g := newGitShell(t, s.Caller, `repo w; repo other; git -C other gc -q`)
			commit := g.host("git -C other rev-parse HEAD")
			g.inside(gitCommit+"; objects="+g.dir+"/other/.git/objects;"+plant+"; echo "+commit+" > .git/refs/heads/stolen", "--git", "private").
				WantCode(0).WantErr("heads/stolen", "they are kept")
			g.want("! git -C w cat-file -e "+commit+";"+gitArrived, "heads/main work")
		})
	}
}

func TestObjectsThatFailTheCheckStayOut(t *testing.T) {
	s := harness.Start(t)
	for name, forge := range map[string]string{
		"a tree with a .git": `tree=$(printf '100644 blob %s\t.git\n' $(git rev-parse HEAD:a) | git mktree); git reset -q --soft $(git commit-tree -m bad $tree)`,
		"a forged blob": gitCommit + `; file() { echo .git/objects/$(echo $1 | sed 's|..|&/|'); }
			cp -f $(file $(echo forged | git hash-object -w --stdin)) $(file $(git rev-parse HEAD:new))`,
	} {
		t.Run(name, func(t *testing.T) {
			g := newGitShell(t, s.Caller, `repo w`)
			before := g.host("find w/.git | sort")
			box := g.launch("--git", "private")
			box.Sh(forge).OK()
			box.Supctl("teardown").WantCode(0).WantErr("could not be handed back", "supctl git discard "+box.ID)
			g.Supctl("git", "discard", box.ID).OK()
			g.want("find w/.git | sort", before)
			wantNoGitDirectories(t, s)
		})
	}
}

func TestFailedHandBackKeepsTheCommitsForTheirOwner(t *testing.T) {
	s := harness.Start(t)
	g := newGitShell(t, s.Caller, `repo w; repo other`)
	box := g.launch("--git", "private", "--name", "dev")
	box.Sh(gitCommit).OK()
	g.host("chmod a-w w/.git/objects")
	box.Supctl("teardown").WantCode(0).WantErr("permission denied", "kept in "+s.StateDir, "supctl git export "+box.ID)
	g.host("chmod u+w w/.git/objects")
	s.As(harness.Root).Supctl("git", "export", box.ID).WantCode(125).WantErr("only its owner")

	s.Restart()
	kept, _ := filepath.Glob(s.StateDir + "/git/*/" + box.ID)
	if info, err := os.Stat(strings.Join(kept, "")); err != nil || info.Mode().Perm() != 0o700 {
		t.Errorf("%q: %v, %v", kept, info, err)
	}
	for _, verb := range []string{"export", "discard"} {
		s.As(harness.Bob).Supctl("git", verb, box.ID).WantCode(125).WantErr("there is no sandbox")
	}
	g.inside("true", "--git", "private").WantErr("still kept", box.ID)
	g.host("mv w aside; ln -s other w")
	g.export("dev").WantCode(125).WantErr("now leads to", "kept in")
	g.host("rm w; mv aside w")
	g.export("dev").WantCode(0).WantOutHas("refs/cordon/" + box.ID + "/heads/main")
	g.want(gitArrived, "heads/main work")
	wantNoGitDirectories(t, s)
}

func TestCommitsSurviveEveryEnd(t *testing.T) {
	s := harness.Start(t)
	t.Run("the supervisor is stopped", func(t *testing.T) {
		g := newGitShell(t, s.Caller, `repo w`)
		g.launch("--git", "private").Sh(gitCommit).OK()
		s.Restart()
		g.want(gitArrived, "heads/main work")
	})
	t.Run("the power fails", func(t *testing.T) {
		g := newGitShell(t, s.Caller, `repo w`)
		g.launch()
		box := g.launch("--git", "private")
		box.Sh(gitCommit).OK()
		s.PowerOff()
		s.Restart()
		g.export(box.ID[:6]).OK()
		g.want(gitArrived, "heads/main work")
	})
	t.Run("the client is killed", func(t *testing.T) {
		g := newGitShell(t, s.Caller, `repo w`)
		run := g.Background("run", "--workspace", "w", "--git", "private", "--", "sh", "-c", gitCommit+"; echo done >&2; sleep 600")
		run.AwaitErr("done")
		run.Signal(syscall.SIGKILL)
		testenv.Eventually(t, "the sandbox to end", func() bool { return len(g.List()) == 0 })
		g.want(gitArrived, "heads/main work")
	})
	wantNoGitDirectories(t, s)
}

func TestTeardownRemovesWhateverTheGitDirectoryHolds(t *testing.T) {
	harness.NativeOnly(t, harness.NotInRunsc) // It fails to make directories that are thousands deep.
	s := harness.Start(t)
	g := newGitShell(t, s.Caller, `repo w`)
	g.inside(`cd .git; ln -s `+g.dir+`/w link; deep=$(yes d/ | head -1000 | tr -d '\n'); mkdir 1
		for i in $(seq 25); do mkdir -p 2/$deep; mv 1 2/$deep; mv 2 1; done; chmod 0 1`, "--git", "private").WantCode(0).WantNowhere("supctl:")
	wantNoGitDirectories(t, s)
	g.want("git -C w status --porcelain", "")
}

func TestPrivateGitWorksOnAWorkspaceThatIsNotWritten(t *testing.T) {
	s := harness.Start(t)
	for name, run := range map[string][]string{
		"read-only":     {"git -C s commit -q --allow-empty -m work; git commit -qam work", "--workspace", "w:ro"},
		"copy-on-write": {"(cd s;" + gitCommit + "); git add s;" + gitCommit, "--workspace", "w", "--cow"},
	} {
		t.Run(name, func(t *testing.T) {
			g := newGitShell(t, s.Caller, `repo s; repo w; cd w; git submodule -q add ../s s; git commit -qm s; secrets s`)
			g.Sh("set -e; git status --porcelain;"+gitSearch+";"+run[0], append(run[1:], "--git", "private")...).WantOut("none\n").WantErr("`(cd ", "git merge ")
			g.want("cd w; git status --porcelain; git merge -q $(git for-each-ref --format='%(refname)' refs/cordon); git log -1 --format=%s", "work")
		})
	}
}

func TestRootsCommitsBelongToTheRepositorysOwner(t *testing.T) {
	s := harness.Start(t)
	for name, owner := range map[string]harness.User{"root": harness.Root, "alice": harness.Alice} {
		t.Run(name, func(t *testing.T) {
			g := newGitShell(t, s.As(owner), `umask 077; repo r; git -C r worktree add -q ../w`)
			root := gitShell{g.As(harness.Root), t, g.dir}
			root.inside("git status --porcelain; git log -1 --format=%s;" + gitSearch).WantOut("second\nnone\n")
			root.inside(gitCommit, "--git", "private").WantCode(0).WantErr("1 new commit")
			g.want(`find r ! -user $(id -u); find r -type f -perm /077;`+gitArrived, "heads/w work")
		})
	}
}

func TestExportedCommitsSurviveTheirBranchBeingReused(t *testing.T) {
	g := newGitShell(t, harness.Start(t).Caller, `repo w`)
	box := g.launch("--git", "private")
	box.Sh(gitCommit).OK()
	g.export(box.ID).OK()
	box.Sh("git branch aside; git reset -q --hard HEAD^; git commit -q --allow-empty -m afresh").OK()
	box.Supctl("teardown").WantCode(0).WantErr("1 new commit")
	g.want(gitArrived, "heads/aside work\nheads/main afresh")
}

func TestCommitsOfADetachedWorktreeArrive(t *testing.T) {
	g := newGitShell(t, harness.Start(t).Caller, `repo w`)
	g.inside("for d in idle busy; do git worktree add -q --detach /tmp/$d; done; cd /tmp/busy;"+gitCommit, "--git", "private").WantCode(0)
	g.want(gitArrived, "worktrees/busy/HEAD work")
}

func TestHandBackThatWasCutShortCanBeRepeated(t *testing.T) {
	g := newGitShell(t, harness.Start(t).Caller, `repo w`)
	box := g.launch("--git", "private")
	box.Sh(gitCommit).OK()
	// What git leaves when it is killed among the refs, and a lock of the host's own.
	g.host("cd w/.git/refs; mkdir -p cordon/" + box.ID + "/heads; touch cordon/" + box.ID + "/heads/main.lock heads/main.lock")
	g.export(box.ID).OK()
	g.want(gitArrived+"; find w -name '*.lock'", "heads/main work\nw/.git/refs/heads/main.lock")
}
