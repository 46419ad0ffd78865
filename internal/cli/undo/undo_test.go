package undo

import (
	"context"
	"os"
	"os/exec"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/cordon/cordon/test/testenv"
)

func TestUndoRestores(t *testing.T) {
	const prune = "git reflog expire --expire=now --all; git gc -q --prune=now"
	for name, c := range map[string]struct{ project, agent, between string }{
		"uncommitted work": {committed + "echo staged >a; git add a; echo edited >a; echo new >new", "git reset -q --hard; git clean -qfd", prune},
		"rewritten history, after gc": {committed + "echo 2 >a; git stash -q; git tag -am v v; git branch side",
			"git stash clear; git tag -d v; git branch -D side; echo 3 >b; git commit -qa --amend -m other", prune},
		"a deleted repository":    {committed + "echo 2 >a", "rm -rf .git a b d", ""},
		"a project with no git":   {"echo a >a; ln -s a link; mkdir empty", "rm a link; rmdir empty; git init -q; echo b >b; git add b; git commit -qm b", ""},
		"a rebase in progress":    {committed + "git switch -qc x; echo x >a; git commit -qam x; git switch -q main; echo m >a; git commit -qam m; git rebase x || true", "git rebase --abort", ""},
		"an edit that git misses": {committed + "git update-index --assume-unchanged a; echo mine >a", "echo agent >a", ""},
		"a filtered file": {"git init -q; git config filter.r.clean 'tr a b'; git config filter.r.smudge 'tr b a'; echo '* filter=r' >.git/info/attributes; echo aaa >f; git add f; git commit -qm f",
			"rm f", ""},
		"a clone that borrows objects": {"mkdir ../origin; (cd ../origin; " + committed + "); git clone -q --shared ../origin .", "rm a", ""},
		"a sparse index":               {committed + "git sparse-checkout set --sparse-index", "git sparse-checkout disable; echo 2 >a", ""},
		"a submodule as the project":   {committed + "git clone -q . ../origin; git submodule -q add ../origin sub; ln -s project/sub ../root", "echo 2 >a; git commit -qam 2", ""},
		"an ignored file":              {committed + "echo .env >.gitignore; echo key >.env", "git clean -qfdx", ""},
		"a large ignored file":         {committed + "echo '*.db' >.gitignore; seq 400000 >dev.db", "echo x >dev.db", ""},
		"a file that is newly ignored": {committed + "mkdir notes; echo 1 >notes/n", "echo notes >.gitignore; echo 2 >notes/n; echo 3 >notes/m", ""},
		"read-only directories":        {committed + "chmod 555 d", "chmod 755 d; rm d/c; mkdir -p x/y; echo z >x/y/z; chmod 555 d x/y x; chmod 750 .", ""},
		"an edit of the same size":     {committed, "cp -p a $BASE/old; echo z >a; touch -r $BASE/old a", ""},
	} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			f := newFixture(t, c.project)
			f.roundTrip(c.agent, c.between)
			if points, err := f.Points(t.Context()); err != nil || len(points) != 3 {
				t.Errorf("got %d points, %v; want the run and two undos", len(points), err)
			}
		})
	}
}

func TestUndoBringsBackObjectsThatTheRunDestroyed(t *testing.T) {
	for _, agent := range []string{"rm -r n/.git/objects/*", `for o in n/.git/objects/??/*; do rm -f $o; echo junk >$o; done`} {
		f := newFixture(t, "mkdir n; cd n; "+committed)
		before := f.state()
		f.run(agent)
		f.undo()
		f.wantState("after "+agent, before)
	}
}

func TestAHugeFileInATrackedOnesPlaceIsNotRead(t *testing.T) {
	f := newFixture(t, committed)
	f.run("truncate -s 4T a")
	f.undo(Options{Force: true})
	f.want("cat a", "a\n")
}

func TestLargeFilesLeaveRoomForSmallOnes(t *testing.T) {
	f := newFixture(t, "for i in $(seq 20); do seq $i 1000 >large$i; echo $i >small$i; done")
	f.store.Limits.Small, f.store.Limits.Copies = 100, 20_000
	run := f.run("rm *")
	f.undo()
	f.want("ls small* | wc -l; ls large* | wc -l", "20\n3\n")
	if len(run.Notices) != 1 || !strings.Contains(run.Notices[0], "and 13 more: it saves at most 20 KiB") {
		t.Errorf("the notices are %q", run.Notices)
	}
}

