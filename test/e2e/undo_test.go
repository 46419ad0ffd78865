package e2e

import (
	"regexp"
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
	user.Script("until [ $(supctl ls | wc -l) -le 1 ]; do sleep 0.05; done; for i in 1 2 3; do sleep 0.02; echo mine >b; done").OK()
	user.Supctl("undo").WantCode(1).WantOutHas("conflict  b may have changed since").WantErr("did not see the run end")
	user.Script("supctl undo --keep b >/dev/null; cat a b; git log --format=%s").WantOut("a\nmine\nfirst\n")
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
