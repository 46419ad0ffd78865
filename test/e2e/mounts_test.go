package e2e

import (
	"fmt"
	"os"
	"strings"
	"syscall"
	"testing"

	"github.com/cordon/cordon/test/harness"
)

// hostDir makes a directory outside /tmp, which no sandbox shares with the host.
func hostDir(t *testing.T, parent string) string {
	t.Helper()
	harness.World(t)
	// The world has a mount namespace of its own, so the machine sees none of this.
	harness.Check(t, syscall.Mount("test", parent, "tmpfs", 0, "mode=755"))
	t.Cleanup(func() { _ = syscall.Unmount(parent, syscall.MNT_DETACH) })
	dir := parent + "/alice"
	harness.Mkdir(t, harness.Alice, dir)
	return dir
}

func specFile(t *testing.T, text string) string {
	t.Helper()
	return harness.TempDir(t, harness.Alice, harness.File{Name: "spec.yaml", Content: text}) + "/spec.yaml"
}

func TestAMountIsReadOnlyAllTheWayDownUnlessMarkedWritable(t *testing.T) {
	s := harness.Start(t)
	dir := s.TempDir(harness.File{Name: "file", Content: "top"}, harness.File{Name: "sub/covered", Content: "hidden by a mount"})
	harness.Check(t, syscall.Mount("test", dir+"/sub", "tmpfs", 0, "mode=777"))
	defer syscall.Unmount(dir+"/sub", syscall.MNT_DETACH) //nolint:errcheck // The world ends with the tests.

	s.Sh("cat /data/file; ls /data/sub", "--mount", dir+":/data").WantOut("top")
	for _, file := range []string{"/data/new", "/data/sub/new"} {
		s.Sh("touch "+file, "--mount", dir+":/data").WantFailure().WantErr("Read-only")
		s.Sh("touch "+file, "--mount", dir+":/data:rw").OK()
	}
}

func TestFullShowsWhatTheCallerCanReadAndConfinesWrites(t *testing.T) {
	s := harness.Start(t)
	dir := hostDir(t, "/srv")
	harness.WriteFile(t, harness.Alice, dir+"/notes", "mine")
	harness.WriteFile(t, harness.Bob, "/srv/bob/secret", "not hers")
	harness.Check(t, os.Chmod("/srv/bob", 0o700))

	s.Sh("cat " + dir + "/notes").WantFailure()
	box := s.Launch("--filesystem", "full", "--workspace", s.TempDir())
	box.Sh("cat " + dir + "/notes").WantOut("mine")
	box.Sh("cat /srv/bob/secret").WantFailure().WantErr("Permission denied")
	box.Sh("echo x >" + dir + "/notes").WantFailure().WantErr("Read-only")
	box.Sh(`touch new "$HOME/new" /tmp/new /var/tmp/new; test ! -e ` + s.Socket).OK()
	if waivers := box.Inspect().Isolation.GetWaivers(); len(waivers) != 1 || waivers[0].GetField() != "filesystem" {
		t.Errorf("waivers: %v", waivers)
	}
}

func TestHostSocketsAreDeadUnlessMounted(t *testing.T) {
	s := harness.Start(t)
	for parent, mode := range map[string]string{"/srv": "full", "/opt": "scoped"} {
		socket := hostDir(t, parent) + "/agent.sock"
		harness.ServeUnix(t, harness.Alice, socket, harness.Says("agent"))
		dial := fmt.Sprintf("test -S %[1]s || exit 125; curl -sS --unix-socket %[1]s http://localhost/", socket)
		s.Sh(dial, "--filesystem", mode).WantFailure()
		s.Sh(dial, "--filesystem", mode, "--mount", socket).WantOut("agent /\n")
	}
}

func TestFullIsRefusedWhereTheOperatorSharesOnlySomeRoots(t *testing.T) {
	s := harness.Start(t, harness.Config("shared_roots: [/srv]"))
	s.Run("--filesystem", "full", "--", "true").WantCode(125).WantErr("spec.filesystem", "/srv")
	s.Run("--filesystem", "scoped", "--", "true").OK()
}

