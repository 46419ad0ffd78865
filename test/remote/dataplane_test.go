//go:build remote

package remote

import (
	"bufio"
	"errors"
	"fmt"
	"io"
	"net"
	"net/http"
	"strings"
	"syscall"
	"testing"

	"github.com/cordon/cordon/test/harness"
	"github.com/cordon/cordon/test/remote/rig"
)

func TestTheSDKRunsCommands(t *testing.T) { rig.Start(t).TestSDKs("commands.test.mjs") }

func TestTheSDKUsesFiles(t *testing.T) { rig.Start(t).TestSDKs("files.test.mjs") }

func TestTheSDKReachesPorts(t *testing.T) { rig.Start(t).TestSDKs("ports.test.mjs") }

func TestACommandCanBeJoinedAfterARestartOfBothDaemons(t *testing.T) {
	api := rig.StartOn(t, harness.Start(t, append(rig.Options(t, ""), harness.Survivable())...))
	id := strings.TrimSpace(api.Node(`const sandbox = await Sandbox.create();
		const command = await sandbox.commands.run("echo before; read a; echo $a", {background: true, stdin: true, timeoutMs: 0, envs: {K: "v"}});
		while (!command.stdout) await new Promise(resolve => setTimeout(resolve, 10));
		await command.disconnect();
		console.log(sandbox.sandboxId)`).OK())
	api.Process.AwaitErr("/process.Process/Start")
	api.Supervisor.Sandbox(id).Sh("true").OK() // Its end waits for the keeper to have all that came before.
	api.Supervisor.Kill()
	api.Supervisor.Restart()
	api.Restart()
	api.Node(`const { commands } = await Sandbox.connect("` + id + `");
		const [{ pid, envs }] = await commands.list();
		assert.deepEqual(envs, {K: "v"});
		const command = await commands.connect(pid);
		await commands.sendStdin(pid, "after\n");
		console.log((await command.wait()).stdout)`).WantOut("after\n\n")
}

func TestAStreamOfOutputOutlastsARestartOfTheSupervisor(t *testing.T) {
	s := harness.Start(t, append(rig.Options(t, ""), harness.Survivable())...)
	bob := rig.StartOn(t, s).SDK(rig.Newest)
	// The command writes until the test, after the restart, tells it to stop.
	node := bob.Spawn(bob.Command("env", "node", "--input-type=module", "--eval", `import { Sandbox } from "e2b";
		const sandbox = await Sandbox.create();
		const command = await sandbox.commands.run("i=0; until [ -e stop ]; do seq $((i+1)) $((i+=1000)); done", {background: true, timeoutMs: 0});
		console.log(sandbox.sandboxId);
		const lines = (await command.wait()).stdout.trimEnd().split("\n");
		console.log(lines.length % 1000, lines.every((line, i) => line == i + 1))`))
	node.AwaitOut("\n")
	id := strings.TrimSpace(node.Stdout())
	s.Kill()
	s.Restart()
	s.Sandbox(id).Sh("touch /home/user/stop").OK()
	node.Wait().WantOut(id + "\n0 true\n")
}

func TestStalledTransfersAreCutAndLeaveNoPartOfAFile(t *testing.T) {
	api := rig.Start(t, "--client-timeout", "1s")
	created := api.Call("POST", "/sandboxes", `{"templateID":"base"}`).Want(http.StatusCreated)
	id, token := created.Field("sandboxID"), created.Field("envdAccessToken")
	box := api.Supervisor.Sandbox(id)
	box.Sh("echo old >/tmp/f; truncate -s 1G /tmp/large").OK()
	send := func(request, rest string) *bufio.Reader {
		conn, err := net.Dial("tcp", strings.TrimPrefix(api.URL, "http://"))
		harness.Check(t, err)
		t.Cleanup(func() { _ = conn.Close() })
		_, err = fmt.Fprintf(conn, "%s HTTP/1.1\r\nHost: api\r\nE2b-Sandbox-Id: %s\r\nX-Access-Token: %s\r\n%s", request, id, token, rest)
		harness.Check(t, err)
		return bufio.NewReader(conn)
	}
	const form = "--b\r\nContent-Disposition: form-data; name=file; filename=f\r\n\r\nnew"
	for _, rest := range []string{
		"Content-Type: application/octet-stream\r\nContent-Length: 100\r\n\r\nnew",
		fmt.Sprintf("Content-Type: multipart/form-data; boundary=b\r\nContent-Length: %d\r\n\r\n%s", len(form), form),
	} {
		if answer, err := http.ReadResponse(send("POST /files?path=/tmp/f", rest), nil); err != nil || answer.StatusCode < http.StatusBadRequest {
			t.Fatalf("a body that is cut short got %v (%v)", answer, err)
		}
		box.Sh("cat /tmp/f").WantOut("old\n")
	}

	unread := send("GET /files?path=/tmp/large", "\r\n")
	api.Process.AwaitErr("method=GET action=/files")
	answer, err := http.ReadResponse(unread, nil)
	harness.Check(t, err)
	if n, err := io.Copy(io.Discard, answer.Body); !errors.Is(err, io.ErrUnexpectedEOF) {
		t.Fatalf("a download that was cut ended after %d bytes with %v", n, err)
	}
}

