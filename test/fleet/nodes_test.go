//go:build fleet

package fleet

import (
	"fmt"
	"slices"
	"strings"
	"syscall"
	"testing"

	"github.com/cordon/cordon/internal/remote/fleet"
	"github.com/cordon/cordon/test/harness"
	"github.com/cordon/cordon/test/kube"
	"github.com/cordon/cordon/test/remote/rig"
	"github.com/cordon/cordon/test/testenv"
)

// requiredValues are those without which the chart does not install.
const requiredValues = "image=registry.wild.test/cordon,baseImage=registry.wild.test/base,registry.repository=registry.wild.test/snapshots,tls.behindProxy=true"

const nodeObject = `{apiVersion: v1, kind: Node, metadata: {name: %s, labels: {kubernetes.io/os: linux}},
  status: {allocatable: {cpu: 8, memory: 32Gi, pods: 8}, capacity: {cpu: 8, memory: 32Gi, pods: 8}}}`

// cluster is three nodes, each a supervisor and a cordon-api in a network namespace. The chart is
// installed and its controllers run, and the test does the kubelets' part.
type cluster struct {
	*kube.Cluster
	t       testing.TB
	a, b, c *node
	key     string
	// secrets has the files that the chart would mount.
	secrets string
}

type node struct {
	rig.API
	name, address, netns string
	number               int
}

func (c *cluster) kubectl(args ...string) string {
	c.t.Helper()
	return c.Host("kubectl", args...).OK()
}

func startCluster(t testing.TB) *cluster {
	t.Helper()
	testenv.RequireTool(t, "helm")
	addNodeNetwork(t)
	startRegistry(t)
	c := &cluster{t: t, Cluster: kube.Start(t, kube.Admin(t), "--disable-admission-plugins=TaintNodesByCondition,ServiceAccount")}
	c.StartControllers("--controllers=daemonset,endpointslice")
	c.Host("helm", "install", "cordon", "deploy/helm/cordon", "--set", requiredValues).OK()

	c.secrets = harness.TempDir(t, harness.Alice)
	c.key = c.As(harness.Alice).In(c.secrets).Host(harness.Binary(t, "cordon-api"), "keys", "add", "team", "--keys", "keys.yaml").OK()
	harness.WriteFile(t, harness.Alice, c.secrets+"/config.json", dockerConfig)
	c.In(c.secrets).Script(`sed -i '1i defaults: {volume_size: 32MiB}' keys.yaml
		mkdir peers account
		for file in tls.crt tls.key ca.crt; do
			kubectl get secret cordon-peers -o go-template="{{index .data \"$file\" | base64decode}}" >peers/$file
		done
		kubectl create token cordon-api >account/token
		cp ` + c.Dir + `/apiserver.crt account/ca.crt
		echo default >account/namespace`).OK()
	c.a, c.b, c.c = c.addNode("a", 1), c.addNode("b", 2), c.addNode("c", 3)
	for _, n := range c.nodes() {
		testenv.Eventually(t, n.name+" to know the others", func() bool {
			return strings.Count(n.Process.Stderr(), "a node has joined") == 2 && n.Call("GET", "/v2/sandboxes", "").Status == 200
		})
	}
	return c
}

func (c *cluster) nodes() []*node { return []*node{c.a, c.b, c.c} }

// supervisorConfig is that of a node with room for some sandboxes.
func (n *node) supervisorConfig(sandboxes int) string {
	// Supervisors on one host need ids of their own.
	return fmt.Sprintf("disks: {max_size_per_caller: 2GiB, size: 256MiB}\nimages: {first_id: %d, root_sandboxes: 256}\nper_caller: {sandboxes: %d}\n",
		2013265920+n.number<<24, sandboxes)
}

func (c *cluster) addNode(name string, number int) *node {
	t := c.t
	t.Helper()
	holder := c.Spawn(c.Command("unshare", "--net", "sh", "-c", "echo made; exec sleep 1d"))
	holder.AwaitOut("made")
	n := &node{name: name, number: number, address: fmt.Sprint("10.88.0.1", number), netns: fmt.Sprintf("--net=/proc/%d/ns/net", holder.PID())}
	c.Script(fmt.Sprintf(`ip link add node-%s master nodes up type veth peer name eth0 netns %d
		nsenter %s sh -ec 'ip link set lo up; ip link set eth0 up; ip address add %s/24 dev eth0; ip route add default via 10.88.0.1'`,
		name, holder.PID(), n.netns, n.address)).OK()
	supervisor := harness.Start(t, harness.Config(n.supervisorConfig(200)), harness.Wrapper(testenv.RequireTool(t, "nsenter"), n.netns),
		harness.Environment("SSL_CERT_FILE="+harness.World(t).CAFile))
	n.API = rig.API{Server: &rig.Server{Supervisor: supervisor, KeysFile: c.secrets + "/keys.yaml"}, Key: c.key}.T(t)

	c.Input(fmt.Sprintf(nodeObject, name)).Host("kubectl", "create", "--filename=-").OK()
	testenv.Eventually(t, "the Pods of "+name, func() bool { return len(c.pods(n, "")) == 2 })
	c.startAPI(n)
	// A supervisor's Pod has an address too, and nothing listens there.
	c.setReady(n, "supervisor", fmt.Sprint("10.88.0.2", number))
	c.setReady(n, "api", n.address)
	return n
}

