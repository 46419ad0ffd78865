//go:build remote

package remote

import (
	"fmt"
	"strings"
	"syscall"
	"testing"

	v1 "github.com/google/go-containerregistry/pkg/v1"
	"github.com/google/go-containerregistry/pkg/v1/mutate"

	cordonv1 "github.com/cordon/cordon/gen/cordon/v1"
	"github.com/cordon/cordon/test/harness"
	"github.com/cordon/cordon/test/remote/rig"
	"github.com/cordon/cordon/test/testenv"
)

// wantStored checks that the supervisor has no sandbox, that many snapshots, and no image but base.
func wantStored(t *testing.T, api rig.API, snapshots int) {
	t.Helper()
	ctx, c := harness.Context(t), api.Supervisor.Client()
	stored, err := c.Snapshots(ctx, nil)
	harness.Check(t, err)
	images, err := c.Images(ctx)
	harness.Check(t, err)
	if sandboxes := api.Supervisor.List(); len(sandboxes) > 0 || len(stored) != snapshots || len(images) != 1 {
		t.Errorf("the supervisor has the sandboxes %v, the snapshots %v and the images %v", sandboxes, stored, images)
	}
}

// buildWith runs the builder's call chain, as the template named made, and prints what script does in its sandbox.
func buildWith(api rig.API, chain, script string) harness.Result {
	return api.Node(fmt.Sprintf(`await e2b.Template.build(e2b.Template({ fileContextPath: "." }).%s, "made")
			.catch((error) => { throw new Error(error.message); });
		const s = await Sandbox.create("made");
		process.stdout.write((await s.commands.run(%q)).stdout);
		await s.kill();`, chain, script))
}

func TestTheSDKBuildsTemplates(t *testing.T) {
	api := rig.Start(t)
	api.TestSDKs("templates.test.mjs", "IMAGE="+serveImage(t, "registry.wild.test", "", smallImage(t)), "OTHER_KEY="+api.AddKey("other", "").Key)
	wantStored(t, api, 0)
}

func TestTheSDKTakesSnapshots(t *testing.T) {
	api := rig.Start(t)
	api.TestSDKs("snapshots.test.mjs", "OTHER_KEY="+api.AddKey("other", "").Key)
	wantStored(t, api, 0)
}

func TestTheSDKUsesVolumes(t *testing.T) {
	api := rig.Start(t)
	api.AddKey("small", "volume_size: 16MiB").TestSDKs("volumes.test.mjs", "OTHER_KEY="+api.Key)
	wantStored(t, api, 0)
}

func TestTheOperatorNamesImagesSnapshotsAndBuildsAsTemplates(t *testing.T) {
	image := serveImage(t, "mirror.test", "", smallImage(t))
	api := rig.Start(t)
	box := api.Supervisor.Launch("--image", image, "--root", "--disk", "32MiB")
	box.Sh("echo saved >/says").OK()
	api.Supervisor.Supctl("snapshot", "save", box.ID, "prepared").OK()
	build := api.Node(`const made = await e2b.Template.build(e2b.Template().fromBaseImage().runCmd("echo built >/says", { user: "root" }), "own");
		process.stdout.write(made.buildId);`).OK()
	named := api.AddKey("named", fmt.Sprintf("templates: {base: {image: %s}, saved: {snapshot: prepared}, built: {snapshot: template-%s}}", image, build))
	named.Node(`for (const [name, script] of [["base", "tool"], ["saved", "cat /says"], ["built", "cat /says"]]) {
			process.stdout.write((await (await Sandbox.create(name)).commands.run("whoami; " + script)).stdout);
		}`).WantOut("user\nthe tool\nuser\nsaved\nuser\nbuilt\n")
	named.Call("DELETE", "/templates/built", "").Want(403)
	for _, name := range []string{"saved", "prepared", "template-" + build, image} {
		api.Call("POST", "/v2/sandboxes", `{"templateID":"`+name+`"}`).Want(404)
	}

	flagged := rig.StartOn(t, api.Supervisor, "--base-image", image)
	buildWith(flagged, `fromBaseImage()`, "tool").WantOut("the tool\n")
}

