package e2e

import (
	"testing"

	"github.com/cordon/cordon/test/harness"
)

// asAuthor lets git commit in a repository that has no author of its own.
const asAuthor = `export GIT_AUTHOR_NAME=A GIT_AUTHOR_EMAIL=a@a.test GIT_COMMITTER_NAME=A GIT_COMMITTER_EMAIL=a@a.test;`

func TestHostsGitRunsNothingThatAWorkloadPlanted(t *testing.T) {
	s := harness.Start(t)
	const (
		monitor = `git config core.fsmonitor "touch $M; false"`
		hook    = `hook() { mkdir -p "$(dirname "$1")"; printf '#!/bin/sh\ntouch %s\n' "$M" >>"$1"; chmod +x "$1"; };`
		setting = `setting() { printf '[core]\n\tfsmonitor = "touch %s; false"\n' "$M" >>"$1"; };`
	)
	for name, c := range map[string]struct{ start, plant, where, flags string }{
		"a plain directory": {start: `mkdir w`, plant: `git init -q;` + monitor},
		"a subdirectory":    {start: `repo w`, plant: `cd d; git init -q;` + monitor, where: "d"},
		"among packages":    {start: `mkdir w`, plant: `git init -q node_modules/p; cd node_modules/p;` + monitor, where: "node_modules/p"},
		"a submodule that is not fetched": {
			start: `repo lib; repo up; git -C up submodule -q add ../lib lib; git -C up commit -qm lib; git clone -q up w`,
			plant: `cd lib; git init -q; touch f; git add f; git commit -qm f;` + monitor,
		},
		"a nested hook":      {start: `mkdir w; repo w/n`, plant: `hook n/.git/hooks/pre-commit`, where: "n"},
		"a disabled hook":    {start: `mkdir w; repo w/n; echo "touch $PWD/M" >w/n/.git/hooks/pre-commit`, plant: `chmod +x n/.git/hooks/pre-commit`, where: "n"},
		"the shared mode":    {start: `repo w`, plant: monitor + `; hook .git/hooks/pre-commit`, flags: "--git=shared"},
		"hooksPath":          {start: `repo w; git -C w config core.hooksPath tools/git`, plant: `hook tools/git/pre-commit`},
		"a hidden hooksPath": {start: `repo w; git -C w config core.hooksPath tools/git`, plant: `hook tools/git/pre-commit`, flags: "--git=hidden"},
		"a nested hooksPath": {start: `mkdir -p w/a/b; repo w/a/b/n; git -C w/a/b/n config core.hooksPath h`, plant: `hook a/b/n/h/pre-commit`, where: "a/b/n"},
		"a hook's target":    {start: `repo w; ln -s ../../d/check w/.git/hooks/pre-commit`, plant: `hook d/check`},
		"a moved hooksPath":  {start: `repo w; git -C w config core.hooksPath tools/git`, plant: `hook x/git/pre-commit; mv x tools`},
		"an include":         {start: `repo w; git -C w config include.path ../d/settings`, plant: `setting d/settings`},
		"a nested include":   {start: `mkdir w; repo w/n; git -C w/n config include.path ../settings`, plant: `setting n/settings`, where: "n"},
		"a monitor's script": {start: `repo w; git -C w config core.fsmonitor d/monitor`, plant: `hook d/monitor`},
		"a repository under another name": {
			start: `mkdir w`, plant: `git init -q --separate-git-dir store n; setting store/config`, where: "n",
		},
		"a config that came first": {
			start: `mkdir w`, where: "n",
			plant: `mkdir -p store/refs n; setting store/config; echo 'ref: refs/heads/m' >store/HEAD; echo 'gitdir: ../store' >n/.git; mkdir store/objects || true`,
		},
		"a config that is still open": {
			start: `mkdir w`, where: "n",
			plant: `mkdir -p store/refs n; exec 3>store/config; echo 'ref: refs/heads/m' >store/HEAD; echo 'gitdir: ../store' >n/.git; mkdir store/objects; setting /dev/fd/3`,
		},
		"a repository that is moved in": {start: `mkdir w`, plant: `git init -q /tmp/r; cd /tmp/r;` + monitor + `; cd "$OLDPWD"; mv /tmp/r n`, where: "n"},
	} {
		t.Run(name, func(t *testing.T) {
			for _, guard := range []string{"--unguarded", "--unguarded=false"} {
				g := newGitShell(t, s.Caller, c.start)
				flags := []string{guard, "--env", "M=" + g.dir + "/M"}
				if c.flags != "" {
					flags = append(flags, c.flags)
				}
				g.inside(asAuthor+hook+setting+c.plant, flags...).WantCode(0)
				g.host("cd w/" + c.where + "; git status || true; git commit --allow-empty -m probe || true")
				if ran := harness.Exists(g.dir + "/M"); ran != (guard == "--unguarded") {
					t.Errorf("with %s, that the host ran it is %v", guard, ran)
				}
			}
		})
	}
}

