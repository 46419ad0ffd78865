//go:build fleet

// Package fleet runs several nodes of the remote API against a real Kubernetes API server,
// and the Helm chart under a kubelet in the VM.
package fleet

import (
	"net/http"
	"net/http/httputil"
	"net/url"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"testing"
	"time"

	"github.com/cordon/cordon/test/harness"
	"github.com/cordon/cordon/test/kube"
	"github.com/cordon/cordon/test/world"
)

const (
	registryHost = "registry.wild.test"
	// scriptTimeout is for one step of a script, which may wait for the VM.
	scriptTimeout = 20 * time.Minute
)

func TestMain(m *testing.M) { harness.MainIsolated(m) }

// dockerConfig has the login for the repositories beneath snapshots/.
const dockerConfig = `{"auths": {"` + registryHost + `": {"username": "fleet", "password": "the-password"}}}`

// startRegistry starts a registry whose repositories beneath snapshots/ need a login.
func startRegistry(t testing.TB) {
	t.Helper()
	w, inner := harness.World(t), harness.StartRegistry(t, "inner.wild.test")
	proxy := httputil.NewSingleHostReverseProxy(&url.URL{Scheme: "https", Host: inner})
	proxy.Transport = &http.Transport{TLSClientConfig: w.ClientTLS()}
	t.Cleanup(w.Handle(registryHost, http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		if _, password, _ := r.BasicAuth(); password != "the-password" && (r.URL.Path == "/v2/" || strings.HasPrefix(r.URL.Path, "/v2/snapshots/")) {
			w.Header().Set("WWW-Authenticate", `Basic realm="test"`)
			w.WriteHeader(http.StatusUnauthorized)
			return
		}
		r.Host = inner
		proxy.ServeHTTP(w, r)
	})))
}

// addNodeNetwork gives the world a bridge, 10.88.0.1/24, from which nodes reach its servers.
func addNodeNetwork(t testing.TB) {
	t.Helper()
	kube.Admin(t).Script(`
		ip link add nodes address 02:00:00:00:00:01 type bridge
		ip address add 10.88.0.1/24 dev nodes
		ip link set nodes up
		echo 1 >/proc/sys/net/ipv4/ip_forward`).OK()
	harness.Check(t, harness.World(t).Run(exec.Command("ip", "route", "add", "10.88.0.0/15", "via", world.Host)))
}

// withScripts puts the modules of testdata in the directory from which bob runs the SDK.
func withScripts(t testing.TB, bob harness.Caller) harness.Caller {
	t.Helper()
	dir := bob.Host("pwd").OK()
	scripts, err := filepath.Glob("testdata/*.mjs")
	harness.Check(t, err)
	for _, script := range scripts {
		harness.WriteFile(t, harness.Bob, filepath.Join(dir, filepath.Base(script)), harness.ReadFile(t, script))
	}
	return bob
}

// dialogue is a script that prints what it needs done, and waits for a line to say that it has been.
type dialogue struct {
	t       *testing.T
	process *harness.Process
	input   *os.File
}

func startDialogue(t *testing.T, bob harness.Caller, script string) dialogue {
	t.Helper()
	read, write, err := os.Pipe()
	harness.Check(t, err)
	defer read.Close()
	t.Cleanup(func() { _ = write.Close() })
	return dialogue{t, bob.Spawn(bob.Stdin(read).Command("env", "node", script)), write}
}

// on waits until the script asks for something, and does it.
func (d dialogue) on(request string, do func()) {
	d.t.Helper()
	for deadline := time.Now().Add(scriptTimeout); !strings.Contains(d.process.Stdout(), "please "+request+"\n"); time.Sleep(10 * time.Millisecond) {
		if d.process.Ended() || time.Now().After(deadline) {
			d.t.Fatalf("the script did not ask to %s:\n%s%s", request, d.process.Stdout(), d.process.Stderr())
		}
	}
	do()
	_, _ = d.input.WriteString("done\n") // If it has failed meanwhile, the next step says how.
}

func (d dialogue) finish() {
	d.t.Helper()
	d.t.Log(d.process.WaitFor(scriptTimeout).OK())
}
