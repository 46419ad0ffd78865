package e2e

import (
	"testing"

	"github.com/cordon/cordon/test/harness"
)

func TestGitPruneDeletesOnlyMergedRefsUnlessForced(t *testing.T) {
	g := newGitShell(t, harness.Start(t).Caller, `repo w; cd w; git tag -am kept kept; git update-ref refs/cordon/bbbb/tags/kept kept; git tag -d kept
		git update-ref refs/cordon/aaaa/heads/main HEAD~; git update-ref refs/cordon/aaaa/tags/v1 v1; git update-ref refs/cordon/removed HEAD
		git update-ref refs/cordon/cccc/heads/main $(git commit-tree -p HEAD -m 'not taken' HEAD^{tree})`)
	const left = `git -C w for-each-ref --format='%(refname)' refs/cordon`
	g.In(g.dir+"/w/d").Supctl("git", "ls").WantOutHas("refs/cordon/aaaa/heads/main  merged", "refs/cordon/cccc/heads/main  unmerged", "not taken", "refs/cordon/removed          log")
	g.Supctl("git", "ls", "-C", "w", "cc", "-o", "json").WantOutHas(`"merged": false`).WantNowhere("aaaa")
	g.Supctl("git", "ls").WantCode(125).WantErr("git finds no repository in " + g.dir)
	g.Supctl("git", "prune", "-C", "w", "--force", "dddd").WantCode(125).WantErr("has no ref under refs/cordon/dddd")

	g.Supctl("git", "prune", "-C", "w").WantOutHas(" refs/cordon/aaaa/heads/main\n").WantErr("kept 2 unmerged refs")
	g.want(left, "refs/cordon/bbbb/tags/kept\nrefs/cordon/cccc/heads/main\nrefs/cordon/removed")
	g.Supctl("git", "prune", "-C", "w", "--force", "cc").WantCode(0)
	g.want(left, "refs/cordon/bbbb/tags/kept\nrefs/cordon/removed")
	g.Supctl("git", "prune", "-C", "w", "--force").WantCode(0).WantErr("kept refs/cordon/removed, the log of")
	g.want(left, "refs/cordon/removed")
	g.Supctl("git", "prune", "-C", "w", "--force", "removed").WantCode(0)
	g.want(left+`; git -C w log --format=%s; git -C w tag`, "second\nfirst of w\nv1")
}

func TestAGitThatCannotWriteGetsAHint(t *testing.T) {
	const hint = "launch it with: --git sync"
	for _, layout := range []string{`repo w`, `repo r; git -C r worktree add -q ../w`} {
		g := newGitShell(t, harness.Start(t).Caller, layout+`; echo 1 >> w/a; printf 'git branch topic\n' > w/script`)
		g.inside(`git commit -qam work`).WantFailure().WantErr(hint)
		g.Run("--workspace", "w", "--", "git", "stash").WantFailure().WantErr(hint)
		g.launch().Exec("sh", "script").WantFailure().WantErr(hint)
		g.inside(`git fetch .`).WantFailure().WantErr(hint)
		g.inside(`cd d; git pull . HEAD`).WantFailure().WantErr(hint)
		g.inside(`git show nothing`).WantFailure().WantNowhere(hint)
		g.inside(`touch /usr/x`).WantFailure().WantNowhere(hint)
		g.synced(`git commit -qam work; sh script`).WantCode(0).WantNowhere(hint)
	}
}
