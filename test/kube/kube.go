// Package kube runs a real Kubernetes control plane in the test world.
package kube

import (
	"crypto/ecdsa"
	"crypto/elliptic"
	"crypto/rand"
	"crypto/x509"
	"encoding/pem"
	"fmt"
	"os"
	"testing"

	"github.com/cordon/cordon/test/harness"
	"github.com/cordon/cordon/test/testenv"
	"github.com/cordon/cordon/test/world"
)

// The API server's address, and the range from which it gives Services theirs.
const (
	Host     = world.Host
	Port     = "6443"
	Services = "10.90.0.0/24"
)

const kubeconfig = `
clusters: [{name: test, cluster: {server: "https://%s:%s", certificate-authority: apiserver.crt}}]
users: [{name: test, user: {token: %s}}]
contexts: [{name: test, context: {cluster: test, user: test}}]
current-context: test
`

// Cluster is an API server that enforces RBAC. The embedded Caller is its administrator.
type Cluster struct {
	harness.Caller
	// Dir holds the administrator's kubeconfig, and the server's certificate apiserver.crt.
	Dir string
	// Server is kube-apiserver.
	Server *harness.Process
}

// Start starts etcd and an API server as caller. The cluster has no node and no controller.
func Start(t testing.TB, caller harness.Caller, flags ...string) *Cluster {
	t.Helper()
	for _, program := range []string{"etcd", "kube-apiserver", "kubectl"} {
		testenv.RequireTool(t, program)
	}
	key, err := ecdsa.GenerateKey(elliptic.P256(), rand.Reader)
	harness.Check(t, err)
	der, err := x509.MarshalECPrivateKey(key)
	harness.Check(t, err)
	token := rand.Text()
	c := &Cluster{Dir: caller.TempDir(
		harness.File{Name: "key", Content: string(pem.EncodeToMemory(&pem.Block{Type: "EC PRIVATE KEY", Bytes: der}))},
		harness.File{Name: "tokens", Content: token + ",admin,admin,system:masters\n"},
		harness.File{Name: "kubeconfig", Content: fmt.Sprintf(kubeconfig, Host, Port, token)},
	)}
	c.Caller = caller.Env("KUBECONFIG="+c.Dir+"/kubeconfig", "KUBECACHEDIR="+c.Dir+"/cache", "HELM_CACHE_HOME="+c.Dir+"/cache")
	c.start("etcd", "--listen-client-urls=http://127.0.0.1:2379", "--advertise-client-urls=http://127.0.0.1:2379")
	c.Server = c.start("kube-apiserver", append([]string{
		"--etcd-servers=http://127.0.0.1:2379", "--bind-address=" + Host, "--advertise-address=" + Host, "--secure-port=" + Port,
		"--cert-dir=.", "--token-auth-file=tokens", "--authorization-mode=RBAC", "--allow-privileged",
		"--service-account-issuer=https://a.test", "--service-account-key-file=key", "--service-account-signing-key-file=key",
		"--service-cluster-ip-range=" + Services, "--kubelet-preferred-address-types=InternalIP",
	}, flags...)...)
	c.Server.AwaitErr("Serving securely")
	testenv.Eventually(t, "the API server", func() bool { return c.Host("kubectl", "get", "--raw=/readyz").Code == 0 })
	return c
}

// StartControllers starts the controller manager and the scheduler.
func (c *Cluster) StartControllers(flags ...string) {
	common := []string{"--kubeconfig=kubeconfig", "--leader-elect=false", "--secure-port=0"}
	c.start("kube-scheduler", common...)
	c.start("kube-controller-manager", append(append(common, "--root-ca-file=apiserver.crt", "--service-account-private-key-file=key"), flags...)...)
}

func (c *Cluster) start(program string, args ...string) *harness.Process {
	return c.Spawn(c.In(c.Dir).Command(program, args...))
}

// Admin returns root with this process's PATH, which has the Kubernetes programs.
func Admin(t testing.TB) harness.Caller {
	t.Helper()
	harness.World(t)
	return harness.NewCaller(t, "").As(harness.Root).In(harness.Checkout(t, ".")).Env("PATH=" + os.Getenv("PATH"))
}
