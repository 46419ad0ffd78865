//go:build fleet

package fleet

import (
	"net/http"
	"os"
	"path/filepath"
	"strings"
	"syscall"
	"testing"
	"time"

	"github.com/google/go-containerregistry/pkg/name"
	v1 "github.com/google/go-containerregistry/pkg/v1"
	"github.com/google/go-containerregistry/pkg/v1/empty"
	"github.com/google/go-containerregistry/pkg/v1/mutate"
	"github.com/google/go-containerregistry/pkg/v1/remote"
	"github.com/google/go-containerregistry/pkg/v1/static"
	"github.com/google/go-containerregistry/pkg/v1/types"

	"github.com/cordon/cordon/test/harness"
	"github.com/cordon/cordon/test/kube"
	"github.com/cordon/cordon/test/remote/rig"
	"github.com/cordon/cordon/test/testenv"
)

// pushImage puts an image in the world's registry, with a layer for each directory.
// The layers are not compressed, since the VM is slow to unpack them.
func pushImage(t *testing.T, repository string, config v1.Config, dirs ...string) {
	t.Helper()
	image, err := mutate.ConfigFile(mutate.ConfigMediaType(mutate.MediaType(empty.Image, types.OCIManifestSchema1), types.OCIConfigJSON),
		&v1.ConfigFile{OS: "linux", Architecture: "amd64", Config: config, RootFS: v1.RootFS{Type: "layers"}})
	harness.Check(t, err)
	for _, dir := range dirs {
		archive := kube.Admin(t).Host("tar", "-cC", dir, ".").WantCode(0).Stdout
		image, err = mutate.AppendLayers(image, static.NewLayer([]byte(archive), types.OCIUncompressedLayer))
		harness.Check(t, err)
	}
	tag, err := name.NewTag(registryHost + "/" + repository)
	harness.Check(t, err)
	harness.Check(t, remote.Write(tag, image, remote.WithTransport(&http.Transport{TLSClientConfig: harness.World(t).ClientTLS()})))
}

// startKubelet returns a cluster whose one node is the VM.
func startKubelet(t *testing.T) *kube.Cluster {
	t.Helper()
	w, admin := harness.World(t), kube.Admin(t)
	admin.Script(`
		ip tuntap add vm mode tap
		ip link set vm master nodes up
		ip route add 10.89.0.0/24 via 10.88.0.10
		ip route add ` + kube.Services + ` via 10.88.0.10`).OK()
	pause := admin.TempDir()
	admin.Host("cp", testenv.RequireTool(t, "busybox"), pause).OK()
	pushImage(t, "pause", v1.Config{Entrypoint: []string{"/busybox", "sleep", "1d"}}, pause)

	c := kube.Start(t, admin)
	c.StartControllers("--node-monitor-grace-period=10m")
	vm := c.Spawn(c.Command("test/vm/run", "--timeout", "2400", "--tap", "vm", "test/fleet/testdata/node", c.Dir, w.CAFile))
	t.Cleanup(func() {
		vm.Signal(syscall.SIGTERM)
		if log := vm.Wait().Stderr; t.Failed() {
			lines := strings.Split(log, "\n")
			t.Logf("the end of the node's log:\n%s", strings.Join(lines[max(0, len(lines)-60):], "\n"))
		}
	})
	return c
}

// pushImages pushes two releases of Cordon's image, which differ in the supervisor's bytes, and a base.
func pushImages(t *testing.T) {
	t.Helper()
	root, admin := harness.Checkout(t, ".cache/image-root"), kube.Admin(t)
	if !harness.Exists(root) {
		testenv.RunsElsewhere(t, "test-fleet-vm", "it needs the image's files")
	}
	config := v1.Config{Env: []string{"PATH=/usr/local/bin"}, Entrypoint: []string{"/usr/local/bin/supervisor", "--container"}}
	changed, base := admin.TempDir(), admin.TempDir()
	admin.In(changed).Script("install -D -t usr/local/bin " + root + "/usr/local/bin/supervisor; echo 2 >>usr/local/bin/supervisor").OK()
	pushImage(t, "cordon:1", config, root)
	pushImage(t, "cordon:2", config, root, changed)
	admin.In(base).Script(`mkdir bin etc root; mkdir -m 1777 tmp
		cp /bin/bash ` + testenv.RequireTool(t, "busybox") + ` bin
		cp --parents $(ldd /bin/bash | grep -o '/[^ ]*') .
		for applet in $(bin/busybox --list); do [ -e bin/$applet ] || ln -s busybox bin/$applet; done
		echo root:x:0:0::/root:/bin/bash >etc/passwd; echo root:x:0: >etc/group`).OK()
	pushImage(t, "base", v1.Config{Env: []string{"PATH=/bin"}}, base)
}

