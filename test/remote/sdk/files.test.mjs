import assert from "node:assert/strict";
import { createHash, randomBytes } from "node:crypto";
import { test } from "node:test";
import { create, e2b, eventually, newest, rpc } from "./sdk.mjs";

const { FileNotFoundError, AuthenticationError, InvalidArgumentError, NotEnoughSpaceError } = e2b;
const sha256 = (data) => createHash("sha256").update(data).digest("hex");

test("every byte goes in and comes out, in each encoding", async (t) => {
  const { files, commands } = await create(t);
  const data = randomBytes(5_000_001);
  for (const options of [{}, { useOctetStream: true }, { gzip: true }]) {
    assert.deepEqual(await files.write("new/data", new Blob([data]), options), { name: "data", path: "/home/user/new/data", type: "file", metadata: undefined });
    assert.equal((await commands.run("sha256sum <new/data")).stdout, `${sha256(data)}  -\n`);
    assert.equal(sha256(await files.read("~/new/data", { format: "bytes", gzip: options.gzip })), sha256(data));
    await files.remove("new");
  }
  await files.write("streamed", new Blob([data]).stream());
  assert.equal(sha256(Buffer.concat(await Array.fromAsync(await files.read("streamed", { format: "stream" })))), sha256(data));
  await files.write("empty", "");
  assert.equal(await files.read("empty"), "");
  await assert.rejects(files.read("missing"), FileNotFoundError);
  await assert.rejects(files.read("/tmp"), InvalidArgumentError);
});

test("many files go in at once, and belong to their user wherever they lie", async (t) => {
  const { files, commands } = await create(t);
  for (const useOctetStream of [false, true]) {
    const dir = `/opt/${useOctetStream}`;
    const many = Array.from({ length: 20 }, (_, i) => ({ path: `${dir}/a b/"é${i}"`, data: `${i}` }));
    assert.deepEqual((await files.write(many, { useOctetStream })).map((file) => file.path), many.map((file) => file.path));
    assert.equal((await commands.run(`find ${dir} -printf '%u:%g\\n' | uniq -c; cat ${dir}/*/*7*`)).stdout.trim(), "22 user:user\n177");
  }
  assert.equal((await files.write("mine", "root's", { user: "root" })).path, "/root/mine");
  assert.equal((await files.getInfo("/root/mine")).owner, "root");
  await assert.rejects(files.write("a", "", { user: "stranger" }), AuthenticationError);
  await assert.rejects(files.read("/etc/passwd", { user: "stranger" }), AuthenticationError);
  await assert.rejects(files.list("/", { user: "stranger" }), AuthenticationError);
});

test("files can be described, listed, moved and removed", async (t) => {
  const { files, commands } = await create(t);
  assert.equal(await files.makeDir("d/sub/deep"), true);
  assert.equal(await files.makeDir("d"), false);
  await files.write("d/sub.txt", "12345", { metadata: { Colour: "red" } });
  await assert.rejects(files.makeDir("d/sub.txt"), InvalidArgumentError);
  await commands.run("ln -s sub.txt d/link; touch -d @1000 d/sub.txt; sudo mkdir -m 700 d/sub/roots; sudo touch d/sub/roots/f");
  assert.deepEqual(await files.getInfo("d/sub.txt"), {
    name: "sub.txt", type: "file", path: "/home/user/d/sub.txt", size: 5, mode: 0o644, permissions: "-rw-r--r--",
    owner: "user", group: "user", modifiedTime: new Date(1_000_000), symlinkTarget: undefined, metadata: { colour: "red" },
  });
  const link = await files.getInfo("d/link");
  assert.deepEqual([link.type, link.symlinkTarget], [newest ? "symlink" : "file", "/home/user/d/sub.txt"]);
  const names = async (depth) => (await files.list("d", { depth })).map((entry) => entry.name).join(" ");
  assert.equal(await names(), "link sub sub.txt");
  assert.equal(await names(2), "link sub deep roots sub.txt");
  assert.equal(await names(9), "link sub deep roots f sub.txt");
  await assert.rejects(files.list("missing"), FileNotFoundError);
  await assert.rejects(files.list("d/sub.txt"), InvalidArgumentError);

  assert.deepEqual((await files.rename("d/sub.txt", "e/f/g")).metadata, { colour: "red" });
  assert.equal((await files.rename("e/f/g", "/dev/shm/g")).owner, "user");
  assert.deepEqual([await files.read("/dev/shm/g"), await files.exists("e/f/g")], ["12345", false]);
  await assert.rejects(files.rename("missing", "x"), FileNotFoundError);
  await files.write("noted", "", { metadata: { a: "b" } });
  assert.equal((await files.write("noted", "")).metadata, undefined);
  await assert.rejects(files.write("noted", "", { metadata: { a: "b".repeat(5000) } }), InvalidArgumentError);
  await files.remove("d");
  await files.remove("d");
  assert.equal(await files.exists("d"), false);
});

