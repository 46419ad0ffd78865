package e2e

import (
	"testing"

	"github.com/cordon/cordon/test/harness"
	"github.com/cordon/cordon/test/testenv"
)

// cryptFiles commits an encrypted file in the working directory, and another version of it on the branch "other".
const cryptFiles = `
echo '*.key filter=git-crypt diff=git-crypt' > .gitattributes; echo plain-one > d/s.key; git add .; git commit -qm secret
git checkout -qb other; echo plain-two > d/s.key; echo plain-3 > n.key; echo z > z; git add .; git commit -qm changed; git checkout -q main
`

const (
	// otherWork does everything but change the filtered file, whose stat data is stale at each step.
	otherWork = `stale() { touch -d "@$((n += 1))" d/s.key; }; n=1000; export GIT_AUTHOR_NAME=A GIT_AUTHOR_EMAIL=a@a.test
		export GIT_COMMITTER_NAME=A GIT_COMMITTER_EMAIL=a@a.test
		stale; git status --porcelain; stale; git diff; echo $$ >> a; stale; git add -A; stale; git stash -q; stale; git stash pop -q
		stale; git commit -qam work; git diff --name-only HEAD~ HEAD; stale; git checkout -q HEAD~; stale; git checkout -q main
		stale; git reset -q --hard; stale; git checkout -q .; rm d/s.key; git checkout -q d; cat d/s.key; git status --porcelain`
	// storedPlaintext counts the objects that have the secret in the clear.
	storedPlaintext = `git cat-file --batch-all-objects --batch | grep -ac plain- || :`
)

func newCryptShell(t *testing.T) gitShell {
	t.Helper()
	testenv.RequireTool(t, "git-crypt")
	return newGitUser(t, harness.Start(t).Caller, `repo w; cd w; git-crypt init 2>/dev/null`+cryptFiles)
}

func TestFilterThatCannotRunLeavesOtherPathsWorking(t *testing.T) {
	g := newCryptShell(t)
	g.inside("git status --porcelain; git diff; find /run/cordon/git .git/ -name default").WantCode(0).WantOut("").WantNowhere("supctl:")
	g.inside(otherWork, "--git", "private", "--cow").WantOut("a\nplain-one\n")
	g.inside(otherWork, "--git", "private", "--cow", "--image", g.gitImage(), "--root").WantOut("a\nplain-one\n")
	g.host("touch -d yesterday w/d/s.key")
	g.inside(otherWork, "--git", "private").WantOut("a\nplain-one\n").WantErr("takes it as unchanged")
	g.want("cd w; cat d/s.key;"+storedPlaintext, "plain-one\n0")
}

func TestFilterThatCannotRunMakesGitRefuseThePath(t *testing.T) {
	g := newCryptShell(t)
	for _, change := range []string{"echo plain-longer > d/s.key", "echo plain-new > d/s.key"} {
		g.inside(change+`; git status --porcelain; git diff --name-only; for try in 'commit -qam x' 'stash -q' 'add .'; do ! git $try || exit; done
			echo b >> d/b; git add d/b; git commit -qm b; git diff --name-only HEAD~ HEAD; git checkout -q d/s.key
			cat d/s.key; git reset -q --hard HEAD~`, "--git", "private").
			WantOut(" M d/s.key\nd/s.key\nd/b\nplain-one\n").WantErr("d/s.key: git cannot store changes", "git-crypt")
	}
	g.inside("echo plain-new > new.key; git add new.key || echo refused; rm new.key", "--git", "private").WantOut("refused\n")
	g.want("cd w; git status --porcelain;"+storedPlaintext, "0")

	// With the key, the same filter runs.
	g.inside("echo plain-new > d/s.key; git add .; git checkout -qf other; cat d/s.key;"+storedPlaintext, "--git", "shared").WantOut("plain-two\n0\n")
	// And without the program, it does not.
	g.inside("git checkout -qf other;"+`touch d/s.key; git status --porcelain; echo plain-3 > d/s.key; git add . || echo refused`,
		"--git", "shared", "--image", g.gitImage()).WantOut("refused\n")
}

func TestCheckoutNeverLosesAFilteredFile(t *testing.T) {
	g := newCryptShell(t)
	g.inside(`git checkout -q other || :; cat d/s.key n.key z; git status --porcelain -b
		echo more >> a; git commit -qam more; git diff --name-only HEAD~ HEAD; git checkout -q main; cat d/s.key`, "--git", "private").
		WantOut("plain-one\nz\n## other\na\nplain-one\n").WantErr("d/s.key: git cannot check out", "n.key: git cannot check out")
	g.inside("git checkout -q other -- d || echo refused; cat d/s.key", "--git", "private").WantOut("refused\nplain-one\n")

	g.host("echo plain-of-the-user > w/d/s.key")
	g.inside(`git status --porcelain; git commit -qam x || echo refused; git reset -q --hard || :; cat d/s.key`, "--git", "private").
		WantOut(" M d/s.key\nrefused\nplain-of-the-user\n")
}

func TestFilterIsFoundWhereverItIsConfigured(t *testing.T) {
	s := harness.Start(t)
	const define = `define() { for way in clean smudge; do git config "$@" filter.git-crypt.$way "tr a-z n-za-m #$url"; done; }; repo w; cd w; `
	for name, script := range map[string]string{
		"global":                     `define --global`,
		"include of the repository":  `define -f ../extra; git config include.path ../../extra`,
		"conditional include":        `define -f ~/extra; git config --global includeIf.gitdir:w/.path extra`,
		"worktree, with split index": `git config extensions.worktreeConfig true; define --worktree; git config core.splitIndex true; git update-index --index-version 4`,
	} {
		t.Run(name, func(t *testing.T) {
			g := newGitUser(t, s.Caller, define+script+cryptFiles)
			g.inside(otherWork+"; echo plain-3 > d/s.key; git add . || echo refused;"+gitSearch, "--git", "private").WantOut("a\nplain-one\nrefused\nnone\n")
		})
	}
}

func TestFilteredFileThatIsCoveredStaysHidden(t *testing.T) {
	g := newCryptShell(t)
	const search = `grep -rl plain- /run/cordon/git || echo none`
	g.inside(search).WantOutHas("d/s.key")
	g.inside("echo x >> a; git commit -qam x; git diff --name-only HEAD~ HEAD;"+search, "--git", "private", "--hide", "d/s.key").WantOut("a\nnone\n")

	// The index of a planted repository names a submodule's real config.
	g.host(`cd w; repo d/sub; git submodule -q add ./d/sub d/sub; cd d; git init -q; git config filter.x.clean false; echo '* filter=x' > .gitattributes
		git update-index --add --cacheinfo 100644,$(git hash-object -w --stdin </dev/null),sub/_git/config
		git update-index --add --cacheinfo 100644,$(git hash-object --stdin </dev/null),b; sed -i s/_git/.git/ .git/index`)
	g.inside("test -e /run/cordon/git/settings/*/unchanged/b;" + gitSearch).WantOut("none\n")
}
