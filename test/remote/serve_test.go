//go:build remote

package remote

import (
	"encoding/json"
	"fmt"
	"io"
	"net"
	"net/http"
	"os"
	"path/filepath"
	"strings"
	"syscall"
	"testing"
	"time"

	"github.com/cordon/cordon/test/harness"
	"github.com/cordon/cordon/test/remote/rig"
	"github.com/cordon/cordon/test/testenv"
)

func TestOnlyLoopbackIsServedInTheClear(t *testing.T) {
	api := rig.Start(t)
	serve := func(flags ...string) *harness.Process {
		return api.Supervisor.Spawn(api.Supervisor.Command(harness.Binary(t, "cordon-api"), append([]string{"serve", "--keys", api.KeysFile}, flags...)...))
	}
	for _, address := range []string{":3000", "0.0.0.0:3000", "[::]:3000"} {
		serve("--listen", address).Wait().WantCode(1).WantErr("--behind-tls-proxy")
	}
	for expected, flags := range map[string][]string{"127.0.0.1:3000": nil, ":3001": {"--listen", ":3001", "--behind-tls-proxy"}} {
		process := serve(flags...)
		process.AwaitErr(expected + " tls=false")
		process.Signal(syscall.SIGTERM)
		process.Wait().WantCode(0)
	}
}

func TestAServerRemovesTheFilesOfOneThatWasKilledAndOfNoOther(t *testing.T) {
	api := rig.Start(t)
	alice := api.Supervisor.Env("RUNTIME_DIRECTORY=" + api.Supervisor.TempDir())
	serve := func() *harness.Process {
		process := alice.Spawn(alice.Command(harness.Binary(t, "cordon-api"), "serve", "--keys", api.KeysFile, "--listen", "127.0.0.1:0"))
		process.AwaitErr(" tls=")
		return process
	}
	stop := func(process *harness.Process, signal syscall.Signal, left string) {
		t.Helper()
		process.Signal(signal)
		process.Wait()
		alice.Script("ls $RUNTIME_DIRECTORY | wc -l").WantOut(left + "\n")
	}
	first, second := serve(), serve()
	stop(first, syscall.SIGKILL, "2")
	stop(serve(), syscall.SIGTERM, "1")
	stop(second, syscall.SIGTERM, "0")
}

func TestTheSDKWorksOverTLSWithARenewedCertificate(t *testing.T) {
	dir := harness.TempDir(t, harness.Alice)
	rig.WriteCertificate(t, dir+"/cert.pem", dir+"/key.pem", "a.test")
	api := rig.Start(t, "--tls-cert", dir+"/cert.pem", "--tls-key", dir+"/key.pem")
	t.Cleanup(harness.World(t).SetAddresses("api.test", "127.0.0.1"))
	api.URL = strings.Replace(api.URL, "127.0.0.1", "api.test", 1)
	const script = `const s = await Sandbox.create({ retries: 0 });
		await s.files.write("big", new Uint8Array(8 << 20).buffer);
		let chunks = 0;
		const failing = new ReadableStream({ pull: (c) => (chunks++ < 50 ? c.enqueue(new Uint8Array(65536)) : c.error(new Error("lost"))) });
		await assert.rejects(s.files.write("big", failing, { useOctetStream: true }));
		console.log((await s.commands.run("wc -c <big")).stdout.trim());
		await s.kill();`
	api.Node(script).WantCode(1).WantErr("a.test")
	rig.WriteCertificate(t, dir+"/cert.pem", dir+"/key.pem", "api.test")
	for _, version := range []string{rig.Newest, rig.Old} {
		rig.Node(api.SDK(version), script).WantOut("8388608\n")
	}
}

func TestBadRequestsAreRefusedWithTheirCause(t *testing.T) {
	api := rig.Start(t)
	for body, says := range map[string]string{
		`{"gpu":true}`:                       `option \"gpu\" is not supported`,
		`{"network":{"vpn":"x"}}`:            `option \"vpn\" is not supported`,
		`{"timeout":"soon"}`:                 "timeout cannot be this string",
		`{"timeout":-1}`:                     "timeout must be from 0",
		`{"timeout":9223372036854775807}`:    "timeout must be from 0",
		`{"network":{"allowOut":["a b"]}}`:   "network.allowOut",
		`{"network":{"httpsPorts":[70000]}}`: "httpsPorts",
		`{"autoResume":{"enabled":true}}`:    "autoResume needs",
		`{"envVars":{"A=B":"c"}}`:            "env",
		`{} {}`:                              "text after",
		`templateID=base`:                    "not a JSON object",
		`{"metadata":{"a":"` + strings.Repeat("x", 17<<10) + `"}}`: "metadata has more than",
	} {
		api.Call("POST", "/v2/sandboxes", body).Want(400, says)
	}
	api.Call("POST", "/v2/sandboxes", `{"metadata":{"a":"`+strings.Repeat("x", 1<<20)+`"}}`).Want(413)
	for query, says := range map[string]string{"limit=0": "limit", "state=gone": "state", "nextToken=x": "nextToken", "owner=a": "owner", "order=up": "order"} {
		api.Call("GET", "/v2/sandboxes?"+query, "").Want(400, says)
	}
	api.Call("GET", "/teams", "").Want(501, "/teams")
	api.As("").Call("GET", "/v2/sandboxes", "").Want(401)
	api.Call("GET", "/v2/sandboxes", "").Want(200, "[]")
	newSandbox(api, `{"metadata":{"a":"`+strings.Repeat("<", 15<<10)+`"}}`)
}

