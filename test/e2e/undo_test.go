package e2e

import (
	"regexp"
	"slices"
	"strings"
	"syscall"
	"testing"

	"github.com/cordon/cordon/test/harness"
	"github.com/cordon/cordon/test/testenv"
)

// describeProject prints the files of the current directory, and what git says of it.
const describeProject = `find . -name .git -prune -o -printf '%p %m %l\n' | sort; find . -name .git -prune -o -type f -exec md5sum {} + | sort
	git status; git for-each-ref refs/heads refs/tags; git stash list; git diff --cached; git fsck --no-dangling`

// submatch returns the first group of a pattern that must occur in text.
func submatch(t *testing.T, pattern, text string) string {
	t.Helper()
	match := regexp.MustCompile(pattern).FindStringSubmatch(text)
	if match == nil {
		t.Fatalf("%q is not in:\n%s", pattern, text)
	}
	return match[1]
}

func TestUndoTakesBackAnAgentsRun(t *testing.T) {
	s := harness.Start(t)
	user, home, dir := agentProject(s, harness.File{Name: "README.md", Content: "read me\n"}, harness.File{Name: "src/a", Content: "a\n"},
		harness.File{Name: ".gitignore", Content: "cache/\nlocal.conf\n"})
	user.Script("git branch -M main").OK()
	user.Supctl("undo").WantCode(125).WantErr("nothing to undo")
	page := harness.ReadPage(t, "docs/undo.md")
	user.Script(page.Block("sh", "supctl undo")).WantOut(page.Block("text", "restore"))
	page.WantAllUsed()

	user.Script(`git branch old; echo stashed >src/a; git stash -q; echo staged >src/a; git add src; echo edited >src/a
		mkdir cache; echo 1 >cache/x; echo mine >local.conf; git init -q nested; git -C nested commit -qm nested --allow-empty`).OK()
	before := user.Script(describeProject + "; git -C nested log").OK()
	ran := user.Supctl("shell", "--", "-c", `set -e; git reset -q --hard; git stash clear; git branch -qD old; git switch -qc new; git commit -q --amend -m other
		for object in nested/.git/objects/??/*; do chmod u+w $object; echo junk >$object; done
		rm -rf nested notes.txt local.conf src; ln -s `+home+` src; mkdir -p locked/in; chmod 0 locked`).WantCode(0)
	id := submatch(t, "`supctl undo (\\w+)` takes that back", ran.Stderr)
	user.Script("git reflog expire --expire=now --all; git gc -q --prune=now").OK()

	user.Supctl("shell", "--mount", "/nowhere", "--", "-c", "true").WantCode(125)
	user.Supctl("shell", "--", "-c", "true").WantCode(0).WantNowhere("undo")
	user.Supctl("shell", "--no-undo", "--", "-c", "touch unsaved").WantCode(0).WantNowhere("undo")
	user.Supctl("undo", "--dry-run").WantCode(0).WantOutHas("restore  branch old", "restore  the stash", "restore  repository nested/.git", "remove   locked/in/")
	user.Script("rm unsaved; echo later >notes.txt").OK()
	user.Supctl("undo").WantCode(1).WantOutHas("conflict  notes.txt has changed since").WantErr("nothing was changed")
	user.In("/").Supctl("undo", id, "--force").WantCode(0).WantErr("ignored, and so left out: cache/")
	if after := user.Script(describeProject + "; git -C nested log").OK(); after != before {
		t.Fatalf("after undo the project is\n%s\nwant\n%s", after, before)
	}
	user.In(dir+"/src").Supctl("undo", "--list").WantCode(0).WantOutHas("undo of "+id, id+" ")
	user.Script("supctl undo >/dev/null; cat notes.txt; git branch --show-current; git log --format=%s").WantOut("later\nnew\nother\n")
	user.Supctl("undo", "nonsense").WantCode(125).WantErr(`no undo point "nonsense"`)

	user.Supctl("shell", "--", "-c", "rm -r cache").WantCode(0).WantErr("deleted or overwrote cache/").WantNowhere("takes that back")
	user.Supctl("undo").WantOut("").WantErr("cannot bring back", "cache/")

	user.Script("mkdir sub; supctl shell -- -c 'echo 2 >notes.txt; git commit -qm agent --allow-empty'; git commit -qm mine --allow-empty").OK()
	user.Supctl("undo").WantCode(1).WantErr("`--keep .git` restores only the files", "your commits on branch new")
	user.Supctl("undo", "--force", "--keep", "note.txt").WantCode(125).WantErr("--keep note.txt: the undo would change nothing there")
	forced := user.In(dir+"/sub").Supctl("undo", "--force", "--keep", "notes.txt").WantCode(0)
	user.Script("cat notes.txt; " + submatch(t, "`(.*)` brings them back", forced.Stderr) + " >/dev/null; git log -1 --format=%s").WantOut("2\nmine\n")
}

