import assert from "node:assert/strict";
import { test } from "node:test";
import { create, e2b, eventually, newest } from "./sdk.mjs";

const { Sandbox } = e2b;

test("a sandbox is described as it was made, until it is killed", async (t) => {
  const metadata = { "user name": "Zoë & 100% a=b+c", long: "x".repeat(4000), empty: "" };
  const sandbox = await create(t, { metadata, timeoutMs: 120_000 });
  const info = await sandbox.getInfo();
  assert.deepEqual(info.metadata, metadata);
  assert.equal(info.state, "running");
  assert.equal(info.name, "base");
  assert.ok(Math.abs(info.endAt - info.startedAt - 120_000) < 10_000);
  assert.equal(await sandbox.kill(), true);
  assert.equal(await sandbox.kill(), false);
  await assert.rejects(sandbox.getInfo(), e2b.SandboxNotFoundError);
  await assert.rejects(Sandbox.connect(sandbox.sandboxId), e2b.SandboxNotFoundError);
});

const ids = (infos) => infos.map((info) => info.sandboxId);
const list = (options) => Sandbox.list(options).nextItems();
const out = async (sandbox, command) => (await sandbox.commands.run(command)).stdout.trim();
const stateOf = async (sandbox) => (await sandbox.getInfo()).state;
const secondsLeft = async (sandbox) => ((await sandbox.getInfo()).endAt - Date.now()) / 1000;

test("a list filters by metadata and state, and pages without a gap when one goes", async (t) => {
  const made = [];
  for (let i = 0; i < 5; i++) made.push(await create(t, { metadata: { "a b": i % 2 ? "x&y=%2F é" : "+", all: "1" } }));
  await made[1].pause();
  const newestFirst = ids(made).reverse();
  assert.deepEqual(ids(await list()), newestFirst);
  assert.deepEqual(ids(await list({ query: { metadata: { "a b": "x&y=%2F é", all: "1" } } })), ids([made[3], made[1]]));
  assert.deepEqual(ids(await list({ query: { metadata: { "a b": "+" } } })), ids([made[4], made[2], made[0]]));
  assert.deepEqual(await list({ query: { metadata: { missing: "" } } }), []);
  assert.deepEqual(ids(await list({ query: { state: ["paused"] } })), ids([made[1]]));
  assert.equal((await list({ query: { state: ["paused", "running"] } })).length, 5);
  if (newest) {
    assert.deepEqual(ids(await list({ order: "asc" })), ids(made));
    assert.equal((await list({ query: { template: "base" } })).length, 5);
    assert.deepEqual(await list({ query: { template: "other" } }), []);
    const startedAfter = (await made[3].getInfo()).startedAt;
    assert.deepEqual(ids(await list({ query: { startedAfter } })), newestFirst.slice(0, 2));
  }
  const pages = Sandbox.list({ limit: 2 });
  const seen = await pages.nextItems();
  await made[3].kill();
  while (pages.hasNext) seen.push(...(await pages.nextItems()));
  assert.deepEqual(ids(seen), newestFirst);
});

test("variables reach commands, and connect gives a second client the same sandbox", async (t) => {
  const sandbox = await create(t, { envs: { GREETING: "hello there" } });
  await sandbox.files.write("note", "kept");
  const again = await Sandbox.connect(sandbox.sandboxId);
  assert.equal(await out(again, "echo $GREETING $(cat ~/note)"), "hello there kept");
});

test("a timeout kills, and can be moved either way; connect only extends it", async (t) => {
  const sandbox = await create(t, { timeoutMs: 100_000 });
  await sandbox.setTimeout(1_000_000);
  assert.ok((await secondsLeft(sandbox)) > 900);
  await sandbox.connect({ timeoutMs: 10_000 });
  assert.ok((await secondsLeft(sandbox)) > 900);
  await sandbox.connect({ timeoutMs: 2_000_000 });
  assert.ok((await secondsLeft(sandbox)) > 1900);
  await assert.rejects(sandbox.setTimeout(25 * 3_600_000), /max_timeout/);
  assert.equal(await sandbox.isRunning(), true);
  await sandbox.setTimeout(1000);
  await eventually("it has timed out", async () => !(await sandbox.isRunning()));
  await eventually("it has left the list", async () => (await list()).length === 0);
  await assert.rejects(sandbox.setTimeout(1000), e2b.SandboxNotFoundError);
});

test("a pause keeps processes and files", async (t) => {
  const sandbox = await create(t);
  await sandbox.files.write("note", "kept");
  const { pid } = await sandbox.commands.run("exec sleep 600", { background: true, timeoutMs: 0 });
  assert.equal(await sandbox.pause(), true);
  assert.equal(await sandbox.pause(), false);
  assert.equal(await stateOf(sandbox), "paused");
  assert.equal(await sandbox.isRunning(), false);
  await assert.rejects(sandbox.commands.run("true"));
  await sandbox.connect();
  assert.equal(await out(sandbox, `cat note /proc/${pid}/comm`), "keptsleep");
  assert.ok((await sandbox.commands.list()).some((process) => process.pid === pid));
});

