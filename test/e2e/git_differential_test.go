package e2e

import (
	"cmp"
	"fmt"
	"math/rand/v2"
	"os"
	"regexp"
	"slices"
	"strconv"
	"strings"
	"testing"

	"github.com/cordon/cordon/test/harness"
)

// The differential test runs one random sequence of git commands twice. In one copy of a
// repository, some of the commands run in a sandbox with --git sync and the others on the host.
// In the other copy, all run on the host. The two must be alike throughout.
//
// CORDON_TEST_GIT_SEEDS=FIRST-LAST chooses the sequences, and CORDON_TEST_GIT_STEPS their length.

// syncLayout makes a worktree at "w" from the repository at $up.
type syncLayout struct {
	name, script string
	// dirs are the worktrees in which commands run, and extra are commands that need this layout.
	dirs, extra []string
}

func syncLayouts() []syncLayout {
	const addSubmodule = `; git -C w submodule -q add "$up" sub; git -C w commit -qm sub`
	held := []string{"git checkout -q held", "git branch -f held", "git branch -qD held"}
	const addWorktree = `; echo /sub >> w/.git/info/exclude; git -C w worktree add -q sub -b held`
	var nested []string
	for _, args := range []string{"add -q sub BRANCH", "add -q sub -B BRANCH", "add -q --detach sub REV", "remove --force sub", "lock sub", "unlock sub", "prune"} {
		nested = append(nested, "[ -d .git ] && git worktree "+args)
	}
	return []syncLayout{
		{name: "plain", script: `git clone -q "$up" w`, extra: []string{"git sparse-checkout set d", "git sparse-checkout set --sparse-index e", "git sparse-checkout disable"}},
		{name: "linked", script: `git clone -q "$up" r; git -C r checkout -qb held; git -C r worktree add -q ../w main`, extra: held},
		{name: "submodule", script: `git clone -q "$up" w` + addSubmodule, dirs: []string{".", ".", "sub"}, extra: []string{"git submodule -q update"}},
		{name: "shallow", script: `git clone -q --depth 1 --no-single-branch "file://$up" w`, extra: []string{"git fetch -q --deepen 1", "git fetch -q --unshallow"}},
		{name: "split", script: `git clone -q "$up" w; git -C w update-index --split-index --index-version 4`},
		{name: "reftable", script: `git clone -q --ref-format=reftable "$up" w`},
		{name: "linked reftable", script: `git clone -q --ref-format=reftable "$up" r; git -C r checkout -qb held; git -C r worktree add -q ../w main`, extra: held},
		{name: "nested worktree", script: `git clone -q "$up" w` + addWorktree, dirs: []string{".", "sub", "sub"}, extra: slices.Concat(held, nested)},
		{name: "nested reftable", script: `git clone -q --ref-format=reftable "$up" w` + addWorktree, dirs: []string{".", "sub", "sub"}, extra: slices.Concat(held, nested)},
	}
}