func TestAJournalIsWrittenOnlyToAnEmptyFileOfTheCallers(t *testing.T) {
	s := harness.Start(t)
	dir, bobs := s.TempDir(harness.File{Name: "empty"}, harness.File{Name: "used", Content: "used\n"}), s.As(harness.Bob).TempDir(harness.File{Name: "empty"})
	user := s.In(s.TempDir())
	for path, problem := range map[string]string{dir + "/empty": "", dir + "/used": "is not empty", dir + "/absent": "no such file", dir: "not a regular file", bobs + "/empty": "permission denied"} {
		harness.WriteFile(t, s.User, dir+"/spec.yaml", "workspace: {journal: "+path+"}\n")
		if ran := user.Supctl("run", "-f", dir+"/spec.yaml", "--workspace", ".", "--", "touch", "made").WantCode(0); problem != "" {
			ran.WantErr("no journal is kept", problem)
		}
	}
	user.Script("cd " + dir + `; head -1 empty; grep -c '"./made"' empty >/dev/null; cat used; ls`).WantOut("cordon-journal 1\nused\nempty\nspec.yaml\nused\n")
	if text := harness.ReadFile(t, bobs+"/empty"); text != "" {
		t.Errorf("another user's file now has %q", text)
	}
}

func TestUndoPointsAreOutOfTheWorkloadsReach(t *testing.T) {
	s := harness.Start(t)
	home := s.TempDir(harness.File{Name: "shown", Content: "shown\n"})
	user := s.AtHome(home).In(s.TempDir(harness.File{Name: "private", Content: "private\n"}))
	look := "cat " + home + "/shown; grep -rhx private " + home + "; echo 2 >>a"
	user.Supctl("shell", "--hide", "private", "--mount", home, "--", "-c", look).WantOut("shown\n")
	user.Script("grep -rhx private " + home).WantOut("private\n")
	user.Supctl("shell", "--mount", home+":rw", "--", "-c", "true").WantCode(125).WantErr("where the sandbox can write", "--no-undo")
	user.Script("supctl undo; ls -A").WantOut("remove  a\nprivate\n")
}

func TestUndoWaitsForARunAndOutlastsItsSupctl(t *testing.T) {
	s := harness.Start(t)
	user, _, _ := agentProject(s, harness.File{Name: "a", Content: "a\n"}, harness.File{Name: "b", Content: "b\n"})
	agent := user.Background("shell", "--", "-c", "echo 2 >a; git commit -qam second; echo ready; sleep 600")
	agent.AwaitOut("ready")
	refusal := user.Supctl("undo", "--force").WantCode(125).WantErr("shell is still at work").WantNowhere("attach")
	user.Supctl("inspect", submatch(t, "teardown (\\S+)` ends it", refusal.Stderr)).OK()
	agent.Signal(syscall.SIGKILL)
	agent.Wait()
	user.Script("until [ $(supctl ls | wc -l) -le 1 ]; do sleep 0.05; done; echo mine >b").OK()
	user.Script("supctl undo >/dev/null; cat a b; git log --format=%s").WantOut("a\nmine\nfirst\n").WantErr("during the run): b")
}

