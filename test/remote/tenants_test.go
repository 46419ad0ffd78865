//go:build remote

package remote

import (
	"net/http"
	"strings"
	"testing"

	"github.com/cordon/cordon/test/harness"
	"github.com/cordon/cordon/test/remote/rig"
	"github.com/cordon/cordon/test/testenv"
)

func TestOneKeyNeverSeesOrReachesAnothersSandboxes(t *testing.T) {
	api := rig.Start(t)
	other := api.AddKey("other", "")
	id := api.Call("POST", "/v2/sandboxes", `{}`, "Idempotency-Key", "same").Want(201).Field("sandboxID")
	own := other.Call("POST", "/v2/sandboxes", `{}`, "Idempotency-Key", "same").Want(201).Field("sandboxID")
	if list := other.Call("GET", "/v2/sandboxes", "").Want(200, own).Body; strings.Contains(list, id) {
		t.Errorf("the other key's list has %s: %s", id, list)
	}
	const unknown = "0123456789abcdef"
	for _, c := range []struct {
		method, path, body string
		status             int
	}{
		{"GET", "", "", 200}, {"GET", "/metrics", "", 200}, {"POST", "/timeout", `{"timeout":600}`, 204}, {"PUT", "/network", `{}`, 204},
		{"POST", "/fork", `{}`, 201}, {"POST", "/snapshots", `{}`, 201}, {"POST", "/pause", `{}`, 204}, {"POST", "/connect", `{}`, 201}, {"DELETE", "", "", 204},
	} {
		missing := other.Call(c.method, "/sandboxes/"+unknown+c.path, c.body).Want(404).Body
		other.Call(c.method, "/sandboxes/"+id+c.path, c.body).Want(404, strings.ReplaceAll(missing, unknown, id))
		api.Call(c.method, "/sandboxes/"+id+c.path, c.body).Want(c.status)
	}

	// The supervisor would take a name or a prefix, and cordon-api's user may have sandboxes of its own.
	private := api.Supervisor.Launch("--name", "private")
	for _, name := range []string{own[:8], "private", private.ID} {
		other.Call("GET", "/sandboxes/"+name, "").Want(404)
	}
	other.Call("GET", "/sandboxes/"+own, "").Want(200)
}

func TestKeysChangeWithoutARestart(t *testing.T) {
	api := rig.Start(t)
	made := api.Call("POST", "/v2/sandboxes", `{}`).Want(201)
	id := made.Field("sandboxID")
	withToken := func() rig.Answer {
		return api.As("").Call("GET", "/files?path=/etc/passwd", "", "E2b-Sandbox-Id", id, "E2b-Sandbox-Port", "49983", "X-Access-Token", made.Field("envdAccessToken"))
	}
	good := harness.ReadFile(t, api.KeysFile)
	if strings.Contains(good, strings.TrimPrefix(api.Key, "e2b_")) {
		t.Errorf("the file has the key itself:\n%s", good)
	}
	harness.WriteFile(t, harness.Alice, api.KeysFile, good+"    sandboxs: 3\n")
	api.Call("GET", "/sandboxes/"+id, "").Want(200)
	api.Process.AwaitErr("the earlier keys stay in force")
	harness.WriteFile(t, harness.Alice, api.KeysFile, good)

	rotated := api.As(strings.TrimSpace(api.Keys("rotate", "team").OK()))
	api.Call("GET", "/sandboxes/"+id, "").Want(401)
	rotated.Call("GET", "/sandboxes/"+id, "").Want(200)
	withToken().Want(200)

	box := api.Supervisor.Sandbox(id)
	box.Sh("curl -s a.test").WantCode(0)
	api.Keys("rm", "team").OK()
	rotated.Call("GET", "/sandboxes/"+id, "").Want(401)
	withToken().Want(401)
	testenv.Eventually(t, "the removed key's sandbox loses its network", func() bool { return box.Sh("curl -s a.test").Code != 0 })
	api.AddKey("team", "").Call("GET", "/sandboxes/"+id, "").Want(404)
}