func TestUndoWorksAcrossFilesystems(t *testing.T) {
	f := newFixture(t, committed+"git gc -q; echo 2 >a; git commit -qam 2")
	var err error
	if f.store.Dir, err = os.MkdirTemp("/dev/shm", "undo"); err != nil {
		testenv.Unavailable(t, "a second filesystem: %v", err)
	}
	defer os.RemoveAll(f.store.Dir)
	f.roundTrip("rm -rf .git a d", "")
	f.undo()

	// Objects that are too large to copy are read where they are.
	check(t, os.RemoveAll(f.store.Dir))
	f.store.Limits.Objects = 0
	f.roundTrip("rm -r a d", "")
}

func TestUndoReachesWhatTheWorkloadMadeUnreadable(t *testing.T) {
	f := newFixture(t, committed)
	before := f.state()
	f.run("echo 2 >d/c; echo 2 >d/new; chmod 0 d/c d/new d")
	f.want("stat -c %a d", "0\n")
	f.undo()
	f.wantState("after undo", before)
}

func TestUndoRefusesToOverwriteLaterWork(t *testing.T) {
	for name, c := range map[string]struct {
		agent, user string
		conflicts   []string
	}{
		"an edit":                    {"echo 2 >a; echo 2 >b", "echo mine >a", []string{"a"}},
		"a file in a deleted one's":  {"rm a", "echo mine >a", []string{"a"}},
		"a commit":                   {"echo 2 >a; git commit -qam 2", "git commit -qm mine --allow-empty", []string{"the index", "branch main"}},
		"a commit of what it staged": {"echo 2 >a; git add a", "git commit -qm mine", []string{"the index"}},
		"a stash":                    {"echo 2 >a; git stash -q", "echo 3 >b; git stash -q", []string{"the stash"}},
		"a checkout of its branch":   {"git branch x", "git switch -q x", []string{"branch x"}},
		"a file in its directory":    {"rm a; mkdir a", "echo mine >a/m", []string{"a/m"}},
		"a replaced parent":          {"rm d/c", "rmdir d; echo mine >d", []string{"d/"}},
		"a commit in its repository": {"git init -q n", "git -C n commit -qm mine --allow-empty", []string{"repository n/.git"}},
	} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			f := newFixture(t, committed)
			f.run(c.agent)
			f.sh(c.user)
			mine := f.state()
			f.refused(Options{}, c.conflicts...)
			f.undo(Options{Force: true})
			f.want("cat a d/c", "a\nc\n")
			f.undo()
			f.wantState("after undoing the forced undo", mine)
		})
	}
}

func TestUndoLeavesOtherWorkAlone(t *testing.T) {
	f := newFixture(t, committed)
	f.run("echo 2 >a; mkdir n; echo 2 >n/agent; git commit -qam 2; echo during >notes")
	f.sh("echo mine >b; echo mine >n/mine; git branch mine; git config a.b c")
	f.undo(Options{Keep: []string{"notes"}})
	f.want("cat a b n/* notes; git log --format=%s; git log -1 --format=%s mine; git config a.b", "a\nmine\nmine\nduring\nfirst\n2\nc\n")
}

func TestUndoLeavesOtherWorktreesAlone(t *testing.T) {
	const commitIn = "git commit -qm more --allow-empty"
	for _, link := range []string{"ln -s one ../root", ""} {
		f := newFixture(t, committed+"git worktree add -q ../one; git worktree add -q ../two; "+link)
		f.run(`for tree in project one two; do (cd ../$tree; echo 2 >a; git add a; ` + commitIn + "); done; git worktree add -q ../three")
		f.undo()
		want := map[bool]string{true: "a\n1\n2\n2\n", false: "2\n2\na\n1\n"}[link == ""] + "2\n2\n2\n2\n"
		f.want(`for tree in project one two three; do (cd ../$tree; cat a; git rev-list --count HEAD; git status -s); done`, want)
	}
}