func TestUndoTakesNoChangeOfTheAgentsForTheUsers(t *testing.T) {
	s := harness.Start(t)
	testenv.RequireTool(t, "python3")
	user, _, _ := agentProject(s, harness.File{Name: "a", Content: "a\n"}, harness.File{Name: "d/e/f", Content: "f\n"}, harness.File{Name: "x/y", Content: "y\n"})
	user.Script(`git init -q lib; echo l >lib/l; git -C lib add .; git -C lib commit -qm lib; git submodule -q add ./lib; git submodule -q absorbgitdirs; git commit -qm sub
		git init -q nested; git -C nested commit -qm nested --allow-empty; git switch -qc side; echo side >a; git commit -qam side; git switch -q -; echo s >a; git stash -q`).OK()
	describe := describeProject + "; git -C lib log; git -C nested for-each-ref; git worktree list; cat .git/config nested/.git/config"
	before := user.Script(describe).OK()
	for _, script := range []string{
		`mv d d2; mv d2/e d; mv x .claude; mv .claude z; ln a b; echo 2 >>b; ln -s a c; chmod 700 z; touch -d 2001-01-01 z/y; truncate -s 1 d/f; mkfifo p; cp -a z x; tar c z | tar xC d`,
		`(echo 1; sleep 0.05; echo 2) >>a & (echo 3 >/dev/stdout) >log; wait; python3 -c 'if 1:
			import ctypes, mmap, os
			f = open("x/y", "r+b"); m = mmap.mmap(f.fileno(), 0); f.close(); m[0] = 65; m.close()
			fd = os.open(".", os.O_TMPFILE | os.O_WRONLY); os.write(fd, b"1"); os.link(f"/proc/self/fd/{fd}", "t", src_dir_fd=fd); os.write(fd, b"2")
			assert ctypes.CDLL(None).renameat2(-100, b"d", -100, b"x", 2) == 0'`,
		`for job in 1 2 3 4; do for i in $(seq 50); do echo $i >>out; done & done; wait; until [ -s spin ]; do :; done < <(exec >spin; for i in $(seq 99999); do echo; done)`,
		`echo 2 >a; git commit -qam two; git rebase side >/dev/null 2>&1 || true; git tag t; git config pull.rebase true; git stash drop -q`,
		`cd lib; echo 2 >l; git commit -qam two; cd ../nested; git config user.name n; git config user.email n@a.test; git switch -qc b; git commit -qm b --allow-empty; git gc -q`,
		`git clone -q . copy; git worktree add -q tree; git -C tree commit -qm tree --allow-empty; git rm -q lib`,
	} {
		user.Supctl("shell", "--", "-ec", script).WantCode(0)
		user.Supctl("undo").WantCode(0).WantNowhere("during the run")
		if after := user.Script(describe).OK(); after != before {
			t.Fatalf("after %s\nand undo, the project is\n%s\nwant\n%s", script, after, before)
		}
	}
}

// besideAnAgent runs three scripts in turn: an agent's, the user's while the agent waits, and the agent's again.
func besideAnAgent(user harness.Caller, first, users, second string, flags ...string) harness.Result {
	// Each touch makes the guard look at the writes before it, and the user's script waits until sync has brought the commits.
	agent := user.Background(slices.Concat([]string{"shell"}, flags, []string{"--", "-c", "set -e; " + first + `
		touch waiting; echo "ready $(git rev-parse HEAD)."; while [ -e waiting ]; do sleep 0.02; done
		until [ -e head.$(git rev-parse HEAD) ]; do sleep 0.02; done; rm head.*; ` + second})...)
	agent.AwaitOut("ready")
	// Writes within one tick of the file clock cannot be told apart, so the user's begin after that.
	user.Script(`set -e; until git diff --cached --quiet && [ ! -e .git/index.lock ]; do sleep 0.02; done; sleep 0.1; ` + users + "\ntouch head.$(git rev-parse HEAD); rm waiting").OK()
	return agent.Wait().WantCode(0)
}

