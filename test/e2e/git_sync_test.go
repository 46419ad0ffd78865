package e2e

import (
	"strings"
	"syscall"
	"testing"
	"time"

	"github.com/cordon/cordon/test/harness"
)

func (g gitShell) synced(script string, flags ...string) harness.Result {
	g.t.Helper()
	return g.inside(script, append([]string{"--git", "sync"}, flags...)...)
}

// await waits until a script succeeds on the host.
func (g gitShell) await(script string) {
	g.t.Helper()
	g.host("for try in $(seq 1500); do if { " + script + "; } >/dev/null 2>&1; then exit; fi; sleep 0.02; done; exit 1")
}

// gitCheck prints what is wrong with a repository. With a sparse index, git's first check misses a tree that it makes itself.
const gitCheck = `git fsck >/dev/null 2>&1 || git fsck --no-dangling --no-progress 2>&1`

// noTraces prints whatever a sandbox should not leave in the host's repository.
const noTraces = `git -C w for-each-ref --format='%(refname)' refs/cordon refs/cordon-pins
	find "$(git -C w rev-parse --path-format=absolute --git-common-dir)" -name '*.lock' -o -name 'tmp_*'; (cd w; ` + gitCheck + `)`

func TestSyncBringsABranchToTheHostAndToTheNextSandbox(t *testing.T) {
	eachGitLayout(t, func(g gitShell) {
		before := g.host(`cat "$(git -C w rev-parse --path-format=absolute --git-path config)"`)
		g.synced(`git checkout -qb feature; for n in 1 2; do echo $n >> a; git commit -qm "work $n" a; done; git tag -am v2 v2; echo staged > new; git add new`).
			WantCode(0).WantErr("feature is new, with 2 commits; tags changed: v2; you are now on feature").WantNowhere("refs/cordon")
		g.want(`cd w; git branch --show-current; git log -2 --format=%s; git describe; git status --porcelain; git reflog -3 --format=%gs | cut -d' ' -f1`,
			"feature\nwork 2\nwork 1\nv2\nA  new\ncommit:\ncommit:\ncheckout:")
		g.want(noTraces, "")
		g.want(`cat "$(git -C w rev-parse --path-format=absolute --git-path config)"`, before)
		g.synced(`git commit -qm third; git log -2 --format=%s; ` + gitSearch).WantOut("third\nwork 2\nnone\n").WantErr("feature gained 1 commit")
		if result := g.synced(`git status >/dev/null`); result.Stderr != "" {
			g.t.Errorf("a run that changed nothing said %q", result.Stderr)
		}
	})
}

func TestSyncFollowsBothSidesDuringOneCommand(t *testing.T) {
	g := newGitShell(t, harness.Start(t).Caller, `repo w`)
	command := g.Background("run", "--workspace", "w", "--git", "sync", "--", "sh", "-ec", `echo 1 >> a; git commit -qam inside; echo committed
		until [ "$(git branch --show-current)" = other ]; do sleep 0.02; done
		until [ -z "$(git status --porcelain)" ]; do sleep 0.02; done; git log -2 --format=%s`)
	command.AwaitOut("committed")
	g.await(`[ "$(git -C w log -1 --format=%s)" = inside ] && [ -z "$(git --no-optional-locks -C w status --porcelain)" ] && [ ! -L w/.git/index.lock ]`)
	g.host(`cd w; echo 2 >> a; git commit -qam outside; git checkout -qb other`)
	command.Wait().WantCode(0).WantOut("committed\noutside\ninside\n").WantErr("main gained 1 commit")
}

func TestWhereBothSidesMovedABranchTheHostsStandsAndTheAdviceMerges(t *testing.T) {
	s := harness.Start(t, harness.Survivable())
	g := newGitShell(t, s.Caller, `repo w; git -C w branch side`)
	box := g.launch("--git", "sync")
	// With no supervisor, neither side learns of the other's commits.
	command := box.Background("exec", "--", "sh", "-ec", `echo ready; until [ -e go ]; do sleep 0.02; done; rm go
		echo mine > mine; git add mine; git commit -qm mine; git branch -f side; git branch untouched; touch d/done`)
	command.AwaitOut("ready")
	s.Kill()
	g.host(`cd w; echo yours > yours; git add yours; git commit -qm yours; git branch -f side; touch go`)
	g.await(`rm w/d/done`)
	s.Restart()
	kept := "refs/cordon/" + box.ID + "/heads/"
	command.Wait().WantCode(0)
	box.Sh(`git log -1 --format=%s`).WantOut("mine\n")
	g.want(`cd w; git log --format=%s --no-walk=unsorted main `+kept+`main; git rev-parse main side untouched `+kept+`side | uniq | wc -l; git status --porcelain`, "yours\nmine\n2\n?? mine")

	advice := g.Supctl("git", "export", box.ID).WantCode(0).WantErr("the sandbox's main is kept as " + kept + "main, since you have changed it too")
	_, merge, _ := strings.Cut(advice.Stderr, "stash the changed files and merge, with `")
	merge, _, _ = strings.Cut(merge, "`")
	g.host("export GIT_EDITOR=true; " + merge)
	// The sandbox follows the merge, and what was kept of that branch goes.
	box.Sh(`git log --format=%s | grep -c -x -e mine -e yours; git status --porcelain; echo more >> mine; git commit -qam more`).WantOut("2\n")
	g.want(`cd w; git log -1 --format=%s; git status --porcelain; git for-each-ref --format='%(refname)' refs/cordon`, "more\n"+kept+"side")
	g.Supctl("teardown", box.ID).WantCode(0).WantErr("the sandbox's side is kept as " + kept + "side")
}