func TestABuildPullsOnlyWhatItsKeyMayReachAndHasALoginFor(t *testing.T) {
	image := smallImage(t)
	private, inner := serveImage(t, "private.wild.test", "secret-0123456789", image), serveImage(t, "mirror.test", "", image)
	api := rig.Start(t)
	other := api.AddKey("other", "")
	login := fmt.Sprintf(`fromImage(%q, { username: "ann", password: "secret-0123456789" })`, private)
	buildWith(api, login, "tool").WantOut("the tool\n")
	// The image is in the supervisor's store now.
	buildWith(other, fmt.Sprintf(`fromImage(%q)`, private), "").WantFailure().WantErr("401")
	buildWith(api.AddKey("narrow", "network: [a.test]"), login, "").WantFailure().WantErr("may not reach the registry private.wild.test")

	harness.World(t).ResetLogs()
	buildWith(other, fmt.Sprintf(`fromImage(%q)`, inner), "").WantFailure().WantErr("private address")
	if requests := harness.World(t).Requests(); len(requests) > 0 {
		t.Errorf("the pull made the requests %v", requests)
	}
	buildWith(api.AddKey("trusted", "registries: [mirror.test]"), fmt.Sprintf(`fromImage(%q)`, inner), "tool").WantOut("the tool\n")
	if log := api.Process.Stderr(); strings.Contains(log, "secret-0123456789") {
		t.Errorf("the log has the password:\n%s", log)
	}
}

func TestBuildsSnapshotsAndVolumesObeyTheirKeysQuotasAndCeiling(t *testing.T) {
	api := rig.Start(t).AddKey("small", "network: [a.test]\nsandboxes: 1\nsnapshots: 1\nvolumes: 1\nuploads: 1KiB\nvolume_size: 8MiB")
	buildWith(api, `fromBaseImage().runCmd("curl -sS http://b.test/")`, "").WantFailure().WantErr("refused b.test")
	buildWith(api, `fromBaseImage().copy("sdk.mjs", ".").copy("*.test.mjs", ".")`, "").WantFailure().WantErr("Too Large")
	// A build that replaces another needs no room of its own.
	for range 2 {
		buildWith(api, `fromBaseImage().runCmd("curl -sS http://a.test/ >got")`, "cat got").WantOut("a.test / via 192.0.2.10\n")
	}
	api.Call("POST", "/v3/templates", `{"name":"second"}`).Want(429, "(snapshots)")
	id := newSandbox(api, `{}`)
	api.Call("POST", "/sandboxes/"+id+"/snapshots", `{}`).Want(429, "(snapshots)")
	buildWith(api, `fromBaseImage()`, "").WantFailure().WantErr("(sandboxes)")
	api.Call("DELETE", "/templates/made", "").Want(204)
	api.Call("POST", "/sandboxes/"+id+"/snapshots", `{}`).Want(201)

	api.Call("POST", "/volumes", `{"name":"first"}`).Want(201)
	api.Call("POST", "/volumes", `{"name":"second"}`).Want(429, "(volumes)")
}

func TestAKeysBuildsPullNoMoreImagesThanItsQuota(t *testing.T) {
	image := smallImage(t)
	variant, err := mutate.Config(image, v1.Config{Env: []string{"PATH=/bin"}})
	harness.Check(t, err)
	first, second := serveImage(t, "first.wild.test", "", image), serveImage(t, "second.wild.test", "", variant)
	api := rig.Start(t)
	stored, err := api.Supervisor.Client().PullImage(harness.Context(t), &cordonv1.PullImageRequest{Image: &cordonv1.Image{Reference: first}}, nil)
	harness.Check(t, err)
	small := api.AddKey("small", fmt.Sprintf("images: %dKiB", stored.GetSizeBytes()*3/2>>10))
	from := func(image string) string { return fmt.Sprintf(`fromImage(%q)`, image) }
	for range 2 {
		buildWith(small, from(first), "tool").OK()
	}
	buildWith(small, from(second), "").WantFailure().WantErr("(images)")
	buildWith(api, from(second), "true").OK()
	small.Call("DELETE", "/templates/made", "").Want(204)
	buildWith(small, from(second), "true").OK()
}