func TestHiddenPathsAreEmptyAndProtectedOnesCannotBeReplaced(t *testing.T) {
	harness.NativeOnly(t, harness.WritesHost)
	s := harness.Start(t)
	files := []harness.File{{Name: ".env", Content: "TOKEN"}, {Name: "keys/id", Content: "TOKEN"}, {Name: "ci/jobs/build.yml", Content: "safe"}}
	for _, script := range []string{
		"grep -r TOKEN .env", "grep -r TOKEN keys", "rm .env",
		"echo evil >ci/jobs/build.yml", "rm ci/jobs/build.yml", "ln ci/jobs/build.yml link", "mv ci/jobs ci/old", "mv ci old",
	} {
		dir := s.TempDir(files...)
		s.Sh(script, "--workspace", dir, "--hide", ".env", "--hide", dir+"/keys", "--protect", "ci/jobs/build.yml").WantFailure().WantNowhere("TOKEN")
		if got := harness.ReadFile(t, dir+"/.env") + harness.ReadFile(t, dir+"/ci/jobs/build.yml"); got != "TOKENsafe" {
			t.Errorf("after %q the host has %q", script, got)
		}
		s.Sh(script, "--workspace", dir).OK()
	}
	s.Sh("touch ci/jobs/other && cat ci/jobs/build.yml", "--workspace", s.TempDir(files...), "--protect", "ci/jobs/build.yml").WantOut("safe")
}

func TestACoverThatCannotBeMadeFailsTheLaunch(t *testing.T) {
	s := harness.Start(t)
	dir := s.TempDir(harness.File{Name: "real", Content: ""})
	harness.Check(t, os.Symlink("real", dir+"/link"))
	s.Sh("true", "--workspace", dir, "--hide", "missing").WantCode(125).WantErr("spec.hide[0]", dir+"/missing")
	s.Sh("true", "--workspace", dir, "--protect", "link").WantCode(125).WantErr("spec.protect[0]", "symbolic link")
	if entries, _ := os.ReadDir(dir); len(entries) != 2 {
		t.Errorf("the host's tree now has %v", entries)
	}
}

func TestACoverThatTheHostKnocksOffIsPutBackOrStopsTheNextCommand(t *testing.T) {
	harness.NativeOnly(t, harness.WritesHost)
	s := harness.Start(t)
	for _, save := range []string{"mv key key.bak; echo TOKEN >key; mv rules rules.bak; echo new >rules", "echo TOKEN >t; mv t key; echo new >t; mv t rules"} {
		host := s.In(s.TempDir(harness.File{Name: "key", Content: "old"}, harness.File{Name: "rules", Content: "old"}))
		guarded := host.Launch("--workspace", ".", "--hide", "key", "--protect", "rules")
		unguarded := host.Launch("--workspace", ".", "--protect", "rules", "--unguarded")
		host.Host("sh", "-ec", save).OK()
		guarded.Sh("echo more >>rules || rm rules || mv key moved || cat key rules").WantOut("new\n")
		unguarded.Exec("true").WantCode(125).WantErr("may not be confined", "/rules")
	}
}

func TestPrivateFilesAreBounded(t *testing.T) {
	box := harness.Start(t).Launch("--memory", "64MiB", "--tmpfs", "/cache:1MiB")
	box.Sh("head -c 1000000 /dev/zero >/cache/fits").OK()
	box.Sh("head -c 1000000 /dev/zero >/cache/more").WantFailure().WantErr("No space")
	box.Sh("head -c 100000000 /dev/zero >/tmp/large").WantFailure().WantErr("No space")
	box.Sh("rm /tmp/large && echo again >/tmp/small").OK()
}

