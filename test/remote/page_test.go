//go:build remote

package remote

import (
	"syscall"
	"testing"

	"github.com/cordon/cordon/test/harness"
	"github.com/cordon/cordon/test/remote/rig"
)

func TestThePageOnTheRemoteAPIWorksAsWritten(t *testing.T) {
	page := harness.ReadPage(t, "docs/remote.md")
	s := harness.Start(t, rig.Options(t, "")...)
	alice := s.In(s.TempDir())
	server := alice.Spawn(alice.Command("sh", "-c", page.Block("sh", "keys add")+`echo "$E2B_API_KEY"; trap 'kill $!; wait' TERM; wait`))
	server.AwaitErr("msg=serving")
	server.AwaitOut("\n")
	bob := rig.SDK(t, "http://wrong.test", server.Stdout()[:len(server.Stdout())-1], rig.Newest)
	bob.Input(page.Block("js", "hello.py")).Script("cat >agent.mjs").OK()
	bob.Script(page.Block("sh", "node agent.mjs")).WantOut("42\n\n")
	rig.Node(bob.Env("E2B_API_URL=http://127.0.0.1:3000", "E2B_SANDBOX_URL=http://127.0.0.1:3000"), `const sandbox = await Sandbox.create();
		await sandbox.files.write("index.html", "served");
		await sandbox.commands.run("python3 -m http.server 8000 >/dev/null 2>&1 & until curl -so /dev/null localhost:8000; do sleep 0.05; done");
		const response = `+page.Block("js", "E2b-Sandbox-Port")+`console.log(await response.text());`).WantOut("served\n")
	server.Signal(syscall.SIGTERM)
	server.Wait()

	alice.Input(page.Block("yaml", "defaults:")).Script("cat >keys.yaml; cordon-api keys ls --keys keys.yaml | awk 'END { print $1, $3, $4, $5 }'").WantOut("team 50 1.0 GiB\n")
	page.WantAllUsed()
}