func TestAnUploadNeedsItsOwnLink(t *testing.T) {
	api := rig.Start(t)
	made := api.Call("POST", "/v3/templates", `{"name":"files"}`).Want(202)
	id, hash := made.Field("templateID"), strings.Repeat("a", 64)
	path := "/templates/" + id + "/files/" + hash
	api.AddKey("other", "").Call("GET", path, "").Want(404)
	link := strings.ReplaceAll(strings.TrimPrefix(api.Call("GET", path, "").Want(201, `"present":false`).Field("url"), api.URL), `\u0026`, "&")
	api.Call("PUT", link+"0", "x").Want(401)
	api.As("").Call("PUT", link, "this is no archive").Want(200)
	api.Call("GET", path, "").Want(201, `"present":true`)
	build := "/templates/" + id + "/builds/" + made.Field("buildID")
	api.Call("POST", "/v2"+build, `{"fromTemplate":"base","steps":[{"type":"COPY","args":["a","b"],"filesHash":"`+hash+`"}]}`).Want(202)
	testenv.Eventually(t, "the build to fail", func() bool { return api.Call("GET", build+"/status", "").Field("status") == "error" })
	api.Call("GET", build+"/status", "").Want(200, "reading the uploaded archive", `"step":"1"`)
	api.Call("PUT", link, "x").Want(401)
}

func TestARestartFailsABuildLeavesNothingOfItAndKeepsTheRest(t *testing.T) {
	image := serveImage(t, "registry.wild.test", "", smallImage(t))
	api := rig.Start(t)
	start := func(name, plan string) string {
		made := api.Call("POST", "/v3/templates", `{"name":"`+name+`"}`).Want(202)
		path := "/templates/" + made.Field("templateID") + "/builds/" + made.Field("buildID")
		api.Call("POST", "/v2"+path, plan).Want(202)
		return path + "/status"
	}
	await := func(status, text string) {
		testenv.Eventually(t, text, func() bool { return strings.Contains(api.Call("GET", status, "").Body, text) })
	}
	done := start("done", `{"fromTemplate":"base"}`)
	await(done, `"status":"ready"`)
	for _, signal := range []syscall.Signal{syscall.SIGKILL, syscall.SIGTERM} {
		inStep := start("cut", `{"fromTemplate":"base","steps":[{"type":"RUN","args":["echo $((6 * 7))nd; sleep 600"]}]}`)
		saved := start("cut", `{"fromImage":"`+image+`","readyCmd":"false"}`)
		await(inStep, "42nd")
		await(saved, "trying the start")
		api.Call("GET", "/v2/sandboxes", "").Want(200, "[]")
		api.Process.Signal(signal)
		api.Process.Wait()
		api.Restart()
		api.Call("GET", inStep, "").Want(200, `"status":"error"`, "cut off by a restart")
		api.Call("GET", saved, "").Want(200, `"status":"error"`, "cut off by a restart")
		wantStored(t, api, 1)
	}
	api.Call("GET", done, "").Want(200, `"status":"ready"`)

	volume := api.Call("POST", "/volumes", `{"name":"kept"}`).Want(201)
	file, token := "/volumecontent/"+volume.Field("volumeID")+"/file?path=f", "Bearer "+volume.Field("token")
	api.Call("PUT", file, "written", "Authorization", token).Want(201)
	api.Supervisor.PowerOff()
	api.Supervisor.Restart()
	api.Restart()
	newSandbox(api, `{"templateID":"done"}`)
	api.Call("GET", file, "", "Authorization", token).Want(200, "written")
	api.Keys("rotate", "team").OK()
	api.Call("GET", file, "", "Authorization", token).Want(401)
}

func TestThePageOnTemplatesHasExamplesThatRun(t *testing.T) {
	api, page := rig.Start(t).AddKey("small", "volume_size: 8MiB"), harness.ReadPage(t, "docs/remote-templates.md")
	bob := api.SDK(rig.Newest)
	bob.Host("env", "node", "--input-type=module", "--eval", page.Block("js", "Template.build")).WantOut("hello\n\n")
	rig.Node(bob, "const { Volume } = e2b;\n"+page.Block("js", "Volume.create")+page.Block("js", "createSnapshot")+
		`assert.deepEqual([await sandbox.files.exists("/mnt/data/input.csv"), await copy.files.exists("/mnt/data/input.csv")], [true, false]);`).OK()
}