func (c *cluster) pods(n *node, selector string) []string {
	return strings.Fields(c.kubectl("get", "pods", "--output=name", "--field-selector=spec.nodeName="+n.name, "--selector="+selector))
}

func (c *cluster) setReady(n *node, component, address string) {
	c.kubectl("patch", c.pods(n, "app.kubernetes.io/component="+component)[0], "--subresource=status", "--type=merge", "--patch",
		fmt.Sprintf(`{"status": {"phase": "Running", "podIP": %q, "podIPs": [{"ip": %[1]q}], "conditions": [{"type": "Ready", "status": "True"}]}}`, address))
}

func (c *cluster) startAPI(n *node) {
	t := c.t
	t.Helper()
	root := n.Supervisor.As(harness.Root).In(c.secrets).Env("SSL_CERT_FILE="+harness.World(t).CAFile, "DOCKER_CONFIG="+c.secrets, "TMPDIR="+harness.TempDir(t, harness.Alice),
		"KUBERNETES_SERVICE_HOST="+kube.Host, "KUBERNETES_SERVICE_PORT="+kube.Port)
	// The tests of ports speak plain HTTP, to a.
	n.URL = "http://" + n.address + ":3000"
	security := []string{"--behind-tls-proxy"}
	if n.name != "a" {
		rig.WriteCertificate(t, c.secrets+"/"+n.name+"/tls.crt", c.secrets+"/"+n.name+"/tls.key", n.address)
		n.URL, security = "https://"+n.address+":3000", []string{"--tls-cert=" + n.name + "/tls.crt", "--tls-key=" + n.name + "/tls.key"}
	}
	process := root.Spawn(root.Command("nsenter", append([]string{n.netns, fmt.Sprint("--setuid=", harness.Alice.UID), fmt.Sprint("--setgid=", harness.Alice.GID),
		harness.Binary(t, "cordon-api"), "serve", "--listen=:3000", "--keys=keys.yaml", "--domain=" + rig.Domain,
		"--fleet-node=" + n.name, "--fleet-service=cordon-peers", "--fleet-certs=peers", "--fleet-account=account",
		"--fleet-registry=" + registryHost + "/snapshots"}, security...)...))
	n.Process = process
	t.Cleanup(func() {
		process.Signal(syscall.SIGTERM)
		process.Wait()
		if log := process.Stderr(); t.Failed() {
			t.Logf("the end of the log of %s:\n%s", n.name, log[max(0, len(log)-3000):])
		}
	})
	process.AwaitErr("msg=serving")
}

// cordon runs kubectl cordon or uncordon, and waits until the nodes have seen it.
func (c *cluster) cordon(verb string, nodes ...*node) {
	for _, n := range nodes {
		changes := func() int { return strings.Count(n.Process.Stderr(), "cordon has changed") }
		before := changes()
		c.kubectl(verb, n.name)
		testenv.Eventually(c.t, n.name+" to see the "+verb, func() bool { return changes() > before })
	}
}

// nodeOf returns the name of the node that made an id.
func (c *cluster) nodeOf(id string) string {
	c.t.Helper()
	i := slices.IndexFunc(c.nodes(), func(n *node) bool { return strings.HasSuffix(id, fleet.Tag(n.name)) })
	if i < 0 {
		c.t.Fatalf("%q has no node's tag", id)
	}
	return c.nodes()[i].name
}

// sdk returns Bob with the SDK pointed at a, with every node's URL in NODE_a and so on, and with the files of testdata.
func (c *cluster) sdk(t testing.TB, version string) harness.Caller {
	t.Helper()
	bob := withScripts(t, c.a.T(t).SDK(version))
	for _, n := range c.nodes() {
		bob = bob.Env("NODE_"+n.name+"="+n.URL, "TAG_"+n.name+"="+fleet.Tag(n.name))
	}
	return bob
}
