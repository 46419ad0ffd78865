package e2e

import (
	"fmt"
	"path/filepath"
	"regexp"
	"strings"
	"syscall"
	"testing"

	"github.com/cordon/cordon/test/harness"
	"github.com/cordon/cordon/test/testenv"
)

const (
	// gitPrune, in a repository, removes every object that no ref and no index holds.
	gitPrune = `git reflog expire --expire=now --all; git gc -q --prune=now;`
	// gitLeftovers lists what only a running sandbox or hand-back may have in the host's repositories.
	gitLeftovers = `git -C w for-each-ref refs/cordon-pins; find . -name 'tmp_*' -o -name '*.lock' -o -name cordon-pins`
)

// advice returns the command that a run's notices give, of those that contain a text.
func (g gitShell) advice(run harness.Result, containing string) string {
	g.t.Helper()
	for _, match := range regexp.MustCompile("`((?:git|\\(cd) .*?)`").FindAllStringSubmatch(run.Stderr, -1) {
		if strings.Contains(match[1], containing) {
			return match[1]
		}
	}
	g.t.Fatalf("no advice has %q in %s", containing, run)
	return ""
}

func TestEveryStashComesBackAndTheAdviceAppliesIt(t *testing.T) {
	s := harness.Start(t)
	for name, edit := range map[string]string{"unstaged": ":", "staged": "git add a"} {
		t.Run(name, func(t *testing.T) {
			g := newGitShell(t, s.Caller, `repo w; cd w; echo old >> a; git stash -q; echo mine >> a;`+edit)
			run := g.inside("git stash -qm first; echo x >> d/b; echo u > u; git stash -qum second", "--git", "private").WantCode(0).WantNowhere("merge")
			g.host("cd w; git stash clear;" + gitPrune)
			g.host(g.advice(run, "stash apply"))
			g.want("cat w/d/b w/u", "deep\nx\nu")
			list := g.advice(run, "for-each-ref")
			g.want(list+" | cut -d' ' -f2- | sort", "On main: first\nOn main: second")
			g.want("git -C w stash apply -q $("+list+" | grep first | cut -d' ' -f1); tail -1 w/a", "mine")

			run = g.inside("git stash -q", "--git", "private")
			g.host(g.advice(run, "stash apply"))
			g.want("tail -1 w/a", "mine")
		})
	}
	t.Run("the host's index has what was stashed", func(t *testing.T) {
		g := newGitShell(t, s.Caller, `repo w; cd w; echo mine >> a; git add a`)
		g.host(g.advice(g.inside("git stash -q", "--git", "private"), "stash apply"))
		g.want("tail -1 w/a", "mine")
	})
}

func TestWhateverGitCouldRecoverComesBack(t *testing.T) {
	s := harness.Start(t)
	// Each script leaves the text "precious" where no branch leads, and in no file of the workspace.
	const (
		commit   = `echo precious > p; git add p; git commit -qm precious;`
		conflict = `git checkout -qb other v1; echo other >> a; git commit -qam other;`
	)
	for _, c := range []struct{ name, script, ref string }{
		{"amended", commit + `echo better > p; git commit -qa --amend -m better`, "lost-found"},
		{"reset", commit + `git reset -q --hard HEAD^`, "lost-found"},
		{"deleted branch", `git checkout -qb gone;` + commit + `git checkout -q main; git branch -qD gone; git gc -q`, "lost-found"},
		{"only ORIG_HEAD", commit + `git reset -q --hard HEAD^; rm -r .git/logs`, "lost-found"},
		{"only MERGE_HEAD", `git checkout -q --detach;` + commit + `git checkout -q main; git merge -q --no-commit -s ours --no-ff HEAD@{1}; rm -r .git/logs`, "lost-found"},
		{"only a remote-tracking ref", commit + `git update-ref refs/remotes/o/x HEAD; git reset -q --hard HEAD^`, "lost-found"},
		{"dropped stash", `echo precious >> a; git stash -q; git stash drop -q`, "lost-found"},
		{"removed worktree", `git worktree add -q --detach /tmp/t; (cd /tmp/t;` + commit + `); git worktree remove /tmp/t`, "lost-found"},
		{"staged", `echo precious > p; git add p; rm p`, "index"},
		{"staged in a worktree", `git worktree add -q --detach /tmp/t; cd /tmp/t; echo precious > p; git add p`, "worktrees/t/index"},
		{"staged in a split index", `git update-index --split-index; echo precious > p; git add p; rm p`, "index"},
		{"staged beside a conflict", conflict + `git merge main >/dev/null || :; echo precious > p; git add p; rm p`, "index"},
		{"autostash of a rebase", conflict + `echo precious >> d/b; git rebase --autostash main >/dev/null 2>&1 || :`, "stashes"},
		{"autostash of a merge", conflict + `echo precious >> d/b; git merge --autostash main >/dev/null || :`, "stashes"},
	} {
		t.Run(c.name, func(t *testing.T) {
			g := newGitShell(t, s.Caller, `repo w`)
			run := g.inside(c.script, "--git", "private").WantCode(0).WantNowhere("kept")
			g.want(`cd w; ! grep -rq precious --exclude-dir=.git .;`+gitPrune+`git fsck --no-dangling 2>&1
				git log -p -m $(git for-each-ref --format='%(refname)' refs/cordon | grep /`+c.ref+`) | grep -x -m1 +precious`, "+precious")
			if strings.HasPrefix(c.script, commit) {
				g.want(g.advice(run, " log ")+" --format=%s | tail -n +2", "precious")
			} else if strings.HasSuffix(c.ref, "index") {
				g.want(g.advice(run, " show ")+" | grep precious", "+precious")
			}
		})
	}
	t.Run("unstaged again", func(t *testing.T) {
		g := newGitShell(t, s.Caller, `repo w; echo precious >> w/a`)
		g.inside("git add a; git reset -q --hard", "--git", "private").WantCode(0).WantNowhere("supctl:")
		g.want("cd w; git show $(git fsck | cut -d' ' -f3) | tail -1", "precious")
	})
	t.Run("in a submodule", func(t *testing.T) {
		g := newGitShell(t, s.Caller, gitSubmodules)
		g.inside("cd deps/lib/leaf;"+commit+"git reset -q --hard HEAD^", "--git", "private").WantCode(0)
		g.want("cd w/deps/lib/leaf;"+gitPrune+"git log --all --format=%s | grep precious", "precious")
	})
	wantNoGitDirectories(t, s)
}

