package e2e

import (
	"os"
	"strings"
	"syscall"
	"testing"

	cordonv1 "github.com/cordon/cordon/gen/cordon/v1"
	"github.com/cordon/cordon/test/harness"
	"github.com/cordon/cordon/test/testenv"
)

const remoteCommit = "c() { git commit -q --allow-empty -m \"$1\"; }; "

func TestFetchAndPullUseTheUsersCredentialFromOutside(t *testing.T) {
	onBothTransports(t, func(t *testing.T, s gitServer) {
		s.gitShell.host("cd seed; git -c user.name=a -c user.email=a@a.test commit -q --allow-empty -m news; git push -q ../app.git main")
		box := s.launch()
		box.Sh("git pull -q --ff-only origin main && git log -1 --format=%s && git remote get-url origin").WantOut("news\n" + s.url + "\n")
		box.Sh("git clone -q --depth 1 " + s.url + " /tmp/again && git -c protocol.version=0 ls-remote origin old").WantOutHas("refs/heads/old")
		box.Sh("env; cat .git/config; grep -rs -e real-git -e 'PRIVATE KEY' ~ /run /tmp; true").WantNowhere(remotePassword).WantNowhere("PRIVATE KEY-")
		box.Supctl("inspect", "-o", "json").WantOutHas(s.url).WantNowhere(remotePassword).WantNowhere("LS0tLS1CRUdJTi")

		// The credential opens that repository alone, though the user can read the other too.
		other := strings.Replace(s.url, "app.git", "other.git", 1)
		s.user.host("git ls-remote " + other)
		box.Sh("GIT_TERMINAL_PROMPT=0 git ls-remote " + other).WantFailure().WantNowhere("refs/heads")
		box.Sh(remoteCommit+"c mine; git push origin HEAD:new").WantFailure().WantErr("pushing with the user's credential is off", "grant it with --git-push BRANCH")
		if s.tip("new") != "" {
			t.Error("a push arrived")
		}
	})
}

func TestGrantedPushesOnlyCreateAndFastForwardTheirBranches(t *testing.T) {
	onBothTransports(t, func(t *testing.T, s gitServer) {
		box := s.launch("--git-push", "agent/*", "--git-push", "old")
		passes := func(script, branch, tip string) {
			t.Helper()
			if box.Sh(remoteCommit + script).WantCode(0); s.tip(branch) != tip {
				t.Errorf("after %s, %s is at %q", script, branch, s.tip(branch))
			}
		}
		refused := func(script string, reasons ...string) {
			t.Helper()
			const refs = "git -C app.git for-each-ref"
			before := s.gitShell.host(refs)
			if box.Sh(remoteCommit + script).WantFailure().WantErr(reasons...); s.gitShell.host(refs) != before {
				t.Errorf("%s changed the server's refs", script)
			}
		}
		passes("git switch -qc agent/a/b; c one; git push -u origin HEAD", "agent/a/b", "one")
		// Many like commits become deltas, and a large file makes git probe and then stream.
		passes(`for n in $(seq 40); do c "$(seq 300 | tr -d '\n') $n"; done; head -c 3000000 /dev/urandom >big; git add big; c two; git push`, "agent/a/b", "two")
		// The server has these commits already, so only it can tell.
		passes("git push origin main:old", "old", "commit 3")
		passes("c three; git push origin HEAD:old", "old", "three")
		passes("git switch -qc side main; c side; git merge -qm merged agent/a/b; git push origin HEAD:agent/a/b", "agent/a/b", "merged")

		refused("git push origin HEAD:main", "[remote rejected] HEAD -> main (cordon: pushing to main has not been granted", "--git-push main")
		refused("git commit -q --amend --allow-empty -m again; git push -f origin HEAD:agent/a/b", "a forced push is not allowed")
		refused("git push -f origin main:old", "would drop commits from old")
		refused("git switch -q --orphan none; head -c 3000000 /dev/urandom >new; git add new; c none; git push origin +HEAD:old", "a forced push")
		refused("git push origin :old", "deleting old is not allowed")
		refused("git tag agent/tag; git push origin agent/tag", "only branches")
		refused("git push origin HEAD:agent/c HEAD:other", "another ref of this push was refused", "pushing to other")
		s.gitShell.host("git -C app.git config receive.advertisePushOptions true; git -C app.git fsck")
		refused("git push -o merge origin HEAD:agent/c", "push options")

		box.Supctl("allow", "--git-push", "main").OK()
		passes("git push origin side:main", "main", "again")
		s.user.host("git -C w push -qf origin origin/old:refs/heads/old") // the server itself takes a forced push
	})
}