// syncCommands are what the generator chooses from. It puts a name for each word in capitals. Every
// file's content has the same length, so that an edit is seen only if the index's times are right.
func syncCommands() []string {
	return []string{
		"edit FILE TEXT", "edit FILE TEXT; git add FILE", "edit FILE TEXT; git add -N FILE", "edit FILE TEXT; git add FILE; edit FILE TEXT",
		"edit FILE TEXT; git add -A; git commit -qm TEXT", "edit FILE TEXT; git add -A; git commit -qm TEXT", "edit FILE TEXT; git commit -qam TEXT",
		"edit FILE TEXT; git add -A; git commit -qm TEXT; edit FILE TEXT; git commit -qam TEXT", "git commit -q --amend -m TEXT",
		"git rm -qrf FILE", "git rm -q --cached FILE", "git mv FILE FILE", "chmod +x FILE; git add FILE", "ln -sf TEXT link; git add link",
		"git restore --staged FILE", "git checkout -q -- .", "git reset -q --hard", "git reset -q --hard REV", "git reset -q --soft REV", "git reset -q REV",
		"git checkout -q BRANCH", "git checkout -qf BRANCH", "git checkout -q -b BRANCH", "git checkout -q -B BRANCH REV", "git checkout -q --detach REV",
		"git checkout -q --detach && git checkout -q -b passing && git checkout -q - && git branch -qD passing", "git switch -q --orphan BRANCH",
		"git branch BRANCH REV", "git branch -f BRANCH REV", "git branch -qD BRANCH", "git branch -qd BRANCH", "git branch -m BRANCH",
		"git branch -qu origin/main", "git branch --unset-upstream", "git branch -q --track BRANCH origin/side",
		"git tag TAG REV", "git tag -fam TEXT TAG REV", "git tag -d TAG", "git notes add -fm TEXT",
		"edit FILE TEXT; git stash -q", "edit FILE TEXT; git stash -qu", "git stash pop -q", "git stash apply -q --index", "git stash drop -q 1", "git stash clear",
		"git merge -q --no-edit REV", "git merge -q --no-ff --no-commit REV", "git merge -q --squash REV", "git merge --abort",
		"git rebase -q REV", "git rebase -q --autostash REV", "git rebase -q --apply REV", "git rebase --abort", "git rebase --skip",
		"GIT_SEQUENCE_EDITOR='sed -i 1s/pick/edit/' git rebase -qi HEAD~2",
		"git cherry-pick REV", "git cherry-pick REV REV", "git revert --no-edit HEAD", "git cherry-pick --abort",
		"diverge BRANCH FILE TEXT TEXT && git merge -q -", "diverge BRANCH FILE TEXT TEXT && git rebase -q -", "resolve", "resolve", "resolve",
		"git bisect start HEAD HEAD~3", "git bisect reset",
		"git fetch -q --prune", "git pull -q --no-rebase --no-edit origin main", "git remote set-head origin side", "git update-ref -d refs/remotes/origin/side",
		"git config pull.rebase false", "git config branch.main.description TEXT", "echo TEXT >> \"$(git rev-parse --git-path info/exclude)\"",
		"git pack-refs --all", "git gc -q", "git status",
	}
}

const syncFunctions = `
export GIT_EDITOR=true GIT_CONFIG_COUNT=2 GIT_CONFIG_KEY_0=protocol.file.allow GIT_CONFIG_VALUE_0=always GIT_CONFIG_KEY_1=maintenance.auto GIT_CONFIG_VALUE_1=false
edit() { rm -rf "$1"; case $1 in */*) [ -d "${1%/*}" ] || { rm -f "${1%/*}"; mkdir "${1%/*}"; }; esac; echo "$2" > "$1"; }
diverge() { git checkout -qf -B "$1-x" && edit "$2" "$3" && git add -A && git commit -qm "$3" && git checkout -q -B "$1" HEAD~ && edit "$2" "$4" && git add -A && git commit -qm "$4"; }
resolve() { git add -A; git rebase --continue || git cherry-pick --continue || git revert --continue || git commit -q --no-edit; }
`

// syncState prints what git shows of a worktree. It writes nothing to the git directory.
const syncState = `export GIT_OPTIONAL_LOCKS=0
	git symbolic-ref -q HEAD; git for-each-ref --format='%(objectname) %(refname) %(symref) %(upstream)' | grep -v ' refs/cordon/removed '
	for ref in HEAD ORIG_HEAD MERGE_HEAD CHERRY_PICK_HEAD REVERT_HEAD REBASE_HEAD; do echo $ref $(git rev-parse -q --verify $ref); done
	git ls-files -st; git status | grep -v 'see more in file'; git stash list --format='%H %gs'
	git config --get-regexp '^(branch|remote|pull)\.' | sort; git config user.name
	cat "$(git rev-parse --git-path info/exclude)"; sort "$(git rev-parse --git-path shallow)" 2>/dev/null
	find . -name .git -prune -o -type f -print | sort | xargs -r grep -H ''
`

