package e2e

import (
	"testing"

	"github.com/cordon/cordon/test/harness"
)

// agentProject returns a user with a home of their own, in a new repository that has the given files.
func agentProject(s *harness.Supervisor, files ...harness.File) (user harness.Caller, home, dir string) {
	home, dir = s.TempDir(harness.File{Name: ".gitconfig", Content: "[user]\nname = a\nemail = a@a.test\n"}), s.TempDir(files...)
	user = s.AtHome(home, "bin").In(dir)
	user.Script("git init -q && git add . && git commit -qm first --allow-empty").OK()
	return user, home, dir
}

func TestAnAgentStartsWhereTheUserIsAndCommitsToTheirBranch(t *testing.T) {
	s := harness.Start(t, harness.Config("disks: {size: 64MiB}"))
	user, home, dir := agentProject(s, harness.File{Name: "top", Content: "top\n"}, harness.File{Name: "src/a", Content: "a\n"})
	harness.WriteFile(t, s.User, dir+"/.venv/bin/tool", "#!/bin/sh\necho tool\n")
	harness.Mkdir(t, s.User, home+"/unseen")
	user = user.In(dir + "/src")

	user.Supctl("shell", "--", "-c", "pwd; cat ../top; echo b >a; git commit -qam second").WantOut(dir + "/src\ntop\n")
	user.Script("git log -1 --format=%s; git status --short .").WantOut("second\n")
	user.Supctl("agent", "shell", "--env", "A=b", "--", "-c", "echo $A; exit 7").WantCode(7).WantOutHas("b\n")

	path := home + "/unseen:" + dir + "/.venv/bin:/usr/bin:" + harness.Binary(t, "supctl") + "/.."
	user.Env("PATH="+path, "TZ=Asia/Tokyo", "MY_TOKEN=secret").Supctl("shell", "--", "-c", `tool; echo "$TZ $MY_TOKEN$PATH"`).
		WantCode(0).WantOutHas("tool\nAsia/Tokyo " + dir + "/.venv/bin:/run/profile/bin:/usr/bin:").WantNowhere("unseen")

	user.Supctl("shell", "-c", "true").WantCode(125).WantErr("the program's own flags go after --")
	user.Supctl("agent").WantCode(125).WantErr("missing PROFILE")
	user.Supctl("agent", "github").WantCode(125).WantErr("no program to run")
	user.In(home).Supctl("shell", "--", "-c", "true").WantCode(125).WantErr("home directory", "start it in a project's directory").WantNowhere("--mount")
	user.Supctl("shell", "-p", "3000", "--", "-c", "true").WantCode(0).WantErr("port 3000 is published at 127.0.0.1:3000")
	user.In(s.TempDir()).Supctl("shell", "--", "-c", "echo no repository").WantOut("no repository\n")
}

func TestAnAgentsNetworkIsClosedUntilItIsOpened(t *testing.T) {
	harness.NativeOnly(t, harness.WritesHost)
	s := harness.Start(t, harness.Config("disks: {size: 64MiB}"))
	user, home, dir := agentProject(s)
	agent := user.Background("shell", "--name", "work", "--", "-c",
		"curl -fs http://a.test/ || echo closed; until [ -e opened ]; do sleep 0.05; done; curl -sS http://a.test/")
	agent.AwaitOut("closed")
	user.Supctl("allow", "work", "a.test").OK()
	harness.WriteFile(t, s.User, dir+"/opened", "")
	agent.Wait().WantCode(0).WantOutHas("a.test / via")

	harness.WriteFile(t, s.User, home+"/.config/cordon/profiles/claude-code.yaml", "binary: sh\nhosts: ['GET http://b.test/']\nquiet: [c.test]")
	fetch := []string{"claude", "--", "-c", "curl -fs http://b.test/ >/dev/null; curl -fs http://c.test/; curl -fs http://a.test/"}
	refused := user.Supctl(fetch...).WantNowhere("to continue")
	user.Script(submatch(t, "for a spec file, run: (.*)", refused.Stderr)).WantOutHas("a.test").WantNowhere("b.test").WantNowhere("c.test")
	user.Script(submatch(t, "from now on, run: (.*)", refused.Stderr)).OK()
	user.Supctl(fetch...).WantCode(0).WantOutHas("a.test / via")

	terminal := openWindow(t, user)
	terminal.press("supctl claude --worktree w -- -c true; echo ended with $?", "Enter")
	terminal.expect("claude --worktree w -- -c\n")
	terminal.expect("ended with 0")
}

