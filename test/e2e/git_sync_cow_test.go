package e2e

import (
	"strings"
	"testing"

	"github.com/cordon/cordon/test/harness"
)

const (
	cowWork      = `git checkout -qb feature; echo 1 >> a; git commit -qam work; echo staged > new; git add new; echo loose > d/b`
	cowHostState = `git -C w branch --show-current; git -C w log -1 --format=%s; git -C w status --porcelain`
)

func TestOneApplyBringsTheCommitsAndTheFiles(t *testing.T) {
	s := harness.Start(t)
	g := newGitShell(t, s.Caller, `repo w`)
	g.synced(cowWork, "--cow", "--name", "job").WantCode(0).WantErr("the sandbox's work in git arrives with its changes: HEAD, feature, the index").WantNowhere("merge")
	g.want(cowHostState+`; git -C w for-each-ref refs/cordon refs/heads/feature`, "main\nsecond")
	s.Restart()
	g.synced(`true`).WantNowhere("still kept")

	g.Supctl("apply", "job", "new").WantCode(0).WantErr("any commits of the sandbox's arrive once all its changes are in")
	g.want(cowHostState, "main\nsecond\n?? new")
	g.Supctl("apply", "job").WantCode(0).WantErr("feature is new, with 1 commit; you are now on feature")
	g.want(cowHostState+"; "+noTraces, "feature\nwork\n M d/b\nA  new")
	g.Supctl("changes", "-q").WantOut("")
	g.Supctl("git", "export", "job").WantCode(125).WantErr("there is no sandbox")
}

func TestCommitsThatChangeNoFileWaitForAnApplyToo(t *testing.T) {
	g := newGitShell(t, harness.Start(t).Caller, `repo w; echo edited >> w/a`)
	g.synced(`git commit -qam work`, "--cow", "--name", "job").WantCode(0).WantErr("supctl apply")
	g.Supctl("diff", "job").WantOutHas("main  (gains 1 commit)").WantNowhere("no changes")
	g.want(cowHostState, "main\nsecond\n M a")
	g.Supctl("apply", "job").WantCode(0).WantErr("main gained 1 commit")
	g.want(cowHostState+"; "+noTraces, "main\nwork")

	g.synced(`git status >/dev/null`, "--cow").WantCode(0).WantNowhere("supctl:")
	g.Supctl("changes", "-q").WantOut("")
	g.want(noTraces, "")
}

func TestDiffShowsWhatAnApplyWillDoInGit(t *testing.T) {
	g := newGitShell(t, harness.Start(t).Caller, `repo w; cd w; git branch old; git branch gone $(git commit-tree -p HEAD -m gone HEAD^{tree})`)
	g.synced(`git commit -q --amend -m amended; git branch -qD gone; git branch -m old renamed; git tag -d v1; git config pull.rebase true; git config core.pager x
		git switch -qc topic; git commit -q --allow-empty -m work; echo 1 >> a; git stash -q`, "--cow", "--name", "job").WantCode(0)
	const state = `cd w; git for-each-ref; cat .git/HEAD .git/config; git count-objects`
	before := g.host(state)
	text := strings.Join(strings.Fields(g.Supctl("diff", "job").WantErr("8 changes in git").WantNowhere("core.pager").Stdout), " ")
	for _, want := range []string{
		"head changed topic", "branch deleted gone (loses 1 commit; it was ", "branch rewritten main (gains 1 commit; loses 1 commit)", "branch renamed renamed (it was old)",
		"branch new topic (gains 2 commits)", "tag deleted v1", "stash changed (gains 1)", "setting new pull.rebase (true)",
	} {
		if !strings.Contains(text, want) {
			t.Errorf("the diff lacks %q: %s", want, text)
		}
	}
	g.Supctl("diff", "job", "-o", "json").WantOutHas(`"rewritten"`, `"pull.rebase"`)
	g.want(state, before)
	g.Supctl("apply", "job").WantCode(0).WantErr("main was rewritten: it gained 1 commit and lost 1; old was renamed to renamed; topic is new, with 2 commits", "settings of yours: pull.rebase")
}