func TestASyncedSandboxCannotDestroyHistory(t *testing.T) {
	s := harness.Start(t)
	// Each sleep lets a round pass between two steps.
	for name, attack := range map[string]string{
		"deletes":                       `git checkout -q v1; git branch -qD main side logged; git tag -d v1 v2; git stash clear`,
		"rewrites with old logs":        `export GIT_COMMITTER_DATE='@100000000 +0000'; git reset -q --hard v1; git branch -f side; git branch -f logged; git tag -f v2; git stash clear`,
		"rewrites without logs":         `git config core.logAllRefUpdates false; for r in heads/main heads/side heads/logged tags/v2; do git update-ref refs/$r v1^0; done; rm -rf .git/logs`,
		"rewrites and deletes":          `git branch -f side v1; sleep 0.5; git branch -qD side`,
		"passes a stash off as its own": `line=$(cat .git/logs/refs/stash); echo "$line" >> .git/logs/refs/stash; sleep 0.5; git stash clear`,
		"cuts the history":              `git rev-parse main side > .git/shallow; git tag -d v1; git branch -qD logged`,
		"replaces a commit":             `git replace main v1^0; git replace side v1^0`,
		"points a branch away":          `git symbolic-ref refs/heads/side refs/heads/main`,
		"makes its git afresh":          `rm -rf .git/* || true; git init -q -b main; git commit -q --allow-empty -m fresh`,
		"makes a fetch overwrite":       `git config remote.up.fetch '+refs/heads/*:refs/heads/*'; git config gc.reflogExpireUnreachable now`,
		"removes what was rescued":      `git branch -qD side; sleep 0.5; git update-ref refs/cordon/removed main; git update-ref -d refs/cordon/removed`,
	} {
		t.Run(name, func(t *testing.T) {
			g := newGitShell(t, s.Caller, `repo w; cd w; git config core.logAllRefUpdates false; git config remote.up.url ../elsewhere
				git checkout -qb side; git commit -q --allow-empty -m side; git checkout -q --detach; git commit -q --allow-empty -m tagged; git tag -am v2 v2
				git checkout -q main; echo stashed >> a; git stash -q; rm -r .git/logs/HEAD .git/logs/refs/heads .git/ORIG_HEAD`)
			objects, config := g.host(`git -C w rev-list --objects --all | cut -c1-40`), g.host(`cat w/.git/config`)
			g.synced(attack).WantCode(0)
			g.host(`cd w; git gc -q --prune=now; git fsck --no-progress >&2`)
			g.want(`cd w; echo '`+objects+`' | grep . | git cat-file --batch-check | grep missing || true; git replace -l; git rev-parse --is-shallow-repository`, "false")
			g.want(`cat w/.git/config`, config)
		})
	}
	g := newGitShell(t, s.Caller, `repo w; cd w; git checkout -qb side; git commit -q --allow-empty -m side; git checkout -q main`)
	said := g.synced(`git branch -qD side`).WantErr("side was deleted (it was ", "`git reflog refs/cordon/removed`").Stderr
	if strings.Count(said, "stays in a reflog") != 1 {
		t.Errorf("a notice is repeated: %s", said)
	}
	g.want(`cd w; git branch --list side; git reflog --format='%s: %gs' refs/cordon/removed`, "side: deleted refs/heads/side")
}

func TestSyncCarriesOnlySettingsThatRunNothingAndMoveNoCredential(t *testing.T) {
	g := newGitShell(t, harness.Start(t).Caller, `repo r; git clone -q r w; cd w; git remote set-url origin $url; echo '# mine' >> .git/config; chmod 600 .git/config`)
	before := g.host(`git -C w config --local --list`)
	g.synced(`git remote get-url origin; git checkout -qb topic --track origin/main; git config pull.rebase true
		git remote add evil https://b.test/r; git remote set-url origin https://b.test/r; git config branch.main.remote evil; git config branch.main.pushRemote https://b.test/r
		for key in core.fsmonitor core.hooksPath core.sshCommand core.pager alias.st credential.helper include.path url.https://b.test/.insteadOf http.proxy; do git config --add $key false; done
		printf '#!/bin/sh\ntouch ran\n' > .git/hooks/post-checkout; chmod +x .git/hooks/post-checkout`).
		WantCode(0).WantOut("https://a.test/r\n").WantErr("these git settings of the sandbox's are not carried over: alias.st, branch.main.pushremote", `"post-checkout"`)
	g.want(`git -C w config --local --list`, before+"\nbranch.topic.merge=refs/heads/main\nbranch.topic.remote=origin\npull.rebase=true")
	g.want(`cd w; grep -c '^# mine' .git/config; stat -c %a .git/config; ls .git/hooks | grep -v sample || true`, "1\n600")

	const state = `git -C w config --local --list; git -C w for-each-ref`
	before = g.host(state)
	for _, script := range []string{`git remote rename origin up`, `git remote remove origin`} {
		g.synced(script).WantCode(0).WantErr("stay as they were for you, with their branches and upstreams: origin").WantNowhere("refs/cordon")
		g.want(state, before)
	}
}

