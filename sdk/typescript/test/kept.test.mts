// Kept sandboxes, snapshots and forks. These run in the test world: see test/sdk/fixtures_test.go.
import assert from "node:assert/strict";
import { execFileSync } from "node:child_process";
import { mkdtempSync } from "node:fs";
import { resolve } from "node:path";
import { after, afterEach, test } from "node:test";
import { Client, EventType, NetworkMode, type Sandbox, SandboxState, secretFromEnv } from "cordon-sdk";
import { all, callApi } from "./support.mjs";

const { API_TOKEN = "", GIT_HOST = "", GIT_URL = "", REGISTRY = "" } = process.env;
const kept = { keep: true, diskBytes: "16MiB", labels: { test: "kept" } };
const stateOf = async (sandbox: Sandbox) => (await sandbox.get()).state;
const read = async (sandbox: Sandbox) => `${await sandbox.readFile("f")}`;

const client = new Client();
afterEach(async () => {
  for (const { id } of await client.list(kept.labels)) await client.sandbox(id).teardown();
});
after(() => client.close());

test("leaving a scope stops a kept sandbox, and only teardown deletes it", async () => {
  const first = await client.launch({ ...kept, name: "dev" });
  {
    await using _ = first;
    await first.writeFile("f", "kept");
    assert.match((await first.exec("head -c 32M /dev/zero >big; rm big")).stderr, /No space left/);
  }
  assert.equal(await stateOf(first), SandboxState.STOPPED);
  await assert.rejects(first.exec("true"), { reason: "SANDBOX_NOT_RUNNING" });
  {
    // This handle has not seen the spec.
    await using second = client.sandbox("dev");
    assert.equal((await second.start()).state, SandboxState.RUNNING);
  }
  assert.equal(await stateOf(first), SandboxState.STOPPED);
  {
    await using _ = first;
    await first.start();
    assert.equal((await first.stop()).sandbox?.state, SandboxState.STOPPED);
    await first.start();
    assert.equal(await read(first), "kept");
    await first.teardown();
  }
  const turns = [EventType.STOPPED, EventType.STARTED];
  const seen = (await all(first.events())).map(({ type }) => type).filter((type) => turns.includes(type));
  assert.deepEqual(seen, [...turns, ...turns, ...turns]);
  assert.equal(await stateOf(first), SandboxState.ENDED);

  const plain = await client.launch({ diskBytes: "16MiB" });
  await assert.rejects(plain.stop(), { reason: "INVALID_ARGUMENT" });
  await plain[Symbol.asyncDispose]();
  assert.equal(await stateOf(plain), SandboxState.ENDED);
});

test("a start reads a secret again from its variable", async () => {
  process.env.OUTSIDE = API_TOKEN;
  const secret = secretFromEnv("OUTSIDE", { name: "api", variable: "API_TOKEN", hosts: ["api.example"] });
  const sandbox = await client.launch({ ...kept, secrets: [secret] });
  const callFromFork = async () => Promise.all((await sandbox.fork()).map(callApi));
  delete process.env.OUTSIDE;
  assert.deepEqual(await callFromFork(), ["real token\n"]);
  await sandbox.stop();
  await assert.rejects(sandbox.start(), /OUTSIDE is not set/);
  process.env.OUTSIDE = API_TOKEN.replace("real", "next");
  assert.deepEqual(await callFromFork(), ["next token\n"]);
  for (const _ of [1, 2]) {
    await client.sandbox(sandbox.id).start();
    assert.equal(await callApi(sandbox), "next token\n");
    await sandbox.stop();
  }
  await sandbox.start({ secrets: { api: { value: API_TOKEN.replace("real", "given") } } });
  assert.equal(await callApi(sandbox), "given token\n");
});

