//go:build containers

package containers

import (
	"strings"
	"syscall"
	"testing"

	"github.com/cordon/cordon/test/harness"
)

func manifestCapabilities(t *testing.T) []string {
	t.Helper()
	return supervisorOf(t, readManifest(t, "pod.yaml")).SecurityContext.Capabilities.Add
}

func TestSandboxesGetTheToolsOfTheSupervisorsImage(t *testing.T) {
	h := newHost(t).withImages()
	t.Parallel()
	dir := h.TempDir(harness.File{Name: "Containerfile", Content: harness.ReadPage(t, pagePath).Block("dockerfile", "")})
	h.podman("build", "--quiet", "--tag", "localhost/tools", dir).OK()
	_, client := startWith(t, "localhost/tools", manifestCapabilities(t))
	client.Sh("wget -qO- http://a.test/", "--allow", "a.test").WantCode(0).WantOutHas("a.test /")
}

func TestSignalsReachTheSupervisor(t *testing.T) {
	h := newHost(t).withImages()
	t.Parallel()
	podman, client := startWith(t, "localhost/cordon", manifestCapabilities(t))
	run := client.Background("run", "--image", sandboxImage, "--", "sh", "-c", "echo begun; sleep 600")
	run.AwaitOut("begun")
	h.podman("kill", "--signal=HUP", t.Name()).OK()
	podman.AwaitErr("reloaded the config")
	podman.Signal(syscall.SIGTERM)
	podman.Wait().WantCode(0).WantErr("stopping")
	run.Wait().WantErr("supervisor")
}

func TestASupervisorThatKeepsCrashingEndsItsContainer(t *testing.T) {
	h := newHost(t).withImages()
	t.Parallel()
	podman, _ := startWith(t, "localhost/cordon", manifestCapabilities(t))
	for range 5 {
		container{h, t.Name()}.crash()
	}
	if r := podman.Wait().WantCode(137).WantErr("keeps crashing"); strings.Count(r.Stderr, "starting another") != 4 {
		t.Errorf("want 4 restarts, but %s", r)
	}
}

func TestAMistakeEndsTheContainerAndIsNamed(t *testing.T) {
	newHost(t).withImages()
	t.Parallel()
	for name, c := range map[string]struct{ flag, says string }{
		"keep":   {"--on-exit=keep", "sandboxes end with their container"},
		"cgroup": {"--cgroup=/other", "uses the container's cgroup"},
		"config": {"--config=/absent", "/absent"},
	} {
		t.Run(name, func(t *testing.T) {
			podman, _ := startWith(t, "localhost/cordon", manifestCapabilities(t), c.flag)
			podman.Wait().WantCode(1).WantErr(c.says).WantNowhere("crashed")
		})
	}
}