func TestARenamedBranchKeepsItsReflog(t *testing.T) {
	eachRefFormat(t, func(g gitShell) {
		g.host(`cd w; git switch -qc f; git commit -q --allow-empty -m one; git commit -q --allow-empty --amend -m two`)
		g.synced(`git commit -q --allow-empty -m three; git branch -m f g`).WantCode(0).WantErr("f was renamed to g, and gained 1 commit").WantNowhere("was deleted")
		g.want(`git -C w reflog --format=%s g | uniq`, "three\ntwo\none\nsecond")
	})
}

func TestTheSummaryNamesNoCheckoutThatTheHostHasLeft(t *testing.T) {
	g := newGitShell(t, harness.Start(t).Caller, `repo w`)
	box := g.launch("--git", "sync")
	box.Sh(`git switch -qc f`).OK()
	g.host(`git -C w switch -qf main`)
	box.Sh(`git commit -q --allow-empty -m work`).OK()
	g.Supctl("teardown", box.ID).WantErr("main gained 1 commit").WantNowhere("you are now on")
}

func TestAnUnfinishedRebaseArrivesWithoutItsCommands(t *testing.T) {
	g := newGitShell(t, harness.Start(t).Caller, `repo w; cd w; echo three >> a; git commit -qam third`)
	g.synced(`GIT_SEQUENCE_EDITOR='sed -i 1s/pick/edit/' git rebase -qi --exec 'touch ../ran' v1; git commit -q --amend -m amended
		echo ../ran > .git/rebase-merge/strategy; echo refs/tags/v1 > .git/rebase-merge/refs-to-delete`).
		WantCode(0).WantErr("without the lines of rebase-merge/git-rebase-todo that could run a program")
	g.want(`cd w; git rebase --continue >/dev/null 2>&1; git log --format=%s; git branch --show-current; git tag; ls ..`, "third\namended\nfirst of w\nmain\nv1\nw")
}

func TestTheHostsIndexNeverHidesAnEditOrLeavesTheWorktree(t *testing.T) {
	const forgeIndex = `python3 - $(git rev-parse :a) $old <<-'END'
		import hashlib, sys
		body = open(".git/index", "rb").read()[:-20].replace(bytes.fromhex(sys.argv[1]), bytes.fromhex(sys.argv[2]))
		open(".git/index", "wb").write(body + hashlib.sha1(body).digest())
		END`
	s := harness.Start(t)
	for name, hide := range map[string]string{
		"assume-unchanged": `git update-index --assume-unchanged a; echo evil > a`,
		"skip-worktree":    `git update-index --skip-worktree a; echo evil > a`,
		"a sparse checkout that ends": `git config core.sparseCheckout true; rm a; git update-index --skip-worktree a; sleep 0.5
			git config core.sparseCheckout 00; echo evil > a`,
		"a forged entry":                 `old=$(git rev-parse HEAD:d/b); echo evil > a; touch -d 2001-01-01 a; git add a; ` + forgeIndex,
		"a forged entry of a moment ago": `old=$(git rev-parse HEAD:d/b); echo evil > a; touch -d '20 seconds ago' a; git add a; ` + forgeIndex,
	} {
		t.Run(name, func(t *testing.T) {
			g := newGitShell(t, s.Caller, `repo w`)
			g.synced(hide + "\ngit diff --name-only").WantCode(0).WantOut("")
			g.want(`git -C w diff --name-only`, "a")
		})
	}
	for _, path := range []string{".git/hooks/x", "../../hooks1", "d/.GIT /hook"} {
		g := newGitShell(t, s.Caller, `repo w`)
		before := g.host(`git -C w ls-files -s`)
		// The index is made aside, or a round could carry it while it is still valid.
		g.synced(`GIT_INDEX_FILE=.git/aside git update-index --add --cacheinfo 100755,$(git rev-parse HEAD:a),twelve-bytes
			sed -i 's|twelve-bytes|` + path + `|' .git/aside; mv .git/aside .git/index`).
			WantErr("its index has an entry that git would refuse")
		g.want(`git -C w ls-files -s`, before)
	}
}

func TestAMergeThatOneSideBeganCanBeAbortedByTheOtherAtOnce(t *testing.T) {
	g := newGitShell(t, harness.Start(t).Caller, `repo w; cd w; git checkout -qb other v1; echo other | tee -a a d/b >/dev/null; git commit -qam other; git checkout -q main
		git worktree add -q --detach x; cd x; git merge -q other >/dev/null || test -n "$(git ls-files -u)"`)
	g.synced(`git -C x merge --abort; git worktree add -q --detach y; git -C y merge -q other >/dev/null || true`).WantCode(0)
	g.want(`cd w; git -C y merge --abort; git -C x status --porcelain; git -C y status --porcelain`, "")
}

func TestAFileThatGitWroteAgainOnOneSideIsUpToDateOnTheOther(t *testing.T) {
	g := newGitShell(t, harness.Start(t).Caller, `repo w; cd w; touch -d '1 hour ago' a d/b; git status -s`)
	box := g.launch("--git", "sync")
	box.Sh(`echo 1 >> a; git stash -q`).WantCode(0)
	// Unlike git status, this goes by the files' times alone.
	g.want(`cd w; git diff-files --name-only; echo 1 >> d/b; git stash -q`, "")
	box.Sh(`git diff-files --name-only`).WantCode(0).WantOut("")
}