func TestRemoteGetsItsCredentialWhenItsHostIsAllowedLater(t *testing.T) {
	supervisor := harness.Start(t, harness.Survivable())
	for _, s := range []gitServer{serveGitOverHTTPS(t, supervisor.Caller), serveGitOverSSH(t, supervisor.Caller)} {
		box := s.user.launch("--git", "private", "--network", "allowlist")
		list := "git ls-remote " + s.url + " main"
		box.Sh(list).WantFailure()
		box.Supctl("allow", "b.test").WantCode(0).WantNowhere("credential")
		box.Supctl("allow", "--git-push", "x").OK()
		box.Supctl("allow", s.host).WantErr("can fetch from " + s.url)
		box.Sh(list).WantOutHas("refs/heads/main")

		supervisor.Kill()
		supervisor.Restart()
		harness.Check(t, syscall.Kill(supervisor.Helper(box, "gateway"), syscall.SIGKILL))
		box.AwaitEvent(cordonv1.EventType_EVENT_TYPE_GATEWAY_DIED, "")
		if box.Sh("git push -q " + s.url + " main:x").OK(); s.tip("x") != "commit 3" {
			t.Error("the push did not arrive")
		}
		box.Supctl("revoke", s.host).OK()
		box.Sh(list).WantFailure().WantErr("no rule allows it")
		box.Teardown()
	}
}

func TestCredentialIsTakenFromWhereGitWouldTakeItButNoProgramOfTheRepositorysIsRun(t *testing.T) {
	s := serveGitOverHTTPS(t, harness.Start(t).Caller)
	list := func() harness.Result {
		return s.user.inside("GIT_TERMINAL_PROMPT=0 git ls-remote "+s.url+" main", "--allow", s.host)
	}
	s.user.host("git -C w config credential.helper '!touch ~/ran; true'")
	list().WantOutHas("refs/heads/main").WantErr("is not run")
	if harness.Exists(s.home + "/ran") {
		t.Error("the repository's helper ran on the host")
	}
	s.user.host("git -C w config --unset credential.helper; mv ~/.git-credentials ~/moved")
	list().WantFailure().WantNowhere("as you")
	for _, setting := range []string{
		"credential.helper 'store --file ~/moved'",
		"http.https://" + s.host + `/.extraheader "AUTHORIZATION: basic $(printf me:` + remotePassword + ` | base64)"`,
		"remote.origin.url https://me:" + remotePassword + "@" + s.host + "/app",
	} {
		s.user.host("cp w/.git/config saved; git -C w config " + setting)
		list().WantOutHas("refs/heads/main").WantNowhere(remotePassword)
		s.user.host("cp saved w/.git/config")
	}
}

func TestSSHRemoteUsesTheAgentAndOnlyAKnownServer(t *testing.T) {
	s := serveGitOverSSH(t, harness.Start(t).Caller)
	socket := s.home + "/agent"
	s.user.Spawn(s.user.Command("ssh-agent", "-Da", socket))
	testenv.Eventually(t, "the agent", func() bool { return harness.Exists(socket) })
	s.user.Caller = s.user.Env("SSH_AUTH_SOCK=" + socket)
	s.user.host("cp ~/.ssh/id_ed25519 unlocked; ssh-keygen -qpP '' -N passphrase -f ~/.ssh/id_ed25519")
	box := s.launch()
	box.Sh("git ls-remote origin").WantFailure().WantErr("run ssh-add on the host")
	s.user.host("ssh-add -q unlocked")
	box.Sh("git ls-remote origin").WantOutHas("refs/heads/main")
	box.Sh(`eval "$GIT_SSH_COMMAND" work "\"id; work git-upload-pack 'app.git'\""`).WantFailure().WantErr("only for fetching and pushing").WantNowhere("uid=")

	s.user.host(`echo "[a.test]:` + remoteSSHPort + ` $(cat ~/.ssh/id_ed25519.pub)" >~/.ssh/known_hosts`)
	s.launch().Sh("git ls-remote origin").WantFailure().WantErr("is not the one in the user's known_hosts")
	harness.Check(t, os.Remove(s.home+"/.ssh/known_hosts"))
	s.launch().Sh("git ls-remote origin").WantFailure().WantErr("fetch once on the host first")
}

func TestRemotesPagesExampleWorks(t *testing.T) {
	harness.NativeOnly(t, harness.WritesHost)
	page := harness.ReadPage(t, "docs/remotes.md")
	onBothTransports(t, func(t *testing.T, s gitServer) {
		s.gitShell.host("cd seed; git -c user.name=a -c user.email=a@a.test commit -q --allow-empty -m news; git push -q ../app.git main")
		s.user.In(s.user.dir + "/w").Script(strings.Replace(page.Block("sh", "supctl run"), "git.example", s.host, 1)).WantCode(0)
		if tip := s.tip("agent/fix"); tip != "news" {
			t.Errorf("agent/fix is at %q", tip)
		}
		s.user.want("git -C w log --no-walk=unsorted --format=%s main; git -C w log -1 --format=%s origin/agent/fix", "news\nnews")
		s.launch("--git-push", "agent/*").Sh(remoteCommit + "c mine; git push origin HEAD:main").WantFailure().WantErr(strings.TrimSpace(page.Block("text", "rejected")))
	})
	page.WantAllUsed()
}

func TestRemoteThatCannotWorkSaysWhy(t *testing.T) {
	s := harness.Start(t)
	https := serveGitOverHTTPS(t, s.Caller)
	harness.WriteFile(t, harness.Alice, https.home+"/.git-credentials", "https://me:outdated-password@"+https.host+"\n")
	https.launch().Sh("GIT_TERMINAL_PROMPT=0 git fetch").WantFailure().WantErr("the server rejected your git credential")

	serveGitOverSSH(t, s.Caller).user.inside("true", "--allow", "work").WantErr("work is an alias in your ssh config; allow a.test:" + remoteSSHPort)
}