func TestDroppedCommitsShareOneRef(t *testing.T) {
	g := newGitShell(t, harness.Start(t).Caller, `repo w; echo staged by the user >> w/a; git -C w add a`)
	g.inside("git status; git log", "--git", "private").WantNowhere("supctl:")
	box := g.launch("--git", "private")
	box.Sh(gitCommit).OK()
	for round := range 2 {
		g.export(box.ID).OK()
		box.Sh(fmt.Sprintf("for i in $(seq 10); do git commit -q --amend -m work-%d-$i; done", round)).OK()
	}
	box.Teardown()
	g.want("cd w;"+gitPrune+"git for-each-ref --format='%(refname:lstrip=3)' refs/cordon; git log --all --format=%s | grep -c ^work", "heads/main\nlost-found\n21")
}

func TestWhatWasOnlyFetchedIsNotTakenForLostWork(t *testing.T) {
	g := newGitShell(t, harness.Start(t).Caller, `repo up; git clone -q up w; echo more >> up/a; git -C up commit -qam upstream`)
	const fetch = "git fetch -q; git log -1 --format=%s origin/main;"
	g.inside(fetch, "--git", "private", "--mount", g.dir+"/up").WantOut("upstream\n").WantNowhere("supctl:")
	g.want(noTraces, "")
	g.inside(fetch+"git commit-tree -p origin/main -m dropped HEAD^{tree}", "--git", "private", "--mount", g.dir+"/up").WantErr("lost-found")
}

func TestShallowFetchDoesNotHoldBackTheRest(t *testing.T) {
	g := newGitShell(t, harness.Start(t).Caller, `repo w; repo up`)
	g.inside("git fetch -q --depth 1 file:///up main;"+gitCommit+"; git commit -q --amend -m amended", "--git", "private", "--mount", "up:/up").
		WantCode(0).WantNowhere("kept")
	g.want("cd w;"+gitPrune+"git fsck; git log --all --format=%s | grep -x -e work -e amended | sort", "amended\nwork")
}

func TestHostMayRewriteAndPruneWhatASandboxBuildsOn(t *testing.T) {
	eachGitLayout(t, func(g gitShell) {
		g.host(`cd w; git commit -q --allow-empty -m base; git tag -am doomed doomed $(git commit-tree -m tagged HEAD^{tree})
			echo staged > s; git add s`)
		box := g.launch("--git", "private")
		before := box.Sh(gitQuestions).OK()
		g.host(`cd w; git rm -q --cached s; git commit -q --amend --allow-empty -m amended; git tag -d doomed;` + gitPrune)
		box.Sh(gitQuestions).WantOut(before + "\n")
		box.Sh("git commit -qm work && git fsck --no-dangling 2>&1").WantOut("")
		box.Supctl("teardown").WantCode(0).WantErr("1 new commit").WantNowhere("kept")
		g.want(gitLeftovers, "")
		g.want(`cd w;`+gitPrune+`git fsck 2>&1; ref=$(git for-each-ref --format='%(refname)' refs/cordon); git log -2 --format=%s $ref; git show $ref:s`, "work\nbase\nstaged")
	})
}