func TestOneKeysSlowDownloadsLeaveFileCallsForOthers(t *testing.T) {
	api := rig.StartOn(t, harness.Start(t, rig.Options(t, "per_caller: {file_calls: 17}")...))
	other := api.AddKey("other", "")
	api.Node(`const [slow, other] = [await Sandbox.create(), await Sandbox.create({apiKey: "` + other.Key + `"})];
		await slow.commands.run("truncate -s 1G large");
		const url = await slow.downloadUrl("large"), begun = [];
		for (let i = 0; i < 20; i++) fetch(url).then(response => begun.push(response));
		const until = async count => { while (begun.length < count) await new Promise(resolve => setTimeout(resolve, 10)) };
		await until(16);
		await other.files.write("f", "served");
		console.log(await other.files.read("f"), begun.length);
		await begun[0].body.cancel();
		await until(17);
		process.exit()`).WantOut("served 16\n")
}

func TestAClientThatSendsAllBeforeItReadsHearsWhyItsUploadFailed(t *testing.T) {
	api := rig.Start(t).AddKey("small", "volume_size: 8MiB\nuploads: 1KiB")
	made, volume := api.Call("POST", "/v2/sandboxes", `{}`).Want(201), api.Call("POST", "/volumes", `{"name":"v"}`).Want(201)
	api.Call("POST", "/sandboxes/"+made.Field("sandboxID")+"/pause", "").Want(204)
	build := api.Call("POST", "/v3/templates", `{"name":"t"}`).Want(202).Field("templateID")
	link := api.Call("GET", "/templates/"+build+"/files/"+strings.Repeat("a", 64), "").Want(201).Field("url")
	for request, want := range map[string]int{
		"POST /files?path=f HTTP/1.1\r\nE2b-Sandbox-Id: " + made.Field("sandboxID") + "\r\nX-Access-Token: " + made.Field("envdAccessToken"): 502,
		"PUT /volumecontent/" + volume.Field("volumeID") + "/file?path=f HTTP/1.1\r\nAuthorization: Bearer " + volume.Field("token"):         507,
		"PUT " + strings.ReplaceAll(strings.TrimPrefix(link, api.URL), `\u0026`, "&") + " HTTP/1.1":                                          413,
	} {
		conn, err := net.Dial("tcp", strings.TrimPrefix(api.URL, "http://"))
		harness.Check(t, err)
		defer conn.Close()
		const size = 64 << 20
		_, err = fmt.Fprintf(conn, "%s\r\nHost: api\r\nContent-Length: %d\r\n\r\n%s", request, size, strings.Repeat("x", size))
		harness.Check(t, err)
		if answer, err := http.ReadResponse(bufio.NewReader(conn), nil); err != nil || answer.StatusCode != want {
			t.Errorf("%.40s: got %v (%v), want %d", request, answer, err, want)
		}
	}
}

func TestARestartOfTheAPILosesNoOutputAndNoExitCode(t *testing.T) {
	api := rig.Start(t, "--stop-grace", "200ms")
	bob := api.SDK(rig.Newest)
	node := bob.Spawn(bob.Command("env", "node", "follow.mjs"))
	node.AwaitOut("\n")
	box := api.Supervisor.Sandbox(strings.TrimSpace(node.Stdout()))
	for cut := 1; cut <= 4; cut++ {
		api.Process.Signal(syscall.SIGTERM)
		api.Process.Wait().WantCode(0)
		if cut == 4 {
			box.Sh("touch /home/user/stop; while pgrep -f 'unti[l] ' >/dev/null; do sleep 0.01; done").OK()
		}
		api.Restart()
		node.AwaitOut(fmt.Sprintln("connected", cut))
	}
	node.Wait().OK()
}
