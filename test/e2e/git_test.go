package e2e

import (
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"testing"

	cordonv1 "github.com/cordon/cordon/gen/cordon/v1"
	"github.com/cordon/cordon/test/harness"
	"github.com/cordon/cordon/test/testenv"
)

const gitToken = "ghp_s3cr3t"

// gitPrelude begins every script that runs git on the host. repo makes a
// repository with two commits, a tag, and a token wherever git keeps one.
const gitPrelude = `set -e
export GIT_AUTHOR_NAME=Host GIT_AUTHOR_EMAIL=host@a.test GIT_COMMITTER_NAME=Host GIT_COMMITTER_EMAIL=host@a.test
export GIT_ADVICE=0 GIT_CONFIG_COUNT=1 GIT_CONFIG_KEY_0=protocol.file.allow GIT_CONFIG_VALUE_0=always
url=https://x:` + gitToken + `@a.test/r
secrets() (
	cd "$1"
	git config remote.up.pushurl $url
	git config user.signingkey $url
	git update-ref --create-reflog -m "pull $url" refs/heads/logged HEAD
	echo "$(git rev-parse HEAD)		branch 'main' of $url" > "$(git rev-parse --git-path FETCH_HEAD)"
	mkdir -p "$(git rev-parse --git-path hooks)"
	echo "curl $url" > "$(git rev-parse --git-path hooks)/pre-push"
)
repo() (
	dir=$1; shift
	git init -q -b main "$@" "$dir"
	cd "$dir"
	mkdir d; echo one > a; echo deep > d/b; git add .; git commit -qm "first of ${dir##*/}"
	git tag -am release v1
	echo two >> a; git commit -qam second
	secrets .
)
`

// gitShell is a directory of a caller's, in which scripts run outside any sandbox.
type gitShell struct {
	harness.Caller
	t   *testing.T
	dir string
}

func newGitShell(t *testing.T, c harness.Caller, script string) gitShell {
	t.Helper()
	dir := c.T(t).TempDir()
	g := gitShell{c.T(t).In(dir), t, dir}
	g.host(script)
	return g
}

func (g gitShell) host(script string) string {
	g.t.Helper()
	return g.Host("sh", "-c", gitPrelude+script).OK()
}

// inside runs a script in a sandbox whose workspace is the directory "w".
func (g gitShell) inside(script string, flags ...string) harness.Result {
	g.t.Helper()
	return g.Sh("set -e\n"+script, append([]string{"--workspace", "w"}, flags...)...)
}

func (g gitShell) launch(flags ...string) harness.Sandbox {
	g.t.Helper()
	return g.Launch(append([]string{"--workspace", "w"}, flags...)...)
}

func (g gitShell) want(script, want string) {
	g.t.Helper()
	if got := g.host(script); got != want {
		g.t.Fatalf("on the host, %s printed\n%s\nwant\n%s", script, got, want)
	}
}

// gitLayout makes a worktree at "w".
type gitLayout struct{ name, script string }

func gitLayouts() []gitLayout {
	return []gitLayout{
		{"plain", `repo w`},
		{"packed refs", `repo w; git -C w gc -q; git -C w commit -q --allow-empty -m loose`},
		{"SHA-256", `repo w --object-format=sha256`},
		{"detached", `repo w; git -C w checkout -q --detach`},
		{"linked worktree", `repo r; git -C r worktree add -q ../w -b side v1`},
		{"worktree of a bare repository", `repo r; git clone -q --bare r b; git -C b worktree add -q ../w main; secrets w`},
		{"a submodule as the workspace", `repo s; repo r; git -C r submodule -q add ../s s; secrets r/s; ln -s r/s w`},
		{"separate git directory", `repo w --separate-git-dir "$PWD/g"; git -C w config core.worktree "$PWD/w"`},
		{"split index", `repo w; git -C w config core.splitIndex true; git -C w update-index --split-index`},
		{"shallow", `repo r; git clone -q --depth 1 "file://$PWD/r" w; secrets w`},
		{"sparse", `repo w; git -C w sparse-checkout set --sparse-index other`},
		{"excludes and line ends", `repo w; cd w; echo junk >> .git/info/exclude; touch junk
			git config core.filemode false; chmod +x d/b; git config core.autocrlf true; rm d/b; git checkout -q d/b; chmod +x d/b`},
		{"reftable", `repo r --ref-format=reftable; cd r
			seq 900 | sed "s|.*|create refs/tags/many/& HEAD|" | git update-ref --stdin; git tag -d many/7 >/dev/null; git worktree add -q ../w`},
		{"reftable and SHA-256", `repo w --ref-format=reftable --object-format=sha256`},
	}
}