// syncStateOnHost adds what only the host has, and what git keeps in the index without showing it.
// Git's check may miss the empty tree in one copy, since git does not always store it.
const syncStateOnHost = syncState + `{ ` + gitCheck + `; } | grep -v -e ^notice: -e "^missing tree $(git hash-object -t tree /dev/null)"
	copy=$(mktemp); cp "$(git rev-parse --git-path index)" $copy; GIT_INDEX_FILE=$copy git write-tree 2>/dev/null; rm $copy
	find "$(git rev-parse --git-common-dir)" -name '*.lock' -o -name 'tmp_*'
`

// differential is one run of the test.
type differential struct {
	t      *testing.T
	layout syncLayout
	random *rand.Rand
	// synced and plain are the two copies, and up the remote of both.
	synced, plain, up harness.Caller
	flags             []string
	box               harness.Sandbox
	history           []string
}

func TestSyncLeavesTheHostAsGitAloneWould(t *testing.T) {
	var first, last uint64
	_, err := fmt.Sscanf(cmp.Or(os.Getenv("CORDON_TEST_GIT_SEEDS"), "1-1"), "%d-%d", &first, &last)
	harness.Check(t, err)
	steps, err := strconv.Atoi(cmp.Or(os.Getenv("CORDON_TEST_GIT_STEPS"), "40"))
	harness.Check(t, err)
	s := harness.Start(t)
	for n, layout := range syncLayouts() {
		t.Run(layout.name, func(t *testing.T) {
			caller, flags := s.Caller, []string{"--workspace", "w", "--git", "sync"}
			if strings.Contains(layout.script, "reftable") && s.T(t).Host("git", "init", "--ref-format=reftable", s.TempDir()).Code != 0 {
				// The two copies need the same git.
				caller, flags = startWithNewerGit(t), append(flags, "--env", "PATH=/opt/bin:/usr/bin:/bin")
			}
			for seed := first; seed <= last; seed++ {
				t.Run(fmt.Sprint(seed), func(t *testing.T) {
					d := differential{t: t, layout: layout, random: rand.New(rand.NewPCG(seed, uint64(n))), flags: flags}
					d.setUp(caller.T(t))
					d.run(steps)
				})
			}
		})
	}
}

// script makes the commits of one step the same wherever it runs.
func (d *differential) script(text string) string {
	return fmt.Sprintf("%s\nexport GIT_AUTHOR_DATE='%d +0000' GIT_COMMITTER_DATE='%[2]d +0000'\n%s", syncFunctions, 4_000_000_000+len(d.history), text)
}

func (d *differential) setUp(c harness.Caller) {
	home := c.TempDir()
	c = c.Env("HOME=" + home)
	c.Host("sh", "-ec", `git config --global user.name Alice; git config --global user.email alice@a.test; git config --global init.defaultBranch main`).OK()
	up := c.TempDir()
	d.up, d.flags = c.In(up), append(d.flags, "--mount", up)
	d.up.Host("sh", "-ec", d.script(`git init -q; for n in 1 2 3 4; do edit f$n first; edit d/x text$n; git add .; git commit -qm up$n; done; git branch side HEAD~`)).OK()
	d.synced, d.plain = c.In(c.TempDir()), c.In(c.TempDir())
	for _, side := range []harness.Caller{d.synced, d.plain} {
		side.Host("sh", "-ec", d.script("up="+up+"\n"+d.layout.script)).OK()
	}
	d.box = d.synced.Launch(d.flags...)
}

func (d *differential) pick(choices ...string) string { return choices[d.random.IntN(len(choices))] }

// command returns a random command, to be run at the top of the worktree.
func (d *differential) command() string {
	branch := func() string { return d.pick("main", "b1", "b2", "topic", "topic/a") }
	text := regexp.MustCompile(`\b(FILE|TEXT|BRANCH|TAG|REV)\b`).ReplaceAllStringFunc(d.pick(append(syncCommands(), d.layout.extra...)...), func(word string) string {
		switch word {
		case "FILE":
			return d.pick("f1", "f1", "f2", "f3", "new", "d/x", "d/y", "d")
		case "TEXT":
			return fmt.Sprintf("t%04d", d.random.IntN(10000))
		case "TAG":
			return d.pick("v1", "v2")
		case "REV":
			return d.pick(branch(), branch(), "HEAD~", "origin/main", "origin/side", "v1")
		}
		return branch()
	})
	return fmt.Sprintf("(cd %s && { %s; }) >/dev/null 2>&1; echo $?", d.pick(append(d.layout.dirs, ".")...), text)
}