func TestAProjectsSettingsOnlyRestrictUntilTheyAreTrusted(t *testing.T) {
	harness.NativeOnly(t, harness.WritesHost)
	s := harness.Start(t, harness.Config("disks: {size: 64MiB}"))
	const settings = "network: {allow: [a.test]}\nenv: {A: set}\nhide: [private]\n"
	user, _, dir := agentProject(s, harness.File{Name: ".cordon.yaml", Content: settings}, harness.File{Name: "private", Content: "private\n"})
	look := []string{"shell", "--", "-c", `cat private; echo "A=$A"; curl -fs http://a.test/ >/dev/null && echo open || echo closed`}

	user.Supctl(look...).WantOut("A=\nclosed\n").WantErr(`network.allow: "a.test"`, "supctl trust")
	user.Supctl("trust", ".cordon.yaml").OK()
	user.Supctl(look...).WantOut("A=set\nopen\n")

	user.Supctl("shell", "--", "-c", "echo 'network: {mode: public}' >.cordon.yaml").WantCode(0).WantErr("held")
	if got := harness.ReadFile(t, dir+"/.cordon.yaml"); got != settings {
		t.Errorf("the workload changed its settings to %q", got)
	}
	harness.WriteFile(t, s.User, dir+"/.cordon.yaml", "network: {mode: public}\n")
	user.Supctl(look...).WantOut("private\nA=\nclosed\n").WantErr("has changed since you trusted it")

	harness.WriteFile(t, s.User, dir+"/.cordon.yaml", "# Nothing yet.\n")
	user.Supctl("shell", "--", "-c", "true").WantCode(0).WantNowhere("supctl:")
	harness.WriteFile(t, s.User, dir+"/.cordon.yaml", "limits: {pids: 5000}\n")
	user.Supctl("shell", "--", "-c", "true").WantCode(0).WantErr("supctl trust")
	harness.WriteFile(t, s.User, dir+"/.cordon.yaml", "limits: {pids: 77}\nhide: [private, absent]\nprotect: [gone/file, /nowhere]\n")
	user.Supctl("shell", "--name", "limited", "--", "-c", "cat private; ! echo 1 >absent").WantOut("").WantErr("Read-only").WantNowhere("trust")
	user.Supctl("shell", "--cow", "--", "-c", "true").WantErr("hide what is absent")
	user.Script("test ! -e absent && supctl inspect limited -o json | tr -d ' '").WantCode(0).WantOutHas(`"pids":77`)
	user.Script("echo secret >absent").OK()
	user.Supctl("shell", "--", "-c", "cat absent").WantOut("").WantNowhere("hide what is absent")
	user.Supctl("shell", "--worktree", "w", "--mount", dir, "--", "-c", "cat private "+dir+"/absent").WantOut("")
	user.Supctl("shell", "--worktree", "w", "--hide", "typo", "--", "-c", "true").WantCode(125).WantErr("typo").WantNowhere("the work is in")
	harness.WriteFile(t, s.User, dir+"/.cordon.yaml", "hide: [/data/key]\n")
	data := s.TempDir(harness.File{Name: "key", Content: "key\n"}, harness.File{Name: "open", Content: "open\n"})
	user.Supctl("shell", "--mount", data+":/data", "--", "-c", "cat /data/*").WantOut("open\n")
}

func TestAHiddenPathThatTheUserMakesDuringARunIsHidden(t *testing.T) {
	harness.NativeOnly(t, harness.WritesHost)
	s := harness.Start(t)
	user, _, _ := agentProject(s, harness.File{Name: "conf/open", Content: "open\n"},
		harness.File{Name: ".cordon.yaml", Content: "hide: [.env, conf/key, new/deep/key, vault]\n"})
	// The names, and the directories above them, can be neither led elsewhere nor moved aside.
	user.Supctl("shell", "--", "-c", `mkdir other; for try in 'ln -s shown .env' 'ln conf/open conf/key' 'ln -s other new' 'mv other new' 'mv conf moved' 'mv other vault' 'ln -s other link'
		do $try 2>/dev/null && echo $try; done; rm link; rmdir other`).WantOut("ln -s other link\n")

	agent := user.Background("shell", "--", "-c", `cat conf/open; look() { cat .env conf/key new/deep/key vault/key 2>/dev/null; }
		until [ -e shown ]; do look; done; look; cat shown; git add -A; git diff --cached --name-only`)
	agent.AwaitOut("open")
	user.Script(`mkdir -p new/deep vault; for f in .env conf/key new/deep/key vault/key; do echo secret >$f; echo secret >$f.tmp; mv $f.tmp $f; done
		echo shown >draft; mv draft shown`).OK()
	agent.Wait().WantOut("open\nshown\nshown\n")

	user.Script("rm -r new; ln -s conf new; rm conf/key").OK()
	user.Supctl("shell", "--", "-c", "true").WantCode(125).WantErr("new/deep/key is a symbolic link, or lies beneath one")
}

