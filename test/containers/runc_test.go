//go:build containers

package containers

import (
	"encoding/json"
	"fmt"
	"os"
	"strings"
	"syscall"
	"testing"

	"github.com/opencontainers/runtime-spec/specs-go"

	"github.com/cordon/cordon/internal/model/cacerts"
	"github.com/cordon/cordon/test/harness"
	"github.com/cordon/cordon/test/testenv"
)

// newBundle is runc's default container, with its masks and read-only mounts, but
// for the manifests' capabilities and the world's network.
func (h host) newBundle(volumes map[string]string, flags ...string) string {
	h.t.Helper()
	bundle := h.TempDir()
	h.In(bundle).Script("runc spec; install -D -t rootfs/usr/local/bin " + harness.Binary(h.t, "supervisor") + " " + harness.Binary(h.t, "supctl")).OK()
	h.In(bundle).Host("install", "-D", "-m", "644", cacerts.Bundle(), "rootfs"+cacerts.Bundles()[0]).OK()
	var config specs.Spec
	harness.Check(h.t, json.Unmarshal([]byte(harness.ReadFile(h.t, bundle+"/config.json")), &config))
	var added []string
	for _, name := range manifestCapabilities(h.t) {
		added = append(added, "CAP_"+name)
	}
	config.Process.Terminal = false
	config.Process.Args = append([]string{"supervisor", "--container", fmt.Sprint("--socket-group=", harness.Alice.GID)}, flags...)
	config.Process.Capabilities = &specs.LinuxCapabilities{Bounding: added, Effective: added, Permitted: added}
	config.Linux.CgroupsPath = "/" + h.t.Name()
	for i, namespace := range config.Linux.Namespaces {
		if namespace.Type == specs.NetworkNamespace {
			config.Linux.Namespaces[i].Path = "/proc/1/ns/net"
		}
	}
	for target, source := range volumes {
		config.Mounts = append(config.Mounts, specs.Mount{Destination: target, Source: source, Options: []string{"rbind"}})
	}
	text, err := json.Marshal(config)
	harness.Check(h.t, err)
	harness.WriteFile(h.t, harness.Root, bundle+"/config.json", string(text))
	return bundle
}

// This one is light enough for the VM, which has cgroup v2 with nsdelegate.
func TestUnderRuncLimitsHoldAndProbesStillEnter(t *testing.T) {
	h := newHost(t)
	t.Parallel()
	testenv.RequireTool(t, "runc")
	sockets, image := h.TempDir(), h.busyboxRoot(harness.Alice)
	bundle := h.newBundle(map[string]string{
		"/run/cordon": sockets, "/var/lib": h.TempDir(), image: image, "/etc/resolv.conf": harness.World(t).ResolvConf,
	})
	runc := h.Spawn(h.In(bundle).Command("runc", "run", "cordon"))
	runc.AwaitErr("serving")
	t.Log(runc.Stderr())

	client := harness.NewCaller(t, sockets+"/supervisor.sock")
	box := client.Supctl("launch", "--image", image, "--allow", "a.test", "--memory", "32MiB").OK()
	client.Supctl("exec", box, "--", "wget", "-qO-", "http://a.test/").WantCode(0).WantOutHas("a.test /")
	client.Supctl("exec", box, "--", "wget", "-qO-", "http://c.test/").WantFailure().WantErr("refused c.test")
	client.Supctl("exec", box, "--", "dd", "if=/dev/zero", "of=/dev/null", "bs=64M", "count=1").WantCode(137).WantErr("out of memory")

	// On v2 the container's own group can no longer hold a process.
	h.Host("runc", "exec", "cordon", "supctl", "doctor").WantCode(0).WantOutHas("a command ran")
	runc.Signal(syscall.SIGTERM)
	runc.Wait().WantCode(0)
}

func TestAGroupSharedWithAnOutsideProcessIsRefused(t *testing.T) {
	h := newHost(t)
	t.Parallel()
	testenv.RequireTool(t, "runc")
	const unified = "/sys/fs/cgroup/unified/"
	if _, err := os.Stat(unified); err != nil {
		testenv.RunsElsewhere(t, "test-containers", "only on the hybrid layout can a runtime leave a container without a v2 group")
	}
	bundle := h.In(h.newBundle(map[string]string{"/run/cordon": h.TempDir(), "/var/lib": h.TempDir()}))
	harness.Check(t, os.Mkdir(unified+t.Name(), 0o755))
	outsider := h.Spawn(h.Command("sh", "-ec", "echo 0 >"+unified+t.Name()+"/cgroup.procs; echo inside; exec sleep 600"))
	outsider.AwaitOut("inside")
	h.Spawn(bundle.Command("runc", "run", "shared")).Wait().WantCode(1).WantErr("no cgroup v2 group of its own")

	outsider.Signal(syscall.SIGKILL)
	outsider.Wait()
	runc := h.Spawn(bundle.Command("runc", "run", "alone"))
	runc.AwaitErr("serving")
	runc.Signal(syscall.SIGTERM)
	runc.Wait().WantCode(0)
}

func TestUnderRuncAnInstalledSupervisorAdoptsTheSandboxes(t *testing.T) {
	h := newHost(t)
	t.Parallel()
	testenv.RequireTool(t, "runc")
	sockets, releases, image := h.TempDir(), h.TempDir(), h.busyboxRoot(harness.Alice)
	bundle := h.In(h.newBundle(map[string]string{"/run/cordon": sockets, "/var/lib": h.TempDir(), "/releases": releases, image: image}, "--releases=/releases"))
	install := func(program, config string) harness.Result {
		return h.Host(program, "install", releases, h.TempDir(harness.File{Name: "config", Content: config})+"/config")
	}
	old, newer := harness.Binary(t, "supervisor"), h.TempDir()+"/supervisor"
	h.Script("install " + old + " " + newer + "; echo another release >>" + newer).OK()
	client := harness.NewCaller(t, sockets+"/supervisor.sock")

	runc := h.Spawn(bundle.Command("runc", "run", "releases"))
	runc.AwaitErr("waiting for a release")
	install(old, "per_caller: {sandboxes: 1}").OK()
	box := client.Launch("--image", image)
	box.Sh("echo kept >/tmp/file").OK()
	client.Supctl("launch", "--image", image).WantCode(125).WantErr("sandboxes")

	install(newer, "per_caller: {sandbxes: 2}").WantCode(1).WantErr("does not start", "sandbxes")
	box.Exec("cat", "/tmp/file").WantOut("kept\n")

	for range 2 {
		install(newer, "per_caller: {sandboxes: 2}").OK()
	}
	box.Exec("cat", "/tmp/file").WantOut("kept\n")
	client.Launch("--image", image)
	h.Host("cmp", newer, releases+"/current.1/supervisor").OK()

	runc.Signal(syscall.SIGTERM)
	if log := runc.Wait().WantCode(0).WantErr("keep=false").Stderr; strings.Count(log, "msg=serving") != 3 {
		t.Errorf("want the first release, its return, and the second once, but the log is:\n%s", log)
	}
	// As after a reboot, the container starts what was last installed.
	runc = h.Spawn(bundle.Command("runc", "run", "releases"))
	runc.AwaitErr("msg=serving")
	client.Launch("--image", image)
	client.Launch("--image", image)
	runc.Signal(syscall.SIGTERM)
	runc.Wait().WantCode(0)

	harness.Check(t, os.Chmod(releases, 0o777))
	h.Spawn(bundle.Command("runc", "run", "releases")).Wait().WantCode(1).WantErr("writable by no other user")
}