test("a pause or a resume without memory keeps only the files", async (t) => {
  const sandbox = await create(t);
  const running = async () => (await sandbox.commands.list()).length;
  await sandbox.commands.run("echo kept >note; echo too | sudo tee /etc/note");
  await sandbox.commands.run("exec sleep 600", { background: true, timeoutMs: 0 });
  assert.equal(await running(), 1);
  await sandbox.pause({ keepMemory: false });
  await sandbox.connect();
  assert.equal(await running(), 0);
  if (newest) {
    await sandbox.commands.run("exec sleep 600", { background: true, timeoutMs: 0 });
    await sandbox.pause();
    await sandbox.connect({ onResume: "reboot" });
    assert.equal(await running(), 0);
  }
  assert.equal(await out(sandbox, "cat note /etc/note"), "kept\ntoo");
});

test("a sandbox can pause on its timeout, and resume at the next request", async (t) => {
  for (const autoResume of [false, true]) {
    const sandbox = await create(t, { lifecycle: { onTimeout: "pause", autoResume } });
    assert.deepEqual((await sandbox.getInfo()).lifecycle, { onTimeout: "pause", autoResume });
    await sandbox.commands.run("echo kept >/dev/shm/note");
    await sandbox.setTimeout(1000);
    await eventually("it has paused", async () => (await stateOf(sandbox)) === "paused");
    if (!autoResume) {
      await assert.rejects(sandbox.commands.run("true"));
      await sandbox.connect();
    }
    assert.equal(await out(sandbox, "cat /dev/shm/note"), "kept");
    assert.ok((await secondsLeft(sandbox)) > 200);
  }
});

test("forks have the parent's files and metadata, and lives and tokens of their own", async (t) => {
  const parent = await create(t, { metadata: { job: "7" } });
  await parent.files.write("note", "parent");
  const forks = await parent.fork({ count: 2, timeoutMs: 1_000_000 });
  for (const fork of forks) t.after(() => fork.kill());
  await forks[0].files.write("note", "changed");
  assert.deepEqual(await Promise.all([parent, ...forks].map((s) => s.files.read("note"))), ["parent", "changed", "parent"]);
  assert.deepEqual((await forks[1].getInfo()).metadata, { job: "7" });
  assert.ok((await secondsLeft(forks[1])) > 900 && (await secondsLeft(parent)) < 400);
  assert.equal(new Set([parent, ...forks].map((s) => s.envdAccessToken)).size, 3);
  await parent.kill();
  assert.equal(await forks[1].files.read("note"), "parent");
});

test("metrics follow what the sandbox uses", async (t) => {
  const sandbox = await create(t);
  const before = (await sandbox.getMetrics()).at(-1);
  await sandbox.commands.run("head -c 32M /dev/urandom >big; sync big");
  const after = (await sandbox.getMetrics()).at(-1);
  assert.ok(after.diskUsed - before.diskUsed >= 32 << 20 && after.diskTotal > after.diskUsed, JSON.stringify(after));
  assert.ok(after.memUsed > 0 && after.cpuUsedPct > 0, JSON.stringify(after));
  assert.deepEqual([after.cpuCount, after.memTotal], [2, 4 * 2 ** 30]);
  assert.deepEqual(await sandbox.getMetrics({ end: new Date(Date.now() - 3_600_000) }), []);
});

test("a repeated create with an idempotency key makes one sandbox", { skip: !newest }, async (t) => {
  const made = await Promise.all([1, 2, 3].map(() => create(t, { idempotencyKey: "job-1" })));
  assert.equal(new Set(ids(made)).size, 1);
  assert.equal((await list()).length, 1);
  await assert.rejects(Sandbox.create({ idempotencyKey: "job-1", envs: { A: "1" } }), /409.*different request/);
  await made[0].kill();
  assert.notEqual((await create(t, { idempotencyKey: "job-1" })).sandboxId, made[0].sandboxId);
});

test("what is not supported is refused by name, and leaves nothing", async () => {
  const iam = { tokens: { aws: { audience: "a", tokenType: "JWT-SVID" } } };
  await assert.rejects(Sandbox.create({ iam }), /400: iam is not supported/);
  await assert.rejects(Sandbox.create("base", { mcp: {} }), /400: mcp is not supported/);
  await assert.rejects(Sandbox.create({ network: { egressProxy: { address: "a.test:1080" } } }), /egressProxy is not/);
  await assert.rejects(e2b.Secret.create("name", "value"), /Secret is not supported/);
  await assert.rejects(Sandbox.create("missing"), /404: .*missing/);
  await assert.rejects(Sandbox.create({ apiKey: `e2b_${"0".repeat(40)}` }), e2b.AuthenticationError);
  if (newest) await assert.rejects(Sandbox.create({ network: { dnsServers: [] } }), /dnsServers is not supported/);
  else await assert.rejects(Sandbox.create({ secure: false }), /secure: false is not supported/);
  assert.deepEqual(await list(), []);
});
