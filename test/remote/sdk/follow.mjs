// Follows a command through the stops of its server, until the file "stop" is there. It prints the sandbox's id, and then a line at each connect.

import assert from "node:assert/strict";
import { e2b, eventually } from "./sdk.mjs";

const sandbox = await e2b.Sandbox.create();
let output = "";
const options = { timeoutMs: 0, onStdout: (text) => void (output += text) };
const script = "i=0; until [ -e stop ]; do for _ in {1..20}; do echo $((i += 1)); done; sleep 0.001; done; echo end $i; exit 3";
let command = await sandbox.commands.run(script, { ...options, background: true });
console.log(sandbox.sandboxId);
for (let cuts = 1; cuts < 10; cuts++) {
  const error = await command.wait().catch((error) => error);
  if (error.exitCode === 3) break;
  assert.match(error.message, /the stream was cut/);
  await eventually("the server is back", () => sandbox.isRunning().catch(() => false));
  command = await sandbox.commands.connect(command.pid, options);
  console.log(`connected ${cuts}`);
}
const lines = output.trimEnd().split("\n");
assert.equal(lines.pop(), `end ${lines.length}`);
assert.ok(lines.every((line, i) => line === `${i + 1}`));
await assert.rejects(sandbox.commands.connect(command.pid), e2b.NotFoundError);
