//go:build sdk

package sdk

import (
	"os"
	"path/filepath"
	"testing"

	"golang.org/x/sys/unix"

	"github.com/cordon/cordon/test/harness"
)

// pythonProject returns Alice in a new project and a virtual environment of her
// own, with the package installed as the page says. The world has no registry, so
// the environment borrows pip and the package's dependencies from the build's.
func pythonProject(t *testing.T, s *harness.Supervisor, page *harness.Page) (alice harness.Caller, dir string) {
	t.Helper()
	tools := filepath.Join(s.World.Dir, "python")
	harness.Mkdir(t, harness.Root, tools)
	harness.Check(t, unix.Mount(harness.Checkout(t, ".cache/sdk/python"), tools, "", unix.MS_BIND, ""))
	t.Cleanup(func() { harness.Check(t, unix.Unmount(tools, unix.MNT_DETACH)) })
	harness.Check(t, unix.Mount("", tools, "", unix.MS_BIND|unix.MS_REMOUNT|unix.MS_RDONLY, ""))

	home, dir := s.TempDir(), s.TempDir()
	alice = s.In(dir).Env("HOME="+home, "CORDON="+build(t, page, "bin/*.whl"), "TOOLS="+tools, "PIP_NO_INDEX=1",
		"PATH="+dir+"/.venv/bin:"+filepath.Dir(harness.Binary(t, "supctl"))+":"+os.Getenv("PATH"))
	alice.Script(`"$TOOLS/bin/python" -m venv --without-pip .venv
		packages='import site; print(site.getsitepackages()[0])'
		"$TOOLS/bin/python" -c "$packages" >"$(python3 -c "$packages")/tools.pth"`).OK()
	alice.Host(dir+"/.venv/bin/python3", "-c", "import cordon").WantFailure()
	alice.Script(page.Block("sh", "pip install")).OK()
	copyOut(t, "sdk/python/tests", filepath.Join(dir, "tests"))
	return withFixtures(t, alice, home), dir
}

func TestPython(t *testing.T) {
	t.Parallel()
	s, page := start(t), harness.ReadPage(t, "docs/python.md")
	alice, dir := pythonProject(t, s, page)

	t.Run("the page works as written", func(t *testing.T) {
		harness.WriteFile(t, harness.Alice, filepath.Join(dir, "first.py"), page.Block("python", "fetch.sh"))
		alice.T(t).Script(page.Block("sh", "first.py")).WantOut(page.Block("text", "refused"))
		runsSecondExample(t, alice, page, filepath.Join(dir, "agent.py"), page.Block("python", "profiles"))
		runsKeptExample(t, alice, page, filepath.Join(dir, "kept.py"), page.Block("python", "save_snapshot"))
		page.WantAllUsed()
		if left := s.T(t).List(); len(left) > 0 {
			t.Errorf("it left %v", left)
		}
		passes(t, alice.T(t), "python3 -m mypy --strict first.py agent.py kept.py")
	})
	t.Run("the guide works as written", func(t *testing.T) {
		guide := harness.ReadPage(t, "docs/guide/sdks.md")
		alice.T(t).Input(guide.Block("python", "launch")).Script("python3 -").WantOut(guide.Block("text", "False"))
	})
	t.Run("the client", func(t *testing.T) {
		passes(t, alice.T(t), "python3 -m pytest -v -W error --basetemp .scratch tests")
	})
	t.Run("a command and a tied sandbox outlast restarts", func(t *testing.T) {
		outlastsRestarts(t, alice, "python3 tests/restart.py")
	})
	t.Run("an attached terminal outlasts a restart", func(t *testing.T) {
		terminalOutlastsARestart(t, alice, "python3 -W error tests/terminal.py")
	})
	t.Run("a client that is suspended or busy is waited for", func(t *testing.T) {
		isWaitedFor(t, alice, "python3 -W error tests/busy.py")
	})
}
