package undo

import (
	"flag"
	"fmt"
	"math/rand/v2"
	"strings"
	"testing"
)

var seeds = flag.Int("seeds", 8, "how many random projects TestUndoTakesBackRandomWork tries")

// randomWork returns a script of random edits and git commands. Many of them fail, as an agent's do.
func randomWork(r *rand.Rand, steps int) string {
	pick := func(from ...string) string { return from[r.IntN(len(from))] }
	script := "set +e; exec >/dev/null 2>&1\n"
	for range steps {
		file := func() string {
			return pick("a", "b", "d", "d/c", "d/e", "d/e/f", "n", "n/m", "':odd [name]'", `"$(printf 'x\377\ny')"`, "w.crlf")
		}
		branch := func() string { return pick("main", "side", "topic", "topic/deep") }
		text := fmt.Sprint(r.IntN(1000))
		step := pick(
			"put "+file()+" "+text, "put "+file()+" "+text, "put "+file()+" "+text, "put "+file()+" ''",
			"rm -rf "+file(), "mv "+file()+" "+file(), "mkdir -p "+file(), "ln -s "+pick("nowhere", "../nowhere")+" "+file(), "ln "+file()+" "+file(),
			"chmod "+pick("755", "700", "2750", "711")+" "+file(), "mkfifo fifo", "rm fifo",
			"git add -A", "git add "+file(), "git add -N .", "git rm -r --cached "+file(), "git update-index --assume-unchanged "+file(),
			"git add -A; git commit -m "+text, "git commit -am "+text, "git commit --amend -m "+text,
			"git switch -c "+branch(), "git checkout -f "+branch(), "git checkout --detach", "git branch -D "+branch(), "git branch -M "+branch(),
			"git tag -fa v1 -m "+text, "git tag -d v1", "git notes add -fm "+text, "git update-ref refs/remotes/origin/main HEAD",
			"git stash -u", "git stash", "git stash pop", "git stash drop", "git stash clear",
			"git reset --hard", "git reset --hard HEAD~", "git reset --soft HEAD~", "git clean -ffd",
			"git merge side", "git merge --abort", "git rebase side", "git rebase --abort", "git cherry-pick side", "git bisect start", "git bisect reset",
			"git pack-refs --all", "git reflog expire --expire=now --all; git gc --prune=now", "git update-index --split-index", "git config a.b "+text,
			"git init --template= made; cd made; put a "+text+"; git add .; git commit -m m", "rm -rf "+pick("made", "nested", "sub", "nested/.git"),
			"git submodule deinit -f sub", "git submodule update --init", "git worktree add inner -b inner", "git worktree remove --force inner",
		)
		script += "(" + pick("", "", "", "", "cd nested || exit; ", "cd sub || exit; ") + step + ")\n"
	}
	return `put() { mkdir -p "$(dirname "$1")"; printf %s "$2" >"$1"; }` + "\n" + script + "true"
}

// collect is the user's tidying of each repository, which changes nothing that undo compares.
const collect = `find . -name .git -prune | while read -r dir; do (cd "${dir%.git}"; export GIT_DIR=.git; git status; git gc) >/dev/null 2>&1 || true; done`

func TestUndoTakesBackRandomWork(t *testing.T) {
	const diverged = "git switch -qc side; echo side >a; git commit -qam side; git switch -q main; echo main >a; git commit -qam main\n"
	const nested = "(mkdir nested; cd nested; " + committed + diverged + "); git submodule -q add $BASE/project/nested sub; git commit -qm sub\n"
	layouts := []string{
		committed + diverged + nested,
		committed + diverged + "echo '*.crlf eol=crlf' >.gitattributes; printf 'w\\r\\n' >w.crlf; git add .; git commit -qm crlf; git gc -q",
		// With no reflog, the main worktree never seems to be in use.
		committed + diverged + "git worktree add -q ../root -b linked; rm .git/logs/HEAD",
		"echo a >a; (mkdir nested; cd nested; " + strings.Replace(committed, "init", "init --object-format=sha256", 1) + ")",
	}
	for seed := range *seeds {
		t.Run(fmt.Sprint(seed), func(t *testing.T) {
			t.Parallel()
			r := rand.New(rand.NewPCG(uint64(seed), 0))
			f := newFixture(t, layouts[seed%len(layouts)])
			user, agent := randomWork(r, 12), randomWork(r, 20)
			t.Logf("the user:\n%s\nthe agent:\n%s", user, agent)
			f.sh(user)
			f.roundTrip(agent, []string{"", collect}[r.IntN(2)])
		})
	}
}