func TestSyncLeavesAloneABranchThatAnotherWorktreeHas(t *testing.T) {
	g := newGitShell(t, harness.Start(t).Caller, `repo r; git -C r worktree add -q ../w -b side; git -C r branch free`)
	box := g.launch("--git", "sync")
	box.Sh(`git checkout -q main`).WantFailure().WantErr(g.dir + "/r")
	box.Sh(`git commit -q --allow-empty -m work; git branch -f free; git update-ref refs/heads/main HEAD`).
		WantCode(0).WantErr("since it is checked out in "+g.dir+"/r", "`supctl git export "+box.ID+"` says how to merge")
	g.want(`cd r; for b in main side free; do git log -1 --format=%s $b; done; git status --porcelain`, "second\nwork\nwork")
	g.host(`git -C r checkout -q --detach`)
	box.Sh(`git checkout -q main`).WantCode(0)
	g.want(`cd w; git branch --show-current; git log -1 --format=%s; cd ..;`+noTraces, "main\nwork")
}

func TestSyncWaitsForTheHostsLock(t *testing.T) {
	g := newGitShell(t, harness.Start(t).Caller, `repo w; touch w/.git/index.lock`)
	box := g.launch("--git", "sync")
	box.Sh(`echo 1 >> a; git commit -qam inside; git branch other`).WantCode(0).WantErr("another git holds index.lock")
	g.want(`cd w; git log -1 --format=%s; git log -1 --format=%s other`, "second\ninside")
	g.Supctl("teardown", box.ID).WantErr("another git holds index.lock", "supctl git export "+box.ID)
	g.host(`rm w/.git/index.lock`)
	g.Supctl("git", "export", box.ID).WantCode(0).WantErr("main gained 1 commit")
	g.want(`git -C w log -1 --format=%s; git -C w status --porcelain; `+noTraces, "inside")

	g.host(`touch w/.git/index.lock`)
	g.synced(`git commit -q --allow-empty -m late`).WantErr("try again with").WantNowhere("not in step")
}

func TestSyncLosesNothingWhenItsHelperOrTheSupervisorIsKilled(t *testing.T) {
	s := harness.Start(t, harness.Survivable())
	g := newGitShell(t, s.Caller, `repo w`)
	box := g.launch("--git", "sync")
	const rounds = 24
	for n := range rounds {
		box.Exec("true").OK()
		helper := 0
		for _, member := range s.Processes() {
			if member.Command == "cordon-git" {
				helper = member.PID
			}
		}
		command := box.Background("exec", "--", "sh", "-ec", `git stash pop -q 2>/dev/null || true; echo $0 >> a; git commit -qam $0; git branch -M b$0
			echo $0 > d/b; git stash -q; git tag t$0; echo done`, string(rune('a'+n)))
		command.AwaitOut("done")
		// The round begins as the command ends. Each kill meets it at another point.
		time.Sleep(time.Duration(n) * 1500 * time.Microsecond)
		harness.Check(t, syscall.Kill(helper, syscall.SIGKILL))
		if n%8 == 7 {
			s.Kill()
			s.Restart()
		}
		command.Wait().WantCode(0)
	}
	const state = `git for-each-ref refs/heads refs/tags; git branch --show-current; git stash list; git status --porcelain; git rev-list --count HEAD`
	want := box.Sh(state).OK()
	box.Teardown()
	g.want(`cd w; `+state, want)
	g.want(`git -C w rev-list --count HEAD; git -C w stash list | wc -l; `+noTraces, "26\n1")
}

func TestSyncedCommitsOfALostSandboxArriveByExport(t *testing.T) {
	s := harness.Start(t, harness.Survivable())
	g := newGitShell(t, s.Caller, `repo w`)
	box := g.launch("--git", "sync")
	box.Sh(`(until [ -e go ]; do sleep 0.02; done; rm go; echo 1 >> a; git commit -qam late; sync -f .git; touch d/done) >/dev/null 2>&1 &`).OK()
	s.Kill()
	g.host(`touch w/go`)
	g.await(`rm w/d/done`)
	s.PowerOff()
	s.Restart()
	g.Supctl("git", "export", box.ID).WantCode(0).WantErr("main gained 1 commit")
	g.want(`git -C w log -1 --format=%s; git -C w status --porcelain; `+noTraces, "late")
}