func TestEachKeyHasItsOwnQuotasAndRate(t *testing.T) {
	api := rig.Start(t)
	small := api.AddKey("small", "sandboxes: 2\nmemory: 64MiB\ncpus: 0.5\ndisk: 32MiB\nmax_timeout: 100s")
	id := newSandbox(small, `{}`)
	small.Call("POST", "/sandboxes/"+id+"/fork", `{"count":2}`).Want(429, "(sandboxes)")
	second := newSandbox(small, `{}`)
	small.Call("POST", "/sandboxes/"+second+"/pause", `{"memory":false}`).Want(204)
	api.Restart()
	small.Call("POST", "/v2/sandboxes", `{}`).Want(429, "(sandboxes)")
	newSandbox(api, `{}`)
	small.Call("DELETE", "/sandboxes/"+second, "").Want(204)
	small.Call("POST", "/v2/sandboxes", `{"timeout":101}`).Want(400, "max_timeout")
	small.Node(`
		const results = await Promise.allSettled([1, 2, 3, 4].map(() => Sandbox.create({ retries: 0 })));
		assert.equal(results.filter((r) => r.value).length, 1);
		assert.equal(results.filter((r) => r.reason instanceof e2b.RateLimitError).length, 3);
		const s = await Sandbox.connect("` + id + `");
		await s.commands.run("head -c 8M /dev/zero | tail >/dev/null; head -c 8M /dev/zero >fits");
		await assert.rejects(s.commands.run("head -c 200M /dev/zero | tail >/dev/null"), e2b.CommandExitError);
		await assert.rejects(s.commands.run("head -c 40M /dev/zero >big"), (e) => /No space/.test(e.stderr));`).OK()

	slow := api.AddKey("slow", "rate: 1")
	slow.Call("GET", "/v2/sandboxes", "").Want(200)
	var refusal rig.Answer
	for i := 0; i < 100 && refusal.Status != http.StatusTooManyRequests; i++ {
		refusal = slow.Call("GET", "/v2/sandboxes", "")
	}
	if refusal.Want(429, "(rate)").Header.Get("Retry-After") == "" {
		t.Error("the refusal does not say when to retry")
	}
	api.Call("GET", "/v2/sandboxes", "").Want(200)
	slow.Node(`for (let i = 0; i < 2; i++) await Sandbox.list().nextItems();`).OK()
}

func TestAKeysCeilingBoundsItsSandboxesEvenWhenLoweredLater(t *testing.T) {
	api := rig.Start(t).AddKey("narrow", "network: [a.test, c.test]")
	api.Call("POST", "/v2/sandboxes", `{"network":{"allowOut":["b.test"]}}`).Want(403, "b.test is beyond this key's ceiling")
	running, stopped := newSandbox(api, `{}`), newSandbox(api, `{"network":{"allowOut":["a.test","c.test"]}}`)
	reaches := func(id string) string {
		return api.Supervisor.Sandbox(id).Sh(`for h in a b c; do curl -so /dev/null $h.test && printf $h; done; true`).OK()
	}
	if got := reaches(running) + " " + reaches(stopped); got != "ac ac" {
		t.Errorf("they reach %q", got)
	}
	api.Call("PUT", "/sandboxes/"+running+"/network", `{"allowOut":["b.test"]}`).Want(403)
	api.Call("POST", "/sandboxes/"+stopped+"/pause", `{"memory":false}`).Want(204)
	harness.WriteFile(t, harness.Alice, api.KeysFile, strings.Replace(harness.ReadFile(t, api.KeysFile), "a.test, c.test", "a.test", 1))
	testenv.Eventually(t, "the running sandbox is narrowed", func() bool { return reaches(running) == "a" })
	api.Call("POST", "/sandboxes/"+stopped+"/connect", `{}`).Want(201)
	if got := reaches(stopped); got != "a" {
		t.Errorf("the resumed sandbox reaches %q", got)
	}
	// Under gVisor, saved processes go on with the rules of the start.
	info, err := api.Supervisor.Client().Sandbox(stopped).Get(harness.Context(t))
	if allow := info.GetSpec().GetNetwork().GetAllow(); err != nil || len(allow) != 1 {
		t.Errorf("it started with the rules %q: %v", allow, err)
	}
}

func TestAFullNodeIsUnavailableUntilThereIsRoom(t *testing.T) {
	api := rig.StartOn(t, harness.Start(t, rig.Options(t, "per_caller: {sandboxes: 1}")...))
	id := newSandbox(api, `{}`)
	api.Node(`await assert.rejects(Sandbox.create({ retries: 0 }), e2b.ServiceBusyError)`).OK()
	api.Call("DELETE", "/sandboxes/"+id, "").Want(204)
	newSandbox(api, `{}`)
}

func TestAKeyThatFillsItsRoomLeavesTheOthersTheirs(t *testing.T) {
	api := rig.StartOn(t, harness.Start(t, harness.Config("disks: {max_size_per_caller: 480MiB}")))
	greedy := api.AddKey("greedy", "volume_size: 24MiB")
	id := newSandbox(greedy, `{}`)
	api.Supervisor.Sandbox(id).Sh(`
		for try in $(seq 2000); do cat /dev/zero >>/big 2>/dev/null; test $(wc -c </big) -gt 300000000 && break; sleep 0.05; done
		for try in $(seq 60); do cat /dev/zero >>/big 2>/dev/null; sleep 0.05; done; ls -l /big`).OK()
	refusal := greedy.Call("POST", "/volumes", `{"name":"more"}`).Want(503, "there is no room")
	if strings.Contains(refusal.Body, "RemoveVolume") {
		t.Errorf("the refusal has the supervisor's advice: %s", refusal.Body)
	}
	greedy.Call("POST", "/sandboxes/"+id+"/pause", `{"memory":false}`).Want(204)
	api.Supervisor.Sandbox(newSandbox(api, `{}`)).Sh("head -c 4M /dev/zero >/fits").OK()
	greedy.Call("POST", "/sandboxes/"+id+"/connect", `{}`).Want(201)
}