func eachGitLayout(t *testing.T, check func(gitShell)) {
	s := harness.Start(t)
	for _, layout := range gitLayouts() {
		t.Run(layout.name, func(t *testing.T) {
			caller := s.Caller
			if strings.Contains(layout.script, "--ref-format") && exec.Command("git", "init", "--ref-format=reftable", t.TempDir()).Run() != nil {
				caller = startWithNewerGit(t)
			}
			check(newGitShell(t, caller, layout.script))
		})
	}
}

// startWithNewerGit starts a supervisor and returns a caller that both use the git
// that make test puts in .cache/git. Sandboxes keep the system's git.
func startWithNewerGit(t *testing.T) harness.Caller {
	t.Helper()
	// That git is built to run from here, which is also a place where the supervisor accepts one.
	const prefix = "/opt/git"
	source := harness.Checkout(t, ".cache/git")
	if !harness.Exists(source + "/bin/git") {
		testenv.Unavailable(t, "reftable needs git 2.45; make test installs one if there is micromamba")
	}
	hostDir(t, "/opt")
	harness.Bind(t, harness.Root, source, prefix)
	// Only git is put on PATH, not the perl and curl that come with it.
	harness.Symlink(t, harness.Root, prefix+"/bin/git", "/opt/bin/git")
	path := "/opt/bin:" + os.Getenv("PATH")
	return harness.Start(t, harness.Environment("PATH="+path)).Env("PATH=" + filepath.Dir(harness.Binary(t, "supctl")) + ":" + path)
}

const (
	gitQuestions = `git rev-parse --abbrev-ref HEAD; git status --porcelain; git diff; git diff --cached; git log --format='%H %s'; git blame -s HEAD -- a
		git for-each-ref; git describe --always`
	gitSearch = `grep -rlF ` + gitToken + ` /workspace/ /run/cordon/git 2>/dev/null || echo none`
)

func TestGitAnswersAsOnTheHostWithoutItsSecrets(t *testing.T) {
	eachGitLayout(t, func(g gitShell) {
		want := g.host(`cd w; echo staged > s; git add s 2>/dev/null; echo three >> a; touch untracked; ` + gitQuestions)
		g.host(`grep -rqF ` + gitToken + ` "$(git -C w rev-parse --path-format=absolute --git-common-dir)"`)
		for _, mode := range []string{"readonly", "private"} {
			g.inside(gitQuestions, "--git", mode).WantOut(want + "\n").WantNowhere("supctl:")
			g.inside(`git config remote.up.pushurl; git reflog; `+gitSearch, "--git", mode).WantOut("https://a.test/r\nnone\n")
		}
	})
}

func TestGitIsReadOnlyByDefault(t *testing.T) {
	g := newGitShell(t, harness.Start(t).Caller, `repo w`)
	for _, script := range []string{"git config core.fsmonitor evil", "git branch new", "echo x > a; git add a", "touch /run/cordon/git/dirs/0/x"} {
		g.inside(script).WantFailure().WantErr("Read-only file system")
		g.inside(script, "--git", "private").OK()
	}
	for _, mode := range []string{"readonly", "private", "hidden"} {
		g.inside("mv .git aside", "--git", mode).WantFailure()
	}
	g.inside("touch /run/cordon/git/objects/0/x", "--git", "private").WantFailure().WantErr("Read-only file system")
	g.inside("git config user.name").WantFailure()
}