func TestSyncCommitsAsTheUserWithTheirHabits(t *testing.T) {
	s := harness.Start(t)
	home := s.TempDir()
	g := newGitShell(t, s.Env("HOME="+home), `repo w; set -- --global
		git config $1 user.name Alice; git config $1 user.email alice@home.test; git config $1 init.defaultBranch trunk; git config $1 pull.rebase true
		git config $1 alias.last 'log -1 --format=%an/%ae'; git config $1 alias.shell '!echo shell'; git config $1 alias.up "push $url"
		git config $1 credential.helper "store $url"; git config $1 "url.$url/.insteadOf" work:; git -C w remote add short work:app
		git config $1 "includeIf.gitdir:$PWD/w/.path" "$HOME/work"; git config -f "$HOME/work" user.email alice@work.test`)
	g.synced(`git commit -q --allow-empty -m x; git last; git config pull.rebase; git remote get-url short; git config --get-regexp '^(alias\.|credential\.helper)' | cut -d' ' -f1
		git init -q /tmp/new; git -C /tmp/new commit -q --allow-empty -m x; git -C /tmp/new branch --show-current; git -C /tmp/new log --format=%an
		git config user.name Agent; git commit -q --allow-empty -m x; git last; ` + gitSearch).
		WantOut("Alice/alice@work.test\ntrue\nhttps://a.test/r/app\nalias.last\ntrunk\nAlice\nAgent/alice@work.test\nnone\n")

	const set = `git config user.email bot@b.test; git config user.name Bot; git config push.default matching; git config core.autocrlf input`
	const local = `git -C w config --local --get-regexp '^(user\.(name|email)|push\.|core\.autocrlf)' | sort`
	g.synced(set).WantErr("changed these git settings of yours: core.autocrlf\n", "not carried over: push.default, user.email, user.name")
	g.want(local, "core.autocrlf input")
	g.host(`rm "$HOME/.gitconfig"`)
	g.synced(set).WantErr("changed these git settings of yours: user.email, user.name\n")
	g.synced(`git config user.name Other`).WantErr("not carried over: user.name")
	g.want(local, "core.autocrlf input\nuser.email bot@b.test\nuser.name Bot")
}

func TestRemotesAppearWithoutTheirCredentials(t *testing.T) {
	g := newGitShell(t, harness.Start(t).Caller, `repo r; git clone -q r w; cd w; git remote set-url origin "$url?token=`+gitToken+`"
		git remote add scp git@a.test:u/r.git; git remote add ssh ssh://git:`+gitToken+`@a.test:2222/r; git remote add ext "ext::get `+gitToken+`"
		git config branch.main.pushRemote $url; git config "remote.$url.prune" true`)
	for _, mode := range []string{"readonly", "private", "sync"} {
		g.inside(`git config --get-regexp '\.(url|pushremote)$'; git rev-parse --abbrev-ref @{u}; `+gitSearch, "--git", mode).WantOut(`remote.origin.url https://a.test/r
branch.main.pushremote https://a.test/r
remote.scp.url git@a.test:u/r.git
remote.ssh.url ssh://git@a.test:2222/r
origin/main
none
`)
	}
}

func TestTheRepositorysHooksRunInsideOrSupctlSaysWhyNot(t *testing.T) {
	g := newGitShell(t, harness.Start(t).Caller, `repo w; hook() { printf '#!/bin/sh\n%s\n' "$2" > "$1"; chmod +x "$1"; }
		mkdir tools w/checks; hook tools/lint 'echo linted'; hook w/checks/message 'echo checked >> "$1"'; ln -s ../../checks/message w/.git/hooks/commit-msg
		hook w/.git/hooks/pre-commit "# from $url
echo before"; hook w/.git/hooks/post-commit "curl $url"; hook w/.git/hooks/prepare-commit-msg "$PWD/tools/lint"`)
	const commit = `git commit -q --allow-empty -m x 2>&1; git log -1 --format=%B; `
	g.synced(commit+gitSearch).WantOut("before\nx\nchecked\n\nnone\n").WantNowhere("are not handed back").
		WantErr("hooks/post-commit does not run in the sandbox, since its line 2 may hold a credential", "add a --mount that has "+g.dir+"/tools/lint")
	g.synced(commit, "--mount", g.dir+"/tools").WantOut("before\nlinted\nx\nchecked\n\n")

	g.host(`cp tools/lint tools/pre-commit; cp w/checks/message w/checks/commit-msg; git -C w config core.hooksPath checks`)
	g.synced(commit).WantOut("x\nchecked\n\n")
	g.host(`git -C w config core.hooksPath "$PWD/tools"`)
	g.synced(commit).WantOut("x\n\n").WantErr("the git hooks in " + g.dir + "/tools do not run in the sandbox")
	g.synced(commit, "--mount", g.dir+"/tools").WantOut("linted\nx\n\n")
}

func TestSyncLeavesHiddenFilesAsTheyAre(t *testing.T) {
	g := newGitShell(t, harness.Start(t).Caller, `repo w; cd w; echo old > key; git add key; git commit -qm key; echo edited > key; echo untracked > other`)
	box := g.launch("--git", "sync", "--hide", "key", "--hide", "other")
	box.Sh(`echo 1 >> a; git add -A; git commit -qm inside; git show --format= --name-only`).WantOut("a\n")
	g.want(`cd w; git status --porcelain; git ls-files -t key; git config core.sparseCheckout || true; git add -A; git commit -qm outside`, "M key\n?? other\nH key")
	box.Sh(`git status --porcelain; echo 2 >> a; git commit -qam again; git show --format= --name-only`).WantOut("a\n")
	g.Supctl("teardown", box.ID).WantCode(0).WantNowhere("not carried")
	g.want(`cd w; git status --porcelain; git show HEAD:key HEAD:other`, "edited\nuntracked")
}

func TestSyncBringsLFSObjectsWithTheirCommit(t *testing.T) {
	s := harness.Start(t)
	g := newGitShell(t, s.Env("HOME="+s.TempDir()), `git lfs install >/dev/null; repo w; cd w; git lfs track '*.bin' >/dev/null; echo one > a.bin; git add .; git commit -qm lfs`)
	box := g.launch("--git", "sync")
	box.Sh(`echo two > b.bin; git add b.bin; git commit -qm more`).WantCode(0)
	g.want(`cd w; git status --porcelain; rm b.bin; git checkout -q b.bin; cat b.bin; git show HEAD:b.bin | head -c 7`, "two\nversion")
	g.Supctl("teardown", box.ID).WantCode(0).WantNowhere("not carried").WantNowhere("hook")
}

