//go:build nested

package e2e

import (
	"os"
	"path/filepath"
	"testing"

	"golang.org/x/sys/unix"

	"github.com/cordon/cordon/test/harness"
	"github.com/cordon/cordon/test/testenv"
)

func wantCounted(t *testing.T, box harness.Sandbox) {
	t.Helper()
	if counters := box.Counters(); harness.HostCounters(counters, "a.test").GetRxBytes() == 0 {
		t.Errorf("the counters are %v", counters)
	}
}

func TestChromiumRunsWithItsOwnSandbox(t *testing.T) {
	testenv.RequireTool(t, "/usr/bin/chromium")
	// The resolver's rules keep it from looking up its vendor's hosts.
	const chromium = "chromium --headless --disable-gpu --disable-background-networking --host-resolver-rules='MAP * ~NOTFOUND, EXCLUDE a.test' --dump-dom http://a.test/"
	s := harness.Start(t)
	s.Sh(chromium, "--allow", "a.test").WantFailure().WantErr("only with --nested")
	box := s.Launch("--nested", "--allow", "a.test")
	box.Sh(chromium).WantCode(0).WantOutHas("a.test / via 192.0.2.10")
	wantCounted(t, box)
}

func TestAgentsOwnSandboxesRun(t *testing.T) {
	s := harness.Start(t)
	installed := s.TempDir()
	for name, pattern := range map[string]string{"srt": ".cache/srt-*", "agents": ".cache/agents"} {
		dirs, _ := filepath.Glob(harness.Checkout(t, pattern))
		if len(dirs) == 0 {
			testenv.Unavailable(t, "there is no %s; run make test-nested", pattern)
		}
		harness.Bind(t, s.User, dirs[len(dirs)-1]+"/node_modules", installed+"/"+name+"/node_modules")
	}
	box := s.Launch("--nested", "--workspace", s.TempDir(), "--mount", installed+":/mnt/npm", "--allow", "a.test")
	// Each keeps its command from writing to the home directory.
	const work = `sh -c 'touch ~/no || echo confined; touch made && echo wrote; curl -s http://a.test/; curl -sf http://b.test/ || echo refused'`
	const want = "confined\nwrote\na.test / via 192.0.2.10\nrefused\n"
	box.Sh(`echo '{"network": {"allowedDomains": ["a.test", "b.test"], "deniedDomains": []}, "filesystem": {"denyRead": [], "allowWrite": ["."], "denyWrite": []}}' >~/.srt-settings.json
		node /mnt/npm/srt/node_modules/@anthropic-ai/sandbox-runtime/dist/cli.js -c "$WORK"`, "--env", "WORK="+work).WantOut(want)
	wantCounted(t, box)
	box.Sh("node /mnt/npm/agents/node_modules/@openai/codex/bin/codex.js sandbox -c sandbox_mode=workspace-write -c sandbox_workspace_write.network_access=true -- " + work).WantOut(want)
}

// openTun gives the test's world a tun device that every user may open, as udev does on a real host.
func openTun(t *testing.T) {
	const device = "/dev/net/tun"
	var stat unix.Stat_t
	if err := unix.Stat(device, &stat); err != nil {
		testenv.Unavailable(t, "%s: %v", device, err)
	}
	dir := harness.TempDir(t, harness.Root)
	harness.Check(t, unix.Mount("none", dir, "tmpfs", 0, ""))
	harness.Check(t, unix.Mknod(dir+"/tun", unix.S_IFCHR, int(stat.Rdev)))
	harness.Check(t, os.Chmod(dir+"/tun", 0o666))
	harness.Check(t, unix.Mount(dir+"/tun", device, "", unix.MS_BIND, ""))
	harness.Check(t, unix.Unmount(dir, unix.MNT_DETACH))
	t.Cleanup(func() { harness.Check(t, unix.Unmount(device, unix.MNT_DETACH)) })
}

func TestPodmanRunsAndBuildsContainers(t *testing.T) {
	testenv.RequireTool(t, "/usr/bin/podman")
	openTun(t)
	s := harness.Start(t)
	// crun is not installed, since podman on the host would then prefer it, and it refuses the hybrid layout.
	crun := s.TempDir() + "/crun"
	harness.Bind(t, s.User, testenv.RequireTool(t, harness.Checkout(t, ".cache/crun/usr/bin/crun")), crun)
	flags := append(imageOfHostPrograms(t, s.User), "--root", "--nested", "--allow", "a.test", "--volume", "containers:/var/lib/containers",
		"--mount", "/etc/containers/policy.json", "--mount", imageArchive(t, imageOf(t))+":/mnt/image.tar")
	if len(s.Cgroup.V1()) == 0 {
		flags = append(flags, "--mount", crun+":/sbin/crun")
	}
	box := s.Launch(flags...)
	box.Sh(harness.ReadPage(t, "docs/nested.md").Block("sh", "/etc/sub")).OK()
	box.Sh("podman load -i /mnt/image.tar").OK()
	const run = "podman run --rm --pull=never "
	box.Sh(run + "saved.test/image sh -c 'id -u; wget -qO- http://a.test/; wget -qO- http://b.test/ || echo refused'").
		WantOut("100\na.test / via 192.0.2.10\nrefused\n")
	wantCounted(t, box)
	box.Sh(run + "--network host saved.test/image wget -qO- http://a.test/").WantOut("a.test / via 192.0.2.10\n")
	box.Sh(`mkdir /b; cd /b; printf 'FROM saved.test/image\nUSER root\nRUN touch /x; chown 100:65534 /x; chmod 4755 /x\n' >Containerfile
		podman build --pull=never -t built . >&2 && ` + run + "built stat -c '%u %g %a' /x").WantOut("100 65534 4755\n")
}