// slowValues suit the world and the VM.
const slowValues = `
caConfigMap: world
api: {stopGraceSeconds: 20}
supervisor: {config: {disks: {size: 128MiB}, spares: 0}}
`

func TestUnderAKubeletThePageInstallsTheChartAndAnUpgradeKeepsSandboxes(t *testing.T) {
	addNodeNetwork(t)
	startRegistry(t)
	c, w, page := startKubelet(t), harness.World(t), harness.ReadPage(t, pagePath)
	inWorld := strings.NewReplacer("registry.example", registryHost, "deploy/", harness.Checkout(t, "deploy")+"/",
		"helm install", "kubectl -n cordon create configmap world --from-file ca.crt="+w.CAFile+"\nhelm install").Replace
	dir := c.TempDir(harness.File{Name: "values.yaml", Content: inWorld(page.Block("yaml", "")) + slowValues}, harness.File{Name: "config.json", Content: dockerConfig})
	rig.WriteCertificate(t, dir+"/tls.crt", dir+"/tls.key", "api.test")
	shell := c.In(dir).Env("PATH=" + filepath.Dir(harness.Binary(t, "cordon-api")) + ":" + os.Getenv("PATH"))
	run := func(commands string) string {
		t.Helper()
		began := time.Now()
		out := shell.Spawn(shell.Command("bash", "-euo", "pipefail", "-c", inWorld(commands))).WaitFor(scriptTimeout).OK()
		t.Logf("$ %s\n%s\n(%v)", strings.TrimSpace(commands), out, time.Since(began).Round(time.Second))
		return out
	}
	until := func(condition string) { run("until " + condition + "; do sleep 2; done") }
	const supervisor, api = " -n cordon -l app.kubernetes.io/component=supervisor", " -n cordon -l app.kubernetes.io/component=api"
	t.Cleanup(func() {
		if t.Failed() {
			out, _ := shell.Command("sh", "-c", "kubectl -n cordon get pods,events; kubectl -n cordon logs -l app.kubernetes.io/name=cordon --all-containers --ignore-errors --tail=25").CombinedOutput()
			t.Logf("%s", out)
		}
	})
	until("kubectl wait node/vm --for=condition=Ready")
	pushImages(t)
	run(page.Block("sh", "helm install"))
	w.SetAddresses("api.test", run("kubectl -n cordon get service cordon -o jsonpath={.spec.clusterIP}"))
	listWith := func(key string) string {
		return "curl -sf -m 10 --cacert " + w.CAFile + ` -H "X-API-Key: $(cat ` + key + `)" https://api.test/v2/sandboxes >/dev/null`
	}
	until(listWith("team.key"))
	holder := "kubectl get pods -o jsonpath='{..uid} {..restartCount}'" + supervisor
	before := run(holder)

	script := startDialogue(t, withScripts(t, rig.SDK(t, "https://api.test", run("cat team.key"), rig.Newest)), "upgrade.mjs")
	script.on("add a key", func() {
		run(page.Block("sh", "second.key"))
		until(listWith("second.key"))
	})
	served := func() int { return strings.Count(run("kubectl logs --tail=-1"+supervisor), "msg=serving") }
	script.on("upgrade", func() {
		run(page.Block("sh", "helm upgrade"))
		until(`[ "$(kubectl get pods -o jsonpath='{..spec.containers[0].image}'` + api + `)" = registry.example/cordon:2 ]`)
		if count := served(); count != 2 {
			t.Errorf("%d supervisors have served, want the old and the new", count)
		}
	})
	script.on("upgrade to a bad config", func() {
		run("helm upgrade cordon deploy/helm/cordon -n cordon --reuse-values --set supervisor.config.spars=1")
		until("kubectl get pods -o jsonpath='{..terminated.message}'" + api + " | grep 'does not start.*spars'")
		run("helm rollback cordon -n cordon; kubectl -n cordon rollout status daemonset cordon-api")
		until("[ $(kubectl get pods -o name" + api + " | wc -l) = 1 ]")
		if after := run(holder); after != before {
			t.Errorf("the supervisor's Pod and its restarts were %s, and are %s", before, after)
		}
	})
	script.on("replace the supervisor's Pod", func() {
		run("kubectl delete pods" + supervisor)
		until("kubectl logs" + supervisor + " | grep msg=serving")
		until(listWith("team.key"))
	})
	script.finish()
	page.WantAllUsed()
}