func TestARunningSandboxsCommitsArriveWithEachApply(t *testing.T) {
	g := newGitShell(t, harness.Start(t).Caller, `repo w`)
	box := g.launch("--git", "sync", "--cow")
	last := "second"
	for _, subject := range []string{"one", "two"} {
		box.Sh(`echo ` + subject + ` >> a; git commit -qam ` + subject).OK()
		g.want(cowHostState, "main\n"+last)
		box.Supctl("apply").WantCode(0)
		g.want(cowHostState, "main\n"+subject)
		last = subject
	}
	box.Teardown()
	g.Supctl("changes", "-q").WantOut("")
	g.want(noTraces, "")
}

func TestAnApplyAfterYourOwnCommitKeepsBothAndSaysHowToMerge(t *testing.T) {
	g := newGitShell(t, harness.Start(t).Caller, `repo w`)
	g.synced(`echo mine > mine; git add mine; git commit -qm mine`, "--cow", "--name", "job").WantCode(0)
	g.host(`cd w; echo yours >> a; git commit -qam yours; echo edit >> d/b; echo note > notes`)
	g.Supctl("diff", "job").WantOutHas("refused", "main  (you have changed it too)")
	applied := g.Supctl("apply", "job").WantCode(0).WantErr("since you have changed it too")
	_, merge, _ := strings.Cut(applied.Stderr, "stash the changed files and merge, with `")
	merge, _, _ = strings.Cut(merge, "`")
	g.host("export GIT_EDITOR=true; " + merge)
	g.want(`cd w; git log --format=%s | grep -c -x -e mine -e yours; git status --porcelain; cat mine`, "2\nmine")
	g.want(`cd w; git stash pop -q; git status --porcelain; git stash list`, "M d/b\n?? notes")
}

func TestDiscardDropsTheWaitingCommitsUnlessTheyWereExported(t *testing.T) {
	s := harness.Start(t)
	g := newGitShell(t, s.Caller, `repo w`)
	g.synced(cowWork, "--cow", "--name", "dropped").WantCode(0)
	g.As(harness.Root).Supctl("discard", g.Supctl("changes", "-q").OK()).WantCode(0)
	g.want(cowHostState+"; "+noTraces, "main\nsecond")
	g.Supctl("git", "export", "dropped").WantErr("no commits left")

	g.synced(cowWork, "--cow", "--name", "exported").WantCode(0)
	g.Supctl("git", "export", "exported").WantCode(0).WantOutHas("/heads/feature")
	g.Supctl("discard", "exported").WantCode(0)
	g.want(cowHostState+`; git -C w for-each-ref --format='%(subject)' 'refs/cordon/*/heads/*'`, "main\nsecond\nwork")
}

func TestDiffFoldsWhatTheHostsGitIgnores(t *testing.T) {
	g := newGitShell(t, harness.Start(t).Caller, `repo w; cd w; printf 'node_modules/\n.vscode\nout\n' > .gitignore; mkdir out; echo 1 > out/tracked; git add -f .; git commit -qm more`)
	g.inside(`echo 1 >> a; mkdir -p d/node_modules/p .vscode hidden; for n in $(seq 50); do echo $n > d/node_modules/p/$n.js; done
		echo {} > .vscode/tasks.json; echo 2 | tee out/tracked out/1 out/2 hidden/x >/dev/null; echo hidden >> .gitignore`, "--cow", "--name", "job").WantCode(0)
	g.Supctl("diff", "job").WantOutHas(" a\n", ".vscode/tasks.json", "out/tracked", "hidden/x", "d/node_modules/  (52 changes)", "out/  (2 changes)").
		WantNowhere("7.js").WantErr("apply writes what git ignores too")
	g.Supctl("diff", "job", "--patch").WantOutHas("+++ b/a", "ignored d/node_modules/  (52 changes)").WantNowhere("7.js")
	for _, args := range [][]string{{"--all"}, {"d/node_modules"}, {"-o", "json"}} {
		g.Supctl(append([]string{"diff", "job"}, args...)...).WantOutHas("d/node_modules/p/7.js")
	}
	g.Supctl("apply", "job").WantCode(0)
	g.want(`cat w/d/node_modules/p/7.js`, "7")
}