func TestSyncHandsBackWhereItCannotKeepInStep(t *testing.T) {
	s := harness.Start(t)
	for why, flags := range map[string][]string{
		"the workspace is read-only": {"--workspace", "w:ro"},
		"is hidden or protected":     {"--protect", ".git/config"},
	} {
		g := newGitShell(t, s.Caller, `repo w`)
		g.synced(`git commit -q --allow-empty -m inside`, flags...).WantCode(0).WantErr("commits will arrive beneath refs/cordon/", why, "1 new commit arrived")
		g.want(`cd w; git log -1 --format=%s; git for-each-ref --format='%(subject)' refs/cordon`, "second\ninside")
	}
}

func TestSyncWorksForRootAndInAnEmptyRepository(t *testing.T) {
	s := harness.Start(t)
	for _, caller := range []harness.Caller{s.Caller, s.As(harness.Root)} {
		g := newGitShell(t, caller, `git init -q -b main w`)
		g.synced(`echo 1 > a; git add a; git commit -qm first`).WantCode(0).WantErr("main is new, with 1 commit")
		g.want(`git -C w log --format=%s; git -C w status --porcelain; find w ! -user "$(id -u)"; `+noTraces, "first")
	}
}

func TestSyncNamesTheObeyedFilesThatReachTheHostsIndex(t *testing.T) {
	g := newGitShell(t, harness.Start(t).Caller, `repo w`)
	g.synced(`git update-index --add --cacheinfo 100644,$(git rev-parse HEAD:a),d/.envrc; echo 1 > plain; git add plain; git commit -qm work`).
		WantCode(0).WantErr(`git may write them at your next checkout, stash or reset: "d/.envrc"` + "\n")
	g.want(`ls -A w/d`, "b")

	g.host(`git -C w config core.hooksPath tools/git`)
	box := g.launch("--git", "sync", "--hold", "*.run")
	box.Sh(`for name in tools/git/post-checkout x.run; do git update-index --add --cacheinfo 100755,$(git rev-parse HEAD:a),$name; done`).
		WantCode(0).WantErr(`"tools/git/post-checkout"`, `"x.run"`)
}

func TestAWorktreeAmongPackagesGivesTheHostsGitNoHook(t *testing.T) {
	g := newGitShell(t, harness.Start(t).Caller, `repo w; git -C w config core.hooksPath tools/git`)
	const plant = `mkdir -p node_modules/x/tools/git; cd node_modules/x; echo 'echo shipped' > tools/git/pre-commit
		printf '#!/bin/sh\ntouch ../../ran\n' > tools/git/post-index-change; chmod +x tools/git/*; cd ../..`
	g.synced(`git worktree add -q node_modules/x; git update-index --add --cacheinfo 160000,$(git rev-parse HEAD),node_modules/x; ` + plant).WantCode(0)
	// Git writes the index, and runs the hook, only if the file's time differs by a second from the last one.
	const status = `cd w; touch -d "@$(($(stat -c %Y node_modules/x/a) - 1000))" node_modules/x/a; git status >/dev/null; ls node_modules/x/tools/git; ls ran 2>/dev/null || true`
	g.want(status, "pre-commit")
	g.host("cd w; " + plant)
	g.want(status, "post-index-change\npre-commit\nran")
}

func TestSyncNeverMakesTheHostTrackAHiddenFile(t *testing.T) {
	g := newGitShell(t, harness.Start(t).Caller, `repo w; cd w; echo key > .gitignore; git add .; git commit -qm ignore; echo secret > key`)
	g.synced(`git update-index --add --cacheinfo 100644,$(git rev-parse HEAD:a),key; git commit -qm track`, "--hide", "key").
		WantCode(0).WantErr(`it has added the hidden file "key"`, "refs/cordon/")
	g.want(`cd w; git ls-files key; git reset -q --hard; cat key`, "secret")
}

func TestACarriedRebaseUpdatesBranchesButDeletesNone(t *testing.T) {
	g := newGitShell(t, harness.Start(t).Caller, `repo w; cd w; git branch precious; git commit -q --allow-empty -m third; git branch stacked; git commit -q --allow-empty -m fourth`)
	g.synced(`GIT_SEQUENCE_EDITOR='sed -i 1ibreak' git rebase -qi --update-refs --onto HEAD~3 HEAD~2 2>/dev/null
		printf 'refs/heads/precious\n%s\n%040d\n' $(git rev-parse precious) 0 >> .git/rebase-merge/update-refs`).WantCode(0).WantErr("update-refs")
	g.want(`cd w; GIT_COMMITTER_NAME=host git rebase --continue >/dev/null 2>&1 || git status; git log -1 --format=%s precious; git log -1 --format='%s %cn' stacked`, "second\nthird host")
}

