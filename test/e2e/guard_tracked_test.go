package e2e

import (
	"strings"
	"testing"

	"github.com/cordon/cordon/test/harness"
)

// obeyedOnBranches makes a repository whose branch f edits, adds and deletes obeyed files.
const obeyedOnBranches = `cd w; mkdir .vscode; echo A=1 >.envrc; echo main >.vscode/tasks.json; git add .; git commit -qm obeyed
	git switch -qc f; echo A=2 >.envrc; git rm -qr .vscode; mkdir .claude; echo f >.claude/settings.json; git add .; git commit -qm f; git switch -q main`

// obeyedFiles prints those files, and onMain and onF are what it prints on each branch.
const (
	obeyedFiles = `cat .envrc .vscode/tasks.json .claude/settings.json 2>/dev/null || true;`
	onMain      = "A=1\nmain"
	onF         = "A=2\nf"
)

// commitWork commits an edit of the file a, with all else that git takes for changed, and prints the commit's files.
const commitWork = `echo x >>a; git add -A; git commit -qm work; git show --format= --name-only;`

func TestNextSandboxGoesOnWithTheFilesThatGitCheckedOut(t *testing.T) {
	s := harness.Start(t)
	g := newGitShell(t, s.Caller, "repo w;"+obeyedOnBranches)
	g.synced("git switch -q f").WantCode(0).WantErr("held back")
	first := g.onlySet()
	g.synced(commitWork + "test ! -e .vscode").WantCode(0).WantOut("a\n").WantErr("goes on with the held files")
	g.Supctl("discard", first).WantCode(125).WantErr("taken over", "supctl diff "+g.onlySet())
	g.want("cd w;"+obeyedFiles, onMain)
	g.synced("git switch -q main; git status --porcelain;" + obeyedFiles).WantCode(0).WantOut(onMain + "\n").WantNowhere("held back")
	wantNoChangeSets(t, s)

	// What the host's git has replaced in between is not taken over.
	g.synced("git switch -q f").WantCode(0)
	g.host("git -C w switch -qf main")
	g.synced(commitWork + obeyedFiles).WantCode(0).WantOut("a\n" + onMain + "\n").WantNowhere("held")
	wantNoChangeSets(t, s)
}

func TestEditOfAHeldFileGoesOnInTheNextSandboxUntilOneApply(t *testing.T) {
	s := harness.Start(t)
	for _, mode := range []string{"sync", "private", "shared"} {
		g := newGitShell(t, s.Caller, "repo w;"+obeyedOnBranches)
		g.inside(asAuthor+"echo B=1 >>.envrc; git commit -qam edit; echo new >.mcp.json", "--git", mode).WantCode(0)
		g.Supctl("run", "--workspace", "w", "--git", mode, "--", "no-such-program").WantCode(127)
		g.inside("cat .envrc .mcp.json; echo more >>.mcp.json", "--git", mode).WantCode(0).WantOut("A=1\nB=1\nnew\n")
		g.want("cd w; cat .envrc; test ! -e .mcp.json", "A=1")
		g.Supctl("apply", g.onlySet()).OK()
		g.want("cd w; cat .envrc .mcp.json", "A=1\nB=1\nnew\nmore")
		wantNoChangeSets(t, s)
	}
}

func TestHeldFileThatASandboxMayNotSeeStaysInItsSet(t *testing.T) {
	const key = "sk-0123456789abcdefghij"
	g := newGitShell(t, harness.Start(t).Env("KEY="+key), "repo w; cd w; echo host | tee .envrc >.mcp.json")
	g.synced("echo own | tee .envrc >.mcp.json; echo KEY=" + key + " >.env").WantCode(0)
	first := g.onlySet()
	g.synced("cat .envrc", "--cow").WantCode(0).WantOut("host\n").WantErr("sees your version of", "supctl apply "+first)
	g.host("echo edited >w/.envrc")
	g.synced("cat .envrc .mcp.json; test ! -e .env", "--hide", ".mcp.json", "--secret", "host=a.test,env=KEY").
		WantCode(0).WantOut("edited\n").WantErr(`sees your version of ".env", ".envrc", ".mcp.json"`, "supctl apply "+first)
	g.Supctl("apply", "--force", g.onlySet()).OK()
	g.want("cd w; cat .envrc .mcp.json .env", "own\nown\nKEY="+key)
}

