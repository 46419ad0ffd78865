//go:build clients

package e2e

import (
	"fmt"
	"os/exec"
	"strings"
	"testing"

	"github.com/cordon/cordon/test/harness"
	"github.com/cordon/cordon/test/testenv"
	"github.com/cordon/cordon/test/world"
)

// The two names share one server and one fixture, so only the policy tells them apart.
const (
	clientsAllowed = "allowed.wild.test"
	clientsOther   = "other.wild.test"
)

// clientsCase is a job for a real client. Its script runs in an empty directory,
// with the server's name in $HOST and the world's certificate in $CA.
type clientsCase struct {
	tool   string
	script string
	// want is the script's output, with HOST for the server's name.
	want  string
	files []harness.File
	flags []string
}

// check wants the job to work with the allowed host, to be refused the other with
// nothing reaching the server, and to work with that one too once it is allowed.
func (c clientsCase) check(t *testing.T) {
	t.Helper()
	testenv.RequireTool(t, c.tool)
	s := harness.Start(t)
	workspace := s.TempDir(append(c.files, harness.File{Name: "ca.pem", Content: harness.ReadFile(t, s.World.CAFile)})...)
	box := s.Launch(append(c.flags, "--workspace", workspace, "--allow", clientsAllowed, "--env", "CA=/workspace/ca.pem")...)
	// A new home each time, so that no cache answers for the network.
	job := func(host string) harness.Result {
		t.Helper()
		return box.Sh(`set -e; export HOME=$(mktemp -d); cd "$(mktemp -d)"; `+c.script, "--env", "HOST="+host)
	}
	works := func(host string) {
		t.Helper()
		job(host).WantOut(strings.ReplaceAll(c.want, "HOST", host)).WantNowhere("supctl:")
		if counted := harness.HostCounters(box.Counters(), host); counted.GetTxBytes() == 0 || counted.GetRxBytes() == 0 {
			t.Errorf("the traffic with %s is counted as %v", host, counted)
		}
	}

	works(clientsAllowed)
	s.World.ResetLogs()
	job(clientsOther).WantFailure().WantErr("supctl: refused " + clientsOther)
	egressEqual(t, "connections made by the refused job", s.World.Connections(), 0)
	egressWantUnasked(t, clientsOther)
	box.Supctl("allow", clientsOther).OK()
	works(clientsOther)
}

func TestClientsCurl(t *testing.T) {
	clientsCase{
		tool: "/usr/bin/curl",
		script: `curl -fsS --cacert $CA -w '%{http_version}\n' http://$HOST/plain https://$HOST/tls
			curl -fsS --cacert $CA https://$HOST/mb/16 | wc -c`,
		want: fmt.Sprintf("HOST /plain via %s\n1.1\nHOST /tls via %[1]s\n2\n%d\n", world.ServerA, 16<<20),
	}.check(t)
}

func TestClientsGitClonesAndPushes(t *testing.T) {
	clientsServe(t, clientsGitServer(t))
	clientsCase{
		tool: "/usr/bin/git",
		// The file is larger than git's buffer, so the push is chunked.
		script: `export GIT_SSL_CAINFO=$CA
			git clone -q https://$HOST/repo.git first
			git -C first log --format=%s
			head -c 3000000 /dev/urandom >first/data
			git -C first add data
			git -C first -c user.name=a -c user.email=a@a.test commit -qm "pushed to $HOST"
			git -C first push -q origin HEAD:refs/heads/$HOST
			git clone -q -b $HOST https://$HOST/repo.git second
			cmp first/data second/data
			git -C second log -1 --format=%s`,
		want: "the first commit\npushed to HOST\n",
	}.check(t)
}

func TestClientsPipInstalls(t *testing.T) {
	clientsServe(t, clientsPythonIndex(t))
	clientsCase{
		tool: "/usr/bin/pip3",
		script: `/usr/bin/pip3 --isolated install -q --disable-pip-version-check --retries 0 --cert $CA --index-url https://$HOST/simple --target . greeter
			/usr/bin/python3 -c 'import greeter'`,
		want: "hello from a wheel\n",
	}.check(t)
}