func TestUndoLeavesWhatTheUserDidDuringTheRun(t *testing.T) {
	s := harness.Start(t)
	user, _, _ := agentProject(s, harness.File{Name: ".gitignore", Content: "cache/\nbuilt/\nold/\n"})
	user.Script("git branch -M main; mkdir d cache old; for f in a b c e d/f d/g cache/x old/x; do echo 1 >$f; done; git add .; git commit -qm files").OK()
	show := "grep -r '' * | sort | tr '\\n' ' '; git log --format=%s | tr '\\n' ' '; git branch --format='%(refname:short)' | tr '\\n' ' '"

	besideAnAgent(user, "exec 3>>a; echo 2 >&3; mkdir new; echo 2 >new/agents; ln new/agents link; echo 3 >>link; mv d moved; sed -i s/1/2/ moved/f; echo 2 >cache/x",
		// `git stash` itself stages files for a moment. If sync saw that, the user and the agent would both have changed the index.
		"echo mine >b; sed -i s/1/mine/ c; mv e new/e; echo mine >new/users; git branch side; git config a.b c; git init -q nested; rm -r old; git stash store -q $(git stash create)",
		// HEAD has not moved, so only the stash shows that sync has brought the user's changes.
		"until git rev-parse -q --verify refs/stash; do sleep 0.02; done; echo 3 >&3; mkdir built; echo 1 >built/x; git commit -qm agent a; git branch agents").WantErr("made built/, which git ignores").WantNowhere("old/")
	user.Supctl("undo").WantCode(0).WantErr("during the run): .git/logs/refs/stash, .git/refs/heads/side, .git/refs/stash, b and", "(new, and ignored): built", "(ignored, so not saved): cache")
	user.Script("git config a.b; git -C nested status -s; rm -rf nested built; " + show).
		WantOut("c\na:1 b:mine c:mine cache/x:2 d/f:1 d/g:1 new/e:1 new/users:mine files first main side ")
	user.Script("git reset -q --hard; git clean -qfdx; git branch -qD side").OK()

	// Both change a file, in either order, and both commit.
	besideAnAgent(user, "echo 2 >>a; echo 2 >e", "echo mine >>a; echo mine >>b; echo mine >>c; echo mine >>d/f; git commit -qm mine b",
		"echo 2 >>b; mv c renamed; mv d moved; git commit -qm agent e")
	refused := user.Supctl("undo").WantCode(1).WantErr("nothing was changed", "your commits on branch main")
	for _, what := range []string{"a", "b", "c", "renamed", "moved/f", "branch main", "the index"} {
		refused.WantOutHas("conflict  " + what + " was also changed outside the sandbox during the run\n")
	}
	both := user.Script(show).WantCode(0).Stdout
	user.Script("supctl undo --force >/dev/null; " + show).WantOut("a:1 b:1 c:1 d/f:1 d/g:1 e:1 files first main ")
	user.Script("supctl undo >/dev/null; " + show).WantOut(both)
	user.Script("git reset -q --hard HEAD~2; git clean -qfdx").OK()

	besideAnAgent(user, "echo 2 >a", "echo mine >b; git commit -qm mine b", "true")
	user.Script("supctl undo; git status -s; git log -1 --format=%s").WantOut("restore  a\nmine\n")
	besideAnAgent(user, "true", "echo again >b", "true").WantNowhere("takes that back")
	besideAnAgent(user, "echo 2 >a", "echo more >b", "true", "--unguarded")
	user.Supctl("undo", "-n").WantOut("restore  a\nrestore  b\n").WantErr("includes any that you made during the run")
}

