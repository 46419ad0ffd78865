//go:build containers

package containers

import (
	"fmt"
	"maps"
	"slices"
	"strings"
	"testing"

	"github.com/cordon/cordon/test/harness"
	"github.com/cordon/cordon/test/testenv"
)

// workout uses each feature for which the manifests add a capability, and names
// each step before it.
const workout = `
step() { echo "$1"; shift; "$@" >&2; }
step pull timeout --foreground -s KILL "${PATIENCE-60}" supctl images pull "$IMAGE"
step launch supctl launch --name box --image "$IMAGE" --workspace . --cow --allow a.test
step fetch supctl exec box -- wget -qO page http://a.test/
step connect supctl exec box -- sh -c 'wget http://a.test:9/ 2>&1 | grep "Connection refused"'
step copy supctl cp box:/workspace/page copy
step teardown supctl teardown box
step apply supctl apply box
step root supctl run --image "$IMAGE" --workspace . --root -- true
`

// failure is the step that fails, and what it or the supervisor's log says.
type failure struct{ step, says string }

func failuresWithout() map[string]failure {
	return map[string]failure{
		"CHOWN":            {"pull", "lchown"},
		"DAC_OVERRIDE":     {"", "permission denied"}, // The step depends on the cgroup layout.
		"FOWNER":           {"launch", "copy the workspace's permissions"},
		"KILL":             {"pull", ""}, // It waits for a child that it could not kill.
		"NET_ADMIN":        {"launch", "raise lo: operation not permitted"},
		"NET_BIND_SERVICE": {"launch", ":53: bind: permission denied"},
		"NET_RAW":          {"connect", ""},
		"SETFCAP":          {"root", "cannot make a user namespace"},
		"SETGID":           {"pull", "setgroups: operation not permitted"},
		"SETPCAP":          {"pull", "empty the bounding set: operation not permitted"},
		"SETUID":           {"pull", "setresuid: operation not permitted"},
		"SYS_ADMIN":        {"pull", "add the capability SYS_ADMIN"},
		"SYS_CHROOT":       {"copy", "enter the sandbox: chroot: operation not permitted"},
		"SYS_PTRACE":       {"launch", "keep CAP_SYS_PTRACE alone"},
	}
}

// startWith runs an image with those capabilities alone. It returns podman, once
// the supervisor serves or has failed, and a client in a workspace.
func startWith(t *testing.T, image string, capabilities []string, args ...string) (*harness.Process, harness.Caller) {
	t.Helper()
	h, name := newHost(t), strings.ReplaceAll(t.Name(), "/", "-")
	sockets, work := h.TempDir(), harness.TempDir(t, harness.Alice)
	p := h.Spawn(h.Command("podman", append([]string{
		"run", "--name", name, "--network=host", "--read-only", "--cap-drop=all", "--cap-add=" + strings.Join(capabilities, ","),
		"--security-opt=seccomp=unconfined", "--security-opt=apparmor=unconfined",
		"-v", sockets + ":/run/cordon", "-v", work + ":" + work, "-v", h.TempDir() + ":/var/lib",
		image, fmt.Sprint("--socket-group=", harness.Alice.GID),
	}, args...)...))
	h.cleanUp(name, "rm", "--force", "--time=0", name)
	testenv.Eventually(t, "the supervisor to serve or fail", func() bool { return p.Ended() || strings.Contains(p.Stderr(), "serving") })
	return p, harness.NewCaller(t, sockets+"/supervisor.sock").In(work).Env("IMAGE=" + sandboxImage)
}

func TestTheCapabilitiesAreEnoughAndEachIsNeeded(t *testing.T) {
	newHost(t).withImages()
	t.Parallel()
	all := slices.Sorted(maps.Keys(failuresWithout()))
	for _, manifest := range []string{readManifest(t, "pod.yaml"), daemonPod(t)} {
		if added := supervisorOf(t, manifest).SecurityContext.Capabilities.Add; !slices.Equal(added, all) {
			t.Fatalf("a manifest adds %v, but the need is shown for %v", added, all)
		}
	}
	t.Run("all", func(t *testing.T) {
		t.Parallel()
		_, client := startWith(t, "localhost/cordon", all)
		client.Script(workout + "cmp page copy").OK()
	})
	for dropped, want := range failuresWithout() {
		t.Run("without_"+dropped, func(t *testing.T) {
			t.Parallel()
			supervisor, client := startWith(t, "localhost/cordon", slices.DeleteFunc(slices.Clone(all), func(c string) bool { return c == dropped }))
			if dropped == "KILL" {
				client.Supctl("doctor").WantCode(1).WantOutHas("lacks CAP_KILL\n")
				client = client.Env("PATIENCE=6")
			}
			r := client.Script(workout)
			if r.Code == 0 || !strings.HasSuffix(r.Stdout, want.step+"\n") || !strings.Contains(r.Stderr+supervisor.Stderr(), want.says) {
				t.Errorf("want the step %q to fail with %q, but %s", want.step, want.says, r)
			}
		})
	}
}
