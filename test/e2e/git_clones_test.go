package e2e

import (
	"testing"

	"github.com/cordon/cordon/test/harness"
	"github.com/cordon/cordon/test/testenv"
)

// gitUpstreams makes "up", where "top" has the submodule "lib", which has "leaf".
const gitUpstreams = `mkdir up; (cd up; repo leaf; repo lib; repo top; repo extra
	git -C lib submodule -q add ../leaf leaf; git -C lib commit -qm leaf
	git -C top submodule -q add --name by/name "file://$PWD/lib" deps/lib; git -C top commit -qm lib)
`

// gitCloning begins a script that clones submodules in a sandbox.
const gitCloning = `export GIT_CONFIG_COUNT=1 GIT_CONFIG_KEY_0=protocol.file.allow GIT_CONFIG_VALUE_0=always
	export GIT_AUTHOR_NAME=A GIT_AUTHOR_EMAIL=a@a.test GIT_COMMITTER_NAME=A GIT_COMMITTER_EMAIL=a@a.test;`

// withUpstreams runs a script in a private sandbox that can clone from $up.
func (g gitShell) withUpstreams(script string, flags ...string) harness.Result {
	g.t.Helper()
	return g.inside(gitCloning+"up="+g.dir+"/up;"+script, append(flags, "--git", "private", "--mount", g.dir+"/up")...)
}

func TestSubmodulesClonedInsideWorkOnTheHost(t *testing.T) {
	harness.NativeOnly(t, harness.WritesHost)
	s := harness.Start(t)
	for _, c := range []struct{ name, layout, flags string }{
		{"plain", `git clone -q up/top w`, ""},
		{"linked worktree", `git clone -q up/top r; git -C r worktree add -q ../w`, ""},
		{"shallow", `git clone -q up/top w`, "--depth 1"},
	} {
		t.Run(c.name, func(t *testing.T) {
			g := newGitShell(t, s.Caller, gitUpstreams+c.layout)
			run := g.withUpstreams(`git submodule -q update --init --recursive ` + c.flags + `; git submodule -q add $up/extra extra
				(cd deps/lib/leaf;` + gitCommit + `; echo aside >> a; git stash -q); (cd extra;` + gitCommit + `); git add extra; git commit -qm extra`).
				WantCode(0).WantErr("deps/lib/leaf was cloned").WantNowhere("kept")
			g.host(g.advice(run, "git reset"))
			g.want("cd w; git submodule -q foreach --recursive '"+gitPrune+" git fsck'; git status --porcelain", "M deps/lib")
			g.host(g.advice(run, "submodule sync"))
			g.want("cd w; git -C deps/lib fetch -q; git -C deps/lib/leaf log -1 --format=%s; git -C extra status -sb", "work\n## main")
			g.host(g.advice(run, "stash apply"))
			g.want("tail -1 w/deps/lib/leaf/a;"+gitLeftovers, "aside")
			g.inside("git -C deps/lib/leaf log -1 --format=%s").WantOut("work\n").WantNowhere("supctl:")
		})
	}
	wantNoGitDirectories(t, s)
}

func TestSubmoduleClonedAgainAddsToTheHostsRepository(t *testing.T) {
	g := newGitShell(t, harness.Start(t).Caller, gitUpstreams+`git clone -q up/top w; cd w; git submodule -q update --init; git submodule -q deinit --all`)
	run := g.withUpstreams("git submodule -q update --init; cd deps/lib;" + gitCommit).WantCode(0).WantErr("1 new commit").WantNowhere("tags/")
	g.host(g.advice(run, "reset"))
	g.want("cd w; git status --porcelain; git -C deps/lib status --porcelain; git -C deps/lib log -1 --format=%s", "M deps/lib\nwork")
}

func TestHostObeysNothingOfASubmoduleClonedInside(t *testing.T) {
	g := newGitShell(t, harness.Start(t).Caller, gitUpstreams+`git clone -q up/top w; cd w; git submodule -q add ../extra extra`)
	g.withUpstreams(`git submodule -q update --init deps/lib; cd .git/modules; mkdir -p by/name/hooks extra/hooks
		printf '#!/bin/sh\ntouch %s/ran\n' `+g.dir+` > by/name/hooks/post-checkout; chmod +x by/name/hooks/*
		cp -r by/name extra/hooks/pre-commit; cp -r by/name outside; git config -f outside/config core.worktree ../../../../up
		git config -f by/name/config core.fsmonitor "touch `+g.dir+`/ran"; git config -f by/name/config remote.origin.url evil:x`).
		WantCode(0).WantErr("would lie inside the git directory modules/extra", "kept")
	g.want(`cd w; git status >/dev/null; git -C deps/lib checkout -q main; test ! -e ../ran; test ! -e .git/modules/extra/hooks/pre-commit
		git config -f .git/modules/outside/config --get-regexp worktree || git config -f .git/modules/by/name/config -l`,
		"cordon.worktree=../../../../deps/lib\ncore.bare=false\ncore.repositoryformatversion=0\nremote.origin.fetch=+refs/heads/*:refs/remotes/origin/*")
}

func TestSubmoduleClonedInACopyOnWriteWorkspaceKeepsItsCommits(t *testing.T) {
	g := newGitShell(t, harness.Start(t).Caller, gitUpstreams+`git clone -q up/top w`)
	g.withUpstreams("git submodule -q update --init; cd deps/lib; git checkout -q main;"+gitCommit, "--cow").WantCode(0).WantErr("was cloned")
	g.want("cd w; git status --porcelain; git submodule -q update --init; git -C deps/lib log -1 --format=%s main", "work")
}

func TestHostsGitWorksWhileASandboxHasClonedASubmodule(t *testing.T) {
	harness.NativeOnly(t, harness.WritesHost)
	g := newGitShell(t, harness.Start(t).Caller, gitUpstreams+`git clone -q up/top w`)
	box := g.launch("--git", "private", "--mount", g.dir+"/up")
	box.Sh(gitCloning + "git submodule -q update --init --recursive").OK()
	testenv.Eventually(t, "the host's git status to work", func() bool {
		return g.host("git -C w status >/dev/null 2>&1 && git -C w/deps/lib/leaf status >/dev/null 2>&1 && echo works || :") == "works"
	})
	g.export(box.ID).WantCode(0).WantErr("was cloned")
	g.want("git -C w status --porcelain", "")
	box.Sh(gitCloning + "cd deps/lib/leaf;" + gitCommit).OK()
	g.host(g.advice(box.Supctl("teardown"), "reset"))
	g.want("cd w/deps/lib/leaf; git status --porcelain; git log -1 --format=%s", "work")
}
