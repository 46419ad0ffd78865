package e2e

import (
	"os"
	"path/filepath"
	"strings"
	"testing"

	"golang.org/x/sys/unix"

	"github.com/cordon/cordon/internal/remote/template/base"
	"github.com/cordon/cordon/test/harness"
)

func TestTheBaseTemplateHasTheHostsProgramsAndNoneOfItsSettings(t *testing.T) {
	// In the test's world, the host gets a credential among its programs.
	extra := harness.TempDir(t, harness.Root, harness.File{Name: "maven/conf/settings.xml", Content: "<password>secret</password>"},
		harness.File{Name: "maven/conf/public", Content: "public\n"})
	harness.Check(t, os.Chmod(extra, 0o755))
	harness.Check(t, unix.Mount("overlay", "/usr/share", "overlay", unix.MS_RDONLY, "lowerdir="+extra+":/usr/share"))
	t.Cleanup(func() { harness.Check(t, unix.Unmount("/usr/share", unix.MNT_DETACH)) })
	s := harness.Start(t)
	ctx, c := harness.Context(t), s.As(harness.Root).Client()
	dir := harness.TempDir(t, harness.Root)
	keys := filepath.Join(dir, "keys.yaml")
	harness.WriteFile(t, harness.Root, keys, "private")
	if _, err := base.Prepare(ctx, c, dir, "/usr/bin/env"); err == nil || !strings.Contains(err.Error(), "/usr/bin/env lies in it") {
		t.Fatalf("a private file in a mounted directory: %v", err)
	}
	spec, err := base.Prepare(ctx, c, dir, keys)
	harness.Check(t, err)
	spec.Keep = true
	launched, err := c.Launch(ctx, spec)
	harness.Check(t, err)
	box := s.As(harness.Root).Sandbox(launched.ID())
	for script, want := range map[string]string{
		`whoami; id -u; echo $HOME; touch ~/a /usr/local/bin/a /tmp/a /workspace/a`:                              "user\n1000\n/home/user\n",
		`sudo whoami; sudo -n -u nobody id -u; sudo -i pwd; sudo A=b printenv A`:                                 "root\n65534\n/root\nb\n",
		`touch /etc/a 2>/dev/null || sudo touch /etc/a /opt/a /root/a && echo written`:                           "written\n",
		`sudo touch /usr/bin/a 2>/dev/null || echo read-only`:                                                    "read-only\n",
		`sudo grep -ah -e "^public" -e "<password>" /usr/share/maven/conf/{public,settings.xml}`:                 "public\n",
		`sudo -u nobody sudo true 2>/dev/null || echo refused`:                                                   "refused\n",
		`echo a b | awk '{print $2}'; git init -q ~/r && echo git`:                                               "b\ngit\n",
		`python3 -c 'import ssl; print(len(ssl.create_default_context().get_ca_certs()) > 0)'`:                   "True\n",
		`sudo ls -d /etc/passwd /etc/shadow /etc/machine-id /etc/ssl/private ` + keys + ` 2>/dev/null; ls /home`: "/etc/passwd\nuser\n",
	} {
		box.Supctl("exec", "--user", base.User, "--", "bash", "-lc", script).WantCode(0).WantOut(want)
	}
	// The image's file may have gone by the time that a sandbox starts again.
	box.Supctl("stop").OK()
	harness.Check(t, os.Remove(spec.GetImage().GetSource()))
	box.Supctl("start").OK()
	box.Sh("stat -c %U /workspace /workspace/a").WantOut("user\nuser\n")
	box.Teardown()
}
