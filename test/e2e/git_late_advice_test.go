package e2e

import (
	"strings"
	"testing"

	"github.com/cordon/cordon/test/harness"
)

// gitAllState is all that a command which no longer applies must leave alone.
const gitAllState = `cd w; git status -sb; git for-each-ref; git rev-parse HEAD; git ls-files -s; git diff`

// refused pastes a command into sh and bash, wants it to fail and change nothing, and returns the command that it suggests.
func (g gitShell) refused(command string) (instead string) {
	g.t.Helper()
	before := g.host(gitAllState)
	for _, shell := range []string{"sh", "bash"} {
		out := g.host("if " + shell + " <<'END'\n" + command + "\nEND\nthen echo succeeded; fi")
		if _, instead, _ = strings.Cut(out, ", run: "); !strings.Contains(instead, "git merge ") || strings.Contains(out, "succeeded") {
			g.t.Fatalf("%s printed %q in %s", command, out, shell)
		}
		g.want(gitAllState, before)
	}
	return instead
}

func TestAdviceOfTwoRunsKeepsTheCommitsOfBoth(t *testing.T) {
	g := newGitShell(t, harness.Start(t).Caller, `repo w`)
	first := g.inside("echo 1 > one; git add one; git commit -qm one", "--git", "private")
	second := g.inside("echo 2 > two; git add two; git commit -qm two", "--git", "private")
	g.follow(first)
	g.host(g.refused(g.advice(second, "reset")))
	g.want("cd w; git status --porcelain; git log --format=%s | grep -x -e one -e two | sort; cat one two", "one\ntwo\n1\n2")
}

func TestAdviceThatNoLongerAppliesChangesNothing(t *testing.T) {
	s := harness.Start(t)
	const onOther = "git update-ref refs/heads/other $(git commit-tree -m later -p other other^{tree})"
	for name, c := range map[string]struct{ script, later string }{
		"commit":          {script: gitCommit},
		"amend":           {script: "git commit -q --amend -m better"},
		"reset":           {script: "git reset -q --keep HEAD^"},
		"detach":          {script: "git checkout -q v1"},
		"checkout":        {"git checkout -q other", onOther},
		"existing branch": {"git checkout -q other;" + gitCommit, onOther},
		"new branch":      {`git checkout -qb "x'\$(y)";` + gitCommit, `git branch "x'\$(y)"`},
	} {
		t.Run(name, func(t *testing.T) {
			g := newGitShell(t, s.Caller, gitTwoBranches)
			command := g.advice(g.inside(c.script, "--git", "private").WantCode(0), "git reset")
			g.host("cd w; git branch mine; git symbolic-ref HEAD refs/heads/mine")
			g.refused(command)
			g.host("cd w; git symbolic-ref HEAD refs/heads/main; git commit -q --allow-empty -m later")
			g.refused(command)
			if c.later != "" {
				g.host("cd w; git reset -q --soft HEAD^;" + c.later)
				g.refused(command)
			}
		})
	}
	t.Run("the first commit", func(t *testing.T) {
		g := newGitShell(t, s.Caller, `git init -qb main w`)
		first, second := g.inside(gitCommit, "--git", "private"), g.inside("git commit -q --allow-empty -m other", "--git", "private")
		g.follow(first)
		g.refused(g.advice(second, "reset"))
		g.want("git -C w log --format=%s", "work")
	})
}

func TestAdviceKeepsEachBranchsCommitsOnThatBranch(t *testing.T) {
	s := harness.Start(t)
	const onMain = "; git commit -q --allow-empty -m more"
	for name, script := range map[string]string{
		"switched back":   "git checkout -qb side;" + gitCommit + "; git checkout -q main",
		"both":            "git checkout -qb side;" + gitCommit + "; git checkout -q main" + onMain,
		"existing branch": "git checkout -q other;" + gitCommit + "; git checkout -q main",
		"main first":      ":" + onMain + "; git checkout -qb side;" + gitCommit,
	} {
		t.Run(name, func(t *testing.T) {
			plain, g := newGitShell(t, s.Caller, gitTwoBranches), newGitShell(t, s.Caller, gitTwoBranches)
			plain.host("cd w;" + script)
			g.follow(g.inside(script, "--git", "private").WantCode(0))
			g.want(gitWholeState, plain.host(gitWholeState))
		})
	}
}

func TestHooksThatAreNotHandedBackAreNamed(t *testing.T) {
	g := newGitShell(t, harness.Start(t).Caller, `repo w`)
	g.inside("echo true > .git/hooks/pre-rebase; echo true > .git/hooks/x.sample", "--git", "private").
		WantCode(0).WantErr("not handed back", `"pre-rebase"`).WantNowhere("x.sample")
	const write = "mkdir -p .git/hooks; echo true > .git/hooks/pre-rebase"
	g.inside(write, "--git", "readonly").WantFailure()
	g.inside(write, "--git", "hidden").WantFailure()
	g.inside(write, "--git", "shared").WantCode(0).WantErr("held back", "pre-rebase")
	g.host("test ! -e w/.git/hooks/pre-rebase")
}

func TestAdviceInASchedulesLogsKeepsLaterCommits(t *testing.T) {
	g := newGitShell(t, harness.Start(t).Caller, `repo w`)
	scheduleAdd(g.Caller, "job", gitCommit, "--workspace", g.dir+"/w", "--git", "private").OK()
	g.Supctl("schedule", "run", "job").WantCode(0)
	g.host("git -C w commit -q --allow-empty -m later")
	g.host(g.refused(g.advice(g.Supctl("schedule", "logs", "job"), "reset")))
	g.want("cd w; git status --porcelain; git log --format=%s | grep -x -e later -e work | sort", "later\nwork")
}