test("a spec cannot make a start read a variable", async () => {
  const [settings, value] = [{ name: "api", variable: "API_TOKEN", hosts: ["api.example"] }, "made-up-token"];
  const naming = { ...kept, secrets: [{ ...settings, secret: { value, valueFrom: "API_TOKEN" } }] };
  await assert.rejects(client.launch(naming), { field: "spec.secrets[0].secret.valueFrom" });
  const sandbox = await client.launch({ ...kept, secrets: [{ ...settings, secret: { value } }] });
  await sandbox.stop();
  await assert.rejects(sandbox.start(), /give it again/);
});

test("a start lends git credentials again", async () => {
  const source = mkdtempSync(resolve("workspace"));
  execFileSync("git", ["clone", "-q", GIT_URL, source]);
  const spec = { ...kept, workspace: { source }, network: { allow: [GIT_HOST] } };
  const sandbox = await client.launch(spec, { gitCredentials: true });
  for (const gitCredentials of [false, undefined]) {
    await sandbox.stop();
    await sandbox.start({ gitCredentials });
    assert.equal((await sandbox.exec("GIT_TERMINAL_PROMPT=0 git ls-remote")).exitCode === 0, gitCredentials ?? true);
  }
});

test("forks start alike and then differ", async () => {
  const parent = await client.launch(kept);
  await parent.writeFile("f", "parent");
  await assert.rejects(parent.fork(0), /at least 1/);
  const forks = await parent.fork(2);
  await forks[0]?.exec("printf +first >>f");
  assert.deepEqual(await Promise.all([parent, ...forks].map(read)), ["parent", "parent+first", "parent"]);
});

test("a snapshot is saved, listed, pushed, removed and pulled", async () => {
  await using sandbox = await client.launch({ diskBytes: "16MiB" });
  await sandbox.writeFile("f", "saved");
  assert.deepEqual([await sandbox.saveSnapshot("ready")], await client.snapshots());
  const pushed = await client.pushSnapshot("ready", `${REGISTRY}/ready:v1`);
  await client.removeSnapshot("ready");
  await assert.rejects(client.launch({ fromSnapshot: "ready" }), { reason: "SNAPSHOT_NOT_FOUND" });
  assert.equal((await client.pullSnapshot(pushed, "back")).name, "back");
  await using copy = await client.launch({ fromSnapshot: "back" });
  assert.equal(await read(copy), "saved");
  await client.removeSnapshot("back");
});

test("labels, annotations, lifetimes and whole policies change", async () => {
  const sandbox = await client.launch({ ...kept, annotations: { a: "1", b: "2" }, network: { mode: "public" } });
  const lifetime = { endTime: new Date("2100-01-01T00:00:00Z"), endAction: "pause" } as const;
  const { spec } = await sandbox.update({ annotations: { a: "3" }, removeAnnotations: ["b"], lifetime });
  assert.deepEqual([spec?.annotations, spec?.lifetime?.endTime?.seconds], [{ a: "3" }, 4102444800n]);
  const { policy } = await sandbox.updatePolicy({ replace: true, mode: "allowlist" });
  assert.equal(policy?.mode, NetworkMode.ALLOWLIST);

  await sandbox.pause();
  await sandbox.update({ lifetime: { endTime: "0s" } });
  await assert.rejects(sandbox.resume(), { reason: "SANDBOX_NOT_RUNNING" });
  const [fork] = await sandbox.fork(1, { lifetime: { endTime: "1h" }, metadata: { annotations: { a: "4" } } });
  assert.deepEqual((await fork?.get())?.spec?.annotations, { a: "4" });
  await sandbox.stop();
  assert.equal((await sandbox.start({ lifetime: {} })).state, SandboxState.RUNNING);

  const labels = { team: "a" };
  await sandbox.saveSnapshot("noted", { annotations: { a: "5" } });
  assert.deepEqual(await client.snapshots({ labels }), []);
  await client.updateSnapshot("noted", { labels });
  assert.deepEqual((await client.snapshots({ labels }))[0]?.annotations, { a: "5" });
  await client.createVolume("noted", { sizeBytes: "8MiB", labels });
  assert.equal((await client.volumes({ labels }))[0]?.sizeBytes, 8n << 20n);
  await client.removeSnapshot("noted");
  await client.removeVolume("noted");
});