func TestAWorktreeInAnIgnoredDirectoryStillWorksAfterUndo(t *testing.T) {
	f := newFixture(t, committed+"echo trees >>.gitignore")
	f.run("git worktree add -q seen; git worktree add -q trees/unseen; cd trees/unseen; git commit -qm theirs --allow-empty")
	f.undo()
	f.want("git branch --format='%(refname:short)'; git worktree list | wc -l; git -C trees/unseen log -1 --format=%s", "main\nunseen\n2\ntheirs\n")
}

func TestSharedRefsAreUndoneOnlyIfNoOtherWorktreeWasInUse(t *testing.T) {
	const agent, refs = "git commit -qm 2 --allow-empty; git tag agent\n", "git for-each-ref --format='%(refname:short) %(subject)' refs/heads refs/tags; git stash list | wc -l"
	f := newFixture(t, committed+"git worktree add -q ../root")
	f.run(agent)
	f.undo()
	f.want(refs, "main first\nroot first\n0\n")

	f.run(agent + "cd ../project; git switch -qc mine; git switch -q main; echo mine >a; git stash -q")
	if result := f.undo(); len(result.Left) != 3 {
		t.Errorf("left %q, want the branch, the stash and the tag", result.Left)
	}
	f.want(refs, "main first\nmine first\nroot first\nagent 2\n1\n")
}

func TestReftablesAreRestoredWhole(t *testing.T) {
	if help, _ := exec.Command("git", "init", "-h").CombinedOutput(); !strings.Contains(string(help), "ref-format") {
		testenv.RunsElsewhere(t, "test-newer-git", "this git has no reftable")
	}
	f := newFixture(t, strings.Replace(committed, "init", "init --ref-format=reftable", 1)+"git branch side; echo 2 >a; git stash -q")
	f.roundTrip("git stash clear; git branch -D side; git switch -qc new; echo 3 >b; git commit -qam 3; git pack-refs", "git status")
	f.sh("git branch mine")
	f.refused(Options{}, "the refs")
	f.undo(Options{Force: true})
	f.want("git branch; git stash list | wc -l; git status -s; git fsck --no-dangling", "* main\n  side\n1\n")

	f.sh("git worktree add -q ../other")
	f.run("git branch x; echo 4 >a; git -C ../other commit -qm theirs --allow-empty")
	f.refused(Options{}, "the refs")
	f.undo(Options{Keep: []string{".git"}})
	f.want("cat a; git log -1 --format=%s other", "a\ntheirs\n")
}

func TestIgnoredTreesAreNeverTouched(t *testing.T) {
	f := newFixture(t, committed+"printf 'cache*/\\ndata/\\n*.log\\n' >.gitignore; mkdir cache data; echo 1 >cache/x; echo 1 >data/x; echo 1 >run.log")
	f.run("echo 2 >cache/x; mv data moved; mkdir fresh; echo 2 >fresh/x; printf 'fresh\\n' >.gitignore; echo 2 >run.log")
	f.sh("echo 3 >run.log")
	result := f.undo()
	f.want("cat cache/x moved/x fresh/x run.log; head -1 .gitignore", "2\n1\n2\n3\ncache*/\n")
	var left []string
	for _, l := range result.Left {
		left = append(left, l.Path)
	}
	if !slices.Equal(left, []string{"data", "fresh", "moved", "run.log"}) || !slices.Equal(result.Ignored, []string{"cache/", "data/"}) {
		t.Errorf("left %q, and ignored %q", left, result.Ignored)
	}

	plain := newFixture(t, "echo out >.gitignore; mkdir out node_modules; echo 1 >out/x; echo 1 >node_modules/x; echo 1 >a")
	plain.run("echo 2 | tee out/x node_modules/x a")
	plain.undo()
	plain.want("cat out/x node_modules/x a", "2\n2\n1\n")
}