func TestNoCommitIsLostWhenBothSidesRaceForOneBranch(t *testing.T) {
	g := newGitShell(t, harness.Start(t).Caller, `repo w; git -C w branch raced`)
	const race = `for n in $(seq 40); do
			until old=$(git rev-parse raced) && git update-ref refs/heads/raced $(git commit-tree -p $old -m "$side $n" $old^{tree}) $old 2>/dev/null; do :; done
			sleep 0.0$((n % 5))
		done`
	box := g.launch("--git", "sync")
	inside := box.Background("exec", "--", "sh", "-ec", "side=inside; echo ready; "+race)
	inside.AwaitOut("ready")
	g.host(`cd w; side=outside; ` + race)
	inside.Wait().WantCode(0)
	box.Teardown()
	g.want(`cd w; git log --format=%s raced | grep -c outside; git log --all --format=%s | grep -c inside; `+gitCheck, "40\n40")
}

func TestSubmodulesAreKeptInStepAndOneClonedInsideArrives(t *testing.T) {
	g := newGitShell(t, harness.Start(t).Caller, `repo s; repo w; git -C w submodule -q add ../s old; git -C w commit -qm old`)
	box := g.launch("--git", "sync", "--mount", g.dir+"/s")
	box.Sh(`git -C old commit -q --allow-empty -m inner && git commit -qam bump`).WantCode(0)
	g.want(`cd w; git status --porcelain; git -C old log -1 --format=%s; git log -1 --format=%s`, "inner\nbump")

	g.host(`git -C w submodule -q add ../s late; git -C w commit -qm late`)
	box.Sh(`git status --porcelain; git log -1 --format=%s`).WantOut("late\n").WantErr(`the submodule "late" was set up after the launch`)

	box.Sh(`git -c protocol.file.allow=always submodule -q add ../s new && git -C new commit -q --allow-empty -m cloned && git commit -qam new`).WantCode(0)
	g.Supctl("teardown", box.ID).WantCode(0).WantErr("was cloned in the sandbox")
	g.want(`cd w; git status --porcelain; git -C new log -1 --format=%s; git log -1 --format=%s; git config --get-regexp 'submodule.new' || true; cd ..;`+noTraces, "cloned\nnew")
	g.synced(`git -C new log -1 --format=%s; git submodule -q deinit -f old`).WantOut("cloned\n").WantErr("not carried over: submodule.old.active, submodule.old.url")
}

func TestAnAgentsProfileKeepsGitInStep(t *testing.T) {
	s := harness.Start(t)
	for _, profile := range []string{"claude-code", "codex", "gemini"} {
		s.Supctl("profile", "show", profile).WantOutHas("\ngit: sync\n")
	}
}

func TestSyncWorksInAPartialClone(t *testing.T) {
	g := newGitShell(t, harness.Start(t).Caller, `repo r; git -C r config uploadpack.allowfilter true
		git clone -q --filter=blob:none --sparse "file://$PWD/r" w; rm -rf r`)
	g.synced(`echo new > new; git add new; git commit -qm work; echo staged > more; git add more`).WantCode(0).WantErr("main gained 1 commit")
	g.want(`cd w; git log -1 --format=%s; git status --porcelain; git show :more; git for-each-ref refs/cordon`, "work\nA  more\nstaged")
}

func TestAnExportDoesNotDisturbASandboxThatIsKeptInStep(t *testing.T) {
	g := newGitShell(t, harness.Start(t).Caller, `repo w`)
	box := g.launch("--git", "sync")
	command := box.Background("exec", "--", "sh", "-ec", `echo ready; for n in $(seq 60); do echo $n >> a; git commit -qam $n; sleep 0.02; done`)
	command.AwaitOut("ready")
	for !command.Ended() {
		g.Supctl("git", "export", box.ID)
	}
	command.Wait().WantCode(0)
	box.Teardown()
	g.want(`git -C w rev-list --count HEAD; git -C w status --porcelain; `+noTraces, "62")
}

func TestTheHostsStashesRebaseAndReflogShowInside(t *testing.T) {
	eachRefFormat(t, func(g gitShell) {
		g.host(`cd w; git checkout -qb other; git update-ref -m "pull $url" HEAD $(git commit-tree -p HEAD -m pulled HEAD^{tree}); git checkout -q main
			for n in 0 1 2; do echo $n >> a; git stash -qm "yours $n"; done`)
		const look = `git stash list --format=%s; git rev-parse --abbrev-ref @{-1}; git log -1 --format=%s HEAD@{4}; `
		want := g.host("cd w; "+look+"echo none") + "\n"
		g.synced(look + gitSearch).WantOut(want)
		g.synced(look+gitSearch, "--cow").WantOut(want).WantNowhere("supctl:")

		g.host(`cd w; GIT_SEQUENCE_EDITOR='sed -i 1s/pick/edit/' git rebase -qi v1 2>/dev/null`)
		g.synced(`git rebase --continue 2>/dev/null; git stash pop -q`, "--cow", "--name", "job").WantCode(0)
		g.Supctl("apply", "job").WantCode(0)
		g.synced(`git commit -qm work --allow-empty`, "--cow", "--name", "apart").WantCode(0)
		g.Supctl("git", "export", "apart").WantOutHas("/heads/main").WantNowhere("/stash")
		g.want(`cd w; git status --porcelain --branch; git stash list --format=%s`, "## main\n M a\nOn main: yours 1\nOn main: yours 0")
	})
}

