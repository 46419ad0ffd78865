// The measurements of test/remote/bench.

import assert from "node:assert/strict";
import { randomBytes } from "node:crypto";
import { readFileSync } from "node:fs";
import { Sandbox } from "e2b";

const [peer, rounds, count, server] = process.argv.slice(2);
const hour = { timeoutMs: 3_600_000 };
const median = (values) => values.toSorted((a, b) => a - b)[values.length >> 1];
const kibOf = (file, name) => Number(readFileSync(file, "utf8").match(new RegExp(`${name}:\\s*(\\d+)`))[1]);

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

const data = new Blob([randomBytes(256_000_000)]);
const rates = {};
for (let i = 0; i < 5; i++) {
  const measure = async (name, work) => (rates[name] ??= []).push(data.size / 1000 / (await timed(work)));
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
for (const [name, values] of Object.entries(rates)) console.log(`${name}: ${median(values).toFixed(0)} MB/s (median of 5, 256 MB)`);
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
const used = await forAll(async (i) => assert.equal((await many[i].commands.run("cat mine")).stdout, `${i}`));
const [each, own] = [(available - kibOf("/proc/meminfo", "MemAvailable")) / count, kibOf(`/proc/${server}/status`, "VmRSS")];
const killed = await forAll(async (i) => assert.ok(await many[i].kill()));
console.log(`${count} sandboxes at once: made and given a file in ${created} s, a command in each in ${used} s, killed in ${killed} s`);
console.log(`  ${(each / 1024).toFixed(1)} MiB of the host's available memory each; cordon-api had ${(own / 1024).toFixed(0)} MiB`);