func TestHiddenGitIsEmptyAndSharedGitIsAWaiver(t *testing.T) {
	g := newGitShell(t, harness.Start(t).Caller, `repo w; repo w/inner; git -C w submodule -q add ./inner inner`)
	g.inside("ls -A .git; ls -A inner/.git; "+gitSearch, "--git", "hidden").WantOut("none\n")
	box := g.launch("--git", "shared")
	box.Sh("git config remote.up.pushurl; git branch made").WantOutHas(gitToken)
	g.host("git -C w rev-parse --verify made")
	if waivers := box.Inspect().Isolation.GetWaivers(); len(waivers) != 1 || waivers[0].GetField() != "workspace.git" {
		t.Errorf("the waivers are %v", waivers)
	}
}

func TestWorkspaceThatIsNoRepositoryGetsNoPlaceholder(t *testing.T) {
	harness.NativeOnly(t, harness.WritesHost)
	g := newGitShell(t, harness.Start(t).Caller, `mkdir w`)
	g.inside("ls -A").WantOut("").WantNowhere("supctl:")
	g.inside("ls -A", "--git", "private").WantOut("").WantErr("a repository that the sandbox makes there is written like any other files").WantNowhere("no commits")
	g.inside("ls -A", "--git", "sync", "--cow").WantOut("").WantErr("no commits will be handed back")
	g.want("ls -A w", "")
	g.inside("git init -q -b main; git status --porcelain").WantOut("")
}

func TestRepositoryWithoutCommitsWorks(t *testing.T) {
	g := newGitShell(t, harness.Start(t).Caller, `git init -q -b trunk w; touch w/a`)
	g.inside("git status --porcelain -b").WantOut("## No commits yet on trunk\n?? a\n")
	g.inside("git add a; git commit -qm root", "--git", "private").WantCode(0).WantErr("1 new commit")
	g.want("git -C w log --all --format=%s", "root")
}

func TestHostMayMaintainItsRepositoryWhileASandboxRuns(t *testing.T) {
	g := newGitShell(t, harness.Start(t).Caller, `repo r; git -C r worktree add -q ../w; repo s; git -C w submodule -q add ../s s`)
	for _, mode := range []string{"readonly", "private"} {
		box := g.launch("--git", mode)
		before := box.Sh(gitQuestions).OK()
		g.host(`cd w; git config http.extraheader $url; git pack-refs --all; git gc -q --prune=now; git -C s gc -q
			git update-index --really-refresh; git worktree repair; git submodule -q absorbgitdirs; git submodule -q update`)
		box.Sh(gitQuestions + ";" + gitSearch).WantOut(before + "\nnone\n")
		if report := box.Inspect().Isolation; report.GetStatus() != cordonv1.IsolationStatus_ISOLATION_STATUS_SANDBOXED {
			t.Errorf("%s: %v", mode, report)
		}
	}
}

const gitSubmodules = `repo leaf; repo lib; git -C lib submodule -q add ../leaf leaf; git -C lib commit -qm leaf
	repo w; cd w; git submodule -q add --name by/name ../lib deps/lib; git submodule -q update --init --recursive
	repo embedded; git submodule -q add ./embedded embedded; git commit -qm submodules
	secrets deps/lib; secrets deps/lib/leaf
`

func TestSubmodulesWorkWithoutTheirSecrets(t *testing.T) {
	g := newGitShell(t, harness.Start(t).Caller, gitSubmodules+`echo more >> deps/lib/leaf/a`)
	const questions = `git status --porcelain=v2; git submodule status --recursive; git submodule -q foreach --recursive git log --format=%s`
	want := g.host("cd w; " + questions)
	for _, mode := range []string{"readonly", "private"} {
		g.inside(questions+";"+gitSearch, "--git", mode).WantOut(want + "\nnone\n")
	}
	g.inside(gitSearch, "--git", "hidden").WantOut("none\n")
	g.inside(gitSearch, "--git", "shared").WantOutHas("embedded/.git/config", ".git/modules/by/name/config")
}

func TestSubmodulesGitCannotBeReplaced(t *testing.T) {
	harness.NativeOnly(t, harness.WritesHost)
	g := newGitShell(t, harness.Start(t).Caller, gitSubmodules)
	// An earlier workload has taken them out of .gitmodules.
	g.inside(": > .gitmodules; : > deps/lib/.gitmodules").OK()
	const attempts = `for try in 'echo >> deps/lib/.git' 'echo >> deps/lib/leaf/.git' 'mv deps/lib/.git x && mv x deps/lib/.git' \
		'mv deps/lib x && mv x deps/lib' 'mv deps x && mv x deps' 'mv embedded x && mv x embedded'; do
		if sh -c "$try" 2>/dev/null; then printf y; else printf n; fi; done; touch deps/lib/file`
	for _, mode := range []string{"readonly", "private", "hidden"} {
		g.inside(attempts, "--git", mode).WantOut("nnnnnn")
	}
	g.inside(attempts, "--git", "shared").WantOut("yyyyyy")
}