func TestStagedFilesArePinnedWhateverTheIndexSaysOfItsTree(t *testing.T) {
	s := harness.Start(t)
	const loose = `loose() { echo .git/objects/$(echo $1 | sed 's|..|&/|'); };`
	for name, script := range map[string]string{
		"it names the tree":           `git write-tree`,
		"it names an older one":       `git write-tree; echo staged > s; git add s`,
		"the host has lost that tree": loose + `rm -f $(loose $(git write-tree))`,
		"a ref leads nowhere":         `git write-tree; git rev-parse HEAD | tr 0-9a-f 1-9a-f0 > .git/refs/tags/broken`,
	} {
		t.Run(name, func(t *testing.T) {
			g := newGitShell(t, s.Caller, `repo w; cd w; echo `+name+` > s; git add s;`+script)
			staged := g.host("git -C w show :s")
			box := g.launch("--git", "private")
			g.host(`cd w; rm -f .git/refs/tags/broken; git rm -q --cached s;` + gitPrune)
			box.Sh("git show :s").WantOut(staged + "\n")
		})
	}
}

func TestMergeAdviceWorksAfterTheHostHasMovedOn(t *testing.T) {
	g := newGitShell(t, harness.Start(t).Caller, `repo w`)
	box := g.launch("--git", "private")
	box.Sh("echo more >> a; git add a;" + gitCommit).OK()
	g.host("git -C w commit -q --allow-empty -m later")
	g.host(g.advice(box.Supctl("teardown"), "merge"))
	g.want("cd w; git status --porcelain; cat new; tail -1 a", "new\nmore")
}

func TestAdviceLeavesWhatGitWouldHaveWithoutASandbox(t *testing.T) {
	s := harness.Start(t)
	const (
		setUp = `repo w; cd w; git checkout -qb other; echo o > o; git add o; git commit -qm other; git checkout -q main
			echo 1 >> a; git commit -qam last; echo mine >> d/b; echo mine > notes`
		amend = `echo 2 >> a; git commit -q --amend -m better a`
		state = `cd w; git status -sb; cat a d/b notes; for b in $(git branch --format='%(refname)'); do echo $b; git log --format=%s $b; done`
	)
	for name, c := range map[string]struct{ script, flag string }{
		"amend":           {script: amend},
		"amend in a copy": {script: amend, flag: "--cow"},
		"new branch":      {script: `git checkout -qb 'x/$(y)'; echo 2 >> a; git commit -qm work a`},
		"existing branch": {script: `git checkout -q other; echo 2 >> o; git commit -qm work o`},
	} {
		t.Run(name, func(t *testing.T) {
			plain, g := newGitShell(t, s.Caller, setUp), newGitShell(t, s.Caller, setUp)
			plain.host("cd w;" + c.script)
			g.follow(g.inside(c.script, strings.Fields("--git private "+c.flag)...).WantCode(0))
			g.want(state, plain.host(state))
		})
	}
	t.Run("the host's own commits are never replaced", func(t *testing.T) {
		for _, branch := range []string{"main", "other"} {
			g := newGitShell(t, s.Caller, setUp)
			box := g.launch("--git", "private")
			box.Sh("git checkout -q " + branch + ";" + amend).OK()
			g.host("cd w; git update-ref refs/heads/" + branch + " $(git commit-tree -m later -p " + branch + " " + branch + "^{tree})")
			box.Supctl("teardown").WantErr(" merge ", "your own edits").WantNowhere("branch -f").WantNowhere("replace your")
		}
	})
}

func TestAdviceTakesTheCommitsAfterAnApply(t *testing.T) {
	s := harness.Start(t)
	g := newGitShell(t, s.Caller, `repo w; echo mine >> w/d/b`)
	run := g.inside("echo 1 >> a; git commit -qam work; echo 2 >> a", "--git", "private", "--cow", "--name", "agent")
	s.Supctl("apply", "agent").WantCode(0)
	g.host(g.advice(run, "reset"))
	g.want("cd w; git log -1 --format=%s; git diff --name-only; tail -2 a", "work\na\n1\n2")
}

