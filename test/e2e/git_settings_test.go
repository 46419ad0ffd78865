package e2e

import (
	"strings"
	"testing"

	"github.com/cordon/cordon/test/harness"
)

// ignoredFiles leaves files in the working directory for the user's settings to act on.
const ignoredFiles = `
touch x.secret x.other keep.secret; echo '!keep.secret' > .gitignore
`

const ignoreQuestions = `git status --porcelain; git clean -nd; git check-attr -a a`

func TestUsersIgnoreAndAttributesFilesApplyAsOnTheHost(t *testing.T) {
	s := harness.Start(t)
	const prelude = `repo w; mkdir -p home/.config/git; git config --global http.extraheader $url; git config --global alias.x status
		put() { printf '# %s\n*.secret\n' $url > "$1"; echo 'a marked' > "$2"; }
		echo '*.other' > home/.config/git/ignore; echo 'a other' > home/.config/git/attributes
		name() { put "$HOME/$1" "$HOME/$2"; i=$1 a=$2; shift 2; git config "$@" core.excludesFile "~/$i"; git config "$@" core.attributesFile "~/$a"; }
`
	for _, c := range []struct{ name, variable, script string }{
		{"usual places", "", `put home/.config/git/ignore home/.config/git/attributes`},
		{"XDG_CONFIG_HOME", "XDG_CONFIG_HOME=xdg", `mkdir -p xdg/git; put xdg/git/ignore xdg/git/attributes`},
		{"global config", "", `name one two --global`},
		{"GIT_CONFIG_GLOBAL", "GIT_CONFIG_GLOBAL=elsewhere", `name one two -f elsewhere`},
		{"include", "", `name one two -f home/more; git config --global include.path more`},
		{"include on a branch", "", `name one two -f home/more; git config --global includeIf.onbranch:ma*.path more`},
		{"include for a remote", "", `name one two -f home/more; git -C w remote add o https://a.test/r
			git config --global 'includeIf.hasconfig:remote.*.url:https://a.test/**.path' more`},
		{"repository's config", "", `git config --global core.excludesFile '~/.config/git/ignore'; cd w; name .gitignore_work .gitattributes_work --local`},
		{"files in the worktree", "", `cd w; put i t; git config core.excludesFile i; git config core.attributesFile t`},
		{"links to dotfiles", "", `repo home/dots; name dots/gitignore dots/gitattributes -f home/dots/config; ln -sf dots/config home/.gitconfig`},
	} {
		t.Run(c.name, func(t *testing.T) {
			g := newGitUser(t, s.Caller, prelude+c.script)
			if name, value, ok := strings.Cut(c.variable, "="); ok {
				g.Caller = g.Env(name + "=" + g.dir + "/" + value)
			}
			want := g.host("cd w" + ignoredFiles + ignoreQuestions)
			if strings.Contains(want, "x.secret") || !strings.Contains(want, "x.other") || !strings.HasSuffix(want, "a: marked: set") {
				t.Fatalf("the settings do not work on the host:\n%s", want)
			}
			for _, mode := range []string{"readonly", "private", "shared"} {
				g.inside(ignoreQuestions+`; git config alias.x || grep -rsF `+gitToken+` ~ /run/cordon/git || :`, "--git", mode).WantOut(want + "\n").WantNowhere("supctl:")
			}
		})
	}
}

func TestIgnoredFileIsNeitherCommittedNorCleanedInAnyRepository(t *testing.T) {
	g := newGitUser(t, harness.Start(t).Caller, gitSubmodules+`repo nested; repo work/own; mkdir -p ~/.config/git; echo '*.secret' > ~/.config/git/ignore
		printf '*.secret\n*.own\n' > ~/own; git config -f ~/work core.excludesFile '~/own'; git config --global includeIf.gitdir:work/.path work
		for d in . deps/lib deps/lib/leaf nested work/own; do touch $d/x.secret; done; touch work/own/x.own`)
	const each = `for d in $dirs; do (cd $d; touch junk; git clean -fdq; git add -An 2>&1 | grep 'x\.' || :; ls x.* junk 2>/dev/null | xargs); done`
	const nested = "x.secret\nx.own x.secret\n"
	for _, mode := range []string{"private", "shared"} {
		g.inside(`dirs='. deps/lib deps/lib/leaf nested work/own';`+each, "--git", mode).WantOut("x.secret\nx.secret\nx.secret\n" + nested)
	}
	g.inside(`git clean -fdq; ls x.*`).WantOut("x.secret\n")
	g.inside(`dirs='nested work/own';`+each, "--git", "hidden").WantOut(nested)
	g.host("rm -rf w/.git")
	g.inside(`dirs='nested work/own';` + each + `; git config --global user.name A; git init -q ~/new; git -C ~/new check-ignore y.secret`).WantOut(nested + "y.secret\n")
	g.inside(`dirs='nested work/own';`+each, "--env", "HOME=/tmp").WantOut(nested)
	g.Sh(`dirs=/m;`+each, "--mount", g.dir+"/w/nested:/m:rw").WantOut("x.secret\n")
}