func TestRepositoriesThatAWorkloadMakesWorkOnTheHost(t *testing.T) {
	s := harness.Start(t)
	g := newGitShell(t, s.Caller, `mkdir w; repo lib; repo up; git -C up submodule -q add "$PWD/lib" lib; git -C up commit -qm lib`)
	g.inside(asAuthor+`git init -q -b main new; (cd new; echo 1 >f; git add f; git commit -qm one; git config user.name Ann; git remote add origin https://a.test/r
			git worktree add -q ../linked)
		git -c protocol.file.allow=always clone -q --recurse-submodules `+g.dir+`/up cloned; git clone -q --bare cloned bare.git
		git init -q gone; rm -rf gone; mv new/.git new/aside; mv new/aside new/.git; cp -r cloned copied; mv copied moved`,
		"--mount", g.dir+"/up", "--mount", g.dir+"/lib").WantCode(0).WantNowhere("held")
	g.want(`cd w; ls; for r in new linked cloned cloned/lib moved moved/lib; do git -C $r status --porcelain; git -C $r log -1 --format=%s; done
		git -C bare.git log -1 --format=%s; git -C new config user.name; git -C new remote get-url origin; git -C cloned pull -q`,
		"bare.git\ncloned\nlinked\nmoved\nnew\none\none\nlib\nsecond\nlib\nsecond\nlib\nAnn\nhttps://a.test/r")
	wantNoChangeSets(t, s)

	// A setting that is held works inside, and the repository goes on working outside.
	g.inside(`cd new; git config alias.hi '!echo hi'; git hi`).WantOut("hi\n").WantErr("new/.git/config")
	g.want("git -C w/new config alias.hi || git -C w/new config user.name", "Ann")
}

func TestCloneOfTheWorkspacesOwnRepositoryWorksOnBothSides(t *testing.T) {
	s := harness.Start(t)
	for _, flags := range [][]string{nil, {"--git", "private"}, {"--workspace", "w:/src"}} {
		g := newGitShell(t, s.Caller, `repo w`)
		g.inside(`git clone -q . sub/clone; git -C sub/clone log --format=%s; git -C sub/clone status -s`, flags...).WantOut("second\nfirst of w\n").WantNowhere("error")
		g.want(`cd w/sub/clone; git fsck 2>&1; git log -1 --format=%s`, "second")
	}
}

func TestCheckoutOfBranchesThatChangeObeyedFilesWorks(t *testing.T) {
	s := harness.Start(t)
	g := newGitShell(t, s.Caller, `repo w; cd w; git branch bare; mkdir .vscode; echo main | tee .vscode/settings.json >.envrc; git add .; git commit -qm main
		git checkout -qb other; echo other | tee .vscode/settings.json >.vscode/tasks.json; git add .; git commit -qm other; git checkout -q main`)
	before := g.host(treeOfW)
	const visit = `visit() { git checkout -q $1; git status --porcelain; echo $1: $(ls -A) $(cat .vscode/* 2>/dev/null); };`
	g.inside(visit+`visit other; visit bare; visit other; visit bare; visit main`, "--git", "private").WantCode(0).WantNowhere("held").WantOut(
		"other: .envrc .git .vscode a d other other\nbare: .git a d\nother: .envrc .git .vscode a d other other\nbare: .git a d\nmain: .envrc .git .vscode a d main\n")
	g.want(treeOfW, before)

	// Git compares inodes and times, which must not change behind its back.
	g.inside(`git checkout -q bare; git checkout -q main; git cherry-pick other >/dev/null; git revert --no-edit HEAD >/dev/null; sleep 0.5; git diff-index --quiet HEAD
		git checkout -q other; git rebase -q --force-rebase main; git checkout -q main; git diff-index --quiet HEAD`, "--git", "private").WantCode(0).WantNowhere("held back")

	// As claude --worktree does.
	g.inside(`git worktree add -q .claude/worktrees/x other; cd .claude/worktrees/x; echo fix >>a; git commit -qam fix; git status --porcelain; cat .envrc`, "--git", "private").
		WantCode(0).WantOut("main\n").WantErr("1 new commit arrived")
	g.want("tail -1 w/.claude/worktrees/x/a", "fix")
}