func TestWhatTheUserHadStagedOutlastsTheAdvice(t *testing.T) {
	g := newGitShell(t, harness.Start(t).Caller, `repo w; cd w; echo staged > d/b; git add d/b; echo later > d/b`)
	run := g.inside("echo x >> a; git commit -qm work a", "--git", "private")
	g.host(g.advice(run, "reset"))
	g.host("cd w;" + gitPrune)
	g.want(g.advice(run, " show ")+":d/b; cat w/d/b", "staged\nlater")
}

func TestThousandsOfRefsGetFewPins(t *testing.T) {
	g := newGitShell(t, harness.Start(t).Caller, `repo w; cd w
		for i in $(seq 1000 2999); do printf 'commit refs/remotes/o/%s\ncommitter A <a@a.test> %s +0000\ndata 0\n' $i $i; done | git fast-import --quiet`)
	box := g.launch("--git", "private")
	g.want("git -C w for-each-ref refs/cordon-pins | wc -l", "257")
	g.inside("git for-each-ref refs/cordon-pins", "--git", "private").WantOut("")
	g.host("cd w; git for-each-ref --format='delete %(refname)' refs/remotes | git update-ref --stdin;" + gitPrune)
	box.Sh("git fsck --no-dangling 2>&1; git rev-list --remotes | wc -l").WantOut("2000\n")
	box.Teardown()
	g.want(gitLeftovers+"; git -C w fsck --no-dangling 2>&1; git -C w describe", g.host("git -C w describe"))
}

func TestPinsLastNoLongerThanWhatNeedsThem(t *testing.T) {
	s := harness.Start(t)
	g := newGitShell(t, s.Caller, `repo w`)
	before := g.host("find w/.git | sort")
	g.inside("true", "--git", "private").WantNowhere("supctl:")
	g.inside("true", "--git", "private", "--hide", "absent").WantCode(125)
	readOnly := g.launch()
	g.want("find w/.git | sort", before)
	readOnly.Teardown()

	idle, exported, discarded := g.launch("--git", "private"), g.launch("--git", "private"), g.launch("--git", "private")
	exported.Sh(gitCommit).OK()
	discarded.Sh("git commit -q --allow-empty -m unwanted").OK()
	s.PowerOff()
	g.host("cd w; git commit -q --amend -m amended;" + gitPrune)
	s.Restart()
	testenv.Eventually(t, "the idle sandbox's pins to go", func() bool { return g.host("git -C w for-each-ref refs/cordon-pins/"+idle.ID) == "" })
	g.Supctl("git", "discard", discarded.ID, idle.ID).OK()
	g.host("cd w;" + gitPrune)
	g.export(exported.ID).OK()
	g.want(gitArrived+";"+gitLeftovers, "heads/main work")
}

func TestKilledHandBackLeavesNothingBehind(t *testing.T) {
	harness.NativeOnly(t, harness.WritesHost)
	s := harness.Start(t)
	// stall returns once an export waits in its quarantine, on a FIFO in the place of one of the host's objects.
	stall := func(t *testing.T) (g gitShell, box harness.Sandbox, export *harness.Process) {
		g = newGitShell(t, s.Caller, `repo w`)
		box = g.launch("--git", "private")
		box.Sh(gitCommit).OK()
		g.host(`id=$(git hash-object w/new | sed 's|..|&/|'); cd w/.git/objects; mkdir -p ${id%/*}; mkfifo $id`)
		export = g.Background("git", "export", box.ID)
		testenv.Eventually(t, "the quarantine", func() bool {
			packs, _ := filepath.Glob(g.dir + "/w/.git/objects/tmp_objdir-cordon-*/pack/*")
			return len(packs) > 0
		})
		// What a helper leaves when it is killed at other moments.
		g.host("cd w/.git; touch tmp_cordon-" + box.ID + "; ln -s tmp_cordon-" + box.ID + " packed-refs.lock; touch index.lock")
		return g, box, export
	}
	finish := func(g gitShell, box harness.Sandbox) {
		testenv.Eventually(g.t, "only the host's own lock to be left", func() bool {
			return g.host("find w -name 'tmp_*' -o -name '*.lock' 2>&1 || :") == "w/.git/index.lock"
		})
		g.host("find w -type p -delete")
		g.export(box.ID).OK()
		g.want(gitArrived, "heads/main work")
	}
	t.Run("the client is killed", func(t *testing.T) {
		g, box, export := stall(t)
		export.Signal(syscall.SIGKILL)
		finish(g, box)
		box.Teardown()
	})
	t.Run("the power fails", func(t *testing.T) {
		g, box, export := stall(t)
		s.PowerOff()
		export.Signal(syscall.SIGKILL)
		s.Restart()
		finish(g, box)
	})
}