func TestSlowAndIdleClientsCannotLockOthersOut(t *testing.T) {
	api := rig.Start(t, "--client-timeout", "1s", "--max-connections", "8")
	dial := func(text string) net.Conn {
		conn, err := net.Dial("tcp", strings.TrimPrefix(api.URL, "http://"))
		harness.Check(t, err)
		t.Cleanup(func() { conn.Close() })
		harness.Check(t, conn.SetDeadline(time.Now().Add(testenv.Patience)))
		_, _ = io.WriteString(conn, text) // It may have made way already.
		return conn
	}
	for key, status := range map[string]string{api.Key: "408", "wrong": "401"} {
		answer, err := io.ReadAll(dial("POST /v2/sandboxes HTTP/1.1\r\nHost: a\r\nX-Api-Key: " + key + "\r\nContent-Length: 100\r\n\r\n{"))
		if err != nil || !strings.HasPrefix(string(answer), "HTTP/1.1 "+status) {
			t.Errorf("a client that stalls in its body got %q, %v; want %s and a close", answer, err, status)
		}
	}
	for range 100 {
		dial("GET / HTTP/1.1\r\n")
	}
	api.Call("GET", "/v2/sandboxes", "").Want(200)
	if open, _ := os.ReadDir(fmt.Sprintf("/proc/%d/fd", api.Process.PID())); len(open) == 0 || len(open) > 40 {
		t.Errorf("it has %d descriptors", len(open))
	}
}

func TestRequestsAreAuditedAndCountedWithoutTheirSecrets(t *testing.T) {
	file := filepath.Join(harness.TempDir(t, harness.Alice), "audit.jsonl")
	api := rig.Start(t, "--audit-log", file, "--metrics", "127.0.0.1:9477")
	printed := strings.Fields(api.Node(`const s = await Sandbox.create({ envs: { TOKEN: "hush-variable" } });
		await s.commands.run("echo hush-argument");
		assert.ok((await fetch(await s.downloadUrl("/etc/passwd"))).ok);
		console.log(s.sandboxId, s.envdAccessToken);`).OK())
	api.As("e2b_hush").Call("GET", "/sandboxes/%1b%0afake", "").Want(401)
	testenv.Eventually(t, "the requests are in the log", func() bool { return strings.Count(harness.ReadFile(t, file), "\n") >= 4 })
	log, seen := harness.ReadFile(t, file), map[string]bool{}
	for line := range strings.Lines(log) {
		var entry struct {
			Key, Action, Sandbox string
			Status               int
		}
		harness.Check(t, json.Unmarshal([]byte(line), &entry))
		seen[fmt.Sprint(entry)] = true
	}
	for _, entry := range []string{
		"{team /v2/sandboxes ID 201}", "{team /process.Process/Start ID 200}", "{team /files ID 200}", "{ /sandboxes/\x1b\nfake  401}",
	} {
		if !seen[strings.Replace(entry, "ID", printed[0], 1)] {
			t.Errorf("no line for %q in:\n%s", entry, log)
		}
	}
	for _, secret := range []string{"hush", api.Key, printed[1], "signature", "\x1b"} {
		if strings.Contains(log+api.Process.Stderr(), secret) {
			t.Errorf("the logs have %q", secret)
		}
	}

	harness.Check(t, os.Rename(file, file+".1"))
	api.Process.Signal(syscall.SIGHUP)
	testenv.Eventually(t, "a new file has the next request", func() bool {
		api.Call("GET", "/v2/sandboxes", "").Want(200)
		return harness.Exists(file) && harness.ReadFile(t, file) != ""
	})

	response, err := http.Get("http://127.0.0.1:9477/metrics")
	harness.Check(t, err)
	defer response.Body.Close()
	metrics, _ := io.ReadAll(response.Body)
	for _, line := range []string{
		`cordon_api_sandboxes{key="team",state="running"} 1`, `cordon_api_requests_total{key="team",route="POST /v2/sandboxes",status="201"} 1`,
	} {
		if !strings.Contains(string(metrics), line) {
			t.Errorf("no %s in:\n%s", line, metrics)
		}
	}
}