func TestGitSettingsApplyThroughEveryEntry(t *testing.T) {
	g := newGitUser(t, harness.Start(t).Caller, `repo w; echo '*.secret' > ~/mine; git config --global core.excludesFile '~/mine'`)
	const question = "git check-ignore x.secret"
	if got := startMCP(t, g.Caller, nil, "--workspace", "w", "--tool", "exec=allow").sh(t, "", question); got != "exit code 0" {
		t.Errorf("through MCP: %q", got)
	}
	g.Supctl("schedule", "add", "job", "--cron", "0 0 1 1 *", "--workspace", "w", "--", "sh", "-c", question).OK()
	g.Env("HOME=/").Supctl("schedule", "run", "job").WantOut("x.secret\n")
}

func TestWorkloadCannotSteerALaunchToTheUsersFiles(t *testing.T) {
	s := harness.Start(t)
	const dotfiles = `repo home/dots; git config --global core.excludesFile '~/dots/list'; git config --global include.path dots/config; `
	for name, plant := range map[string]string{
		"repository's config":       `git -C w config core.excludesFile '~/.netrc'; git -C w config core.attributesFile ../home/.netrc`,
		"its include":               `git config -f w/more core.excludesFile '~/.netrc'; git -C w config include.path ../more`,
		"link in the workspace":     `ln -s ~/.netrc w/ignore; git -C w config core.excludesFile ignore`,
		"the real git directory":    `git -C w config core.excludesFile .git/config`,
		"nested repository":         `git init -q w/n; git -C w/n config core.excludesFile '~/.netrc'`,
		"included workspace file":   `git config -f w/more core.excludesFile '~/.netrc'; git config --global include.path ../w/more`,
		"config among the dotfiles": dotfiles + `git config -f ~/dots/config core.excludesFile '~/.netrc'`,
		"link among the dotfiles":   dotfiles + `ln -s ../.netrc ~/dots/list`,
	} {
		t.Run(name, func(t *testing.T) {
			g := newGitUser(t, s.Caller, `repo w; echo $url > ~/.netrc;`+plant)
			g.inside(gitSearch).WantOut("none\n").WantErr("a workload could have chosen that path")
		})
	}
	g := newGitUser(t, s.Caller, `repo w; echo x.secret > ~/list; git -C w config core.excludesFile '~/list'`)
	g.inside("git check-ignore x.secret", "--mount", g.dir+"/home/list:/list").WantOut("x.secret\n")

	g.host(`cd w; echo $url > hidden-ignore; git config core.excludesFile hidden-ignore`)
	g.inside(gitSearch, "--hide", "hidden-ignore").WantOut("none\n")

	g.host(`git -C w config --unset core.excludesFile; git config --global core.excludesFile '~/list'`)
	g.inside("git check-ignore x.secret").OK()
	s.Reload("shared_roots: [" + g.dir + "/w]")
	g.inside("git check-ignore x.secret").WantCode(1)
}

func TestUsersSafeDirectoryIsHonoured(t *testing.T) {
	s := harness.Start(t)
	theirs := newGitShell(t, s.As(harness.Bob), `repo w; git -C w config safe.directory '*'; chmod -R a+rX .`).dir + "/w"
	g := newGitUser(t, s.Caller, "git config --global safe.directory /another/place")
	log := func(flags ...string) harness.Result {
		return g.Sh("git log -1 --format=%s; ! git config --global --includes --get-all safe.directory | grep another", append(flags, "--workspace", theirs+":/there")...)
	}
	log().WantOut("").WantErr("dubious ownership")
	g.host("git config --global --add safe.directory " + theirs)
	log().WantOut("second\n")
	log("--git", "shared").WantOut("second\n")
	g.host("git config --global --add safe.directory ''")
	log().WantOut("").WantErr("dubious ownership")
}

func TestRepositoryMadeInsideHasAnAuthor(t *testing.T) {
	g := newGitShell(t, harness.Start(t).Caller, `repo w`)
	g.inside(`git clone -q . /tmp/c; cd /tmp/c; git commit -q --allow-empty -m one
		git config --global user.name Agent; git commit -q --allow-empty -m two; git log -2 --format=%an`, "--git", "private").
		WantOut("Agent\nCordon sandbox\n")
}
