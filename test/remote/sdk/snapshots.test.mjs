// Snapshots of sandboxes, on the host's kernel. OTHER_KEY is another tenant's.

import assert from "node:assert/strict";
import { test } from "node:test";
import { create, e2b, newest } from "./sdk.mjs";

const { Sandbox } = e2b;
const other = { apiKey: process.env.OTHER_KEY };

async function snapshotOf(t, sandbox, options) {
  const snapshot = await sandbox.createSnapshot(options);
  t.after(() => Sandbox.deleteSnapshot(snapshot.snapshotId));
  return snapshot;
}

async function from(t, snapshotId) {
  const sandbox = await Sandbox.create(snapshotId);
  t.after(() => sandbox.kill());
  return sandbox;
}

async function ids(paginator) {
  const found = [];
  while (paginator.hasNext) found.push(...(await paginator.nextItems()).map((snapshot) => snapshot.snapshotId));
  return found;
}

test("a snapshot has the files of its instant, with the host's programs, and outlasts its sandbox", async (t) => {
  const parent = await create(t);
  await parent.commands.run("echo before >file; echo root | sudo tee /etc/file");
  const { snapshotId, names } = await snapshotOf(t, parent);
  assert.deepEqual(names, []);
  await parent.commands.run("echo after >file");
  await parent.kill();
  const child = await from(t, snapshotId);
  assert.equal((await child.commands.run("cat file /etc/file; sudo python3 -c 'print(6 * 7)'")).stdout, "before\nroot\n42\n");

  assert.equal(await Sandbox.deleteSnapshot(snapshotId), true);
  assert.equal(await Sandbox.deleteSnapshot(snapshotId), false);
  await assert.rejects(Sandbox.create(snapshotId), /404/);
  await child.pause();
  const grandchild = await from(t, (await snapshotOf(t, child)).snapshotId);
  assert.equal((await grandchild.commands.run("cat file")).stdout, "before\n");
});

test("a name stands for the latest snapshot that was given it, and a tag is deleted alone", async (t) => {
  const sandbox = await create(t);
  for (const [text, name] of [["old", "work"], ["new", "work"], ["tagged", "work:v2"]]) {
    await sandbox.files.write("file", text);
    const snapshot = await snapshotOf(t, sandbox, { name });
    const full = name === "work" ? "work:default" : name;
    assert.deepEqual(snapshot, { snapshotId: full, names: [full] });
  }
  assert.deepEqual(await ids(Sandbox.listSnapshots({ name: "work" })), ["work:v2", "work:default"]);
  assert.deepEqual(await ids(Sandbox.listSnapshots({ name: "work:v2" })), ["work:v2"]);
  assert.equal(await (await from(t, "work")).files.read("file"), "new");
  assert.equal(await Sandbox.deleteSnapshot("work:default"), true);
  assert.equal(await (await from(t, "work:v2")).files.read("file"), "tagged");
});

test("lists have pages, filter by sandbox, and show another key nothing", async (t) => {
  const [first, second] = [await create(t), await create(t)];
  const made = [];
  for (const sandbox of [first, second, first]) made.unshift((await snapshotOf(t, sandbox)).snapshotId);
  assert.deepEqual(await ids(Sandbox.listSnapshots({ limit: 2 })), made);
  assert.deepEqual(await ids(second.listSnapshots()), [made[1]]);

  assert.deepEqual(await ids(Sandbox.listSnapshots(other)), []);
  await assert.rejects(Sandbox.create(made[0], other), /404/);
  await assert.rejects(Sandbox.createSnapshot(first.sandboxId, other), e2b.SandboxNotFoundError);
  assert.equal(await Sandbox.deleteSnapshot(made[0], other), false);
});

test("asking for memory is refused by name", { skip: !newest }, async (t) => {
  const sandbox = await create(t);
  await assert.rejects(sandbox.createSnapshot({ mode: "full" }), /memory: true is not supported/);
  await snapshotOf(t, sandbox, { mode: "filesystem" });
});
