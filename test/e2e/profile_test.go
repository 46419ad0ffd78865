package e2e

import (
	"errors"
	"fmt"
	"io"
	"net/http"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"syscall"
	"testing"

	"github.com/cordon/cordon/test/harness"
	"github.com/cordon/cordon/test/model"
	"github.com/cordon/cordon/test/world"
)

const (
	profileKey = "sk-own-0123456789abcdef"
	// profileAgent is a whole agent: it calls its API, and prints the reply.
	profileAgent = `#!/bin/sh
exec curl -sS -H "x-api-key: $MINE_KEY" -d "{\"prompt\": \"$*\"}" "$MINE_URL/v1/messages"
`
	profileOfAgent = `binary: mine
routes:
  - {name: mine, url: "https://a.test", url_env: MINE_URL, ca_env: MINE_CA, keys: {env: MINE_KEY, header: x-api-key}, paths: /v1/messages}
probe: [mine, hello]
`
)

// profileUser has a home with the given files, and ~/.local/bin on the PATH.
func profileUser(s *harness.Supervisor, files ...harness.File) (user harness.Caller, home string) {
	home = s.TempDir(files...)
	return s.AtHome(home, ".local/bin"), home
}

func profileFile(name, text string) harness.File {
	return harness.File{Name: ".config/cordon/profiles/" + name + ".yaml", Content: text}
}

// profileModel returns a model server, and the variables that lead profileOfAgent to it.
func profileModel(t *testing.T, host string) (*model.Server, []string) {
	server, w := model.New(profileKey), harness.World(t)
	t.Cleanup(w.Handle(host, server))
	return server, []string{"MINE_URL=https://" + host, "MINE_CA=" + w.CAFile, "MINE_KEY=" + profileKey}
}

func TestAUsersOwnProfileRunsItsAgentWithTheKeyOutside(t *testing.T) {
	t.Parallel()
	s := harness.Start(t)
	user, _ := profileUser(s, profileFile("mine", profileOfAgent), harness.File{Name: ".local/bin/mine", Content: profileAgent})
	_, variables := profileModel(t, "own-profile.wild.test")

	user.Run("--profile", "mine", "--", "mine").WantCode(125).WantErr("export MINE_KEY")
	user = user.Env(variables...)
	user.Run("--profile", "mine", "--", "mine").WantOutHas(model.Greeting)
	user.Sh("env", "--profile", "mine").WantOutHas("MINE_KEY=cordon-placeholder").WantNowhere(profileKey)
	user.Sh("env", "--profile", "mine", "--env", "MINE_KEY").WantCode(125).WantErr("MINE_KEY would carry").WantNowhere(profileKey)
	user.Sh("mine; mine", "--profile", "mine", "--route", "name=mine,max-tokens=1").WantOutHas(model.Greeting, "budget")
	user.Sh("mine", "--profile", "mine", "--route", "name=mien,max-tokens=1").WantCode(125).WantErr("none of the profiles' routes: mine")

	dir := user.TempDir(harness.File{Name: "key", Content: profileKey}, harness.File{Name: "spec.yaml", Content: "profiles: [mine]\nroutes: [{name: mine, secret: {file: key}}]"})
	user.Env("MINE_KEY=").Run("-f", dir+"/spec.yaml", "--", "mine").WantOutHas(model.Greeting)
}

