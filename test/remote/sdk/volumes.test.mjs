// Volumes, of 16 MiB each. OTHER_KEY is another tenant's.

import assert from "node:assert/strict";
import { randomBytes } from "node:crypto";
import { test } from "node:test";
import { e2b } from "./sdk.mjs";

const { Sandbox, Volume } = e2b;
const other = { apiKey: process.env.OTHER_KEY };

async function createVolume(t, name, options) {
  const volume = await Volume.create(name, options);
  t.after(() => Volume.destroy(volume.volumeId, options));
  return volume;
}

/** Calls use with a sandbox that has the volume at /mnt/data. */
async function mounted(volume, use) {
  const sandbox = await Sandbox.create({ volumeMounts: { "/mnt/data": volume } });
  try {
    await use(sandbox, async (script) => (await sandbox.commands.run(script, { cwd: "/mnt/data" })).stdout);
  } finally {
    await sandbox.kill();
  }
}

test("volumes are made, listed, found again and destroyed", async (t) => {
  const volume = await createVolume(t, "notes");
  await assert.rejects(Volume.create("notes"), /409/);
  await assert.rejects(Volume.create("../notes"), /not a volume's name/);
  assert.deepEqual(await Volume.list(), [{ volumeId: volume.volumeId, name: "notes" }]);
  await volume.writeFile("a", "kept");
  assert.equal(await (await Volume.connect(volume.volumeId)).readFile("/a"), "kept");
  assert.equal(await Volume.destroy(volume.volumeId), true);
  assert.equal(await Volume.destroy(volume.volumeId), false);
  await assert.rejects(volume.readFile("a"), e2b.AuthenticationError);
  assert.deepEqual(await (await createVolume(t, "notes")).list("/"), []);
});

test("files and directories are written, described, changed and removed", async (t) => {
  const volume = await createVolume(t, "files");
  await assert.rejects(volume.makeDir("/a/b"), /not found/);
  await assert.rejects(volume.writeFile("/a/b/c", ""), /not found/);
  await volume.makeDir("/a/b", { force: true, mode: 0o750 });
  await assert.rejects(volume.makeDir("/a/b"), /409/);

  const bytes = randomBytes(3 << 20);
  const { atime, mtime, ctime, ...written } = await volume.writeFile("a/b/c", new Blob([bytes]).stream(), { uid: 7, gid: 8, mode: 0o600 });
  assert.deepEqual(written, { name: "c", path: "/a/b/c", type: "file", size: bytes.length, mode: 0o600, uid: 7, gid: 8 });
  assert.ok([atime, mtime, ctime].every((time) => time > new Date("2020-01-01")));
  assert.ok(bytes.equals(await volume.readFile("/a/b/c", { format: "bytes" })));
  await assert.rejects(volume.writeFile("/a/b/c", "again"), /409.*force/);
  await volume.writeFile("/a/b/c", "again", { force: true });
  assert.equal(await new Response(await volume.readFile("/a/b/c", { format: "stream" })).text(), "again");
  const changed = await volume.updateMetadata("/a/b/c", { gid: 0, mode: 0o640 });
  assert.deepEqual([changed.uid, changed.gid, changed.mode], [7, 0, 0o640]);
  await volume.writeFile("/empty", "");
  assert.equal(await volume.readFile("/empty"), "");

  const paths = async (...args) => (await volume.list(...args)).map((entry) => `${entry.type} ${entry.path}`);
  assert.deepEqual(await paths("/"), ["directory /a", "file /empty"]);
  assert.deepEqual(await paths("/a", { depth: 2 }), ["directory /a/b", "file /a/b/c"]);
  await assert.rejects(paths("/empty"), /not a directory/);
  await volume.remove("/a");
  assert.deepEqual([await volume.exists("/a"), await volume.exists("/empty")], [false, true]);
  await assert.rejects(volume.remove("/a"), /not found/);
  await assert.rejects(volume.remove("/"), /destroy the volume/);
});

test("sandboxes and the API share a volume's files, which outlast the sandboxes", async (t) => {
  const volume = await createVolume(t, "shared");
  await volume.writeFile("/in", "from outside\n");
  await mounted(volume, async (sandbox, sh) => {
    assert.equal(await sh("cat in; echo more >>in; echo from inside >out"), "from outside\n");
    assert.equal(await sh("git init -q; git status --short in"), "?? in\n");
    assert.equal(await volume.readFile("/out"), "from inside\n");
    await volume.writeFile("/out", "replaced\n", { force: true });
    assert.equal(await sh("cat out"), "replaced\n");
    assert.deepEqual((await sandbox.getInfo()).volumeMounts, [{ name: "shared", path: "/mnt/data" }]);
    await assert.rejects(Volume.destroy(volume.volumeId), new RegExp(`409.*${sandbox.sandboxId}`));
  });
  await mounted("shared", async (_, sh) => assert.equal(await sh("cat in"), "from outside\nmore\n"));
});

test("no path or link leads out of a volume", async (t) => {
  const volume = await createVolume(t, "links");
  await mounted(volume, (_, sh) => sh("mkdir d; echo in >d/f; ln -s d near; ln -s /etc far; ln -s ../../etc d/up; ln -s loop loop"));
  assert.equal(await volume.readFile("/near/f"), "in\n");
  assert.equal((await volume.list("/near"))[0].path, "/near/f");
  assert.equal((await volume.getInfo("/far")).target, "/etc");
  await assert.rejects(volume.readFile("../etc/passwd"), /not found/);
  for (const path of ["/far/passwd", "/near/up/passwd", "/loop"]) {
    await assert.rejects(volume.readFile(path), /symbolic link/);
    await assert.rejects(volume.writeFile(path, "lost", { force: true }), /symbolic link/);
  }
});

test("a full volume refuses a write, and keeps the file that it had", async (t) => {
  const volume = await createVolume(t, "small");
  await volume.writeFile("/f", "kept");
  await assert.rejects(volume.writeFile("/f", randomBytes(20 << 20), { force: true }), /no space/i);
  assert.equal(await volume.readFile("/f"), "kept");
});

test("another key can neither see, mount nor open a volume", async (t) => {
  const mine = await createVolume(t, "data");
  await mine.writeFile("/f", "mine");
  assert.deepEqual(await Volume.list(other), []);
  await assert.rejects(Volume.connect(mine.volumeId, other), /not found/);
  await assert.rejects(Sandbox.create({ volumeMounts: { "/mnt/data": "data" }, ...other }), /no volume "data"/);
  assert.equal(await Volume.destroy(mine.volumeId, other), false);
  const theirs = await createVolume(t, "data", other);
  assert.equal(await theirs.exists("/f"), false);
  await assert.rejects(mine.readFile("/f", { token: theirs.token }), e2b.AuthenticationError);
  assert.equal(await mine.readFile("/f"), "mine");
});