func TestAnAgentsHomeAndCachesLastForItsProjectAlone(t *testing.T) {
	s := harness.Start(t, harness.Config("disks: {size: 64MiB}"))
	user, home, _ := agentProject(s)
	harness.WriteFile(t, s.User, home+"/.config/cordon/profiles/mine.yaml", "binary: sh\nseed: [{path: ~/.mine/settings.json}, {path: ~/.mine/skills}]")
	const settings = `{"model": "small", "apiKey": "s3cret"}`
	harness.WriteFile(t, s.User, home+"/.mine/settings.json", settings)
	harness.WriteFile(t, s.User, home+"/.mine/skills/a/run", "#!/bin/sh\necho skill\n")
	mine := func(user harness.Caller, script string) harness.Result {
		return user.Supctl("agent", "mine", "--", "-c", script)
	}
	const look = `grep -o 'small\|large\|s3cret' ~/.mine/settings.json; cat ~/note $XDG_CACHE_HOME/built 2>/dev/null; true`

	mine(user, `~/.mine/skills/a/run; sed -i s/small/large/ ~/.mine/settings.json; echo note >~/note; echo built >$XDG_CACHE_HOME/built`).
		WantOut("skill\n").WantErr("may hold a secret: apiKey")
	mine(user, look).WantOut("large\nnote\nbuilt\n").WantNowhere("supctl:")
	user.Supctl("shell", "--", "-c", look).WantOut("built\n")
	mine(user.In(s.TempDir()), look).WantOut("small\n")
	if got := harness.ReadFile(t, home+"/.mine/settings.json"); got != settings {
		t.Errorf("the user's own settings are now %q", got)
	}

	harness.WriteFile(t, s.User, home+"/bin/claude", "#!/bin/sh\ngrep -rh '' ~; env\n")
	harness.WriteFile(t, s.User, home+"/.claude/settings.json", `{"permissions": {"allow": ["Bash(tool SEKRET https://a.test/)", "Read(docs)"]},
		"env": {"DB_PIN": "918273", "DISABLE_COST_WARNINGS": "1", "CLAUDE_CODE_MAX_OUTPUT_TOKENS": "9000"}}`)
	user.Env("ANTHROPIC_API_KEY=key-of-the-user").Supctl("claude").WantCode(0).WantErr("lacks DB_PIN;").WantNowhere("SEKRET").WantNowhere(`"918273"`).
		WantOutHas("Read(docs)", "DISABLE_COST_WARNINGS", "CLAUDE_CODE_MAX_OUTPUT_TOKENS=9000")
}

func TestAnAgentHasTheToolchainsOfSubdirectoriesAndStartsWithoutABrokenOne(t *testing.T) {
	s := harness.Start(t, harness.Config("disks: {size: 64MiB}"))
	user, home, _ := agentProject(s, harness.File{Name: "services/web/package.json", Content: "{}"}, harness.File{Name: "tools/go.mod"},
		harness.File{Name: "node_modules/x/Cargo.toml"})
	harness.WriteFile(t, s.User, home+"/bin/npm", "#!/bin/sh\necho '{\"registry\": \"http://a.test\"}'\n")
	harness.WriteFile(t, s.User, home+"/bin/go", "#!/bin/sh\nexit 1\n")
	harness.WriteFile(t, s.User, home+"/bin/cargo", "#!/bin/sh\nexit 1\n")
	user.Supctl("shell", "--", "-c", "command -v npm; curl -sS http://a.test/").
		WantOut("/run/profile/bin/npm\na.test / via 192.0.2.10\n").WantErr("go is not set up").WantNowhere("cargo")
}

func TestCargosDownloadsLastBesideItsSettings(t *testing.T) {
	s := harness.Start(t, harness.Config("disks: {size: 64MiB}"))
	user, home, _ := agentProject(s, harness.File{Name: "Cargo.toml"})
	harness.WriteFile(t, s.User, home+"/bin/cargo", `#!/bin/sh
		echo '{"source": {"crates-io": {"replace-with": "ours"}, "ours": {"registry": "sparse+http://a.test/"}}}'`)
	const script = `cd $CARGO_HOME; grep -o a.test config.toml; mkdir -p registry; echo crate >>registry/list; cat registry/list`
	user.Supctl("shell", "--", "-ec", script).WantOut("a.test\ncrate\n")
	user.Supctl("shell", "--", "-ec", script).WantOut("a.test\ncrate\ncrate\n")
}