func TestARunThatDestroysWhatWasNotSavedCountsAndSaysSo(t *testing.T) {
	for agent, lost := range map[string]string{
		"git clean -qfdx": "data/ and huge.db",
		"echo x >huge.db": "huge.db",
		"rm data/*":       "data/",
		"mkdir new; rm -r data; mv new data; touch data/d":                        "data/",
		"echo 2 >data/d; touch data/e; mkdir out; rmdir empty; chmod 600 huge.db": "",
	} {
		f := newFixture(t, committed+"printf 'data/\\nout/\\nempty/\\n*.db\\n' >.gitignore; git add .; mkdir data empty; echo 1 >data/d; seq 9000 >huge.db")
		f.store.Limits.File = 20_000
		f.run("echo 2 >a")
		run := f.run(agent)
		if run.Lost != lost || run.Summary != "" || len(run.Notices) != 1 || !strings.Contains(run.Notices[0], "cannot restore huge.db") {
			t.Errorf("%s: lost %q and changed %q, after the notices %q", agent, run.Lost, run.Summary, run.Notices)
		}
		if result := f.undo(); List(result.Lost) != lost || (result.Undone.ID == run.ID) != (lost != "") {
			t.Errorf("%s: undid %s, and lost %q; the run is %s", agent, result.Undone.ID, result.Lost, run.ID)
		}
		f.want("cat a", map[bool]string{true: "a\n", false: "2\n"}[lost == ""])
	}
}

func TestAKeptPathMustNameOneThingThatWouldChange(t *testing.T) {
	f := newFixture(t, committed)
	f.run("echo 2 | tee a b d/b d/c d/e")
	for name, says := range map[string]string{"typo": "would change nothing there", "./a": "would change nothing there", "b": "write ./b", "../../x": "is not in"} {
		if _, err := f.Undo(t.Context(), "", Options{Dir: "d", Keep: []string{name}, Force: true}); err == nil || !strings.Contains(err.Error(), says) {
			t.Errorf("keeping %s: got %v, want %q", name, err, says)
		}
	}
	f.undo(Options{Dir: "d", Keep: []string{"a", "./b", "d/c", "e", ".git"}})
	f.want("cat a b d/b d/c d/e", "2\nb\n2\n2\n2\n")
}

func TestUndoWorksWithoutGit(t *testing.T) {
	f := newFixture(t, committed+"echo x >.gitignore")
	f.store.Git = ""
	f.roundTrip("echo 2 >a; git commit -qam 2; rm -r d", "")
}

func TestWhatExceedsALimitIsNamedAndNeverDestroyed(t *testing.T) {
	f := newFixture(t, committed+"seq 9000 >tracked; git add .; git commit -qm large; seq 9000 >huge; mkdir many; (cd many; touch $(seq 30))")
	f.store.Limits.File, f.store.Limits.Untracked = 20_000, 20
	run := f.run("rm tracked; echo 2 >huge; seq 9000 >made; rm many/1; seq 9000 >a")
	if text := strings.Join(run.Notices, "\n"); !strings.Contains(text, "cannot restore huge: it saves no file over 20 KiB") || !strings.Contains(text, "cannot restore many/") {
		t.Errorf("the notices are %q", text)
	}
	f.refused(Options{}, "a")
	f.undo(Options{Force: true})
	f.want("cat a huge; cat tracked made | wc -l; ls many | wc -l", "a\n2\n18000\n29\n")

	f.run("echo ignored >.gitignore; rm b; mkdir -p b/ignored; echo 1 >b/ignored/x")
	f.refused(Options{Force: true}, "b")
}

func TestUndoFollowsNoLinkOutOfTheProject(t *testing.T) {
	f := newFixture(t, committed+"(mkdir n; cd n; "+committed+"); mkdir ../outside; echo theirs | tee ../outside/c ../outside/main ../outside/a >/dev/null; git init -q ../other")
	before, look := f.state(), "cd $BASE; find outside other -printf '%p %m %s %T@\\n' | sort"
	outside := f.sh(look)
	f.run(`rm -r d a b n/.git/refs/heads n/.git/objects; ln -s ../outside d; ln -s ../outside/a a; ln ../outside/c b
		ln -s $BASE/outside n/.git/refs/heads; ln -s $BASE/outside n/.git/objects; echo $BASE/other/.git >n/.git/commondir
		echo "$(git rev-parse HEAD) refs/../../../../outside/packed" >n/.git/packed-refs; mkdir m; echo gitdir: $BASE/other/.git >m/.git`)
	f.undo()
	f.want("cat a b d/c n/.git/refs/heads/main | wc -l", "4\n")
	f.sh("rm -f n/.git/packed-refs")
	f.wantState("after undo", before)
	f.want(look, outside)

	// A git directory that does not point back is not the project's.
	planted := newFixture(t, "git init -q ../other; echo gitdir: $BASE/other/.git >.git")
	planted.run("git branch -m renamed; echo 1 >a")
	planted.undo()
	planted.want("git branch --show-current; ls", "renamed\n")
}

