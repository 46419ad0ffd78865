package e2e

import (
	"os"
	"path/filepath"
	"testing"

	"golang.org/x/sys/unix"

	"github.com/cordon/cordon/test/harness"
	"github.com/cordon/cordon/test/testenv"
)

// pathsHome gives Alice the home directory that she has inside, on the world's host.
func pathsHome(t *testing.T) string {
	harness.Check(t, unix.Mount("homes", "/home", "tmpfs", 0, "mode=755"))
	t.Cleanup(func() { harness.Check(t, unix.Unmount("/home", unix.MNT_DETACH)) })
	harness.Mkdir(t, harness.Alice, "/home/cordon")
	return "/home/cordon"
}

func TestWorkspaceIsAtItsHostPathAndWorkspaceLeadsToIt(t *testing.T) {
	s := harness.Start(t)
	image := imageDirectory(t, harness.Alice, append(imageBase(t), imageFile("workspace/of-the-image", ""))...)
	for name, flags := range map[string][]string{"scoped": nil, "full": {"--filesystem", "full"}, "an image": {"--image", image, "--root"}} {
		t.Run(name, func(t *testing.T) {
			dir := filepath.Join(s.TempDir(harness.File{Name: "my app/.env", Content: "secret"}, harness.File{Name: "my app/data/.keep"}), "my app")
			data := s.TempDir(harness.File{Name: "d", Content: "mounted\n"})
			box := s.T(t).In(dir).Launch(append(flags, "--workspace", ".", "--hide", "/workspace/.env", "--mount", data+":/workspace/data")...)
			box.Sh(`pwd -P; mkdir '` + dir + `/out'; echo r >'` + dir + `/out/f'; cat /workspace/out/f .env data/d; ls /workspace/`).
				WantOut(dir + "\nr\nmounted\ndata\nout\n")
			box.Sh("pwd -P", "--cwd", "/workspace/out").WantOut(dir + "/out\n")
			s.T(t).In(data).Supctl("cp", box.ID+":/workspace", "copy").OK()
			box.Flush()
			s.T(t).Host("cat", dir+"/out/f", data+"/copy/out/f").WantOut("r\nr\n")
			if got := box.Inspect().Sandbox.GetSpec().GetWorkspace().GetTarget(); got != dir {
				t.Errorf("the spec's target is %q", got)
			}
		})
	}
	s.Sh("pwd; test ! -e /workspace", "--workspace", s.TempDir()+":/src").WantOut("/src\n")
	s.Sh("pwd -P").WantOut("/workspace\n")
}

func TestWorkspaceNamedThroughALinkHasBothItsPaths(t *testing.T) {
	s := harness.Start(t)
	dir, link := s.TempDir(harness.File{Name: "sub/x"}), filepath.Join(s.TempDir(), "link")
	harness.Symlink(t, harness.Alice, dir, link)
	box := s.Launch("--workspace", link, "--mount", link+"/sub/x:"+link+"/sub/x")
	box.Sh("pwd -P; echo a >" + link + "/a; echo b >" + dir + "/b").WantOut(dir + "\n")
	box.Flush()
	s.Host("cat", dir+"/a", dir+"/b").WantOut("a\nb\n")

	s.Kill()
	s.Restart()
	box.Sh("pwd -P; cat /workspace/a", "--cwd", link).WantOut(dir + "\na\n")
}

func TestVirtualEnvironmentWorksOnBothSides(t *testing.T) {
	testenv.RequireTool(t, "/usr/bin/python3")
	s := harness.Start(t)
	// As pip writes a package's script: with the environment's path on its first line.
	const create = `/usr/bin/python3 -m venv --without-pip $0
		$0/bin/python -c 'import sys; print(f"#!{sys.executable}\nimport sys; print(sys.prefix)")' >$0/bin/tool; chmod +x $0/bin/tool`
	dir := s.TempDir()
	alice := s.In(dir)
	alice.Host("sh", "-ec", create, "outside").OK()
	alice.Run("--workspace", ".", "--", "sh", "-ec", create, "inside").OK()
	alice.Run("--workspace", ".", "--", "outside/bin/tool").WantOut(dir + "/outside\n")
	alice.Host("inside/bin/tool").WantOut(dir + "/inside\n")
}