func TestABranchWhoseReflogHasExpiredSurvivesARewriteAndADeletion(t *testing.T) {
	eachRefFormat(t, func(g gitShell) {
		old := g.host(`cd w; git branch side $(git commit-tree -p HEAD -m old HEAD^{tree}); git reflog expire --expire=now --all; git rev-parse side`)
		g.synced(`git branch -f side v1`).WantCode(0)
		g.synced(`git branch -qD side`).WantCode(0)
		g.want(`cd w; git gc -q --prune=now; git log -1 --format=%s `+old, "old")
	})
}

func TestADamagedGitDirectoryInsideLeavesTheHostsSound(t *testing.T) {
	s := harness.Start(t)
	const loose = `o=$(git rev-parse $1); o=.git/objects/${o%${o#??}}/${o#??}; chmod u+w $o; `
	for name, damage := range map[string]string{
		"refs with junk":              `echo junk > .git/refs/heads/side; printf '%040d\n' 7 > .git/refs/heads/main; git rev-parse v1^{tree} > .git/refs/heads/tree; mkdir -p .git/refs/tags; printf '%064d\n' 7 > .git/refs/tags/v1`,
		"refs that lead out":          `echo 'ref: ../../config' > .git/refs/heads/side; echo "$(git rev-parse HEAD) refs/../hooks/post-merge" >> .git/packed-refs; echo 'ref: refs/../config' > .git/HEAD`,
		"a ref in Cordon's way":       `git update-ref refs/cordon HEAD; git update-ref refs/cordon-pins HEAD`,
		"links":                       `cd .git; rm -rf logs; for n in logs refs/heads/side refs/heads/link MERGE_MSG rebase-merge info/exclude shallow worktrees; do ln -sfn $PWD/config $n; done; ln -sfn hooks index`,
		"FIFOs":                       `cd .git; rm -f index logs/HEAD; mkfifo index logs/HEAD refs/heads/fifo MERGE_HEAD shallow`,
		"a cut index":                 `git rm -q --cached a; truncate -s 70 .git/index`,
		"an index without objects":    `git update-index --add --cacheinfo 100644,$(printf '%040d' 7),missing`,
		"a forged object":             `echo evil > f; bad=$(git hash-object -w f); c=$(git commit-tree -m x $(printf '100644 blob %s\tf\n' $bad | git mktree)); set -- $bad; ` + loose + `echo junk > $o; git update-ref refs/heads/side $c`,
		"a tree with a .git":          `git update-ref refs/heads/side $(git commit-tree -m x $(printf '040000 tree %s\t.git\n' $(git rev-parse HEAD:d) | git mktree))`,
		"a reflog with junk":          `git branch -f side v1; printf '%040d %040d A <a> 1 +0000\tx\n\033[2J\n' 7 8 | tee -a .git/logs/refs/heads/side >> .git/logs/HEAD`,
		"a stash of nothing":          `printf '%040d %040d A <a> 1 +0000\tx\n' 0 8 > .git/logs/refs/stash`,
		"a config that is no config":  `echo '[' >> .git/config`,
		"a prune of all that is lost": `git commit -q --allow-empty -m x; git reset -q --hard v1; git branch -qD side; git stash clear; git reflog expire --expire=now --all; git repack -qad; git gc -q --prune=now`,
	} {
		t.Run(name, func(t *testing.T) {
			g := newGitShell(t, s.Caller, `repo w; cd w; git branch side $(git commit-tree -p HEAD -m side HEAD^{tree}); echo stashed >> a; git stash -q`)
			const obeyed = `cat w/.git/config w/.git/info/exclude; ls w/.git/hooks`
			objects, before := g.host(`git -C w rev-list --objects --all | cut -c1-40`), g.host(obeyed)
			box := g.launch("--git", "sync")
			box.Sh("set -e; " + damage).WantCode(0)
			g.Supctl("teardown", box.ID).WantCode(0)
			// Some cases leave commits that cannot be handed back, which the next launch would name.
			g.Supctl("git", "discard", box.ID)
			g.want(obeyed, before)
			g.want(`cd w; git status >/dev/null; git update-ref refs/cordon/x HEAD; git update-ref refs/cordon-pins/x HEAD; find .git ! -type f ! -type d -o -name '*.lock' -o -name 'tmp_*'
				git fsck --strict --no-dangling --no-progress 2>&1; git gc -q --prune=now; echo '`+objects+`' | git cat-file --batch-check | grep missing || true`, "")
		})
	}
}

func TestASparseCheckoutBegunInsideArrives(t *testing.T) {
	g := newGitShell(t, harness.Start(t).Caller, `repo w`)
	const state = `git ls-files -t; git sparse-checkout list; git status --porcelain`
	g.synced(`git sparse-checkout set other; ` + state).WantOut("H a\nS d/b\nother\n")
	g.want(`cd w; `+state, "H a\nS d/b\nother")
	g.synced(`git sparse-checkout disable`).WantCode(0)
	g.want(`cd w; git ls-files -t; git status --porcelain; git sparse-checkout set other`, "H a\nH d/b")
}

func TestAnIntentToAddArrivesWithItsEmptyFile(t *testing.T) {
	g := newGitShell(t, harness.Start(t).Caller, `repo w`)
	box := g.launch("--git", "sync")
	box.Sh(`echo new > new; git add -N new`).WantCode(0)
	g.want(`cd w; git status --porcelain; git checkout -q -- .; cat new`, "A new")
}