func TestUndoKeepsTheLastCopyOfWhatTheUserDidDuringTheRun(t *testing.T) {
	s := harness.Start(t)
	const edit, onBranch = "echo mine >>a", "git switch -qc wip; git add -A; git commit -qm wip"
	// Plumbing leaves the checkout alone, as a quick switch there and back does.
	const commit = `tree=$( (git ls-tree HEAD; printf '100644 blob %s\tn\n' $(echo mine | git hash-object -w --stdin)) | git mktree)
		git branch feat $(git commit-tree -p HEAD -m mine $tree)`
	const awaitFeat = "until git rev-parse -q --verify feat >/dev/null; do sleep 0.02; done; "
	for _, c := range []struct{ name, users, agents, later, conflict, find string }{
		{"stashed", edit, "git stash -q", "", "the stash", "git show stash:a"},
		{"new and stashed", "echo mine >n", "git stash -qu", "", "the stash", "git show stash^3:n"},
		{"stashed and rewritten", edit, "git stash -q; echo other >a", "", "the stash", "git show stash:a"},
		{"on a branch", edit, onBranch + "; git switch -q main", "", "branch wip", "git show wip:a"},
		{"on a branch that the user left", edit, onBranch, "git switch -q main", "branch wip", "git show wip:a"},
		{"only staged", "git update-index --add --cacheinfo 100644,$(echo mine | git hash-object -w --stdin),n",
			"until git ls-files | grep -qx n; do sleep 0.02; done; git switch -qc wip; git commit -qm wip; git switch -q main", "", "branch wip", "git show wip:n"},
		{"copied", edit, "cp a copy; git checkout -q a", "", "copy", "cat copy"},
		{"merged", commit, awaitFeat + "git merge -q feat; git branch -qd feat", "", "branch main", "git show main:n"},
		{"taken from a branch", commit, awaitFeat + "git show feat:n >n; git branch -qD feat", "", "n", "cat n"},
	} {
		t.Run(c.name, func(t *testing.T) {
			user, _, _ := agentProject(s, harness.File{Name: "a", Content: "a\n"})
			user = user.T(t)
			user.Script("git branch -M main").OK()
			besideAnAgent(user, "true", c.users, c.agents+"; echo b >b")
			user.Script(c.later).OK()
			user.Supctl("undo").WantCode(1).WantOutHas("conflict  " + c.conflict + " may have the only copy of your work on ")
			user.Script("supctl undo --force >/dev/null; ls; cat a; git stash list; git log --branches --format=%s").
				WantOut("a\na\nfirst\n").WantErr("a second `supctl undo` brings it back")
			user.Script("supctl undo >/dev/null; " + c.find).WantOutHas("mine\n")
		})
	}

	// An archive is not recognized, so undo can only say what may be in it.
	user, _, _ := agentProject(s, harness.File{Name: "a", Content: "a\n"}, harness.File{Name: ".gitignore", Content: "cache/\n"})
	besideAnAgent(user, "true", edit, "tar cf saved.tar a; git checkout -q a")
	user.Supctl("undo").WantCode(0).WantErr("your work on a during the run has been overwritten")

	besideAnAgent(user, "true", edit, "git stash -q; echo b >b").WantErr("undoing the stash could cost work of yours").WantNowhere("takes that back")
	user.Script("supctl undo --keep .git; git stash pop -q; cat a").WantOut("remove  b\na\nmine\n")

	// Neither an edit from before the run, nor one that is still in place, nor the content of an ignored directory is at risk.
	user.Script("mkdir cache; echo 1 >cache/x").OK()
	besideAnAgent(user, "git stash -q; git stash pop -q; git stash -q", "echo mine >n", "mv cache moved; rm moved/x; mv moved cache; git add n; git commit -qm n").WantNowhere("work of yours")
	user.Script("supctl undo >/dev/null && cat a n").WantOut("a\nmine\nmine\n").WantNowhere("your work")
}

func TestUndoCoversARunThatEndedWhileDetached(t *testing.T) {
	s := harness.Start(t)
	user, _, dir := agentProject(s, harness.File{Name: "a", Content: "a\n"})
	terminal := openWindow(t, user)
	terminal.press(`supctl shell -- -c 'echo $((6*7))ready; until [ -e go ]; do sleep 0.05; done; rm go; echo 2 >a; git worktree add -q inner'`, "Enter")
	terminal.expect("42ready")
	terminal.close()
	user.Supctl("undo").WantCode(125).WantErr("still at work", " attach ", " teardown ")
	harness.WriteFile(t, s.User, dir+"/go", "")
	testenv.Eventually(t, "the run to end", func() bool { return !strings.Contains(user.Supctl("undo", "--list").OK(), "still running") })
	testenv.Eventually(t, "the run's report", func() bool {
		return user.Script("grep -rqs 'takes that back' ${XDG_STATE_HOME:-~/.local/state}/cordon/ended").Code == 0
	})
	user.Script("supctl undo >/dev/null; cat a; ls; git worktree list | wc -l; git branch | wc -l").WantOut("a\na\n1\n1\n")
	user.Supctl("shell", "--", "-c", "true").WantErr("while it was detached").WantNowhere("takes that back")
}

func TestUndoAsksWhichRunIsMeantAfterOneInAWorktree(t *testing.T) {
	s := harness.Start(t)
	user, _, _ := agentProject(s, harness.File{Name: "a", Content: "a\n"})
	user.Supctl("shell", "--worktree", "f", "--", "-c", "touch first").WantCode(0)
	user.Supctl("undo").WantCode(125).WantErr("was in the worktree").WantNowhere("the last one in")
	user.Supctl("shell", "--", "-c", "touch here").WantCode(0)
	user.Supctl("undo", "--dry-run").WantOut("remove  here\n")
	user.Supctl("shell", "--worktree", "f", "--", "-c", "touch second").WantCode(0)
	refusal := user.Supctl("undo").WantCode(125).Stderr
	user.Script(submatch(t, "`([^`]*)` undoes it", refusal)).WantOut("remove  second\n")
	user.Script(submatch(t, "`([^`]*)` the last one in", refusal)).WantOut("remove  here\n")
}