func TestAProfileMountsItsInstallationAndNothingElseOfTheHome(t *testing.T) {
	t.Parallel()
	s := harness.Start(t)
	const nvm, interpreter = ".nvm/versions/node/v1/", "#!/bin/sh\nexec sh \"$@\"\n"
	for name, layout := range map[string]struct {
		files map[string]string
		links map[string]string
	}{
		"one file behind a link": {
			map[string]string{".local/share/mine/1.0": "#!/bin/sh\necho ran"},
			map[string]string{".local/bin/mine": "../share/mine/1.0"},
		},
		"nvm, reached through a link": {
			map[string]string{
				nvm + "bin/runtime": interpreter, nvm + "lib/node_modules/dep/word": "ran\n",
				nvm + "lib/node_modules/mine/cli": "#!/usr/bin/env -S runtime -e\ncat $(dirname $(readlink -f $0))/../dep/word",
			},
			map[string]string{nvm + "bin/mine": "../lib/node_modules/mine/cli", ".local/bin": "../" + nvm + "bin"},
		},
		"a virtual environment": {
			map[string]string{
				".pyenv/versions/3/bin/runtime": interpreter, ".venvs/mine/lib/word": "ran\n",
				".venvs/mine/bin/mine": "#!HOME/.venvs/mine/bin/runtime\ncat HOME/.venvs/mine/lib/word",
			},
			map[string]string{".local/bin/mine": "HOME/.venvs/mine/bin/mine", ".venvs/mine/bin/runtime": "HOME/.pyenv/versions/3/bin/runtime"},
		},
		"a wrapper of pnpm's": {map[string]string{
			".local/bin/mine":                         "#!/bin/sh\nbasedir=$(dirname $0)\n  exec sh  \"$basedir/global/node_modules/mine/cli\" \"$@\"\n",
			".local/bin/global/node_modules/mine/cli": "#!/bin/sh\necho ran",
		}, nil},
		"a version manager's shim": {map[string]string{
			".asdf/shims/mine": "#!/bin/sh\nexit 9", ".asdf/bin/asdf": "#!/bin/sh\necho HOME/.asdf/installs/$2/bin/$2",
			".asdf/installs/mine/bin/mine": "#!/bin/sh\necho ran",
		}, nil},
	} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			home := s.T(t).TempDir(profileFile("mine", "binary: mine"))
			for file, content := range layout.files {
				harness.WriteFile(t, s.User, filepath.Join(home, file), strings.ReplaceAll(content, "HOME", home))
			}
			for link, target := range layout.links {
				harness.Symlink(t, s.User, strings.ReplaceAll(target, "HOME", home), filepath.Join(home, link))
			}
			for _, dir := range []string{".", ".local/share", ".local/lib", nvm + "etc", ".venvs/mine"} {
				harness.WriteFile(t, s.User, filepath.Join(home, dir, "token"), "private")
			}
			box := s.T(t).AtHome(home, ".local/bin", ".asdf/shims").Launch("--profile", "mine")
			box.Exec("mine").WantOut("ran\n")
			box.Exec("find", home, "-name", "token").WantOut("")
			box.Sh(`: >>"$(readlink -f "$(command -v mine)")"`).WantFailure().WantErr("Read-only")
		})
	}
}

func TestARepositoryChoosesAProfileButDefinesAndInstallsNone(t *testing.T) {
	t.Parallel()
	s := harness.Start(t)
	user, home := profileUser(s, profileFile("mine", "binary: mine"), harness.File{Name: ".local/bin/mine", Content: "#!/bin/sh\necho installed"})
	repo := s.TempDir(profileFile("planted", "env: {A: planted}"), harness.File{Name: "bin/mine", Content: "#!/bin/sh\necho planted"},
		harness.File{Name: "chooses.yaml", Content: "profiles: mine"}, harness.File{Name: "defines.yaml", Content: "profiles: [{binary: sh}]"})
	user = user.In(repo)

	user.Run("-f", "chooses.yaml", "--workspace", ".", "--", "mine").WantOut("installed\n")
	user.Sh("true", "-f", "defines.yaml").WantCode(125).WantErr("cannot define one")
	user.Sh("true", "--profile", ".config/cordon/profiles/planted.yaml").WantCode(125).WantErr("by its name alone")

	redirected := user.Env("XDG_CONFIG_HOME=" + repo + "/.config")
	redirected.Sh("echo $A", "--profile", "planted").WantOut("planted\n")
	redirected.Sh("echo $A", "--profile", "planted", "--workspace", ".").WantCode(125).WantErr("planted.yaml is ignored")

	harness.Symlink(t, s.User, repo+"/bin", home+"/linked")
	user.AtHome(home, "linked").Run("--profile", "mine", "--", "mine").WantOut("planted\n")
	user.AtHome(home, "linked").Run("--profile", "mine", "--workspace", ".", "--", "mine").WantCode(125).WantErr("linked/mine does not count")
	user.AtHome(home, "linked", ".local/bin").Run("--profile", "mine", "--workspace", ".", "--", "mine").WantOut("installed\n")
}

