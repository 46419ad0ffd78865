package e2e

import (
	"regexp"
	"strings"
	"testing"

	"github.com/cordon/cordon/test/harness"
)

const (
	// gitTwoBranches has main checked out, and other one commit ahead of it.
	gitTwoBranches = `repo w; cd w; git checkout -qb other; echo o > o; echo o >> a; git add .; git commit -qm other; git checkout -q main
		echo mine >> d/b; echo mine > notes`
	gitWholeState = `cd w; git status -sb; git log --format=%s; cat a d/b notes; git branch --format='%(refname) %(subject)' | grep ^refs`
)

// follow runs, in their order, the commands of a run's notices that change the host.
func (g gitShell) follow(run harness.Result) {
	g.t.Helper()
	for _, match := range regexp.MustCompile("`(supctl apply \\w+|\\(cd .*?|git -C \\S+ (?:reset|stash|merge)\\b.*?)`").FindAllStringSubmatch(run.Stderr, -1) {
		if args, ok := strings.CutPrefix(match[1], "supctl "); ok {
			g.Supctl(strings.Fields(args)...).OK()
		} else {
			g.host(match[1])
		}
	}
}

func TestAdviceFollowsAHeadThatMovedWithoutANewCommit(t *testing.T) {
	s := harness.Start(t)
	for name, script := range map[string]string{
		"fast-forward":       "git merge -q other",
		"tagged":             "git merge -q other; git tag v2",
		"checkout":           "git checkout -q other",
		"new branch":         "git checkout -qb 'x/$(y)' other",
		"detached":           "git checkout -q v1",
		"reset":              "git reset -q --keep HEAD^",
		"checkout and stash": "git checkout -q other; git stash -q",
	} {
		for _, flag := range []string{"", "--cow"} {
			t.Run(name+flag, func(t *testing.T) {
				plain, g := newGitShell(t, s.Caller, gitTwoBranches), newGitShell(t, s.Caller, gitTwoBranches)
				plain.host("cd w;" + script + "; git stash pop -q || :")
				g.follow(g.inside(script, strings.Fields("--git private "+flag)...).WantCode(0).WantErr("follow it"))
				g.want(gitWholeState, plain.host(gitWholeState))
			})
		}
	}
	t.Run("it came back", func(t *testing.T) {
		newGitShell(t, s.Caller, gitTwoBranches).inside("git checkout -q other; git checkout -q main", "--git", "private").WantCode(0).WantNowhere("supctl:")
	})
	for branch, script := range map[string]string{"main": "git merge -q other", "other": "git checkout -q other"} {
		t.Run("the host has committed to "+branch, func(t *testing.T) {
			g := newGitShell(t, s.Caller, gitTwoBranches)
			box := g.launch("--git", "private")
			box.Sh(script).OK()
			g.host("cd w; git update-ref refs/heads/" + branch + " $(git commit-tree -m later -p " + branch + " " + branch + "^{tree})")
			g.follow(box.Supctl("teardown"))
			g.want("cd w; git status -sb; git log --format=%s | grep -x -e later -e other | sort", "## "+branch+"\nlater\nother")
		})
	}
}

func TestAdviceUnderCopyOnWriteWorksInItsOrder(t *testing.T) {
	s := harness.Start(t)
	for name, script := range map[string]string{
		"the user's edit is committed": "echo x >> a; git commit -qam w; echo y >> a",
		"it is stashed":                "git stash -q",
		"it is stashed for a commit":   "git stash -q; echo x >> a; git commit -qam w",
		"on a new branch":              "git checkout -qb new; echo x >> a; git commit -qam w",
	} {
		t.Run(name, func(t *testing.T) {
			plain, g := newGitShell(t, s.Caller, gitTwoBranches), newGitShell(t, s.Caller, gitTwoBranches)
			plain.host("cd w;" + script + "; git stash pop -q || :")
			g.follow(g.inside(script, "--git", "private", "--cow").WantCode(0))
			g.want(gitWholeState, plain.host(gitWholeState))
		})
	}
	t.Run("the host has committed since", func(t *testing.T) {
		g := newGitShell(t, s.Caller, gitTwoBranches)
		box := g.launch("--git", "private", "--cow")
		box.Sh("echo x >> a; git commit -qam w").OK()
		g.host("git -C w commit -q --allow-empty -m later")
		g.follow(box.Supctl("teardown"))
		g.want("cd w; git status --porcelain; tail -qn1 a d/b", "x\nmine")
	})
}

func TestMovedRepositoryIsToBeMovedBack(t *testing.T) {
	g := newGitShell(t, harness.Start(t).Caller, `repo w`)
	box := g.launch("--git", "private")
	box.Sh(gitCommit).OK()
	g.host("mv w aside")
	advice := "move the repository back to " + g.dir + "/w and try again"
	box.Supctl("teardown").WantErr(advice)
	g.export(box.ID).WantCode(125).WantErr(advice)
	g.host("mv aside w")
	g.export(box.ID).OK()
	g.want(gitArrived, "heads/main work")
}

func TestHostsStashesAreNotShownAndASubmoduleCannotBeRemoved(t *testing.T) {
	g := newGitShell(t, harness.Start(t).Caller, `repo s; repo w; cd w; git submodule -q add ../s s; git commit -qm s; echo x >> a; git stash -q`)
	g.inside("git stash list", "--git", "private").WantOut("")
	g.inside("git rm -q s", "--git", "private").WantFailure()
	g.want("cd w; git stash list | wc -l; git rm -qf s; test ! -e s", "1")
}