func TestLaunchFailsIfASubmoduleCannotBeCovered(t *testing.T) {
	harness.NativeOnly(t, harness.WritesHost)
	g := newGitShell(t, harness.Start(t).Caller, gitSubmodules)
	g.inside("chmod 0 deps").OK()
	g.inside("chmod 755 deps; echo >> deps/lib/.git").WantCode(125).WantErr("deps/lib/.git: permission denied")
	g.inside("true", "--hide", "deps").OK()
}

func TestSubmodulesBeyondTheLimitAreShadowed(t *testing.T) {
	g := newGitShell(t, harness.Start(t).Caller, `repo s --template=; repo w; cd w
		for i in $(seq 100 229); do cp -r ../s $i; printf '[submodule "%s"]\npath = %s\n' $i $i; done > .gitmodules`)
	g.inside("git -C 100 log -1 --format=%s; ls -A 229/.git;"+gitSearch, "--broker", "unix:"+g.dir+"/broker.sock").
		WantOut("second\nnone\n").WantErr("too many submodules")
}

func TestHiddenSubmoduleKeepsItsHistoryHidden(t *testing.T) {
	g := newGitShell(t, harness.Start(t).Caller, gitSubmodules)
	const search = `for d in /run/cordon/git/dirs/*; do git --git-dir $d log --format=%s; done | grep first | sort`
	g.inside(search).WantOut("first of embedded\nfirst of leaf\nfirst of lib\nfirst of w\n")
	g.inside("git status --porcelain;"+search, "--hide", "deps/lib").WantOut("first of embedded\nfirst of w\n")
}

func TestBrokenSubmoduleIsShadowedAndTheRestWorks(t *testing.T) {
	g := newGitShell(t, harness.Start(t).Caller, gitSubmodules+`echo '[broken' >> embedded/.git/config; echo x >> a`)
	g.inside("git status --porcelain;"+gitSearch).WantOut(" M a\nnone\n").WantErr("embedded/.git is shadowed", "config: line")
}

func TestPlantedGitLeadsNowhere(t *testing.T) {
	s := harness.Start(t)
	for _, c := range []struct{ name, plant, notice string }{
		{"pointer", `echo "gitdir: $other/.git" > .git`, "does not point back"},
		{"pointer to another worktree", `cp ../linked/.git .git`, "does not point back"},
		{"pointer with its own back pointer", `mkdir -p worktrees/x; cp $other/.git/HEAD worktrees/x; echo "gitdir: worktrees/x" > .git
			echo "$PWD/.git" > worktrees/x/gitdir; echo $other/.git > worktrees/x/commondir`, "not among the worktrees"},
		{"pointer through a link", `ln -s $other/.git g; echo "gitdir: g" > .git`, "symbolic link"},
		{"link", `ln -s $other/.git .git`, "symbolic link"},
		{"commondir", `git init -q; echo $other/.git > .git/commondir`, "commondir"},
		{"linked objects", `cp -r $other/.git .; rm -r .git/objects; ln -s $other/.git/objects .git`, "objects"},
		{"linked index", `git init -q; ln -s $other/.git/config .git/index`, "index is a symbolic link"},
		{"linked exclude", `git init -q; ln -sf $other/.git/config .git/info/exclude`, "exclude is a symbolic link"},
		{"linked refs", `git init -q; rm -r .git/refs; ln -s $other/.git/refs .git`, "refs"},
		{"alternates", `git init -q; echo $other/.git/objects > .git/objects/info/alternates`, "if that is expected, add --mount"},
		{"include", `git init -q; git config include.path $other/.git/config; git config core.eol $url`, ""},
		{"FIFO", `mkfifo .git`, "not a regular file"},
		{"FIFO for a config", `git init -q; rm .git/config; mkfifo .git/config`, "not a regular file"},
		{"huge index", `git init -q; truncate -s 100G .git/index`, "over the limit"},
		{"unknown extension", `git init -q; git config core.repositoryformatversion 1; git config extensions.future 1`, "extensions.future"},
		{"empty directory", `mkdir .git`, "no HEAD"},
		{"git directory under another name", `cp -r $other/.git .bare; rm -r .bare/objects/*; echo "gitdir: .bare" > .git`, "does not point back"},
	} {
		t.Run(c.name, func(t *testing.T) {
			g := newGitShell(t, s.Caller, `repo other; git -C other worktree add -q ../linked; other=$PWD/other; mkdir w; cd w; `+c.plant)
			commit := g.host("git -C other rev-parse HEAD")
			for _, mode := range []string{"readonly", "private"} {
				g.inside("git cat-file -t "+commit+" 2>/dev/null || :;"+gitSearch, "--git", mode).WantOut("none\n").WantErr(c.notice)
			}
		})
	}
}