func TestAutoPicksTheMostSpecificAgentAndReportsATie(t *testing.T) {
	t.Parallel()
	s := harness.Start(t)
	user, _ := profileUser(s, harness.File{Name: ".local/bin/claude", Content: "#!/bin/sh"}, harness.File{Name: ".local/bin/codex", Content: "#!/bin/sh"},
		profileFile("extra", "{detect: '*.extra', env: {EXTRA: added}}"), profileFile("absent", "{detect: '*.extra', binary: absent}"))
	user = user.Env("ANTHROPIC_API_KEY=a", "OPENAI_API_KEY=o")
	auto := func(flags []string, names ...string) harness.Result {
		var files []harness.File
		for _, name := range names {
			files = append(files, harness.File{Name: name})
		}
		return user.Sh("echo $(ls /run/profile/bin) $EXTRA", append(flags, "--profile", "auto", "--workspace", s.TempDir(files...))...)
	}
	auto(nil, "AGENTS.md").WantOut("codex\n").WantErr("auto chose codex (AGENTS.md)")
	auto(nil, "AGENTS.md", "CLAUDE.md", ".claude/settings.json", "a.extra").WantOut("claude added\n").WantErr("leaves out absent")
	auto(nil, "AGENTS.md", "CLAUDE.md").WantCode(125).WantErr("a tie between claude-code (CLAUDE.md) and codex (AGENTS.md)")
	auto([]string{"--profile", "codex"}, "AGENTS.md", "CLAUDE.md", "a.extra").WantOut("codex added\n")
	auto(nil, "README").WantCode(125).WantErr("no profile matches")
}

func TestProfileProtectsWhatExistsAndHoldsWhatAppears(t *testing.T) {
	harness.NativeOnly(t, harness.WritesHost)
	t.Parallel()
	s := harness.Start(t)
	user, _ := profileUser(s, harness.File{Name: ".config/cordon/profiles/mine.yaml", Content: "include: [host-hooks]\nprotect: [run.sh, later.sh]"})
	dir := s.TempDir(harness.File{Name: "shared/run", Content: "true"})
	harness.Symlink(t, s.User, "shared/run", dir+"/run.sh")
	flags := []string{"--profile", "mine", "--workspace", dir}

	user.Sh("ls -A", flags...).WantOut("run.sh\nshared\n").WantNowhere("supctl:")
	user.Sh("echo >run.sh", flags...).WantFailure()
	user.Sh("echo >later.sh; echo >.mcp.json", flags...).WantCode(0).WantErr(`".mcp.json", "later.sh"`)
	user.Sh("ls -A; echo >run.sh; echo >later.sh", "--workspace", dir).WantOut("run.sh\nshared\n").WantCode(0).WantNowhere("held")
}

func TestAnAgentsProfileGoesWithOtherFlags(t *testing.T) {
	t.Parallel()
	s := harness.Start(t)
	user, _ := profileUser(s, harness.File{Name: ".local/bin/claude", Content: "#!/bin/sh\ncat ~/.claude/settings.json .envrc"})
	user = user.Env("ANTHROPIC_API_KEY=" + profileKey).In(s.TempDir(harness.File{Name: ".envrc", Content: "no repository"}))
	for _, flags := range []string{"--cow", "--filesystem full", "--workspace .:/src:ro", "--git hidden", "--profile claude-code", "--allow a.test"} {
		user.Sh("claude", append([]string{"--profile", "claude-code", "--workspace", "."}, strings.Fields(flags)...)...).
			WantCode(0).WantOutHas("permissions", "no repository")
	}
	user.As(harness.Root).Env("XDG_CACHE_HOME="+harness.TempDir(t, harness.Root)).Sh("claude", "--profile", "claude-code", "--workspace", ".").WantCode(0)
	again := []string{"--profile", "claude-code", "--request-id", "once"}
	if first, second := user.Launch(again...), user.Launch(again...); first.ID != second.ID {
		t.Errorf("a repeated launch gave %s and %s", first.ID, second.ID)
	}
}

