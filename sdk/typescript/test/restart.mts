// test/sdk/restart_test.go runs this, and restarts the supervisor at each word.
import assert from "node:assert/strict";
import { randomBytes } from "node:crypto";
import { createInterface } from "node:readline";
import { mock } from "node:test";
import { Client } from "cordon-sdk";
import { eventually } from "./support.mjs";

const lines = createInterface(process.stdin)[Symbol.asyncIterator]();
const words = ["first", "second"];
const stdin = randomBytes(24 << 20);
const client = new Client();
const calls = mock.method(client.api, "call").mock;
async function reclaimed(): Promise<void> {
  await eventually("the client to reclaim its sandbox", () => calls.calls.at(-1)?.arguments[0] === "get");
  await calls.calls.at(-1)?.result;
  calls.resetCalls();
}
const sandbox = await client.launch({ lifetime: { endsWithClient: true } });
const command = await sandbox.spawn("echo started >&2; cat; exit 7", { stdin });
const got = { stdout: [] as Buffer[], stderr: [] as Buffer[] };
let sinceWord = 0;
for await (const { stream, data } of command) {
  got[stream].push(data);
  sinceWord += data.length;
  if (sinceWord > 6 << 20 && words.length > 0) {
    sinceWord = 0;
    await reclaimed();
    console.log(words.shift());
    await lines.next();
  }
}
assert.ok(Buffer.concat(got.stdout).equals(stdin));
assert.equal(`${Buffer.concat(got.stderr)}`, "started\n");
assert.equal((await command.wait()).exitCode, 7);
await reclaimed();
console.log("intact");
await lines.next();