func TestHeldCheckoutGivesWayToTheHostsGit(t *testing.T) {
	s := harness.Start(t)
	for name, c := range map[string]struct{ repo, back string }{
		"files and index": {"repo w;", "git switch -qf main"},
		"index alone":     {"repo w --object-format=sha256;", "git symbolic-ref HEAD refs/heads/main; git reset -q"},
	} {
		t.Run(name, func(t *testing.T) {
			g := newGitShell(t, s.Caller, c.repo+obeyedOnBranches)
			box := g.launch("--git", "sync")
			box.Sh("git switch -q f;" + obeyedFiles).WantOut(onF + "\n")
			g.want("cd w;"+obeyedFiles, onMain)
			g.host("cd w;" + c.back)
			box.Sh(commitWork + obeyedFiles).WantOut("a\n" + onMain + "\n")

			// The workload's own change of the index leaves its files alone.
			box.Sh("git switch -q f; git reset -q main").OK()
			box.Sh(obeyedFiles + "git reset -q --hard; git clean -fdq").WantOut(onF + "\n")
			box.Supctl("teardown").WantNowhere("held back")
			wantNoChangeSets(t, s)
		})
	}
}

func TestHeldEditIsNotLostToTheHostsGit(t *testing.T) {
	g := newGitShell(t, harness.Start(t).Caller, "repo w;"+obeyedOnBranches)
	box := g.launch("--git", "sync")
	box.Sh("git switch -q f; echo staged >.envrc; git add .envrc; echo unstaged >.claude/settings.json; echo untracked >.mcp.json").OK()
	g.host("git -C w switch -qf main")
	box.Sh(obeyedFiles + "cat .mcp.json").WantOut(onMain + "\nuntracked\n")
	box.Teardown()
	g.want("cd w;"+obeyedFiles, onMain)
	g.Supctl("diff", g.onlySet(), "--patch").WantOutHas("+staged", "+unstaged", "+untracked")
}

func TestNextSandboxGoesOnInAWorktreeWithHeldFiles(t *testing.T) {
	s := harness.Start(t)
	g := newGitShell(t, s.Caller, "repo w;"+obeyedOnBranches)
	g.synced("git worktree add -q .w/x -b x").WantCode(0)
	g.synced("cd .w/x;" + commitWork + obeyedFiles).WantCode(0).WantOut("a\n" + onMain + "\n")
	g.want("cd w/.w/x;"+obeyedFiles, "")
	g.onlySet()
	g.host("git -C w worktree remove -f .w/x")
	g.synced("test ! -e .w/x").WantCode(0)
	wantNoChangeSets(t, s)
}

func TestSandboxesThatStartAtOnceAllSeeWhatGitCheckedOut(t *testing.T) {
	g := newGitShell(t, harness.Start(t).Caller, "repo w;"+obeyedOnBranches)
	g.synced("git switch -q f").WantCode(0)
	out := g.Script(`for n in 1 2 3; do supctl run --workspace w --git sync -- sh -c '
		touch started.$0; until [ $(ls started.* | wc -l) = 3 ]; do sleep 0.02; done; cat .envrc' $n & done; wait`)
	out.WantOut(strings.Repeat("A=2\n", 3))
	g.synced("rm started.*;" + commitWork).WantOut("a\n")
	g.want("cd w;"+obeyedFiles, onMain)
	g.Supctl("apply", g.onlySet()).OK()
	g.want("cd w; git status --porcelain;"+obeyedFiles, onF)
}