func (d *differential) run(steps int) {
	for step := 1; step <= steps; step++ {
		var commands []string
		for range 1 + d.random.IntN(3) {
			commands = append(commands, d.command())
		}
		switch text, who := strings.Join(commands, "\n"), d.random.IntN(20); {
		case who == 0:
			d.history = append(d.history, "a new sandbox")
			d.tearDown()
			d.box = d.synced.Launch(d.flags...)
		case who == 1:
			d.history = append(d.history, "a commit to the remote")
			d.up.Host("sh", "-ec", d.script(fmt.Sprintf("edit f3 up%03d; git commit -qam up", step))).OK()
		case who < 8:
			d.history = append(d.history, "on the host:\n"+text)
			d.same("the exit codes", d.onHost(d.synced, text), d.onHost(d.plain, text))
		default:
			d.history = append(d.history, "in the sandbox:\n"+text)
			d.same("the exit codes", d.inside(text), d.onHost(d.plain, text))
		}
		if step%4 == 0 || os.Getenv("CORDON_TEST_GIT_STEPS") != "" {
			// The sandbox is asked first, since it learns of the host's last step only as a command starts.
			// It is not shown all of the host's reflog, which says where HEAD was detached.
			seen := "{ " + d.inEach(syncState) + "; } | grep -v -e '^HEAD detached' -e '^Not currently on any'"
			d.same("the sandbox's git", d.inside(seen), d.onHost(d.plain, seen))
			d.same("the host's git", d.onHost(d.synced, d.inEach(syncState)), d.onHost(d.plain, d.inEach(syncState)))
		}
	}
	d.tearDown()
}

// tearDown ends the sandbox, and checks all that is then on the host.
func (d *differential) tearDown() {
	d.box.Teardown()
	d.same("the host's git", d.onHost(d.synced, d.inEach(syncStateOnHost)), d.onHost(d.plain, d.inEach(syncStateOnHost)))
	// Whatever git could find again by HEAD's reflog, it can find in a reflog after a sandbox too.
	for _, dir := range append(d.layout.dirs, ".") {
		logged := d.onHost(d.synced, "cd "+dir+"; git rev-list --all --reflog")
		for id := range strings.FieldsSeq(d.onHost(d.plain, "cd "+dir+"; git log -g --format=%H HEAD 2>/dev/null")) {
			if !strings.Contains(logged, id) {
				d.same("a commit of the reflog", "", id)
			}
		}
	}
}

func (d *differential) inEach(script string) string {
	text := "(" + script + ")"
	if len(d.layout.dirs) > 0 {
		text += "; [ -e sub/.git ] && cd sub && (" + script + ")"
	}
	return text
}

func (d *differential) onHost(side harness.Caller, script string) string {
	return side.Host("sh", "-c", d.script("cd w\n"+script+"\ntrue")).OK()
}

func (d *differential) inside(script string) string {
	result := d.box.Sh(d.script("exec 2>/dev/null\n" + script + "\ntrue"))
	d.same("what supctl says", regexp.MustCompile(`(?m)^.*stays in a reflog; list it with .git reflog refs/cordon/removed.\n`).ReplaceAllString(result.Stderr, ""), "")
	return result.OK()
}

func (d *differential) same(what, got, want string) {
	d.t.Helper()
	if got == want {
		return
	}
	files := d.plain.TempDir(harness.File{Name: "plain", Content: want}, harness.File{Name: "synced", Content: got})
	diff := d.plain.In(files).Host("diff", "-u", "plain", "synced").Stdout
	d.t.Fatalf("%s differ after %d steps:\n%s\nthe last steps were\n%s", what, len(d.history), diff, strings.Join(d.history[max(len(d.history)-8, 0):], "\n"))
}
