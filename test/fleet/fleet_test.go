//go:build fleet

package fleet

import (
	"regexp"
	"slices"
	"strings"
	"syscall"
	"testing"

	"github.com/cordon/cordon/test/harness"
	"github.com/cordon/cordon/test/remote/rig"
	"github.com/cordon/cordon/test/testenv"
)

// The steps share one cluster, which the last destroys.
func TestThreeNodesServeAsOne(t *testing.T) {
	c := startCluster(t)
	step := func(name string, do func(t *testing.T)) {
		if !t.Run(name, do) {
			t.FailNow()
		}
	}
	create := func(api rig.API, headers ...string) string {
		return api.Call("POST", "/v2/sandboxes", "{}", headers...).Want(201).Field("sandboxID")
	}
	kill := func(api rig.API, ids ...string) {
		for _, id := range ids {
			api.Call("DELETE", "/sandboxes/"+id, "").Want(204)
		}
	}

	step("lists cover all nodes", func(t *testing.T) {
		for _, version := range []string{rig.Newest, rig.Old} {
			rig.TestFile(t, c.sdk(t, version), "lists.test.mjs")
		}
	})

	step("templates and snapshots start on any node, and volumes are found from any", func(t *testing.T) {
		c.cordon("cordon", c.a, c.b)
		build := c.b.T(t).Node(`(await import("node:fs")).writeFileSync("says", "copied");
			console.log((await e2b.Template.build(e2b.Template({ fileContextPath: "." }).fromBaseImage().copy("says", "/says"), "built:v1")).buildId);`).OK()
		if c.cordon("uncordon", c.a, c.b); c.nodeOf(build) != "c" {
			t.Errorf("the cordoned node %s took a build", c.nodeOf(build))
		}
		rig.TestFile(t, c.sdk(t, rig.Newest).Env("OTHER_KEY="+c.a.T(t).AddKey("other", "").Key), "stored.test.mjs")
		for _, n := range c.nodes() {
			images, err := n.Supervisor.T(t).Client().Images(harness.Context(t))
			harness.Check(t, err)
			if snapshots := n.Supervisor.T(t).Supctl("snapshot", "ls").OK(); strings.Contains(snapshots, "template-") || len(images) != 1 {
				t.Errorf("%s is left with more than base: %v\n%s", n.name, images, snapshots)
			}
		}
		id := regexp.MustCompile(`id: "?(\w+)`).FindStringSubmatch(harness.ReadFile(t, c.a.KeysFile))[1]
		tags := c.T(t).Host("curl", "-sS", "--cacert", harness.World(t).CAFile, "https://inner.wild.test/v2/snapshots/"+id+"/tags/list").OK()
		if !strings.Contains(tags, "deleted1-") || strings.Contains(tags, "snapshot1-") || strings.Contains(tags, "ref1-") {
			t.Errorf("the registry is left with %s", tags)
		}
	})

	step("a full node passes a create on, and a key's quota does not", func(t *testing.T) {
		a := c.a.T(t)
		for _, n := range c.nodes() {
			n.Supervisor.Reload(n.supervisorConfig(1))
		}
		ids := []string{create(a), create(a), create(a)}
		if got := c.nodeOf(ids[0]) + c.nodeOf(ids[1]) + c.nodeOf(ids[2]); got != "abc" && got != "acb" {
			t.Errorf("the sandboxes are on %s", got)
		}
		a.Call("POST", "/v2/sandboxes", "{}").Want(503, "none of 3 nodes", "sandboxes")
		kill(a, ids...)
		for _, n := range c.nodes() {
			n.Supervisor.Reload(n.supervisorConfig(200))
		}

		small := a.AddKey("small", "sandboxes: 1")
		id := create(small)
		small.Call("POST", "/v2/sandboxes", "{}").Want(429)
		c.b.T(t).Call("GET", "/sandboxes/"+id, "").Want(404)
		kill(c.b.T(t).As(small.Key), id)
	})

	step("a repeated create finds its sandbox, whichever nodes have room", func(t *testing.T) {
		for _, maker := range c.nodes() {
			others := slices.DeleteFunc(c.nodes(), func(n *node) bool { return n == maker })
			c.cordon("cordon", others...)
			id := create(c.a.T(t), "Idempotency-Key", "again")
			c.cordon("uncordon", others...)
			for _, n := range c.nodes() {
				if again := create(n.T(t), "Idempotency-Key", "again"); again != id || c.nodeOf(id) != maker.name {
					t.Errorf("%s made %s, and a repeat at %s gave %s", maker.name, id, n.name, again)
				}
			}
			kill(c.a.T(t), id)
		}
	})

	step("the SDK works through a cordoned node", func(t *testing.T) {
		c.cordon("cordon", c.a)
		before := len(c.a.Supervisor.List("--all"))
		for _, file := range []string{"commands", "files", "ports"} {
			rig.TestFile(t, c.sdk(t, rig.Newest), file+".test.mjs")
		}
		if after := len(c.a.Supervisor.List("--all")); after != before {
			t.Errorf("the cordoned node made %d sandboxes", after-before)
		}
		c.cordon("uncordon", c.a)
	})

	step("the restart of a node loses no output that it was passing on", func(t *testing.T) {
		c.cordon("cordon", c.a)
		bob := c.sdk(t, rig.Newest)
		follower := bob.Spawn(bob.Command("env", "node", "follow.mjs"))
		follower.AwaitOut("\n")
		id := strings.TrimSpace(follower.Stdout())
		c.cordon("uncordon", c.a)
		c.a.Process.Signal(syscall.SIGTERM)
		c.a.Process.Wait().WantCode(0)
		c.startAPI(c.a)
		follower.AwaitOut("connected 1\n")
		c.a.T(t).Node(`await (await Sandbox.connect("` + id + `")).files.write("stop", "")`).OK()
		follower.Wait().OK()
		kill(c.a.T(t), id)
	})

	step("a node with a supervisor and no API server is missed", func(t *testing.T) {
		c.kubectl("delete", c.pods(c.b, "app.kubernetes.io/component=api")[0], "--force")
		list := func() rig.Answer { return c.a.T(t).Call("GET", "/v2/sandboxes", "") }
		testenv.Eventually(t, "the list to fail", func() bool { return strings.Contains(list().Body, "no answer from the node b") })
		testenv.Eventually(t, "another Pod", func() bool { return len(c.pods(c.b, "")) == 2 })
		c.setReady(c.b, "api", c.b.address)
		testenv.Eventually(t, "the list to work", func() bool { return list().Status == 200 })
	})

	step("a lost node fails only its own sandboxes", func(t *testing.T) {
		script := startDialogue(t, c.sdk(t, rig.Newest), "loss.mjs")
		script.on("kill b and cut c off", func() {
			c.b.Kill()
			c.b.Supervisor.PowerOff()
			c.Script("ip link set node-c nomaster").OK()
		})
		script.on("connect c again, and delete the node b", func() {
			c.Script("ip link set node-c master nodes").OK()
			c.kubectl("delete", "node", "b")
			c.kubectl(append([]string{"delete", "--force"}, c.pods(c.b, "")...)...)
		})
		script.on("stop the API server", func() {
			c.Server.Signal(syscall.SIGKILL)
			c.Server.Wait()
		})
		script.finish()
		c.b.Supervisor.Restart() // To clean up.
	})
}
