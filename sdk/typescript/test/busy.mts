// test/sdk/busy_test.go runs this, and restarts the supervisor while it reads nothing.
import assert from "node:assert/strict";
import { createInterface } from "node:readline";
import { Client } from "cordon-sdk";

const lines = createInterface(process.stdin)[Symbol.asyncIterator]();
using client = new Client();
await using sandbox = await client.launch({ lifetime: { endsWithClient: true } });
const command = await sandbox.spawn("seq 1000000; exit 3");
const unwanted = new AbortController();
await sandbox.spawn(["sleep", "601"], { signal: unwanted.signal });
console.log("started");
await lines.next();
unwanted.abort();
const { stdout, exitCode } = await command.wait();
assert.ok(stdout === Array.from({ length: 1_000_000 }, (_, n) => `${n + 1}\n`).join(""));
assert.equal(exitCode, 3);
console.log("intact");
await lines.next();