func TestAWorktreeKeepsAnAgentApart(t *testing.T) {
	s := harness.Start(t)
	user, home, dir := agentProject(s, harness.File{Name: "README.md", Content: "read me\n"}, harness.File{Name: "src/a", Content: "a\n"},
		harness.File{Name: ".gitattributes", Content: "src/a filter=own\n"})
	page := harness.ReadPage(t, "docs/worktrees.md")
	user.Script(page.Block("sh", "--worktree") + "tail -1 README.md").WantCode(0).WantOutHas("more\n")

	// Neither runs on the host, though the user's own git would run both.
	harness.WriteFile(t, s.User, dir+"/.git/hooks/post-checkout", "#!/bin/sh\ntouch "+home+"/ran-hook\n")
	user.Script("git config filter.own.smudge 'touch " + home + "/ran-filter; cat'; echo private >private").OK()
	first := user.In(dir+"/src").Supctl("shell", "--worktree", "fix/a", "--hide", "private", "--", "-c", "pwd; echo 2 >b; git add b; git commit -qm b; echo draft >c").WantCode(0)
	first.WantErr("leaves out what is not committed: src/c;", "worktree remove --force")
	tree := submatch(t, `made the worktree (\S+) on a new branch fix/a`, first.Stderr)
	if first.Stdout != tree+"/src\n" || !strings.HasPrefix(tree, home+"/") {
		t.Errorf("the agent started in %q, and its worktree is %s", first.Stdout, tree)
	}
	user.Script("ls " + home + "; git status -s; rm private; git worktree add -q " + home + "/own; cd " + home + "; ls -d ran*").WantOut("?? private\nran-filter\nran-hook\n")
	user.Script("rm .git/hooks/post-checkout; git config --remove-section filter.own").OK()

	second := user.Background("shell", "--name", "first", "--worktree", "fix/a", "--", "-c", "cat src/c; until [ -e done ]; do sleep 0.05; done; rm done; git add -A; git commit -qm c")
	second.AwaitOut("draft")
	user.Supctl("shell", "--", "-c", "echo $CORDON_OTHER_AGENTS; git commit -qm mine --allow-empty").WantOut("\n").WantNowhere("another agent")
	warning := regexp.MustCompile(`since .*`).ReplaceAllString(page.Block("text", "another agent"), "since")
	user.In(tree).Supctl("shell", "--no-undo", "--", "-c", "echo $CORDON_OTHER_AGENTS; touch done").
		WantCode(0).WantOutHas("shell, in sandbox first").WantErr(strings.Split(warning, "\n")...)
	page.WantAllUsed()
	ended := second.Wait().WantCode(0).WantErr("continuing in the worktree " + tree)

	user.In(tree).Script("supctl undo >/dev/null; git status -s; git log -1 --format=%s; git -C " + dir + " log -1 --format=%s; supctl undo >/dev/null").WantOut("?? src/c\nb\nmine\n")
	user.In("/").Env("GIT_EDITOR=true").Script(submatch(t, "to take its commits: (.*)", ended.Stderr) + "\n" + submatch(t, "to remove it: (.*)", ended.Stderr)).OK()
	user.Script("cat src/c; git branch --list 'fix/*'; test ! -e " + tree).WantOut("draft\n")

	user.Script("rm -r $(dirname " + tree + ")/docs; supctl shell --worktree docs -- -c 'git log -1 --format=%s'").WantOut("Extend the README\n")
	user.Supctl("shell", "--worktree", "own").WantCode(125).WantErr("'own' is already", home+"/own")
	user.Supctl("shell", "--worktree", "../x").WantCode(125).WantErr("cannot name a worktree")
	user.Supctl("shell", "--worktree", "a..b").WantCode(125).WantErr("not a valid branch name")
	user.In(s.TempDir()).Supctl("shell", "--worktree", "x").WantCode(125).WantErr("needs a git repository")
}