func TestUndoRunsNothingThatAWorkloadPlanted(t *testing.T) {
	const plant = `mkdir -p .git/hooks; printf '#!/bin/sh\ntouch $BASE/ran; cat' >evil; chmod +x evil; echo '* filter=e diff=e' >.gitattributes
		for hook in reference-transaction post-index-change post-checkout; do cp evil .git/hooks/$hook; done
		for key in core.fsmonitor filter.e.clean filter.e.smudge diff.e.textconv core.pager; do git config $key $PWD/evil; done
		mkdir f; mkfifo f/.gitignore; touch f/x a; echo 2 >b`
	f := newFixture(t, committed)
	f.run("git branch x; " + plant)
	f.run("rm b; rm .git/refs/heads/x")
	f.undo()
	f.want("test ! -e $BASE/ran; git diff </dev/null >/dev/null 2>&1; ls $BASE/ran | wc -l", "1\n")
}

func TestUndoChangesNothingWhileGitIsAtWorkOrACopyIsDamaged(t *testing.T) {
	f := newFixture(t, committed+"echo precious >new")
	f.run("rm new; echo 2 >a; git add a; touch .git/index.lock")
	for _, c := range []struct{ script, says string }{
		{"", "index.lock exists"},
		{"rm .git/index.lock; sed -i s/precious/PRECIOUS/ " + f.store.Dir + "/contents/*", "new cannot be restored: its saved copy is damaged"},
	} {
		f.sh(c.script)
		if _, err := f.Undo(t.Context(), "", Options{}); err == nil || !strings.Contains(err.Error(), c.says) {
			t.Fatalf("got %v, want %q", err, c.says)
		}
		f.want("cat a", "2\n")
	}
	f.undo(Options{Keep: []string{"new"}})
	f.want("git status -s", "")
}

func TestARunThatIsGoingOrOverlapsIsNotUndone(t *testing.T) {
	f := newFixture(t, committed)
	first := f.begin()
	f.run("echo 2 >a")
	if _, err := f.Undo(t.Context(), "", Options{Force: true}); err == nil || !strings.Contains(err.Error(), "still at work") {
		t.Fatalf("got %v", err)
	}
	check(t, first.End(t.Context()))
	f.refused(Options{})
	f.undo(Options{Force: true})
	f.want("cat a", "a\n")
}

func TestARunWhoseEndWasMissedIsJudgedByItsTime(t *testing.T) {
	f := newFixture(t, committed)
	run := f.begin()
	f.sh("echo 2 >a; rm d/c")
	run.Abandon()
	ended := time.Now()
	f.Watch = func(context.Context, string) (bool, time.Time) { return false, ended }
	// The kernel's clock for files moves in ticks.
	for info := os.FileInfo(nil); info == nil || !info.ModTime().After(ended); info, _ = os.Stat(f.Root + "/b") {
		f.sh("echo mine >b")
	}
	f.refused(Options{}, "b")
	f.undo(Options{Keep: []string{"b"}})
	f.want("cat a b d/c", "a\nmine\nc\n")
}

func TestOldPointsArePrunedWithTheirContent(t *testing.T) {
	f := newFixture(t, "")
	f.bounds.points = 3
	count := func(want int) {
		t.Helper()
		if points, err := f.Points(t.Context()); err != nil || len(points) != want {
			t.Fatalf("got %d points, %v; want %d", len(points), err, want)
		}
	}
	for _, version := range []string{"1", "2", "3", "4", "5"} {
		f.run("echo version" + version + " >a")
	}
	f.run("true")
	count(3)
	f.want("cat "+f.store.Dir+"/contents/* | sort", "version2\nversion3\nversion4\nversion5\n")
	f.bounds.bytes = 1
	f.run("echo version6 >a")
	count(2)
	f.undo()
	f.want("cat a", "version5\n")

	f.sh("cd " + f.store.Dir + "/..; mkdir -p old/points recent/points; touch -d '31 days ago' old/points")
	f.run("true")
	f.want("cd "+f.store.Dir+"/..; ls -d old recent 2>/dev/null || true", "recent\n")
}
