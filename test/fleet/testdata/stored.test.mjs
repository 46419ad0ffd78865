// OTHER_KEY is another tenant's. The template built:v1 has been built, with the file /says.

import assert from "node:assert/strict";
import { test } from "node:test";
import { createOn, nodeOf, readAll, via } from "./fleet.mjs";
import { e2b } from "./sdk.mjs";

const { Sandbox, Template, Volume } = e2b;

/** Returns what a script prints in a new sandbox, which must be on that node. */
async function runOn(node, template, script) {
  const sandbox = await Sandbox.create(template, via(node));
  assert.equal(nodeOf(sandbox.sandboxId), node);
  return (await sandbox.commands.run(script).finally(() => sandbox.kill())).stdout;
}

const snapshots = async (node) => (await readAll(Sandbox.listSnapshots({ limit: 1, ...via(node) }))).map((s) => s.snapshotId);

test("a snapshot starts on any node, is listed once, and is replaced and deleted on all", async () => {
  const save = async (node, text, options) => {
    const sandbox = await createOn(node);
    await sandbox.files.write("says", text);
    return (await sandbox.createSnapshot(options).finally(() => sandbox.kill())).snapshotId;
  };
  const [plain, named] = [await save("c", "plain"), await save("b", "first", { name: "named" })];
  assert.equal(await runOn("a", plain, "cat says"), "plain");
  assert.equal(await runOn("a", "named", "cat says; whoami"), "firstuser\n");
  assert.deepEqual(await snapshots("c"), [named, plain]);
  await assert.rejects(Sandbox.create(plain, { apiKey: process.env.OTHER_KEY, ...via("b") }), /no template or snapshot/);

  await save("c", "second", { name: "named" });
  assert.deepEqual(await snapshots("a"), [named, plain]);
  assert.equal(await runOn("b", "named", "cat says"), "second");

  for (const id of [plain, named]) {
    assert.deepEqual([await Sandbox.deleteSnapshot(id, via("b")), await Sandbox.deleteSnapshot(id, via("b"))], [true, false]);
    await assert.rejects(Sandbox.create(id, via("c")), /no template or snapshot/);
  }
  assert.deepEqual(await snapshots("a"), []);
});

test("a template that one node builds starts on another, and its tags are the fleet's", async () => {
  await Template.assignTags("built:v1", ["stable"], via("c"));
  assert.equal(await runOn("a", "built:stable", "cat /says"), "copied");
  await Template.removeTags("built", ["v1"]);
  assert.deepEqual((await Template.getTags("built", via("b"))).map(({ tag }) => tag), ["stable"]);
  await assert.rejects(Sandbox.create("built:v1", via("b")), /no template or snapshot/);
  assert.equal(await Sandbox.deleteSnapshot("built"), true);
  assert.equal(await Template.exists("built", via("b")), false);
});

test("volumes that were made through different nodes can be mounted together, from any", async () => {
  const [one, two] = [await Volume.create("one", via("b")), await Volume.create("two", via("c"))];
  await assert.rejects(Volume.create("one"), /already/);
  await one.writeFile("/says", "in the volume");
  for (const node of "abc") {
    assert.deepEqual((await Volume.list(via(node))).map(({ name }) => name), ["one", "two"]);
    const sandbox = await Sandbox.create({ volumeMounts: { "/one": "one", "/two": "two" }, ...via(node) });
    assert.equal(await sandbox.files.read("/one/says"), "in the volume");
    await sandbox.kill();
  }
  for (const { volumeId } of [one, two]) assert.equal(await Volume.destroy(volumeId), true);
});