func TestClientsNpmInstalls(t *testing.T) {
	clientsServe(t, clientsNpmRegistry(t))
	clientsCase{
		tool: "/usr/bin/npm",
		script: `/usr/bin/npm install --prefix . --no-audit --no-fund --no-update-notifier --fetch-retries 0 --cafile $CA --registry https://$HOST/ greeter >&2
			/usr/bin/node -e 'require("greeter")'`,
		want: "hello from a tarball\n",
	}.check(t)
}

func TestClientsGoFetchesFromAModuleProxy(t *testing.T) {
	out, err := exec.CommandContext(t.Context(), testenv.RequireTool(t, "go"), "env", "GOROOT").Output()
	harness.Check(t, err)
	clientsServe(t, clientsModuleProxy(t))
	clientsCase{
		tool:  "go",
		flags: []string{"--mount", strings.TrimSpace(string(out)) + ":/toolchain"},
		script: `export PATH=/toolchain/bin:$PATH SSL_CERT_FILE=$CA GOPROXY=https://$HOST GOSUMDB=off GOTOOLCHAIN=local
			go mod init job.test/job
			go get ` + clientsModule + `
			go list -f '{{.Module.Version}} {{.Doc}}' ` + clientsModule,
		want: "v1.0.0 Package greeter came in a zip.\n",
	}.check(t)
}

func TestClientsNodeFetches(t *testing.T) {
	clientsCase{
		tool: "/usr/bin/node",
		files: []harness.File{{Name: "get.mjs", Content: `for (const url of process.argv.slice(2)) {
			process.stdout.write(await (await fetch(url)).text())
		}`}},
		script: `env -i NODE_EXTRA_CA_CERTS=$CA /usr/bin/node /workspace/get.mjs http://$HOST/plain https://$HOST/tls`,
		want:   fmt.Sprintf("HOST /plain via %s\nHOST /tls via %[1]s\n", world.ServerA),
	}.check(t)
}

func TestClientsJavaHttpClientFetches(t *testing.T) {
	clientsCase{
		// Running a source file needs the compiler.
		tool: "/usr/bin/javac",
		files: []harness.File{{Name: "Get.java", Content: `
import java.io.FileInputStream;
import java.net.URI;
import java.net.http.*;
import java.security.KeyStore;
import java.security.cert.CertificateFactory;
import javax.net.ssl.*;

class Get {
	public static void main(String[] args) throws Exception {
		var roots = KeyStore.getInstance("PKCS12");
		roots.load(null, null);
		roots.setCertificateEntry("world", CertificateFactory.getInstance("X.509").generateCertificate(new FileInputStream(args[0])));
		var trust = TrustManagerFactory.getInstance("PKIX");
		trust.init(roots);
		var tls = SSLContext.getInstance("TLS");
		tls.init(null, trust.getTrustManagers(), null);
		var client = HttpClient.newBuilder().sslContext(tls).build();
		for (int i = 1; i < args.length; i++) {
			var response = client.send(HttpRequest.newBuilder(URI.create(args[i])).build(), HttpResponse.BodyHandlers.ofString());
			System.out.print(response.version() + " " + response.body());
		}
	}
}`}},
		// Over plain HTTP this client offers an upgrade with each request, which the server declines.
		script: `env -i /usr/bin/java /workspace/Get.java $CA http://$HOST/one http://$HOST/two https://$HOST/tls`,
		want:   fmt.Sprintf("HTTP_1_1 HOST /one via %s\nHTTP_1_1 HOST /two via %[1]s\nHTTP_2 HOST /tls via %[1]s\n", world.ServerA),
	}.check(t)
}

func TestClientsSSHRunsACommand(t *testing.T) {
	port, hostKey := clientsSSHServer(t)
	clientsCase{
		tool:  "/usr/bin/ssh",
		files: []harness.File{{Name: "known_hosts", Content: "* " + hostKey}},
		script: `head -c 1000000 /dev/zero |
			ssh -o BatchMode=yes -o StrictHostKeyChecking=yes -o UserKnownHostsFile=/workspace/known_hosts -p ` + port + ` agent@$HOST count`,
		want: "agent sent 1000000 bytes\n",
	}.check(t)
}
