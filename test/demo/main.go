// Command demo shows Cordon's main job, in a world with no uplink, and exits with
// 1 unless all that it shows is as it says. It needs root to make the world and to
// start the supervisor; every command that it shows runs as an ordinary user.
package main

import (
	"fmt"
	"path/filepath"
	"strings"
	"testing"

	"github.com/cordon/cordon/test/harness"
	"github.com/cordon/cordon/test/testenv"
	"github.com/cordon/cordon/test/world"
)

func main() { harness.Program("demo", demo) }

func demo(t testing.TB) {
	const key = "sk-demo-not-for-the-sandbox"
	testenv.RequireTool(t, "curl")
	s := harness.Start(t)
	project := s.TempDir()
	harness.ServeUnix(t, harness.Alice, filepath.Join(project, "broker.sock"), harness.Says("the broker received"))
	user := s.In(project).Env("API_KEY=" + key)
	show := func(command string) harness.Result {
		fmt.Println("$", command)
		r := user.Host("sh", "-c", "exec 2>&1; "+command)
		fmt.Print(r.Stdout)
		return r
	}
	explain := func(text string) { fmt.Printf("\n# %s\n", strings.ReplaceAll(text, "\n", "\n# ")) }

	explain("A root supervisor runs on a pretend host with no internet. a.test and b.test are\n" +
		"one local server. You are an ordinary user, with a broker listening on broker.sock.")
	show("id -u").WantOut(fmt.Sprintln(harness.Alice.UID))

	explain("An allowed host is reached, with no proxy setting.")
	show("supctl run --workspace . --allow a.test --broker unix:broker.sock --memory 512MiB -- curl -sS http://a.test/").
		WantOut("a.test / via " + world.ServerA + "\n")

	explain("Any other is refused at once, although it is the same server.")
	show("supctl run --allow a.test -- curl -sS http://b.test/").WantCode(6).WantOutHas("refused b.test", "--allow b.test")

	explain("A sandbox can also last for several commands.")
	show("supctl launch --name demo --workspace . --allow a.test --broker unix:broker.sock --memory 512MiB").OK()

	explain("The broker is on its loopback. Your variables, such as API_KEY, stay outside.")
	show("supctl exec demo -- curl -sS http://127.0.0.1:8787/v1/messages").WantOut("the broker received /v1/messages\n")
	show("supctl exec demo -- env").WantCode(0).WantOutHas("CORDON_BROKER_URL=").WantNowhere(key)

	explain("What it writes in the workspace is yours.")
	show("supctl exec demo -- curl -sS -o download http://a.test/mb/3").OK()
	show("stat -c '%n: %s bytes, uid %u' download").WantOut(fmt.Sprintf("download: %d bytes, uid %d\n", 3<<20, harness.Alice.UID))

	explain("An address is no way round the list. The kernel counts traffic by host, and refusals.")
	show("supctl exec demo -- curl -sS http://" + world.ServerA + "/").WantCode(7).WantOutHas("refused " + world.ServerA)
	show("supctl counters demo").WantCode(0).WantOutHas("a.test", world.ServerA)
	counters := user.Sandbox("demo").Counters()
	if harness.HostCounters(counters, "a.test").GetRxBytes() < 3<<20 || counters.GetRefusedPackets() == 0 {
		t.Fatalf("the counters miss the download or the refusal: %v", counters)
	}

	explain("Teardown leaves nothing.")
	show("supctl teardown demo").OK()
	show("supctl ls -q").WantOut("")
	s.Stop()
	if !t.Failed() {
		explain("Each result above was checked, and was as described.")
	}
}
