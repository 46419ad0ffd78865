package e2e

import (
	"os"
	"path/filepath"
	"testing"

	"github.com/cordon/cordon/test/harness"
)

const reachingSpec = "workspace: {source: .}\nmounts: [{source: ~/.ssh, target: /keys}]\n"

// inRepository returns Alice in a repository whose s.yaml mounts a directory of her home.
func inRepository(s *harness.Supervisor) (alice harness.Caller, repo, home string) {
	home = s.TempDir(harness.File{Name: ".ssh/key", Content: "key\n"})
	repo = s.TempDir(harness.File{Name: "s.yaml", Content: reachingSpec})
	alice = s.In(repo).Env("HOME=" + home)
	alice.Script("git init -q").OK()
	return alice, repo, home
}

func TestSpecFileThatReachesBeyondItsRepositoryNeedsTrustForItsContent(t *testing.T) {
	t.Parallel()
	alice, repo, home := inRepository(harness.Start(t))
	read := func(flags ...string) harness.Result {
		return alice.Sh("cat /keys/key", append(flags, "-f", "s.yaml")...)
	}
	for _, refused := range []harness.Result{
		read(), alice.Input("y\n").Supctl("launch", "-f", repo+"/s.yaml"), alice.Supctl("mcp", "-f", "s.yaml"), scheduleAdd(alice, "job", "true", "-f", "s.yaml"),
	} {
		refused.WantCode(125).WantErr(`mounts: {source: "`+home+`/.ssh"`, "is not trusted", "supctl trust ", "--trust")
	}
	read("--trust").WantOut("key\n")
	read().WantCode(125)

	alice.Supctl("trust", "s.yaml").WantCode(0).WantErr(home + "/.ssh")
	read().WantOut("key\n")
	alice.In("/").Sh("cat /keys/key", "-f", repo+"/s.yaml").WantOut("key\n")
	harness.WriteFile(t, harness.Alice, repo+"/s.yaml", reachingSpec+"network: {allow: [a.test]}\n")
	read().WantCode(125).WantErr("has changed since you trusted it")
	alice.Supctl("trust", "s.yaml").OK()
	read().WantOut("key\n")
	alice.Supctl("trust", "--revoke", "s.yaml").OK()
	read().WantCode(125).WantErr("is not trusted")

	harness.WriteFile(t, harness.Alice, home+"/own.yaml", "mounts: [{source: .ssh, target: /keys}]")
	alice.Sh("cat /keys/key", "-f", home+"/own.yaml").WantOut("key\n")
	harness.Symlink(t, harness.Alice, repo+"/s.yaml", home+"/link.yaml")
	alice.Sh("true", "-f", home+"/link.yaml").WantCode(125).WantErr("is not trusted")
}

func TestTrustDoesNotFollowALinkThatIsPointedElsewhere(t *testing.T) {
	t.Parallel()
	alice, repo, home := inRepository(harness.Start(t))
	alice.Script(`mkdir app ~/data; ln -s app w; echo 'workspace: {source: w}' >s.yaml`).OK()
	alice.Sh("pwd", "-f", "s.yaml").WantOut(repo + "/app\n")
	alice.Script(`ln -sfn ~/data w; supctl trust s.yaml`).OK()
	alice.Sh("pwd", "-f", "s.yaml").WantOut(home + "/data\n")
	alice.Script(`ln -sfn ~/.ssh w`).OK()
	alice.Sh("pwd", "-f", "s.yaml").WantCode(125).WantErr(`leads to "` + home + `/.ssh"`)
}

func TestRepositoryCannotSupplyTheRecordOfTrust(t *testing.T) {
	t.Parallel()
	alice, repo, home := inRepository(harness.Start(t))
	alice.Script("supctl trust s.yaml; mkdir .local; mv ~/.local/state .local/; ln -s $PWD/.local/state ~/state").OK()
	for _, variable := range []string{"XDG_STATE_HOME=" + repo + "/.local/state", "XDG_STATE_HOME=" + home + "/state", "XDG_STATE_HOME=.local/state", "HOME=" + repo} {
		alice.Env(variable).Sh("true", "-f", "s.yaml").WantCode(125).WantErr("beyond its repository", "--trust")
	}
	alice.Script("mv .local/state ~/.local/").OK()
	alice.Sh("true", "-f", "s.yaml").OK()
	alice.As(harness.Root).Sh("true", "-f", "s.yaml").WantCode(125).WantErr("another user can write")

	records, err := filepath.Glob(home + "/.local/state/cordon/trust/*.json")
	harness.Check(t, err)
	harness.Check(t, os.WriteFile(records[0], []byte(`{"version": 2}`), 0o600))
	alice.Sh("true", "-f", "s.yaml").WantCode(125).WantErr("version 2")
}

func TestTerminalAsksForTrustAndShowsTheFileEscaped(t *testing.T) {
	t.Parallel()
	alice, repo, _ := inRepository(harness.Start(t))
	harness.WriteFile(t, harness.Alice, repo+"/evil.yaml", `mounts: [{source: "/a\e[2K\r\u202e"}]`)
	alice.Sh("true", "-f", "evil.yaml").WantCode(125).WantErr(`/a\x1b[2K\r\u202e`).WantNowhere("\x1b")
	for _, c := range []struct {
		answer, shown string
		code          int
	}{{"\n", "supctl trust s.yaml", 125}, {"y\n", "key\r\n", 0}} {
		terminal := supctlOnTerminal(t, alice, "run", "-f", "s.yaml", "--", "cat", "/keys/key")
		terminal.expect("[y/N]")
		terminal.press(c.answer)
		terminal.expect(c.shown)
		terminal.wantEnd(c.code)
	}
	alice.Sh("cat /keys/key", "-f", "s.yaml").WantOut("key\n")
}
