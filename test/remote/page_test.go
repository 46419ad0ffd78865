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
	server.Signal(syscall.SIGTERM)
	server.Wait()

	alice.Input(page.Block("yaml", "defaults:")).Script("cat >keys.yaml; cordon-api keys ls --keys keys.yaml | awk 'END { print $1, $3, $4, $5 }'").WantOut("team 50 1.0 GiB\n")
	page.WantAllUsed()
}