func TestWritingBesideTheWorkspaceIsAnErrorAndNotALoss(t *testing.T) {
	s, home := harness.Start(t), pathsHome(t)
	for _, dir := range []string{"/src/app", "/.config/editor", "/go/src/module"} {
		harness.Mkdir(t, harness.Alice, home+dir)
	}
	box := s.Launch("--workspace", home+"/src/app")
	box.Sh("mkdir ../sibling").WantFailure().WantErr("Permission denied")
	box.Sh("mv ~/src ~/aside").WantFailure()
	box.Sh("touch ~/private ~/src/app/kept; echo $HOME").WantOut(home + "\n")
	box.Flush()
	s.In(home).Host("ls", ".", "src/app").WantOut(".:\ngo\nsrc\n\nsrc/app:\nkept\n")

	s.Sh("mkdir ~/.config/tool", "--workspace", home+"/.config/editor").OK()
	s.Sh("mkdir ~/go/pkg", "--workspace", home+"/go/src/module").OK()
}

func TestHomeStaysPrivateWhenTheWorkspaceIsAtItsPath(t *testing.T) {
	s, home := harness.Start(t), pathsHome(t)
	s.Sh("touch ~/.history made; pwd", "--workspace", home).WantOut(home + "\n")
	s.Host("ls", "-A", home).WantOut("made\n")
}

func TestWorkspaceWhoseHostPathIsNeededIsAtWorkspace(t *testing.T) {
	s := harness.Start(t)
	parent := s.TempDir(harness.File{Name: "app/f", Content: "mine\n"})
	dir := parent + "/app"
	for why, flags := range map[string][]string{
		"is the target of a mount": {"--mount", dir + ":rw"},
		parent + " is the target":  {"--mount", s.TempDir() + ":" + parent},
		"is hidden or protected":   {"--mount", parent, "--hide", parent},
	} {
		s.Sh("pwd -P; cat f", append(flags, "--workspace", dir)...).WantOut("/workspace\nmine\n").WantErr("the workspace is at /workspace", why)
	}
	s.Sh("pwd -P; id -un", "--workspace", "/etc:ro").WantOut("/workspace\ncordon\n").WantErr("needs that path")

	// Under full, root's workload would have to pass through a directory that only root may enter.
	closed := pathsHome(t)
	harness.Mkdir(t, harness.Bob, closed+"/app")
	root := s.As(harness.Root)
	root.Sh("pwd -P", "--workspace", closed+"/app", "--filesystem", "full").WantOut(closed + "/app\n")
	harness.Check(t, os.Chmod(closed, 0o700))
	root.Sh("pwd -P", "--workspace", closed+"/app", "--filesystem", "full").WantOut("/workspace\n").WantErr("may not enter")
	root.Sh("pwd -P", "--workspace", closed+"/app").WantOut(closed + "/app\n")
}

func TestRunWithNoWorkspaceSaysThatItsFilesWereDropped(t *testing.T) {
	s := harness.Start(t)
	image := imageDirectory(t, harness.Alice, append(imageBase(t), imageFile("workspace/of-the-image", ""))...)
	for _, flags := range [][]string{nil, {"--image", image}, {"--tmpfs", "/workspace/a/cache:4MiB"}} {
		s.Sh("touch /tmp/x gone; rm gone", flags...).WantCode(0).WantNowhere("dropped")
		s.Sh(`mkdir out; touch "$(printf 'e\033[2J')"`, flags...).WantCode(0).WantErr("were dropped", `"out"`, "--workspace").WantNowhere("\033")
	}
	s.Sh("mkdir out", "--workspace", s.TempDir()).WantCode(0).WantNowhere("dropped")
}
