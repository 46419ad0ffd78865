package e2e

import (
	"testing"

	"github.com/cordon/cordon/test/harness"
)

// withHiddenFiles leaves "w" with a tracked file and directory that differ on the branch
// "other", an edit to that file, and untracked files.
const withHiddenFiles = `cd w; mkdir keys; echo one >keys/a; echo one >'pass [1] '; git add --sparse keys pass*; git commit -qm keys
	git checkout -qb other; echo two >keys/a; echo new >keys/b; echo two >'pass [1] '; echo other >>a; git add --sparse keys pass* a; git commit -qm other
	git checkout -q -; echo edited >'pass [1] '; echo local >.env; echo local >keys/local`

func hideFlags(more ...string) []string {
	return append([]string{"--hide", "keys", "--hide", "pass [1] ", "--hide", ".env"}, more...)
}

func TestGitTakesHiddenFilesAsUnchanged(t *testing.T) {
	eachGitLayout(t, func(g gitShell) {
		if g.host("git -C w config core.sparseCheckout || true") != "" {
			g.host("git -C w sparse-checkout add keys")
		}
		g.host(withHiddenFiles)
		g.inside("git status --porcelain; git diff HEAD; cat pass*; ls keys", hideFlags()...).WantOut("")
		g.inside("git status --porcelain").WantOutHas(" M \"pass [1] \"", "?? .env")

		g.inside(`echo x >>a; git stash -qu; git stash pop -q; git reset -q --hard; git clean -fdq
			git checkout -q other; grep -o other a; git status --porcelain; git checkout -q -; git checkout -q .
			git reset -q other; git reset -q --hard HEAD~
			git checkout -qb work; echo x >>a; git commit -qam all; echo x >new; git add -A; git commit -qm added
			git status --porcelain`, hideFlags("--git", "private")...).WantOut("other\n")
		g.want(`cd w; git diff --name-only HEAD $(git for-each-ref --format='%(refname)' 'refs/cordon/*/heads/work')
			cat pass* .env keys/* | tr -d "\r"; git ls-files -t keys; git for-each-ref 'refs/cordon/*/index'`, "a\nnew\nedited\nlocal\none\nlocal\nH keys/a")
	})
}

func TestGitTakesHiddenFilesOfASubmoduleAsUnchanged(t *testing.T) {
	g := newGitShell(t, harness.Start(t).Caller, `repo s; repo w; cd w; git submodule -q add ../s s; git commit -qm sub; echo local >s/.env`)
	flags := []string{"--hide", "s/d", "--hide", "s/.env"}
	g.inside("git status --porcelain; git -C s status --porcelain", flags...).WantOut("")
	g.inside(`cd s; echo x >>a; git stash -q; git stash pop -q; git add -A; git commit -qm inner; git show --format= --name-only
		cd ..; git commit -qam outer; git status --porcelain`, append(flags, "--git", "private")...).WantOut("a\n")
	g.want(`cd w/s; git diff --name-only HEAD $(git for-each-ref --format='%(refname)' 'refs/cordon/*/heads/main'); cat d/b`, "a\ndeep")
}

func TestHidingKeepsWhatTheUserToldGitToPassOver(t *testing.T) {
	g := newGitShell(t, harness.Start(t).Caller, `repo w; cd w; git update-index --skip-worktree a; echo mine >a
		printf junk >>.git/info/exclude; touch junk .env`)
	g.inside("git checkout -qb work; git reset -q --hard; git add -A; git status --porcelain; cat a", "--hide", "d/b", "--git", "private", "--hide", ".env").WantOut("mine\n")
	// An untracked file needs no sparse checkout.
	g.inside("git status --porcelain; git config core.sparseCheckout || echo whole", "--hide", ".env").WantOut("whole\n")
}

func TestHiddenFileIsNotAddedThoughGitignoreAsksForIt(t *testing.T) {
	g := newGitShell(t, harness.Start(t).Caller, `repo w; cd w; printf '*\n!*/\n!*.json\n' >.gitignore; echo local >d/key.json; touch d/new.json`)
	g.inside("git add -A || true; git diff --cached --name-only", "--hide", "d/key.json", "--git", "private").WantOut("d/new.json\n")
}