func TestAlternatesNeedAGrantOfTheirOwn(t *testing.T) {
	g := newGitShell(t, harness.Start(t).Caller, `repo r; git clone -q --shared r w`)
	objects := filepath.Join(g.dir, "r/.git/objects")
	g.inside("git log").WantFailure().WantErr("--mount " + objects)
	for _, grant := range []string{objects, objects + ":/borrowed"} {
		g.inside("git log --format=%s", "--mount", grant).WantOut("second\nfirst of r\n").WantNowhere("error")
	}
	g.inside("echo x > x; git add x; git commit -qm third", "--mount", objects, "--git", "private").WantCode(0).WantErr("1 new commit")
	g.want("git -C w fsck; git -C w log --all -1 --topo-order --format=%s", "third")
}

func TestPointerIsNotFollowedWhereTheCallerCouldNotGo(t *testing.T) {
	s := harness.Start(t)
	g := newGitShell(t, s.Caller, `mkdir closed; repo closed/r; git -C closed/r worktree add -q "$PWD/w"`)
	g.inside("git log -1 --format=%s").WantOut("second\n")

	harness.Check(t, os.Chmod(g.dir+"/closed", 0))
	g.inside("git log").WantFailure().WantErr("shadowed", "permission denied")
	harness.Check(t, os.Chmod(g.dir+"/closed", 0o755))

	s.Reload("shared_roots: [" + g.dir + "/w]")
	g.inside("git log").WantFailure().WantErr("shadowed", "the operator shares only")
	s.Reload("shared_roots: [" + g.dir + "]")
	g.inside("git log -1 --format=%s").WantOut("second\n")
}

func TestGitSeesNoChangesWhereCommandsAreRoot(t *testing.T) {
	g := newGitShell(t, harness.Start(t).Caller, `repo w; cd w; touch -d yesterday a d/b; git update-index --refresh`)
	g.inside("git diff-files --name-only; git log -1 --format=%s", "--image", g.gitImage(), "--root").WantOut("second\n")
}

func TestHooksCanBeProtectedInEveryModeThatShowsThem(t *testing.T) {
	g := newGitShell(t, harness.Start(t).Caller, `repo w`)
	for _, mode := range []string{"readonly", "private", "shared"} {
		g.inside("git log -1 --format=%s; ! touch .git/hooks/x", "--protect", ".git/hooks", "--git", mode).WantOut("second\n").WantErr("Read-only file system")
	}
}

func TestGitDirectoryUnderAnotherNameIsNeverLeftOpen(t *testing.T) {
	g := newGitShell(t, harness.Start(t).Caller, `repo w; cd w; mv .git .bare; echo "gitdir: .bare" > .git; git config core.worktree "$PWD"`)
	g.inside("git log -1 --format=%s;" + gitSearch).WantOut("second\nnone\n")
	g.inside(gitSearch, "--hide", ".bare/hooks").WantCode(125).WantErr("does not exist in the sandbox")

	g.host("git -C w worktree add -q .bare/side")
	g.inside("git config -f .gitmodules submodule.x.path .bare/side").OK()
	g.inside(gitSearch).WantNowhere(".bare/config")
}
