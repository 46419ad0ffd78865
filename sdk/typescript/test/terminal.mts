// test/sdk/restart_test.go runs this, and kills the supervisor at "attached".
import assert from "node:assert/strict";
import { once } from "node:events";
import { Client } from "cordon-sdk";
import { eventually, readUntil } from "./support.mjs";

using client = new Client();
const sandbox = await client.launch();
const shell = await sandbox.spawnDetached('stty -echo; echo ready; while read x; do echo "$x $(stty size)"; done', {
  terminal: true,
});
{
  await using earlier = await shell.attach();
  await readUntil(earlier, "ready");
  earlier.write("earlier\n");
  await readUntil(earlier, "earlier 24 80\r\n");
}
await using attachment = await shell.attach();
attachment.write("mine\n");
await readUntil(attachment, "mine 24 80\r\n");
console.log("attached");
await eventually("the crash to be noticed", () =>
  client.list().then(
    () => false,
    ({ message }) => {
      console.log(message);
      return message.includes("--state-dir");
    },
  ),
);
await once(process.stdin, "data");
process.stdin.destroy();
attachment.resize({ columns: 100, rows: 30 });
attachment.write("during\n");
attachment.endInput();
console.log("typed");
assert.equal((await attachment.wait()).stdout, "during 30 100\r\n");
await sandbox.teardown();
console.log("intact");