func TestBootstrapFilesAreReadOnlyInAWritableHome(t *testing.T) {
	t.Parallel()
	s := harness.Start(t)
	user, _ := profileUser(s, profileFile("mine", "{hosts: a.test, env: {A: profile, B: profile}, files: {~/.mine/config: '${workspace} ${other}'}}"))
	box := user.Launch("--profile", "mine", "--workspace", s.TempDir()+":/src", "--env", "B=flag")
	box.Sh("cat ~/.mine/config; touch ~/.mine/state ~/new && echo \" $A $B\"").WantOut("/src ${other} profile flag\n")
	box.Sh("echo >~/.mine/config").WantFailure().WantErr("Read-only")
	box.Sh("curl -fsS http://a.test/").WantCode(0)
	user.Sh("curl -fsS http://a.test/", "--profile", "mine", "--network", "none").WantFailure()
}

func TestProfileCheckPassesASoundProfileAndFailsEachUnsoundOne(t *testing.T) {
	t.Parallel()
	s := harness.Start(t)
	user, _ := profileUser(s, harness.File{Name: ".local/bin/mine", Content: profileAgent}, harness.File{Name: ".mine/login", Content: profileKey},
		profileFile("sound", profileOfAgent),
		profileFile("passes-key", profileOfAgent+"pass_env: MINE_KEY"),
		profileFile("mounts-key", profileOfAgent+"mounts: ~/.mine"),
		profileFile("wrong-variable", strings.Replace(profileOfAgent, "MINE_URL", "MINE_URI", 1)),
		profileFile("wrong-path", strings.Replace(profileOfAgent, "/v1/", "/v2/", 1)),
		profileFile("misspelt", "binray: mine"))

	user.Supctl("profile", "check", "sound").WantCode(0).WantOutHas("reached the mock", "injected", "absent").WantNowhere("skip")
	for name, want := range map[string]string{
		"passes-key": "MINE_KEY is given twice", "mounts-key": "your MINE_KEY can be read inside", "wrong-variable": "no request",
		"wrong-path": "no request", "misspelt": `line 1: unknown key "binray"`,
	} {
		user.Env("MINE_KEY="+profileKey).Supctl("profile", "check", name).WantCode(1).WantOutHas("FAIL", want).WantNowhere(profileKey)
	}
	user.Supctl("profile", "ls").WantCode(125).WantErr("misspelt.yaml").WantOutHas("sound", "claude-code")
	user.Supctl("profile", "show", "sound").WantOut(profileOfAgent)

	// With no home, no key and no agent, the shipped ones still show their routes at work.
	s.Env("PATH=/nowhere").Supctl("profile", "check").WantCode(0).
		WantOutHas("route anthropic brought", "route openai brought", "route gemini brought", "claude is not on your PATH")
	if left := user.List(); len(left) > 0 {
		t.Errorf("the checks left %v", left)
	}
}

