package e2e

import (
	"fmt"
	"os"
	"testing"

	"golang.org/x/sys/unix"

	"github.com/cordon/cordon/test/harness"
)

// A live system's root is such an overlay. Before Linux 6.6, it offers direct I/O, which its tmpfs then refuses.
func TestDisksWorkOnAnOverlayOfTmpfs(t *testing.T) {
	dir := harness.TempDir(t, harness.Root)
	cowMount(t, dir, 0)
	for _, name := range []string{"lower", "upper", "work", "top"} {
		harness.Check(t, os.Mkdir(dir+"/"+name, 0o755))
	}
	harness.Check(t, unix.Mount("overlay", dir+"/top", "overlay", 0, fmt.Sprintf("lowerdir=%s/lower,upperdir=%[1]s/upper,workdir=%[1]s/work", dir)))
	t.Cleanup(func() { harness.Check(t, unix.Unmount(dir+"/top", unix.MNT_DETACH)) })
	s := harness.Start(t, harness.Config("disks: {size: 16MiB}"), func(s *harness.Supervisor) { s.StateDir = dir + "/top/state" })

	project := s.TempDir()
	box := s.Launch("--workspace", project, "--cow")
	box.Sh("echo work >f").OK()
	box.Teardown()
	box.Supctl("apply").OK()
	s.Host("cat", project+"/f").WantOut("work\n")
}
