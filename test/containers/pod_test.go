//go:build containers

package containers

import (
	"fmt"
	"strconv"
	"strings"
	"syscall"
	"testing"

	"github.com/cordon/cordon/test/harness"
	"github.com/cordon/cordon/test/testenv"
)

func (c container) wantProbesToPass(spec supervisorSpec) {
	c.t.Helper()
	c.exec(spec.Startup.Exec.Command...).WantCode(0).WantOutHas("a command ran", "give sandboxes an --image")
	c.exec(spec.Readiness.Exec.Command...).OK()
	c.exec(spec.Liveness.Exec.Command...).OK()
}

// supervisorPID returns the child of the container's first process that is a supervisor, or 0.
func (c container) supervisorPID() int {
	c.t.Helper()
	for line := range strings.Lines(c.podman("top", c.name, "hpid", "pid", "args").OK()) {
		if f := strings.Fields(line); f[1] != "1" && strings.HasSuffix(f[2], "supervisor") {
			pid, err := strconv.Atoi(f[0])
			harness.Check(c.t, err)
			return pid
		}
	}
	return 0
}

// crash kills the supervisor, and not the container's first process.
func (c container) crash() {
	c.t.Helper()
	var pid int
	testenv.Eventually(c.t, "a supervisor", func() bool { pid = c.supervisorPID(); return pid != 0 })
	harness.Check(c.t, syscall.Kill(pid, syscall.SIGKILL))
	testenv.Eventually(c.t, "it to be reaped", func() bool { return !harness.Exists(fmt.Sprint("/proc/", pid)) })
}

func TestThePageGetsFromNothingToAConfinedCommand(t *testing.T) {
	h, page := newHost(t).withImages(), harness.ReadPage(t, pagePath)
	page.Block("sh", "make image")
	page.Block("sh", "kubectl") // TestAnAPIServerTakesTheManifests runs it.
	h.cleanUp("cordon-supervisor", "pod", "rm", "--force", "--ignore", "--time=0", "cordon")
	h.run(page.Block("sh", "kube play")).OK()
	container{h, "cordon-agent"}.awaitSupervisor()
	h.run(page.Block("sh", "--allow")).WantOut(page.Block("text", ""))

	// They share the Pod, which takes seconds to start, and each leaves it working.
	for _, step := range []struct {
		name string
		test func(supervisor, agent container)
	}{
		{"the agent is unprivileged, and its sandboxes confined", testAgent},
		{"only the shared root can be named", testSharedRoots},
		{"the probes pass", func(supervisor, _ container) {
			supervisor.wantProbesToPass(supervisorOf(t, readManifest(t, "pod.yaml")))
		}},
		{"sandboxes outlive a crash", testCrash},
		{"a killed container comes back with its state", testRestart},
	} {
		t.Run(step.name, func(t *testing.T) {
			h := newHost(t)
			step.test(container{h, "cordon-supervisor"}, container{h, "cordon-agent"})
		})
	}

	h.run(page.Block("sh", "kube down")).OK()
	h.podman("pod", "exists", "cordon").WantCode(1)
	page.WantAllUsed("dockerfile")
}

func testAgent(_, agent container) {
	agent.sh("id -u; grep CapBnd /proc/self/status; cut -c1-6 page").WantOut("1000\nCapBnd:\t0000000000000000\na.test\n")
	agent.sh("rm /run/cordon/supervisor.sock").WantFailure().WantErr("Read-only")
	agent.wantOnlyAllowedHost()
	agent.sh("supctl run --image $IMAGE --allow mirror.test --allow-private 10.77.0.10 -- true").WantCode(125).WantErr("ceiling")
	const hog = " -- dd if=/dev/zero of=/dev/null bs=64M count=1"
	agent.sh("supctl run --image $IMAGE --memory 32MiB" + hog).WantCode(137).WantErr("out of memory")
	agent.sh("supctl run --image $IMAGE --memory 128MiB" + hog).OK()
}

func testSharedRoots(supervisor, agent container) {
	agent.sh("supctl run --image $IMAGE --mount /work:/mnt -- ls /mnt").WantOut("page\n")
	agent.sh("supctl run --image $IMAGE --mount /etc/cordon:/mnt -- true").WantCode(125).WantErr("shares only")
	id := agent.sh("supctl launch").OK()
	supervisor.exec("supctl", "inspect", id).WantCode(125).WantErr("no sandbox")
	agent.exec("supctl", "teardown", id).OK()
}

func testCrash(supervisor, agent container) {
	agent.sh("supctl launch --name survivor --image $IMAGE --allow a.test; supctl exec survivor -- touch /tmp/mark").OK()
	first := supervisor.inspect(".State.Pid")
	supervisor.crash()
	agent.awaitSupervisor()
	agent.sh("supctl exec survivor -- sh -c 'cat /tmp/mark && wget -qO- http://a.test/' && supctl teardown survivor").WantCode(0).WantOutHas("a.test /")
	if now := supervisor.inspect(".State.Pid"); now != first {
		agent.t.Errorf("the container was restarted: its first process was %s and is %s", first, now)
	}
	// The sandbox's init and gateway were orphans by then.
	testenv.Eventually(agent.t, "the orphans to be reaped", func() bool {
		return !strings.Contains(supervisor.podman("top", supervisor.name, "state").OK(), "Z")
	})
}

func testRestart(supervisor, agent container) {
	id := agent.sh("supctl launch --image $IMAGE").OK()
	first, err := strconv.Atoi(supervisor.inspect(".State.Pid"))
	harness.Check(agent.t, err)
	// Not podman kill, which turns the restart policy off.
	harness.Check(agent.t, syscall.Kill(first, syscall.SIGKILL))
	testenv.Eventually(agent.t, "the container to end", func() bool { return !harness.Exists(fmt.Sprint("/proc/", first)) })
	agent.awaitSupervisor()
	agent.exec("supctl", "inspect", id).WantOutHas("the supervisor and its keeper both died")
	harness.World(agent.t).ResetLogs()
	agent.sh("supctl run --image $IMAGE -- true").OK()
	if requests := harness.World(agent.t).Requests(); len(requests) > 0 {
		agent.t.Errorf("the image was pulled again: %v", requests)
	}
}

func TestTheDaemonSetServesAnotherPod(t *testing.T) {
	h, node := newHost(t).withImages(), daemonPod(t)
	t.Parallel()
	h.cleanUp("node-supervisor", "pod", "rm", "--force", "--ignore", "--time=0", "node", "cordon-client")
	h.Input(node).Host("podman", "kube", "play", "-").OK()
	h.podman("kube", "play", "--network=none", manifests+"client.yaml").OK()
	supervisor, agent := container{h, "node-supervisor"}, container{h, "cordon-client-agent"}
	agent.awaitSupervisor()
	agent.wantOnlyAllowedHost()
	agent.sh("supctl run --image $IMAGE --workspace /var/lib -- true").WantCode(125).WantErr("shares only")
	spec := supervisorOf(t, node)
	supervisor.wantProbesToPass(spec)

	// With its socket gone, the supervisor is of no use to anybody.
	h.Script("rm /run/cordon-node/supervisor.sock").OK()
	supervisor.exec(spec.Readiness.Exec.Command...).WantCode(125)
	supervisor.exec(spec.Liveness.Exec.Command...).WantCode(125)
	supervisor.exec(spec.Startup.Exec.Command...).WantCode(1)
}