func TestTwoSandboxesShareAWorkspaceAndNothingElse(t *testing.T) {
	harness.NativeOnly(t, harness.WritesHost)
	s := harness.Start(t)
	dir := s.TempDir()
	first, second := s.Launch("--workspace", dir), s.Launch("--workspace", dir)
	first.Sh(`echo shared >file; touch "$HOME/own" /tmp/own /dev/shm/own`).OK()
	second.Sh(`cat file; find "$HOME" /tmp /dev/shm -type f`).WantOut("shared\n" + dir + "/file\n")
}

func TestAHostWorkingDirectoryIsTranslatedOrRefused(t *testing.T) {
	s := harness.Start(t)
	workspace, data, outside := s.TempDir(harness.File{Name: "src/x"}), s.TempDir(harness.File{Name: "sub/x"}), s.TempDir()
	box := s.Launch("--workspace", workspace, "--mount", data+":/data")
	for cwd, want := range map[string]string{workspace + "/src": workspace + "/src", data + "/sub": "/data/sub", "src": workspace + "/src", "/tmp": "/tmp"} {
		box.Sh("pwd", "--cwd", cwd).WantOut(want + "\n")
	}
	box.Sh("pwd", "--cwd", outside).WantCode(125).WantErr(outside)
}

func TestLayoutRolesHaveTheirPlacesAndAccess(t *testing.T) {
	s := harness.Start(t)
	outputs, uploads, skill := s.TempDir(), s.TempDir(harness.File{Name: "in", Content: "upload "}), s.TempDir(harness.File{Name: "SKILL", Content: "skill"})
	box := s.Launch("-f", specFile(t, fmt.Sprintf(`
layout:
  outputs: {source: %s}
  uploads: {source: %s}
  tool_results: {}
  transcripts: {}
  scratch: {}
  skills: {pdf: {source: %s}}
`, outputs, uploads, skill)))
	box.Sh("cd /mnt; cat user-data/uploads/in skills/pdf/SKILL >user-data/outputs/result && touch user-data/scratch/tmp").OK()
	if entries, _ := os.ReadDir(outputs); len(entries) != 1 || harness.ReadFile(t, outputs+"/result") != "upload skill" {
		t.Errorf("the host's outputs are %v", entries)
	}
	for _, dir := range []string{"user-data/uploads", "user-data/tool_results", "transcripts", "skills/pdf"} {
		box.Sh("touch /mnt/" + dir + "/x").WantFailure().WantErr("Read-only")
	}
	l := box.Inspect().Sandbox.GetSpec().GetLayout()
	got := strings.Join([]string{l.GetOutputs().GetSource(), l.GetScratch().GetTarget(), l.GetSkills()["pdf"].GetTarget()}, " ")
	if want := outputs + " /mnt/user-data/scratch /mnt/skills/pdf"; got != want {
		t.Errorf("resolved layout: %s, want %s", got, want)
	}
	s.Supctl("launch", "-f", specFile(t, "layout: {outputs: {source: 's3://bucket/out'}}")).WantCode(125).WantErr("s3")
}

func TestALinkThatOneRunPlantsDoesNotRedirectTheNextRunsGrants(t *testing.T) {
	s := harness.Start(t)
	secret := s.TempDir(harness.File{Name: ".env", Content: "TOKEN"})
	for name, c := range map[string]struct{ workspace, mount, plant string }{
		"to an uncovered view of the workspace": {"", "/out", "rmdir out; ln -s . out"},
		"out of the workspace":                  {"", "/out", "rmdir out; ln -s " + secret + " out"},
		"in place of the workspace":             {"/out", "", "mv /grant/out /grant/old; ln -s " + secret + " /grant/out"},
	} {
		t.Run(name, func(t *testing.T) {
			dir := s.TempDir()
			harness.Mkdir(t, harness.Alice, dir+"/out")
			flags := []string{"--workspace", dir + c.workspace, "--mount", dir + c.mount + ":/grant:rw"}
			s.T(t).Sh(c.plant, flags...).OK()
			s.T(t).Sh("true", flags...).WantCode(125).WantErr("symbolic link", "planted")
		})
	}
}