test("a write that fails leaves the old file, and a full disk says so", async (t) => {
  const { files, commands } = await create(t);
  await files.write("kept", "old");
  async function* failing() {
    yield randomBytes(3_000_000);
    throw new Error("the source failed");
  }
  await assert.rejects(files.write("kept", ReadableStream.from(failing())));
  await commands.run("fallocate -l $(( $(df -B1 --output=avail . | tail -1) - 4000000 )) ballast");
  await assert.rejects(files.write("kept", new Blob([randomBytes(40_000_000)])), NotEnoughSpaceError);
  assert.equal(await files.read("kept"), "old");
});

test("a watch reports changes, at any depth if asked", async (t) => {
  const { files, commands } = await create(t);
  await files.write("w/old", "");
  const [flat, deep] = [[], []];
  const handles = [
    await files.watchDir("w", (event) => flat.push(`${event.type} ${event.name}`)),
    await files.watchDir("w", (event) => deep.push(event), { recursive: true, includeEntry: true }),
  ];
  await files.write("w/old", "again");
  await commands.run("mkdir -p w/a/b; echo 123 >w/a/b/f; chmod 600 w/old; mv w/old w/new; rm w/new");
  await eventually("both have seen the end", () => flat.includes("remove new") && deep.some((event) => event.type === "remove"));
  assert.deepEqual(flat, ["write old", "create a", "chmod old", "rename old", "create new", "remove new"]);
  assert.equal(deep.findLast((event) => event.name === "a/b/f").entry.size, 4);
  for (const handle of handles) await handle.stop();
  await assert.rejects(files.watchDir("missing", () => {}), FileNotFoundError);
  await assert.rejects(files.watchDir("w/a/b/f", () => {}), InvalidArgumentError);
});

test("a watcher can be polled, by its own sandbox, and watches are bounded", { skip: !newest }, async (t) => {
  const [sandbox, other] = [await create(t), await create(t)];
  const call = async (method, body, on = sandbox) => (await rpc(on, `filesystem.Filesystem/${method}`, body)).json();
  const watcher = await call("CreateWatcher", { path: "/tmp" });
  await sandbox.files.makeDir("/tmp/made");
  const events = await eventually("it has events", async () => (await call("GetWatcherEvents", watcher)).events);
  assert.deepEqual(events[0], { name: "made", type: "EVENT_TYPE_CREATE" });
  assert.equal((await call("GetWatcherEvents", watcher, other)).code, "not_found");
  for (let i = 1; i < 16; i++) assert.ok((await call("CreateWatcher", { path: "/tmp" })).watcherId);
  assert.equal((await call("CreateWatcher", { path: "/tmp" })).code, "resource_exhausted");
  assert.deepEqual(await call("RemoveWatcher", watcher), {});
  assert.equal((await call("GetWatcherEvents", watcher)).code, "not_found");
  await eventually("there is room again", async () => (await call("CreateWatcher", { path: "/tmp" })).watcherId);
});

test("a signed URL opens one file of one sandbox, for one purpose and for a time", async (t) => {
  const [other, sandbox] = [await create(t), await create(t)];
  await other.files.write("page.html", "the other's");
  const form = new FormData();
  form.append("file", new Blob(["0123456789"]), "ignored");
  const upload = await sandbox.uploadUrl("page.html", { useSignatureExpiration: 600 });
  assert.equal((await fetch(upload, { method: "POST", body: form })).status, 200);
  const url = await sandbox.downloadUrl("page.html");
  const whole = await fetch(url);
  assert.deepEqual([await whole.text(), whole.headers.get("Content-Security-Policy")], ["0123456789", "sandbox"]);
  const part = await fetch(url, { headers: { Range: "bytes=2-4" } });
  assert.deepEqual([part.status, await part.text()], [206, "234"]);

  const expired = await sandbox.downloadUrl("page.html", { useSignatureExpiration: -10 });
  const extended = expired.replace(/signature_expiration=\d+/, "signature_expiration=9999999999");
  for (const wrong of [upload, expired, extended, url.replace("page.html", ".bashrc"), `${url}&username=root`, url.replace(/&signature=.*/, "")]) {
    assert.equal((await fetch(wrong)).status, 401, wrong);
  }
  assert.equal((await fetch(url, { method: "POST", body: form })).status, 401);
  assert.equal((await fetch(url, { headers: { "E2b-Sandbox-Id": other.sandboxId } })).status, 401);
});
