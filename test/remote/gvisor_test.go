//go:build remote

package remote

import (
	"testing"

	cordonv1 "github.com/cordon/cordon/gen/cordon/v1"
	"github.com/cordon/cordon/test/harness"
	"github.com/cordon/cordon/test/remote/rig"
)

// startGVisor returns the API as a key that requires gVisor sees it.
func startGVisor(t *testing.T) rig.API {
	harness.Runsc(t)
	return rig.Start(t).AddKey("strangers", "isolation: gvisor")
}

func TestUnderGVisorTheSDKKeepsMemory(t *testing.T) {
	rig.TestFile(t, startGVisor(t).SDK(rig.Newest), "memory.test.mjs")
}

func TestUnderGVisorTheSDKRunsCommands(t *testing.T) {
	rig.TestFile(t, startGVisor(t).SDK(rig.Newest), "commands.test.mjs")
}

func TestUnderGVisorTheSDKUsesFiles(t *testing.T) {
	rig.TestFile(t, startGVisor(t).SDK(rig.Newest), "files.test.mjs")
}

func TestUnderGVisorTheSDKReachesPorts(t *testing.T) {
	rig.TestFile(t, startGVisor(t).SDK(rig.Newest), "ports.test.mjs")
}

func TestUnderGVisorASecondWriterOfAVolumeIsRefusedUnlessItNeedsNoLocks(t *testing.T) {
	api := startGVisor(t)
	api.Node(`const volume = await e2b.Volume.create("data");
		await volume.writeFile("/in", "from the SDK");
		const first = await Sandbox.create({ volumeMounts: { "/mnt/data": volume } });
		await volume.writeFile("/in", "again", { force: true });
		process.stdout.write((await first.commands.run("cat /mnt/data/in")).stdout);`).WantOut("again")
	const mounts = `{"volumeMounts": [{"name": "data", "path": "/mnt/data"}]`
	api.Call("POST", "/v2/sandboxes", mounts+`}`).Want(409, "shares no file locks", "cordon/nolock")
	newSandbox(api, mounts+`, "metadata": {"cordon/nolock": "true"}}`)
}

func TestUnderGVisorThatTheSupervisorRequiresATimeoutSuspends(t *testing.T) {
	api := rig.StartOn(t, harness.Start(t, rig.Options(t, "gvisor: {required: true, runsc: "+harness.Runsc(t)+"}")...))
	newSandbox(api, `{"autoPause":true}`)
	if got := api.Supervisor.List()[0].GetSpec().GetLifetime().GetEndAction(); got != cordonv1.EndAction_END_ACTION_SUSPEND {
		t.Errorf("its end action is %v", got)
	}
	api.AddKey("native", "isolation: native").Call("POST", "/v2/sandboxes", `{}`).Want(403, "requires gvisor")
}
