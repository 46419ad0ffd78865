//go:build remote

package remote

import (
	"fmt"
	"net/http"
	"syscall"
	"testing"

	"github.com/cordon/cordon/test/harness"
	"github.com/cordon/cordon/test/remote/rig"
	"github.com/cordon/cordon/test/testenv"
)

func TestTheSDKManagesSandboxes(t *testing.T) {
	rig.Start(t).TestSDKs("sandboxes.test.mjs")
}

func TestTheSDKsNetworkOptionsDecideWhatIsReached(t *testing.T) {
	tokens := map[string]string{"Bearer first-token-0123456789": "first", "Bearer second-token-0123456789": "second"}
	t.Cleanup(harness.World(t).Handle("headers.wild.test", http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		fmt.Fprintf(w, "%s token, team %s\n", tokens[r.Header.Get("Authorization")], r.Header.Get("X-Team"))
	})))
	rig.Start(t).TestSDKs("network.test.mjs")
}

// newSandbox makes a sandbox without the SDK, and returns its id.
func newSandbox(api rig.API, body string) string {
	return api.Call("POST", "/v2/sandboxes", body).Want(201).Field("sandboxID")
}

func TestARestartOfTheAPILosesNothingAndTimeoutsHoldMeanwhile(t *testing.T) {
	api := rig.Start(t)
	made := api.Call("POST", "/v2/sandboxes", `{"metadata":{"job":"7"},"network":{"allowOut":["a.test"]}}`, "Idempotency-Key", "one").Want(201)
	id, paused := made.Field("sandboxID"), newSandbox(api, `{}`)
	api.Call("POST", "/sandboxes/"+paused+"/pause", "").Want(204)
	api.Node(`const s = await Sandbox.connect("` + id + `");
		await (await s.commands.run("exec sleep 600", { background: true, timeoutMs: 0 })).disconnect();`).OK()
	before := api.Call("GET", "/sandboxes/"+id, "").Want(200).Body
	short := newSandbox(api, `{"timeout":2}`)
	api.Kill()
	testenv.Eventually(t, "the supervisor ends the sandbox that has timed out", func() bool { return len(api.Supervisor.List()) == 2 })
	api.Restart()

	api.Call("GET", "/sandboxes/"+id, "").Want(200, before, made.Field("envdAccessToken"))
	api.Call("GET", "/sandboxes/"+paused, "").Want(200, `"state":"paused"`)
	api.Call("GET", "/sandboxes/"+short, "").Want(404)
	api.Call("POST", "/v2/sandboxes", `{"metadata":{"job":"7"},"network":{"allowOut":["a.test"]}}`, "Idempotency-Key", "one").Want(201, id)
	api.Node(`const s = await Sandbox.connect("` + id + `");
		console.log((await s.commands.list()).length, (await s.commands.run("curl -s a.test; curl -s b.test; echo $?")).stdout.trim());`).
		WantOut("1 a.test / via 192.0.2.10\n6\n")
}

func TestSandboxesOutlastTheSupervisorAndArePausedAfterAReboot(t *testing.T) {
	api := rig.StartOn(t, harness.Start(t, append(rig.Options(t, ""), harness.Survivable())...))
	id := newSandbox(api, `{"envVars":{"A":"b"}}`)
	connect := `const s = await Sandbox.connect("` + id + `");`
	api.Node(connect + `await s.commands.run("echo kept >note; sync note; echo live >/dev/shm/note")`).OK()
	api.Supervisor.End(syscall.SIGKILL)
	api.Supervisor.Restart()
	api.Node(connect + `process.stdout.write(await s.files.read("/dev/shm/note"))`).WantOut("live\n")
	api.Supervisor.PowerOff()
	api.Supervisor.Restart()
	api.Restart()
	api.Call("GET", "/sandboxes/"+id, "").Want(200, `"state":"paused"`)
	api.Node(connect + `process.stdout.write((await s.commands.run("cat note; echo $A")).stdout)`).WantOut("kept\nb\n")
}