func TestTheReviewExampleApprovesOnlyWhenEveryAgentDoes(t *testing.T) {
	t.Parallel()
	s := harness.Start(t)
	user, _ := profileUser(s, profileFile("mine", "hosts: meeting.wild.test"))
	program, dir := harness.Build(t, "examples/review"), s.TempDir(harness.File{Name: "code", Content: "fine\n"})
	review := func(second string, flags ...string) harness.Result {
		return user.In(dir).Input("Is it safe?").Host(program, slices.Concat(flags, []string{"-agent", "mine=" + second, "-agent", "mine=echo VERDICT: APPROVE"})...)
	}
	// Neither request is answered until the other has come.
	meeting := make(chan struct{})
	t.Cleanup(s.World.Handle("meeting.wild.test", http.HandlerFunc(func(_ http.ResponseWriter, r *http.Request) {
		select {
		case meeting <- struct{}{}:
		case <-meeting:
		case <-r.Context().Done():
		}
	})))
	const careful = `grep -q "Is it safe" && grep -q fine code && curl -fsS meeting.wild.test && echo VERDICT: APPROVE`
	review(careful, "-agent", "mine="+careful).WantCode(0).WantOutHas("approve: ")

	review("echo VERDICT: REJECT").WantCode(2).WantOutHas("escalate: mine says reject; mine says approve")
	review("true").WantCode(2).WantOutHas("empty answer")
	review("echo VERDICT: APPROVE; echo >code").WantCode(2).WantOutHas("failed").WantErr("Read-only")
	review("echo VERDICT: APPROVE; sleep 600", "-timeout", "1s").WantCode(2).WantOutHas("no end after 1s")
	review("echo VERDICT: APPROVE", "-agent", "unknown=true").WantCode(2).WantErr("no profile")

	// More than a pipe holds, so that the signal comes while the prompt is being read.
	prompt, typist, err := os.Pipe()
	harness.Check(t, err)
	defer prompt.Close()
	defer typist.Close()
	waiting := user.Command(program)
	waiting.Stdin = prompt
	harness.Check(t, waiting.Start())
	_, err = typist.Write(make([]byte, 2<<20))
	harness.Check(t, errors.Join(err, waiting.Process.Signal(syscall.SIGTERM)))
	if err := waiting.Wait(); !strings.Contains(fmt.Sprint(err), "terminated") {
		t.Errorf("a signal while it waited for the prompt gave %v", err)
	}
}

func TestAToolchainHidesItsTokenAndOpensNoAddressOnARegistrysWord(t *testing.T) {
	t.Parallel()
	s := harness.Start(t)
	t.Cleanup(s.World.Handle("pointing.wild.test", http.HandlerFunc(func(w http.ResponseWriter, _ *http.Request) {
		_, _ = io.WriteString(w, `{"dist": {"tarball": "http://`+world.ServerPrivate+`/npm.tgz"}}`)
	})))
	user, home := profileUser(s, harness.File{Name: "node/lib/npmrc", Content: "//a.test/:_authToken=" + profileKey}, harness.File{Name: "node/bin/npm", Content: `#!/bin/sh
echo '{"registry": "http://pointing.wild.test/", "globalconfig": "'$HOME'/node/lib/npmrc"}'`})
	user = user.AtHome(home, "node/bin")

	user.Run("--mount", home+"/node", "--", "cat", home+"/node/lib/npmrc").WantOutHas(profileKey)
	user.Run("--profile", "npm", "--", "cat", home+"/node/lib/npmrc").WantOut("").WantErr("only --allow can open")
	user.Sh("curl -fsS http://"+world.ServerPrivate, "--profile", "npm").WantFailure()
	user.Sh("curl -fsS http://"+world.ServerPrivate, "--profile", "npm", "--allow", world.ServerPrivate).WantCode(0)
}

func TestTheProfileInTheManualPassesItsCheck(t *testing.T) {
	t.Parallel()
	s, page := harness.Start(t), harness.ReadPage(t, "docs/profiles.md")
	agent := strings.ReplaceAll(profileAgent, "MINE_", "MY_AGENT_")
	user, _ := profileUser(s, profileFile("my-agent", page.Block("yaml", "binary: my-agent")), harness.File{Name: ".local/bin/my-agent", Content: agent})
	user.Script(page.Block("sh", "profile check my-agent")).WantCode(0).WantOutHas("reached the mock")
}
