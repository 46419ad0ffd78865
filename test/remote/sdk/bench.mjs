// The measurements of test/remote/bench.

import assert from "node:assert/strict";
import { randomBytes } from "node:crypto";
import { readFileSync } from "node:fs";
import { Sandbox } from "e2b";

const [peer, rounds, count, server, supervisor] = process.argv.slice(2);
const hour = { timeoutMs: 3_600_000 };
const median = (values) => values.toSorted((a, b) => a - b)[values.length >> 1];
const kibOf = (file, name) => Number(readFileSync(file, "utf8").match(new RegExp(`${name}:\\s*(\\d+)`))[1]);

/** Returns the milliseconds of processor time that the SDK, cordon-api and the supervisor have used. */
function used() {
  const ticks = (pid) => readFileSync(`/proc/${pid}/stat`, "utf8").split(") ")[1].split(" ").slice(11, 13);
  return ["self", server, supervisor].map((pid) => ticks(pid).reduce((sum, n) => sum + 10 * n, 0));
}
const shares = (ms, per) => ["the SDK", "cordon-api", "the supervisor"].map((who, i) => `${(ms[i] / per).toFixed(1)} in ${who}`).join(", ");

async function timed(work) {
  const began = performance.now();
  await work();
  return performance.now() - began;
}

/** Alternates between the SDK and the peer. The first rounds, in which Node compiles, do not count. */
async function compare(name, times, throughSDK, path) {
  const [sdk, grpc] = [[], []];
  for (let i = -Math.ceil(times / 5); i < times; i++) {
    const ours = await throughSDK();
    const theirs = await fetch(peer + path);
    assert.ok(theirs.ok, await theirs.clone().text());
    if (i < 0) continue;
    sdk.push(ours);
    grpc.push(await theirs.json());
  }
  const [a, b] = [median(sdk), median(grpc)];
  console.log(`${name}: ${a.toFixed(1)} ms, and ${b.toFixed(1)} ms over gRPC: ${(a - b).toFixed(1)} ms more (medians of ${times})`);
}

await compare("create and one command", Number(rounds), async () => {
  let sandbox;
  const took = await timed(async () => {
    sandbox = await Sandbox.create();
    await sandbox.commands.run("true");
  });
  await sandbox.kill();
  return took;
}, "/create");

const sandbox = await Sandbox.create(hour);
await compare("a further command", rounds * 10, () => timed(() => sandbox.commands.run("true")), "/run");
const before = used();
for (let i = 0; i < rounds * 10; i++) await sandbox.commands.run("true");
console.log(`  ms of processor time: ${shares(used().map((ms, i) => ms - before[i]), rounds * 10)}`);

const data = new Blob([randomBytes(256_000_000)]);
const rows = {};
for (let i = 0; i < 5; i++) {
  const measure = async (name, work) => {
    const [row, before] = [(rows[name] ??= { rates: [], ms: [0, 0, 0] }), used()];
    row.rates.push(data.size / 1000 / (await timed(work)));
    row.ms = used().map((ms, i) => row.ms[i] + ms - before[i]);
  };
  await measure("write, as a form", () => sandbox.files.write("form", data));
  await sandbox.files.remove("form");
  await measure("write, as an octet stream", () => sandbox.files.write("data", data, { useOctetStream: true }));
  await measure("read, whole", async () => assert.equal((await sandbox.files.read("data", { format: "bytes" })).length, data.size));
  await measure("read, as a stream", async () => {
    let size = 0;
    for await (const chunk of await sandbox.files.read("data", { format: "stream" })) size += chunk.length;
    assert.equal(size, data.size);
  });
  await sandbox.files.remove("data");
}
for (const [name, { rates, ms }] of Object.entries(rows)) {
  console.log(`${name}: ${median(rates).toFixed(0)} MB/s (median of 5, 256 MB)\n  ms of processor time: ${shares(ms, 5)}`);
}
await sandbox.kill();

const many = [];
/** Calls work with each index below count, eight at a time, and returns the seconds that took. */
async function forAll(work) {
  let next = 0;
  const worker = async () => {
    while (next < count) await work(next++);
  };
  return ((await timed(() => Promise.all(Array.from({ length: 8 }, worker)))) / 1000).toFixed(1);
}
const available = kibOf("/proc/meminfo", "MemAvailable");
const created = await forAll(async (i) => {
  many[i] = await Sandbox.create(hour);
  await many[i].files.write("mine", `${i}`);
});
const ran = await forAll(async (i) => assert.equal((await many[i].commands.run("cat mine")).stdout, `${i}`));
const [each, own] = [(available - kibOf("/proc/meminfo", "MemAvailable")) / count, kibOf(`/proc/${server}/status`, "VmRSS")];
const killed = await forAll(async (i) => assert.ok(await many[i].kill()));
console.log(`${count} sandboxes at once: made and given a file in ${created} s, a command in each in ${ran} s, killed in ${killed} s`);
console.log(`  ${(each / 1024).toFixed(1)} MiB of the host's available memory each; cordon-api had ${(own / 1024).toFixed(0)} MiB`);
