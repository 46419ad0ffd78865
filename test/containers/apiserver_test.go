//go:build containers

package containers

import (
	"crypto/ecdsa"
	"crypto/elliptic"
	"crypto/rand"
	"crypto/x509"
	"encoding/pem"
	"fmt"
	"strings"
	"testing"

	"go.yaml.in/yaml/v3"

	"github.com/cordon/cordon/test/harness"
	"github.com/cordon/cordon/test/testenv"
	"github.com/cordon/cordon/test/world"
)

const kubeconfig = `
clusters: [{name: test, cluster: {server: "https://127.0.0.1:6443", certificate-authority: apiserver.crt}}]
users: [{name: test, user: {token: %s}}]
contexts: [{name: test, context: {cluster: test, user: test}}]
current-context: test
`

// startAPIServer returns a host whose kubectl leads to a cluster with no node and no controller.
func startAPIServer(t *testing.T) host {
	t.Helper()
	h := newHost(t)
	for _, program := range []string{"etcd", "kube-apiserver", "kubectl"} {
		testenv.RequireTool(t, program)
	}
	key, err := ecdsa.GenerateKey(elliptic.P256(), rand.Reader)
	harness.Check(t, err)
	der, err := x509.MarshalECPrivateKey(key)
	harness.Check(t, err)
	token := rand.Text()
	dir := h.TempDir(
		harness.File{Name: "key", Content: string(pem.EncodeToMemory(&pem.Block{Type: "EC PRIVATE KEY", Bytes: der}))},
		harness.File{Name: "tokens", Content: token + ",admin,admin,system:masters\n"},
		harness.File{Name: "kubeconfig", Content: fmt.Sprintf(kubeconfig, token)},
	)
	h.Spawn(h.In(dir).Command("etcd", "--listen-client-urls=http://127.0.0.1:2379", "--advertise-client-urls=http://127.0.0.1:2379"))
	server := h.Spawn(h.In(dir).Command("kube-apiserver", "--etcd-servers=http://127.0.0.1:2379",
		"--bind-address=127.0.0.1", "--advertise-address="+world.Host, "--cert-dir=.", "--token-auth-file=tokens",
		"--service-account-issuer=https://a.test", "--service-account-key-file=key", "--service-account-signing-key-file=key",
		"--service-cluster-ip-range=10.77.1.0/24",
		// No controller makes a namespace's default account.
		"--disable-admission-plugins=ServiceAccount"))
	h.Caller = h.Env("KUBECONFIG=" + dir + "/kubeconfig")
	server.AwaitErr("Serving securely")
	testenv.Eventually(t, "the API server", func() bool { return h.Host("kubectl", "get", "--raw=/readyz").Code == 0 })
	return h
}

func TestAnAPIServerTakesTheManifests(t *testing.T) {
	t.Parallel()
	h := startAPIServer(t)
	t.Log(h.Host("kube-apiserver", "--version").OK())
	h.run(harness.ReadPage(t, pagePath).Block("sh", "kubectl")).WantCode(0).WantNowhere("Warning").
		WantOutHas("pod/cordon created", "daemonset.apps/cordon created", "pod/cordon-client created")

	h.Script(`for level in privileged baseline restricted; do
		kubectl create namespace $level; kubectl label namespace $level pod-security.kubernetes.io/enforce=$level
	done`).OK()
	try := func(level, manifest string) harness.Result {
		return h.Input(manifest).Host("kubectl", "create", "--namespace", level, "--dry-run=server", "--filename=-")
	}
	for _, name := range []string{"pod.yaml", "daemonset.yaml", "client.yaml"} {
		misspelt := strings.Replace(readManifest(t, name), "readOnlyRootFilesystem", "readOnlyRootFileSystem", 1)
		try("privileged", misspelt).WantCode(1).WantErr("unknown field", "securityContext.readOnlyRootFileSystem")
	}
	pod := readManifest(t, "pod.yaml")
	try("baseline", pod).WantCode(1).WantErr("violates PodSecurity", "SYS_ADMIN")
	try("restricted", agentAlone(t, pod)).WantCode(0).WantOutHas("pod/agent created")
}

// agentAlone returns pod.yaml's Pod without the supervisor.
func agentAlone(t *testing.T, manifest string) string {
	t.Helper()
	_, text, _ := strings.Cut(manifest, "---\n")
	var pod map[string]any
	harness.Check(t, yaml.Unmarshal([]byte(text), &pod))
	spec := pod["spec"].(map[string]any)
	pod["metadata"], spec["containers"] = map[string]string{"name": "agent"}, spec["containers"].([]any)[1:]
	alone, err := yaml.Marshal(pod)
	harness.Check(t, err)
	return string(alone)
}
